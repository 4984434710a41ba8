"""A lane's recent timings."""

from collections import deque
from dataclasses import dataclass

from lanes.units import MS, SECOND

_PERIODS = 5


@dataclass(slots=True)
class _Period:
    batches: int = 0
    rows: int = 0
    busy_ns: int = 0
    store_lag_ns: int = 0
    live_age_ns: int = 0


class Meter:
    """The writer and the receive thread add to separate fields; the main thread turns the page each second."""

    def __init__(self) -> None:
        self._now = _Period()
        self._past: deque[_Period] = deque(maxlen=_PERIODS)

    def wrote(self, rows: int, *, busy_ns: int, lag_ns: int) -> None:
        period = self._now
        period.batches += 1
        period.rows += rows
        period.busy_ns += busy_ns
        period.store_lag_ns = max(period.store_lag_ns, lag_ns)

    def published(self, age_ns: int) -> None:
        self._now.live_age_ns = max(self._now.live_age_ns, age_ns)

    def turn(self) -> tuple[int, int]:
        """Give the worst live age and store lag of the second that ends."""
        self._past.append(ended := self._now)
        self._now = _Period()
        return ended.live_age_ns, ended.store_lag_ns

    def read(self, waited_ns: int) -> dict[str, float]:
        """Give means of the batches and the worst ages, over the last five seconds."""
        periods = [*self._past, self._now]
        batches = max(sum(period.batches for period in periods), 1)
        busy_ns = sum(period.busy_ns for period in periods)
        return {
            "busy": round(min(sum(p.busy_ns for p in self._past) / (max(len(self._past), 1) * SECOND), 1), 3),
            "batch_size": round(sum(period.rows for period in periods) / batches),
            "commit_ms": round(busy_ns / batches / MS, 2),
            "live_age_ms": round(max(period.live_age_ns for period in periods) / MS, 2),
            "store_lag_ms": round(max(waited_ns, *(period.store_lag_ns for period in periods)) / MS, 2),
        }
