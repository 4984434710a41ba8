"""The tables of one-minute candles, and of each slot's parts."""

import contextlib
from typing import Any

import numpy as np
from psycopg.errors import UniqueViolation

from lanes.candle import (
    FLOATS,
    INTEGERS,
    ONE_SIDED,
    QUOTED,
    Candles,
    blank_candles,
    blank_states,
    fold,
    number,
    total_state,
)
from lanes.grid import FIRST_NS, minute_of
from lanes.kernel import Int64s, Records
from lanes.newest import TOTAL
from lanes.reading import ArchiveError
from lanes.table import Name, SeriesTable
from lanes.tick import NEVER, TOTAL_VOLUME, in_order
from lanes.units import DAY, MINUTE
from store import ticks
from store.arrays import aggregates, array, copy_rows, unpack
from store.schema import Connection

_COLUMNS = (*FLOATS, *INTEGERS)
# Over a year of one series.
_READ_MAX = 600_000
OWN = "(m.series, m.point) = (n.series, n.point)"


def fetch(connection: Connection, rows: str, parameters: Any, columns: tuple[str, ...] = _COLUMNS) -> Candles:
    """Run a query that gives `slot` and a minute's own columns. Those that are not asked for stay absent."""
    query = f"select {aggregates('slot', 'start_ns', *columns)} from ({rows}) as found"
    slots, starts, *data = connection.execute(query, parameters, binary=True).fetchall()[0]
    candles = blank_candles(unpack(slots), unpack(starts))
    for name, column in zip(columns, data, strict=True):
        if name in FLOATS:
            candles["floats"][:, FLOATS.index(name)] = unpack(column, floats=True)
        else:
            candles["integers"][:, INTEGERS.index(name)] = unpack(column)
    return candles


def at(connection: Connection, table: SeriesTable, slots: Int64s, starts: Int64s) -> Candles:
    """Give the candle of each slot and start, blank where none is stored."""
    rows = f"""select n.slot, m.* from unnest(%s, %s, %s::text[], %s) as n (slot, series, point, start_ns)
        cross join lateral (
            select * from ticklane_private.minutes m where {OWN} and m.start_ns = n.start_ns offset 0) m"""
    found = fetch(connection, rows, [array(np.arange(len(slots))), *ticks.names(table, slots)[1:], array(starts)])
    candles = blank_candles(slots, starts)
    candles.put(found["slot"], found)
    candles["slot"] = slots
    return candles


def between(
    connection: Connection, table: SeriesTable, slot: int, from_ns: int, to_ns: int, columns: tuple[str, ...] = _COLUMNS
) -> Candles:
    rows = """select %s::int8 as slot, * from ticklane_private.minutes
        where series = %s and point = %s and start_ns >= %s and start_ns < %s order by start_ns limit %s"""
    candles = fetch(connection, rows, [slot, *key(table, slot), from_ns, to_ns, _READ_MAX + 1], columns)
    if len(candles) > _READ_MAX:
        raise ArchiveError(f"it covers more than {_READ_MAX:,} one-minute candles", timed_out=True)
    return candles


def last(connection: Connection, table: SeriesTable, slots: Any, before_ns: int, condition: str = "true") -> Candles:
    """Give each slot's last candle before a time, of those that meet a condition."""
    rows = f"""select n.slot, m.* from {ticks.NAMED} cross join lateral (select * from ticklane_private.minutes m
        where {OWN} and start_ns < %s and {condition} order by start_ns desc limit 1) m"""
    return fetch(connection, rows, [*ticks.names(table, slots), before_ns])


def key(table: SeriesTable, slot: int) -> tuple[int, str]:
    return int(table.slots["id"][slot]), table.names[slot].point or ""


def save(connection: Connection, table: SeriesTable, candles: Candles, *, are_new: bool = False) -> None:
    """Write whole candles. Columns that none of them uses are left out, which halves the cost for a plain feed.

    Many that `are_new` go by COPY, which is three times as fast.
    """
    candles = candles.take(np.argsort(table.slots["id"][candles["slot"]], kind="stable"))
    columns = {name: candles["floats"][:, i] for i, name in enumerate(FLOATS)}
    used = {name: values for name, values in columns.items() if not np.isnan(values).all()}
    used |= {name: values for i, name in enumerate(INTEGERS) if ((values := candles["integers"][:, i]) > NEVER).any()}
    if are_new:
        slots, which = np.unique(candles["slot"], return_inverse=True)
        points, keys = [table.names[slot].point or "" for slot in slots.tolist()], table.slots["id"][slots][which]
        statement = (
            f"copy ticklane_private.minutes (point, series, start_ns, {', '.join(used)}) from stdin (format binary)"
        )
        # After a failover, the store may have a candle that memory has not heard of.
        with contextlib.suppress(UniqueViolation):
            with connection.transaction(), connection.cursor().copy(statement) as copy:
                copy.write(copy_rows([keys, candles["start"], *used.values()], points, which))
            return
    connection.execute(
        f"""insert into ticklane_private.minutes (series, point, start_ns, {", ".join(used)})
        select * from unnest(%s, %s::text[], %s{", %s" * len(used)}) on conflict (series, point, start_ns)
        do update set {", ".join(f"{name} = excluded.{name}" for name in _COLUMNS)}""",
        [*ticks.names(table, candles["slot"])[1:], array(candles["start"]), *map(array, used.values())],
    )


def mark_unrolled(connection: Connection, table: SeriesTable, slots: Any, starts: Any) -> None:
    firsts = number(slots, days := starts // DAY)[1]
    connection.execute(
        """insert into ticklane_private.unrolled (series, point, day)
        select * from unnest(%s, %s::text[], %s) order by 1 on conflict do nothing""",
        [*ticks.names(table, slots[firsts])[1:], array(days[firsts])],
    )


def state_before(connection: Connection, table: SeriesTable, slot: int, parts: int, time_ns: int) -> Records:
    """Give the state that a slot's ticks before a time leave."""
    state, slots, start_ns = blank_states([slot]), np.array([slot]), time_ns - time_ns % MINUTE
    if parts & ONE_SIDED and len(
        quotes := ticks.newest(connection, table, slots, np.array([QUOTED]), FIRST_NS, start_ns - 1)
    ):
        quotes["values"][:, TOTAL_VOLUME] = np.nan
        state = fold(quotes, minute_of).states
    if parts & 1 << TOTAL and len(candles := last(connection, table, slots, start_ns, "total is not null")):
        total_state(state, candles)
    if start_ns < time_ns:
        since = ticks.between(connection, table, slots, start_ns, time_ns)
        if len(since := in_order(since.compress(since["time"] < time_ns))):
            state = fold(since, minute_of, lambda _: state).states
    state["parts"] = parts
    return state


def read_parts(connection: Connection, table: SeriesTable, heads: Int64s) -> dict[int, int]:
    """Give the parts of each stored slot of some series, adding their points to the table."""
    query = """select n.head, point, parts from unnest(%s, %s) as n (head, series)
        cross join lateral (select * from ticklane_private.points where series = n.series offset 0) as own"""
    rows = connection.execute(query, [array(heads), array(table.slots["id"][heads])])
    return {
        table.intern(Name(table.names[head].series, point)) if point else head: parts for head, point, parts in rows
    }


def save_parts(connection: Connection, table: SeriesTable, states: Records) -> None:
    connection.execute(
        """insert into ticklane_private.points as p select * from unnest(%s, %s::text[], %s) order by 1
        on conflict (series, point) do update set parts = p.parts | excluded.parts""",
        [*ticks.names(table, states["slot"])[1:], array(states["parts"])],
    )
