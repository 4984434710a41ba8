"""The command group, and the options that all commands share."""

import functools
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
