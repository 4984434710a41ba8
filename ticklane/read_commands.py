"""The commands that read, export and delete."""

import csv
import io
import itertools
import json
import sys
from collections.abc import Callable
from typing import Any

import click

from ticklane import api, locate
from ticklane.options import Load, command, listing

type Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_SHOWN_ROWS = 10

json_option = click.option("--json", "as_json", is_flag=True, help="Print the reply as JSON, a line for each page.")
limit_option = click.option("--limit", type=click.IntRange(1), help="Only so many.")
_point = click.option("--point", help="One point of a curve.")
_kind = click.option("--kind", type=click.Choice(["trades", "quotes"]))


def span_options(*, required: bool = False) -> Decorator:
    spelling = "an epoch time, or ISO 8601 with an offset."
    start = click.option("--from", "from_", metavar="TIME", required=required, help=f"Start, included: {spelling}")
    end = click.option("--to", metavar="TIME", required=required, help="End, excluded.")
    return lambda function: start(end(function))


def _named(series: str) -> dict[str, Any]:
    return {"match" if "*" in series or "?" in series else "series": series}


def _print_table(text: str) -> None:
    """Print CSV for a person: with readable times, and without the columns that are empty."""
    from ticklane import terminal

    header, *rows = csv.reader(io.StringIO(text))
    used = [at for at in range(len(header)) if not rows or any(row[at] for row in rows)]
    terminal.print_table([header[at] for at in used], ([row[at] for at in used] for row in rows), times=api.TIMES)


def _show(load: Load, name: str, *, as_json: bool, most: int | None = None, **parameters: Any) -> None:
    """Print a table on a terminal, and CSV into a pipe. Gaps go to standard error."""
    daemon = locate.daemon(load())
    parameters |= {"limit": most} if most else {}
    if as_json:
        cursor = None
        while True:
            print(json.dumps(reply := api.get_json(daemon, name, cursor=cursor, **parameters)))
            if most or not (cursor := reply.get("next")):
                return
    for number, (body, gaps) in enumerate(
        itertools.islice(api.pages(daemon, name, parameters | {"format": "csv"}), 1 if most else None)
    ):
        if sys.stdout.isatty():
            _print_table(body.decode())
        else:
            sys.stdout.buffer.write(body.partition(b"\n")[2] if number else body)
        for gap in gaps:
            click.secho(api.describe_gap(gap), err=True, fg="yellow")


@listing
@click.argument("match", default="*")
@click.option("--search", metavar="TEXT", help="Only those with this text in their name or description.")
@limit_option
@json_option
def series(load: Load, **options: Any) -> None:
    """List the series that MATCH a pattern such as 'binance:*'."""
    _show(load, "series", **options)


@command
@click.argument("series")
@json_option
def last(load: Load, series: str, **options: Any) -> None:
    """Show the newest values of a SERIES, or of those that match a pattern."""
    _show(load, "last", **_named(series), **options)


@command
@click.argument("series")
@click.option("--at", metavar="TIME", required=True)
@click.option("--max-age", metavar="DURATION", help="Leave out values older than this.")
@json_option
def asof(load: Load, series: str, **options: Any) -> None:
    """Show the newest values at or before a time, of a SERIES or a pattern."""
    _show(load, "asof", **_named(series), **options)


@command
@click.argument("series")
@span_options()
@_point
@_kind
@click.option("--with-quotes", is_flag=True, help="Give trades, each with the quote in force.")
@click.option("--limit", "most", type=click.IntRange(1), help="Only the first so many, up to 250,000.")
@json_option
def history(load: Load, **options: Any) -> None:
    """Show the ticks of a SERIES."""
    _show(load, "history", **options)


@command
@click.argument("series")
@click.option("--interval", default="1m", show_default=True, help="1s, 5m, 4h, 1d, 1w, 1mo and so on.")
@span_options()
@_point
@click.option("--of", type=click.Choice(["trade", "mid", "bid", "ask"]))
@click.option("--tz", metavar="ZONE", help="Whole days of this zone, in place of the class's session.")
@click.option("--limit", type=int, help="Only the newest so many.")
@json_option
def candles(load: Load, series: str, **options: Any) -> None:
    """Show the candles of a SERIES or a pattern."""
    _show(load, "candles", **_named(series), **options)


@command
@click.argument("match", default="*")
@click.option("--by", type=click.Choice(["change", "volume", "value"]), default="change", show_default=True)
@click.option("--limit", type=int, default=20, show_default=True)
@json_option
def movers(load: Load, **options: Any) -> None:
    """Show this session's leaders among the series that MATCH."""
    _show(load, "movers", **options)


@command
@click.argument("series", required=False)
@span_options()
@limit_option
@json_option
def gaps(load: Load, **options: Any) -> None:
    """Show the newest gaps, of one SERIES or of all."""
    _show(load, "gaps", **options)


@command
@click.argument("match")
@click.argument("file")
@span_options()
@_kind
def export(load: Load, match: str, file: str, **span: Any) -> None:
    """Write the ticks of the series that MATCH to FILE: a .csv, a .parquet, or - for CSV on standard output."""
    from ticklane import export

    export.export(locate.daemon(load()), match, file, span)


@command
@click.argument("series")
@span_options(required=True)
@_point
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def delete(load: Load, yes: bool, **span: Any) -> None:
    """Remove bad prints from a SERIES, and mend its candles. It shows them first."""
    daemon, count, shown = locate.daemon(load()), 0, list[list[str]]()
    for body, _ in api.pages(daemon, "history", span | {"format": "csv"}):
        header, *rows = csv.reader(io.StringIO(body.decode()))
        count, shown = count + len(rows), [*shown, *rows][:_SHOWN_ROWS]
    if not count:
        click.echo("There are no ticks in that span.")
        return
    csv.writer(text := io.StringIO()).writerows([header, *shown])
    _print_table(text.getvalue())
    if count > len(shown):
        click.echo(f"and {count - len(shown):,} more")
    if not yes:
        click.confirm(f"Delete {count:,} ticks of {span['series']} for good?", abort=True)
    deleted = json.loads(api.request(daemon, "history", span, method="DELETE", timeout=660)[0])["deleted"]
    click.echo(f"Deleted {deleted:,} ticks and mended the candles.")
