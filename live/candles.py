"""`candles`, of any interval and kind."""

import bisect
import functools
from typing import Any, NamedTuple

import numpy as np

from lanes.bars import IMPORTED, Bars, roll, to_bars
from lanes.candle import MIDS, ONE_SIDED, ORDERED, QUOTED, TRADES, Candles, blank_candles, blank_states, fold, overlaid
from lanes.grid import FIRST_NS, LAST_NS, Grid, Interval, minute_of
from lanes.kernel import Int64s
from lanes.loading import Kind
from lanes.newest import ASK_SIDE, BID_SIDE, TOTAL, TRADE, having
from lanes.notes import Gap
from lanes.reading import ArchiveError, Query
from lanes.session import Session, zone_named
from lanes.table import STORE_NONE
from lanes.tick import ASK, BID, NEVER, PRICE, Ticks, join
from lanes.units import DAY, MINUTE
from live import asking
from live.asking import Of, ReadError, bad
from live.history import Reader
from live.minute_bars import MinuteBars
from live.plant import Plant, gap_fields

COLUMNS = ("time", "open", "high", "low", "close", "volume", "count")
_ALL_ROWS_MAX = 2_000_000


class Chart(NamedTuple):
    """Which candles of which slot."""

    head: int
    slot: int
    of: Of
    grid: Grid

    @property
    def kind(self) -> Kind:
        return "trades" if self.of == "trade" else "quotes"


@functools.lru_cache(maxsize=256)
def _interval(text: str) -> Interval:
    try:
        return Interval.parse(text)
    except ValueError as error:
        raise bad("interval", error) from None


def _one_side(ticks: Ticks, column: int) -> Ticks:
    """Make one side's prices look like trades without a size."""
    prices = ticks["values"][:, column].copy()
    ticks = ticks.copy()
    ticks["values"] = np.nan
    ticks["values"][:, PRICE] = prices
    return ticks


class CandleReads:
    """Used by the event loop and the readers' threads."""

    def __init__(self, plant: Plant) -> None:
        self._plant = plant
        self._minutes = MinuteBars(plant)

    def candles(self, asked: asking.Candles) -> dict[str, Any]:
        plant = self._plant
        _interval(asked.interval)
        heads, (from_ns, to_ns) = (
            self.heads(asked.series, asked.match, asked.point, asking.CANDLE_MATCHES_MAX),
            plant.span_of(asked),
        )
        limit, replies, rows = asked.limit or (asking.CANDLES if asked.from_ is None else None), [], 0
        for head in heads:
            chart = self.chart(head, asked)
            bars, gaps = self.newest(chart, from_ns, to_ns, limit) if limit else self.read(chart, from_ns, to_ns)
            if len(bars) > asking.CANDLES_MAX or (rows := rows + len(bars)) > _ALL_ROWS_MAX:
                raise _too_many()
            replies.append(
                {"series": plant.name(head), **{name: bars[name].copy() for name in COLUMNS}, "gaps": gap_fields(gaps)}
            )
        if asked.match is None:
            del replies[0]["series"]
        return replies[0] if asked.match is None else {"series": replies}

    def heads(self, series: str | None, match: str | None, point: str | None, most: int) -> list[int]:
        """Give the one series, or those that match and have the point, or have values without one."""
        plant = self._plant
        heads = plant.heads(series, match, most)
        if match is None:
            return heads
        plant.learn(heads)
        return [head for head in heads if (point in plant.engine.table.points_of(head) if point else plant.parts(head))]

    def revision(self, head: int, point: str | None) -> int:
        """Give a count that rises when a closed candle changes."""
        engine = self._plant.engine
        slot = engine.table.points_of(head).get(point or "", head)
        return int(engine.minutes.info["revision"][slot]) + engine.backfills.changes(head)

    def chart(self, head: int, asked: asking.Candles) -> Chart:
        plant = self._plant
        slot = plant.slot(head, asked.point)
        if not plant.parts(slot) & 1 << TRADE:
            try:
                plant.learn([head])
            except ArchiveError:
                if not plant.parts(slot):
                    raise
        parts = plant.parts(slot)
        if not parts and slot == head and (points := plant.engine.table.points_of(head)):
            raise bad("point", f"{plant.name(head)} is a curve, so name one, such as {next(iter(points))}")
        try:
            session = Session(zone_named(asked.tz)) if asked.tz else plant.class_of(head).session
        except ValueError as error:
            raise bad("tz", error) from None
        has_trades = parts & 1 << TRADE or (parts & IMPORTED << TRADES and not parts & QUOTED)
        return Chart(
            head, slot, asked.of or ("trade" if has_trades else "mid"), Grid(session, _interval(asked.interval))
        )

    def newest(self, chart: Chart, from_ns: int, to_ns: int, count: int) -> tuple[Bars, list[Gap]]:
        """Give the last `count` candles of a span, looking further and further back."""
        slots, now_ns, length_ns = self._plant.engine.table.slots, self._plant.clock(), chart.grid.interval.length_ns
        newest_ns = max(int(slots["last"][chart.head]), self._plant.floor_ns(chart.head))
        end_ns, reach_ns = min(to_ns, max(min(newest_ns, now_ns + DAY), FIRST_NS) + 1), (count + 1) * length_ns
        while True:
            start_ns = max(end_ns - reach_ns, from_ns)
            bars, gaps = self.read(chart, start_ns, to_ns)
            if len(bars) >= count or start_ns == from_ns or start_ns <= self._first_ns(chart.head) - length_ns:
                bars = bars[-count:]
                return bars, [gap for gap in gaps if len(bars) < count or gap.to_ns > bars["time"][0]]
            earlier_ns = (
                self._before_hole(chart, start_ns) if length_ns < MINUTE and reach_ns > 10 * MINUTE else start_ns
            )
            if earlier_ns < start_ns:
                # Short candles come from ticks, so a weekend is stepped over and not outgrown.
                older, older_gaps = self.newest(chart, from_ns, max(earlier_ns, from_ns), count - len(bars))
                holes = self._plant.recorded_gaps(chart.head, earlier_ns, start_ns, chart.kind)
                return join([older, bars]), list(dict.fromkeys([*older_gaps, *holes, *gaps]))
            reach_ns *= 4

    def read(self, chart: Chart, from_ns: int, to_ns: int) -> tuple[Bars, list[Gap]]:
        """Give the candles that start in a span, each of them whole."""
        plant, (head, slot, of, grid) = self._plant, chart
        now_ns, step_ns = plant.clock(), grid.interval.step_ns
        # No tick is more than a day ahead.
        end_ns = LAST_NS if to_ns > now_ns + 2 * DAY else grid.ceiling(to_ns)
        stored = (
            of in ("trade", "mid") and step_ns % MINUTE == 0 and plant.engine.table.slots["stores"][head] != STORE_NONE
        )
        if stored and (not plant.covers(head, from_ns) or (self._is_ordered(chart) and not plant.store_problem())):
            gaps = plant.backlog_gaps(head, from_ns, end_ns)
            bars = self._minutes.read(head, slot, MIDS if of == "mid" else TRADES, grid, from_ns, end_ns)
            gaps = gaps or plant.backlog_gaps(head, from_ns, end_ns)
            gaps += plant.recorded_gaps(head, from_ns, end_ns, chart.kind)
        else:
            bars, gaps = self._from_ticks(chart, from_ns, end_ns)
        bars = bars[bisect.bisect_left(times := bars["time"], from_ns) : bisect.bisect_left(times, to_ns)]
        return bars if np.count_nonzero(bars["count"]) == len(bars) else bars.compress(bars["count"] > 0), gaps

    def _before_hole(self, chart: Chart, time_ns: int) -> int:
        """Give the end of the last stored minute before a time."""
        last = self._plant.archive.last_candles(np.array([chart.slot]), time_ns)
        return int(last["start"][0]) + MINUTE if len(last) else time_ns

    def _is_ordered(self, chart: Chart) -> int:
        """Tell whether these candles depend on ticks before their own."""
        return self._plant.parts(chart.slot) & {"trade": 1 << TOTAL, "mid": ONE_SIDED}.get(chart.of, 0)

    def _first_ns(self, head: int) -> int:
        plant = self._plant
        in_memory = int(plant.engine.table.slots["first"][head])
        return min(in_memory, plant.stored_first_ns(head))

    def _from_ticks(self, chart: Chart, from_ns: int, to_ns: int) -> tuple[Bars, list[Gap]]:
        plant, (head, slot, of, grid) = self._plant, chart
        reader, state = Reader(plant, head, plant.engine.table.names[slot].point), blank_states([slot])
        # Longer candles are made of minutes, as stored ones are.
        start_of = minute_of if grid.interval.step_ns % MINUTE == 0 else grid.starts
        if parts := self._is_ordered(chart):
            state, from_ns = self._state_near(chart, parts, from_ns)
        candles = blank_candles([], [])

        def candles_at(slots: Int64s, starts: Int64s) -> Candles:
            return overlaid(blank_candles(slots, starts), candles, extend=False)

        for page in reader.scan(Query([], from_ns, to_ns, None if of == "trade" else "quotes")):
            if len(page := page.compress(page["slot"] == slot)):
                page = _one_side(page, BID if of == "bid" else ASK) if of in ("bid", "ask") else page
                more, state, _ = fold(page, start_of, lambda _: state, candles_at)  # noqa: B023
                candles = overlaid(candles, more)
                if len(candles) > _ALL_ROWS_MAX // 4:
                    raise _too_many()
        bars = to_bars(candles.compress(candles["start"] != NEVER), MIDS if of == "mid" else TRADES)
        return roll(bars, grid.starts(bars["time"])), reader.gaps(from_ns, to_ns, chart.kind)

    def _state_near(self, chart: Chart, parts: int, from_ns: int) -> tuple[Any, int]:
        """Give a state to carry into a span, and the time to read from with it."""
        plant = self._plant
        if plant.store_problem() and plant.covers(chart.head, from_ns):
            # With the store away, the window's earlier ticks give the state, if it has each part that matters.
            ticks, since_ns = plant.window(chart.head)
            lead = ticks.compress(
                (ticks["slot"] == chart.slot) & (ticks["time"] >= since_ns) & (ticks["time"] < from_ns)
            )
            if all(having(lead, part).any() for part in ((TOTAL,) if chart.of == "trade" else (BID_SIDE, ASK_SIDE))):
                return blank_states([chart.slot]), since_ns
        if self._first_ns(chart.head) >= from_ns:
            return blank_states([chart.slot]), from_ns
        if plant.engine.table.slots["stores"][chart.head] == STORE_NONE:
            return blank_states([chart.slot]), min(plant.window(chart.head)[1], from_ns)
        # The open minutes may not be saved yet, so the state comes from before them.
        cells = plant.engine.minutes.read(chart.slot, plant.floor_ns(chart.head)).cells
        from_ns = min([from_ns, *(start for start in cells["start"].tolist() if start > plant.clock() - 5 * MINUTE)])
        return plant.archive.state_before(chart.slot, parts & ORDERED, from_ns), from_ns


def _too_many() -> ReadError:
    return ReadError(413, "too_large", "from: that is too many candles. Shorten the span, or lengthen the interval.")
