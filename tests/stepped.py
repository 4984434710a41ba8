"""One run of a daemon on a real store, with no threads: the test takes each step."""

import contextlib
import gc
import itertools
import json
import math
import time

import numpy as np

from feeds.times import parse_time
from live import asking
from live.encoding import to_json
from live.plant import Plant
from live.reads import Reads
from store import ledger
from store.archive import StoreArchive
from store.database import Database
from store.errors import StoreAwayError
from store.keeper import Keeper
from store.retention import Retention
from store.spill import Spill
from store.spiller import Spiller
from store.ticks import Removal
from store.transactions import StoreSink
from store.writer import Writer
from tests.rig import ticks_store
from tests.support import NOW, Reader, make_engine

_CLOSES = itertools.count()


class Stepped:
    def __init__(self, url, folder, config="", **sizes):
        self.url, self.engine = url, make_engine(config, ring_ticks=100_000, **sizes)
        engine, [lane] = self.engine, self.engine.lanes
        self.database = database = Database(
            url, ledger.Identity("main", time.time_ns()), engine, ticks_url=ticks_store(url)
        )
        self.reader, spill = Reader(engine), Spill(folder, engine, limit_bytes=10**9)
        self.sink = StoreSink(database, engine, 0, spilled_ns=0)
        self.writer = Writer(engine, lane, self.sink, spill, time.time_ns)
        self.spiller = Spiller(engine, lane, spill, lambda _: True)
        self.keeper = Keeper(database, engine, lambda: 0, engine.table.remap)
        self.retention = Retention(database, engine.table, lambda: 2**62)
        self.plant = Plant(
            engine=engine,
            store=StoreArchive(database, engine.table, time_limit_s=60),
            store_problem=lambda: None,
            floor_ns=lambda _: database.start.newest_ns,
            spilled=spill.spans,
            is_recovering=lambda: spill.has_recovered,
            read_time=parse_time,
        )
        self.reads = Reads(self.plant, dict, None)

    def receive(self, sent):
        now = time.time_ns()
        self.engine.enqueue(self.engine.admit(*self.reader.ticks(sent, now), now, congested=True)[0], now)

    def write(self, sent=None):
        """Store everything, and give the counts. Ticks that are passed in skip the receive thread's memory."""
        if sent:
            records = self.reader.ticks(sent)[0]
            self.engine.sources.observe(records)
            self.engine.enqueue(records, NOW)
        for _ in range(1000):
            with contextlib.suppress(StoreAwayError):
                if not self.writer.step():
                    return {fate: n for fate, n in self.engine.counts().items() if n and fate != "received"}
        raise AssertionError("the writer does not finish")

    def remove(self, head, from_ns, to_ns):
        return self.writer.errand(lambda sink: sink.stage_removal(Removal(np.array([head]), from_ns, to_ns)).count)

    def read(self, name, **parameters):
        self.plant.patience.deadline = math.inf
        asked = asking.convert({key.rstrip("_"): value for key, value in parameters.items()}, asking.READS[name])
        return json.loads(to_json(self.reads._reply(asked)))

    def close(self):
        for session in self.database.sessions:
            session.close()
        # A run holds tens of megabytes in reference cycles, and property tests make hundreds.
        if next(_CLOSES) % 10 == 0:
            gc.collect()
