"""`movers`: this session's leaders."""

from typing import Any

from lanes.grid import FIRST_NS, LAST_NS
from lanes.units import DAY
from live import asking
from live.candles import CandleReads, Chart
from live.plant import Plant

_PERIODS = {"month": 30 * DAY, "year": 365 * DAY}
_DAYS = asking.Candles(interval="1d")


def _session_start(chart: Chart, now_ns: int) -> int:
    """Give the open of the session that is running, or else of the last."""
    return max(opens for opens, _ in chart.grid.session.spans(now_ns - 8 * DAY, now_ns + 1))


def rank(row: dict[str, Any], by: str) -> float:
    return -abs(size) if isinstance(size := row["change_percent" if by == "change" else by], float) else 1


def movers(plant: Plant, reads: CandleReads, asked: asking.Movers) -> dict[str, Any]:
    heads, now_ns = reads.heads(None, asked.match, None, asking.CANDLE_MATCHES_MAX), plant.clock()
    found, starts = [], dict[object, int]()
    for chart in (reads.chart(head, _DAYS) for head in heads):
        start_ns = starts[chart.grid] = starts.get(chart.grid) or _session_start(chart, now_ns)
        days = reads.newest(chart, FIRST_NS, LAST_NS, 3)[0]
        days = days.compress(days["time"] <= start_ns)
        if not len(days) or days["time"][-1] != start_ns:
            continue
        today, before = days[-1], float(days["close"][-2]) if len(days) > 1 else None
        change = None if before is None else float(today["close"]) - before
        row = {
            "series": plant.name(chart.head),
            "time": start_ns,
            "price": float(today["close"]),
            "previous_close": before,
        }
        row |= {
            "change": change,
            "change_percent": 100 * change / abs(before) if before and change is not None else None,
        }
        found.append((row | {name: float(today[name]) for name in ("high", "low", "volume", "value")}, chart))
    found.sort(key=lambda item: rank(item[0], asked.by))
    return {"movers": [row | _extremes(reads, chart, row) for row, chart in found[: asked.limit]]}


def _extremes(reads: CandleReads, chart: Chart, row: dict[str, Any]) -> dict[str, bool]:
    """Tell whether the session has reached the high or low of the sessions in the month or year before it."""
    days, flags = reads.read(chart, row["time"] - _PERIODS["year"], LAST_NS)[0], {}
    for period, length_ns in _PERIODS.items():
        earlier = days.compress((days["time"] >= row["time"] - length_ns) & (days["time"] < row["time"]))
        flags[f"{period}_high"] = bool(len(earlier) and row["high"] >= earlier["high"].max())
        flags[f"{period}_low"] = bool(len(earlier) and row["low"] <= earlier["low"].min())
    return flags
