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
_SCALABLE_MAX = np.uint64(2**63 - 1) // _WHOLE_POWERS
NUMBER_BYTES_MAX = 1_100
_strtod: Any = types.ExternalFunction("strtod", types.float64(types.uintp, types.uintp))


@inline
def digit(text: Bytes, at: int, end: int) -> int:
    """Give the value of the digit at a place, or -1."""
    value = int(text[np.uint64(at)]) - _ZERO if at < end else -1
    return value if 0 <= value <= 9 else -1


@inline
def _read_digits(text: Bytes, at: int, end: int, digits: Any) -> tuple[Any, int]:
    """Append a run of digits to a number, which wraps around if there are too many."""
    while at < end:
        value = np.uint64(text[np.uint64(at)]) - np.uint64(_ZERO)
        if value > np.uint64(9):
            break
        digits, at = digits * np.uint64(10) + value, at + 1
    return digits, at


@step
def _leading_digits(text: Bytes, start: int, end: int) -> tuple[Any, int, bool]:
    """Give the digits that 64 bits can hold, how many more there are, and whether any of those is not zero."""
    digits, kept, dropped, inexact = np.uint64(0), 0, 0, False
    for at in range(start, end):
        if text[at] != _DOT and kept < _DIGITS_MAX:
            digits = digits * np.uint64(10) + np.uint64(text[at] - _ZERO)
            kept += digits != 0
        elif text[at] != _DOT:
            dropped, inexact = dropped + 1, inexact or text[at] != _ZERO
    return digits, dropped, inexact


@step
def _read_exponent(text: Bytes, at: int, end: int) -> tuple[int, int]:
    """Read what follows the `e` at a place. If that is no exponent, stay there."""
    first = at + 1 + (at + 1 < end and text[at + 1] in (_MINUS, _PLUS))
    after, exponent = first, 0
    while digit(text, after, end) >= 0:
        exponent, after = min(exponent * 10 + digit(text, after, end), 100_000), after + 1
    if after == first:
        return 0, at
    return -exponent if text[at + 1] == _MINUS else exponent, after


@inline
def read_decimal(text: Bytes, start: int, end: int) -> Decimal:
    """Read the number at the start of text[start:end]. If there is none, it ends where it starts."""
    sign = text[np.uint64(start)] if start < end else 0
    first = start + (sign == _MINUS) + (sign == _PLUS)
    digits, at = _read_digits(text, first, end, np.uint64(0))
    count, power, inexact = at - first, 0, False
    if at < end and text[np.uint64(at)] == _DOT:
        fraction = at + 1
        digits, at = _read_digits(text, fraction, end, digits)
        count, power = count + at - fraction, fraction - at
    if not count:
        return digits, 0, False, False, start
    if count > _DIGITS_MAX:
        digits, dropped, inexact = _leading_digits(text, first, at)
        power += dropped
    if at < end and text[np.uint64(at)] | _LOWER_CASE == _E:
        exponent, at = _read_exponent(text, at, end)
        power += exponent
    return digits, power, sign == _MINUS, inexact, at


@inline
def is_exact(digits: Any, power: int) -> bool:
    return digits <= _EXACT_MAX and abs(power) < len(_POWERS)


@inline
def nearest_float(number: Decimal, text: Bytes, start: int, scratch: Bytes) -> float:
    """Give the float nearest to a number that `read_decimal` found at `start`."""
    digits, power, negative, _, end = number
    if is_exact(digits, power):
        value: float = float(digits) / _POWERS[-power] if power < 0 else float(digits) * _POWERS[power]
        return -value if negative else value
    scratch[copy_bytes(text, start, end, scratch, 0)] = 0
    return _strtod(scratch.ctypes.data, 0)  # type: ignore[no-any-return]


@step
def spell(number: Decimal, out: Bytes) -> int:
    """Write a number as ±digits e ±power, and give its length."""
    digits, power, negative, _, _ = number
    out[0], out[21], out[22] = _MINUS if negative else _PLUS, _E, _MINUS if power < 0 else _PLUS
    for i in range(20):
        out[20 - i] = _ZERO + np.int64(digits // _WHOLE_POWERS[i] % np.uint64(10))
    for i in range(7):
        out[29 - i] = _ZERO + abs(power) // 10**i % 10
    return 30


@inline
def is_under(digits: Any, power: int, exponent: int) -> bool:
    """Tell whether digits × 10**power is less than 10**exponent."""
    return digits < _WHOLE_POWERS[min(max(exponent - power, 0), len(_WHOLE_POWERS) - 1)]  # type: ignore[no-any-return]


@inline
def scaled(digits: Any, power: int) -> tuple[int, bool]:
    """Give digits × 10**power rounded to an integer, or -1 if 63 bits cannot hold it, and whether it is exact."""
    if digits == 0 or power <= -len(_WHOLE_POWERS):
        return 0, digits == 0
    if power < 0:
        unit = _WHOLE_POWERS[-power]
        rest = digits % unit
        return np.int64(digits // unit) + (rest >= unit - rest), rest == 0
    if power >= len(_WHOLE_POWERS) or (digits > _SCALABLE_MAX[power]):
        return -1, False
    return np.int64(digits * _WHOLE_POWERS[power]), True  # type: ignore[return-value]
