"""`last` and `asof`: the newest values, now or at a time."""

import threading
from typing import Any

import numpy as np
import orjson

from lanes.candle import CLOSE, CLOSE_ORDER
from lanes.conflation import Messages
from lanes.grid import FIRST_NS, LAST_NS
from lanes.newest import PART_COLUMNS, TRADE, as_ticks, having, newest_of
from lanes.reading import ArchiveError
from lanes.tick import LATEST, PRICE, Ticks, blank_ticks, in_order, join
from lanes.units import duration_ns
from live import asking
from live.frames import Framer
from live.plant import Plant

_ON_LOOP_MAX = 50
_ALL_PARTS = sum(1 << part for part in PART_COLUMNS)


def _from_store(plant: Plant, slots: list[int], parts: list[int], from_ns: int, at_ns: int) -> Ticks:
    return plant.archive.newest(np.array(slots, np.int64), np.array(parts, np.int64), from_ns, at_ns)


def newest_ticks(
    plant: Plant, heads: list[int], *, at_ns: int, from_ns: int = FIRST_NS, parts: int = _ALL_PARTS
) -> Ticks:
    """Give, in order, ticks that hold each slot's newest parts in a span. The store is asked for what memory lacks."""
    found, lacking, open_heads = [blank_ticks(0)], {}, []
    for head in heads:
        ticks, since_ns = plant.window(head)
        found.append(
            ticks := ticks.compress((ticks["time"] >= from_ns) & (ticks["time"] <= at_ns) & (ticks["slot"] >= 0))
        )
        if from_ns < since_ns:
            open_heads.append((head, ticks.compress(ticks["time"] >= since_ns)))
    plant.learn([head for head, _ in open_heads])
    for head, sure in open_heads:
        have = {part: set(sure["slot"][having(sure, part)].tolist()) if len(sure) else () for part in PART_COLUMNS}
        for slot in plant.slots(head):
            if missing := plant.parts(slot) & parts & ~sum(1 << part for part in have if slot in have[part]):
                lacking[slot] = missing
    if lacking:
        pending = plant.pending([head for head, _ in open_heads])
        found.append(pending.compress((pending["time"] >= from_ns) & (pending["time"] <= at_ns)))
        found.append(_from_store(plant, list(lacking), list(lacking.values()), from_ns, at_ns))
    return in_order(join(found))


class Latest:
    """Used by the event loop and the readers' threads."""

    def __init__(self, plant: Plant) -> None:
        self._plant = plant
        self._local = threading.local()
        # What the store had for each series, beside which memory has everything since.
        self._stored: dict[int, Ticks] = {}
        # The count of changes under which each was read. One that was read during a recovery has none.
        self._read_under: dict[int, int] = {}

    def last(self, asked: asking.Last) -> dict[str, Any]:
        return self._reply(asked, self.messages(self._plant.heads(asked.series, asked.match, asking.MATCHES_MAX)))

    def messages(self, heads: list[int]) -> list[dict[str, Any]]:
        plant, none = self._plant, blank_ticks(0)
        if len(heads) > _ON_LOOP_MAX:
            plant.may_wait()
        changes, unread = plant.engine.backfills.changes, -1 if plant.has_past else 0
        if unknown := [head for head in heads if self._read_under.get(head, unread) != changes(head)]:
            try:
                self._recall(unknown)
            except ArchiveError:
                if not all(plant.engine.window.taken(head) or head in self._stored for head in unknown):
                    raise
        slots = np.array([slot for head in heads for slot in plant.slots(head)], np.int64)
        stored = [self._stored.get(head, none) for head in heads]
        return self._spell(heads, join([*stored, as_ticks(plant.engine.window.newest(slots))]))

    def asof(self, asked: asking.Asof) -> dict[str, Any]:
        plant = self._plant
        heads, at_ns = plant.heads(asked.series, asked.match, asking.MATCHES_MAX), plant.time_of("at", asked.at)
        try:
            from_ns = max(at_ns - duration_ns(asked.max_age or "forever"), FIRST_NS)
        except ValueError as error:
            raise asking.bad("max_age", error) from None
        ticks = newest_ticks(plant, heads, at_ns=at_ns, from_ns=from_ns)
        return self._reply(asked, self._spell(heads, ticks))

    def _recall(self, heads: list[int]) -> None:
        plant = self._plant
        under = {head: -1 if plant.is_recovering() else plant.engine.backfills.changes(head) for head in heads}
        plant.learn(heads)
        slots = [slot for head in heads for slot in plant.slots(head)]
        ticks = _from_store(plant, slots, list(map(plant.parts, slots)), FIRST_NS, LAST_NS)
        # Where the ticks have expired or were never stored, the last candle still has the last price.
        candles = plant.archive.last_candles(np.array(slots, np.int64), LATEST)
        closes = blank_ticks(len(candles))
        closes["slot"], closes["values"][:, PRICE] = candles["slot"], candles["floats"][:, CLOSE]
        for offset, field in enumerate(("time", "seq", "arrival")):
            closes[field] = candles["integers"][:, CLOSE_ORDER + offset]
        ticks = join([closes.compress(having(closes, TRADE)), ticks])
        ticks = ticks.take(np.lexsort((ticks["arrival"], owners := plant.engine.table.slots["head"][ticks["slot"]])))
        ends = np.sort(owners).searchsorted([heads, np.add(heads, 1)])
        self._stored.update((head, ticks[start:end]) for head, start, end in zip(heads, *ends.tolist(), strict=True))
        self._read_under.update(under)

    def _spell(self, heads: list[int], ticks: Ticks) -> list[dict[str, Any]]:
        """Give a live message for each series, less the summary of a run of ticks."""
        table, rows = self._plant.engine.table, newest_of(ticks)
        rows = rows.take(np.argsort(table.slots["head"][rows["slot"]], kind="stable"))
        rows["count"], rows["high"], rows["low"], rows["volume"] = 0, np.nan, np.nan, np.nan
        groups, found = table.slots["head"][rows["slot"]].astype(np.int64), dict[int, Any]()
        if not hasattr(self._local, "framer"):
            self._local.framer = Framer(table)
        for data, payloads in self._local.framer.frames(
            Messages(rows, groups), LATEST, 0, np.zeros(table.lanes, np.int64)
        ):
            found |= {head: orjson.loads(data[start:end]) for head, start, end in payloads.tolist()}
        return [found.get(head) or {"series": self._plant.name(head)} for head in heads]

    def _reply(self, asked: asking.Last, messages: list[dict[str, Any]]) -> dict[str, Any]:
        return messages[0] if asked.match is None else {"series": messages}
