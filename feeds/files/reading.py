"""Works out how a file is to be read, and asks where a guess could be wrong."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.fields import scale_of
from feeds.files import cells, headers
from feeds.files.layouts import LAYOUTS, Layout, symbol_in
from feeds.files.opening import File, blocks, is_parquet
from feeds.files.tables import Block, Delimited, JsonLines, Parquet, Table, spelled
from feeds.rows import ROUNDED_TIME, ROW, TOO_NEW
from feeds.time_formats import HAS_CLOCK, HAS_OFFSET, compile_pattern, zone_of
from lanes.choices import Choices, RefusedError
from lanes.kernel import Bytes, Int64s, Records, constant
from lanes.names import NAME, NAME_RULE
from lanes.tick import TICK, VALUES, Ticks
from lanes.units import DAY

BAR_VALUES = ("open", "high", "low", "close", "volume", "count")
EPOCH = "%s"

# In each pattern, - also stands for / and a point. A time of day may follow in any usual form.
_YEAR_FIRST = ("%Y-%m-%d", "%Y%m%d", "%d-%b-%Y", "%d %b %Y", "%b %d, %Y", "%b %d %Y", "%d%b%Y", "%d-%b-%y", EPOCH)
_RIVALS = (("%d-%m-%Y", "%m-%d-%Y"), ("%d-%m-%y", "%m-%d-%y", "%y-%m-%d"))
_SURELY_COMMA = re.compile(r"^\W*0,|,(?!\d{3}\b)|\d{4},|\.\d{3}[.,]")
_SURELY_POINT = re.compile(r"^\W*0\.|\.(?!\d{3}\b)|\d{4}\.|,\d{3}[.,]")


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """`fields` gives each field its column. `symbol` is that of every row, if no column has one."""

    table: Table
    layout: Layout
    fields: dict[str, int]
    symbol: str | None
    time_format: str
    zone: tzinfo | None
    style: int
    # The fields that only the name of their column suggests, which the whole file has yet to bear out.
    guessed: dict[str, str]

    def block(self, data: Any) -> tuple[Block, dict[str, Any]]:
        return _split(self.table, self.fields, data)

    def describe(self) -> str:
        header = self.table.header or []
        names = {field: header[at] if at < len(header) else str(at + 1) for field, at in self.fields.items()}
        unseen = self.table.unseen.values() if isinstance(self.table, JsonLines) else ()
        columns = [f"{field}={name}" for field, name in names.items() if self.fields[field] not in unseen]
        time = "epoch times" if self.time_format == EPOCH else f"dates as {self.time_format}" * bool(self.time_format)
        notes = [
            self.table.kind,
            time,
            f"zone {self.zone}" * bool(self.zone),
            f"symbol {self.symbol}" * bool(self.symbol),
        ]
        return "; ".join(
            filter(None, [*notes, "decimal commas" * (self.style == cells.DECIMAL_COMMA), ", ".join(columns)])
        )


class FixLog:
    """Stands for a table where each line is a FIX message."""

    kind, skipped, header = "FIX messages", 0, None


def _split(table: Table, fields: dict[str, int], data: Any) -> tuple[Block, dict[str, Any]]:
    block = table.block(data, list(fields.values()))
    columns = dict(zip(fields, block.columns, strict=True))
    if "date" in columns:
        parts = [columns.pop("date"), columns["time"], pa.scalar(" ")]
        parts = [part if part.type == pa.large_binary() else part.cast(pa.large_string()) for part in parts]
        columns["time"] = pc.binary_join_element_wise(*(part.cast(pa.large_binary()) for part in parts))
    return block, columns


def read_times(column: Any, time_format: str, ticks: Ticks, rows: Records, *, by_wall: bool = False) -> Bytes:
    """Set the ticks' times, and give what each has said. One without an offset is still on the wall clock."""
    said = np.empty(len(ticks), np.uint8)
    if pa.types.is_timestamp(column.type):
        said[:] = HAS_CLOCK | HAS_OFFSET * (column.type.tz is not None)
        column = pc.local_timestamp(column) if by_wall and column.type.tz else column
        scale = 10 ** (3 * ("ns", "us", "ms", "s").index(column.type.unit))
        counts = column.view(pa.int64()).fill_null(-(2**63) + 1).to_numpy()
        ticks["time"] = counts.clip(-(2**63 - 1) // scale + 1, (2**63 - 1) // scale) * scale
    else:
        pattern = constant(b"") if time_format == EPOCH else _compiled(time_format)
        cells.set_times(ticks, rows, *cells.as_text(column), pattern, by_wall, said, cells_scratch())
        if pa.types.is_floating(column.type):
            # A float cannot hold nanoseconds, so it is rounded as a fractional JSON number is.
            ticks["time"] = (ticks["time"] + 500) // 1_000 * 1_000
    return said


_compiled = functools.cache(compile_pattern)


def cells_scratch() -> Bytes:
    return np.empty(2_048, np.uint8)


def _try(column: Any, time_format: str) -> tuple[Int64s, Any, Bytes]:
    ticks, rows = np.empty(len(column), TICK), np.zeros(len(column), ROW)
    said = read_times(column, time_format, ticks, rows)
    return ticks["time"], rows["fault"], said


def _quote(column: Any) -> str:
    values = spelled(column[:50])
    return next((value.strip()[:40] for value in values if any(map(str.isdigit, value))), "none")


def _find_time_format(column: Any, name: str) -> str:
    """Choose the pattern that reads the most. Where day and month could swap, the values have to rule that out."""
    few, counts = column[:50], dict[str, int]()
    for candidate in (*_YEAR_FIRST, *itertools.chain(*_RIVALS)):
        counts[candidate] = int((_try(few, candidate)[1] == 0).sum())
        if counts[candidate] == len(few):
            break
    if not counts[best := max(counts, key=counts.__getitem__)]:
        if (faults := _try(few, EPOCH)[1]).size and np.isin(faults, (ROUNDED_TIME, TOO_NEW)).any():
            return EPOCH
        raise RefusedError(
            f'the times in column "{name}" are in no known form (first: {_quote(column)}). '
            "Pass --time-format, for example --time-format '%d/%m/%Y %H:%M:%S', or --map time=COLUMN."
        )
    for rivals in (group for group in _RIVALS if best in group):
        (second, _), (most, best) = sorted((int((_try(column, one)[1] == 0).sum()), one) for one in rivals)[-2:]
        # One mistyped row must not decide.
        if most - second < (2 if most > 10 else 1):
            raise RefusedError(
                f'the order of day and month in column "{name}" is unclear (first: {_quote(column)}). '
                f"Pass --time-format '{rivals[0].replace('-', '/')}' or '{rivals[1].replace('-', '/')}'."
            )
    return best


def _find_zone(column: Any, name: str, time_format: str, chosen: str | None, choices: Choices) -> tzinfo | None:
    times_ns, faults, said = _try(column[:1_000], time_format)
    times_ns, said = times_ns[faults == 0], said[faults == 0]
    if choices.candles == "1d":
        if time_format == EPOCH and not chosen and (times_ns % DAY).any():
            raise RefusedError(f'the times in column "{name}" are not at midnight UTC. Pass --tz, to give them a date.')
        return zone_of(chosen or "UTC") if time_format == EPOCH else None
    if len(said) and (said & HAS_OFFSET).all() and not chosen:
        return None
    if not (chosen := chosen or ("UTC" if re.search(r"(?i)(?<![a-z])(gmt|utc)(?![a-z]|\s*[-+]\s*\d)", name) else None)):
        if 2 * np.count_nonzero(said & HAS_OFFSET) >= len(said):
            return None
        raise RefusedError(
            f'the times in column "{name}" have no zone (first: {_quote(column)}). '
            "Pass --tz, for example --tz UTC or --tz Asia/Kolkata."
        )
    return zone_of(chosen)


def find_style(table: Table, numeric: list[int], chosen: str | None) -> int:
    if chosen:
        return cells.DECIMAL_COMMA if chosen == "," else cells.GROUPED
    values = [value for column in numeric for value in table.sample(column)]
    if not (with_commas := [value for value in values if "," in value]):
        return cells.GROUPED if any(map(_SURELY_POINT.search, values[:: len(values) // 50 + 1])) else cells.PLAIN
    commas, points = (sum(map(bool, map(sure.search, values))) for sure in (_SURELY_COMMA, _SURELY_POINT))
    if min(commas, points) * 10 >= max(commas, points):
        raise RefusedError(
            f"it is unclear whether the comma in {with_commas[0][:40]} marks decimals or thousands. "
            "Pass --decimal , or --decimal ."
        )
    return cells.DECIMAL_COMMA if commas > points else cells.GROUPED


def _by_position(table: Table, variants: str, option: str) -> dict[str, int]:
    lists = [[name.strip() for name in variant.split(",")] for variant in variants.split("|")]
    filled = next((at + 1 for at in reversed(range(table.width)) if any(table.sample(at))), 0)
    for names in lists:
        if filled <= len(names) <= table.width:
            return {name: at for at, name in enumerate(names) if name != "-"}
    raise RefusedError(f"its rows have {table.width} columns, and {option} has {len(lists[0])}.")


def _find_fields(table: Table, layout: Layout, choices: Choices) -> dict[str, int]:
    names, needed = (headers.BAR_NAMES, ["close"]) if choices.candles else (headers.TICK_NAMES, ["price", "bid", "ask"])
    if choices.columns:
        return _by_position(table, choices.columns, "--columns")
    fields = headers.recognise(table.header, names, choices.map) if table.header else {}
    has_time = "time" in fields or "date" in fields
    if layout.columns and not (has_time and fields.keys() & needed):
        return _by_position(table, layout.columns, f"--format {choices.format}")
    if not table.header:
        raise RefusedError(
            f"it has no header. Pass --format with one of {', '.join(LAYOUTS)}, "
            "or for example --columns time,price,size."
        )
    lacking = [name for name in BAR_VALUES[:4] if name not in fields] if choices.candles else []
    if missing := "time" if not has_time else needed[0] if not fields.keys() & needed else "".join(lacking[:1]):
        has_bars = not choices.candles and "close" in headers.recognise(table.header, headers.BAR_NAMES, {})
        advice = "If it holds bars, pass --candles 1m or 1d; otherwise" if has_bars and has_time else "Pass"
        raise RefusedError(
            f"no column is known as the {missing}. There are: {', '.join(table.header)[:500]}. "
            f"{advice} --map {missing}=COLUMN."
        )
    if not choices.candles and not layout.columns:
        headers.refine(fields, table.header, choices.map, table.sample)
    return fields


def open_table(file: File, names: dict[str, str], chosen: dict[str, str]) -> tuple[Table, bytes]:
    """Give a file's table, and its first lines if it is text."""
    if is_parquet(file):
        return Parquet(file), b""
    some = itertools.islice(blocks(file), 2)
    data = next(some, b"")
    data += next(some, b"") if len(data) < 1 << 17 else b""
    if re.match(rb'\s*(\[\s*)?\{\s*"', data):
        return JsonLines(
            data, [name for name in names if name not in ("date", "time", "symbol", "buyer_is_maker")]
        ), data
    return Delimited(data or b"\n", lambda row: headers.score(row, names, chosen)), data


def pieces(file: File, table: Table, wanted: list[int], advance: Callable[[float], None]) -> Iterator[Any]:
    """Yield what `table.block` takes."""
    if not isinstance(table, Parquet):
        yield from blocks(file, advance)
        return
    done = 0
    for batch in table.batches(wanted):
        yield batch
        advance((done := done + len(batch)) / table.row_count)


def check_choices(choices: Choices) -> None:
    """Raise ValueError for options that no file could meet."""
    names = headers.BAR_NAMES if choices.candles else headers.TICK_NAMES
    columns = [name for name in map(str.strip, (choices.columns or "-").split(",")) if name != "-"]
    if not NAME.fullmatch(choices.source):
        raise ValueError(f"--source: a name is {NAME_RULE}")
    if unknown := [name for name in (*choices.map, *columns) if name not in names]:
        raise ValueError(f"{unknown[0]!r} is not a field. There are: {', '.join(names)}")
    has_values = set(BAR_VALUES[:4]) <= set(columns) if choices.candles else {"price", "bid", "ask"} & set(columns)
    if choices.columns and not (has_values and {"time", "date"} & set(columns) and len(set(columns)) == len(columns)):
        values = "open, high, low and close" if choices.candles else "a price, bid or ask"
        raise ValueError(f"--columns needs a time and {values}, and each field only once")
    if choices.format and (choices.format not in LAYOUTS or choices.candles):
        raise ValueError(f"--format is for ticks, and one of {', '.join(LAYOUTS)}")
    if choices.format != "fix" and (choices.price_scale or choices.symbol_tag):
        raise ValueError("--price-scale and --symbol-tag go with --format fix")
    scale_of(choices.price_scale or 1)
    if choices.fill and choices.replace:
        raise ValueError("--fill and --replace exclude each other")
    for option, text, read in (("--tz", choices.tz, zone_of), ("--time-format", choices.time_format, compile_pattern)):
        try:
            _ = text in (None, EPOCH) or read(str(text))
        except ValueError as error:
            raise ValueError(f"{option}: {error}") from None


def find_reading(file: File, choices: Choices) -> Reading | None:
    """None means that the file has no rows."""
    if choices.format == "fix":
        nothing: dict[str, Any] = {
            "fields": {},
            "symbol": None,
            "time_format": "",
            "zone": None,
            "style": cells.PLAIN,
            "guessed": {},
        }
        return Reading(table=FixLog(), layout=Layout(), **nothing)  # type: ignore[arg-type]
    table, data = open_table(file, headers.BAR_NAMES if choices.candles else headers.TICK_NAMES, choices.map)
    if not table.width or not table.sample(0):
        return None
    layout = LAYOUTS[choices.format] if choices.format else Layout()
    if table.header and table.header[:2] == ["<DATE>", "<TIME>"] and not choices.candles:
        layout = LAYOUTS["mt5"]
    fields = _find_fields(table, layout, choices)
    headers.settle_times(fields, table.sample)
    if isinstance(table, JsonLines):
        fields = {name: at for name, at in table.unseen.items() if name not in choices.map} | fields
    symbol = None if "symbol" in fields else choices.symbol or symbol_in(file.name, layout)
    if "symbol" not in fields and not symbol:
        raise RefusedError(
            "neither a column nor the file's name gives the symbol. Pass --symbol, or --map symbol=COLUMN."
        )
    time_format, zone = _find_times(file, table, data, fields, layout, choices)
    numeric = [at for field, at in fields.items() if field in (*VALUES, *BAR_VALUES)]
    style = find_style(table, numeric, choices.decimal)
    guessed = {} if choices.columns or layout.columns else headers.guesses(fields, table.header or [], choices.map)
    return Reading(
        table=table,
        layout=layout,
        fields=fields,
        symbol=symbol,
        time_format=time_format,
        zone=zone,
        style=style,
        guessed=guessed,
    )


def _find_times(
    file: File, table: Table, data: bytes, fields: dict[str, int], layout: Layout, choices: Choices
) -> tuple[str, tzinfo | None]:
    own: dict[str, int] = {field: fields[field] for field in ("date", "time") if field in fields}
    name = " ".join(table.header[at] if table.header and at < len(table.header) else str(at + 1) for at in own.values())

    def times(piece: Any) -> Any:
        block, columns = _split(table, own, piece)
        return columns["time"][int(block.lines.searchsorted(table.skipped)) :]

    first = next(table.batches(list(own.values()))) if isinstance(table, Parquet) else data
    column = times(first[: first.rfind(b"\n", 0, 1 << 14) + 1 or None] if first is data else first)
    column = column if len(column) else times(first)
    time_format = choices.time_format or ""
    if not time_format and not pa.types.is_timestamp(column.type):
        try:
            fits = layout.time_format and (_try(column, layout.time_format)[1] == 0).any() and "/" not in _quote(column)
            time_format = str(layout.time_format) if fits else _find_time_format(column, name)
        except RefusedError:
            time_format = _find_time_format(times(first), name)
    times_ns, faults, said = _try(column, time_format)
    is_daily = len(said) and not (said[faults == 0] & HAS_CLOCK).any() and (faults == 0).any()
    if (
        is_daily
        and not choices.candles
        and not fields.keys() & {"symbol", "point"}
        and 2 * len(set(times_ns)) <= len(said)
    ):
        raise RefusedError(
            f'the column "{name}" has dates with no time of day. Pass --map date=COLUMN --map time=COLUMN.'
        )
    is_local = bool(re.search("(?i)local", name))
    return time_format, _find_zone(column, name, time_format, choices.tz or (None if is_local else layout.tz), choices)
