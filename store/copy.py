"""Ticks as PostgreSQL's binary COPY."""

import functools
from typing import Any, NamedTuple

import numpy as np

from lanes.kernel import AHEAD, Bytes, Int64s, Records, copy_bytes, inline, kernel, prefetch, slot_ahead
from lanes.limits import POINT_BYTES_MAX
from lanes.table import SeriesTable, text_span
from lanes.tick import BUY, NO_SEQ, VALUE_COUNT, VALUES, Ticks
from store.arrays import COPY_HEADER, YEAR_2000_US
from store.schema import TICKS

# Only the columns that a batch uses are sent. These are the ones that it may leave out, by their bit.
_OPTIONAL = (*VALUES, "seq", "nanos", "buy", "point")
_SEQ, _NANOS, _BUY, _POINT = (1 << bit for bit in range(VALUE_COUNT, len(_OPTIONAL)))
_ROW_BYTES_MAX = 2 + 12 * (3 + len(_OPTIONAL)) + POINT_BYTES_MAX
_INDEX_BITS = 20
ROWS_MAX = 1 << _INDEX_BITS


class Encoded(NamedTuple):
    columns: str
    data: memoryview

    def statement(self, table: str = TICKS) -> str:
        return f"copy {table} ({self.columns}) from stdin (format binary)"


@kernel
def _survey(ticks: Ticks, slots: Records, keys: Int64s) -> int:
    """Give each tick a sort key of its series and index, and give the optional columns in use."""
    used = 0
    for i in range(len(ticks)):
        prefetch(slots, slot_ahead(ticks, i, AHEAD))
        tick = ticks[i]
        slot = slots[tick["slot"]]
        keys[i] = slot["id"] >> _INDEX_BITS << _INDEX_BITS | i
        for column in range(VALUE_COUNT):
            used |= (not np.isnan(tick["values"][column])) << column
        used |= _SEQ * (tick["seq"] != NO_SEQ) | _NANOS * (tick["time"] % 1_000 != 0)
        used |= _BUY * (tick["side"] != 0) | _POINT * (slot["head"] != tick["slot"])
    return used


@inline
def _put(out: Bytes, at: int, value: Any, width: int) -> int:
    for i in range(width):
        out[np.uint64(at) + np.uint64(i)] = value >> 8 * (width - 1 - i)
    return at + width


@inline
def _put_field(out: Bytes, at: int, value: Any, width: int, present: bool) -> int:
    return _put(out, _put(out, at, width, 4), value, width) if present else _put(out, at, -1, 4)


@kernel
def _encode(
    ticks: Ticks, keys: Int64s, slots: Records, text: Bytes, used: int, fields: int, out: Bytes, at: int
) -> int:
    for i in range(len(keys)):
        prefetch(ticks, keys[min(i + 2 * AHEAD, len(keys) - 1)] & (ROWS_MAX - 1))
        prefetch(slots, ticks[keys[min(i + AHEAD, len(keys) - 1)] & (ROWS_MAX - 1)]["slot"])
        tick = ticks[keys[i] & (ROWS_MAX - 1)]
        slot = slots[tick["slot"]]
        at = _put(out, at, fields, 2)
        at = _put_field(out, at, tick["time"] // 1_000 - YEAR_2000_US, 8, True)
        at = _put_field(out, at, slot["id"], 8, True)
        at = _put_field(out, at, tick["arrival"], 8, True)
        for column in range(VALUE_COUNT):
            if used >> column & 1:
                value = tick["values"][column]
                at = _put_field(out, at, np.float64(value).view(np.int64), 8, not np.isnan(value))
        if used & _SEQ:
            at = _put_field(out, at, tick["seq"], 8, tick["seq"] != NO_SEQ)
        if used & _NANOS:
            at = _put_field(out, at, tick["time"] % 1_000, 2, tick["time"] % 1_000 != 0)
        if used & _BUY:
            at = _put_field(out, at, np.int64(tick["side"] == BUY), 1, tick["side"] != 0)
        if used & _POINT and slot["head"] == tick["slot"]:
            at = _put(out, at, -1, 4)
        elif used & _POINT:
            # A point's key is its series' key, a NUL, and the point.
            series_start, series_end = text_span(text, slots[slot["head"]]["key"])
            start, end = text_span(text, slot["key"])
            start += series_end - series_start + 1
            at = copy_bytes(text, start, end, out, _put(out, at, end - start, 4))
    return _put(out, at, -1, 2)


@functools.cache
def _columns(used: int) -> str:
    columns = ["time", "series", "arrival", *(name for bit, name in enumerate(_OPTIONAL) if used >> bit & 1)]
    return ", ".join(columns)


class Encoder:
    """Owned by one writer. What it returns is valid until its next call."""

    def __init__(self, table: SeriesTable, rows_max: int) -> None:
        assert rows_max <= ROWS_MAX
        self._table = table
        self._rows_max = rows_max
        self._out = np.empty(len(COPY_HEADER) + rows_max * _ROW_BYTES_MAX + 2, np.uint8)
        self._out[: len(COPY_HEADER)] = np.frombuffer(COPY_HEADER, np.uint8)

    def encode(self, ticks: Ticks) -> Encoded:
        """Encode ticks in the order of the index, which PostgreSQL then fills one page at a time."""
        assert len(ticks) <= self._rows_max
        table, keys = self._table, np.empty(len(ticks), np.int64)
        used = _survey(ticks, table.slots, keys)
        keys.sort()
        end = _encode(ticks, keys, table.slots, table.text, used, 3 + used.bit_count(), self._out, len(COPY_HEADER))
        return Encoded(_columns(used), memoryview(self._out)[:end])
