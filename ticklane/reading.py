"""Wires the reads to the engine and the store."""

import asyncio
import logging

from feeds.times import parse_time
from lanes.kernel import Int64s
from lanes.reading import ArchiveError
from live.peers import Peers
from live.plant import Plant
from live.reads import TIME_LIMIT_S, Reads
from store.archive import StoreArchive
from store.errors import StoreAwayError
from store.ticks import Removal
from ticklane import status
from ticklane.coordinator import Coordinator
from ticklane.pipeline import Pipeline

log = logging.getLogger("ticklane")

DELETE_S = 600


def make_reads(pipeline: Pipeline, coordinator: Coordinator, peers: Peers) -> Reads:
    engine, database = pipeline.engine, pipeline.database

    def floor_ns(head: int | None) -> int:
        loaded_ns = engine.backfills.newest_ns if head is None else engine.backfills.until_ns(head)
        if not (start := database.start):
            return max(pipeline.who.epoch, pipeline.spill.recovered_until_ns)
        is_ahead = head is None or (start.ahead and int(engine.table.slots["id"][head]) in start.ahead)
        return max(start.newest_ns if is_ahead else start.settled_ns, pipeline.spill.recovered_until_ns, loaded_ns)

    def store_problem() -> str | None:
        """The store is away if the keeper, which asks twice a second, and every writer say so."""
        if engine.access.rules is None:
            return "it has yet to say who may read it"
        problems = [pipeline.keeper.session.problem, *(sink.session.problem for sink in pipeline.sinks)]
        return problems[0] if all(problems) else None

    def behind(series: str, now_ns: int) -> int | None:
        if (owner := pipeline.fleet.owner(series)) == pipeline.who.instance:
            return pipeline.behind_from_ns(series.partition(":")[0], now_ns)
        return beat.safe_ns if (beat := coordinator.beats.get(owner)) else 0

    async def remove(head: int, slots: Int64s, from_ns: int, to_ns: int) -> int:
        writer = pipeline.writers[int(engine.table.slots["lane"][head])]
        removal = writer.errand(lambda sink: sink.stage_removal(Removal(slots, from_ns, to_ns)).count)
        try:
            count = await asyncio.wait_for(asyncio.wrap_future(removal), DELETE_S)
        except (StoreAwayError, TimeoutError) as error:
            raise ArchiveError(str(error) or "it took too long") from None
        finally:
            await asyncio.wrap_future(pipeline.forget(head, from_ns, to_ns))
        log.warning("Deleted %d ticks of %s from %d to %d", count, engine.table.names[head].series, from_ns, to_ns)
        return count

    plant = Plant(
        engine=engine,
        store=StoreArchive(database, engine.table, time_limit_s=TIME_LIMIT_S),
        store_problem=store_problem,
        floor_ns=floor_ns,
        spilled=pipeline.spill.spans,
        is_recovering=lambda: pipeline.spill.has_recovered,
        behind=behind,
        owner=pipeline.fleet.owner,
        read_time=parse_time,
    )
    return Reads(plant, lambda: status.describe(pipeline, coordinator), remove, peers)
