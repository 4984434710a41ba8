"""The main job, through a real daemon."""

import json
import signal
import subprocess
import sys
import time
import tomllib
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from prometheus_client.parser import text_string_to_metric_families

import ticklane
from tests.rig import ENVIRONMENT, ROOT, TICKLANE, wait_for
from ticklane import Publisher, TicklaneError

SYMBOLS = {
    "BRK.B": "BRK%2EB", "EUR/USD": "EUR%2FUSD", "EUR.USD": "EUR%2EUSD", "A B": "A%20B", "*": "%2A", ">": "%3E",
    "日経": "%E6%97%A5%E7%B5%8C", "brk.b": "brk%2Eb",
    "'); drop table x;--\r\n": "%27%29%3B%20drop%20table%20x%3B--%0D%0A",
}  # fmt: skip


def test_real_trades_come_back_exactly(samples, daemon, wire):
    running, lines = daemon(), (samples / "candles/xrpeth.ticks.jsonl").read_bytes().splitlines()
    wire.publish(*lines, subject="ticks.binance")
    assert running.settle(len(lines)) == {"stored": len(lines)}
    rows = running.sql("select symbol, time_ns / 1000000, price, size, side, seq from ticklane.ticks order by arrival")
    assert rows == [tuple(json.loads(line).values()) for line in lines]


def test_awkward_symbols_stay_distinct_live_and_stored_and_tiny_prices_survive(daemon, wire):
    running, now = daemon(), time.time_ns()
    wire.subscribe("live.>")
    wire.publish(*({"symbol": symbol, "price": 0.00000001 * (n + 1), "time": now} for n, symbol in enumerate(SYMBOLS)))
    expected = {symbol: 0.00000001 * (n + 1) for n, symbol in enumerate(SYMBOLS)}
    live = wait_for(lambda: len(found := wire.received()) == len(SYMBOLS) and found)
    assert {subject: (m["series"], m["price"], m["time"]) for subject, m in live} == {
        f"live.default.x.{SYMBOLS[symbol]}": (f"x:{symbol}", price, now) for symbol, price in expected.items()
    }
    running.settle(len(SYMBOLS))
    assert dict(running.sql("select symbol, price from ticklane.ticks where time_ns = %s", [now])) == expected
    assert dict(running.sql("select symbol, subject from ticklane.series")) == {
        s: f"live.default.x.{t}" for s, t in SYMBOLS.items()
    }


def test_each_tick_gets_one_fate_and_garbage_is_kept_logged_sparingly_and_harms_nothing(daemon, wire):
    running = daemon('[class.off]\nmatch = ["x:OFF"]\nstore = "none"')
    wire.subscribe("live.>")
    old = {"symbol": "OLD", "price": 1, "seq": 1, "time": time.time_ns() - 60 * 10**9}
    wire.publish(*[b"\xff{"] * 500, old, old, {"symbol": "OFF", "price": 1})
    wire.publish(old, subject=b"ticks.\xff")
    wire.publish({"symbol": "NEW", "price": 1})
    assert running.settle(505) == {"stored": 2, "duplicate": 1, "rejected": 501, "unstored": 1}
    assert [subject for subject, _ in wire.received()] == ["live.off.x.OFF", "live.default.x.NEW"]
    wait_for(lambda: running.sql("select count(*) from ticklane.rejects where body = %s", [b"\xff{"]) == [(500,)])
    wait_for(lambda: running.sql("select from ticklane.events where message like '%neither one JSON object%'"))
    assert len([line for line in map(json.loads, running.log.splitlines()) if "Rejected" in line["message"]]) <= 3
    metrics = text_string_to_metric_families(running.fetch("/metrics")[1].decode())
    samples = {(s.name, *s.labels.values()): s.value for family in metrics for s in family.samples}
    assert samples["ticklane_ticks_total", "stored"] == 2
    assert samples["ticklane_source_gated_ticks_total", "x"] == samples["ticklane_lane_state", "0", "live"] == 1


def test_sigterm_writes_what_is_held_sends_the_last_values_and_exits_0(daemon, wire):
    running = daemon('[class.default]\ninterval = "1h"')
    wire.subscribe("live.>")
    wire.publish(*({"symbol": "A", "price": n, "time": 1799168915} for n in range(150_000)))
    wire.publish({"symbol": "B", "price": 1}), wait_for(wire.received), wire.publish({"symbol": "B", "price": 2})
    assert running.stop() == 0
    assert running.sql("select array_agg(price::int order by arrival) from ticklane.ticks where symbol = 'A'") == [
        (list(range(150_000)),)
    ]
    assert [message["price"] for _, message in wire.received()] == [1, 2]


def test_sighup_reloads_the_policy_without_losing_a_tick_and_a_bad_file_changes_nothing(daemon, wire):
    running = daemon()
    wire.subscribe("live.fx.>")
    running.configure('[class.fx]\nmatch = ["x:A"]\ninterval = "0s"')
    for n in range(50):
        wire.publish(*[{"symbol": "A", "price": 1}] * 100)
        if n == 25:
            running.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "Reloaded" in running.log)
    running.configure('[class.fx]\nmatch = ["x:A"]\nmax_age = "soon"')
    running.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "class.fx.max_age" in running.log)
    wire.publish({"symbol": "A", "price": 2})
    wait_for(lambda: 2 in [message["price"] for _, message in wire.received()])
    assert running.settle(5001) == {"stored": 5001}
    wait_for(lambda: running.sql("select class from ticklane.series") == [("fx",)])
    assert "class.fx.max_age" in running.command("config", check=False).stderr
    running.configure("")
    shown = tomllib.loads(running.command("config").stdout)
    assert (shown["class"]["fx"]["interval"], shown["store"].split("@")[0]) == ("0s", "postgresql://ticklane:***")


def test_the_publisher_takes_single_ticks_and_every_kind_of_columns(daemon, broker):
    running, when = daemon(), datetime(2026, 1, 5, 10, tzinfo=UTC)
    columns = {"symbol": ["A", "B"], "time": [when, when], "price": [1.5, None], "bid": [None, 2.5]}
    stamps = np.array(["2026-01-05T10"] * 2, "M8[s]")
    arrays = {
        "symbol": np.array(["A", "B"]),
        "time": stamps,
        "price": np.array([1.5, np.nan]),
        "bid": np.array([np.nan, 2.5]),
    }
    with Publisher("py", broker.url) as publisher:
        publisher.send("A", price=Decimal("1.5"), time=when)
        publisher.send("B", bid=np.float32(2.5), time=stamps[0])
        records = np.rec.fromarrays(list(arrays.values()), names=list(arrays))
        for kind in (
            arrays,
            records,
            pd.DataFrame(columns).set_index("time"),
            pl.DataFrame(columns),
            pa.table(columns),
        ):
            publisher.send_columns(kind)
        publisher.send_columns({"price": np.arange(400_000.0)}, symbol="MANY")
        with pytest.raises(TicklaneError, match="no zone"):
            publisher.send_columns(pd.DataFrame(arrays))
        with pytest.raises(TicklaneError, match="not a valid number"):
            publisher.send("A", price=float("nan"))
    assert running.settle(400_012) == {"stored": 400_012}
    rows = running.sql("select symbol, time, price, bid from ticklane.ticks where symbol <> 'MANY' order by arrival")
    assert rows == [("A", when, 1.5, None), ("B", when, None, 2.5)] * 6
    assert running.sql("select sum(price) from ticklane.ticks where symbol = 'MANY'") == [(np.arange(400_000).sum(),)]


def test_the_public_surface_is_short():
    assert all(getattr(ticklane, name) for name in ticklane.__all__)
    assert ticklane.__all__ == ["AsyncClient", "Client", "GapWarning", "Publisher", "ReadError", "TicklaneError"]


def test_tail_status_and_sql_show_that_it_works(daemon, wire):
    running = daemon()
    command = [TICKLANE, "tail", "x:=A.B", "-n", "1", *running.options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as tail:
        wait_for(
            lambda: (
                wire.publish({"symbol": "Z", "price": 9}, {"symbol": "=A.B", "price": -1.5}) or tail.poll() is not None
            )
        )
        assert json.loads(tail.stdout.read())["price"] == -1.5
    running.settle(2)
    assert (
        running.command("sql", "select symbol, price from ticks where price < 0 limit 1").stdout
        == "symbol,price\n'=A.B,-1.5\n"
    )
    assert "=A.B" in running.command("sql", input="select symbol from series;").stdout
    assert "store lag" in running.command("status").stdout
    assert "does not exist" in running.command("sql", "select * from nothing", check=False).stderr
    assert running.fetch("/api/status", {"Host": "evil.example"})[0] == 403
    running.stop()
    assert "No daemon answers" in running.command("status", check=False).stderr


@pytest.mark.parametrize("encoding", ["json", "array", "arrow"])
def test_the_injector_reports_on_what_it_sent(daemon, encoding):
    running = daemon()
    options = ["--rate=2000", "--seconds=0.5", "--series=20", "--skew=1", "--burst=2", "--burst-seconds=0.25", "--json"]
    command = [
        sys.executable,
        ROOT / "tools/tick_injector.py",
        *options,
        f"--encoding={encoding}",
        *running.options[:2],
    ]
    report = json.loads(subprocess.check_output(command, env=ENVIRONMENT))
    assert (report["sent"], report["every_tick_stored_once"], running.counts()["stored"]) == (2000, True, 2000)
    assert 0 < report["store_lag_ms"]["p50"] <= report["store_lag_ms"]["max"]
    assert 0 < report["live_age_ms"]["p50"] <= report["live_age_ms"]["max"]
