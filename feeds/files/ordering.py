"""The order in which a file's ticks are stored. It is the same each time, so that a count can resume it."""

from collections.abc import Iterator, Mapping

import numpy as np

from feeds.files.survey import Survey
from lanes.duplicates import firsts
from lanes.kernel import AHEAD, Int64s, Records, kernel, prefetch
from lanes.table import SeriesTable
from lanes.tick import NO_SEQ, NO_SIDE, PRICE, SIZE, TICK, Ticks
from lanes.units import DAY

# Raise it with any change to the order, or to the size of the spool's runs and pages.
ORDER = 1

_INDEX_BITS, _SERIES_BITS = 24, 21


@kernel
def _key(ticks: Ticks, slots: Records, keys: Int64s) -> None:
    first_day = ticks[0]["time"] // DAY
    for i in range(len(ticks)):
        series = slots[ticks[i]["slot"]]["id"] >> 63 - _SERIES_BITS
        keys[i] = ((ticks[i]["time"] // DAY - first_day) << _SERIES_BITS | series) << _INDEX_BITS | i


@kernel
def _arrange(ticks: Ticks, keys: Int64s, arranged: Ticks) -> tuple[bool, bool]:
    """Also tell whether some ties are out of order, and whether some tick may repeat another."""
    is_tangled = may_repeat = False
    for i in range(len(ticks)):
        prefetch(ticks, keys[min(i + AHEAD, len(keys) - 1)] & (1 << _INDEX_BITS) - 1)
        arranged[i] = ticks[keys[i] & (1 << _INDEX_BITS) - 1]
        if i and keys[i] >> _INDEX_BITS == keys[i - 1] >> _INDEX_BITS:
            tick, before = arranged[i], arranged[i - 1]
            is_tie = tick["time"] == before["time"]
            is_tangled |= is_tie and (tick["seq"], tick["arrival"]) < (before["seq"], before["arrival"])
            may_repeat |= tick["seq"] <= before["seq"] and before["seq"] != NO_SEQ
    return is_tangled, may_repeat


@kernel
def _strip_repeats(ticks: Ticks, trades: Records) -> None:
    for i in range(len(ticks)):
        values, last = ticks[i]["values"], trades[ticks[i]["slot"]]
        if values[PRICE] == last[0] and values[SIZE] == last[1]:
            values[PRICE], values[SIZE], ticks[i]["side"] = np.nan, np.nan, NO_SIDE
        elif not np.isnan(values[PRICE]):
            last[0], last[1] = values[PRICE], values[SIZE]


def ordered(survey: Survey, table: SeriesTable, before: Mapping[int, tuple[float, float]]) -> Iterator[Ticks]:
    """Yield slices of time, each by day and series, less the file's own duplicates.

    `before` has the price and size of each slot's last trade before the file, which its first rows may repeat.
    """
    trades = np.full((len(table) if survey.reading.layout.repeats else 0, 2), np.nan)
    for slot, trade in before.items():
        trades[slot] = trade
    for some in survey.spool.slices():
        if survey.is_reversed:
            some["arrival"] = survey.rows - 1 - some["arrival"]
        keys, ticks = np.empty(len(some), np.int64), np.empty(len(some), TICK)
        _key(some, table.slots, keys)
        keys.sort()
        is_tangled, may_repeat = _arrange(some, keys, ticks)
        if is_tangled:
            ticks = ticks.take(np.lexsort((ticks["arrival"], ticks["seq"], ticks["time"], keys >> _INDEX_BITS)))
        if may_repeat:
            ticks = ticks.compress(firsts(ticks[:0], ticks))
        if len(trades):
            _strip_repeats(ticks, trades)
        yield ticks
