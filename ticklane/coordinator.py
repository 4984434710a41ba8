"""An instance's part in its fleet: heartbeats and the plan, in NATS key-value. Ticks flow whatever happens here."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from compression import zstd

import msgspec
from msgspec.structs import replace
from nats.js import errors
from nats.js.kv import KeyValue

from feeds import stream
from feeds.link import LINK_ERRORS, Broker, Link, stay_linked
from lanes.notes import Gap
from lanes.plans import Beat, Hole, Plan
from lanes.tick import LATEST
from lanes.units import MS, SECOND
from ticklane.files import write_private
from ticklane.pipeline import Pipeline

log = logging.getLogger("ticklane")

BUCKET = "ticklane"
_BEAT_S, _HURRY_S, _ANSWER_S = 0.5, 0.02, 1
_DEAD_S = 5
# A subscription takes a moment to reach the other servers of a cluster.
_SPREAD_NS = SECOND // 4
_FLUSH_NS = 2 * SECOND
_FAULTS = (*LINK_ERRORS, TimeoutError, msgspec.DecodeError, zstd.ZstdError)


class Remembered(msgspec.Struct, frozen=True):
    """What the data folder keeps: the identity of the store, and its fleet's plan."""

    identity: str
    plan: Plan | None


def _pack(plan: Plan) -> bytes:
    return zstd.compress(msgspec.json.encode(plan))


async def _ignore(_: object) -> None:
    pass


class Coordinator:
    """Owned by the main thread's event loop, on a connection of its own."""

    def __init__(self, pipeline: Pipeline, broker: Broker) -> None:
        self.problem: str | None = "not connected yet"
        self.has_tried, self.in_fleet = asyncio.Event(), asyncio.Event()
        self.identity, self.beats = "", dict[str, Beat]()
        self.plan: Plan | None = None
        self._pipeline, self._broker, self._engine = pipeline, broker, pipeline.engine
        self._name, self._path = pipeline.who.instance, pipeline.settings.folder / "fleet.json"
        self._bucket: KeyValue | None = None
        self._wake, self._adopting, self._turning = asyncio.Event(), asyncio.Lock(), asyncio.Lock()
        # When each heartbeat last changed, and since when ours have all gone through.
        self._heard: dict[str, float] = {}
        self._steady_since = self._turned = time.monotonic()
        self._sound_since_ns: int | None = None
        self._applied_ns = self._acked = self._failures = 0
        self._taking_ns = time.time_ns()
        self._gaps: dict[int, list[Gap]] = {}

    async def run(self) -> None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            remembered = msgspec.json.decode(self._path.read_bytes(), type=Remembered)
            self.identity = remembered.identity
            await self._adopt(remembered.plan)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(stay_linked(self._broker, "fleet", _ignore, self._use, self._on_loss))
            while True:
                await self._follow_store()
                if self.plan and self._pipeline.receiver.has_other_subjects:
                    async with self._adopting:
                        await self._pipeline.replan(self.plan)
                await asyncio.sleep(0.1)

    def is_alive(self, name: str) -> bool:
        beat = self.beats.get(name)
        return (
            beat is not None
            and not (beat.is_stopped or beat.is_deaf)
            and time.monotonic() - self._heard[name] < _DEAD_S
        )

    async def change(self, edit: Callable[[Plan], Plan]) -> Plan:
        """Edit the plan, again if someone else gets in between. Raise ConnectionError if the bucket is away."""
        try:
            async with asyncio.timeout(5 * _ANSWER_S):
                while not (plan := await self._turn(edit)):
                    await asyncio.sleep(_HURRY_S)
        except _FAULTS as error:
            raise ConnectionError(self.problem or str(error) or "it did not answer in time") from None
        return plan

    async def leave(self, *, says_so: bool) -> None:
        """Take no more turns, and say that we have stopped, so that nobody waits for us."""
        with contextlib.suppress(*_FAULTS):
            await asyncio.wait_for(self._turning.acquire(), _ANSWER_S)
            if self._bucket and says_so:
                await self._bucket.put(
                    self._key(self._name), msgspec.json.encode(replace(self._beat(), is_stopped=True))
                )

    async def _follow_store(self) -> None:
        """The store has a copy of the plan, which also reaches us while the bucket is away."""
        own = self._pipeline.fleet
        if own.identity and own.identity != self.identity:
            self.identity, self.beats = own.identity, {}
            await self._adopt(None)
            self._wake.set()
        if own.identity and own.written:
            await self._adopt(own.written.plan)

    async def _adopt(self, plan: Plan | None) -> None:
        async with self._adopting:
            if plan and (not plan.version or plan == self.plan or (self.plan and plan.version < self.plan.version)):
                return
            # The writers hear first, so that they never judge a tick by an older plan than it was taken under.
            self._pipeline.fleet.heard = (self.identity, plan) if plan else None
            await self._pipeline.replan(plan)
            self.plan, self._applied_ns = plan, time.time_ns()
            if plan:
                self.in_fleet.set()
                self._record(plan.holes)
            with contextlib.suppress(OSError):
                await asyncio.to_thread(write_private, self._path, msgspec.json.encode(Remembered(self.identity, plan)))

    def _record(self, holes: list[Hole]) -> None:
        for hole in (hole for hole in holes if hole.taker == self._name and hole.made_ns not in self._gaps):
            to_ns = max(time.time_ns() + hole.lead_ns + _SPREAD_NS, hole.from_ns + 1)
            self._gaps[hole.made_ns] = [Gap(hole.from_ns, to_ns, "taken_over", *scope) for scope in hole.scope]
            for gap in self._gaps[hole.made_ns]:
                self._engine.notes.add_gap(gap, exact=True)

    def _on_loss(self, problem: str) -> None:
        self.problem, self._bucket, self._steady_since = problem, None, time.monotonic()
        self._failures += 1
        if self._failures > 1:
            # One failure may only be a request that was under way during a pause.
            self._engine.share.awake_ns = LATEST
        self._decide()

    def _decide(self) -> None:
        self.has_tried.set()
        if self.identity and self.identity == self._pipeline.fleet.identity:
            self._pipeline.fleet.is_decided.set()

    async def _use(self, link: Link) -> None:
        async def notice(_: object) -> None:
            self._wake.set()

        await link.subscribe_bulk(link.new_inbox())
        jetstream, is_listening = link.jetstream(timeout=_ANSWER_S), False
        while True:
            self._wake.clear()
            try:
                if self.plan and not is_listening:
                    is_listening = bool(await link.subscribe(f"$KV.{BUCKET}.*.plan", cb=notice))
                if not self._bucket and self.identity:
                    try:
                        self._bucket = await jetstream.key_value(BUCKET)
                    except errors.BucketNotFoundError:
                        self._bucket = await jetstream.create_key_value(
                            bucket=BUCKET, replicas=3 if self._broker.urls[2:] else stream.replicas(link), direct=False
                        )
                if (identity := self.identity) and self._bucket and not await self._turn(self._step):
                    continue
                if identity == self.identity and (self._bucket or not identity):
                    self._decide()
            except _FAULTS as error:
                self._on_loss(
                    f"the key-value bucket does not answer ({getattr(error, 'description', None) or error!r})"
                )
            is_hurried = not self.problem and self.plan and (self.plan.coming or self.plan.is_closing)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), _HURRY_S if is_hurried else _BEAT_S if self.plan else 1)

    def _key(self, name: str) -> str:
        return f"{self.identity}.beat.{name}"

    async def _turn(self, edit: Callable[[Plan], Plan]) -> Plan | None:
        """Follow the plan, beat, and make an edit. None means that the plan has changed meanwhile."""
        async with self._turning:
            if not (bucket := self._bucket):
                raise ConnectionError
            started, started_ns, revision, found = time.monotonic(), time.time_ns(), 0, None
            with contextlib.suppress(errors.KeyNotFoundError):
                entry = await bucket.get(f"{self.identity}.plan")
                revision, found = (
                    entry.revision or 0,
                    msgspec.json.decode(zstd.decompress(entry.value or b""), type=Plan),
                )
            # An instance that is behind takes a while to follow a plan, and must not seem dead meanwhile.
            adopting = asyncio.ensure_future(self._adopt(found) if found else asyncio.sleep(0))
            while not (await asyncio.wait([adopting], timeout=_BEAT_S))[0]:
                await bucket.put(self._key(self._name), msgspec.json.encode(self._beat()))
            await adopting
            await bucket.put(self._key(self._name), msgspec.json.encode(beat := self._beat()))
            self._hear(self._name, beat)
            plan = self.plan or found or self._alone()
            await asyncio.gather(*(self._listen(bucket, name) for name in plan.members if name != self._name))
            if time.monotonic() - self._turned > 2 * _ANSWER_S:
                self._steady_since = time.monotonic()
            self._turned, self.problem, self._engine.share.awake_ns = started, None, started_ns
            self._failures = 0
            if (edited := edit(plan)) != plan:
                is_lone = not plan.version and edited == self._alone()
                edited = replace(edited, version=0 if is_lone else plan.version + 1)
            if edited == found:
                return found
            try:
                await bucket.update(f"{self.identity}.plan", _pack(edited), revision)
            except errors.KeyWrongLastSequenceError:
                return None
            await self._adopt(edited)
            self._wake.set()
            return edited

    def _alone(self) -> Plan:
        return Plan.alone(self._name, len(self._engine.lanes), self._pipeline.who.epoch)

    async def _listen(self, bucket: KeyValue, name: str) -> None:
        with contextlib.suppress(errors.KeyNotFoundError):
            self._hear(name, msgspec.json.decode((await bucket.get(self._key(name))).value or b"", type=Beat))

    def _hear(self, name: str, beat: Beat) -> None:
        if beat != self.beats.get(name):
            age_s = 0 if name in self.beats else max(time.time_ns() - beat.time_ns, 0) / SECOND
            self.beats[name], self._heard[name] = beat, time.monotonic() - age_s

    def _beat(self) -> Beat:
        pipeline, engine, now_ns = self._pipeline, self._engine, time.time_ns()
        if is_taking := not pipeline.receiver.problem:
            self._taking_ns = now_ns
        is_sound = (
            is_taking and not pipeline.keeper.session.problem and all(lane.state == "live" for lane in engine.lanes)
        )
        self._sound_since_ns = (self._sound_since_ns or now_ns) if is_sound else None
        # Once an era is dropped, our crash would leave no gap for it, so its ticks have to be out of memory first.
        holds_older = any(lane.waited_ns(now_ns) > now_ns - self._applied_ns for lane in engine.lanes)
        if (plan := self.plan) and is_taking:
            is_flushing = plan.is_closing and holds_older and now_ns < self._applied_ns + _FLUSH_NS
            self._acked = self._acked if is_flushing else plan.version
        sources = engine.sources.read(now_ns)
        return Beat(
            time_ns=now_ns,
            sound_since_ns=self._sound_since_ns,
            version=self._acked,
            written=pipeline.fleet.version,
            is_deaf=now_ns - self._taking_ns > _DEAD_S * SECOND,
            safe_ns=pipeline.safe_ns(),
            lead_ns=int(max((one["skew_ms"] or 0 for one in sources if one["rate"]), default=0) * MS),
            rate=round(sum(one["rate"] for one in sources), 1),
            pending=engine.counts()["pending"],
            http=pipeline.settings.http,
        )

    def _step(self, plan: Plan) -> Plan:
        name, lanes, now_ns = self._name, len(self._engine.lanes), time.time_ns()
        was_ours = name in plan.members or plan.since_ns == self._pipeline.earlier_epoch
        if not plan.version and (was_ours or not self.is_alive(plan.wanted.catch_all)):
            return self._alone()
        if plan.members.get(name) != lanes:
            log.info("Joining the fleet of %s", ", ".join(plan.members))
            return plan.joined(name, lanes, self._pipeline.who.epoch)
        if plan.is_fenced(name):
            return plan.unfenced(name, max(now_ns, self._pipeline.stamps.last_ns + 1))
        unwritten = {gap.id for gap in self._engine.notes.gaps()}
        written = [made for made, gaps in self._gaps.items() if not unwritten & {gap.id for gap in gaps}]
        if any(hole.made_ns in written for hole in plan.holes):
            return replace(plan, holes=[hole for hole in plan.holes if hole.made_ns not in written])
        alive = {member: self.beats[member] for member in plan.members if self.is_alive(member)}
        if name not in alive:
            return plan
        if gone := [
            one for one in plan.drained if one not in alive and one not in plan.involved | plan.target.instances
        ]:
            return plan.without(gone[0])
        # Silence only counts while our own heartbeats get through.
        has_waited = time.monotonic() - self._steady_since > _DEAD_S
        for dead in sorted((plan.involved | plan.target.instances) - alive.keys()):
            last = self.beats.get(dead)
            able = [member for member in alive if not plan.is_fenced(member)]
            taker = min(
                able, key=lambda one: (one in plan.drained, not alive[one].sound_since_ns, alive[one].rate, one)
            )
            if taker == name and not self._pipeline.receiver.problem and (has_waited or (last and last.is_stopped)):
                log.warning("The instance %s is gone, so its share is taken over", dead)
                return plan.taken_over(dead, last, name, now_ns)
        return plan.advanced(alive, now_ns, self._engine.table.policy.max_age_ns)
