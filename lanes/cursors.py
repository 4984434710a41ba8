"""How far an input has been stored."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lanes.kernel import Bools, Int64s, Records
from lanes.owners import Owners
from lanes.plans import Assignment
from lanes.table import SeriesTable


class Cursors:
    """An input's position for each share of the series, under any count of lanes. Positions start at 1."""

    def __init__(self, positions: Mapping[str, int], prefix: str = "") -> None:
        shares = {name.removeprefix(prefix): at for name, at in positions.items() if name.startswith(prefix)}
        counts = {int(share.partition("/")[2]) for share in shares}
        self._layouts = [np.array([shares.get(f"{lane}/{lanes}", 0) for lane in range(lanes)]) for lanes in counts]
        self.furthest = max(shares.values(), default=0)
        # Everything up to here is stored.
        self.complete = max((int(layout.min()) for layout in self._layouts), default=0)

    def unstored(self, identities: Int64s, positions: Int64s) -> Bools:
        new = np.ones(len(positions), np.bool_)
        for layout in self._layouts:
            new &= positions > layout[identities % len(layout)]
        return new


class Reign(NamedTuple):
    """Each instance's positions under one assignment. A lone daemon's have none, and no name."""

    assignment: Assignment | None
    positions: dict[str, dict[str, int]]

    def cursors(self, prefix: str) -> dict[str, Cursors]:
        names = self.assignment.instances if self.assignment else {""}
        return {name: Cursors(self.positions.get(name, {}), prefix) for name in names}


class Resumed(NamedTuple):
    """What the ledger says of the durable tier. The last reign is the one in force, and `flip` is its number."""

    flip: int
    reigns: list[Reign]
    newest_ns: int


class Claims:
    """Which ticks of an input an instance has yet to store: its own series', less what any owner of theirs has."""

    def __init__(self, table: SeriesTable, reigns: list[Reign], name: str, prefix: str) -> None:
        self._table = table
        self._reigns = [(one.assignment and Owners(table, one.assignment), one.cursors(prefix)) for one in reigns]
        self._owners, now = self._reigns[-1]
        self._name = name if self._owners else ""
        self.is_idle = self._name not in now
        self.furthest = max(one.furthest for _, cursors in self._reigns for one in cursors.values())
        # Every instance's ticks up to here are stored, and ours up to there.
        self.all_complete = max(min(one.complete for one in cursors.values()) for _, cursors in self._reigns)
        self.complete = max(self.all_complete, 0 if self.is_idle else now[self._name].complete)

    def unstored(self, slots: Records, positions: Int64s) -> Bools | None:
        """None means all."""
        if not len(slots) or (not self._owners and positions[0] > self.furthest):
            return None
        new = self._owners.are(self._name, slots) if self._owners else np.ones(len(slots), np.bool_)
        for owners, cursors in self._reigns:
            for name, own in cursors.items():
                if own.furthest >= positions[0]:
                    unstored = own.unstored(self._table.slots["id"][slots], positions)
                    new &= unstored | ~owners.are(name, slots) if owners else unstored
        return new

    def unstored_rejects(self, source: str, positions: Int64s) -> Bools:
        """A source's rejects are stored by its owner, in the lane that has identity 0."""
        new = np.full(len(positions), not self._owners or self._owners.assignment.owner(source) == self._name)
        for owners, cursors in self._reigns:
            own = cursors[owners.assignment.owner(source) if owners else ""]
            new &= own.unstored(np.zeros_like(positions), positions)
        return new
