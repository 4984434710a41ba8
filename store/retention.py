"""Removes what has outlived its use: expired ticks, old ledger rows, rejects and events."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from lanes.policy import Policy
from lanes.table import SeriesTable
from lanes.units import DAY, FOREVER
from store import ledger, notes, rejects
from store.arrays import array
from store.database import Database, Session
from store.errors import StoreAwayError
from store.schema import Connection, day_start, drop_day, drop_series, is_partitioned, may_compress, scalar, stored_days

log = logging.getLogger("ticklane")

_PERIOD_S = 60
_RETRY_S = 5
_HOUR_S = 3_600
# Late ticks and backfills are cheap until their chunk is compressed.
_COMPRESS_AFTER_DAYS = 7


class Retention:
    """Runs on a thread of its own. Ticks go a UTC day at a time, once the whole day is older than `keep_ticks`."""

    def __init__(self, database: Database, table: SeriesTable, oldest_spilled: Callable[[], int]) -> None:
        self.session = Session(database, "ret")
        self.due = threading.Event()
        self._database = database
        self._table = table
        self._oldest_spilled = oldest_spilled
        self._enforced: tuple[Policy, int] | None = None

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self.due.clear()
            try:
                self.enforce(time.time_ns())
                self.due.wait(_PERIOD_S)
            except StoreAwayError as error:
                if not stop.is_set():
                    log.warning("Retention is put off: %s", error)
                self.due.wait(_RETRY_S)

    def enforce(self, now_ns: int) -> None:
        policy = self._table.policy
        with self.session.use() as connection:
            # Writers queue behind a drop that waits for a long reader, so it gives way.
            connection.execute("set lock_timeout = '500ms'")
        with self.session.use(patient=True) as connection:
            ledger.prune(connection, self._database.who.instance, self._oldest_spilled())
            if self._database.fleet and self._database.fleet.owner("*") != self._database.who.instance:
                return
            self._expire(connection, policy, now_ns)
            notes.prune(connection)
            rejects.prune(connection)
            if may_compress(connection):
                self.session.expect_reply(6 * _HOUR_S)
                _compress(connection, now_ns // DAY - _COMPRESS_AFTER_DAYS)

    def _expire(self, connection: Connection, policy: Policy, now_ns: int) -> None:
        first_kept = {c.name: (now_ns - c.keep_ticks_ns) // DAY for c in policy.classes if c.keep_ticks_ns < FOREVER}
        if not first_kept:
            return
        days = [day for day in stored_days(connection) if day < max(first_kept.values())]
        enforced = (policy, sum(first_kept.values()))
        if enforced == self._enforced:
            # Nothing has expired since the last round, unless it came late.
            query = "select min(from_ns) from ticklane_private.batches where committed > now() - interval '5 minutes'"
            oldest_ns = scalar(connection, query)
            days = [day for day in days if oldest_ns is not None and day >= oldest_ns // DAY]
        if days:
            self._remove(connection, policy, first_kept, days)
        self._enforced = enforced

    def _remove(self, connection: Connection, policy: Policy, first_kept: dict[str, int], days: list[int]) -> None:
        members = defaultdict[str, list[int]](list, {c.name: [] for c in policy.classes if c.store == "ticks"})
        for identity, series in connection.execute("select id, source || ':' || symbol from ticklane_private.series"):
            members[policy.class_of(series).name].append(identity)
        for name in first_kept.keys() & members.keys():
            connection.execute(
                """update ticklane_private.series set expired_ns = %(ns)s where id in (
                    select id from ticklane_private.series where id = any(%(ids)s::int8[])
                        and (expired_ns is null or expired_ns < %(ns)s) order by id for update)""",
                {"ns": first_kept[name] * DAY, "ids": array(np.array(members[name], np.int64))},
            )
        for day in days:
            self.session.expect_reply(_HOUR_S)
            expired = [name for name in members if day < first_kept.get(name, day)]
            if len(expired) == len(members):
                drop_day(connection, day)
            elif identities := [identity for name in expired for identity in members[name]]:
                drop_series(connection, identities, day)


def _compress(connection: Connection, before_day: int) -> None:
    """Compress the oldest chunk that is due. Only the Timescale licence has this."""
    if is_partitioned(connection):
        return
    ours = "(hypertable_schema, hypertable_name) = ('ticklane_private', 'ticks')"
    chunk = scalar(
        connection,
        f"""select format('%%I.%%I', chunk_schema, chunk_name) from timescaledb_information.chunks
        where {ours} and not is_compressed and range_end <= %s order by range_start limit 1""",
        [day_start(before_day)],
    )
    if chunk:
        if not scalar(connection, f"select compression_enabled from timescaledb_information.hypertables where {ours}"):
            connection.execute(
                """alter table ticklane_private.ticks set (timescaledb.compress,
                timescaledb.compress_segmentby = 'series', timescaledb.compress_orderby = 'time')"""
            )
        connection.execute("select compress_chunk(%s::regclass, if_not_compressed => true)", [chunk])
