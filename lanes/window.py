"""The newest values and a recent run of ticks of every series, within one memory budget."""

import threading

import numpy as np

from lanes.kernel import AHEAD, Int64s, Records, brief, inline, kernel, prefetch, slot_ahead, step
from lanes.newest import NEWEST, forget_parts, merge
from lanes.table import NO_SLOT, SeriesTable
from lanes.tick import TICK, Ticks
from lanes.units import SECOND

_BLOCK_TICKS = 16
# A series that was read within this time keeps its ticks while any other can give some up.
_FAVOUR_NS = 300 * SECOND
_FAVOUR_LOOKS_MAX = 64

# A series' ticks lie in a list of blocks, oldest first. Links hold a number plus one. Every tick of the series
# from `since` on is there; `trimmed` tells whether `since` is set.
_RUN = np.dtype(
    [*[(n, "i8") for n in ("since", "read", "taken")], *[(n, "i4") for n in ("first", "last", "count", "trimmed")]]
)
_BLOCK = np.dtype([("newest", "i8"), ("next", "i4"), ("owner", "i4")])


@inline
def _exclude(run: Records, time_ns: int) -> None:
    run["since"], run["trimmed"] = max(run["since"], time_ns + 1) if run["trimmed"] else time_ns + 1, 1


@inline
def _pop_block(run: Records, blocks: Records) -> int:
    block: int = run["first"] - 1
    _exclude(run, blocks[block]["newest"])
    run["first"], run["count"] = blocks[block]["next"], max(run["count"] - _BLOCK_TICKS, 0)
    return block


@step
def _free_block(runs: Records, blocks: Records, hand: Int64s, now_ns: int) -> int:
    """Give an unused block, or else the oldest of the next series on the clock that is not being read."""
    for look in range(_FAVOUR_LOOKS_MAX + 1):
        block, hand[0] = hand[0], hand[0] + 1 if hand[0] + 1 < len(blocks) else 0
        prefetch(runs, blocks[min(block + AHEAD, len(blocks) - 1)]["owner"] - 1)
        if not blocks[block]["owner"]:
            return block  # type: ignore[no-any-return]
        owner = runs[blocks[block]["owner"] - 1]
        if owner["read"] < now_ns - _FAVOUR_NS or look == _FAVOUR_LOOKS_MAX:
            break
    return _pop_block(owner, blocks)


@kernel
def _add(
    ticks: Ticks,
    now_ns: int,
    slots: Records,
    newest: Records,
    runs: Records,
    blocks: Records,
    pool: Ticks,
    hand: Int64s,
) -> None:
    for i in range(len(ticks)):
        prefetch(runs, slot_ahead(ticks, i, 2 * AHEAD))
        prefetch(newest, slot_ahead(ticks, i, AHEAD))
        coming = runs[slot_ahead(ticks, i, AHEAD)]
        prefetch(pool, (coming["last"] - 1) * _BLOCK_TICKS + coming["count"] % _BLOCK_TICKS)
        prefetch(blocks, coming["last"] - 1)
        tick = ticks[i]
        head = slots[tick["slot"]]["head"]
        run, most = runs[head], slots[head]["window_ticks"]
        merge(newest[tick["slot"]], tick)
        run["taken"] += 1
        if not most or tick["time"] < now_ns - slots[head]["window"]:
            _exclude(run, tick["time"])
            continue
        if run["count"] % _BLOCK_TICKS == 0:
            full = run["count"] >= most + _BLOCK_TICKS
            block = _pop_block(run, blocks) if full else _free_block(runs, blocks, hand, now_ns)
            prefetch(pool, (hand[0] + AHEAD) * _BLOCK_TICKS)
            blocks[block]["newest"], blocks[block]["next"], blocks[block]["owner"] = tick["time"], 0, head + 1
            if run["first"]:
                blocks[run["last"] - 1]["next"] = block + 1
            else:
                run["first"] = block + 1
            run["last"] = block + 1
        last = run["last"] - 1
        pool[last * _BLOCK_TICKS + run["count"] % _BLOCK_TICKS] = tick
        blocks[last]["newest"] = max(blocks[last]["newest"], tick["time"])
        run["count"] += 1


@brief
def _copy(head: int, runs: Records, blocks: Records, pool: Ticks, ticks: Ticks) -> None:
    link = runs[head]["first"]
    for i in range(len(ticks)):
        ticks[i] = pool[(link - 1) * _BLOCK_TICKS + i % _BLOCK_TICKS]
        if i % _BLOCK_TICKS == _BLOCK_TICKS - 1:
            link = blocks[link - 1]["next"]


class Window:
    """The receive thread adds. Readers copy under the lock, which takes them microseconds."""

    def __init__(self, table: SeriesTable, *, budget_bytes: int) -> None:
        count = max(budget_bytes // (_BLOCK_TICKS * TICK.itemsize), 1)
        self._table = table
        self._newest = np.zeros(table.capacity, NEWEST)
        self._runs = np.zeros(table.capacity, _RUN)
        self._blocks = np.zeros(count, _BLOCK)
        self._pool: Ticks = np.full(count * _BLOCK_TICKS * TICK.itemsize, 0, np.uint8).view(TICK)
        self._hand = np.zeros(1, np.int64)
        self._lock = threading.Lock()

    def add(self, ticks: Ticks, now_ns: int) -> None:
        with self._lock:
            _add(ticks, now_ns, self._table.slots, self._newest, self._runs, self._blocks, self._pool, self._hand)

    def newest(self, slots: Int64s) -> Records:
        """Give the newest values of those slots that have ticked, too old to go live or not."""
        with self._lock:
            found = self._newest.take(slots)
        return found.compress(found["known"] != 0)

    def parts(self, slot: int) -> int:
        return int(self._newest["known"][slot])

    def taken(self, head: int) -> int:
        """Give a count that rises with every change to a series."""
        return int(self._runs["taken"][head])

    def all_taken(self) -> Int64s:
        return np.array(self._runs["taken"][: len(self._table)])

    def since_ns(self, head: int, now_ns: int) -> int:
        """Give the time from which the window has every tick that this process has taken for a series."""
        since_ns, *_, trimmed = self._runs[head].item()
        oldest_ns = now_ns - int(self._table.slots["window"][head])
        return max(int(since_ns), oldest_ns) if trimmed else oldest_ns

    def read(self, head: int, now_ns: int) -> tuple[Ticks, int]:
        """Give a series' ticks in order of arrival, and the time from which they are complete."""
        with self._lock:
            self._runs["read"][head] = now_ns
            ticks = np.empty(int(self._runs["count"][head]), TICK)
            _copy(head, self._runs, self._blocks, self._pool, ticks)
            return ticks, self.since_ns(head, now_ns)

    def forget(self, head: int, slots: Int64s, from_ns: int, to_ns: int) -> None:
        """Leave a span of a series to the store, where ticks have been deleted. Newest values in it go too."""
        with self._lock:
            run = self._runs[head]
            run["since"], run["trimmed"] = max(run["since"], to_ns) if run["trimmed"] else to_ns, 1
            run["taken"] += 1
            forget_parts(self._newest, slots, from_ns, to_ns)
            for block in np.flatnonzero(self._blocks["owner"] == head + 1).tolist():
                ticks = self._pool[block * _BLOCK_TICKS :][:_BLOCK_TICKS]
                ticks["slot"][(ticks["time"] >= from_ns) & (ticks["time"] < to_ns)] = NO_SLOT
