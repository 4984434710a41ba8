"""Moves a lane's backlog from its ring to disk, so that new ticks never queue behind it."""

import logging
import threading
from collections.abc import Callable

from lanes.engine import Engine
from lanes.lane import Lane
from lanes.tick import Ticks
from lanes.units import SECOND
from store.spill import FILE_TICKS, Spill

log = logging.getLogger("ticklane")

# How long a tick waits in the ring: while the store is working through a burst, and while it takes nothing.
_BUSY_PATIENCE_NS = 5 * SECOND
_STALLED_PATIENCE_NS = SECOND // 2
# Ticks of a class that drops its backlog wait out their max_age in the ring, up to this.
_DROP_PATIENCE_MAX_NS = 10 * SECOND
_PERIOD_S = 0.25


class Spiller:
    """Runs on a thread of its own, since the lane's writer may be stuck in the database."""

    def __init__(self, engine: Engine, lane: Lane, spill: Spill, stalled: Callable[[int], bool]) -> None:
        self._engine = engine
        self._lane = lane
        self._spill = spill
        self._stalled = stalled

    def run(self, stop: threading.Event, clock: Callable[[], int]) -> None:
        while not stop.is_set():
            self._lane.crowded.wait(_PERIOD_S)
            self._lane.crowded.clear()
            while self.step(clock()) and not stop.is_set():
                pass
            if not self._lane.can_spill:
                stop.wait(_PERIOD_S)

    def step(self, now_ns: int, *, everything: bool = False) -> bool:
        """Spill one frame if any is due, and tell whether one was."""
        lane = self._lane
        patience_ns = _STALLED_PATIENCE_NS if self._stalled(now_ns) else _BUSY_PATIENCE_NS
        for chosen in self._engine.table.policy.classes:
            if chosen.drops_backlog:
                patience_ns = max(patience_ns, min(chosen.max_age_ns, _DROP_PATIENCE_MAX_NS))
        ticks = lane.unpark("spiller")
        if ticks is None:
            due = len(lane.ring) if everything or lane.is_crowded else lane.ring.count_before(now_ns - patience_ns)
            if not due:
                return False
            ticks = lane.take("spiller", min(due, FILE_TICKS))
        ticks = self._engine.without_expired(lane, ticks, now_ns)
        if self.write(ticks):
            lane.release("spiller")
            self._spill.shed_past_limit(now_ns)
        else:
            lane.park(ticks)
        lane.has_work.set()
        return lane.can_spill

    def write(self, ticks: Ticks, *, alone: bool = False) -> bool:
        try:
            if len(ticks):
                self._spill.append(self._lane, ticks, alone=alone)
        except OSError as error:
            log.error("Lane %d cannot spill, so only its ring holds the backlog: %s", self._lane.number, error)
            self._lane.can_spill = False
        else:
            self._lane.can_spill = True
        return self._lane.can_spill
