"""What a command asks of whoever writes the store: to load files, edit the map and replay rejects."""

from typing import Literal, NamedTuple, Protocol

from msgspec import Struct, field

from lanes.table import Name, SymbolMap
from lanes.tick import LATEST, Reject, Ticks

type Kind = Literal["trades", "quotes"]
type FileState = Literal["discovered", "growing", "ready", "loading", "finished", "error"]
TICK_KINDS: tuple[Kind, ...] = ("trades", "quotes")

# A loaded tick's position is its load's id, shifted by this many bits, plus its rank in the load's order.
RANK_BITS = 32


class Span(Struct, frozen=True, array_like=True):
    """The ticks of one kind, of a series or point, between two times that are both included."""

    name: Name
    kind: Kind
    first_ns: int
    last_ns: int


class Probe(Struct, frozen=True, array_like=True):
    """Asks for a span's first ticks, or its last if `most` is negative. Those with a seq in a range are left out."""

    span: Span
    most: int
    seq_min: int = LATEST
    seq_max: int = 0


class Load(Struct, kw_only=True):
    """Some lines of a file's content, from `from_line` to before `lines`. A file that grows gets further loads.

    The content is `size` bytes of whole lines with a `digest`, and then a `tail` that had no line end. `first` is a
    digest of the first tick, which differs if the content is read in another way. Row n has the stamp `arrival + n`.
    """

    source: str
    path: str
    head: bytes
    size: int
    digest: bytes
    tail: bytes
    tail_rows: int
    first: bytes
    symbol: str | None
    from_line: int
    lines: int
    rows: int
    passed: int
    rejected: int
    mode: Literal["fill", "replace"] | None
    candles: Literal["1m", "1d"] | None
    of: Literal["trade", "mid"]
    # Stands for the order in which ticks are handed over. Marks that were made under another mean nothing.
    order: int
    id: int = 0
    arrival: int = 0
    finished: bool = False
    stored: int = 0
    marks: dict[str, int] = field(default_factory=dict)


class Beginning(Struct, frozen=True):
    """A load with the spans that it has, and those that it clears first."""

    load: Load
    spans: list[Span]
    cleared: list[Span]


class Ending(Struct, frozen=True):
    """A load whose ticks have all been handed over, with the spans in which it closes gaps."""

    load: Load
    rejects: list[Reject]
    filled: list[Span]


class Entry(Struct, kw_only=True):
    """A row of `ticklane.files`."""

    source: str
    path: str
    state: FileState
    reason: str | None = None
    size: int = 0
    modified_ns: int = 0
    rows: int = 0
    stored: int = 0
    passed: int = 0
    rejected: int = 0
    updated_ns: int = 0


class Listing(Struct, frozen=True, array_like=True):
    series: str
    description: str | None
    tick_size: float | None


class RejectGroup(Struct, frozen=True):
    """The rejects of one source and reason, with the start of the newest."""

    source: str
    reason: str
    count: int
    first: int
    last: int
    example: str
    position: str | None


class Reread(NamedTuple):
    """Rejects that have been decoded again. Each tick has its reject's number and its item there.

    `failed` has the reason of each item that still fails, under None if that is the whole message.
    """

    ticks: Ticks
    places: list[tuple[int, int]]
    failed: dict[int, dict[int | None, str]]


# For each reject's arrival: its reason, the items that are done, and how many are not. With none left, it is deleted.
type Revisions = dict[int, tuple[str, list[int], int]]


class Replayed(Struct, frozen=True):
    """What became of the rejects up to an arrival."""

    until: int
    stored: int = 0
    duplicate: int = 0
    passed: int = 0
    rejected: int = 0
    from_files: int = 0


class IntakeLostError(Exception):
    """The writer has gone or given way. Whatever was under way can be resumed through another."""


class IntakeError(Exception):
    """The writer cannot do what was asked, for a reason that the message names."""


class Intake(Protocol):
    """Ticks travel as the bytes of their records. Each method may raise IntakeError or IntakeLostError."""

    def claim(self) -> bool:
        """Wait a moment to be the only one that loads, until this intake is closed."""

    def known(self, source: str, heads: list[bytes], path: str) -> list[Load]:
        """List the loads that a file may be, or may have grown from."""

    def stored(self, probes: list[Probe], own: list[int]) -> bytes:
        """Give stored ticks, less those of some loads, with their probe's number for a slot.

        Where candles have no ticks behind them, each gives its open and close with an infinite price and bid.
        """

    def gaps(self, spans: list[Span]) -> list[list[tuple[int, int]]]:
        """Give the start and end of the gaps that are recorded in each span."""

    def withdraw(self, load: Load, tail_only: bool) -> None:
        """Take back a load's ticks and rejects, or those of its tail."""

    def begin(self, beginnings: list[Beginning]) -> list[Load]:
        """Give each load that is new its id and its stamps."""

    def put(self, names: list[Name], ticks: memoryview, positions: memoryview, checked: bool) -> None:
        """Queue ticks whose slots number the names. Those that are `checked` repeat no stored tick."""

    def put_bars(self, load: Load, names: list[Name], slots: memoryview, bars: memoryview) -> None: ...

    def finish(self, endings: list[Ending]) -> list[Load]:
        """Wait until everything is stored, and give the loads with their counts."""

    def note(self, entries: list[Entry]) -> None: ...

    def entries(self, source: str | None) -> list[Entry]: ...

    def describe(self, listings: list[Listing]) -> None: ...

    def mapping(self) -> SymbolMap: ...

    def edit_map(self, source: str, changes: dict[str, str | None]) -> None:
        """Set each symbol's target, or remove it. It is in force once this returns."""

    def reject_groups(self, source: str | None, reason: str | None) -> list[RejectGroup]: ...

    def replay(self, source: str | None, reason: str | None, after: int, until: int) -> Replayed | None:
        """Replay some of the rejects that arrived in a span. None means that there are none."""


def replay_all(intake: Intake, source: str | None, reason: str | None) -> dict[str, int]:
    """Replay the rejects that there are now, on an intake that is claimed. Give the counts."""
    counts, after = dict.fromkeys(Replayed.__struct_fields__[1:], 0), 0
    until = max((group.last for group in intake.reject_groups(source, reason)), default=0)
    while done := intake.replay(source, reason, after, until):
        counts, after = {name: count + getattr(done, name) for name, count in counts.items()}, done.until
    return counts
