"""`series`, `gaps` and `rejects`: what there is, and what is missing from it."""

from typing import Any

from msgspec import to_builtins

from lanes.access import READER, prefix_of
from lanes.names import subject_tail
from lanes.reading import Listed
from lanes.tick import LATEST, NEVER
from lanes.units import MINUTE
from live import asking
from live.plant import Plant, gap_fields


def _describe(plant: Plant, listed: Listed) -> dict[str, Any]:
    table, (series, first_ns, last_ns, description, tick_size, status, rate, metadata) = plant.engine.table, listed
    if (head := table.find(series)) is not None and (newest_ns := int(table.slots["last"][head])) != NEVER:
        first_ns = min(int(table.slots["first"][head]), LATEST if first_ns is None else first_ns)
        last_ns = max(newest_ns, NEVER if last_ns is None else last_ns)
    chosen, plan = table.policy.class_of(series), plant.engine.share.plan
    is_moving = plan and len({assignment.owner(series) for assignment in plan.assignments}) > 1
    return {
        "series": series,
        "class": chosen.name,
        "subject": f"{prefix_of(party) if (party := READER.get()) else ''}live.{chosen.name}.{subject_tail(series)}",
        "first_seen": first_ns,
        "last_seen": last_ns,
        "description": description,
        "tick_size": tick_size,
        "status": status or ("migrating" if is_moving else "active"),
        "owner": None if READER.get() else plant.owner(series),
        "rate": rate,
        "metadata": metadata,
        "max_age_ns": chosen.max_age_ns,
        "silent_after_ns": chosen.silent_after_ns,
        "timezone": chosen.session.zone.key,
        "session_ns": (chosen.session.close_minute - chosen.session.open_minute) * MINUTE,
    }


def series(plant: Plant, asked: asking.Series) -> dict[str, Any]:
    if asked.search or asked.limit:
        found = plant.search(asked.match, asked.search or "", asked.limit or asking.FOUND_MAX)
    else:
        found = sorted(plant.matching(asked.match, asking.LISTED_MAX).values())
    return {"series": [_describe(plant, listed) for listed in found]}


def gaps(plant: Plant, asked: asking.Gaps) -> dict[str, Any]:
    from_ns, to_ns = plant.span_of(asked)
    if asked.series:
        head = plant.head(asked.series)
        found = plant.backlog_gaps(head, from_ns, to_ns) + plant.recorded_gaps(head, from_ns, to_ns, None)
    else:
        found = plant.archive.newest_gaps(from_ns, to_ns, asked.limit)
    return {"gaps": gap_fields(found)[::-1][: asked.limit]}


def rejects(plant: Plant, asked: asking.Rejects) -> dict[str, Any]:
    """A party sees those of its own sources. The bytes of another's may be of any symbol."""
    sources = [asked.source]
    if party := READER.get():
        owners = plant.engine.access.owners.items()
        sources = [source for source, owner in owners if owner == party and asked.source in (None, source)]
    found = [group for source in sources for group in plant.archive.rejects(source, asked.reason)]
    return {"rejects": to_builtins(sorted(found, key=lambda group: -group.count)[: asked.limit])}
