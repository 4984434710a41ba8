"""What became of each tick."""

import threading
from collections import Counter
from collections.abc import Iterable
from typing import Literal

type Fate = Literal["stored", "duplicate", "rejected", "dropped", "unstored"]

FATES: tuple[Fate, ...] = ("stored", "duplicate", "rejected", "dropped", "unstored")


class Tally:
    """Any thread may count. A tick is `pending` from when it is received until it has a fate."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(("received", "pending", *FATES), 0)

    @property
    def pending(self) -> int:
        return self._counts["pending"]

    def receive(self, count: int, fate: Fate | Literal["pending"] = "pending") -> None:
        with self._lock:
            self._counts["received"] += count
            self._counts[fate] += count

    def settle(self, count: int, fate: Fate) -> None:
        with self._lock:
            self._counts["pending"] -= count
            self._counts[fate] += count

    def read(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)


def total(tallies: Iterable[Tally]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for tally in tallies:
        counts.update(tally.read())
    return dict(counts)
