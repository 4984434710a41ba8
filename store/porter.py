"""Follows what others change in the store: the rules of access, and in a fleet the plan and the letters."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

import psycopg

from lanes.access import Rules
from lanes.engine import Engine
from lanes.notes import GAPS_MAX
from store import access, fleet, ledger, letters, notes
from store.database import Database, Session
from store.errors import StoreAwayError
from store.schema import Connection, scalar

log = logging.getLogger("ticklane")

_PERIOD_S = 0.5


class Porter:
    """Runs on a thread of its own. It also ends other daemons' stuck sessions, which the writers cannot do."""

    def __init__(self, database: Database, engine: Engine, on_rules: Callable[[Rules], None]) -> None:
        self.session = Session(database, "porter")
        self._database, self._engine, self._table, self._on_rules = database, engine, engine.table, on_rules
        self._reviewed = 0.0
        self._version, self._owners = "", engine.table.policy.owners

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                self._turn()
            except StoreAwayError as error:
                log.debug("The porter is waiting for the store: %s", error)
                stop.wait(_PERIOD_S / 2)

    def _turn(self) -> None:
        with self.session.use() as connection:
            if self.session.problem:
                connection.execute(f"listen {access.CHANNEL}; listen {fleet.CHANNEL}; set lock_timeout = '500ms'")
            if (owners := self._table.policy.owners) != self._owners:
                access.save_owners(connection, owners)
                self._owners = owners
            if (version := access.version(connection)) != self._version:
                if self._version:
                    # Resuming a series leaves a gap.
                    self._engine.notes.know(notes.newest_gaps(connection, GAPS_MAX, "paused"))
                self._on_rules(access.read(connection))
                self._version = version
            if not self.session.problem:
                self._look_after(connection)
                list(connection.notifies(timeout=_PERIOD_S, stop_after=1))

    def _look_after(self, connection: Connection) -> None:
        own, lanes = self._database.fleet, self._engine.lanes
        assert own
        if is_due := time.monotonic() > self._reviewed + _PERIOD_S:
            self._reviewed = time.monotonic()
            ledger.end_blockers(connection, self._database.who)
        # Waiting for a writer that is stuck would keep us from ending it.
        with contextlib.suppress(psycopg.errors.LockNotAvailable):
            own.tell(connection, self.session.expect_reply)
            if scalar(connection, "select version from ticklane_private.fleet") != own.version:
                own.follow(connection)
            if is_due:
                own.review(connection)
        for lane in letters.waiting_lanes(connection, self._database.who.instance, len(lanes)) if own.written else ():
            lanes[lane].has_mail = True
            lanes[lane].has_work.set()
