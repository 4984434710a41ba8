#!/usr/bin/env python3
"""Send ticks to a running daemon on a fixed schedule, and report what a subscriber and the store saw.

The schedule is open-loop: each tick carries the time at which it was due, so any delay counts against the result.
"""

import asyncio
import dataclasses
import json
import re
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import click
import numpy as np
import psycopg
import pyarrow as pa
import uvloop

from feeds.link import LINK_ERRORS, Link
from feeds.scanner import Scanned
from lanes.kernel import Int64s
from lanes.tables import arrow_bytes
from lanes.units import MS, SECOND
from ticklane import locate, settings
from ticklane.errors import TicklaneError

_TICK = b'{"symbol":"S@@@@@@@","time":@@@@@@@@@@@@@@@@,"price":1@@.@@@@,"size":@,"seq":1@@@@@@@@@@}'
_DIGITS = [(found.start(), found.end()) for found in re.finditer(rb"@+", _TICK)]
_FIRST_SEQ = 10**10
_TIME = re.compile(rb'"time":(\d+)')
# Frames are made this many ticks ahead, which takes under a millisecond.
_BLOCK_TICKS = 2_000
# The store lag is that of the ticks of a few series, looked for this often.
_PROBED_SERIES = 8
_POLL_S = 0.01
_LATE_NS = 10 * MS


@dataclass(frozen=True, kw_only=True)
class Plan:
    rate: float = 30_000
    seconds: float = 10
    burst: float = 1
    burst_seconds: float = 0
    series: int = 1_000
    skew: float = 0
    encoding: str = "json"
    batch: int = 100
    durable: bool = False
    patience: float = 30
    source: str | None = None
    unwatched: bool = False

    @property
    def per_message(self) -> int:
        return 1 if self.encoding == "json" else self.batch

    def due_ns(self, numbers: Int64s) -> Int64s:
        """Give each tick's time from the start. The burst lies in the middle of the run."""
        before = self.rate * self.seconds / 2
        in_burst = np.clip(numbers - before, 0, self.rate * self.burst * self.burst_seconds)
        due: Int64s = ((numbers - in_burst + in_burst / self.burst) * (SECOND / self.rate)).astype(np.int64)
        return due

    @property
    def ticks(self) -> int:
        count = int(self.rate * (self.seconds + self.burst * self.burst_seconds))
        return count - count % self.per_message


def frames(plan: Plan, subject: str, series: Int64s, times_us: Int64s, numbers: Int64s) -> tuple[bytes, Int64s]:
    """Give NATS frames for some ticks, and where each frame ends."""
    whole, fraction, size = numbers % 97, numbers * 7919 % 10_000, numbers % 9 + 1
    if plan.encoding == "arrow":
        columns = {
            "time": times_us,
            "price": 100 + whole + fraction / 1e4,
            "size": size * 1.0,
            "seq": numbers + _FIRST_SEQ,
        }
        table = pa.table({"symbol": np.char.mod("S%07d", series), **columns})
        payloads = [arrow_bytes(table.slice(at, plan.batch)) for at in range(0, len(table), plan.batch)]
        parts = [b"PUB %s %d\r\n%s\r\n" % (subject.encode(), len(payload), payload) for payload in payloads]
        return b"".join(parts), np.cumsum(list(map(len, parts)))
    text = np.tile(np.frombuffer(_TICK + b",", np.uint8), (len(numbers), 1))
    for (start, end), values in zip(_DIGITS, (series, times_us, whole, fraction, size, numbers), strict=True):
        text[:, start:end] = values[:, None] // 10 ** np.arange(end - start - 1, -1, -1) % 10 + ord("0")
    body = text.reshape(len(numbers) // plan.per_message, -1)[:, :-1]
    opening, closing = (b"", b"") if plan.encoding == "json" else (b"[", b"]")
    head = b"PUB %s %d\r\n%s" % (subject.encode(), body.shape[1] + 2 * len(opening), opening)
    ends = [np.tile(np.frombuffer(part, np.uint8), (len(body), 1)) for part in (head, closing + b"\r\n")]
    rows = np.hstack([ends[0], body, ends[1]])
    return rows.tobytes(), rows.shape[1] * np.arange(1, len(rows) + 1)


def _percentiles(samples_ns: Any) -> dict[str, float] | None:
    if not len(samples_ns):
        return None
    return dict(
        zip(("p50", "p99", "max"), (np.percentile(samples_ns, [50, 99, 100]) / MS).round(1).tolist(), strict=True)
    )


class Injector:
    """The event loop sends and subscribes; a thread polls the store."""

    def __init__(self, plan: Plan, chosen: settings.Settings) -> None:
        self.plan = plan
        self.source = plan.source or f"inject-{secrets.token_hex(3)}"
        self.start_ns = 0
        # Pairs of arrays: when each sample's tick was due, and how long it took.
        self.live_ages: list[tuple[Int64s, Int64s]] = []
        self.store_lags: list[tuple[int, int]] = []
        self._settings = chosen
        self._store = locate.server_url(chosen, "store")
        self._unseen: dict[int, int] = {}
        self._lateness: list[int] = []
        self._blocked = 0
        self._sent = threading.Event()
        self._sent_ns = self._drained_ns = 0

    async def run(self) -> dict[str, Any]:
        link = Link(self._on_live)
        urls = locate.nats_urls(self._settings)
        await link.connect(urls, allow_reconnect=False, max_reconnect_attempts=1, **locate.nats_options(self._settings))
        await link.subscribe_bulk(f"live.{'none' if self.plan.unwatched else '*'}.{self.source}.*")
        link.write(b"PUB live.none.%s.none 0\r\n\r\n" % self.source.encode())
        await link.round_trip()
        polling = asyncio.create_task(asyncio.to_thread(self._poll))
        try:
            await self._send(link)
            await link.round_trip()
        finally:
            self._sent_ns = time.time_ns()
            self._sent.set()
        await polling
        stored, distinct = await asyncio.to_thread(self._count)
        await link.abort()
        return self._report(stored, distinct)

    def _blocks(self) -> Iterator[tuple[bytes, Int64s, Int64s]]:
        plan, dice = self.plan, np.random.default_rng(1)
        shares = np.cumsum(1 / np.arange(1, plan.series + 1) ** plan.skew)
        step = max(_BLOCK_TICKS // plan.per_message, 1) * plan.per_message
        for first in range(0, plan.ticks, step):
            numbers = np.arange(first, min(first + step, plan.ticks))
            series = np.searchsorted(shares, dice.random(len(numbers)) * shares[-1])
            due_ns = self.start_ns + plan.due_ns(numbers)
            probed = np.flatnonzero(series >= plan.series - _PROBED_SERIES)[:: max(len(numbers) // plan.series // 4, 1)]
            self._unseen.update(zip((numbers[probed] + _FIRST_SEQ).tolist(), due_ns[probed].tolist(), strict=True))
            subject = f"{'durable' if plan.durable else 'ticks'}.{self.source}"
            yield (
                *frames(plan, subject, series, due_ns // 1_000, numbers),
                due_ns[plan.per_message - 1 :: plan.per_message],
            )

    async def _send(self, link: Link) -> None:
        self.start_ns = time.time_ns() + 100 * MS
        for data, ends, due_ns in self._blocks():
            sent = 0
            while sent < len(ends):
                now_ns = time.time_ns()
                if not link.is_connected:
                    raise ConnectionError("the broker closed the connection")
                self._blocked += link.is_congested
                if not link.is_congested and (due := int(np.searchsorted(due_ns, now_ns, "right"))) > sent:
                    link.write(data[ends[sent - 1] if sent else 0 : ends[due - 1]])
                    self._lateness.append(now_ns - int(due_ns[sent]))
                    sent = due
                await asyncio.sleep(0.001 if sent < len(ends) else 0)

    async def _on_live(self, scanned: Scanned) -> None:
        text = scanned.data[scanned.messages["start"][0] : scanned.messages["end"][-1]].tobytes()
        times_ns = np.array(list(map(int, _TIME.findall(text))), np.int64)
        self.live_ages.append((times_ns, time.time_ns() - times_ns))

    def _poll(self) -> None:
        symbols = [f"S{number:07}" for number in range(max(self.plan.series - _PROBED_SERIES, 0), self.plan.series)]
        query = "select seq from ticklane.ticks where source = %s and symbol = any(%s) and time >= to_timestamp(%s)"
        connection = None
        while not self._sent.is_set() or (
            self._unseen and time.time_ns() < self._sent_ns + self.plan.patience * SECOND
        ):
            time.sleep(_POLL_S)
            if self.plan.unwatched:
                self._unseen.clear()
            if not (unseen := self._unseen.copy()):
                continue
            try:
                connection = connection or psycopg.connect(self._store, autocommit=True, prepare_threshold=None)
                rows = connection.execute(
                    query, [self.source, symbols, next(iter(unseen.values())) / SECOND - 0.001]
                ).fetchall()
            except psycopg.OperationalError:
                connection = None
                continue
            now_ns = time.time_ns()
            for due_ns in [self._unseen.pop(seq) for (seq,) in rows if seq in unseen]:
                self.store_lags.append((due_ns, now_ns - due_ns))
                self._drained_ns = now_ns
        if connection:
            connection.close()

    def _count(self) -> tuple[int, int]:
        """Count the stored ticks, once all are there or no more come."""
        query = "select count(*), count(distinct seq) from ticklane.ticks where source = %s"
        with psycopg.connect(self._store, autocommit=True) as connection:
            before = -1
            while (counts := connection.execute(query, [self.source]).fetchall()[0])[0] not in (
                before,
                self.plan.ticks,
            ):
                before = counts[0]
                time.sleep(1)
        return counts[0], counts[1]

    def _report(self, stored: int, distinct: int) -> dict[str, Any]:
        late = _percentiles(self._lateness)
        was_late = bool(late and late["p99"] * MS > _LATE_NS)
        return {
            "source": self.source,
            "sent": self.plan.ticks,
            "stored": stored,
            "every_tick_stored_once": stored == distinct == self.plan.ticks,
            "drain_s": round(max(self._drained_ns - self._sent_ns, 0) / SECOND, 3),
            "live_age_ms": _percentiles(np.concatenate([ages for _, ages in self.live_ages])),
            "store_lag_ms": _percentiles([lag for _, lag in self.store_lags]),
            "send_lateness_ms": late,
            "bottleneck": None if not was_late else "broker" if self._blocked else "injector",
        }


def _show(report: dict[str, Any]) -> None:
    verdict = "every tick stored once" if report["every_tick_stored_once"] else "NOT every tick is stored once"
    print(f"sent {report['sent']:,} as source {report['source']}, stored {report['stored']:,}: {verdict}")
    print(f"drain time    {report['drain_s']} s after the last was sent")
    for key in ("live_age_ms", "store_lag_ms", "send_lateness_ms"):
        figures = "  ".join(f"{name} {value:,} ms" for name, value in (report[key] or {}).items())
        print(f"{key.removesuffix('_ms').replace('_', ' '):13} {figures or 'none seen'}")
    if report["bottleneck"]:
        print(f"The {report['bottleneck']} fell behind the schedule, and its delay is part of the figures above.")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--rate", default=Plan.rate, type=click.FloatRange(1), help="Ticks a second.")
@click.option("--seconds", default=Plan.seconds, type=click.FloatRange(0), help="Time at that rate.")
@click.option("--burst", default=Plan.burst, type=click.FloatRange(1), help="Multiply the rate, halfway through.")
@click.option("--burst-seconds", default=Plan.burst_seconds, type=click.FloatRange(0), help="For this long.")
@click.option("--series", default=Plan.series, type=click.IntRange(1, 10**6))
@click.option("--skew", default=Plan.skew, type=click.FloatRange(0), help="Zipf exponent of the series; 0 is even.")
@click.option("--encoding", default=Plan.encoding, type=click.Choice(["json", "array", "arrow"]))
@click.option("--batch", default=Plan.batch, type=click.IntRange(1, 10_000), help="Ticks in an array or Arrow message.")
@click.option("--durable", is_flag=True, help="Send to the durable tier.")
@click.option("--patience", default=Plan.patience, type=click.FloatRange(0), help="Seconds to wait for the store.")
@click.option("--source", help="Send as this source.  [default: a new one]")
@click.option("--unwatched", is_flag=True, help="Only send: measure neither live age nor store lag.")
@click.option("--json", "as_json", is_flag=True)
@click.option("--nats", metavar="URL")
@click.option("--store", metavar="URL")
@click.option("--data", metavar="DIR")
@click.option("--config", metavar="FILE")
def main(as_json: bool, **options: Any) -> None:
    plan = Plan(**{field.name: options.pop(field.name) for field in dataclasses.fields(Plan)})
    try:
        report = uvloop.run(Injector(plan, settings.load(**options)).run())
    except (TicklaneError, psycopg.Error, *LINK_ERRORS) as error:
        raise click.ClickException(settings.mask(str(error))) from None
    print(json.dumps(report)) if as_json else _show(report)
    sys.exit(not report["every_tick_stored_once"])


if __name__ == "__main__":
    main()
