"""Reads one field of a tick from its text. Every decoder goes through here, so all accept the same spellings."""

import math
from typing import Any

from feeds.numbers import NUMBER_BYTES_MAX, Decimal, is_exact, nearest_float, read_decimal, scaled, spell
from feeds.rows import BAD_SEQ, BAD_SIDE, NOT_NUMBER, NOT_TEXT, SEQ, SIDE, TIME
from feeds.times import epoch_ns, text_ns
from lanes.kernel import Bytes, constant, inline, step
from lanes.tick import BUY, SELL, VALUE_COUNT

_BUY, _SELL = constant(b"buy"), constant(b"sell")
_LOWER_CASE = 0x20


@inline
def _is_word(word: Bytes, text: Bytes, start: int, end: int) -> bool:
    same = end - start == len(word)
    for i in range(len(word) if same else 0):
        same &= text[start + i] | _LOWER_CASE == word[i]
    return same


@inline
def set_number(tick: Any, field: int, number: Decimal, text: Bytes, start: int, scratch: Bytes) -> int:
    """Set a field from a bare number that starts at `start`, and give a fault."""
    digits, power, negative, inexact, end = number
    if field < VALUE_COUNT:
        if end - start >= NUMBER_BYTES_MAX:
            return NOT_NUMBER
        tick["values"][field] = nearest_float(number, text, start, scratch)
        return 0
    if field == TIME:
        tick["time"], fault = epoch_ns(digits, power, negative, True)
        return fault
    if field == SEQ:
        seq, exact = scaled(digits, power)
        tick["seq"] = -seq if negative else seq
        return 0 if exact and not inexact else BAD_SEQ
    return BAD_SIDE if field == SIDE else NOT_TEXT


@step
def set_text(tick: Any, field: int, text: Bytes, start: int, end: int, scratch: Bytes) -> int:
    """Set any field but the symbol and the point from text, and give a fault."""
    if field == TIME:
        tick["time"], fault = text_ns(text, start, end)
        return fault
    if field == SIDE:
        tick["side"] = BUY if _is_word(_BUY, text, start, end) else SELL if _is_word(_SELL, text, start, end) else 0
        return 0 if tick["side"] else BAD_SIDE
    number = read_decimal(text, start, end)
    if number[4] != end or start == end:
        return BAD_SEQ if field == SEQ else NOT_NUMBER
    return set_number(tick, field, number, text, start, scratch)


# A power of ten, which is applied exactly, and a further factor.
type Scale = tuple[int, float]


def scale_of(factor: float) -> Scale:
    if not 1e-18 <= factor <= 1e18:
        raise ValueError("price_scale is a positive number, such as 0.01")
    shift = round(math.log10(factor))
    return (shift, 1.0) if float(f"1e{shift}") == factor else (0, float(factor))


@step
def set_scaled(tick: Any, field: int, text: Bytes, start: int, end: int, scale: Scale, scratch: Bytes) -> int:
    """Set a price from text that has to be scaled, and give a fault."""
    digits, power, negative, inexact, after = read_decimal(text, start, end)
    if after != end or start == end or end - start >= NUMBER_BYTES_MAX:
        return NOT_NUMBER
    number = digits, power + scale[0], negative, inexact, after
    if scale[0] and not is_exact(digits, power + scale[0]):
        # The slow way reads text, so the number is spelled with its new power of ten.
        text, start = scratch[NUMBER_BYTES_MAX:], 0
        number = digits, power + scale[0], negative, inexact, spell(number, text)
    tick["values"][field] = nearest_float(number, text, start, scratch) * scale[1]
    return 0
