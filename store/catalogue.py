"""The table of series."""

import contextlib

import numpy as np
import orjson

from lanes.grid import layout
from lanes.kernel import Int32s
from lanes.names import subject_tail
from lanes.table import Name, SeriesTable, TableFullError
from lanes.tick import LATEST, NEVER
from store.schema import Connection

_ROWS_AT_ONCE = 5_000
_INSERT = """insert into ticklane_private.series as s (id, source, symbol, class, subject, first_ns, last_ns, layout)
    select (r->>0)::int8, r->>1, r->>2, r->>3, r->>4, (r->>5)::int8, (r->>6)::int8, (r->>7)::int8
    from jsonb_array_elements(%s::jsonb) as r order by 1 on conflict (id) """
_UPDATE = """do update set class = excluded.class, subject = excluded.subject, updated = now(),
    first_ns = least(s.first_ns, excluded.first_ns), last_ns = greatest(s.last_ns, excluded.last_ns)"""


def save(connection: Connection, table: SeriesTable, heads: Int32s, *, update: bool) -> None:
    """Add series. With `update`, also bring the class and span of known ones up to date."""
    heads = heads[np.argsort(table.slots["id"][heads])]
    for start in range(0, len(heads), _ROWS_AT_ONCE):
        _save_some(connection, table, heads[start : start + _ROWS_AT_ONCE], update=update)


def _save_some(connection: Connection, table: SeriesTable, heads: Int32s, *, update: bool) -> None:
    policy, rows = table.policy, []
    layouts = {chosen.name: layout(chosen.session) for chosen in policy.classes}
    for head, (identity, first, last) in zip(
        heads.tolist(), table.slots[["id", "first", "last"]][heads].tolist(), strict=True
    ):
        series = table.names[head].series
        source, _, symbol = series.partition(":")
        chosen = policy.class_of(series).name
        span = (None if first == LATEST else first, None if last == NEVER else last)
        rows.append((identity, source, symbol, chosen, f"live.{chosen}.{subject_tail(series)}", *span, layouts[chosen]))
    connection.execute(_INSERT + (_UPDATE if update else "do nothing"), [orjson.dumps(rows).decode()])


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

    def __init__(self, table: SeriesTable) -> None:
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
            save(connection, self._table, heads, update=True)
            self._saved[heads], self._next = now, int(heads[-1]) + 1
