from datetime import datetime
from zoneinfo import ZoneInfo

from lanes.notes import GAPS_MAX, Gap, Notes
from lanes.units import HOUR, MINUTE, SECOND
from tests.support import NOW, Reader, make_engine


def chicago(day, hour, minute=0):
    return int(datetime(2027, 1, day, hour, minute, tzinfo=ZoneInfo("America/Chicago")).timestamp()) * SECOND


def feed(config):
    engine = make_engine(config)
    reader = Reader(engine)

    def send(now, *ticks):
        engine.admit(*reader.ticks([{"symbol": "A", "price": 1} | tick for tick in ticks], now), now, congested=False)

    return engine, send


def gaps(engine):
    return [(gap.reason, gap.source, gap.symbol, gap.from_ns, gap.to_ns, gap.count) for gap in engine.notes.gaps()]


def test_a_source_is_silent_only_in_session_and_its_gap_ends_with_its_next_tick():
    engine, send = feed('[class.default]\ntimezone = "America/Chicago"\nsession = "17:00-16:00 Sun-Thu"')
    send(chicago(8, 15, 50), {})
    for now in (chicago(8, 15, 59), chicago(8, 18), chicago(9, 18), chicago(10, 17, 14)):
        engine.review(now)
        assert gaps(engine) == []
    engine.review(chicago(10, 17, 16))
    assert engine.sources.read(NOW)[0]["silent"]
    send(chicago(10, 17, 30), {})
    engine.review(chicago(10, 17, 31))
    assert gaps(engine) == [("silent", "x", None, chicago(10, 17) + 1, chicago(10, 17, 30), None)]
    assert not engine.sources.read(NOW)[0]["silent"]


def test_an_all_day_session_is_unbroken_at_midnight():
    engine, send = feed("")
    midnight = NOW - NOW % (24 * HOUR)
    send(midnight - 10 * MINUTE, {})
    engine.review(midnight + 6 * MINUTE)
    assert gaps(engine) == [("silent", "x", None, midnight - 10 * MINUTE + 1, midnight + 6 * MINUTE, None)]


def test_skipped_numbers_become_a_gap_unless_they_turn_up():
    engine, send = feed("[source.x]\ncontiguous_seq = true")
    send(NOW, *({"seq": seq, "time": NOW + seq} for seq in (1, 3, 2, 4, 9, 6)))
    send(NOW + 9 * SECOND, {"seq": 1}, {"seq": 2})
    engine.review(NOW + 11 * SECOND)
    assert gaps(engine) == [("skipped_seq", "x", "A", NOW + 4, NOW + 10, count) for count in (1, 2)]
    assert engine.sources.read(NOW)[0]["losses"] == {"skipped_seq": 3}


def test_a_source_whose_ticks_are_all_too_old_is_named_with_the_likely_cause(caplog):
    engine, send = feed("")
    send(NOW, *[{"time": NOW - 5 * HOUR}] * 5)
    engine.review(NOW + SECOND)
    assert "source x" in caplog.text
    assert "local time as UTC" in engine.sources.read(NOW)[0]["warning"]
    send(NOW + SECOND, {})
    engine.review(NOW + 2 * SECOND)
    assert engine.sources.read(NOW)[0]["warning"] is None


def test_a_lane_changes_state_with_hysteresis():
    engine = make_engine(ring_ticks=4)
    reader, [lane], states = Reader(engine), engine.lanes, []

    def review(seconds):
        lane.review(NOW + int(seconds * SECOND))
        states.append(lane.state)

    for seconds in (0, 1):
        engine.enqueue(reader.ticks({"symbol": "A", "price": 1}, NOW + seconds * SECOND)[0], NOW)
    review(0.9), review(1.1)
    lane.ring.take(1)
    review(1.5), review(1.2)
    engine.enqueue(reader.ticks([{"symbol": "A", "price": 1}] * 9)[0], NOW + 2 * SECOND)
    lane.ring.take(9)
    review(6), review(8)
    assert states == ["live", "catching_up", "catching_up", "live", "shedding", "live"]


def test_too_many_gaps_widen_into_one_and_lose_no_count():
    notes = Notes()
    for number in range(GAPS_MAX + 500):
        notes.add_gap(Gap(number * HOUR, number * HOUR + 1, "ring_full", "x", f"S{number}", 2))
    assert len(notes.gaps()) == GAPS_MAX + 1
    assert sum(gap.count for gap in notes.gaps()) == 2 * (GAPS_MAX + 500)
