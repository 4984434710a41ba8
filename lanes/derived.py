"""Derived series: arithmetic over other series, worked out whenever one of them goes live."""

import math
from collections import defaultdict

import numpy as np

from lanes.formulas import Formula, Input
from lanes.kernel import Int64s, Records
from lanes.newest import ASK_SIDE, BID_SIDE, TRADE
from lanes.policy import Policy
from lanes.table import Name, SeriesTable, TableFullError
from lanes.tick import ASK, BID, PRICE, Ticks, blank_ticks
from lanes.window import Window

# The parts and the values that each function takes the mean of.
_USES = {"price": [(TRADE, PRICE)], "bid": [(BID_SIDE, BID)], "ask": [(ASK_SIDE, ASK)]}
_USES["mid"] = _USES["bid"] + _USES["ask"]


class Derived:
    """Owned by the receive thread."""

    def __init__(self, table: SeriesTable, window: Window) -> None:
        self._table, self._window = table, window
        self._policy: Policy | None = None
        self._seen = 0
        self._slots: dict[Name, int] = {}
        self._users: dict[int, list[Formula]] = {}
        self._is_input = np.zeros(table.capacity, np.bool_)
        self._due: dict[str, Formula] = {}
        self._used: dict[str, list[tuple[int, float]]] = {}

    def observe(self, slots: Int64s) -> bool:
        """Hear which slots have gone live, and tell whether a series is due."""
        if (policy := self._table.policy) is not self._policy or len(self._table) > self._seen:
            self._find_inputs(policy)
        for slot in slots[self._is_input[slots]].tolist():
            self._due.update((formula.series, formula) for formula in self._users.get(slot, ()))
        return bool(self._due)

    def _find_inputs(self, policy: Policy) -> None:
        """An input that has never ticked gets no slot, so that a misspelt one makes no series."""
        if policy is not self._policy:
            self._policy, self._seen, self._slots, self._users = policy, 0, {}, defaultdict(list)
            self._wanted = defaultdict[Name, list[Formula]](list)
            for formula in policy.derived:
                for one in formula.inputs:
                    self._wanted[Name(one.series, one.point)].append(formula)
        names = self._table.names[self._seen :]
        for slot, name in enumerate(names, self._seen):
            if name in self._wanted:
                self._slots[name], self._users[slot], self._is_input[slot] = slot, self._wanted[name], True
        self._seen += len(names)

    def collect(self, now_ns: int) -> Ticks:
        """Give a tick for each series that is due, whose inputs are all fresh and not all as before."""
        due, self._due = list(self._due.values()), {}
        names = {Name(one.series, one.point) for formula in due for one in formula.inputs}
        rows = self._window.newest(np.array([self._slots[name] for name in names if name in self._slots], np.int64))
        newest = dict(
            zip(rows["slot"].tolist(), zip(rows["times"].tolist(), rows["values"].tolist(), strict=True), strict=True)
        )
        found = []
        for formula in due:
            used = [self._read(one, newest, now_ns, formula.max_age_ns) for one in formula.inputs]
            price = formula.evaluate([value for _, value in used])
            if (
                math.isfinite(price)
                and not any(math.isnan(value) for _, value in used)
                and used != self._used.get(formula.series)
            ):
                self._used[formula.series] = used
                try:
                    found.append((self._table.intern(Name(formula.series, None)), max(used)[0], price))
                except TableFullError:
                    continue
        ticks = blank_ticks(len(found))
        if found:
            ticks["slot"], ticks["time"], ticks["values"][:, PRICE] = zip(*found, strict=True)
        return ticks

    def _read(
        self, one: Input, newest: dict[int, tuple[list[int], list[float]]], now_ns: int, max_age_ns: int | None
    ) -> tuple[int, float]:
        """Give an input's time and value, which is NaN if it is stale. A quote is as fresh as its newer side."""
        if (slot := self._slots.get(Name(one.series, one.point), -1)) not in newest:
            return 0, math.nan
        times, values = newest[slot]
        time_ns, uses = max(times[part] for part, _ in _USES[one.function]), _USES[one.function]
        slots: Records = self._table.slots
        is_fresh = now_ns - time_ns <= (int(slots["max_age"][slot]) if max_age_ns is None else max_age_ns)
        return time_ns, sum(values[column] / len(uses) for _, column in uses) if is_fresh else math.nan
