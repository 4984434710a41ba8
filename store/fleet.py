"""The store's copy of a fleet's plan, which says who may write each series.

Every batch holds the table `turns` in a shared mode, and a new plan is written with it held alone. So a writer knows
the plan that is in force for all of its transaction.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np
import orjson

from lanes.cursors import Reign, Resumed
from lanes.engine import Engine
from lanes.owners import Owners
from lanes.plans import Assignment, Plan
from lanes.tick import NEVER
from store import ledger
from store.recovery import recover
from store.schema import Connection, hold, scalar

CHANNEL = "ticklane_fleet"
# An instance that has missed more changes than this has been taken over.
_REIGNS_KEPT = 1_000
_DURABLE = "starts_with(input, 'durable') and position is not null"
_encode = msgspec.json.encode


class Written(NamedTuple):
    """`newest_ns` is the newest time that anyone had stored when the series last changed hands."""

    plan: Plan
    flip: int
    owners: Owners
    newest_ns: int


def _positions(connection: Connection, *, by_instance: bool) -> dict[str, dict[str, int]]:
    found = defaultdict[str, dict[str, int]](dict)
    query = f"""select case when %s then instance else '' end, input, max(position) from ticklane_private.batches
        where {_DURABLE} group by 1, 2"""
    for instance, name, position in connection.execute(query, [by_instance]):
        found[instance][name] = position
    return dict(found)


def _stored(connection: Connection) -> tuple[int, Plan | None]:
    [(flip, body)] = connection.execute("select flip, plan from ticklane_private.fleet")
    return flip, body and msgspec.json.decode(body, type=Plan)


def _reigns(connection: Connection, condition: str, parameters: list[int]) -> dict[int, Reign]:
    rows = connection.execute(f"select * from ticklane_private.reigns where {condition} order by flip", parameters)
    return {
        flip: Reign(body and msgspec.json.decode(body, type=Assignment), positions or {})
        for flip, body, positions in rows
    }


def _resumed(connection: Connection, flip: int, plan: Plan | None) -> Resumed:
    now = Reign(plan.writing if plan else None, _positions(connection, by_instance=bool(plan)))
    newest_ns = scalar(
        connection,
        """select coalesce(to_ns, ticklane_private.to_ns(committed, null)) from ticklane_private.batches
        where starts_with(input, 'durable') order by committed desc limit 1""",
    )
    return Resumed(flip, [*_reigns(connection, "positions is not null", []).values(), now], newest_ns or 0)


def _end_reign(connection: Connection, flip: int, assignment: Assignment | None) -> None:
    """Set the durable positions aside, and forget earlier ones that they have passed."""
    ended = Reign(assignment, _positions(connection, by_instance=bool(assignment)))
    prefixes = {name.rpartition(" ")[0] + " " for own in ended.positions.values() for name in own}
    complete = {prefix: min(one.complete for one in ended.cursors(prefix).values()) for prefix in prefixes}
    passed = [
        number
        for number, reign in _reigns(connection, "positions is not null", []).items()
        if prefixes
        and all(one.furthest <= complete[prefix] for prefix in prefixes for one in reign.cursors(prefix).values())
    ]
    connection.execute(f"update ticklane_private.batches set position = null where {_DURABLE}")
    connection.execute("update ticklane_private.reigns set positions = null where flip = any(%s::int8[])", [passed])
    connection.execute(
        "delete from ticklane_private.reigns where positions is null and flip < %s", [flip - _REIGNS_KEPT]
    )
    connection.execute(
        "insert into ticklane_private.reigns values (%s, %s, %s)",
        [flip, assignment and _encode(assignment), orjson.dumps(ended.positions).decode() if prefixes else None],
    )


def _save_assigned(connection: Connection, plan: Plan) -> None:
    now, earlier = plan.writing, plan.eras[0].assignment
    rows = [(key, now.owner(key), earlier.owner(key)) for key in {"*", *now.rules, *earlier.rules}]
    connection.execute("delete from ticklane_private.assigned")
    connection.execute(
        "insert into ticklane_private.assigned select * from unnest(%s::text[], %s::text[], %s::text[])",
        list(map(list, zip(*rows, strict=True))),
    )


class StoreFleet:
    """Shared by the writers and the porter. `on_change` hears, on their threads, that `written` is new."""

    def __init__(self, engine: Engine) -> None:
        self.identity: str | None = None
        self.written: Written | None = None
        self.resumed: Resumed | None = None
        self.progress: Resumed | None = None
        self.on_change: Callable[[], object] = bool
        # The flip at which each slot last changed hands, to or from us.
        self.changed = np.zeros(engine.table.capacity, np.int64)
        self._engine, self._lock = engine, threading.Lock()
        # Clear while it is not known whether other instances have what this one has taken.
        self.is_decided = threading.Event()
        self.is_decided.set()
        # The plan that the broker gave, and the store that it is for.
        self.heard: tuple[str, Plan] | None = None

    @property
    def version(self) -> int:
        return written.plan.version if (written := self.written) else 0

    def owner(self, series: str) -> str:
        return written.plan.writing.owner(series) if (written := self.written) else self._engine.share.name

    def start(self, connection: Connection, progress: Callable[[], None], *, is_alone: bool) -> None:
        """Learn the plan, and mend what our last run left. A lone daemon may have had another name then."""
        with connection.transaction():
            hold(connection)
            self._follow(connection)
            name, table = self._engine.share.name, self._engine.table
            names = None if is_alone and not self.written else [name]
            recover(connection, names, lambda series: self.owner(series) == name, table, progress, ends=True)
        self.identity = scalar(connection, "select identity from ticklane_private.fleet")

    def tell(self, connection: Connection, progress: Callable[[], None]) -> None:
        """Write the plan that we have heard of, if the store's is older."""
        if not (heard := self.heard) or heard[0] != self.identity or (plan := heard[1]).version <= self.version:
            return
        for name in filter(plan.is_fenced, plan.members.keys() - {self._engine.share.name}):
            ledger.end_transactions(connection, name)
        with connection.transaction():
            if scalar(connection, "select version from ticklane_private.fleet") < plan.version:
                hold(connection, alone=True)
                flip, old = _stored(connection)
                if not old or old.version < plan.version:
                    self._write(connection, flip, old, plan, progress)
        self.follow(connection)

    def _write(
        self, connection: Connection, flip: int, old: Plan | None, plan: Plan, progress: Callable[[], None]
    ) -> None:
        was, now = old.writing if old else Assignment(plan.eras[0].assignment.catch_all), plan.writing
        if not old or was != now:
            _end_reign(connection, flip, was if old else None)
            flip += 1
            recover(connection, None, lambda one: was.owner(one) != now.owner(one), self._engine.table, progress)
            query = "update ticklane_private.letters set owner = %s where owner <> all(%s)"
            connection.execute(query, [now.catch_all, list(now.instances)])
        if not old or (was, old.eras[0].assignment) != (now, plan.eras[0].assignment):
            _save_assigned(connection, plan)
        query = "update ticklane_private.fleet set version = %s, flip = %s, plan = %s"
        connection.execute(query, [plan.version, flip, _encode(plan)])
        connection.execute(f"notify {CHANNEL}")

    def follow(self, connection: Connection) -> None:
        """Take in the store's plan."""
        with connection.transaction():
            hold(connection)
            self._follow(connection)

    def _follow(self, connection: Connection) -> None:
        with self._lock:
            known, (flip, plan) = self.written, _stored(connection)
            if not self.resumed or self.resumed.flip != flip:
                self.resumed = _resumed(connection, flip, plan)
            if not plan or (known and (known.plan.version, known.flip) == (plan.version, flip)):
                return
            if known and known.flip == flip:
                self.written = known._replace(plan=plan)
            else:
                self.written = self._flipped(connection, known, plan, flip)
        self.on_change()

    def _flipped(self, connection: Connection, known: Written | None, plan: Plan, flip: int) -> Written:
        engine, name = self._engine, self._engine.share.name
        slots, owners = np.arange(len(engine.table)), Owners(engine.table, plan.writing)
        query = "select coalesce(max(to_ns), %s) from ticklane_private.batches"
        newest_ns, ours = max(scalar(connection, query, [NEVER]), time.time_ns()), owners.are(name, slots)
        has_moved = np.zeros(len(slots), np.bool_)
        for reign in _reigns(connection, "flip >= %s", [known.flip if known else 0]).values():
            # A lone daemon's series stay as they are for whoever is the first catch-all.
            had = Owners(engine.table, reign.assignment).are(name, slots) if reign.assignment else True
            has_moved |= had != ours
        self.changed[slots[has_moved]] = flip
        engine.backfills.inherit(slots[has_moved], len(slots), newest_ns)
        engine.notes.is_shared = True
        return Written(plan, flip, owners, newest_ns)

    def review(self, connection: Connection) -> None:
        """Read how far the fleet has stored the durable tier, if it falls to us to make room there."""
        self.progress = None
        if (written := self.written) and written.plan.writing.catch_all == self._engine.share.name:
            with connection.transaction():
                hold(connection)
                self.progress = _resumed(connection, *_stored(connection))
