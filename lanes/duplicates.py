"""Duplicates: ticks with a seq, and the same series, point, seq, millisecond, price, bid and ask as an earlier one."""

import bisect
import secrets
from typing import Any

import numpy as np

from lanes.kernel import AHEAD, Bools, Int32s, Int64s, Records, inline, kernel, mix, prefetch, slot_ahead
from lanes.tick import ASK, BID, NEVER, NO_SEQ, PRICE, Ticks, join
from lanes.units import MS

# The newest millisecond and the greatest seq that a slot has had.
MARK = np.dtype([("ms", "i8"), ("seq", "i8"), ("set", "i8")])
# Fingerprints of about the last million ticks, eight to a cache line.
_RECENT_BUCKETS = 1 << 17
_WAYS = 8
_EDGES_MAX = 256


@inline
def _bits(value: float) -> Any:
    return np.uint64(1) if value != value else np.float64(value + 0.0).view(np.uint64)


@inline
def _fingerprint(tick: Any, seed: int) -> Any:
    # Three short chains run side by side, where one long one would wait on itself.
    place = mix(mix(seed, tick["slot"]), _bits(tick["values"][PRICE]))
    order = mix(mix(seed + 1, tick["seq"]), _bits(tick["values"][BID]))
    return mix(place, order + mix(mix(seed + 2, tick["time"] // MS), _bits(tick["values"][ASK])))


@inline
def _bucket(tick: Any) -> Any:
    return mix(tick["seq"], np.int64(tick["slot"]) << 40 ^ tick["time"] // MS << 20) & np.uint64(_RECENT_BUCKETS - 1)


@inline
def _passes(marks: Records, tick: Any) -> bool:
    """Tell whether a tick lies past its slot's marks, so that nothing before it can be its twin. Move the marks."""
    mark, ms = marks[tick["slot"]], tick["time"] // MS
    if not mark["set"]:
        mark["set"], mark["ms"], mark["seq"] = 1, ms, tick["seq"]
        return True
    past: bool = ms > mark["ms"] or tick["seq"] > mark["seq"]
    mark["ms"], mark["seq"] = max(mark["ms"], ms), max(mark["seq"], tick["seq"])
    return past


@kernel
def _mark_repeats(ticks: Ticks, marks: Records, prints: Records, turns: Records, seed: int, repeated: Bools) -> int:
    count = 0
    for i in range(len(ticks)):
        tick, coming = ticks[i], ticks[min(i + AHEAD, len(ticks) - 1)]
        prefetch(marks, coming["slot"])
        prefetch(prints, _bucket(coming))
        repeated[i] = False
        if tick["seq"] == NO_SEQ:
            continue
        fingerprint = _fingerprint(tick, seed)
        bucket = _bucket(tick)
        if not _passes(marks, tick):
            for way in range(_WAYS):
                repeated[i] |= prints[bucket, way] == fingerprint
        if repeated[i]:
            count += 1
        else:
            prints[bucket, turns[bucket] % _WAYS] = fingerprint
            turns[bucket] += 1
    return count


class Recent:
    """The receive thread's memory of recent ticks. It keeps a repeat off the live path and out of the rings."""

    def __init__(self, capacity: int) -> None:
        self._marks = np.zeros(capacity, MARK)
        self._prints = np.full((_RECENT_BUCKETS, _WAYS), 0, np.uint64)
        self._turns = np.zeros(_RECENT_BUCKETS, np.uint8)
        self._seed = secrets.randbits(62) | 1 << 62

    def forget(self) -> None:
        self._seed += 3

    def repeats(self, ticks: Ticks) -> Bools | None:
        """Remember ticks, and flag those that were seen before. None means that all are new."""
        repeated = np.empty(len(ticks), np.bool_)
        return repeated if _mark_repeats(ticks, self._marks, self._prints, self._turns, self._seed, repeated) else None


@kernel
def _list_suspects(ticks: Ticks, marks: Records, floor_ms: int, suspects: Int64s) -> int:
    count = 0
    for i in range(len(ticks)):
        prefetch(marks, slot_ahead(ticks, i, AHEAD))
        tick = ticks[i]
        if tick["seq"] != NO_SEQ and (not _passes(marks, tick) or tick["time"] // MS <= floor_ms):
            suspects[count] = i
            count += 1
    return count


class Written:
    """A writer's marks of what it has sent to the store, which spare most ticks a look-up there."""

    def __init__(self, capacity: int) -> None:
        self._marks = np.zeros(capacity, MARK)
        # The milliseconds that batches have covered, as starts and ends in turn. A backlog lies between them.
        self._edges = [NEVER, NEVER + 1]

    def suspects(self, ticks: Ticks, floor_ns: int) -> Ticks | None:
        """Give the ticks whose twin may be stored, or None if none has a twin even among these.

        `floor_ns` is the newest time that others may have written.
        """
        found, floor_ms, times = np.empty(len(ticks), np.int64), floor_ns // MS, ticks["time"]
        suspects = None
        if count := _list_suspects(ticks, self._marks, floor_ms, found):
            ms = times[found[:count]] // MS
            suspects = ticks.take(
                found[:count][(np.searchsorted(self._edges, ms, "right") % 2 == 1) | (ms <= floor_ms)]
            )
        if len(ticks):
            self._cover(int(times.min()) // MS, int(times.max()) // MS + 1)
        return suspects

    def _cover(self, start: int, end: int) -> None:
        edges = self._edges
        first, last = bisect.bisect_left(edges, start), bisect.bisect_right(edges, end)
        edges[first:last] = [start] * (first % 2 == 0) + [end] * (last % 2 == 0)
        if len(edges) > _EDGES_MAX:
            holes = np.array(edges[1:-1]).reshape(-1, 2)
            widest = np.sort(np.argsort(holes[:, 0] // 2 - holes[:, 1] // 2)[: _EDGES_MAX // 4])
            edges[1:-1] = holes[widest].ravel().tolist()


@inline
def _twins(left: Any, right: Any) -> bool:
    same: bool = left["slot"] == right["slot"] and left["seq"] == right["seq"]
    for column in (PRICE, BID, ASK):
        same &= _bits(left["values"][column]) == _bits(right["values"][column])
    return same and left["time"] // MS == right["time"] // MS


@kernel
def _mark_firsts(ticks: Ticks, cells: Int32s, first: Bools) -> None:
    for i in range(len(ticks)):
        first[i] = True
        if ticks[i]["seq"] != NO_SEQ:
            cell = np.int64(_fingerprint(ticks[i], 0) & np.uint64(len(cells) - 1))
            while cells[cell] and not _twins(ticks[cells[cell] - 1], ticks[i]):
                cell = (cell + 1) & (len(cells) - 1)
            first[i] = cells[cell] == 0
            cells[cell] = i + 1


def firsts(earlier: Ticks, ticks: Ticks) -> Bools:
    """Flag the ticks that repeat neither one of `earlier` nor one before them. The comparison is exact."""
    both = join([earlier, ticks])
    first = np.empty(len(both), np.bool_)
    _mark_firsts(both, np.zeros(2 << len(both).bit_length(), np.int32), first)
    return first[len(earlier) :]
