"""A store, as one writer sees it."""

from typing import NamedTuple, Protocol

import numpy as np

from lanes.bars import Bars
from lanes.kernel import Bools, Int64s
from lanes.lane import Batch
from lanes.loading import Load, Revisions
from lanes.tick import Reject, Ticks
from lanes.units import DAY
from store.ticks import Removal, Removed

# Larger batches copy faster, and only a backlog makes them. One of this size commits in about a quarter of a second.
BATCH_ROWS_MAX = 100_000
# ClickHouse takes that many in the same time, and has fewer parts to merge.
INSERT_ROWS_MAX = 300_000

# A transaction locks each chunk that it touches, and PostgreSQL's table of locks is small.
BATCH_DAYS_MAX = 32

# The inputs of a batch that only saves candles, and of those from files, rejects and other instances.
SAVE_CANDLES, FILES, REPLAY, LETTERS = "candles", "files", "replay", "letters"


class Outcome(NamedTuple):
    """Which ticks a transaction stores, and those that the store refused. The rest are duplicates.

    `candles_only` counts those among the stored that went into candles alone.
    """

    stored: Bools
    refused: list[Reject]
    candles_only: int = 0


class Sink(Protocol):
    """Each method may raise StoreAwayError, after which `open` comes next."""

    # How long to wait after a batch, unless a large one is ready.
    pause_s: float
    rows_max: int

    def open(self) -> bool:
        """Connect, and tell whether a batch that was staged has been committed. If not, it never will be."""

    def resume(self, batch: Batch) -> int:
        """Count the leading ticks of a recovered batch that an earlier run has stored."""

    def stage(self, batch: Batch, *, foreign: bool) -> Outcome:
        """Write a batch in an open transaction. A `foreign` one may hold series that other lanes own."""

    def stage_removal(self, removal: Removal) -> Removed:
        """Delete ticks and mend their candles in an open transaction."""

    def stage_replay(self, batch: Batch, changes: Revisions) -> Outcome:
        """Write a batch, and revise the rejects that it comes from."""

    def stage_bars(self, load: Load, slots: Int64s, bars: Bars) -> None: ...

    def stage_bar_removal(self, load: Load, slot: int, first_ns: int, last_ns: int) -> None: ...

    def mail(self) -> Batch | None:
        """Give ticks that other instances have left for this lane."""

    def commit(self) -> None: ...

    @property
    def has_unsaved(self) -> bool:
        """Whether candles wait in memory. A batch from the input SAVE_CANDLES saves some."""

    def roll(self) -> bool:
        """Roll up a few longer candles, and tell whether more are due."""


def days_of(ticks: Ticks) -> Int64s:
    """List the days since 1970 that ticks fall on."""
    days: Int64s = ticks["time"] // DAY
    return days[:1] if not len(days) or days.min() == days.max() else np.unique(days)
