"""Evens out a fleet's load, with few moves."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from lanes.plans import Assignment

# Instances whose rates differ by less than this share of the mean are even enough.
_SLACK = 0.1
_MOVES_MAX = 2_000


class Move(NamedTuple):
    key: str
    from_: str
    to: str
    rate: float


def balance(now: Assignment, rates: Mapping[str, float], instances: list[str]) -> list[Move]:
    """Move a whole source where that fits, since its taker then need not look at anything else."""
    loads, own = dict.fromkeys(instances, 0.0), {name: defaultdict[str, dict[str, float]](dict) for name in instances}
    split = {key.partition(":")[0] for key in now.rules if ":" in key}
    for series, rate in rates.items():
        if (owner := now.owner(series)) in loads and rate:
            loads[owner] += rate
            own[owner][series.partition(":")[0]][series] = rate
    moves, mean = list[Move](), sum(loads.values()) / len(loads)
    slack = _SLACK * mean
    while len(moves) < _MOVES_MAX:
        high, low = max(loads, key=loads.__getitem__), min(loads, key=loads.__getitem__)
        spread = loads[high] - loads[low]
        # What has been moved stays, so a taker is never filled past the mean.
        above = mean - loads[low]
        sources = {source: sum(series.values()) for source, series in own[high].items() if source not in split}
        fitting = {
            source: rate for source, rate in sources.items() if slack / 2 < rate <= min(above, spread / 2) + slack / 4
        }
        fitting = fitting or {
            name: rate for series in own[high].values() for name, rate in series.items() if rate < spread - slack / 2
        }
        if spread <= slack or not fitting:
            return moves
        key = min(fitting, key=lambda name: abs(fitting[name] - min(above, spread / 2)))
        source, is_series, _ = key.partition(":")
        own[high][source].pop(key) if is_series else own[high].pop(source)
        split.add(source)
        loads[high], loads[low] = loads[high] - fitting[key], loads[low] + fitting[key]
        moves.append(Move(key, high, low, round(fitting[key], 1)))
    return moves
