"""Reads stored ticks."""

from typing import Any, NamedTuple

import numpy as np
import orjson

from lanes.candle import ONE_SIDED
from lanes.kernel import Int64s
from lanes.newest import ASK_SIDE, BID_SIDE, PART_COLUMNS, TOTAL, TRADE
from lanes.reading import Order, Query
from lanes.table import NO_SLOT, SeriesTable
from lanes.tick import BUY, NEVER, NO_SIDE, SELL, VALUES, Ticks, blank_ticks, in_order, join
from lanes.units import DAY
from store.arrays import aggregates, array, unpack, unpack_times
from store.schema import Connection, timestamp

_COLUMNS = ("time", "nanos", "arrival", "seq", "buy", *VALUES)
_OWN = ", ".join(f"t.{column}" for column in _COLUMNS)
_HAS = {
    TRADE: "t.price is not null",
    BID_SIDE: "(t.bid is not null or t.bid_size = 0)",
    ASK_SIDE: "(t.ask is not null or t.ask_size = 0)",
    TOTAL: "t.total_volume is not null",
}
_KINDS = {None: "true", "trades": _HAS[TRADE], "quotes": f"({_HAS[BID_SIDE]} or {_HAS[ASK_SIDE]})"}
_TIME_NS = "ticklane_private.to_ns(t.time, t.nanos)"


def fetch(connection: Connection, rows: str, parameters: Any, *, parts: int = -1) -> Ticks:
    """Run a query that gives `slot` and `t`'s own columns. Values outside the `parts` expected are only looked for."""
    wanted = [column for part, columns in PART_COLUMNS.items() if parts >> part & 1 for column in columns]
    others = [name for column, name in enumerate(VALUES) if column not in wanted]
    select = aggregates("slot", *_COLUMNS[: -len(VALUES)], *(VALUES[column] for column in wanted))
    query = (
        f"select count(coalesce({', '.join([*others, 'null'])})), {select} from ({rows.replace('t.*', _OWN)}) as found"
    )
    unexpected, slots, times, nanos, arrivals, seqs, buys, *values = connection.execute(
        query, parameters, binary=True
    ).fetchall()[0]
    if unexpected:
        return fetch(connection, rows, parameters)
    ticks = blank_ticks(len(found := unpack(slots)))
    ticks["slot"], ticks["arrival"], ticks["seq"] = np.maximum(found, NO_SLOT), unpack(arrivals), unpack(seqs)
    ticks["time"], buys = unpack_times(times) + np.maximum(unpack(nanos), 0), unpack(buys)
    ticks["side"] = np.where(buys == NEVER, NO_SIDE, np.where(buys, BUY, SELL))
    for column, data in zip(wanted, values, strict=True):
        ticks["values"][:, column] = unpack(data, floats=True)
    return ticks


def names(table: SeriesTable, slots: Any) -> list[Any]:
    """Give the three arrays that name slots in SQL: their numbers, their series' ids, and their points or ''."""
    return [array(slots), array(table.slots["id"][slots]), [table.names[slot].point or "" for slot in slots]]


NAMED = "unnest(%s, %s, %s::text[]) as n (slot, series, point)"


def page(connection: Connection, table: SeriesTable, query: Query, most: int) -> Ticks:
    """Give the first `most` ticks of a query in order, and any more that tie with the last in time."""
    points = {table.names[slot].point or "": slot for slot in query.slots}
    parameters = {
        "series": int(table.slots["id"][query.slots[0]]),
        "slots": orjson.dumps(points).decode(),
        "slot": query.slots[0],
        "point": next(iter(points)),
        "from": timestamp(max(query.from_ns, query.after.time)),
        "to": timestamp(query.to_ns - 1),
        "to_ns": query.to_ns,
        "most": most,
        **max(query.after, Order(query.from_ns, NEVER, NEVER))._asdict(),
    }
    slot = "%(slot)s::int8" if len(points) == 1 else "(%(slots)s::jsonb ->> coalesce(t.point, ''))::int8"
    own = "coalesce(t.point, '') = %(point)s" if len(points) == 1 else "%(slots)s::jsonb ? coalesce(t.point, '')"
    # Only the two edge microseconds need the exact, slower comparison.
    rows = f"""select {slot} as slot, t.* from ticklane_private.ticks t
        where t.series = %(series)s and t.time between %(from)s and %(to)s and {own} and {_KINDS[query.kind]}
            and (t.time < %(to)s or {_TIME_NS} < %(to_ns)s)
            and (t.time > %(from)s
                or ({_TIME_NS}, coalesce(t.seq, {NEVER + 1} - 1), t.arrival) > (%(time)s, %(seq)s, %(arrival)s))
        order by t.time fetch first (%(most)s) rows with ties"""
    return in_order(fetch(connection, rows, parameters, parts=query.parts))


class Removed(NamedTuple):
    count: int  # type: ignore[assignment]
    slots: Int64s
    span: tuple[int, int]


def remove(connection: Connection, table: SeriesTable, slots: Int64s, from_ns: int, to_ns: int) -> Removed:
    """Delete a span of some slots of one series."""
    points = {table.names[slot].point or "": slot for slot in slots.tolist()}
    rows = connection.execute(
        f"""with gone as (
            delete from ticklane_private.ticks t
            where t.series = %s and coalesce(t.point, '') = any(%s) and t.time between %s and %s
                and {_TIME_NS} between %s and %s
            returning coalesce(t.point, '') as point, {_TIME_NS} as time_ns)
        select point, count(*), min(time_ns), max(time_ns) from gone group by point""",
        [int(table.slots["id"][slots[0]]), list(points), timestamp(from_ns), timestamp(to_ns), from_ns, to_ns - 1],
    ).fetchall()
    span = min((row[2] for row in rows), default=0), max((row[3] for row in rows), default=0)
    return Removed(sum(row[1] for row in rows), np.array([points[row[0]] for row in rows], np.int64), span)


def between(connection: Connection, table: SeriesTable, slots: Int64s, from_ns: int, to_ns: int) -> Ticks:
    """Give the ticks of many slots, in whole microseconds and in no order."""
    rows = f"""select n.slot, t.* from {NAMED} join (
            select * from unnest(%s) as s (id) cross join lateral (
                select * from ticklane_private.ticks where series = s.id and time between %s and %s offset 0) as own
        ) t on (t.series, coalesce(t.point, '')) = (n.series, n.point)"""
    identities = array(np.unique(table.slots["id"][slots]))
    return fetch(connection, rows, [*names(table, slots), identities, timestamp(from_ns), timestamp(to_ns)])


def newest(connection: Connection, table: SeriesTable, slots: Int64s, parts: Int64s, from_ns: int, at_ns: int) -> Ticks:
    """Give, in order, ticks that hold the newest of each of these parts of each slot, up to a time."""
    found = [blank_ticks(0)]
    # Most are in the last chunk or two, and a query plans for every chunk in its span.
    recent_ns = max(at_ns - at_ns % DAY - DAY, from_ns)
    for part, has in _HAS.items():
        wanted = slots[(parts & ~ONE_SIDED) >> part & 1 == 1]
        for first_ns, last_ns in ((recent_ns, at_ns), (from_ns, recent_ns - 1)):
            if len(wanted) and first_ns <= last_ns:
                rows = f"""select n.slot, t.* from {NAMED} cross join lateral (
                    select * from ticklane_private.ticks t
                    where t.series = n.series and coalesce(t.point, '') = n.point and {has}
                        and t.time between %s and %s and {_TIME_NS} between %s and %s
                    order by t.time desc fetch first 1 row with ties) t"""
                span = [timestamp(first_ns), timestamp(last_ns), first_ns, last_ns]
                found.append(fetch(connection, rows, [*names(table, wanted), *span]))
                wanted = np.setdiff1d(wanted, found[-1]["slot"])
    return in_order(join(found))
