"""A made-up market: random walks with trades, quotes and a curve, and a past that leads up to now."""

import itertools
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lanes.units import DAY, HOUR, MINUTE, SECOND

SOURCE = "synthetic"


class _Instrument(NamedTuple):
    """`swing` is how far its price moves in a day, and `lot` a usual trade's size. With none, it is only quoted."""

    symbol: str
    description: str
    price: float
    decimals: int
    swing: float
    lot: float


_NAMED = [
    _Instrument("BTC-USD", "Bitcoin", 97_000, 1, 0.03, 0.02),
    _Instrument("ETH-USD", "Ether", 3_400, 2, 0.04, 0.5),
    _Instrument("EUR/USD", "Euro in US dollars", 1.085, 5, 0.005, 0),
    _Instrument("USD/JPY", "US dollar in yen", 151.2, 3, 0.006, 0),
    _Instrument("SOL-USD", "Solana", 190, 2, 0.05, 6),
    _Instrument("PEPE-USD", "Pepe", 0.00000512, 8, 0.08, 2e8),
]
_CURVE = {"1M": 4.32, "3M": 4.25, "6M": 4.12, "1Y": 3.94, "2Y": 3.78, "3Y": 3.74, "5Y": 3.79, "7Y": 3.88}
_CURVE |= {"10Y": 3.99, "20Y": 4.18, "30Y": 4.07}
_CURVE_SYMBOL, _CURVE_STEP_NS = "USD-SWAPS", SECOND // 2
_SYLLABLES = (
    ("Al", "Bre", "Cor", "Dun", "El", "Fen", "Gar", "Hol", "Ist", "Jor"),
    ("da", "ke", "lo", "mi", "ne", "pa", "ri", "so", "tu", "va"),
)
_TRADES = ("Energy", "Foods", "Bank", "Metals", "Pharma", "Rail", "Systems", "Water", "Yards", "Cement")
_SERIES, _WITH_PAST, _TICKS_PER_S = 1_000, 30, 30_000
_PAST_NS, _PAST_STEP_NS, _PAST_DAYS = 8 * HOUR, 3 * SECOND, 400


class Market:
    def __init__(self) -> None:
        self._dice = dice = np.random.default_rng()
        names = itertools.islice(itertools.product(*_SYLLABLES, _TRADES), _SERIES - len(_NAMED))
        firms = [
            _Instrument(f"X{a[0]}{b[0]}{trade[0]}".upper(), f"{a}{b} {trade}", dice.uniform(20, 400), 2, 0.02, 5)
            for a, b, trade in names
        ]
        self._all = [*_NAMED, *(firms[at] for at in dice.permutation(len(firms)))]
        symbols, _, prices, decimals, swings, lots = map(np.array, zip(*self._all, strict=True))
        self._symbols, self._prices, self._scales, self._swings, self._lots = (
            symbols,
            prices,
            10.0**decimals,
            swings,
            lots,
        )
        # As in a real market, a few names do most of the trading.
        weights = 1 / np.arange(1, _SERIES + 1)
        self._weights = weights / weights.sum()
        self._curve, self._now_ns = np.array(list(_CURVE.values())), time.time_ns()

    def _ticks(self, which: Any, times_ns: Any, prices: Any, lots: Any) -> dict[str, Any]:
        scale, buys, is_traded = self._scales[which], self._dice.random(len(which)) < 0.5, lots > 0
        bid, ask = np.floor(prices * scale) / scale, (np.floor(prices * scale) + 1) / scale
        return {
            "symbol": self._symbols[which],
            "time": times_ns,
            "price": np.where(is_traded, np.where(buys, ask, bid), np.nan),
            "size": np.where(is_traded, (self._dice.lognormal(-0.5, 1, len(which)) * lots).round(8), np.nan),
            "side": pa.array(np.where(buys, "buy", "sell"), mask=~is_traded),
            "bid": bid,
            "ask": ask,
        }

    def _curve_moves(self, count: int, step_ns: int) -> Any:
        """The curve shifts and tilts, and each point wanders a little."""
        shift, tilt, own = (self._dice.normal(0, 1, (count, width)) for width in (1, 1, len(_CURVE)))
        return (shift + tilt * np.linspace(-1, 1, len(_CURVE)) + 0.2 * own) * 0.08 * np.sqrt(step_ns / DAY)

    def _curve_ticks(self, times_ns: Any, rates: Any) -> dict[str, Any]:
        points = {"point": np.tile(list(_CURVE), len(times_ns)), "price": rates.ravel().round(4)}
        return {"symbol": np.full(rates.size, _CURVE_SYMBOL), "time": np.repeat(times_ns, len(_CURVE)), **points}

    def until(self, now_ns: int, pace: int = 1) -> Iterator[dict[str, Any]]:
        """Give the ticks since the last call, or of the last tenth of a second if that was longer ago."""
        start_ns, self._now_ns = max(self._now_ns, now_ns - SECOND // 10), max(now_ns, self._now_ns + 1)
        count = self._dice.poisson(pace * _TICKS_PER_S * (self._now_ns - start_ns) / SECOND)
        which = self._dice.choice(_SERIES, count, p=self._weights)
        step = self._swings[which] / np.sqrt(self._weights[which] * pace * _TICKS_PER_S * DAY / SECOND)
        np.multiply.at(self._prices, which, np.exp(self._dice.normal(0, step)))
        times_ns = np.sort(self._dice.integers(start_ns, self._now_ns, count))
        # Ticks are many, so each is small beside those of the past.
        lots = self._lots[which] * 10 / (self._weights[which] * _TICKS_PER_S)
        yield self._ticks(which, times_ns, self._prices[which], lots)
        if start_ns // _CURVE_STEP_NS < now_ns // _CURVE_STEP_NS:
            self._curve += self._curve_moves(1, _CURVE_STEP_NS)[0]
            yield self._curve_ticks([now_ns], self._curve)

    def past(self) -> dict[str, tuple[Any, list[str]]]:
        """Give tables that end at the present prices, each with the command that takes it."""
        count, dice = _PAST_NS // _PAST_STEP_NS, self._dice
        # Calm and busy spells follow each other, and volume goes with them.
        spells = np.exp(dice.normal(0, 0.35, (count // 100, _WITH_PAST)).repeat(100, axis=0))
        moves = dice.normal(0, self._swings[:_WITH_PAST] * spells * np.sqrt(_PAST_STEP_NS / DAY))
        prices, which = self._prices[:_WITH_PAST] * np.exp(moves.cumsum(axis=0)), np.tile(np.arange(_WITH_PAST), count)
        times_ns = (self._now_ns - np.arange(count) * _PAST_STEP_NS).repeat(_WITH_PAST)
        lots = self._lots[which] * spells.ravel() * 10 * _PAST_STEP_NS / SECOND
        ticks = self._ticks(which, times_ns - dice.integers(0, _PAST_STEP_NS, len(which)), prices.ravel(), lots)
        minutes = np.arange(_PAST_NS // MINUTE)
        curve = self._curve_ticks(
            self._now_ns - minutes * MINUTE, self._curve + self._curve_moves(len(minutes), MINUTE).cumsum(0)
        )
        listed = [(one.symbol, one.description, 10.0**-one.decimals) for one in self._all] + [
            (_CURVE_SYMBOL, "Swap rates", 1e-4)
        ]
        symbols, descriptions, steps = zip(*listed, strict=True)
        listing = {
            "symbol": symbols,
            "description": [f"{text} (synthetic)" for text in descriptions],
            "tick_size": steps,
        }
        is_traded = self._lots[:_WITH_PAST] > 0
        return {
            "instruments": (pa.table(listing), ["series", "import"]),
            "ticks": (pa.concat_tables(map(pa.table, (ticks, curve)), promote_options="default"), ["load"]),
            "days": (self._days(prices[-1], np.flatnonzero(is_traded)), ["load", "--candles=1d"]),
            "fx": (self._days(prices[-1], np.flatnonzero(~is_traded)), ["load", "--candles=1d", "--of=mid"]),
        }

    def _days(self, last_closes: Any, which: Any) -> Any:
        swings, shape, scales = self._swings[which], (_PAST_DAYS, len(which)), self._scales[which]
        walk = last_closes[which] * np.exp(np.vstack([0 * swings, self._dice.normal(0, 0.6 * swings, shape)]).cumsum(0))
        closes, opens = walk[:-1], walk[1:]
        above, below = 1 + np.abs(self._dice.normal(0, swings / 4, (2, *shape)))
        prices = {
            "open": opens,
            "high": np.maximum(opens, closes) * above,
            "low": np.minimum(opens, closes) / below,
            "close": closes,
        }
        columns = {
            "symbol": np.tile(self._symbols[which], _PAST_DAYS),
            "time": ((self._now_ns // DAY - 1 - np.arange(_PAST_DAYS)) * DAY).repeat(len(which)),
            **{name: ((values * scales).round() / scales).ravel() for name, values in prices.items()},
            "volume": (self._dice.lognormal(0, 0.3, shape) * self._lots[which] * 10 * DAY / SECOND).ravel().round(),
        }
        return pa.table(columns)
