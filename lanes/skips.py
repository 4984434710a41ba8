"""Numbers skipped within a series, for sources that promise a contiguous seq."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lanes.kernel import Int64s, Records, kernel
from lanes.table import SeriesTable
from lanes.tick import NO_SEQ, Ticks
from lanes.units import SECOND

_LAST = np.dtype([("seq", "i8"), ("time", "i8"), ("set", "i8")])
# A number that is only late has this long to turn up before it counts as skipped.
_GRACE_NS = SECOND
_HOLES_PER_SERIES_MAX = 100


class Hole(NamedTuple):
    """The numbers between two that came, with the times of those two."""

    after_seq: int
    before_seq: int
    from_ns: int
    to_ns: int
    found_ns: int

    @property
    def missing(self) -> int:
        return self.before_seq - self.after_seq - 1


@kernel
def _list_surprises(ticks: Ticks, slots: Records, lasts: Records, surprises: Int64s) -> int:
    """List each tick whose seq is not the next one: its series, the seq and time before it, and its own."""
    count = 0
    for i in range(len(ticks)):
        tick = ticks[i]
        head = slots[tick["slot"]]["head"]
        if tick["seq"] == NO_SEQ or not slots[head]["contiguous"]:
            continue
        last = lasts[head]
        if last["set"] and tick["seq"] != last["seq"] and tick["seq"] - 1 != last["seq"]:
            surprises[count, 0], surprises[count, 1], surprises[count, 2] = head, last["seq"], last["time"]
            surprises[count, 3], surprises[count, 4] = tick["seq"], tick["time"]
            count += 1
        # A lower number at a time well past the last one means that the source has started counting again.
        if not last["set"] or tick["seq"] > last["seq"] or tick["time"] > last["time"] + _GRACE_NS:
            last["set"], last["seq"], last["time"] = 1, tick["seq"], tick["time"]
    return count


class Skips:
    """The receive thread finds holes; the main thread gives up on them."""

    def __init__(self, table: SeriesTable, report: Callable[[int, Hole], None]) -> None:
        self._table = table
        self._report = report
        self._lasts = np.zeros(table.capacity, _LAST)
        self._holes: dict[int, list[Hole]] = {}
        self._lock = threading.Lock()

    def observe(self, ticks: Ticks, now_ns: int) -> None:
        surprises = np.empty((len(ticks), 5), np.int64)
        count = _list_surprises(ticks, self._table.slots, self._lasts, surprises)
        with self._lock:
            for head, last_seq, last_ns, seq, time_ns in surprises[:count].tolist():
                holes = self._holes.setdefault(head, [])
                if seq > last_seq:
                    holes.append(Hole(last_seq, seq, min(last_ns, time_ns), max(last_ns, time_ns), now_ns))
                elif hole := next((hole for hole in holes if hole.after_seq < seq < hole.before_seq), None):
                    holes.remove(hole)
                    halves = hole._replace(before_seq=seq), hole._replace(after_seq=seq)
                    holes.extend(half for half in halves if half.missing)
                if len(holes) > _HOLES_PER_SERIES_MAX:
                    self._report(head, holes.pop(0))

    def forget(self, slots: Int64s) -> None:
        self._lasts["set"][slots] = 0

    def expire(self, now_ns: int) -> None:
        """Report the holes whose numbers have not turned up."""
        for head in list(self._holes):
            with self._lock:
                holes = self._holes.pop(head)
                if young := [hole for hole in holes if now_ns - hole.found_ns < _GRACE_NS]:
                    self._holes[head] = young
            for hole in holes:
                if hole not in young:
                    self._report(head, hole)
