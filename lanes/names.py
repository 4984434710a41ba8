"""How series, patterns and subjects are spelled."""

import hashlib
import re
from collections.abc import Iterable

from lanes.limits import SOURCE_BYTES_MAX

NAME = re.compile(rf"[A-Za-z0-9_-]{{1,{SOURCE_BYTES_MAX}}}")
_UNSAFE = re.compile(r"[^A-Za-z0-9_-]+")
NAME_RULE = f"1 to {SOURCE_BYTES_MAX} letters, digits, _ or -"
# The start of text that a spreadsheet would run. In CSV it gets an apostrophe in front.
FORMULA = r"^([-=+@\t\r])"


def split_series(series: str) -> tuple[str, str]:
    """Split `source:symbol` at its first colon."""
    source, _, symbol = series.partition(":")
    if not NAME.fullmatch(source) or not symbol:
        raise ValueError(f"{series!r} is not a series: write source:symbol, for example binance:BTCUSDT")
    return source, symbol


def series_id(series: str) -> int:
    """Give the identity under which a series is stored. It needs no database, and must never change."""
    return int.from_bytes(hashlib.blake2b(series.encode(), digest_size=8).digest()) >> 1


def subject_tail(series: str) -> str:
    """Give `<source>.<symbol>`, the end of a series' live subject."""
    source, _, symbol = series.partition(":")
    return f"{source}.{_UNSAFE.sub(lambda found: '%' + found[0].encode().hex('%').upper(), symbol)}"


def any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    """Compile patterns for `fullmatch`. `*` stands for any text and `?` for one character; the rest is literal."""
    choices = []
    for pattern in patterns:
        first, *rest = (re.escape(part).replace(r"\?", ".") for part in pattern.split("*"))
        # Atomic groups keep the work linear, however many stars there are.
        choices.append(first + "".join(f"(?>.*?{part})" for part in rest[:-1]) + "".join(f".*{p}" for p in rest[-1:]))
    return re.compile("|".join(choices) or "(?!)", re.DOTALL)


def literal_start(pattern: str) -> str:
    """Give the text before a pattern's first wildcard."""
    return pattern.partition("*")[0].partition("?")[0]
