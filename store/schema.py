"""Versioned migrations, and the day-long chunks that hold ticks."""

import logging
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql

from store import views
from store.errors import StoreRefusedError
from store.tick_stores import or_clickhouse

log = logging.getLogger("ticklane")

type Connection = psycopg.Connection[Any]

MIGRATIONS = sorted(Path(__file__).with_name("migrations").glob("*.sql"))
TICKS = "ticklane_private.ticks"
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


# The advisory lock under which a new store is made. Its high bytes spell `tickln`.
_FIRST_LOCK = 0x7469636B6C6E_0001


def lock(connection: Connection) -> None:
    """Take turns with other daemons and commands, until the transaction ends. No party's login can hold this lock."""
    connection.execute("lock ticklane_private.migrations in exclusive mode")


def hold(connection: Connection, *, alone: bool = False) -> None:
    """Keep the fleet's plan as it is until the transaction ends, or `alone`, keep every writer out."""
    connection.execute(f"lock ticklane_private.turns in {'exclusive' if alone else 'row share'} mode")


def scalar(connection: Connection, query: str | sql.Composed, parameters: Any = None, *, binary: bool = False) -> Any:
    row = connection.execute(query, parameters, binary=binary).fetchone()
    return None if row is None else row[0]


def _version(connection: Connection) -> int:
    if not scalar(
        connection, "select count(*) from pg_tables where (schemaname, tablename) = ('ticklane_private', 'migrations')"
    ):
        return 0
    version: int = scalar(connection, "select coalesce(max(version), 0) from ticklane_private.migrations")
    if version > len(MIGRATIONS):
        raise StoreRefusedError(
            f"The store has schema version {version}, which is newer than this program's {len(MIGRATIONS)}. "
            "Upgrade ticklane."
        )
    return version


def _enable_timescale(connection: Connection) -> None:
    # Asking for the extension on a server that has not preloaded it would end the session.
    if scalar(connection, "select current_setting('timescaledb.disable_load', true)") != "off":
        log.info("This PostgreSQL does not load TimescaleDB, so ticks go into time partitions")
        return
    try:
        with connection.transaction():
            connection.execute("create extension if not exists timescaledb")
    except psycopg.errors.InsufficientPrivilege:
        log.warning("This role may not create the TimescaleDB extension, so ticks go into time partitions")


def migrate(connection: Connection) -> None:
    """Bring the schema up to date. Daemons that start together take turns."""
    if (version := _version(connection)) == len(MIGRATIONS):
        return
    with connection.transaction():
        lock(connection) if version else connection.execute("select pg_advisory_xact_lock(%s)", [_FIRST_LOCK])
        version = _version(connection)
        if not version:
            if (encoding := scalar(connection, "show server_encoding")) not in ("UTF8", "SQL_ASCII"):
                raise StoreRefusedError(f"The database's encoding is {encoding}. Symbols need one created as UTF8.")
            _enable_timescale(connection)
            connection.execute("create schema if not exists ticklane_private")
            connection.execute(
                "create table ticklane_private.migrations (version int4 primary key, applied timestamptz default now())"
            )
        for number, path in enumerate(MIGRATIONS[version:], version + 1):
            connection.execute(path.read_bytes())
            connection.execute("insert into ticklane_private.migrations values (%s)", [number])
        if version < len(MIGRATIONS):
            views.define(connection)


def is_partitioned(connection: Connection) -> bool:
    """Tell whether ticks are in PostgreSQL's own partitions, and not in a hypertable."""
    return bool(scalar(connection, "select relkind = 'p' from pg_class where oid = 'ticklane_private.ticks'::regclass"))


def may_compress(connection: Connection) -> bool:
    """Tell whether TimescaleDB runs under the licence that has compression."""
    return bool(scalar(connection, "select current_setting('timescaledb.license', true)") == "timescale")


def day_start(day: int) -> datetime:
    return _EPOCH + timedelta(days=day)


def timestamp(time_ns: int) -> datetime:
    """Give the microsecond that a time lies in."""
    return _EPOCH + timedelta(microseconds=time_ns // 1_000)


def _partition(day: int) -> str:
    return f"ticks_{day_start(day):%Y%m%d}"


def add_partitions(connection: Connection, days: Iterable[int]) -> None:
    """Make the partitions that are missing. Attaching one, unlike creating it in place, waits for no reader."""
    with connection.transaction():
        lock(connection)
        for day in set(days) - set(stored_days(connection)):
            name = sql.Identifier("ticklane_private", _partition(day))
            statements = """create table {0} (like ticklane_private.ticks including all);
                alter table ticklane_private.ticks attach partition {0} for values from ({1}) to ({2})"""
            connection.execute(sql.SQL(statements).format(name, day_start(day), day_start(day + 1)))


@or_clickhouse
def stored_days(connection: Connection) -> list[int]:
    """List the days since 1970 that have a chunk or a partition."""
    if is_partitioned(connection):
        query = """select to_date(right(relname, 8), 'YYYYMMDD') - date '1970-01-01'
            from pg_inherits join pg_class on oid = inhrelid where inhparent = 'ticklane_private.ticks'::regclass"""
    else:
        query = """select (range_start at time zone 'UTC')::date - date '1970-01-01' from timescaledb_information.chunks
            where (hypertable_schema, hypertable_name) = ('ticklane_private', 'ticks')"""
    return sorted(day for (day,) in connection.execute(query))


def chunk_of(connection: Connection, day: int) -> str | None:
    """Name the hypertable's chunk of a day, if it exists and holds plain rows."""
    query = """select format('%%I.%%I', chunk_schema, chunk_name) from timescaledb_information.chunks
        where (hypertable_schema, hypertable_name) = ('ticklane_private', 'ticks')
            and (range_start, range_end) = (%s, %s) and not is_compressed"""
    name: str | None = scalar(connection, query, [day_start(day), day_start(day + 1)])
    return name


@or_clickhouse
def drop_day(connection: Connection, day: int) -> None:
    if is_partitioned(connection):
        connection.execute(sql.SQL("drop table {}").format(sql.Identifier("ticklane_private", _partition(day))))
    else:
        query = "select drop_chunks('ticklane_private.ticks', older_than => %s, newer_than => %s)"
        connection.execute(query, [day_start(day + 1), day_start(day)])


@or_clickhouse
def drop_series(connection: Connection, identities: list[int], day: int) -> None:
    query = "delete from ticklane_private.ticks where series = any(%b::int8[]) and time >= %s and time < %s"
    connection.execute(query, [identities, day_start(day), day_start(day + 1)])
