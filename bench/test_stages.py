"""Each hot stage alone, on one core."""

import time

import numpy as np
import pytest

from bench.ticks import records
from feeds.decoder import Decoder
from feeds.scanner import Scanner
from lanes.candle import fold
from lanes.conflation import Messages
from lanes.grid import minute_of
from lanes.newest import newest_of
from live.frames import Framer
from store.copy import Encoder
from tests.support import make_engine
from tools.tick_injector import Plan, frames

SLICE, BATCH = 2_500, 50_000


@pytest.fixture
def engine():
    return make_engine(lanes=2, ring_ticks=1 << 20, window_bytes=64 << 20)


def wire_bytes(**plan):
    numbers = np.arange(SLICE)
    data = frames(
        Plan(batch=SLICE, **plan), "ticks.race", numbers * 7 % 1_000, time.time_ns() // 1_000 + numbers, numbers
    )[0]
    return data.replace(b"PUB ticks.race ", b"MSG ticks.race 1 ")


def test_scan(benchmark):
    scanner, data, benchmark.extra_info["ticks"] = Scanner(1), wire_bytes(), SLICE
    assert len(benchmark(lambda: scanner.feed(data) or scanner.next()).messages) == SLICE


@pytest.mark.parametrize("encoding", ["json", "array", "arrow"])
def test_decode(benchmark, engine, encoding):
    scanner, decoder, now_ns, benchmark.extra_info["ticks"] = Scanner(1), Decoder(engine.table), time.time_ns(), SLICE
    scanner.feed(wire_bytes(encoding=encoding))
    data, messages, _ = scanner.next()
    assert len(benchmark(decoder.decode, data, messages, np.full(SLICE, now_ns), 0, now_ns).ticks) == SLICE


def test_duplicates_window_gate_and_conflation(benchmark, engine):
    ticks, origins, now_ns, benchmark.extra_info["ticks"] = (
        records(engine, SLICE),
        np.arange(SLICE),
        time.time_ns(),
        SLICE,
    )

    def admit():
        ticks["seq"] += SLICE
        return engine.admit(ticks, origins, now_ns, congested=False)[0]

    assert len(benchmark(admit)) == SLICE


def test_rings(benchmark, engine):
    ticks, benchmark.extra_info["ticks"] = records(engine, SLICE), SLICE
    assert (
        benchmark(lambda: engine.enqueue(ticks, 0) or sum(len(lane.ring.take(SLICE)) for lane in engine.lanes)) == SLICE
    )


def test_live_messages(benchmark, engine):
    rows, framer, benchmark.extra_info["ticks"] = newest_of(records(engine, BATCH)), Framer(engine.table), 1_000
    [made] = benchmark(lambda: list(framer.frames(Messages(rows, np.arange(1_000)), 1 << 20, 0, np.zeros(2, np.int64))))
    assert len(made.payloads) == 1_000


def test_copy_encoding(benchmark, engine):
    benchmark.extra_info["ticks"] = BATCH
    assert len(benchmark(Encoder(engine.table, BATCH).encode, records(engine, BATCH)).data) == 21 + 74 * BATCH


def test_candles(benchmark, engine):
    benchmark.extra_info["ticks"] = BATCH
    assert len(benchmark(fold, records(engine, BATCH), minute_of).states) == 1_000
