"""Reads stored ticks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson

from lanes.candle import ONE_SIDED
from lanes.kernel import Int64s
from lanes.newest import ASK_SIDE, BID_SIDE, PART_COLUMNS, TOTAL, TRADE
from lanes.reading import Order, Query
from lanes.table import NO_SLOT, SeriesTable
from lanes.tick import BUY, LATEST, NEVER, NO_SIDE, SELL, VALUES, Ticks, blank_ticks, in_order, join
from lanes.units import DAY
from store.arrays import aggregates, array, unpack, unpack_times
from store.schema import Connection, scalar, timestamp
from store.tick_stores import or_clickhouse

_COLUMNS = ("time", "nanos", "arrival", "seq", "buy", *VALUES)
_OWN = ", ".join(f"t.{column}" for column in _COLUMNS)
_HAS = {
    TRADE: "t.price is not null",
    BID_SIDE: "(t.bid is not null or t.bid_size = 0)",
    ASK_SIDE: "(t.ask is not null or t.ask_size = 0)",
    TOTAL: "t.total_volume is not null",
}
KINDS = {None: "true", "trades": f"({_HAS[TRADE]})", "quotes": f"({_HAS[BID_SIDE]} or {_HAS[ASK_SIDE]})"}
TIME_NS = "ticklane_private.to_ns(t.time, t.nanos)"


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


@or_clickhouse
def page(connection: Connection, table: SeriesTable, query: Query, most: int) -> Ticks:
    """Give the first `most` ticks of a query in order, and any more that tie with the last in time."""
    points = {table.names[slot].point or "": slot for slot in query.slots}
    parameters = {
        "series": int(table.slots["id"][query.slots[0]]),
        "slots": orjson.dumps(points).decode(),
        "slot": query.slots[0],
        "points": list(filter(None, points)),
        "from": timestamp(max(query.from_ns, query.after.time)),
        "to": timestamp(query.to_ns - 1),
        "to_ns": query.to_ns,
        "most": most,
        **max(query.after, Order(query.from_ns, NEVER, NEVER))._asdict(),
    }
    slot = "%(slot)s::int8" if len(points) == 1 else "(%(slots)s::jsonb ->> coalesce(t.point, ''))::int8"
    # The planner has statistics for this spelling. With a guess, it may sort all the ticks that follow the page.
    own = f"({'t.point is null or ' * ('' in points)}t.point = any(%(points)s::text[]))"
    # Only the two edge microseconds need the exact, slower comparison.
    rows = f"""select {slot} as slot, t.* from ticklane_private.ticks t
        where t.series = %(series)s and t.time between %(from)s and %(to)s and {own} and {KINDS[query.kind]}
            and (t.time < %(to)s or {TIME_NS} < %(to_ns)s)
            and (t.time > %(from)s
                or ({TIME_NS}, coalesce(t.seq, {NEVER + 1} - 1), t.arrival) > (%(time)s, %(seq)s, %(arrival)s))
        order by t.time fetch first (%(most)s) rows with ties"""
    return in_order(fetch(connection, rows, parameters, parts=query.parts))


class Removed(NamedTuple):
    count: int  # type: ignore[assignment]
    slots: Int64s
    span: tuple[int, int]


@dataclass(frozen=True, slots=True)
class Removal:
    """A span of some slots of one series. With a `kind`, a tick that is of both kinds keeps the other.

    Only ticks within `arrivals` go, and none within `spared`. With `most`, it ends at the time of that tick.
    """

    slots: Int64s
    from_ns: int
    to_ns: int
    kind: str | None = None
    arrivals: tuple[int, int] = (0, LATEST)
    spared: tuple[int, int] = (0, 0)
    most: int | None = None


_STRIPPED = {
    None: ("false", "price = price"),
    "trades": (KINDS["quotes"], "price = null, size = null, buy = null, total_volume = null"),
    "quotes": (KINDS["trades"], "bid = null, ask = null, bid_size = null, ask_size = null"),
}


@or_clickhouse
def remove(connection: Connection, table: SeriesTable, removal: Removal) -> Removed:
    points = {table.names[slot].point or "": slot for slot in removal.slots.tolist()}
    # The case keeps the planner from expecting so few rows that it would sort the whole span to find the first.
    chosen = f"""t.series = %s and case when coalesce(t.point, '') = any(%s) and {KINDS[removal.kind]}
        and t.arrival between %s and %s and t.arrival not between %s and %s and {TIME_NS} between %s and %s
        then true end and t.time between %s and %s"""
    values = [int(table.slots["id"][removal.slots[0]]), list(points), *removal.arrivals, *removal.spared]
    values += [removal.from_ns, removal.to_ns - 1, timestamp(removal.from_ns), timestamp(removal.to_ns)]
    if removal.most:
        query = f"select time from ticklane_private.ticks t where {chosen} order by time offset %s limit 1"
        values[-1] = scalar(connection, query, [*values, removal.most - 1]) or values[-1]
    has_other, cleared = _STRIPPED[removal.kind]
    found = f"returning coalesce(t.point, '') as point, {TIME_NS} as time_ns"
    # The two go one after the other, since a hypertable takes one change to a statement.
    rows = [
        row
        for change in (
            f"delete from ticklane_private.ticks t where {chosen} and {has_other} is not true",
            f"update ticklane_private.ticks t set {cleared} where {chosen}",
        )[: 1 + bool(removal.kind)]
        for row in connection.execute(
            f"with gone as ({change} {found}) select point, count(*), min(time_ns), max(time_ns) from gone group by 1",
            values,
        )
    ]
    span = min((row[2] for row in rows), default=0), max((row[3] for row in rows), default=0)
    return Removed(sum(row[1] for row in rows), np.unique([points[row[0]] for row in rows]).astype(np.int64), span)


@or_clickhouse
def between(connection: Connection, table: SeriesTable, slots: Int64s, from_ns: int, to_ns: int) -> Ticks:
    """Give the ticks of many slots, in whole microseconds and in no order."""
    rows = f"""select n.slot, t.* from {NAMED} join (
            select * from unnest(%s) as s (id) cross join lateral (
                select * from ticklane_private.ticks where series = s.id and time between %s and %s offset 0) as own
        ) t on (t.series, coalesce(t.point, '')) = (n.series, n.point)"""
    identities = array(np.unique(table.slots["id"][slots]))
    return fetch(connection, rows, [*names(table, slots), identities, timestamp(from_ns), timestamp(to_ns)])


@or_clickhouse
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
                        and t.time between %s and %s and {TIME_NS} between %s and %s
                    order by t.time desc fetch first 1 row with ties) t"""
                span = [timestamp(first_ns), timestamp(last_ns), first_ns, last_ns]
                found.append(fetch(connection, rows, [*names(table, wanted), *span]))
                wanted = np.setdiff1d(wanted, found[-1]["slot"])
    return in_order(join(found))
