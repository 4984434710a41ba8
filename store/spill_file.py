"""The format of a spill file, version 1.

A file is named `<first arrival>-<lane>-<lanes>.spill1` and holds frames. A frame is a header, a JSON list of
[series, point] names, and tick records whose `slot` is a place in that list. Header and body each have a CRC-32.
"""

import mmap
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson

from lanes.table import Name, SeriesTable
from lanes.tick import TICK, Ticks

SUFFIX = ".spill1"
_MAGIC = b"\xf1TICKS\r\n"
# Magic, ticks, bytes of names, the body's checksum, and the oldest and newest time. Its own checksum follows.
_HEADER = struct.Struct("<8sIIIqq")
_HEADER_BYTES = _HEADER.size + 4


class Frame(NamedTuple):
    start: int
    count: int  # type: ignore[assignment]
    names_bytes: int
    checksum: int
    from_ns: int
    to_ns: int

    @property
    def end(self) -> int:
        return self.start + self.names_bytes + self.count * TICK.itemsize


def encode(ticks: Ticks, table: SeriesTable) -> list[bytes | memoryview]:
    """Give the parts of one frame."""
    slots, places = np.unique(ticks["slot"], return_inverse=True)
    names = orjson.dumps([tuple(table.names[slot]) for slot in slots.tolist()])
    records = ticks.view(np.uint8).copy()
    records.view(TICK)["slot"] = places
    checksum = zlib.crc32(records.data, zlib.crc32(names))
    header = _HEADER.pack(_MAGIC, len(ticks), len(names), checksum, ticks["time"].min(), ticks["time"].max())
    return [header + zlib.crc32(header).to_bytes(4, "little"), names, records.data]


def _frames(data: bytes | mmap.mmap) -> Iterator[Frame | None]:
    """Yield each frame with a sound header, and None for each stretch that has none."""
    at = 0
    while at < len(data):
        header, checksum = data[at : at + _HEADER.size], data[at + _HEADER.size : at + _HEADER_BYTES]
        if header.startswith(_MAGIC) and zlib.crc32(header).to_bytes(4, "little") == checksum:
            frame = Frame(at + _HEADER_BYTES, *_HEADER.unpack(header)[1:])
            at = frame.end
            yield frame
        else:
            at = data.find(_MAGIC, at + 1) % (len(data) + 1)
            yield None


def survey(path: Path) -> list[Frame | None]:
    """Read a file's headers alone."""
    if not path.stat().st_size:
        return []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return list(_frames(data))


def decode(data: bytes, table: SeriesTable) -> Iterator[Ticks]:
    """Yield the ticks of each frame that is whole."""
    for frame in filter(None, _frames(data)):
        body = memoryview(data)[frame.start : frame.end]
        if frame.end <= len(data) and zlib.crc32(body) == frame.checksum:
            slots = [table.intern(Name(*name)) for name in orjson.loads(body[: frame.names_bytes])]
            ticks = np.frombuffer(body[frame.names_bytes :], np.uint8).copy().view(TICK)
            ticks["slot"] = np.array(slots, np.int32)[ticks["slot"]]
            yield ticks
