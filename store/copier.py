"""Writes a batch's ticks to PostgreSQL, and finds those that it refuses."""

import time
from collections.abc import Callable

import numpy as np
import orjson
import psycopg

from lanes.kernel import Int64s
from lanes.table import SeriesTable
from lanes.tick import Reject, Ticks, plain_fields
from lanes.units import DAY
from store.copy import Encoder
from store.schema import TICKS, Connection, add_partitions, chunk_of, is_partitioned, may_compress
from store.sink import BATCH_ROWS_MAX, days_of

_MANY_ROWS = 20_000
# Errors about a row: bad data, a broken constraint, or a trigger's exception.
_ROW_ERRORS = (psycopg.DataError, psycopg.IntegrityError, psycopg.errors.RaiseException)


class RowRefusedError(Exception):
    """The database refuses some row of a COPY."""


class Copier:
    """Owned by one writer. It calls `aim` before each batch's transaction, and `write` or `isolate` inside it."""

    def __init__(self, table: SeriesTable, progress: Callable[[], None]) -> None:
        self._table, self._progress = table, progress
        self._encoder = Encoder(table, BATCH_ROWS_MAX)
        self._partitions: set[int] | None = None
        self._chunks: dict[int, str | None] = {}
        self._may_compress = True
        self._target = TICKS

    def open(self, connection: Connection) -> None:
        """Forget the partitions and chunks, which retention may have dropped."""
        self._chunks, self._may_compress = {}, may_compress(connection)
        self._partitions = set() if is_partitioned(connection) else None

    def aim(self, connection: Connection, ticks: Ticks, span: tuple[int, int] | None) -> None:
        if self._partitions is None:
            self._target = (span and self._own_chunk(connection, span, len(ticks))) or TICKS
        elif days := set(days_of(ticks).tolist()) - self._partitions:
            add_partitions(connection, days)
            self._partitions |= days

    def write(self, connection: Connection, ticks: Ticks) -> None:
        encoded = self._encoder.encode(ticks)
        try:
            with connection.cursor().copy(encoded.statement(self._target)) as copy:
                copy.write(encoded.data)
        except _ROW_ERRORS as error:
            raise RowRefusedError(error.diag.message_primary) from error

    def isolate(self, connection: Connection, ticks: Ticks, rows: Int64s) -> dict[int, Reject]:
        """Store the rows that the database takes, halving to find those that it does not."""
        self._progress()
        try:
            with connection.transaction():
                self.write(connection, ticks.take(rows))
        except RowRefusedError as error:
            if len(rows) == 1:
                return {int(rows[0]): self._reject(ticks[rows[0]], f"the database refused the row: {error}")}
            first, second = np.array_split(rows, 2)
            return self.isolate(connection, ticks, first) | self.isolate(connection, ticks, second)
        return {}

    def _own_chunk(self, connection: Connection, span: tuple[int, int], count: int) -> str | None:
        """Name the chunk that a batch lies within. Writing to it spares TimescaleDB the routing of each row.

        An older day is only worth the look-up for many rows, and only safe where nothing can compress it meanwhile.
        """
        if (day := span[0] // DAY) != span[1] // DAY:
            return None
        if day != time.time_ns() // DAY and (count < _MANY_ROWS or self._may_compress):
            return None
        if not self._chunks.get(day):
            self._chunks = dict(list(self._chunks.items())[-2:]) | {day: chunk_of(connection, day)}
        return self._chunks[day]

    def _reject(self, tick: np.void, reason: str) -> Reject:
        name = self._table.names[tick["slot"]]
        source, _, symbol = name.series.partition(":")
        return Reject(
            int(tick["arrival"]), source, reason, orjson.dumps(plain_fields(tick, symbol, name.point)), format="ticks"
        )
