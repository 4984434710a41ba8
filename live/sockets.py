"""`/ws`: a snapshot and then the stream, at each subscriber's own pace."""

import asyncio
import contextlib
import functools
import re
import socket
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
import numpy as np
import orjson
from aiohttp import WSMsgType, web
from msgspec import Struct

from lanes.access import READER
from lanes.bars import Bars
from lanes.grid import FIRST_NS, LAST_NS
from lanes.names import any_of, split_series, subject_tail
from lanes.table import Name, TableFullError
from lanes.units import SECOND, duration_ns
from live import asking
from live.asking import ReadError, bad, needs_admin
from live.candles import COLUMNS, Chart
from live.encoding import to_json
from live.frames import Frames
from live.gate import PROTOCOL, Gate, party_of, presented
from live.reads import Reads

SUBSCRIPTIONS_MAX = 1_000
CANDLE_SERIES_MAX = 100
_CANDLE_PACE_S = 0.25
_CANDLES_MAX = 5_000
# What the kernel buffers for a stalled subscriber is stale by the time that it is read, so it is kept small.
_SEND_BUFFER_BYTES = 32 << 10
_HANDED_SLICES_MAX = 4_096
_SUBJECTS_MAX = 2_000


class _Named(Struct):
    series: str


_SERIES_OF = msgspec.json.Decoder(_Named).decode


class Subscribe(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`id` names the subscription, and defaults to its series or pattern. `candles` is the length of its candles."""

    op: Literal["subscribe", "unsubscribe"] = "subscribe"
    id: asking.Match | None = None
    series: asking.SeriesName | None = None
    match: asking.Match | None = None
    interval: asking.Duration = "0s"
    candles: asking.Length | None = None
    point: asking.Point | None = None
    of: asking.Of | None = None
    tz: asking.Zone | None = None
    limit: int = 500


def _merged(older: dict[str, Any], newer: dict[str, Any]) -> dict[str, Any]:
    """Conflate two live messages of a series: the newer one's values, and the summary of both."""
    base, other = (older, newer) if newer.get("time", FIRST_NS) < older.get("time", FIRST_NS) else (newer, older)
    merged = (other if base.get("count") == 1 else {}) | base
    for key, combine in (("count", sum), ("volume", sum), ("high", max), ("low", min)):
        if values := [message[key] for message in (older, newer) if key in message]:
            merged[key] = combine(values)
    points = {point["point"]: point for point in older.get("points", ())}
    for point in newer.get("points", ()):
        points[point["point"]] = _merged(points[point["point"]], point) if point["point"] in points else point
    return merged | ({"points": list(points.values())} if points else {})


def _parsed(message: Any) -> Any:
    return orjson.loads(message) if isinstance(message, bytes) else message


@dataclass(eq=False, slots=True)
class _Subscription:
    """It holds at most one message for each series, however slow its subscriber is."""

    asked: Subscribe
    label: bytes
    pattern: re.Pattern[str] | None
    pace_s: float
    party: str | None
    waiting: dict[int, Any] = field(default_factory=dict)
    heads: set[int] = field(default_factory=set)
    wake: asyncio.Event = field(default_factory=asyncio.Event)

    def offer(self, head: int, payload: bytes) -> None:
        older = self.waiting.get(head)
        self.waiting[head] = _merged(_parsed(older), orjson.loads(payload)) if older else payload
        self.wake.set()


@dataclass(eq=False, slots=True)
class _Client:
    """`grants` is what its party's subscriptions were started under."""

    link: web.WebSocketResponse
    digest: bytes
    party: str | None
    grants: object
    running: dict[str, tuple[Subscribe, asyncio.Task[None]]] = field(default_factory=dict)

    def cancel(self) -> None:
        for _, task in self.running.values():
            task.cancel()


class Sockets:
    """Owned by the main thread's event loop, but for `hand_over`."""

    def __init__(self, reads: Reads, gate: Gate) -> None:
        self._gate = gate
        self._reads = reads
        self._plant = reads.plant
        self._loop = asyncio.get_running_loop()
        self._by_head: defaultdict[int, set[_Subscription]] = defaultdict(set)
        # Subscriptions that may match series yet to come, and how much of the table they have been held against.
        self._growing: dict[_Subscription, int] = {}
        self._handed: deque[Frames] = deque(maxlen=_HANDED_SLICES_MAX)
        self._is_called = False
        # In a fleet, live messages come through the broker. This subscribes there to what `subjects` gives.
        self.tune: Callable[[], Awaitable[None]] | None = None
        self._open: set[_Client] = set()
        self._closing: set[asyncio.Task[bool]] = set()

    def hand_over(self, frames: Frames) -> None:
        """Take live messages from the receive thread."""
        if (self._by_head or self._growing) and not self.tune:
            self._handed.append(frames)
            if not self._is_called:
                self._is_called = True
                self._loop.call_soon_threadsafe(self._deliver)

    def subjects(self) -> set[str]:
        if self._growing or len(self._by_head) > _SUBJECTS_MAX:
            return {"live.>"}
        return {f"live.*.{subject_tail(self._plant.name(head))}" for head in self._by_head}

    def overhear(self, payloads: list[bytes]) -> None:
        """Take live messages from the broker."""
        table, heard = self._plant.engine.table, []
        for payload in payloads:
            with contextlib.suppress(ValueError, LookupError, TypeError, TableFullError):
                split_series(series := _SERIES_OF(payload).series)
                heard.append((table.intern(Name(series, None)), payload))
        self._grow()
        for head, payload in heard:
            for own in self._by_head.get(head, ()):
                own.offer(head, payload)

    def review(self) -> None:
        """Follow a change of access: end the links that have lost theirs, and start anew those whose routes differ."""
        for client in self._open:
            grants = self._plant.engine.access.grants(client.party)
            try:
                if party_of(self._gate.identify(client.digest)) != client.party:
                    raise needs_admin()
            except ReadError:
                client.cancel()
                self._closing.add(task := asyncio.create_task(client.link.close(code=1008, drain=False)))
                task.add_done_callback(self._closing.discard)
                continue
            if grants != client.grants:
                client.grants = grants
                for name, (asked, _) in list(client.running.items()):
                    self._start(client, name, asked)

    async def close(self, _: web.Application) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(one.link.close(code=1001, drain=False) for one in self._open)), 1)

    async def serve(self, request: web.Request) -> web.StreamResponse:
        link = web.WebSocketResponse(
            protocols=[PROTOCOL], compress=False, heartbeat=60, max_msg_size=4_096, writer_limit=_SEND_BUFFER_BYTES // 2
        )
        await link.prepare(request)
        if request.transport:
            request.transport.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES
            )
            request.transport.set_write_buffer_limits(_SEND_BUFFER_BYTES // 2)
        client = _Client(link, presented(request), READER.get(), self._plant.engine.access.grants(READER.get()))
        self._open.add(client)
        try:
            if request.query:
                await self._obey(client, dict(request.query))
            async for message in link:
                if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
                    await self._obey(client, message.data)
        except ConnectionError:
            pass
        finally:
            self._open.discard(client)
            client.cancel()
        return link

    async def _obey(self, client: _Client, request: Any) -> None:
        try:
            while wait_s := self._gate.spend(token := self._gate.identify(client.digest)):
                await asyncio.sleep(wait_s)
            if party_of(token) != client.party:
                raise needs_admin()
            asked = asking.convert(request if isinstance(request, dict) else asking.json_object(request), Subscribe)
            name = asked.id or asked.series or asked.match or ""
            if asked.op == "subscribe" and name not in client.running and len(client.running) >= SUBSCRIPTIONS_MAX:
                raise ReadError(429, "too_many", f"A connection has at most {SUBSCRIPTIONS_MAX:,} subscriptions.")
            self._start(client, name, asked)
        except ReadError as error:
            await client.link.send_frame(to_json({"type": "error"} | error.body), WSMsgType.TEXT)

    def _start(self, client: _Client, name: str, asked: Subscribe) -> None:
        if old := client.running.pop(name, None):
            old[1].cancel()
        if asked.op == "subscribe":
            client.running[name] = asked, asyncio.create_task(self._run(client.link, client.party, name, asked))

    async def _run(self, link: web.WebSocketResponse, party: str | None, name: str, asked: Subscribe) -> None:
        READER.set(party)
        with contextlib.suppress(ConnectionError):
            try:
                try:
                    pace_s = duration_ns(asked.interval) / SECOND
                except ValueError as error:
                    raise bad("interval", error) from None
                pattern = None if asked.match is None else any_of([asked.match])
                own = _Subscription(asked, orjson.dumps(name), pattern, min(pace_s, 86_400), party)
                await (self._stream_candles if asked.candles else self._stream_ticks)(link, own)
            except ReadError as error:
                await link.send_frame(to_json({"type": "error", "id": name} | error.body), WSMsgType.TEXT)

    async def _send(self, link: web.WebSocketResponse, kind: bytes, own: _Subscription, data: bytes) -> None:
        await link.send_frame(b'{"type":"%s","id":%s,"data":%s}' % (kind, own.label, data), WSMsgType.TEXT)

    async def _stream_ticks(self, link: web.WebSocketResponse, own: _Subscription) -> None:
        reads, asked = self._reads, own.asked
        try:
            # Listening starts before the snapshot is taken, so nothing falls between the two.
            if own.pattern:
                self._growing[own] = 0
                self._grow()
            heads = await reads.run(lambda: self._plant.heads(asked.series, asked.match, asking.MATCHES_MAX))
            self._listen(own, heads)
            if self.tune:
                await self.tune()
            reply = await reads.run(lambda: reads.reply(asking.Last(series=asked.series, match=asked.match)))
            snapshot = reply["series"] if own.pattern else [reply]
            for message in snapshot:
                head = self._plant.engine.table.find(message["series"])
                if head in own.waiting and _parsed(own.waiting[head]).get("time", LAST_NS) < message.get(
                    "time", FIRST_NS
                ):
                    del own.waiting[head]
            await self._send(link, b"snapshot", own, to_json(snapshot))
            while True:
                await own.wake.wait()
                own.wake.clear()
                for head in list(own.waiting):
                    found = own.waiting.pop(head)
                    await self._send(link, b"tick", own, found if isinstance(found, bytes) else orjson.dumps(found))
                if own.pace_s:
                    await asyncio.sleep(own.pace_s)
        finally:
            self._growing.pop(own, None)
            for head in own.heads:
                self._by_head[head].discard(own)
                if not self._by_head[head]:
                    del self._by_head[head]

    async def _stream_candles(self, link: web.WebSocketResponse, own: _Subscription) -> None:
        """Send each series' newest candles, and then those that differ from what the subscriber has."""
        reads, plant, asked = self._reads, self._plant, own.asked
        if not 1 <= asked.limit <= _CANDLES_MAX:
            raise bad("limit", f"this has to be from 1 to {_CANDLES_MAX:,}")
        wanted = asking.Candles(interval=asked.candles or "", point=asked.point, of=asked.of, tz=asked.tz)
        sent: dict[int, tuple[object, Chart, Bars]] = {}
        heads, confirmed, table_size = list[int](), set[int](), -1

        def read(head: int) -> tuple[Chart, Bars, Any]:
            return reads.candles.chart(head, wanted), *reads.newest(head, wanted, (FIRST_NS, LAST_NS), asked.limit)

        while True:
            try:
                if (table_size != len(plant.engine.table) or self.tune) and (own.pattern or not heads):
                    size = len(plant.engine.table)
                    heads = await reads.run(
                        lambda: reads.candles.heads(asked.series, asked.match, asked.point, CANDLE_SERIES_MAX)
                    )
                    table_size = size
                for head in heads:
                    lane = plant.engine.lanes[plant.engine.table.slots["lane"][head]]
                    version = (
                        plant.engine.window.taken(head),
                        reads.candles.revision(head, asked.point),
                        lane.spilled_ticks,
                        # Nothing here tells of a change on another instance.
                        self.tune and plant.owner(plant.name(head)) != plant.engine.share.name and object(),
                    )
                    # A tick may be between two places as it is read, so each change is read twice.
                    if head in sent and sent[head][0] == version and head in confirmed:
                        continue
                    confirmed.add(head) if head in sent and sent[head][0] == version else confirmed.discard(head)
                    chart, bars, gaps = await reads.run(functools.partial(read, head))
                    changed = _changes(sent[head][2], bars) if head in sent and sent[head][1] == chart else None
                    sent[head], rows = (version, chart, bars), bars if changed is None else changed
                    if changed is None or len(changed):
                        data = {
                            "series": plant.name(head),
                            **{name: rows[name] for name in COLUMNS},
                            "gaps": gaps,
                        }
                        await self._send(link, b"snapshot" if changed is None else b"candles", own, to_json(data))
            except ReadError as error:
                # Once it runs, a stream outlasts a store that is away, and catches up afterwards.
                if error.status < 500 or not sent:
                    raise
            await asyncio.sleep(max(own.pace_s, _CANDLE_PACE_S))

    def _listen(self, own: _Subscription, heads: list[int]) -> None:
        own.heads.update(heads)
        for head in heads:
            self._by_head[head].add(own)

    def _grow(self) -> None:
        names, access = self._plant.engine.table.names, self._plant.engine.access
        for own, start in self._growing.items():
            if own.pattern and start < (end := len(names)):
                new = (n for n in range(start, end) if not names[n].point and own.pattern.fullmatch(names[n].series))
                self._listen(own, [head for head in new if access.sees(own.party, names[head].series)])
                self._growing[own] = end

    def _deliver(self) -> None:
        self._is_called = False
        handed = [self._handed.popleft() for _ in range(len(self._handed))]
        self._grow()
        for data, payloads in handed:
            for head, start, end in payloads.tolist():
                for own in self._by_head.get(head, ()):
                    own.offer(head, data[start:end])


def _changes(old: Bars, new: Bars) -> Bars | None:
    """Give the candles that are new or differ, or None if one has gone, which takes a new snapshot."""
    kept = old[old["time"].searchsorted(new["time"][0]) :] if len(new) else old
    if not np.isin(kept["time"], new["time"]).all() or len(new) < len(old):
        return None
    if not len(kept):
        return new
    return new.compress(kept.take(kept["time"].searchsorted(new["time"]), mode="clip") != new)
