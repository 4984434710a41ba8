"""Reads a whole file before any of it is stored, to learn what it holds and whether it is sound."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feeds.files.fix_logs import FixReader
from feeds.files.headers import is_running_total
from feeds.files.opening import File
from feeds.files.reading import Reading
from feeds.files.rows import Content, RowReader, Rows
from feeds.files.spool import Spool
from feeds.rows import CUT_LINE, REPEATED_TIME, TIME, reason
from lanes.choices import Choices, RefusedError
from lanes.kernel import Int32s, Int64s, Records, inline, kernel
from lanes.loading import TICK_KINDS, Span
from lanes.newest import has_side
from lanes.table import SeriesTable
from lanes.tick import ASK, ASK_SIZE, BID, BID_SIZE, NO_SEQ, PRICE, SIZE, Reject, Ticks, blank_ticks, join
from lanes.units import DAY, MINUTE

SHOWN_TICKS = 10
# Of one file's rejects, this many are kept and the rest only counted.
REJECTS_MAX, _REJECT_BYTES_MAX = 100_000, 32 << 20
# After this many rows, a file with nine bad ones in ten is given up.
_HOPELESS_ROWS = 50_000

# What a file has of one kind for one slot. `price`, `size` and `seq` are those of the last tick. From one tick to the
# next, sizes make `rises` and `falls`, and another size under the same seq makes `clashes`.
EXTENT = np.dtype(
    [
        *[(name, "i8") for name in ("slot", "kind", "count", "first", "last", "seq_min", "seq_max", "unnumbered")],
        *[(name, "i8") for name in ("seq", "rises", "falls", "clashes")],
        *[(name, "f8") for name in ("price", "size")],
    ]
)


@inline
def _extend(extent: Any, tick: Any) -> None:
    if not extent["count"]:
        extent["first"] = extent["last"] = tick["time"]
        extent["seq_min"] = extent["seq_max"] = tick["seq"]
    elif tick["time"] >= extent["last"]:
        change = tick["values"][SIZE] - extent["size"]
        extent["rises"], extent["falls"] = extent["rises"] + (change > 0), extent["falls"] + (change < 0)
        is_twin = tick["seq"] == extent["seq"] != NO_SEQ and tick["time"] == extent["last"]
        extent["clashes"] += is_twin and tick["values"][PRICE] == extent["price"] and abs(change) > 0
    if tick["time"] >= extent["last"]:
        extent["seq"] = tick["seq"]
        extent["last"], extent["price"], extent["size"] = tick["time"], tick["values"][PRICE], tick["values"][SIZE]
    extent["first"], extent["count"] = min(extent["first"], tick["time"]), extent["count"] + 1
    extent["seq_min"], extent["seq_max"] = min(extent["seq_min"], tick["seq"]), max(extent["seq_max"], tick["seq"])
    extent["unnumbered"] += tick["seq"] == NO_SEQ


@kernel
def _measure(ticks: Ticks, extents: Records, new: Int32s) -> int:
    count = 0
    for i in range(len(ticks)):
        tick, at = ticks[i], 2 * ticks[i]["slot"]
        if not extents[at]["count"] and not extents[at + 1]["count"]:
            new[count], count = tick["slot"], count + 1
        if not np.isnan(tick["values"][PRICE]):
            _extend(extents[at], tick)
        if has_side(tick, BID, BID_SIZE) or has_side(tick, ASK, ASK_SIZE):
            _extend(extents[at + 1], tick)
    return count


@dataclass(slots=True, kw_only=True)
class Survey:
    """The lines of a file from `from_line` on. Ticks and rejects are numbered in their `arrival`, from 0 to `rows`."""

    file: File
    reading: Reading
    content: Content
    from_line: int
    spool: Spool = field(default_factory=Spool)
    lines: int = 0
    rows: int = 0
    tail_rows: int = 0
    passed: int = 0
    rejects: list[Reject] = field(default_factory=list)
    reasons: Counter[str] = field(default_factory=Counter)
    first: bytes = b""
    shown: Ticks = field(default_factory=lambda: blank_ticks(0))
    extents: Records = field(default_factory=lambda: np.empty(0, EXTENT))
    spans: list[Span] = field(default_factory=list)
    # Whether the file lists its newest tick first, and so its ties too.
    is_reversed: bool = False

    @property
    def rejected(self) -> int:
        return self.reasons.total()

    def describe_rejects(self) -> list[str]:
        firsts = {reject.reason: str(reject.position).rpartition(":")[2] for reject in reversed(self.rejects)}
        return [
            f"{count:,} × {why}" + (f" (first on line {firsts[why]})" if why in firsts else "")
            for why, count in self.reasons.most_common(5)
        ]


def first_digest(tick: Ticks) -> bytes:
    """Digest what a tick says, less its symbol and its place in the file."""
    tick = tick.copy()
    tick["slot"] = tick["arrival"] = 0
    return hashlib.sha256(tick.tobytes()).digest()[:8]


class Surveyor:
    """Used by one thread, for one file after another."""

    def __init__(self, table: SeriesTable, choices: Choices) -> None:
        self._table, self._choices = table, choices
        self._extents = np.zeros(2 * table.capacity, EXTENT)

    def _reader(self, file: File, reading: Reading) -> RowReader | FixReader:
        if self._choices.format == "fix":
            return FixReader(file, self._choices, self._table)
        return RowReader(file, reading, self._choices, self._table)

    def numbered(
        self, reader: RowReader | FixReader, skipped: int, advance: Callable[[float], None]
    ) -> Iterator[tuple[int, Rows]]:
        """Yield each block with its first line, less the ticks of a title or header."""
        line = 0
        for rows in reader.read(advance):
            yield line, _from_line(rows, skipped - line)
            line += rows.line_count

    def first(self, file: File, reading: Reading) -> bytes:
        found = self.numbered(self._reader(file, reading), reading.table.skipped, lambda _: None)
        return next((first_digest(rows.ticks[:1]) for _, rows in found if len(rows.ticks)), b"")

    def survey(self, file: File, reading: Reading, from_line: int, advance: Callable[[float], None]) -> Survey:
        reader = self._reader(file, reading)
        self._survey = survey = Survey(file=file, reading=reading, content=reader.content, from_line=from_line)
        self._slots, self._twice = [np.empty(0, np.int32)], list[tuple[Ticks, Int64s, list[Reject]]]()
        self._rises = self._falls = self._reject_bytes = 0
        self._last_ns = np.empty(0, np.int64)
        try:
            for line, rows in self.numbered(reader, reading.table.skipped, advance):
                survey.first = survey.first or (first_digest(rows.ticks[:1]) if len(rows.ticks) else b"")
                self._take(line, _from_line(rows, from_line - line))
                if survey.rejected > max(_HOPELESS_ROWS, 9 * (survey.spool.count + survey.passed)):
                    raise _unreadable(survey)
            survey.is_reversed = not self._rises and self._falls > 1
            survey.tail_rows *= bool(survey.content.tail) and not survey.is_reversed
            self._settle_twice()
        except BaseException:
            survey.spool.close()
            raise
        finally:
            self._collect_extents()
        _judge(survey)
        return survey

    def _take(self, line: int, rows: Rows) -> None:
        survey, ticks = self._survey, rows.ticks
        if rows.is_tail and len(ticks) and len(survey.shown) and ticks["time"][0] < survey.shown["time"].min() // 4:
            ticks, rows.bad, rows.later_ns = ticks[:0], {0: reason(CUT_LINE, TIME)}, None
        lines = ticks["arrival"].copy() if rows.later_ns is not None else None
        ticks["arrival"] = np.arange(survey.rows, survey.rows + len(ticks))
        survey.lines, survey.passed = line + rows.line_count, survey.passed + len(rows.passed)

        def reject(rank: int, at: int, why: str) -> Reject:
            return Reject(rank, self._choices.source, why, rows.body(at), f"{survey.file}:{line + at + 1}", "file")

        self._add_rejects([reject(survey.rows + len(ticks) + n, *bad) for n, bad in enumerate(rows.bad.items())])
        survey.tail_rows = len(ticks) + len(rows.bad)
        survey.rows += survey.tail_rows
        if len(survey.shown) < SHOWN_TICKS:
            survey.shown = join([survey.shown, ticks[:SHOWN_TICKS]])[:SHOWN_TICKS]
        if rows.later_ns is not None and lines is not None:
            twice, why = rows.later_ns > 0, reason(REPEATED_TIME, TIME)
            places = zip(ticks["arrival"][twice].tolist(), lines[twice].tolist(), strict=True)
            self._twice.append((ticks.compress(twice), rows.later_ns[twice], [reject(*at, why) for at in places]))
            ticks = ticks.compress(~twice)
        if len(ticks) and not self._rises:
            steps, self._last_ns = np.diff(ticks["time"], prepend=self._last_ns), ticks["time"][-1:]
            self._rises, self._falls = int((steps > 0).sum()), self._falls + int((steps < 0).sum())
        self._add(ticks)

    def _add(self, ticks: Ticks) -> None:
        new = np.empty(len(ticks), np.int32)
        self._slots.append(new[: _measure(ticks, self._extents, new)].copy())
        self._survey.spool.add(ticks)

    def _add_rejects(self, rejects: list[Reject]) -> None:
        survey = self._survey
        survey.reasons.update(reject.reason for reject in rejects)
        for reject in rejects[: REJECTS_MAX - len(survey.rejects)]:
            self._reject_bytes += len(reject.body)
            survey.rejects += [reject] * (self._reject_bytes <= _REJECT_BYTES_MAX)

    def _settle_twice(self) -> None:
        """Where the clocks went back, the rows after the one step back in time are of the second hour."""
        if not self._twice:
            return
        ticks, later_ns = join([part[0] for part in self._twice]), np.concatenate([part[1] for part in self._twice])
        is_known, seasons = np.zeros(len(ticks), np.bool_), (ticks["time"] + 30 * DAY) // (100 * DAY)
        for groups in (seasons, seasons << 32 | ticks["slot"]):
            for group in np.unique(groups[~is_known]):
                rows = np.flatnonzero(groups == group)
                if len(backs := np.flatnonzero(np.diff(ticks["time"][rows]) < -MINUTE)) == 1:
                    later = rows[backs[0] + 1 :]
                    ticks["time"][later] += later_ns[later]
                    is_known[rows] = not self._survey.is_reversed
        self._add(ticks.compress(is_known))
        self._add_rejects(list(itertools.compress((r for part in self._twice for r in part[2]), ~is_known)))

    def _collect_extents(self) -> None:
        slots = np.concatenate(self._slots).astype(np.int64)
        cells = np.ravel([2 * slots, 2 * slots + 1], "F")
        extents, self._extents[cells] = self._extents.take(cells), np.zeros(1, EXTENT)
        extents["slot"], extents["kind"] = cells // 2, cells % 2
        extents = extents.compress((extents["count"] > 0) & ((extents["kind"] == 0) | (not self._choices.candles)))
        self._survey.extents = extents
        self._survey.spans = [
            Span(self._table.names[slot], TICK_KINDS[kind], first_ns, last_ns)
            for slot, kind, first_ns, last_ns in extents[["slot", "kind", "first", "last"]].tolist()
        ]


def _unreadable(survey: Survey) -> RefusedError:
    total = survey.rejected + survey.spool.count + survey.passed
    return RefusedError(f"{survey.rejected:,} of {total:,} rows cannot be read: {'; '.join(survey.describe_rejects())}")


def _judge(survey: Survey) -> None:
    guessed, trades = survey.reading.guessed, survey.extents.compress(survey.extents["kind"] == 0)
    if survey.rejected > survey.spool.count + survey.passed and not survey.from_line:
        raise _unreadable(survey)
    if survey.passed and not survey.spool.count and not survey.from_line:
        raise RefusedError(f"none of its {survey.passed:,} rows has a price or a quote. See --dry-run and --map.")
    if (name := guessed.get("size")) and is_running_total(int(trades["rises"].sum()), int(trades["falls"].sum())):
        raise RefusedError(
            f'the column "{name}" moves one way only, so it may be a running total. '
            f"Pass --map total_volume={name}, or --map size={name} if it is each trade's size."
        )
    if (name := guessed.get("seq")) and trades["clashes"].any():
        raise RefusedError(
            f'different trades share a value of "{name}", so as a seq it would make duplicates of them. '
            f"Pass --map seq=-, or --map seq={name} if they are."
        )


def _from_line(rows: Rows, line: int) -> Rows:
    if line <= 0:
        return rows
    cut = int(rows.ticks["arrival"].searchsorted(line))
    later_ns = None if rows.later_ns is None else rows.later_ns[cut:]
    bad = {at: why for at, why in rows.bad.items() if at >= line}
    return replace(rows, ticks=rows.ticks[cut:], passed=rows.passed[rows.passed >= line], bad=bad, later_ns=later_ns)
