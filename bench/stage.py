"""Fresh servers for each measurement, and the clock that bursts are timed with."""

import contextlib
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psycopg
import uvloop

from tests import rig
from ticklane import settings
from tools.tick_injector import Injector, Plan, frames

POSTGRES = "shared_buffers = 2GB\nmax_wal_size = 8GB"
# A peer falls a whole burst behind, and a broker at its defaults would cut it off.
PATIENT_BROKER = 'max_pending: 1GB\nwrite_deadline: "120s"'
# Between two looks, less WAL than this is a heartbeat and not work.
_IDLE_WAL_BYTES = 200_000
_QUIET_S = 0.5


@dataclass
class Stage:
    folder: Path
    broker: rig.Nats
    postgres: rig.Postgres
    stack: contextlib.ExitStack

    def daemon(self, config=""):
        daemon = rig.Daemon(self.folder / "daemon", nats=self.broker.url, store=self.postgres.url, config=config)
        self.stack.callback(daemon.kill)
        return daemon.start()

    def injector(self, **plan):
        return Injector(Plan(**plan), settings.parse("", {"nats": self.broker.url, "store": self.postgres.url}))

    def inject(self, **plan):
        return uvloop.run(self.injector(**plan).run())

    def rate(self, send, table, rows):
        """Give rows a second, from the start of `send` to the database's last write, of whatever kind."""
        with psycopg.connect(self.postgres.url, autocommit=True) as connection:

            def ask(query):
                return connection.execute(query).fetchone()[0]

            before, started = ask(f"select count(*) from {table}"), time.monotonic()
            send()
            position, wrote = 0, time.monotonic()
            while time.monotonic() - wrote < 30:
                earlier, position = position, ask("select pg_current_wal_insert_lsn() - '0/0'")
                if position - earlier > _IDLE_WAL_BYTES:
                    wrote = time.monotonic()
                elif time.monotonic() - wrote > _QUIET_S and ask(f"select count(*) from {table}") == before + rows:
                    return rows / (wrote - started)
                time.sleep(0.02)
            sys.exit(f"{table} got {ask(f'select count(*) from {table}') - before:,} of {rows:,} rows")

    def burst_rate(self, data, table, rows):
        with contextlib.closing(rig.Wire(self.broker.url)) as wire:
            return self.rate(lambda: wire.send(data), table, rows)


@contextlib.contextmanager
def stage(broker=""):
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        stack.callback((postgres := rig.start_postgres(folder / "postgres", config=POSTGRES)).stop)
        stack.callback((nats := rig.start_nats(folder / "nats", broker)).stop)
        yield Stage(folder, nats, postgres, stack)


def burst(ticks, *, series=1_000, first=0, subject="ticks.race", **plan):
    """Give the frames of a burst. Its times span one second, from when it is likely to be sent."""
    numbers, parts = np.arange(ticks), []
    symbols, start_us = np.random.default_rng(1).integers(0, series, ticks), time.time_ns() // 1_000 + 1_500_000
    for at in range(0, ticks, 100_000):
        some = numbers[at : at + 100_000]
        parts.append(frames(Plan(**plan), subject, symbols[some], start_us + some * 10**6 // ticks, first + some)[0])
    time.sleep(max(start_us / 1e6 - time.time(), 0))
    return b"".join(parts)


def show(what, figure):
    print(f"{what:62} {figure}", flush=True)


def run(trials):
    """Run the trials that the command line names, or else all."""
    for trial in trials:
        if trial.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"\n{trial.__doc__}", flush=True)
            trial()
