"""ticklane beside its peers and its limits. Usage: python -m bench.compare [TRIAL…]"""

import concurrent.futures
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psycopg

from bench.stage import PATIENT_BROKER, burst, run, show, stage
from bench.ticks import copy_batches
from store import schema
from tests import rig

TICKS = 2_000_000
ROUNDS = 3
PEERS = Path(__file__).with_name("peers")
TABLE = "ticklane_private.ticks"
PEER_TABLE = """create extension timescaledb;
    create table peer (at timestamptz not null, price float8, size float8, seq int8, symbol text, time int8, diff int2);
    select create_hypertable('peer', by_range('at', interval '1 day'), create_default_indexes => false);
    create index on peer (symbol, at)"""


def peer_python():
    python = (folder := rig.CACHE / "peers") / "bin/python"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", PEERS / "requirements.txt"], check=True)
        (folder / "ready").touch()
    return python


def peer_rate(name):
    with stage(PATIENT_BROKER) as servers:
        rig.sql(servers.postgres.url, PEER_TABLE)
        command = [peer_python(), PEERS / f"on_{name}.py", servers.broker.url, servers.postgres.url]
        peer = servers.stack.enter_context(subprocess.Popen(command, cwd=servers.folder, stderr=subprocess.DEVNULL))
        servers.stack.callback(peer.kill)
        time.sleep(6)
        return servers.burst_rate(burst(TICKS), "peer", TICKS)


def own_rate(**shape):
    with stage(PATIENT_BROKER) as servers:
        servers.daemon()
        return servers.burst_rate(burst(TICKS, **shape), TABLE, TICKS)


def raw_rate(connections):
    """COPY data that is ready and sorted by series."""
    with stage() as servers:
        with psycopg.connect(servers.postgres.url, autocommit=True) as connection:
            schema.migrate(connection)
        lanes = copy_batches(TICKS, 50_000, connections)

        def write(batches):
            with psycopg.connect(servers.postgres.url, autocommit=True) as connection:
                for statement, data in batches:
                    with connection.cursor().copy(statement) as copy:
                        copy.write(data)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            return servers.rate(lambda: list(pool.map(write, lanes)), TABLE, TICKS)


def medians(contestants):
    rounds = [{name: measure() for name, measure in contestants.items()} for _ in range(ROUNDS)]
    rates = {name: statistics.median(found[name] for found in rounds) for name in contestants}
    for name, rate in rates.items():
        show(name, f"{rate:>9,.0f} ticks/s  ({', '.join(f'{found[name]:,.0f}' for found in rounds)})")
    return list(rates.values())


def race():
    """A burst of 2M one-tick JSON messages over 1,000 series, NATS to committed rows"""
    contestants = {
        "ticklane": own_rate,
        "Pathway": lambda: peer_rate("pathway"),
        "asyncio": lambda: peer_rate("asyncio"),
    }
    own, pathway, plain = medians(contestants)
    show("ratios", f"{own / pathway:.2f}x Pathway, {own / plain:.2f}x asyncio")


def arrow():
    """The same ticks as Arrow batches of 10,000, beside raw binary COPY into the same table"""
    raw = {"raw COPY, one connection": lambda: raw_rate(1), "raw COPY, two connections": lambda: raw_rate(2)}
    own, one, two = medians({"ticklane": lambda: own_rate(encoding="arrow", batch=10_000)} | raw)
    show("ratios", f"{own / one:.0%} of one connection, {own / two:.0%} of two")


def many_series():
    """The burst over 100,000 series that are already known, beside 1,000"""
    memory = []

    def known(series):
        with stage(PATIENT_BROKER) as servers:
            daemon = servers.daemon()
            servers.burst_rate(burst(TICKS // 2, series=series), TABLE, TICKS // 2)
            rate = servers.burst_rate(burst(TICKS, series=series, first=TICKS), TABLE, TICKS)
            memory.append(daemon.peak_memory_mb)
            return rate

    many, few = medians({"100,000 series": lambda: known(100_000), "1,000 series": lambda: known(1_000)})
    show("ratio and peak memory", f"{many / few:.0%}, {max(memory)} MB")


def durable():
    """JSON arrays of 100 ticks, on the durable tier and the perishable one"""
    shape = {"encoding": "array", "batch": 100}
    kept, plain = medians(
        {"durable": lambda: own_rate(subject="durable.race", **shape), "perishable": lambda: own_rate(**shape)}
    )
    show("ratio", f"{kept / plain:.0%}")


def steady():
    """30,000 one-tick messages a second over 1,000 series, for 20 s"""
    for interval in ("100ms", "0s"):
        with stage() as servers:
            servers.daemon(f'[class.default]\ninterval = "{interval}"')
            servers.inject(seconds=1)
            report = servers.inject(seconds=20)
            for key in ("live_age_ms", "store_lag_ms", "send_lateness_ms", "every_tick_stored_once"):
                show(f"interval {interval}: {key}", report[key])


def idle():
    """Warm start and idle cost"""
    with stage() as servers:
        daemon = servers.daemon()
        servers.inject(seconds=1)
        daemon.stop()
        started = time.monotonic()
        daemon.start()
        show("start to ready", f"{time.monotonic() - started:.2f} s")
        time.sleep(2)
        before = daemon.cpu_s
        time.sleep(15)
        show("idle", f"{(daemon.cpu_s - before) / 15:.1%} of a core, {daemon.memory_mb} MB")


if __name__ == "__main__":
    run([race, arrow, many_series, durable, steady, idle])
