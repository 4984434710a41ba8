"""Delimited text, JSON Lines and Parquet, as blocks of columns."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from feeds.files.opening import File
from feeds.json_paths import Path, compile_paths, new_stack, pick_each
from lanes.choices import RefusedError
from lanes.kernel import Bytes, Int64s, constant, copy_bytes, kernel

SAMPLE_ROWS = 200
_TITLE_LINES_MAX = 50
_PARQUET_ROWS = 32_768
_CR, _LF = b"\r\n"
_NUMBER = re.compile(r"[-+$]?\.?\d[\d.,:/ -]*([eE][-+]?\d+)?|\d{4}-\d\d-\d\dT.*")
_BLANK = re.compile(rb'[\s,;|"\x1a]*')


class Block(NamedTuple):
    """Rows of the wanted columns. `lines` count from 0 within the block; `broken` ones gave no row, for a reason."""

    columns: list[Any]
    lines: Int64s
    line_count: int
    broken: dict[int, str]
    body: Callable[[int], bytes]


class Table(Protocol):
    """`header` names the columns, if the file does. Its first `skipped` lines hold no rows."""

    kind: str
    header: list[str] | None
    width: int
    skipped: int

    def sample(self, column: int) -> list[str]: ...

    def block(self, data: Any, wanted: Sequence[int]) -> Block:
        """Split some lines, or take a Parquet batch. Any thread may call it."""


@kernel
def _find_lines(data: Bytes, bounds: Int64s) -> int:
    count = 0
    for at in range(len(data)):
        byte = data[np.uint64(at)]
        if byte <= _CR and (byte == _LF or (byte == _CR and (at + 1 == len(data) or data[at + 1] != _LF))):
            count += 1
            bounds[count] = at + 1
    return count


def line_bounds(data: bytes) -> Int64s:
    """Give where each line starts, and where the last one ends."""
    bounds = np.empty(len(data) + 2, np.int64)
    count = _find_lines(constant(data), bounds)
    bounds[0], bounds[count + 1] = 0, len(data)
    return bounds[: count + 1 + (bounds[count] < len(data))].copy()


def is_blank(line: bytes) -> bool:
    return bool(_BLANK.fullmatch(line))


def _first_lines(data: bytes) -> list[str]:
    lines = data[: 1 << 17].splitlines()[: -1 if len(data) > 1 << 17 else None]
    return [line.decode(errors="replace") for line in lines[: _TITLE_LINES_MAX + SAMPLE_ROWS]]


def _split(lines: list[str], delimiter: str) -> list[list[str]]:
    return [next(csv.reader([line], delimiter=delimiter)) if '"' in line else line.split(delimiter) for line in lines]


class Delimited:
    """`score` counts the cells of a row that name a field."""

    def __init__(self, data: bytes, score: Callable[[Sequence[str]], int]) -> None:
        if b"\0" in data[:200]:
            raise RefusedError("it is not text: it is binary, or UTF-16 without a byte-order mark. Save it as UTF-8.")
        lines = _first_lines(data)
        filled = [line for line in lines[-20:] if line.strip()] or lines
        # A comma comes last, since it may be the decimal mark.
        splits = (d for d in "\t;|," if 2 * sum(len(row) > 1 for row in _split(filled, d)) >= len(filled))
        self._delimiter = next(splits, ",")
        self.kind = f"text, split at {self._delimiter!r}"
        rows = _split(lines, self._delimiter)
        self.header, self.skipped = self._find_header(rows, score)
        rows = [row for row in rows[self.skipped :] if "".join(row).strip()]
        self.width = Counter(map(len, rows)).most_common(1)[0][0] if rows else len(self.header or ())
        self._rows = [row for row in rows if len(row) == self.width]
        if self.header:
            self._fit_header(self.header)
        self._header_line = data.splitlines()[self.skipped - 1] if self.header else None

    def _find_header(
        self, rows: list[list[str]], score: Callable[[Sequence[str]], int]
    ) -> tuple[list[str] | None, int]:
        """Take the row that names the most fields, of those before the first that is clearly data."""
        numbers = [sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in row) for row in rows[:_TITLE_LINES_MAX]]
        data = next((at for at, count in enumerate(numbers) if count >= 2), len(numbers))
        scores = [score(row) * (not count) for row, count in zip(rows[:data], numbers, strict=False)]
        if any(scores):
            at = scores.index(max(scores))
            return [cell.strip() for cell in rows[at]], at + 1
        widest = max(map(len, rows[data : data + 1]), default=0)
        start = next((at for at in range(data) if numbers[at] and len(rows[at]) == widest), data if widest else 0)
        named = [row for row in rows[:start] if len(row) == widest and sum(bool(cell.strip()) for cell in row) > 1]
        return ([cell.strip() for cell in named[-1]] if named else None), start

    def _fit_header(self, header: list[str]) -> None:
        named = max(at + 1 for at, name in enumerate(header) if name)
        if self.width < named or (self.width > len(header) and any(any(row[len(header) :]) for row in self._rows)):
            raise RefusedError(
                f"its header has {len(header)} columns and its rows have {self.width}."
                + " If the numbers have decimal commas, save it with semicolons." * (self.width > named)
            )
        del header[self.width :]

    def sample(self, column: int) -> list[str]:
        return [row[column].strip() for row in self._rows]

    def block(self, data: bytes, wanted: Sequence[int]) -> Block:
        bounds, broken = line_bounds(data), dict[int, str]()
        names = [str(at) for at in range(self.width)]
        chosen = list(dict.fromkeys(names[at] for at in wanted))
        convert = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(chosen, pa.large_binary()), include_columns=chosen
        )
        tables = list(self._parse(pa.py_buffer(data), bounds, 0, len(bounds) - 1, names, convert, broken))
        table = pa.concat_tables(tables) if tables else pa.schema(convert.column_types).empty_table()
        lines = np.delete(np.arange(len(bounds) - 1), list(broken))

        def body(line: int) -> bytes:
            text = data[bounds[line] : bounds[line + 1]].rstrip(b"\r\n")
            # Files that were joined repeat their header.
            return b"" if text.removeprefix(b"\xef\xbb\xbf") == self._header_line else text

        return Block([table[names[at]].combine_chunks() for at in wanted], lines, len(bounds) - 1, broken, body)

    def _parse(
        self, data: Any, bounds: Int64s, first: int, end: int, names: list[str], convert: Any, broken: dict[int, str]
    ) -> Iterator[Any]:
        """Parse lines. A quote that is left open swallows the lines after it, so then each half is parsed alone."""
        ragged: dict[int, str] = {}

        def note(row: Any) -> str:
            ragged[first + row.number - 1] = f"the row has {row.actual_columns} columns, not {self.width}"
            return "skip"

        lines = data.slice(bounds[first], bounds[end] - bounds[first])
        read = pyarrow.csv.ReadOptions(use_threads=False, block_size=lines.size + 1, column_names=names)
        parse = pyarrow.csv.ParseOptions(delimiter=self._delimiter, ignore_empty_lines=False, invalid_row_handler=note)
        try:
            table = pyarrow.csv.read_csv(pa.BufferReader(lines), read, parse, convert)
        except pa.ArrowInvalid:
            table = None
        if table is not None and len(table) + len(ragged) == end - first:
            broken.update(ragged)
            yield table
        elif end - first == 1:
            broken[first] = "the row cannot be split into columns"
        else:
            for half in ((first, (first + end) // 2), ((first + end) // 2, end)):
                yield from self._parse(data, bounds, *half, names, convert, broken)


def _flatten(value: Any, path: Path = ()) -> Iterator[tuple[Path, str]]:
    if isinstance(value, dict) and len(path) < 4:
        for key, inner in value.items():
            yield from _flatten(inner, (*path, key))
    elif path:
        yield path, "" if value is None else str(value)


@kernel
def _gather(text: Bytes, cells: Any, cell: int, ends: Int64s, out: Bytes) -> None:
    ends[0] = 0
    for i in range(len(cells)):
        ends[i + 1] = copy_bytes(text, cells[i, cell, 0], cells[i, cell, 1], out, ends[i])


class JsonLines:
    """The keys of a sample are its columns. A tick's own field names count wherever they first appear."""

    kind, skipped = "JSON Lines", 0

    def __init__(self, data: bytes, own_names: Sequence[str]) -> None:
        lines, self._rows = data.splitlines(), list[dict[Path, str]]()
        for line in itertools.chain(lines[:SAMPLE_ROWS], lines[SAMPLE_ROWS :: len(lines) // 1_000 + 1]):
            try:
                self._rows.append(dict(_flatten(orjson.loads(line))))
            except orjson.JSONDecodeError:
                continue
        if not any(self._rows):
            raise RefusedError("it is JSON, but not JSON Lines, which has one object on each line")
        self._paths = list(dict.fromkeys(path for row in self._rows for path in row))
        self.header: list[str] | None = [".".join(path) for path in self._paths]
        self.unseen = {name: len(self._paths) + at for at, name in enumerate(own_names) if (name,) not in self._paths}
        self._paths += [(name,) for name in own_names]
        self.width = len(self._paths)

    def sample(self, column: int) -> list[str]:
        return [row.get(self._paths[column], "") for row in self._rows[:SAMPLE_ROWS]]

    def block(self, data: bytes, wanted: Sequence[int]) -> Block:
        bounds, paths = line_bounds(data), [self._paths[at] for at in wanted]
        tree, count = compile_paths(paths), len(bounds) - 1
        cells, faults = np.empty((count, len(paths) + 1, 2), np.int32), np.empty(count, np.int32)
        text = np.empty(len(data), np.uint8)
        pick_each(tree.nodes, tree.names, constant(data), bounds, cells, text, new_stack(), faults)
        cells, columns = cells[faults == 0], []
        for cell in map(paths.index, paths):
            ends, out = np.empty(len(cells) + 1, np.int64), np.empty(np.diff(cells[:, cell]).sum(), np.uint8)
            _gather(text, cells, cell, ends, out)
            columns.append(
                pa.Array.from_buffers(pa.large_binary(), len(cells), [None, *map(pa.py_buffer, (ends, out))])
            )
        broken = dict.fromkeys(np.flatnonzero(faults).tolist(), "the line is not one JSON object")
        return Block(
            columns, np.flatnonzero(faults == 0), count, broken, lambda at: data[bounds[at] : bounds[at + 1]].strip()
        )


def spelled(column: Any) -> list[str]:
    """Spell values. A timestamp's zone is left out, since this machine may not know it."""
    if column.type == pa.large_binary():
        return [(value or b"").decode(errors="replace") for value in column.to_pylist()]
    is_time = pa.types.is_timestamp(column.type)
    plain = column.cast(pa.timestamp(column.type.unit)) if is_time else column
    return [value or "" for value in plain.cast(pa.large_string()).to_pylist()]


class Parquet:
    kind, skipped = "Parquet", 0

    def __init__(self, file: File) -> None:
        self._file = pyarrow.parquet.ParquetFile(file.path, pre_buffer=False, buffer_size=1 << 20)
        self._names = [field.name for field in self._file.schema_arrow if not pa.types.is_nested(field.type)]
        # pandas gives this name to an index that has none.
        self.header: list[str] | None = [name.replace("__index_level_0__", "t") for name in self._names]
        self.width, self.row_count = len(self._names), self._file.metadata.num_rows
        self._first = next(self._file.iter_batches(SAMPLE_ROWS, columns=self._names, use_threads=False), None)

    def sample(self, column: int) -> list[str]:
        return [] if self._first is None else spelled(self._first[self._names[column]])

    def batches(self, wanted: Sequence[int]) -> Iterator[Any]:
        names = list(dict.fromkeys(self._names[at] for at in wanted))
        yield from self._file.iter_batches(_PARQUET_ROWS, columns=names, use_threads=False)

    def block(self, data: Any, wanted: Sequence[int]) -> Block:
        def body(row: int) -> bytes:
            return orjson.dumps({name: spelled(data[name].slice(row, 1))[0] for name in data.column_names})

        return Block([data[self._names[at]] for at in wanted], np.arange(len(data)), len(data), {}, body)
