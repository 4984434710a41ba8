"""`status`, as Prometheus metrics."""

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lanes.tally import FATES

# A metric's name, the key in `status` that it comes from, the factor to its base unit, and its meaning.
_LANE_GAUGES = (
    ("depth_ticks", "depth", 1, "Ticks that wait for the store"),
    ("ring_used_ratio", "ring_used", 1, "Share of the ring that is in use"),
    ("spilled_ticks", "spilled", 1, "Ticks in spill files"),
    ("busy_ratio", "busy", 1, "Share of the time that the writer is writing"),
    ("batch_ticks", "batch_size", 1, "Mean size of recent batches"),
    ("commit_seconds", "commit_ms", 1e-3, "Mean time to write and commit a batch"),
    ("live_age_seconds", "live_age_ms", 1e-3, "Worst age of a recent live message"),
    ("store_lag_seconds", "store_lag_ms", 1e-3, "Worst recent time from arrival to commit"),
)
_SOURCE_GAUGES = (
    ("rate", "rate", 1, "Ticks in the last second"),
    ("skew_seconds", "skew_ms", 1e-3, "How far the source's clock is ahead"),
    ("silence_seconds", "silence_s", 1, "Time since the last tick"),
    ("silent", "silent", 1, "1 while it is quiet in session for longer than silent_after"),
)


def _family[F: (CounterMetricFamily, GaugeMetricFamily)](
    kind: type[F], name: str, meaning: str, labels: list[str], samples: Mapping[Any, float]
) -> F:
    family = kind(f"ticklane_{name}", meaning, labels=labels)
    for key, value in samples.items():
        family.add_metric([str(part) for part in (key if isinstance(key, tuple) else (key,))], value)
    return family


class _Status(Collector):
    def __init__(self, status: dict[str, Any]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status, counter, gauge = self._status, CounterMetricFamily, GaugeMetricFamily
        ticks, lanes, sources = status["ticks"], status["lanes"], status["sources"]
        yield _family(counter, "received_ticks", "Ticks received", [], {(): ticks["received"]})
        yield _family(counter, "ticks", "Ticks by what became of them", ["fate"], {fate: ticks[fate] for fate in FATES})
        yield _family(gauge, "pending_ticks", "Ticks that wait for the store", [], {(): ticks["pending"]})
        yield _family(counter, "live_messages", "Live messages sent", [], {(): status["live_messages"]})
        yield _family(gauge, "series", "Series and points in memory", [], {(): status["series"]})
        yield _family(gauge, "spill_bytes", "Size of the spill files", [], {(): status["spill"]["bytes"]})
        yield _family(gauge, "spill_limit_bytes", "Their limit", [], {(): status["spill"]["limit_bytes"]})
        yield _family(
            gauge, "durable_backlog_messages", "Not yet read from JetStream", [], {(): status["durable_backlog"]}
        )
        yield _family(
            gauge, "link_up", "1 while a link works", ["link"], {k: v == "ok" for k, v in status["links"].items()}
        )
        for kind, items, gauges in (("lane", lanes, _LANE_GAUGES), ("source", sources, _SOURCE_GAUGES)):
            for name, key, factor, meaning in gauges:
                samples = {item[kind]: item[key] * factor for item in items if item[key] is not None}
                yield _family(gauge, f"{kind}_{name}", meaning, [kind], samples)
        states = {(lane["lane"], s): lane["state"] == s for lane in lanes for s in ("live", "catching_up", "shedding")}
        yield _family(gauge, "lane_state", "1 for the lane's state", ["lane", "state"], states)
        yield _family(counter, "source_ticks", "Ticks taken", ["source"], {s["source"]: s["ticks"] for s in sources})
        yield _family(
            counter, "source_gated_ticks", "Too old to go live", ["source"], {s["source"]: s["gated"] for s in sources}
        )
        stale = {source["source"]: source["warning"] is not None for source in sources}
        yield _family(gauge, "source_stale", "1 while no tick passes the age gate", ["source"], stale)
        losses = {(s["source"], reason): count for s in sources for reason, count in s["losses"].items()}
        yield _family(counter, "source_lost_ticks", "Ticks lost", ["source", "reason"], losses)


def exposition(status: dict[str, Any]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Status(status))
    return generate_latest(registry)
