"""Writes everything but ticks: gaps, rejects, events, the catalogue and the heartbeat."""

import logging
import threading
import time
from collections.abc import Callable

from lanes.engine import Engine
from lanes.notes import GAPS_MAX
from lanes.table import SymbolMap
from store import catalogue, ledger, notes, symbols
from store.database import Database, Session
from store.errors import StoreAwayError
from store.rejects import save_rejects

log = logging.getLogger("ticklane")

_PERIOD_S = 0.5


class Keeper:
    """Runs on a thread of its own. `safe_ns` gives the time before which every tick is stored or in a noted gap."""

    def __init__(
        self, database: Database, engine: Engine, safe_ns: Callable[[], int], on_edit: Callable[[SymbolMap], None]
    ) -> None:
        self._on_edit, self._map_version = on_edit, ""
        self.session = Session(database, "keep")
        self._database = database
        self._engine = engine
        self._safe_ns = safe_ns
        self._changes = catalogue.Changes(engine.table, engine.window.all_taken)
        self._preloaded = False
        self._rounds = 0

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                self.save()
                self._preload()
            except StoreAwayError as error:
                log.debug("The keeper is waiting for the store: %s", error)
            stop.wait(_PERIOD_S)

    def save(self, *, stopped: bool = False) -> None:
        waiting, who = self._engine.notes, self._database.who
        with self.session.use() as connection:
            assert self._database.start
            if (version := symbols.version(connection)) != self._map_version:
                self._on_edit(symbols.read(connection))
                self._map_version = version
            # The heartbeat is read first and commits with the gaps, so it never passes a loss that is not written.
            safe_ns = self._safe_ns()
            gaps, rejects, events = waiting.gaps(), waiting.rejects(), list(waiting.events.copy())
            with connection.transaction():
                ledger.check_fence(connection, who, self._database.start)
                if gaps:
                    notes.save_gaps(connection, gaps)
                if rejects:
                    save_rejects(connection, rejects)
                if events:
                    notes.save_events(connection, who.instance, events)
                connection.execute(
                    """insert into ticklane_private.instances values (%s, %s, %s, %s) on conflict (name)
                    do update set epoch = excluded.epoch, safe_ns = excluded.safe_ns, stopped = excluded.stopped""",
                    [who.instance, who.epoch, safe_ns, stopped],
                )
            waiting.written(gaps, rejects, events)
            catalogue.save_listings(connection, self._engine.table)
            self._rounds += 1
            if stopped or self._rounds % 2:
                self._changes.save(connection, everything=stopped)

    def _preload(self) -> None:
        if not self._preloaded:
            with self.session.use() as connection:
                self._engine.notes.recall(notes.newest_gaps(connection, GAPS_MAX))
                found = catalogue.recent(connection, self._engine.table.capacity // 2)
            for source in catalogue.preload(self._engine.table, found):
                self._engine.sources.expect(source, time.time_ns())
            self._preloaded = True
