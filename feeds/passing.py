"""What an instance of a fleet subscribes to, and how it passes over other instances' sources without decoding them."""

import re
from collections.abc import Collection

import numpy as np

from feeds.formats import look_up, name_table
from feeds.json_ticks import source_span
from lanes.kernel import Bools, Bytes, Int64s, Records, brief
from lanes.plans import Assignment

EVERYTHING = frozenset({"ticks.>"})
_PLAIN = re.compile(r"[A-Za-z0-9_-]+")


def subjects(assignments: list[Assignment], name: str, by_symbol: Collection[str]) -> frozenset[str]:
    """The sources in `by_symbol` promise that a subject's third token is the symbol."""
    if "*" in (keys := {key for assignment in assignments for key in assignment.keys_of(name)}):
        return EVERYTHING
    found = set()
    for source, _, symbol in (key.partition(":") for key in keys):
        found |= {
            f"ticks.{source}",
            f"ticks.{source}.{symbol if source in by_symbol and _PLAIN.fullmatch(symbol) else '>'}",
        }
    return frozenset(found)


@brief
def _mark(data: Bytes, messages: Records, texts: Bytes, sources: Int64s, default: int, wanted: Bools) -> None:
    for i in range(len(messages)):
        start, end = source_span(data, messages[i])
        wanted[i] = look_up(texts, sources, data, start, end, default)


class Sieve:
    """It never changes."""

    def __init__(self, assignments: list[Assignment], name: str) -> None:
        self._default = not assignments or any(assignment.catch_all == name for assignment in assignments)
        own = {key.partition(":")[0] for assignment in assignments for key in assignment.keys_of(name)}
        named = {key.partition(":")[0] for assignment in assignments for key in assignment.rules}
        own |= {source for source in named if any(assignment.owner(source) == name for assignment in assignments)}
        unlike = [source for source in named if (source in own) != self._default]
        self._texts, self._sources = name_table([(source, not self._default) for source in unlike])

    def wanted(self, data: Bytes, messages: Records) -> Bools | None:
        """Flag the messages that may hold ticks of ours, or give None for all."""
        if self._default and not len(self._sources):
            return None
        _mark(
            data, messages, self._texts, self._sources, int(self._default), wanted := np.empty(len(messages), np.bool_)
        )
        return wanted
