"""The job on Pathway's Rust engine. Usage: on_pathway.py NATS_URL STORE_URL"""

import sys
from urllib.parse import urlsplit

import pathway as pw

database = urlsplit(sys.argv[2])
login = {"host": database.hostname, "port": str(database.port), "dbname": database.path.lstrip("/")}
login |= {"user": database.username, "password": database.password}
schema = pw.schema_from_types(symbol=str, at=int, price=float, size=float, seq=int)
stream = pw.io.nats.read(
    sys.argv[1], "ticks.>", schema=schema, format="json", json_field_paths={"at": "/time"}, autocommit_duration_ms=100
)
pw.io.postgres.write(stream.with_columns(at=stream.at.dt.utc_from_timestamp("us")), login, "peer")
pw.run(monitoring_level=pw.MonitoringLevel.NONE)
