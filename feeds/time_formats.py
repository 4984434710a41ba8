"""Times as people and vendors write them: a pattern in the manner of strptime, and a zone for those that name none."""

import functools
import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo

import numpy as np

from feeds.numbers import digit
from feeds.rows import BAD_FORMAT
from feeds.times import civil_ns, is_date
from lanes.kernel import Bytes, Int64s, constant, inline, step
from lanes.session import zone_named
from lanes.units import MINUTE, SECOND

# What a text has said beside its date.
HAS_CLOCK, HAS_OFFSET = 1, 2

_PERCENT, _SPACE, _COLON, _DOT, _COMMA, _DASH, _SLASH, _PLUS = b"% :.,-/+"
_YEAR, _SHORT_YEAR, _MONTH, _MONTH_NAME, _DAY, _HOUR, _HOUR_12, _MINUTE, _SECOND, _FRACTION = b"YymbdHIMSf"
_A, _M, _P, _T, _Z = b"amptz"
_LOWER_CASE = 0x20
_MONTHS, _UTC_NAMES = constant(b"janfebmaraprmayjunjulaugsepoctnovdec"), constant(b"utcgmt")
_TEXT_BYTES_MAX = 80
_EPOCH = datetime(1970, 1, 1)  # noqa: DTZ001
# Zones have changed their offset on a quarter hour since 1979.
_STEP_NS = 15 * MINUTE


def compile_pattern(text: str) -> Bytes:
    """Check a pattern. A fraction of a second, AM or PM and an offset are taken whether or not it names them."""
    pattern = text.replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S").replace("%B", "%b")
    pattern = re.sub(r"(?<=%S)[ .,:]?%f|( ?(%[pzZ]|%:z|Z|UTC|GMT))+$", "", pattern)
    if unknown := re.search(r"%[^YymbdHIMS]|%$", pattern):
        raise ValueError(f"{unknown[0]} is not known there. Use %Y %y %m %b %d %H %I %M %S %f %p %z")
    if not all(re.search(part, pattern) for part in ("%[Yy]", "%[mb]", "%d")):
        raise ValueError("it needs a year, a month and a day, as in '%d/%m/%Y %H:%M:%S'")
    return constant(pattern.encode())


def zone_of(name: str) -> tzinfo:
    """Read a zone's name, or a fixed offset such as +05:30 or UTC-5."""
    if not (match := re.fullmatch(r"(?:UTC|GMT)?([-+])([01]?\d)(?::?([0-5]\d))?", name)):
        return UTC if name.upper() in ("UTC", "Z") else zone_named(name)
    return timezone(int(f"{match[1]}1") * timedelta(hours=int(match[2]), minutes=int(match[3] or 0)))


@inline
def _number(text: Bytes, at: int, end: int, least: int, most: int) -> tuple[int, int]:
    """Read so many digits. With too few, give -1 and stay."""
    value, after = 0, at
    while after - at < most and digit(text, after, end) >= 0:
        value, after = value * 10 + digit(text, after, end), after + 1
    return (value, after) if after - at >= least else (-1, at)


@inline
def _byte(text: Bytes, at: int, end: int) -> int:
    return int(text[np.uint64(at)]) if at < end else 0


@step
def _word(words: Bytes, text: Bytes, at: int, end: int) -> int:
    """Give the number, from 1, of the three-letter word at a place, or 0."""
    for word in range(len(words) // 3):
        same = True
        for i in range(3):
            same &= _byte(text, at + i, end) | _LOWER_CASE == words[3 * word + i]
        if same:
            return word + 1
    return 0


@inline
def _fraction(text: Bytes, at: int, end: int) -> tuple[int, int]:
    fraction_ns, unit_ns = 0, SECOND
    at += _byte(text, at, end) in (_DOT, _COMMA, _COLON, _SPACE) and digit(text, at + 1, end) >= 0
    while digit(text, at, end) >= 0:
        unit_ns //= 10
        fraction_ns, at = fraction_ns + digit(text, at, end) * unit_ns, at + 1
    return fraction_ns, at


@inline
def _any_clock(text: Bytes, at: int, end: int) -> tuple[int, int, int, int, int]:
    """Read 9:30, 09:30:00.25 or 093000250. Give the hour, minute, second, fraction and the place after them."""
    while _byte(text, at, end) in (_SPACE, _COMMA, _DASH) or _byte(text, at, end) | _LOWER_CASE == _T:
        at += 1
    hour, at = _number(text, at, end, 1, 2)
    colons = _byte(text, at, end) == _COLON
    minute, at = _number(text, at + colons, end, 2, 2)
    second, after = _number(text, at + colons, end, 2, 2)
    if second < 0 or (colons and text[at] != _COLON):
        return hour, minute, 0, 0, at
    fraction_ns, at = _fraction(text, after, end)
    # Digits that run on are only a fraction in threes. Otherwise a leading zero may have been lost.
    return -1 if digit(text, after, end) >= 0 and (at - after) % 3 else hour, minute, second, fraction_ns, at


@inline
def _offset(text: Bytes, at: int, end: int) -> tuple[int, int]:
    """Read Z, UTC, +0530 or GMT-05:00, and give its minutes."""
    if _byte(text, at, end) | _LOWER_CASE == _Z:
        return 0, at + 1
    at += 3 * (_word(_UTC_NAMES, text, at, end) > 0)
    if _byte(text, at, end) not in (_PLUS, _DASH):
        return 0, at
    hours, after = _number(text, at + 1, end, 1, 2)
    minutes, after = _number(text, after + (_byte(text, after, end) == _COLON), end, 2, 2)
    if not 0 <= hours < 24 or minutes > 59:
        return 0, at
    return (hours * 60 + max(minutes, 0)) * (1 if text[at] == _PLUS else -1), after


@step
def pattern_ns(pattern: Bytes, text: Bytes, at: int, end: int, by_wall: bool) -> tuple[int, int, int]:
    """Give a time, what the text has said, and a fault. With no offset, or `by_wall`, it is read as if in UTC."""
    year = month = day = hour = minute = second = fraction_ns = said = place = 0
    if end - at > _TEXT_BYTES_MAX:
        return 0, 0, BAD_FORMAT
    while place < len(pattern):
        code, place = pattern[place], place + 1
        if code != _PERCENT:
            byte = _byte(text, at, end)
            if byte != code and not (byte in (_DASH, _SLASH, _DOT) and code in (_DASH, _SLASH, _DOT)):
                return 0, 0, BAD_FORMAT
            at += 1
            continue
        code, place = pattern[place], place + 1
        if code == _MONTH_NAME:
            month = _word(_MONTHS, text, at, end)
            while _A <= _byte(text, at, end) | _LOWER_CASE <= _Z:
                at += 1
            continue
        # Only a number that stands between separators may lack its leading zero.
        runs_on = (place < len(pattern) and pattern[place] == _PERCENT) or (
            place > 3 and pattern[place - 4] == _PERCENT
        )
        width = 4 if code == _YEAR else 2
        value, at = _number(text, at, end, width if runs_on or code in (_YEAR, _SHORT_YEAR) else 1, width)
        if value < 0:
            return 0, 0, BAD_FORMAT
        if code in (_YEAR, _SHORT_YEAR):
            year = value if code == _YEAR else value + (1900 if value >= 69 else 2000)
        elif code in (_HOUR, _HOUR_12):
            hour, said = value, HAS_CLOCK
        elif code == _SECOND:
            second = value
            fraction_ns, at = _fraction(text, at, end)
        month, day = value if code == _MONTH else month, value if code == _DAY else day
        minute = value if code == _MINUTE else minute
        if code == _SHORT_YEAR and not runs_on and digit(text, at, end) >= 0:
            return 0, 0, BAD_FORMAT
    if not said and at < end:
        if digit(text, at, end) >= 0 and (len(pattern) < 4 or pattern[len(pattern) - 4] != _PERCENT):
            return 0, 0, BAD_FORMAT
        hour, minute, second, fraction_ns, at = _any_clock(text, at, end)
        said = HAS_CLOCK
    at += _byte(text, at, end) == _SPACE
    if _byte(text, at + 1, end) | _LOWER_CASE == _M and text[at] | _LOWER_CASE in (_A, _P):
        hour = hour % 12 + 12 * (text[at] | _LOWER_CASE == _P) if 1 <= hour <= 12 else -1
        at += 2 + (_byte(text, at + 2, end) == _SPACE)
    offset, after = _offset(text, at, end)
    if after != end or not is_date(year, month, day) or not (0 <= hour < 24 and 0 <= minute < 60 and second <= 60):
        return 0, 0, BAD_FORMAT
    time_ns, fault = civil_ns(year, month, day, (hour * 60 + minute - offset * (not by_wall)) * 60 + second)
    return time_ns + fraction_ns, said | HAS_OFFSET * (after > at), fault


@functools.lru_cache(maxsize=4096)
def _offsets_ns(zone: tzinfo, step: int) -> tuple[int, ...]:
    wall = _EPOCH + timedelta(minutes=15 * step)
    return tuple(
        int((zone.utcoffset(wall.replace(fold=fold)) or timedelta()).total_seconds()) * SECOND for fold in (0, 1)
    )


def from_wall(walls_ns: Int64s, zone: tzinfo) -> tuple[Int64s, Int64s]:
    """Give the first and the last instant at which a zone's clocks showed each time.

    The first is the lesser where the clocks went back, and the greater where they skipped the time.
    """
    if isinstance(zone, timezone) or not len(walls_ns):
        times_ns = walls_ns - _offsets_ns(UTC if not len(walls_ns) else zone, 0)[0]
        return times_ns, times_ns
    steps = walls_ns // _STEP_NS
    starts = np.flatnonzero(np.append(True, steps[1:] != steps[:-1]))
    distinct, which = np.unique(steps[starts], return_inverse=True)
    offsets_ns = np.array([_offsets_ns(zone, step) for step in distinct.tolist()])[which]
    first_ns, last_ns = walls_ns - offsets_ns.repeat(np.diff(starts, append=len(steps)), axis=0).T
    return first_ns, last_ns
