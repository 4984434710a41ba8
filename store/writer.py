"""A lane's single writer: what to store next, and each batch exactly once."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from lanes.backfills import Piece
from lanes.engine import Engine
from lanes.kernel import Bools
from lanes.lane import Batch, Lane
from lanes.tick import Ticks, blank_ticks, join
from lanes.units import DAY, SECOND
from store.errors import StoreAwayError
from store.sink import BATCH_DAYS_MAX, BATCH_ROWS_MAX, FILES, SAVE_CANDLES, Outcome, Sink, days_of
from store.spill import Spill, SpillFile

log = logging.getLogger("ticklane")

_RETRY_S = 0.2
_STALL_NS = 2 * SECOND
# A writer with nothing to do for this long saves its open candles, unless it did so in the last second.
_IDLE_S = 0.02
# Tiny commits, back to back, take a whole core. While reads are being served, a writer pauses between them.
_READERS_NS, _FEW_TICKS, _YIELD_S = SECOND // 10, 2_000, 0.025
_ROLL_EVERY_NS = 5 * SECOND
# While other ticks are coming in, a batch from files is sized to take about this long.
_LOAD_TURN_NS, _LOAD_ROWS_MIN = SECOND // 8, 200


@dataclass(slots=True)
class _Work:
    """A batch in hand. It shrinks as its parts commit."""

    batch: Batch
    origin: Literal["ring", "spill", "paced", "files", "mail"]
    file: SpillFile | None = None
    stored: list[Bools] = field(default_factory=list)


def first_part(batch: Batch, rows_max: int = BATCH_ROWS_MAX) -> Batch:
    """Give as much of a batch's start as one transaction should hold."""
    count = min(len(batch.ticks), rows_max)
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
        gaps=[gap for batch in batches for gap in batch.gaps],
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
        self._errands: deque[tuple[int, Callable[[Sink], Any], Future[Any]]] = deque()
        self._load_rows, self._fed_ns = BATCH_ROWS_MAX // 20, 0
        self._turns = [self._from_ring, self._from_paced, self._from_backlog, self._from_files, self._from_mail]

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._lane.has_work.clear()
            try:
                fed_ns = self._fed_ns
                if not self.step() and not stop.is_set():
                    self._rest()
                elif self._began_ns - self._engine.read_ns < _READERS_NS and self._lane.tally.pending < _FEW_TICKS:
                    stop.wait(max(_YIELD_S, self._sink.pause_s))
                elif self._sink.pause_s and self._fed_ns != fed_ns:
                    self._pause(stop)
            except StoreAwayError as error:
                if not stop.is_set():
                    log.warning("Lane %d is waiting for the store: %s", self._lane.number, error)
                stop.wait(_RETRY_S)

    def errand[T](self, stage: Callable[[Sink], T]) -> Future[T]:
        """Ask, from any thread, for a transaction to be staged and committed once the ring's ticks are stored."""
        done = Future[T]()
        self._errands.append((self._lane.ring.head, stage, done))
        self._lane.has_work.set()
        return done

    @property
    def is_done(self) -> bool:
        return not self._lane.tally.pending and not self._sink.has_unsaved

    def _pause(self, stop: threading.Event) -> None:
        deadline = time.monotonic() + self._sink.pause_s
        while self._lane.tally.pending < BATCH_ROWS_MAX // 2 and time.monotonic() < deadline and not self._errands:
            if self._lane.loads.waiting or stop.wait(_IDLE_S):
                return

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
        """Run errands and roll up, between batches. Tell whether more is due."""
        if self._errands and self._errands[0][0] <= self._lane.ring.tail:
            _, stage, done = self._errands.popleft()
            if done.set_running_or_notify_cancel():
                try:
                    result = stage(self._sink)
                    self._sink.commit()
                except Exception as error:
                    done.set_exception(error)
                    raise
                done.set_result(result)
            return True
        if self._began_ns < self._roll_ns or len(self._lane.ring) >= BATCH_ROWS_MAX or self._lane.loads.waiting:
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
        if work.origin in ("ring", "spill"):
            ticks = self._engine.without_expired(self._lane, work.batch.ticks, self._began_ns)
            if ticks is not work.batch.ticks:
                work.batch = _perishable(ticks, work.batch.input.removeprefix("ring "), work.batch.done)
            if not len(ticks):
                self._account(Outcome(np.zeros(0, np.bool_), []))
                return
        part = first_part(work.batch, self._sink.rows_max)
        self._is_saving &= not len(part.ticks)
        self._staged = self._sink.stage(part, foreign=bool(work.file and work.file.share != self._lane.share))
        self._sink.commit()
        now_ns = self._clock()
        lag_ns = now_ns - int(part.ticks["arrival"][0]) if len(part.ticks) and work.origin != "files" else 0
        if work.origin == "files":
            fitting = len(part.ticks) * _LOAD_TURN_NS // max(now_ns - self._began_ns, 1)
            self._load_rows = max(min(fitting, 2 * self._load_rows, self._sink.rows_max), _LOAD_ROWS_MIN)
        elif len(part.ticks):
            self._fed_ns = now_ns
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
        if work.origin == "mail":
            # Whoever took these ticks has counted them.
            return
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
        return self._in_memory(self._lane.take("writer", self._sink.rows_max)) if len(self._lane.ring) else None

    def _in_memory(self, ticks: Ticks) -> _Work:
        return _Work(_perishable(ticks, self._lane.share, lambda _: self._lane.release("writer")), "ring")

    def _from_paced(self) -> _Work | None:
        """Join the oldest batch and those of its input that follow it."""
        paced, batches, rows = self._lane.paced, list[Batch](), 0
        for batch in paced.copy():
            if batches and batch.input != batches[0].input:
                continue
            if batches and (
                (batch.lease, batch.flip) != (batches[0].lease, batches[0].flip)
                or rows + len(batch.ticks) > self._sink.rows_max
            ):
                break
            batches.append(batch)
            rows += len(batch.ticks)
        for batch in batches:
            paced.remove(batch)
        return _Work(_merged(batches), "paced") if batches else None

    def _from_files(self) -> _Work | None:
        queue, engine = self._lane.loads, self._engine
        is_alone = self._began_ns - self._fed_ns > _STALL_NS
        most = min(4 * self._load_rows, self._sink.rows_max) if is_alone else self._load_rows
        if len(self._lane.ring) >= BATCH_ROWS_MAX or not (pieces := queue.take(most)):
            return None
        ticks, positions = join([piece.ticks for piece in pieces]), np.concatenate([p.positions for p in pieces])
        batch = Batch(ticks=ticks, input=FILES, positions=positions, end=0, checked=pieces[0].checked)
        batch = first_part(batch, most)
        count = len(batch.ticks)
        queue.give_back(Piece(ticks[count:], positions[count:], batch.checked))

        def done(_: Bools) -> None:
            engine.backfills.note(engine.table.slots["head"][batch.ticks["slot"]])
            queue.done(count)
            # Days are rolled once their loading has paused.
            self._roll_ns = self._clock() + SECOND // 2

        return _Work(replace(batch, end=0, done=done), "files")

    def _from_mail(self) -> _Work | None:
        has_mail, self._lane.has_mail, engine = self._lane.has_mail, False, self._engine
        if not has_mail or not (batch := self._sink.mail()):
            return None
        heads, self._lane.has_mail = np.unique(engine.table.slots["head"][batch.ticks["slot"]]), True
        engine.backfills.inherit(heads, engine.table.capacity, int(batch.ticks["time"].max()))
        return _Work(replace(batch, done=lambda _: engine.backfills.note(heads)), "mail")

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
