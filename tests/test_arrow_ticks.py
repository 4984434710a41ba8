from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feeds.rows import FIELDS
from tests.support import NOW, Reader, ticks

read = Reader()
GOOD = {"symbol": "A", "time": NOW, "price": 1.0}


def stream(table, compression=None, rows=None):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=rows)
    return bytes(sink.getvalue())


@given(st.lists(ticks(), min_size=1, max_size=6), st.sampled_from([None, "lz4", "zstd"]), st.integers(1, 6), st.data())
def test_arrow_gives_the_same_ticks_as_json(sent, compression, rows, data):
    columns = {name: pa.array([tick.get(name) for tick in sent]) for name in FIELDS}
    for name in ("symbol", "point", "side"):
        text = columns[name].cast(pa.string())
        columns[name] = data.draw(st.sampled_from([text, text.dictionary_encode(), text.cast(pa.string_view())]))
    table = pa.table(columns | {"unknown": [[1]] * len(sent)})
    assert read(GOOD, stream(table, compression, rows), GOOD) == ([GOOD, *sent, GOOD], [])


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("time", pa.array([1799168915], pa.timestamp("s", "Asia/Tokyo")), 1799168915 * 10**9),
        ("time", pa.array([1799168915017]), 1799168915017 * 10**6),
        ("time", pa.array([1799168915], pa.uint32()), 1799168915 * 10**9),
        ("time", pa.array([1799168915.0171237]), 1799168915017124000),
        ("time", pa.array(["2027-01-05T17:08:35Z"]), 1799168915 * 10**9),
        ("price", pa.array([Decimal("0.00000001")]), 1e-8),
        ("price", pa.array(["97012.5"]), 97012.5),
        ("price", pa.array([0.5], pa.float32()), 0.5),
        ("size", pa.array([7], pa.uint8()), 7.0),
        ("seq", pa.array([12.0]), 12),
        ("seq", pa.array([2**63 - 1], pa.uint64()), 2**63 - 1),
    ],
)
def test_each_type_of_column(name, column, expected):
    assert read(stream(pa.table({k: [v] for k, v in GOOD.items()} | {name: column})))[0] == [GOOD | {name: expected}]


def test_a_bad_row_spares_the_others():
    table = pa.table(
        {
            "symbol": ["A", "A", None, "A"],
            "time": pa.array([NOW] * 4, pa.timestamp("ns", "Not/AZone")),
            "price": [1.0, float("nan"), 1.0, 1.0],
        }
    )
    found, rejects = read(stream(table))
    assert found == [GOOD, GOOD]
    assert [reject.reason for reject in rejects] == ["price is NaN or infinite", "symbol is missing or empty"]
    assert b'"price":"nan"' in rejects[0].body


@pytest.mark.parametrize(
    ("columns", "reason"),
    [
        ({"price": [1.0]}, "no symbol column"),
        ({"symbol": [1], "price": [1.0]}, "symbol must be text"),
        ({"symbol": ["A"], "price": [[1.0]]}, "price cannot have the type"),
        ({"symbol": ["A"], "price": [1.0], "time": pa.array([1], pa.timestamp("s"))}, "no time zone"),
        ({"symbol": pa.repeat("A", 250_001)}, "more than 250,000 ticks"),
        ({"symbol": ["A"], "unknown": ["x" * 70_000_000]}, "inflates"),
        ({"symbol": pa.DictionaryArray.from_arrays([0] * 1000, ["x" * 100_000])}, "inflates"),
    ],
)
def test_a_bad_table_is_one_reject(columns, reason):
    payload = stream(pa.table(columns), "zstd")
    found, [reject] = read(payload, GOOD)
    assert (found, reject.body) == ([GOOD], payload)
    assert reason in reject.reason


@settings(max_examples=1500)
@given(st.lists(st.tuples(st.integers(4, 1100), st.integers(0, 255)), min_size=1, max_size=4), st.integers(0, 200))
def test_a_damaged_stream_harms_no_neighbour(edits, cut):
    table = pa.table(
        {"symbol": ["A", "BB"], "price": [1.0, None], "side": pa.array(["buy", "sell"]).dictionary_encode()}
    )
    payload = bytearray(stream(table))
    for at, byte in edits:
        payload[4 + at % (len(payload) - 4)] = byte
    found, _ = read(GOOD, bytes(payload[: len(payload) - cut * (cut < 50)]), GOOD)
    assert found[0] == found[-1] == GOOD
