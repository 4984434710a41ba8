"""History, as-of and last against a plain list, while ticks move between the window, the ring and the store."""

import itertools
import time

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lanes.reading import Query
from lanes.table import Name
from lanes.units import MS, SECOND
from store import ticks as stored
from tests.rig import ticks_store
from tests.stepped import Stepped

pytestmark = pytest.mark.usefixtures("each_tick_store")

CONFIG = "[class.default]\nwindow_ticks = 4"
offsets = st.one_of(st.integers(0, 6), st.integers(0, 3_000), st.sampled_from([-3600 * SECOND, MS]))
SEQ_0, SEQ_1 = {"price": 2, "seq": 0}, {"price": 2, "seq": 1}
contents = st.sampled_from([{"price": 1}, SEQ_1, SEQ_0, {"bid": 1}, {"ask_size": 0}])
batches = st.lists(st.tuples(st.sampled_from([None, None, "5Y"]), offsets, contents), min_size=1, max_size=25)
reads = st.tuples(
    offsets, offsets, st.integers(1, 30), st.sampled_from([None, "trades", "quotes", "with_quotes"]), st.booleans()
)
steps = st.lists(
    st.one_of(batches, reads, reads, st.sampled_from(["write", "evict", "restart"])), min_size=2, max_size=14
)


def expected(sent, from_ns, to_ns, kind):
    """Each tick's total_volume is its serial number."""
    ticks, quotes = [], {}
    for tick in sorted(sent, key=lambda tick: (tick["time"], tick.get("seq", -1))):
        bid = quotes[tick["point"]] = tick.get("bid_size", quotes.get(tick["point"]))
        wanted = kind is None or ("price" in tick) == (kind != "quotes")
        if wanted and from_ns <= tick["time"] < to_ns:
            ticks.append((tick["total_volume"], tick["point"], bid if kind == "with_quotes" else tick.get("bid_size")))
    return ticks


def test_reads_join_memory_and_the_store_with_no_tick_missing_or_doubled(store, tmp_path):
    symbols = map(str, itertools.count())

    @settings(max_examples=15 if ticks_store(store) else 80)
    @given(steps)
    @example([[(None, 0, SEQ_0)], "restart", [(None, 0, SEQ_1), (None, 0, SEQ_0)], (0, 0, 1, None, False)])
    def check(steps):
        symbol, sent, keys, now = next(symbols), [], {}, time.time_ns() // MS * MS + MS
        running = Stepped(store, tmp_path, CONFIG, series_max=100, window_bytes=5_000)
        running.write()
        try:
            for step in steps:
                if isinstance(step, list):
                    ticks = []
                    for point, offset, content in step:
                        serial = {"total_volume": len(sent)} | ({"bid_size": len(sent) + 1} if "bid" in content else {})
                        tick = {"symbol": symbol, "point": point, "time": now + offset} | content | serial
                        if (key := (point, tick["time"] // MS, tick.get("seq", len(sent) + 9))) not in keys:
                            sent.append(keys.setdefault(key, tick))
                        ticks.append(keys[key])
                    running.receive(ticks)
                elif step == "evict":
                    running.receive([{"symbol": f"other{n % 5}", "price": 1, "time": now} for n in range(60)])
                elif step in ("write", "restart"):
                    running.write()
                    if step == "restart":
                        running.close()
                        running = Stepped(store, tmp_path, CONFIG, series_max=100, window_bytes=5_000)
                        running.write()
                elif sent:
                    compare(running, f"x:{symbol}", sent, now, *step)
        finally:
            running.write()
            running.close()

    check()


def compare(running, series, sent, now, one, other, limit, kind, writes_meanwhile):
    from_ns, to_ns = now + min(one, other), now + max(one, other) + 1
    archive, found, cursor = running.plant.store, [], None
    if writes_meanwhile:
        # The writer commits after the read has copied memory, and before it asks the store.
        archive.page = lambda *arguments: (running.write(), type(archive).page(archive, *arguments))[1]
    asked = {"with_quotes": True} if kind == "with_quotes" else {"kind": kind}
    while True:
        page = running.read("history", series=series, from_=from_ns, to=to_ns, limit=limit, cursor=cursor, **asked)
        found += zip(page["total_volume"], page["point"], page["bid_size"], strict=True)
        if not (cursor := page["next"]):
            break
        assert len(page["time"]) == limit
    vars(archive).pop("page", None)
    assert found == expected(sent, from_ns, to_ns, kind)
    for reply, until_ns in (
        (running.read("asof", series=series, at=to_ns - 1), to_ns),
        (running.read("last", series=series), 2**62),
    ):
        newest = {point: serial for serial, point, _ in expected(sent, 0, until_ns, None)}
        values = [reply] * ("time" in reply) + reply.get("points", [])
        assert {value.get("point"): value["total_volume"] for value in values} == newest


def test_a_span_in_the_window_never_touches_the_store_and_a_series_being_read_keeps_its_ticks(store, bench):
    running = bench(store, window_bytes=100_000)
    running.write()
    start = time.time_ns()
    running.receive([{"symbol": symbol, "price": n} for symbol in ("READ", "UNREAD") for n in range(300)])
    running.plant.store = None
    assert running.read("history", series="x:READ", from_=start)["price"] == list(range(300))
    for _ in range(5):
        running.receive([{"symbol": f"S{n % 20}", "price": n} for n in range(1_000)])
    assert running.read("history", series="x:READ", from_=start)["price"] == list(range(300))
    assert not running.plant.covers(running.plant.head("x:UNREAD"), start)


def test_a_backlog_that_is_not_written_yet_is_a_gap_until_it_is(store, bench):
    running = bench(store)
    running.write()
    running.receive([{"symbol": "A", "price": 1, "time": 1_700_000_000 + n} for n in range(5)])
    running.spiller.step(time.time_ns(), everything=True)
    for name in ("history", "candles"):
        [gap] = running.read(name, series="x:A")["gaps"]
        assert (gap["reason"], gap["from"], gap["to"]) == (
            "backlog",
            1_700_000_000 * SECOND,
            1_700_000_004 * SECOND + 1,
        )
    running.write()
    assert [len(running.read("history", series="x:A")[key]) for key in ("time", "gaps")] == [5, 0]


def test_last_follows_an_earlier_runs_spill_as_it_is_written(store, bench):
    first = bench(store)
    for price in (1, 2):
        first.write()
        first.receive([{"symbol": "A", "price": price}])
    first.spiller.step(time.time_ns(), everything=True)
    second = bench(store)
    second.keeper.save()
    assert second.read("last", series="x:A")["price"] == 1
    second.write()
    assert second.read("last", series="x:A")["price"] == 2


@pytest.mark.parametrize("each_tick_store", ["timescale"], indirect=True)
@pytest.mark.parametrize(("others", "point"), [(0, None), (0, "5Y"), (9, None)])
def test_a_page_reads_no_more_rows_than_it_gives(bench, store, others, point):
    running, now = bench(store), time.time_ns()
    rows = [{"symbol": f"S{n % (others + 1)}", "point": point, "time": now - n * MS, "price": 1} for n in range(40_000)]
    running.write(rows)
    query = Query([running.engine.table.intern(Name("x:S0", point))], 0, now)
    with running.sink.session.use() as connection:
        connection.execute("analyze; select pg_stat_force_next_flush()")
        with connection.transaction():
            assert len(stored.page(connection, running.engine.table, query, 1_000)) == 1_000
            counts = "select sum(seq_tup_read + idx_tup_fetch) from pg_stat_xact_user_tables where relname ~ '_chunk$'"
            assert 1_000 <= connection.execute(counts).fetchone()[0] < 1_010
