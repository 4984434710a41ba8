"""Which column holds which field."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

from lanes.choices import RefusedError

# A field's usual names, without case or punctuation. Those after a | count only if no earlier one is there.
_WHEN = {
    "symbol": "symbol sym ticker tradingsymbol|instrument instrumentid instrumentname instid productid pair market ric"
    "|contract product security code name",
    "point": "point|tenor pillar",
    "date": "date day tradedate",
    "time": "timens tsevent|timestamp ts transacttime tradetime exchangetimestamp exchangetime siptimestamp opentime"
    "|timemsc timems timestampms unix epoch unixtime unixtimestamp|datetime|time"
    "|gmttime utctime timeutc timestamputc datetimeutc utc localtime createdtime createdat eventtime tradetimestamp t",
}
TICK_NAMES = _WHEN | {
    "price": "price tradeprice px|last lastprice ltp lasttradedprice lastpx|rate|p",
    "size": "size qty quantity tradesize tradeqty|lastsize lastqty ltq lasttradedquantity basevolume baseqty sz shares"
    "|volumereal|amount|volume vol|q",
    "side": "side takerside aggressor aggressorside|direction buysell",
    "buyer_is_maker": "buyerismaker isbuyermaker buyermaker",
    "bid": "bid bidprice bidpx bestbid bestbidprice|bidprice1 bid1 bidpx00 bids0price",
    "ask": "ask askprice askpx bestask bestaskprice offer offerprice|askprice1 ask1 askpx00 asks0price",
    "bid_size": "bidsize bidqty bidquantity bidamount bidvolume bidsz bestbidsize bestbidqty"
    "|bidqty1 bidsize1 bidvolume1 bidsz00 bids0amount",
    "ask_size": "asksize askqty askquantity askamount askvolume asksz bestasksize bestaskqty offersize"
    "|askqty1 asksize1 askvolume1 asksz00 asks0amount",
    "total_volume": "totalvolume dayvolume cumvolume cumulativevolume volumetraded",
    "seq": "seq|tradeid aggtradeid|sequence seqnum sequencenumber updateid|id tid trdmatchid",
}
BAR_NAMES = _WHEN | {
    "open": "open openprice o",
    "high": "high highprice h",
    "low": "low lowprice l",
    "close": "close closeprice c|closelast last price",
    "volume": "volume basevolume v|vol|tickvol tickvolume",
    "count": "count trades tradecount numberoftrades transactions",
}
LISTING_NAMES = {
    "symbol": f"series|{_WHEN['symbol'].removesuffix(' name')}|id",
    "source": "source",
    "description": "description desc|securityname companyname longname displayname name",
    "tick_size": "ticksize tick mintick priceincrement quoteincrement minpriceincrement",
}

type Sample = Callable[[int], list[str]]

_TICKER = re.compile(r"[\^$]?[A-Za-z][\w./:=^ -]{0,19}")
_CLOCK = re.compile(r"\d{1,2}:\d\d.*|\d{4,6}|\d{9}|\d{6}\.\d+")
_SIDE = re.compile(r"(?i)buy|sell|b|s")
# A size that never falls over this many rises is no size.
_RISES_MIN = 8


def _plain(name: str) -> str:
    """Drop case and punctuation, a unit in brackets, and a translation after a slash."""
    return re.sub(r"\(.*\)|/(?!\w+$).*|/.*[^\x00-\x7f].*|[^a-z0-9]", "", name.lower())


def _mapped(header: Sequence[str], field: str, name: str) -> int:
    for same in (str.strip, _plain):
        if found := [at for at, own in enumerate(header) if same(own) == same(name) != ""]:
            return found[0]
    raise RefusedError(f"--map {field}={name}: there is no such column. There are: {', '.join(header)[:500]}")


def recognise(header: Sequence[str], names: Mapping[str, str], chosen: Mapping[str, str]) -> dict[str, int]:
    """Give each field its column. A field that is mapped to - has none."""
    fields = {field: _mapped(header, field, name) for field, name in chosen.items() if name != "-"}
    plain = [None if at in fields.values() else _plain(name) for at, name in enumerate(header)]
    for field, tiers in names.items():
        for tier in () if field in chosen else map(str.split, tiers.split("|")):
            found = [plain.index(name) for name in tier if name in plain]
            if rivals := [at for at, name in enumerate(plain) if name in tier and field not in _WHEN][1:]:
                raise RefusedError(
                    f'the columns "{header[found[0]]}" and "{header[rivals[-1]]}" could both be the {field}. '
                    f"Pass --map {field}=COLUMN."
                )
            if found:
                fields[field] = found[0]
                break
    return fields


def score(row: Sequence[str], names: Mapping[str, str], chosen: Mapping[str, str]) -> int:
    """Count the cells of a row that name a field."""
    known = {*" ".join(names.values()).replace("|", " ").split(), *map(_plain, chosen.values())} - {""}
    return sum(_plain(cell) in known for cell in row)


def is_running_total(rises: int, falls: int) -> bool:
    return max(rises, falls) >= _RISES_MIN and min(rises, falls) * 20 < max(rises, falls)


def _steps(values: list[str], symbols: list[str]) -> tuple[int, int]:
    runs = defaultdict[str, list[float]](list)
    for value, symbol in zip(values, symbols, strict=True):
        if re.fullmatch(r"\d+([.,]\d*)?(?i:e\+?\d{1,2})?", value):
            runs[symbol].append(float(value.replace(",", ".")))
    steps = [after - before for run in runs.values() for before, after in pairwise(run)]
    return sum(step > 0 for step in steps), sum(step < 0 for step in steps)


def guesses(fields: Mapping[str, int], header: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    names = {field: header[at] for field, at in fields.items() if at < len(header) and field not in chosen}
    is_guess = {
        "size": _plain(names.get("size", "")) in ("volume", "vol"),
        "seq": _plain(names.get("seq", "")) != "seq",
    }
    return {field: name for field, name in names.items() if is_guess.get(field)}


def settle_times(fields: dict[str, int], sample: Sample) -> None:
    """Keep `date` only where the time of day stands in a column of its own."""
    if "date" in fields and "time" not in fields:
        fields["time"] = fields.pop("date")
    elif "date" in fields and 2 * sum(bool(_CLOCK.fullmatch(v)) for v in sample(fields["time"])) < len(sample(0)):
        del fields["date"]


def refine(fields: dict[str, int], header: Sequence[str], chosen: Mapping[str, str], sample: Sample) -> None:
    """Let the values decide about the names that vendors use in more than one sense."""
    free = {_plain(name): at for at, name in enumerate(header) if at not in map(fields.get, chosen)}
    if "symbol" not in fields and "symbol" not in chosen and "id" in free:
        ids = sample(free["id"])
        if all(map(_TICKER.fullmatch, filter(None, ids))) and any(ids) and len(set(ids)) < len(ids):
            fields["symbol"] = free["id"]
            if fields.get("seq") == free["id"]:
                del fields["seq"]
    if "side" not in {*fields, *chosen} and "type" in free and all(map(_SIDE.fullmatch, sample(free["type"]))):
        fields["side"] = free["type"]
    volume = free.get("volume", free.get("vol"))
    if volume is None or volume == fields.get("size") or "total_volume" in {*fields, *chosen}:
        return
    # Beside a size of its own, `volume` is the day's, unless its values move as sizes or money would.
    rises, falls = _steps(
        sample(volume), sample(fields["symbol"]) if "symbol" in fields else [""] * len(sample(volume))
    )
    is_snapshot = "size" in fields and _plain(header[fields["size"]]).startswith(("ltq", "last"))
    if is_running_total(rises, falls) or (is_snapshot and not falls):
        fields["total_volume"] = volume
