"""Keeps the stored candles in step with a writer's batches."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lanes.candle import ARRIVAL, ORDERED, Candles, blank_candles, blank_states, fold, number, total_state
from lanes.grid import LAST_NS, minute_of
from lanes.kernel import Bools, Int64s, Records
from lanes.minutes import NEAR_NS, Minutes
from lanes.table import STORE_CANDLES, SeriesTable
from lanes.tick import LATEST, NEVER, Ticks, join
from lanes.units import DAY, MINUTE, SECOND
from store import minutes
from store.refold import refold
from store.schema import Connection

# Waiting candles are saved after this long, plus some time for each, so that saving takes about a tenth of a writer.
_WAIT_NS, _WAIT_PER_CANDLE_NS = 2 * SECOND, 100_000
_SAVE_ROWS_MAX, _COPY_ROWS_MIN = 6_000, 100


@dataclass(slots=True)
class _Draft:
    """What a transaction will have changed in memory, once it commits."""

    candles: Candles
    unsaved_ns: Int64s
    states: Records
    saved_cells: Int64s
    marked: Int64s
    today: int
    unsaved_from_ns: int = LATEST
    # The candles that this batch has begun.
    are_new: Bools | None = None
    refolded: list[int] = field(default_factory=list)
    carried: dict[int, bool] = field(default_factory=dict)


class Candler:
    """Owned by one writer. Open candles wait in memory; all others are written with the ticks that change them."""

    def __init__(self, table: SeriesTable, memory: Minutes, lane: int | None, progress: Callable[[], None]) -> None:
        self.floor_ns = LAST_NS
        self._table = table
        self._memory = memory
        self._lane = lane
        self._progress = progress
        self._draft: _Draft | None = None
        self._marked_day = np.zeros(table.capacity, np.int32)
        self._unsaved_from_ns = LATEST
        self._unsaved_to_ns = NEVER
        self._saved_ns = 0

    @property
    def has_unsaved(self) -> bool:
        return self._unsaved_from_ns != LATEST

    def stage(
        self, connection: Connection, ticks: Ticks, now_ns: int, *, save: bool, at_once: bool = False
    ) -> tuple[int, int] | None:
        """Fold ticks that the transaction has written. Give the span of those whose candles it leaves unsaved.

        `save` asks for waiting candles to be saved now, and `at_once` lets none of these ticks' candles wait.
        """
        table, memory, before = self._table, self._memory, dict[str, Int64s]()

        def states_of(slots: Int64s) -> Records:
            states = self._recall_states(connection, slots)
            before["parts"] = states["parts"].copy()
            return states

        def candles_at(slots: Int64s, starts: Int64s) -> Candles:
            candles = blank_candles(slots, starts)
            if (missing := memory.recall(candles, self.floor_ns)) is not None:
                candles[missing] = minutes.at(connection, table, slots[missing], starts[missing])
            before["arrivals"] = candles["integers"][:, ARRIVAL].copy()
            return candles

        candles, states, rows = fold(ticks, minute_of, states_of, candles_at)
        clock_ns = NEVER // 2 if at_once else now_ns
        unsaved_ns, displaces = memory.sort_out(ticks, rows, candles, before["arrivals"], clock_ns, table)
        if (changed := states["parts"] != before["parts"]).any():
            minutes.save_parts(connection, table, states.compress(changed))
        late = self._out_of_order(states)
        self._settle_rivals(candles, unsaved_ns, late)
        cells = [candles["slot"][displaces] * 2 + candles["start"][displaces] // MINUTE % 2, late * 2, late * 2 + 1]
        draft = _Draft(candles, unsaved_ns, states, np.concatenate(cells), np.empty(0, np.int64), now_ns // DAY)
        draft.are_new = before["arrivals"] == NEVER
        self._plan_saving(draft, now_ns, save=save)
        self._write(connection, draft)
        for slot in late.tolist():
            times, state = ticks["time"][ticks["slot"] == slot], states["slot"] == slot
            self._refold(connection, draft, slot, state, (int(times.min()), int(times.max())))
        self._draft = draft
        return (draft.unsaved_from_ns, self._unsaved_to_ns) if draft.unsaved_from_ns != LATEST else None

    def stage_removal(self, connection: Connection, slots: Int64s, span: tuple[int, int], now_ns: int) -> None:
        """Mend the candles of ticks that the transaction has deleted."""
        cells, nothing = np.concatenate([slots * 2, slots * 2 + 1]), np.empty(0, np.int64)
        draft = _Draft(
            blank_candles([], []), nothing, self._recall_states(connection, slots), cells, nothing, now_ns // DAY
        )
        draft.unsaved_from_ns = self._unsaved_from_ns
        self._write(connection, draft)
        for slot in slots.tolist():
            draft.carried[slot] = False
            self._refold(connection, draft, slot, draft.states["slot"] == slot, span)
        self._draft = draft

    @property
    def unsaved_span(self) -> tuple[int, int] | None:
        return (self._unsaved_from_ns, self._unsaved_to_ns) if self.has_unsaved else None

    def discard(self) -> None:
        self._draft = None

    def commit(self) -> None:
        if draft := self._draft:
            memory, self._draft = self._memory, None
            memory.info["unsaved"][draft.saved_cells // 2, draft.saved_cells % 2] = 0
            memory.keep(draft.candles, draft.unsaved_ns, draft.states)
            self._marked_day[draft.marked] = draft.today
            self._unsaved_from_ns = draft.unsaved_from_ns
            if draft.refolded:
                memory.forget(np.array(draft.refolded))
            for slot, carried in draft.carried.items():
                memory.info["carried"][slot] = carried

    def distrust(self, now_ns: int) -> None:
        """Write the open candles and the parts again, after the store has lost commits."""
        own = self._own_slots()
        info = self._memory.info
        info["unsaved"][own] = np.where(info["held"][own], now_ns, 0)
        info["seen"][own], info["carried"][own], self._marked_day[own] = False, False, 0
        self._unsaved_from_ns, self._unsaved_to_ns = (
            min(self._unsaved_from_ns, now_ns),
            max(self._unsaved_to_ns, now_ns),
        )

    def let_go(self, has_moved: Bools, floor_ns: int) -> None:
        """Forget the slots that have changed hands. Whoever moved them has saved their candles."""
        own = self._own_slots()
        self._memory.forget(moved := own[has_moved[own]])
        self._memory.info["seen"][moved], self._memory.info["carried"][moved] = False, False
        self._marked_day[moved], self.floor_ns = 0, floor_ns

    def _own_slots(self) -> Int64s:
        return np.flatnonzero(self._table.slots["lane"][: len(self._table)] == self._lane)

    def _recall_states(self, connection: Connection, slots: Int64s) -> Records:
        states = self._memory.states.take(slots)
        if len(unseen := np.flatnonzero(~self._memory.info["seen"][slots])):
            new = blank_states(slots[unseen])
            parts = minutes.read_parts(connection, self._table, np.unique(self._table.slots["head"][new["slot"]]))
            new["parts"] = [parts.get(slot, 0) for slot in new["slot"].tolist()]
            self._memory.info["carried"][new["slot"]] = new["parts"] == 0
            # Without ticks to fold again, the total goes on from its last candle.
            tickless = (self._table.slots["stores"][new["slot"]] == STORE_CANDLES) & (new["parts"] & ORDERED != 0)
            if tickless.any():
                last = minutes.last(connection, self._table, new["slot"][tickless], LATEST, "total is not null")
                total_state(resumed := new.take(rows := np.flatnonzero(np.isin(new["slot"], last["slot"]))), last)
                new.put(rows, resumed)
            states.put(unseen, new)
        return states

    def _out_of_order(self, states: Records) -> Int64s:
        """List the slots whose candles depend on a state that these ticks were late for, or that is not known."""
        ordered = states["parts"] & ORDERED
        if not ordered.any():
            return np.empty(0, np.int64)
        slots: Int64s = states["slot"]
        unsure = (states["late"] & ordered != 0) | (ordered != 0) & ~self._memory.info["carried"][slots]
        return slots.compress(unsure & (self._table.slots["stores"][slots] != STORE_CANDLES))

    def _settle_rivals(self, candles: Candles, unsaved_ns: Int64s, late: Int64s) -> None:
        """Let no candle wait that would lose its cell at once, has no tick of this batch, or is to be refolded."""
        unsaved_ns[unsaved_ns == LATEST] = 0
        starts = candles["start"]
        if len(starts) and starts.max() - starts.min() > MINUTE:
            newest = np.full(len(self._table), NEVER)
            np.maximum.at(newest, candles["slot"], starts)
            unsaved_ns[starts < newest[candles["slot"]] - MINUTE] = 0
        if len(late):
            unsaved_ns[np.isin(candles["slot"], late)] = 0

    def _plan_saving(self, draft: _Draft, now_ns: int, *, save: bool) -> None:
        waiting = draft.unsaved_ns[draft.unsaved_ns != 0]
        draft.unsaved_from_ns = self._unsaved_from_ns
        if not self.has_unsaved:
            self._saved_ns, self._unsaved_to_ns = now_ns, NEVER
        elif save or now_ns - self._saved_ns > _WAIT_NS + len(self._table) // self._table.lanes * _WAIT_PER_CANDLE_NS:
            own = self._own_slots()
            times_ns = self._memory.info["unsaved"][own].ravel()
            dirty = np.flatnonzero(times_ns)
            dirty = dirty[np.argsort(times_ns[dirty], kind="stable")]
            now, later = dirty[:_SAVE_ROWS_MAX], dirty[_SAVE_ROWS_MAX:]
            draft.saved_cells = np.append(draft.saved_cells, own[now // 2] * 2 + now % 2)
            draft.unsaved_from_ns = int(times_ns[later].min(initial=LATEST))
            # A candle that is due is saved as this batch leaves it.
            draft.unsaved_ns[np.isin(draft.candles["slot"], own[now // 2])] = 0
            waiting = draft.unsaved_ns[draft.unsaved_ns != 0]
            if draft.unsaved_from_ns > self._saved_ns + _WAIT_NS:
                self._saved_ns = now_ns
        if len(waiting):
            draft.unsaved_from_ns = min(draft.unsaved_from_ns, int(waiting.min()))
            self._unsaved_to_ns = max(self._unsaved_to_ns, now_ns + NEAR_NS + MINUTE)

    def _write(self, connection: Connection, draft: _Draft) -> None:
        table, memory, cells = self._table, self._memory, draft.saved_cells
        if not len(cells) and draft.unsaved_ns.all():
            return
        cells = draft.saved_cells = np.unique(cells[memory.info["unsaved"][cells // 2, cells % 2] != 0])
        is_due = draft.unsaved_ns == 0
        both = join([draft.candles.compress(is_due), memory.cells.reshape(-1).take(cells)])
        if len(both := both.take(number(both["slot"], both["start"])[1])):
            # The batch's own candles come first, and are all different.
            are_new = np.zeros(len(both), np.bool_)
            if draft.are_new is not None and np.count_nonzero(draft.are_new & is_due) >= _COPY_ROWS_MIN:
                are_new[: np.count_nonzero(is_due)] = draft.are_new[is_due]
                minutes.save(connection, table, both.compress(are_new), are_new=True)
            if not are_new.all():
                minutes.save(connection, table, both.compress(~are_new))
            # Today is never rolled, so its mark is still there.
            is_today = both["start"] // DAY == draft.today
            if len(new := both.compress(~is_today | (self._marked_day[both["slot"]] != draft.today))):
                minutes.mark_unrolled(connection, table, new["slot"], new["start"])
            draft.marked = both["slot"][is_today]

    def _refold(self, connection: Connection, draft: _Draft, slot: int, row: Bools, span: tuple[int, int]) -> None:
        state = refold(connection, self._table, slot, int(draft.states["parts"][row][0]), span, self._progress)
        draft.refolded.append(slot)
        if state is not None:
            draft.states[row], draft.carried[slot] = state, True
