"""History that has changed in the store without passing through the window."""

import threading
from collections import deque
from typing import NamedTuple

import numpy as np

from lanes.kernel import Int64s
from lanes.tick import NEVER, Ticks


class Backfills:
    """Whoever changes a series calls `expect` before the commit and `note` after it. Readers need no lock."""

    def __init__(self, capacity: int) -> None:
        self.newest_ns = NEVER
        # Times are kept less NEVER, so that pages of series that are never loaded stay untouched.
        self._until = np.zeros(capacity, np.uint64)
        self._changes = np.zeros(capacity, np.int64)
        # Series from this slot on may have been written by another instance, up to this time.
        self._inherited = capacity, NEVER
        self._lock = threading.Lock()

    def until_ns(self, head: int) -> int:
        """Give the newest time that files have brought to a series."""
        first, inherited_ns = self._inherited
        return max(int(self._until[head]) + NEVER, inherited_ns if head >= first else NEVER)

    def changes(self, head: int) -> int:
        """Give a count that rises with each change. What is read after it holds until then."""
        return int(self._changes[head])

    def expect(self, head: int, until_ns: int) -> None:
        with self._lock:
            self._until[head] = max(self.until_ns(head), until_ns) - NEVER
            self.newest_ns = max(self.newest_ns, until_ns)

    def inherit(self, heads: Int64s, known: int, until_ns: int) -> None:
        """Note that other instances may have written some series, and any that are not among the `known` slots."""
        with self._lock:
            self._until[heads] = np.maximum(self._until[heads], np.uint64(until_ns - NEVER))
            self._changes[heads] += 1
            if known < len(self._until):
                self._inherited = min(self._inherited[0], known), max(self._inherited[1], until_ns)
            self.newest_ns = max(self.newest_ns, until_ns)

    def note(self, heads: Int64s | list[int]) -> None:
        with self._lock:
            self._changes[heads] += 1


class Piece(NamedTuple):
    ticks: Ticks
    positions: Int64s
    checked: bool


class LoadQueue:
    """Ticks from files on their way to a lane's writer. Whoever puts them waits on `changed` for room."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        # Ticks that are queued, or in the writer's hand.
        self.waiting = 0
        self._pieces = deque[Piece]()

    def put(self, piece: Piece) -> None:
        with self.changed:
            self._pieces.append(piece)
            self.waiting += len(piece.ticks)

    def take(self, most: int) -> list[Piece]:
        """Take up to so many ticks that are all checked or all not."""
        taken: list[Piece] = []
        with self.changed:
            while most and self._pieces and (not taken or self._pieces[0].checked == taken[0].checked):
                ticks, positions, checked = self._pieces.popleft()
                taken.append(Piece(ticks[:most], positions[:most], checked))
                if len(ticks) > most:
                    self._pieces.appendleft(Piece(ticks[most:], positions[most:], checked))
                most -= len(taken[-1].ticks)
        return taken

    def give_back(self, piece: Piece) -> None:
        """Return the end of what was last taken."""
        with self.changed:
            self._pieces.extendleft([piece] * bool(len(piece.ticks)))

    def done(self, count: int) -> None:
        with self.changed:
            self.waiting -= count
            self.changed.notify_all()

    def clear(self) -> int:
        """Drop what the writer has not taken, and count it."""
        with self.changed:
            count = sum(len(piece.ticks) for piece in self._pieces)
            self._pieces.clear()
            self.done(count)
            return count
