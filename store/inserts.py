"""Makes an insert into ClickHouse part of a PostgreSQL transaction.

The insert's row in the ledger is committed first, and the batch's transaction confirms it by deleting that row. So an
insert whose row is still there has no candles and no position, and is sent again or undone.
"""

import secrets
import zlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lanes.table import SeriesTable
from lanes.tick import Ticks
from lanes.units import DAY
from store.clickhouse import ClickHouse
from store.clickhouse_table import DAY_OF, Client, to_arrow
from store.schema import Connection
from store.sink import days_of


class _Attempt(NamedTuple):
    batch: int
    days: list[int]
    content: tuple[int, int]


def _undo(client: Client, batch: int, days: list[int]) -> None:
    """Using up the insert's tokens first keeps one that is still on its way from landing afterwards."""
    for day in days:
        client.insert(
            pa.table({"time": pa.array([day * DAY], pa.timestamp("ns", "UTC")), "batch": [batch]}), f"{batch} {day}"
        )
        client.delete(day, f"batch = {batch}")


def undo_unconfirmed(connection: Connection, client: Client, instances: list[str] | None) -> None:
    """Run it in a transaction, while no writer of these instances, or of any, has one open."""
    query = (
        "delete from ticklane_private.inserts where coalesce(instance = any(%s::text[]), true) returning batch, days"
    )
    for batch, days in connection.execute(query, [instances]).fetchall():
        _undo(client, batch, days)


class Inserter:
    """Owned by one writer, which calls `write` once in each batch's transaction."""

    def __init__(self, table: SeriesTable, store: ClickHouse, instance: str) -> None:
        self._table, self._store, self._instance = table, store, instance
        self._attempt: _Attempt | None = None

    def begin(self) -> None:
        self._store.unconfirmed = self._attempt.batch if self._attempt else 0

    def write(self, connection: Connection, ticks: Ticks) -> None:
        client, content = self._store.client, (len(ticks), zlib.crc32(np.array(ticks["arrival"]).data))
        self._store.unconfirmed = 0
        if earlier := self._attempt:
            if earlier.content == content:
                self._send(connection, earlier, ticks)
                chosen = f"{DAY_OF} in {earlier.days} and batch = {earlier.batch}"
                found = client.query(f"select count() as found from {client.table} where {chosen}")
                if found["found"][0].as_py() == len(ticks) and self._confirm(connection, earlier):
                    return
            _undo(client, earlier.batch, earlier.days)
            self._store.note_ahead("delete from ticklane_private.inserts where batch = %s", [earlier.batch])
            self._attempt = None
        if len(ticks):
            self._attempt = attempt = _Attempt(secrets.randbits(62) + 1, days_of(ticks).tolist(), content)
            self._send(connection, attempt, ticks)
            self._confirm(connection, attempt)

    def committed(self) -> None:
        self._attempt = None

    def _confirm(self, connection: Connection, attempt: _Attempt) -> bool:
        return bool(
            connection.execute("delete from ticklane_private.inserts where batch = %s", [attempt.batch]).rowcount
        )

    def _send(self, connection: Connection, attempt: _Attempt, ticks: Ticks) -> None:
        statement = "insert into ticklane_private.inserts values (%s, %s, %s) on conflict do nothing"
        self._store.note_ahead(statement, [attempt.batch, self._instance, attempt.days])
        # If our transaction is still alive now, whoever takes over later finds the note.
        connection.execute("select")
        for day in attempt.days:
            own = ticks.compress(ticks["time"] // DAY == day) if attempt.days[1:] else ticks
            self._store.client.insert(to_arrow(self._table, own, attempt.batch), f"{attempt.batch} {day}")
