"""`ticklane store copy`."""

import click
from rich.console import Console
from rich.progress import Progress, TextColumn

from store import clickhouse_table, ledger, moving
from ticklane import sql
from ticklane.errors import TicklaneError
from ticklane.settings import Settings


def copy(settings: Settings) -> None:
    if not settings.ticks_store:
        raise TicklaneError("Name the ClickHouse database with --ticks-store.")
    console, columns = Console(stderr=True), ("Copying", TextColumn("{task.completed:,.0f} ticks"))
    with (
        sql.editing(settings) as connection,
        Progress(*columns, console=console, disable=not console.is_terminal) as bar,
    ):
        client, task = clickhouse_table.Client(clickhouse_table.parse(settings.ticks_store)), bar.add_task("")
        has_moved = moving.copy(
            connection,
            client,
            settings.policy(),
            lambda count: bar.advance(task, count),
            lambda: not ledger.others(connection, ledger.Identity("", 0)),
        )
    if not has_moved:
        click.echo("The ticks so far are copied. Stop every daemon, and run this again to switch over.")
        return
    click.echo(
        f"Checked {bar.tasks[0].completed:,.0f} ticks, which are now in ClickHouse. Start with this --ticks-store."
    )
