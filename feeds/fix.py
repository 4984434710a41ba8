"""FIX market data, 35=W and 35=X, to one row for each entry that is a trade, an index value or a change to a book."""

from typing import Any

import numpy as np

from feeds.fields import Scale, scale_of, set_scaled, set_text
from feeds.fix_books import BOOK_ASK, BOOK_BID, CLEAR, EITHER, ENTRY, NEW, OTHER, TRADE
from feeds.json_ticks import source_span
from feeds.numbers import digit
from feeds.rows import (
    BAD_FORMAT,
    FIX_BUST,
    FIX_COUNT,
    FIX_CUT,
    NO_VALUE,
    NOT_FIX,
    SEQ,
    TIME,
    TOO_MANY,
    WHOLE,
    Buffers,
    begin,
    blame,
    write_key,
)
from feeds.time_formats import pattern_ns
from lanes.kernel import Bytes, Int64s, Records, constant, inline, kernel, mix, same_bytes, step
from lanes.limits import MESSAGE_TICKS_MAX
from lanes.tick import BID_SIZE, BUY, NEVER, NO_SEQ, PRICE, SELL, SIZE, Ticks
from lanes.units import DAY, MS, SECOND

# The tags that are read. Each has a column for the message and one for the entry in hand.
_TAGS = (35, 52, 60, 268, 55, 107, 48, 279, 269, 270, 271, 272, 273, 276, 278, 83, 1023, 290, 5797, 2446)
(_TYPE, _SENT, _TRANSACTED, _COUNT, _SYMBOL, _DESCRIPTION, _SECURITY, _ACTION, _ENTRY_TYPE, _PRICE, _SIZE, _DATE, _TIME,
 _CONDITION, _ID, _SEQ, _LEVEL, _POSITION, _CME_AGGRESSOR, _AGGRESSOR, _OWN_SYMBOL) = range(len(_TAGS) + 1)  # fmt: skip
_COLUMNS = np.full(6_000, -1)
_COLUMNS[list(_TAGS)] = range(len(_TAGS))
# Each of these gives the length of the next field, whose bytes may be anything.
_LENGTHS = np.zeros(len(_COLUMNS), np.bool_)
_LENGTHS[[90, 93, 95, 212, 348, 350, 354]] = True
_CHECKSUM = 10
_MESSAGE, _ENTRY = 0, 1

_SOH, _BAR, _EQUALS, _SPACE, _COLON, _ZERO, _W, _X, _J, _K, _BRACKET = b"\x01|= :0WXJK["
_BEGIN, _DAY_PATTERN = constant(b"8=FIX"), constant(b"%Y%m%d")


@inline
def _integer(data: Bytes, start: int, end: int) -> int:
    value = 0 if 0 < end - start < 19 else -1
    for at in range(start, end if value == 0 else start):
        if digit(data, at, end) < 0:
            return -1
        value = value * 10 + digit(data, at, end)
    return value


@inline
def _has(spans: Int64s, level: int, column: int) -> bool:
    return spans[level, column, 1] > spans[level, column, 0]  # type: ignore[no-any-return]


@inline
def _number(data: Bytes, spans: Int64s, level: int, column: int) -> int:
    return _integer(data, spans[level, column, 0], spans[level, column, 1])


@inline
def _letter(data: Bytes, spans: Int64s, level: int, column: int) -> int:
    """Give a value of one character, 0 if it is absent, and 1 if it is longer."""
    length = spans[level, column, 1] - spans[level, column, 0]
    return int(data[spans[level, column, 0]]) if length == 1 else min(length, 1)


@step
def _clock_ns(data: Bytes, start: int, end: int) -> int:
    """Read HH:MM:SS with any fraction, or CME's HHmmssSSS with no leading zeros. Give -1 if it is neither."""
    packed, fraction_ns = _integer(data, start, end), 0
    if packed >= 0:
        hour, minute, second, fraction_ns = (
            packed // 10**7,
            packed // 10**5 % 100,
            packed // 1_000 % 100,
            packed % 1_000 * MS,
        )
    elif end - start >= 8 and data[start + 2] == data[start + 5] == _COLON and end - start <= 21:
        hour, minute = _integer(data, start, start + 2), _integer(data, start + 3, start + 5)
        second, digits = _integer(data, start + 6, start + 8), min(end - start - 9, 9)
        fraction_ns = _integer(data, start + 9, start + 9 + digits) * 10 ** (9 - digits) if digits > 0 else 0
    else:
        return -1
    is_sound = 0 <= hour < 24 and 0 <= minute < 60 and 0 <= second <= 60 and fraction_ns >= 0
    return ((hour * 60 + minute) * 60 + second) * SECOND + fraction_ns if is_sound else -1


@step
def _time_ns(data: Bytes, spans: Int64s, arrived_ns: int) -> tuple[int, int]:
    """Give an entry's time. One with no date lies within twelve hours of its message's."""
    level, column = (_ENTRY, _TRANSACTED) if _has(spans, _ENTRY, _TRANSACTED) else (_MESSAGE, _TRANSACTED)
    column = column if _has(spans, level, column) else _SENT
    if _has(spans, _ENTRY, _DATE) and _has(spans, _ENTRY, _TIME):
        level, column = _ENTRY, _DATE
    time_ns, fault = arrived_ns, 0
    if _has(spans, level, column):
        time_ns, _, fault = pattern_ns(_DAY_PATTERN, data, spans[level, column, 0], spans[level, column, 1], False)
    if fault or not _has(spans, _ENTRY, _TIME):
        return time_ns, fault
    clock_ns = _clock_ns(data, spans[_ENTRY, _TIME, 0], spans[_ENTRY, _TIME, 1])
    ahead_ns = clock_ns if column == _DATE else (clock_ns - time_ns % DAY + DAY // 2) % DAY - DAY // 2
    return time_ns + ahead_ns, BAD_FORMAT * (clock_ns < 0)


@inline
def _inherit_symbol(data: Bytes, spans: Int64s, level: int) -> None:
    """An entry that names no instrument is of the one before it, or of its message's."""
    for column in (_OWN_SYMBOL, _SYMBOL, _DESCRIPTION, _SECURITY):
        if _has(spans, level, column) and data[spans[level, column, 0]] != _BRACKET:
            spans[_MESSAGE, _OWN_SYMBOL, 0], spans[_MESSAGE, _OWN_SYMBOL, 1] = (
                spans[level, column, 0],
                spans[level, column, 1],
            )
            return


@inline
def _kind(data: Bytes, spans: Int64s) -> int:
    """Give what an entry is about, or -1 if it is passed over. CME's implied prices are a book of their own."""
    kind = _letter(data, spans, _ENTRY, _ENTRY_TYPE)
    if kind in (_ZERO, _ZERO + 1) and _letter(data, spans, _ENTRY, _CONDITION) != _K:
        return BOOK_BID if kind == _ZERO else BOOK_ASK
    if not kind and _has(spans, _ENTRY, _ID):
        return EITHER
    return TRADE if kind in (_ZERO + 2, _ZERO + 3) else CLEAR if kind == _J else -1


@step
def _fill(data: Bytes, spans: Int64s, kind: int, tick: Any, row: Any, entry: Any, scale: Scale, scratch: Bytes) -> None:
    entry["kind"], entry["is_snapshot"] = kind, _letter(data, spans, _MESSAGE, _TYPE) == _W
    entry["action"], entry["id"] = max(_number(data, spans, _ENTRY, _ACTION), NEW), 0
    entry["level"] = max(_number(data, spans, _ENTRY, _LEVEL if _has(spans, _ENTRY, _LEVEL) else _POSITION), 0)
    for at in range(spans[_ENTRY, _ID, 0], spans[_ENTRY, _ID, 1]):
        entry["id"] = mix(entry["id"], data[at]) | np.uint64(1)
    tick["time"], fault = _time_ns(data, spans, tick["time"])
    blame(row, fault, TIME)
    entry["stated"] = tick["time"] if _has(spans, _ENTRY, _TIME) else NEVER
    if _has(spans, _ENTRY, _PRICE):
        blame(
            row,
            set_scaled(tick, PRICE, data, spans[_ENTRY, _PRICE, 0], spans[_ENTRY, _PRICE, 1], scale, scratch),
            PRICE,
        )
    if _has(spans, _ENTRY, _SIZE):
        blame(row, set_text(tick, SIZE, data, spans[_ENTRY, _SIZE, 0], spans[_ENTRY, _SIZE, 1], scratch), SIZE)
    if _has(spans, _ENTRY, _SEQ) and set_text(tick, SEQ, data, spans[_ENTRY, _SEQ, 0], spans[_ENTRY, _SEQ, 1], scratch):
        tick["seq"] = NO_SEQ
    if kind != TRADE:
        blame(row, NO_VALUE * (kind != CLEAR and entry["action"] == NEW and not _has(spans, _ENTRY, _PRICE)), 0)
        # It has to pass for a tick until its book has made a quote of it.
        tick["values"][BID_SIZE] = 0
    elif _letter(data, spans, _ENTRY, _ENTRY_TYPE) == _ZERO + 2:
        aggressor = max(_number(data, spans, _ENTRY, _AGGRESSOR), _number(data, spans, _ENTRY, _CME_AGGRESSOR))
        tick["side"] = BUY if aggressor == 1 else SELL if aggressor == 2 else 0
        blame(row, FIX_BUST * (entry["action"] != NEW), 0)


@inline
def _clear(spans: Int64s, level: int) -> None:
    for column in range(spans.shape[1]):
        spans[level, column, 0] = spans[level, column, 1] = 0


@inline
def _start(data: Bytes, at: int, end: int) -> int:
    """Pass blank space, and whatever a log has put before 8=FIX."""
    while at < end and data[at] <= _SPACE:
        at += 1
    for start in range(at, min(end - len(_BEGIN), at + 200)):
        if data[start] == _SOH:
            break
        if same_bytes(_BEGIN, 0, len(_BEGIN), data, start):
            return start
    return at


@inline
def _delimiter(data: Bytes, at: int, end: int) -> int:
    while at < end and data[at] != _SOH and data[at] != _BAR:
        at += 1
    return int(data[at]) if at < end else _SOH


@inline
def _field(data: Bytes, at: int, end: int, delimiter: int, skipped: int) -> tuple[int, int, int]:
    """Give a field's tag or -1, and the span of its value. That ends at `end` if there is no delimiter after it."""
    start = at
    while start < end and digit(data, start, end) >= 0:
        start += 1
    if start == end or data[start] != _EQUALS:
        return -1, at, at
    stop = min(start + 1 + skipped, end)
    while stop < end and data[np.uint64(stop)] != delimiter:
        stop += 1
    return _integer(data, at, start), start + 1, stop


@kernel
def _read(
    data: Bytes, messages: Records, times_ns: Int64s, ticks: Ticks, rows: Records, keys: Bytes, scratch: Bytes,
    entries: Records, spans: Int64s, symbol_tag: int, scale: Scale,
) -> int:  # fmt: skip
    count = key = number = 0
    for index in range(len(messages)):
        first, first_key, end = count, key, messages[index]["end"]
        at, item, fault = _start(data, messages[index]["start"], end), 0, 0
        fault = NOT_FIX * (at == end)
        while at < end and not fault:
            delimiter, level, seen, skipped, is_over = _delimiter(data, at, end), _MESSAGE, 0, 0, False
            number += 1
            _clear(spans, _MESSAGE)
            while not is_over:
                # The end of the bytes stands for a checksum, which some logs leave out.
                at_end = at >= end or data[at] <= _SPACE
                tag, start, stop = (_CHECKSUM, at, at - 1) if at_end else _field(data, at, end, delimiter, skipped)
                if tag < 0 or (stop == end and tag != _CHECKSUM):
                    fault = FIX_CUT if _has(spans, _MESSAGE, _TYPE) else NOT_FIX
                    break
                column, kind = _COLUMNS[tag] if tag < len(_COLUMNS) else -1, _letter(data, spans, _MESSAGE, _TYPE)
                skipped = max(_integer(data, start, stop), 0) if tag < len(_LENGTHS) and _LENGTHS[tag] else 0
                at, is_over = stop + 1, tag == _CHECKSUM
                opens = (kind == _X and column == _ACTION) or (kind == _W and column == _ENTRY_TYPE)
                if opens or is_over:
                    _inherit_symbol(data, spans, level)
                    # A snapshot with no entries empties its book.
                    kind = _kind(data, spans) if level == _ENTRY else CLEAR if kind == _W and is_over else -1
                    if kind >= 0 and item >= MESSAGE_TICKS_MAX:
                        fault = TOO_MANY
                        break
                    if kind >= 0:
                        if level == _MESSAGE:
                            _clear(spans, _ENTRY)
                        begin(ticks[count], rows[count], index, messages[index]["start"], times_ns[index])
                        _fill(data, spans, kind, ticks[count], rows[count], entries[count], scale, scratch)
                        symbol = spans[_MESSAGE, _OWN_SYMBOL, 0], spans[_MESSAGE, _OWN_SYMBOL, 1]
                        key = write_key(
                            rows[count], keys, key, data, source_span(data, messages[index]), data, symbol, data, (0, 0)
                        )
                        rows[count]["item"], entries[count]["message"], count = item, number, count + 1
                    item, seen, level = item + (level == _ENTRY or kind >= 0), seen + opens, _ENTRY
                    _clear(spans, _ENTRY)
                column = _OWN_SYMBOL if tag == symbol_tag else column
                if column >= 0 and not _has(spans, level, column):
                    spans[level, column, 0], spans[level, column, 1] = start, stop
            if not fault and not _has(spans, _MESSAGE, _TYPE):
                fault = NOT_FIX
            if not fault and _letter(data, spans, _MESSAGE, _TYPE) in (_W, _X):
                fault = FIX_COUNT * (_number(data, spans, _MESSAGE, _COUNT) != seen)
            at = _start(data, at, end)
        if fault:
            begin(ticks[first], rows[first], index, messages[index]["start"], times_ns[index])
            rows[first]["fault"], rows[first]["item"], entries[first]["kind"] = fault, WHOLE, OTHER
            count, key = first + 1, first_key
    return count


class Fix:
    """Checksums and body lengths are left to the FIX engine, since logs often break them."""

    def __init__(self, *, price_scale: float = 1, symbol_tag: int | None = None) -> None:
        self._scale, self._symbol_tag = scale_of(price_scale), symbol_tag or -1

    def read(self, data: Bytes, messages: Records, times_ns: Int64s, out: Buffers, entries: Records) -> int:
        assert entries.dtype == ENTRY
        spans = np.zeros((2, len(_TAGS) + 1, 2), np.int64)
        return _read(data, messages, times_ns, *out, entries, spans, self._symbol_tag, self._scale)
