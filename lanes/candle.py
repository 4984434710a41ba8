"""Candles from ticks.

Prices merge in any order. Two things do not: the mid of a one-sided quote, and the rise of a running total. They
follow a state that is carried from tick to tick, and a tick that is late for it is reported, so that the caller can
fold that stretch again in order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lanes.kernel import AHEAD, Int32s, Int64s, Records, brief, inline, kernel, mix, prefetch
from lanes.newest import ASK_SIDE, BID_SIDE, TOTAL, TRADE, has_side
from lanes.tick import ASK, ASK_SIZE, BID, BID_SIZE, LATEST, NEVER, PRICE, SIZE, TOTAL_VOLUME, Ticks, join
from lanes.units import MINUTE

type Candles = Records

KINDS = ("trade", "mid")
TRADES, MIDS = range(len(KINDS))
_PRICES = ("open", "high", "low", "close")
_ORDERS = ("count", *(f"{end}_{part}" for end in ("open", "close") for part in ("ns", "seq", "arrival")))
OPEN, HIGH, LOW, CLOSE = range(len(_PRICES))
PRICES_EACH, ORDERS_EACH = len(_PRICES), len(_ORDERS)
_OPEN_ORDER, CLOSE_ORDER = 1, 4

# `sized` sums sizes and `risen` the rises of the running total, each with its value in money. The total's state
# after the candle's last tick follows: its maximum, and a fall that the next tick has yet to confirm.
FLOATS = (*(f"{kind}_{name}" for kind in KINDS for name in _PRICES), "sized", "sized_value", "risen", "risen_value")
FLOATS += ("total", "fallen", "fallen_price")
SIZED, SIZED_VALUE, RISEN, RISEN_VALUE, MAXIMUM, FALLEN, FALLEN_PRICE = range(2 * PRICES_EACH, len(FLOATS))
# `arrival` is that of the last tick to arrive, which tells whether a tick that came in order is in the candle yet.
INTEGERS = (*(f"{kind}_{name}" for kind in KINDS for name in _ORDERS), "total_ns", "arrival")
TOTAL_NS, ARRIVAL = range(2 * ORDERS_EACH, len(INTEGERS))
# NaN and NEVER mean absent.
CANDLE = np.dtype([("slot", "i8"), ("start", "i8"), ("floats", "f8", len(FLOATS)), ("integers", "i8", len(INTEGERS))])

_BLANK = np.array([(0, 0, np.nan, NEVER)], CANDLE)

# A slot's `parts` has a bit for each part of lanes.newest that it has had, and this one.
ONE_SIDED = 1 << 7
QUOTED = 1 << BID_SIDE | 1 << ASK_SIDE
ORDERED = ONE_SIDED | 1 << TOTAL
STATE = np.dtype(
    [
        ("quote", "f8", 2),
        ("quote_order", "i8", 3),
        ("total", "f8", 3),
        ("total_order", "i8", 3),
        *[(name, "i8") for name in ("slot", "parts", "fallen_row", "late")],
    ]
)


class Folded(NamedTuple):
    """`rows` gives each tick's candle. A state's `late` has the parts for which a tick came out of order."""

    candles: Candles
    states: Records
    rows: Int32s


def blank_candles(slots: Any, starts: Any) -> Candles:
    candles: Candles = _BLANK.repeat(len(starts))
    candles["slot"], candles["start"] = slots, starts
    return candles


def blank_states(slots: Any) -> Records:
    states = np.zeros(len(slots), STATE)
    states["slot"], states["quote"], states["total"] = slots, np.nan, np.nan
    states["quote_order"] = states["total_order"] = NEVER
    return states


@kernel
def _number(slots: Int64s, starts: Int64s, cells: Int32s, which: Int32s, firsts: Int32s) -> int:
    count = 0
    for i in range(len(slots)):
        cell = np.int64(mix(slots[i] << 40, starts[i]) & np.uint64(len(cells) - 1))
        while cells[cell] and (
            slots[firsts[cells[cell] - 1]] != slots[i] or starts[firsts[cells[cell] - 1]] != starts[i]
        ):
            cell = (cell + 1) & (len(cells) - 1)
        if not cells[cell]:
            firsts[count], count = i, count + 1
            cells[cell] = count
        which[i] = cells[cell] - 1
    return count


def number(slots: Any, starts: Any) -> tuple[Int32s, Int32s]:
    """Number the distinct pairs as they first appear. Give each pair's number, and where each number first is."""
    which, firsts = np.empty(len(slots), np.int32), np.empty(len(slots), np.int32)
    cells = np.zeros(2 << len(slots).bit_length(), np.int32)
    return which, firsts[
        : _number(np.ascontiguousarray(slots, np.int64), np.ascontiguousarray(starts), cells, which, firsts)
    ]


@inline
def _precedes(tick: Any, order: Any, at: int) -> bool:
    return (tick["time"], tick["seq"], tick["arrival"]) < (order[at], order[at + 1], order[at + 2])


@inline
def _set_order(order: Any, at: int, tick: Any) -> None:
    order[at], order[at + 1], order[at + 2] = tick["time"], tick["seq"], tick["arrival"]


@inline
def _add_price(candle: Any, kind: int, price: float, tick: Any) -> None:
    prices, orders, at, order = candle["floats"], candle["integers"], kind * PRICES_EACH, kind * ORDERS_EACH
    if orders[order] == NEVER or _precedes(tick, orders, order + _OPEN_ORDER):
        prices[at + OPEN] = price
        _set_order(orders, order + _OPEN_ORDER, tick)
    if not _precedes(tick, orders, order + CLOSE_ORDER):
        prices[at + CLOSE] = price
        _set_order(orders, order + CLOSE_ORDER, tick)
    prices[at + HIGH], prices[at + LOW] = np.fmax(prices[at + HIGH], price), np.fmin(prices[at + LOW], price)
    orders[order] = max(orders[order], 0) + 1


@inline
def _add_volume(candle: Any, at: int, volume: float, price: float) -> None:
    floats, value = candle["floats"], 0.0 if np.isnan(price) else volume * price
    is_new = np.isnan(floats[at])
    floats[at], floats[at + 1] = (volume, value) if is_new else (floats[at] + volume, floats[at + 1] + value)


@inline
def _add_quote(candle: Any, state: Any, tick: Any, has_bid: bool, has_ask: bool) -> None:
    bid, ask = tick["values"][BID], tick["values"][ASK]
    state["parts"] |= has_bid << BID_SIDE | has_ask << ASK_SIDE | ONE_SIDED * (has_bid != has_ask)
    if _precedes(tick, state["quote_order"], 0):
        state["late"] |= ONE_SIDED
    else:
        bid, ask = bid if has_bid else state["quote"][0], ask if has_ask else state["quote"][1]
        state["quote"][0], state["quote"][1] = bid, ask
        _set_order(state["quote_order"], 0, tick)
    if not np.isnan(bid) and not np.isnan(ask):
        _add_price(candle, MIDS, bid / 2 + ask / 2, tick)


@inline
def _add_total(candles: Candles, row: int, state: Any, tick: Any) -> None:
    total, price, candle = tick["values"][TOTAL_VOLUME], tick["values"][PRICE], candles[row]
    maximum, fallen, fallen_price = state["total"][0], state["total"][1], state["total"][2]
    state["parts"] |= 1 << TOTAL
    _add_volume(candle, RISEN, 0.0, price)
    if _precedes(tick, state["total_order"], 0):
        state["late"] |= 1 << TOTAL
        return
    if not np.isnan(fallen) and total < maximum / 2:
        _add_volume(candles[state["fallen_row"]], RISEN, fallen, fallen_price)
        maximum = fallen
    fallen = fallen_price = np.nan
    if total < maximum / 2:
        fallen, fallen_price, state["fallen_row"] = total, price, row
    elif total > maximum:
        _add_volume(candle, RISEN, total - maximum, price)
    state["total"][0], state["total"][1], state["total"][2] = np.fmax(maximum, total), fallen, fallen_price
    _set_order(state["total_order"], 0, tick)
    for i in range(3):
        candle["floats"][MAXIMUM + i] = state["total"][i]
    candle["integers"][TOTAL_NS] = tick["time"]


@inline
def _add_tick(candles: Candles, row: int, state: Any, tick: Any) -> None:
    candle = candles[row]
    price, size = tick["values"][PRICE], tick["values"][SIZE]
    candle["integers"][ARRIVAL] = max(candle["integers"][ARRIVAL], tick["arrival"])
    if not np.isnan(price):
        state["parts"] |= 1 << TRADE
        _add_price(candle, TRADES, price, tick)
        if not np.isnan(size):
            _add_volume(candle, SIZED, size, price)
    has_bid, has_ask = has_side(tick, BID, BID_SIZE), has_side(tick, ASK, ASK_SIZE)
    if has_bid or has_ask:
        _add_quote(candle, state, tick, has_bid, has_ask)
    if not np.isnan(tick["values"][TOTAL_VOLUME]):
        _add_total(candles, row, state, tick)


@kernel
def _fold(ticks: Ticks, rows: Int32s, owners: Int32s, candles: Candles, states: Records) -> None:
    for i in range(len(ticks)):
        coming = min(i + AHEAD, len(ticks) - 1)
        prefetch(candles, rows[coming])
        prefetch(states, owners[coming])
        _add_tick(candles, rows[i], states[owners[i]], ticks[i])


@brief
def fold_into_last(ticks: Ticks, candles: Candles, states: Records, newest_ns: int, floor_ns: int) -> bool:
    """Add one slot's ticks that its last candle lacks, or tell that it takes `fold` because some belong elsewhere."""
    last = len(candles) - 1
    for i in range(len(ticks)):
        in_last = last >= 0 and candles[last]["start"] == newest_ns == ticks[i]["time"] // MINUTE * MINUTE
        in_last = in_last and ticks[i]["time"] > floor_ns
        if ticks[i]["slot"] != states[0]["slot"] or not in_last or not np.isnan(states[0]["total"][1]):
            return False
    for i in range(len(ticks)):
        if ticks[i]["arrival"] > candles[last]["integers"][ARRIVAL]:
            _add_tick(candles, last, states[0], ticks[i])
    return True


def fold(
    ticks: Ticks,
    start_of: Callable[[Int64s], Int64s],
    states_of: Callable[[Int64s], Records] = blank_states,
    candles_at: Callable[[Int64s, Int64s], Candles] = blank_candles,
) -> Folded:
    """Add ticks to the candles and states that the two callbacks supply as copies."""
    slots, times = ticks["slot"].astype(np.int64), ticks["time"]
    owners, firsts = number(slots, np.zeros(len(slots), np.int64))
    states = states_of(slots[firsts])
    # A fall that is confirmed now counts in the candle where it happened.
    if len(falling := np.flatnonzero(~np.isnan(states["total"][:, 1]))):
        slots, times = np.append(slots, states["slot"][falling]), np.append(times, states["total_order"][falling, 0])
    starts = start_of(times)
    rows, firsts = number(slots, starts)
    states["fallen_row"][falling], states["late"] = rows[len(ticks) :], 0
    candles = candles_at(slots[firsts], starts[firsts])
    _fold(ticks, rows, owners, candles, states)
    return Folded(candles, states, rows[: len(ticks)])


def total_state(state: Records, candles: Candles) -> None:
    """Set the running totals of states from the candles that hold them. Any tie with their time counts as late."""
    state["total"] = candles["floats"][:, MAXIMUM:]
    state["total_order"] = LATEST
    state["total_order"][:, 0] = candles["integers"][:, TOTAL_NS]


def overlaid(candles: Candles, newer: Candles, *, extend: bool = True) -> Candles:
    """Replace one slot's candles by newer ones. With `extend`, add the others too and put all in order of time."""
    both = join([newer, candles])
    starts, firsts = np.unique(both["start"], return_index=True)
    return both.take(firsts if extend else firsts[starts.searchsorted(candles["start"])])
