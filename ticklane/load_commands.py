"""The commands that bring files in."""

import contextlib
import signal
from pathlib import Path
from typing import Any

import click

from feeds.files.layouts import LAYOUTS
from lanes.choices import Choices
from ticklane.errors import TicklaneError
from ticklane.options import Load, command, subcommand
from ticklane.read_commands import json_option, limit_option, series
from ticklane.settings import Watch

_WATCH_ONLY = ("match", "quiet", "delete_after")


def _pairs(_: object, __: object, values: tuple[str, ...]) -> dict[str, str]:
    pairs = [
        pair.partition("=") for value in values for pair in (value.split(",") if value.count("=") > 1 else [value])
    ]
    if not all(field and column for field, _, column in pairs):
        raise click.BadParameter("write FIELD=COLUMN, for example price=ltp")
    return {field.strip(): column for field, _, column in pairs}


_map = click.option(
    "--map", multiple=True, metavar="FIELD=COLUMN", callback=_pairs, help="Name a field's column, or - for none."
)
_decimal = click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, where it is unclear.")


@command
@click.argument("paths", nargs=-1, metavar="PATH...", type=click.Path(exists=True, path_type=Path))
@click.option("--source", required=True, help="The source that the ticks belong to.")
@click.option("--symbol", help="The instrument, where no column names it.")
@click.option(
    "--format", type=click.Choice(list(LAYOUTS)), metavar="NAME", help=f"A vendor's layout: {', '.join(LAYOUTS)}."
)
@click.option("--columns", metavar="FIELD,...", help="The fields of a file without a header, with - to skip one.")
@_map
@click.option("--tz", metavar="ZONE", help="The zone of times that name none, such as Asia/Kolkata or +02:00.")
@click.option("--time-format", metavar="PATTERN", help="Such as '%d/%m/%Y %H:%M:%S'.")
@_decimal
@click.option(
    "--price-scale", type=click.FloatRange(0, min_open=True), help="For FIX: what to multiply prices by, such as 0.01."
)
@click.option("--symbol-tag", type=int, help="For FIX: the tag of the symbol.  [default: 55, 107 or 48]")
@click.option("--candles", type=click.Choice(["1m", "1d"]), help="The files hold OHLCV bars of this length.")
@click.option("--of", type=click.Choice(["trade", "mid"]), help="What the bars are of.  [default: trade]")
@click.option("--fill", is_flag=True, help="Load only what stored ticks do not cover, and close those gaps.")
@click.option(
    "--replace", is_flag=True, help="Remove the stored ticks of its spans and what it loaded before, and close gaps."
)
@click.option("--dry-run", is_flag=True, help="Show how the files are read. It needs no server.")
@click.option("--watch", metavar="DIR", help="Keep loading what appears in this folder tree.")
@click.option("--match", multiple=True, metavar="PATTERN", help="With --watch: only files of such a name.")
@click.option(
    "--quiet",
    metavar="DURATION",
    help=f"With --watch: how long a file has to stay the same.  [default: {Watch(source='', dir='').quiet}]",
)
@click.option(
    "--delete-after", metavar="DURATION", help="With --watch: delete files this long after a load without rejects."
)
def load(load: Load, paths: tuple[Path, ...], dry_run: bool, watch: str | None, **options: Any) -> None:
    """Load files, or folders of them, into history: CSV, TSV, JSON Lines or Parquet, packed or not."""
    settings, options = load(), {key: value for key, value in options.items() if value or key == "source"}
    if bool(paths) == bool(watch) or (watch and dry_run):
        raise click.UsageError("Give files or folders, or else --watch DIR without --dry-run.")
    if not watch and options.keys() & _WATCH_ONLY:
        raise click.UsageError("--match, --quiet and --delete-after go with --watch.")
    from ticklane import loading, logs

    logs.start()
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    if watch:
        from ticklane import watching

        with contextlib.suppress(KeyboardInterrupt):
            watching.run(settings, Watch(dir=watch, **options))
    else:
        (loading.dry_run if dry_run else loading.load)(settings, paths, Choices(**options))


@command
@click.option("--source", help="Only the files of this source.")
@limit_option
@json_option
def files(load: Load, source: str | None, limit: int | None, as_json: bool) -> None:
    """List the files that have been loaded or are being watched, with their state."""
    from ticklane import terminal
    from ticklane.intakes import with_intake

    names = ["source", "path", "state", "rows", "stored", "passed", "rejected", "reason"]
    names += ["size", "modified_ns", "updated_ns"] * as_json
    entries = with_intake(load(), lambda intake: intake.entries(source), claim=False)
    rows = [[getattr(entry, name) for name in names] for entry in entries[:limit]]
    terminal.print_rows(
        names, rows, [name in ("source", "path", "reason") for name in names], json_key="files" * as_json
    )


@subcommand(series, "import")
@click.argument("path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--source", help="The source of symbols that name none.")
@_map
@_decimal
def import_(load: Load, path: Path, source: str | None, map: dict[str, str], decimal: str | None) -> None:
    """Take descriptions and tick sizes from an instrument list, with symbol, description and tick_size."""
    from feeds.files.listings import read_listings
    from feeds.files.opening import members, refusing
    from lanes.choices import RefusedError
    from ticklane.intakes import with_intake

    try:
        with refusing():
            found = [read_listings(file, source, map, decimal) for file in members(path)]
    except RefusedError as error:
        raise TicklaneError(f"{path}: {error}") from None
    listings, bad = [one for some, _ in found for one in some], [item for _, lines in found for item in lines.items()]
    with_intake(load(), lambda intake: intake.describe(listings), claim=False)
    click.echo(f"Described {len(listings):,} series.")
    if bad:
        lines = [f"{path}:{line}: {why}" for line, why in bad[:10]]
        raise TicklaneError("\n".join([f"{len(bad):,} rows cannot be read:", *lines]))


def _add_status(name: str, status: str, meaning: str) -> None:
    def change(load: Load, match: str) -> None:
        from store import access, views
        from ticklane import sql

        with sql.editing(settings := load()) as connection:
            if not (count := access.set_status(connection, views.like(match), status, settings.policy().max_age_ns)):
                raise ValueError(f"No series matches {match!r}")
        click.echo(f"{count:,} series are now {status}")

    change.__doc__ = meaning
    subcommand(series, name)(click.argument("match")(change))


_add_status("pause", "paused", "Stop storing the series that MATCH. They still go live, and their history gets a gap.")
_add_status("resume", "active", "Make the series that MATCH active again.")
_add_status("retire", "retired", "Mark the series that MATCH as no longer traded. One that ticks again is active.")
