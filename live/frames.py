"""Live messages as JSON, inside ready NATS frames."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson

from lanes.conflation import Messages
from lanes.kernel import AHEAD, Bytes, Int64s, Records, constant, copy_bytes, kernel, prefetch, slot_ahead, step
from lanes.limits import MESSAGE_BYTES_MAX
from lanes.newest import ANY, ASK_SIDE, BID_SIDE, PARTS, TRADE
from lanes.table import SeriesTable, text_span
from lanes.tick import BUY, NEVER, NO_SEQ, VALUES

_FLOATS = (*VALUES, "high", "low", "volume")
_FLOAT_COUNT = len(_FLOATS)
# The floats of a row lie side by side.
_FIRST_FLOAT = 2 * PARTS
_WORDS = [f',"{name}":' for name in _FLOATS]


def _word(text: str) -> int:
    _WORDS.append(text)
    return len(_WORDS) - 1


_SERIES, _POINT, _POINTS, _TIME = _word('{"series":'), _word('{"point":'), _word(',"points":['), _word(',"time":')
_TRADE_TIME, _QUOTE_TIME, _SEQ, _COUNT = (_word(f',"{name}":') for name in ("trade_time", "quote_time", "seq", "count"))
_BUY, _SELL, _CLOSE, _CLOSE_POINTS = _word(',"side":"buy"'), _word(',"side":"sell"'), _word("}"), _word("]}")
_PUB, _SPACE, _LINE_END, _SEPARATOR = _word("PUB "), _word(" "), _word("\r\n"), _word(",")
_TEXT = constant("".join(_WORDS).encode())
_TEXT_ENDS = np.cumsum([0, *map(len, _WORDS)])
_COMMA, _NULL, _MINUS, _ZERO = b",n-0"
# The longest subject, names and values of one row take less than this.
_ROW_BYTES_MAX = 3_000
_OUT_BYTES = 1 << 20


class Frames(NamedTuple):
    """Frames, and for each of them its series' slot and the start and end of its payload."""

    data: bytes
    payloads: Int64s


@step
def _put(out: Bytes, at: int, word: Any) -> int:
    return copy_bytes(_TEXT, _TEXT_ENDS[word], _TEXT_ENDS[word + 1], out, at)


@step
def _put_kept(out: Bytes, at: int, text: Bytes, place: int) -> int:
    start, end = text_span(text, place)
    return copy_bytes(text, start, end, out, at)


@step
def _put_integer(out: Bytes, at: int, value: int) -> int:
    out[at] = _MINUS
    at += value < 0
    rest, ten = np.uint64(abs(value)), np.uint64(10)
    end, power = at + 1, ten
    while rest >= power:
        end, power = end + 1, power * ten
    for i in range(end - 1, at - 1, -1):
        out[i], rest = _ZERO + np.int64(rest % ten), rest // ten
    return end


@step
def _put_fields(out: Bytes, at: int, row: Any, floats: Bytes, read: int) -> tuple[int, int]:
    """Write a row's fields. Its floats are the next ones in `floats`, as text with a comma after each."""
    at = _put_integer(out, _put(out, at, _TIME), row["times"][ANY])
    for column in range(_FLOAT_COUNT):
        end = read
        while end < len(floats) and floats[np.uint64(end)] != _COMMA:
            end += 1
        if floats[read] != _NULL:
            at = copy_bytes(floats, read, end, out, _put(out, at, column))
        read = end + 1
    if row["known"] >> TRADE & 1:
        at = _put_integer(out, _put(out, at, _TRADE_TIME), row["times"][TRADE])
        if row["side"]:
            at = _put(out, at, _BUY if row["side"] == BUY else _SELL)
    quote_ns = NEVER
    for part in (BID_SIDE, ASK_SIDE):
        quote_ns = max(quote_ns, row["times"][part] if row["known"] >> part & 1 else NEVER)
    if quote_ns != NEVER:
        at = _put_integer(out, _put(out, at, _QUOTE_TIME), quote_ns)
    if row["seqs"][ANY] != NO_SEQ:
        at = _put_integer(out, _put(out, at, _SEQ), row["seqs"][ANY])
    if row["count"]:
        at = _put_integer(out, _put(out, at, _COUNT), row["count"])
    return at, read


@kernel
def _frame(
    rows: Records, groups: Int64s, first: int, floats: Bytes, read: int, slots: Records, text: Bytes,
    payload_max: int, payload: Bytes, out: Bytes, payloads: Int64s, now_ns: int, ages_ns: Int64s,
) -> tuple[int, int, int, int]:  # fmt: skip
    """Frame rows from `first` until `out` is full. Give the next row, the floats read, the bytes and the frames."""
    i = first
    at = count = 0
    while i < len(rows) and at < _OUT_BYTES:
        prefetch(slots, slot_ahead(rows, i, AHEAD))
        prefetch(text, slots[slot_ahead(rows, i, AHEAD // 2)]["label"])
        head, group = slots[rows[i]["slot"]]["head"], groups[i]
        series = slots[head]
        ages_ns[series["lane"]] = max(ages_ns[series["lane"]], now_ns - rows[i]["times"][ANY])
        size = _put_kept(payload, _put(payload, 0, _SERIES), text, series["label"])
        if rows[i]["slot"] == head:
            size, read = _put_fields(payload, size, rows[i], floats, read)
            i += 1
        points = 0
        # A curve is only split where the broker would refuse it whole.
        while i < len(rows) and groups[i] == group and (size < payload_max or not points):
            size = _put(payload, _put(payload, size, _SEPARATOR if points else _POINTS), _POINT)
            size, read = _put_fields(
                payload, _put_kept(payload, size, text, slots[rows[i]["slot"]]["label"]), rows[i], floats, read
            )
            size, points, i = _put(payload, size, _CLOSE), points + 1, i + 1
        size = _put(payload, size, _CLOSE_POINTS if points else _CLOSE)
        at = _put_kept(out, _put_kept(out, _put(out, at, _PUB), text, series["prefix"]), text, series["tail"])
        at = _put(out, _put_integer(out, _put(out, at, _SPACE), size), _LINE_END)
        payloads[count, 0], payloads[count, 1], payloads[count, 2] = head, at, at + size
        at, count = _put(out, copy_bytes(payload, 0, size, out, at), _LINE_END), count + 1
    return i, read, at, count


class Framer:
    """Owned by one thread."""

    def __init__(self, table: SeriesTable) -> None:
        self._table = table
        self._payload = np.empty(MESSAGE_BYTES_MAX + _ROW_BYTES_MAX, np.uint8)
        self._out = np.empty(_OUT_BYTES + len(self._payload) + _ROW_BYTES_MAX, np.uint8)

    def frames(self, messages: Messages, payload_max: int, now_ns: int, ages_ns: Int64s) -> Iterator[Frames]:
        """Encode messages, and raise each lane's entry of `ages_ns` to the age of its oldest."""
        rows, groups = messages
        values = rows.view(np.float64).reshape(-1, rows.itemsize // 8)[:, _FIRST_FLOAT : _FIRST_FLOAT + _FLOAT_COUNT]
        # orjson finds the shortest exact spelling of every float in one call.
        spelled = orjson.dumps(values.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)
        floats, first, read = constant(spelled)[1:-1], 0, 0
        payload_max = min(payload_max, MESSAGE_BYTES_MAX) - _ROW_BYTES_MAX
        while first < len(rows):
            payloads = np.empty((len(rows) - first, 3), np.int64)
            first, read, size, count = _frame(
                rows, groups, first, floats, read, self._table.slots, self._table.text,
                payload_max, self._payload, self._out, payloads, now_ns, ages_ns,
            )  # fmt: skip
            yield Frames(self._out[:size].tobytes(), payloads[:count])
