"""Connections to PostgreSQL that notice a silent link."""

import contextlib
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from lanes.engine import Engine
from store import access, clickhouse_table, ledger, moving
from store.clickhouse import ClickHouse
from store.errors import OccupiedError, StoreAwayError, StoreRefusedError
from store.fleet import StoreFleet
from store.recovery import recover
from store.schema import Connection, lock, migrate
from store.tick_stores import Linked

# A URL may override each of these.
_DEFAULTS = {
    "target_session_attrs": "read-write",
    "connect_timeout": "2",
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "keepalives_count": "3",
}
# A batch takes a tenth of a second. A store that is merely slow earns more patience each time it is cut off.
_PATIENCE_S = 4.0
_PATIENCE_MAX_S = 600.0
NOT_TRIED = "not connected yet"


def connection_options(url: str) -> dict[str, Any]:
    try:
        options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url) | {"client_encoding": "UTF8"}
    except psycopg.ProgrammingError:
        # libpq's own message may quote the password.
        raise StoreRefusedError(
            "store: this is not a PostgreSQL URL, such as postgresql://user@host/database"
        ) from None
    if "@" in str(options.get("host", "")).lstrip("@"):
        raise StoreRefusedError("store: write an @ in the password as %40")
    return options


class Database:
    """Shared by every thread. The first session to connect takes over from the instance's last run."""

    def __init__(
        self, url: str, who: ledger.Identity, engine: Engine, *, ticks_url: str | None = None, only_alone: bool = False
    ) -> None:
        """With `only_alone`, it takes over from nobody who is still connected, and ignores a fleet's plan."""
        self.fleet = None if only_alone else StoreFleet(engine)
        engine.share.name, table = who.instance, engine.table
        self._only_alone = only_alone
        self.options = connection_options(url)
        self.ticks_address = clickhouse_table.parse(ticks_url) if ticks_url else None
        self.who = who
        self.start: ledger.Start | None = None
        self.sessions: list[Session] = []
        self._table = table
        self._starting = threading.Lock()

    def prepare(self, connection: Linked, progress: Callable[[], None]) -> None:
        with self._starting:
            progress()
            migrate(connection)
            if not self.start:
                if not self._only_alone:
                    ledger.end_earlier_runs(connection, self.who)
                with connection.transaction():
                    lock(connection)
                    if self._only_alone and (others := ledger.others(connection, self.who)):
                        raise OccupiedError(others)
                    other = connection.clickhouse
                    is_alone = not ledger.others(connection, self.who, started=True)
                    moving.check(connection, other.client if other else None, is_alone=is_alone)
                    started = ledger.start(connection, self.who, self._table.lanes)
                access.save_owners(connection, self._table.policy.owners)
                if self.fleet:
                    self.fleet.start(connection, progress, is_alone=is_alone)
                else:
                    with connection.transaction():
                        recover(connection, None, bool, self._table, progress, ends=True)
                self.start = started
        if not self.ticks_address:
            moving.check_unmoved(connection)
        ledger.check_fence(connection, self.who, self.start)

    def drop(self, session: Session) -> None:
        session.close()
        self.sessions.remove(session)
        if session.clickhouse:
            session.clickhouse.client.close()

    def cut_silent(self) -> None:
        for session in self.sessions[:]:
            session.cut_if_silent()


class Session:
    """One thread's connection, opened when needed. Another thread may cut it, which fails what is under way."""

    def __init__(self, database: Database, role: str, *, time_limit_s: int = 0) -> None:
        self.problem: str | None = NOT_TRIED
        self._database = database
        self._role = role
        self._time_limit_s = time_limit_s
        self.clickhouse: ClickHouse | None = None
        if database.ticks_address:
            client = clickhouse_table.Client(database.ticks_address, time_limit_s)
            self.clickhouse = ClickHouse(client, lambda: Session(database, "ahead"))
        self._connection: Connection | None = None
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()
        self._patience_s = _PATIENCE_S
        self._deadline: float | None = None
        self._was_cut = False
        database.sessions.append(self)

    @contextlib.contextmanager
    def use(self, *, patient: bool = False) -> Iterator[Connection]:
        """Lend the connection. Any failure closes it and becomes a StoreAwayError."""
        try:
            connection = self._connection or self._connect()
            started = time.monotonic()
            self.expect_reply(_PATIENCE_MAX_S if patient else None)
            yield connection
            self._patience_s = max(_PATIENCE_S, 2 * (time.monotonic() - started), self._patience_s * 0.99)
            self.problem = None
        except psycopg.Error as error:
            self.problem = "it did not answer in time" if self._was_cut else " ".join(str(error).split())
            self.close()
            # A failed connection is left in a cycle, and those would pile up through an outage.
            traceback.clear_frames(error.__traceback__)
            raise StoreAwayError(self.problem) from error
        finally:
            self._deadline = None

    def expect_reply(self, within_s: float | None = None) -> None:
        """Start the wait anew, as long work makes progress."""
        self._deadline = time.monotonic() + (within_s or self._patience_s) + self._time_limit_s

    def cut_if_silent(self) -> None:
        deadline = self._deadline
        if deadline and time.monotonic() > deadline and not self._was_cut:
            self._patience_s = min(2 * self._patience_s, _PATIENCE_MAX_S)
            self.cut()

    def cut(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._socket:
                self._was_cut = True
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            for part in (self._connection, self._socket):
                if part is not None:
                    part.close()
            self._connection = self._socket = None
            self._was_cut = False

    def _connect(self) -> Connection:
        options = dict(self._database.options)
        options["application_name"] = self._database.who.application(self._role)
        connection = Linked.connect(autocommit=True, prepare_threshold=None, **options)
        connection.clickhouse = self.clickhouse
        with self._lock:
            self._connection, self._socket = connection, socket.socket(fileno=os.dup(connection.fileno()))
        self.expect_reply()
        # Upstream data is deleted once a commit returns, so a commit has to be real. A bitmap scan loses the
        # index's order, and cannot stop at the end of a page.
        connection.execute(
            """set jit = off; set enable_bitmapscan = off; set statement_timeout = 0;
            set default_transaction_isolation = 'read committed';
            select set_config('synchronous_commit', 'local', false)
            where current_setting('synchronous_commit') = 'off'"""
        )
        # Waiting for another session to take over is no silence.
        self._deadline = None
        self._database.prepare(connection, self.expect_reply)
        if self._time_limit_s:
            connection.execute("select set_config('statement_timeout', %s, false)", [f"{self._time_limit_s}s"])
        return connection
