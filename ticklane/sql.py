"""`ticklane sql`."""

import csv
import os
import re
import shutil
import sys

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from rich.console import Console

from lanes.names import FORMULA
from ticklane import locate, programs, terminal
from ticklane.errors import TicklaneError
from ticklane.settings import Settings, mask

_TEXT_TYPES = {psycopg.postgres.types[name].oid for name in ("text", "varchar", "bpchar", "name", "bytea")}


def query(settings: Settings, text: str) -> None:
    try:
        with psycopg.connect(locate.server_url(settings, "store"), autocommit=True, connect_timeout=5) as connection:
            connection.execute("set search_path = ticklane, public; set bytea_output = escape")
            for cursor in connection.execute(text.encode()).results():
                if (result := cursor.pgresult) is None or not cursor.description:
                    print(cursor.statusmessage)
                    continue
                # Values are shown as the server spells them.
                names, columns = [column.name for column in cursor.description], range(result.nfields)
                rows = ([(result.get_value(row, c) or b"").decode() for c in columns] for row in range(result.ntuples))
                if sys.stdout.isatty():
                    Console().print(terminal.table(names, rows, left=len(names)))
                else:
                    texts = [column.type_code in _TEXT_TYPES for column in cursor.description]
                    output = csv.writer(sys.stdout, lineterminator="\n")
                    output.writerow(names)
                    output.writerows(
                        [re.sub(FORMULA, r"'\1", v) if text else v for v, text in zip(row, texts, strict=True)]
                        for row in rows
                    )
    except psycopg.Error as error:
        raise TicklaneError(mask(str(error).strip())) from None


def shell(settings: Settings) -> None:
    """Replace this process with psql. The password goes through the environment, which the process list hides."""
    options = {key: str(value) for key, value in conninfo_to_dict(locate.server_url(settings, "store")).items()}
    environment = os.environ | {"PGOPTIONS": "-c search_path=ticklane,public"}
    if "password" in options:
        environment["PGPASSWORD"] = options.pop("password")
    psql = shutil.which("psql") or programs.postgres_folder(settings.cache_folder, timescale=False) / "psql"
    os.execve(psql, ["psql", make_conninfo("", **options)], environment)
