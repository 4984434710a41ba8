"""The perishable ticks that are this instance's to take, under a plan."""

from collections.abc import Callable, Mapping

import numpy as np

from lanes.conflation import Conflator
from lanes.kernel import Bools, Int64s, Records
from lanes.owners import Owners
from lanes.plans import Plan
from lanes.table import SeriesTable
from lanes.tick import LATEST, NEVER, Ticks, blank_ticks
from lanes.units import MS, SECOND

# A taker's first live message waits this long, and then its interval, for the last one of the instance before.
_HOLD_NS = 50 * MS
# An instance that has not heard from its fleet for this long may have been paused, and its share given away.
_PAUSE_NS = 4 * SECOND


class Share:
    """Owned by the receive thread, which alone changes `plan`. Without one, everything is ours.

    `on_doubt` hears of ticks that a cut may have lost, and `on_leaving` of slots that others have had or now have.
    """

    def __init__(
        self, table: SeriesTable, conflator: Conflator, on_doubt: Callable[[Ticks], None],
        on_leaving: Callable[[Int64s], None],
    ) -> None:  # fmt: skip
        self.name, self.awake_ns = "", LATEST
        self.plan: Plan | None = None
        # When each era, named by its start, came into force here.
        self.applied_ns: dict[int, int] = {}
        self._table, self._conflator, self._on_doubt, self._on_leaving = table, conflator, on_doubt, on_leaving
        self._owners: list[Owners] = []
        self._cuts = np.empty(0, np.int64)
        self._takes_all = True
        # The newest time seen of each series while it moves, taken or not.
        self._seen = np.zeros(table.capacity, np.int64)

    def has_source(self, source: str) -> bool:
        """Tell whether a source's rejects and silence are ours to record."""
        return not self.plan or self.plan.eras[0].assignment.owner(source) == self.name

    def may_publish(self, now_ns: int) -> bool:
        return not self.plan or now_ns - _PAUSE_NS < self.awake_ns

    def apply(self, plan: Plan | None, now_ns: int) -> None:
        slots, known = np.arange(len(self._table)), self._owners
        had = self._masks(slots) != 0 if self.plan else np.ones(len(slots), np.bool_)
        self.plan, self._conflator.muted[: len(slots)] = plan, False
        self._owners = [
            next((one for one in known if one.assignment == assignment), None) or Owners(self._table, assignment)
            for assignment in (plan.assignments if plan else ())
        ]
        self._takes_all = not plan or plan.involved == {self.name}
        if not plan:
            return
        masks, self._cuts = self._masks(slots), np.array([era.from_ns for era in plan.eras[1:]], np.int64)
        self._on_leaving(slots[had & (masks == 0)])
        for number, era in enumerate(plan.eras[1:], 1):
            if era.from_ns not in self.applied_ns:
                # The cut has come too late for a series if we have already passed over ticks that follow it.
                late = slots[(masks >> number - 1 & 3 == 2) & (self._seen[slots] >= era.from_ns)]
                ticks = blank_ticks(2 * len(late))
                ticks["slot"], ticks["time"] = np.tile(late, 2), era.from_ns
                ticks["time"][: len(late)] = self._seen[late]
                self._on_doubt(ticks)
        self.applied_ns = {era.from_ns: self.applied_ns.get(era.from_ns, now_ns) for era in plan.eras}

    def select(self, ticks: Ticks, stand_in_ns: int, now_ns: int, *, is_behind: bool) -> Bools | None:
        """Flag our ticks, or give None for all. Those that came without a time have `stand_in_ns`."""
        if self._takes_all or not self.plan:
            return None
        masks = self._masks(ticks["slot"])
        ours: Bools = masks & 1 == 1
        if len(moving := np.flatnonzero((masks != 0) & (masks != (1 << len(self._owners)) - 1))):
            ours[moving] = self._cut(self.plan, ticks.take(moving), masks[moving], stand_in_ns, now_ns, is_behind)
        return None if ours.all() else ours

    def _masks(self, slots: Records) -> Int64s:
        """Give each slot a bit for each of the plan's assignments that makes it ours."""
        masks = np.zeros(len(slots), np.int64)
        for bit, owners in enumerate(self._owners):
            masks |= owners.are(self.name, slots).astype(np.int64) << bit
        return masks

    def _cut(self, plan: Plan, ticks: Ticks, masks: Int64s, stand_in_ns: int, now_ns: int, is_behind: bool) -> Bools:
        heads, times = (
            self._table.slots["head"][ticks["slot"]],
            np.where(ticks["time"] == stand_in_ns, NEVER, ticks["time"]),
        )
        eras, before = (self._cuts.searchsorted(found, "right") for found in (times, self._seen[heads]))
        np.maximum.at(self._seen, heads, times)
        ours: Bools = masks >> eras & 1 == 1
        if plan.is_closing:
            # For a moment these are nobody's, so that they are never both's.
            between = (eras == 0) & ((masks ^ masks >> 1) & 1 == 1)
            self._on_doubt(ticks.compress(between))
            ours &= ~between
        newest = self._cuts.searchsorted(self._seen[heads], "right")
        # One that is behind has yet to see the ticks that its taker is publishing.
        taken = np.where(
            is_behind & (times != NEVER), np.maximum(newest, self._cuts.searchsorted(now_ns - _HOLD_NS)), newest
        )
        self._conflator.muted[heads] = (masks >> newest) & (masks >> taken) & 1 == 0
        if len(gained := np.unique(heads[(masks >> newest & 1 == 1) & (masks >> before & 1 == 0)])):
            self._on_leaving(np.flatnonzero(np.isin(self._table.slots["head"][: len(self._table)], gained)))
            self._conflator.hold(gained, now_ns + _HOLD_NS)
        return ours


def void(plan: Plan, name: str, applied_ns: Mapping[int, int], ticks: Ticks, table: SeriesTable) -> tuple[Bools, Bools]:
    """Flag the perishable ticks that an instance took when they were another's: fenced ones, and those past a cut."""
    arrivals, times = ticks["arrival"], ticks["time"]
    fenced, past_cut, first_ns = np.zeros(len(ticks), np.bool_), np.zeros(len(ticks), np.bool_), int(arrivals.min())
    for fence in plan.fences:
        if fence.instance == name and fence.until_ns > first_ns:
            fenced |= (arrivals >= fence.from_ns) & (arrivals < fence.until_ns)
    for era, end_ns in zip(plan.eras[1:], [*(era.from_ns for era in plan.eras[2:]), LATEST], strict=False):
        if (until_ns := applied_ns.get(era.from_ns, LATEST)) > first_ns:
            unaware = (arrivals >= era.made_ns) & (arrivals < until_ns) & (times >= era.from_ns) & (times < end_ns)
            if unaware.any():
                past_cut |= unaware & ~Owners(table, era.assignment).are(name, ticks["slot"])
    return fenced, past_cut & ~fenced
