"""Overload and failure at length. Usage: python -m bench.soak [TRIAL…]"""

import concurrent.futures
import contextlib
import random
import sys
import threading
import time

import numpy as np
import uvloop

from bench.stage import run, show, stage
from lanes.units import MS, SECOND
from tests import rig
from ticklane import Publisher

KILLS = 50


def check(what, holds):
    show(what, "yes" if holds else "NO")
    if not holds:
        sys.exit(1)


def p99_ms(injector, from_s=0, to_s=10**6):
    """Give the live age of the ticks that were due in a stretch of the run."""
    due_ns, ages_ns = map(np.concatenate, zip(*injector.live_ages, strict=True))
    due_s = (due_ns - injector.start_ns) / SECOND
    return round(float(np.percentile(ages_ns[(due_s >= from_s) & (due_s < to_s)], 99)) / MS, 1)


@contextlib.contextmanager
def injecting(servers, **plan):
    injector = servers.injector(**plan)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        report = pool.submit(uvloop.run, injector.run())
        rig.wait_for(lambda: injector.start_ns)
        yield (
            injector,
            report,
            lambda second: time.sleep(max(second - (time.time_ns() - injector.start_ns) / SECOND, 0)),
        )


def overload():
    """30,000 ticks/s, then ten times that for 10 s, with the broker at its default limits"""
    with stage() as servers:
        daemon = servers.daemon()
        with injecting(servers, seconds=10, burst=10, burst_seconds=10) as (injector, report, wait_until):
            wait_until(16)
            waiting = daemon.counts()["pending"]
        show(
            "worst p99 live age of any second",
            f"{max(p99_ms(injector, second, second + 1) for second in range(20))} ms",
        )
        show("ticks in flight 1 s after the burst", f"{waiting:,}")
        show(
            "store lag, and the sender's lateness",
            f"{report.result()['store_lag_ms']}, {report.result()['send_lateness_ms']}",
        )
        check("every tick stored once", report.result()["every_tick_stored_once"])


def endurance():
    """100,000 ticks/s for ten minutes"""
    with stage() as servers:
        daemon, memory = servers.daemon(), []
        with injecting(servers, rate=100_000, seconds=600) as (injector, report, wait_until):
            for minute in range(1, 11):
                wait_until(60 * minute)
                memory.append(daemon.memory_mb)
            # Counting 60M rows takes a while, so these come first.
            wait_until(602)
            lags_ms = np.percentile([lag for _, lag in injector.store_lags], [50, 99, 100]) / MS
            show("store lag p50, p99 and max, ms", lags_ms.round(1))
            show("memory each minute, MB", memory)
            show("counts", daemon.counts())
        check("every tick stored once", report.result()["every_tick_stored_once"])


def outage():
    """The database stopped for 60 s at 30,000 ticks/s"""
    with stage() as servers:
        daemon, memory = servers.daemon(), []
        with injecting(servers, seconds=80) as (injector, report, wait_until):
            wait_until(10)
            servers.postgres.stop()
            for second in range(10, 71, 10):
                wait_until(second)
                memory.append(daemon.memory_mb)
            servers.postgres.start()
            back_ns = time.time_ns()
        show(
            "p99 live age before, during and after", [p99_ms(injector, *span) for span in ((1, 10), (10, 70), (70, 80))]
        )
        show("memory every 10 s of the outage, MB", memory)
        show(
            "worst store lag of a tick sent after its return",
            f"{max(lag for due, lag in injector.store_lags if due > back_ns) / MS:.0f} ms",
        )
        show(
            "backlog written after",
            f"{(max(due + lag for due, lag in injector.store_lags if due < back_ns) - back_ns) / SECOND:.1f} s",
        )
        check("every tick stored once", report.result()["every_tick_stored_once"])


def kills(*, durable):
    """Ticks carry no seq, so nothing but the ledger keeps one from being stored twice."""
    with stage() as servers:
        daemon, dice, done, times_ns = servers.daemon(), random.Random(1), threading.Event(), []

        def feed():
            with Publisher("soak", servers.broker.url, durable=durable, timeout=120) as publisher:
                while not done.wait(0.005):
                    numbers = np.arange(100) + 100 * len(times_ns)
                    times_ns.append(time.time_ns())
                    ticks = {"symbol": np.char.mod("S%d", numbers % 97), "price": numbers * 1.0}
                    publisher.send_columns(ticks | {"time": np.full(100, times_ns[-1])})

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            feeding = pool.submit(feed)
            servers.stack.callback(done.set)
            for _ in range(KILLS):
                time.sleep(dice.uniform(0.1, 1.5))
                victim = dice.choice([daemon, servers.broker, servers.postgres])
                daemon.kill() if victim is daemon else rig.kill(victim)
                victim.start()
            time.sleep(3)
            done.set()
            feeding.result()
        rig.wait_for(lambda: not daemon.get("status")["durable_backlog"] and daemon.settle(0) is not None, 120)
        time.sleep(2)
        daemon.stop()
        stored = np.array(daemon.sql("select array_agg(price::int8) from ticklane.ticks")[0][0])
        missing_ns = np.array(times_ns)[np.setdiff1d(np.arange(100 * len(times_ns)), stored) // 100]
        gaps = daemon.sql("select from_ns, to_ns from ticklane.gaps")
        show("sent, and missing", f"{100 * len(times_ns):,}, {len(missing_ns):,}")
        check("none repeated", len(np.unique(stored)) == len(stored))
        check(
            "the candles count the stored ticks",
            daemon.sql("select sum(count) from ticklane.candles") == [(len(stored),)],
        )
        if durable:
            check("none lost", not len(missing_ns))
        else:
            check("every missing tick lies in a gap", all(any(a <= at < b for a, b in gaps) for at in set(missing_ns)))


def durable_kills():
    """50 times kill -9 of the daemon, the broker or the database: durable tier"""
    kills(durable=True)


def perishable_kills():
    """The same on the perishable tier"""
    kills(durable=False)


if __name__ == "__main__":
    run([overload, outage, durable_kills, perishable_kills, endurance])
