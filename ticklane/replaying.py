"""`ticklane replay`: plays stored ticks or recorded messages into another source."""

import asyncio
import contextlib
import itertools
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import nats
import numpy as np
import pyarrow as pa
import uvloop
from nats.js.errors import NotFoundError

from feeds import stream
from feeds.decoder import Decoder
from feeds.files.opening import blocks, members, refusing
from feeds.link import Broker
from feeds.outbox import Outbox
from feeds.rejecting import PLACE_BITS
from feeds.scanner import pack
from lanes.choices import RefusedError
from lanes.headers import FORMAT, RESTAMP
from lanes.kernel import Int64s
from lanes.table import SeriesTable
from lanes.tables import arrow_bytes
from lanes.tick import LATEST, NEVER
from lanes.units import MS, SECOND
from ticklane import api, client, decoding, locate
from ticklane.errors import TicklaneError
from ticklane.settings import Settings

_SERIES_MAX = 5_000
_ROWS_IN_HAND = 500_000
_MESSAGE_ROWS = 2_000
# Ticks that are due within this time of each other share a message.
_STEP_NS = 2 * MS
_BROKER_WAIT_S = 30


class Play(NamedTuple):
    """A `speed` of None is as fast as the broker takes it."""

    into: str
    speed: float | None
    from_ns: int
    to_ns: int
    keeps_times: bool
    durable: bool


class _Item(NamedTuple):
    """A message, made once its time of sending is known."""

    time_ns: int
    make: Callable[[int], bytes]
    headers: dict[str, str]


def _merged(daemon: api.Endpoint, match: str, play: Play) -> Iterator[Any]:
    """Yield the ticks of all series that match, in order of time."""
    listed = [one["series"] for one in api.get_json(daemon, "series", match=match)["series"]] or [match]
    sources = {series.partition(":")[0] for series in listed}
    if play.into in sources or len(sources) > 1 or len(listed) > _SERIES_MAX:
        raise TicklaneError(f"Choose at most {_SERIES_MAX:,} series of one source, and another source for --into.")
    span = {"limit": min(_ROWS_IN_HAND // len(listed), 50_000)}
    span |= {key: ns for key, ns in (("from", play.from_ns), ("to", play.to_ns)) if NEVER < ns < LATEST}
    told = set[str]()

    def pages(series: str) -> Any:
        for table, gaps in client.tables(daemon, "history", span | {"series": series}, 60):
            for text in sorted(set(map(api.describe_gap, gaps)) - told):
                told.add(text)
                print(text, file=sys.stderr)
            if len(table):
                table = table.set_column(0, "time", table["time"].cast(pa.int64())).replace_schema_metadata()
                yield table.append_column("symbol", pa.repeat(series.partition(":")[2], len(table)))

    def hand(feed: Iterator[Any], rest: list[Any]) -> tuple[Any, Int64s] | None:
        """Top a series up before it runs out, so that each round below takes much of every series."""
        if sum(map(len, rest)) <= span["limit"] // 2:
            rest = [*rest, *itertools.islice(feed, 1)]
        return (table, table["time"].to_numpy()) if rest and len(table := pa.concat_tables(rest)) else None

    held = {feed: some for feed in map(pages, listed) if (some := hand(feed, []))}
    while held:
        # Past the end of a series' last page, nothing more of it can come.
        until_ns = min((times[-1] for feed, (_, times) in held.items() if feed.gi_suspended), default=LATEST)
        parts = []
        for feed, (table, times) in list(held.items()):
            if times[0] <= until_ns:
                parts.append(table[: (count := int(times.searchsorted(until_ns, "right")))])
                if some := hand(feed, [table[count:]]):
                    held[feed] = some
                else:
                    del held[feed]
        yield pa.concat_tables(parts).sort_by("time").combine_chunks()


async def _stored(settings: Settings, match: str, play: Play) -> AsyncIterator[_Item]:
    tables = _merged(locate.daemon(settings), match, play)
    while (table := await asyncio.to_thread(next, tables, None)) is not None:
        table = table.select([name for name in table.column_names if table[name].null_count < len(table)])
        times_ns, start = table["time"].to_numpy(), 0
        while start < len(table):
            reach_ns = int(times_ns[start]) + int(_STEP_NS * play.speed) if play.speed else LATEST
            end = min(int(times_ns.searchsorted(min(reach_ns, LATEST), "right")), start + _MESSAGE_ROWS)

            def make(now_ns: int, some: Any = table[start:end]) -> bytes:
                # A nanosecond for each step in time keeps their order, and their ties.
                steps = np.unique(some["time"].to_numpy(), return_inverse=True)[1]
                return arrow_bytes(some if play.keeps_times else some.set_column(0, "time", pa.array(now_ns + steps)))

            yield _Item(int(times_ns[start]), make, {})
            start = end


def _raw_item(time_ns: int, data: bytes, format: str | None, play: Play) -> _Item:
    headers = ({FORMAT: format} if format else {}) | ({} if play.keeps_times else {RESTAMP: "now"})
    return _Item(time_ns, lambda _: data, headers)


async def _recorded(broker: Broker, source: str, play: Play) -> AsyncIterator[_Item]:
    async with await nats.connect(broker.urls, **broker.options) as link:
        try:
            async for time_ns, data, format in stream.read_raw(link.jetstream(), source, play.from_ns, play.to_ns):
                if format != "gap":
                    yield _raw_item(time_ns, data, format, play)
        except NotFoundError:
            raise TicklaneError(f"There is no record of {source}. `ticklane feed --durable` makes one.") from None


async def _filed(settings: Settings, path: Path, format: str | None, play: Play) -> AsyncIterator[_Item]:
    """A line is due at the time of its last tick, or with the line before it."""
    table = SeriesTable(settings.policy(), lanes=1, capacity=settings.series_max)
    decoder, newest_ns = Decoder(table, formats=decoding.formats_of(settings, with_kafka=False)), NEVER
    head = f"\n{FORMAT}: {format}\r\n".encode() if format else b""
    try:
        with refusing():
            for block in (block for file in members(path) for block in blocks(file)):
                lines = [line for line in block.splitlines() if line.strip()]
                data, messages = pack([f"file.{play.into}".encode()], lines, [head] * len(lines))
                times_ns, absent, first = np.full(len(lines), NEVER), np.zeros(len(lines), np.int64), 0
                while first < len(lines):
                    decoded = decoder.decode(data, messages, absent, first, time.time_ns())
                    first, has_time = decoded.end, decoded.ticks["time"] != 0
                    times_ns[decoded.places[has_time] >> PLACE_BITS] = decoded.ticks["time"][has_time]
                for line, time_ns in zip(lines, times_ns.tolist(), strict=True):
                    if play.from_ns <= (newest_ns := max(newest_ns, time_ns)) < play.to_ns:
                        yield _raw_item(newest_ns, line, format, play)
    except RefusedError as error:
        raise TicklaneError(f"{path}: {error}") from None


async def _play(outbox: Outbox, items: AsyncIterator[_Item], speed: float | None) -> None:
    async def wait_until(is_done: Callable[[], bool]) -> None:
        sent, since = -1, 0.0
        while not is_done():
            sent, since = (sent, since) if sent == outbox.sent else (outbox.sent, time.monotonic())
            if time.monotonic() - since > _BROKER_WAIT_S:
                raise TicklaneError(f"The broker takes nothing: {outbox.problem}")
            await asyncio.sleep(0.002)

    sending, lead_ns, last_ns = asyncio.create_task(outbox.run()), None, 0
    try:
        await wait_until(lambda: not outbox.problem)
        async for item in items:
            if speed and item.time_ns != NEVER:
                lead_ns = lead_ns or (item.time_ns, time.time_ns())
                if (wait_ns := lead_ns[1] + (item.time_ns - lead_ns[0]) / speed - time.time_ns()) > 0:
                    await asyncio.sleep(wait_ns / SECOND)
            await wait_until(lambda: not outbox.is_crowded)
            last_ns = max(time.time_ns(), last_ns + _MESSAGE_ROWS)
            outbox.put(item.make(last_ns), item.headers)
        await wait_until(lambda: outbox.is_empty)
    finally:
        sending.cancel()


def replay(settings: Settings, what: str, format: str | None, play: Play) -> None:
    broker = Broker(locate.nats_urls(settings), locate.nats_options(settings) if settings.nats else {})
    if Path(what).is_file():
        items = _filed(settings, Path(what), format, play)
    elif ":" in what:
        items = _stored(settings, what, play)
    elif what == play.into or "." in what or "/" in what:
        raise TicklaneError(f"{what} is neither a file, a pattern of series, nor a source other than --into.")
    else:
        items = _recorded(broker, what, play)
    outbox = Outbox(broker, play.into, "", durable_limit=settings.durable_limit_bytes * play.durable)
    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(_play(outbox, items, play.speed))
    print(f"Played {outbox.sent:,} messages into {play.into}")
