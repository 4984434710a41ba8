"""The commands that say who may read what."""

import json
from typing import Any
from urllib.parse import quote

import click

from lanes.access import ADMIN, METRICS, Access, check_party, inbox_of, prefix_of
from ticklane.errors import TicklaneError
from ticklane.options import Load, listing, main, subcommand
from ticklane.read_commands import json_option

_PATTERN_MAX = 300


def _party(_: object, __: object, text: str | None) -> str | None:
    try:
        return text if text is None else check_party(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def check_patterns(_: object, __: object, patterns: tuple[str, ...]) -> list[str]:
    for pattern in patterns:
        if not pattern.isprintable() or len(pattern) > _PATTERN_MAX or not {":", "*"} & set(pattern):
            raise click.BadParameter(f"{pattern[:100]!r} matches no series: write source:symbol, such as 'ebs:*'")
    return list(patterns)


def _print(names: list[str], rows: list[Any], json_key: str) -> None:
    from ticklane import terminal

    terminal.print_rows(names, rows, [name != "rate" for name in names], json_key=json_key)


_party_argument = click.argument("party", callback=_party)
_patterns = click.argument("patterns", nargs=-1, required=True, metavar="PATTERN...", callback=check_patterns)


@listing
@click.argument("party", required=False, callback=_party)
@json_option
def route(load: Load, party: str | None, as_json: bool) -> None:
    """Show which series each party may see."""
    from store import access
    from ticklane import sql

    with sql.editing(load()) as connection:
        rules = access.read(connection)
    rows = [[name, pattern, "route"] for name, patterns in rules.routes.items() for pattern in patterns]
    rows += [[name, f"{source}:*", "owner"] for source, name in rules.owners.items()]
    _print(["party", "pattern", "by"], sorted(row for row in rows if party in (None, row[0])), "routes" * as_json)


@subcommand(route, "add")
@_party_argument
@_patterns
def route_add(load: Load, party: str, patterns: list[str]) -> None:
    """Let a PARTY, such as acme/fx, see the series that match a PATTERN, such as 'ebs:*'."""
    from store import access
    from ticklane import sql

    with sql.editing(load()) as connection:
        access.add_routes(connection, party, patterns)
    click.echo(f"{party} now sees {', '.join(patterns)}")


@subcommand(route, "remove")
@_party_argument
@_patterns
def route_remove(load: Load, party: str, patterns: list[str]) -> None:
    """Take routes from a PARTY, each as it was added."""
    from store import access
    from ticklane import sql

    with sql.editing(load()) as connection:
        access.remove_routes(connection, party, patterns)
    click.echo(f"{party} no longer has {', '.join(patterns)}")


@listing
@json_option
def token(load: Load, as_json: bool) -> None:
    """Show the tokens for HTTP and WebSockets, without their secrets."""
    from store import access
    from ticklane import sql

    with sql.editing(load()) as connection:
        found = access.tokens(connection)
    rows = [[*row[:-2], *(time and time.isoformat(timespec="seconds") for time in row[-2:])] for row in found]
    _print(list(access.TOKEN_COLUMNS), rows, "tokens" * as_json)


@subcommand(token, "create")
@click.argument("party", required=False, callback=_party)
@click.option("--admin", is_flag=True, help="For every series, the pipeline and changes.")
@click.option("--metrics", is_flag=True, help="For /metrics alone.")
@click.option("--rate", type=click.IntRange(1, 10**6), default=100, show_default=True, help="Requests a second.")
@click.option("--note", help="What it is for.")
def token_create(load: Load, party: str | None, admin: bool, metrics: bool, rate: int, note: str | None) -> None:
    """Print a new token, once. From the first one on, every reader needs one."""
    from store import access
    from ticklane import sql

    if bool(party) + admin + metrics != 1:
        raise click.UsageError("Give one of a PARTY, --admin and --metrics.")
    with sql.editing(load()) as connection:
        click.echo(access.create_token(connection, party or (ADMIN if admin else METRICS), rate, note))
    click.echo("This is shown only now. Send it as `Authorization: Bearer`, or set TICKLANE_TOKEN.", err=True)


@subcommand(token, "revoke")
@click.argument("identity", metavar="ID")
def token_revoke(load: Load, identity: str) -> None:
    """End a token, and its WebSockets. Its ID is the part after tl_, which `token list` shows."""
    from store import access
    from ticklane import sql

    with sql.editing(load()) as connection:
        access.revoke_token(connection, identity := identity.removeprefix("tl_").partition("_")[0])
    click.echo(f"Revoked {identity}")


@subcommand(token, "purge")
def token_purge(load: Load) -> None:
    """Forget the revoked tokens. With none left, a daemon on loopback is open to every local reader again."""
    from store import access
    from ticklane import sql

    with sql.editing(load()) as connection:
        click.echo(f"Forgot {access.purge_tokens(connection):,} revoked tokens")


@main.group("access")
def access_() -> None:
    """Give a party its way in through NATS or SQL."""


@subcommand(access_, "nats")
@_party_argument
@click.option(
    "--durable", is_flag=True, help="Let it publish its own sources to JetStream too. Only for a trusted party."
)
def access_nats(load: Load, party: str, durable: bool) -> None:
    """Print the broker's `permissions` for a user who is confined to a PARTY."""
    from store import access
    from ticklane import sql

    with sql.editing(settings := load()) as connection:
        owners = Access(access.read(connection), settings.policy().owners).owners
    tiers, prefix = ("ticks", "durable")[: 1 + durable], prefix_of(party)
    own = [f"{tier}.{source}" for source in sorted(owners) if owners[source] == party for tier in tiers]
    permissions = {
        "publish": {"allow": [f"{prefix}ticklane.*", *own, *(f"{subject}.>" for subject in own)]},
        "subscribe": {"allow": [f"{prefix}live.>", f"{inbox_of(party)}.>"]},
    }
    print(json.dumps(permissions, indent=2))
    click.echo(
        f"Make this the `permissions` of its user. Its clients need the inbox prefix {inbox_of(party)}", err=True
    )


@subcommand(access_, "sql")
@_party_argument
@click.option("--revoke", is_flag=True, help="Remove the login.")
def access_sql(load: Load, party: str, revoke: bool) -> None:
    """Print the URL of a PARTY's read-only login, once. Run it again for a new password."""
    import psycopg

    from store import logins
    from ticklane import sql

    with sql.editing(load()) as connection:
        try:
            if revoke:
                logins.revoke(connection, party)
                return
            name, password = logins.create(connection, party)
        except psycopg.errors.InsufficientPrivilege as error:
            raise TicklaneError(
                f"{error.diag.message_primary}. This needs a role that has CREATEROLE and is, or is a member of, "
                "the daemon's. Name it in TICKLANE_STORE."
            ) from None
        host, port, database = connection.info.host, connection.info.port, quote(connection.info.dbname, safe="")
        host = f"[{host}]" if ":" in host else quote(host, safe="")
        click.echo(f"postgresql://{name}:{password}@{host}:{port}/{database}")
