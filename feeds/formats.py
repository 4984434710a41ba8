"""Which decoder reads a message: the one that its header names, or else its source's."""

import functools
import pkgutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from feeds.fix import Fix
from feeds.json_rules import JsonRules
from feeds.json_syntax import has_word
from feeds.json_ticks import ARROW_MARK, source_span
from feeds.venues.messages import CONTIGUOUS, RULES
from lanes.headers import FORMAT, RESTAMP
from lanes.kernel import Bools, Bytes, Int32s, Int64s, Records, brief, constant, inline, same_bytes
from lanes.limits import MESSAGE_BYTES_MAX
from lanes.rules import Decoding

type Custom = Callable[[bytes], Any]

# The formats that a header may name. No header can name code.
NAMED = ("ticks", "gap", "fix", "listing", *RULES)
UNKNOWN, TICKS, GAP, FIX, LISTING = range(-1, 4)

_FORMAT, _RESTAMP = (constant(f"\n{name.lower()}:".encode()) for name in (FORMAT, RESTAMP))
_SPACE, _CR, _LF = b" \r\n"
_LOWER_CASE = 0x20


class Format(NamedTuple):
    reader: JsonRules | Fix | Custom | None
    is_contiguous: bool = False


@inline
def _header(name: Bytes, data: Bytes, start: int, end: int) -> int:
    """Give where a header's value starts, or -1."""
    for at in range(start, end - len(name)):
        if data[np.uint64(at)] == _LF:
            i = 1
            while i < len(name) and data[at + i] | _LOWER_CASE == name[i]:
                i += 1
            if i == len(name):
                return at + i + (data[at + i] == _SPACE)  # type: ignore[no-any-return]
    return -1


def name_table(pairs: list[tuple[str, int]]) -> tuple[Bytes, Int64s]:
    """Lay out names and their numbers for `look_up`."""
    texts, rows = b"", []
    for name, number in pairs:
        rows.append((len(texts), len(texts := texts + name.encode()), number))
    return constant(texts), np.array(rows, np.int64).reshape(-1, 3)


@inline
def look_up(texts: Bytes, rows: Int64s, data: Bytes, start: int, end: int, default: int) -> int:
    for row in range(len(rows)):
        if rows[row, 1] - rows[row, 0] == end - start and same_bytes(data, start, end, texts, rows[row, 0]):
            return rows[row, 2]  # type: ignore[no-any-return]
    return default


@brief
def _classify(
    data: Bytes, messages: Records, texts: Bytes, sources: Int64s, named: Int64s, are_fix: Bools, bytes_max: int,
    formats: Int32s, restamps: Bools,
) -> tuple[int, bool]:  # fmt: skip
    """Give each message its format, up to an Arrow one or a count of bytes. Give their count, and if all are plain."""
    size, is_plain = 0, True
    for i in range(len(messages)):
        headers, start, end = messages[i]["headers"], messages[i]["start"], messages[i]["end"]
        formats[i], restamps[i], size = TICKS, False, size + end - start + 8
        if len(sources) or headers < start:
            source = source_span(data, messages[i])
            formats[i] = look_up(texts, sources, data, source[0], source[1], TICKS)
            at = _header(_FORMAT, data, headers, start)
            if at >= 0:
                stop = at
                while stop < start and data[stop] != _CR:
                    stop += 1
                by_header = look_up(texts, named, data, at, stop, UNKNOWN)
                # A source's own settings for FIX hold when a header names that too.
                formats[i] = formats[i] if by_header == FIX and are_fix[formats[i]] else by_header
            # The plain reader refuses these.
            formats[i] = TICKS if source[0] == source[1] or end - start > MESSAGE_BYTES_MAX else formats[i]
            restamps[i] = _header(_RESTAMP, data, headers, start) >= 0
        is_arrow, is_own = has_word(ARROW_MARK, data, start, end), formats[i] != TICKS or restamps[i]
        if i and (is_arrow or (size > bytes_max and (is_own or not is_plain))):
            return i, is_plain
        if is_arrow:
            return 1, True
        is_plain &= not is_own
    return len(messages), is_plain


@functools.cache
def _built_in(name: str) -> Format:
    if name in RULES:
        return Format(JsonRules(RULES[name], is_strict=True), name in CONTIGUOUS)
    return Format(Fix() if name == "fix" else None)


def _import(path: str) -> Custom:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        function: Custom = pkgutil.resolve_name(path)
    except Exception as error:
        raise ValueError(f"format: {path} cannot be imported: {error!r}") from None
    if not callable(function):
        raise ValueError(f"format: {path} is not a function")
    return function


def compile_format(chosen: Decoding) -> Format:
    changed = {key for key in Decoding.__struct_fields__ if getattr(chosen, key) != getattr(Decoding(), key)} - {
        "format"
    }
    allowed = {"json": changed - {"symbol_tag"}, "fix": {"price_scale", "symbol_tag"}}.get(chosen.format, set())
    if unused := changed - (changed & {"rules"} if chosen.rules and chosen.format == "json" else allowed):
        place = (
            "beside rules. Put it in each rule"
            if chosen.rules and chosen.format == "json"
            else f"with the format {chosen.format}"
        )
        raise ValueError(f"{min(unused)}: this has no effect {place}")
    if chosen.format == "json":
        if not chosen.rules and not chosen.fields:
            raise ValueError("the format json needs fields, or rules")
        return Format(JsonRules(chosen.rules or [chosen], is_strict=False))
    if chosen.format == "fix":
        return Format(Fix(price_scale=chosen.price_scale, symbol_tag=chosen.symbol_tag))
    if chosen.format in ("ticks", *RULES):
        return _built_in(chosen.format)
    if ":" not in chosen.format and "." not in chosen.format:
        raise ValueError(f"format: write ticks, json, fix, {', '.join(RULES)}, or a function as module:name")
    return Format(_import(chosen.format))


class Formats:
    """The formats of one set of settings, by number. It never changes, so any thread may use it."""

    def __init__(self, sources: Mapping[str, Decoding] | None = None) -> None:
        self.all, numbers = [_built_in(name) for name in NAMED], dict[str, int]()
        for source, chosen in (sources or {}).items():
            try:
                found = compile_format(chosen)
            except ValueError as error:
                raise ValueError(f"source.{source}: {error}") from None
            if chosen.format != "ticks":
                self.all += [found] * (found not in self.all)
                numbers[source] = self.all.index(found)
        self._texts, rows = name_table([*numbers.items(), *zip(NAMED, range(len(NAMED)), strict=True)])
        self._sources, self._named = np.split(rows, [len(numbers)])
        self._are_fix = np.array([isinstance(one.reader, Fix) for one in self.all])

    def classify(
        self, data: Bytes, messages: Records, bytes_max: int, formats: Int32s, restamps: Bools
    ) -> tuple[int, bool]:
        return _classify(
            data, messages, self._texts, self._sources, self._named, self._are_fix, bytes_max, formats, restamps
        )
