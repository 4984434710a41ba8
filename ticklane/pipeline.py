"""Wires the feeds, the engine and the store together, and owns their threads."""

import asyncio
import functools
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any

import uvloop

from feeds.decoder import Decoder
from feeds.durable import Durable
from feeds.kafka import KafkaSource
from feeds.link import Broker
from feeds.pacer import Pacer
from feeds.receiver import Receiver
from lanes.engine import Engine
from lanes.plans import Plan
from lanes.stamps import Stamps
from lanes.units import SECOND
from live.subjects import Subjects
from store.database import Database
from store.errors import StoreAwayError, StoreRefusedError
from store.intake import Storing
from store.keeper import Keeper
from store.leases import StoreLeases
from store.ledger import Identity
from store.porter import Porter
from store.retention import Retention
from store.spill import Spill
from store.spiller import Spiller
from store.transactions import StoreSink
from store.writer import Writer
from ticklane import checkpoint, decoding
from ticklane.rules_of_access import Following
from ticklane.settings import Settings

log = logging.getLogger("ticklane")

# At a stop, the store gets this long to take the backlog. What is left is spilled for the next run.
_DRAIN_S = 20


class Pipeline:
    """Driven by the main thread. `on_failure` hears, on any thread, of a thread that has died."""

    def __init__(
        self, settings: Settings, broker: Broker, store_url: str, on_failure: Callable[[BaseException], None]
    ) -> None:
        self._folder = settings.folder
        self._on_failure = on_failure
        earlier = checkpoint.load(settings.folder)
        self.settings = settings
        self.who = Identity(settings.name, max(time.time_ns(), earlier.epoch + 1 if earlier else 0))
        self.engine = engine = Engine(
            settings.policy(),
            lanes=settings.lanes,
            ring_ticks=settings.ring_ticks,
            series_max=settings.series_max,
            window_bytes=settings.window_bytes,
        )
        self.database = database = Database(store_url, self.who, engine, ticks_url=settings.ticks_store)
        assert database.fleet
        self.fleet = fleet = database.fleet
        fleet.is_decided.clear()
        self.spill = spill = Spill(settings.folder / "spill", engine, limit_bytes=settings.spill_limit_bytes)
        self.sinks = [
            StoreSink(database, engine, lane.number, spilled_ns=spill.recovered_until_ns) for lane in engine.lanes
        ]
        self.writers = [Writer(engine, lane, self.sinks[lane.number], spill, time.time_ns) for lane in engine.lanes]
        self._spillers = [Spiller(engine, lane, spill, self.writers[lane.number].is_stalled) for lane in engine.lanes]
        on_edit = decoding.follow_map(settings.folder, engine.table)
        self.keeper = Keeper(database, engine, self.safe_ns, on_edit)
        self.following = Following(settings.folder, engine)
        self.porter = Porter(database, engine, self.following.take)
        self.retention = Retention(database, engine.table, lambda: spill.oldest_arrival)
        # A crash may leave the checkpoint up to a second behind the last stamp.
        self.stamps = Stamps(earlier.arrival_ns + SECOND * (not earlier.stopped) if earlier else 0)
        self.decoder = Decoder(engine.table, self.stamps, decoding.formats_of(settings))
        self.subjects = Subjects(engine, self.stamps)
        self.storing = Storing(
            engine=engine,
            database=database,
            writers=self.writers,
            stamps=self.stamps,
            new_rereader=lambda: decoding.rereader(engine.table, self.stamps, self.decoder.formats),
            on_edit=on_edit,
            forget=lambda *span: self.forget(*span).result(_DRAIN_S),
            is_behind=self._is_behind,
        )
        self.receiver = Receiver(broker, engine, self.decoder, self.subjects)
        self.durable = Durable(
            broker,
            engine,
            self.decoder,
            self.subjects,
            limit_bytes=settings.durable_limit_bytes,
            resumed=lambda: fleet.resumed if database.start and fleet.is_decided.is_set() else None,
            progress=lambda: fleet.progress,
        )
        self._pacers = {name: Pacer(engine, self.subjects) for name, source in settings.sources.items() if source.kafka}
        self.kafka = {
            name: KafkaSource(name, source.kafka, engine, self.decoder, self._pacers[name], StoreLeases(database))
            for name, source in settings.sources.items()
            if source.kafka
        }
        if earlier:
            self.receiver.outage = earlier.unsafe_since, "downtime" if earlier.stopped else "crash"
            for gap in earlier.gaps:
                engine.notes.add_gap(gap, exact=True)
            for reject in earlier.rejects:
                engine.notes.add_rejects(reject.source, [reject], reject.ticks, reject.arrival)
        # The newest run whose end this folder accounts for. The store may know of a later one, on another folder.
        self.earlier_epoch = self._accounted_epoch = earlier.epoch if earlier else 0
        self._stop = threading.Event()
        self._checkpointing = threading.Lock()
        spill.before_loss = lambda: self._checkpoint(stopped=False, with_rejects=False)
        self._threads: list[threading.Thread] = []
        self._feed_loop = uvloop.new_event_loop()
        self._feeds_end = asyncio.Event()
        self._receive_thread: threading.Thread | None = None
        fleet.on_change = lambda: self._feed_loop.call_soon_threadsafe(self.durable.notice)

    def start_store(self) -> None:
        self._spawn("keeper", functools.partial(self.keeper.run, self._stop))
        self._spawn("porter", functools.partial(self.porter.run, self._stop))

    def start_flow(self) -> None:
        for number, (writer, spiller) in enumerate(zip(self.writers, self._spillers, strict=True)):
            self._spawn(f"writer {number}", functools.partial(writer.run, self._stop))
            self._spawn(f"spiller {number}", functools.partial(spiller.run, self._stop, time.time_ns))
        self._spawn("retention", functools.partial(self.retention.run, self._stop))
        self._spawn("checkpoint", self._keep_checkpoint)
        self._receive_thread = self._spawn("receive", lambda: self._feed_loop.run_until_complete(self._feed()))

    def review(self) -> None:
        """Do what is due once a second."""
        self.database.cut_silent()
        self.engine.review(time.time_ns())
        if self._feed_loop.is_running():
            self._feed_loop.call_soon_threadsafe(self.receiver.note_outage)

    async def replan(self, plan: Plan | None) -> None:
        """Have the receive thread follow a plan."""
        if self._receive_thread:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self.receiver.replan(plan), self._feed_loop))
        else:
            await self.receiver.replan(plan)

    def forget(self, head: int, from_ns: int, to_ns: int) -> Future[None]:
        """Have the receive thread clear a span that has been deleted."""

        async def forget() -> None:
            self.engine.forget(head, from_ns, to_ns)

        return asyncio.run_coroutine_threadsafe(forget(), self._feed_loop)

    def stop_taking(self) -> None:
        self._on_feed_loop(self._drain_feeds())

    def stop(self, *, fenced: bool) -> bool:
        """Write what is held. Tell whether every tick is stored or spilled."""
        deadline = time.monotonic() + _DRAIN_S
        while not fenced and time.monotonic() < deadline and self._is_writing():
            time.sleep(0.01)
        self._feed_loop.call_soon_threadsafe(self._feeds_end.set)
        self._end_threads()
        if fenced:
            # The other daemon has these ticks too, or has recorded their gap.
            return False
        safe = self._spill_all()
        self.spill.sync()
        try:
            cutter = threading.Timer(5, self.keeper.session.cut)
            cutter.start()
            self.keeper.save(stopped=safe)
        except StoreAwayError, StoreRefusedError:
            log.warning(
                "The store is away. %d ticks wait in %s", self.engine.counts()["pending"], self._folder / "spill"
            )
        finally:
            cutter.cancel()
        self._checkpoint(stopped=safe, with_rejects=True)
        return safe

    def behind_from_ns(self, source: str, now_ns: int) -> int | None:
        """Give the time from which the durable tier has yet to store a source's ticks."""
        found = self.durable.behind_from_ns(now_ns), source in self.kafka and self.kafka[source].behind_from_ns(now_ns)
        return min(filter(None, found), default=None)

    def _is_behind(self) -> bool:
        has_spilled = any(lane.spilled_ticks for lane in self.engine.lanes)
        return (
            has_spilled or not self._feed_loop.is_running() or self.durable.behind_from_ns(time.time_ns()) is not None
        )

    def _spawn(self, name: str, work: Callable[[], object]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self._on_failure(error)

        thread = threading.Thread(target=run, name=name, daemon=True)
        self._threads.append(thread)
        thread.start()
        return thread

    async def _feed(self) -> None:
        def fail(_: object, context: dict[str, Any]) -> None:
            # Only a failed callback of ours matters; nats-py leaves errors in the tasks of a closed link.
            if "handle" in context:
                self._on_failure(context["exception"])

        self._feed_loop.set_exception_handler(fail)
        async with asyncio.TaskGroup() as tasks:
            feeds = [tasks.create_task(feed) for feed in (self.receiver.run(), self.durable.run())]
            feeds += [tasks.create_task(source.run()) for source in self.kafka.values()]
            await self._feeds_end.wait()
            await self.receiver.finish(self.subjects.flush)
            for feed in feeds:
                feed.cancel()

    async def _drain_feeds(self) -> None:
        self.durable.pause()
        for pacer in self._pacers.values():
            pacer.is_paused = True
        await self.receiver.drain()

    def _on_feed_loop(self, work: Coroutine[Any, Any, None]) -> None:
        done = asyncio.run_coroutine_threadsafe(work, self._feed_loop)
        while not done.done() and self._receive_thread and self._receive_thread.is_alive():
            time.sleep(0.005)

    def _is_writing(self) -> bool:
        self.database.cut_silent()
        alive = {thread.name for thread in self._threads if thread.is_alive()}
        return any(
            not writer.is_done and f"writer {number}" in alive and self.sinks[number].session.problem is None
            for number, writer in enumerate(self.writers)
        )

    def _end_threads(self) -> None:
        assert self._receive_thread
        self._receive_thread.join(5)
        self._stop.set()
        self.fleet.is_decided.set()
        self.retention.due.set()
        for lane in self.engine.lanes:
            lane.has_work.set()
            lane.crowded.set()
        for thread in self._threads:
            thread.join(0.2)
            while thread.is_alive() and thread is not self._receive_thread:
                for session in self.database.sessions:
                    session.cut()
                thread.join(0.2)
        self.keeper.session.close()

    def _spill_all(self) -> bool:
        safe = True
        for lane, writer, spiller in zip(self.engine.lanes, self.writers, self._spillers, strict=True):
            # A batch in doubt gets a file of its own, which the next run checks against the ledger.
            if (ticks := writer.unwritten()) is not None and spiller.write(ticks, alone=True):
                lane.release("writer")
            while spiller.step(time.time_ns(), everything=True):
                pass
            safe &= not lane.holds_ticks
        return safe

    def _unsafe_since(self) -> dict[str | None, int]:
        outage = self.receiver.outage
        since = self.engine.unsafe_since(time.time_ns())
        since[None] = min(since[None], self.receiver.heard_until_ns - self.engine.table.policy.max_age_ns)
        for source, from_ns in outage[0].items() if outage else ():
            since[source] = min(from_ns, since.get(source, from_ns))
        return since

    def safe_ns(self) -> int:
        """Give the store's heartbeat. It assumes the worst: that the data folder is lost with the process."""
        last = self.database.start.previous if self.database.start else None
        until_ns = min(*self._unsafe_since().values(), self.spill.oldest_time_ns)
        if last and self._accounted_epoch != self.who.epoch and last.epoch > self._accounted_epoch:
            if not self.receiver.first_subscribed_ns:
                return min(until_ns, last.safe_ns)
            reason = "downtime" if last.stopped else "crash"
            self.engine.record_outage({None: last.safe_ns}, self.receiver.first_subscribed_ns, reason)
        self._accounted_epoch = self.who.epoch
        return until_ns

    def _keep_checkpoint(self) -> None:
        while True:
            self._checkpoint(stopped=False, with_rejects=False)
            if self._stop.wait(1):
                return

    def _checkpoint(self, *, stopped: bool, with_rejects: bool) -> None:
        with self._checkpointing:
            self._save_checkpoint(stopped=stopped, with_rejects=with_rejects)

    def _save_checkpoint(self, *, stopped: bool, with_rejects: bool) -> None:
        notes, since = self.engine.notes, self._unsafe_since()
        if not with_rejects and (waiting := notes.rejects()):
            since[None] = min(since[None], waiting[0].arrival)
        self.spill.sync()
        checkpoint.Checkpoint(
            epoch=self._accounted_epoch, arrival_ns=self.stamps.last_ns, stopped=stopped, unsafe_since=since,
            gaps=notes.gaps(), rejects=notes.rejects() if with_rejects else [],
        ).save(self._folder)  # fmt: skip
