"""Fetches the stored ticks that new ones might repeat."""

import numpy as np

from lanes.table import SeriesTable
from lanes.tick import ASK, BID, PRICE, Ticks, blank_ticks, join
from lanes.units import DAY, MS
from store.arrays import literal
from store.schema import Connection, day_start, scalar

# Suspects of one series that lie this close together share one range scan.
_RUN_GAP_MS = 1_000
_FOUND = np.dtype([("slot", ">i4"), ("time", ">i8"), ("seq", ">i8"), ("values", ">f8", 3)])
_QUERY = """
select string_agg(
    int4send(coalesce(p.slot, r.head)) || int8send(ticklane_private.to_ns(t.time, t.nanos)) || int8send(t.seq)
    || float8send(coalesce(t.price, 'NaN')) || float8send(coalesce(t.bid, 'NaN'))
    || float8send(coalesce(t.ask, 'NaN')), '')
from unnest(%s::int4[], %s::int8[], %s::int8[], %s::int8[], %s::int8[], %s::int8[])
    as r (head, series, from_ns, to_ns, seq_min, seq_max)
cross join lateral (
    select * from ticklane_private.ticks t
    where t.series = r.series and t.seq between r.seq_min and r.seq_max
        and t.time >= ticklane_private.to_time(r.from_ns) and t.time < ticklane_private.to_time(r.to_ns)
        and t.time >= %s and t.time < %s
    offset 0
) t
left join unnest(%s::int4[], %s::int4[], %s::text[]) as p (head, slot, point) on (p.head, p.point) = (r.head, t.point)
where t.point is null or p.slot is not null"""


def _fetch_day(connection: Connection, table: SeriesTable, suspects: Ticks, day: int) -> Ticks:
    heads, ms = table.slots["head"][suspects["slot"]], suspects["time"] // MS
    points = np.unique(suspects["slot"][heads != suspects["slot"]])
    order = np.argsort(heads * (DAY // MS + np.int64(0)) + (ms - day * (DAY // MS)))
    heads, ms, seqs = heads[order], ms[order], suspects["seq"][order]
    starts = np.flatnonzero(np.append(True, (np.diff(heads) != 0) | (np.diff(ms) > _RUN_GAP_MS)))
    runs = (
        heads[starts],
        table.slots["id"][heads[starts]],
        ms[starts] * MS,
        (np.maximum.reduceat(ms, starts) + 1) * MS,
        np.minimum.reduceat(seqs, starts),
        np.maximum.reduceat(seqs, starts),
    )
    labels = [literal(table.slots["head"][points]), literal(points), [table.names[slot].point for slot in points]]
    packed = scalar(connection, _QUERY, [*map(literal, runs), day_start(day), day_start(day + 1), *labels], binary=True)
    found = np.frombuffer(packed or b"", _FOUND)
    ticks = blank_ticks(len(found))
    ticks["slot"], ticks["time"], ticks["seq"] = found["slot"], found["time"], found["seq"]
    ticks["values"][:, [PRICE, BID, ASK]] = found["values"]
    return ticks


def fetch_near(connection: Connection, table: SeriesTable, suspects: Ticks) -> Ticks:
    """Give the stored ticks around some suspects, with the fields that make a duplicate. Each query reads one chunk."""
    days = suspects["time"] // DAY
    return join(
        [_fetch_day(connection, table, suspects.compress(days == day), day) for day in np.unique(days).tolist()]
    )
