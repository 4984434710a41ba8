"""Columns to and from SQL in bulk, as PostgreSQL's binary arrays."""

import struct
from typing import Any

import numpy as np
import psycopg
from psycopg.adapt import Dumper
from psycopg.pq import Format

from lanes.kernel import Bools, Bytes, Int64s, brief, constant, copy_bytes, inline, kernel
from lanes.tick import NEVER

COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_HEADER = struct.Struct(">iiiii")
_NAN_BITS = int(np.array(np.nan).view(np.int64))


class Integers(bytes):
    """An int8[] parameter. NEVER is null."""


class Floats(bytes):
    """A float8[] parameter. NaN is null."""


_TYPES = {Integers: psycopg.postgres.types["int8"], Floats: psycopg.postgres.types["float8"]}
for _kind, _info in _TYPES.items():
    _members = {"format": Format.BINARY, "oid": _info.array_oid, "dump": lambda _, value: value}
    psycopg.adapters.register_dumper(_kind, type("ArrayDumper", (Dumper,), _members))


@inline
def _put(word: int, is_float: bool, out: Bytes, at: int) -> int:
    absent = np.isnan(np.int64(word).view(np.float64)) if is_float else word == NEVER
    for i in range(4):
        out[at + i] = 0xFF if absent else 8 * (i == 3)
    for i in range(0 if absent else 8):
        out[at + 4 + i] = word >> 56 - 8 * i
    return at + (4 if absent else 12)


@brief
def _pack(words: Int64s, are_floats: bool, out: Bytes) -> int:
    at = 0
    for word in words:
        at = _put(word, are_floats, out, at)
    return at


@kernel
def _pack_rows(words: Int64s, are_floats: Bools, starts: Bytes, ends: Int64s, which: Int64s, out: Bytes) -> int:
    at = 0
    for row in range(len(which)):
        at = copy_bytes(starts, ends[which[row]], ends[which[row] + 1], out, at)
        for column in range(len(words)):
            at = _put(words[column, row], are_floats[column], out, at)
    return at


def copy_rows(columns: list[Any], texts: list[str], which: Int64s) -> bytes:
    """Give binary COPY data. Each row has one of some texts, and then int8 and float8 columns."""
    starts = [struct.pack(">hi", len(columns) + 1, len(encoded)) + encoded for encoded in map(str.encode, texts)]
    words, ends = np.array([column.view(np.int64) for column in columns]), np.cumsum([0, *map(len, starts)])
    out = np.empty(12 * words.size + max(map(len, starts)) * len(which), np.uint8)
    are_floats = np.array([column.dtype.kind == "f" for column in columns])
    size = _pack_rows(words, are_floats, constant(b"".join(starts)), ends, which, out)
    return b"".join([COPY_HEADER, out[:size].data, b"\xff\xff"])


def array(values: Any) -> Integers | Floats:
    values = np.asarray(values)
    kind: type[Integers | Floats] = Floats if values.dtype.kind == "f" else Integers
    words, out = (
        np.array(values, np.float64 if kind is Floats else np.int64).view(np.int64),
        np.empty(12 * len(values), np.uint8),
    )
    end = _pack(words, kind is Floats, out)
    return kind(_HEADER.pack(1, 1, _TYPES[kind].oid, len(values), 1) + out[:end].tobytes())


@brief
def _unpack(data: Bytes, absent: int, words: Int64s) -> None:
    at = _HEADER_BYTES
    for i in range(len(words)):
        width, word = data[at + 3], 0
        at += 4
        if width == 0xFF:
            words[i] = absent
            continue
        for byte in range(width):
            word = word << 8 | data[np.uint64(at + byte)]
        words[i], at = word, at + width


_HEADER_BYTES = _HEADER.size


def aggregates(*columns: str) -> str:
    """Give the select list that returns whole columns, for `unpack`."""
    return ", ".join(f"array_send(array_agg({column}))" for column in columns)


def unpack(data: bytes | None, *, floats: bool = False) -> Any:
    """Read a column of float8, or of 64-bit or unsigned narrower integers. Null becomes NaN or NEVER."""
    words = np.empty(_HEADER.unpack_from(data)[3] if data else 0, np.int64)
    _unpack(constant(data or b""), _NAN_BITS if floats else NEVER, words)
    return words.view(np.float64) if floats else words


# Timestamps travel as microseconds since 2000.
YEAR_2000_US = 946_684_800 * 10**6


def unpack_times(data: bytes | None) -> Int64s:
    times_ns: Int64s = (unpack(data) + YEAR_2000_US) * 1_000
    return times_ns
