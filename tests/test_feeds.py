import contextlib
import json
import random
import signal
import subprocess
import sys
import time

import pytest

from lanes import formulas
from lanes.tick import LATEST
from lanes.units import SECOND
from tests import rig
from tests.rig import wait_for
from tests.test_formats import MAPPED, MESSAGES, T0
from tests.venue import Venue
from ticklane import Publisher, TicklaneError, api, replaying, settings


@pytest.fixture
def feed(stack):
    def start(running, venue, *arguments):
        stack.enter_context(contextlib.closing(venue))
        process = running.spawn("feed", venue.name, *arguments, *venue.options)
        stack.callback(process.wait)
        stack.callback(process.terminate)
        return process

    return start


def test_each_venue_is_fed_within_its_limits(daemon, feed):
    running, symbols = daemon(), ["AB", *(f"S{number}" for number in range(600))]
    venues = [Venue(name, symbols, [json.dumps(message) for message, _ in MESSAGES[name]]) for name in MESSAGES]
    for venue in venues:
        feed(running, venue, "AB", *["S*"] * (venue.name in ("binance", "kucoin")))
    wait_for(lambda: [len(set(venue.subscribed)) for venue in venues] == [601, 1, 1, 601] and venues[3].pings, 90)
    assert running.settle(9) == {"stored": 9}
    assert running.sql("select source from ticklane.ticks where price = 2.5 order by 1") == [
        (name,) for name in MESSAGES
    ]
    assert [venue.violations for venue in venues] == [[]] * 4
    refused = running.command("feed", "coinbase", "a-b", *venues[1].options, check=False)
    assert (refused.returncode, refused.stderr.splitlines()[-1]) == (
        1,
        "Error: coinbase does not trade a-b. Did you mean AB?",
    )


def match(number, symbol="AB"):
    return json.dumps(MESSAGES["coinbase"][1][0] | {"trade_id": number, "product_id": symbol})


def test_a_feed_reports_its_outages_and_its_record_can_be_replayed(daemon, feed, wire):
    running, venue = daemon(), Venue("coinbase", ["AB", "X"], [match(1)])
    process = feed(running, venue, "A*", "--durable", "--refresh=200ms")

    def gaps(reason="feed_away"):
        return running.sql("select symbol, from_ns, to_ns from ticklane.gaps where reason = %s order by 2", [reason])

    running.settle(1)
    venue.messages, dropped_ns = [match(1), match(4)], time.time_ns()
    venue.drop()
    assert running.settle(3) == {"stored": 2, "duplicate": 1}
    assert wait_for(lambda: [gap for gap in gaps() if gap[0] == "AB" and gap[1] < dropped_ns < gap[2]])
    assert wait_for(lambda: gaps("skipped_seq"))
    venue.messages, venue.symbols = [match(1, "AC")], ["AB", "AC", "X"]
    assert running.settle(4)["stored"] == 3
    assert "X" not in venue.subscribed
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0
    stopped_ns = time.time_ns()
    feed(running, Venue("coinbase", ["AB"]), "A*", "--durable")
    assert wait_for(lambda: [gap for gap in gaps() if gap[1] < stopped_ns < gap[2] - SECOND])
    wire.subscribe("live.*.test.AC")
    running.command("replay", "coinbase", "--into=test", "--speed=max")
    assert wait_for(wire.received)[0][1]["price"] == 2.5


def test_a_feed_starts_a_daemon_if_there_is_none(tmp_path, samples, feed):
    running, folder = rig.Daemon(tmp_path), samples / "venues"
    lines, listed = (
        (folder / "coinbase.jsonl").read_text().splitlines(),
        json.loads((folder / "coinbase_instruments.json").read_text()),
    )
    process = feed(running, Venue("coinbase", [], lines, listed), "SKL-*")
    assert wait_for(lambda: running.settle(182, 5), 120) == {"stored": 182}
    assert running.get("candles", series="coinbase:SKL-USD")["count"]
    process.terminate()
    assert process.wait(60) == 0


def test_rejects_wait_for_a_fix_and_are_then_stored_once(daemon, wire):
    running = daemon('source.x.unmapped = "reject"\nsource.y = {format = "kraken", unmapped = "reject"}')
    running.command("map", "add", "y", "XBT/USD", "BTC-USD")
    rows = [{"at": "02/03/2026 14:45", "v": [100 * n, 1]} for n in (1, 2)]
    trades = [{"symbol": s, "price": 1, "qty": 1, "timestamp": T0} for s in ("XBT/USD", "A", "B", "A")]
    wire.publish({"kind": "t", "head": {"name": "M"}, "rows": rows}, {"kind": "ping"}, b"\xff")
    wire.publish({"channel": "trade", "data": trades}, subject="durable.y")
    assert running.settle(7) == {"stored": 1, "rejected": 6}
    wait_for(lambda: running.sql("select count(*) from ticklane.rejects") == [(4,)])
    groups = json.loads(running.command("rejects", "--json").stdout)["rejects"]
    assert groups == running.get("rejects")["rejects"]
    assert [groups[0][key] for key in ("source", "count", "position")] == ["y", 3, "TICKLANE:1"]
    assert running.get("candles", match="y:*")["series"][0]["volume"] == [1]

    def replay():
        return running.command("rejects", "replay").stdout.strip()

    assert replay() == "0 stored, 0 duplicates, 0 passed over, 6 still rejected"
    (running.folder / "map.csv").write_text("Symbol;Target\nA;BTC-USD\n")
    running.command("map", "import", "y", "map.csv")
    running.configure(MAPPED + '[source.y]\nformat = "kraken"\nunmapped = "reject"')
    running.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "Reloaded" in running.log)
    assert replay() == "4 stored, 0 duplicates, 1 passed over, 2 still rejected"
    assert running.get("candles", series="y:BTC-USD")["volume"] == [3]
    assert running.get("history", series="x:M")["price"] == [1, 2]
    running.stop()
    running.command("map", "add", "y", "B", "B")
    assert replay() == "1 stored, 0 duplicates, 0 passed over, 1 still rejected"
    assert running.sql("select count(*) from ticklane.ticks") == [(6,)]
    assert running.command("map").stdout.splitlines()[1:] == ["y,A,BTC-USD", "y,B,B", "y,XBT/USD,BTC-USD"]


def test_a_stored_span_plays_into_another_source(daemon, wire, broker):
    running = daemon('source.x.format = "binance"')
    with Publisher("x", broker.url) as publisher:
        for number in range(40):
            publisher.send(
                "AB"[number % 2], time=T0 + number // 2 * SECOND, price=number, point="1Y" if number == 5 else None
            )
    running.settle(40)
    started_ns = time.time_ns()
    running.command("replay", "x:*", "--into=now", "--speed=100", f"--from={T0 + SECOND}")
    running.command("replay", "x:B", "--into=then", "--speed=max", "--keep-times", "--durable")
    (running.folder / "raw.jsonl").write_text("\n".join(json.dumps(message) for message, _ in MESSAGES["kraken"]))
    running.command("replay", "raw.jsonl", "--into=raw", "--format=kraken")
    assert running.settle(100) == {"stored": 100}
    played = running.get("history", series="now:A")
    assert (played["price"], played["time"][0] > started_ns) == (list(range(2, 40, 2)), True)
    assert running.get("history", series="then:B", to=T0 + 99 * SECOND) == running.get(
        "history", series="x:B", to=T0 + 99 * SECOND
    )
    assert running.get("last", series="raw:AB")["trade_time"] > started_ns


def test_a_derived_series_follows_its_inputs_and_is_quiet_when_one_is_stale(daemon, wire):
    running = daemon("""
        [derived]
        "fx:EURJPY" = "mid(x:EUR/USD) * mid('x:USD/JPY')"
        twice = {price = "2 * price(fx:EURJPY) / (price(x:K) - 1)", max_age = "1h"}""")
    wire.subscribe("live.*.derived.>")
    stale = {"symbol": "USD/JPY", "time": time.time_ns() - 60 * SECOND, "bid": 1, "ask": 1}
    wire.publish(stale, {"symbol": "EUR/USD", "bid": 1, "ask": 2}, {"symbol": "K", "price": 3})
    assert running.settle(3) == {"stored": 3}
    wire.publish({"symbol": "USD/JPY", "bid": 99, "ask": 101}, {"symbol": "EUR/USD", "bid": 1, "ask": 2})
    assert wait_for(wire.received)[0][1]["price"] == 150
    wire.publish({"symbol": "K", "price": 1})
    wait_for(lambda: running.sql("select count(*) from ticklane.ticks where symbol = 'K'") == [(2,)])
    assert running.sql("select distinct source, price from ticklane.ticks where source <> 'x' order by 1") == [
        ("derived", 150),
        ("fx", 150),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os').system('true')",
        "mid(x:A).real",
        "1 + 2",
        "mid(A)",
        "mid(x:A) if 1 else 2",
        "(" * 999,
        "-" * 3000 + "1",
    ],
)
def test_an_expression_is_arithmetic_over_series_or_is_refused(text):
    with pytest.raises(ValueError, match=r"\w"):
        formulas.parse("d:x", text, None)


def test_derived_series_may_not_depend_on_each_other():
    with pytest.raises(TicklaneError, match="depend on each other"):
        settings.parse('derived = {a = "price(derived:b)", b = "1 / price(derived:a)"}')


CCXT = """
import asyncio
class venue:
    async def __aenter__(self): self.left = 1; return self
    async def __aexit__(self, *_): pass
    async def watch_ticker(self, symbol): await asyncio.sleep(99)
    async def watch_trades(self, symbol):
        self.left -= 1
        assert self.left >= 0
        return [{"id": "7", "timestamp": 1772442900000, "price": 2.5, "amount": 3.0, "side": "buy"}]
"""


def test_the_ccxt_example_publishes(daemon, broker, tmp_path):
    (tmp_path / "ccxt").mkdir()
    (tmp_path / "ccxt/pro.py").write_text(CCXT)
    running, environment = daemon(), rig.ENVIRONMENT | {"PYTHONPATH": str(tmp_path), "TICKLANE_NATS": broker.url}
    subprocess.run(
        [sys.executable, rig.ROOT / "examples/ccxt_feed.py", "venue", "A/B"], env=environment, capture_output=True
    )
    running.settle(1)
    assert running.sql("select source, symbol, seq, size from ticklane.ticks") == [("venue", "A/B", 7, 3)]


def test_a_replay_merges_many_pages_in_order_of_time(daemon, wire, monkeypatch):
    running, dice = daemon(), random.Random(1)
    sent = [{"symbol": dice.choice("AAAABBC"), "time": T0 + n // 3, "price": n} for n in range(200)]
    wire.publish([*sent, {"symbol": "D", "time": T0 - 1, "price": -1}])
    running.settle(201)
    monkeypatch.setattr(replaying, "_ROWS_IN_HAND", 24)
    play = replaying.Play("y", None, T0, LATEST, True, False)
    tables = replaying._merged(api.Endpoint(f"http://{running.address}"), "x:*", play)
    found = [row for table in tables for row in table.select(["symbol", "time", "price"]).to_pylist()]
    assert [row["time"] for row in found] == [tick["time"] for tick in sent]
    assert sorted(found, key=lambda row: row["symbol"]) == sorted(sent, key=lambda tick: tick["symbol"])
