"""Takes the ticks of files to the lanes' writers."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from operator import methodcaller
from typing import Any

import numpy as np
from msgspec import structs

from lanes.backfills import Piece
from lanes.bars import BAR
from lanes.engine import Engine
from lanes.kernel import Int64s
from lanes.loading import (
    Beginning,
    Ending,
    Entry,
    IntakeError,
    IntakeLostError,
    Listing,
    Load,
    Probe,
    RejectGroup,
    Replayed,
    Reread,
    Span,
)
from lanes.notes import Gap
from lanes.stamps import Stamps
from lanes.table import Name, SymbolMap, TableFullError
from lanes.tick import TICK, Reject
from lanes.units import DAY
from store import catalogue, loads, notes, rejects, symbols
from store.database import Database, Session
from store.errors import StoreAwayError, StoreRefusedError
from store.probes import find_stored
from store.replayer import replay_page
from store.schema import Connection, scalar
from store.sink import BATCH_ROWS_MAX, Sink
from store.ticks import Removal, Removed
from store.writer import Writer

# Enough to keep one lane busy while the ticks of another are handed over.
_WAITING_MAX = 3 * BATCH_ROWS_MAX
# A writer is kept from live ticks for about a tenth of a second by this many deletions, or bars.
_REMOVED_AT_ONCE, _BARS_AT_ONCE = 15_000, 8_000
_PATIENCE_S = 120


@dataclass(kw_only=True, slots=True)
class Storing:
    """What all intakes share. `forget` clears a span of a series from the receive thread's memory.

    `on_edit` puts a map of symbols in force, and `new_rereader` gives what decodes rejects again.
    """

    engine: Engine
    database: Database
    writers: list[Writer]
    stamps: Stamps
    new_rereader: Callable[[], Callable[[list[Reject]], Reread]]
    on_edit: Callable[[SymbolMap], None]
    forget: Callable[[int, int, int], None] = lambda head, from_ns, to_ns: None
    is_behind: Callable[[], bool] = bool
    loading: threading.Lock = field(default_factory=threading.Lock)


class LocalIntake:
    """Used by one thread at a time. Any thread may `stop` it, which ends whatever it waits for."""

    def __init__(self, storing: Storing) -> None:
        self._storing, self._engine, self._table = storing, storing.engine, storing.engine.table
        self._session = Session(storing.database, "load")
        self._stopped = threading.Event()
        self._has_claim = False
        self._reread: Callable[[list[Reject]], Reread] | None = None

    def stop(self) -> None:
        self._stopped.set()
        self._session.cut()

    def close(self) -> None:
        if self._has_claim:
            for lane in self._engine.lanes:
                lane.tally.receive(-lane.loads.clear())
            self._has_claim = False
            self._storing.loading.release()
        self._storing.database.drop(self._session)

    def claim(self) -> bool:
        self._has_claim = self._has_claim or self._storing.loading.acquire(timeout=0.5)
        self._check()
        # What waits in a writer's hand, or on disk, would be missed by the look for overlaps.
        if self._has_claim and (self._storing.is_behind() or any(lane.loads.waiting for lane in self._engine.lanes)):
            for lane in self._engine.lanes:
                lane.tally.receive(-lane.loads.clear())
            with self._connection():
                time.sleep(0.1)
            return False
        return self._has_claim

    def known(self, source: str, heads: list[bytes], path: str) -> list[Load]:
        with self._connection() as connection:
            return loads.known(connection, source, heads, path)

    def stored(self, probes: list[Probe], own: list[int]) -> bytes:
        for series in {probe.span.name.series for probe in probes}:
            if (chosen := self._table.policy.class_of(series)).store == "none":
                raise IntakeError(f'{series} is in the class {chosen.name}, which has store = "none"')
        with self._connection() as connection:
            return find_stored(connection, self._table.policy, probes, own).tobytes()

    def gaps(self, spans: list[Span]) -> list[list[tuple[int, int]]]:
        with self._connection() as connection:
            found = (notes.gaps_of(connection, span.name.series, span.first_ns, span.last_ns + 1) for span in spans)
            return [[(gap.from_ns, gap.to_ns) for gap in gaps] for gaps in found]

    def withdraw(self, load: Load, tail_only: bool) -> None:
        arrivals = load.arrival + (load.rows - load.tail_rows) * tail_only, load.arrival + load.rows - 1
        with self._connection() as connection:
            spans, removed = loads.spans_of(connection, load), 0
            self._check_owner(spans)
            if not tail_only and not load.candles and (series := self._tickless(connection, spans)):
                raise IntakeError(f"its ticks of {series} were not kept, so their candles cannot be taken back")
            if not tail_only:
                # If this is cut short, the next load of the file does it again.
                loads.revise(connection, structs.replace(load, finished=False, order=0))
                loads.unfill(connection, spans)
        for span in spans:
            slot = self._slot(span.name)
            if not load.candles:
                removed += self._remove(Removal(np.array([slot]), span.first_ns, span.last_ns + 1, arrivals=arrivals))
            elif not tail_only:
                self._errand(slot, methodcaller("stage_bar_removal", load, slot, span.first_ns, span.last_ns))
        with self._connection() as connection, connection.transaction():
            rejected = rejects.remove(connection, *arrivals)
            if tail_only:
                loads.count(connection, "", [load.id], [0], [-removed], [0])
                shorter = {"lines": load.lines - 1, "rows": load.rows - load.tail_rows, "tail": b"", "tail_rows": 0}
                loads.revise(connection, structs.replace(load, rejected=load.rejected - rejected, **shorter))
            else:
                loads.forget(connection, load)
                catalogue.narrow(connection, [span.name.series for span in spans])
        self._note_changed(spans)

    def begin(self, beginnings: list[Beginning]) -> list[Load]:
        spans, now_ns = [span for one in beginnings for span in one.spans], time.time_ns()
        self._check_owner([span for one in beginnings for span in (one.spans if one.load.candles else one.cleared)])
        heads = self._heads(spans)
        for head, span in zip(heads.tolist(), spans, strict=True):
            self._engine.backfills.expect(head, span.last_ns)
        gaps = [_replacing(span) for one in beginnings for span in one.cleared]
        with self._connection() as connection:
            catalogue.widen(connection, self._table, heads, [(span.first_ns, span.last_ns) for span in spans])
            with connection.transaction():
                for one in (one for one in beginnings if not one.load.id):
                    one.load.arrival = self._storing.stamps.take(one.load.rows + 1, now_ns)
                    one.load.id = loads.add(connection, one.load, one.spans)
                if gaps:
                    notes.save_gaps(connection, gaps)
        self._engine.notes.know(gaps)
        for one in beginnings:
            spared = one.load.arrival, one.load.arrival + one.load.rows
            for span in one.cleared:
                slot = self._slot(span.name)
                try:
                    self._remove(Removal(np.array([slot]), span.first_ns, span.last_ns + 1, span.kind, spared=spared))
                finally:
                    self._storing.forget(int(self._table.slots["head"][slot]), span.first_ns, span.last_ns + 1)
        return [one.load for one in beginnings]

    def put(self, names: list[Name], ticks: memoryview, positions: memoryview, checked: bool) -> None:
        found, places = np.frombuffer(ticks, TICK), np.frombuffer(positions, np.int64)
        slots = np.array([self._slot(name) for name in names])[found["slot"]]
        lanes = self._table.slots["lane"][slots]
        self._wait_for_lanes(_WAITING_MAX)
        for lane in self._engine.lanes:
            if len(rows := np.flatnonzero(lanes == lane.number)):
                own = found.take(rows)
                own["slot"] = slots[rows]
                lane.tally.receive(len(own))
                lane.loads.put(Piece(own, places[rows], checked))
                lane.has_work.set()

    def put_bars(self, load: Load, names: list[Name], slots: memoryview, bars: memoryview) -> None:
        own = np.array([self._slot(name) for name in names])[np.frombuffer(slots, np.int32)]
        found, lanes = np.frombuffer(bars, BAR), self._table.slots["lane"][own]
        for head in np.unique(self._table.slots["head"][own]).tolist() if load.candles == "1d" else ():
            self._engine.backfills.expect(head, min(int(found["time"].max()) + DAY, time.time_ns()))
        for lane in np.unique(lanes).tolist():
            rows = np.flatnonzero(lanes == lane)
            for some in np.array_split(rows, -(-len(rows) // _BARS_AT_ONCE)):
                self._errand(int(own[some[0]]), methodcaller("stage_bars", load, own[some], found.take(some)))
        self._engine.backfills.note(self._table.slots["head"][own])

    def finish(self, endings: list[Ending]) -> list[Load]:
        self._wait_for_lanes(0)
        self._wait_for_letters()
        identities, found = [one.load.id for one in endings], list[Reject]()
        with self._connection() as connection, connection.transaction():
            for one in endings:
                found += one.rejects
                if one.filled:
                    loads.fill(connection, one.load, one.filled)
            if found:
                rejects.save_rejects(connection, found)
            loads.finish(connection, identities)
            finished = {load.id: load for load in loads.by_id(connection, identities)}
        self._engine.tally.receive(len(found), "rejected")
        self._note_changed([span for one in endings for span in one.filled])
        return [finished[identity] for identity in identities]

    def note(self, entries: list[Entry]) -> None:
        with self._connection() as connection:
            loads.save_entries(connection, entries)

    def entries(self, source: str | None) -> list[Entry]:
        with self._connection() as connection:
            return loads.entries(connection, source)

    def describe(self, listings: list[Listing]) -> None:
        with self._connection() as connection:
            catalogue.describe(connection, self._table.policy, listings)

    def mapping(self) -> SymbolMap:
        with self._connection() as connection:
            return symbols.read(connection)

    def edit_map(self, source: str, changes: dict[str, str | None]) -> None:
        with self._connection() as connection:
            symbols.edit(connection, source, changes)
        self._storing.on_edit(self.mapping())

    def reject_groups(self, source: str | None, reason: str | None) -> list[RejectGroup]:
        with self._connection() as connection:
            return rejects.groups(connection, source, reason)

    def replay(self, source: str | None, reason: str | None, after: int, until: int) -> Replayed | None:
        with self._connection() as connection:
            page = rejects.page(connection, source, reason, after, until)
        if not self._reread:
            self._storing.on_edit(self.mapping())
            self._reread = self._storing.new_rereader()
        return replay_page(self._engine, self._connection, self._errand, self._reread, page) if page else None

    def _check(self) -> None:
        if self._stopped.is_set():
            raise IntakeLostError

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Connection]:
        self._check()
        try:
            with self._session.use(patient=True) as connection:
                yield connection
        except StoreAwayError as error:
            self._check()
            raise IntakeError(f"the store is away: {error}") from None
        except StoreRefusedError as error:
            raise IntakeLostError from error

    def _slot(self, name: Name) -> int:
        try:
            return self._table.intern(name)
        except TableFullError as error:
            raise IntakeError(str(error)) from None

    def _tickless(self, connection: Connection, spans: list[Span]) -> str | None:
        expired = catalogue.expired(connection, [span.name.series for span in spans])
        for series, first_ns in ((span.name.series, span.first_ns) for span in spans):
            if self._table.policy.class_of(series).store != "ticks" or first_ns < expired.get(series, first_ns):
                return series
        return None

    def _heads(self, spans: list[Span]) -> Int64s:
        slots = np.array([self._slot(span.name) for span in spans], np.int64)
        return self._table.slots["head"][slots].astype(np.int64)

    def _note_changed(self, spans: list[Span]) -> None:
        self._engine.backfills.note(self._heads(spans))

    def _wait_for_lanes(self, most: int) -> None:
        for queue in (lane.loads for lane in self._engine.lanes):
            seen, since = -1, 0.0
            with queue.changed:
                while queue.waiting > most:
                    self._check()
                    if queue.waiting != seen:
                        seen, since = queue.waiting, time.monotonic()
                    elif time.monotonic() - since > _PATIENCE_S:
                        raise IntakeError(f"the store has taken nothing for {_PATIENCE_S} s")
                    queue.changed.wait(0.1)

    def _wait_for_letters(self) -> None:
        with self._connection() as connection:
            query, deadline = "select {}(id) from ticklane_private.letters", time.monotonic() + _PATIENCE_S
            last = scalar(connection, query.format("max"))
            while last and (scalar(connection, query.format("min")) or last + 1) <= last:
                self._check()
                if time.monotonic() > deadline:
                    raise IntakeError(f"another instance has not stored its share for {_PATIENCE_S} s")
                time.sleep(0.05)

    def _check_owner(self, spans: list[Span]) -> None:
        """Only plain ticks can be handed to another instance."""
        fleet = self._storing.database.fleet
        for series in (span.name.series for span in spans):
            if fleet and (owner := fleet.owner(series)) != self._engine.share.name:
                raise IntakeError(f"{series} belongs to the instance {owner}, so do this through its --http")

    def _errand(self, slot: int, stage: Callable[[Sink], Any]) -> Any:
        done = self._storing.writers[int(self._table.slots["lane"][slot])].errand(stage)
        deadline = time.monotonic() + _PATIENCE_S
        while not wait([done], 0.1).done:
            if (self._stopped.is_set() or time.monotonic() > deadline) and done.cancel():
                self._check()
                raise IntakeError(f"the store has taken nothing for {_PATIENCE_S} s")
        try:
            return done.result()
        except StoreAwayError as error:
            self._check()
            raise IntakeError(f"the store is away: {error}") from None

    def _remove(self, removal: Removal) -> int:
        """Remove ticks a few at a time, with live ones in between."""
        count, removal, slot = 0, replace(removal, most=_REMOVED_AT_ONCE), int(removal.slots[0])
        while True:
            try:
                removed: Removed = self._errand(slot, methodcaller("stage_removal", removal))
            finally:
                self._engine.backfills.note([int(self._table.slots["head"][slot])])
            count, removal = count + removed.count, replace(removal, from_ns=removed.span[1])
            if removed.count < _REMOVED_AT_ONCE:
                return count


def _replacing(span: Span) -> Gap:
    return Gap(span.first_ns, span.last_ns + 1, loads.REPLACING, *span.name.series.split(":", 1))  # type: ignore[arg-type]
