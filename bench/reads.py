"""Reads, while 30,000 ticks a second flow in. Usage: python -m bench.reads"""

import asyncio
import contextlib
import re
import socket
import subprocess
import sys
import time

import aiohttp
import numpy as np
import psycopg
import pyarrow as pa
import uvloop

from bench.stage import show, stage
from lanes.units import DAY, MINUTE, MS, SECOND
from tests import rig
from ticklane import Publisher

SERIES, TICKS_EACH = 1_000, 25_000
SYMBOLS = np.char.mod("S%07d", np.arange(SERIES))
dice = np.random.default_rng(1)


def fill(servers, daemon, source, batches):
    expected = daemon.counts()["received"]
    with Publisher(source, servers.broker.url) as publisher:
        for symbols, times_ns in batches:
            expected += (count := len(times_ns))
            prices = (100 + dice.random(count)).round(2)
            publisher.send_columns({"symbol": symbols, "time": times_ns, "price": prices, "size": np.ones(count)})
            rig.wait_for(lambda: daemon.counts()["pending"] < 400_000, 120)
    daemon.settle(expected, 300)


def fill_as_live(servers, start_ns):
    """Put one tick of each series side by side, as small live batches leave them: a series has a row on each page."""
    rig.sql(
        servers.postgres.url,
        """insert into ticklane_private.ticks (time, series, arrival, price, size)
        select ticklane_private.to_time(%s + n * 1000000000::int8), id, n, 100 + n %% 100 / 100.0, 1
        from generate_series(1, %s) as n cross join lateral (
            select id from ticklane_private.series where source = 'live' and n > 0 offset 0) as each""",
        [start_ns, TICKS_EACH],
    )


class Getter:
    """Bare HTTP on one kept connection, so that the client costs little."""

    def __init__(self, address):
        self._socket = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
        self._file = self._socket.makefile("rb")

    def __call__(self, path):
        self._socket.sendall(f"GET /api/{path} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
        head = b"".join(iter(self._file.readline, b"\r\n"))
        body = self._file.read(int(re.search(rb"Length: (\d+)", head)[1]))
        assert b" 200 " in head, body
        return body


def timed(work, items):
    times = []
    for item in items:
        started = time.perf_counter()
        work(item)
        times.append(time.perf_counter() - started)
    return np.percentile(times, [50, 99]) * 1e3


def spell(times):
    return f"p50 {times[0]:.1f} ms, p99 {times[1]:.1f} ms"


async def paced_requests(address, path_of, rate, seconds):
    """Send requests on a fixed schedule over 32 connections, and time each from when it was due."""
    times, started = [], time.perf_counter() + 0.2

    async def worker(first):
        reader, writer = await asyncio.open_connection("127.0.0.1", int(address.rpartition(":")[2]), limit=1 << 20)
        for number in range(first, rate * seconds, 32):
            await asyncio.sleep(max((due := started + number / rate) - time.perf_counter(), 0))
            writer.write(f"GET /api/{path_of(number)} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
            head = await reader.readuntil(b"\r\n\r\n")
            assert b" 200 " in head
            await reader.readexactly(int(re.search(rb"Length: (\d+)", head)[1]))
            times.append(time.perf_counter() - due)
        writer.close()

    await asyncio.gather(*map(worker, range(32)))
    return len(times) / (time.perf_counter() - started), np.percentile(times, [50, 99]) * 1e3


async def subscribers(address, source, seconds):
    ages_ms = []

    async def listen(link):
        async for message in link:
            if found := re.search(r'^{"type":"tick".*?"time":(\d+)', message.data):
                ages_ms.append((time.time_ns() - int(found[1])) / MS)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        links = [await session.ws_connect(f"http://{address}/ws?series={source}:{symbol}") for symbol in SYMBOLS]
        for link in links[:10]:
            link._response.connection.transport.pause_reading()
        tasks = [asyncio.create_task(listen(link)) for link in links[10:]]
        await asyncio.sleep(2)
        ages_ms.clear()
        await asyncio.sleep(seconds)
        for task in tasks:
            task.cancel()
        return np.percentile(ages_ms, [50, 99])


def measure_ticks(servers, get):
    query = "select * from ticklane.ticks where source = %s and symbol = %s order by time limit %s"
    with psycopg.connect(servers.postgres.url, autocommit=True) as connection:
        for source in ("live", "bulk"):

            def ours(symbol, source=source):
                assert (
                    len(pa.ipc.open_stream(get(f"history?series={source}:{symbol}&format=arrow")).read_all())
                    == TICKS_EACH
                )

            def theirs(symbol, source=source):
                assert len(connection.execute(query, [source, symbol, TICKS_EACH]).fetchall()) == TICKS_EACH

            some = SYMBOLS[:20].tolist()
            timed(ours, some)
            own, plain = timed(ours, some)[0], timed(theirs, some)[0]
            show(f"25,000 ticks written {source}", f"{own:.0f} ms, fetchall {plain:.0f} ms: {plain / own:.2f}x")


def measure_candles(daemon, get, now_ns):
    def newest(number):
        to_ns = time.time_ns()
        return f"candles?series=flow:{SYMBOLS[number * 7 % SERIES]}&interval=1m&from={to_ns - 500 * MINUTE}&to={to_ns}"

    def span(interval, from_ns, to_ns):
        return lambda n: get(
            f"candles?series=year:{SYMBOLS[n % 2]}&interval={interval}&from={from_ns - n * DAY}&to={to_ns - n * DAY}"
        )

    timed(lambda number: get(newest(number)), range(SERIES))
    rate, times = uvloop.run(paced_requests(daemon.address, newest, 2_000, 10))
    show("the newest 500 candles, 2,000 requests/s offered", f"{rate:,.0f} requests/s, {spell(times)}")
    for name, interval, length_ns in (
        ("500 older minutes", "1m", 500 * MINUTE),
        ("500 older hours", "1h", 500 * 60 * MINUTE),
        ("a day of minutes", "1m", DAY),
        ("a year of days", "1d", 365 * DAY),
    ):
        to_ns = now_ns // DAY * DAY - 2 * DAY
        show(f"{name}, uncached", spell(timed(span(interval, to_ns - length_ns, to_ns), [n % 30 for n in range(300)])))


def main(small):
    with stage() as servers:
        daemon, now_ns = servers.daemon(), time.time_ns() // SECOND * SECOND
        minutes = now_ns - MINUTE * np.arange(520, 0, -1)
        fill(servers, daemon, "flow", ((np.tile(SYMBOLS, 20), part.repeat(SERIES)) for part in np.split(minutes, 26)))
        year = now_ns - MINUTE * np.arange(400 * 1440, 1440, -5 if small else -1)
        fill(
            servers,
            daemon,
            "year",
            ((np.tile(SYMBOLS[:2], len(part)), part.repeat(2)) for part in np.array_split(year, 40)),
        )
        old_ns, symbols = now_ns // DAY * DAY - DAY, SYMBOLS[: 40 if small else SERIES]
        fill(servers, daemon, "live", [(symbols, np.full(len(symbols), old_ns))])
        fill_as_live(servers, old_ns)
        fill(
            servers,
            daemon,
            "bulk",
            (
                (part.repeat(TICKS_EACH), np.tile(old_ns + MS * np.arange(TICKS_EACH), len(part)))
                for part in np.split(symbols, len(symbols) // 10)
            ),
        )
        rig.wait_for(
            lambda: (
                daemon.sql("select count(*) from ticklane_private.unrolled where day < %s", [now_ns // DAY]) == [(0,)]
            ),
            300,
        )
        daemon.sql("vacuum analyze")
        daemon.sql("checkpoint")
        show("rows in the store", f"{daemon.sql("select approximate_row_count('ticklane_private.ticks')")[0][0]:,}")
        command = [
            sys.executable,
            "-m",
            "tools.tick_injector",
            "--source=flow",
            "--seconds=600",
            "--unwatched",
            *daemon.options[:2],
        ]
        with subprocess.Popen(command) as injector, contextlib.ExitStack() as stack:
            stack.callback(injector.kill)
            time.sleep(12)
            get = Getter(daemon.address)

            def open_chart(symbol):
                return get(f"history?series=flow:{symbol}&from={time.time_ns() - 10 * SECOND}")

            show("opening a chart from the window, about 300 ticks", spell(timed(open_chart, SYMBOLS)))
            measure_ticks(servers, get)
            measure_candles(daemon, get, now_ns)
            show("live age at 1,000 WebSockets, 10 stalled", spell(uvloop.run(subscribers(daemon.address, "flow", 10))))
            show(
                "inflow meanwhile", f"{max(source['rate'] for source in daemon.get('status')['sources']):,.0f} ticks/s"
            )


if __name__ == "__main__":
    main("--small" in sys.argv)
