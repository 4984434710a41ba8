"""The tables of gaps, rejects and events."""

from lanes.notes import Event, Gap
from lanes.tick import Reject
from store.schema import Connection

EVENTS_KEPT = 100_000
REJECTS_KEPT = 1_000_000
REJECT_BYTES_KEPT = 1 << 30

# Each insert can be repeated, since the reply to its commit may be lost.


def save_gaps(connection: Connection, gaps: list[Gap]) -> None:
    rows = [(gap.id, gap.from_ns, gap.to_ns, gap.reason, gap.source, gap.symbol, gap.count) for gap in gaps]
    connection.execute(
        """insert into ticklane_private.gaps as g
        select * from unnest(%s::int8[], %s::int8[], %s::int8[], %s::text[], %s::text[], %s::text[], %s::int8[])
        on conflict (id) do update set from_ns = least(g.from_ns, excluded.from_ns),
            to_ns = greatest(g.to_ns, excluded.to_ns), count = greatest(g.count, excluded.count)""",
        list(map(list, zip(*rows, strict=True))),
    )


def save_rejects(connection: Connection, rejects: list[Reject]) -> None:
    connection.execute(
        """insert into ticklane_private.rejects
        select * from unnest(%s::int8[], %s::text[], %s::text[], %b::bytea[], %s::text[]) on conflict do nothing""",
        list(map(list, zip(*rejects, strict=True))),
    )


def remove_rejects(connection: Connection, first: int, last: int) -> int:
    return connection.execute(
        "delete from ticklane_private.rejects where arrival between %s and %s", [first, last]
    ).rowcount


def save_events(connection: Connection, instance: str, events: list[Event]) -> None:
    connection.execute(
        """insert into ticklane_private.events (instance, time_ns, level, message)
        select %s, * from unnest(%s::int8[], %s::text[], %s::text[]) on conflict do nothing""",
        [instance, *map(list, zip(*events, strict=True))],
    )


def prune(connection: Connection) -> None:
    """Keep the newest events and rejects. Rejects that have to go leave a gap, with their count."""
    connection.execute(
        """delete from ticklane_private.events
        where time_ns <= (select time_ns from ticklane_private.events order by time_ns desc offset %s limit 1)""",
        [EVENTS_KEPT],
    )
    connection.execute(
        """with sized as (
            select arrival, count(*) over newer as rows, sum(octet_length(body)) over newer as bytes
            from ticklane_private.rejects window newer as (order by arrival desc)
        ), gone as (
            delete from ticklane_private.rejects
            where arrival <= (select arrival from sized where rows > %s or bytes > %s limit 1) returning arrival, source
        )
        insert into ticklane_private.gaps (id, from_ns, to_ns, reason, source, count)
        select min(arrival), min(arrival), max(arrival) + 1, 'rejects_full', source, count(*)
        from gone group by source""",
        [REJECTS_KEPT, REJECT_BYTES_KEPT],
    )


_GAPS = "select from_ns, to_ns, reason, source, symbol, count, id from ticklane_private.gaps"


def newest_gaps(connection: Connection, most: int) -> list[Gap]:
    return [Gap(*row) for row in connection.execute(f"{_GAPS} order by to_ns desc limit %s", [most])]


def gaps_of(connection: Connection, series: str, from_ns: int, to_ns: int) -> list[Gap]:
    query = (
        f"""{_GAPS} where to_ns > %s and from_ns < %s and coalesce(source = %s, true) and coalesce(symbol = %s, true)"""
    )
    return [Gap(*row) for row in connection.execute(query, [from_ns, to_ns, *series.split(":", 1)])]
