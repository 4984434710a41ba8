"""A file's rows as checked ticks, in the order of the file."""

import hashlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from feeds.checks import settle
from feeds.files import cells
from feeds.files.opening import File, blocks
from feeds.files.reading import BAR_VALUES, Reading, cells_scratch, pieces, read_times
from feeds.files.tables import is_blank
from feeds.rows import KEY_BYTES_MAX, NO_OFFSET, NO_VALUE, ROW, SKIPPED_TIME, TIME, reason
from feeds.time_formats import HAS_OFFSET, from_wall
from lanes.choices import Choices
from lanes.kernel import Bools, Int64s, Records
from lanes.table import NO_SLOT, SeriesTable
from lanes.tick import ASK, BID, BID_SIZE, PRICE, SIZE, TICK, TOTAL_VOLUME, VALUES, Ticks
from lanes.units import DAY, MINUTE

# A bar is checked as a tick, with its prices where a tick's may be negative. Its low has to wait for the check.
BAR_COLUMNS = dict(zip(BAR_VALUES, (BID, ASK, TOTAL_VOLUME, PRICE, SIZE, BID_SIZE), strict=True))

_THREADS = min(os.process_cpu_count() or 1, 4)
_POOL = ThreadPoolExecutor(_THREADS, "parse")


@dataclass(slots=True)
class Rows:
    """Some lines of a file. A tick's arrival is its line, counted from 0 within them.

    `later_ns` is set where a time occurs twice on the wall clock, to how much later the second is.
    """

    ticks: Ticks
    line_count: int
    passed: Int64s
    bad: dict[int, str]
    body: Callable[[int], bytes]
    later_ns: Int64s | None = None
    is_tail: bool = False


class Content:
    """What identifies the text that has been read: its whole lines, and a last one that has no end."""

    def __init__(self) -> None:
        self.hash, self.size, self.tail = hashlib.sha256(), 0, b""

    def take(self, found: Iterable[bytes], *, is_text: bool = True) -> Iterator[bytes]:
        for data in found:
            if is_text and not data.endswith((b"\n", b"\r")):
                self.tail = data
            else:
                self.hash.update(data)
                self.size += len(data)
            yield data


def _blame(rows: Records, where: Bools, fault: int) -> None:
    where = where & (rows["fault"] == 0)
    rows["fault"][where], rows["field"][where] = fault, TIME


def _to_instants(ticks: Ticks, rows: Records, said: Any, reading: Reading) -> Int64s | None:
    if not (is_wall := (said & HAS_OFFSET == 0) & (rows["fault"] == 0)).any():
        return None
    if not reading.zone:
        _blame(rows, is_wall, NO_OFFSET)
        return None
    later_ns = np.zeros(len(ticks), np.int64)
    first_ns, last_ns = from_wall(ticks["time"][is_wall].clip(-100_000 * DAY, 100_000 * DAY), reading.zone)
    ticks["time"][is_wall], later_ns[is_wall] = first_ns, last_ns - first_ns
    _blame(rows, later_ns < 0, SKIPPED_TIME)
    return later_ns if (later_ns > 0).any() else None


def _to_dates(ticks: Ticks, reading: Reading) -> None:
    """Stamp daily bars with midnight UTC of their date."""
    if reading.zone:
        times_ns = ticks["time"].clip(-100_000 * DAY, 100_000 * DAY)
        # The offset at an instant is that of the wall clock near it, once a first guess has brought that close.
        walls_ns = 2 * times_ns - from_wall(times_ns, reading.zone)[0]
        ticks["time"] = times_ns + walls_ns - from_wall(walls_ns, reading.zone)[0]
    ticks["time"] -= ticks["time"] % DAY


class RowReader:
    """Reads one file. Blocks are converted on several threads, and come out in order."""

    def __init__(self, file: File, reading: Reading, choices: Choices, table: SeriesTable) -> None:
        self.content = Content()
        self._file, self._reading, self._choices, self._table = file, reading, choices, table
        self._columns = BAR_COLUMNS if choices.candles else {name: at for at, name in enumerate(VALUES)}
        self._carried = np.full(2, np.nan)

    def read(self, advance: Callable[[float], None]) -> Iterator[Rows]:
        found = pieces(self._file, self._reading.table, list(self._reading.fields.values()), advance)
        if self._reading.table.kind == "Parquet":
            deque(self.content.take(blocks(self._file), is_text=False), 0)
        else:
            found = self.content.take(found)
        waiting = deque[Future[Rows]]()
        # The first block is done here, which spares a small file the hand-off. What is carried needs the order too.
        for number, piece in enumerate(found):
            if not number or self._reading.layout.carries:
                yield self._convert(piece)
                continue
            waiting.append(_POOL.submit(self._convert, piece))
            if len(waiting) > _THREADS:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()

    def _convert(self, piece: Any) -> Rows:
        reading, choices = self._reading, self._choices
        block, columns = reading.block(piece)
        ticks, rows = np.empty(len(block.lines), TICK), np.empty(len(block.lines), ROW)
        cells.begin_rows(ticks, rows)
        self._set_values(ticks, rows, columns)
        # A row that has no value needs no time or symbol either.
        is_empty = self._lacks_values(ticks, rows)
        said = read_times(columns["time"], reading.time_format, ticks, rows, by_wall=choices.candles == "1d")
        later_ns = None if choices.candles == "1d" else _to_instants(ticks, rows, said, reading)
        if choices.candles == "1d":
            _to_dates(ticks, reading)
        if is_empty is not None:
            rows["fault"][is_empty] = NO_VALUE
        lows = ticks["values"][:, TOTAL_VOLUME].copy() if choices.candles else None
        if lows is not None:
            ticks["values"][:, TOTAL_VOLUME] = np.abs(lows)
        refusals = settle(self._table, ticks, rows, self._keys(rows, columns), time.time_ns())
        ticks["arrival"] = block.lines
        if lows is not None:
            ticks["values"][:, TOTAL_VOLUME] = lows
            refusals = self._check_bars(ticks) | (refusals or {})
        passed, bad = np.empty(0, np.int64), dict(block.broken)
        if refusals is not None:
            is_good, is_passed = ticks["slot"] != NO_SLOT, cells.has_no_value(rows)
            for at in np.flatnonzero(~is_good & ~is_passed).tolist():
                bad[int(block.lines[at])] = refusals.get(at) or self._reason(rows[at])
            passed = block.lines[is_passed]
            passed = passed[np.array([not is_blank(block.body(line)) for line in passed.tolist()], np.bool_)]
            ticks, later_ns = ticks.compress(is_good), None if later_ns is None else later_ns[is_good]
        is_tail = isinstance(piece, bytes) and not piece.endswith((b"\n", b"\r"))
        bad = {line: bad[line] for line in sorted(bad) if not is_blank(block.body(line))}
        return Rows(ticks, block.line_count, passed, bad, block.body, later_ns, is_tail)

    def _set_values(self, ticks: Ticks, rows: Records, columns: dict[str, Any]) -> None:
        scratch = cells_scratch()
        for field, column in columns.items():
            if field in self._columns and column.type == pa.float64():
                ticks["values"][:, self._columns[field]] = column.to_numpy(zero_copy_only=False)
            elif field in self._columns:
                cells.set_values(
                    ticks, rows, self._columns[field], *cells.as_text(column), self._reading.style, scratch
                )
            elif field == "seq":
                cells.set_seqs(ticks, *cells.as_text(column))
            elif field == "buyer_is_maker" or (field == "side" and "buyer_is_maker" not in columns):
                cells.set_sides(ticks, rows, *cells.as_text(column), field != "side")
        if self._reading.layout.carries:
            self._carry(ticks["values"][:, PRICE : SIZE + 1])

    def _carry(self, trades: Any) -> None:
        trades[(np.nan_to_num(trades) == 0).all(axis=1)] = np.nan
        is_trade = ~np.isnan(trades).all(axis=1)
        known = np.vstack([self._carried, trades])
        latest = np.maximum.accumulate(np.where(np.isnan(known), 0, np.arange(len(known))[:, None]))
        known = np.take_along_axis(known, latest, 0)
        trades[is_trade], self._carried = known[1:][is_trade], known[-1]

    def _lacks_values(self, ticks: Ticks, rows: Records) -> Bools | None:
        if not (lacks := np.isnan(ticks["values"][:, PRICE])).any():
            return None
        quotes = ticks["values"][:, BID:TOTAL_VOLUME]
        lacks &= np.isnan(quotes[:, 0]) & np.isnan(quotes[:, 1]) & (quotes[:, 2] != 0) & (quotes[:, 3] != 0)
        return lacks & (rows["fault"] == 0)  # type: ignore[no-any-return]

    def _keys(self, rows: Records, columns: dict[str, Any]) -> Any:
        source, fixed = self._choices.source.encode(), {"symbol": self._reading.symbol or "", "point": ""}
        texts = [cells.as_text(columns.get(name, pa.array([text]))) for name, text in fixed.items()]
        size = sum(len(text) * (1 if len(ends) > 2 else len(rows)) for ends, text in texts) + (len(source) + 2) * len(
            rows
        )
        keys = np.empty(min(size, len(rows) * KEY_BYTES_MAX) + 1, np.uint8)
        cells.write_keys(rows, keys, np.frombuffer(source, np.uint8), *texts[0], *texts[1])
        return keys

    def _check_bars(self, bars: Ticks) -> dict[int, str]:
        opens, high, low, close = (bars["values"][:, BAR_COLUMNS[name]] for name in BAR_VALUES[:4])
        faults = {
            "a bar starts on a whole minute": bars["time"] % MINUTE != 0,
            "a bar needs an open and a close between its low and its high": ~(
                (low <= np.minimum(opens, close)) & (np.maximum(opens, close) <= high)
            ),
        }
        found = {at: why for why, is_so in faults.items() for at in np.flatnonzero(is_so & (bars["slot"] != NO_SLOT))}
        bars["slot"][list(found)] = NO_SLOT
        return {int(at): why for at, why in found.items()}

    def _reason(self, row: Any) -> str:
        names = {at: name for name, at in self._columns.items()}
        text = reason(row["fault"], row["field"])
        return text.replace(VALUES[row["field"]], names[row["field"]], 1) if row["field"] in names else text
