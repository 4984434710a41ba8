"""What PostgreSQL can take, with the data ready: by batch size and connections."""

import concurrent.futures

import psycopg
import pytest

from bench.stage import stage
from bench.ticks import copy_batches
from store import schema
from tests import rig

ROWS = 500_000


@pytest.fixture(scope="module")
def url():
    with stage() as servers:
        with psycopg.connect(servers.postgres.url, autocommit=True) as connection:
            schema.migrate(connection)
        yield servers.postgres.url


@pytest.mark.parametrize("connections", [1, 2, 4])
@pytest.mark.parametrize("rows", [1_000, 10_000, 50_000])
def test_copy(benchmark, url, rows, connections):
    shares = copy_batches(ROWS, rows, connections)

    def write(batches):
        with psycopg.connect(url, autocommit=True) as connection:
            for statement, data in batches:
                with connection.cursor().copy(statement) as copy:
                    copy.write(data)

    with concurrent.futures.ThreadPoolExecutor(connections) as pool:
        benchmark.pedantic(
            lambda: list(pool.map(write, shares)),
            setup=lambda: rig.sql(url, "truncate ticklane_private.ticks"),
            rounds=3,
        )
    [(count, size)] = rig.sql(
        url, "select count(*), hypertable_size('ticklane_private.ticks') from ticklane_private.ticks"
    )
    assert count == ROWS
    benchmark.extra_info.update({"ticks": ROWS, "bytes a row": size // ROWS})
