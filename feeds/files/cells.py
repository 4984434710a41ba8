"""A file's cells to a tick's fields. Files spell things in more ways than messages may."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.arrow_ticks import text_of
from feeds.fields import set_text
from feeds.numbers import NUMBER_BYTES_MAX, digit, nearest_float, read_decimal, scaled
from feeds.rows import (
    BAD_SIDE,
    EARLY_EPOCH,
    NO_TIME,
    NO_VALUE,
    NOT_NUMBER,
    ROUNDED_TIME,
    SIDE,
    TIME,
    begin,
    blame,
    write_key,
)
from feeds.time_formats import HAS_CLOCK, HAS_OFFSET, pattern_ns
from lanes.kernel import Bytes, Int64s, Records, constant, inline, kernel, step
from lanes.tick import BUY, NO_SIDE, SELL, Ticks
from lanes.units import DAY

# How numbers are written: with no groups, as 1,234.5, or as 1.234,5.
PLAIN, GROUPED, DECIMAL_COMMA = range(3)
# The `message` of a row in which a word stands for a number. If that leaves it no value, it is a reject.
DOUBTFUL = 1
# Smaller numbers are seconds since midnight, a spreadsheet's days, or row numbers.
_EPOCH_MIN_NS = 1_200 * DAY

_SPACE, _DOT, _COMMA, _APOSTROPHE, _DOLLAR, _MINUS, _PLUS, _ZERO, _E, _BAR = b" .,'$-+0e|"
_LOWER_CASE = 0x20
_NOTHING, _NO_NUMBER = constant(b"|null|none|-|\\n|"), constant(b"|nan|na|n/a|#n/a|<na>|")
_BUYS, _SELLS = constant(b"|buy|b|"), constant(b"|sell|s|")
_NO_SIDE = constant(b"|unknown|n|null|none|nan|")
_TRUE, _FALSE = constant(b"|true|t|1|"), constant(b"|false|f|0|")


def as_text(column: Any) -> tuple[Int64s, Bytes]:
    if column.type == pa.float64():
        # Arrow spells large floats with an exponent, which is what a spreadsheet's rounding looks like.
        is_whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**53))
        wholes = column.cast(pa.int64(), safe=False).cast(pa.large_string())
        column = pc.if_else(is_whole, wholes, column.cast(pa.large_string()))
    is_bytes = pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type)
    return text_of(column.cast(pa.large_binary()).view(pa.large_string()) if is_bytes else column)


@inline
def _trimmed(text: Bytes, ends: Int64s, i: int) -> tuple[int, int]:
    start, end = ends[i], ends[i + 1]
    while start < end and text[np.uint64(start)] <= _SPACE:
        start += 1
    while start < end and text[np.uint64(end - 1)] <= _SPACE:
        end -= 1
    return start, end


@step
def _is_among(words: Bytes, text: Bytes, start: int, end: int) -> bool:
    for at in range(len(words) - (end - start) - 1):
        same = words[at] == _BAR and words[at + end - start + 1] == _BAR
        for i in range(end - start if same else 0):
            same &= words[at + 1 + i] | _LOWER_CASE == text[start + i] | _LOWER_CASE
        if same:
            return True
    return False


@step
def _respell(text: Bytes, start: int, end: int, style: int, out: Bytes) -> int:
    """Write a number with a point and no groups, and give its length. If its groups are not threes, give 0."""
    mark, group = (_COMMA, _DOT) if style == DECIMAL_COMMA else (_DOT, _COMMA)
    length, run, groups, is_whole = 0, 0, 0, True
    for at in range(start, min(end, start + len(out))):
        byte = text[at]
        # The bytes above ASCII are those of a space that does not break.
        if (byte == group and style != PLAIN) or byte in (_SPACE, _APOSTROPHE) or byte >= 0x80:
            if byte < 0x80 or (byte in (0xA0, 0xAF) and text[max(at - 1, start)] in (0xC2, 0x80)):
                if not is_whole or not (run == 3 if groups else 1 <= run <= 3 and out[length - run] != _ZERO):
                    return 0
                run, groups = 0, groups + 1
            elif byte not in (0xC2, 0xE2, 0x80):
                return 0
        elif byte != _DOLLAR or length > 1:
            if digit(text, at, end) < 0 and length > 0 and is_whole:
                if groups and run != 3:
                    return 0
                is_whole = False
            out[length], length, run = _DOT if byte == mark else byte, length + 1, run + (digit(text, at, end) >= 0)
    return 0 if is_whole and groups and run != 3 else length


@kernel
def begin_rows(ticks: Ticks, rows: Records) -> None:
    for i in range(len(ticks)):
        begin(ticks[i], rows[i], 0, 0, 0)


@kernel
def set_values(ticks: Ticks, rows: Records, field: int, ends: Int64s, text: Bytes, style: int, scratch: Bytes) -> None:
    spelled = scratch[NUMBER_BYTES_MAX:]
    for i in range(len(ticks)):
        start, end = _trimmed(text, ends, i)
        if start == end:
            continue
        number = read_decimal(text, start, end)
        if number[4] == end and end - start < NUMBER_BYTES_MAX and style != DECIMAL_COMMA:
            ticks[i]["values"][field] = nearest_float(number, text, start, scratch)
        elif number[4] == start and _is_among(_NO_NUMBER, text, start, end):
            rows[i]["message"] = DOUBTFUL
        elif number[4] > start or not _is_among(_NOTHING, text, start, end):
            length = _respell(text, start, end, style, spelled)
            blame(rows[i], set_text(ticks[i], field, spelled, 0, length, scratch) if length else NOT_NUMBER, field)


@kernel
def set_seqs(ticks: Ticks, ends: Int64s, text: Bytes) -> None:
    """An id that is not an integer is no seq, and nor is one that a spreadsheet has rounded to 1.6E+12."""
    for i in range(len(ticks)):
        start, end = _trimmed(text, ends, i)
        digits, power, negative, inexact, after = read_decimal(text, start, end)
        seq, exact = scaled(digits, power)
        for at in range(start, end):
            exact &= text[np.uint64(at)] | _LOWER_CASE != _E
        if start < end == after and exact and not inexact:
            ticks[i]["seq"] = -seq if negative else seq


@kernel
def set_sides(ticks: Ticks, rows: Records, ends: Int64s, text: Bytes, by_maker: bool) -> None:
    """Read the taker's side or, `by_maker`, whether the buyer was the maker."""
    for i in range(len(ticks)):
        start, end = _trimmed(text, ends, i)
        buys = _is_among(_FALSE, text, start, end) if by_maker else _is_among(_BUYS, text, start, end)
        sells = not buys and (_is_among(_TRUE, text, start, end) if by_maker else _is_among(_SELLS, text, start, end))
        ticks[i]["side"] = BUY if buys else SELL if sells else NO_SIDE
        if start < end and not buys and not sells and not _is_among(_NO_SIDE, text, start, end):
            blame(rows[i], BAD_SIDE, SIDE)


@kernel
def set_times(
    ticks: Ticks, rows: Records, ends: Int64s, text: Bytes, pattern: Bytes, by_wall: bool, said: Bytes, scratch: Bytes
) -> None:
    """Read times by a pattern, or as epoch times if it is empty."""
    spelled = scratch[NUMBER_BYTES_MAX:]
    for i in range(len(ticks)):
        start, end = _trimmed(text, ends, i)
        said[i], fault = HAS_CLOCK | HAS_OFFSET, NO_TIME
        if start < end and len(pattern):
            ticks[i]["time"], said[i], fault = pattern_ns(pattern, text, start, end, by_wall)
        elif start < end:
            digits, power, _, _, after = read_decimal(text, start, end)
            fault = set_text(ticks[i], TIME, text, start, end, scratch)
            if after < end and fault:
                length = _respell(text, start, end, DECIMAL_COMMA, spelled)
                digits, power, _, _, after = read_decimal(spelled, 0, length)
                fault = set_text(ticks[i], TIME, spelled, 0, length, scratch)
            fault = EARLY_EPOCH if not fault and ticks[i]["time"] < _EPOCH_MIN_NS else fault
            fault = ROUNDED_TIME if power > 0 and digits < 10**9 else fault
        blame(rows[i], fault, TIME)


@kernel
def write_keys(
    rows: Records, keys: Bytes, source: Bytes, symbol_ends: Int64s, symbols: Bytes, point_ends: Int64s, points: Bytes
) -> None:
    """A column of one cell stands for that text in every row."""
    key = 0
    for i in range(len(rows)):
        symbol = _trimmed(symbols, symbol_ends, min(i, len(symbol_ends) - 2))
        point = _trimmed(points, point_ends, min(i, len(point_ends) - 2))
        key = write_key(rows[i], keys, key, source, (0, len(source)), symbols, symbol, points, point)


def has_no_value(rows: Records) -> Any:
    """Flag the rows that are passed over, which have no price or quote at all."""
    return (rows["fault"] == NO_VALUE) & (rows["message"] != DOUBTFUL)
