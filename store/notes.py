"""The tables of gaps and events."""

from lanes.notes import Event, Gap
from store.schema import Connection

EVENTS_KEPT = 100_000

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


def save_events(connection: Connection, instance: str, events: list[Event]) -> None:
    connection.execute(
        """insert into ticklane_private.events (instance, time_ns, level, message)
        select %s, * from unnest(%s::int8[], %s::text[], %s::text[]) on conflict do nothing""",
        [instance, *map(list, zip(*events, strict=True))],
    )


def prune(connection: Connection) -> None:
    """Keep the newest events."""
    connection.execute(
        """delete from ticklane_private.events
        where time_ns <= (select time_ns from ticklane_private.events order by time_ns desc offset %s limit 1)""",
        [EVENTS_KEPT],
    )


_GAPS = "select from_ns, to_ns, reason, source, symbol, count, id from ticklane_private.gaps"


def newest_gaps(connection: Connection, most: int, reason: str | None = None) -> list[Gap]:
    query = f"{_GAPS} where coalesce(reason = %s, true) order by to_ns desc limit %s"
    return [Gap(*row) for row in connection.execute(query, [reason, most])]


def gaps_of(connection: Connection, series: str, from_ns: int, to_ns: int) -> list[Gap]:
    query = (
        f"""{_GAPS} where to_ns > %s and from_ns < %s and coalesce(source = %s, true) and coalesce(symbol = %s, true)"""
    )
    return [Gap(*row) for row in connection.execute(query, [from_ns, to_ns, *series.split(":", 1)])]
