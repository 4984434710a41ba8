"""Durations and sizes, as users write them."""

import re

MS = 10**6
SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
# Over a century, yet a time plus or minus this still fits 64 bits.
FOREVER = 1 << 62

_DURATIONS = {"us": 1_000, "ms": MS, "s": SECOND, "m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY, "y": 365 * DAY}
_SIZES = {"B": 1, "KB": 1 << 10, "MB": 1 << 20, "GB": 1 << 30, "TB": 1 << 40}


def _measure(text: str, units: dict[str, int], kind: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([A-Za-z]+)", text)
    if not match or match[2] not in units:
        raise ValueError(f"{text!r} is not a {kind}: write a number and one of {', '.join(units)}")
    return min(round(float(match[1]) * units[match[2]]), FOREVER)


def duration_ns(text: str) -> int:
    """Read a duration such as `100ms`, `1.5h` or `forever`."""
    return FOREVER if text == "forever" else _measure(text, _DURATIONS, "duration")


def size_bytes(text: str) -> int:
    """Read a size such as `512MB`."""
    return _measure(text, _SIZES, "size")
