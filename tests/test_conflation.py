import json
from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lanes.units import MS, SECOND
from live.frames import Framer
from tests.support import NOW, Reader, make_engine


class Live:
    """The live path on a clock that the test moves."""

    def __init__(self, config="", series_max=5_000):
        self.engine = make_engine(config, series_max=series_max)
        self.reader, self.framer, self.now = Reader(self.engine), Framer(self.engine.table), NOW

    def send(self, payload, source="x", congested=False):
        ticks, places = self.reader.ticks(payload, self.now, f"ticks.{source}")
        return self._spell(self.engine.admit(ticks, places >> 20, self.now, congested=congested)[1]) + self.wait(0)

    def wait(self, ns):
        self.now += ns
        sent = []
        while messages := self.engine.conflator.collect(self.now):
            sent += self._spell(messages)
        return sent

    def _spell(self, messages, payload_max=1 << 20):
        frames = self.framer.frames(messages, payload_max, self.now, np.zeros(1, np.int64)) if messages else []
        lines = b"".join(part.data for part in frames).split(b"\r\n")
        assert [int(line.split()[2]) for line in lines[:-1:2]] == list(map(len, lines[1::2]))
        return list(map(json.loads, lines[1::2]))


class Model:
    """One series, by the rules as the manual states them."""

    def __init__(self):
        self.parts, self.run, self.sent = {}, [], None

    def add(self, tick, now):
        if now - tick["time"] > 5 * SECOND:
            return
        self.run.append(tick)
        has = {"any": True, "trade": "price" in tick, "total": "total_volume" in tick}
        has |= {side: side in tick or tick.get(f"{side}_size") == 0 for side in ("bid", "ask")}
        order = (tick["time"], tick.get("seq", -1))
        for part in filter(has.get, has):
            if part not in self.parts or self.parts[part][1] or order >= self.parts[part][0]:
                self.parts[part] = (order, tick["time"] > now + SECOND, tick)

    def message(self, now):
        if not self.run or (self.sent and now < self.sent + 100 * MS):
            return None
        fields = {"any": ["time", "seq"], "trade": ["price", "size", "side"], "total": ["total_volume"]}
        fields |= {side: [side, f"{side}_size"] for side in ("bid", "ask")}
        message = {key: tick[key] for part, (*_, tick) in self.parts.items() for key in fields[part] if key in tick}
        for key, parts in (("trade_time", ["trade"]), ("quote_time", ["bid", "ask"])):
            if times := [self.parts[part][2]["time"] for part in parts if part in self.parts]:
                message[key] = max(times)
        if trades := [tick for tick in self.run if "price" in tick]:
            message |= {"high": max(t["price"] for t in trades), "low": min(t["price"] for t in trades)}
        if sizes := [tick["size"] for tick in trades if "size" in tick]:
            message["volume"] = sum(sizes)
        message["count"], self.run, self.sent = len(self.run), [], now
        return message


small = st.integers(0, 3)
contents = st.one_of(
    st.fixed_dictionaries(
        {"price": st.integers(-2, 5)}, optional={"size": small, "side": st.just("buy"), "total_volume": small}
    ),
    st.fixed_dictionaries({"bid": small}, optional={"ask": small, "bid_size": small, "price": small}),
    st.just({"ask_size": 0}),
)
ages_ms = st.sampled_from([0, 0, 0, 1, 50, 4_999, 5_000, 5_001, 60_000, -500, -3_000])
arrivals = st.lists(st.tuples(st.sampled_from("ABC"), ages_ms, contents, st.booleans()), max_size=4)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from([1, 30, 99, 100, 400]), arrivals), max_size=15), st.randoms())
def test_the_gate_and_conflation_follow_the_model(steps, dice):
    live, models = Live(), {symbol: Model() for symbol in "ABC"}
    seqs = dice.sample(range(100), 60)
    for wait_ms, batch in [*steps, (100, [])]:
        live.now += wait_ms * MS
        ticks = [
            {"symbol": symbol, "time": live.now - age_ms * MS} | content | ({"seq": seqs.pop()} if numbered else {})
            for symbol, age_ms, content, numbered in batch
        ]
        for tick in ticks:
            models[tick["symbol"]].add(tick, live.now)
        expected = [
            {"series": f"x:{s}"} | message for s, model in models.items() if (message := model.message(live.now))
        ]
        assert sorted(live.send(ticks), key=lambda message: message["series"]) == expected


def test_the_last_tick_of_a_burst_goes_out_when_its_interval_ends():
    live = Live()
    assert [message["price"] for price in (1, 2, 3) for message in live.send({"symbol": "A", "price": price})] == [1]
    assert live.engine.conflator.next_due_ns() == NOW + 100 * MS
    assert live.wait(99 * MS) == []
    assert [(message["price"], message["count"]) for message in live.wait(MS)] == [(3, 2)]
    assert live.engine.conflator.next_due_ns() is None


def test_with_no_interval_each_tick_goes_out_as_it_came_unless_the_way_out_is_blocked():
    live = Live('[class.default]\ninterval = "0s"')
    ticks = [{"symbol": "A", "price": price, "time": NOW - age} for price, age in ((1, 0), (2, MS), (3, 9 * SECOND))]
    assert [(m["price"], m["time"], m["count"]) for m in live.send(ticks)] == [(1, NOW, 1), (2, NOW - MS, 1)]
    assert [(m["price"], m["count"]) for m in live.send(ticks, congested=True)] == [(1, 2)]


def test_a_curve_sends_its_changed_points_together():
    for config in ("", '[class.default]\ninterval = "0s"'):
        live = Live(config)
        live.send([{"symbol": "USD", "point": point, "price": 1} for point in ("1Y", "2Y", "5Y")])
        live.wait(SECOND)
        ticks = [("USD", "5Y"), ("EUR", '1"Y'), ("USD", "1Y")]
        sent = live.send([{"symbol": symbol, "point": point, "price": 2} for symbol, point in ticks])
        found = {message["series"]: [(p["point"], p["price"]) for p in message["points"]] for message in sent}
        assert (len(sent), found) == (2, {"x:USD": [("5Y", 2), ("1Y", 2)], "x:EUR": [('1"Y', 2)]})


def test_past_the_rate_limit_intervals_stretch_evenly_and_a_quiet_source_keeps_its_own():
    live, counts = Live("live_rate_max = 200"), Counter()
    for step in range(500):
        sent = live.wait(20 * MS) + live.send([{"symbol": f"S{n}", "price": step} for n in range(100)], "hot")
        sent += live.send({"symbol": "Q", "price": step}, "quiet") if step % 10 == 0 else []
        counts.update(message["series"] for message in sent)
        assert all(live.now - message["time"] <= 20 * MS for message in sent)
    assert counts.pop("quiet:Q") == 50
    assert 1_900 <= counts.total() <= 2_000
    assert max(counts.values()) - min(counts.values()) <= 1
    rest = [message for _ in range(10) for message in live.wait(100 * MS)]
    assert len({message["series"] for message in rest if message["price"] == 499}) >= 95


def test_every_series_gets_its_value_out_however_long_the_queue():
    live = Live("live_rate_max = 100")
    sent = live.send([{"symbol": f"S{n}", "price": n} for n in range(1_500)])
    sent += [message for _ in range(160) for message in live.wait(100 * MS)]
    assert sorted(message["price"] for message in sent) == list(range(1_500))


def test_a_value_that_went_stale_while_nothing_could_be_sent_stays_back():
    live = Live()
    live.send({"symbol": "A", "price": 1})
    live.send({"symbol": "A", "price": 2})
    assert live.wait(60 * SECOND) == []


def test_a_recent_duplicate_does_not_count_twice():
    live, tick = Live(), {"symbol": "A", "price": 1, "size": 5, "seq": 1, "time": NOW}
    assert [(m["count"], m["volume"]) for m in live.send([tick, tick, tick | {"price": 2}])] == [(2, 10)]
