"""Picks the values at some paths out of JSON documents, as text."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from feeds.json_syntax import (
    CLOSE_ARRAY,
    CLOSE_OBJECT,
    COMMA,
    NULL,
    OPEN_ARRAY,
    OPEN_OBJECT,
    QUOTE,
    has_word,
    peek,
    skip_colon,
    skip_space,
    skip_string,
    skip_value,
    unescape,
)
from feeds.rows import NOT_JSON, TOO_MANY
from lanes.kernel import Bytes, Int32s, Int64s, Records, constant, copy_bytes, inline, kernel, same_bytes, step
from lanes.limits import NESTING_MAX

# The step of a path that stands for each item of a list. Every item gets a row of cells.
EACH = "[]"

# Node 0 is the document. `index` is the number that a name spells, for a place in a list.
_NODE = np.dtype([(name, "i4") for name in ("name", "name_end", "index", "child", "sibling", "each", "cell")])
_NO_NODE = -1

type Path = tuple[str, ...]


def parse_path(text: str) -> Path:
    """Read `data.price`, `bids.0` or `data[].price`."""
    path = tuple(part for part in text.replace(EACH, f".{EACH}").split(".") if part)
    if not path or len(path) > NESTING_MAX or path.count(EACH) > 1:
        raise ValueError(f"{text!r} is not a path: write for example data.price, bids.0 or trades[].price")
    return path


class Paths(NamedTuple):
    """A tree of paths. The value at path number n goes to cell n."""

    nodes: Records
    names: Bytes
    numbers: dict[Path, int]


def compile_paths(paths: Sequence[Path]) -> Paths:
    numbers: dict[Path, int] = {(): 0}
    for path in paths:
        for length in range(1, len(path) + 1):
            numbers.setdefault(path[:length], len(numbers))
    nodes, names = np.full(len(numbers), _NO_NODE, _NODE), b""
    for path, number in numbers.items():
        node = nodes[number]
        node["cell"] = paths.index(path) if path in paths else _NO_NODE
        if path[-1:] == (EACH,):
            nodes[numbers[path[:-1]]]["each"] = number
        elif path:
            parent, name = nodes[numbers[path[:-1]]], path[-1].encode()
            node["name"], node["name_end"] = len(names), len(names := names + name)
            node["index"] = int(name) if name.isdigit() and len(name) < 9 else _NO_NODE
            node["sibling"], parent["child"] = parent["child"], number
    return Paths(nodes, constant(names), numbers)


@inline
def _member(nodes: Records, names: Bytes, parent: int, data: Bytes, start: int, end: int) -> int:
    node: int = nodes[parent]["child"]
    while node >= 0:
        name, name_end = nodes[node]["name"], nodes[node]["name_end"]
        if name_end - name == end - start and same_bytes(data, start, end, names, name):
            break
        node = nodes[node]["sibling"]
    return node


@inline
def _item(nodes: Records, parent: int, index: int) -> int:
    node: int = nodes[parent]["child"]
    while node >= 0 and nodes[node]["index"] != index:
        node = nodes[node]["sibling"]
    return node


@inline
def _keep(data: Bytes, at: int, end: int, text: Bytes, free: int) -> tuple[int, int]:
    """Copy a value, or the inside of a string. Give the place after it or a negated fault, and the end of the copy."""
    if peek(data, at, end) != QUOTE:
        after = skip_value(data, at, end)
        return after, free if after < 0 or has_word(NULL, data, at, end) else copy_bytes(data, at, after, text, free)
    after, escaped = skip_string(data, at, end)
    if after < 0:
        return after, free
    used = copy_bytes(data, at + 1, after - 1, text, free)
    used = unescape(text, free, used) if escaped else used
    return (after, used) if used >= 0 else (-NOT_JSON, free)


@inline
def _clear(cells: Int32s, row: int, owner: int) -> None:
    for cell in range(cells.shape[1]):
        cells[row, cell, 0] = cells[row, cell, 1] = 0
    cells[row, cells.shape[1] - 1, 0] = owner


@step
def pick(
    nodes: Records, names: Bytes, data: Bytes, at: int, end: int, cells: Int32s, first: int, text: Bytes, free: int,
    stack: Int32s,
) -> tuple[int, int]:  # fmt: skip
    """Fill row `first` of the cells for a document, and a further row for each item of a list on a path.

    A cell is a span of `text`, which is filled from `free` on. A row's last cell starts with its list's node, or 0.
    Give the end of the rows or a negated fault, and the end of the text.
    """
    depth, node, row, rows = 0, 0, first, first + 1
    _clear(cells, first, 0)
    at = skip_space(data, at, end)
    while True:
        byte, opened = peek(data, at, end), False
        if node < 0:
            at = skip_value(data, at, end)
        elif byte in (OPEN_OBJECT, OPEN_ARRAY) and max(nodes[node]["child"], nodes[node]["each"]) >= 0:
            stack[depth, 0], stack[depth, 1], stack[depth, 2] = node, -1 if byte == OPEN_OBJECT else 0, row
            depth, at, opened = depth + 1, at + 1, True
        elif nodes[node]["cell"] >= 0:
            cells[row, nodes[node]["cell"], 0] = free
            at, free = _keep(data, at, end, text, free)
            cells[row, nodes[node]["cell"], 1] = free
        else:
            at = skip_value(data, at, end)
        if at < 0:
            return at, free
        at = skip_space(data, at, end)
        while depth and peek(data, at, end) == (CLOSE_OBJECT if stack[depth - 1, 1] < 0 else CLOSE_ARRAY):
            depth, at, opened = depth - 1, skip_space(data, at + 1, end), False
        if not depth:
            return rows if at == end else -NOT_JSON, free
        if not opened:
            if peek(data, at, end) != COMMA:
                return -NOT_JSON, free
            at = skip_space(data, at + 1, end)
        parent, index, row = stack[depth - 1, 0], stack[depth - 1, 1], stack[depth - 1, 2]
        if index < 0:
            after = skip_string(data, at, end)[0] if peek(data, at, end) == QUOTE else -1
            node, at = _member(nodes, names, parent, data, at + 1, after - 1), skip_colon(data, after, end)
            if at < 0:
                return at, free
        elif nodes[parent]["each"] < 0:
            node, stack[depth - 1, 1] = _item(nodes, parent, index), index + 1
        elif rows == len(cells):
            return -TOO_MANY, free
        else:
            node, row, rows = nodes[parent]["each"], rows, rows + 1
            _clear(cells, row, node)


def new_stack() -> Int32s:
    return np.empty((NESTING_MAX + 1, 3), np.int32)


@kernel
def pick_each(
    nodes: Records, names: Bytes, data: Bytes, bounds: Int64s, cells: Int32s, text: Bytes, stack: Int32s, faults: Int32s
) -> None:
    """Fill one row for each of some objects that follow each other. No path may go through a list's items."""
    free = 0
    for i in range(len(faults)):
        rows, free = pick(nodes, names, data, bounds[i], bounds[i + 1], cells, i, text, free, stack)
        is_object = peek(data, skip_space(data, bounds[i], bounds[i + 1]), bounds[i + 1]) == OPEN_OBJECT
        faults[i] = rows < 0 or not is_object
