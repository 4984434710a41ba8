"""The command line. Commands import what they need as they run, so that each starts quickly."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import click

from ticklane import settings
from ticklane.errors import TicklaneError
from ticklane.settings import Settings

type Load = Callable[[], Settings]

_OPTIONS = {
    "nats": ("URL", "The broker; several, with commas.  [default: a private one]"),
    "store": ("URL", "The database.  [default: a private one]"),
    "http": ("HOST:PORT", f"The daemon's address.  [default: {settings.DEFAULT_HTTP}]"),
    "data": ("DIR", "The folder for spill files and private servers."),
    "name": ("INSTANCE", "This daemon's name in the store.  [default: main]"),
    "config": ("FILE", "The settings file.  [default: ticklane.toml]"),
}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="ticklane")
def main() -> None:
    """Market ticks from NATS, fresh to live subscribers and complete in TimescaleDB."""


def command(function: Callable[..., None]) -> click.Command:
    """Add a command whose first argument loads the settings, from the options that all commands share."""

    @functools.wraps(function)
    def run(**arguments: Any) -> None:
        shared = {name: arguments.pop(name) for name in _OPTIONS}
        try:
            function(functools.partial(settings.load, **shared), **arguments)
        except TicklaneError as error:
            raise click.ClickException(str(error)) from None

    made = main.command()(run)
    made.params += [click.Option([f"--{name}"], metavar=kind, help=text) for name, (kind, text) in _OPTIONS.items()]
    return made


@command
def run(load: Load) -> None:
    """Run the daemon. SIGHUP reloads the policy; SIGTERM writes what is held and exits."""
    load()
    from ticklane import daemon

    sys.exit(daemon.run(load))


@main.command()
@click.option("--seconds", type=click.FloatRange(0), help="Stop after this long.")
def demo(seconds: float | None) -> None:
    """Run a synthetic market through private servers, in a folder that is deleted afterwards."""
    from ticklane import demo

    try:
        demo.run(seconds)
    except TicklaneError as error:
        raise click.ClickException(str(error)) from None


@command
@click.option("--watch", is_flag=True, help="Keep it up to date.")
@click.option("--json", "as_json", is_flag=True, help="Print the reply as it is.")
def status(load: Load, watch: bool, as_json: bool) -> None:
    """Show the counts, the lanes and the sources."""
    from ticklane import observe

    observe.status(load(), watch=watch, as_json=as_json)


@command
@click.argument("series")
@click.option("-n", "--count", type=click.IntRange(1), help="Stop after this many messages.")
def tail(load: Load, series: str, count: int | None) -> None:
    """Print the live messages of SERIES, such as binance:BTCUSDT or 'binance:*', as lines of JSON."""
    from ticklane import observe

    observe.tail(load(), series, count)


@command
@click.argument("query", required=False)
def sql(load: Load, query: str | None) -> None:
    """Run QUERY on the store, and print a table, or CSV into a pipe. Without one, open psql."""
    from ticklane import sql

    sql.query(load(), query) if query else sql.shell(load())


@command
def config(load: Load) -> None:
    """Print the settings in force, secrets masked: the running daemon's, or those that it would start with."""
    from ticklane import observe

    observe.config(load())
