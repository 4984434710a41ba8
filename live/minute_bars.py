"""Candles of a minute or longer: stored ones, the writer's open ones and the pending ticks, joined."""

import bisect
import functools
import threading
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from lanes.bars import BAR, IMPORTED, Bars, roll, to_bars
from lanes.candle import ARRIVAL, Candles, blank_candles, fold, fold_into_last, overlaid
from lanes.duplicates import firsts
from lanes.grid import Grid, Interval, minute_of
from lanes.kernel import Int64s
from lanes.minutes import Open
from lanes.reading import Query
from lanes.session import Session
from lanes.tick import LATEST, NEVER, NO_SEQ, Ticks, join
from lanes.units import MINUTE, MS
from live.plant import Plant

_CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 500
_TWINS_MAX = 100_000
_HOLES_MAX = 3
_NO_BARS: Bars = np.empty(0, BAR)


class _Closed(NamedTuple):
    """The candles of the minutes in a span. They hold for as long as the slot's revision does."""

    revision: int
    from_ns: int
    until_ns: int
    bars: Bars


class MinuteBars:
    """Used by the event loop and the readers' threads. Closed candles of the series being watched are cached."""

    def __init__(self, plant: Plant) -> None:
        self._plant = plant
        self._cache: OrderedDict[tuple[int, int, Grid], _Closed] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def read(self, head: int, slot: int, kind: int, grid: Grid, from_ns: int, to_ns: int) -> Bars:
        """Give the grid's candles over the minutes of a span. Some earlier and later ones may come too."""
        # Ticks move from the ring to the cells to the store, so those are read in that order.
        pending = self._plant.pending([head])
        changes = self._plant.engine.backfills.changes(head)
        memory = self._plant.engine.minutes.read(slot, floor_ns := self._plant.floor_ns(head))
        memory = memory._replace(revision=memory.revision + changes) if changes else memory
        if len(pending) and fold_into_last(pending, memory.cells, memory.state, memory.newest_ns, floor_ns):
            pending = pending[:0]
        elif len(pending):
            times = pending["time"]
            pending = pending.compress((pending["slot"] == slot) & (times >= from_ns) & (times < to_ns))
        key, closed_ns = (slot, kind, grid), min(memory.newest_ns if memory.newest_ns != NEVER else LATEST, to_ns)
        with self._lock:
            if closed := self._cache.get(key):
                self._cache.move_to_end(key)
        is_cached = (
            closed is not None and closed.revision == memory.revision and closed.from_ns <= from_ns <= closed.until_ns
        )
        if not closed or not is_cached:
            closed = _Closed(memory.revision, from_ns, from_ns, _NO_BARS)
        if len(pending) and pending["time"].min() < max(closed_ns, closed.until_ns):
            return self._extended(_NO_BARS, self._span(slot, kind, grid, from_ns, to_ns, memory, pending), grid)
        if closed.until_ns < closed_ns:
            more = self._span(slot, kind, grid, closed.until_ns, closed_ns, memory, pending[:0])
            closed = closed._replace(until_ns=closed_ns, bars=self._extended(closed.bars, more, grid))
            if (is_cached or to_ns >= memory.newest_ns) and closed.bars.nbytes < _CACHE_BYTES // 16:
                self._remember(key, closed)
        if closed.until_ns >= to_ns:
            return closed.bars
        return self._extended(closed.bars, self._span(slot, kind, grid, closed.until_ns, to_ns, memory, pending), grid)

    def _extended(self, bars: Bars, more: Bars, grid: Grid) -> Bars:
        if not len(more):
            return bars
        seam = join([bars[-1:], more])
        return join([bars[:-1], roll(seam, grid.starts(seam["time"]))])

    def _span(self, slot: int, kind: int, grid: Grid, from_ns: int, to_ns: int, memory: Open, pending: Ticks) -> Bars:
        """Give a span's bars, none longer than the grid's."""
        fresh = self._with_pending(memory, pending) if len(pending) else memory.cells
        starts = fresh["start"].tolist()
        fresh = fresh[bisect.bisect_left(starts, from_ns) : bisect.bisect_left(starts, to_ns)]
        bars, stored_until_ns = to_bars(fresh, kind), min(to_ns, memory.complete_from_ns)
        if from_ns >= stored_until_ns:
            return bars
        # Among many fresh minutes, the stored ones are read singly and told apart. Around a few, each hole is read.
        plant, starts = self._plant, fresh["start"]
        plant.learn([int(plant.engine.table.slots["head"][slot])])
        stored = functools.partial(
            plant.archive.bars, slot, kind, has_imported=bool(plant.parts(slot) & IMPORTED << kind)
        )
        edges = [from_ns, *np.ravel([starts, starts + MINUTE], "F").tolist(), stored_until_ns]
        parts = [bars]
        if len(starts) > _HOLES_MAX:
            singly = Grid(Session(grid.session.zone), Interval(1, "m"))
            among = stored(singly, edges[1], max(min(edges[-2], stored_until_ns), edges[1]))
            parts.append(among.compress(~np.isin(among["time"], starts)))
            del edges[2:-2]
        for start_ns, end_ns in zip(edges[::2], edges[1::2], strict=True):
            if start_ns < min(end_ns, stored_until_ns):
                parts.append(stored(grid, start_ns, min(end_ns, stored_until_ns)))
        bars = join(parts)
        return bars.take(np.argsort(bars["time"]))

    def _with_pending(self, memory: Open, pending: Ticks) -> Candles:
        """Add the pending ticks that arrived after the last one in their candle."""
        starts, which = np.unique(minute_of(pending["time"]), return_inverse=True)
        known = blank_candles(pending["slot"][0], starts)
        if (stored := (starts < memory.complete_from_ns) & ~np.isin(starts, memory.cells["start"])).any():
            known[stored] = self._plant.archive.minutes(known["slot"][stored], starts[stored])
        known = overlaid(known, memory.cells, extend=False)

        def candles_at(slots: Int64s, wanted: Int64s) -> Candles:
            return overlaid(blank_candles(slots, wanted), join([known, memory.cells]), extend=False)

        new = pending.compress(pending["arrival"] > known["integers"][which, ARRIVAL])
        # A feed that replays after a restart repeats ticks that only the store knows.
        suspects = new.compress((new["seq"] != NO_SEQ) & (new["time"] <= self._plant.floor_ns(None)))
        earlier = new[:0]
        if len(suspects):
            span = int(suspects["time"].min()) - MS, int(suspects["time"].max()) + MS
            earlier = self._plant.archive.page(Query([int(new["slot"][0])], *span), _TWINS_MAX)
        new = new.compress(firsts(earlier, new))
        return overlaid(
            memory.cells, fold(new, minute_of, lambda _: memory.state.copy()[: len(new)], candles_at).candles
        )

    def _remember(self, key: tuple[int, int, Grid], closed: _Closed) -> None:
        with self._lock:
            if old := self._cache.pop(key, None):
                self._cached_bytes -= old.bars.nbytes + _ENTRY_BYTES
            self._cache[key] = closed
            self._cached_bytes += closed.bars.nbytes + _ENTRY_BYTES
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1].bars.nbytes + _ENTRY_BYTES
