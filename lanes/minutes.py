"""The open one-minute candles of every slot, which are ahead of the stored ones."""

import threading
from typing import NamedTuple

import numpy as np

from lanes.candle import CANDLE, STATE, Candles, blank_states
from lanes.kernel import AHEAD, Bools, Int32s, Int64s, Records, brief, inline, kernel, prefetch, slot_ahead
from lanes.table import STORE_CANDLES, SeriesTable
from lanes.tick import LATEST, NEVER, Ticks, join
from lanes.units import MINUTE

# Only candles this close to the clock wait in memory, which bounds what recovery has to read.
NEAR_NS = 2 * MINUTE

# `newest` is the latest minute that this process has folded, and `revision` rises whenever an earlier one changes.
# Minutes up to `forgotten` may have changed in the store alone.
# `unsaved` gives, for each of the two cells, the time of the oldest tick that the stored candle lacks, or 0.
_SLOT = np.dtype(
    [
        ("newest", "i8"),
        ("revision", "i8"),
        ("forgotten", "i8"),
        ("unsaved", "i8", 2),
        ("held", "u1", 2),
        ("seen", "?"),
        ("carried", "?"),
    ],
    align=True,
)


@inline
def _prefetch_cell(info: Records, cells: Candles, slot: int, start_ns: int) -> None:
    prefetch(info, slot)
    prefetch(cells[:, start_ns // MINUTE % 2], slot)


@kernel
def _recall(
    slots: Int64s, starts: Int64s, info: Records, cells: Candles, floor_ns: int, candles: Candles, missing: Bools
) -> int:
    count = 0
    for i in range(len(slots)):
        _prefetch_cell(info, cells, slots[min(i + AHEAD, len(slots) - 1)], starts[i])
        slot, cell = slots[i], starts[i] // MINUTE % 2
        missing[i] = False
        if info[slot]["held"][cell] and cells[slot, cell]["start"] == starts[i]:
            candles[i] = cells[slot, cell]
        elif starts[i] <= floor_ns or (info[slot]["revision"] and starts[i] <= info[slot]["newest"]):
            missing[i], count = True, count + 1
    return count


@brief
def _keep(candles: Candles, unsaved_ns: Int64s, info: Records, cells: Candles) -> None:
    for i in range(len(candles)):
        _prefetch_cell(info, cells, candles[min(i + AHEAD, len(candles) - 1)]["slot"], candles[i]["start"])
        slot, start = candles[i]["slot"], candles[i]["start"]
        own, cell = info[slot], start // MINUTE % 2
        if not own["revision"]:
            own["revision"], own["newest"] = 1, start
        own["revision"] += start < own["newest"] or own["newest"] == NEVER
        own["newest"] = max(own["newest"], start)
        if not own["held"][cell] or cells[slot, cell]["start"] <= start:
            cells[slot, cell], own["held"][cell], own["unsaved"][cell] = candles[i], True, unsaved_ns[i]


@brief
def _keep_states(states: Records, info: Records, kept: Records) -> None:
    for i in range(len(states)):
        prefetch(kept, slot_ahead(states, i, AHEAD))
        kept[states[i]["slot"]], info[states[i]["slot"]]["seen"] = states[i], True


@kernel
def _sort_out(
    ticks: Ticks, rows: Int32s, candles: Candles, arrivals: Int64s, now_ns: int, slots: Records, info: Records,
    cells: Candles, unsaved_ns: Int64s, displaces: Bools,
) -> None:  # fmt: skip
    """Give each candle that may wait the time of its oldest unsaved tick, and the rest 0.

    Recovery tells the ticks that a candle lacks by their arrival, so one that gets a tick from the backlog cannot wait.
    """
    for row in range(len(candles)):
        _prefetch_cell(info, cells, candles[min(row + AHEAD, len(candles) - 1)]["slot"], candles[row]["start"])
        slot, start = candles[row]["slot"], candles[row]["start"]
        own, cell = info[slot], start // MINUTE % 2
        held = cells[slot, cell]["start"] if own["held"][cell] else NEVER
        displaces[row] = held < start and own["unsaved"][cell] != 0
        may_wait = held <= start and abs(start - now_ns) <= NEAR_NS and slots[slot]["stores"] != STORE_CANDLES
        unsaved_ns[row] = (own["unsaved"][cell] if held == start and own["unsaved"][cell] else LATEST) * may_wait
    for i in range(len(ticks)):
        if unsaved_ns[rows[i]]:
            in_turn = ticks[i]["arrival"] > arrivals[rows[i]]
            unsaved_ns[rows[i]] = min(unsaved_ns[rows[i]], ticks[i]["time"]) * in_turn


class Open(NamedTuple):
    """A slot's cells in order of time. From `complete_from_ns` on, no other minute exists."""

    cells: Candles
    state: Records
    revision: int
    newest_ns: int
    complete_from_ns: int


class Minutes:
    """A lane's writer changes its own slots, after a commit. Readers copy under the lock.

    A slot has two cells, for even and odd minutes. Each holds the whole of its newest such candle.
    """

    def __init__(self, capacity: int) -> None:
        self.info = np.zeros(capacity, _SLOT)
        self.cells = np.zeros((capacity, 2), CANDLE)
        self.states = np.zeros(capacity, STATE)
        self.lock = threading.Lock()

    def recall(self, candles: Candles, floor_ns: int) -> Bools | None:
        """Fill in blank candles from the cells. Flag the others that the store may have, given its newest time."""
        missing = np.empty(len(candles), np.bool_)
        slots, starts = np.array(candles["slot"]), np.array(candles["start"])
        return missing if _recall(slots, starts, self.info, self.cells, floor_ns, candles, missing) else None

    def sort_out(
        self, ticks: Ticks, rows: Int32s, candles: Candles, arrivals: Int64s, now_ns: int, table: SeriesTable
    ) -> tuple[Int64s, Bools]:
        """Decide which candles may wait to be saved, and flag those that push an unsaved one out of its cell."""
        unsaved_ns, displaces = np.empty(len(candles), np.int64), np.empty(len(candles), np.bool_)
        _sort_out(ticks, rows, candles, arrivals, now_ns, table.slots, self.info, self.cells, unsaved_ns, displaces)
        return unsaved_ns, displaces

    def keep(self, candles: Candles, unsaved_ns: Int64s, states: Records) -> None:
        with self.lock:
            _keep(candles, unsaved_ns, self.info, self.cells)
            _keep_states(states, self.info, self.states)

    def forget(self, slots: Int64s) -> None:
        """Leave these slots' candles to the store, where they have been changed."""
        with self.lock:
            self.info["held"][slots], self.info["unsaved"][slots] = False, 0
            self.info["newest"][slots] = np.where(self.info["revision"][slots], self.info["newest"][slots], NEVER)
            self.info["revision"][slots] += 1
            self.info["forgotten"][slots] = self.info["newest"][slots]

    def read(self, slot: int, floor_ns: int) -> Open:
        """Copy what is open. `floor_ns` is the newest time that earlier runs may have stored."""
        with self.lock:
            newest_ns, revision, forgotten_ns, _, held, seen, _ = self.info[slot].item()
            held = held.tolist()
            cells = self.cells[slot, 1 - held[0] : 1 + held[1]].view(np.uint8).copy().view(CANDLE)
            state = self.states[slot : slot + 1].view(np.uint8).copy().view(STATE) if seen else blank_states([slot])
        starts, newest_ns = cells["start"].tolist(), newest_ns if revision else NEVER
        complete_from_ns = max(floor_ns - floor_ns % MINUTE, forgotten_ns or NEVER, newest_ns - 2 * MINUTE) + MINUTE
        while complete_from_ns - MINUTE in starts:
            complete_from_ns -= MINUTE
        return Open(
            cells if starts == sorted(starts) else join([cells[1:], cells[:1]]),
            state,
            revision,
            newest_ns,
            complete_from_ns,
        )
