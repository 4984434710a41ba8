"""`ticklane sql`."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from store import access
from store.errors import StoreRefusedError
from store.schema import migrate
from ticklane import locate, programs
from ticklane.errors import TicklaneError
from ticklane.files import has_daemon
from ticklane.rules_of_access import save_copy
from ticklane.servers import private_store
from ticklane.settings import Settings, mask

_TEXT_TYPES = {psycopg.postgres.types[name].oid for name in ("text", "varchar", "bpchar", "name", "bytea")}


@contextlib.contextmanager
def connect(settings: Settings, *, may_create: bool = False) -> Iterator[psycopg.Connection[Any]]:
    """Connect to the store. A private one that no daemon is running is started for as long."""
    with contextlib.ExitStack() as stack:
        is_idle = (
            not settings.store
            and not has_daemon(settings.folder)
            and (may_create or (settings.folder / "store").is_dir())
        )
        url = (
            stack.enter_context(private_store(settings.folder, settings.cache_folder))
            if is_idle
            else locate.server_url(settings, "store")
        )
        if not url:
            raise TicklaneError(f"A load is using the private store in {settings.folder}. Wait, or start the daemon.")
        try:
            with psycopg.connect(url, autocommit=True, connect_timeout=5) as connection:
                connection.execute("set search_path = ticklane, public; set bytea_output = escape")
                yield connection
        except psycopg.Error as error:
            raise TicklaneError(mask(str(error).strip())) from None


@contextlib.contextmanager
def editing(settings: Settings) -> Iterator[psycopg.Connection[Any]]:
    """Connect to the store to change a rule, whether or not a daemon has run on it yet."""
    with connect(settings, may_create=True) as connection:
        try:
            connection.execute("reset search_path")
            migrate(connection)
            yield connection
            if not has_daemon(settings.folder) and (settings.folder / "access.json").exists():
                save_copy(settings.folder, access.read(connection))
        except (ValueError, StoreRefusedError) as error:
            raise TicklaneError(str(error)) from None


def query(settings: Settings, text: str) -> None:
    from ticklane import terminal

    with connect(settings) as connection:
        for cursor in connection.execute(text.encode()).results():
            if (result := cursor.pgresult) is None or not cursor.description:
                print(cursor.statusmessage)
                continue
            # Values are shown as the server spells them.
            names, columns = [column.name for column in cursor.description], range(result.nfields)
            rows = ([(result.get_value(row, c) or b"").decode() for c in columns] for row in range(result.ntuples))
            terminal.print_rows(names, rows, [column.type_code in _TEXT_TYPES for column in cursor.description])


def shell(settings: Settings) -> None:
    """Replace this process with psql. The password goes through the environment, which the process list hides."""
    options = {key: str(value) for key, value in conninfo_to_dict(locate.server_url(settings, "store")).items()}
    environment = os.environ | {"PGOPTIONS": "-c search_path=ticklane,public"}
    if "password" in options:
        environment["PGPASSWORD"] = options.pop("password")
    psql = shutil.which("psql") or programs.postgres_folder(settings.cache_folder, timescale=False) / "psql"
    os.execve(psql, ["psql", make_conninfo("", **options)], environment)
