"""The writer against real PostgreSQL, with no daemon."""

import concurrent.futures

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feeds.rows import FIELDS
from lanes.names import series_id
from lanes.units import DAY, MS
from store import rejects, schema
from store.clickhouse_table import Client, parse
from store.errors import FencedError, StoreRefusedError
from tests import rig
from tests.support import NOW, ticks

COLUMNS = ", ".join(name.replace("time", "time_ns") for name in FIELDS)


def stored(url):
    rows = rig.sql(url, f"select {COLUMNS} from ticklane.ticks order by arrival")
    return [{name: value for name, value in zip(FIELDS, row, strict=True) if value is not None} for row in rows]


@pytest.fixture(scope="module")
def plain_postgres(tmp_path_factory):
    server = rig.start_postgres(
        tmp_path_factory.mktemp("plain"), timescale=False, config="shared_buffers = 64MB\nfsync = off"
    )
    yield server
    server.stop()


@pytest.fixture(params=["timescale", "plain"])
def either(request):
    if request.param == "timescale":
        return request.getfixturevalue("store")
    return rig.new_database(request.getfixturevalue("plain_postgres"))


@pytest.fixture(params=["timescale", "plain", "clickhouse"])
def any_store(request):
    if request.param == "plain":
        return rig.new_database(request.getfixturevalue("plain_postgres"))
    url = request.getfixturevalue("store")
    return rig.keep_ticks_in(request.getfixturevalue("clickhouse"), url) if request.param == "clickhouse" else url


def trades(count, start=0, **fields):
    return [
        {"symbol": "A", "time": NOW - 10**12 + i * MS, "price": float(i)} | fields for i in range(start, start + count)
    ]


def test_any_tick_survives_the_round_trip(any_store, bench):
    running = bench(any_store)
    times = st.integers(NOW - DAY, NOW) | st.integers(-(10**18) - 1000, -(10**18))

    @settings(max_examples=30 if rig.ticks_store(any_store) else 100)
    @given(st.lists(ticks(times), min_size=1, max_size=8, unique_by=lambda tick: tick.get("seq") or id(tick)))
    def check(sent):
        running.write(sent)
        assert stored(any_store) == sent
        if url := rig.ticks_store(any_store):
            (client := Client(parse(url))).command(f"truncate table {client.table}")
        else:
            assert not rig.sql(any_store, "select from ticklane.ticks where time <> ticklane_private.to_time(time_ns)")
            rig.sql(any_store, "delete from ticklane_private.ticks")

    check()


def test_ticks_are_in_one_hypertable_with_one_index_and_no_trigger_of_ours(store, bench):
    bench(store).write(trades(1))
    assert rig.sql(store, "select hypertable_name from timescaledb_information.hypertables") == [("ticks",)]
    assert rig.sql(store, "select count(*) from pg_indexes where tablename = 'ticks'") == [(1,)]
    triggers = rig.sql(store, "select tgname from pg_trigger where tgrelid = 'ticklane_private.ticks'::regclass")
    assert set(triggers) <= {("ts_insert_blocker",)}


def test_daemons_that_start_together_migrate_once_and_a_newer_store_is_refused(either):
    def migrate(_):
        with psycopg.connect(either, autocommit=True) as connection:
            schema.migrate(connection)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(migrate, range(4)))
    assert rig.sql(either, "select count(*) from ticklane_private.migrations") == [(len(schema.MIGRATIONS),)]
    rig.sql(either, "insert into ticklane_private.migrations values (999)")
    with pytest.raises(StoreRefusedError, match="newer than this program"):
        migrate(0)


def test_duplicates_follow_the_definition_also_after_a_restart(any_store, bench):
    tick = {"symbol": "A", "time": NOW - 5 * MS, "price": 0.0, "seq": 7}
    same = [tick, tick | {"time": tick["time"] + 999_999}, tick | {"size": 5.0}, tick | {"price": -0.0}]
    changes = [{"symbol": "B"}, {"point": "5Y"}, {"seq": 6}, {"time": tick["time"] - 1}, {"price": 1.0}, {"bid": 1.0}]
    others, bare = [tick | change for change in changes], {"symbol": "A", "time": NOW, "price": 1.0}
    assert bench(any_store).write([*same, *others, bare, bare]) == {"stored": 9, "duplicate": 3}
    again = bench(any_store)
    assert again.write([*others, *same, bare, tick | {"point": "2Y"}]) == {"stored": 2, "duplicate": 10}
    assert stored(any_store)[:9] == [tick, *others, bare, bare]


@pytest.mark.parametrize("fault", ["request", "reply"])
@pytest.mark.usefixtures("each_tick_store")
def test_a_lost_commit_is_neither_repeated_nor_forgotten(store, bench, proxy, fault):
    link = proxy(store)
    running = bench(link.url)
    link.commit_fault = fault
    assert running.write(trades(100)) == {"stored": 100}
    assert link.commit_fault is None
    assert stored(store) == trades(100)


def test_a_row_that_the_database_refuses_becomes_a_reject_and_its_batch_is_stored(either, bench):
    running = bench(either)
    running.write(trades(1))
    rig.sql(either, "alter table ticklane_private.ticks add constraint lucky check (price not in (13, 666))")
    sent = [tick | {"seq": int(tick["price"])} for tick in trades(1000, 1)]
    assert running.write(sent) == {"stored": 999, "rejected": 2}
    assert stored(either)[1:] == [tick for tick in sent if tick["price"] not in (13, 666)]
    rows = rig.sql(
        either, "select convert_from(body, 'UTF8')::json, reason like '%lucky%' from ticklane.rejects order by time"
    )
    assert rows == [(sent[12], True), (sent[665], True)]


def test_a_batch_over_many_days_is_stored_in_parts(any_store, bench):
    sent = [{"symbol": "A", "time": NOW - day * DAY, "price": 1.0} for day in range(100)]
    assert bench(any_store).write(sent) == {"stored": 100}
    assert stored(any_store) == sent
    assert rig.sql(any_store, "select max(ticks) from ticklane_private.batches") == [(32,)]


def test_a_stale_writer_is_fenced_even_after_the_ledger_is_pruned(store, bench):
    old, new = bench(store), bench(store)
    old.write(trades(1))
    for start in range(1, 5):
        new.write(trades(1, start))
    rig.sql(store, "update ticklane_private.batches set committed = committed - interval '1 hour'")
    new.retention.enforce(NOW)
    assert rig.sql(store, "select count(*) from ticklane_private.batches where ticks > 0") == [(1,)]
    with pytest.raises(FencedError):
        old.write(trades(1, 5))
    assert stored(store) == trades(5)


def test_commits_that_the_store_has_lost_become_a_gap(store, bench):
    running = bench(store)
    running.write(trades(5))
    running.write(trades(5, 5))
    rig.sql(
        store, "delete from ticklane_private.batches where number = (select max(number) from ticklane_private.batches)"
    )
    rig.sql(store, "select pg_terminate_backend(pid, 5000) from pg_stat_activity where application_name like '% w0.'")
    running.write(trades(1, 10))
    [gap] = running.engine.notes.gaps()
    assert (gap.reason, gap.from_ns, gap.to_ns) == ("store_lost", trades(1, 5)[0]["time"], trades(1, 9)[0]["time"] + 1)


def test_retention_drops_whole_chunks_where_the_classes_allow_and_deletes_elsewhere(any_store, bench):
    running = bench(any_store, '[class.default]\nkeep_ticks = "10d"\n[class.fx]\nmatch = ["x:FX"]\nkeep_ticks = "2d"')
    sent = [
        {"symbol": symbol, "time": NOW - days * DAY, "price": float(days)}
        for symbol in ("A", "FX")
        for days in (1, 5, 20)
    ]
    running.write(sent)
    running.keeper.save()
    running.retention.enforce(NOW)
    assert [(tick["symbol"], tick["price"]) for tick in stored(any_store)] == [("A", 1), ("A", 5), ("FX", 1)]
    with running.keeper.session.use() as connection:
        assert schema.stored_days(connection) == [NOW // DAY - 5, NOW // DAY - 1]
    gaps = rig.sql(any_store, "select symbol, from_ns, to_ns from ticklane.gaps where reason = 'expired' order by 1")
    assert gaps == [("A", NOW - 20 * DAY, (NOW // DAY - 10) * DAY), ("FX", NOW - 20 * DAY, (NOW // DAY - 2) * DAY)]
    assert running.write(sent[2:3])["stored"] == 7
    running.retention.enforce(NOW)
    assert len(stored(any_store)) == 3


def test_rejects_past_the_bound_leave_a_gap_with_their_count(store, bench, monkeypatch):
    running = bench(store)
    running.engine.notes.add_rejects("x", running.reader(*[b"bad"] * 5)[1], 5, 0)
    running.keeper.save()
    monkeypatch.setattr(rejects, "REJECTS_KEPT", 2)
    running.retention.enforce(NOW)
    assert rig.sql(store, "select count(*) from ticklane.rejects") == [(2,)]
    assert rig.sql(store, "select reason, source, count from ticklane.gaps") == [("rejects_full", "x", 3)]


def test_a_store_of_the_first_release_opens_whole(either, bench, monkeypatch):
    with psycopg.connect(either, autocommit=True) as connection, monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:2])
        patch.setattr(schema.views, "define", bool)
        schema.migrate(connection)
        if schema.is_partitioned(connection):
            schema.add_partitions(connection, {0})
        connection.execute(
            f"""insert into ticklane_private.series (id, source, symbol, class, subject)
                values ({(identity := series_id("x:A"))}, 'x', 'A', 'default', 'live.default.x.A');
            insert into ticklane_private.ticks (time, nanos, series, arrival, price)
                values (to_timestamp(60), 7, {identity}, 1, 2.5);
            insert into ticklane_private.minutes (series, point, start_ns, trade_close, trade_count)
                values ({identity}, '', 60e9, 2.5, 1);
            insert into ticklane_private.gaps values (1, 10, 20, 'crash', 'x', null, null)"""
        )
    assert bench(either).write(trades(2)) == {"stored": 2}
    assert stored(either) == [{"symbol": "A", "time": 60 * 10**9 + 7, "price": 2.5}, *trades(2)]
    assert rig.sql(either, "select close, count from ticklane.candles where time_ns = 60e9") == [(2.5, 1)]
    assert rig.sql(either, "select from_ns, to_ns, reason from ticklane.gaps") == [(10, 20, "crash")]
