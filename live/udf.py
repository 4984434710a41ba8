"""TradingView's UDF datafeed."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from lanes.access import READER
from lanes.grid import FIRST_NS, LAST_NS, Grid
from lanes.reading import Listed
from lanes.session import Session
from lanes.units import DAY, SECOND
from live import asking
from live.asking import bad
from live.reads import Reads

RESOLUTIONS = ["1S", "5S", "15S", "30S", "1", "3", "5", "15", "30", "60", "120", "240", "1D", "1W", "1M"]
_UNITS = {"": "m", "S": "s", "D": "d", "W": "w", "M": "mo"}
_DECIMALS_MAX = 12
_FOUND_MAX = 200


def _integer(query: Mapping[str, str], name: str, default: int | None = None) -> int:
    if name not in query and default is not None:
        return default
    if not re.fullmatch(r"-?\d{1,12}(\.\d*)?", query.get(name, "")):
        raise bad(name, "this has to be a whole number")
    return int(float(query[name]))


def _session_text(session: Session) -> str:
    """Spell a session. TradingView numbers days from Sunday, and names the day on which a session ends."""
    if session == Session(session.zone):
        return "24x7"
    overnight = session.close_minute > 24 * 60
    days = "".join(sorted(str((day + overnight + 1) % 7 + 1) for day in session.weekdays))
    return (
        "-".join(f"{minute // 60 % 24:02}{minute % 60:02}" for minute in (session.open_minute, session.close_minute))
        + f":{days}"
    )


def _day_stamp(grid: Grid, start_ns: int) -> int:
    """Give midnight UTC of a candle's trading date, which is how UDF stamps days, weeks and months."""
    day = grid.session.date_at(next(grid.session.spans(start_ns, start_ns + 1))[1] - 1)
    return (day.toordinal() - 719_163) * DAY


class Udf:
    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._plant = reads.plant

    def config(self, _: Mapping[str, str]) -> dict[str, Any]:
        names = set(self._plant.engine.table.sources)
        if READER.get():
            names = {series.partition(":")[0] for series in self._plant.matching("*", asking.LISTED_MAX)}
        sources = [{"value": name, "name": name, "desc": name} for name in sorted(names)]
        return {
            "supported_resolutions": RESOLUTIONS,
            "supports_search": True,
            "supports_group_request": False,
            "supports_marks": False,
            "supports_timescale_marks": False,
            "supports_time": True,
            "exchanges": [{"value": "", "name": "All", "desc": ""}, *sources],
        }

    def time(self, _: Mapping[str, str]) -> int:
        return self._plant.clock() // SECOND

    def search(self, query: Mapping[str, str]) -> list[dict[str, str]]:
        text, exchange = query.get("query", "").casefold(), query.get("exchange", "")
        listed = self._plant.matching("*", asking.LISTED_MAX).values()
        found = sorted(one for one in listed if text in f"{one.series} {one.description or ''}".casefold())
        found = [one for one in found if not exchange or one.series.partition(":")[0] == exchange]
        return [self._describe(one) for one in found[: min(max(_integer(query, "limit", 30), 1), _FOUND_MAX)]]

    def symbols(self, query: Mapping[str, str]) -> dict[str, Any]:
        head = self._head(query)
        session, series = self._plant.class_of(head).session, self._plant.name(head)
        last = self._reads.reply(asking.Last(series=series))
        bars = self._reads.newest(head, asking.Candles(of="trade"), (FIRST_NS, LAST_NS), 100)[0]
        prices = [last[key] for key in ("price", "bid", "ask") if key in last] + bars["close"].tolist()
        [listed] = self._plant.archive.find(series, 1, exact=True) or [Listed(series, None, None)]
        prices = [listed.tick_size] if listed.tick_size else prices
        decimals = max(
            (len(np.format_float_positional(p, 10, fractional=False).partition(".")[2]) for p in prices), default=2
        )
        scale = 10 ** min(max(decimals, 2), _DECIMALS_MAX)
        return self._describe(listed) | {
            "name": series.partition(":")[2],
            "listed_exchange": series.partition(":")[0],
            "session": _session_text(session),
            "timezone": "Etc/UTC" if session.zone.key == "UTC" else session.zone.key,
            "minmov": max(round((listed.tick_size or 0) * scale), 1),
            "pricescale": scale,
            "format": "price",
            **dict.fromkeys(("has_seconds", "has_intraday", "has_daily", "has_weekly_and_monthly"), True),
            "supported_resolutions": RESOLUTIONS,
            "data_status": "streaming",
        }

    def history(self, query: Mapping[str, str]) -> dict[str, Any]:
        if not (match := re.fullmatch(r"(\d*)([SDWM]?)", query.get("resolution", ""))) or not match[0]:
            raise bad("resolution", f"write for example {', '.join(RESOLUTIONS)}")
        asked = asking.Candles(interval=f"{match[1] or 1}{_UNITS[match[2]]}")
        chart = self._reads.candles.chart(self._head(query), asked)
        from_ns, to_ns = (
            min(max(_integer(query, name, default) * SECOND, FIRST_NS), LAST_NS)
            for name, default in (("from", 0), ("to", None))
        )
        count = min(_integer(query, "countback", 0), asking.CANDLES)
        # A day's stamp may lie up to two days from its start, so a few more are read and then left out.
        slack_ns = 0 if chart.grid.interval.step_ns else 2 * DAY

        def before(from_ns: int, to_ns: int, count: int) -> Any:
            span = max(from_ns - slack_ns, FIRST_NS), min(to_ns + slack_ns, LAST_NS)
            bars = self._reads.newest(chart.head, asked, span, min(count + 4, asking.CANDLES_MAX))[0]
            if slack_ns:
                bars["time"] = [_day_stamp(chart.grid, start_ns) for start_ns in bars["time"].tolist()]
            return bars.compress((bars["time"] >= from_ns) & (bars["time"] < to_ns))[-count:]

        bars = before(FIRST_NS, to_ns, count) if count > 0 else before(min(from_ns, to_ns), to_ns, asking.CANDLES_MAX)
        if len(bars):
            return {"s": "ok", "t": bars["time"] // SECOND} | {
                name[0]: bars[name] for name in ("open", "high", "low", "close", "volume")
            }
        earlier = bars if count > 0 else before(FIRST_NS, min(from_ns, to_ns), 1)
        return {"s": "no_data"} | ({"nextTime": int(earlier["time"][0]) // SECOND} if len(earlier) else {})

    def _describe(self, listed: Listed) -> dict[str, str]:
        source, _, symbol = (series := listed.series).partition(":")
        kind = self._plant.engine.table.policy.class_of(series).name
        return {
            "symbol": symbol,
            "ticker": series,
            "full_name": series,
            "description": listed.description or series,
            "exchange": source,
            "type": kind,
        }

    def _head(self, query: Mapping[str, str]) -> int:
        """Find a series. A chart may upper-case its name, or leave the source out."""
        name = asking.convert({"series": query.get("symbol", "")}, asking.Last).series or ""
        if self._plant.find(name) is None:
            names = self._plant.matching("*", asking.LISTED_MAX)
            alike = [
                found for found in names if name.casefold() in (found.casefold(), found.partition(":")[2].casefold())
            ]
            name = alike[0] if len(alike) == 1 else name
        return self._plant.head(name)
