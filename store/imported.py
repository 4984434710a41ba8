"""Bars from files, which stand in where ticks have made no candle."""

from typing import Any

import numpy as np

from lanes.bars import BAR, IMPORTED, Bars
from lanes.candle import KINDS, blank_states
from lanes.grid import sessions_on
from lanes.kernel import Int64s
from lanes.loading import Load
from lanes.session import Session
from lanes.table import SeriesTable
from lanes.tick import NEVER, join
from lanes.units import DAY, MINUTE
from store import minutes, ticks
from store.arrays import aggregates, array, unpack
from store.schema import Connection

_FLOATS = ("open", "high", "low", "close", "volume")
_OWN = "series = %(series)s and point = %(point)s"


def _has_ticks(kind: int, from_ns: str, to_ns: str) -> str:
    return f"""exists (select from ticklane_private.minutes m where {minutes.OWN}
        and m.start_ns >= {from_ns} and m.start_ns < {to_ns} and {KINDS[kind]}_count > 0 offset 0)"""


def save(connection: Connection, table: SeriesTable, load: Load, slots: Int64s, bars: Bars) -> int:
    """Add the bars whose spans have no ticks, and count them."""
    kind, daily = KINDS.index(load.of), load.candles == "1d"
    spans = np.stack([bars["time"], bars["time"] + MINUTE], axis=1)
    for slot in np.unique(slots).tolist() if daily else ():
        session = table.policy.class_of(table.names[slot].series).session
        spans[slots == slot] = sessions_on(session, bars["time"][slots == slot] // DAY)
    columns = ", ".join([*_FLOATS, "count"])
    conflict = ", ".join(f"{name} = excluded.{name}" for name in (*_FLOATS, "count", "load"))
    added = connection.execute(
        f"""insert into ticklane_private.bars (load, kind, daily, series, point, start_ns, {columns})
        select %s, %s, %s, series, point, start_ns, {columns}
        from unnest(%s, %s::text[]{", %s" * 9}) as n (series, point, from_ns, to_ns, start_ns, {columns})
        where from_ns is not null and not {_has_ticks(kind, "from_ns", "to_ns")}
        on conflict (series, point, kind, daily, start_ns)
        do {f"update set {conflict} where bars.load <> excluded.load" if load.mode == "replace" else "nothing"}""",
        [
            *(load.id, kind, daily, *ticks.names(table, slots)[1:], array(spans[:, 0]), array(spans[:, 1])),
            *(array(bars[name]) for name in ("time", *_FLOATS, "count")),
        ],
    )
    states = blank_states(np.unique(slots))
    states["parts"] = IMPORTED << kind
    minutes.save_parts(connection, table, states)
    if not daily:
        minutes.mark_unrolled(connection, table, slots, bars["time"])
    return added.rowcount


def remove(connection: Connection, table: SeriesTable, load: Load, slot: int, first_ns: int, last_ns: int) -> None:
    connection.execute(
        f"""with gone as (delete from ticklane_private.bars where {_OWN} and kind = %(kind)s and daily = %(daily)s
            and start_ns between %(first)s and %(last)s and load = %(load)s returning *)
        insert into ticklane_private.unrolled (series, point, day)
        select distinct series, point, floor(start_ns / {DAY}.0) from gone where not daily on conflict do nothing""",
        _key(table, slot, KINDS.index(load.of))
        | {"daily": load.candles == "1d", "first": first_ns, "last": last_ns, "load": load.id},
    )


def _key(table: SeriesTable, slot: int, kind: int) -> dict[str, Any]:
    return dict(zip(("series", "point", "kind"), (*minutes.key(table, slot), kind), strict=True))


def _fetch(connection: Connection, key: dict[str, Any], from_ns: int, to_ns: int, *, daily: bool) -> Bars:
    data = connection.execute(
        f"""select {aggregates("start_ns", "count", *_FLOATS)} from (select * from ticklane_private.bars
            where {_OWN} and kind = %(kind)s and daily = %(daily)s and start_ns >= %(from)s and start_ns < %(to)s
            order by start_ns) as found""",
        key | {"daily": daily, "from": from_ns, "to": to_ns},
        binary=True,
    ).fetchall()[0]
    bars = np.empty(len(times_ns := unpack(data[0])), BAR)
    if len(bars):
        bars["time"], bars["count"] = times_ns, unpack(data[1])
        for name, column in zip(_FLOATS, data[2:], strict=True):
            bars[name] = unpack(column, floats=True)
        bars["value"] = bars["volume"] * bars["close"]
    return bars


def with_minutes(
    connection: Connection, table: SeriesTable, slot: int, kind: int, span: tuple[int, int], made: Bars
) -> Bars:
    """Add to the one-minute bars that ticks have made the imported ones between them."""
    if not len(bars := _fetch(connection, _key(table, slot, kind), *span, daily=False)):
        return made
    both = join([made, bars])
    return both.take(np.unique(both["time"], return_index=True)[1])


def days(
    connection: Connection, table: SeriesTable, slot: int, kind: int, session: Session, span: tuple[int, int]
) -> Bars:
    """Give the daily bars of the sessions that open in a span and have nothing finer."""
    key = _key(table, slot, kind)
    if not len(bars := _fetch(connection, key, span[0] - 2 * DAY, span[1] + 2 * DAY, daily=True)):
        return bars
    # Whether a date has ticks is asked of its own session, whichever zone the reader wants.
    own = sessions_on(table.policy.class_of(table.names[slot].series).session, bars["time"] // DAY)
    finer = connection.execute(
        f"""select ordinality - 1 from unnest(%(opens)s, %(closes)s) with ordinality as s (from_ns, to_ns),
            (select %(series)s::int8 as series, %(point)s::text as point) as n
        where {_has_ticks(kind, "from_ns", "to_ns")} or exists (select from ticklane_private.bars b
            where (b.series, b.point, kind, daily) = (n.series, n.point, %(kind)s, false)
                and start_ns >= from_ns and start_ns < to_ns offset 0)""",
        key | {"opens": array(own[:, 0]), "closes": array(own[:, 1])},
    )
    bars["time"] = sessions_on(session, bars["time"] // DAY)[:, 0]
    bars["time"][[at for (at,) in finer]] = NEVER
    return bars.compress((bars["time"] >= span[0]) & (bars["time"] < span[1]))
