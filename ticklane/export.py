"""`ticklane export`: any span of any series to CSV or Parquet, a page at a time."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet
from rich.console import Console
from rich.progress import Progress, TextColumn

from lanes.tables import csv_bytes
from ticklane import api, client
from ticklane.errors import TicklaneError

_PAGE_ROWS = 100_000


@contextlib.contextmanager
def _writer(target: str) -> Iterator[Callable[[Any], None]]:
    """Give a function that appends a table. A file only takes its name once it is whole."""
    path, draft = Path(target), Path(f"{target}.part")
    if target != "-" and path.suffix.lower() not in (".csv", ".parquet"):
        raise TicklaneError(f"{target}: the name has to end in .csv or .parquet, or be - for CSV on standard output")
    parquet: list[Any] = []
    written = False

    def write(table: Any) -> None:
        nonlocal written
        if path.suffix.lower() == ".parquet":
            parquet[:] = parquet or [
                stack.enter_context(pyarrow.parquet.ParquetWriter(output, table.schema, compression="zstd"))
            ]
            parquet[0].write_table(table)
        else:
            at = table.column_names.index("time")
            output.write(csv_bytes(table.set_column(at, "time", table["time"].cast(pa.int64())), header=not written))
        written = True

    try:
        with contextlib.ExitStack() as stack:
            output = sys.stdout.buffer if target == "-" else stack.enter_context(draft.open("wb"))
            yield write
        if target != "-":
            draft.replace(path)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise TicklaneError(f"{target}: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)


def export(daemon: api.Endpoint, match: str, target: str, span: dict[str, Any]) -> None:
    # A name that matches nothing is tried as a series, which gets it the daemon's suggestions.
    listed = api.get_json(daemon, "series", match=match)["series"] or [{"series": match}]
    console, rows, said = Console(stderr=True), 0, set[str]()
    columns = (*Progress.get_default_columns(), TextColumn("{task.fields[rows]:,} ticks"))
    with _writer(target) as write, Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        task = progress.add_task("Exporting", total=len(listed), rows=0)
        for number, entry in enumerate(listed):
            source, _, symbol = entry["series"].partition(":")
            first_ns = None
            for table, gaps in client.tables(
                daemon, "history", span | {"series": entry["series"], "limit": _PAGE_ROWS}, 60
            ):
                names = {"source": pa.repeat(source, len(table)), "symbol": pa.repeat(symbol, len(table))}
                write(pa.table(names | dict(zip(table.column_names, table.columns, strict=True))))
                for text in sorted(
                    {f"{gap['source'] or '*'}:{gap['symbol'] or '*'}: {api.describe_gap(gap)}" for gap in gaps} - said
                ):
                    said.add(text)
                    console.print(text, markup=False, highlight=False, soft_wrap=True)
                if len(table):
                    rows, first_ns, last_ns = (
                        rows + len(table),
                        first_ns or table["time"][0].value,
                        table["time"][-1].value,
                    )
                    share = (last_ns - first_ns) / max((entry["last_seen"] or 0) - first_ns, 1)
                    progress.update(task, completed=number + min(share, 1), rows=rows)
            progress.update(task, completed=number + 1)
    console.print(f"Exported {rows:,} ticks of {len(listed):,} series", highlight=False)
