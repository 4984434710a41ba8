"""Each source's rate, clock, losses and silence."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lanes.kernel import AHEAD, Int64s, Records, brief, prefetch, slot_ahead
from lanes.limits import SOURCES_MAX
from lanes.notes import Gap, Notes
from lanes.table import SeriesTable
from lanes.tick import NEVER, Ticks
from lanes.units import DAY, HOUR, MINUTE, MS, SECOND

log = logging.getLogger("ticklane")

# `taken` and `stamped` are the arrival and the time of our last tick, and `heard` is when its silence began. `skew` is
# the most that a time has led its arrival since the last review, which leaves out delays on the way.
_SOURCE = np.dtype([(name, "i8") for name in ("received", "heard", "stamped", "skew", "taken")])
# A few late ticks are ordinary. This many in a row, with no fresh one between them, point to a clock.
_GATED_RUN_MIN = 3
_ZONE_STEP_NS = 15 * MINUTE


@brief
def _observe(ticks: Ticks, slots: Records, sources: Records) -> None:
    for i in range(len(ticks)):
        prefetch(slots, slot_ahead(ticks, i, AHEAD))
        tick = ticks[i]
        series = slots[slots[tick["slot"]]["head"]]
        series["first"], series["last"] = min(series["first"], tick["time"]), max(series["last"], tick["time"])
        source = sources[series["source"]]
        source["received"] += 1
        source["heard"], source["taken"], source["stamped"] = tick["arrival"], tick["arrival"], tick["time"]
        source["skew"] = max(source["skew"], max(tick["time"], NEVER // 2) - tick["arrival"])


def _likely_cause(behind_ns: int) -> str:
    off_zone_ns = abs((behind_ns + _ZONE_STEP_NS // 2) % _ZONE_STEP_NS - _ZONE_STEP_NS // 2)
    if behind_ns > DAY:
        return f"{behind_ns // DAY:,} days old: it is replaying history, or its times are in the wrong unit"
    if behind_ns > HOUR - MINUTE and off_zone_ns < MINUTE:
        return f"{behind_ns / HOUR:.2f} hours old: it is probably stamping local time as UTC"
    return f"{behind_ns / SECOND:.1f} s old: its clock is slow or the feed is delayed. Mend the clock or raise max_age"


@dataclass(slots=True)
class _Review:
    received: int = 0
    gated: int = 0
    gated_run: int = 0
    rate: float = 0
    skew_ns: int | None = None
    warning: str | None = None
    silent_until_ns: int | None = None
    silent: bool = False
    losses: Counter[str] = field(default_factory=Counter)


class Sources:
    """The receive thread observes, any thread counts a loss, and the main thread reviews once a second."""

    def __init__(self, table: SeriesTable, notes: Notes, gated: Int64s, is_ours: Callable[[str], bool]) -> None:
        self._is_ours = is_ours
        self._table = table
        self._notes = notes
        self._gated = gated
        self._sources = np.zeros(SOURCES_MAX, _SOURCE)
        self._sources["skew"] = NEVER
        self._reviews: defaultdict[int, _Review] = defaultdict(_Review)
        self._lock = threading.Lock()
        self._reviewed_ns = 0

    def observe(self, ticks: Ticks) -> None:
        _observe(ticks, self._table.slots, self._sources)

    def overhear(self, ticks: Ticks, now_ns: int) -> None:
        """Note that sources are not silent, by ticks that are another instance's."""
        self._sources["heard"][self._table.slots["source"][ticks["slot"]]] = now_ns

    def lose(self, source: int, reason: str, count: int) -> None:
        with self._lock:
            self._reviews[source].losses[reason] += count

    def expect(self, source: int, now_ns: int) -> None:
        """Start the silence clock of a source that an earlier run has heard."""
        self._sources["heard"][source] = self._sources["heard"][source] or now_ns

    def delayed_times(self, now_ns: int) -> dict[int, int]:
        """Give the last time of each source that is sending now. One over a day behind is a replay, not a feed."""
        sources = self._sources[: len(self._table.sources)]
        active = (sources["taken"] > now_ns - 10 * SECOND) & (sources["stamped"] > now_ns - DAY)
        return {int(source): int(sources["stamped"][source]) for source in np.flatnonzero(active)}

    def review(self, now_ns: int) -> None:
        elapsed_ns, self._reviewed_ns = now_ns - self._reviewed_ns, now_ns
        for source, name in enumerate(self._table.sources[:]):
            with self._lock:
                review = self._reviews[source]
            received, heard_ns, _, skew_ns, _ = self._sources[source].item()
            gated = int(self._gated[source])
            review.rate = (received - review.received) * SECOND / max(elapsed_ns, 1)
            if skew_ns != NEVER:
                review.skew_ns, self._sources["skew"][source] = skew_ns, NEVER
                self._review_gate(name, review, received - review.received, gated - review.gated)
            review.received, review.gated = received, gated
            if heard_ns and not self._is_ours(name):
                self._sources["heard"][source], review.silent = now_ns, False
            elif heard_ns:
                self._review_silence(source, review, heard_ns, now_ns)

    def _review_gate(self, name: str, review: _Review, received: int, gated: int) -> None:
        # The two counts are read a moment apart, so the clock has to agree with them.
        behind_ns = -(review.skew_ns or 0)
        youngest_gate_ns = min(chosen.max_age_ns for chosen in self._table.policy.classes)
        all_gated = behind_ns > youngest_gate_ns and gated >= 0.9 * received
        review.gated_run = review.gated_run + gated if all_gated else 0
        was_quiet, review.warning = review.warning is None, None
        if review.gated_run >= _GATED_RUN_MIN:
            review.warning = f"No tick of source {name} passes the age gate. They arrive {_likely_cause(behind_ns)}."
            if was_quiet:
                log.warning("%s", review.warning)

    def _review_silence(self, source: int, review: _Review, heard_ns: int, now_ns: int) -> None:
        name, in_use = self._table.sources[source], self._table.source_classes[source]
        starts = [
            since_ns
            for chosen in self._table.policy.classes
            if chosen.name in in_use and now_ns - heard_ns > chosen.silent_after_ns
            if (since_ns := chosen.session.open_since(heard_ns, now_ns)) and now_ns - since_ns > chosen.silent_after_ns
        ]
        if starts:
            if not review.silent:
                log.warning("Source %s has been silent for %d s, in session", name, (now_ns - min(starts)) // SECOND)
            self._notes.add_gap(Gap(min(starts) + 1, now_ns, "silent", name))
            review.silent_until_ns = now_ns
        elif review.silent_until_ns and review.silent and heard_ns > review.silent_until_ns:
            self._notes.add_gap(Gap(review.silent_until_ns, heard_ns, "silent", name))
        review.silent = bool(starts)

    def read(self, now_ns: int) -> list[dict[str, Any]]:
        with self._lock:
            return [self._describe(source, name, now_ns) for source, name in enumerate(self._table.sources[:])]

    def _describe(self, source: int, name: str, now_ns: int) -> dict[str, Any]:
        review, heard_ns = self._reviews[source], int(self._sources["heard"][source])
        return {
            "source": name,
            "ticks": int(self._sources["received"][source]),
            "rate": round(review.rate, 1),
            "skew_ms": None if review.skew_ns is None else round(review.skew_ns / MS, 1),
            "silence_s": round(max(now_ns - heard_ns, 0) / SECOND, 1) if heard_ns else None,
            "silent": review.silent,
            "gated": int(self._gated[source]),
            "losses": dict(review.losses),
            "warning": review.warning,
        }
