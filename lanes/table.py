"""The series and points that this process has seen, laid out so that kernels can look them up."""

import secrets
import threading
from typing import NamedTuple

import numpy as np
import orjson

from lanes.kernel import Bytes, Int64s, Records, inline, kernel, mix, same_bytes
from lanes.limits import POINTS_MAX, SOURCES_MAX
from lanes.names import series_id, subject_tail
from lanes.policy import Class, Policy
from lanes.tick import LATEST, NEVER

STORES = ("ticks", "candles", "none")
STORE_TICKS, STORE_CANDLES, STORE_NONE = range(len(STORES))
NO_SLOT = -1

# A slot is a series or one of its points; `head` is the series' own slot. `key`, `label`, `prefix` and `tail` are
# places in the table's text: the look-up key, the name as JSON, and the two halves of the live subject.
_RULES = [("max_age", "i8"), ("interval", "i8"), ("window", "i8"), ("window_ticks", "i4"), ("prefix", "i4")]
_RULES += [("stores", "i1"), ("drops", "?"), ("contiguous", "?")]
SLOT = np.dtype(
    [
        *[(name, "i8") for name in ("id", "first", "last")],
        *[(name, "i4") for name in ("head", "key", "label", "tail")],
        *[(name, "i2") for name in ("source", "lane")],
        *_RULES,
    ],
    align=True,
)
# Room for the texts of a slot with a 60-byte symbol. Pages that are never written cost nothing.
_TEXT_BYTES_PER_SLOT = 400
_SLOT_TEXT_BYTES_MAX = 2_000


class Name(NamedTuple):
    series: str
    point: str | None

    @property
    def key(self) -> bytes:
        return (self.series if self.point is None else f"{self.series}\0{self.point}").encode()


# Each source's symbols, and the firm's own that they stand for.
type SymbolMap = dict[str, dict[str, str]]


class UnmappedError(Exception):
    """A source that takes only mapped symbols has sent another."""


class TableFullError(Exception):
    """A limit on series, points or sources is reached."""


@inline
def text_span(text: Bytes, place: int) -> tuple[int, int]:
    """Give the start and end of a text, which is kept behind its two-byte length."""
    return place + 2, place + 2 + int(text[place]) + (int(text[place + 1]) << 8)


@inline
def home_cell(index: Int64s, seed: int, key: Bytes, start: int, end: int) -> int:
    """Give the cell of the index at which the search for key[start:end] starts."""
    state, word = np.uint64(seed), np.uint64(0)
    for i in range(end - start):
        word = word << np.uint64(8) | np.uint64(key[np.uint64(start + i)])
        if i % 8 == 7:
            state = mix(state, word)
    return np.int64(mix(state, word) & np.uint64(len(index) - 1))  # type: ignore[return-value]


@inline
def _probe(index: Int64s, text: Bytes, cell: int, key: Bytes, start: int, end: int) -> int:
    """Find the cell that holds a key, or else the empty one where it belongs."""
    while index[cell]:
        known_start, known_end = text_span(text, index[cell] >> 32)
        if known_end - known_start == end - start and same_bytes(key, start, end, text, known_start):
            break
        cell = (cell + 1) & (len(index) - 1)
    return cell


@inline
def find_slot(index: Int64s, text: Bytes, cell: int, key: Bytes, start: int, end: int) -> int:
    """Look up key[start:end] from its home cell, giving NO_SLOT for a new one."""
    return (index[_probe(index, text, cell, key, start, end)] & 0xFFFFFFFF) - 1  # type: ignore[no-any-return]


@kernel
def _index_slot(index: Int64s, text: Bytes, seed: int, slot: int, place: int) -> None:
    """Fill a cell with the place of a slot's key in its upper half, and the slot plus one in its lower."""
    start, end = text_span(text, place)
    index[_probe(index, text, home_cell(index, seed, text, start, end), text, start, end)] = place << 32 | slot + 1


@kernel
def _index_slots(index: Int64s, text: Bytes, seed: int, slots: Records, chosen: Int64s) -> None:
    for slot in chosen:
        _index_slot(index, text, seed, slot, np.int64(slots[slot]["key"]))  # type: ignore[arg-type]


class SeriesTable:
    """Any thread may add a name, under the lock, or read without it: slots are only ever appended."""

    def __init__(self, policy: Policy, *, lanes: int, capacity: int) -> None:
        self.policy = policy
        self.lanes = lanes
        self.capacity = capacity
        self.slots: Records = np.zeros(capacity, SLOT)
        self.index = np.zeros(1 << (capacity * 3 // 2).bit_length(), np.int64)
        self.text = np.zeros(min(capacity * _TEXT_BYTES_PER_SLOT + (1 << 20), 2**31 - 1), np.uint8)
        self.seed = secrets.randbits(62) | 1 << 62
        self.names: list[Name] = []
        self.sources: list[str] = []
        self.source_classes: list[set[str]] = []
        self._lock = threading.RLock()
        self._text_view = memoryview(self.text)
        self._text_used = 0
        self._heads: dict[int, int] = {}
        self._points: dict[int, dict[str, int]] = {}
        self._source_numbers: dict[str, int] = {}
        self._prefixes: dict[str, int] = {}
        self.mapping: SymbolMap = {}
        self._paused: set[str] = set()
        # What venues have said of their instruments, as JSON, until the keeper has saved it.
        self.listings: dict[str, bytes] = {}
        self.has_contiguous = bool(policy.contiguous_sources)
        self._targets: dict[str, set[str]] = {}
        # The places in the text of the keys that the map leads elsewhere.
        self._aliases: dict[Name, int] = {}

    def __len__(self) -> int:
        return len(self.names)

    def find(self, series: str) -> int | None:
        """Give the slot of a series, if it has been seen."""
        head = self._heads.get(series_id(series))
        return head if head is not None and self.names[head].series == series else None

    def points_of(self, head: int) -> dict[str, int]:
        return dict(self._points.get(head, {}))

    def intern(self, name: Name) -> int:
        """Give the slot of a series or point, adding it if it is new."""
        identity = series_id(name.series)
        with self._lock:
            head = self._heads.get(identity)
            if head is None:
                head = self._heads[identity] = self._add(Name(name.series, None), identity, len(self))
            elif self.names[head].series != name.series:
                raise TableFullError("the series has the same 64-bit identity as another")
            if name.point is None:
                return head
            points = self._points.setdefault(head, {})
            if name.point not in points:
                if len(points) == POINTS_MAX:
                    raise TableFullError(f"the series already has {POINTS_MAX:,} points, which is the limit")
                points[name.point] = self._add(name, identity, head)
            return points[name.point]

    def resolve(self, name: Name) -> int:
        """Give the slot of a name as its source writes it. The index then has it, until the map changes."""
        with self._lock:
            if not (mapped := self.mapped(name)):
                raise UnmappedError("the symbol is not in the source's map")
            slot = self.intern(mapped)
            if mapped != name:
                if name not in self._aliases and len(self._aliases) < self.capacity // 4 and self._has_text_room:
                    self._aliases[name] = self._keep(name.key)
                if name in self._aliases:
                    _index_slot(self.index, self.text, self.seed, slot, self._aliases[name])
            return slot

    def remap(self, mapping: SymbolMap) -> None:
        with self._lock:
            if mapping != self.mapping:
                self.mapping, self._targets = mapping, {source: set(own.values()) for source, own in mapping.items()}
                self._index_anew()

    def promise_contiguous(self, slots: Records) -> None:
        """Note that a format numbers the trades of these series one by one."""
        self.slots["contiguous"][slots], self.has_contiguous = True, True

    def mapped(self, name: Name) -> Name | None:
        source, _, symbol = name.series.partition(":")
        if target := self.mapping.get(source, {}).get(symbol):
            return Name(f"{source}:{target}", name.point)
        return name if source not in self.policy.strict_sources or symbol in self._targets.get(source, ()) else None

    def _index_anew(self) -> None:
        mapped = [self._source_numbers.get(source, -1) for source in (*self.mapping, *self.policy.strict_sources)]
        is_own = np.ones(len(self), np.bool_)
        for slot in np.flatnonzero(np.isin(self.slots["source"][: len(self)], mapped)).tolist():
            is_own[slot] = self.mapped(self.names[slot]) == self.names[slot]
        _index_slots(
            index := np.zeros(len(self.index), np.int64), self.text, self.seed, self.slots, np.flatnonzero(is_own)
        )
        self.index = index

    @property
    def _has_text_room(self) -> bool:
        return self._text_used + _SLOT_TEXT_BYTES_MAX <= len(self.text)

    def source_number(self, source: str) -> int:
        with self._lock:
            if source not in self._source_numbers:
                if len(self.sources) == SOURCES_MAX:
                    raise TableFullError(f"there are already {SOURCES_MAX:,} sources, which is the limit")
                self._source_numbers[source] = len(self.sources)
                self.source_classes.append(set())
                self.sources.append(source)
            return self._source_numbers[source]

    def known_source(self, source: str) -> int | None:
        return self._source_numbers.get(source)

    def apply(self, policy: Policy) -> None:
        """Give every series its class under a new policy. Ticks keep flowing meanwhile."""
        with self._lock:
            was_strict, self.policy = self.policy.strict_sources, policy
            self.has_contiguous |= bool(policy.contiguous_sources)
            if policy.strict_sources != was_strict:
                self._index_anew()
            names = self.names[:]
            self.source_classes = [set() for _ in self.sources]
        for slot, name in enumerate(names):
            with self._lock:
                record = self.slots[slot]
                for (field, _), value in zip(_RULES, self._rules(name.series, int(record["source"])), strict=True):
                    record[field] = value

    def pause(self, paused: set[str]) -> None:
        """Store nothing of these series, whatever their class."""
        with self._lock:
            changed, self._paused = paused ^ self._paused, paused
            for series in changed:
                if (head := self.find(series)) is not None:
                    stores = STORE_NONE if series in paused else STORES.index(self.policy.class_of(series).store)
                    self.slots["stores"][[head, *self.points_of(head).values()]] = stores

    def _rules(self, series: str, source: int) -> tuple[int, ...]:
        chosen: Class = self.policy.class_of(series)
        self.source_classes[source].add(chosen.name)
        if chosen.name not in self._prefixes:
            self._prefixes[chosen.name] = self._keep(f"live.{chosen.name}.".encode())
        contiguous = self.sources[source] in self.policy.contiguous_sources
        prefix, stores = self._prefixes[chosen.name], STORES.index(chosen.store)
        stores = STORE_NONE if series in self._paused else stores
        spans = chosen.max_age_ns, chosen.interval_ns, chosen.window_ns
        return *spans, chosen.window_ticks, prefix, stores, chosen.drops_backlog, contiguous

    def _add(self, name: Name, identity: int, head: int) -> int:
        slot = len(self)
        if slot == self.capacity or not self._has_text_room:
            raise TableFullError(f"the table of {self.capacity:,} series and points is full; raise series_max")
        source = self.source_number(name.series.partition(":")[0])
        key, label = self._keep(name.key), self._keep(orjson.dumps(name.point or name.series))
        tail = 0 if name.point else self._keep(subject_tail(name.series).encode())
        rules = self._rules(name.series, source)
        self.slots[slot] = (identity, LATEST, NEVER, head, key, label, tail, source, identity % self.lanes, *rules)
        self.names.append(name)
        if not (self.mapping or self.policy.strict_sources) or self.mapped(name) == name:
            _index_slot(self.index, self.text, self.seed, slot, key)
        return slot

    def _keep(self, text: bytes) -> int:
        place, self._text_used = self._text_used, self._text_used + 2 + len(text)
        self._text_view[place : self._text_used] = len(text).to_bytes(2, "little") + text
        return place
