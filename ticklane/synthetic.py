"""A made-up market: random walks with trades and quotes."""

import time
from typing import Any

import numpy as np

from lanes.names import subject_tail

SOURCE = "synthetic"
# Each has a first price and its decimals.
NAMED = {"BTC-USD": (97_000.0, 1), "ETH-USD": (3_400.0, 2), "EUR/USD": (1.085, 5), "BRK.B": (470.0, 2)}
_OTHERS = 996
_TICKS_PER_S = 30_000
_STEP = 2e-5


def subject(symbol: str) -> str:
    return subject_tail(f"{SOURCE}:{symbol}")


class Market:
    def __init__(self) -> None:
        self._dice = np.random.default_rng()
        self._symbols = np.array([*NAMED, *(f"STOCK{number:03}" for number in range(_OTHERS))])
        self._prices = np.array([price for price, _ in NAMED.values()] + list(self._dice.uniform(10, 500, _OTHERS)))
        self._scales = 10.0 ** np.array([decimals for _, decimals in NAMED.values()] + [2] * _OTHERS)
        # As in a real market, a few names do most of the trading.
        weights = 1 / np.arange(1, len(self._symbols) + 1)
        self._weights = weights / weights.sum()
        self._now_ns = time.time_ns()

    def until(self, now_ns: int) -> dict[str, Any]:
        """Give the ticks since the last call, or of the last second if that was longer ago."""
        start_ns, self._now_ns = max(self._now_ns, now_ns - 10**9), max(now_ns, self._now_ns + 1)
        count = self._dice.poisson(_TICKS_PER_S * (self._now_ns - start_ns) / 1e9)
        which = self._dice.choice(len(self._symbols), count, p=self._weights)
        np.multiply.at(self._prices, which, np.exp(self._dice.normal(0, _STEP, count)))
        scale, buys = self._scales[which], self._dice.random(count) < 0.5
        steps = np.floor(self._prices[which] * scale)
        bid, ask = steps / scale, (steps + 1) / scale
        return {
            "symbol": self._symbols[which],
            "time": np.sort(self._dice.integers(start_ns, self._now_ns, count)),
            "price": np.where(buys, ask, bid),
            "size": np.ceil(self._dice.lognormal(2, 1, count)),
            "side": np.where(buys, "buy", "sell"),
            "bid": bid,
            "ask": ask,
        }
