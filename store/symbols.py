"""The table that maps each source's symbols to the firm's own."""

from lanes.table import SymbolMap
from store.schema import Connection, scalar


def version(connection: Connection) -> str:
    return str(scalar(connection, "select version from ticklane_private.symbols_version"))


def read(connection: Connection) -> SymbolMap:
    found: SymbolMap = {}
    for source, symbol, target in connection.execute("select * from ticklane_private.symbols order by 1, 2"):
        found.setdefault(source, {})[symbol] = target
    return found


def edit(connection: Connection, source: str, changes: dict[str, str | None]) -> None:
    """Set each symbol's target, or remove it."""
    with connection.transaction():
        connection.execute("update ticklane_private.symbols_version set version = gen_random_uuid()")
        connection.execute(
            "delete from ticklane_private.symbols where source = %s and symbol = any(%s)", [source, list(changes)]
        )
        connection.execute(
            """insert into ticklane_private.symbols
            select %s, * from unnest(%s::text[], %s::text[]) as n (symbol, target) where target is not null""",
            [source, list(changes), list(changes.values())],
        )
