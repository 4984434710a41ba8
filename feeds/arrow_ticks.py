"""Arrow tables to columns."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from feeds.fields import set_text
from feeds.rows import FIELDS, NOT_FINITE, POINT, SEQ, SIDE, SYMBOL, TIME, TOO_MANY, begin, blame, reason, write_key
from feeds.times import epoch_ns
from lanes.kernel import Bools, Bytes, Int64s, Records, constant, kernel
from lanes.limits import INFLATED_BYTES_MAX, MESSAGE_TICKS_MAX
from lanes.tick import NO_SEQ, VALUE_COUNT, Ticks

_SPELLED_AT_ONCE = 2_000
_UNIT_NS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


class UnreadableError(ValueError):
    """A whole message cannot be read."""


@kernel
def _begin_all(ticks: Ticks, rows: Records, message: int, time_ns: int) -> None:
    for i in range(len(ticks)):
        begin(ticks[i], rows[i], message, i, time_ns)
        rows[i]["item"] = i


@kernel
def _set_floats(ticks: Ticks, rows: Records, field: int, present: Bools, values: Records) -> None:
    for i in range(len(ticks)):
        if present[i]:
            ticks[i]["values"][field] = values[i]
            blame(rows[i], NOT_FINITE * np.isnan(values[i]), field)


@kernel
def _set_integers(ticks: Ticks, rows: Records, field: int, present: Bools, values: Int64s, unit_ns: int) -> None:
    """Set the seq or the time. Without a unit, a time's size implies one."""
    for i in range(len(ticks)):
        if present[i] and field == SEQ:
            ticks[i]["seq"] = values[i]
        elif present[i] and unit_ns:
            # Held within range, where the check of the tick's time refuses it.
            ticks[i]["time"] = min(max(values[i], (NO_SEQ + 1) // unit_ns + 1), -(NO_SEQ + 1) // unit_ns) * unit_ns
        elif present[i]:
            ticks[i]["time"], fault = epoch_ns(np.uint64(abs(values[i])), 0, values[i] < 0, False)
            blame(rows[i], fault, field)


@kernel
def _set_texts(
    ticks: Ticks, rows: Records, field: int, present: Bools, ends: Int64s, text: Bytes, scratch: Bytes
) -> None:
    for i in range(len(ticks)):
        if present[i]:
            blame(rows[i], set_text(ticks[i], field, text, ends[i], ends[i + 1], scratch), field)


@kernel
def _write_keys(
    rows: Records, keys: Bytes, source: Bytes, symbol_ends: Int64s, symbols: Bytes, point_ends: Int64s, points: Bytes
) -> None:
    key = 0
    for i in range(len(rows)):
        symbol, point = (symbol_ends[i], symbol_ends[i + 1]), (point_ends[i], point_ends[i + 1])
        key = write_key(rows[i], keys, key, source, (0, len(source)), symbols, symbol, points, point)


def _slot(data: bytes, table: int, number: int) -> int:
    """Give the place of a flatbuffer table's field, or 0 if it is absent."""
    vtable: int = table - struct.unpack_from("<i", data, table)[0]
    present = 4 + 2 * number < struct.unpack_from("<H", data, vtable)[0]
    offset: int = struct.unpack_from("<H", data, vtable + 4 + 2 * number)[0] if present else 0
    return offset and table + offset


def _follow(data: bytes, place: int) -> int:
    return place + int.from_bytes(data[place : place + 4], "little")


def _inflated_bytes(message: Any) -> int:
    """Give the size that a compressed message claims, which pyarrow would allocate unasked."""
    metadata = message.metadata.to_pybytes()
    batch = _follow(metadata, _slot(metadata, _follow(metadata, 0), 2))
    if message.type == "dictionary":
        batch = _follow(metadata, _slot(metadata, batch, 1))
    if not _slot(metadata, batch, 3):
        return 0
    buffers = _follow(metadata, _slot(metadata, batch, 2))
    spans = struct.iter_unpack("<qq", metadata[buffers + 4 :][: 16 * struct.unpack_from("<I", metadata, buffers)[0]])
    return sum(max(struct.unpack_from("<q", message.body, start)[0], 0) for start, length in spans if length)


def read_stream(payload: bytes) -> Any:
    """Read and check an Arrow IPC stream, keeping the columns that a tick has."""
    try:
        messages = (message for message in pa.ipc.MessageReader.open_stream(payload) if message.type != "schema")
        if sum(map(_inflated_bytes, messages)) > INFLATED_BYTES_MAX:
            raise UnreadableError(f"the message inflates to more than {INFLATED_BYTES_MAX >> 20} MB")
        table = pa.ipc.open_stream(payload).read_all()
        if table.num_rows > MESSAGE_TICKS_MAX:
            raise UnreadableError(reason(TOO_MANY, 0))
        table = table.select([name for name in table.column_names if name in FIELDS])
        table.validate(full=True)
    except (pa.ArrowException, OSError, KeyError, UnicodeError, struct.error) as error:
        raise UnreadableError(f"the Arrow stream cannot be read: {error}") from None
    return table


def _is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _plain(column: Any, name: str) -> Any:
    """Give a column as one array with no dictionary or views, whose long values could otherwise multiply."""
    column = column.combine_chunks()
    size = 0
    if pa.types.is_dictionary(column.type):
        values = _plain(pa.chunked_array([column.dictionary]), name)
        if _is_text(values.type):
            size = int(np.diff(text_of(values)[0])[column.indices.drop_null().to_numpy()].sum())
        elif not pa.types.is_primitive(values.type) and not pa.types.is_decimal(values.type):
            raise UnreadableError(f"column {name} cannot have the type {column.type}")
    elif column.type == pa.string_view() and len(column):
        size = int(np.frombuffer(column.buffers()[1], np.uint32)[4 * column.offset :: 4][: len(column)].sum())
    if size > INFLATED_BYTES_MAX:
        raise UnreadableError(f"the message inflates to more than {INFLATED_BYTES_MAX >> 20} MB")
    if pa.types.is_dictionary(column.type):
        return values.take(column.indices)
    return column.cast(pa.large_string()) if _is_text(column.type) else column


def text_of(column: Any) -> tuple[Int64s, Bytes]:
    column = column.cast(pa.large_string())
    _, ends, text = (column := column.fill_null("") if column.null_count else column).buffers()
    return _fixed(ends, np.int64)[column.offset :][: len(column) + 1], _fixed(text, np.uint8)


def _fixed(buffer: Any, kind: type) -> Any:
    """View a buffer as read-only, since numba would compile a kernel again for each mix of flags."""
    size = np.dtype(kind).itemsize
    return np.frombuffer(memoryview(buffer or b"").toreadonly(), kind, len(buffer or b"") // size)


def _numbers(column: Any, kind: type) -> Any:
    column = column.cast(pa.from_numpy_dtype(kind), safe=False)
    return _fixed(column.buffers()[1], kind)[column.offset :]


def _set_column(column: Any, field: int, ticks: Ticks, rows: Records, scratch: Bytes) -> None:
    kind, types = column.type, pa.types
    present = column.is_valid().to_numpy(zero_copy_only=False) if column.null_count else np.ones(len(column), np.bool_)
    numeric = types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind)
    if field == TIME and types.is_timestamp(kind):
        if kind.tz is None:
            raise UnreadableError("column time has no time zone: give it one, for example UTC")
        _set_integers(ticks, rows, field, present, _numbers(column, np.int64), _UNIT_NS[kind.unit])
    elif not _is_text(kind) and (field == SIDE or not numeric):
        raise UnreadableError(f"column {FIELDS[field]} cannot have the type {kind}")
    elif field < VALUE_COUNT and numeric and not types.is_decimal(kind):
        _set_floats(ticks, rows, field, present, _numbers(column, np.float64))
    elif types.is_integer(kind) and kind != pa.uint64():
        _set_integers(ticks, rows, field, present, _numbers(column, np.int64), 0)
    else:
        _set_texts(ticks, rows, field, present, *text_of(column), scratch)
        if field == TIME and types.is_floating(kind):
            # A float cannot hold nanoseconds, so it is rounded as a fractional JSON number is.
            ticks["time"] = np.where(present, (ticks["time"] + 500) // 1_000 * 1_000, ticks["time"])


def read_table(
    table: Any, source: str, message: int, time_ns: int, ticks: Ticks, rows: Records, keys: Bytes, scratch: Bytes
) -> None:
    """Fill one tick and one row for each row of a table. A row's `start` is its place in the table."""
    _begin_all(ticks, rows, message, time_ns)
    absent = _fixed(bytes(8 * (len(ticks) + 1)), np.int64), constant(b"")
    names = {SYMBOL: absent, POINT: absent}
    try:
        for name, chunks in zip(table.column_names, table.columns, strict=True):
            if chunks.null_count == len(chunks):
                continue
            field, column = FIELDS.index(name), _plain(chunks, name)
            if field not in names:
                _set_column(column, field, ticks, rows, scratch)
            elif _is_text(column.type):
                names[field] = text_of(column)
            else:
                raise UnreadableError(f"column {name} must be text, not {column.type}")
    except pa.ArrowException as error:
        raise UnreadableError(f"the Arrow stream cannot be read: {error}") from None
    if names[SYMBOL] is absent:
        raise UnreadableError("the table has no symbol column")
    _write_keys(rows, keys, constant(source.encode()), *names[SYMBOL], *names[POINT])


def spell_rows(table: Any, places: Int64s) -> Iterator[bytes]:
    """Spell rows of a table that `read_table` has taken as JSON, with every value as text."""
    columns = {
        name: _plain(c, name)
        for name, c in zip(table.column_names, table.columns, strict=True)
        if c.null_count < len(c)
    }
    for start in range(0, len(places), _SPELLED_AT_ONCE):
        texts = []
        for column in columns.values():
            some = column.take(places[start : start + _SPELLED_AT_ONCE])
            if pa.types.is_timestamp(some.type):
                # As an epoch time it needs no knowledge of the column's zone.
                some = some.view(pa.int64())
            texts.append(some.cast(pa.large_string()).to_pylist())
        for row in zip(*texts, strict=True):
            yield orjson.dumps({name: text for name, text in zip(columns, row, strict=True) if text is not None})
