"""`history`: the window, the uncommitted ticks and the store, joined."""

import base64
import contextlib
import functools
import itertools
import operator
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lanes.duplicates import firsts
from lanes.kernel import Int64s, Records, kernel
from lanes.loading import Kind
from lanes.newest import ASK_SIDE, BID_SIDE, NEWEST, merge
from lanes.notes import Gap
from lanes.reading import Order, Query
from lanes.table import STORE_TICKS
from lanes.tick import ASK, ASK_SIZE, BID, BID_SIZE, NO_SEQ, SIDES, VALUES, Ticks, blank_ticks, in_order, join
from lanes.units import MS
from live import asking
from live.asking import bad
from live.latest import newest_ticks
from live.plant import Plant, gap_fields

_CURSOR = struct.Struct("<qqq")
_SIDES = np.array(SIDES, object)
_SCAN_ROWS = 50_000


class Reader:
    """Reads pages of one series, and collects the gaps that it meets."""

    def __init__(self, plant: Plant, head: int, point: str | None) -> None:
        self._plant = plant
        self._head = head
        self._slot = plant.slot(head, point) if point else None
        self._passing: dict[str, Gap] = {}
        self.used_store = False

    def slots(self) -> list[int]:
        return self._plant.slots(self._head) if self._slot is None else [self._slot]

    def page(self, query: Query, most: int) -> Ticks:
        """Give the first `most` ticks. Memory is read before the store, so one that moves meanwhile is seen twice."""
        plant, head, stored = self._plant, self._head, blank_ticks(0)
        recent, since_ns = plant.window(head)
        from_ns = max(query.from_ns, query.after.time)
        if needs_store := from_ns < min(since_ns, query.to_ns):
            plant.learn([head])
            recent, self.used_store = join([recent, plant.pending([head])]), True
        passing = plant.backlog_gaps(head, from_ns, query.to_ns, window_from_ns=since_ns)
        if needs_store and plant.engine.table.slots["stores"][head] != STORE_TICKS:
            source, _, symbol = plant.name(head).partition(":")
            passing.append(Gap(from_ns, since_ns, "unstored", source, symbol))
        for gap in passing:
            self._passing[gap.reason] = self._passing.get(gap.reason, gap).widened(gap)
        if needs_store:
            parts = functools.reduce(operator.or_, map(plant.parts, slots := self.slots()))
            stored = plant.archive.page(query := replace(query, slots=slots, parts=parts), most)[:most]
        recent = recent.compress(replace(query, slots=self.slots()).selects(recent))
        last_ns = int(stored["time"][-1]) if len(stored) == most else query.to_ns - 1
        recent = recent.compress(recent["time"] <= last_ns)
        for ms in {from_ns // MS, last_ns // MS} if needs_store else ():
            # The twin of a duplicate that only the store can recognise may lie just outside the page.
            if (is_at_edge := (recent["time"] // MS == ms) & (recent["seq"] != NO_SEQ)).any():
                twins = plant.archive.page(Query(query.slots, ms * MS, ms * MS + MS, parts=query.parts), _SCAN_ROWS)
                twins = twins.compress(~np.isin(twins["arrival"], recent["arrival"]))
                recent = recent.compress(~is_at_edge | firsts(twins, recent))
        if not len(recent):
            return stored
        near = stored[stored["time"].searchsorted(recent["time"].min() - MS) :]
        if self.used_store:
            recent = recent.take(np.unique(recent["arrival"], return_index=True)[1])
            recent = recent.compress(~np.isin(recent["arrival"], near["arrival"]))
        tail = in_order(join([near, recent.compress(firsts(near, recent))]))
        return join([stored[: len(stored) - len(near)], tail])[:most]

    def scan(self, query: Query) -> Iterator[Ticks]:
        """Yield every tick, a page at a time."""
        while len(page := self.page(query, _SCAN_ROWS)):
            yield page
            if len(page) < _SCAN_ROWS:
                return
            query = replace(query, after=Order.of(page[-1]))

    def gaps(self, from_ns: int, to_ns: int, kind: Kind | None) -> list[Gap]:
        plant = self._plant
        gaps = [
            *plant.recorded_gaps(self._head, from_ns, to_ns, kind, in_window=not self.used_store),
            *self._passing.values(),
        ]
        if self.used_store and (expired := plant.archive.expired(plant.name(self._head))):
            gaps += [expired] * (expired.from_ns < to_ns and expired.to_ns > from_ns)
        return gaps


@kernel
def with_quotes(ticks: Ticks, owners: Int64s, newest: Records) -> None:
    for i in range(len(ticks)):
        merge(newest[owners[i]], ticks[i])
        for column in (BID, ASK, BID_SIZE, ASK_SIZE):
            ticks[i]["values"][column] = newest[owners[i]]["values"][column]


def _trades_with_quotes(plant: Plant, reader: Reader, head: int, query: Query, most: int) -> Ticks:
    """Give each trade the quote in force, by reading everything from the start of the first trade's instant."""
    if not len(trades := reader.page(replace(query, kind="trades"), most)):
        return trades
    first_ns, last_ns = trades["time"][[0, -1]].tolist()
    slots = np.unique(trades["slot"])
    before = newest_ticks(plant, [head], at_ns=first_ns - 1, parts=1 << BID_SIDE | 1 << ASK_SIDE)
    newest, found = np.zeros(len(slots), NEWEST), [trades[:0]]
    wanted = replace(query, slots=slots.tolist(), kind="trades", from_ns=first_ns)
    for page in itertools.chain([before], reader.scan(Query([], first_ns, last_ns + 1))):
        ticks = page.compress(np.isin(page["slot"], slots))
        with_quotes(ticks, slots.searchsorted(ticks["slot"]), newest)
        found.append(ticks.compress(wanted.selects(ticks)))
    return join(found)[:most]


def _after(cursor: str | None) -> Order:
    with contextlib.suppress(ValueError, struct.error):
        return Order(*_CURSOR.unpack(base64.urlsafe_b64decode(cursor))) if cursor else Order()
    raise bad("cursor", "this is not the `next` of a page")


def history(plant: Plant, asked: asking.History) -> dict[str, Any]:
    head, (from_ns, to_ns) = plant.head(asked.series), plant.span_of(asked)
    reader, query = Reader(plant, head, asked.point), Query([], from_ns, to_ns, asked.kind, _after(asked.cursor))
    if not (query.after == Order() or from_ns <= query.after.time <= to_ns):
        raise bad("cursor", "it lies outside this span")
    if asked.with_quotes and asked.kind == "quotes":
        raise bad("with_quotes", "it gives trades, so it does not go with kind=quotes")
    if asked.with_quotes:
        ticks = _trades_with_quotes(plant, reader, head, query, asked.limit + 1)
    else:
        ticks = reader.page(query, asked.limit + 1)
    more, ticks = len(ticks) > asked.limit, ticks[: asked.limit]
    slots, which = np.unique(ticks["slot"], return_inverse=True) if plant.slots(head)[1:] else ([head], None)
    points = np.array([plant.engine.table.names[slot].point for slot in slots], object)
    return {
        "time": ticks["time"],
        **{name: ticks["values"][:, column] for column, name in enumerate(VALUES)},
        "side": _SIDES[ticks["side"]],
        "seq": ticks["seq"],
        "point": points.repeat(len(ticks)) if which is None else points[which],
        "next": base64.urlsafe_b64encode(_CURSOR.pack(*Order.of(ticks[-1]))).decode() if more else None,
        "gaps": gap_fields(reader.gaps(from_ns, to_ns, None if asked.with_quotes else asked.kind)),
    }
