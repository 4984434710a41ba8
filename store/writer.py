"""A lane's single writer: what to store next, and each batch exactly once."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

import numpy as np

from lanes.engine import Engine
from lanes.kernel import Bools, Int64s
from lanes.lane import Batch, Lane
from lanes.tick import Reject, Ticks, blank_ticks, join
from lanes.units import DAY, SECOND
from store.errors import StoreAwayError
from store.spill import Spill, SpillFile

log = logging.getLogger("ticklane")

# Larger batches copy faster, and only a backlog makes them. One of this size commits in about a quarter of a second.
BATCH_ROWS_MAX = 100_000
# A transaction locks each chunk that it touches, and PostgreSQL's table of locks is small.
BATCH_DAYS_MAX = 32
_RETRY_S = 0.2
_STALL_NS = 2 * SECOND
SAVE_CANDLES = "candles"
# A writer with nothing to do for this long saves its open candles, unless it did so in the last second.
_IDLE_S = 0.02
# Tiny commits, back to back, take a whole core. While reads are being served, a writer pauses between them.
_READERS_NS, _FEW_TICKS, _YIELD_S = SECOND // 10, 2_000, 0.025
_ROLL_EVERY_NS = 5 * SECOND


class Outcome(NamedTuple):
    """Which ticks a transaction stores, and those that the store refused. The rest are duplicates.

    `candles_only` counts those among the stored that went into candles alone.
    """

    stored: Bools
    refused: list[Reject]
    candles_only: int = 0


class Sink(Protocol):
    """A store as one writer sees it. Each method may raise StoreAwayError, after which `open` comes next."""

    def open(self) -> bool:
        """Connect, and tell whether a batch that was staged has been committed. If not, it never will be."""

    def resume(self, batch: Batch) -> int:
        """Count the leading ticks of a recovered batch that an earlier run has stored."""

    def stage(self, batch: Batch, *, foreign: bool) -> Outcome:
        """Write a batch in an open transaction. A `foreign` one may hold series that other lanes own."""

    def stage_removal(self, slots: Int64s, from_ns: int, to_ns: int) -> int:
        """Delete ticks and mend their candles in an open transaction. Give their count."""

    def commit(self) -> None: ...

    @property
    def has_unsaved(self) -> bool:
        """Whether candles wait in memory. A batch from the input SAVE_CANDLES saves some."""

    def roll(self) -> bool:
        """Roll up a few longer candles, and tell whether more are due."""


@dataclass(slots=True)
class _Work:
    """A batch in hand. It shrinks as its parts commit."""

    batch: Batch
    origin: Literal["ring", "spill", "paced"]
    file: SpillFile | None = None
    stored: list[Bools] = field(default_factory=list)


def days_of(ticks: Ticks) -> Int64s:
    """List the days since 1970 that ticks fall on."""
    days: Int64s = ticks["time"] // DAY
    return days[:1] if not len(days) or days.min() == days.max() else np.unique(days)


def _part(batch: Batch) -> Batch:
    """Give as much of a batch's start as one transaction should hold."""
    count = min(len(batch.ticks), BATCH_ROWS_MAX)
    if len(days_of(batch.ticks[:count])) > BATCH_DAYS_MAX:
        count = int(np.sort(np.unique(batch.ticks["time"][:count] // DAY, return_index=True)[1])[BATCH_DAYS_MAX])
    if count == len(batch.ticks):
        return batch
    return replace(
        batch, ticks=batch.ticks[:count], positions=batch.positions[:count], end=int(batch.positions[count - 1])
    )


def _perishable(ticks: Ticks, share: str, done: Callable[[Bools], None]) -> Batch:
    """Make a batch of ticks from a ring. Their arrival is their position, whether or not they were spilled since."""
    arrivals = ticks["arrival"]
    return Batch(ticks=ticks, input=f"ring {share}", positions=arrivals, end=int(arrivals[-1:].sum()), done=done)


def _merged(batches: list[Batch]) -> Batch:
    def done(stored: Bools) -> None:
        for batch, part in zip(batches, np.split(stored, np.cumsum([len(b.ticks) for b in batches])), strict=False):
            batch.done(part)

    return replace(
        batches[-1],
        ticks=join([batch.ticks for batch in batches]),
        positions=np.concatenate([batch.positions for batch in batches]),
        rejects=[reject for batch in batches for reject in batch.rejects],
        done=done,
    )


class Writer:
    """Owned by the lane's writer thread. New ticks go first; paced inputs and the backlog fill in between."""

    def __init__(self, engine: Engine, lane: Lane, sink: Sink, spill: Spill, clock: Callable[[], int]) -> None:
        self._engine = engine
        self._lane = lane
        self._sink = sink
        self._spill = spill
        self._clock = clock
        self._is_open = False
        self._work: _Work | None = None
        self._staged: Outcome | None = None
        self._began_ns = self._saved_ns = self._roll_ns = 0
        self._is_saving = False
        self._removals: deque[tuple[int, tuple[Int64s, int, int], Future[int]]] = deque()
        self._turns = [self._from_ring, self._from_paced, self._from_backlog]

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._lane.has_work.clear()
            try:
                if not self.step() and not stop.is_set():
                    self._rest()
                elif self._began_ns - self._engine.read_ns < _READERS_NS and self._lane.tally.pending < _FEW_TICKS:
                    stop.wait(_YIELD_S)
            except StoreAwayError as error:
                if not stop.is_set():
                    log.warning("Lane %d is waiting for the store: %s", self._lane.number, error)
                stop.wait(_RETRY_S)

    def remove(self, slots: Int64s, from_ns: int, to_ns: int) -> Future[int]:
        """Ask, from any thread, for ticks to be deleted once those in the ring are stored."""
        done = Future[int]()
        self._removals.append((self._lane.ring.head, (slots, from_ns, to_ns), done))
        self._lane.has_work.set()
        return done

    @property
    def is_done(self) -> bool:
        return not self._lane.tally.pending and not self._sink.has_unsaved

    def _rest(self) -> None:
        if not self._sink.has_unsaved:
            self._is_saving = False
            self._lane.has_work.wait(1)
        elif self._is_saving or not self._lane.has_work.wait(
            max(self._saved_ns + SECOND - self._clock(), 0) / SECOND + _IDLE_S
        ):
            self.save_candles()

    def save_candles(self) -> None:
        """Make the next step save open candles. Only an idle writer may be told to."""
        self._is_saving, self._saved_ns = True, self._clock()
        nothing = Batch(ticks=blank_ticks(0), input=SAVE_CANDLES, positions=np.empty(0, np.int64), end=0)
        self._work = _Work(nothing, "paced")

    def _do_chores(self) -> bool:
        """Delete and roll up, between batches. Tell whether more is due."""
        while self._removals and self._removals[0][0] <= self._lane.ring.tail:
            _, arguments, done = self._removals.popleft()
            if done.set_running_or_notify_cancel():
                try:
                    count = self._sink.stage_removal(*arguments)
                    self._sink.commit()
                except StoreAwayError as error:
                    done.set_exception(error)
                    raise
                done.set_result(count)
        if self._began_ns < self._roll_ns or len(self._lane.ring) >= BATCH_ROWS_MAX:
            return False
        more = self._sink.roll()
        self._roll_ns = 0 if more else self._began_ns + _ROLL_EVERY_NS
        return more

    def is_stalled(self, now_ns: int) -> bool:
        return not self._is_open or (self._work is not None and now_ns - self._began_ns > _STALL_NS)

    def unwritten(self) -> Ticks | None:
        """Give the ticks in hand that exist nowhere else. Call it once the thread has ended."""
        return self._work.batch.ticks if self._work and self._work.origin == "ring" else None

    def step(self) -> bool:
        """Commit one batch, or tell that there is nothing to write."""
        try:
            if not self._is_open:
                committed = self._sink.open()
                self._is_open = True
                if committed and self._staged:
                    self._account(self._staged)
                self._staged = None
            self._began_ns = self._clock()
            busy = self._work is None and self._do_chores()
            self._work = self._work or self._next()
            if self._work:
                self._write(self._work)
                return True
        except StoreAwayError:
            self._is_open = False
            raise
        return busy

    def _write(self, work: _Work) -> None:
        if work.file and work.file.recovered and len(work.batch.ticks):
            earlier = self._sink.resume(work.batch)
            work.file.recovered = False
            self._account(Outcome(np.zeros(earlier, np.bool_), []))
            return
        if work.origin != "paced":
            ticks = self._engine.without_expired(self._lane, work.batch.ticks, self._began_ns)
            if ticks is not work.batch.ticks:
                work.batch = _perishable(ticks, work.batch.input.removeprefix("ring "), work.batch.done)
            if not len(ticks):
                self._account(Outcome(np.zeros(0, np.bool_), []))
                return
        part = _part(work.batch)
        self._is_saving &= not len(part.ticks)
        self._staged = self._sink.stage(part, foreign=bool(work.file and work.file.share != self._lane.share))
        self._sink.commit()
        now_ns = self._clock()
        lag_ns = now_ns - int(part.ticks["arrival"][0]) if len(part.ticks) else 0
        self._lane.meter.wrote(len(part.ticks), busy_ns=now_ns - self._began_ns, lag_ns=lag_ns)
        self._account(self._staged)

    def _account(self, outcome: Outcome) -> None:
        """Give the first ticks in hand their fate."""
        assert self._work
        work, tally, self._staged = self._work, self._lane.tally, None
        count, stored = len(outcome.stored), int(np.count_nonzero(outcome.stored))
        for reject in outcome.refused:
            self._engine.count_reject(reject.source, reject.reason)
        work.stored.append(outcome.stored)
        if count == len(work.batch.ticks):
            self._work = None
            work.batch.done(np.concatenate(work.stored))
        else:
            work.batch = replace(
                work.batch, ticks=work.batch.ticks[count:], positions=work.batch.positions[count:], rejects=[]
            )
        tally.settle(stored - outcome.candles_only, "stored")
        tally.settle(outcome.candles_only, "unstored")
        tally.settle(len(outcome.refused), "rejected")
        tally.settle(count - stored - len(outcome.refused), "duplicate")

    def _next(self) -> _Work | None:
        for _ in self._turns:
            self._turns.append(turn := self._turns.pop(0))
            if work := turn():
                return work
        return None

    def _from_ring(self) -> _Work | None:
        return self._in_memory(self._lane.take("writer", BATCH_ROWS_MAX)) if len(self._lane.ring) else None

    def _in_memory(self, ticks: Ticks) -> _Work:
        return _Work(_perishable(ticks, self._lane.share, lambda _: self._lane.release("writer")), "ring")

    def _from_paced(self) -> _Work | None:
        paced, batches, rows = self._lane.paced, list[Batch](), 0
        while paced and (
            not batches or (paced[0].input == batches[0].input and rows + len(paced[0].ticks) <= BATCH_ROWS_MAX)
        ):
            batches.append(paced.popleft())
            rows += len(batches[-1].ticks)
        return _Work(_merged(batches), "paced") if batches else None

    def _from_backlog(self) -> _Work | None:
        if len(self._lane.ring) >= BATCH_ROWS_MAX:
            return None
        if (parked := self._lane.unpark("writer")) is not None:
            return self._in_memory(parked)
        if not (taken := self._spill.take(self._lane)):
            return None
        file, ticks = taken
        batch = _perishable(ticks, file.share, lambda _: self._spill.finish(self._lane, file))
        return _Work(batch, "spill", file)
