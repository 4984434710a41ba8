"""The durable tier: `durable.>` on JetStream, read at the store's pace."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable

import numpy as np
import orjson
from nats.js import JetStreamContext
from nats.js.errors import Error as JetStreamError
from nats.js.errors import ServiceUnavailableError

from feeds import stream
from feeds.decoder import Decoder
from feeds.link import LINK_ERRORS, Broker, Link, stay_linked
from feeds.pacer import Pacer, Place, last_whole
from feeds.passing import Sieve
from feeds.receiver import Live
from feeds.rejecting import PLACE_BITS
from feeds.scanner import Scanned
from lanes.cursors import Claims, Reign, Resumed
from lanes.engine import Engine
from lanes.notes import Gap
from lanes.units import SECOND

log = logging.getLogger("ticklane")

_PULL_MESSAGES = 8_192
_PULL_BYTES = 2 << 20
_PULL_S = 1
_TRIM_S = 1
_HANDOVER_S = 0.05


class Durable:
    """Owned by the receive thread, on a connection of its own. `resumed` gives None until the store has answered.

    In a fleet each instance reads the stream for its own series. `progress` then tells how far they all are.
    """

    def __init__(
        self, broker: Broker, engine: Engine, decoder: Decoder, live: Live, *,
        limit_bytes: int, resumed: Callable[[], Resumed | None], progress: Callable[[], Resumed | None],
    ) -> None:  # fmt: skip
        self.problem: str | None = "not connected yet"
        self.has_tried = False
        self.backlog = 0
        self._broker = broker
        self._engine = engine
        self._decoder = decoder
        self._limit_bytes = limit_bytes
        self._resumed, self._progress, self._sieve = resumed, progress, Sieve([], "")
        self._identity = ""
        self._pacer = Pacer(engine, live)
        self._place = Place("", Claims(engine.table, [Reign(None, {})], "", ""), [], str)
        # The last message handed to the lanes, and its time.
        self._handed = self._handed_ns = self._resumed_ns = 0
        self._consumer = b""
        self._delivered = self._wanted = 0

    async def run(self) -> None:
        await stay_linked(self._broker, "durable", self._take, self._use, self._on_loss)

    def behind_from_ns(self, now_ns: int) -> int | None:
        return self._pacer.behind_from_ns(now_ns, self._handed_ns if self.backlog else None)

    def pause(self) -> None:
        """Hand the lanes nothing more."""
        self._pacer.is_paused = True

    def notice(self) -> None:
        """Look again whether the assignment has changed."""
        self._pacer.changed.set()

    def _is_current(self) -> bool:
        return (resumed := self._resumed()) is not None and resumed.flip == self._place.flip

    def _on_loss(self, problem: str) -> None:
        self.problem, self.has_tried, self._consumer = problem, True, b""

    async def _use(self, link: Link) -> None:
        inbox, jetstream = link.new_inbox(), link.jetstream(timeout=2)
        await link.subscribe_bulk(inbox)
        while True:
            try:
                await self._read(link, jetstream, inbox)
            except (JetStreamError, TimeoutError) as error:
                unanswered = isinstance(error, ServiceUnavailableError | TimeoutError)
                problem = "JetStream is off or not ready" if unanswered else getattr(error, "description", str(error))
                if problem != self.problem:
                    log.warning("The durable tier is waiting: %s", problem)
                self._on_loss(problem)
                await asyncio.sleep(1)

    async def _read(self, link: Link, jetstream: JetStreamContext, inbox: str) -> None:
        """Read through one consumer, until it fails or misses a message."""
        replicas = stream.replicas(link)
        ensure = functools.partial(stream.ensure, jetstream, limit_bytes=self._limit_bytes, replicas=replicas)
        found = await ensure()
        self.problem, self.has_tried = None, True
        while (resumed := self._resumed()) is None:
            await asyncio.sleep(0.1)
        if self._place.flip not in (None, resumed.flip):
            # The instance before may still have a live message waiting.
            intervals = (chosen.interval_ns for chosen in self._engine.table.policy.classes)
            await asyncio.sleep(min(max(intervals) / SECOND, 1) + _HANDOVER_S)
        self._resumed_ns = resumed.newest_ns
        self._follow(found := await ensure(), resumed)
        if self._place.claims.is_idle:
            self.backlog = 0
            await self._pacer.until(lambda: not self._is_current())
            return
        if found.last < max(self._handed, self._place.claims.furthest >> PLACE_BITS):
            self._record_loss(time.time_ns(), None)
            # Whatever the stream still has from before the loss is older than what was handed over.
            await self._pacer.until(lambda: self._pacer.is_idle)
            if (first := await stream.first_after(jetstream, found, self._handed_ns)) > max(found.first, 1):
                await jetstream.purge_stream(stream.STREAM, seq=first)
            self._follow(await ensure(renew=True), resumed)
        name = await stream.add_reader(jetstream, self._handed + 1)
        self._consumer, self._delivered = name.encode(), 0
        request = {"batch": _PULL_MESSAGES, "max_bytes": _PULL_BYTES + link.max_payload, "expires": _PULL_S * 10**9}
        trimming = asyncio.create_task(self._trim(jetstream))
        try:
            while self._consumer and self._is_current():
                await self._pacer.until(self._pacer.has_room)
                self._wanted = _PULL_MESSAGES
                await link.publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream.STREAM}.{name}", orjson.dumps(request), inbox)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(
                        self._pacer.until(lambda: self._wanted <= 0 or not self._consumer or not self._is_current()),
                        3 * _PULL_S,
                    )
                if self._wanted > 0:
                    return
        finally:
            self._consumer = b""
            trimming.cancel()

    def _claims(self, resumed: Resumed, identity: str) -> Claims:
        return Claims(self._engine.table, resumed.reigns, self._engine.share.name, f"durable {identity} ")

    def _follow(self, found: stream.Stream, resumed: Resumed) -> None:
        if (found.identity, resumed.flip) != (self._identity, self._place.flip):
            claims, has_past = self._claims(resumed, found.identity), any(one.positions for one in resumed.reigns)
            is_new = found.identity != self._identity and (self._identity or (has_past and not claims.furthest))
            if is_new and not claims.is_idle and not claims.furthest:
                self._record_loss(time.time_ns(), None)
            self._identity, self._handed = found.identity, last_whole(claims.complete)
            self._sieve = Sieve([*filter(None, [resumed.reigns[-1].assignment])], self._engine.share.name)
            name, stored = f"durable {found.identity}", [self._handed for _ in self._engine.lanes]
            self._place = Place(name, claims, stored, lambda n: f"{stream.STREAM}:{n}", flip=resumed.flip)

    async def _trim(self, jetstream: JetStreamContext) -> None:
        """Remove what every lane has stored, which is the only way that the stream makes room."""
        trimmed = 0
        while True:
            await asyncio.sleep(_TRIM_S)
            with contextlib.suppress(*LINK_ERRORS):
                # A batch that a fleet's plan has turned away counts as done, and is not stored.
                stored = min(self._place.stored) if self._is_current() and not self._place.flip else 0
                if progress := self._progress():
                    stored = last_whole(self._claims(progress, self._identity).all_complete)
                if stored > trimmed and await stream.identity(jetstream) == self._identity:
                    await jetstream.purge_stream(stream.STREAM, seq=stored + 1)
                    trimmed = stored

    async def _take(self, scanned: Scanned) -> None:
        deliveries, ended = self._in_order(scanned)
        if deliveries and not self._pacer.is_paused:
            indexes, numbers, times_ns = (np.array(column) for column in zip(*deliveries, strict=True))
            messages, first, place = scanned.messages[indexes], 0, self._place
            if (missing := int(numbers[-1]) - self._handed - len(numbers)) and self._handed:
                self._record_loss(int(times_ns[-1]), missing)
            self._handed, self._handed_ns = int(numbers[-1]), int(times_ns[-1])
            if (wanted := self._sieve.wanted(scanned.data, messages)) is not None:
                # The last message carries the position on.
                wanted[-1] = True
                messages, numbers, times_ns = messages.compress(wanted), numbers[wanted], times_ns[wanted]
            while first < len(messages):
                decoded = self._decoder.decode(scanned.data, messages, times_ns, first, time.time_ns())
                self._pacer.hand_over(place, decoded, numbers, int(times_ns[first]))
                first = decoded.end
                await asyncio.sleep(0)
        self._wanted = 0 if ended else self._wanted - len(deliveries)
        self._pacer.changed.set()

    def _in_order(self, scanned: Scanned) -> tuple[list[tuple[int, int, int]], bool]:
        """List the consumer's messages with their number and time, up to any that is missed. Tell if the pull ended."""
        data, deliveries, ended = scanned.data.data, [], False
        for index, (_, _, reply, reply_end, headers, start, _) in enumerate(scanned.messages.tolist()):
            if reply == reply_end:
                ended = True
                status = bytes(data[headers:start])
                if not status.startswith((b"NATS/1.0 408", b"NATS/1.0 409 Message Size", b"NATS/1.0 409 Batch")):
                    self._consumer = b""
                continue
            tokens = bytes(data[reply:reply_end]).split(b".")
            if len(tokens) >= 9 and tokens[1] == b"ACK":
                consumer, _, number, delivered, time_ns, backlog = tokens[3:9] if len(tokens) == 9 else tokens[5:11]
                if consumer == self._consumer and int(delivered) == self._delivered + 1:
                    self._delivered, self.backlog = self._delivered + 1, int(backlog)
                    deliveries.append((index, int(number), int(time_ns)))
                elif consumer == self._consumer:
                    self._consumer = b""
        return deliveries, ended

    def _record_loss(self, until_ns: int, messages: int | None) -> None:
        log.error("The durable stream was purged or made anew, and lost messages (%s)", messages or "number unknown")
        from_ns = max((self._handed_ns or self._resumed_ns) - self._engine.table.policy.max_age_ns, 0)
        self._engine.notes.add_gap(Gap(from_ns, until_ns + 1, "durable_lost"))
