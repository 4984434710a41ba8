"""The command line. Commands import what they need as they run, so that each starts quickly."""

import sys

import click

from ticklane import access_commands, feed_commands, load_commands, read_commands, shard_commands
from ticklane.errors import TicklaneError
from ticklane.options import Load, command, main, subcommand

__all__ = ["access_commands", "feed_commands", "load_commands", "main", "read_commands", "shard_commands"]


@command
def run(load: Load) -> None:
    """Run the daemon. SIGHUP reloads the policy; SIGTERM writes what is held and exits."""
    load()
    from ticklane import daemon

    sys.exit(daemon.run(load))


@main.command()
@click.option("--seconds", type=click.FloatRange(0), help="Stop after this long.")
@click.option("--burst", is_flag=True, help="Fire a tenfold burst after five seconds, as the key b does.")
@click.option("--stall", is_flag=True, help="Stall the store after five seconds, as the key s does.")
def demo(seconds: float | None, burst: bool, stall: bool) -> None:
    """Run a synthetic market through private servers, in a folder that is deleted afterwards."""
    from ticklane import demo

    try:
        demo.run(seconds, "b" * burst + "s" * stall)
    except TicklaneError as error:
        raise click.ClickException(str(error)) from None


@command
@click.option("--watch", is_flag=True, help="Keep it up to date.")
@click.option("--json", "as_json", is_flag=True, help="Print the reply as it is.")
@click.option("--fleet", is_flag=True, help="Show every instance, in place of this one's details.")
def status(load: Load, watch: bool, as_json: bool, fleet: bool) -> None:
    """Show the counts, the lanes and the sources."""
    from ticklane import observe

    observe.status(
        load(), watch=watch, as_json=as_json, of_fleet=fleet, name=click.get_current_context().params["name"]
    )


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


@main.group("store")
def store_() -> None:
    """Look after the store."""


@subcommand(store_)
def copy(load: Load) -> None:
    """Move the ticks from PostgreSQL to the --ticks-store. It can run beside the daemon, and goes on where it ended."""
    from ticklane import copying

    copying.copy(load())


@command
def config(load: Load) -> None:
    """Print the settings in force, secrets masked: the running daemon's, or those that it would start with."""
    from ticklane import observe

    observe.config(load())
