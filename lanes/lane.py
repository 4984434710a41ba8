"""A lane: the ticks of some series on their way to the store."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lanes.backfills import LoadQueue
from lanes.kernel import Bools, Int64s
from lanes.meter import Meter
from lanes.notes import Gap
from lanes.ring import Ring
from lanes.tally import Tally
from lanes.tick import Reject, Ticks
from lanes.units import SECOND

type State = Literal["live", "catching_up", "shedding"]
type Taker = Literal["writer", "spiller", "parked"]

# A lane falls behind at the first age and recovers at the second, so its state does not flicker.
_BEHIND_NS = SECOND
_CAUGHT_UP_NS = SECOND // 4
_SHEDDING_NS = 5 * SECOND


class Lease(NamedTuple):
    """The right to store an input's batches, until someone else takes it. A writer that finds so sets `lost`."""

    name: str
    token: int
    lost: threading.Event


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Batch:
    """Ticks in order of arrival, from one input.

    `positions` gives each tick's place in the input, and `end` the input's place once all are stored. `done` hears
    which ticks were stored. Those that are `checked` are known to repeat no stored tick.
    """

    ticks: Ticks
    input: str
    positions: Int64s
    end: int
    rejects: list[Reject] = field(default_factory=list)
    done: Callable[[Bools], None] = lambda stored: None
    gaps: Sequence[Gap] = ()
    checked: bool = False
    lease: Lease | None = None
    # A durable batch is only good under the assignment that it was chosen by.
    flip: int | None = None
    # The letters from other instances that it was read from.
    letters: Sequence[int] = ()


class Lane:
    """The receive thread fills the ring and the paced queue; the lane's writer and spiller empty them."""

    def __init__(self, number: int, *, lanes: int, ring_ticks: int) -> None:
        self.number = number
        # The series that this lane owns. Positions are recorded under it, so they outlive a change in `lanes`.
        self.share = f"{number}/{lanes}"
        self.ring = Ring(ring_ticks)
        # Bounded by whoever fills it, which waits for `done`.
        self.paced: deque[Batch] = deque()
        self.loads = LoadQueue()
        self.tally = Tally()
        self.meter = Meter()
        self.has_work = threading.Event()
        self.crowded = threading.Event()
        self.has_mail = False
        self.spilled_ticks = 0
        self.can_spill = True
        self.shed_ns = 0
        self.state: State = "live"
        self._taking = threading.Lock()
        self._taken: dict[Taker, Ticks] = {}

    @property
    def is_crowded(self) -> bool:
        return len(self.ring) > self.ring.capacity * 7 // 8

    @property
    def holds_ticks(self) -> bool:
        return len(self.ring) > 0 or any(map(len, self._taken.copy().values()))

    def take(self, taker: Taker, most: int) -> Ticks:
        """Take the oldest ticks of the ring. They count as unsafe until `release`."""
        with self._taking:
            ticks = self._taken[taker] = self.ring.take(most)
            return ticks

    def park(self, ticks: Ticks) -> None:
        """Set aside what the spiller took and the disk refused, for whichever of the two can next use it."""
        with self._taking:
            del self._taken["spiller"]
            self._taken["parked"] = ticks

    def unpark(self, taker: Taker) -> Ticks | None:
        with self._taking:
            if (ticks := self._taken.pop("parked", None)) is not None:
                self._taken[taker] = ticks
            return ticks

    def release(self, taker: Taker) -> None:
        with self._taking:
            self._taken.pop(taker, None)

    def visit_unsafe(self, visit: Callable[[Ticks], None]) -> None:
        """Show the ticks that a crash would lose now."""
        with self._taking:
            for ticks in (*self._taken.values(), *self.ring.views(self.ring.tail, self.ring.head)):
                visit(ticks)

    def waited_ns(self, now_ns: int) -> int:
        """Give the age of the oldest tick in memory that waits for the store."""
        waiting = [*self._taken.copy().values(), *(batch.ticks for batch in self.paced.copy())]
        arrivals = [int(ticks["arrival"][0]) for ticks in waiting if len(ticks)]
        return max(now_ns - min([*arrivals, self.ring.oldest_arrival() or now_ns]), 0)

    def review(self, now_ns: int) -> None:
        """Work out the state."""
        limit_ns = _BEHIND_NS if self.state == "live" else _CAUGHT_UP_NS
        if self.shed_ns and now_ns - self.shed_ns < _SHEDDING_NS:
            self.state = "shedding"
        else:
            self.state = "catching_up" if self.spilled_ticks or self.waited_ns(now_ns) > limit_ns else "live"
