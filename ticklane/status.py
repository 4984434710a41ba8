"""The reply to `status`."""

import time
from importlib.metadata import version
from typing import Any

from ticklane.coordinator import Coordinator
from ticklane.pipeline import Pipeline
from ticklane.settings import mask

_VERSION = version("ticklane")


def describe(pipeline: Pipeline, coordinator: Coordinator) -> dict[str, Any]:
    engine, now_ns = pipeline.engine, time.time_ns()
    store_problems = [sink.session.problem for sink in pipeline.sinks] + [pipeline.keeper.session.problem]
    problems = {
        "nats": pipeline.receiver.problem,
        "store": next(filter(None, store_problems), None),
        "durable": pipeline.durable.problem,
        **({"fleet": coordinator.problem} if coordinator.plan else {}),
        **{f"kafka {name}": source.problem for name, source in pipeline.kafka.items()},
    }
    return {
        "name": pipeline.who.instance,
        "time": now_ns,
        "version": _VERSION,
        "uptime_s": (now_ns - pipeline.who.epoch) // 10**9,
        "links": {link: mask(problem or "ok") for link, problem in problems.items()},
        "ticks": engine.counts(),
        "series": len(engine.table),
        "live_messages": pipeline.subjects.sent,
        "spill": {"bytes": pipeline.spill.size_bytes, "limit_bytes": pipeline.settings.spill_limit_bytes},
        "durable_backlog": pipeline.durable.backlog,
        "lanes": [
            {
                "lane": lane.number,
                "state": lane.state,
                "depth": lane.tally.pending,
                "ring_used": round(len(lane.ring) / lane.ring.capacity, 3),
                "spilled": lane.spilled_ticks,
                **lane.meter.read(lane.waited_ns(now_ns)),
            }
            for lane in engine.lanes
        ],
        "sources": engine.sources.read(now_ns),
    }
