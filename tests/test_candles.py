"""Candles against a plain reading of the rules, on a real store."""

import csv
import itertools
import json
import random
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lanes.units import DAY, HOUR, MINUTE, MS, SECOND
from store import refold
from tests import rig
from tests.rig import ticks_store
from tests.stepped import Stepped

pytestmark = pytest.mark.usefixtures("each_tick_store")

COLUMNS = ("time", "open", "high", "low", "close", "volume", "count")


def rows(reply):
    return list(zip(*(reply[name] for name in COLUMNS), strict=True))


def rises(totals):
    found, maximum = [], None
    for total, following in zip(totals, [*totals[1:], None], strict=True):
        if maximum is not None and total < maximum / 2 and following is not None and following < maximum / 2:
            maximum = 0
        found.append(0 if maximum is None else max(total - maximum, 0))
        maximum = max(total, maximum or 0)
    return found


def model(ticks, of, length_ns):
    """`ticks` are in order of arrival. Volume is settled minute by minute, or by the candle if that is shorter."""
    ticks = sorted(ticks, key=lambda tick: (tick["time"], tick.get("seq", -1)))
    fine, prices, sized, risen, quote = min(length_ns, MINUTE), {}, {}, {}, {}
    totals = [tick for tick in ticks if "total_volume" in tick]
    for tick, rise in zip(totals, rises([tick["total_volume"] for tick in totals]) if totals else [], strict=True):
        risen[tick["time"] // fine] = risen.get(tick["time"] // fine, 0) + rise
    for tick in ticks:
        sides = {side: tick.get(side) for side in ("bid", "ask") if side in tick or tick.get(f"{side}_size") == 0}
        quote |= sides
        mid = (quote["bid"] + quote["ask"]) / 2 if sides and None not in (quote.get("bid"), quote.get("ask")) else None
        if (price := {"trade": tick.get("price"), "mid": mid}.get(of, tick.get(of))) is not None:
            prices.setdefault(tick["time"] // length_ns, []).append(price)
        if "price" in tick:
            sized[tick["time"] // fine] = sized.get(tick["time"] // fine, 0) + tick.get("size", 0)
    volumes = (sized | risen) if of == "trade" else {}
    return [
        (
            n * length_ns,
            p[0],
            max(p),
            min(p),
            p[-1],
            sum(v for at, v in volumes.items() if at * fine // length_ns == n),
            len(p),
        )
        for n, p in prices.items()
    ]


small = st.integers(1, 9)
contents = {
    "trades": st.fixed_dictionaries({"price": small}, optional={"size": small}),
    "totals": st.fixed_dictionaries(
        {"total_volume": st.integers(0, 40), "bid": small, "ask": small}, optional={"price": small}
    ),
    "quotes": st.fixed_dictionaries({"bid": small, "ask": small}),
    "sides": st.one_of(*(st.fixed_dictionaries({side: small}) for side in ("bid", "ask")), st.just({"bid_size": 0})),
}
ages = st.one_of(st.integers(-20, 150), st.integers(0, 20), st.sampled_from([400, 4_000, 90_000, 90_030, 200_000]))


@st.composite
def histories(draw):
    content = st.one_of(
        *(contents[kind] for kind in draw(st.lists(st.sampled_from(list(contents)), min_size=1, unique=True)))
    )
    batch = st.lists(st.tuples(ages, content), min_size=1, max_size=5)
    step = st.one_of(
        batch,
        batch,
        st.sampled_from(["write", "write", "save", "roll", "crash", "spill", "read"]),
        st.tuples(ages, ages),
    )
    return draw(st.lists(step, min_size=3, max_size=16)), draw(st.booleans())


def test_candles_follow_the_rules_through_any_order_crash_backlog_and_deletion(store, tmp_path, monkeypatch):
    monkeypatch.setattr(refold, "_FIRST_PAGE", 2)
    symbols = map(str, itertools.count())

    @settings(max_examples=15 if ticks_store(store) else 80)
    @given(histories())
    def check(history):
        steps, in_order = history
        symbol, sent, now = next(symbols), [], time.time_ns() // SECOND * SECOND
        running = Stepped(store, tmp_path, series_max=200)
        ordered = iter(sorted((age for step in steps if isinstance(step, list) for age, _ in step), reverse=True))

        def compare(kinds=("trade", "mid", "bid"), lengths=(("1s", SECOND), ("1m", MINUTE), ("1h", HOUR), ("1d", DAY))):
            for of, (interval, length_ns) in itertools.product(kinds, lengths):
                for from_ns in (0, now - 30 * SECOND):
                    reply = running.read("candles", series=f"x:{symbol}", interval=interval, of=of, from_=from_ns)
                    assert rows(reply) == [row for row in model(sent, of, length_ns) if row[0] >= from_ns], (
                        of,
                        interval,
                    )

        try:
            running.write()
            for step in [*steps, "read", "crash", "read"]:
                if isinstance(step, list):
                    times = [now - (next(ordered) if in_order else age) * SECOND for age, _ in step]
                    sent += (
                        new := [{"symbol": symbol, "time": at} | c for at, (_, c) in zip(times, step, strict=True)]
                    )
                    running.receive(new)
                    if in_order and not running.engine.lanes[0].spilled_ticks and len(sent) % 2:
                        compare(("trade",) * all("total_volume" not in tick for tick in sent))
                elif step == "spill":
                    running.spiller.step(time.time_ns(), everything=True)
                elif sent:
                    running.write()
                if isinstance(step, tuple) and sent:
                    span = now - max(step) * SECOND, now - min(step) * SECOND + 1
                    head = running.plant.head(f"x:{symbol}") if running.read("last", series=f"x:{symbol}") else None
                    removal, before = running.remove(head, *span), len(sent)
                    running.write()
                    running.engine.forget(head, *span)
                    sent = [tick for tick in sent if not span[0] <= tick["time"] < span[1]]
                    assert removal.result() == before - len(sent)
                elif step == "save":
                    running.writer.save_candles()
                    running.write()
                elif step == "roll":
                    while running.sink.roll():
                        pass
                elif step == "crash" and sent:
                    running.close()
                    running = Stepped(store, tmp_path, series_max=200)
                    running.write()
                elif step == "read" and sent:
                    compare()
            query = """select time_ns, open, high, low, close, volume, count from ticklane.candles
                where symbol = %s and of = %s"""
            for of in ("trade", "mid"):
                assert sorted(rig.sql(store, query, [symbol, of])) == model(sent, of, MINUTE)
        finally:
            running.write()
            running.close()

    check()


def at(text, zone):
    return int(datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(zone)).timestamp()) * SECOND


def every(step_ns, from_ns, to_ns, symbol="A"):
    return [
        {"symbol": symbol, "time": t, "price": (t - from_ns) // step_ns, "size": 1}
        for t in range(from_ns, to_ns, step_ns)
    ]


@pytest.mark.parametrize("rolled", [False, True])
def test_candles_follow_the_session_and_the_zone(store, bench, rolled):
    running = bench(store, """
        [class.india]
        match = ["x:NIFTY"]
        timezone = "Asia/Kolkata"
        session = "09:15-15:30 Mon-Fri"
        [class.futures]
        match = ["x:ES"]
        timezone = "America/Chicago"
        session = "17:00-16:00 Sun-Thu"
    """)  # fmt: skip
    india, chicago = "Asia/Kolkata", "America/Chicago"
    running.receive(every(5 * MINUTE, at("2026-03-02T09:00", india), at("2026-03-02T16:00", india), "NIFTY"))
    for symbol in ("ES", "A"):
        running.receive(every(30 * MINUTE, at("2026-10-25T00:00", chicago), at("2026-11-08T00:00", chicago), symbol))
    running.write()
    if not rolled:
        rig.sql(store, "update ticklane_private.series set layout = null")
    assert rig.sql(store, "select count(*) from ticklane_private.unrolled") != [(0,)] or rolled
    while rolled and running.sink.roll():
        pass

    def read(symbol, interval, **more):
        return running.read("candles", series=f"x:{symbol}", interval=interval, **more)

    hours = read("NIFTY", "1h")
    assert hours["time"] == [at(f"2026-03-02T{hour:02}:15", india) for hour in range(9, 16)]
    assert (hours["open"][0], hours["count"]) == (3, [12] * 6 + [3])
    assert rows(read("NIFTY", "1d")) == [(at("2026-03-02T09:15", india), 3, 77, 3, 77, 75, 75)]
    assert sum(read("NIFTY", "1m")["count"]) == sum(read("NIFTY", "30s")["count"]) == 75
    assert sum(read("NIFTY", "1d", tz="UTC")["count"]) == len(running.read("history", series="x:NIFTY")["time"]) == 84
    day = {"from_": "2026-11-01T00:00-05:00", "to": "2026-11-02T00:00-06:00", "tz": chicago}
    assert (read("A", "1h", **day)["count"], read("A", "1d", **day)["count"]) == ([2] * 25, [50])
    assert read("A", "1d", tz=india, limit=3)["count"][:2] == [48, 48]
    weeks = read("ES", "1w")
    assert (weeks["time"], weeks["count"]) == (
        [at(f"2026-{day}T17:00", chicago) for day in ("10-25", "11-01")],
        [230, 230],
    )
    assert read("ES", "1mo")["time"] == [at(f"2026-{day}T17:00", chicago) for day in ("09-30", "11-01")]
    assert read("ES", "4h", from_=weeks["time"][1] + 1, to=weeks["time"][1] + 20 * HOUR + 1)["count"] == [8, 8, 8, 8, 6]


def test_a_late_tick_or_a_new_session_corrects_every_level(store, bench):
    running, start = bench(store), at("2026-06-01T00:00", "UTC")
    running.receive(sent := every(10 * MINUTE, start, start + 3 * DAY))
    for late in ([], [{"symbol": "A", "time": start + DAY + 1, "price": 9999, "size": 5}]):
        running.receive(late)
        running.write()
        for _ in range(2):
            for interval, length_ns in (("15m", 15 * MINUTE), ("4h", 4 * HOUR), ("1d", DAY)):
                assert rows(running.read("candles", series="x:A", interval=interval)) == model(
                    sent + late, "trade", length_ns
                )
            while running.sink.roll():
                pass
    assert rig.sql(store, "select max(high), count(*) from ticklane_private.levels where level = 2") == [(9999, 3)]
    running = bench(store, '[class.default]\nsession = "08:00-09:00"')
    running.write()
    while running.sink.roll():
        pass
    assert running.read("candles", series="x:A", interval="1d")["count"] == [6, 6, 6]
    assert rig.sql(store, "select array_agg(count) from ticklane_private.levels where level = 2") == [([6, 6, 6],)]


def test_a_class_that_stores_candles_only_keeps_its_total_and_its_last_price_through_a_crash(store, bench):
    config, start = '[class.default]\nstore = "candles"', time.time_ns() // MINUTE * MINUTE - MINUTE
    sent = [{"symbol": "A", "time": start + n * 10 * SECOND, "price": n, "total_volume": n * n} for n in range(8)]
    for part in (sent[:3], sent[3:]):
        running = bench(store, config)
        running.receive(part)
        assert running.write() == {"unstored": len(part)}
    running = bench(store, config)
    running.write()
    assert rows(running.read("candles", series="x:A")) == model(sent, "trade", MINUTE)
    assert running.read("last", series="x:A")["price"] == 7
    history = running.read("history", series="x:A")
    assert (history["time"], [gap["reason"] for gap in history["gaps"]]) == ([], ["unstored"])


def test_candles_outlive_their_ticks_and_history_names_the_hole(store, bench):
    running, start = bench(store, '[class.default]\nkeep_ticks = "2d"'), time.time_ns() // DAY * DAY - 9 * DAY
    running.receive(sent := every(MINUTE, start, start + HOUR))
    running.write()
    running.retention.enforce(time.time_ns())
    assert rows(running.read("candles", series="x:A", interval="5m")) == model(sent, "trade", 5 * MINUTE)
    history = running.read("history", series="x:A")
    assert (history["time"], [gap["reason"] for gap in history["gaps"]]) == ([], ["expired"])


def sendings(lines):
    return {"ordered": lines, "shuffled": random.Random(1).sample(lines, len(lines)), "twice": lines + lines}


def test_trade_candles_equal_the_published_ones(samples, daemon, wire):
    running, lines = daemon(), (samples / "candles/xrpeth.ticks.jsonl").read_bytes().splitlines()
    for source, sending in sendings(lines).items():
        for some in itertools.batched(sending, 1_000, strict=False):
            wire.publish(*some, subject=f"ticks.{source}")
    assert running.settle(4 * len(lines)) == {"stored": 3 * len(lines), "duplicate": len(lines)}
    for source, interval in itertools.product(sendings([]), ("1m", "5m")):
        _, *published = csv.reader((samples / f"candles/xrpeth.{interval}.csv").read_text().splitlines())
        found = rows(running.get("candles", series=f"{source}:XRP/ETH", interval=interval))
        assert [row[:6] for row in found] == [(int(row[0]) * MS, *map(float, row[1:])) for row in published]


def test_bid_and_ask_candles_equal_the_published_ones(samples, daemon, wire):
    running, midnight = daemon(), at("2014-05-04T00:00", "Etc/GMT+5")
    quotes = csv.reader((samples / "candles/eurusd_20140504.tick.csv").read_text().splitlines())
    lines = [
        json.dumps({"symbol": "EURUSD", "time": midnight + int(ms) * MS, "bid": bid, "ask": ask, "seq": seq}).encode()
        for seq, (ms, bid, ask) in enumerate(quotes)
    ]
    for source, sending in sendings(lines).items():
        wire.publish(*sending, subject=f"ticks.{source}")
    running.settle(4 * len(lines))
    for source, (interval, name), (of, first) in itertools.product(
        sendings([]), (("1s", "second"), ("1m", "minute")), (("bid", 1), ("ask", 6))
    ):
        published = csv.reader((samples / f"candles/eurusd_20140504.{name}.csv").read_text().splitlines())
        found = rows(running.get("candles", series=f"{source}:EURUSD", interval=interval, of=of))
        assert [row[:5] for row in found] == [
            (midnight + int(row[0]) * MS, *map(float, row[first : first + 4])) for row in published
        ]


def test_cached_candles_move_on_after_a_deletion_from_a_series_that_has_not_ticked_in_this_run(store, bench):
    first, start = bench(store), time.time_ns() // MINUTE * MINUTE - HOUR
    first.receive(sent := every(MINUTE, start, start + 3 * MINUTE))
    first.write()
    running = bench(store)
    running.write()
    running.plant.patience.deadline = float("inf")
    running.remove(running.plant.head("x:A"), start + 2 * MINUTE, start + HOUR)
    for count in (2, 3):
        running.write()
        assert rows(running.read("candles", series="x:A", from_=0)) == model(sent[:count], "trade", MINUTE)
        running.receive(sent[2:])
    running.write()


def test_the_newest_short_candles_are_found_across_a_long_hole(store, bench):
    running, start = bench(store), time.time_ns() // MINUTE * MINUTE - HOUR
    running.receive(
        sent := every(SECOND, start - 3 * DAY, start - 3 * DAY + HOUR) + every(SECOND, start, start + MINUTE)
    )
    running.write()
    assert rows(running.read("candles", series="x:A", interval="1s", limit=500)) == model(sent[-500:], "trade", SECOND)
