"""Longer candles, rolled up from minutes once their day has ended."""

import contextlib
import itertools
import time

import numpy as np

from lanes.bars import BAR, BAR_FLOATS, IMPORTED, Bars, roll, to_bars
from lanes.candle import FLOATS, KINDS, TRADES
from lanes.grid import LEVELS, Grid, best_level, layout, whole_sessions
from lanes.policy import Policy
from lanes.table import Name, SeriesTable, TableFullError
from lanes.tick import NEVER, join
from lanes.units import DAY
from store import imported, minutes
from store.arrays import aggregates, array, unpack
from store.schema import Connection, hold
from store.views import assigned

_BAR_COLUMNS = (*BAR_FLOATS, "count")
_COLUMNS = [
    tuple(
        name for name in (*FLOATS, f"{kind}_count") if name.startswith((kind, *["sized", "risen"] * (number == TRADES)))
    )
    for number, kind in enumerate(KINDS)
]
# One turn of rolling keeps a writer from its ticks for about this long.
_TURN_S = 0.02


def _unrolled_spans(table: SeriesTable, slot: int, days: set[int]) -> list[tuple[int, int]]:
    session, spans = table.policy.class_of(table.names[slot].series).session, list[tuple[int, int]]()
    for _, run in itertools.groupby(enumerate(sorted(days)), lambda item: item[1] - item[0]):
        found = [day for _, day in run]
        start_ns, end_ns = whole_sessions(session, found[0])[0], whole_sessions(session, found[-1])[1]
        spans.append((spans.pop()[0] if spans and spans[-1][1] >= start_ns else start_ns, end_ns))
    return spans


def read(
    connection: Connection,
    table: SeriesTable,
    slot: int,
    kind: int,
    grid: Grid,
    from_ns: int,
    to_ns: int,
    *,
    has_imported: bool,
) -> Bars:
    """Give a span's bars from the longest level that fits the grid, and from minutes where that is not up to date."""
    session = table.policy.class_of(table.names[slot].series).session
    spans, parts = [(from_ns, to_ns)], []
    if (level := best_level(session, grid)) is not None:
        own = "series = %(series)s and point = %(point)s"
        made_under, days, *data = connection.execute(
            f"""select (select layout from ticklane_private.series where id = %(series)s),
                array(select day from ticklane_private.unrolled where {own} and day between %(first)s and %(last)s),
                {aggregates("start_ns", *_BAR_COLUMNS)}
            from ticklane_private.levels
            where {own} and level = %(level)s and kind = %(kind)s and start_ns >= %(from)s and start_ns < %(to)s""",
            dict(zip(("series", "point"), minutes.key(table, slot), strict=True))
            | {
                "level": level,
                "kind": kind,
                "from": from_ns,
                "to": to_ns,
                "first": from_ns // DAY - 2,
                "last": to_ns // DAY + 2,
            },
            binary=True,
        ).fetchall()[0]
        if made_under == layout(session):
            bars = np.empty(len(times_ns := unpack(data[0])), BAR)
            for name, column in zip(("time", *_BAR_COLUMNS), data, strict=True):
                bars[name] = unpack(column, floats=name in BAR_FLOATS)
            # A bar that an end of the span cuts is made from minutes too.
            ends = np.array([from_ns, min(to_ns, time.time_ns() + 2 * DAY)])
            starts = Grid(session, LEVELS[level]).starts(ends)
            spans = _unrolled_spans(table, slot, {*days, *(ends[(starts != ends) & (starts != NEVER)] // DAY).tolist()})
            stale = np.searchsorted(np.ravel(spans), times_ns, "right") % 2 == 1
            parts.append(bars.compress(~stale))
    for start_ns, end_ns in spans:
        if max(start_ns, from_ns) < min(end_ns, to_ns):
            candles = minutes.between(
                connection, table, slot, max(start_ns, from_ns), min(end_ns, to_ns), _COLUMNS[kind]
            )
            span, made = (max(start_ns, from_ns), min(end_ns, to_ns)), to_bars(candles, kind)
            parts.append(imported.with_minutes(connection, table, slot, kind, span, made) if has_imported else made)
    if has_imported and not grid.interval.step_ns:
        parts.append(imported.days(connection, table, slot, kind, grid.session, (from_ns, to_ns)))
    bars = join([np.empty(0, BAR), *parts])
    return bars.take(np.argsort(bars["time"]))


def _roll_day(connection: Connection, table: SeriesTable, slot: int, parts_had: int, day: int) -> None:
    session, key = table.policy.class_of(table.names[slot].series).session, minutes.key(table, slot)
    span = whole_sessions(session, day)
    candles = minutes.between(connection, table, slot, *span, (*_COLUMNS[0], *_COLUMNS[1]))
    parts, tags = [], []
    for kind in range(len(KINDS)):
        bars = to_bars(candles, kind)
        if parts_had & IMPORTED << kind:
            bars = imported.with_minutes(connection, table, slot, kind, span, bars)
        for level, interval in enumerate(LEVELS):
            parts.append(bars := roll(bars, Grid(session, interval).starts(bars["time"])))
            tags += [(level, kind)] * len(bars)
    bars, labels = join(parts), np.array(tags, np.int64).reshape(-1, 2)
    connection.execute(
        """with marks as (
            delete from ticklane_private.unrolled where (series, point, day) = (%(series)s, %(point)s, %(day)s))
        delete from ticklane_private.levels where (series, point) = (%(series)s, %(point)s)
            and level in (0, 1, 2) and kind in (0, 1) and start_ns >= %(from)s and start_ns < %(to)s""",
        {"series": key[0], "point": key[1], "day": day, "from": span[0], "to": span[1]},
    )
    connection.execute(
        f"""insert into ticklane_private.levels (series, point, level, kind, start_ns, {", ".join(_BAR_COLUMNS)})
        select %s, %s, * from unnest(%s, %s, %s{", %s" * len(_BAR_COLUMNS)})""",
        [*key, array(labels[:, 0]), array(labels[:, 1]), *(array(bars[name]) for name in ("time", *_BAR_COLUMNS))],
    )


class Roller:
    """Owned by one writer, which rolls the days of its own series between batches."""

    def __init__(self, table: SeriesTable, lane: int) -> None:
        self._table = table
        self._lane = lane
        self._policy: Policy | None = None
        self._relaid: list[tuple[int, int]] = []

    def turn(self, connection: Connection, now_ns: int, name: str | None) -> bool:
        """Do a little rolling for an instance, or for all, in transactions of its own. Tell whether more is waiting."""
        table, deadline = self._table, time.monotonic() + _TURN_S
        own = {"lanes": table.lanes, "lane": self._lane, "today": now_ns // DAY}
        if (policy := table.policy) is not self._policy:
            self._relaid = self._find_relaid(connection, policy, own)
            self._policy = policy
        while self._relaid and time.monotonic() < deadline:
            self._relay(connection, *self._relaid[-1])
            self._relaid.pop()
        if self._relaid:
            return True
        with contextlib.suppress(TableFullError), connection.transaction():
            hold(connection)
            due = connection.execute(
                f"""select source || ':' || symbol, point, parts, day from ticklane_private.unrolled
                left join ticklane_private.points using (series, point)
                join ticklane_private.series s on id = series
                where day < %(today)s and series %% %(lanes)s = %(lane)s
                    and coalesce({assigned("owner")} = %(name)s, true) order by day limit 20""",
                own | {"name": name},
            ).fetchall()
            for series, point, parts, day in due:
                _roll_day(connection, table, table.intern(Name(series, point or None)), parts or 0, day)
                if time.monotonic() > deadline:
                    break
            return bool(due)
        return False

    def _find_relaid(self, connection: Connection, policy: Policy, own: dict[str, int]) -> list[tuple[int, int]]:
        """List the series whose session is not the one that their levels were made under."""
        layouts = {chosen.name: layout(chosen.session) for chosen in policy.classes}
        only = next(iter(layouts.values())) if len(set(layouts.values())) == 1 else -1
        rows = connection.execute(
            """select id, source || ':' || symbol, layout from ticklane_private.series
            where id %% %(lanes)s = %(lane)s and layout is distinct from %(only)s""",
            own | {"only": only},
        )
        return [
            (identity, new) for identity, series, old in rows if (new := layouts[policy.class_of(series).name]) != old
        ]

    def _relay(self, connection: Connection, identity: int, new: int) -> None:
        connection.execute(
            f"""with old as (delete from ticklane_private.levels where series = %(id)s),
            marks as (insert into ticklane_private.unrolled (series, point, day)
                select distinct series, point, floor(start_ns / {DAY}.0) from (
                    select series, point, start_ns from ticklane_private.minutes
                    union all select series, point, start_ns from ticklane_private.bars where not daily) as both_kinds
                where series = %(id)s on conflict do nothing)
            update ticklane_private.series set layout = %(layout)s where id = %(id)s""",
            {"id": identity, "layout": new},
        )
