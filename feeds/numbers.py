"""Decimal text to numbers, inside kernels."""

from typing import Any

import numpy as np
from numba.core import types

from lanes.kernel import Bytes, copy_bytes, inline, step

# The digits, a power of ten, whether it is negative, whether digits were left out, and where the text ends.
type Decimal = tuple[Any, int, bool, bool, int]

_MINUS, _PLUS, _DOT, _ZERO, _E = b"-+.0e"
_LOWER_CASE = 0x20
_DIGITS_MAX = 19
# Integers up to 2**53 and these powers are exact as floats, so one multiplication or division rounds correctly.
_EXACT_MAX = 2**53
_POWERS = np.array([float(10**power) for power in range(23)])
_WHOLE_POWERS = np.array([10**power for power in range(20)], np.uint64)
_INT64_MAX = 2**63 - 1
NUMBER_BYTES_MAX = 1_100
_strtod: Any = types.ExternalFunction("strtod", types.float64(types.uintp, types.uintp))


@inline
def digit(text: Bytes, at: int, end: int) -> int:
    """Give the value of the digit at a place, or -1."""
    value = int(text[np.uint64(at)]) - _ZERO if at < end else -1
    return value if 0 <= value <= 9 else -1


@inline
def read_decimal(text: Bytes, start: int, end: int) -> Decimal:
    """Read the number at the start of text[start:end]. If there is none, it ends where it starts."""
    at, digits, power, kept, inexact, seen, in_fraction = start, np.uint64(0), 0, 0, False, False, False
    negative = at < end and text[at] == _MINUS
    if negative or (at < end and text[at] == _PLUS):
        at += 1
    while at < end:
        value = digit(text, at, end)
        if value >= 0:
            seen = True
            if kept < _DIGITS_MAX:
                digits = digits * np.uint64(10) + np.uint64(value)
                kept += digits != 0
                power -= in_fraction
            else:
                inexact |= value != 0
                power += not in_fraction
        elif text[at] == _DOT and not in_fraction:
            in_fraction = True
        else:
            break
        at += 1
    if seen and at + 1 < end and text[at] | _LOWER_CASE == _E:
        after, exponent = at + 1 + (text[at + 1] == _MINUS or text[at + 1] == _PLUS), 0
        sign = -1 if text[at + 1] == _MINUS else 1
        while digit(text, after, end) >= 0:
            exponent = min(exponent * 10 + digit(text, after, end), 100_000)
            after += 1
            at = after
        power += sign * exponent
    return digits, power, negative, inexact, at if seen else start


@inline
def nearest_float(number: Decimal, text: Bytes, start: int, scratch: Bytes) -> float:
    """Give the float nearest to a number that `read_decimal` found at `start`."""
    digits, power, negative, _, end = number
    if digits <= _EXACT_MAX and abs(power) < len(_POWERS):
        value: float = float(digits) / _POWERS[-power] if power < 0 else float(digits) * _POWERS[power]
        return -value if negative else value
    scratch[copy_bytes(text, start, end, scratch, 0)] = 0
    return _strtod(scratch.ctypes.data, 0)  # type: ignore[no-any-return]


@inline
def whole_digits(digits: Any, power: int) -> int:
    """Count the digits before the decimal point."""
    count = 0
    while count < len(_WHOLE_POWERS) and digits >= _WHOLE_POWERS[count]:
        count += 1
    return count + power


@step
def scaled(digits: Any, power: int) -> tuple[int, bool]:
    """Give digits × 10**power rounded to an integer, or -1 if 63 bits cannot hold it, and whether it is exact."""
    if digits == 0 or power <= -len(_WHOLE_POWERS):
        return 0, digits == 0
    if power < 0:
        unit = _WHOLE_POWERS[-power]
        rest = digits % unit
        return np.int64(digits // unit) + (rest >= unit - rest), rest == 0
    if power >= len(_WHOLE_POWERS) or (digits > np.uint64(_INT64_MAX) // _WHOLE_POWERS[power]):
        return -1, False
    return np.int64(digits * _WHOLE_POWERS[power]), True  # type: ignore[return-value]
