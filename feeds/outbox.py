"""Publishes raw messages of one source, and reports as gaps the ones that the broker may not have."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from nats.js import JetStreamContext

from feeds import stream
from feeds.link import LINK_ERRORS, Broker, Link, stay_linked
from feeds.scanner import Scanned
from lanes.headers import FORMAT, GAP_SYMBOLS_MAX, GapReport
from lanes.units import SECOND

log = logging.getLogger("ticklane")

# While the broker is away, this much waits. Past it, the oldest is lost.
_WAITING_BYTES_MAX = 64 << 20
_AT_ONCE = 500
# The broker's limit counts headers too.
_HEADER_BYTES = 256
# A tick's time may lie this far before its message's arrival here.
_MARGIN_NS = 5 * SECOND


class _Message(NamedTuple):
    data: bytes
    headers: dict[str, str]
    time_ns: int


async def _ignore(_: Scanned) -> None:
    pass


class Outbox:
    """Used on one event loop. With `durable_limit` it publishes to JetStream; with `keeps_raw`, to the record too."""

    def __init__(
        self, broker: Broker, source: str, format: str, *, durable_limit: int | None, keeps_raw: bool = False
    ) -> None:
        self.sent = 0
        self.problem: str | None = "not connected yet"
        self._broker, self._source, self._format = broker, source, format
        self._durable_limit, self._keeps_raw = durable_limit, keeps_raw
        self._waiting, self._bytes = deque[_Message](), 0
        self._sending: list[_Message] = []
        self._gaps: dict[tuple[int, tuple[str, ...]], int] = {}
        self._lost: tuple[int, int] | None = None
        self._has_work = asyncio.Event()
        self._ids = map(f"{secrets.token_hex(8)}-{{}}".format, itertools.count())

    @property
    def is_empty(self) -> bool:
        return not (self._waiting or self._sending or self._gaps or self._lost)

    @property
    def is_crowded(self) -> bool:
        return self._bytes > 1 << 20

    def sure_ns(self, heard_ns: int) -> int:
        """Give the time before which the broker has every message, or has been told of its loss."""
        oldest = [message.time_ns - _MARGIN_NS for message in (*self._sending[:1], *itertools.islice(self._waiting, 1))]
        return min([heard_ns, *oldest, *(from_ns for from_ns, _ in self._gaps), *(self._lost or ())])

    def put(self, message: bytes, headers: dict[str, str] | None = None) -> None:
        own = {FORMAT: self._format} if self._format else {}
        self._waiting.append(_Message(message, own | (headers or {}), time.time_ns()))
        self._bytes += len(message) + _HEADER_BYTES
        while self._bytes > _WAITING_BYTES_MAX:
            self._lose([self._pop()])
        self._has_work.set()

    def report(self, from_ns: int, to_ns: int, symbols: Sequence[str]) -> None:
        self._gaps[from_ns, tuple(symbols) if len(symbols) <= GAP_SYMBOLS_MAX else ()] = to_ns
        self._has_work.set()

    async def run(self) -> None:
        await stay_linked(self._broker, "feed", _ignore, self._use, self._on_loss)

    def _pop(self) -> _Message:
        self._bytes -= len(self._waiting[0].data) + _HEADER_BYTES
        return self._waiting.popleft()

    def _lose(self, messages: list[_Message]) -> None:
        times_ns = [messages[0].time_ns - _MARGIN_NS, messages[-1].time_ns + SECOND, *(self._lost or ())]
        self._lost = min(times_ns), max(times_ns)

    def _on_loss(self, problem: str) -> None:
        self.problem = problem
        log.warning("Waiting for the broker: %s", problem)
        # Without an acknowledgement, sending them again could store them twice.
        if self._sending and not self._durable_limit:
            self._lose(self._sending)
            self._sending = []

    async def _use(self, link: Link) -> None:
        await link.subscribe_bulk(link.new_inbox())
        jetstream = link.jetstream(timeout=5) if self._durable_limit else None
        if jetstream:
            await stream.ensure_for_producer(link, limit_bytes=self._durable_limit or 0, with_raw=self._keeps_raw)
        self.problem = None
        while True:
            self._has_work.clear()
            if self._lost:
                self.report(*self._lost, ())
                self._lost = None
            for key, to_ns in list(self._gaps.items()):
                report = msgspec.json.encode(GapReport(key[0], to_ns, list(key[1])))
                await self._send(link, jetstream, [_Message(report, {FORMAT: "gap"}, to_ns)])
                if self._gaps[key] == to_ns:
                    del self._gaps[key]
            self._sending = self._sending or [self._pop() for _ in range(min(len(self._waiting), _AT_ONCE))]
            if oversize := [one for one in self._sending if len(one.data) + _HEADER_BYTES > link.max_payload]:
                log.error("A message of %d bytes is past the broker's limit, and is lost", len(oversize[0].data))
                self._lose(oversize)
                self._sending = [one for one in self._sending if one not in oversize]
            await self._send(link, jetstream, self._sending)
            self.sent, self._sending = self.sent + len(self._sending), []
            if self.is_empty:
                await self._has_work.wait()

    async def _send(self, link: Link, jetstream: JetStreamContext | None, messages: list[_Message]) -> None:
        if not jetstream:
            for data, headers, _ in messages:
                await link.publish(f"ticks.{self._source}", data, headers=headers or None)
            await link.round_trip()
            if link.last_error:
                raise link.last_error
            return
        for message in messages:
            message.headers.setdefault("Nats-Msg-Id", next(self._ids))
        outcomes = await asyncio.gather(*(self._publish(jetstream, one) for one in messages), return_exceptions=True)
        taken = [one for one, outcome in zip(messages, outcomes, strict=True) if not outcome]
        if errors := [outcome for outcome in outcomes if outcome]:
            # The stream forgets a message's id after two minutes, so what it has taken is never sent again.
            messages[:] = list(itertools.compress(messages, outcomes))
        for data, headers, _ in taken if self._keeps_raw else ():
            await link.publish(stream.raw_subject(self._source), data, headers=headers)
        if errors:
            raise errors[0]

    async def _publish(self, jetstream: JetStreamContext, message: _Message) -> None:
        await jetstream.publish(f"durable.{self._source}", message.data, headers=dict(message.headers))

    async def drain(self, seconds: float) -> None:
        with contextlib.suppress(*LINK_ERRORS):
            async with asyncio.timeout(seconds):
                while not self.is_empty:
                    await asyncio.sleep(0.01)
