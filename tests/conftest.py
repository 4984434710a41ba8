import contextlib
import shutil

import pytest
from hypothesis import HealthCheck, settings

from tests import browser, rig
from tests.proxy import Proxy
from tests.stepped import Stepped

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    server = rig.start_postgres(tmp_path_factory.mktemp("postgres"), config="shared_buffers = 256MB\nfsync = off")
    yield server
    server.stop()
    shutil.rmtree(server.folder)


@pytest.fixture
def store(postgres):
    url = rig.new_database(postgres)
    yield url
    rig.sql(postgres.url, f"drop database {url.rpartition('/')[2]} with (force)")


@pytest.fixture(scope="session")
def clickhouse(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield rig.start_clickhouse(tmp_path_factory.mktemp("clickhouse"), stack)


@pytest.fixture(params=["timescale", "clickhouse"])
def each_tick_store(request, store):
    """Runs a test twice. Whatever it starts on `store` then keeps its ticks there, or in ClickHouse."""
    if request.param == "clickhouse":
        rig.keep_ticks_in(request.getfixturevalue("clickhouse"), store)
    return request.param


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def broker(tmp_path, stack):
    server = rig.start_nats(tmp_path / "nats")
    stack.callback(server.stop)
    return server


@pytest.fixture
def wire(broker, stack):
    return stack.enter_context(contextlib.closing(rig.Wire(broker.url)))


@pytest.fixture
def proxy(stack):
    return lambda url: stack.enter_context(contextlib.closing(Proxy(url)))


@pytest.fixture
def daemon(tmp_path, store, broker, stack):
    """Starts a daemon, by default on the test's own broker and database."""

    def start(config="", *, folder="a", wait=True, **options):
        started = rig.Daemon(tmp_path / folder, config=config, **{"nats": broker.url, "store": store} | options)
        stack.callback(lambda: print(started.log))
        stack.callback(started.kill)
        return started.start(wait=wait)

    return start


@pytest.fixture
def bench(tmp_path, stack):
    return lambda url, config="", **sizes: stack.enter_context(
        contextlib.closing(Stepped(url, tmp_path, config, **sizes))
    )


@pytest.fixture
def page(stack):
    """A page in Chromium. Any error in it, or breach of its content security policy, fails the test."""
    opened, problems = stack.enter_context(browser.new_page()), []
    opened.on("pageerror", problems.append)
    opened.on("dialog", problems.append)
    opened.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
    yield opened
    assert not problems


@pytest.fixture
def samples():
    if not rig.SAMPLES.is_dir():
        pytest.skip("the market data samples are not on this machine")
    return rig.SAMPLES
