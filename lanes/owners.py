"""An assignment, laid out by slot."""

import threading

import numpy as np

from lanes.kernel import Bools, Int32s, Records
from lanes.plans import Assignment
from lanes.table import SeriesTable


class Owners:
    """Any thread may ask. Slots are worked out as the table grows."""

    def __init__(self, table: SeriesTable, assignment: Assignment) -> None:
        self.assignment, self.names = assignment, sorted(assignment.instances)
        self._table, self._numbers = table, {name: number for number, name in enumerate(self.names)}
        self._split = {key.partition(":")[0] for key in assignment.rules if ":" in key}
        self._owners, self._known = np.zeros(table.capacity, np.int32), 0
        self._lock = threading.Lock()

    def of(self, slots: Records) -> Int32s:
        """Give each slot's owner, as a place in `names`."""
        if self._known < len(self._table):
            self._extend()
        return self._owners[slots]

    def are(self, instance: str, slots: Records) -> Bools:
        found: Bools = self.of(slots) == self._numbers.get(instance, -1)
        return found

    def _extend(self) -> None:
        with self._lock:
            table, start, end, owner = self._table, self._known, len(self._table), self.assignment.owner
            sources, names = table.slots["source"][start:end], table.sources[:]
            self._owners[start:end] = np.array([self._numbers[owner(source)] for source in names])[sources]
            is_split = np.array([source in self._split for source in names])[sources]
            for slot in (np.flatnonzero(is_split) + start).tolist():
                self._owners[slot] = self._numbers[owner(table.names[slot].series)]
            self._known = end
