"""What reads can see, and how they find series in it."""

import contextlib
import difflib
import itertools
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from lanes.access import READER
from lanes.engine import Engine
from lanes.grid import FIRST_NS, LAST_NS
from lanes.kernel import Bools, Records, brief
from lanes.loading import TICK_KINDS, Kind
from lanes.newest import ANY
from lanes.notes import Fill, Gap, unfilled
from lanes.policy import Class
from lanes.reading import Archive, ArchiveError, Listed
from lanes.table import Name
from lanes.tick import SKEW_MAX_NS, TICK, Ticks, join
from live.asking import ReadError, Span, Time, bad
from live.listing import Listing, nearest

_NO_TICKS: Ticks = np.empty(0, TICK)
_PICK_ROWS = 20_000
_SUGGESTIONS_FROM_MAX = 2_000

# Set while a read is answered for the series of one instance of a fleet.
OWNER = ContextVar[str | None]("owner", default=None)


class NeedsStoreError(Exception):
    """A read that began on the event loop has to start again on a thread, where it may wait."""


@brief
def pick(ticks: Ticks, slots: Records, wanted: Bools, picked: Ticks) -> int:
    count = 0
    for i in range(len(ticks)):
        if slots[ticks[i]["slot"]]["head"] < len(wanted) and wanted[slots[ticks[i]["slot"]]["head"]]:
            picked[count], count = ticks[i], count + 1
    return count


@dataclass(kw_only=True, slots=True)
class Plant:
    """Shared by the event loop and the readers' threads.

    `floor_ns` gives the newest time that earlier runs or files may have stored, of a series or any. `spilled` gives
    the spans, ends included, that wait on disk for a lane; while `is_recovering`, some are of earlier runs.
    `behind` gives the time from which the durable tier, or a series' `owner` elsewhere, has yet to store ticks.
    """

    engine: Engine
    store: Archive
    store_problem: Callable[[], str | None]
    floor_ns: Callable[[int | None], int]
    spilled: Callable[[int], list[tuple[int, int]]]
    is_recovering: Callable[[], bool] = bool
    behind: Callable[[str, int], int | None] = lambda series, now_ns: None
    owner: Callable[[str], str] = str
    read_time: Callable[[str], int]
    clock: Callable[[], int] = time.time_ns
    patience: threading.local = field(default_factory=threading.local)
    _stored_parts: dict[int, int] = field(default_factory=dict)
    _stored_firsts: dict[int, tuple[int, int | None]] = field(default_factory=dict)
    _fills: dict[int, tuple[int, list[Fill]]] = field(default_factory=dict)
    _learnt: dict[int, int] = field(default_factory=dict)
    _listing: Listing = field(init=False)

    def __post_init__(self) -> None:
        self._listing = Listing(self.engine.table)

    def may_wait(self) -> None:
        """Go on only on a thread, and within the read's time limit."""
        if (deadline := getattr(self.patience, "deadline", None)) is None:
            raise NeedsStoreError
        if time.monotonic() > deadline:
            raise ArchiveError("it took longer than its time limit", timed_out=True)

    @property
    def archive(self) -> Archive:
        if problem := self.store_problem():
            raise ArchiveError(problem)
        self.may_wait()
        return self.store

    @property
    def has_past(self) -> bool:
        return self.floor_ns(None) >= FIRST_NS

    def time_of(self, parameter: str, value: Time) -> int:
        try:
            return min(max(self.read_time(str(value)), FIRST_NS), LAST_NS)
        except ValueError as error:
            raise bad(parameter, error) from None

    def span_of(self, asked: Span) -> tuple[int, int]:
        from_ns = FIRST_NS if asked.from_ is None else self.time_of("from", asked.from_)
        to_ns = LAST_NS if asked.to is None else self.time_of("to", asked.to)
        if from_ns > to_ns:
            raise bad("from", f"{asked.from_} is after to, which is {asked.to}")
        return from_ns, to_ns

    def name(self, head: int) -> str:
        return self.engine.table.names[head].series

    def class_of(self, head: int) -> Class:
        return self.engine.table.policy.class_of(self.name(head))

    def sees(self, series: str) -> bool:
        """Every way from a name or a pattern to a series asks this, so a hidden one is like one that does not exist."""
        return self.engine.access.sees(READER.get(), series)

    def find(self, series: str) -> int | None:
        return self.engine.table.find(series) if self.sees(series) else None

    def head(self, series: str) -> int:
        table = self.engine.table
        if (head := self.find(series)) is not None:
            return self._afresh(head)
        if self.sees(series) and self.archive.find(series, 1, exact=True):
            return self._afresh(table.intern(Name(series, None)))
        names = self.archive.names(series, _SUGGESTIONS_FROM_MAX)
        names += [name.series for name in table.names[-_SUGGESTIONS_FROM_MAX:]]
        near = nearest(series, filter(self.sees, names))
        advice = f" Did you mean {' or '.join(near)}?" if near else ""
        if "*" in series or "?" in series:
            advice = " This takes one series. Where a read takes a pattern, that is its `match`."
        elif ":" not in series and not near:
            advice = " A series is written source:symbol."
        raise ReadError(404, "unknown_series", f"series: there is no {series}.{advice}")

    def heads(self, series: str | None, match: str | None, most: int) -> list[int]:
        """Give the one series, or those that match in order of name."""
        if (series is None) == (match is None):
            raise bad("series", "give either series or match")
        if series is not None:
            return [self.head(series)]
        names = (name for name in sorted(self.matching(str(match), most)) if OWNER.get() in (None, self.owner(name)))
        return [self._afresh(self.engine.table.intern(Name(name, None))) for name in names]

    def _afresh(self, head: int) -> int:
        """Nothing that was learnt of another instance's series holds for longer than one read."""
        if OWNER.get() not in (None, self.engine.share.name):
            self.engine.backfills.inherit(np.array([head]), self.engine.table.capacity, self.clock() + SKEW_MAX_NS)
        return head

    def matching(self, match: str, most: int) -> dict[str, Listed]:
        """List the series that match, with what the store knows of them."""
        self.may_wait()
        found, is_exact = {}, "*" not in match and "?" not in match
        try:
            found = {listed.series: listed for listed in self.archive.find(match, most + 1, exact=is_exact)}
        except ArchiveError:
            # Memory has every series that has ticks, unless earlier runs or files have stored some.
            if self.has_past and not (is_exact and self.find(match) is not None):
                raise
        in_memory = [match] * (self.find(match) is not None) if is_exact else self._listing.matching(match)
        found |= {series: Listed(series, None, None) for series in in_memory if series not in found}
        if READER.get():
            found = {series: listed for series, listed in found.items() if self.sees(series)}
        if len(found) > most:
            raise ReadError(413, "too_large", f"match: more than {most:,} series match. Narrow the pattern.")
        return found

    def search(self, match: str, text: str, most: int) -> list[Listed]:
        """While the store is away, the series in memory are searched."""
        try:
            return [listed for listed in self.archive.search(match, text, most) if self.sees(listed.series)]
        except ArchiveError:
            self.may_wait()
        found = (series for series in self._listing.matching(match) if text.casefold() in series.casefold())
        return [Listed(series, None, None) for series in itertools.islice(filter(self.sees, found), most)]

    def stored_first_ns(self, head: int) -> int:
        """Give a time before which earlier runs and files have stored nothing of a series."""
        if not self.has_past:
            return LAST_NS
        if self.is_recovering():
            return FIRST_NS
        first_ns = self._recall(self._stored_firsts, head, lambda identity: self.archive.first_minute(identity))
        return LAST_NS if first_ns is None else first_ns

    def _recall[T](self, kept: dict[int, tuple[int, T]], head: int, ask: Callable[[int], T]) -> T:
        """Ask the store about a series once, and again after each change that memory has not seen."""
        changes = self.engine.backfills.changes(head)
        if head not in kept or kept[head][0] != changes:
            kept[head] = changes, ask(int(self.engine.table.slots["id"][head]))
        return kept[head][1]

    def covers(self, head: int, from_ns: int) -> bool:
        """Tell whether the window has every tick of a series from a time on."""
        return from_ns > self.floor_ns(head) and from_ns >= self.engine.window.since_ns(head, self.clock())

    def slots(self, head: int) -> list[int]:
        return [head, *self.engine.table.points_of(head).values()]

    def slot(self, head: int, point: str | None) -> int:
        if not point:
            return head
        if point not in self.engine.table.points_of(head):
            self.learn([head])
        if (slot := (points := self.engine.table.points_of(head)).get(point)) is None:
            known = ", ".join(difflib.get_close_matches(point, points, 5, 0)) or "none"
            raise ReadError(404, "unknown_point", f"point: {self.name(head)} has no {point}. Its nearest are: {known}")
        return slot

    def learn(self, heads: list[int]) -> None:
        """Find out, once, which points and parts earlier runs have stored for some series."""
        changes = {head: self.engine.backfills.changes(head) for head in heads}
        if (new := [head for head in heads if self._learnt.get(head) != changes[head]]) and self.has_past:
            is_final = not self.is_recovering()
            self._stored_parts.update(self.archive.parts(np.array(new)))
            new = new if is_final else []
        self._learnt.update((head, changes[head]) for head in new)

    def parts(self, slot: int) -> int:
        """Give the parts that a slot has had, which is all of them once its series has been learnt."""
        engine = self.engine
        in_memory = engine.window.parts(slot) | int(engine.minutes.states["parts"][slot])
        return (in_memory | self._stored_parts.get(slot, 0)) & ~(1 << ANY)

    def window(self, head: int) -> tuple[Ticks, int]:
        """Give a series' recent ticks, and the time from which no other exists."""
        ticks, since_ns = self.engine.window.read(head, self.clock())
        return ticks, max(since_ns, self.floor_ns(head) + 1)

    def pending(self, heads: list[int]) -> Ticks:
        """Give the ticks of some series that wait in memory for the store."""
        slots, found = self.engine.table.slots, [_NO_TICKS]
        wanted = np.zeros(max(heads, default=0) + 1, np.bool_)
        for head in heads:
            wanted[head] = True

        def gather(ticks: Ticks) -> None:
            for start in range(0, len(ticks), _PICK_ROWS):
                some = ticks[start : start + _PICK_ROWS]
                if count := pick(some, slots, wanted, picked := np.empty(len(some), TICK)):
                    found.append(picked[:count] if len(ticks) < _PICK_ROWS else picked[:count].copy())

        for lane in {int(slots["lane"][head]) for head in heads}:
            self.engine.lanes[lane].visit_unsafe(gather)
        return join(found[1:] or found)

    def backlog_gaps(self, head: int, from_ns: int, to_ns: int, *, window_from_ns: int = LAST_NS) -> list[Gap]:
        """Call it after `pending` and before the store, which is the way that ticks move."""
        # The window has a spilled tick, but a durable one only once it is stored.
        spans = self.spilled(int(self.engine.table.slots["lane"][head])) if from_ns < window_from_ns else []
        if (behind_ns := self.behind(self.name(head), now_ns := self.clock())) is not None:
            spans.append((behind_ns, now_ns))
        spans = [(first_ns, last_ns) for first_ns, last_ns in spans if first_ns < to_ns and last_ns >= from_ns]
        return [Gap(min(spans)[0], max(last_ns for _, last_ns in spans) + 1, "backlog")] if spans else []

    def recorded_gaps(
        self, head: int, from_ns: int, to_ns: int, kind: Kind | None, *, in_window: bool = False
    ) -> list[Gap]:
        notes, series = self.engine.notes, self.name(head)
        gaps = notes.gaps_of(series, from_ns, to_ns)
        if (from_ns < notes.known_since_ns or notes.is_shared) and not in_window:
            gaps = list(
                ({gap.id: gap for gap in self.archive.gaps(series, from_ns, to_ns)} | {g.id: g for g in gaps}).values()
            )
        if gaps and self.has_past:
            # With the store away, a gap is shown whether or not it has been filled.
            with contextlib.suppress(ArchiveError):
                fills = self._recall(self._fills, head, lambda identity: self.archive.fills(identity))
                parts = (part for gap in gaps for part in unfilled(gap, fills, [kind] if kind else TICK_KINDS))
                gaps = [part for part in parts if part.to_ns > from_ns and part.from_ns < to_ns] if fills else gaps
        return gaps


def gap_fields(gaps: list[Gap]) -> list[dict[str, object]]:
    return [
        {
            "from": gap.from_ns,
            "to": gap.to_ns,
            "source": gap.source,
            "symbol": gap.symbol,
            "reason": gap.reason,
            "count": gap.count if gap.symbol or not READER.get() else None,
        }
        for gap in sorted(gaps, key=lambda gap: gap.from_ns)
    ]
