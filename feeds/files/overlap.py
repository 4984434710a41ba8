"""Holds a file against what the store has in its spans, so that no trade is counted twice."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import structs

from lanes.duplicates import firsts
from lanes.kernel import Bools, Int64s
from lanes.loading import TICK_KINDS, Intake, Probe, Span
from lanes.newest import ASK_SIDE, BID_SIDE, TRADE, having
from lanes.tick import ASK, BID, NO_SEQ, NO_SIDE, PRICE, SIZE, TICK, TOTAL_VOLUME, Ticks, blank_ticks, in_order, join
from lanes.units import DAY, MINUTE, MS, SECOND

_SAMPLE_TICKS = 50
_PROBES_AT_ONCE = 2_000
_PAGE_TICKS = 100_000
_HOLE_DAYS_MAX = 5
# The values that tell two ticks of a kind apart, and all that belong to the kind.
_TELLING = {"trades": [PRICE, SIZE], "quotes": [BID, ASK]}
_OWN = {"trades": [PRICE, SIZE, TOTAL_VOLUME], "quotes": list(range(BID, TOTAL_VOLUME))}


def of_kind(ticks: Ticks, kind: str) -> Bools:
    return having(ticks, TRADE) if kind == "trades" else having(ticks, BID_SIDE) | having(ticks, ASK_SIDE)


def ask(intake: Intake, probes: list[Probe], own: list[int]) -> dict[int, Ticks]:
    """Give, in order, the ticks of each probe that finds some."""
    found: dict[int, Ticks] = {}
    for start in range(0, len(probes), _PROBES_AT_ONCE):
        ticks = np.frombuffer(intake.stored(probes[start : start + _PROBES_AT_ONCE], own), TICK)
        ticks = ticks.take(np.argsort(ticks["slot"], kind="stable"))
        numbers, starts = np.unique(ticks["slot"], return_index=True)
        found |= {start + int(n): in_order(some) for n, some in zip(numbers, np.split(ticks, starts[1:]), strict=False)}
    return found


def sample_probes(spans: Iterable[Span]) -> list[Probe]:
    """Ask for the first ticks of whole milliseconds, since a duplicate may lie anywhere within its own."""
    return [
        Probe(Span(s.name, s.kind, s.first_ns - s.first_ns % MS, s.last_ns - s.last_ns % MS + MS - 1), _SAMPLE_TICKS)
        for s in spans
    ]


def _paired(left: Any, right: Any) -> tuple[Bools, Bools]:
    """Pair equal rows of two tables, each with one of the other."""
    groups = np.unique(np.vstack([left, right]), axis=0, return_inverse=True)[1]
    sides = np.split(groups, [len(left)])
    pairs = np.minimum(*(np.bincount(side, minlength=len(groups)) for side in sides))
    flags = []
    for side in sides:
        order, ranks = np.argsort(side, kind="stable"), np.empty(len(side), np.int64)
        ranks[order] = np.arange(len(side)) - side[order].searchsorted(side[order])
        flags.append(ranks < pairs[side])
    return flags[0], flags[1]


def _told(ticks: Ticks, kind: str) -> Int64s:
    """Give each tick's two telling values, as integers, and its time."""
    values = np.nan_to_num(ticks["values"][:, _TELLING[kind]] + 0.0, nan=np.inf)
    return np.column_stack([np.ascontiguousarray(values).view(np.int64), ticks["time"]])


@dataclass(slots=True)
class Overlap:
    """The numbers of a file's spans that meet stored ticks.

    Some of them are `crossed` by those and do not just touch them, some cannot be matched, and some have no ticks.
    """

    met: set[int] = field(default_factory=set)
    crossed: set[int] = field(default_factory=set)
    unmatched: set[int] = field(default_factory=set)
    tickless: set[int] = field(default_factory=set)


def judge(
    intake: Intake, spans: list[Span], extents: Any, samples: dict[int, Ticks], slices: Iterable[Ticks], own: list[int],
    *, needs_twins: bool,
) -> Overlap:  # fmt: skip
    """Judge the spans in which samples were found. With `needs_twins`, a seq in range is not enough."""
    overlap, numbers = Overlap(met=set(samples)), sorted(samples)
    overlap.tickless = {n for n in numbers if np.isinf(samples[n]["values"][:, PRICE]).any()}
    # Ticks at a span's very edge may just follow on from another file, so only equal ones count there.
    inside = [structs.replace(spans[n], first_ns=spans[n].first_ns + 1, last_ns=spans[n].last_ns - 1) for n in numbers]
    probes = [
        Probe(span, 1) if extent["unnumbered"] else Probe(span, 1, int(extent["seq_min"]), int(extent["seq_max"]))
        for span, extent in zip(inside, extents[numbers], strict=True)
    ]
    overlap.unmatched = {numbers[at] for at in ask(intake, probes, own)}
    overlap.crossed |= overlap.unmatched
    if not (open_ := [n for n in numbers if n not in overlap.unmatched]):
        return overlap
    wanted = join([samples[n] for n in open_])
    seqs, times = np.unique(wanted["seq"][wanted["seq"] != NO_SEQ]), np.unique(wanted["time"])
    near = join([blank_ticks(0), *(t.compress(np.isin(t["seq"], seqs) | np.isin(t["time"], times)) for t in slices)])
    near = near.take(np.argsort(near["slot"], kind="stable"))
    for n in open_:
        sample, slot, kind = samples[n].copy(), extents["slot"][n], spans[n].kind
        ours, sample["slot"] = near[slice(*near["slot"].searchsorted([slot, slot + 1]))], slot
        is_twin = ~firsts(ours, sample)
        shares_seq = np.isin(sample["seq"], ours["seq"]) & (sample["seq"] != NO_SEQ)
        ours = ours.compress(of_kind(ours, kind))
        is_equal = _paired(_told(sample, kind), _told(ours, kind))[0]
        is_unnumbered = (sample["seq"] == NO_SEQ) | bool(extents["unnumbered"][n])
        is_doubled = ~is_twin & (shares_seq | is_equal & is_unnumbered)
        is_inside = ((sample["time"] > spans[n].first_ns) & (sample["time"] < spans[n].last_ns)).any()
        if is_doubled.sum() > is_twin.sum() or (needs_twins and is_inside and not is_twin.any()):
            overlap.unmatched.add(n)
        if is_inside or is_twin.any() or spans[n].first_ns == spans[n].last_ns or n in overlap.unmatched:
            overlap.crossed.add(n)
    return overlap


def stretches(spans: dict[int, Span], slots: Int64s, slices: Iterable[Ticks]) -> list[Span]:
    """Split spans where the file has no tick for days, so that one stray time does not clear all that lies between."""
    days = defaultdict[int, set[int]](set)
    for ticks in slices:
        for key in np.unique(ticks["time"] // DAY << 32 | ticks["slot"]).tolist():
            days[key & 0xFFFFFFFF].add(key >> 32)
    found = []
    for n, span in spans.items():
        own = np.array(sorted(days[int(slots[n])]))
        for run in np.split(own, np.flatnonzero(np.diff(own) > _HOLE_DAYS_MAX) + 1):
            first_ns, last_ns = max(span.first_ns, int(run[0]) * DAY), min(span.last_ns, int(run[-1] + 1) * DAY - 1)
            found += [Span(span.name, span.kind, first_ns, last_ns)] * (first_ns <= last_ns)
    return found


def _is_near_equal(ours: Int64s, strays: Int64s) -> Bools:
    """Flag the ticks that have a stray's values within a second, which is the same tick by another clock."""
    both = np.vstack([ours, strays])
    order = np.lexsort(both.T[::-1])
    both, is_stray, places = both[order], order >= len(ours), np.arange(len(both))
    near = np.zeros(len(both), np.bool_)
    before = np.maximum.accumulate(np.where(is_stray, places, 0))
    after = np.minimum.accumulate(np.where(is_stray, places, len(both) - 1)[::-1])[::-1]
    for other in (before, after):
        is_same = is_stray[other] & (both[other, :2] == both[:, :2]).all(axis=1)
        near[order] |= is_same & (np.abs(both[other, 2] - both[:, 2]) <= SECOND)
    return near[: len(ours)]


def covered(ours: Ticks, stored: Ticks, span: Span, gaps: list[tuple[int, int]]) -> Bools:
    """Flag the ticks that the store has, in some form. Both are in order of time.

    A stray is a stored tick that the file lacks. Between two that lie close, the store has its own view of the market.
    """
    if not len(stored):
        return np.zeros(len(ours), np.bool_)
    told, stored_told, times, stored_times = (
        _told(ours, span.kind),
        _told(stored, span.kind),
        ours["time"],
        stored["time"],
    )
    is_paired, is_agreed = _paired(told, stored_told)
    # What lies beside these ticks, but within the file, is paired when its own turn comes.
    is_beside = (stored_times < times[0]) & (stored_times >= span.first_ns)
    is_beside |= (stored_times > times[-1]) & (stored_times <= span.last_ns)
    before, after = stored_times.searchsorted(times, "right") - 1, stored_times.searchsorted(times)
    is_between = (before >= 0) & (after < len(stored))
    before, after, reach_ns = before.clip(0), after.clip(max=len(stored) - 1), np.full(len(ours), MINUTE)
    for from_ns, to_ns in gaps:
        reach_ns[slice(*times.searchsorted([from_ns, to_ns]))] = SECOND
    is_between &= ~is_agreed[before] & ~is_agreed[after] & (stored_times[after] - stored_times[before] <= reach_ns)
    return is_paired | is_between | _is_near_equal(told, stored_told[~is_agreed & ~is_beside])


class Filler:
    """Takes out of a file's ticks what the store has, in the spans that could not be matched by seq."""

    def __init__(self, intake: Intake, spans: dict[tuple[int, int], Span], own: list[int]) -> None:
        self._intake, self._spans, self._own = intake, spans, own
        self._gaps = dict(zip(spans, intake.gaps(list(spans.values())), strict=True))

    def strip(self, ticks: Ticks) -> Bools:
        """Clear the covered parts of ticks, and flag those of which something is left."""
        order = np.argsort(ticks["slot"], kind="stable")
        slots, starts = np.unique(ticks["slot"][order], return_index=True)
        for slot, rows in zip(slots.tolist(), np.split(order, starts[1:]), strict=True):
            for number, kind in enumerate(TICK_KINDS):
                if (slot, number) in self._spans:
                    own = rows[of_kind(ticks.take(rows), kind)]
                    gone = own[self._covered(ticks.take(own), (slot, number))]
                    ticks["values"][gone[:, None], _OWN[kind]] = np.nan
                    ticks["side"][gone if kind == "trades" else []] = NO_SIDE
        return of_kind(ticks, "trades") | of_kind(ticks, "quotes")

    def _covered(self, ours: Ticks, key: tuple[int, int]) -> Bools:
        span, flags, most = self._spans[key], [np.zeros(0, np.bool_)], _PAGE_TICKS
        while len(ours):
            around = Span(span.name, span.kind, int(ours["time"][0]) - MINUTE, int(ours["time"][-1]) + MINUTE)
            stored = ask(self._intake, [Probe(around, most)], self._own).get(0, ours[:0])
            count = len(ours) if len(stored) < most else int(ours["time"].searchsorted(stored["time"][-1] - MINUTE))
            if count:
                flags.append(covered(ours[:count], stored, span, self._gaps[key]))
            ours, most = ours[count:], _PAGE_TICKS if count else 2 * most
        return np.concatenate(flags)
