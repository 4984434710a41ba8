"""Loading files. Usage: python -m bench.files [TRIAL…]"""

import functools
import os
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psycopg
import pyarrow as pa
import pyarrow.csv

from bench.soak import injecting, p99_ms
from bench.stage import run, show, stage
from tests import rig

ROWS = 10_000_000
FOLDER = tempfile.TemporaryDirectory(dir="/var/tmp")
START_MS = 1_767_225_600_000
BASELINE = """create table baseline (symbol text, seq int8, price float8, size float8, ask float8, ask_size float8,
        bid float8, bid_size float8, time int8 not null);
    select create_hypertable('baseline', by_range('time', 86400000), create_default_indexes => false);
    create index on baseline (symbol, time)"""


def write(file, first, count, symbols, step_ms):
    """Write nine columns, as a KuCoin recorder does."""
    dice, numbers = np.random.default_rng(first), np.arange(first, first + count)
    mids = 100 + dice.random(count)
    sizes = [dice.random(count).round(8) for _ in range(3)]
    columns = [dice.choice(symbols, count), 10**12 + numbers, mids.round(4), sizes[0], (mids + 0.01).round(4), sizes[1]]
    columns += [(mids - 0.01).round(4), sizes[2], START_MS + (numbers * step_ms).astype(np.int64)]
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    pyarrow.csv.write_csv(pa.table(columns, list("abcdefghi")), file, options)


@functools.cache
def big_file(rows, series, step_ms=0.5):
    with (path := Path(FOLDER.name, f"{rows}-{series}.csv")).open("wb") as file:
        for first in range(0, rows, 500_000):
            write(file, first, min(500_000, rows - first), [f"SYM{n}-USDT" for n in range(series)], step_ms)
    return path


def small_files():
    """Twenty days of 100 series, with 5,000 rows over an hour in each file."""
    for day in range(20):
        (folder := Path(FOLDER.name, "small", f"{day:02}")).mkdir(parents=True)
        for symbol in (f"SYM{n}-USDT" for n in range(100)):
            with (folder / f"{symbol}_PST").open("wb") as file:
                write(file, day * 120_000, 5_000, [symbol], 720)
    return folder.parent


def load(daemon, path):
    """Run the command, and give its peak memory in MB."""
    command = [rig.TICKLANE, "load", path, "--source=bench", "--format=kucoin-ticker", *daemon.options]
    process = subprocess.Popen(command, cwd=daemon.folder, env=rig.ENVIRONMENT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert not status
    return usage.ru_maxrss >> 10


def load_rate(path, rows=ROWS, *, with_daemon=True):
    with stage() as servers:
        daemon, peaks = servers.daemon(), []
        if not with_daemon:
            daemon.stop()
        rate = servers.rate(lambda: peaks.append(load(daemon, path)), "ticklane_private.ticks", rows)
        return rate, f"the command peaks at {peaks[0]} MB" + (
            f", the daemon at {daemon.peak_memory_mb} MB" if with_daemon else ""
        )


def copy_rate(path):
    with stage() as servers, psycopg.connect(servers.postgres.url, autocommit=True) as connection:
        connection.execute("create extension timescaledb")
        connection.execute(BASELINE)
        started = time.monotonic()
        with connection.cursor().copy("copy baseline from stdin (format csv)") as copy, path.open("rb") as file:
            while data := file.read(1 << 20):
                copy.write(data)
        return ROWS / (time.monotonic() - started)


def against_copy(series):
    baseline = copy_rate(path := big_file(ROWS, series))
    show("COPY … CSV", f"{baseline:,.0f}/s")
    for with_daemon in (True, False):
        rate, memory = load_rate(path, with_daemon=with_daemon)
        show(f"load, with {'a' if with_daemon else 'no'} daemon", f"{rate:,.0f}/s, {rate / baseline:.2f}×; {memory}")


def many():
    """10M rows of 1,000 series"""
    against_copy(1_000)


def one():
    """10M rows of one series"""
    against_copy(1)


def small():
    """10M rows in 2,000 files"""
    show("load, with a daemon", "{:,.0f}/s; {}".format(*load_rate(small_files())))


def memory():
    """A file of 100M rows, with no daemon"""
    show("load", "{:,.0f}/s; {}".format(*load_rate(big_file(10 * ROWS, 1_000), 10 * ROWS, with_daemon=False)))


def beside():
    """10M rows beside 30,000 live ticks/s"""
    path = big_file(ROWS, 1_000)
    with stage() as servers:
        daemon = servers.daemon()
        with injecting(servers, seconds=45) as (injector, report, wait_until):
            wait_until(1)
            started = time.monotonic()
            load(daemon, path)
            took = time.monotonic() - started
        show("load", f"{ROWS / took:,.0f}/s, in {took:.0f} s of the 45")
        show("live age p99 while loading", f"{p99_ms(injector, 1, 1 + took)} ms")
        show("store lag", report.result()["store_lag_ms"])


if __name__ == "__main__":
    run([many, one, small, beside, memory])
