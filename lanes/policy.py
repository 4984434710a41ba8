"""Classes: the named policies that series follow."""

import re
from dataclasses import dataclass
from typing import Literal

from lanes.formulas import Formula
from lanes.session import Session
from lanes.units import DAY, SECOND

type StoreKind = Literal["ticks", "candles", "none"]

_GATE_OFF_NS = DAY
_MARGIN_NS = 5 * SECOND


@dataclass(frozen=True, slots=True, kw_only=True)
class Class:
    name: str
    match: re.Pattern[str]
    max_age_ns: int
    interval_ns: int
    store: StoreKind
    drops_backlog: bool
    window_ns: int
    window_ticks: int
    keep_ticks_ns: int
    silent_after_ns: int
    session: Session


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """Everything that a reload may change."""

    default: Class
    named: tuple[Class, ...]
    contiguous_sources: frozenset[str]
    # The sources that take only the symbols of their map.
    strict_sources: frozenset[str]
    # The party that owns each source, for those whose settings say so.
    owners: dict[str, str]
    # The sources whose subjects end in the symbol.
    sources_by_symbol: frozenset[str]
    derived: tuple[Formula, ...]
    live_rate_max: int

    @property
    def classes(self) -> tuple[Class, ...]:
        return (*self.named, self.default)

    @property
    def max_age_ns(self) -> int:
        """The longest `max_age` that is a usable margin around a gap. One of a day or more only turns the gate off."""
        ages = [c.max_age_ns for c in self.classes if c.max_age_ns < _GATE_OFF_NS]
        return max(ages, default=_MARGIN_NS)

    def class_of(self, series: str) -> Class:
        """Give the first class that matches."""
        for candidate in self.named:
            if candidate.match.fullmatch(series):
                return candidate
        return self.default
