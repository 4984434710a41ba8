"""The series in memory, in order of name, so that a pattern or a misspelt name need not be held against them all."""

import bisect
import difflib
import threading
from collections.abc import Iterable

from lanes.names import any_of, literal_start
from lanes.table import SeriesTable

_COMPARED_MAX = 300


class Listing:
    """Any thread may use it."""

    def __init__(self, table: SeriesTable) -> None:
        self._table, self._lock = table, threading.Lock()
        self._names, self._known = list[str](), 0

    def matching(self, match: str) -> list[str]:
        with self._lock:
            if new := self._table.names[self._known :]:
                self._known += len(new)
                self._names = sorted([*self._names, *(name.series for name in new if name.point is None)])
            names, start = self._names, literal_start(match)
        within = names[bisect.bisect_left(names, start) : bisect.bisect_left(names, start + "\U0010ffff" * 2)]
        return within if match == f"{start}*" else list(filter(any_of([match]).fullmatch, within))


def nearest(series: str, names: Iterable[str]) -> list[str]:
    """Suggest names, with or without their source, in any case. Of many, only those that start or end alike count."""
    wanted = series.casefold()
    spelled = {part: name for name in names for part in (name.casefold(), name.casefold().partition(":")[2])}
    near = list(spelled)
    if len(near) > 2 * _COMPARED_MAX:
        starts, ends = sorted(near), sorted(part[::-1] for part in near)
        first, last = bisect.bisect(starts, wanted), bisect.bisect(ends, wanted[::-1])
        reach = _COMPARED_MAX // 2
        near = [
            *starts[max(first - reach, 0) : first + reach],
            *(part[::-1] for part in ends[max(last - reach, 0) : last + reach]),
        ]
    return list(dict.fromkeys(spelled[part] for part in difflib.get_close_matches(wanted, set(near), 3)))
