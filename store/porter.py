"""Follows the rules of access, on a connection that nothing else can hold up."""

import logging
import threading
from collections.abc import Callable

from lanes.access import Rules
from lanes.table import SeriesTable
from store import access, ledger
from store.database import Database, Session
from store.errors import StoreAwayError

log = logging.getLogger("ticklane")

_PERIOD_S = 0.5


class Porter:
    """Runs on a thread of its own. It also ends other daemons' stuck sessions, which the writers cannot do."""

    def __init__(self, database: Database, table: SeriesTable, on_rules: Callable[[Rules], None]) -> None:
        self.session = Session(database, "porter")
        self._database, self._table, self._on_rules = database, table, on_rules
        self._version, self._owners = "", table.policy.owners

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
                connection.execute(f"listen {access.CHANNEL}")
            if (owners := self._table.policy.owners) != self._owners:
                access.save_owners(connection, owners)
                self._owners = owners
            if (version := access.version(connection)) != self._version:
                self._on_rules(access.read(connection))
                self._version = version
            if not self.session.problem:
                ledger.end_blockers(connection, self._database.who)
                list(connection.notifies(timeout=_PERIOD_S, stop_after=1))
