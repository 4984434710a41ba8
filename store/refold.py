"""Makes a slot's candles again from its stored ticks, in order."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lanes.candle import FALLEN, MAXIMUM, ONE_SIDED, ORDERED, TOTAL_NS, Candles, blank_candles, fold, overlaid
from lanes.grid import LAST_NS, minute_of
from lanes.kernel import Int64s, Records
from lanes.newest import ASK_SIDE, BID_SIDE, TOTAL, having
from lanes.reading import Order, Query
from lanes.table import SeriesTable
from lanes.tick import LATEST, NEVER
from lanes.units import DAY, MINUTE
from store import minutes, ticks
from store.schema import Connection, scalar

_FIRST_PAGE, _PAGE_MAX = 2_000, 100_000


def _safe_start(connection: Connection, table: SeriesTable, slot: int, parts: int, from_ns: int) -> int:
    """Give the minute to start at: before a fall of the total that is still open, and after expired ticks."""
    from_ns -= from_ns % MINUTE
    while parts & 1 << TOTAL:
        before = minutes.last(connection, table, [slot], from_ns, "total is not null")
        if not len(before) or np.isnan(before["floats"][0, FALLEN]):
            break
        from_ns = int(before["start"][0])
    query = "select expired_ns from ticklane_private.series where id = %s"
    return max(from_ns, scalar(connection, query, [int(table.slots["id"][slot])]) or NEVER)


def _settled_until(
    connection: Connection, table: SeriesTable, made: Candles, parts: int, after_ns: int, until_ns: int
) -> int | None:
    """Give a minute from which the stored candles are right, if the total is back in step between two times."""
    if not parts & 1 << TOTAL:
        return until_ns if after_ns < until_ns else None
    totals = made.compress(
        (made["start"] >= after_ns) & (made["start"] < until_ns) & (made["integers"][:, TOTAL_NS] > NEVER)
    )
    totals = totals.compress(np.isnan(totals["floats"][:, FALLEN]))[-1:]
    if not len(totals):
        return None
    stored = minutes.at(connection, table, totals["slot"], totals["start"])["floats"][0]
    in_step = stored[MAXIMUM] == totals["floats"][0, MAXIMUM] and np.isnan(stored[FALLEN])
    return int(totals["start"][0]) + MINUTE if in_step else None


def refold(
    connection: Connection,
    table: SeriesTable,
    slot: int,
    parts: int,
    span: tuple[int, int],
    progress: Callable[[], None],
) -> Records | None:
    """Mend the candles of a span whose end is included, and the later ones that depend on it.

    Give the slot's state if that took it to its last tick.
    """
    from_ns, to_ns = _safe_start(connection, table, slot, parts, span[0]), span[1] - span[1] % MINUTE + MINUTE
    if from_ns >= to_ns:
        return None
    state, made = minutes.state_before(connection, table, slot, parts, from_ns), blank_candles([], [])
    query, most = Query([slot], from_ns, LAST_NS if parts & ORDERED else to_ns), _FIRST_PAGE
    # When each side of the quote is next set, which ends what the span can change.
    renewed = {side: LATEST for side in (BID_SIDE, ASK_SIDE) if parts & ONE_SIDED and parts >> side & 1}
    until_ns: int | None = None

    def candles_at(slots: Int64s, starts: Int64s) -> Candles:
        return overlaid(blank_candles(slots, starts), made, extend=False)

    while until_ns is None:
        progress()
        if len(page := ticks.page(connection, table, query, most)):
            candles, state, _ = fold(page, minute_of, lambda _: state, candles_at)  # noqa: B023
            made = overlaid(made, candles)
        if len(page) < most:
            until_ns = query.to_ns
            break
        for side, time_ns in renewed.items():
            renewed[side] = int(page["time"][having(page, side) & (page["time"] >= to_ns)].min(initial=time_ns))
        after_ns = max([to_ns, *renewed.values()])
        until_ns = _settled_until(connection, table, made, parts, after_ns, int(minute_of(page["time"][-1:])[0]))
        query, most = replace(query, after=Order.of(page[-1])), min(4 * most, _PAGE_MAX)
    gone = connection.execute(
        f"""with gone as (delete from ticklane_private.minutes
            where series = %s and point = %s and start_ns >= %s and start_ns < %s returning start_ns)
        select distinct floor(start_ns / {DAY}.0)::int8 * {DAY} from gone""",
        [*minutes.key(table, slot), from_ns, until_ns],
    )
    made = made.compress(made["start"] < until_ns)
    days_ns = np.unique([*(day_ns for (day_ns,) in gone), *(made["start"] // DAY * DAY).tolist()]).astype(np.int64)
    minutes.mark_unrolled(connection, table, np.full(len(days_ns), slot), days_ns)
    if len(made):
        minutes.save(connection, table, made)
    return state if until_ns == LAST_NS else None
