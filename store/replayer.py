"""Stores the ticks of rejects that can now be read. Each leaves its reject in the transaction that stores it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import methodcaller
from typing import Any

import numpy as np

from lanes.engine import Engine
from lanes.lane import Batch
from lanes.loading import Replayed, Reread, Revisions
from lanes.table import STORE_NONE
from lanes.tick import Reject, Ticks, blank_ticks
from store import rejects
from store.schema import Connection
from store.sink import REPLAY, Outcome, Sink
from store.writer import first_part

# A writer is kept from live ticks for about a tenth of a second by this many.
_TICKS_AT_ONCE = 10_000
_WAITING = "it is being replayed"


def replay_page(
    engine: Engine,
    connect: Callable[[], AbstractContextManager[Connection]],
    errand: Callable[[int, Callable[[Sink], Any]], Any],
    read: Callable[[list[Reject]], Reread],
    page: list[Reject],
) -> Replayed:
    """Rows of files are left, since only their file says how to read them."""
    messages = [reject for reject in page if reject.format != "file"]
    ticks, places, failed = read(messages) if messages else Reread(blank_ticks(0), [], {})
    counts = Counter(from_files=len(page) - len(messages))
    waiting = defaultdict[int, set[int]](set)
    for at, item in places:
        waiting[at].add(item)

    done = [list(reject.done or ()) for reject in messages]

    def left(at: int) -> tuple[str, list[int], int]:
        reasons = failed.get(at, {})
        count = messages[at].ticks if None in reasons else len(reasons) + len(waiting[at])
        return next(iter(reasons.values()), _WAITING), done[at][:], count

    for at, reject in enumerate(messages):
        counts["rejected"] += reject.ticks if None in failed.get(at, {}) else len(failed.get(at, {}))
        counts["passed"] += at not in failed and at not in waiting
    with connect() as connection:
        rejects.revise(connection, {reject.arrival: left(at) for at, reject in enumerate(messages)})
    slots = engine.table.slots
    lanes = np.where(slots["stores"][ticks["slot"]] == STORE_NONE, -1, slots["lane"][ticks["slot"]])
    for lane in np.unique(lanes).tolist():
        rows = np.flatnonzero(lanes == lane)
        while len(rows):
            some = rows[:_TICKS_AT_ONCE]
            batch = first_part(Batch(ticks=ticks.take(some), input=REPLAY, positions=some, end=0))
            for row in batch.positions.tolist():
                at, item = places[row]
                waiting[at].remove(item)
                done[at].append(item)
            changes = {messages[at].arrival: left(at) for at in {places[row][0] for row in batch.positions.tolist()}}
            if lane < 0:
                with connect() as connection:
                    rejects.revise(connection, changes)
                counts["passed"] += len(batch.ticks)
            else:
                counts.update(_store(engine, errand, batch, changes))
            rows = rows[len(batch.ticks) :]
    return Replayed(page[-1].arrival, **counts)


def _store(
    engine: Engine, errand: Callable[[int, Callable[[Sink], Any]], Any], batch: Batch, changes: Revisions
) -> dict[str, int]:
    ticks: Ticks = batch.ticks
    heads = engine.table.slots["head"][ticks["slot"]]
    for head in np.unique(heads).tolist():
        engine.backfills.expect(head, int(ticks["time"][heads == head].max()))
    try:
        outcome: Outcome = errand(int(ticks["slot"][0]), methodcaller("stage_replay", batch, changes))
    finally:
        engine.backfills.note(heads)
    stored, refused = int(outcome.stored.sum()), len(outcome.refused)
    counts = {"stored": stored, "duplicate": len(ticks) - stored - refused, "rejected": refused}
    engine.tally.receive(stored - outcome.candles_only, "stored")
    engine.tally.receive(outcome.candles_only, "unstored")
    engine.tally.receive(counts["duplicate"], "duplicate")
    return counts
