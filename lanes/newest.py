"""Newest wins: the latest known trade, bid, ask and running total of a series."""

from typing import Any

import numpy as np

from lanes.kernel import Bools, Int64s, Records, brief, inline
from lanes.tick import (
    ASK,
    ASK_SIZE,
    BID,
    BID_SIZE,
    PRICE,
    SIZE,
    SKEW_MAX_NS,
    TOTAL_VOLUME,
    VALUE_COUNT,
    Ticks,
    blank_ticks,
    join,
)

# Each part has its own clock, so a late quote can still be the newest quote.
ANY, TRADE, BID_SIDE, ASK_SIDE, TOTAL = range(5)
PARTS = 5

# `known` and `ahead` hold one bit for each part. `count`, `high`, `low` and `volume` sum up a run of ticks.
NEWEST = np.dtype(
    [
        ("times", "i8", PARTS),
        ("seqs", "i8", PARTS),
        ("values", "f8", VALUE_COUNT),
        ("high", "f8"),
        ("low", "f8"),
        ("volume", "f8"),
        ("count", "i8"),
        ("slot", "i4"),
        ("side", "i2"),
        ("known", "u1"),
        ("ahead", "u1"),
    ]
)


@inline
def _wins(newest: Any, part: int, tick: Any) -> bool:
    """Let a tick claim a part unless a newer one holds it. Ticks come in order of arrival, so a tie goes to it."""
    bit = 1 << part
    trusted = newest["known"] & bit and not newest["ahead"] & bit
    if trusted and (tick["time"], tick["seq"]) < (newest["times"][part], newest["seqs"][part]):
        return False
    newest["times"][part], newest["seqs"][part] = tick["time"], tick["seq"]
    newest["known"] |= bit
    newest["ahead"] = newest["ahead"] & ~bit | (bit if tick["time"] > tick["arrival"] + SKEW_MAX_NS else 0)
    return True


@inline
def has_side(tick: Any, price: int, size: int) -> bool:
    """Tell whether a tick sets or withdraws one side of the quote."""
    return not np.isnan(tick["values"][price]) or tick["values"][size] == 0


@inline
def _merge_side(newest: Any, part: int, tick: Any, price: int, size: int) -> None:
    if has_side(tick, price, size) and _wins(newest, part, tick):
        newest["values"][price], newest["values"][size] = tick["values"][price], tick["values"][size]


@inline
def merge(newest: Any, tick: Any) -> None:
    """Fold one tick into the newest values and into the summary."""
    price, size = tick["values"][PRICE], tick["values"][SIZE]
    if not newest["known"]:
        newest["slot"] = tick["slot"]
        for column in range(VALUE_COUNT):
            newest["values"][column] = np.nan
    if not newest["count"]:
        newest["high"] = newest["low"] = newest["volume"] = np.nan
    newest["count"] += 1
    _wins(newest, ANY, tick)
    if not np.isnan(price):
        if _wins(newest, TRADE, tick):
            newest["values"][PRICE], newest["values"][SIZE], newest["side"] = price, size, tick["side"]
        newest["high"], newest["low"] = np.fmax(newest["high"], price), np.fmin(newest["low"], price)
        if not np.isnan(size):
            newest["volume"] = size if np.isnan(newest["volume"]) else newest["volume"] + size
    _merge_side(newest, BID_SIDE, tick, BID, BID_SIZE)
    _merge_side(newest, ASK_SIDE, tick, ASK, ASK_SIZE)
    if not np.isnan(tick["values"][TOTAL_VOLUME]) and _wins(newest, TOTAL, tick):
        newest["values"][TOTAL_VOLUME] = tick["values"][TOTAL_VOLUME]


# The values that belong to each part.
PART_COLUMNS = {TRADE: [PRICE, SIZE], BID_SIDE: [BID, BID_SIZE], ASK_SIDE: [ASK, ASK_SIZE], TOTAL: [TOTAL_VOLUME]}


def having(ticks: Ticks, part: int) -> Bools:
    """Flag the ticks that set a part."""
    value, *size = (ticks["values"][:, column] for column in PART_COLUMNS[part])
    flags: Bools = ~np.isnan(value) | (size[0] == 0 if part in (BID_SIDE, ASK_SIDE) else False)
    return flags


@brief
def _merge_all(ticks: Ticks, owners: Int64s, rows: Records) -> None:
    for i in range(len(ticks)):
        merge(rows[owners[i]], ticks[i])


def newest_of(ticks: Ticks) -> Records:
    """Give the newest values of each slot, from ticks in order of arrival."""
    slots, owners = np.unique(ticks["slot"], return_inverse=True)
    rows = np.zeros(len(slots), NEWEST)
    _merge_all(ticks, owners, rows)
    return rows


def as_ticks(rows: Records) -> Ticks:
    """Give one tick for each known part, which merge back into the same values."""
    parts = []
    for part, columns in PART_COLUMNS.items():
        own = rows.compress(rows["known"] >> part & 1)
        ticks = blank_ticks(len(own))
        ticks["slot"], ticks["time"], ticks["seq"] = own["slot"], own["times"][:, part], own["seqs"][:, part]
        ticks["arrival"] = np.where(own["ahead"] >> part & 1, 0, ticks["time"])
        ticks["values"][:, columns], ticks["side"] = own["values"][:, columns], own["side"] * (part == TRADE)
        parts.append(ticks)
    # A part that is stamped ahead goes first, so that it yields to the others as it did before.
    ticks = join(parts)
    return ticks.take(np.argsort(ticks["arrival"], kind="stable"))


def forget_parts(rows: Records, slots: Int64s, from_ns: int, to_ns: int) -> None:
    """Clear the values of some slots that come from a span."""
    for slot in slots.tolist():
        row = rows[slot]
        for part in np.flatnonzero((row["times"] >= from_ns) & (row["times"] < to_ns)).tolist():
            row["known"] &= 0xFF ^ 1 << part
            row["values"][PART_COLUMNS.get(part, [])] = np.nan
