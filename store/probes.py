"""Finds what the store already has in the spans of a file."""

import numpy as np

from lanes.candle import ORDERS_EACH
from lanes.loading import TICK_KINDS, Probe
from lanes.names import series_id
from lanes.policy import Policy
from lanes.tick import BID, NEVER, PRICE, Ticks, blank_ticks, join
from lanes.units import MINUTE
from store import minutes, ticks
from store.arrays import array
from store.schema import Connection, timestamp
from store.tick_stores import or_clickhouse

_PROBES = """unnest(%(slots)s, %(series)s, %(points)s::text[], %(firsts)s, %(lasts)s, %(mosts)s, %(lows)s, %(highs)s)
    as n (slot, series, point, first_ns, last_ns, most, seq_min, seq_max)"""
_OTHERS = """not exists (select from ticklane_private.loads l
    where l.id = any(%(own)s::int4[]) and {} between l.arrival and l.arrival + l.rows - 1)"""


def _parameters(probes: dict[int, Probe], own: list[int]) -> dict[str, object]:
    spans = [one.span for one in probes.values()]
    return {
        "slots": array(list(probes)),
        "series": array([series_id(span.name.series) for span in spans]),
        "points": [span.name.point or "" for span in spans],
        "firsts": array([span.first_ns for span in spans]),
        "lasts": array([span.last_ns for span in spans]),
        "mosts": array([abs(one.most) for one in probes.values()]),
        "lows": array([one.seq_min for one in probes.values()]),
        "highs": array([one.seq_max for one in probes.values()]),
        "from": timestamp(min(span.first_ns for span in spans)),
        "to": timestamp(max(span.last_ns for span in spans)),
        "own": own,
    }


@or_clickhouse
def probe(connection: Connection, probes: dict[int, Probe], kind: str, own: list[int], *, backwards: bool) -> Ticks:
    rows = f"""select n.slot, t.* from {_PROBES} cross join lateral (
        select * from ticklane_private.ticks t
        where t.series = n.series and coalesce(t.point, '') = n.point and {ticks.KINDS[kind]}
            and t.time between %(from)s and %(to)s
            and t.time between ticklane_private.to_time(n.first_ns) and ticklane_private.to_time(n.last_ns)
            and (t.seq is null or t.seq not between n.seq_min and n.seq_max)
            and {ticks.TIME_NS} between n.first_ns and n.last_ns and {_OTHERS.format("t.arrival") if own else "true"}
        order by t.time {"desc" * backwards} fetch first (n.most) rows with ties) t"""
    return ticks.fetch(connection, rows, _parameters(probes, own))


def _tickless(connection: Connection, policy: Policy, probes: dict[int, Probe], kind: int, own: list[int]) -> Ticks:
    """Stand for each candle whose ticks were not kept by two ticks, at its open and its close."""
    name = ("trade", "mid")[kind]
    rows = f"""select n.slot, m.* from {_PROBES} join ticklane_private.series s on s.id = n.series
        cross join lateral (select * from ticklane_private.minutes m
            where {minutes.OWN} and start_ns > n.first_ns - {MINUTE} and start_ns <= n.last_ns
                and start_ns < case when n.slot = any(%(tickless)s::int8[]) then n.last_ns + 1 else s.expired_ns end
                and {name}_close_ns >= n.first_ns and {name}_open_ns <= n.last_ns
                and {_OTHERS.format(f"{name}_open_arrival")}
            order by start_ns limit n.most) m"""
    tickless = [slot for slot, one in probes.items() if policy.class_of(one.span.name.series).store != "ticks"]
    columns = (f"{name}_open_ns", f"{name}_close_ns")
    candles = minutes.fetch(connection, rows, _parameters(probes, own) | {"tickless": tickless}, columns)
    times = candles["integers"][:, kind * ORDERS_EACH :][:, :ORDERS_EACH]
    found = blank_ticks(2 * len(candles))
    found["slot"], found["time"], found["arrival"] = candles["slot"].repeat(2), times[times != NEVER], 0
    found["values"][:, [PRICE, BID]] = np.inf
    return found


def find_stored(connection: Connection, policy: Policy, probes: list[Probe], own: list[int]) -> Ticks:
    found = [blank_ticks(0)]
    for number, kind in enumerate(TICK_KINDS):
        for backwards in (False, True):
            some = {at: one for at, one in enumerate(probes) if one.span.kind == kind and (one.most < 0) == backwards}
            if some:
                found.append(probe(connection, some, kind, own, backwards=backwards))
            if some and not backwards:
                found.append(_tickless(connection, policy, some, number, own))
    return join(found)
