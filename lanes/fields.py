"""The one definition of the fields of a tick as producers write it, and the schemas that follow from it."""

from typing import Any, Literal, NamedTuple

from lanes.limits import POINT_BYTES_MAX, SYMBOL_BYTES_MAX


class Field(NamedTuple):
    name: str
    kind: Literal["price", "size", "text", "time", "integer", "side"]
    meaning: str
    bytes_max: int = 0


# The floats come first, in the order of a record's values.
DEFINITION = (
    Field("price", "price", "The price of a trade, or a plain value such as a rate."),
    Field("size", "size", "The size of the trade."),
    Field("bid", "price", "The best bid."),
    Field("ask", "price", "The best ask."),
    Field("bid_size", "size", "The size at the bid. 0 with no bid withdraws that side."),
    Field("ask_size", "size", "The size at the ask. 0 with no ask withdraws that side."),
    Field("total_volume", "size", "The session's running total."),
    Field("symbol", "text", "The instrument, as the source names it.", SYMBOL_BYTES_MAX),
    Field("time", "time", "An epoch time in s, ms, µs or ns, or ISO 8601 with an offset. Absent: when it arrived."),
    Field("seq", "integer", "The source's sequence number or trade id."),
    Field("side", "side", "The taker's side."),
    Field("point", "text", "A coordinate inside the series, such as 5Y.", POINT_BYTES_MAX),
)
FIELDS = tuple(field.name for field in DEFINITION)
VALUES = tuple(field.name for field in DEFINITION if field.kind in ("price", "size"))

_NUMBER = r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_JSON: dict[str, dict[str, Any]] = {
    "price": {"type": ["number", "string", "null"], "pattern": f"^[-+]?{_NUMBER}"},
    "size": {"type": ["number", "string", "null"], "pattern": rf"^\+?{_NUMBER}", "minimum": 0},
    "text": {"type": ["string", "null"]},
    "time": {"type": ["number", "string", "null"]},
    "integer": {
        "type": ["integer", "string", "null"],
        "pattern": r"^[-+]?\d+$",
        "exclusiveMinimum": -(2**63),
        "maximum": 2**63 - 1,
    },
    "side": {"enum": ["buy", "sell", None]},
}


def json_schema() -> dict[str, Any]:
    properties = {
        name: {"description": meaning, **_JSON[kind]} | ({"maxLength": most} if most else {})
        for name, kind, meaning, most in DEFINITION
    }
    properties["symbol"] |= {"type": "string", "minLength": 1}
    needs: dict[str, Any] = dict.fromkeys(("price", "bid", "ask"), {"not": {"type": "null"}})  # noqa: RUF024
    needs |= dict.fromkeys(("bid_size", "ask_size"), {"enum": [0, "0"]})  # noqa: RUF024
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Tick",
        "type": "object",
        "properties": properties,
        "required": ["symbol"],
        "anyOf": [{"required": [name], "properties": {name: rule}} for name, rule in needs.items()],
    }


def arrow_schema() -> Any:
    import pyarrow as pa

    types = {"text": pa.string(), "side": pa.string(), "time": pa.timestamp("ns", "UTC"), "integer": pa.int64()}
    return pa.schema(
        pa.field(name, types.get(kind, pa.float64()), name != "symbol", {"description": meaning})
        for name, kind, meaning, _ in DEFINITION
    )
