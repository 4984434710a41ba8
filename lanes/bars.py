"""Bars: candles as readers see them, and how they add up to longer ones."""

import numpy as np

from lanes.candle import CLOSE, HIGH, LOW, OPEN, ORDERS_EACH, PRICES_EACH, RISEN, SIZED, TRADES, Candles
from lanes.kernel import Int64s, Records, brief
from lanes.tick import NEVER

type Bars = Records

# A slot that has bars from a file has this bit among its parts, shifted by their kind.
IMPORTED = 1 << 5

# A bar with a count of 0 has volume alone, from a running total that came without a price.
BAR_FLOATS = ("open", "high", "low", "close", "volume", "value")
BAR = np.dtype([("time", "i8"), *[(name, "f8") for name in BAR_FLOATS], ("count", "i8")])


@brief
def _to_bars(candles: Candles, kind: int, bars: Bars) -> int:
    count = 0
    for i in range(len(candles)):
        floats, bar, at = candles[i]["floats"], bars[count], kind * PRICES_EACH
        bar["time"], bar["count"] = candles[i]["start"], max(candles[i]["integers"][kind * ORDERS_EACH], 0)
        bar["open"], bar["high"], bar["low"] = floats[at + OPEN], floats[at + HIGH], floats[at + LOW]
        bar["close"], bar["volume"], bar["value"] = floats[at + CLOSE], 0, 0
        volume = SIZED if np.isnan(floats[RISEN]) else RISEN
        if kind == TRADES and not np.isnan(floats[volume]):
            bar["volume"], bar["value"] = floats[volume], floats[volume + 1]
        count += bar["count"] > 0 or bar["volume"] > 0
    return count


def to_bars(candles: Candles, kind: int) -> Bars:
    bars = np.empty(len(candles), BAR)
    return bars[: _to_bars(candles, kind, bars)]


@brief
def _roll(bars: Bars, starts: Int64s, rolled: Bars) -> int:
    count = 0
    for i in range(len(bars)):
        if starts[i] == NEVER:
            continue
        bar = bars[i]
        if not count or rolled[count - 1]["time"] != starts[i]:
            rolled[count] = bar
            rolled[count]["time"], count = starts[i], count + 1
            continue
        into = rolled[count - 1]
        if bar["count"]:
            into["open"], into["close"] = into["open"] if into["count"] else bar["open"], bar["close"]
            into["high"], into["low"] = np.fmax(into["high"], bar["high"]), np.fmin(into["low"], bar["low"])
        into["count"] += bar["count"]
        into["volume"] += bar["volume"]
        into["value"] += bar["value"]
    return count


def roll(bars: Bars, starts: Int64s) -> Bars:
    """Add up bars, which are in order of time, by the start of the longer bar that each lies in. NEVER is none."""
    rolled = np.empty(len(bars), BAR)
    return rolled[: _roll(bars, starts, rolled)]
