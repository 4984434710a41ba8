"""The layouts of vendors' files."""

import re
from typing import NamedTuple


class Layout(NamedTuple):
    """`columns` are as for --columns, with | between variants. `name` finds the symbol in a file's name.

    With `repeats`, a row that has the price and size of the one before is no new trade. With `carries`, an empty
    price or size beside the other one is unchanged.
    """

    columns: str = ""
    name: str = ""
    tz: str | None = None
    time_format: str | None = None
    repeats: bool = False
    carries: bool = False


_DATED_TRADES = r"(.+)-(?i:(?:agg)?trades)-\d{4}-\d\d"
_WHOLE_NAME = r"([A-Za-z0-9]+)\.(?:csv|tsv|txt)"

LAYOUTS = {
    "binance-trades": Layout(
        "seq,price,size,-,time,buyer_is_maker,-|seq,price,size,-,time,buyer_is_maker", _DATED_TRADES
    ),
    "binance-aggtrades": Layout(
        "seq,price,size,-,-,time,buyer_is_maker,-|seq,price,size,-,-,time,buyer_is_maker", _DATED_TRADES
    ),
    "kraken": Layout("time,price,size|time,price,size,side,-,-,seq", _WHOLE_NAME),
    "bitcoincharts": Layout("time,price,size", _WHOLE_NAME),
    "truefx": Layout("symbol,time,bid,ask", tz="UTC"),
    "histdata": Layout("time,bid,ask,-", r"DAT_[A-Z]+_([A-Z0-9]+)_T_\d", tz="-05:00"),
    "ninjatrader": Layout("time,price,bid,ask,size|time,price,size", r"(.+)\.Last\."),
    "mt5": Layout("date,time,bid,ask,price,size,-|date,time,bid,ask,price,size", r"(.+)_\d{12}_\d{12}", carries=True),
    "dukascopy": Layout("time,ask,bid,ask_size,bid_size", r"(.+)_Ticks_\d", tz="UTC", time_format="%d.%m.%Y"),
    "kucoin-ticker": Layout("symbol,seq,price,size,ask,ask_size,bid,bid_size,time", repeats=True),
    "fix": Layout(),
}


def symbol_in(name: str, layout: Layout) -> str | None:
    """Find the symbol in a file's name. With no layout, only a name that is clearly a vendor's counts."""
    patterns = [layout.name] if layout.name else [one.name for one in LAYOUTS.values() if one.name != _WHOLE_NAME]
    return next((match[1] for pattern in patterns if pattern and (match := re.match(pattern, name))), None)
