"""The tables of routes, owners, tokens and statuses."""

import contextlib
import secrets
import time
from collections.abc import Iterator, Mapping
from typing import Any

from lanes.access import PARTIES_MAX, ROUTES_MAX, Rules, Token, digest_of
from lanes.units import SECOND
from store.schema import Connection, scalar

CHANNEL = "ticklane_access"
TOKEN_COLUMNS = ("id", "role", "rate", "note", "created", "revoked")


def version(connection: Connection) -> str:
    return str(scalar(connection, "select version from ticklane_private.access_version"))


def read(connection: Connection) -> Rules:
    """Read everything as of one moment."""
    with connection.transaction():
        connection.execute("set transaction isolation level repeatable read")
        routes = "select party, array_agg(pattern order by pattern) from ticklane_private.routes group by 1 order by 1"
        tokens = "select digest, role, rate, revoked is not null from ticklane_private.tokens"
        paused = "select source || ':' || symbol from ticklane_private.statuses where status = 'paused' order by 1"
        return Rules(
            dict(connection.execute(routes).fetchall()),
            dict(connection.execute("select source, party from ticklane_private.owners").fetchall()),
            [Token(*row) for row in connection.execute(tokens)],
            [series for (series,) in connection.execute(paused)],
        )


@contextlib.contextmanager
def _editing(connection: Connection) -> Iterator[None]:
    with connection.transaction():
        connection.execute(f"update ticklane_private.access_version set version = gen_random_uuid(); notify {CHANNEL}")
        yield


def add_routes(connection: Connection, party: str, patterns: list[str]) -> None:
    with _editing(connection):
        query = "insert into ticklane_private.routes select %s, unnest(%s::text[]) on conflict do nothing"
        connection.execute(query, [party, patterns])
        query = "select count(*) > %s or count(distinct party) > %s from ticklane_private.routes"
        if scalar(connection, query, [ROUTES_MAX, PARTIES_MAX]):
            raise ValueError(f"There may be {ROUTES_MAX:,} routes, to {PARTIES_MAX:,} parties")


def remove_routes(connection: Connection, party: str, patterns: list[str]) -> None:
    with _editing(connection):
        query = "delete from ticklane_private.routes where party = %s and pattern = any(%s) returning pattern"
        if missing := set(patterns) - {pattern for (pattern,) in connection.execute(query, [party, patterns])}:
            raise ValueError(f"{party} has no route {min(missing)!r}, so nothing was removed. See `route list`.")


def save_owners(connection: Connection, owners: Mapping[str, str]) -> None:
    """An empty owner gives its source up."""
    if owners:
        with _editing(connection):
            connection.execute("delete from ticklane_private.owners where source = any(%s)", [list(owners)])
            connection.execute(
                """insert into ticklane_private.owners
                select * from unnest(%s::text[], %s::text[]) as n (source, party) where length(party) > 0""",
                [list(owners), list(owners.values())],
            )


def create_token(connection: Connection, role: str, rate: int, note: str | None) -> str:
    token = f"tl_{(identity := secrets.token_hex(6))}_{secrets.token_hex(32)}"
    with _editing(connection):
        query = "insert into ticklane_private.tokens values (%s, %s, %s, %s, %s)"
        connection.execute(query, [identity, digest_of(token), role, rate, note])
    return token


def tokens(connection: Connection) -> list[tuple[Any, ...]]:
    return connection.execute(f"select {', '.join(TOKEN_COLUMNS)} from ticklane_private.tokens order by 5").fetchall()


def revoke_token(connection: Connection, identity: str) -> None:
    with _editing(connection):
        query = "update ticklane_private.tokens set revoked = coalesce(revoked, now()) where id = %s"
        if not connection.execute(query, [identity]).rowcount:
            raise ValueError("There is no token with that id. `ticklane token list` shows them.")


def purge_tokens(connection: Connection) -> int:
    with _editing(connection):
        return connection.execute("delete from ticklane_private.tokens where revoked is not null").rowcount


def set_status(connection: Connection, pattern: str, status: str, margin_ns: int) -> int:
    """Count the series that match a LIKE pattern. A pause that ends leaves a gap, which a margin widens."""
    chosen, now_ns = "source || ':' || symbol like %(pattern)s", time.time_ns()
    values = {"pattern": pattern, "status": status, "now": now_ns, "from": now_ns - margin_ns * (status == "paused")}
    with _editing(connection):
        connection.execute(
            f"""with ended as (
                delete from ticklane_private.statuses where {chosen} and status <> %(status)s returning *)
            insert into ticklane_private.gaps (id, from_ns, to_ns, reason, source, symbol)
            select %(now)s + row_number() over (), since_ns, %(now)s + {SECOND}, status, source, symbol
            from ended where status = 'paused'""",
            values,
        )
        connection.execute(
            f"""insert into ticklane_private.statuses select source, symbol, %(status)s, %(from)s
            from ticklane_private.series where {chosen} and %(status)s <> 'active' on conflict do nothing""",
            values,
        )
        return int(scalar(connection, f"select count(*) from ticklane_private.series where {chosen}", values))
