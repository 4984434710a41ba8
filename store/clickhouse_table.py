"""The connection to ClickHouse, and the layout of its table of ticks."""

import contextlib
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import psycopg
import pyarrow as pa

from lanes.table import SeriesTable
from lanes.tick import BUY, NO_SEQ, SELL, VALUES, Ticks, blank_ticks
from lanes.units import DAY
from store.errors import StoreRefusedError

TIME_NS = "toUnixTimestamp64Nano(time)"
DAY_OF = f"intDiv({TIME_NS} - positiveModulo({TIME_NS}, {DAY}), {DAY})"
RECORD = f"{TIME_NS} as time_ns, arrival, seq, side, {', '.join(VALUES)}"
_NAME = re.compile(r"\w{1,64}")
# docs/performance.md says how these were chosen. An absent value is NaN, or for `seq` the least integer.
_RISING, _PLAIN = "codec(Delta, ZSTD(1))", "codec(ZSTD(1))"
_COLUMNS = {
    "series": "Int64 codec(LZ4)",
    "time": "DateTime64(9, 'UTC') codec(GCD, Delta, ZSTD(1))",
    "arrival": f"Int64 {_RISING}",
    "seq": f"Int64 default toInt64('{NO_SEQ}') {_RISING}",
    "side": f"Int8 {_PLAIN}",
    **dict.fromkeys(VALUES, f"Float64 default nan {_PLAIN}"),
    **dict.fromkeys(("source", "symbol", "point"), f"LowCardinality(String) {_PLAIN}"),
    "batch": "Int64 codec(LZ4)",
}
# A commit has to be real, since upstream data is deleted after it. Compact parts have one file to sync.
_TABLE_SETTINGS = "fsync_after_insert = 1, fsync_part_directory = 1, min_bytes_for_wide_part = 33554432"
# Merging many parts at once takes half the work. A day that has ended is merged whole.
_TABLE_SETTINGS += """, min_parts_to_merge_at_once = 24, min_age_to_force_merge_seconds = 3600,
    min_age_to_force_merge_on_partition_only = 1"""
_ANSWER_S = 60


class Address(NamedTuple):
    options: dict[str, Any]
    database: str
    cluster: str | None


def parse(url: str) -> Address:
    """The URL is not repeated in an error, since it may hold a password."""
    try:
        import clickhouse_connect  # noqa: F401
    except ImportError:
        raise StoreRefusedError("ticks_store: it needs an extra: pip install 'ticklane[clickhouse]'") from None
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        query, path = dict(urllib.parse.parse_qsl(parts.query)), urllib.parse.unquote(parts.path)
        cluster, database = query.pop("cluster", None), path.strip("/") or "ticklane"
        if parts.scheme == "chdb" and path and not parts.netloc and not parts.query:
            return Address({"interface": "chdb", "path": path}, "ticklane", None)
        is_named = _NAME.fullmatch(database) and _NAME.fullmatch(cluster or "_") and not query
        if parts.scheme in ("clickhouse", "clickhouses") and parts.hostname and is_named:
            user, password = (urllib.parse.unquote(text or "") for text in (parts.username, parts.password))
            options = {"host": parts.hostname, "port": parts.port or 0, "secure": parts.scheme == "clickhouses"}
            options |= {"username": user or "default", "password": password, "compress": False, "query_retries": 0}
            options |= {"connect_timeout": 2, "send_receive_timeout": _ANSWER_S, "autogenerate_session_id": False}
            return Address(options, database, cluster)
    raise StoreRefusedError("ticks_store: write clickhouse://user:password@host:8123/database, or chdb:///folder")


class Client:
    """Used by one thread, and connected when needed. Its failures are psycopg's, so a session treats both alike."""

    def __init__(self, address: Address, time_limit_s: int = 0) -> None:
        self.table = f"{address.database}.tick_rows"
        self._address = address
        self._client: Any = None
        self._settings = {"max_query_size": 64 << 20, "max_ast_elements": 10**7, "max_execution_time": time_limit_s}

    def close(self) -> None:
        if client := self._client:
            self._client = None
            client.close()

    def query(self, text: str, parameters: dict[str, Any] | None = None) -> Any:
        with self._using() as client:
            return client.query_arrow(text, parameters, self._settings, use_strings=True)

    def command(self, text: str, parameters: dict[str, Any] | None = None) -> None:
        """Changes return once every replica has made them."""
        settings = {"mutations_sync": 2, "alter_sync": 2, "max_partition_size_to_drop": 0}
        with self._using() as client:
            client.command(text, parameters, settings=self._settings | settings)

    def delete(self, day: int, condition: str, parameters: dict[str, Any] | None = None) -> None:
        self.command(f"delete from {self.table} in partition {day} where {condition}", parameters)

    def insert(self, rows: Any, token: str) -> None:
        """Insert rows of one day. Another insert with the same token does nothing."""
        settings: dict[str, object] = {"insert_deduplication_token": token, "async_insert": 0}
        with self._using() as client:
            client.insert_arrow(
                self.table, rows, settings=settings | ({"insert_quorum": "auto"} if self._address.cluster else {})
            )

    def identity(self) -> str | None:
        """Give the identity of the PostgreSQL store that the table belongs to, if there is a table."""
        query = "select comment from system.tables where database = %(name)s and name = 'tick_rows'"
        return next(iter(self.query(query, {"name": self._address.database})["comment"].to_pylist()), None)

    def create(self, identity: str) -> None:
        database, cluster = self._address.database, self._address.cluster
        where = f"on cluster {cluster}" if cluster else ""
        engine = f"ReplicatedMergeTree('/clickhouse/ticklane/{identity}', '{{replica}}')" if cluster else "MergeTree"
        window = "" if cluster else ", non_replicated_deduplication_window = 10000"
        values = {name: f"if(isNaN(r.{name}), null, r.{name}) as {name}" for name in VALUES}
        trade, rest = [values.pop("price"), values.pop("size")], values.values()
        self.command(f"create database if not exists {database} {where}")
        self.command(
            f"""create table if not exists {self.table} {where} (
                {", ".join(f"{name} {kind}" for name, kind in _COLUMNS.items())},
                index by_symbol symbol type bloom_filter granularity 1
            ) engine {engine} partition by {DAY_OF} order by (series, time)
            settings {_TABLE_SETTINGS}{window} comment '{identity}'"""
        )
        self.command(
            f"""create or replace view {database}.ticks {where} as
            select time, {TIME_NS} as time_ns, source, symbol, nullIf(r.point, '') as point, {", ".join(trade)},
                multiIf(r.side = {BUY}, 'buy', r.side = {SELL}, 'sell', null) as side, {", ".join(rest)},
                nullIf(r.seq, toInt64('{NO_SEQ}')) as seq, arrival
            from {self.table} r"""
        )

    @contextlib.contextmanager
    def _using(self) -> Iterator[Any]:
        import clickhouse_connect
        from clickhouse_connect.driver.exceptions import ClickHouseError

        try:
            self._client = self._client or clickhouse_connect.get_client(**self._address.options)
            yield self._client
        except (ClickHouseError, OSError, RuntimeError, pa.ArrowInvalid) as error:
            kind = psycopg.errors.QueryCanceled if "TIMEOUT_EXCEEDED" in str(error) else psycopg.OperationalError
            raise kind(f"ClickHouse: {str(error)[:500]}") from error


def to_arrow(table: SeriesTable, ticks: Ticks, batch: int) -> Any:
    """Columns that no tick has are left to their defaults."""
    slots = np.flatnonzero(is_used := np.bincount(own := np.array(ticks["slot"])) > 0)
    places, names = (np.cumsum(is_used, dtype=np.int32) - 1)[own], [table.names[slot] for slot in slots.tolist()]
    parts = [name.series.partition(":") for name in names]
    texts = {"source": [one[0] for one in parts], "symbol": [one[2] for one in parts]}
    texts |= {"point": [name.point or "" for name in names]} if any(name.point for name in names) else {}
    columns = {"series": table.slots["id"][slots][places], "time": pa.array(ticks["time"], pa.timestamp("ns", "UTC"))}
    columns |= {"arrival": ticks["arrival"], "seq": ticks["seq"], "side": ticks["side"].astype(np.int8)}
    values = np.ascontiguousarray(ticks["values"].T)
    columns |= {name: column for name, column in zip(VALUES, values, strict=True) if not np.isnan(column).all()}
    for name, spelled in texts.items():
        encoded = pa.array(spelled, pa.string()).dictionary_encode()
        columns[name] = pa.DictionaryArray.from_arrays(
            encoded.indices.to_numpy()[places], encoded.dictionary, safe=False
        )
    return pa.table(columns | {"batch": np.full(len(ticks), batch)})


def from_arrow(found: Any, slots: Any) -> Ticks:
    """Read the columns of RECORD."""
    ticks = blank_ticks(len(found))
    if len(found):
        ticks["slot"], ticks["time"] = slots, found["time_ns"].to_numpy()
        for name in ("arrival", "seq", "side"):
            ticks[name] = found[name].to_numpy()
        for column, name in enumerate(VALUES):
            ticks["values"][:, column] = found[name].to_numpy()
    return ticks
