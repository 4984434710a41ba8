"""What the commands print."""

import csv
import json
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from lanes.names import FORMULA
from ticklane import api

_STATE_STYLES = {"live": "green", "catching_up": "yellow", "shedding": "bold red"}
_GAP = 3


def cell(value: object, style: str = "") -> Text:
    """Show a value as text, never as markup or control codes."""
    if isinstance(value, Text):
        return value
    text = "" if value is None else value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return Text("".join(char if char.isprintable() else repr(char)[1:-1] for char in text), style)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for number, header in enumerate(headers):
        result.add_column(cell(header), justify="left" if number < left else "right", overflow="fold")
    for row in rows:
        result.add_row(*map(cell, row))
    return result


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1, times: Collection[str] = ()
) -> None:
    """Spell the `times` out. Columns that do not fit go on in a table below, beside the first one again."""

    def spell(header: str, value: Any) -> Text:
        return cell(api.iso(int(value)) if header in times and value != "" else value)

    cells, console = [list(map(spell, headers, row, strict=True)) for row in rows], Console()
    widths = [max([len(header), *(row[at].cell_len for row in cells)]) + _GAP for at, header in enumerate(headers)]
    groups = [[0]]
    for at in range(1, len(headers)):
        if groups[-1][1:] and sum(widths[shown] for shown in [*groups[-1], at]) - _GAP > console.width:
            groups.append([0])
        groups[-1].append(at)
    for group in groups:
        some = ([row[at] for at in group] for row in cells)
        console.print(*[""] * (group is not groups[0]), table([headers[at] for at in group], some, left=left))


def print_rows(
    names: Sequence[str],
    rows: Iterable[Sequence[object]],
    texts: Sequence[bool],
    *,
    json_key: str = "",
    times: Collection[str] = (),
) -> None:
    """Print a table on a terminal, and CSV into a pipe, or else JSON as the reads give it.

    `texts` flags the columns that a spreadsheet must not run.
    """
    if json_key:
        print(json.dumps({json_key: [dict(zip(names, row, strict=True)) for row in rows]}))
        return
    if sys.stdout.isatty():
        print_table(names, rows, left=len(names), times=times)
        return
    output = csv.writer(sys.stdout, lineterminator="\n")
    output.writerow(names)
    for row in rows:
        output.writerow(
            re.sub(FORMULA, r"'\1", str(v or "")) if text else v for v, text in zip(row, texts, strict=True)
        )


def _ms(value: float | None) -> str:
    return "" if value is None else f"{value:z,.0f} ms" if abs(value) < 10_000 else f"{value / 1000:,.0f} s"


def _lane_row(lane: dict[str, Any]) -> list[object]:
    counts = [f"{lane['depth']:,}", f"{lane['spilled']:,}", f"{lane['busy']:.0%}", f"{lane['batch_size']:,}"]
    times = [_ms(lane[key]) for key in ("commit_ms", "live_age_ms", "store_lag_ms")]
    return [lane["lane"], cell(lane["state"], _STATE_STYLES[lane["state"]]), *counts, *times]


def _source_row(source: dict[str, Any]) -> list[object]:
    counts = [f"{source[key]:,.0f}" for key in ("rate", "ticks", "gated")]
    quiet = cell("" if source["silence_s"] is None else f"{source['silence_s']:,.0f} s", "bold red" * source["silent"])
    losses = ", ".join(f"{count:,} {reason}" for reason, count in source["losses"].items())
    return [source["source"], *counts, _ms(source["skew_ms"]), quiet, losses]


def status_view(status: dict[str, Any], *, with_sources: bool = True) -> Group:
    links = Text("  ").join(
        Text.assemble(f"{name} ", cell(state, "green" if state == "ok" else "bold red"))
        for name, state in status["links"].items()
    )
    lanes, sources = map(_lane_row, status["lanes"]), map(_source_row, status["sources"])
    return Group(
        Text.assemble((f"ticklane {status['name']}", "bold"), f"  up {status['uptime_s']:,} s  ", links),
        "",
        table(list(status["ticks"]), [[f"{count:,}" for count in status["ticks"].values()]], left=0),
        "",
        table(["lane", "state", "depth", "spilled", "busy", "batch", "commit", "live age", "store lag"], lanes, left=2),
        *[Group("", table(["source", "ticks/s", "ticks", "too old", "skew", "quiet for", "losses"], sources))]
        * with_sources,
        *(cell(source["warning"], "yellow") for source in status["sources"] if source["warning"]),
    )


FLEET_COLUMNS = ["instance", "state", "rate", "pending", "http", "share"]
_SHOWN_KEYS = 6


def fleet_rows(reply: dict[str, Any]) -> list[list[Any]]:
    def spelled(keys: list[str]) -> str:
        return " ".join(keys[:_SHOWN_KEYS]) + f" and {len(keys) - _SHOWN_KEYS:,} more" * (len(keys) > _SHOWN_KEYS)

    return [[*(one[name] for name in FLEET_COLUMNS[:-1]), spelled(one["share"])] for one in reply["instances"]]


def fleet_view(reply: dict[str, Any]) -> Table:
    return table(FLEET_COLUMNS, fleet_rows(reply))
