"""Compiles or loads every kernel before the first tick, by sending a few through a throwaway engine."""

import time

import numpy as np
import pyarrow as pa

from feeds.decoder import Decoder
from feeds.passing import Sieve
from feeds.scanner import Scanner, pack
from feeds.times import parse_time
from lanes.bars import roll, to_bars
from lanes.candle import fold, fold_into_last
from lanes.duplicates import Written, firsts
from lanes.engine import Engine
from lanes.grid import Grid, Interval, minute_of
from lanes.headers import FORMAT
from lanes.newest import NEWEST, newest_of
from lanes.plans import Assignment
from lanes.tables import arrow_bytes
from lanes.tick import Ticks
from live.copies import Copier
from live.frames import Framer
from live.history import with_quotes
from live.plant import pick
from store.arrays import array, copy_rows, unpack
from store.copy import Encoder
from ticklane.settings import parse

_POLICY = '[class.each]\nmatch = ["*:a"]\ninterval = "0s"\n[source.x]\ncontiguous_seq = true'


def warm_up() -> None:
    engine, now_ns = (
        Engine(parse(_POLICY).policy(), lanes=1, ring_ticks=16, series_max=16, window_bytes=0),
        time.time_ns(),
    )
    table = pa.table({"symbol": ["b"], "price": [1.0], "seq": [1], "side": ["buy"]})
    scanner, decoder, framer = Scanner(1), Decoder(engine.table), Framer(engine.table)
    payloads = b'{"symbol":"a","price":1,"seq":1}', arrow_bytes(table)
    scanner.feed(b"".join(b"MSG ticks.x 1 %d\r\n%s\r\n" % (len(payload), payload) for payload in payloads))
    scanned = scanner.next()
    assert scanned
    for first in range(len(payloads)):
        decoded = decoder.decode(scanned.data, scanned.messages, np.full(len(payloads), now_ns), first, now_ns)
        ticks, singles = engine.admit(decoded.ticks, decoded.places, now_ns, congested=False)
        messages = singles or engine.conflator.collect(now_ns)
        assert messages
        [frames] = framer.frames(messages, 1 << 20, now_ns, np.zeros(1, np.int64))
        list(Copier(engine.table, engine.access).copy(frames))
        engine.enqueue(ticks, now_ns)
    _warm_formats(decoder, now_ns)
    engine.table.remap({"x": {"c": "a"}})
    engine.conflator.next_due_ns()
    engine.conflator.forget(np.zeros(1, np.int64), 0, 0)
    Sieve([Assignment("a")], "b").wanted(scanned.data, scanned.messages)
    engine.unsafe_since(now_ns)
    Written(16).suspects(ticks, now_ns)
    firsts(ticks, ticks)
    Encoder(engine.table, 16).encode(ticks)
    _warm_candles(engine, ticks, now_ns)


def _warm_formats(decoder: Decoder, now_ns: int) -> None:
    heads = [f"\n{FORMAT}: {name}\r\n".encode() for name in ("ticks", "binance", "fix")]
    data, messages = pack([b"ticks.x"], [b"?"] * len(heads), heads)
    decoder.decode(data, messages, np.full(len(heads), now_ns), 0, now_ns)


def _warm_candles(engine: Engine, ticks: Ticks, now_ns: int) -> None:
    candles, states, rows = fold(ticks, minute_of)
    engine.minutes.recall(candles, now_ns)
    engine.minutes.keep(
        candles, engine.minutes.sort_out(ticks, rows, candles, candles["start"].copy(), now_ns, engine.table)[0], states
    )
    roll(to_bars(candles, 0), Grid(engine.table.policy.default.session, Interval(1, "m")).starts(candles["start"]))
    copy_rows([ticks["time"]], [""], np.zeros(len(ticks), np.int64))
    unpack(array(ticks["time"]))
    engine.window.read(0, now_ns)
    newest_of(ticks)
    with_quotes(ticks.copy(), np.zeros(len(ticks), np.int64), np.zeros(1, NEWEST))
    pick(ticks, engine.table.slots, np.zeros(1, np.bool_), ticks.copy())
    fold_into_last(ticks, candles, states, 0, 0)
    parse_time("0")
