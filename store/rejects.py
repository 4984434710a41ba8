"""The table of rejects."""

import itertools
from collections.abc import Sequence

import orjson

from lanes.loading import RejectGroup, Revisions
from lanes.tick import Reject
from store.schema import Connection

REJECTS_KEPT = 1_000_000
REJECT_BYTES_KEPT = 1 << 30

_COLUMNS = "arrival, source, reason, body, position, format, done, time_ns, ticks"
_PAGE_ROWS, _PAGE_BYTES = 4_000, 16 << 20
_EXAMPLE_BYTES = 300
# More would hold the GIL for over a millisecond.
_SAVED_AT_ONCE = 500


def save_rejects(connection: Connection, rejects: list[Reject]) -> None:
    """It can be repeated, since the reply to its commit may be lost."""
    for some in itertools.batched(rejects, _SAVED_AT_ONCE, strict=False):
        _save(connection, some)


def _save(connection: Connection, rejects: Sequence[Reject]) -> None:
    """The bodies travel as one run of bytes."""
    rows = [(one.arrival, one.source, one.reason, len(one.body), *one[4:]) for one in rejects]
    connection.execute(
        f"""insert into ticklane_private.rejects ({_COLUMNS})
        select (r->>0)::int8, r->>1, r->>2,
            substring(%b::bytea from (sum(size) over (order by n) - size + 1)::int4 for size),
            r->>4, r->>5, translate(r->>6, '[]', '{{}}')::int4[], (r->>7)::int8, (r->>8)::int4
        from jsonb_array_elements(%s::jsonb) with ordinality as e (r, n), cast(r->>3 as int4) as size
        on conflict do nothing""",
        [b"".join(one.body for one in rejects), orjson.dumps(rows).decode()],
    )


def remove(connection: Connection, first: int, last: int) -> int:
    return connection.execute(
        "delete from ticklane_private.rejects where arrival between %s and %s", [first, last]
    ).rowcount


def prune(connection: Connection) -> None:
    """Keep each source's newest, so that a flood pushes out only its own. Those that go leave a counted gap."""
    size = "select count(*) > %s or sum(octet_length(body)) > %s from ticklane_private.rejects"
    if not connection.execute(size, [REJECTS_KEPT, REJECT_BYTES_KEPT]).fetchall()[0][0]:
        return
    connection.execute(
        """with shares as (
            select arrival, octet_length(body) as size,
                greatest(count(*) over own / %(rows)s::float8,
                    sum(octet_length(body)) over own / %(bytes)s::float8) as share
            from ticklane_private.rejects window own as (partition by source order by arrival desc)
        ), sized as (
            select arrival, count(*) over kept as rows, sum(size) over kept as bytes
            from shares window kept as (order by share, arrival)
        ), gone as (
            delete from ticklane_private.rejects
            where arrival in (select arrival from sized where rows > %(rows)s or bytes > %(bytes)s) returning *
        )
        insert into ticklane_private.gaps (id, from_ns, to_ns, reason, source, count)
        select min(arrival), min(least(arrival, time_ns)), max(arrival) + 1, 'rejects_full', source,
            sum(ticks) from gone group by source""",
        {"rows": REJECTS_KEPT, "bytes": REJECT_BYTES_KEPT},
    )


_CHOSEN = "coalesce(source = %(source)s, true) and coalesce(strpos(reason, %(reason)s) > 0, true)"


def groups(connection: Connection, source: str | None, reason: str | None = None) -> list[RejectGroup]:
    """Give the largest groups, each with its newest member."""
    rows = connection.execute(
        f"""select g.*, substring(r.body for {_EXAMPLE_BYTES}), r.position from (
            select source, reason, sum(ticks)::int8, min(arrival), max(arrival) as last
            from ticklane_private.rejects where {_CHOSEN} group by 1, 2 order by 3 desc, 1, 2 limit 1000) as g
        join ticklane_private.rejects r on r.arrival = g.last order by 3 desc, 1, 2""",
        {"source": source, "reason": reason},
    )
    return [
        RejectGroup(name, why, count, first, last, body.decode(errors="replace"), position)
        for name, why, count, first, last, body, position in rows
    ]


def page(connection: Connection, source: str | None, reason: str | None, after: int, until: int) -> list[Reject]:
    rows = connection.execute(
        f"""select {_COLUMNS} from (
            select *, sum(octet_length(body)) over (order by arrival) - octet_length(body) as before from (
                select * from ticklane_private.rejects where arrival > %(after)s and arrival <= %(until)s and {_CHOSEN}
                order by arrival limit {_PAGE_ROWS}) as some_rows) as sized
        where before < {_PAGE_BYTES} order by arrival""",
        {"source": source, "reason": reason, "after": after, "until": until},
        binary=True,
    )
    return [Reject(*row) for row in rows]


def revise(connection: Connection, changes: Revisions) -> None:
    connection.execute(
        """with n as (select key::int8 as arrival, value->>0 as reason,
            translate(value->>1, '[]', '{}')::int4[] as done, (value->>2)::int4 as ticks from jsonb_each(%s::jsonb)),
        gone as (delete from ticklane_private.rejects r using n where r.arrival = n.arrival and n.ticks = 0)
        update ticklane_private.rejects r set reason = n.reason, done = n.done, ticks = n.ticks from n
        where r.arrival = n.arrival and n.ticks > 0""",
        [orjson.dumps(changes, option=orjson.OPT_NON_STR_KEYS).decode()],
    )
