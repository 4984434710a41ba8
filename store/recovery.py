"""Finishes what a writer has left: it undoes unconfirmed inserts, and folds in ticks whose candles were not saved."""

import itertools
import logging
import time
from collections.abc import Callable

import numpy as np

from lanes.candle import ARRIVAL, number
from lanes.grid import minute_of
from lanes.minutes import Minutes
from lanes.table import Name, SeriesTable
from lanes.tick import in_order
from store import minutes, ticks
from store.candler import Candler
from store.inserts import undo_unconfirmed
from store.schema import Connection

log = logging.getLogger("ticklane")

_SERIES_AT_ONCE = 500
_SLOTS_MAX = 1_000_000


def recover(
    connection: Connection, instances: list[str] | None, is_chosen: Callable[[str], bool], live: SeriesTable,
    progress: Callable[[], None], *, ends: bool = False,
) -> None:  # fmt: skip
    """Run while nobody writes the chosen series. It can be repeated, since a candle knows its last arrival.

    No `instances` means all. With `ends`, their runs are over, and nothing is left to do for them afterwards.
    """
    if other := getattr(connection, "clickhouse", None):
        undo_unconfirmed(connection, other.client, instances)
    last_rows = """select distinct on (instance, lane) instance, lane, number, unsaved_from_ns, unsaved_to_ns
        from ticklane_private.batches where coalesce(instance = any(%s::text[]), true) and ticks is not null
        order by instance, lane, number desc"""
    query = f"select min(unsaved_from_ns), max(unsaved_to_ns) from ({last_rows}) as last"
    from_ns, to_ns = connection.execute(query, [instances]).fetchall()[0]
    if from_ns is None:
        return
    if ends:
        log.info("Bringing the candles up to date with the ticks of the last run")
    known = connection.execute("select source || ':' || symbol from ticklane_private.series")
    catalogue = [row for row in known if is_chosen(row[0])]
    # A table of its own keeps series that no longer tick out of the daemon's.
    for some in itertools.batched(catalogue, _SLOTS_MAX // 10, strict=False):
        table = SeriesTable(live.policy, lanes=1, capacity=_SLOTS_MAX + live.capacity)
        candler = Candler(table, Minutes(table.capacity), None, progress)
        for names in itertools.batched(some, _SERIES_AT_ONCE, strict=False):
            progress()
            heads = np.array([table.intern(Name(series, None)) for (series,) in names])
            slots = np.array(list(minutes.read_parts(connection, table, heads)), np.int64)
            if len(found := in_order(ticks.between(connection, table, slots, from_ns, to_ns))):
                rows, firsts = number(found["slot"], starts := minute_of(found["time"]))
                saved = minutes.at(connection, table, found["slot"][firsts], starts[firsts])["integers"][:, ARRIVAL]
                with connection.transaction():
                    candler.stage(
                        connection,
                        found.compress(found["arrival"] > saved[rows]),
                        time.time_ns(),
                        save=False,
                        at_once=True,
                    )
                candler.discard()
    if ends:
        connection.execute(
            f"""update ticklane_private.batches set unsaved_from_ns = null, unsaved_to_ns = null
            where (instance, lane, number) in (select instance, lane, number from ({last_rows}) as last)""",
            [instances],
        )
