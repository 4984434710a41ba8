"""One lane, its spill and its writer, against a store that fails at every step that it can."""

import contextlib
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from lanes.duplicates import firsts
from lanes.tick import blank_ticks, join
from lanes.units import DAY, MS
from store.errors import StoreAwayError
from store.sink import Outcome
from store.spill import Spill
from store.spiller import Spiller
from store.writer import Writer
from tests.support import NOW, Reader, make_engine

POLICY = (
    '[class.quotes]\nmatch = ["x:Q"]\nbacklog = "drop"\nmax_age = "2s"\n[class.off]\nmatch = ["x:N"]\nstore = "none"'
)


class FaultySink:
    """Keeps ticks in a list. Each tick's size is its serial number, and a price of 13 is refused."""

    rows_max = 40

    def __init__(self):
        self.rows, self.ledger, self.fault, self.staged, self.committed = [], [], None, None, False

    def fail_at(self, step):
        if self.fault == step:
            raise StoreAwayError(step)

    def open(self):
        self.fail_at("open")
        return self.committed

    def resume(self, batch):
        self.fail_at("stage")
        return int(np.flatnonzero(np.isin(batch.positions, self.ledger)).max(initial=-1)) + 1

    def stage(self, batch, *, foreign):
        self.committed = False
        self.fail_at("stage")
        new, refused = firsts(blank_ticks(0), batch.ticks), batch.ticks["values"][:, 0] == 13
        self.staged = batch.ticks[new & ~refused], batch.end
        return Outcome(new & ~refused, [mock.Mock(source="x")] * int((new & refused).sum()))

    def commit(self):
        self.fail_at("commit")
        self.rows.append(self.staged[0])
        self.ledger.append(self.staged[1])
        self.committed = True
        self.fail_at("reply")

    def roll(self):
        return False

    def serials(self):
        return Counter(join([blank_ticks(0), *self.rows])["values"][:, 1].astype(int).tolist())


class LaneMachine(RuleBasedStateMachine):
    @initialize(limit_bytes=st.sampled_from([3_000, 10**6]))
    def start(self, limit_bytes):
        self.folder, self.limit_bytes = Path(tempfile.mkdtemp(dir="/dev/shm")), limit_bytes
        self.sink, self.now, self.sent, self.gaps = FaultySink(), NOW, {}, []
        self.boot()

    def boot(self):
        self.engine = make_engine(POLICY, ring_ticks=40, series_max=8)
        self.lane, self.reader = self.engine.lanes[0], Reader(self.engine)
        self.spill = Spill(self.folder, self.engine, limit_bytes=self.limit_bytes)
        self.writer = Writer(self.engine, self.lane, self.sink, self.spill, lambda: self.now)
        self.spiller = Spiller(self.engine, self.lane, self.spill, self.writer.is_stalled)

    @rule(
        symbol=st.sampled_from("AABQN"),
        count=st.integers(1, 50),
        price=st.sampled_from([1, 1, 13]),
        spread=st.booleans(),
    )
    def receive(self, symbol, count, price, spread):
        self.now += MS
        ticks = [
            {"symbol": symbol, "price": price, "size": len(self.sent) + i, "time": self.now - spread * i * DAY}
            for i in range(count)
        ]
        self.sent |= {tick["size"]: tick for tick in ticks}
        self.engine.enqueue(self.reader.ticks(ticks, self.now)[0], self.now)

    @rule(fault=st.sampled_from([None, None, "open", "stage", "commit", "reply"]))
    def write(self, fault):
        self.sink.fault = fault
        with contextlib.suppress(StoreAwayError):
            self.writer.step()

    @rule(wait_ms=st.sampled_from([0, 600, 6_000]), disk_is_full=st.booleans())
    def spill_some(self, wait_ms, disk_is_full):
        self.now += wait_ms * MS
        with (
            mock.patch.object(Path, "open", side_effect=OSError(28, "full"))
            if disk_is_full
            else contextlib.nullcontext()
        ):
            self.spiller.step(self.now)

    @rule()
    def restart(self):
        if (ticks := self.writer.unwritten()) is not None:
            self.spiller.write(ticks, alone=True)
        while self.spiller.step(self.now, everything=True):
            pass
        self.gaps += self.engine.notes.gaps()
        self.now += MS
        self.boot()

    @invariant()
    def the_status_sum_holds_and_pending_ticks_exist(self):
        counts, work = self.engine.counts(), self.writer._work
        in_files = self.lane.spilled_ticks - (work.file.ticks if work and work.file else 0)
        held = len(self.lane.ring) + len(self.lane._taken.get("parked", ())) + in_files
        assert counts["received"] == sum(counts.values()) - counts["received"]
        assert counts["pending"] == held + (len(work.batch.ticks) if work else 0)
        assert set(self.sink.serials().values()) <= {1}

    def teardown(self):
        if not hasattr(self, "sink"):
            return
        self.sink.fault = None
        while self.writer.step():
            pass
        shutil.rmtree(self.folder)
        assert self.engine.counts()["pending"] == 0
        stored, gaps = self.sink.serials(), self.gaps + self.engine.notes.gaps()
        assert set(stored.values()) <= {1}
        for serial, tick in self.sent.items():
            if serial not in stored and tick["symbol"] != "N" and tick["price"] != 13:
                assert any(gap.symbol == tick["symbol"] and gap.from_ns <= tick["time"] < gap.to_ns for gap in gaps)


TestLane = LaneMachine.TestCase
TestLane.settings = settings(max_examples=120, stateful_step_count=30)
