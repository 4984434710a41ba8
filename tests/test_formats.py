import json
import random
from collections import defaultdict
from datetime import UTC, datetime
from decimal import Decimal

import jsonschema
import orjson
import pytest
import simplefix
from hypothesis import given

from lanes import fields
from tests import support
from tests.support import NOW, Reader, frame
from tests.test_file_reading import survey
from ticklane import decoding, settings
from ticklane.errors import TicklaneError

T0 = 1_772_442_900 * 10**9  # 2026-03-02 09:15 UTC
ISO = "2026-03-02T09:15:00.000000Z"
TRADE = {"time": T0, "price": 2.5, "size": 3, "side": "sell", "seq": 7}
QUOTE = {"bid": 1, "bid_size": 4, "ask": 2, "ask_size": 5}
MESSAGES = {
    "binance": [
        ({"result": None, "id": 1}, None),
        (
            {
                "stream": "ab@trade",
                "data": {"e": "trade", "s": "AB", "t": 7, "p": "2.5", "q": "3", "T": T0 // 10**6, "m": True},
            },
            TRADE,
        ),
        ({"u": 9, "s": "AB", "b": "1", "B": "4", "a": "2", "A": "5"}, QUOTE | {"time": NOW}),
        ({"stream": "ab@depth", "data": {"e": "depthUpdate", "s": "AB", "u": 9, "b": [["1", "2"]], "a": []}}, None),
    ],
    "coinbase": [
        ({"type": "heartbeat", "product_id": "AB", "last_trade_id": 7}, None),
        (
            {
                "type": "match",
                "trade_id": 7,
                "side": "buy",
                "size": "3",
                "price": "2.5",
                "product_id": "AB",
                "time": ISO,
            },
            TRADE,
        ),
        (
            {
                "type": "ticker",
                "product_id": "AB",
                "price": "2.5",
                "last_size": "3",
                "trade_id": 7,
                "time": ISO,
                "best_bid": "1",
                "best_bid_size": "4",
                "best_ask": "2",
                "best_ask_size": "5",
            },
            QUOTE | {"time": T0},
        ),
    ],
    "kraken": [
        ({"channel": "heartbeat"}, None),
        ({"method": "subscribe", "success": True, "result": {"channel": "trade"}}, None),
        (
            {
                "channel": "trade",
                "data": [{"symbol": "AB", "side": "sell", "price": 2.5, "qty": 3, "trade_id": 7, "timestamp": ISO}],
            },
            TRADE,
        ),
        (
            {
                "channel": "ticker",
                "data": [{"symbol": "AB", "bid": 1, "bid_qty": 4, "ask": 2, "ask_qty": 5, "last": 9}],
            },
            QUOTE | {"time": NOW},
        ),
    ],
    "kucoin": [
        ({"id": "1", "type": "ack"}, None),
        (
            {
                "type": "message",
                "topic": "/market/match:AB",
                "data": {"symbol": "AB", "sequence": "7", "side": "sell", "size": "3", "price": "2.5", "time": str(T0)},
            },
            TRADE,
        ),
        (
            {
                "type": "message",
                "topic": "/spotMarket/level1:AB",
                "data": {"bids": ["1", "4"], "asks": ["2", "5"], "timestamp": T0 // 10**6},
            },
            QUOTE | {"time": T0},
        ),
        (
            {
                "type": "message",
                "topic": "/market/ticker:all",
                "subject": "AB",
                "data": {
                    "price": "2.5",
                    "bestBid": "1",
                    "bestBidSize": "4",
                    "bestAsk": "2",
                    "bestAskSize": "5",
                    "Time": T0 // 10**6,
                },
            },
            QUOTE | {"time": T0},
        ),
    ],
}


@pytest.mark.parametrize("venue", MESSAGES)
def test_a_venues_messages_give_ticks_by_header_or_by_setting(venue):
    sent, ticks = [m for m, _ in MESSAGES[venue]], [{"symbol": "AB"} | tick for _, tick in MESSAGES[venue] if tick]
    assert Reader()(*sent, format=venue) == (ticks, [])
    read = Reader(config=f'source.x.format = "{venue}"')
    assert read(*sent) == (ticks, [])
    [reject] = read(error := {"type": "error", "error": "no", "code": 2, "id": 1})[1]
    assert (reject.body, reject.format) == (orjson.dumps(error), None)


def test_formats_that_share_a_source_keep_their_order():
    trade, plain = MESSAGES["coinbase"][1][0], {"symbol": "P", "price": 1}
    frames = [frame(plain), frame(trade, format="coinbase"), frame(plain, format="os:system"), frame([plain] * 2)]
    ticks, [reject] = Reader().frames(b"".join([*frames, frame(fix("W", "55=F|268=1|269=2|270=1"), format="fix")]))
    assert [tick["symbol"] for tick in ticks] == ["P", "AB", "P", "P", "F"]
    assert "no known format" in reject.reason


MAPPED = """
[source.x]
format = "json"
where = {kind = "t"}
fields = {symbol = "head.name", time = "rows[].at", price = "rows[].v.0", size = "rows[].v.1", side = "rows[].by"}
sides = {B = "buy", "?" = ""}
time_format = "%d/%m/%Y %H:%M"
tz = "Asia/Kolkata"
price_scale = 0.01
"""


def test_a_field_map_reads_a_list_and_a_bad_item_waits_with_its_whole_message():
    rows = [
        {"at": "02/03/2026 14:45", "v": [price, 2], "by": by} for price, by in ((1999, "B"), ("x", "B"), ("57", "?"))
    ]
    message = {"rows": rows, "kind": "t", "head": {"name": 'é"'}}
    ticks, [reject] = Reader(config=MAPPED)(json.dumps(message).encode(), {"kind": "other"}, {"kind": "t", "rows": []})
    common = {"symbol": 'é"', "time": T0, "size": 2}
    assert ticks == [common | {"price": 19.99, "side": "buy"}, common | {"price": 0.57}]
    assert (json.loads(reject.body), reject.done, reject.reason) == (message, [1, 3], "price is not a number")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('format = "bitmex"', "write ticks, json, fix"),
        ('format = "nowhere:f"', "cannot be imported"),
        ('format = "json"', "needs fields"),
        ('format = "json"\nfields = {symbol = "s", cost = "c"}', "fields.cost"),
        ('format = "json"\nfields = {symbol = "a[].s", price = "b[].p"}', "one list"),
        ("price_scale = 0.1", "no effect with the format ticks"),
    ],
)
def test_a_format_that_cannot_work_is_refused(table, message):
    with pytest.raises(TicklaneError, match=f"source.x: .*{message}"):
        decoding.formats_of(settings.parse(f"[source.x]\n{table}"))


def split_line(payload):
    if payload != b"ping":
        symbol, *prices = payload.decode().split()
        return [{"symbol": symbol, "price": Decimal(price)} for price in prices]
    return None


def test_a_users_decoder_gives_ticks_and_its_errors_are_rejects():
    ticks, [reject] = Reader(config=f'source.x.format = "{__name__}:split_line"')(
        *[b"A 1 2", b"ping"] * 150, b"B x", b"C 3"
    )
    assert [tick["price"] for tick in ticks] == [1, 2] * 150 + [3]
    assert (reject.body, "InvalidOperation" in reject.reason) == (b"B x", True)


def fix(kind, body):
    return f"8=FIX.4.4|9=0|35={kind}|52=20260302-09:15:00|{body}|10=000|".replace("|", "\x01").encode()


def refresh(*entries):
    return fix("X", "|".join([f"268={len(entries)}", *(f"279={entry}" for entry in entries)]))


def quotes(*messages):
    ticks, rejects = Reader()(*messages, format="fix")
    assert not rejects
    return [tuple(tick.get(key) for key in ("bid", "bid_size", "ask", "ask_size")) for tick in ticks]


def test_deleting_the_best_level_makes_the_next_one_the_quote():
    assert quotes(
        fix("W", "55=A|268=3|269=0|270=9|271=2|1023=2|269=0|270=10|271=1|1023=1|269=1|270=11|271=3|1023=1"),
        refresh("1|55=A|269=0|271=5|1023=2"),
        refresh("2|55=A|269=0|1023=1", "0|269=1|270=10.5|271=4|1023=1"),
        refresh("2|55=A|269=0|1023=1"),
    ) == [(10, 1, 11, 3), (9, 5, 10.5, 4), (None, 0, 10.5, 4)]


def test_a_book_without_levels_is_kept_by_id_and_price():
    assert quotes(
        refresh("0|55=A|269=0|278=a|270=9|271=1", "0|269=0|278=b|270=10|271=2", "0|269=0|278=c|270=10|271=3"),
        refresh("2|55=A|278=b"),
        refresh("1|55=A|269=0|278=c|270=8"),
        fix("W", "55=A|268=0"),
    ) == [(10, 5, None, None), (10, 3, None, None), (9, 1, None, None), (None, 0, None, 0)]


def test_fix_trades_take_their_time_and_a_snapshot_does_not_repeat_them():
    snapshot = fix("W", "55=A|268=1|269=2|270=5|271=1")
    late = refresh("0|55=A|269=2|270=5|271=1|273=23:59:59.5|2446=2|83=4").replace(b"09:15:00", b"00:00:01")
    ticks, _ = Reader()(b"20260302 log: " + snapshot, snapshot + late, fix("0", "112=x"), format="fix")
    assert [(tick["time"] - T0, tick.get("side"), tick.get("seq")) for tick in ticks] == [
        (0, None, None),
        (-33_300_500_000_000, "sell", 4),
    ]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"hello", "not FIX"),
        (refresh("0|55=A|269=2|270=5|271=100")[:-10], "cut short"),
        (fix("X", "268=2|279=0|55=A|269=2|270=5"), "tag 268"),
        (refresh("2|55=A|269=2|270=5"), "cancels a trade"),
        (refresh("0|269=2|270=5"), "symbol is missing"),
    ],
)
def test_a_broken_fix_message_is_a_reject(message, reason):
    ticks, [reject] = Reader()(message, format="fix")
    assert (ticks, reject.body, reject.format) == ([], message, "fix")
    assert reason in reject.reason


@pytest.mark.parametrize("format", [*MESSAGES, "fix", "gap", None])
def test_damaged_messages_give_rejects_and_spare_their_neighbours(format):
    dice, read = random.Random(str(format)), Reader(config=MAPPED)
    seeds = [orjson.dumps(message) for message, _ in MESSAGES.get(format, [])] or {
        "fix": [
            fix("W", "55=A|268=2|269=0|270=9|1023=31|269=J"),
            refresh(*["0|55=A|269=1|270=5|354=2|355=ab|273=1"] * 40),
        ],
        "gap": [b'{"from":1772442900000000000,"to":1772442900000000001,"symbols":["A"]}'],
        None: [b'{"kind":"t","head":{"name":"\\u00e9"},"rows":[{"at":"02/03/2026 14:45","v":[1,[2]]},{},[]]}'],
    }[format]
    frames = []
    for number in range(6_000):
        damaged = bytearray(dice.choice(seeds))
        for _ in range(dice.randint(1, 4)):
            at, start = dice.randrange(len(damaged) + 1), dice.randrange(len(damaged) + 1)
            new = dice.choice(
                [bytes([dice.choice(b'{}[]",:\\=\x01|-.e0123459\0\xff')]), damaged[start:][:40] * 3, b"9" * 25, b""]
            )
            damaged[at : at + dice.choice([0, 1, 1, 9, 999])] = new
        frames += [frame(bytes(damaged), format=format), frame({"symbol": "sound", "price": number}, "ticks.y")]
    ticks, rejects = read.frames(b"".join(frames))
    assert [tick["price"] for tick in ticks if tick["symbol"] == "sound"] == list(range(6_000))
    assert len(rejects) > 1_000


def test_the_map_takes_effect_at_once_and_can_swap_symbols():
    read = Reader(config='source.x.unmapped = "reject"')

    def symbols():
        ticks, rejects = read(*({"symbol": symbol, "price": 1} for symbol in "ABC" * 100))
        return "".join(tick["symbol"] for tick in ticks[:3]), len(rejects)

    assert symbols() == ("", 300)
    read.engine.table.remap({"x": {"A": "B", "B": "A"}})
    assert symbols() == symbols() == ("BAB", 100)
    read.engine.table.remap({"x": {"C": "A"}})
    assert symbols() == ("AAA", 100)


@given(support.ticks())
def test_the_json_schema_takes_every_sound_tick(tick):
    assert jsonschema.Draft202012Validator(fields.json_schema()).is_valid(tick)


@pytest.mark.parametrize(
    "tick", [{"price": 1}, {"symbol": "A"}, {"symbol": "A", "price": "x"}, {"symbol": "A", "bid": 1, "size": -1}]
)
def test_the_json_schema_refuses_what_the_decoder_does(tick):
    assert Reader()(tick)[1]
    assert not jsonschema.Draft202012Validator(fields.json_schema()).is_valid(tick)


def iso_ns(text):
    return round(datetime.fromisoformat(text).timestamp() * 10**6) * 1_000


def plain_trade(message):
    data = message.get("data", {})
    if data.get("e") in ("trade", "aggTrade"):
        return (
            data["s"],
            data.get("t", data.get("a")),
            data["T"] * 10**6,
            data["p"],
            data["q"],
            "sell" if data["m"] else "buy",
        )
    if message.get("type") in ("match", "last_match"):
        taker = "buy" if message["side"] == "sell" else "sell"
        return (
            message["product_id"],
            message["trade_id"],
            iso_ns(message["time"]),
            message["price"],
            message["size"],
            taker,
        )
    if data.get("type") == "match":
        return data["symbol"], int(data["sequence"]), int(data["time"]), data["price"], data["size"], data["side"]
    return None


@pytest.mark.parametrize(
    ("name", "count", "quoted"),
    [("binance", 547, 2_423), ("binance_aggtrades", 24, 570), ("coinbase", 91, 91), ("kucoin", 18, 830)],
)
def test_every_recorded_trade_comes_out_once(samples, name, count, quoted):
    lines = (samples / f"venues/{name}.jsonl").read_bytes().splitlines()
    ticks, rejects = Reader()(*lines, format=name.partition("_")[0])
    trades = [
        tuple(t[key] for key in ("symbol", "seq", "time", "price", "size", "side")) for t in ticks if "price" in t
    ]
    expected = filter(None, map(plain_trade, map(json.loads, lines)))
    assert trades == [(*trade[:3], float(trade[3]), float(trade[4]), trade[5]) for trade in expected]
    assert (len({trade[:2] for trade in trades}), len(ticks) - len(trades), rejects) == (count, quoted, [])


def test_krakens_example_is_a_quote(samples):
    [tick], _ = Reader()((samples / "venues/kraken_v2_ticker.json").read_bytes(), format="kraken")
    assert (tick["symbol"], tick["ask_size"], tick.get("price")) == ("BTC/USD", 3.2, None)


def plain_entries(path):
    parser = simplefix.FixParser(allow_missing_begin_string=True, strip_fields_before_begin_string=False)
    parser.append_buffer(b"".join(line.rpartition(b": ")[2] for line in path.read_bytes().splitlines()))
    while message := parser.get_message():
        opener, entries = {b"X": 279, b"W": 269}.get(message.get(35)), [{}]
        for tag, value in message:
            entries += [dict(entries[0])] * (tag == opener)
            entries[-1][tag] = value.decode()
        yield from entries[1:]


@pytest.mark.parametrize(("name", "count"), [("cme_es_trades_20130715.txt", 21), ("jse_indices.fix", 1_711)])
def test_every_logged_fix_trade_and_index_value_comes_out_once(samples, name, count):
    expected = []
    for entry in (entry for entry in plain_entries(samples / "fix" / name) if entry[269] in "23"):
        clock = entry.get(273, entry[52][9:]).replace(":", "").replace(".", "").zfill(9)
        time = datetime.strptime(entry[52][:8] + clock, "%Y%m%d%H%M%S%f").replace(tzinfo=UTC)
        side = {"1": "buy", "2": "sell"}.get(entry.get(5797))
        price, size = float(Decimal(entry[270]) / 100), float(entry[271]) if 271 in entry else None
        expected.append((entry.get(55) or entry[107], iso_ns(time.isoformat()), int(entry[83]), price, size, side))
    ticks, found = survey(samples / "fix" / name, format="fix", price_scale=0.01)
    trades = [tuple(map(t.get, ("symbol", "time", "seq", "price", "size", "side"))) for t in ticks if "price" in t]
    assert (sorted(trades), len(trades), found.rejects) == (sorted(set(expected)), count, [])


@pytest.mark.parametrize("name", ["cme_ge_20130714.txt", "fx_fix44_session.log"])
def test_a_logged_book_ends_as_a_plain_one_does(samples, name):
    books = defaultdict(list)
    for entry in (entry for entry in plain_entries(samples / "fix" / name) if entry[269] in "01"):
        book, at = books[entry.get(55) or entry[107], ("bid", "ask")[int(entry[269])]], int(entry.get(1023, 1)) - 1
        book += [None] * (at + 1 - len(book))
        book[at : at + (entry.get(279, "0") != "0")] = [float(entry[270])] * (entry.get(279) != "2")
    ticks, rejects = Reader()(*(samples / "fix" / name).read_bytes().splitlines(), format="fix")
    last = {tick["symbol"]: tick for tick in ticks}
    assert not rejects
    assert {key: last.get(key[0], {}).get(key[1]) for key in books} == {
        k: next(iter(b), None) for k, b in books.items()
    }
