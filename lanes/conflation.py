"""The age gate and conflation: which ticks go out live, and when."""

from typing import NamedTuple

import numpy as np

from lanes.kernel import AHEAD, Bools, Int32s, Int64s, Records, brief, inline, kernel, prefetch, slot_ahead, step
from lanes.limits import POINTS_MAX, SOURCES_MAX
from lanes.newest import ANY, NEWEST, forget_parts, merge
from lanes.table import SeriesTable
from lanes.tick import LATEST, Ticks
from lanes.units import SECOND

# One slice of messages takes about a millisecond to encode and send.
SLICE_ROWS = 2_000
# Unused allowance carries over for this long, so that series which fall due together are not held back.
_CREDIT_NS = SECOND // 10

# Waiting series form a skew heap for each source, ordered by `due`. A series' changed points form a list.
# Links hold a slot plus one, so that zeroed memory is an empty structure.
_TURN = np.dtype(
    [
        *[(name, "i8") for name in ("due", "sent", "held")],
        *[(name, "i4") for name in ("left", "right", "next_point", "last_point")],
        ("waiting", "?"),
    ],
    align=True,
)


class Messages(NamedTuple):
    """Rows of NEWEST values. Neighbours in one group share a message: a series, then its points."""

    rows: Records
    groups: Int64s


@step
def _meld(turns: Records, first: int, second: int) -> int:
    root = parent = 0
    while first and second:
        if turns[second - 1]["due"] < turns[first - 1]["due"]:
            first, second = second, first
        if parent:
            turns[parent - 1]["left"] = first
        else:
            root = first
        top = turns[first - 1]
        prefetch(turns, top["left"] - 1)
        parent, first, top["right"] = first, top["right"], top["left"]
    if not parent:
        return first | second
    turns[parent - 1]["left"] = first | second
    return root


@inline
def _await_turn(slots: Records, turns: Records, roots: Int32s, slot: int, now_ns: int) -> None:
    head = slots[slot]["head"]
    turn = turns[head]
    if slot != head:
        turns[turn["last_point"] - 1 if turn["last_point"] else head]["next_point"] = slot + 1
        turn["last_point"] = slot + 1
    if not turn["waiting"]:
        # A series that has been quiet for longer is due earlier, and so goes first when the rate limit bites.
        turn["due"] = turn["sent"] + slots[head]["interval"] if turn["sent"] else now_ns
        turn["waiting"], turn["left"], turn["right"] = True, 0, 0
        roots[slots[head]["source"]] = _meld(turns, roots[slots[head]["source"]], head + 1)


@kernel
def _offer(
    ticks: Ticks, now_ns: int, congested: bool, slots: Records, newest: Records, turns: Records, roots: Int32s,
    gated: Int64s, singles: Int64s, muted: Bools,
) -> int:  # fmt: skip
    """Gate ticks and conflate the fresh ones. List those that go out one by one."""
    count = 0
    for i in range(len(ticks)):
        prefetch(newest, slot_ahead(ticks, i, AHEAD))
        prefetch(turns, slot_ahead(ticks, i, AHEAD))
        tick = ticks[i]
        slot = tick["slot"]
        if tick["time"] < now_ns - slots[slot]["max_age"]:
            gated[slots[slot]["source"]] += 1
            continue
        if muted[slots[slot]["head"]]:
            continue
        changed = newest[slot]["count"] > 0
        merge(newest[slot], tick)
        turn = turns[slots[slot]["head"]]
        if slots[slot]["interval"] == 0 and not congested and not turn["waiting"] and turn["held"] <= now_ns:
            newest[slot]["count"] = 0
            singles[count] = i
            count += 1
        elif not changed:
            _await_turn(slots, turns, roots, slot, now_ns)
    return count


@kernel
def _spell_out(ticks: Ticks, singles: Int64s, rows: Records) -> None:
    for i in range(len(singles)):
        merge(rows[i], ticks[singles[i]])


@step
def _emit(head: int, oldest_ns: int, newest: Records, turns: Records, rows: Records, groups: Int64s, count: int) -> int:
    link = head + 1
    while link:
        values, turn = newest[link - 1], turns[link - 1]
        if values["count"] and values["times"][ANY] >= oldest_ns:
            rows[count], groups[count] = values, head
            count += 1
        values["count"] = 0
        link, turn["next_point"] = turn["next_point"], 0
    turns[head]["waiting"], turns[head]["last_point"] = False, 0
    return count


@kernel
def _collect(
    now_ns: int, due_ns: int, allowance: int, first_source: int, slots: Records, newest: Records, turns: Records,
    roots: Int32s, rows: Records, groups: Int64s, excused_ns: int,
) -> tuple[int, int, int]:  # fmt: skip
    """Take due series from each source in turn. Give the rows and messages made, and the source to go on with."""
    count = messages = idle = 0
    source = first_source
    while idle < len(roots) and messages < allowance and count < SLICE_ROWS:
        head = roots[source] - 1
        if head >= 0 and turns[head]["due"] <= due_ns:
            prefetch(newest, head)
            prefetch(slots, head)
            roots[source] = _meld(turns, turns[head]["left"], turns[head]["right"])
            # Values that went stale while the broker was away are not sent. Waiting for a turn is no such case.
            patience_ns = min(slots[head]["interval"] + excused_ns, LATEST // 4)
            before = count
            count = _emit(head, now_ns - slots[head]["max_age"] - patience_ns, newest, turns, rows, groups, count)
            if count > before:
                turns[head]["sent"] = now_ns
                messages += 1
            idle = 0
        else:
            idle += 1
        source = (source + 1) % len(roots)
    return count, messages, source


@brief
def _first_due(turns: Records, roots: Int32s) -> int:
    due = LATEST
    for root in roots:
        if root:
            due = min(due, turns[root - 1]["due"])
    return due


class Conflator:
    """Owned by the receive thread."""

    def __init__(self, table: SeriesTable) -> None:
        self._table = table
        self._newest = np.zeros(table.capacity, NEWEST)
        self._turns = np.zeros(table.capacity, _TURN)
        self._roots = np.zeros(SOURCES_MAX, np.int32)
        self._rows = np.zeros(SLICE_ROWS + POINTS_MAX + 1, NEWEST)
        self._groups = np.zeros(len(self._rows), np.int64)
        # What one message counts as against the rate limit.
        self.weight = 1.0
        self._next_source = 0
        self._spent_until_ns = 0
        self._collected_ns = 0
        self._steady_since_ns = 0
        # The series that another instance has begun to publish.
        self.muted = np.zeros(table.capacity, np.bool_)
        self.gated = np.zeros(SOURCES_MAX, np.int64)

    def offer(self, ticks: Ticks, origins: Int64s, now_ns: int, *, congested: bool = False) -> Messages | None:
        """Take in ticks, and return those whose class sends each one. `origins` numbers the message each came in.

        While the way out is `congested` they are conflated too, which bounds what waits.
        """
        slots, singles = self._table.slots, np.empty(len(ticks), np.int64)
        state = self._newest, self._turns, self._roots, self.gated, singles, self.muted
        count = _offer(ticks, now_ns, congested, slots, *state)
        if not count:
            return None
        singles, groups = singles[:count], np.arange(count)
        own = ticks["slot"][singles]
        if len(points := np.flatnonzero((heads := slots["head"][own]) != own)):
            together = origins[singles[points]] * self._table.capacity + heads[points]
            _, first, which = np.unique(together, return_index=True, return_inverse=True)
            groups[points] = points[first][which]
            order = np.argsort(groups, kind="stable")
            singles, groups = singles[order], groups[order]
        rows = np.zeros(count, NEWEST)
        _spell_out(ticks, singles, rows)
        return Messages(rows, groups)

    def collect(self, now_ns: int, *, everything: bool = False) -> Messages | None:
        """Return a slice of the messages that are due. It is valid until the next call."""
        if now_ns - self._collected_ns > SECOND:
            self._steady_since_ns = now_ns
        self._collected_ns = now_ns
        cost_ns = self._cost_ns
        spent_until_ns = min(max(self._spent_until_ns, now_ns - max(_CREDIT_NS, cost_ns)), now_ns)
        due_ns, allowance = (LATEST, LATEST) if everything else (now_ns, (now_ns - spent_until_ns) // cost_ns)
        count, messages, self._next_source = _collect(
            now_ns, due_ns, allowance, self._next_source, self._table.slots, self._newest,
            self._turns, self._roots[: len(self._table.sources)], self._rows, self._groups,
            now_ns - self._steady_since_ns + SECOND,
        )  # fmt: skip
        self._spent_until_ns = spent_until_ns + messages * cost_ns
        return Messages(self._rows[:count], self._groups[:count]) if count else None

    def forget(self, slots: Int64s, from_ns: int, to_ns: int) -> None:
        forget_parts(self._newest, slots, from_ns, to_ns)

    def hold(self, heads: Records, until_ns: int) -> None:
        """Start the next interval of some series no sooner than a time."""
        self._turns["sent"][heads] = self._turns["held"][heads] = until_ns

    def next_due_ns(self) -> int | None:
        """Give the time at which `collect` will next have something."""
        due_ns = _first_due(self._turns, self._roots[: len(self._table.sources)])
        return None if due_ns == LATEST else max(due_ns, self._spent_until_ns + self._cost_ns)

    @property
    def _cost_ns(self) -> int:
        return max(int(self.weight * SECOND) // self._table.policy.live_rate_max, 1)
