"""Hands the lanes an input that has positions, at the store's pace. Its ticks go live once they are stored."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

from feeds.decoder import Decoded
from feeds.receiver import Live
from feeds.rejecting import PLACE_BITS
from lanes.cursors import Claims
from lanes.engine import Engine
from lanes.kernel import Bools, Int64s
from lanes.lane import Batch, Lease
from lanes.notes import Gap
from lanes.tick import Reject, Ticks
from lanes.units import SECOND

_WHOLE_MESSAGE = (1 << PLACE_BITS) - 1
# Reading pauses while this much waits for the writers. It keeps each of them a full batch ahead.
_WAITING_TICKS_PER_LANE = 250_000
_WAITING_BYTES_MAX = 64 << 20
_SLICE_REJECTS_MAX = 10_000
_WAITING_SLICES_PER_LANE = 2_000


def last_whole(complete: int) -> int:
    """Give the number of the last message of which every tick is stored. Messages count from 1."""
    return max((complete + 1 >> PLACE_BITS) - 1, 0)


class Place(NamedTuple):
    """An input: its name in the ledger, how far earlier runs have stored it, and each lane's last message."""

    name: str
    claims: Claims
    stored: list[int]
    describe: Callable[[int], str]
    lease: Lease | None = None
    flip: int | None = None


class Pacer:
    """Owned by the receive thread."""

    def __init__(self, engine: Engine, live: Live) -> None:
        self.changed = asyncio.Event()
        self.is_paused = False
        self._engine, self._live = engine, live
        self._ticks = self._bytes = 0
        # For each batch that a lane has yet to store: when it reached its stream, and its oldest time.
        self._waiting: dict[object, tuple[int, int]] = {}

    @property
    def is_idle(self) -> bool:
        return not self._waiting

    def has_room(self) -> bool:
        lanes = len(self._engine.lanes)
        room = self._ticks < _WAITING_TICKS_PER_LANE * lanes and self._bytes < _WAITING_BYTES_MAX
        return room and len(self._waiting) < _WAITING_SLICES_PER_LANE * lanes and not self.is_paused

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self.changed.clear()
            await self.changed.wait()

    def behind_from_ns(self, now_ns: int, unread_ns: int | None) -> int | None:
        """Give a time from which ticks may be missing, if any have waited for over a second. Any thread may ask.

        `unread_ns` is when the last message that was read reached the stream, if there are more behind it.
        """
        waiting = [*self._waiting.copy().values(), *[(unread_ns or 0, unread_ns or 0)] * bool(unread_ns)]
        if not waiting or min(waiting)[0] > now_ns - SECOND:
            return None
        return min(min(waiting)[0] - self._engine.table.policy.max_age_ns, *(time_ns for _, time_ns in waiting))

    def hand_over(self, place: Place, decoded: Decoded, numbers: Int64s, reached_ns: int) -> None:
        """`numbers` are those of the messages in their input."""
        engine, last, loop = self._engine, int(numbers[decoded.end - 1]), asyncio.get_running_loop()
        ticks, positions = decoded.ticks, _positions(numbers, decoded.places)
        if (new := place.claims.unstored(ticks["slot"], positions)) is not None:
            engine.sources.overhear(ticks, time.time_ns())
            ticks, positions = ticks.compress(new), positions[new]
        rejects, gaps = self._new_rejects(place, decoded, numbers)
        engine.notes.know(gaps := [*gaps, *decoded.gaps])
        *shares, unstored = engine.split(ticks)
        if len(unstored):
            self._live.offer(ticks.take(unstored), positions[unstored] >> PLACE_BITS, time.time_ns())

        def from_writer(callback: Callable[[Bools], None], stored: Bools) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nothing goes live any more.
                loop.call_soon_threadsafe(callback, stored)

        for lane, rows in zip(engine.lanes, shares, strict=True):
            own, own_rejects = ticks.take(rows), [] if lane.number else rejects
            size, token = sum(len(reject.body) + 200 for reject in own_rejects), object()
            self._ticks, self._bytes = self._ticks + len(own), self._bytes + size
            self._waiting[token] = reached_ns, int(own["time"].min(initial=reached_ns))
            stored = functools.partial(self._on_stored, place, lane.number, last, token, own, positions[rows], size)
            lane.paced.append(
                Batch(
                    ticks=own,
                    input=f"{place.name} {lane.share}",
                    positions=positions[rows],
                    end=last << PLACE_BITS | _WHOLE_MESSAGE,
                    rejects=own_rejects,
                    gaps=[] if lane.number else gaps,
                    done=functools.partial(from_writer, stored),
                    lease=place.lease,
                    flip=place.flip,
                )
            )
            lane.has_work.set()

    def _new_rejects(self, place: Place, decoded: Decoded, numbers: Int64s) -> tuple[list[Reject], list[Gap]]:
        """Those past a slice's limit are a gap."""
        rejects, gaps = list[Reject](), list[Gap]()
        for group in decoded.rejected:
            new = place.claims.unstored_rejects(group.source, _positions(numbers, group.places))
            if not new.any():
                continue
            count, wanted = int(new.sum()), None if new.all() else set(group.places[new].tolist())
            self._engine.tally.receive(count, "rejected")
            self._engine.count_reject(group.source, group.reason, count)
            made = ((at, reject) for at, reject in group.make() if wanted is None or at in wanted)
            for at, reject in itertools.islice(made, max(_SLICE_REJECTS_MAX - len(rejects), 0)):
                rejects.append(reject._replace(position=place.describe(int(numbers[at >> PLACE_BITS]))))
                count -= reject.ticks
            if count > 0:
                gaps.append(Gap(now_ns := time.time_ns(), now_ns + count, "rejects_full", group.source, None, count))
        return rejects, gaps

    def _on_stored(
        self,
        place: Place,
        lane: int,
        last: int,
        token: object,
        ticks: Ticks,
        positions: Int64s,
        size: int,
        stored: Bools,
    ) -> None:
        place.stored[lane] = last
        self._ticks, self._bytes = self._ticks - len(ticks), self._bytes - size
        del self._waiting[token]
        self.changed.set()
        if stored.any():
            self._live.offer(ticks.compress(stored), positions[stored] >> PLACE_BITS, time.time_ns())


def _positions(numbers: Int64s, places: Int64s) -> Int64s:
    found: Int64s = numbers[places >> PLACE_BITS] << PLACE_BITS | places & _WHOLE_MESSAGE
    return found
