"""Instrument lists, and maps of symbols."""

import numpy as np

from feeds.files import cells, headers
from feeds.files.opening import File
from feeds.files.reading import cells_scratch, find_style, open_table, pieces
from feeds.files.tables import is_blank, spelled
from feeds.rows import ROW
from lanes.choices import RefusedError
from lanes.limits import SYMBOL_BYTES_MAX
from lanes.loading import Listing
from lanes.names import split_series
from lanes.tick import PRICE, TICK

DESCRIPTION_MAX = 500


def _listing(source: str | None, row: dict[str, bytes], tick_size: float, is_faulty: bool) -> Listing:
    try:
        texts = {name: value.decode().strip() for name, value in row.items()}
    except UnicodeDecodeError:
        raise ValueError("the text is not UTF-8. Save the file as UTF-8.") from None
    source = texts.get("source") or source
    series = f"{source}:{texts['symbol']}" if source else texts["symbol"]
    if not source and ":" not in series:
        raise RefusedError("its symbols have no source. Pass --source.")
    if len(split_series(series)[1].encode()) > SYMBOL_BYTES_MAX or any("\0" in text for text in texts.values()):
        raise ValueError(f"the symbol is longer than {SYMBOL_BYTES_MAX} bytes, or the row holds a NUL character")
    if len(description := texts.get("description", "")) > DESCRIPTION_MAX:
        raise ValueError(f"the description is longer than {DESCRIPTION_MAX} characters")
    if is_faulty or tick_size <= 0 or np.isinf(tick_size):
        raise ValueError("the tick size is not a positive number")
    return Listing(series, description or None, None if np.isnan(tick_size) else tick_size)


def read_listings(
    file: File, source: str | None, chosen: dict[str, str], decimal: str | None
) -> tuple[list[Listing], dict[int, str]]:
    """Give the rows, and the reason for each line that cannot be read."""
    table, _ = open_table(file, headers.LISTING_NAMES, chosen)
    fields = headers.recognise(table.header or [], headers.LISTING_NAMES, chosen)
    if "symbol" not in fields or not fields.keys() & {"description", "tick_size"}:
        raise RefusedError(
            "it needs a header with a symbol, and a description or a tick_size. Name other columns with --map."
        )
    if table.header and table.header[fields["symbol"]].lower() == "series":
        source, fields = None, {name: at for name, at in fields.items() if name != "source"}
    style = find_style(table, [fields["tick_size"]] if "tick_size" in fields else [], decimal)
    listings, bad, first = [], dict[int, str](), 0
    for piece in pieces(file, table, list(fields.values()), lambda _: None):
        block = table.block(piece, list(fields.values()))
        columns = {name: cells.as_text(column) for name, column in zip(fields, block.columns, strict=True)}
        ticks, rows, faults = np.empty(len(block.lines), TICK), np.empty(len(block.lines), ROW), dict(block.broken)
        cells.begin_rows(ticks, rows)
        if "tick_size" in columns:
            cells.set_values(ticks, rows, PRICE, *columns.pop("tick_size"), style, cells_scratch())
        for at, line in enumerate(block.lines.tolist()):
            row = {name: text[ends[at] : ends[at + 1]].tobytes() for name, (ends, text) in columns.items()}
            try:
                if first + line >= table.skipped and not is_blank(block.body(line)):
                    listings.append(_listing(source, row, float(ticks["values"][at, PRICE]), bool(rows["fault"][at])))
            except ValueError as error:
                faults[line] = str(error)
        for line in (
            line for line in sorted(faults) if first + line >= table.skipped and not is_blank(block.body(line))
        ):
            bad[first + line + 1] = faults[line]
        first += block.line_count
    return listings, bad


def read_pairs(file: File) -> dict[str, str]:
    """Read a table of symbols and their targets. Any fault refuses it whole."""
    names = {"symbol": "symbol", "target": "target"}
    table, _ = open_table(file, names, {})
    if len(fields := headers.recognise(table.header or [], names, {})) < len(names):
        raise RefusedError("it needs a header that names symbol and target")
    pairs, first = dict[str, str](), 0
    for piece in pieces(file, table, list(fields.values()), lambda _: None):
        block = table.block(piece, list(fields.values()))
        texts = [[text.strip() for text in spelled(column)] for column in block.columns]
        rows = dict.fromkeys(block.broken, ("", "")) | dict(
            zip(block.lines.tolist(), zip(*texts, strict=True), strict=True)
        )
        for line, (symbol, target) in sorted(rows.items()):
            if first + line < table.skipped or is_blank(block.body(line)):
                continue
            if not symbol or not target or "\ufffd" in symbol + target or pairs.setdefault(symbol, target) != target:
                raise RefusedError(f"line {first + line + 1} needs a symbol and its one target, in UTF-8")
        first += block.line_count
    return pairs
