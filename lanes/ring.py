"""A lane's queue of ticks that wait for the store."""

import bisect
import threading

import numpy as np

from lanes.tick import TICK, Ticks, join


class Ring:
    """The receive thread alone pushes; the lane's writer and spiller take.

    `head` and `tail` only rise. The lock covers them and never a copy, so a push does not wait for a take.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        # Filling touches every page now, so memory does not creep up as the ring first turns.
        self._bytes = np.full((capacity, TICK.itemsize), 0, np.uint8)
        self._ticks: Ticks = self._bytes.reshape(-1).view(TICK)
        self._lock = threading.Lock()
        self.head = 0
        self.tail = 0

    def __len__(self) -> int:
        with self._lock:
            return self.head - self.tail

    def push(self, ticks: Ticks) -> list[Ticks]:
        """Append ticks, and return the oldest ones if they had to make room."""
        lost = []
        with self._lock:
            excess = self.head - self.tail + len(ticks) - self.capacity
            start, self.tail = self.tail, min(self.tail + max(excess, 0), self.head)
            end = self.tail
        if end > start:
            lost.append(self._copy(start, end))
        if len(ticks) > self.capacity:
            lost.append(ticks[: -self.capacity])
            ticks = ticks[-self.capacity :]
        rows, at = ticks.view(np.uint8).reshape(-1, TICK.itemsize), self.head % self.capacity
        fits = min(len(rows), self.capacity - at)
        self._bytes[at : at + fits] = rows[:fits]
        self._bytes[: len(rows) - fits] = rows[fits:]
        with self._lock:
            self.head += len(ticks)
        return lost

    def take(self, most: int) -> Ticks:
        """Remove and return the oldest ticks."""
        with self._lock:
            start, end = self.tail, min(self.head, self.tail + most)
        ticks = self._copy(start, end)
        with self._lock:
            # Whatever the tail has passed meanwhile belongs to someone else, and may have been overwritten.
            ticks, self.tail = ticks[self.tail - start :], max(self.tail, end)
        return ticks

    def oldest_arrival(self) -> int | None:
        with self._lock:
            return int(self._ticks["arrival"][self.tail % self.capacity]) if self.head > self.tail else None

    def count_before(self, arrival_ns: int) -> int:
        """Count the ticks that arrived before a time."""
        with self._lock:
            return sum(bisect.bisect_left(view["arrival"], arrival_ns) for view in self.views(self.tail, self.head))

    def views(self, start: int, end: int) -> list[Ticks]:
        """Give the ticks between two positions in place. They are valid while the tail has not passed them."""
        at = start % self.capacity
        wrapped = at + end - start - self.capacity
        return [self._ticks[at : at + end - start], self._ticks[: max(wrapped, 0)]]

    def _copy(self, start: int, end: int) -> Ticks:
        return join(self.views(start, end))
