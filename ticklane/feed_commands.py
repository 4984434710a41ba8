"""The commands around feeds: venues, the map of symbols, rejects, replays and the tick's schema."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from feeds.venues.descriptions import VENUES
from lanes import fields
from lanes.limits import SYMBOL_BYTES_MAX
from lanes.names import NAME, NAME_RULE
from lanes.units import SECOND, duration_ns
from ticklane import api
from ticklane.errors import TicklaneError
from ticklane.options import Load, command, listing, main, subcommand
from ticklane.read_commands import json_option, limit_option, span_options


def _source(_: object, __: object, name: str | None) -> str | None:
    if name is not None and not NAME.fullmatch(name):
        raise click.BadParameter(f"a source is {NAME_RULE}")
    return name


def _speed(_: object, __: object, text: str) -> float | None:
    try:
        return None if text == "max" else click.FloatRange(1e-6, 1e9)(text.removesuffix("x"))
    except click.BadParameter:
        raise click.BadParameter("write a multiple of real time, such as 10, or max") from None


def _seconds(_: object, __: object, text: str) -> float:
    try:
        return duration_ns(text) / SECOND
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@command
@click.argument("venue", type=click.Choice(list(VENUES)))
@click.argument("symbols", nargs=-1, required=True, metavar="SYMBOL...")
@click.option("--source", callback=_source, help="The source to publish as.  [default: the venue]")
@click.option("--durable", is_flag=True, help="Publish to JetStream, and keep a raw record there.")
@click.option(
    "--refresh", default="5m", show_default=True, callback=_seconds, help="How often to look for new listings."
)
@click.option("--url", help="Another WebSocket address of the venue.")
@click.option("--api", help="Another HTTP address of the venue.")
def feed(
    load: Load,
    venue: str,
    symbols: tuple[str, ...],
    source: str | None,
    durable: bool,
    refresh: float,
    **urls: str | None,
) -> None:
    """Take trades and best quotes from an exchange. A SYMBOL may be a pattern, such as '*-USD'."""
    from ticklane import feeding, logs

    logs.start()
    chosen, config = VENUES[venue], click.get_current_context().params["config"]
    chosen = chosen._replace(url=urls["url"] or chosen.url, api=(urls["api"] or chosen.api).rstrip("/"))
    feeding.feed(load(), config, venue, chosen, symbols, source=source or venue, durable=durable, refresh_s=refresh)


@command
@click.argument("what")
@click.option("--into", required=True, metavar="SOURCE", callback=_source, help="The source to play it as.")
@span_options()
@click.option("--speed", default="1", show_default=True, callback=_speed, help="A multiple of real time, or max.")
@click.option("--format", type=click.Choice(["ticks", "fix", *VENUES]), help="Of a file.  [default: that of --into]")
@click.option("--keep-times", is_flag=True, help="Leave the ticks their times. Old ones then do not go live.")
@click.option("--durable", is_flag=True, help="Publish to JetStream.")
def replay(
    load: Load, what: str, format: str | None, from_: str | None, to: str | None, keep_times: bool, **play: Any
) -> None:
    """Play WHAT into another source: stored series ('cme:*'), a source's raw record (cme), or a file of messages."""
    from feeds.times import parse_time
    from lanes.tick import LATEST, NEVER
    from ticklane import replaying

    try:
        span: dict[str, Any] = {
            "from_ns": parse_time(from_) if from_ else NEVER,
            "to_ns": parse_time(to) if to else LATEST,
        }
    except ValueError as error:
        raise TicklaneError(str(error)) from None
    replaying.replay(load(), what, format, replaying.Play(keeps_times=keep_times, **span, **play))


def _ask(load: Load, method: str, *arguments: object) -> Any:
    from ticklane.intakes import with_intake

    return with_intake(load(), lambda intake: getattr(intake, method)(*arguments), claim=False)


def _print(names: list[str], rows: list[list[Any]], json_key: str) -> None:
    from ticklane import terminal

    terminal.print_rows(
        names, rows, [name not in ("count", *api.TIMES) for name in names], json_key=json_key, times=api.TIMES
    )


@listing
@click.argument("source", required=False)
@json_option
def map_(load: Load, source: str | None, as_json: bool) -> None:
    """Show how each source's symbols are mapped to the firm's own."""
    found = _ask(load, "mapping").items()
    rows = [[name, *pair] for name, own in found if source in (None, name) for pair in own.items()]
    _print(["source", "symbol", "target"], rows, "map" * as_json)


def _edit(load: Load, source: str, changes: dict[str, str | None]) -> None:
    for text in (text for pair in changes.items() for text in pair if text is not None):
        if not text.isprintable() or not 0 < len(text.encode()) <= SYMBOL_BYTES_MAX:
            raise TicklaneError(f"{text[:140]!r} is not a symbol, which has 1 to {SYMBOL_BYTES_MAX} bytes of text")
    _ask(load, "edit_map", source, changes)


@subcommand(map_, "add")
@click.argument("source", callback=_source)
@click.argument("symbol")
@click.argument("target")
def map_add(load: Load, source: str, symbol: str, target: str) -> None:
    """From now on, take a SOURCE's SYMBOL as TARGET."""
    _edit(load, source, {symbol: target})
    click.echo(f"{source}:{symbol} is now taken as {source}:{target}")


@subcommand(map_, "remove")
@click.argument("source", callback=_source)
@click.argument("symbol")
def map_remove(load: Load, source: str, symbol: str) -> None:
    """Take a SYMBOL out of a SOURCE's map."""
    if symbol not in _ask(load, "mapping").get(source, {}):
        raise TicklaneError(f"The map of {source} has no {symbol}")
    _edit(load, source, {symbol: None})


@subcommand(map_, "import")
@click.argument("source", callback=_source)
@click.argument("path", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def map_import(load: Load, source: str, path: Path) -> None:
    """Add to a SOURCE's map the rows of a table whose header names symbol and target."""
    from feeds.files.listings import read_pairs
    from feeds.files.opening import File, refusing
    from lanes.choices import RefusedError

    try:
        with refusing():
            pairs = read_pairs(File(path))
    except RefusedError as error:
        raise TicklaneError(f"{path}: {error}") from None
    _edit(load, source, dict(pairs))
    click.echo(f"Mapped {len(pairs):,} symbols of {source}")


_which = click.option("--source", help="Only those of this source.")
_why = click.option("--reason", metavar="TEXT", help="Only those whose reason has this text.")


@listing
@_which
@_why
@limit_option
@json_option
def rejects(load: Load, source: str | None, reason: str | None, limit: int | None, as_json: bool) -> None:
    """Show what could not be read, by source and reason, with the newest of each."""
    rows = [
        [one.source, one.reason, one.count, one.first, one.last, one.position, one.example]
        for one in _ask(load, "reject_groups", source, reason)
    ]
    _print(["source", "reason", "count", "first", "last", "position", "example"], rows[:limit], "rejects" * as_json)


@subcommand(rejects, "replay")
@_which
@_why
def replay_rejects(load: Load, source: str | None, reason: str | None) -> None:
    """Read rejects again, after a fix. Those that can now be read are stored, and the rest stay."""
    from lanes.loading import replay_all
    from ticklane.intakes import with_intake

    counts = with_intake(load(), lambda intake: replay_all(intake, source, reason))
    click.echo(
        "{stored:,} stored, {duplicate:,} duplicates, {passed:,} passed over, {rejected:,} still rejected".format_map(
            counts
        )
    )
    if counts["from_files"]:
        click.echo(
            f"{counts['from_files']:,} are rows of files. Mend those, and load them again with --replace or --fill."
        )


@main.command()
@click.option(
    "--arrow", is_flag=True, help="The Arrow schema: as text on a terminal, and as a stream with no rows otherwise."
)
def schema(arrow: bool) -> None:
    """Print the JSON Schema of a tick."""
    if not arrow:
        click.echo(json.dumps(fields.json_schema(), indent=2, ensure_ascii=False))
    elif sys.stdout.isatty():
        click.echo(fields.arrow_schema().to_string(truncate_metadata=False))
    else:
        from lanes.tables import arrow_bytes

        sys.stdout.buffer.write(arrow_bytes(fields.arrow_schema().empty_table()))
