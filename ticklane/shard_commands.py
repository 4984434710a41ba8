"""The commands that share the series among instances."""

import json
from typing import Any

import click

from ticklane import api, locate
from ticklane.options import Load, listing, subcommand
from ticklane.read_commands import json_option


def print_fleet(reply: dict[str, Any], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(reply))
        return
    from ticklane import terminal

    names = terminal.FLEET_COLUMNS
    terminal.print_rows(names, terminal.fleet_rows(reply), [name not in ("rate", "pending") for name in names])


def _change(load: Load, name: str, **parameters: object) -> Any:
    return json.loads(api.request(locate.daemon(load()), f"fleet/{name}", parameters, method="POST", timeout=700)[0])


@listing
@json_option
def shard(load: Load, as_json: bool) -> None:
    """Show the instances of the fleet, and each one's share. * is whatever is not assigned."""
    print_fleet(api.get_json(locate.daemon(load()), "fleet"), as_json=as_json)


@subcommand(shard)
@click.argument("match", metavar="PATTERN")
@click.argument("instance")
@json_option
def move(load: Load, as_json: bool, **parameters: str) -> None:
    """Give an INSTANCE a source ('cme:*'), the series that match a PATTERN, or whatever is not assigned ('*')."""
    print_fleet(_change(load, "move", **parameters), as_json=as_json)


@subcommand(shard)
@click.argument("instance")
@json_option
def drain(load: Load, instance: str, as_json: bool) -> None:
    """Move an INSTANCE's share away, and wait until it can be stopped with no gap."""
    print_fleet(_change(load, "drain", instance=instance), as_json=as_json)


@subcommand(shard)
@click.option("--dry-run", is_flag=True, help="Only show the moves.")
@json_option
def balance(load: Load, dry_run: bool, as_json: bool) -> None:
    """Measure each series' rate for three seconds, and even out the instances."""
    from ticklane import terminal

    reply, names = _change(load, "balance", dry_run=dry_run), ["match", "from", "to", "rate"]
    if as_json:
        print(json.dumps(reply))
    elif reply["moves"]:
        terminal.print_rows(names, [list(one.values()) for one in reply["moves"]], [name != "rate" for name in names])
    else:
        click.echo("The instances are even enough.")
