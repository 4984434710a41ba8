import csv
import gzip
import io
import random
import zipfile
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feeds.files import opening, spool
from feeds.files.listings import read_listings
from feeds.files.ordering import ordered
from feeds.files.reading import check_choices, find_reading
from feeds.files.survey import Surveyor
from lanes.choices import Choices, RefusedError
from lanes.loading import Listing
from lanes.tick import blank_ticks, join
from tests.support import as_dicts, make_engine

T0 = 1_772_442_900 * 10**9  # 2026-03-02 09:15 UTC
CLEAN = """time,symbol,price,size,side,trade_id
2026-03-02T09:15:00Z,A,1234.5,1,buy,7
2026-03-02T09:15:01.25Z,B.C,0.125,2500,sell,8
2026-03-02T09:15:02Z,A,-3,0.5,,9
"""
TICKS = [
    {"symbol": "A", "time": T0, "price": 1234.5, "size": 1, "side": "buy", "seq": 7},
    {"symbol": "B.C", "time": T0 + 1_250_000_000, "price": 0.125, "size": 2500, "side": "sell", "seq": 8},
    {"symbol": "A", "time": T0 + 2 * 10**9, "price": -3, "size": 0.5, "seq": 9},
]
TABLE = make_engine(series_max=20_000).table


def survey(path, **options):
    choices = Choices(source="s", **options)
    check_choices(choices)
    with opening.refusing():
        [file] = opening.members(path)
        found = Surveyor(TABLE, choices).survey(file, find_reading(file, choices), 0, lambda _: None)
    ticks = join([blank_ticks(0), *ordered(found, TABLE, {})])
    found.spool.close()
    return as_dicts(TABLE, ticks.take(np.lexsort((ticks["arrival"], ticks["time"])))), found


@pytest.fixture
def read(tmp_path):
    def read(content, name="f.csv", *, whole=False, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        ticks, found = survey(tmp_path / name, **options)
        assert whole or not found.rejects
        return (ticks, found) if whole else ticks

    return read


def zipped(text):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("in/f.csv", text)
        archive.writestr("__MACOSX/._f.csv", "junk")
    return data.getvalue()


def european(text):
    rows = list(csv.reader(io.StringIO(text)))
    return "".join(";".join(c.replace(".", ",") if i in (2, 3) else c for i, c in enumerate(r)) + "\r\n" for r in rows)


FORMS = {
    "clean": lambda text: text,
    "tabs": lambda text: text.replace(",", "\t"),
    "bom and crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "utf-16": lambda text: text.encode("utf-16"),
    "decimal commas": european,
    "groups": lambda text: european(text).replace("1234,5", "1.234,5").replace("2500", "2\xa0500"),
    "quoted groups": lambda text: text.replace("1234.5", '"1,234.5"').replace("2500", '"2,500"'),
    "title and blanks": lambda text: "Trades of 2026,,,,,\n\n" + text.replace("\n", "\n,,,,,\n\n"),
    "padded": lambda text: text.replace(",", " , ").upper(),
    "no last line end": str.rstrip,
    "trailing delimiter": lambda text: text.replace("\n", ",\n"),
    "joined": lambda text: text.replace("sell,8\n", "sell,8\n" + text.partition("\n")[0] + "\n"),
    "unsorted": lambda text: "".join(text.splitlines(True)[i] for i in (0, 2, 3, 1)),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd": lambda text: pa.compress(text.encode(), "zstd", asbytes=True),
    "zip": zipped,
    "json lines": lambda text: b"".join(orjson.dumps(tick) + b"\n\n" for tick in TICKS),
    "parquet with floats": lambda text: pd.DataFrame(TICKS).assign(time=lambda f: f.time / 1e6).to_parquet(),
    "parquet": lambda text: pd.read_csv(io.StringIO(text), parse_dates=["time"], date_format="ISO8601").to_parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, form):
    assert read(FORMS[form](CLEAN)) == TICKS


@pytest.mark.parametrize(
    ("text", "options", "after_ms"),
    [
        ("2026/03/02 9:15", {"tz": "UTC"}, 0),
        ("20260302 091500250", {"tz": "UTC"}, 250),
        ("20260302091500", {"tz": "UTC"}, 0),
        ("2026.03.02 14:45:00.5", {"tz": "Asia/Kolkata"}, 500),
        ("02-Mar-2026 04:15:00 AM", {"tz": "UTC-5"}, 0),
        ("2026-03-02 11:15:00 GMT+0200", {"tz": "Asia/Tokyo"}, 0),
        ("3/2/2026 9:15:01 PM", {"tz": "+12:00", "time_format": "%m/%d/%Y %I:%M:%S %p"}, 1000),
        ("02/03/26 09:15:00.001", {"tz": "UTC", "time_format": "%d/%m/%y"}, 1),
        ("1772442900.125", {}, 125),
    ],
)
def test_times_are_read_in_their_usual_forms(read, text, options, after_ms):
    assert read(f"time,price\n{text},1\n", symbol="A", **options)[0]["time"] == T0 + after_ms * 10**6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Date,price\n2026-03-02 09:15:00,1", r'"Date" have no zone \(first: 2026-03-02 09:15:00\). Pass --tz'),
        ("time,price\n02/03/2026 09:15Z,1\n03/03/2026 09:15Z,1", "order of day and month.*--time-format"),
        ("time,price\n34200.5,1", "no known form.*--time-format"),
        ("time,price\n1.77244E+12,1", "rounded"),
        ("time;price\n1772442900;1,250", "decimals or thousands.*--decimal"),
        ("time,price\n1772442900,1,25", "decimal commas"),
        ("time,cost\n1772442900,1", "--map price=COLUMN"),
        ("time,open,high,low,close\n1772442900,1,1,1,1", "--candles"),
        ("time,price,qty,size\n1772442900,1,2,3", "could both be the size"),
        ("id,time,price,size\n5,1772442900,1,2\n5,1772442900,1,3", "--map seq=-"),
        (" , , \n1772442900,1,2", "no header.*--columns"),
        ("time,price,volume\n" + "".join(f"177244290{i},1,{i}00\n" for i in range(10)), "running total"),
        ("time,price\n1772442900,1\n1772442901,x\n1772442902,y", "2 of 3 rows cannot be read"),
        ("time,price\n1772442900,1".encode("utf-16-le"), "UTF-16"),
        (gzip.compress(b"time,price\n" + b"1772442900,1\n" * 99)[:-9], "cannot be read"),
        (b"x" * (3 << 20), "line of over 1 MB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_could_be_misread_is_refused_with_its_cause(read, text, message):
    with pytest.raises(RefusedError, match=message):
        read(text, symbol="A")


def test_days_past_the_twelfth_settle_the_order(read):
    ticks = read("time,price\n02/03/2026 09:15Z,1\n13/03/2026 09:15Z,2\n", symbol="A")
    assert [tick["time"] for tick in ticks] == [T0, T0 + 11 * 86_400 * 10**9]


def test_a_bad_row_is_a_reject_with_its_line_and_costs_no_other(read):
    rows = [f"17724429{i:02},{i},1" for i in range(12)]
    rows[1:6] = ["1772442901,abc,1", '1772442902,"2,1', "1772442903,3", "1772442904,,", "1772442905,NaN,1"]
    ticks, found = read("time,price,size\n\n" + "\n".join(rows), symbol="A", whole=True)
    assert ([tick["price"] for tick in ticks], found.passed) == ([0, *range(6, 12)], 1)
    assert [(reject.position.rpartition(":")[2], reject.body.decode()) for reject in found.rejects] == [
        (str(at + 3), rows[at]) for at in (1, 2, 3, 5)
    ]


def test_an_id_that_is_not_an_integer_is_no_seq(read):
    ticks = read("time,price,id\n1772442900,1,a-b\n1772442901,1,1.61328E+12\n1772442902,1,5\n", symbol="A")
    assert [tick.get("seq") for tick in ticks] == [None, None, 5]


def test_the_hour_that_comes_twice_follows_the_order_of_the_file(read):
    start = datetime(2025, 11, 2, 4, 50, tzinfo=UTC)
    times = [start + timedelta(minutes=20 * i) for i in range(9)]
    lines = [f"{time.astimezone(ZoneInfo('America/New_York')):%F %T},1\n" for time in times]
    ticks = read("time,price\n" + "".join(lines), symbol="A", tz="America/New_York")
    assert [tick["time"] for tick in ticks] == [int(time.timestamp()) * 10**9 for time in times]
    text = "time,price\n" + "".join([lines[0], lines[1], *lines[-2:], "2025-03-09 02:30:00,1\n"])
    found = read(text, symbol="A", tz="America/New_York", whole=True)[1]
    assert sorted(reason.rpartition(" ")[2] for reason in found.reasons) == ["back", "forward"]


def test_a_file_that_lists_the_newest_first_keeps_its_ties_in_order(read):
    rows = [f"177244290{second},{price}\n" for price, second in enumerate([0, 0, 1, 2, 2, 2])]
    assert [t["price"] for t in read("".join(rows[::-1]), symbol="A", columns="time,price")] == list(range(6))


def test_a_repeated_last_trade_is_only_a_quote(read):
    rows = [f"K,{seq},{price},2,11,1,9,1,177244290000{seq}\n" for seq, price in enumerate([10, 10, 10.5, 10.5, 10])]
    ticks = read("".join(rows[i] for i in (3, 0, 4, 1, 2)), format="kucoin-ticker")
    assert [(t.get("price"), t["bid"]) for t in ticks] == [(10, 9), (None, 9), (10.5, 9), (None, 9), (10, 9)]


def test_an_empty_metatrader_cell_is_unchanged(read):
    header = "<DATE>\t<TIME>\t<BID>\t<ASK>\t<LAST>\t<VOLUME>\t<FLAGS>\n"
    rows = ["1\t2\t\t\t6", "\t\t1.5\t3\t24", "\t\t\t4\t16", "1.25\t\t\t\t2"]
    text = header + "".join(f"2026.03.02\t09:15:0{i}\t{row}\n" for i, row in enumerate(rows))
    ticks = read(text, "DE40_202603020915_202603020916.csv", tz="UTC")
    assert [[tick.get(key) for key in ("symbol", "bid", "price", "size")] for tick in ticks] == [
        ["DE40", 1, None, None],
        ["DE40", None, 1.5, 3],
        ["DE40", None, 1.5, 4],
        ["DE40", 1.25, None, None],
    ]


def test_a_large_shuffled_file_comes_out_in_order(read, monkeypatch):
    monkeypatch.setattr(opening, "BLOCK_BYTES", 5_000)
    monkeypatch.setattr(spool, "RUN_ROWS", 2_048)
    rows = [f"{T0 // 10**6 + i // 3},S{i % 7},{i},{i}\n" for i in range(20_000)]
    rows += rows[:500]
    random.Random(1).shuffle(rows)
    ticks = read("time,symbol,price,seq\n" + "".join(rows))
    assert sorted((t["seq"], t["price"], t["symbol"]) for t in ticks) == [(i, i, f"S{i % 7}") for i in range(20_000)]


@given(st.lists(st.tuples(st.integers(0, len(CLEAN) - 1), st.sampled_from([*'",;\r\n\0\t.-e9 ', "", "é"])), max_size=6))
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, changes):
    text = list(CLEAN)
    for at, new in changes:
        text[at] = new
    (path := tmp_path_factory.getbasetemp() / "damaged.csv").write_text("".join(text))
    try:
        assert len(survey(path)[0]) <= 3
    except RefusedError as error:
        assert str(error)


def test_an_instrument_list_gives_descriptions_and_tick_sizes(tmp_path):
    (path := tmp_path / "list.csv").write_text("Ticker;Name;Tick size\nES;E-mini, S&P;0,25\nNQ;;x\n\nGC;Gold;\n")
    assert read_listings(opening.File(path), "cme", {}, None) == (
        [Listing("cme:ES", "E-mini, S&P", 0.25), Listing("cme:GC", "Gold", None)],
        {3: "the tick size is not a positive number"},
    )


def wall(text, pattern, zone):
    whole, _, fraction = text.partition("|")
    seconds = int(datetime.strptime(whole, pattern).replace(tzinfo=zone).timestamp())
    return seconds * 10**9 + int(fraction.ljust(9, "0"))


def dotted(text, pattern, zone=UTC):
    return wall("|".join(text.rsplit(".", 1)), pattern, zone)


def given_values(**values):
    return {name: float(value) for name, value in values.items() if value != ""}


# For each real file: its options, the lines of its header, its delimiter, and a plain reading of one row.
REAL = {
    "BTCUSDT-aggTrades-2026-01-01.csv": ({"format": "binance-aggtrades"}, 0, ",", lambda r: dict(
        symbol="BTCUSDT", seq=int(r[0]), time=int(r[5]) * 1000, side="sell" if r[6] == "True" else "buy",
        **given_values(price=r[1], size=r[2]))),
    "BCHEUR.csv": ({"format": "kraken"}, 0, ",", lambda r: dict(
        symbol="BCHEUR", time=int(r[0]) * 10**9, **given_values(price=r[1], size=r[2]))),
    "bitstampUSD.csv": ({"format": "bitcoincharts"}, 0, ",", lambda r: dict(
        symbol="bitstampUSD", time=int(r[0]) * 10**9, **given_values(price=r[1], size=r[2]))),
    "FXSUSDT-ticks-2023-10-10.csv": ({}, 1, ",", lambda r: dict(
        symbol=r[1], time=int(Decimal(r[0]) * 10**9), side=r[2].lower(), **given_values(price=r[4], size=r[3]))),
    "BTC-USDT-aggtrades-2023-11-18.csv": ({}, 1, ",", lambda r: dict(
        symbol="BTC-USDT", seq=int(r[0]), side=r[1], time=int(r[4]) * 10**6, **given_values(price=r[3], size=r[2]))),
    "binance-futures_trades_BTCUSDT.csv": ({}, 1, ",", lambda r: dict(
        symbol=r[1], time=int(r[2]) * 1000, seq=int(r[4]), side=r[5], **given_values(price=r[6], size=r[7]))),
    "binance-futures_quotes_BTCUSDT.csv": ({}, 1, ",", lambda r: dict(
        symbol=r[1], time=int(r[2]) * 1000, **given_values(ask_size=r[4], ask=r[5], bid=r[6], bid_size=r[7]))),
    "USDJPY_ticks.csv": ({"format": "truefx"}, 0, ",", lambda r: dict(
        symbol=r[0], time=dotted(r[1], "%Y%m%d %H:%M:%S"), **given_values(bid=r[2], ask=r[3]))),
    "DAT_ASCII_EURUSD_T_201202.csv": ({"format": "histdata"}, 0, ",", lambda r: dict(
        symbol="EURUSD", time=wall(f"{r[0][:-3]}|{r[0][-3:]}", "%Y%m%d %H%M%S", timezone(timedelta(hours=-5))),
        **given_values(bid=r[1], ask=r[2]))),
    "USATECH.IDXUSD_Ticks_07.04.2023-07.04.2023.csv": ({"format": "dukascopy"}, 1, ",", lambda r: dict(
        symbol="USATECH.IDXUSD", time=dotted(r[0], "%d.%m.%Y %H:%M:%S"),
        **given_values(ask=r[1], bid=r[2], ask_size=r[3], bid_size=r[4]))),
    "mt5_quotes.csv": ({"format": "mt5", "symbol": "DE", "tz": "EET"}, 1, "\t", lambda r: dict(
        symbol="DE", time=dotted(r[0] + r[1], "%Y.%m.%d%H:%M:%S", ZoneInfo("EET")),
        **given_values(bid=r[2], ask=r[3]))),
    "NQ.Last.txt": ({"format": "ninjatrader", "tz": "UTC"}, 0, ";", lambda r: dict(
        symbol="NQ", time=wall("|".join(r[0].rsplit(" ", 1)), "%Y%m%d %H%M%S", UTC),
        **given_values(price=r[1], bid=r[2], ask=r[3], size=r[4]))),
    "nifty_futures.csv": ({"symbol": "N", "tz": "Asia/Kolkata"}, 1, ",", lambda r: r[2] and dict(
        symbol="N", time=dotted(r[0], "%Y-%m-%d %H:%M:%S", ZoneInfo("Asia/Kolkata")), **given_values(
            price=r[2], total_volume=r[3], size=r[5], bid=r[13], bid_size=r[14], ask=r[16], ask_size=r[17]))),
    "nasdaq_trades.csv": ({}, 1, ",", lambda r: dict(
        symbol=r[1], time=dotted(r[0][:-1], "%Y-%m-%dT%H:%M:%S"), **given_values(price=r[4], total_volume=r[7]))),
}  # fmt: skip


@pytest.mark.parametrize("name", REAL)
def test_a_real_file_equals_a_plain_reading_of_it(samples, name):
    options, skipped, delimiter, plain = REAL[name]
    rows = list(csv.reader((samples / "files" / name).read_text(errors="replace").splitlines(), delimiter=delimiter))
    ticks, found = survey(samples / "files" / name, **options)
    assert not found.rejects
    assert ticks == sorted(filter(None, map(plain, rows[skipped:])), key=lambda tick: tick["time"])
