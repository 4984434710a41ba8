"""A fleet under moves and faults, and ClickHouse. Usage: python -m bench.scaling [TRIAL…]"""

import asyncio
import concurrent.futures
import contextlib
import os
import random
import signal
import time
from pathlib import Path

import nats
import psycopg

from bench import files
from bench.compare import medians
from bench.stage import PATIENT_BROKER, burst, run, show, stage
from bench.ticks import records
from store.clickhouse_table import Client, parse, to_arrow
from store.sink import INSERT_ROWS_MAX
from tests import fleet, rig
from tests.support import make_engine

TICKS = 10_000_000
SOURCES = ["x", "y", "z", "d", "dd"]


@contextlib.contextmanager
def three_instances():
    with stage() as servers:
        nodes, url, daemons = fleet.start_cluster(servers.folder, servers.stack), servers.postgres.url, []
        for number, name in enumerate("abc"):
            urls = ",".join(node.url for node in nodes[number:] + nodes[:number])
            daemons.append(one := rig.Daemon(servers.folder / name, nats=urls, store=url, name=name))
            servers.stack.callback(one.kill)
            one.start()
            rig.wait_for(lambda one=one: one.get("fleet")["instances"][-1]["http"], 60)
        fleet.settled(daemons)
        yield nodes, daemons, url


def moves():
    """Three instances on three NATS nodes; 100 moves under 10,000 ticks/s, perishable and durable, with no seq"""
    with three_instances() as (nodes, daemons, url):
        feed, dice, started, made = fleet.Feed(nodes[0].url, SOURCES, 10_000), random.Random(1), time.monotonic(), 0
        time.sleep(2)
        while made < 100:
            before = daemons[0].get("fleet")["instances"]
            match = dice.choice(["*", *(f"{source}:{symbol}" for source in SOURCES for symbol in ("*", "S1", "S?"))])
            after = fleet.post(dice.choice(daemons), "move", match=match, instance=dice.choice("abc"))["instances"]
            made += [one["share"] for one in before] != [one["share"] for one in after]
        took = time.monotonic() - started
        fleet.settled(daemons)
        missing = fleet.account(feed, daemons, url)
        show(
            f"100 moves in {took:.0f} s", f"{len(feed.sent):,} ticks, {len(missing)} lost, none repeated, candles right"
        )
        show(
            "gaps; live steps back", f"{rig.sql(url, 'table ticklane.gaps')}; {feed.steps_back()} of {len(feed.live):,}"
        )


def faults():
    """The same fleet and feed, while one thing after another fails"""
    with three_instances() as (nodes, daemons, url):
        a, b, c = daemons
        for match, instance in (("x", "b"), ("d", "b"), ("y", "c"), ("dd", "c")):
            fleet.post(a, "move", match=match, instance=instance)
        fleet.settled(daemons)
        feed = fleet.Feed(nodes[2].url, SOURCES, 10_000)

        async def delete_bucket():
            async with await nats.connect(nodes[2].url) as client:
                await client.jetstream().delete_key_value("ticklane")

        def stopped():
            c.process.send_signal(signal.SIGSTOP)
            time.sleep(12)
            c.process.send_signal(signal.SIGCONT)

        marks = []
        for what, fault, mend in (
            ("a NATS node killed", lambda: rig.kill(nodes[0]), nodes[0].start),
            ("the bucket deleted", lambda: asyncio.run(delete_bucket()), bool),
            (
                "JetStream without a majority",
                lambda: list(map(rig.kill, nodes[:2])),
                lambda: [n.start() for n in nodes[:2]],
            ),
            ("the instance with x killed", b.kill, b.start),
            ("the instance with y paused for 12 s", stopped, bool),
        ):
            marks.append((what, time.time_ns()))
            fault()
            time.sleep(12)
            mend()
            time.sleep(10)
        missing = fleet.account(feed, [a, b, c], url)
        for (what, from_ns), (_, to_ns) in zip(marks, [*marks[1:], (None, 2**62)], strict=True):
            own = [feed.sent[number] for number in missing if from_ns - 10**9 <= feed.sent[number][2] < to_ns - 10**9]
            spans = {source: [time_ns for name, _, time_ns in own if name == source] for source in "xyz"}
            show(what, {source: f"{(max(ns) - min(ns)) / 1e9:.1f} s missed" for source, ns in spans.items() if ns})
        show("in all", f"{len(feed.sent):,} ticks, {len(missing):,} missing and in gaps, none repeated, candles right")


def embedded(servers):
    return f'ticks_store = "chdb://{servers.folder}/clickhouse"'


def stored_rate(daemon, send, ticks):
    """ClickHouse lives in the daemon, so it is the daemon that counts."""
    started = time.monotonic()
    send()
    assert daemon.settle(ticks, 300) == {"stored": ticks}
    return ticks / (time.monotonic() - started)


def direct_rate(threads):
    with stage() as servers, concurrent.futures.ThreadPoolExecutor(threads) as pool:
        ticks, clients = (
            records(engine := make_engine(), TICKS),
            [parse(f"chdb://{files.FOLDER.name}/direct")] * threads,
        )
        clients = list(map(Client, clients))
        clients[0].command(f"drop table if exists {clients[0].table} sync")
        clients[0].create("bench")
        tables = [
            to_arrow(engine.table, ticks[at : at + INSERT_ROWS_MAX], at) for at in range(0, TICKS, INSERT_ROWS_MAX)
        ]

        def insert(number):
            for at in range(number, len(tables), threads):
                clients[number].insert(tables[at], f"{servers.folder} {at}")

        started = time.monotonic()
        list(pool.map(insert, range(threads)))
        rate = TICKS / (time.monotonic() - started)
        clients[0].command(f"drop table {clients[0].table} sync")
        return rate


def arrow():
    """10M ticks as Arrow batches into embedded ClickHouse, beside inserting such Arrow tables directly"""

    def own():
        with stage(PATIENT_BROKER) as servers, contextlib.closing(rig.Wire(servers.broker.url)) as wire:
            daemon, data = servers.daemon(embedded(servers)), burst(TICKS, encoding="arrow", batch=10_000)
            return stored_rate(daemon, lambda: wire.send(data), TICKS)

    rate, one, two = medians(
        {"ticklane": own, "direct, one thread": lambda: direct_rate(1), "direct, two": lambda: direct_rate(2)}
    )
    show("ratios", f"{rate / one:.0%} of one thread, {rate / two:.0%} of two")


def load():
    """A file of 10M rows and 1,000 series, into embedded ClickHouse and into TimescaleDB"""
    path = files.big_file(files.ROWS, 1_000)

    def own():
        with stage() as servers:
            daemon = servers.daemon(embedded(servers))
            return stored_rate(daemon, lambda: files.load(daemon, path), files.ROWS)

    rate, other = medians({"ClickHouse": own, "TimescaleDB": lambda: files.load_rate(path)[0]})
    show("ratio", f"{rate / other:.2f}x")


def cpu_s(program):
    total = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            name, _, fields = path.read_text().rpartition(")")
            total += sum(map(int, fields.split()[11:13])) * name.endswith(f"({program}")
    return total / os.sysconf("SC_CLK_TCK")


def cost():
    """CPU time for each tick, in microseconds: the daemon, the broker and PostgreSQL"""
    batches = {"encoding": "arrow", "batch": 10_000}
    for title, store, ticks, shape in (
        ("30,000 JSON messages a second", "postgres", 600_000, None),
        ("a burst of JSON messages", "postgres", 2_000_000, {}),
        ("Arrow batches", "postgres", TICKS, batches),
        ("Arrow batches, with ClickHouse inside the daemon", "clickhouse", TICKS, batches),
        ("Arrow batches, not stored", "none", TICKS, batches),
    ):
        with stage(PATIENT_BROKER) as servers, contextlib.closing(rig.Wire(servers.broker.url)) as wire:
            configs = {"postgres": "", "clickhouse": embedded(servers), "none": 'class.default.store = "none"'}
            daemon, data = servers.daemon(configs[store]), shape is not None and burst(ticks, **shape)
            before = daemon.cpu_s, cpu_s("nats-server"), cpu_s("postgres")
            wire.send(data) if data else servers.inject(seconds=20)
            daemon.settle(ticks, 300)
            after = daemon.cpu_s, cpu_s("nats-server"), cpu_s("postgres")
            show(title, [round((end - start) * 1e6 / ticks, 2) for start, end in zip(before, after, strict=True)])


SAMPLES = {
    "BCHEUR.csv": "--format=kraken",
    "BTCUSDT-aggTrades-2026-01-01.csv": "--format=binance-aggtrades",
    "USATECH.IDXUSD_Ticks_07.04.2023-07.04.2023.csv": "--format=dukascopy --symbol=USATECH",
    "USDJPY_ticks.csv": "--format=truefx",
    "NQ.Last.txt": "--format=ninjatrader --tz=UTC",
    "binance-futures_quotes_BTCUSDT.csv": "",
    "binance-futures_trades_BTCUSDT.csv": "",
    "bitstampUSD.csv": "--format=bitcoincharts",
    "kucoin": "--format=kucoin-ticker",
    "nasdaq_trades.csv": "--map=symbol=id",
    "nifty_futures.csv": "--symbol=NIFTY --tz=Asia/Kolkata",
    "../candles/xrpeth.ticks.jsonl": "",
}


def size():
    """Bytes for each tick of real market data, and what other codecs would take"""
    with stage() as servers, psycopg.connect(servers.postgres.url, autocommit=True) as connection:
        (daemon := servers.daemon()).stop()
        for number, (name, options) in enumerate(SAMPLES.items()):
            daemon.command("load", rig.SAMPLES / "files" / name, f"--source=s{number}", *options.split())
        query = "select count(*), hypertable_size('ticklane_private.ticks') from ticklane_private.ticks"
        [(ticks, whole)] = connection.execute(query)
        [(row,)] = connection.execute("select avg(pg_column_size(t.*)) from ticklane_private.ticks t")
        show(f"PostgreSQL, {ticks:,} ticks", f"{row:.1f} bytes a row; {whole / ticks:.1f} with pages and the index")
        daemon.command("store", "copy", f"--ticks-store={(target := f'chdb://{files.FOLDER.name}/direct')}")
        client = Client(parse(target))

        def bytes_each():
            client.command(f"optimize table {client.table} final")
            sizes = """select sum(bytes_on_disk) / sum(rows),
                sumIf(bytes_on_disk, rows > 1000) / sumIf(rows, rows > 1000),
                countIf(rows <= 1000) from system.parts where active and table = 'tick_rows'"""
            every, dense, sparse = (column[0].as_py() for column in client.query(sizes).columns)
            return f"{every:.1f} bytes; {dense:.1f} without the {sparse} days that have at most 1,000 ticks"

        show("ClickHouse", bytes_each())
        floats = "price", "size", "bid", "ask", "bid_size", "ask_size"
        for columns, codecs in (
            (floats, ("LZ4", "Gorilla", "Gorilla, ZSTD(1)", "FPC, ZSTD(1)", "Delta, ZSTD(1)", "ZSTD(3)", "ZSTD(1)")),
            (("time",), ("ZSTD(1)", "DoubleDelta, ZSTD(1)", "Delta, ZSTD(1)")),
        ):
            for codec in codecs:
                changes = ", ".join(f"modify column {column} codec({codec})" for column in columns)
                client.command(f"alter table {client.table} {changes}")
                show(f"  with {columns[0]} and its like as {codec}", bytes_each())
        client.command(f"drop table {client.table} sync")


if __name__ == "__main__":
    run([moves, faults, size, arrow, load, cost])
