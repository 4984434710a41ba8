"""Parties' logins to the database."""

import contextlib
import re
import secrets

import psycopg
from psycopg import sql

from store import views
from store.schema import Connection, lock, scalar

CONNECTIONS_MAX = 10


def _name_of(connection: Connection, party: str) -> str | None:
    query = "select name from ticklane_private.logins join pg_roles on rolname = name where party = %s"
    name: str | None = scalar(connection, query, [party])
    return name


def _add_role(connection: Connection, party: str) -> str:
    # Roles are shared by all of a server's databases.
    name = f"ticklane_{re.sub(r'[/-]', '_', party.lower())[:44] or 'parties'}_{secrets.token_hex(4)}"
    connection.execute(sql.SQL("create role {}").format(sql.Identifier(name)))
    query = "insert into ticklane_private.logins values (%s, %s) on conflict (party) do update set name = excluded.name"
    connection.execute(query, [party, name])
    return name


def _add_group(connection: Connection) -> str:
    name = _add_role(connection, "")
    views.define(connection)
    connection.execute(
        sql.SQL(
            "grant connect on database {1} to {0}; grant usage on schema ticklane to {0}; grant select on {2} to {0}"
        ).format(
            sql.Identifier(name),
            sql.Identifier(connection.info.dbname),
            sql.SQL(", ").join(sql.Identifier("ticklane", view) for view in views.FOR_PARTIES),
        )
    )
    return name


def create(connection: Connection, party: str) -> tuple[str, str]:
    """Give a party's role and its new password. The server only gets the password's hash."""
    password = secrets.token_urlsafe(24)
    with connection.transaction():
        lock(connection)
        group = _name_of(connection, "") or _add_group(connection)
        name = _name_of(connection, party) or _add_role(connection, party)
        verifier = connection.pgconn.encrypt_password(password.encode(), name.encode(), b"scram-sha-256").decode()
        statements = """alter role {0} login connection limit {1} password {2}; grant {3} to {0};
            alter role {0} set search_path = ticklane, public; alter role {0} set default_transaction_read_only = on;
            alter role {0} set idle_in_transaction_session_timeout = '1min'"""
        connection.execute(
            sql.SQL(statements).format(sql.Identifier(name), CONNECTIONS_MAX, verifier, sql.Identifier(group))
        )
    return name, password


def revoke(connection: Connection, party: str) -> None:
    """Sessions that are open see nothing from their next transaction on."""
    if not (name := _name_of(connection, party)):
        raise ValueError(f"{party} has no login")
    with connection.transaction():
        connection.execute("delete from ticklane_private.logins where party = %s", [party])
        statements = sql.SQL("alter role {0} nologin; revoke {1} from {0}")
        connection.execute(statements.format(sql.Identifier(name), sql.Identifier(str(_name_of(connection, "")))))
    with contextlib.suppress(psycopg.errors.DependentObjectsStillExist):
        connection.execute(sql.SQL("drop role {}").format(sql.Identifier(name)))
