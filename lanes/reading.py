"""What a read asks of the store."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from lanes.bars import Bars
from lanes.candle import Candles
from lanes.grid import Grid
from lanes.kernel import Bools, Int64s, Records
from lanes.loading import Entry, RejectGroup
from lanes.newest import ASK_SIDE, BID_SIDE, TRADE, having
from lanes.notes import Fill, Gap
from lanes.tick import NEVER, Ticks


class Order(NamedTuple):
    """A tick's place within its series."""

    time: int = NEVER
    seq: int = NEVER
    arrival: int = NEVER

    @classmethod
    def of(cls, tick: np.void) -> Order:
        return cls(int(tick["time"]), int(tick["seq"]), int(tick["arrival"]))


@dataclass(frozen=True, slots=True)
class Query:
    """The ticks of some slots of one series, in a span and after a place."""

    slots: Sequence[int]
    from_ns: int
    to_ns: int
    kind: Literal["trades", "quotes"] | None = None
    after: Order = Order()  # noqa: RUF009
    # The parts that the ticks are expected to have, which only speeds the read.
    parts: int = -1

    def selects(self, ticks: Ticks) -> Bools:
        times, seqs, after = ticks["time"], ticks["seq"], self.after
        own = ticks["slot"] == self.slots[0] if len(self.slots) == 1 else np.isin(ticks["slot"], self.slots)
        chosen: Bools = own & (times >= self.from_ns) & (times < self.to_ns)
        if after.time != NEVER:
            tie_follows = (seqs > after.seq) | (seqs == after.seq) & (ticks["arrival"] > after.arrival)
            chosen &= (times > after.time) | (times == after.time) & tie_follows
        if self.kind:
            chosen &= (
                having(ticks, TRADE) if self.kind == "trades" else having(ticks, BID_SIDE) | having(ticks, ASK_SIDE)
            )
        return chosen


class Listed(NamedTuple):
    """A series as the catalogue has it."""

    series: str
    first_ns: int | None
    last_ns: int | None
    description: str | None = None
    tick_size: float | None = None
    status: str | None = None
    rate: float | None = None
    metadata: dict[str, object] | None = None


class Archive(Protocol):
    """The store, as readers see it. Each method may raise ArchiveError."""

    def find(self, pattern: str, most: int, *, exact: bool = False) -> list[Listed]:
        """List the series that match, by name. This and the next three give only what the READER sees."""

    def names(self, series: str, most: int) -> list[str]:
        """Give names that may be what a misspelt one meant."""

    def search(self, pattern: str, text: str, most: int) -> list[Listed]:
        """List the best of the series that match and have some text in their name or description, in any case."""

    def newest_gaps(self, from_ns: int, to_ns: int, most: int) -> list[Gap]: ...

    def files(self, source: str | None, most: int) -> list[Entry]: ...

    def rejects(self, source: str | None, reason: str | None) -> list[RejectGroup]: ...

    def parts(self, heads: Int64s) -> dict[int, int]:
        """Give each stored slot of some series the parts that it has had."""

    def first_minute(self, identity: int) -> int | None:
        """Give the start of a series' first candle."""

    def page(self, query: Query, most: int) -> Ticks:
        """Give at least the first `most` ticks, in order."""

    def newest(self, slots: Int64s, parts: Int64s, from_ns: int, at_ns: int) -> Ticks:
        """Give ticks that hold each slot's newest parts in a span whose end is included."""

    def last_candles(self, slots: Int64s, before_ns: int) -> Candles:
        """Give each slot's last one-minute candle."""

    def state_before(self, slot: int, parts: int, time_ns: int) -> Records:
        """Give the state that candles carry into a time."""

    def minutes(self, slots: Int64s, starts: Int64s) -> Candles: ...

    def bars(self, slot: int, kind: int, grid: Grid, from_ns: int, to_ns: int, *, has_imported: bool) -> Bars:
        """Give stored bars of a span in order, each as long as it can be within one of the grid's candles."""

    def gaps(self, series: str, from_ns: int, to_ns: int) -> list[Gap]: ...

    def fills(self, identity: int) -> list[Fill]: ...

    def expired(self, series: str) -> Gap | None: ...


class ArchiveError(Exception):
    """The store did not answer, or took too long."""

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out
