"""What an admin can ask of a fleet: its state, and moves."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from lanes.balance import balance
from lanes.names import NAME, split_series
from lanes.plans import RULES_MAX, Plan
from live import asking
from live.asking import ReadError, bad
from live.peers import PeerAwayError
from live.reads import Reads
from ticklane.coordinator import Coordinator
from ticklane.peering import Peering
from ticklane.pipeline import Pipeline

_MOVE_S, _DRAIN_S, _MEASURE_S = 30, 600, 3


class Sharding:
    """Owned by the main thread's event loop."""

    def __init__(self, pipeline: Pipeline, coordinator: Coordinator, peering: Peering, reads: Reads) -> None:
        self._pipeline, self._coordinator, self._peering, self._reads = pipeline, coordinator, peering, reads
        peering.errands["rates"] = self._measure

    def describe(self) -> dict[str, Any]:
        coordinator, who = self._coordinator, self._pipeline.who
        plan, rows = coordinator.plan or Plan.alone(who.instance, 0, who.epoch), []
        for name in sorted(plan.members):
            beat, is_alive = coordinator.beats.get(name), coordinator.is_alive(name) or name == who.instance
            state = "live" if is_alive else "unknown" if coordinator.problem else "gone"
            is_moving = len({tuple(assignment.keys_of(name)) for assignment in (*plan.assignments, plan.target)}) > 1
            if is_alive and (is_moving or name in plan.drained or name in plan.stand_ins):
                state = "migrating" if is_moving else "drained" if name in plan.drained else "returning"
            figures = {key: getattr(beat, key) if beat and is_alive else None for key in ("rate", "pending", "http")}
            rows.append({"instance": name, "state": state, **figures, "share": plan.writing.keys_of(name)})
        return {"instances": rows}

    async def move(self, asked: asking.Move) -> dict[str, Any]:
        keys = await self._keys(asked.match)
        return await self._assign(lambda plan: self._giving(plan, keys, asked.instance)) | {"moved": keys}

    async def drain(self, asked: asking.Drain) -> dict[str, Any]:
        """Return once the instance holds nothing, so that it can be stopped with no gap."""
        name, coordinator = asked.instance, self._coordinator

        def edit(plan: Plan) -> Plan:
            if name not in plan.members:
                raise bad("instance", f"there is no {name}. There are: {', '.join(plan.members)}")
            if not (others := [one for one in self._able(plan) if one != name]):
                raise ReadError(409, "alone", f"No other instance could take the share of {name}. Start one first.")
            names = {name: min(others, key=lambda one: coordinator.beats[one].rate)}
            stand_ins = {gone: names.get(one, one) for gone, one in plan.stand_ins.items() if gone != name}
            wanted, drained = plan.wanted.renamed(names), sorted({*plan.drained, name})
            return replace(
                plan, wanted=wanted, stand_ins={k: v for k, v in stand_ins.items() if k != v}, drained=drained
            )

        def is_empty(plan: Plan) -> bool:
            beat = coordinator.beats.get(name)
            is_done = not beat or not coordinator.is_alive(name) or (beat.version == plan.version and not beat.pending)
            return name not in plan.involved and is_done

        await self._assign(edit)
        await self._until(is_empty, _DRAIN_S)
        return self.describe()

    async def balance(self, asked: asking.Balance) -> dict[str, Any]:
        if not (plan := self._coordinator.plan):
            return self.describe() | {"moves": []}
        try:
            found = await asyncio.gather(*(self._peering.request(one, "rates", None) for one in plan.writing.instances))
        except PeerAwayError:
            raise ReadError(
                503, "instance_away", "An instance does not answer. Try again once it is taken over."
            ) from None
        rates = {series: rate for own in found for series, rate in own.items()}
        moves = balance(
            plan.writing, rates, [one for one in self._able(plan) if one not in plan.stand_ins] or [self._peering.name]
        )

        def edit(plan: Plan) -> Plan:
            for instance in {move.to for move in moves}:
                plan = self._giving(plan, [move.key for move in moves if move.to == instance], instance)
            return plan

        reply = self.describe() if asked.dry_run or not moves else await self._assign(edit)
        return reply | {"moves": [dict(zip(("match", "from", "to", "rate"), move, strict=True)) for move in moves]}

    async def _measure(self, _: None) -> dict[str, float]:
        engine = self._pipeline.engine
        before = engine.window.all_taken()
        await asyncio.sleep(_MEASURE_S)
        counts = engine.window.all_taken()
        counts[: len(before)] -= before
        return {
            engine.table.names[head].series: int(counts[head]) / _MEASURE_S for head in np.flatnonzero(counts).tolist()
        }

    def _able(self, plan: Plan) -> list[str]:
        return [name for name in plan.members if self._coordinator.is_alive(name) and name not in plan.drained]

    async def _keys(self, match: str) -> list[str]:
        """A whole source or one series need not exist yet. Any other pattern stands for the series that match now."""
        if match == "*" or NAME.fullmatch(source := match.removesuffix(":*")):
            return [match if match == "*" else source]
        if not {"*", "?"} & set(match):
            try:
                split_series(match)
            except ValueError as error:
                raise bad("match", error) from None
            return [match]
        if not (found := await self._reads.run(lambda: self._reads.plant.matching(match, RULES_MAX))):
            raise bad("match", "no series matches. Name a source or a series to assign it before it ticks.")
        return sorted(found)

    def _giving(self, plan: Plan, keys: list[str], instance: str) -> Plan:
        if not self._coordinator.is_alive(instance):
            alive = ", ".join(filter(self._coordinator.is_alive, plan.members))
            raise bad("instance", f"{instance} is not running. These are: {alive}")
        if len((wanted := plan.wanted.given(keys, instance)).rules) > RULES_MAX:
            raise ReadError(413, "too_large", f"A fleet has at most {RULES_MAX:,} rules. Move whole sources.")
        stand_ins = {gone: one for gone, one in plan.stand_ins.items() if gone != instance}
        return replace(
            plan, wanted=wanted, stand_ins=stand_ins, drained=[one for one in plan.drained if one != instance]
        )

    async def _assign(self, edit: Callable[[Plan], Plan]) -> dict[str, Any]:
        """Return once the takers have the new ticks."""
        try:
            version = (await self._coordinator.change(edit)).version
        except ConnectionError as error:
            raise ReadError(503, "fleet_away", f"Moves need NATS key-value, and JetStream for that: {error}") from None
        await self._until(
            lambda plan: (
                plan.version >= version
                and plan.eras[-1].assignment == plan.target
                and not plan.coming
                and plan.eras[-1].from_ns < time.time_ns()
            ),
            _MOVE_S,
        )
        return self.describe()

    async def _until(self, is_done: Callable[[Plan], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (plan := self._coordinator.plan) and not is_done(plan):
            if time.monotonic() > deadline:
                message = "The move is saved, and has not ended yet. It goes on by itself; see `ticklane shard list`."
                raise ReadError(504, "timeout", message)
            await asyncio.sleep(0.02)
