"""Where candles start: an interval laid over a session."""

import bisect
import functools
import re
import zlib
from datetime import date
from typing import NamedTuple, Self

import numpy as np

from lanes.kernel import Int64s, brief
from lanes.session import Session
from lanes.tick import NEVER
from lanes.units import DAY, HOUR, MINUTE, SECOND

_STEPS = {"s": SECOND, "m": MINUTE, "h": HOUR}
_LENGTHS = {"d": DAY, "w": 7 * DAY, "mo": 31 * DAY}
# Sessions are worked out for this many days at a time, and kept.
_BLOCK_NS = 512 * DAY
_ORDINAL_1970 = date(1970, 1, 1).toordinal()
_MODERN_BLOCKS = (14, 42)
# Ticks lie between these times. Spans are held within them, which also keeps sums of times within 64 bits.
FIRST_NS, LAST_NS = -62_092 * DAY, 84_000 * DAY


class Interval(NamedTuple):
    size: int
    unit: str

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([1-9][0-9]{0,4})(s|m|h|d|w|mo)", text)
        if not match or (parsed := cls(int(match[1]), match[2])).length_ns > (DAY if match[2] in _STEPS else 372 * DAY):
            raise ValueError(f"{text!r} is not an interval: write for example 1s, 5m, 4h, 1d, 1w or 1mo")
        return parsed

    @property
    def step_ns(self) -> int:
        """The length of an interval that lies within a session, or 0."""
        return self.size * _STEPS.get(self.unit, 0)

    @property
    def length_ns(self) -> int:
        return self.step_ns or self.size * _LENGTHS[self.unit]


def minute_of(times_ns: Int64s) -> Int64s:
    return times_ns // MINUTE * MINUTE


def _period(day: date, interval: Interval) -> int:
    days = day.toordinal() - 1
    return {"d": days, "w": days // 7, "mo": day.year * 12 + day.month - 1}[interval.unit] // interval.size


@functools.lru_cache(maxsize=256)
def _block(session: Session, interval: Interval | None, block: int) -> Int64s:
    """List the sessions that open in a block: their open, their close, the open of their period's first, their date."""
    from_ns, to_ns = block * _BLOCK_NS, (block + 1) * _BLOCK_NS
    rows, firsts = [], dict[int, int]()
    for opens, closes in session.spans(from_ns - (interval.length_ns if interval else 0), to_ns):
        # A session belongs to the date on which it closes, so Sunday evening's is Monday's.
        day = session.date_at(closes - 1)
        first = firsts.setdefault(_period(day, interval), opens) if interval else opens
        if opens >= from_ns:
            rows.append((opens, closes, first, day.toordinal() - _ORDINAL_1970))
    return np.array(rows, np.int64).reshape(-1, 4)


@functools.lru_cache(maxsize=256)
def _sessions(session: Session, interval: Interval | None, first: int, last: int) -> Int64s:
    return np.concatenate([_block(session, interval, block) for block in range(first, last + 1)])


@brief
def _find_starts(times_ns: Int64s, sessions: Int64s, step_ns: int, starts: Int64s) -> None:
    for i in range(len(times_ns)):
        low, high = 0, len(sessions)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if sessions[middle, 0] <= times_ns[i] else (low, middle)
        if not low or times_ns[i] >= sessions[low - 1, 1]:
            starts[i] = NEVER
        else:
            starts[i] = (
                times_ns[i] - (times_ns[i] - sessions[low - 1, 0]) % step_ns if step_ns else sessions[low - 1, 2]
            )


class Grid(NamedTuple):
    """Within a session, candles follow each other from its open. Days, weeks and months are made of whole sessions."""

    session: Session
    interval: Interval

    def starts(self, times_ns: Int64s) -> Int64s:
        """Give the start of the candle that each time lies in, or NEVER if it is outside the session."""
        starts = np.empty(len(times_ns), np.int64)
        if len(times_ns):
            times_ns = np.array(times_ns)
            ends = times_ns.tolist() if len(times_ns) < 10 else [int(times_ns.min()), int(times_ns.max())]
            _find_starts(times_ns, self._around(min(ends), max(ends)), self.interval.step_ns, starts)
        return starts

    def ceiling(self, time_ns: int) -> int:
        """Give a time by which every candle that starts before `time_ns` has ended, and no later one has a tick."""
        sessions = self._around(time_ns - 1, time_ns + self.interval.length_ns + 7 * DAY)
        begun = bisect.bisect_left(sessions[:, 0 if self.interval.step_ns else 2], time_ns)
        if not begun:
            return time_ns
        opens, closes, _, _ = sessions[begun - 1].tolist()
        step_ns = self.interval.step_ns
        return max(min(time_ns + (opens - time_ns) % step_ns, closes) if step_ns else closes, time_ns)

    def _around(self, from_ns: int, to_ns: int) -> Int64s:
        interval = None if self.interval.step_ns or self.interval == (1, "d") else self.interval
        return _sessions(self.session, interval, (from_ns - 2 * DAY) // _BLOCK_NS, to_ns // _BLOCK_NS)


# The intervals that are stored ready, beside single minutes.
LEVELS = (Interval(15, "m"), Interval(1, "h"), Interval(1, "d"))


def layout(session: Session) -> int:
    """Give a number that changes with the session, so that levels made under another are not used."""
    return zlib.crc32(
        f"{session.zone.key} {session.open_minute} {session.close_minute} {sorted(session.weekdays)}".encode()
    )


@functools.lru_cache(maxsize=256)
def best_level(stored: Session, wanted: Grid) -> int | None:
    """Give the longest level, made under one session, whose bars each lie within one wanted candle."""
    step_ns = wanted.interval.step_ns
    if wanted.session == stored:
        fits = [not step_ns or bool(level.step_ns and step_ns % level.step_ns == 0) for level in LEVELS]
    elif stored == Session(stored.zone):
        # Zones have kept to quarter hours since 1979.
        opens = [_sessions(session, None, *_MODERN_BLOCKS)[:, :2].ravel() for session in (stored, wanted.session)]
        edges = np.concatenate([*opens, [step_ns]])
        fits = [bool(level.step_ns and not (edges % level.step_ns).any()) for level in LEVELS]
    else:
        return None
    return max((number for number, does in enumerate(fits) if does), default=None)


def whole_sessions(session: Session, day: int) -> tuple[int, int]:
    """Widen a UTC day to the sessions that touch it."""
    edges = [edge for span in session.spans(day * DAY, (day + 1) * DAY) for edge in span]
    return min([day * DAY, *edges]), max([(day + 1) * DAY, *edges])


def sessions_on(session: Session, days: Int64s) -> Int64s:
    """Give the open and close of the session of each date, counted from 1970, or NEVER if it has none."""
    sessions = _sessions(
        session, None, (int(days.min()) - 3) * DAY // _BLOCK_NS, (int(days.max()) + 2) * DAY // _BLOCK_NS
    )
    found = sessions[sessions[:, 3].searchsorted(days).clip(max=len(sessions) - 1)]
    return np.where(found[:, 3:] == days[:, None], found[:, :2], NEVER)
