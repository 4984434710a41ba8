import pytest
from hypothesis import given
from hypothesis import strategies as st

from store import spill_file
from store.errors import StoreRefusedError
from store.spill import Spill
from tests.rig import ROOT
from tests.support import NOW, Reader, as_dicts, make_engine, ticks

FRAMES = [[{"symbol": "A", "time": NOW + 10 * frame + i, "price": 1.0} for i in range(5)] for frame in range(3)]


def spill_frames(folder, frames):
    engine = make_engine()
    reader, spill = Reader(engine), Spill(folder, engine, limit_bytes=10**9)
    for frame in frames:
        spill.append(engine.lanes[0], reader.ticks(frame)[0])
    return next(folder.iterdir())


def recover(folder, lanes=1):
    engine = make_engine(lanes=lanes)
    spill = Spill(folder, engine, limit_bytes=10**9)
    found = [tick for lane in engine.lanes if (taken := spill.take(lane)) for tick in as_dicts(engine.table, taken[1])]
    return found, engine


@given(st.lists(st.lists(ticks(), min_size=1, max_size=4), min_size=1, max_size=3))
def test_another_process_with_other_lanes_reads_the_same_ticks(tmp_path_factory, frames):
    folder = tmp_path_factory.mktemp("spill")
    spill_frames(folder, frames)
    assert recover(folder, lanes=3)[0] == [tick for frame in frames for tick in frame]


def test_a_tail_torn_anywhere_costs_only_the_last_frame_and_leaves_a_gap(tmp_path):
    path = spill_frames(tmp_path, FRAMES)
    whole = path.read_bytes()
    for size in range(len(whole) * 2 // 3 + 1, len(whole), 23):
        path.write_bytes(whole[:size])
        found, engine = recover(tmp_path)
        assert found == FRAMES[0] + FRAMES[1]
        assert [gap.reason for gap in engine.notes.gaps()] == ["spill_damaged"]


@pytest.mark.parametrize(("place", "count"), [(12, None), (200, 5)])
def test_a_damaged_frame_spares_those_after_it(tmp_path, place, count):
    path = spill_frames(tmp_path, FRAMES)
    data = bytearray(path.read_bytes())
    data[len(data) // 3 + place] ^= 1
    path.write_bytes(data)
    found, engine = recover(tmp_path)
    [gap] = engine.notes.gaps()
    assert (found, gap.count) == (FRAMES[0] + FRAMES[2], count)
    assert gap.from_ns <= FRAMES[1][0]["time"] < FRAMES[1][-1]["time"] < gap.to_ns
    assert engine.counts()["pending"] == 10


def test_a_file_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / "1-0-1.spill2").write_bytes(b"")
    with pytest.raises(StoreRefusedError, match="newer ticklane"):
        recover(tmp_path)


def test_a_file_of_format_1_still_opens():
    data = (ROOT / "tests/fixtures/format1.spill1").read_bytes()
    engine = make_engine()
    assert [tick for frame in spill_file.decode(data, engine.table) for tick in as_dicts(engine.table, frame)] == [
        {
            "symbol": "EUR/USD",
            "time": NOW + 1,
            "price": 1.5,
            "size": 2.0,
            "side": "sell",
            "seq": -7,
            "total_volume": 9.0,
        },
        {"symbol": "é", "point": "5Y", "time": NOW, "bid": 1.0, "ask": 2.0, "bid_size": 3.0, "ask_size": 4.0},
    ]
