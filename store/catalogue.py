"""The table of series."""

import contextlib
import itertools
import time
from collections.abc import Callable, Mapping

import numpy as np
import orjson

from lanes.grid import layout
from lanes.kernel import Int32s, Int64s
from lanes.loading import Listing
from lanes.names import series_id, subject_tail
from lanes.policy import Policy
from lanes.table import Name, SeriesTable, TableFullError
from lanes.tick import LATEST, NEVER
from store.schema import Connection

_ROWS_AT_ONCE = 5_000
_RATE_S_MAX = 180
_INSERT = """insert into ticklane_private.series as s
        (id, source, symbol, class, subject, layout, first_ns, last_ns, description, tick_size, rate, metadata, updated)
    select (r->>0)::int8, r->>1, r->>2, r->>3, r->>4, (r->>5)::int8, (r->>6)::int8, (r->>7)::int8, r->>8,
        (r->>9)::float8, (r->>10)::float4, (r->>11)::jsonb, {}
    from jsonb_array_elements(%s::jsonb) as r order by 1 on conflict (id) {}"""
_WIDEN = (
    "do update set first_ns = least(s.first_ns, excluded.first_ns), last_ns = greatest(s.last_ns, excluded.last_ns)"
)
_ADD = _INSERT.format("now()", "do nothing")
_UPDATE = _INSERT.format(
    "now()", f"{_WIDEN}, class = excluded.class, subject = excluded.subject, rate = excluded.rate, updated = now()"
)
# `updated` tells which series are being fed, so files leave it alone.
_LOAD = _INSERT.format("to_timestamp(0)", _WIDEN)
_DESCRIBE = _INSERT.format(
    "to_timestamp(0)",
    """do update set description = coalesce(excluded.description, s.description),
        tick_size = coalesce(excluded.tick_size, s.tick_size), metadata = coalesce(excluded.metadata, s.metadata)""",
)


def _insert(connection: Connection, statement: str, policy: Policy, found: Mapping[str, tuple[object, ...]]) -> None:
    """Write series with their first and last time, description, tick size, rate and metadata, as far as given."""
    layouts = {chosen.name: layout(chosen.session) for chosen in policy.classes}
    for some in itertools.batched(sorted((series_id(series), series) for series in found), _ROWS_AT_ONCE, strict=False):
        rows = []
        for identity, series in some:
            chosen = policy.class_of(series).name
            subject = f"live.{chosen}.{subject_tail(series)}"
            rows.append((identity, *series.split(":", 1), chosen, subject, layouts[chosen], *found[series]))
        connection.execute(statement, [orjson.dumps(rows).decode()])


def save(connection: Connection, table: SeriesTable, heads: Int32s, rates: list[float] | None = None) -> None:
    """Add series. With `rates`, also bring the class and span of known ones up to date."""
    found = {
        table.names[head].series: (None if first == LATEST else first, None if last == NEVER else last)
        for head, (first, last) in zip(heads.tolist(), table.slots[["first", "last"]][heads].tolist(), strict=True)
    }
    rated = {
        series: (*span, None, None, rate) for (series, span), rate in zip(found.items(), rates or (), strict=False)
    }
    _insert(connection, _UPDATE if rates else _ADD, table.policy, rated or found)


def save_listings(connection: Connection, table: SeriesTable) -> None:
    if listings := table.listings.copy():
        found = {series: (*[None] * 5, metadata.decode()) for series, metadata in listings.items()}
        _insert(connection, _DESCRIBE, table.policy, found)
        for series in (series for series, metadata in listings.items() if table.listings[series] is metadata):
            del table.listings[series]


def widen(connection: Connection, table: SeriesTable, heads: Int64s, spans: list[tuple[int, int]]) -> None:
    """Add the series of a file, and take in its spans."""
    found: dict[str, tuple[int, int]] = {}
    for head, (first_ns, last_ns) in zip(heads.tolist(), spans, strict=True):
        known = found.get(series := table.names[head].series, (first_ns, last_ns))
        found[series] = min(known[0], first_ns), max(known[1], last_ns)
    _insert(connection, _LOAD, table.policy, found)


def narrow(connection: Connection, names: list[str]) -> None:
    """Work out the spans of some series again, after a load has been withdrawn."""
    edge = """(select {0}(ns) from ticklane_private.points p cross join lateral (
        (select coalesce({1}(trade_{2}_ns, mid_{2}_ns), start_ns) as ns from ticklane_private.minutes m
            where (m.series, m.point) = (p.series, p.point) order by start_ns {3} limit 1)
        union all select {0}(start_ns) from ticklane_private.bars b where (b.series, b.point) = (p.series, p.point)
    ) as edges where p.series = s.id)"""
    connection.execute(
        f"""update ticklane_private.series s set first_ns = {edge.format("min", "least", "open", "asc")},
            last_ns = {edge.format("max", "greatest", "close", "desc")}
        where id in (select id from ticklane_private.series where id = any(%s::int8[]) order by id for update)""",
        [list(map(series_id, names))],
    )


def expired(connection: Connection, names: list[str]) -> dict[str, int]:
    query = """select source || ':' || symbol, expired_ns from ticklane_private.series
        where id = any(%s::int8[]) and expired_ns is not null"""
    return dict(connection.execute(query, [list(map(series_id, names))]).fetchall())


def describe(connection: Connection, policy: Policy, listings: list[Listing]) -> None:
    _insert(
        connection, _DESCRIBE, policy, {one.series: (None, None, one.description, one.tick_size) for one in listings}
    )


def recent(connection: Connection, most: int) -> list[tuple[str, bool]]:
    """List the series that ticked in the last week, and whether each did so in the last day."""
    query = """select source || ':' || symbol, updated > now() - interval '1 day' from ticklane_private.series
        where updated > now() - interval '7 days' order by updated desc limit %s"""
    return connection.execute(query, [most]).fetchall()


def preload(table: SeriesTable, found: list[tuple[str, bool]]) -> set[int]:
    """Add series to the table ahead of their ticks. Give the sources that were lately active."""
    active = set()
    with contextlib.suppress(TableFullError):
        for series, lately in found:
            head = table.intern(Name(series, None))
            if lately:
                active.add(int(table.slots["source"][head]))
    return active


class Changes:
    """The keeper's record of what the store knows of each series."""

    # Bounds the catalogue's writes each second, however many series tick.
    _ROWS_MAX = 1_000
    _FIELDS = ("first", "last", "prefix")

    def __init__(self, table: SeriesTable, all_taken: Callable[[], Int64s]) -> None:
        self._all_taken, self._started = all_taken, time.monotonic()
        # Each series' count of ticks when it was last saved, and the seconds since the start then.
        self._counted = np.zeros((table.capacity, 2))
        self._table = table
        self._saved = np.zeros((table.capacity, len(self._FIELDS)), np.int64)
        self._next = 0

    def save(self, connection: Connection, *, everything: bool) -> None:
        slots = self._table.slots[: len(self._table)]
        changed = np.zeros(len(slots), np.bool_)
        for column, field in enumerate(self._FIELDS):
            changed |= slots[field] != self._saved[: len(slots), column]
        heads = np.flatnonzero(changed & (slots["last"] != NEVER)).astype(np.int32)
        if not everything:
            heads = np.roll(heads, -int(np.searchsorted(heads, self._next)))[: self._ROWS_MAX]
        if len(heads):
            now = np.stack([slots[field][heads] for field in self._FIELDS], axis=1)
            counted = np.column_stack(np.broadcast_arrays(self._all_taken()[heads], time.monotonic() - self._started))
            ticks, seconds = (counted - self._counted[heads]).T
            save(connection, self._table, heads, (ticks / seconds.clip(1, _RATE_S_MAX)).round(2).tolist())
            self._counted[heads] = counted
            self._saved[heads], self._next = now, int(heads[-1]) + 1
