"""Loads files, each exactly once. Small ones go in groups, and the next group is read while the last is stored."""

import contextlib
import csv
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from feeds.files import identity, overlap
from feeds.files.bars import bars_of
from feeds.files.opening import File, refusing
from feeds.files.ordering import ordered
from feeds.files.plans import Plan, make_plan
from feeds.files.spool import RUN_ROWS
from feeds.files.survey import Surveyor
from lanes.choices import Choices, RefusedError
from lanes.cursors import Cursors
from lanes.kernel import Int64s, Records
from lanes.loading import RANK_BITS, Beginning, Ending, Entry, Intake, IntakeError, Load, Probe, Span
from lanes.table import Name, SeriesTable
from lanes.tick import PRICE, SIZE, Ticks
from lanes.units import DAY

log = logging.getLogger("ticklane")

_GROUP_FILES_MAX = 200
# One message holds the daemon's event loop for about a millisecond.
_MESSAGE_ROWS = 25_000
# Reading a file is about this share of loading it.
_READING_SHARE = 0.25


class Result(NamedTuple):
    """What became of a file. The entry's counts are of all its content, and `added` of this time."""

    file: File
    entry: Entry
    added: int = 0
    rejects: list[str] = []  # noqa: RUF012
    may_pass: bool = False
    is_known: bool = False


class Listener(Protocol):
    def advance(self, file: File, share: float, rows: int) -> None:
        """Hear how much of a file is done, and how many more rows have been handed over."""

    def done(self, result: Result) -> None: ...


@dataclass(slots=True)
class _Group:
    """Plans whose spans do not meet, so that each can be judged by the store alone."""

    plans: list[Plan] = field(default_factory=list)
    heads: set[bytes] = field(default_factory=set)
    hulls: dict[int, tuple[int, int]] = field(default_factory=dict)
    trades: dict[int, tuple[float, float]] = field(default_factory=dict)
    ticks: int = 0

    def fits(self, plan: Plan) -> bool:
        assert plan.survey
        if self.plans and (plan.own or self.plans[0].own or self.ticks + plan.survey.spool.count > RUN_ROWS):
            return False
        repeats = plan.survey.reading.layout.repeats
        return len(self.plans) < _GROUP_FILES_MAX and all(
            slot not in self.hulls or first > self.hulls[slot][1] or (last < self.hulls[slot][0] and not repeats)
            for slot, first, last in plan.survey.extents[["slot", "first", "last"]].tolist()
        )

    def add(self, plan: Plan, heads: list[bytes]) -> None:
        assert plan.survey
        extents = plan.survey.extents[["slot", "kind", "first", "last", "price", "size"]].tolist()
        for slot, kind, first_ns, last_ns, price, size in extents:
            hull = self.hulls.get(slot, (first_ns, last_ns))
            self.hulls[slot] = min(hull[0], first_ns), max(hull[1], last_ns)
            if plan.survey.reading.layout.repeats and not kind:
                plan.before |= {slot: self.trades[slot]} if slot in self.trades else {}
                self.trades[slot] = price, size
        self.plans.append(plan)
        self.heads.update(heads)
        self.ticks += plan.survey.spool.count


class Loader:
    """Used by one thread, on an intake that it has claimed. The listener hears of each file once, when it is done."""

    def __init__(self, intake: Intake, table: SeriesTable, choices: Choices, listener: Listener) -> None:
        self._intake, self._table, self._choices, self._listener = intake, table, choices, listener
        self._surveyor = Surveyor(table, choices)
        self._stats: dict[File, os.stat_result] = {}
        self._reading, self._storing = _Group(), _Group()
        self._results: list[Result] = []

    def load(self, files: Iterable[File]) -> None:
        try:
            for file in files:
                self._read(file)
            self._turn()
            self._turn()
        finally:
            for plan in (*self._reading.plans, *self._storing.plans):
                _close(plan)

    def _read(self, file: File) -> None:
        try:
            with refusing():
                self._stats[file] = file.path.stat()
                heads = identity.heads(file)
                if heads[-1] in self._reading.heads | self._storing.heads:
                    self._turn()
                    self._turn()
                if self._stats[file].st_size > 10 << 20:
                    self._intake.note([self._entry(file, "loading")])
                plan = make_plan(
                    self._intake, self._surveyor, file, heads, self._choices,
                    lambda share: self._listener.advance(file, share * _READING_SHARE, 0),
                )  # fmt: skip
        except (RefusedError, IntakeError) as error:
            self._refuse(file, error)
            return
        except (ValueError, LookupError, ArithmeticError, csv.Error) as error:
            log.exception("Reading %s failed", file)
            self._refuse(file, RefusedError(f"ticklane failed on it: {error!r}"))
            return
        if not plan.survey:
            self._conclude(plan, None)
            if len(self._results) >= _GROUP_FILES_MAX:
                self._report()
            return
        if not self._reading.fits(plan):
            self._turn()
        self._reading.add(plan, heads)

    def _turn(self) -> None:
        """Wait for the group that is being stored, and hand over the one that has been read."""
        with self._failing(self._storing):
            self._finish(self._storing.plans)
        self._storing, self._reading = self._reading, _Group()
        self._report()
        with self._failing(self._storing):
            self._storing.plans = self._judged(self._storing.plans)
            self._begin(self._storing.plans)
            for plan in self._storing.plans:
                self._hand_over(plan)

    @contextlib.contextmanager
    def _failing(self, group: _Group) -> Iterator[None]:
        try:
            with refusing():
                yield
        except (IntakeError, RefusedError) as error:
            for plan in group.plans:
                _close(plan)
                self._refuse(plan.file, error)
            group.plans = []

    def _judged(self, plans: list[Plan]) -> list[Plan]:
        """Give the plans that may go ahead."""
        own = [identity for plan in plans for identity in plan.own]
        asking = [plan for plan in plans if plan.survey and plan.load and not plan.load.candles]
        probes = [probe for plan in asking if plan.survey for probe in overlap.sample_probes(plan.survey.spans)]
        samples, start, refused = overlap.ask(self._intake, probes, own), 0, list[Plan]()
        self._recall_trades(asking)
        for plan in asking:
            assert plan.survey
            start += (count := len(plan.survey.spans))
            try:
                if found := {n - start + count: ticks for n, ticks in samples.items() if start - count <= n < start}:
                    self._judge(plan, found)
            except RefusedError as error:
                refused.append(plan)
                _close(plan)
                self._refuse(plan.file, error)
        return [plan for plan in plans if not any(plan is other for other in refused)]

    def _judge(self, plan: Plan, samples: dict[int, Ticks]) -> None:
        survey, load = plan.survey, plan.load
        assert survey
        assert load
        slices, repeats = ordered(survey, self._table, plan.before), survey.reading.layout.repeats
        found = overlap.judge(
            self._intake, survey.spans, survey.extents, samples, slices, plan.own, needs_twins=repeats
        )
        plan.overlap = found
        if load.mode == "replace" and found.tickless:
            raise RefusedError(
                f"{_describe(survey.spans[min(found.tickless)])} have candles whose ticks were not kept, "
                "so they cannot be replaced. Pass --fill to load only what is not covered."
            )
        if load.mode == "replace":
            crossed = {n: survey.spans[n] for n in found.crossed}
            plan.cleared = overlap.stretches(crossed, survey.extents["slot"], survey.spool.slices())
        if found.unmatched and not load.mode:
            raise RefusedError(
                f"{_describe(survey.spans[min(found.unmatched)])} overlap stored ones and cannot be matched to them "
                "by seq, so they could count twice. Pass --fill to load only what is not covered, or --replace."
            )

    def _recall_trades(self, plans: list[Plan]) -> None:
        wanted = [
            (plan, slot, Probe(Span(span.name, "trades", span.first_ns - 7 * DAY, span.first_ns - (not plan.kept)), -1))
            for plan in plans
            if plan.survey and plan.survey.reading.layout.repeats
            for slot, span in zip(plan.survey.extents["slot"].tolist(), plan.survey.spans, strict=True)
            if span.kind == "trades" and slot not in plan.before
        ]
        gone = [load.id for plan in plans for load, is_tail in plan.withdrawn if not is_tail]
        for at, ticks in overlap.ask(self._intake, [probe for *_, probe in wanted], gone).items():
            wanted[at][0].before[wanted[at][1]] = tuple(ticks["values"][-1, [PRICE, SIZE]].tolist())

    def _begin(self, plans: list[Plan]) -> None:
        if not plans:
            return
        self._intake.note([self._entry(plan.file, "loading") for plan in plans])
        for plan in plans:
            for load, tail_only in plan.withdrawn:
                self._intake.withdraw(load, tail_only)
        loading = [(plan, plan.load, plan.survey.spans) for plan in plans if plan.load and plan.survey]
        beginnings = [Beginning(load, spans, plan.cleared) for plan, load, spans in loading]
        for (plan, _, _), load in zip(loading, self._intake.begin(beginnings), strict=True):
            plan.load = load

    def _hand_over(self, plan: Plan) -> None:
        if not (survey := plan.survey) or not (load := plan.load):
            return
        done = 0
        for count in self._put_bars(plan, load) if load.candles else self._put_ticks(plan, load):
            done += count
            self._listener.advance(plan.file, _READING_SHARE + (1 - _READING_SHARE) * done / survey.spool.count, count)
        _close(plan)

    def _put_ticks(self, plan: Plan, load: Load) -> Iterator[int]:
        assert plan.survey
        survey, cursors, rank = plan.survey, Cursors(load.marks), 1
        keys = survey.extents[["slot", "kind"]].tolist()
        unmatched = {keys[n]: survey.spans[n] for n in plan.overlap.unmatched if load.mode == "fill"}
        filler = overlap.Filler(self._intake, unmatched, [*plan.own, load.id]) if unmatched else None
        checked = not plan.kept and (load.mode == "replace" or not plan.overlap.met)
        for ticks in ordered(survey, self._table, plan.before):
            ranks, count = np.arange(rank, rank := rank + len(ticks)), len(ticks)
            ticks["arrival"] += load.arrival
            if filler or ranks[0] <= cursors.furthest:
                wanted = cursors.unstored(self._table.slots["id"][ticks["slot"]], ranks)
                wanted &= filler.strip(ticks) if filler and wanted.any() else True
                ticks, ranks = ticks.compress(wanted), ranks[wanted]
            for start in range(0, len(ticks), _MESSAGE_ROWS):
                some, positions = ticks[start:][:_MESSAGE_ROWS], load.id << RANK_BITS | ranks[start:][:_MESSAGE_ROWS]
                names, some["slot"] = self._named(some["slot"])
                self._intake.put(names, _bytes(some), _bytes(positions), checked)
            yield count

    def _put_bars(self, plan: Plan, load: Load) -> Iterator[int]:
        assert plan.survey
        for slots, bars in bars_of(plan.survey.spool.slices()):
            for start in range(0, len(bars), _MESSAGE_ROWS):
                names, numbers = self._named(slots[start:][:_MESSAGE_ROWS])
                self._intake.put_bars(
                    load, names, _bytes(numbers.astype(np.int32)), _bytes(bars[start:][:_MESSAGE_ROWS])
                )
                yield len(numbers)

    def _named(self, slots: Records) -> tuple[list[Name], Int64s]:
        """Number slots from 0, and give their names. They come in long runs."""
        starts = np.flatnonzero(np.append(True, slots[1:] != slots[:-1]))
        distinct, numbers = np.unique(slots[starts], return_inverse=True)
        return [self._table.names[slot] for slot in distinct], numbers.repeat(np.diff(starts, append=len(slots)))

    def _finish(self, plans: list[Plan]) -> None:
        endings = []
        for plan in plans:
            assert plan.survey
            survey, load = plan.survey, plan.load or plan.kept[-1]
            ranks = (survey.rows - 1 - r.arrival if survey.is_reversed else r.arrival for r in survey.rejects)
            rejects = [r._replace(arrival=load.arrival + n) for r, n in zip(survey.rejects, ranks, strict=True)]
            fills = not load.candles and (load.mode or self._choices.fill)
            endings.append(Ending(load, rejects if plan.load else [], survey.spans if fills else []))
        for plan, load in zip(plans, self._intake.finish(endings) if plans else (), strict=True):
            _close(plan)
            self._conclude(plan, load if plan.load else None)

    def _conclude(self, plan: Plan, load: Load | None) -> None:
        if any(is_tail for _, is_tail in plan.withdrawn):
            identities = {kept.id for kept in plan.kept}
            found = self._intake.known(self._choices.source, [kept.head for kept in plan.kept], "")
            plan.kept = [kept for kept in found if kept.id in identities]
        entry, loads = self._entry(plan.file, "finished"), [*plan.kept, *filter(None, [load])]
        entry.rows = sum(one.rows + one.passed for one in loads)
        entry.stored, entry.passed, entry.rejected = (
            sum(getattr(one, count) for one in loads) for count in ("stored", "passed", "rejected")
        )
        if not load and plan.kept and all(kept.path != entry.path for kept in plan.kept):
            entry.reason, entry.stored = f"the same content as {plan.kept[-1].path}", 0
        rejects = plan.survey.describe_rejects() if load and plan.survey else []
        if load and plan.survey and (refused := load.rejected - plan.survey.rejected) > 0:
            rejects.append(f"{refused:,} × the database refused the row")
        entry.reason = entry.reason or "; ".join(rejects) or None
        self._results.append(Result(plan.file, entry, load.stored if load else 0, rejects, is_known=not load))

    def _refuse(self, file: File, error: Exception) -> None:
        entry = self._entry(file, "error")
        entry.reason = str(error)
        result = Result(file, entry, may_pass=not isinstance(error, RefusedError) or error.may_pass)
        self._results.append(result)

    def _report(self) -> None:
        if entries := [result.entry for result in self._results]:
            with contextlib.suppress(IntakeError):
                self._intake.note(entries)
        for result in self._results:
            self._stats.pop(result.file, None)
            self._listener.done(result)
        self._results.clear()

    def _entry(self, file: File, state: str) -> Entry:
        stat = self._stats.get(file)
        sizes = {"size": stat.st_size, "modified_ns": stat.st_mtime_ns} if stat else {}
        return Entry(source=self._choices.source, path=str(file), state=state, **sizes)  # type: ignore[arg-type]


def _close(plan: Plan) -> None:
    if plan.survey:
        plan.survey.spool.close()


def _bytes(records: Records) -> memoryview:
    return records.view(np.uint8).data


def _describe(span: Span) -> str:
    first, last = (f"{np.datetime64(time_ns, 'ns').astype('M8[s]')}Z" for time_ns in (span.first_ns, span.last_ns))
    return f"its {span.kind} of {span.name.series} from {first} to {last}"
