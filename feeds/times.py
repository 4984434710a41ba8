"""Every spelling of a time, to nanoseconds since 1970."""

import re
from typing import Any

import numpy as np

from feeds.numbers import digit, is_under, read_decimal, scaled
from feeds.rows import BAD_TIME, NO_OFFSET, TOO_NEW, TOO_OLD
from lanes.kernel import Bytes, brief, constant, inline, step
from lanes.tick import LATEST, NEVER
from lanes.units import DAY, SECOND

_DASH, _PLUS, _COLON, _DOT, _COMMA, _SPACE, _T, _Z = b"-+:., tz"
_LOWER_CASE = 0x20
_MONTH_DAYS = np.array([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_DAYS_BEFORE = np.cumsum(_MONTH_DAYS)
_YEARS = (1800, 2200)
EARLIEST_NS = -62_091 * DAY


@inline
def epoch_ns(digits: Any, power: int, negative: bool, to_microsecond: bool) -> tuple[int, int]:
    """Give an epoch time in the unit that its size implies, and a fault."""
    coarseness = is_under(digits, power, 11) + is_under(digits, power, 14) + is_under(digits, power, 17)
    shift = power + 3 * coarseness
    time_ns = scaled(digits, shift)[0]
    if time_ns < 0:
        return 0, TOO_OLD if negative else TOO_NEW
    if to_microsecond and power < 0 and coarseness:
        time_ns = scaled(digits, shift - 3)[0] * 1_000
    return -time_ns if negative else time_ns, 0


@inline
def _part(text: Bytes, at: int, end: int, separator: int, width: int) -> tuple[int, int]:
    """Read a number of fixed width after an optional separator. Give -1 and stay if there is none."""
    start, value = at + (at < end and text[at] == separator), 0
    for i in range(start, start + width):
        if digit(text, i, end) < 0:
            return -1, at
        value = value * 10 + digit(text, i, end)
    return value, start + width


@inline
def _is_leap(year: int) -> bool:
    return year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)


@inline
def is_date(year: int, month: int, day: int) -> bool:
    return year >= 0 and 1 <= month <= 12 and 1 <= day <= _MONTH_DAYS[month] + (_is_leap(year) and month == 2)


@inline
def civil_ns(year: int, month: int, day: int, seconds: int) -> tuple[int, int]:
    """Give the time so many seconds after a date's midnight in UTC, and a fault."""
    if not _YEARS[0] <= year <= _YEARS[1]:
        return 0, TOO_OLD if year < _YEARS[0] else TOO_NEW
    leap_days = (year - 1) // 4 - (year - 1) // 100 + (year - 1) // 400 - 477 + (_is_leap(year) and month > 2)
    return ((year - 1970) * 365 + leap_days + _DAYS_BEFORE[month - 1] + day - 1) * DAY + seconds * SECOND, 0


@step
def _iso_ns(text: Bytes, start: int, end: int) -> tuple[int, int]:
    year, at = _part(text, start, end, _PLUS, 4)
    month, at = _part(text, at, end, _DASH, 2)
    day, at = _part(text, at, end, _DASH, 2)
    if not is_date(year, month, day):
        return 0, BAD_TIME
    if at == end:
        return 0, NO_OFFSET
    hour, at = _part(text, at + 1, end, _COLON, 2) if text[at] | _LOWER_CASE in (_T, _SPACE) else (-1, at)
    minute, at = _part(text, at, end, _COLON, 2)
    second, at = _part(text, at, end, _COLON, 2)
    if not (0 <= hour < 24 and 0 <= minute < 60 and second <= 60):
        return 0, BAD_TIME
    fraction_ns, unit_ns = 0, SECOND
    if second >= 0 and at < end and text[at] in (_DOT, _COMMA) and digit(text, at + 1, end) >= 0:
        at += 1
        while digit(text, at, end) >= 0:
            unit_ns //= 10
            fraction_ns += digit(text, at, end) * unit_ns
            at += 1
    at += at < end and text[at] == _SPACE
    if at == end:
        return 0, NO_OFFSET
    offset = 0
    if text[at] in (_PLUS, _DASH):
        sign = 1 if text[at] == _PLUS else -1
        hours, at = _part(text, at + 1, end, _COLON, 2)
        minutes, at = _part(text, at, end, _COLON, 2)
        if not 0 <= hours < 24 or minutes > 59:
            return 0, BAD_TIME
        offset = sign * (hours * 60 + max(minutes, 0))
    elif text[at] | _LOWER_CASE == _Z:
        at += 1
    if at != end:
        return 0, BAD_TIME
    time_ns, fault = civil_ns(year, month, day, (hour * 60 + minute - offset) * 60 + max(second, 0))
    return time_ns + fraction_ns, fault


@step
def text_ns(text: Bytes, start: int, end: int) -> tuple[int, int]:
    """Read an epoch time or ISO 8601 with an offset. Give the time and a fault."""
    digits, power, negative, _, number_end = read_decimal(text, start, end)
    if number_end == end > start:
        return epoch_ns(digits, power, negative, False)
    return _iso_ns(text, start, end)


@brief
def _whole_text_ns(text: Bytes) -> tuple[int, int]:
    return text_ns(text, 0, len(text))


# Without dashes, it would pass for an epoch time.
_BARE_DATE = re.compile(r"((?:19|20)\d\d)-?(0[1-9]|1[0-2])-?(0[1-9]|[12]\d|3[01])(?:\d{6})?")


def parse_time(text: str) -> int:
    """Read the end of a span. One that is out of range stands for all time in its direction."""
    time_ns, fault = _whole_text_ns(constant(text.encode(errors="replace")))
    if day := _BARE_DATE.fullmatch(text):
        raise ValueError(f"{text!r} is a date with no zone. Write for example {'-'.join(day.groups())}T00:00Z")
    if fault == NO_OFFSET:
        raise ValueError(f"{text[:60]!r} has no offset. Write for example 2027-01-05T09:30:00Z, or end it with +05:30")
    if fault == BAD_TIME:
        advice = "In a URL, + is written %2B" if " " in text else "Write for example 2027-01-05T09:30:00Z"
        raise ValueError(f"{text[:60]!r} is neither an epoch time nor ISO 8601. {advice}")
    return {TOO_OLD: NEVER, TOO_NEW: LATEST}.get(fault, time_ns)
