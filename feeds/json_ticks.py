"""Tick JSON straight to columns. Each message is a document of its own, so a bad one cannot harm its neighbours."""

from typing import Any

import numpy as np

from feeds.fields import set_number, set_text
from feeds.json_syntax import (
    CLOSE_ARRAY,
    CLOSE_OBJECT,
    COMMA,
    NULL,
    OPEN_ARRAY,
    OPEN_OBJECT,
    QUOTE,
    has_word,
    peek,
    skip_colon,
    skip_not_finite,
    skip_space,
    skip_string,
    skip_value,
    unescape,
)
from feeds.numbers import NUMBER_BYTES_MAX, read_decimal
from feeds.rows import (
    BAD_SEQ,
    BAD_SIDE,
    BAD_SOURCE,
    BAD_TIME,
    FIELD_COUNT,
    FIELDS,
    NOT_FINITE,
    NOT_JSON,
    NOT_NUMBER,
    NOT_OBJECT,
    NOT_TEXT,
    POINT,
    SYMBOL,
    TOO_LARGE,
    TOO_MANY,
    WHOLE,
    begin,
    blame,
    write_key,
)
from lanes.kernel import Bytes, Int64s, Records, constant, copy_bytes, inline, kernel, same_bytes
from lanes.limits import MESSAGE_BYTES_MAX, MESSAGE_TICKS_MAX, SOURCE_BYTES_MAX
from lanes.names import NAME
from lanes.tick import VALUE_COUNT, Ticks

# The scratch space holds one number, and then the strings of one tick that have escapes.
SCRATCH_BYTES = NUMBER_BYTES_MAX + MESSAGE_BYTES_MAX

_NAMES = constant("".join(FIELDS).encode())
_NAME_ENDS = np.cumsum([0, *map(len, FIELDS)])
# The fields differ in this sum of their length and two letters, so one look-up finds the only candidate.
_CANDIDATES = np.full(1024, -1)
_CANDIDATES[[len(name) * 37 + ord(name[-1]) * 3 + ord(name[2]) & 1023 for name in FIELDS]] = range(FIELD_COUNT)
assert (_CANDIDATES >= 0).sum() == FIELD_COUNT
_WRONG_TYPE = np.array([*[NOT_NUMBER] * VALUE_COUNT, NOT_TEXT, BAD_TIME, BAD_SEQ, BAD_SIDE, NOT_TEXT])
_IN_SOURCE = np.array([bool(NAME.fullmatch(chr(byte))) for byte in range(256)])
ARROW_MARK, _BYTE_ORDER_MARK = constant(b"\xff" * 4), constant(b"\xef\xbb\xbf")
_DOT = ord(".")


@inline
def _field_named(text: Bytes, start: int, end: int) -> int:
    if end - start < 3:
        return -1
    field: int = _CANDIDATES[
        (end - start) * 37 + int(text[np.uint64(end - 1)]) * 3 + int(text[np.uint64(start + 2)]) & 1023
    ]
    if field < 0 or _NAME_ENDS[field + 1] - _NAME_ENDS[field] != end - start:
        return -1
    return field if same_bytes(text, start, end, _NAMES, _NAME_ENDS[field]) else -1


@inline
def _read_string(data: Bytes, at: int, end: int, scratch: Bytes, free: int) -> tuple[int, Bytes, int, int]:
    """Give the place after a string, and the bytes that hold its text with the start and end there."""
    after, escaped = skip_string(data, at, end)
    if not escaped:
        return after, data, at + 1, after - 1
    text_end = unescape(scratch, free, copy_bytes(data, at + 1, after - 1, scratch, free))
    return after if text_end >= 0 else -NOT_JSON, scratch, free, text_end


@inline
def _read_tick(
    data: Bytes, at: int, end: int, source: tuple[int, int], tick: Any, row: Any, keys: Bytes, key: int, scratch: Bytes
) -> tuple[int, int]:
    """Read the value at `at` as a tick. Give the place after it or a negated fault, and the end of the keys."""
    if peek(data, at, end) != OPEN_OBJECT:
        blame(row, NOT_OBJECT, 0)
        return skip_value(data, at, end), key
    symbols, symbol, points, point, free = data, (0, 0), data, (0, 0), NUMBER_BYTES_MAX
    at = skip_space(data, at + 1, end)
    more = peek(data, at, end) != CLOSE_OBJECT
    while more:
        if peek(data, at, end) != QUOTE:
            return -NOT_JSON, key
        at, text, start, stop = _read_string(data, at, end, scratch, free)
        at = skip_colon(data, at, end)
        if at < 0:
            return at, key
        field, number = _field_named(text, start, stop), read_decimal(data, at, end)
        if field < 0:
            at = skip_value(data, at, end)
        elif peek(data, at, end) == QUOTE:
            opened = at
            at, text, start, stop = _read_string(data, at, end, scratch, free)
            if field == SYMBOL:
                symbols, symbol, free = text, (start, stop), free + at - opened
            elif field == POINT:
                points, point, free = text, (start, stop), free + at - opened
            elif at >= 0:
                blame(row, set_text(tick, field, text, start, stop, scratch), field)
        elif number[4] > at:
            blame(row, set_number(tick, field, number, data, at, scratch), field)
            at = number[4]
        elif has_word(NULL, data, at, end):
            at += len(NULL)
        else:
            blame(row, NOT_FINITE if skip_not_finite(data, at, end) > 0 else _WRONG_TYPE[field], field)
            at = skip_value(data, at, end)
        if at < 0:
            return at, key
        at = skip_space(data, at, end)
        more = peek(data, at, end) == COMMA
        if more:
            at = skip_space(data, at + 1, end)
    if peek(data, at, end) != CLOSE_OBJECT:
        return -NOT_JSON, key
    return at + 1, write_key(row, keys, key, data, source, symbols, symbol, points, point)


@inline
def source_span(data: Bytes, message: Any) -> tuple[int, int]:
    """Find the second token of a message's subject. The span is empty if that is no valid source."""
    start = message["subject"]
    while start < message["subject_end"] and data[np.uint64(start)] != _DOT:
        start += 1
    end = start = start + 1
    while end < message["subject_end"] and _IN_SOURCE[data[np.uint64(end)]]:
        end += 1
    whole = end == message["subject_end"] or data[end] == _DOT
    return start, end if whole and end - start <= SOURCE_BYTES_MAX else start


@kernel
def read_messages(
    data: Bytes, messages: Records, times_ns: Int64s, first: int, rows_wanted: int,
    ticks: Ticks, rows: Records, keys: Bytes, scratch: Bytes,
) -> tuple[int, int]:  # fmt: skip
    """Read messages from `first` until there are enough rows or an Arrow one comes. Give the rows and the next one.

    A message that cannot be read gives one row, with a fault.
    """
    count = key = 0
    for index in range(first, len(messages)):
        start, end = messages[index]["start"], messages[index]["end"]
        source = source_span(data, messages[index])
        at = -BAD_SOURCE if source[0] == source[1] else -TOO_LARGE if end - start > MESSAGE_BYTES_MAX else start
        if count >= rows_wanted or (at >= 0 and has_word(ARROW_MARK, data, start, end)):
            return count, index
        count_before, key_before, listed, more = count, key, False, at >= 0
        if more:
            at = skip_space(data, at + len(_BYTE_ORDER_MARK) * has_word(_BYTE_ORDER_MARK, data, at, end), end)
            listed = peek(data, at, end) == OPEN_ARRAY
            if listed:
                at = skip_space(data, at + 1, end)
                more = peek(data, at, end) != CLOSE_ARRAY
        while more:
            if count - count_before == MESSAGE_TICKS_MAX:
                at = -TOO_MANY
                break
            begin(ticks[count], rows[count], index, at, times_ns[index])
            rows[count]["item"] = count - count_before
            at, key = _read_tick(data, at, end, source, ticks[count], rows[count], keys, key, scratch)
            if at < 0:
                break
            rows[count]["end"], count, at = at, count + 1, skip_space(data, at, end)
            more = listed and peek(data, at, end) == COMMA
            if more:
                at = skip_space(data, at + 1, end)
        if at >= 0 and listed:
            at = skip_space(data, at + 1, end) if peek(data, at, end) == CLOSE_ARRAY else -NOT_JSON
        if at != end:
            begin(ticks[count_before], rows[count_before], index, start, times_ns[index])
            rows[count_before]["end"], rows[count_before]["fault"] = end, -at if at < 0 else NOT_JSON
            rows[count_before]["item"], count, key = WHOLE, count_before + 1, key_before
    return count, len(messages)
