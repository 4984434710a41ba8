"""Live messages again, under the prefix of each party that may see them."""

from collections.abc import Iterator

import numpy as np

from lanes.access import Access, prefix_of
from lanes.kernel import Bytes, Int64s, Records, constant, copy_bytes, kernel
from lanes.table import SeriesTable
from live.frames import Frames

_PUB, _LINE_END = len("PUB "), len("\r\n")
_OUT_BYTES = 4 << 20


@kernel
def _copy(
    data: Bytes, payloads: Int64s, frame: int, done: int, spans: Int64s, members: Records, starts: Bytes,
    ends: Int64s, out: Bytes,
) -> tuple[int, int, int]:  # fmt: skip
    """Copy frames until `out` is full. Give the frame to go on with, how many of its copies are done, and the bytes."""
    at = 0
    while frame < len(payloads):
        first, last = (payloads[frame - 1, 2] + _LINE_END if frame else 0) + _PUB, payloads[frame, 2] + _LINE_END
        for member in range(spans[frame, 0] + done, spans[frame, 1]):
            start, end = ends[members[member]], ends[members[member] + 1]
            if at + end - start + last - first > len(out):
                return frame, member - spans[frame, 0], at
            at = copy_bytes(data, first, last, out, copy_bytes(starts, start, end, out, at))
        frame, done = frame + 1, 0
    return frame, 0, at


class Copier:
    """Owned by the receive thread, and made anew with each change of access. It finds audiences as it needs them."""

    def __init__(self, table: SeriesTable, access: Access) -> None:
        self.access, self.copies = access, 0
        self._table = table
        starts = [f"PUB {prefix_of(party)}".encode() for party in access.parties]
        self._starts, self._ends = constant(b"".join(starts)), np.cumsum([0, *map(len, starts)])
        self._numbers = {party: number for number, party in enumerate(access.parties)}
        # Each series' span of `members`, which lists parties by number. Zero means that it is not known yet.
        self._spans = np.zeros((table.capacity, 2), np.int64)
        self._members, self._used = np.zeros(1_024, np.int32), 1
        self._known: dict[bytes, tuple[int, int]] = {}
        self._out = np.empty(_OUT_BYTES, np.uint8)

    def copy(self, frames: Frames) -> Iterator[bytes]:
        heads = frames.payloads[:, 0]
        for head in heads[self._spans[heads, 0] == 0].tolist():
            self._spans[head] = self._span_of(self.access.audience(self._table.names[head].series))
        if len(self._out) < 2 * len(frames.data):
            self._out = np.empty(2 * len(frames.data), np.uint8)
        spans, frame, done = self._spans[heads], 0, 0
        self.copies += int((spans[:, 1] - spans[:, 0]).sum())
        while frame < len(heads):
            frame, done, size = _copy(
                constant(frames.data), frames.payloads, frame, done, spans, self._members, self._starts, self._ends,
                self._out,
            )  # fmt: skip
            yield self._out[:size].tobytes()

    def _span_of(self, audience: frozenset[str]) -> tuple[int, int]:
        numbers = np.array(sorted(map(self._numbers.__getitem__, audience)), np.int32)
        if (key := numbers.tobytes()) not in self._known:
            start, self._used = self._used, self._used + len(numbers)
            if self._used > len(self._members):
                self._members = np.resize(self._members, 2 * self._used)
            self._members[start : self._used], self._known[key] = numbers, (start, self._used)
        return self._known[key]
