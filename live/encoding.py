"""Replies as JSON, Arrow or CSV."""

import json
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from lanes.tables import arrow_bytes, csv_bytes
from lanes.tick import NEVER, VALUES
from live.asking import bad

MEDIA_TYPES = {"json": "application/json", "arrow": "application/vnd.apache.arrow.stream", "csv": "text/csv"}
_TEXTS = dict.fromkeys(("series", "point", "side", "class", "subject", "description"), pa.string())
_TEXTS |= dict.fromkeys(
    ("source", "symbol", "reason", "path", "state", "example", "position", "status", "owner", "metadata"), pa.string()
)
_INTEGERS = dict.fromkeys(("time", "trade_time", "quote_time", "seq", "first_seen", "last_seen"), pa.int64())
_INTEGERS |= dict.fromkeys(("from", "to", "count", "first", "last", "rows", "stored", "passed", "rejected"), pa.int64())
_FLAGS = dict.fromkeys(("month_high", "month_low", "year_high", "year_low"), pa.bool_())
_NEWEST = ("series", "point", "time", *VALUES, "side", "seq", "trade_time", "quote_time")
_MOVES = ("series", "time", "price", "previous_close", "change", "change_percent", "high", "low", "volume", "value")
_STATE = ("status", "owner", "rate", "metadata")
_ROWS = {
    "series": ("series", "class", "subject", "first_seen", "last_seen", "description", "tick_size", *_STATE),
    "last": _NEWEST,
    "asof": _NEWEST,
}
_ROWS["movers"] = (*_MOVES, *_FLAGS)
_ROWS["gaps"] = ("from", "to", "source", "symbol", "reason", "count")
_ROWS["files"] = ("source", "path", "state", "rows", "stored", "passed", "rejected", "reason")
_ROWS["rejects"] = ("source", "reason", "count", "first", "last", "position", "example")
# Proxies refuse long headers. Past this many gaps, a CSV reply names one that covers them all.
_HEADER_GAPS_MAX = 20


class Encoded(NamedTuple):
    body: bytes
    media_type: str
    headers: dict[str, str]


def _for_json(column: Any) -> Any:
    """Give orjson what it cannot take as it is: a strided column, or text."""
    return column.tolist() if column.dtype.kind == "O" else np.ascontiguousarray(column)


def to_json(reply: object) -> bytes:
    if isinstance(reply, dict) and isinstance(seqs := reply.get("seq"), np.ndarray) and NEVER in seqs:
        reply = reply | {"seq": [None if seq == NEVER else seq for seq in seqs.tolist()]}
    return orjson.dumps(reply, default=_for_json, option=orjson.OPT_SERIALIZE_NUMPY)


def _column(values: Any) -> Any:
    if values.dtype.kind == "O":
        return pa.array(values, pa.string())
    absent = values == NEVER if values.dtype.kind == "i" else np.isnan(values)
    if len(values) and absent.all():
        return pa.nulls(len(values), pa.from_numpy_dtype(values.dtype))
    return pa.array(values, mask=absent if absent.any() else None)


def _columns(reply: dict[str, Any]) -> Any:
    columns = {name: _column(values) for name, values in reply.items() if isinstance(values, np.ndarray)}
    return pa.table(({"series": pa.repeat(reply["series"], len(reply["time"]))} if "series" in reply else {}) | columns)


def _table(name: str, reply: dict[str, Any]) -> tuple[Any, list[Any]]:
    """Flatten a reply to one table, and give its gaps."""
    items = found if isinstance(found := reply.get(name, reply.get("series")), list) else [reply]
    if name not in _ROWS:
        gaps = list({tuple(gap.values()): gap for item in items for gap in item["gaps"]}.values())
        return pa.concat_tables(map(_columns, items)) if items else pa.table(
            {"series": pa.array([], pa.string())}
        ), gaps
    rows = [
        row
        for item in items
        for row in [item] * ("time" in item or "points" not in item)
        + [{"series": item["series"]} | point for point in item.get("points", ())]
    ]
    rows = [row | {"metadata": to_json(row["metadata"]).decode()} if row.get("metadata") else row for row in rows]
    types = _TEXTS | _INTEGERS | _FLAGS
    return pa.Table.from_pylist(
        rows, pa.schema({column: types.get(column, pa.float64()) for column in _ROWS[name]})
    ), []


def encode(name: str, reply: dict[str, Any], encoding: str) -> Encoded:
    """Outside JSON, `next` and `gaps` travel as headers, and in Arrow's metadata too."""
    if encoding == "json":
        return Encoded(to_json(reply), MEDIA_TYPES[encoding], {})
    if name in ("status", "whoami", "fleet"):
        raise bad("format", f"{name} is not a table, so it only comes as json")
    table, gaps = _table(name, reply)
    few = gaps
    if len(gaps) > _HEADER_GAPS_MAX:
        span = {"from": min(gap["from"] for gap in gaps), "to": max(gap["to"] for gap in gaps)}
        few = [span | {"source": None, "symbol": None, "reason": f"{len(gaps)} gaps", "count": None}]
    headers = {"Ticklane-Gaps": json.dumps(few)} | ({"Ticklane-Next": reply["next"]} if reply.get("next") else {})
    if encoding == "csv":
        return Encoded(csv_bytes(table), MEDIA_TYPES[encoding], headers)
    table = table.replace_schema_metadata({"gaps": to_json(gaps), "next": reply.get("next") or ""})
    return Encoded(arrow_bytes(table), MEDIA_TYPES[encoding], headers)
