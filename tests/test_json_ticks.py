import json
import math
from datetime import UTC, datetime, timedelta, timezone

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lanes.limits import MESSAGE_BYTES_MAX, MESSAGE_TICKS_MAX, POINTS_MAX, SOURCES_MAX
from tests.support import NOW, Reader, make_engine, ticks

read = Reader()
GOOD = {"symbol": "A", "time": NOW, "price": 1.0}
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=300)
@given(st.lists(ticks(), max_size=4), anything, st.booleans(), st.sampled_from([None, 0, "\t"]), st.randoms())
def test_ticks_come_out_as_written_whatever_the_spelling(sent, extra, escaped, indent, dice):
    def spell(tick):
        fields = [(k, str(v) if dice.random() < 0.3 else v) for k, v in tick.items()] + [("unknown", extra)]
        fields += [(key, None) for key in ("bid", "seq", "point") if key not in tick]
        return dict(dice.sample(fields, len(fields)))

    spelled = list(map(spell, sent))
    payloads = [json.dumps(each, ensure_ascii=escaped, indent=indent).encode() for each in (spelled, *spelled)]
    assert read(*payloads) == (sent + sent, [])


@settings(max_examples=1000)
@given(st.from_regex(r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,25})?([eE][+-]?[0-9]{1,3})?", fullmatch=True))
def test_a_number_becomes_the_nearest_float(text):
    found, rejects = read(b'{"symbol":"A","price":%s,"bid":"%s"}' % (text.encode(), text.encode()))
    if math.isinf(float(text)):
        assert [reject.reason for reject in rejects] == ["price is NaN or infinite"]
    else:
        assert found[0]["price"].hex() == found[0]["bid"].hex() == float(text).hex()


@pytest.mark.parametrize(
    ("time", "expected"),
    [
        (b"1799168915", 1799168915_000000000),
        (b"1799168915017", 1799168915_017000000),
        (b"1799168915017123", 1799168915_017123000),
        (b"1799168915017123456", 1799168915_017123456),
        (b'"1799168915017123456"', 1799168915_017123456),
        (b"1799168915.0171237", 1799168915_017124000),
        (b"1799168915017.1234", 1799168915_017123000),
        (b"1.799168915e9", 1799168915_000000000),
        (b'"1799168915.017123456"', 1799168915_017123456),
        (b"100000000000", 100000000_000000000),
        (b"0", 0),
        (b"-86400", -86400_000000000),
        (b"null", NOW),
        (b'"2027-01-05T17:08:35.017123456Z"', 1799168915_017123456),
        (b'"2027-01-05 22:38:35,5+05:30"', 1799168915_500000000),
        (b'"20270105T120835-0500"', 1799168915_000000000),
        (b'"2027-01-05T18:08+01"', 1799168880_000000000),
    ],
)
def test_each_spelling_of_a_time(time, expected):
    assert read(b'{"symbol":"A","price":1,"time":%s}' % time)[0][0]["time"] == expected


@given(st.datetimes(datetime(1801, 1, 1), datetime(2027, 1, 1)), st.integers(-1439, 1439))  # noqa: DTZ001
def test_iso_times_agree_with_the_standard_library(naive, offset):
    time = naive.replace(tzinfo=timezone(timedelta(minutes=offset)))
    expected = (time - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(microseconds=1) * 1000
    assert read(GOOD | {"time": time.isoformat()})[0][0]["time"] == expected


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"symbol": None}, "symbol is missing"),
        ({"symbol": ""}, "symbol is missing"),
        ({"symbol": 7}, "symbol must be text"),
        ({"symbol": "é" * 65}, "longer than 128 bytes"),
        ({"symbol": "a\0b"}, "NUL"),
        ({"symbol": "\ud800"}, "not valid UTF-8"),
        ({"point": "p" * 65}, "point is longer"),
        ({"price": None, "size": 3}, "needs a price or a side"),
        ({"price": None, "bid_size": 3}, "needs a price or a side"),
        ({"price": math.nan}, "price is NaN"),
        ({"ask": -math.inf}, "ask is NaN or infinite"),
        ({"price": "1,5"}, "price is not a number"),
        ({"price": ""}, "price is not a number"),
        ({"price": True}, "price is not a number"),
        ({"size": -1}, "size is negative"),
        ({"side": "B"}, "side is neither"),
        ({"seq": 1.5}, "seq is not"),
        ({"seq": 2**63}, "seq is not"),
        ({"seq": "a-1"}, "seq is not"),
        ({"time": "2027-01-05T10:00:00"}, "no offset"),
        ({"time": "2027-02-30T10:00:00Z"}, "neither an epoch"),
        ({"time": [1]}, "neither an epoch"),
        ({"time": NOW + 2 * 86400 * 10**9}, "more than a day ahead"),
        ({"time": 99_999_999_999}, "more than a day ahead"),
        ({"time": "1700-01-01T00:00Z"}, "before the year 1800"),
    ],
)
def test_a_bad_tick_is_a_reject_with_its_bytes_and_spares_its_neighbours(change, reason):
    bad = json.dumps(GOOD | change).encode()
    found, [reject] = read(b"[%s, %s ,%s]" % (orjson.dumps(GOOD), bad, orjson.dumps(GOOD)))
    assert (found, reject.body, reject.source) == ([GOOD, GOOD], bad, "x")
    assert reason in reject.reason


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (b"", "neither one JSON object"),
        (b'[{"symbol":"A","price":1},', "neither one JSON object"),
        (b'{"symbol":"A","price":1}\n{"symbol":"A","price":1}', "neither one JSON object"),
        (b'{"symbol":"A","price":1,}', "neither one JSON object"),
        (b'{"symbol":"A","price":1,"x":"', "neither one JSON object"),
        (b"12", "must be a JSON object"),
        (b'{"symbol":"A","price":1,"x":' + b"[" * 100_000, "nests deeper"),
        (b" " * (MESSAGE_BYTES_MAX + 1), "larger than 8 MB"),
        (b"[" + b"1," * MESSAGE_TICKS_MAX + b"1]", "more than 250,000 ticks"),
    ],
    ids=range(9),
)
def test_an_unreadable_message_is_one_reject(payload, reason):
    found, [reject] = read(GOOD, payload, GOOD)
    assert found == [GOOD, GOOD]
    assert reason in reject.reason
    assert payload.startswith(reject.body)


@settings(max_examples=1000)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 120),
            st.integers(0, 3),
            st.binary(max_size=3) | st.sampled_from([*map(str.encode, '"\\{}[],:')]),
        ),
        max_size=3,
    )
)
def test_damage_never_reaches_a_neighbour_and_sound_json_is_never_called_unreadable(edits):
    payload = rb'[{"symbol":"a\u00e9\n","price":1.5e2,"x":{"y":[true,null,"]"]},'
    payload += b'"time":"2027-01-05T10:00:00Z"},{"symbol":"B","bid":"2"}]'
    for at, cut, inserted in edits:
        payload = payload[:at] + inserted + payload[at + cut :]
    found, rejects = read(GOOD, payload, GOOD)
    assert found[0] == found[-1] == GOOD
    try:
        parsed = orjson.loads(payload)
    except orjson.JSONDecodeError:
        return
    assert len(found) - 2 + len(rejects) == (len(parsed) if isinstance(parsed, list) else 1)
    assert not any("neither one JSON" in reject.reason for reject in rejects)


@pytest.mark.parametrize("subject", [b"ticks.a:b", b"ticks.\xff\xfe", b"ticks." + b"s" * 65])
def test_a_bad_source_is_refused(subject):
    found, [reject] = read(GOOD, subject=subject)
    assert (found, reject.reason[:25]) == ([], "the source in the subject")


def test_series_points_and_sources_past_their_limits_are_refused_and_known_ones_go_on():
    small = Reader(make_engine(series_max=2))
    found, [reject] = small([GOOD | {"symbol": symbol} for symbol in "ABCA"])
    assert ([tick["symbol"] for tick in found], "series_max" in reject.reason) == (["A", "B", "A"], True)
    found, [reject] = read([GOOD | {"point": str(point)} for point in range(POINTS_MAX + 1)], subject="ticks.curves")
    assert (len(found), "2,000 points" in reject.reason) == (POINTS_MAX, True)
    many = Reader()
    reasons = [reject.reason for n in range(SOURCES_MAX + 1) for reject in many(GOOD, subject=f"ticks.s{n}.A")[1]]
    assert reasons == ["there are already 1,000 sources, which is the limit"]


def test_arrival_stamps_rise_even_when_the_clock_falls():
    reader = Reader()
    stamps = [stamp for now in (NOW, NOW, NOW - 5) for stamp in reader.ticks([GOOD, GOOD], now)[0]["arrival"]]
    assert stamps == list(range(NOW, NOW + 6))
