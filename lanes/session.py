"""Trading sessions: when a class's market is open."""

import re
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

from lanes.units import DAY, SECOND

_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_CLOCK = r"((?:[01]?\d|2[0-3]):[0-5]\d|24:00)"
_DAY_MINUTES = 24 * 60


def zone_named(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except KeyError, OSError, ValueError:
        raise ValueError(f"{name!r} is not a time zone: write for example America/Chicago") from None


def _minutes(clock: str) -> int:
    hours, minutes = clock.split(":")
    return int(hours) * 60 + int(minutes)


def _weekdays(text: str) -> frozenset[int]:
    days: set[int] = set()
    for run in text.lower().replace(" ", "").split(","):
        ends = run.split("-")
        if len(ends) > 2 or not set(ends) <= set(_DAYS):
            raise ValueError(f"{text!r} is not a list of days: write for example Mon-Fri or Sat,Sun")
        first, last = _DAYS.index(ends[0]), _DAYS.index(ends[-1])
        days.update((first + i) % 7 for i in range((last - first) % 7 + 1))
    return frozenset(days)


class Session(NamedTuple):
    """Opening hours on a zone's wall clock. A close at or before the open falls on the next day."""

    zone: ZoneInfo
    open_minute: int = 0
    close_minute: int = _DAY_MINUTES
    weekdays: frozenset[int] = frozenset(range(7))

    @classmethod
    def parse(cls, text: str, zone: ZoneInfo) -> Self:
        """Read `17:00-16:00 Sun-Thu`. The days, on which it opens, are optional."""
        match = re.fullmatch(rf"{_CLOCK}-{_CLOCK}(?: +(.+))?", text.strip())
        if not match:
            raise ValueError(f"{text!r} is not a session: write for example 09:30-16:00 Mon-Fri")
        opens, closes = _minutes(match[1]) % _DAY_MINUTES, _minutes(match[2])
        return cls(zone, opens, closes if closes > opens else closes + _DAY_MINUTES, _weekdays(match[3] or "Mon-Sun"))

    def date_at(self, time_ns: int) -> date:
        return datetime.fromtimestamp(time_ns // SECOND, self.zone).date()

    def wall_ns(self, day: date, minute: int) -> int:
        """Give the instant at which the wall clock shows this many minutes past a day's midnight."""
        return int((datetime.combine(day, time(), self.zone) + timedelta(minutes=minute)).timestamp()) * SECOND

    def spans(self, from_ns: int, to_ns: int) -> Iterator[tuple[int, int]]:
        """Yield the open and close of each session that overlaps a span."""
        day = self.date_at(from_ns - 2 * DAY)
        while (opens := self.wall_ns(day, self.open_minute)) < to_ns:
            if day.weekday() in self.weekdays and (closes := self.wall_ns(day, self.close_minute)) > from_ns:
                yield opens, closes
            day += timedelta(days=1)

    def open_since(self, from_ns: int, now_ns: int) -> int | None:
        """Give the start of the unbroken open time that reaches now, looking no further back than `from_ns`."""
        since, until = from_ns, from_ns
        for opens, closes in self.spans(from_ns, now_ns + 1):
            since, until = since if opens <= until else opens, closes
        return since if until > now_ns else None
