"""Gaps, rejects and warnings that wait to be written to the store."""

import secrets
import threading
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lanes.limits import SOURCES_MAX
from lanes.tick import LATEST, NEVER, Reject
from lanes.units import SECOND

# Past this many unwritten gaps, further ones widen a single gap over all sources.
GAPS_MAX = 10_000
# Rejects that wait in memory take at most this much, and each about this much beside its body.
REJECT_BYTES_MAX, _REJECT_BYTES = 64 << 20, 500
# Keeping a reject costs far more than storing a tick, so a flood of them is kept only at this rate.
_REJECTS_BURST, _REJECTS_PER_S = 50_000, 2_000
EVENTS_MAX = 1_000
# Losses this close together are one gap.
_JOIN_NS = SECOND


@dataclass(frozen=True, slots=True)
class Gap:
    """A span, end excluded, in which ticks are or may be missing. None means all sources or symbols, or no count."""

    from_ns: int
    to_ns: int
    reason: str
    source: str | None = None
    symbol: str | None = None
    count: int | None = None
    id: int = field(default_factory=lambda: secrets.randbits(63), compare=False)

    def widened(self, other: Gap) -> Gap:
        count = None if self.count is None or other.count is None else self.count + other.count
        return replace(self, from_ns=min(self.from_ns, other.from_ns), to_ns=max(self.to_ns, other.to_ns), count=count)


class Fill(NamedTuple):
    """A part of a gap that a file has filled, with one series' trades or quotes."""

    gap: int
    kind: str
    from_ns: int
    to_ns: int


def unfilled(gap: Gap, fills: list[Fill], kinds: Iterable[str]) -> list[Gap]:
    """Give the parts of a gap in which some of these kinds of tick are still missing."""
    spans = []
    for kind in kinds:
        from_ns = gap.from_ns
        for _, _, start_ns, end_ns in sorted(fill for fill in fills if (fill.gap, fill.kind) == (gap.id, kind)):
            spans += [(from_ns, start_ns)] * (from_ns < start_ns)
            from_ns = max(from_ns, end_ns)
        spans += [(from_ns, gap.to_ns)] * (from_ns < gap.to_ns or from_ns == gap.from_ns)
    parts: list[tuple[int, int]] = []
    for from_ns, to_ns in sorted(spans):
        joined = parts.pop() if parts and parts[-1][1] >= from_ns else (from_ns, to_ns)
        parts.append((joined[0], max(joined[1], to_ns)))
    if parts == [(gap.from_ns, gap.to_ns)]:
        return [gap]
    return [replace(gap, from_ns=from_ns, to_ns=to_ns, count=None) for from_ns, to_ns in parts]


class Event(NamedTuple):
    time_ns: int
    level: str
    message: str


class Notes:
    """Any thread may add; the keeper writes them and then says so. A gap that grows keeps its id."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._unwritten: dict[int, Gap] = {}
        self._latest: dict[tuple[str, str | None, str | None], Gap] = {}
        # For readers: gaps by source and symbol, complete for spans from `known_since_ns` on.
        self._known: dict[tuple[str | None, str | None], dict[int, Gap]] = {}
        self._known_order: deque[Gap] = deque()
        self.known_since_ns = LATEST
        # In a fleet, others record gaps too.
        self.is_shared = False
        self._forgotten_ns = NEVER
        self._rejects: deque[Reject] = deque()
        self._reject_bytes = Counter[str]()
        self._allowances: dict[str, tuple[float, int]] = {}
        self.events: deque[Event] = deque(maxlen=EVENTS_MAX)

    def add_gap(self, gap: Gap, *, exact: bool = False) -> None:
        """Record a gap. Unless it is `exact`, it extends the last one of its kind if the two touch."""
        with self._lock:
            crowded = len(self._unwritten) >= GAPS_MAX
            if crowded:
                gap = replace(gap, source=None, symbol=None)
            key = (gap.reason, gap.source, gap.symbol)
            if latest := self._latest.pop(key, None):
                touches = gap.from_ns - _JOIN_NS <= latest.to_ns and latest.from_ns <= gap.to_ns + _JOIN_NS
                if crowded or (touches and not exact):
                    gap = latest.widened(gap)
            self._latest[key] = self._unwritten[gap.id] = gap
            self._know(gap)
            if len(self._latest) > GAPS_MAX:
                del self._latest[next(iter(self._latest))]

    def recall(self, gaps: list[Gap]) -> None:
        """Take in the store's newest gaps, newest first, of which there are at most GAPS_MAX."""
        with self._lock:
            for gap in reversed(gaps):
                if gap.id not in self._known.get((gap.source, gap.symbol), ()):
                    self._know(gap)
            self.known_since_ns = max(gaps[-1].to_ns if len(gaps) == GAPS_MAX else NEVER, self._forgotten_ns)

    def know(self, gaps: list[Gap]) -> None:
        """Show readers gaps that someone else has written."""
        with self._lock:
            for gap in gaps:
                self._know(gap)

    def gaps_of(self, series: str, from_ns: int, to_ns: int) -> list[Gap]:
        source, _, symbol = series.partition(":")
        with self._lock:
            groups = filter(None, map(self._known.get, ((None, None), (source, None), (source, symbol))))
            return [gap for group in groups for gap in group.values() if gap.to_ns > from_ns and gap.from_ns < to_ns]

    def _know(self, gap: Gap) -> None:
        group = self._known.setdefault((gap.source, gap.symbol), {})
        if gap.id not in group:
            self._known_order.append(gap)
        group[gap.id] = gap
        if len(self._known_order) > 2 * GAPS_MAX:
            oldest = self._known_order.popleft()
            group = self._known[oldest.source, oldest.symbol]
            self._forgotten_ns = max(self._forgotten_ns, group.pop(oldest.id).to_ns)
            self.known_since_ns = max(self.known_since_ns, self._forgotten_ns)
            if not group:
                del self._known[oldest.source, oldest.symbol]

    def gaps(self) -> list[Gap]:
        with self._lock:
            return list(self._unwritten.values())

    def add_rejects(self, source: str, rejects: Iterable[Reject], count: int, now_ns: int) -> None:
        """Keep the rejects of `count` ticks while a source has under half of the room. The rest are a gap."""
        with self._lock:
            found, sizes = iter(rejects), self._reject_bytes
            others, (allowed, then_ns) = (
                sizes.total() - sizes[source],
                self._allowances.pop(source, (_REJECTS_BURST, now_ns)),
            )
            allowed = min(allowed + max(now_ns - then_ns, 0) * _REJECTS_PER_S / SECOND, _REJECTS_BURST)
            while (
                count
                and allowed >= 1
                and others + 2 * sizes[source] < REJECT_BYTES_MAX
                and (reject := next(found, None))
            ):
                allowed -= 1
                self._rejects.append(reject)
                sizes[source] += len(reject.body) + _REJECT_BYTES
                count -= reject.ticks
            self._allowances[source] = allowed, now_ns
            if len(self._allowances) > SOURCES_MAX:
                del self._allowances[next(iter(self._allowances))]
            if count > 0:
                self.add_gap(Gap(now_ns, now_ns + count, "rejects_full", source, None, count))

    def rejects(self) -> list[Reject]:
        return list(self._rejects.copy())

    def written(self, gaps: list[Gap], rejects: list[Reject], events: list[Event]) -> None:
        """Forget what has been written, except for a gap that has grown since."""
        # The receive thread needs the lock, so the long part is done without it.
        freed = Counter[str]()
        for reject in rejects:
            freed[reject.source] += len(self._rejects.popleft().body) + _REJECT_BYTES
        with self._lock:
            for gap in gaps:
                if self._unwritten.get(gap.id) is gap:
                    del self._unwritten[gap.id]
            self._reject_bytes -= freed
            for event in events:
                if self.events and self.events[0] is event:
                    self.events.popleft()
