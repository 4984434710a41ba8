"""The pipeline's last ten minutes, second by second."""

from collections import deque
from collections.abc import Mapping

from lanes.units import MS, SECOND

SECONDS_MAX = 600
_RATES = ("received", "stored", "rejected")
_COLUMNS = ("time", *_RATES, "live_age_ms", "store_lag_ms")


class Trend:
    """Owned by the main thread."""

    def __init__(self) -> None:
        self._rows = deque[tuple[float, ...]](maxlen=SECONDS_MAX)
        self._counts: Mapping[str, int] = dict.fromkeys(_RATES, 0)
        self._time_ns = 0

    def add(self, now_ns: int, counts: Mapping[str, int], live_age_ns: int, store_lag_ns: int) -> None:
        seconds = max(now_ns - self._time_ns, MS) / SECOND if self._time_ns else 1
        rates = (max(round((counts[name] - self._counts[name]) / seconds, 1), 0) for name in _RATES)
        self._rows.append((now_ns, *rates, round(live_age_ns / MS, 2), round(store_lag_ns / MS, 2)))
        self._counts, self._time_ns = counts, now_ns

    def read(self, seconds: int) -> dict[str, list[float]]:
        rows = list(self._rows)[-seconds:]
        return {name: [row[at] for row in rows] for at, name in enumerate(_COLUMNS)}
