"""Fetches the stored ticks that new ones might repeat."""

import numpy as np

from lanes.table import SeriesTable
from lanes.tick import Ticks, join
from lanes.units import DAY, MS
from store import ticks
from store.arrays import array
from store.schema import Connection, day_start
from store.tick_stores import or_clickhouse

# Suspects of one series that lie this close together share one range scan.
_RUN_GAP_MS = 1_000
_ROWS = f"""select n.slot, t.* from (
    select own.* from unnest(%s, %s, %s, %s, %s) as r (series, from_ns, to_ns, seq_min, seq_max)
    cross join lateral (
        select * from ticklane_private.ticks
        where series = r.series and seq between r.seq_min and r.seq_max and time >= %s and time < %s
            and time >= ticklane_private.to_time(r.from_ns) and time < ticklane_private.to_time(r.to_ns)
        offset 0) as own
    ) t join {ticks.NAMED} on (t.series, coalesce(t.point, '')) = (n.series, n.point)"""


def _fetch_day(connection: Connection, table: SeriesTable, suspects: Ticks, day: int) -> Ticks:
    heads, ms = table.slots["head"][suspects["slot"]].astype(np.int64), suspects["time"] // MS
    order = np.argsort(heads * (DAY // MS) + (ms - day * (DAY // MS)))
    heads, ms, seqs = heads[order], ms[order], suspects["seq"][order]
    starts = np.flatnonzero(np.append(True, (np.diff(heads) != 0) | (np.diff(ms) > _RUN_GAP_MS)))
    runs = (
        table.slots["id"][heads[starts]],
        ms[starts] * MS,
        (np.maximum.reduceat(ms, starts) + 1) * MS,
        np.minimum.reduceat(seqs, starts),
        np.maximum.reduceat(seqs, starts),
    )
    named = ticks.names(table, np.unique(suspects["slot"]))
    return ticks.fetch(connection, _ROWS, [*map(array, runs), day_start(day), day_start(day + 1), *named])


@or_clickhouse
def fetch_near(connection: Connection, table: SeriesTable, suspects: Ticks) -> Ticks:
    """Give the stored ticks around some suspects. Each query reads one chunk."""
    days = suspects["time"] // DAY
    return join(
        [_fetch_day(connection, table, suspects.compress(days == day), day) for day in np.unique(days).tolist()]
    )
