"""Every way of reading, through a real daemon."""

import asyncio
import json
import threading
import time
from datetime import UTC, datetime
from unittest import mock

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

from lanes.units import DAY, MINUTE, SECOND
from live import http, openapi
from tests.rig import wait_for
from ticklane import AsyncClient, Client, GapWarning, Publisher, ReadError, terminal

START = 1_767_225_600 * SECOND
TICKS = [
    {"symbol": "BRK.B", "time": START, "bid": 9, "ask": 11},
    {"symbol": "BRK.B", "time": START + 1, "price": 10, "size": 2, "side": "buy", "seq": 1},
    {"symbol": "BRK.B", "time": START + MINUTE, "price": 12.5, "size": 3},
    {"symbol": "EUR/USD", "time": START, "bid": 1.0, "ask": 1.5},
    {"symbol": "SOFR", "time": START, "point": "=5Y", "price": 4},
    {"symbol": "SOFR", "time": START + 5, "point": "1Y", "price": 3},
]


@pytest.fixture
def loaded(daemon, wire):
    running = daemon()
    wire.publish(TICKS)
    running.settle(len(TICKS))
    return running


def test_each_read_gives_the_same_on_http_nats_and_the_command_line_also_after_a_restart(loaded, wire):
    brk = {"series": "x:BRK.B", "time": START + MINUTE, "price": 12.5, "size": 3, "trade_time": START + MINUTE}
    brk |= {"bid": 9, "ask": 11, "quote_time": START}
    first = {"point": "=5Y", "time": START, "price": 4, "trade_time": START}
    listed = {"series": "x:EUR/USD", "class": "default", "subject": "live.default.x.EUR%2FUSD"}
    listed |= {"description": None, "tick_size": None, "max_age_ns": 5 * SECOND, "silent_after_ns": 15 * MINUTE}
    listed |= {"timezone": "UTC", "session_ns": 1_440 * MINUTE, "status": "active", "owner": "main"}
    listed |= {"rate": mock.ANY, "metadata": None}
    cases = [
        ("last", {"series": "x:BRK.B"}, brk),
        ("last", {"match": "x:B*"}, {"series": [brk]}),
        ("asof", {"series": "x:SOFR", "at": "2026-01-01T00:00:00Z"}, {"points": [first]}),
        ("asof", {"series": "x:BRK.B", "at": START + MINUTE, "max_age": "1s"}, {"price": 12.5, "bid": None}),
        ("series", {"match": "*/*"}, {"series": [listed | {"first_seen": START, "last_seen": START}]}),
        ("history", {"series": "x:BRK.B", "with_quotes": True}, {"price": [10, 12.5], "bid": [9, 9], "seq": [1, None]}),
        ("history", {"series": "x:SOFR", "to": START + 5}, {"point": ["=5Y"], "next": None, "gaps": []}),
        ("history", {"series": "x:EUR/USD"}, {"seq": [None], "price": [None], "side": [None], "bid": [1]}),
        ("gaps", {"series": "x:SOFR", "to": START, "limit": 1}, {"gaps": []}),
        ("candles", {"series": "x:BRK.B", "interval": "5m"}, {"time": [START], "close": [12.5], "volume": [5]}),
        ("candles", {"series": "x:EUR/USD", "interval": "1mo"}, {"open": [1.25], "count": [1]}),
        ("candles", {"series": "x:SOFR", "point": "1Y"}, {"close": [3]}),
    ]
    for _ in range(2):
        for name, parameters, part in cases:
            reply = loaded.get(name, **parameters)
            assert {key: reply.get(key) for key in part} == part
            assert json.loads(wire.request(f"ticklane.{name}", parameters)) == reply
            subject, *rest = parameters.items()
            options = [f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}") for key, value in rest]
            assert json.loads(loaded.command(name, subject[1], *options, "--json").stdout) == reply
        assert [reply["series"] for reply in loaded.get("candles", match="*")["series"]] == ["x:BRK.B", "x:EUR/USD"]
        loaded.stop()
        loaded.start()
    assert json.loads(wire.request("ticklane.status", b""))["ticks"]["received"] == 0
    assert loaded.command("last", "x:SOFR").stdout.splitlines()[1].startswith('"x:SOFR","')
    assert '"\'=5Y"' in loaded.command("history", "x:SOFR").stdout


def test_a_bad_request_names_its_parameter(loaded, wire):
    cases = [
        ("last?series=x:BRK.A", 404, "series: there is no x:BRK.A. Did you mean x:BRK.B?"),
        ("last?series=brk.b", 404, "Did you mean x:BRK.B?"),
        ("last", 400, "series: give either"),
        ("last?series=x:a%00", 400, "series:"),
        ("history?series=x:SOFR&from=2&to=1", 400, "from: 2 is after to"),
        ("history?series=x:SOFR&to=2026-01-01", 400, "to: '2026-01-01' is a date with no zone"),
        ("history?series=x:SOFR&from=20260101", 400, "Write for example 2026-01-01T00:00Z"),
        ("history?series=x:SOFR&to=2026-01-01T09:00", 400, "has no offset"),
        ("history?series=x:*", 404, "This takes one series"),
        ("history?series=x:SOFR&limit=0", 400, "limit:"),
        ("history?series=x:SOFR&cursor=zz", 400, "cursor:"),
        ("history?series=x:SOFR&form=1", 400, "form: there is no such parameter"),
        ("history?series=x:SOFR&point=2Y", 404, "point: x:SOFR has no 2Y"),
        ("candles?series=x:SOFR", 400, "point: x:SOFR is a curve"),
        ("candles?series=x:BRK.B&interval=5x", 400, "interval: '5x' is not an interval"),
        ("candles?series=x:BRK.B&tz=../etc", 400, "tz:"),
        ("asof?series=x:SOFR", 400, "at: this parameter is needed"),
        ("nothing", 404, "Not Found"),
    ]
    for path, status, words in cases:
        found, body = loaded.fetch(f"/api/{path}")
        assert (found, words in json.loads(body)["error"]["message"]) == (status, True), body
    assert json.loads(wire.request("ticklane.last", b"[1"))["error"]["code"] == "bad_parameter"
    wire.subscribe("ticks.>")
    wire.send(b"PUB ticklane.status ticks.x 0\r\n\r\nPUB ticklane.\xff a 0\r\n\r\n")
    assert json.loads(wire.request("ticklane.nothing", {}))["error"]["code"] == "unknown_read"
    assert not [subject for subject, _ in wire.received() if subject.startswith("ticks")]


def test_another_origin_reads_nothing_unless_it_is_listed(daemon):
    running = daemon('origins = ["https://charts.example"]')
    for path in ("/api/series", "/udf/config", "/ws"):
        assert (
            running.fetch(path, {"Origin": "https://evil.example"})[0]
            == running.fetch(path, {"Host": "evil.example:80"})[0]
            == 403
        )
    assert [
        running.fetch("/api/series", {"Origin": o})[0] for o in ("https://charts.example", f"http://{running.address}")
    ] == [200, 200]
    assert running.fetch("/api/history", {"Origin": "https://charts.example"}, method="DELETE")[0] == 403


def test_the_openapi_document_has_exactly_the_routes():
    app = http.application(
        mock.Mock(), mock.AsyncMock(), mock.AsyncMock(), mock.Mock(), origins=(), problem=str, change=None
    )
    paths = openapi.document()["paths"]
    assert {(route.resource.canonical, route.method.lower()) for route in app.router.routes()} == {
        (path, method) for path, methods in paths.items() for method in methods
    }
    assert "$ref" not in json.dumps(paths)
    assert {p["name"] for p in paths["/api/asof"]["get"]["parameters"] if p["required"]} == {"at"}


def test_the_client_gives_tables_and_warns_of_gaps(loaded):
    client = Client(loaded.address)
    frame = client.history("x:BRK.B", datetime(2026, 1, 1, tzinfo=UTC), kind="trades").to_pandas()
    assert (list(frame["price"]), frame["time"][0].value, str(frame["time"].dt.tz)) == ([10, 12.5], START + 1, "UTC")
    assert pl.DataFrame(client.candles(match="*", interval="1d"))["close"].to_list() == [12.5, 1.25]
    assert client.asof("x:SOFR", at=np.datetime64("2026-02-01"))["price"].to_pylist() == [4, 3]
    assert client.history("x:BRK.B", limit=2)["price"].to_pylist() == [None, 10]
    assert (client.whoami()["party"], client.fleet()["instances"][0]["share"]) == (None, ["*"])
    assert "received" in client.status(trend=5)["trend"]
    assert client.series()["series"].to_pylist() == ["x:BRK.B", "x:EUR/USD", "x:SOFR"]
    assert asyncio.run(AsyncClient(loaded.address).last("x:BRK.B")) == client.last("x:BRK.B")
    with pytest.raises(ReadError, match="Did you mean") as error:
        client.last("x:SOFT")
    assert error.value.code == "unknown_series"
    loaded.kill()
    loaded.start()
    with pytest.warns(GapWarning, match="crash"):
        assert json.loads(client.history("x:BRK.B").schema.metadata[b"gaps"])[0]["reason"] == "crash"


def test_a_long_run_of_tied_ticks_pages_within_the_brokers_limit_and_exports(daemon, broker, wire, tmp_path):
    running, prices = daemon(), np.arange(130_000) / 7
    with Publisher("x", broker.url) as publisher:
        publisher.send_columns({"price": prices, "time": np.full(len(prices), START)}, symbol="A")
        publisher.send("B", price=1, time=START)
    running.settle(len(prices) + 1)
    found, cursor = [], None
    while (page := json.loads(wire.request("ticklane.history", {"series": "x:A", "cursor": cursor, "limit": 200_000})))[
        "next"
    ]:
        found, cursor = found + page["price"], page["next"]
    assert found + page["price"] == prices.tolist() == Client(running.address).history("x:A")["price"].to_pylist()
    for name, read in (("a.parquet", pyarrow.parquet.read_table), ("a.csv", pyarrow.csv.read_csv)):
        running.command("export", "x:*", tmp_path / name)
        table = read(tmp_path / name)
        assert (table["price"].to_pylist(), table["symbol"][-1].as_py()) == ([*prices, 1], "B")
        assert table["time"].cast(pa.int64())[0].as_py() == START
    assert "Did you mean" in running.command("export", "x:AA", tmp_path / "b.csv", check=False).stderr
    assert not list(tmp_path.glob("b.csv*"))


def test_history_is_whole_while_ticks_flow_and_the_window_answers_while_the_store_is_down(daemon, wire, store, proxy):
    link, done, sent = proxy(store), threading.Event(), [0]
    running = daemon("[class.default]\nwindow_ticks = 50", store=link.url)

    def feed():
        while not done.is_set():
            wire.publish(*({"symbol": "A", "price": sent[0] + n, "size": 1} for n in range(7)))
            sent[0] += 7
            time.sleep(0.001)

    (feeder := threading.Thread(target=feed)).start()
    try:
        wait_for(lambda: running.counts()["received"])
        for _ in range(60):
            received = running.counts()["received"]
            prices = Client(running.address).history("x:A")["price"].to_pylist()
            counted = sum(running.get("candles", series="x:A")["count"])
            assert prices == list(range(len(prices)))
            assert received <= len(prices) <= counted <= sent[0] + 7
    finally:
        done.set()
        feeder.join()
    running.settle(sent[0])
    link.cut()
    wire.publish({"symbol": "A", "price": -1, "time": (start := (time.time_ns() // SECOND + 1) * SECOND)})
    wait_for(lambda: running.get("last", series="x:A")["price"] == -1)
    assert running.get("history", series="x:A", from_=start)["price"] == [-1]
    assert running.get("candles", series="x:A", from_=start, interval="1s")["close"] == [-1]
    assert running.get("history", series="x:A")["error"]["code"] == "store_away"


def test_delete_shows_first_then_mends_candles_last_and_the_window(daemon, wire):
    running, now = daemon(), time.time_ns() // MINUTE * MINUTE - MINUTE
    wire.publish(
        ticks := [
            {"symbol": "A", "time": now + n, "price": price, "size": 1, "seq": n} for n, price in enumerate((5, 6, 999))
        ]
    )
    running.settle(3)
    assert running.get("candles", series="x:A", interval="1d")["high"] == [999]
    span = ("delete", "x:A", f"--from={now + 2}", f"--to={now + 9}")
    refused = running.command(*span, input="n\n", check=False)
    assert ("999" in refused.stdout, refused.returncode, running.get("last", series="x:A")["price"]) == (True, 1, 999)
    assert "Deleted 1 ticks" in running.command(*span, input="y\n").stdout
    assert [running.get("candles", series="x:A", interval=i, from_=now - DAY)["high"] for i in ("1s", "1m", "1d")] == [
        [6]
    ] * 3
    assert (running.get("last", series="x:A")["price"], running.get("history", series="x:A", from_=now)["price"]) == (
        6,
        [5, 6],
    )
    assert running.sql("select high, volume from ticklane.candles") == [(6, 2)]
    wire.publish(ticks)
    assert running.settle(6) == {"stored": 4, "duplicate": 2}


def test_movers_rank_this_session_and_flag_highs_and_lows(daemon, wire):
    zone = f"Etc/GMT{datetime.now(UTC).hour - 12:+}"
    running, now = daemon(f'[class.default]\ntimezone = "{zone}"'), time.time_ns()
    past = {"UP": (200, 90, 100, 110), "DOWN": (90, 100, 100, 80), "FLAT": (1, 2, 1, 1), "GONE": (1, 1, 1, None)}
    days = list(zip((200, 20, 1, 0), zip(*past.values(), strict=True), strict=True))
    wire.publish([
        {"symbol": symbol, "time": now - ago * DAY, "price": price, "size": 500 if symbol == "FLAT" else 10}
        for ago, prices in days for symbol, price in zip(past, prices, strict=True) if price
    ])  # fmt: skip
    running.settle(15)
    down, up, _ = running.get("movers")["movers"]
    assert (down["series"], down["change"], down["change_percent"], down["month_low"], down["year_low"]) == (
        "x:DOWN",
        -20,
        -20,
        True,
        True,
    )
    assert (up["month_high"], up["year_high"], up["value"]) == (True, False, 1100)
    assert [running.get("movers", by=by, limit=1)["movers"][0]["series"] for by in ("volume", "value")] == [
        "x:FLAT",
        "x:UP",
    ]
    assert running.command("movers", "x:U*").stdout.splitlines()[1].startswith('"x:UP"')


def test_udf_speaks_tradingviews_protocol(daemon, wire):
    running = daemon(
        '[class.futures]\nmatch = ["cme:*"]\ntimezone = "America/Chicago"\nsession = "17:00-16:00 Sun-Thu"'
    )
    monday = START + 4 * DAY
    wire.publish(
        [{"symbol": "ES", "time": monday + n * 3600 * SECOND, "price": 0.00000512, "size": 1} for n in range(30)],
        subject="ticks.cme",
    )
    running.settle(30)

    def udf(path):
        return json.loads(running.fetch(f"/udf/{path}")[1])

    seconds = monday // SECOND
    assert (udf("config")["supports_search"], udf("config")["supports_group_request"]) == (True, False)
    assert abs(udf("time") - time.time()) < 60
    assert [found["ticker"] for found in udf("search?query=es&type=&exchange=&limit=5")] == ["cme:ES"]
    symbol = udf("symbols?symbol=CME:ES")
    assert [symbol[key] for key in ("ticker", "session", "timezone", "pricescale")] == [
        "cme:ES",
        "1700-1600:23456",
        "America/Chicago",
        10**8,
    ]
    assert udf(f"history?symbol=cme:ES&resolution=60&from={seconds}&to={seconds + 7200}")["t"] == [
        seconds,
        seconds + 3600,
    ]
    assert udf(f"history?symbol=cme:ES&resolution=1&from={seconds + DAY // SECOND}&to={seconds + 7200}&countback=1")[
        "t"
    ] == [seconds + 3600]
    days = udf(f"history?symbol=ES&resolution=D&from=0&to={seconds + 86401}")
    assert (days["s"], days["t"], days["v"]) == ("ok", [seconds, seconds + 86400], [22, 7])
    assert udf(f"history?symbol=cme:ES&resolution=1&from={seconds + 60}&to={seconds + 120}") == {
        "s": "no_data",
        "nextTime": seconds,
    }
    assert udf("symbols?symbol=nothing") == {"s": "error", "errmsg": "unknown_symbol"}
    assert udf("history?symbol=cme:ES&resolution=1T&from=0&to=1")["errmsg"].startswith("resolution")


def test_a_table_that_is_too_wide_goes_on_below_with_its_cells_whole(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    row = ["x:BRK.B", START, 470.25, START + 1]
    terminal.print_table(["series", "time", "price", "trade_time"], [row], times=("time", "trade_time"))
    assert [line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("x:")] == [
        ["x:BRK.B", "2026-01-01T00:00:00Z", "470.25"],
        ["x:BRK.B", "2026-01-01T00:00:00.000000001Z"],
    ]
