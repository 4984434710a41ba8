"""Any JSON to ticks, by rules that say where each field is."""

from collections.abc import Sequence
from datetime import tzinfo
from typing import Any

import numpy as np

from feeds.fields import Scale, scale_of, set_scaled, set_text
from feeds.json_paths import EACH, Path, compile_paths, new_stack, parse_path, pick
from feeds.json_ticks import source_span
from feeds.numbers import NUMBER_BYTES_MAX
from feeds.rows import (
    BAD_SIDE,
    FIELD_COUNT,
    LONG_VALUE,
    NO_OFFSET,
    NO_RULE,
    NO_TIME,
    NOT_A_DOCUMENT,
    NOT_JSON,
    POINT,
    SEQ,
    SIDE,
    SKIPPED_TIME,
    SYMBOL,
    TIME,
    WHOLE,
    Buffers,
    begin,
    blame,
    write_key,
)
from feeds.time_formats import HAS_OFFSET, compile_pattern, from_wall, pattern_ns, zone_of
from lanes.fields import FIELDS
from lanes.kernel import Bytes, Int32s, Int64s, Records, constant, inline, kernel, same_bytes
from lanes.limits import MESSAGE_BYTES_MAX, MESSAGE_TICKS_MAX
from lanes.rules import Rule
from lanes.tick import ASK, BID, NO_SEQ, PRICE, SIDES, Ticks

_PATHS_MAX = 64
_ABSENT = -1
# A text to compare a cell with. For `where`, `value` is 1 if it is a prefix; for a side, it is the side.
_WORD = np.dtype([(name, "i4") for name in ("cell", "in_item", "start", "end", "value")])
# `owner` is the node of the rule's list, or 0. Pairs are spans of the words or of the texts.
_RULE = np.dtype(
    [
        *[(name, "i4", FIELD_COUNT) for name in ("cells", "in_item")],
        *[(name, "i4", 2) for name in ("where", "sides", "symbol", "pattern")],
        *[(name, "i4") for name in ("owner", "after", "passes", "has_zone")],
        ("shift", "i8"),
        ("factor", "f8"),
    ]
)


@inline
def _cell(cells: Int32s, row: int, cell: int, in_item: int) -> tuple[int, int]:
    if cell < 0:
        return 0, 0
    return cells[row if in_item else 0, cell, 0], cells[row if in_item else 0, cell, 1]


@inline
def _holds(rule: Any, words: Records, texts: Bytes, cells: Int32s, row: int, text: Bytes) -> bool:
    """Check a rule's `where`. For row 0, what it asks of a list's items is left out."""
    for at in range(rule["where"][0], rule["where"][1]):
        word = words[at]
        if row or not word["in_item"]:
            start, end = _cell(cells, row, word["cell"], word["in_item"])
            length = word["end"] - word["start"]
            fits = end - start >= max(length, 1) if word["value"] else end - start == length
            if not fits or not same_bytes(texts, word["start"], word["end"], text, start):
                return False
    return True


@inline
def _set_side(tick: Any, rule: Any, words: Records, texts: Bytes, text: Bytes, start: int, end: int) -> int:
    for at in range(rule["sides"][0], rule["sides"][1]):
        if words[at]["end"] - words[at]["start"] == end - start and same_bytes(
            text, start, end, texts, words[at]["start"]
        ):
            tick["side"] = words[at]["value"]
            return 0
    return BAD_SIDE


@inline
def _set_fields(
    tick: Any, row: Any, rule: Any, words: Records, texts: Bytes, cells: Int32s, item: int, text: Bytes, scratch: Bytes
) -> bool:
    """Tell whether the time is still on the wall clock."""
    is_wall = False
    for field in range(FIELD_COUNT):
        start, end = _cell(cells, item, rule["cells"][field], rule["in_item"][field])
        if start == end or field in (SYMBOL, POINT):
            fault = NO_TIME * (field == TIME and rule["cells"][field] >= 0)
        elif end - start >= NUMBER_BYTES_MAX:
            # All the items of a list may share this value, so it is not even scanned.
            fault = LONG_VALUE
        elif field == SIDE and rule["sides"][1] > rule["sides"][0]:
            fault = _set_side(tick, rule, words, texts, text, start, end)
        elif field == TIME and rule["pattern"][1] > rule["pattern"][0]:
            tick["time"], said, fault = pattern_ns(
                texts[rule["pattern"][0] : rule["pattern"][1]], text, start, end, False
            )
            is_wall = not fault and not said & HAS_OFFSET
            fault = NO_OFFSET if is_wall and not rule["has_zone"] else fault
        elif field in (PRICE, BID, ASK):
            fault = set_scaled(tick, field, text, start, end, (rule["shift"], rule["factor"]), scratch)
        else:
            fault = set_text(tick, field, text, start, end, scratch)
            if fault and field == SEQ:
                tick["seq"], fault = NO_SEQ, 0
        blame(row, fault, field)
    return is_wall


@inline
def _symbol(rule: Any, texts: Bytes, cells: Int32s, item: int, text: Bytes) -> tuple[Bytes, tuple[int, int]]:
    if rule["cells"][SYMBOL] < 0:
        return texts, (np.int64(rule["symbol"][0]), np.int64(rule["symbol"][1]))  # type: ignore[return-value]
    start, end = _cell(cells, item, rule["cells"][SYMBOL], rule["in_item"][SYMBOL])
    for at in range(start, min(end, start + NUMBER_BYTES_MAX) if rule["after"] else start):
        if text[at] == rule["after"]:
            return text, (at + 1, end)
    return text, (start, end)


@kernel
def _read(
    data: Bytes, messages: Records, times_ns: Int64s, ticks: Ticks, rows: Records, keys: Bytes, scratch: Bytes,
    nodes: Records, names: Bytes, rules: Records, words: Records, texts: Bytes, is_strict: bool,
    cells: Int32s, text: Bytes, stack: Int32s, walls: Int32s,
) -> int:  # fmt: skip
    count = key = 0
    for index in range(len(messages)):
        start, end = messages[index]["start"], messages[index]["end"]
        items, is_known = pick(nodes, names, data, start, end, cells, 0, text, 0, stack)[0], not is_strict
        for item in range(items):
            for number in range(len(rules)):
                rule, owner = rules[number], cells[item, cells.shape[1] - 1, 0]
                if (item and rule["owner"] != owner) or not _holds(rule, words, texts, cells, item, text):
                    continue
                is_known = True
                if rule["owner"] == owner and not rule["passes"]:
                    tick, row = ticks[count], rows[count]
                    begin(tick, row, index, start, times_ns[index])
                    is_wall = _set_fields(tick, row, rule, words, texts, cells, item, text, scratch)
                    symbols, symbol = _symbol(rule, texts, cells, item, text)
                    point = _cell(cells, item, rule["cells"][POINT], rule["in_item"][POINT])
                    key = write_key(
                        row, keys, key, data, source_span(data, messages[index]), symbols, symbol, text, point
                    )
                    row["item"], walls[count], count = item, number if is_wall else _ABSENT, count + 1
                if rule["owner"] == owner:
                    break
        if items < 0 or not is_known:
            begin(ticks[count], rows[count], index, start, times_ns[index])
            rows[count]["fault"] = NO_RULE if items > 0 else NOT_A_DOCUMENT if items == -NOT_JSON else -items
            rows[count]["item"], walls[count], count = WHOLE, _ABSENT, count + 1
    return count


class JsonRules:
    """Raises ValueError for rules that cannot work. With `is_strict`, a message that no rule takes is a reject."""

    def __init__(self, rules: Sequence[Rule], *, is_strict: bool) -> None:
        found = (parse_path(text) for rule in rules for text in (*rule.where, *rule.fields.values()))
        self._paths = list(dict.fromkeys(found))
        if len(self._paths) > _PATHS_MAX:
            raise ValueError(f"there are more than {_PATHS_MAX} paths")
        if clash := next((a for a in self._paths for b in self._paths if a != b and a == b[: len(a)]), None):
            raise ValueError(f"{'.'.join(clash)} is used as a value, and also has paths below it")
        self._tree, self._is_strict = compile_paths(self._paths), is_strict
        self._texts, self._word_list = b"", list[tuple[int, ...]]()
        self._zones: list[tzinfo | None] = [zone_of(rule.tz) if rule.tz else None for rule in rules]
        self._rules = np.array([self._compile(rule) for rule in rules], _RULE)
        self._words = np.array(self._word_list, _WORD)

    def _keep(self, text: bytes) -> tuple[int, int]:
        self._texts += text
        return len(self._texts) - len(text), len(self._texts)

    def _add_words(self, words: list[tuple[Path | None, str, int]]) -> tuple[int, int]:
        for path, text, value in words:
            place = (self._paths.index(path), EACH in path) if path else (_ABSENT, False)
            self._word_list.append((*place, *self._keep(text.encode()), value))
        return len(self._word_list) - len(words), len(self._word_list)

    def _compile(self, rule: Rule) -> tuple[Any, ...]:
        _check(rule)
        paths = [parse_path(rule.fields[name]) if name in rule.fields else None for name in FIELDS]
        where = {parse_path(path): str(v).lower() if isinstance(v, bool) else str(v) for path, v in rule.where.items()}
        lists = {path[: path.index(EACH) + 1] for path in (*paths, *where) if path and EACH in path}
        if len(lists) > 1:
            raise ValueError("the paths of one rule may go through one list")
        scale: Scale = scale_of(rule.price_scale)
        pattern = rule.time_format or ("%Y-%m-%d" if rule.tz else None)
        return (
            [self._paths.index(path) if path else _ABSENT for path in paths],
            [bool(path and EACH in path) for path in paths],
            self._add_words([(path, text.removesuffix("*"), text.endswith("*")) for path, text in where.items()]),
            self._add_words([(None, text, SIDES.index(side or None)) for text, side in rule.sides.items()]),
            self._keep((rule.symbol or "").encode()),
            self._keep(compile_pattern(pattern).tobytes() if pattern else b""),
            self._tree.numbers[lists.pop()] if lists else 0,
            ord(rule.symbol_after or "\0"),
            not rule.fields,
            bool(rule.tz),
            *scale,
        )

    def read(self, data: Bytes, messages: Records, times_ns: Int64s, out: Buffers) -> int:
        size = min(int((messages["end"] - messages["start"]).max()), MESSAGE_BYTES_MAX)
        cells = np.empty((min(size // 2, MESSAGE_TICKS_MAX) + 1, len(self._paths) + 1, 2), np.int32)
        walls, tree = np.empty(len(out.ticks), np.int32), self._tree
        count = _read(
            data, messages, times_ns, *out, tree.nodes, tree.names, self._rules, self._words, constant(self._texts),
            self._is_strict, cells, np.empty(size, np.uint8), new_stack(), walls,
        )  # fmt: skip
        for number, zone in enumerate(self._zones):
            if zone and len(own := np.flatnonzero((walls[:count] == number) & (out.rows["fault"][:count] == 0))):
                # Of the two instants of an hour that comes twice, the one nearer to the message's arrival is meant.
                first_ns, last_ns = from_wall(out.ticks["time"][own], zone)
                near_ns = times_ns[out.rows["message"][own]]
                out.ticks["time"][own] = np.where(near_ns - first_ns > last_ns - near_ns, last_ns, first_ns)
                out.rows["fault"][own[first_ns > last_ns]] = SKIPPED_TIME
        return count


def _check(rule: Rule) -> None:
    if unknown := [name for name in rule.fields if name not in FIELDS]:
        raise ValueError(f"fields.{unknown[0]}: a tick has no such field. It has {', '.join(FIELDS)}")
    if rule.fields and ("symbol" in rule.fields) == bool(rule.symbol):
        raise ValueError("give either fields.symbol, which is a path, or a fixed symbol")
    if rule.fields and not rule.fields.keys() & {"price", "bid", "ask"}:
        raise ValueError("fields needs a price, a bid or an ask")
    if not set(rule.sides.values()) <= {"buy", "sell", ""}:
        raise ValueError('sides maps the feed\'s words to "buy", "sell" or ""')
    if rule.symbol_after and (len(rule.symbol_after) > 1 or not rule.symbol_after.isascii()):
        raise ValueError("symbol_after is one ASCII character")
