"""The durable tier: `durable.>` on JetStream, read at the store's pace."""

import asyncio
import contextlib
import functools
import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
import orjson
from nats.js import JetStreamContext
from nats.js.errors import Error as JetStreamError
from nats.js.errors import ServiceUnavailableError

from feeds import stream
from feeds.cursors import Cursors
from feeds.decoder import PLACE_BITS, Decoded, Decoder
from feeds.link import LINK_ERRORS, Broker, Link, stay_linked
from feeds.receiver import Live
from feeds.scanner import Scanned
from lanes.engine import Engine
from lanes.kernel import Bools, Int64s
from lanes.lane import Batch
from lanes.notes import Gap
from lanes.tick import Ticks
from lanes.units import SECOND

log = logging.getLogger("ticklane")

_WHOLE_MESSAGE = (1 << PLACE_BITS) - 1
_PULL_MESSAGES = 8_192
_PULL_BYTES = 2 << 20
_PULL_S = 1
# Reading pauses while this much waits for the writers. It keeps each of them a full batch ahead.
_WAITING_TICKS_PER_LANE = 250_000
_WAITING_BYTES_MAX = 64 << 20
_WAITING_SLICES_MAX = 2_000
_TRIM_S = 1


class Resumed(Protocol):
    """What the ledger says of earlier runs."""

    @property
    def positions(self) -> Mapping[str, int]:
        """The furthest position of each input."""

    @property
    def durable_ns(self) -> int:
        """The newest time in the last durable batch, or 0."""


class Durable:
    """Owned by the receive thread, on a connection of its own. `start` gives None until the store has answered."""

    def __init__(
        self, broker: Broker, engine: Engine, decoder: Decoder, live: Live, *,
        limit_bytes: int, start: Callable[[], Resumed | None],
    ) -> None:  # fmt: skip
        self.problem: str | None = "not connected yet"
        self.has_tried = False
        self.backlog = 0
        self._broker = broker
        self._engine = engine
        self._decoder = decoder
        self._live = live
        self._limit_bytes = limit_bytes
        self._start = start
        self._identity = ""
        self._cursors = Cursors({}, "")
        # The last message handed to the lanes, its time, and the last that each lane has stored.
        self._handed = self._handed_ns = self._resumed_ns = 0
        self._stored = [0 for _ in engine.lanes]
        self._waiting_ticks = self._waiting_bytes = 0
        # For each batch that a lane has yet to store: when it reached the stream, and its oldest time.
        self._waiting_since = [deque[tuple[int, int]]() for _ in engine.lanes]
        self._consumer = b""
        self._delivered = self._wanted = 0
        self._changed = asyncio.Event()
        self._paused = False

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        await stay_linked(self._broker, "durable", self._take, self._use, self._on_loss)

    def behind_from_ns(self, now_ns: int) -> int | None:
        """Give a time from which ticks may be missing, if any have waited for over a second. Any thread may ask."""
        waiting = [times for slices in self._waiting_since for times in slices.copy()]
        waiting += [(self._handed_ns, self._handed_ns)] * bool(self.backlog and self._handed_ns)
        if not waiting or min(waiting)[0] > now_ns - SECOND:
            return None
        return min(min(waiting)[0] - self._engine.table.policy.max_age_ns, *(time_ns for _, time_ns in waiting))

    def pause(self) -> None:
        """Hand the lanes nothing more."""
        self._paused = True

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
        replicas = 3 if len(link.servers) >= 3 else 1
        ensure = functools.partial(stream.ensure, jetstream, limit_bytes=self._limit_bytes, replicas=replicas)
        found = await ensure()
        self.problem, self.has_tried = None, True
        while (resumed := self._start()) is None:
            await asyncio.sleep(0.1)
        positions, self._resumed_ns = resumed.positions, resumed.durable_ns
        self._follow(found := await ensure(), positions)
        if found.last < max(self._handed, self._cursors.furthest >> PLACE_BITS):
            self._record_loss(time.time_ns(), None)
            # Whatever the stream still has from before the loss is older than what was handed over.
            await self._until(lambda: not any(self._waiting_since))
            if (first := await stream.first_after(jetstream, found, self._handed_ns)) > max(found.first, 1):
                await jetstream.purge_stream(stream.STREAM, seq=first)
            self._follow(await ensure(renew=True), positions)
        name = await stream.add_reader(jetstream, self._handed + 1)
        self._consumer, self._delivered = name.encode(), 0
        request = {"batch": _PULL_MESSAGES, "max_bytes": _PULL_BYTES + link.max_payload, "expires": _PULL_S * 10**9}
        trimming = asyncio.create_task(self._trim(jetstream))
        try:
            while self._consumer:
                await self._until(self._has_room)
                self._wanted = _PULL_MESSAGES
                await link.publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream.STREAM}.{name}", orjson.dumps(request), inbox)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._until(lambda: self._wanted <= 0 or not self._consumer), 3 * _PULL_S)
                if self._wanted > 0:
                    return
        finally:
            self._consumer = b""
            trimming.cancel()

    def _follow(self, found: stream.Stream, positions: Mapping[str, int]) -> None:
        if found.identity != self._identity:
            cursors = Cursors(positions, f"durable {found.identity} ")
            if self._identity or (not cursors.furthest and any(name.startswith("durable") for name in positions)):
                self._record_loss(time.time_ns(), None)
            self._identity, self._cursors = found.identity, cursors
            self._handed = max((cursors.complete + 1 >> PLACE_BITS) - 1, 0)
            self._stored = [self._handed for _ in self._engine.lanes]

    def _has_room(self) -> bool:
        room = self._waiting_ticks < _WAITING_TICKS_PER_LANE * len(self._stored) and not self._paused
        return (
            room
            and self._waiting_bytes < _WAITING_BYTES_MAX
            and max(map(len, self._waiting_since)) < _WAITING_SLICES_MAX
        )

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _trim(self, jetstream: JetStreamContext) -> None:
        """Remove what every lane has stored, which is the only way that the stream makes room."""
        trimmed = 0
        while True:
            await asyncio.sleep(_TRIM_S)
            with contextlib.suppress(*LINK_ERRORS):
                if (stored := min(self._stored)) > trimmed and await stream.identity(jetstream) == self._identity:
                    await jetstream.purge_stream(stream.STREAM, seq=stored + 1)
                    trimmed = stored

    async def _take(self, scanned: Scanned) -> None:
        deliveries, ended = self._in_order(scanned)
        if deliveries and not self._paused:
            indexes, numbers, times_ns = (np.array(column) for column in zip(*deliveries, strict=True))
            messages, first = scanned.messages[indexes], 0
            while first < len(messages):
                decoded = self._decoder.decode(scanned.data, messages, times_ns, first, time.time_ns())
                self._hand_over(decoded, numbers, times_ns, first)
                first = decoded.end
                await asyncio.sleep(0)
        self._wanted = 0 if ended else self._wanted - len(deliveries)
        self._changed.set()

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

    def _hand_over(self, decoded: Decoded, numbers: Int64s, times_ns: Int64s, first: int) -> None:
        engine, last = self._engine, int(numbers[decoded.end - 1])
        if (missing := last - self._handed - (decoded.end - first)) and self._handed:
            self._record_loss(int(times_ns[decoded.end - 1]), missing)
        self._handed, self._handed_ns = last, int(times_ns[decoded.end - 1])

        def position(places: Int64s) -> Int64s:
            found: Int64s = numbers[places >> PLACE_BITS] << PLACE_BITS | places & _WHOLE_MESSAGE
            return found

        ticks, positions = decoded.ticks, position(decoded.places)
        if len(ticks) and positions[0] <= self._cursors.furthest:
            new = self._cursors.unstored(engine.table.slots["id"][ticks["slot"]], positions)
            ticks, positions = ticks.compress(new), positions[new]
        rejects = []
        for group in decoded.rejected:
            # Rejects are stored by the lane that owns identity 0.
            new = self._cursors.unstored(np.zeros_like(group.places), position(group.places))
            rejects += [reject for reject, is_new in zip(group.make(), new, strict=True) if is_new]
            engine.tally.receive(int(new.sum()), "rejected")
            engine.count_reject(group.source, group.reason, int(new.sum()))
        *shares, unstored = engine.split(ticks)
        if len(unstored):
            self._live.offer(ticks.take(unstored), positions[unstored] >> PLACE_BITS, time.time_ns())
        for lane, rows in zip(engine.lanes, shares, strict=True):
            own, own_rejects = ticks.take(rows), [] if lane.number else rejects
            size = sum(len(reject.body) + 200 for reject in own_rejects)
            self._count_waiting(len(own), size)
            self._waiting_since[lane.number].append(
                (int(times_ns[first]), int(own["time"].min(initial=times_ns[first])))
            )
            stored = functools.partial(self._on_stored, self._stored, lane.number, last, own, positions[rows], size)
            lane.paced.append(
                Batch(
                    ticks=own,
                    input=f"durable {self._identity} {lane.share}",
                    positions=positions[rows],
                    end=last << PLACE_BITS | _WHOLE_MESSAGE,
                    rejects=own_rejects,
                    done=functools.partial(self._from_writer, stored),
                )
            )
            lane.has_work.set()

    def _count_waiting(self, ticks: int, size: int) -> None:
        self._waiting_ticks += ticks
        self._waiting_bytes += size

    def _from_writer(self, callback: Callable[[Bools], None], stored: Bools) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and nothing goes live any more.
            self._loop.call_soon_threadsafe(callback, stored)

    def _on_stored(
        self, progress: list[int], lane: int, last: int, ticks: Ticks, positions: Int64s, size: int, stored: Bools
    ) -> None:
        progress[lane] = last
        self._count_waiting(-len(ticks), -size)
        self._waiting_since[lane].popleft()
        self._changed.set()
        if stored.any():
            self._live.offer(ticks.compress(stored), positions[stored] >> PLACE_BITS, time.time_ns())

    def _record_loss(self, until_ns: int, messages: int | None) -> None:
        log.error("The durable stream was purged or made anew, and lost messages (%s)", messages or "number unknown")
        from_ns = max((self._handed_ns or self._resumed_ns) - self._engine.table.policy.max_age_ns, 0)
        self._engine.notes.add_gap(Gap(from_ns, until_ns + 1, "durable_lost"))
