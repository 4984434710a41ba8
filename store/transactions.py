"""One lane's transactions, on TimescaleDB or plain PostgreSQL, with the ticks there or in ClickHouse."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from lanes.bars import Bars
from lanes.duplicates import Written, firsts
from lanes.engine import Engine
from lanes.kernel import Bools, Int64s
from lanes.lane import Batch
from lanes.loading import Load, Revisions
from lanes.notes import Gap
from lanes.share import void
from lanes.table import STORE_CANDLES, TableFullError
from lanes.tick import LATEST, NEVER, Reject, Ticks
from lanes.units import DAY
from store import catalogue, fleet, imported, leases, ledger, letters, loads, notes, twins
from store.candler import Candler
from store.copier import Copier, RowRefusedError
from store.database import Database, Session
from store.errors import StoreAwayError
from store.inserts import Inserter
from store.levels import Roller
from store.rejects import revise, save_rejects
from store.schema import Connection
from store.sink import BATCH_ROWS_MAX, FILES, INSERT_ROWS_MAX, REPLAY, SAVE_CANDLES, Outcome
from store.ticks import Removal, Removed, remove

log = logging.getLogger("ticklane")

# The spans of this many batches are remembered, in case a failover undoes them.
_SPANS = 1 << 16
# Each insert makes a part in ClickHouse, which has to merge them.
_INSERT_PAUSE_S = 0.15
_DECISION_S = 10


class StoreSink:
    """Owned by the lane's writer."""

    def __init__(self, database: Database, engine: Engine, lane: int, *, spilled_ns: int) -> None:
        """`spilled_ns` is the newest time in the spill that was found at the start, which any lane may write."""
        self.session = Session(database, f"w{lane}.")
        self._database = database
        self._engine = engine
        self._table = engine.table
        self._lane = lane
        self._floor_ns = spilled_ns
        self._copier = Copier(engine.table, self.session.expect_reply)
        self._written = Written(engine.table.capacity)
        self._catalogued = np.zeros(engine.table.capacity, np.bool_)
        self._new_heads = np.empty(0, np.int32)
        self._spans = np.full((_SPANS, 2), (LATEST, NEVER))
        self._number = 0
        self._share = engine.lanes[lane].share
        self._suspects_rows = False
        self._candler = Candler(engine.table, engine.minutes, lane, self.session.expect_reply)
        self._roller = Roller(engine.table, lane)
        self._unsaved: tuple[int, int] | None = None
        self._plan: fleet.Written | None = None
        other = self.session.clickhouse
        self._inserter = Inserter(engine.table, other, database.who.instance) if other else None
        self.pause_s = _INSERT_PAUSE_S if other else 0
        self.rows_max = INSERT_ROWS_MAX if other else BATCH_ROWS_MAX

    @property
    def has_unsaved(self) -> bool:
        return self._candler.has_unsaved

    def open(self) -> bool:
        with self.session.use() as connection:
            assert self._database.start
            self._floor_ns = max(self._floor_ns, self._database.start.newest_ns)
            self._copier.open(connection)
            self._candler.floor_ns = self._floor_ns
            number = self._number or self._database.start.numbers[self._lane]
            settled = ledger.settle(connection, self._database.who, self._lane, number)
        self._on_commit() if settled.committed else self._candler.discard()
        if settled.survived < number:
            self._record_undone(settled.survived + 1, number)
        self._number = settled.number
        if self._database.fleet:
            self._database.fleet.is_decided.wait(_DECISION_S)
        return settled.committed

    def resume(self, batch: Batch) -> int:
        with self.session.use() as connection:
            name = self._database.who.instance if self._database.fleet and self._database.fleet.written else None
            committed = ledger.positions_between(connection, name, batch.input, int(batch.positions[0]), batch.end)
        return int(np.flatnonzero(np.isin(batch.positions, committed)).max(initial=-1)) + 1

    def stage(self, batch: Batch, *, foreign: bool) -> Outcome:
        try:
            with self.session.use() as connection:
                return self._stage(connection, batch, foreign=foreign)
        except RowRefusedError:
            self._suspects_rows = True
        try:
            with self.session.use() as connection:
                connection.execute("rollback")
                self._copier.open(connection)
                return self._stage(connection, batch, foreign=foreign)
        finally:
            self._suspects_rows = False

    def commit(self) -> None:
        with self.session.use() as connection:
            ledger.commit_batch(connection, self._database.who, self._lane, self._number + 1, self._unsaved)
        self._number += 1
        self._catalogued[self._new_heads] = True
        self._on_commit()

    def _on_commit(self) -> None:
        self._candler.commit()
        if self._inserter:
            self._inserter.committed()

    def roll(self) -> bool:
        with self.session.use() as connection:
            return self._roller.turn(
                connection, time.time_ns(), self._database.who.instance if self._database.fleet else None
            )

    def mail(self) -> Batch | None:
        with self.session.use() as connection:
            try:
                return letters.read(connection, self._table, self._database.who.instance, self._lane)
            except TableFullError as error:
                log.error("Ticks from another instance have to wait: %s", error)
                return None

    def stage_removal(self, removal: Removal) -> Removed:
        with self._errand("delete") as connection:
            self._check_ours(connection, removal.slots)
            if len((removed := remove(connection, self._table, removal)).slots):
                self._candler.stage_removal(connection, removed.slots, removed.span, time.time_ns())
        return removed

    def stage_replay(self, batch: Batch, changes: Revisions) -> Outcome:
        outcome = self.stage(batch, foreign=False)
        with self.session.use() as connection:
            revise(connection, changes)
        return outcome

    def stage_bars(self, load: Load, slots: Int64s, bars: Bars) -> None:
        # The ledger's newest time tells a later run how far the store reaches.
        last_ns = min(int(bars["time"].max()) + DAY * (load.candles == "1d"), time.time_ns())
        with self._errand("bars", (last_ns, last_ns)) as connection:
            self._check_ours(connection, slots)
            added = imported.save(connection, self._table, load, slots, bars)
            loads.count(connection, self._share, [load.id], [0], [added], [0])

    def stage_bar_removal(self, load: Load, slot: int, first_ns: int, last_ns: int) -> None:
        with self._errand("bars") as connection:
            self._check_ours(connection, np.array([slot]))
            imported.remove(connection, self._table, load, slot, first_ns, last_ns)

    @contextlib.contextmanager
    def _errand(self, kind: str, span: tuple[int, int] | None = None) -> Iterator[Connection]:
        with self.session.use(patient=True) as connection:
            self._begin_errand(connection, kind, span)
            yield connection

    def _begin_errand(self, connection: Connection, kind: str, span: tuple[int, int] | None = None) -> None:
        self._begin(connection, kind, 0, 0, span)
        self._new_heads, self._unsaved = self._new_heads[:0], self._candler.unsaved_span

    def _begin(
        self, connection: Connection, source: str, position: int, count: int, span: tuple[int, int] | None,
        *, alone: bool = False,
    ) -> None:  # fmt: skip
        """A look-up only settles a duplicate if nobody else is writing the same series, which `alone` makes sure of."""
        number, kept, who = self._number + 1, self._database.fleet, self._database.who
        while True:
            if kept:
                kept.tell(connection, self.session.expect_reply)
            version = ledger.begin_batch(
                connection, who, self._lane, number, source, position, count, span, alone=alone
            )
            if not kept or version == kept.version:
                break
            # The batch's own position must not be taken for a stored one.
            connection.execute("rollback")
            kept.follow(connection)
        self._spans[number % _SPANS] = span or (LATEST, NEVER)
        known, self._plan = self._plan, kept.written if kept else None
        if kept and self._plan and self._plan.flip != (flip := known.flip if known else 0):
            self._floor_ns = max(self._floor_ns, self._plan.newest_ns)
            self._candler.let_go(kept.changed > flip, self._floor_ns)

    def _refuse(self, connection: Connection, why: str) -> NoReturn:
        connection.execute("rollback")
        raise StoreAwayError(why)

    def _check_ours(self, connection: Connection, slots: Int64s) -> None:
        if self._plan and not self._plan.owners.are(self._database.who.instance, slots).all():
            self._refuse(connection, "the series has just moved to another instance")

    def _hand_on(self, connection: Connection, written: fleet.Written, batch: Batch) -> tuple[Bools, Bools]:
        """Flag the ticks that are ours to write, and those that have been left for their owner. The rest are void."""
        name, ticks, kept = self._database.who.instance, batch.ticks, np.ones(len(batch.ticks), np.bool_)
        if batch.input.startswith("ring"):
            if name not in written.plan.members:
                self._refuse(connection, "it belongs to a fleet, which this instance has yet to join on NATS")
            fenced, past_cut = void(written.plan, name, self._engine.share.applied_ns, ticks, self._table)
            self._engine.doubt(ticks.compress(past_cut))
            kept = ~(fenced | past_cut)
        if (sent := kept & letters.foreign(self._table, written, name, self._lane, batch)).any():
            letters.send(connection, self._table, written, name, ticks.compress(sent))
        return kept & ~sent, sent

    def _stage(self, connection: Connection, batch: Batch, *, foreign: bool) -> Outcome:
        ticks, times = batch.ticks, batch.ticks["time"]
        span = (int(times.min()), int(times.max())) if len(ticks) else None
        if not self._inserter:
            self._copier.aim(connection, ticks, span)
        self._begin(connection, batch.input, batch.end, len(ticks), span, alone=foreign)
        if not self._may_write(connection, batch):
            # These ticks are read again, here or by another instance.
            connection.execute("rollback")
            self._begin_errand(connection, "fenced")
            if self._inserter:
                self._inserter.write(connection, ticks[:0])
            return Outcome(np.zeros(len(ticks), np.bool_), [])
        new, sent = np.ones(len(ticks), np.bool_), np.zeros(len(ticks), np.bool_)
        if self._inserter:
            self._inserter.begin()
        if self._plan and len(ticks):
            new, sent = self._hand_on(connection, self._plan, batch)
        if (
            are_first := self._drop_duplicates(connection, ticks if new.all() else ticks.compress(new), batch)
        ) is not None:
            new[new] = are_first
        heads = self._table.slots["head"][ticks["slot"]]
        self._new_heads = np.unique(heads[~self._catalogued[heads]])
        if len(self._new_heads):
            catalogue.save(connection, self._table, self._new_heads)
        refused: dict[int, Reject] = {}
        rows = new & (self._table.slots["stores"][ticks["slot"]] != STORE_CANDLES)
        if self._inserter:
            self._inserter.write(connection, ticks if rows.all() else ticks.compress(rows))
        elif self._suspects_rows:
            refused = self._copier.isolate(connection, ticks, np.flatnonzero(rows))
        elif rows.any():
            self._copier.write(connection, ticks if rows.all() else ticks.compress(rows))
        new[list(refused)] = False
        kept, save = ticks if new.all() else ticks.compress(new), batch.input == SAVE_CANDLES
        at_once = foreign or batch.input in (FILES, REPLAY)
        self._unsaved = self._candler.stage(connection, kept, time.time_ns(), save=save, at_once=at_once)
        if batch.input == FILES:
            loads.mark(connection, self._share, batch.positions, new | sent, list(refused))
        rejects = list(refused.values())
        if batch.gaps:
            notes.save_gaps(connection, list({gap.id: gap for gap in batch.gaps}.values()))
        if batch.rejects or rejects:
            save_rejects(connection, [*batch.rejects, *rejects])
        return Outcome(new | sent, rejects, int(np.count_nonzero(new & ~rows)))

    def _may_write(self, connection: Connection, batch: Batch) -> bool:
        if batch.lease and not leases.holds(connection, batch.lease):
            batch.lease.lost.set()
            return False
        if batch.letters:
            return letters.take(connection, self._database.who.instance, batch)
        return batch.flip in (None, self._plan.flip if self._plan else 0)

    def _drop_duplicates(self, connection: Connection, ticks: Ticks, batch: Batch) -> Bools | None:
        suspects = self._written.suspects(ticks, self._floor_ns)
        if batch.checked or suspects is None:
            return None
        return firsts(twins.fetch_near(connection, self._table, suspects) if len(suspects) else suspects, ticks)

    def _record_undone(self, first: int, last: int) -> None:
        """Record the gap that batches leave when the store has lost them after their commit."""
        self._catalogued[:] = False
        self._candler.distrust(time.time_ns())
        spans = self._spans[np.arange(max(first, last - _SPANS + 2), last + 1) % _SPANS]
        from_ns, to_ns = int(spans[:, 0].min()), int(spans[:, 1].max())
        if last - first > _SPANS - 2:
            from_ns = min(from_ns, self._database.who.epoch - self._table.policy.max_age_ns)
        if from_ns <= to_ns:
            log.error("The store has lost batches that it had committed, as after a failover to a lagging replica")
            self._engine.notes.add_gap(Gap(from_ns, to_ns + 1, "store_lost"))
