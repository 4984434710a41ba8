"""The command group, and the options that all commands share."""

import functools
import os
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
    "ticks_store": ("URL", "ClickHouse, for the ticks alone.  [default: the database]"),
    "http": ("HOST:PORT", f"The daemon's address.  [default: {settings.DEFAULT_HTTP}]"),
    "data": ("DIR", "The folder for spill files and private servers."),
    "name": ("INSTANCE", "This daemon's name in the store.  [default: main]"),
    "config": ("FILE", "The settings file.  [default: ticklane.toml]"),
}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="ticklane")
def main() -> None:
    """Market ticks from NATS, fresh to live subscribers and complete in TimescaleDB."""


class _WithDefault(click.Group):
    """A command that has others below it. Any other first word is an argument of its `list`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_named = args[:1] and (args[0] in self.commands or args[0] in ctx.help_option_names)
        return super().parse_args(ctx, args if is_named else ["list", *args])


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _hide_secrets(options: dict[str, str | None]) -> None:
    """Start again with any option that holds a password moved to the environment, which the process list hides."""
    secret = {
        key: value
        for key in ("nats", "store", "ticks_store")
        if (value := options[key]) and settings.mask(value) != value
    }
    words = list(map(_flag, secret))
    pairs = zip(["", *sys.orig_argv], sys.orig_argv, strict=False)
    kept = [word for before, word in pairs if before not in words and word.partition("=")[0] not in words]
    if kept != sys.orig_argv:
        os.execve(sys.executable, kept, os.environ | {f"TICKLANE_{key.upper()}": url for key, url in secret.items()})


def subcommand(group: click.Group, name: str | None = None) -> Callable[[Callable[..., None]], click.Command]:
    """Add a command whose first argument loads the settings, from the options that all commands share."""

    def add(function: Callable[..., None]) -> click.Command:
        @functools.wraps(function)
        def run(**arguments: Any) -> None:
            _hide_secrets(shared := {name: arguments.pop(name) for name in _OPTIONS})
            try:
                function(functools.partial(settings.load, **shared), **arguments)
            except TicklaneError as error:
                raise click.ClickException(str(error)) from None

        made = group.command(name)(run)
        made.params += [click.Option([_flag(key)], metavar=kind, help=text) for key, (kind, text) in _OPTIONS.items()]
        return made

    return add


command = subcommand(main)


def listing(function: Callable[..., None]) -> click.Group:
    """Add a command that lists things, and that has others below it."""
    epilog = "With no COMMAND it runs list, whose --help has the options."
    main.add_command(group := _WithDefault(function.__name__.rstrip("_"), help=function.__doc__, epilog=epilog))
    subcommand(group, "list")(function)
    return group
