"""What a decoder says about each tick beside its values: where it came from, and what is wrong with it."""

from typing import Any, NamedTuple

import numpy as np

from lanes.fields import FIELDS as FIELDS
from lanes.kernel import Bytes, Records, copy_bytes, inline
from lanes.limits import (
    MESSAGE_BYTES_MAX,
    MESSAGE_TICKS_MAX,
    NESTING_MAX,
    POINT_BYTES_MAX,
    SOURCE_BYTES_MAX,
    SYMBOL_BYTES_MAX,
)
from lanes.names import NAME_RULE
from lanes.tick import NO_SEQ, NO_SIDE, VALUE_COUNT

SYMBOL, TIME, SEQ, SIDE, POINT = range(VALUE_COUNT, len(FIELDS))
FIELD_COUNT = len(FIELDS)

# `start` and `end` bound the tick's own bytes; `key` and `key_end` its look-up key among the keys. `item` is its
# number in its message, which stays the same whatever the settings, or WHOLE if the message could not be read.
ROW = np.dtype([(name, "i4") for name in ("message", "start", "end", "key", "key_end", "fault", "field", "item")])
WHOLE = -1
KEY_BYTES_MAX = SOURCE_BYTES_MAX + SYMBOL_BYTES_MAX + POINT_BYTES_MAX + 2

_REASONS = [""]


class Buffers(NamedTuple):
    """Where a reader writes."""

    ticks: Records
    rows: Records
    keys: Bytes
    scratch: Bytes


def _fault(reason: str) -> int:
    _REASONS.append(reason)
    return len(_REASONS) - 1


NOT_JSON = _fault("the message is neither one JSON object, a JSON array nor an Arrow IPC stream")
TOO_DEEP = _fault(f"the message nests deeper than {NESTING_MAX} levels")
TOO_LARGE = _fault(f"the message is larger than {MESSAGE_BYTES_MAX >> 20} MB")
TOO_MANY = _fault(f"the message has more than {MESSAGE_TICKS_MAX:,} ticks")
BAD_SOURCE = _fault(f"the source in the subject is not {NAME_RULE}")
NOT_OBJECT = _fault("a tick must be a JSON object")
NO_SYMBOL = _fault("symbol is missing or empty")
NOT_TEXT = _fault("{field} must be text")
LONG_SYMBOL = _fault(f"symbol is longer than {SYMBOL_BYTES_MAX} bytes")
LONG_POINT = _fault(f"point is longer than {POINT_BYTES_MAX} bytes")
HAS_NUL = _fault("{field} holds a NUL character, which PostgreSQL cannot store")
NOT_NUMBER = _fault("{field} is not a number")
NOT_FINITE = _fault("{field} is NaN or infinite")
NEGATIVE = _fault("{field} is negative")
BAD_SEQ = _fault("seq is not a 64-bit integer")
BAD_SIDE = _fault("side is neither buy nor sell")
BAD_TIME = _fault("time is neither an epoch time nor ISO 8601")
NO_OFFSET = _fault("time has no offset: add Z or for example +05:30")
BAD_FORMAT = _fault("time does not fit the time format")
ROUNDED_TIME = _fault("time has been rounded to a few digits, as a spreadsheet does")
EARLY_EPOCH = _fault("time is too small to be an epoch time")
CUT_LINE = _fault("the last line has no end and its time is decades off, so it is cut short")
NO_TIME = _fault("time is missing")
SKIPPED_TIME = _fault("time does not exist in the zone, whose clocks went forward")
REPEATED_TIME = _fault("time occurs twice in the zone, whose clocks went back")
TOO_OLD = _fault("time is before the year 1800")
TOO_NEW = _fault("time is more than a day ahead")
NOT_A_DOCUMENT = _fault("the message is not JSON")
LONG_VALUE = _fault("{field} is far too long")
NO_RULE = _fault("the message is of no kind that its format knows")
NO_FORMAT = _fault("the message's header names no known format")
BAD_GAP = _fault("a gap needs from and to in nanoseconds, in that order, and may list up to 100 symbols")
BAD_LISTING = _fault("a listing needs a symbol and an object as its metadata, within 16 KB and with no NUL")
DECODER_FAILED = _fault("the decoder failed")
NOT_FIX = _fault("the message is not FIX")
FIX_CUT = _fault("the FIX message is cut short, or has a field that is not tag=value")
FIX_COUNT = _fault("the FIX message has not as many entries as its tag 268 says")
FIX_BUST = _fault("the entry changes or cancels a trade, which is left to `ticklane delete`")
NO_VALUE = _fault("a tick needs a price or a side of a quote")

_COLON = ord(":")


def reason(fault: int, field: int) -> str:
    return _REASONS[fault].replace("{field}", FIELDS[field])


@inline
def begin(tick: Any, row: Any, message: int, start: int, time_ns: int) -> None:
    """Start a tick in which everything is absent."""
    tick["time"], tick["seq"], tick["side"] = time_ns, NO_SEQ, NO_SIDE
    for column in range(VALUE_COUNT):
        tick["values"][column] = np.nan
    row["message"], row["start"], row["end"], row["fault"], row["field"] = message, start, start, 0, 0
    row["item"] = 0


@inline
def blame(row: Any, fault: int, field: int) -> None:
    """Note a tick's first fault."""
    if fault and not row["fault"]:
        row["fault"], row["field"] = fault, field


@inline
def _append_name(row: Any, field: int, text: Bytes, start: int, end: int, keys: Bytes) -> None:
    for i in range(start, end):
        if text[np.uint64(i)] == 0:
            blame(row, HAS_NUL, field)
    row["key_end"] = copy_bytes(text, start, end, keys, row["key_end"] + 1)


@inline
def write_key(
    row: Any, keys: Bytes, at: int, subject: Bytes, source: tuple[int, int], symbols: Bytes, symbol: tuple[int, int],
    points: Bytes, point: tuple[int, int],
) -> int:  # fmt: skip
    """Write `source:symbol`, and a NUL and the point if there is one, to keys[at:]. Give where it ends."""
    if symbol[1] == symbol[0]:
        blame(row, NO_SYMBOL, SYMBOL)
    if symbol[1] - symbol[0] > SYMBOL_BYTES_MAX:
        blame(row, LONG_SYMBOL, SYMBOL)
    if point[1] - point[0] > POINT_BYTES_MAX:
        blame(row, LONG_POINT, POINT)
    if row["fault"]:
        return at
    row["key"], row["key_end"] = at, copy_bytes(subject, source[0], source[1], keys, at)
    keys[row["key_end"]] = _COLON
    _append_name(row, SYMBOL, symbols, symbol[0], symbol[1], keys)
    if point[1] > point[0]:
        keys[row["key_end"]] = 0
        _append_name(row, POINT, points, point[0], point[1], keys)
    return row["key_end"]  # type: ignore[no-any-return]
