"""The tables of files, their loads, and the gaps that they have filled."""

import itertools
import time

import msgspec
import numpy as np
from msgspec import structs

from lanes.candle import QUOTED
from lanes.kernel import Bools, Int64s
from lanes.loading import RANK_BITS, TICK_KINDS, Entry, Load, Span
from lanes.names import series_id
from lanes.newest import TRADE
from lanes.notes import Fill
from store.arrays import array
from store.schema import Connection, scalar
from store.tick_stores import or_clickhouse

# The reason of a gap that lasts from when a span is cleared until its new ticks are stored.
REPLACING = "replacing"

_ENTRY = [found.name for found in structs.fields(Entry)]
_encode = msgspec.msgpack.encode


def _read(connection: Connection, condition: str, parameters: list[object]) -> list[Load]:
    rows = connection.execute(
        f"""select id, finished, record, m.* from ticklane_private.loads cross join lateral (
            select coalesce(sum(stored), 0)::int8, coalesce(sum(refused), 0)::int8,
                coalesce(jsonb_object_agg(share, position) filter (where position > 0), '{{}}')
            from ticklane_private.marks where load = id) m
        where {condition} order by id""",
        parameters,
    )
    loads = []
    for identity, finished, record, stored, refused, marks in rows:
        load = msgspec.msgpack.decode(record, type=Load)
        load.id, load.finished, load.stored, load.marks = identity, finished, stored, marks
        load.rejected += refused
        loads.append(load)
    return loads


def known(connection: Connection, source: str, heads: list[bytes], path: str) -> list[Load]:
    return _read(connection, "source = %s and (head = any(%s::bytea[]) or path = %s)", [source, heads, path])


def by_id(connection: Connection, identities: list[int]) -> list[Load]:
    return _read(connection, "id = any(%s)", [identities])


def add(connection: Connection, load: Load, spans: list[Span]) -> int:
    query = "insert into ticklane_private.loads values (default, %s, %s, %s, %s, %s, false, %s, %s) returning id"
    values = [load.source, load.head, load.path, load.arrival, load.rows, _encode(load), _encode(spans)]
    return int(scalar(connection, query, values))


def spans_of(connection: Connection, load: Load) -> list[Span]:
    data = scalar(connection, "select spans from ticklane_private.loads where id = %s", [load.id])
    return msgspec.msgpack.decode(data, type=list[Span]) if data else []


def revise(connection: Connection, load: Load) -> None:
    """Save a load's record anew. Its count of rejects then includes the rows that the database refused."""
    connection.execute(
        """with counted as (update ticklane_private.marks set refused = 0 where load = %(id)s)
        update ticklane_private.loads set record = %(record)s, finished = %(finished)s where id = %(id)s""",
        {"id": load.id, "record": _encode(load), "finished": load.finished},
    )


def finish(connection: Connection, identities: list[int]) -> None:
    connection.execute("update ticklane_private.loads set finished = true where id = any(%s)", [identities])


def forget(connection: Connection, load: Load) -> None:
    connection.execute(
        """with gone as (delete from ticklane_private.marks where load = %(id)s)
        delete from ticklane_private.loads where id = %(id)s""",
        {"id": load.id},
    )


def mark(connection: Connection, share: str, positions: Int64s, stored: Bools, refused: list[int]) -> None:
    """Record how far a batch takes each of its loads."""
    identities = positions >> RANK_BITS
    starts = np.flatnonzero(np.append(True, identities[1:] != identities[:-1]))
    ranks = np.maximum.reduceat(positions, starts) & (1 << RANK_BITS) - 1
    counts = (
        np.add.reduceat(flags, starts, dtype=np.int64) for flags in (stored, np.isin(positions, positions[refused]))
    )
    count(connection, share, identities[starts], ranks, *counts)


def count(
    connection: Connection, share: str, identities: object, ranks: object, stored: object, refused: object
) -> None:
    connection.execute(
        """insert into ticklane_private.marks as m (share, load, position, stored, refused)
        select %s, load, max(rank), sum(stored), sum(refused)
        from unnest(%s, %s, %s, %s) as n (load, rank, stored, refused)
        group by load on conflict (load, share) do update set position = greatest(m.position, excluded.position),
            stored = m.stored + excluded.stored, refused = m.refused + excluded.refused""",
        [share, *map(array, (identities, ranks, stored, refused))],
    )


def save_entries(connection: Connection, entries: list[Entry]) -> None:
    rows = {(entry.source, entry.path): structs.replace(entry, updated_ns=time.time_ns()) for entry in entries}
    connection.execute(
        f"""insert into ticklane_private.files select * from json_populate_recordset(null::ticklane_private.files, %s)
        on conflict (source, path) do update set {", ".join(f"{name} = excluded.{name}" for name in _ENTRY[2:])}""",
        [msgspec.json.encode(list(rows.values())).decode().replace("\\u0000", "")],
    )


def entries(connection: Connection, source: str | None, most: int | None = None) -> list[Entry]:
    """List files by name. With `most`, those that need attention come first, and then the newest."""
    order = "state = 'finished', updated_ns desc, 1, 2" if most else "1, 2"
    query = f"select {', '.join(_ENTRY)} from ticklane_private.files where coalesce(source = %s, true) order by {order}"
    rows = connection.execute(f"{query} limit %s", [source, most])
    return [Entry(**dict(zip(_ENTRY, row, strict=True))) for row in rows]


@or_clickhouse
def has_arrivals(connection: Connection, spans: list[Span], arrivals: tuple[int, int]) -> list[bool]:
    """Tell for each span whether its series has a tick in it that arrived between two stamps."""
    query = """select exists (select from ticklane_private.ticks t where t.series = n.series
            and t.arrival between %s and %s
            and t.time between ticklane_private.to_time(n.first_ns) and ticklane_private.to_time(n.last_ns) offset 0)
        from unnest(%s, %s, %s) with ordinality as n (series, first_ns, last_ns, place) order by place"""
    return [found for (found,) in connection.execute(query, [*arrivals, *_columns(spans)])]


def _columns(spans: list[Span]) -> list[object]:
    rows = [(series_id(span.name.series), span.first_ns, span.last_ns) for span in spans]
    return list(map(array, np.array(rows, np.int64).reshape(-1, 3).T))


def fill(connection: Connection, load: Load, spans: list[Span]) -> None:
    """Close the gaps within spans, where the load has stored a tick. A kind that a series lacks is closed too."""
    rows = connection.execute(
        f"""select n.series, g.id, k.kind, greatest(g.from_ns, n.first_ns), least(g.to_ns, n.last_ns + 1),
            g.reason, n.place, g.from_ns, g.to_ns
        from unnest(%s, %s, %s, %s::text[]) with ordinality as n (series, first_ns, last_ns, kind, place)
        join ticklane_private.series s on s.id = n.series
        join ticklane_private.gaps g on g.from_ns <= n.last_ns and g.to_ns > n.first_ns and g.from_ns < g.to_ns
            and coalesce(g.source = s.source, true) and coalesce(g.symbol = s.symbol, true)
        join unnest(%s::text[], array[{1 << TRADE}, {QUOTED}]) as k (kind, parts)
            on k.kind = n.kind or g.reason = '{REPLACING}'
            or not exists (select from ticklane_private.points p
                where p.series = n.series and p.parts & k.parts > 0)""",
        [*_columns(spans), [span.kind for span in spans], list(TICK_KINDS)],
    ).fetchall()
    unsure = [row for row in rows if row[5] != REPLACING and not load.rejected]
    holes = [structs.replace(spans[place - 1], first_ns=from_ns, last_ns=to_ns) for *_, place, from_ns, to_ns in unsure]
    filled = itertools.compress(unsure, has_arrivals(connection, holes, (load.arrival, load.arrival + load.rows)))
    connection.cursor().executemany(
        "insert into ticklane_private.fills values (%s, %s, %s, %s, %s) on conflict do nothing",
        [row[:5] for row in (*filled, *(row for row in rows if row[5] == REPLACING))],
    )


def unfill(connection: Connection, spans: list[Span]) -> None:
    """Open the gaps again that a withdrawn load may have closed."""
    connection.execute(
        """delete from ticklane_private.fills f using unnest(%s, %s, %s) as n (series, first_ns, last_ns)
        where f.series = n.series and f.from_ns >= n.first_ns and f.to_ns <= n.last_ns + 1""",
        _columns(spans),
    )


def fills_of(connection: Connection, identity: int) -> list[Fill]:
    query = "select gap, kind, from_ns, to_ns from ticklane_private.fills where series = %s"
    return [Fill(*row) for row in connection.execute(query, [identity])]
