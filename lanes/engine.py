"""The way of a tick, from decoded columns to live messages and lanes."""

import itertools
import logging

import numpy as np

from lanes.access import Access
from lanes.backfills import Backfills
from lanes.conflation import Conflator, Messages
from lanes.duplicates import Recent
from lanes.kernel import AHEAD, Int64s, Records, brief, kernel, prefetch, slot_ahead
from lanes.lane import Lane
from lanes.limits import SOURCES_MAX
from lanes.minutes import Minutes
from lanes.notes import Gap, Notes
from lanes.policy import Policy
from lanes.share import Share
from lanes.skips import Hole, Skips
from lanes.sources import Sources
from lanes.table import STORE_NONE, SeriesTable
from lanes.tally import Tally, total
from lanes.tick import LATEST, NEVER, Ticks
from lanes.trend import Trend
from lanes.window import Window

log = logging.getLogger("ticklane")

# A loss that touches more series than this is recorded for their sources as a whole.
_GAP_SERIES_MAX = 100


@brief
def _sort_by_lane(ticks: Ticks, slots: Records, order: Int64s, ends: Int64s) -> None:
    """Order ticks by lane, keeping their order within one. Those that are not to be stored form a last lane."""
    unstored = len(ends) - 1
    for i in range(len(ticks)):
        prefetch(slots, slot_ahead(ticks, i, AHEAD))
        slot = slots[ticks[i]["slot"]]
        # The class is read once, since a reload may change it at any moment.
        order[1, i] = unstored if slot["stores"] == STORE_NONE else slot["lane"]
        ends[order[1, i]] += 1
    start = 0
    for lane in range(len(ends)):
        start, ends[lane] = start + ends[lane], start
    for i in range(len(ticks)):
        order[0, ends[order[1, i]]] = i
        ends[order[1, i]] += 1


@kernel
def _find_oldest(ticks: Ticks, slots: Records, oldest: Int64s) -> None:
    for i in range(len(ticks)):
        prefetch(slots, slot_ahead(ticks, i, AHEAD))
        source = slots[ticks[i]["slot"]]["source"]
        oldest[source] = min(oldest[source], ticks[i]["time"])


class Engine:
    """The receive thread calls `admit`, `enqueue` and `forget`, the main thread `review`, and any the rest."""

    def __init__(self, policy: Policy, *, lanes: int, ring_ticks: int, series_max: int, window_bytes: int) -> None:
        self.table = SeriesTable(policy, lanes=lanes, capacity=series_max)
        self.lanes = [Lane(number, lanes=lanes, ring_ticks=ring_ticks // lanes) for number in range(lanes)]
        self.notes = Notes()
        self.access = Access(None, policy.owners)
        # The ticks that reach no lane.
        self.tally = Tally()
        self.conflator = Conflator(self.table)
        self.share = Share(self.table, self.conflator, self.doubt, self._leave)
        self.sources = Sources(self.table, self.notes, self.conflator.gated, self.share.has_source)
        self.window = Window(self.table, budget_bytes=window_bytes)
        self.minutes = Minutes(series_max)
        self.trend = Trend()
        self.backfills = Backfills(series_max)
        # When a reader last asked for data.
        self.read_ns = 0
        self._recent = Recent(series_max)
        self._skips = Skips(self.table, self._record_skip)

    def admit(self, ticks: Ticks, origins: Int64s, now_ns: int, *, congested: bool) -> tuple[Ticks, Messages | None]:
        """Offer ticks to the live path. Return them less recent duplicates, and the messages to send at once."""
        if (repeated := self._recent.repeats(ticks)) is not None:
            new = np.flatnonzero(~repeated)
            ticks, origins = ticks.take(new), origins[new]
        self.sources.observe(ticks)
        self.window.add(ticks, now_ns)
        if self.table.has_contiguous:
            self._skips.observe(ticks, now_ns)
        if not self.share.may_publish(now_ns):
            return ticks, None
        return ticks, self.conflator.offer(ticks, origins, now_ns, congested=congested)

    def split(self, ticks: Ticks) -> list[Int64s]:
        """Count ticks as received. Give the rows that each lane is to store, and last those that none is."""
        order, ends = np.empty((2, len(ticks)), np.int64), np.zeros(len(self.lanes) + 1, np.int64)
        _sort_by_lane(ticks, self.table.slots, order, ends)
        shares = [order[0, start:end] for start, end in itertools.pairwise([0, *ends.tolist()])]
        for lane, rows in zip(self.lanes, shares, strict=False):
            lane.tally.receive(len(rows))
        self.tally.receive(len(shares[-1]), "unstored")
        return shares

    def has_room(self, count: int) -> bool:
        """Tell whether so many ticks fit any ring that spilling could relieve."""
        return all(len(lane.ring) + count <= lane.ring.capacity or not lane.can_spill for lane in self.lanes)

    def enqueue(self, ticks: Ticks, now_ns: int) -> None:
        """Put ticks in their lanes' rings."""
        for lane, rows in zip(self.lanes, self.split(ticks), strict=False):
            if len(rows):
                for lost in lane.ring.push(ticks.take(rows)):
                    self.shed(lane, lost, "ring_full", now_ns)
                lane.has_work.set()
                if lane.is_crowded:
                    lane.crowded.set()

    def forget(self, head: int, from_ns: int, to_ns: int) -> None:
        """Clear from memory a span whose ticks have been deleted, so that corrected ones can be sent again."""
        slots = np.array([head, *self.table.points_of(head).values()])
        self.window.forget(head, slots, from_ns, to_ns)
        self.conflator.forget(slots, from_ns, to_ns)
        self._recent.forget()

    def count_reject(self, source: str, reason: str, count: int = 1) -> None:
        log.warning("Rejected input from source %s: %s", source, reason)
        if (number := self.table.known_source(source)) is not None:
            self.sources.lose(number, "rejected", count)

    def without_expired(self, lane: Lane, ticks: Ticks, now_ns: int) -> Ticks:
        """Shed the ticks whose class drops its backlog, if they have waited for longer than its max_age."""
        if not any(chosen.drops_backlog for chosen in self.table.policy.classes):
            return ticks
        slots = ticks["slot"]
        expired = self.table.slots["drops"][slots] & (now_ns - ticks["arrival"] > self.table.slots["max_age"][slots])
        if not expired.any():
            return ticks
        self.shed(lane, ticks.compress(expired), "backlog_dropped", now_ns)
        return ticks.compress(~expired)

    def shed(self, lane: Lane, ticks: Ticks, reason: str, now_ns: int) -> None:
        """Give up on ticks that a lane holds, and record the gap."""
        self._record(ticks, reason, is_counted=True)
        log.warning("Lane %d is shedding ticks (%s); see ticklane.gaps", lane.number, reason)
        lane.shed_ns = now_ns
        lane.tally.settle(len(ticks), "dropped")

    def doubt(self, ticks: Ticks) -> None:
        """Record a gap around ticks that a move may have lost."""
        if len(ticks):
            self._record(ticks, "moved", is_counted=False)

    def _leave(self, slots: Int64s) -> None:
        self.conflator.forget(slots, NEVER, LATEST)
        self._skips.forget(slots)

    def _record(self, ticks: Ticks, reason: str, *, is_counted: bool) -> None:
        slots, times = self.table.slots, ticks["time"]
        owners, which, counts = np.unique(slots["head"][ticks["slot"]], return_inverse=True, return_counts=True)
        if whole_sources := len(owners) > _GAP_SERIES_MAX:
            owners, which, counts = np.unique(slots["source"][ticks["slot"]], return_inverse=True, return_counts=True)
        firsts, lasts = np.full(len(owners), LATEST), np.full(len(owners), NEVER)
        np.minimum.at(firsts, which, times)
        np.maximum.at(lasts, which, times)
        for owner, first, last, count in np.stack([owners, firsts, lasts, counts], axis=1).tolist():
            self._lose(owner, first, last, reason, count if is_counted else None, whole_source=whole_sources)

    def unsafe_since(self, now_ns: int, *, unheard_only: bool = False) -> dict[str | None, int]:
        """Give the start of the gap that a crash now would leave: for all sources, and for any that lags further.

        With `unheard_only`, the ticks held in memory count as safe.
        """
        oldest = np.full(SOURCES_MAX, LATEST)
        for source, time_ns in self.sources.delayed_times(now_ns).items():
            oldest[source] = time_ns
        for lane in () if unheard_only else self.lanes:
            lane.visit_unsafe(lambda ticks: _find_oldest(ticks, self.table.slots, oldest))
        margin_ns = self.table.policy.max_age_ns
        waited_ns = 0 if unheard_only else max(lane.waited_ns(now_ns) for lane in self.lanes)
        lagging = oldest < now_ns - waited_ns - margin_ns
        since: dict[str | None, int] = {None: int(oldest[~lagging].min(initial=now_ns - waited_ns)) - margin_ns}
        return since | {
            self.table.sources[source]: int(oldest[source]) - margin_ns for source in np.flatnonzero(lagging)
        }

    def record_outage(self, since: dict[str | None, int], now_ns: int, reason: str) -> None:
        scope = plan.scope_of(self.share.name) if (plan := self.share.plan) else [(None, None)]
        for (lagging, from_ns), (source, symbol) in itertools.product(since.items(), scope):
            if not lagging or source in (None, lagging):
                self.notes.add_gap(Gap(from_ns, max(now_ns, from_ns + 1), reason, source or lagging, symbol))

    def review(self, now_ns: int) -> None:
        """Do what is due once a second."""
        self.sources.review(now_ns)
        self._skips.expire(now_ns)
        ages_ns, lags_ns = zip(*(lane.meter.turn() for lane in self.lanes), strict=True)
        self.trend.add(
            now_ns, self.counts(), max(ages_ns), max(*lags_ns, *(lane.waited_ns(now_ns) for lane in self.lanes))
        )
        for lane in self.lanes:
            lane.review(now_ns)

    def counts(self) -> dict[str, int]:
        return total([self.tally, *(lane.tally for lane in self.lanes)])

    def _record_skip(self, head: int, hole: Hole) -> None:
        self._lose(head, hole.from_ns, hole.to_ns, "skipped_seq", min(hole.missing, LATEST >> 20), exact=True)

    def _lose(
        self, owner: int, first_ns: int, last_ns: int, reason: str, count: int | None, *,
        whole_source: bool = False, exact: bool = False,
    ) -> None:  # fmt: skip
        source = owner if whole_source else int(self.table.slots["source"][owner])
        symbol = None if whole_source else self.table.names[owner].series.partition(":")[2]
        self.notes.add_gap(Gap(first_ns, last_ns + 1, reason, self.table.sources[source], symbol, count), exact=exact)
        self.sources.lose(source, reason, count or 0)
