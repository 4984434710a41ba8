"""The OpenAPI document, made from the same definitions that check the parameters."""

import mimetypes
from importlib.metadata import version
from typing import Any

import msgspec

from live import asking
from live.encoding import MEDIA_TYPES
from live.sockets import Subscribe
from live.static import FILES

_TEXT = {"type": "string"}
_ERROR = {
    "type": "object",
    "properties": {"error": {"type": "object", "properties": {"code": _TEXT, "message": _TEXT}}},
}
UDF = {
    "config": (),
    "time": (),
    "symbols": ("symbol",),
    "search": ("query", "type", "exchange", "limit"),
    "history": ("symbol", "resolution", "from", "to", "countback"),
}


def _operation(summary: str, parameters: list[dict[str, Any]], *media_types: str) -> dict[str, Any]:
    done = {"description": "The reply", "content": {media_type: {} for media_type in media_types}}
    failed = {"description": "An error", "content": {MEDIA_TYPES["json"]: {"schema": _ERROR}}}
    return {"summary": summary, "parameters": parameters, "responses": {"200": done, "default": failed}}


def _parameters(kind: type) -> list[dict[str, Any]]:
    schema = msgspec.json.schema(kind)["$defs"][kind.__name__]
    return [
        {"name": name, "in": "query", "required": name in schema["required"], "schema": value}
        for name, value in schema["properties"].items()
    ]


def document() -> dict[str, Any]:
    json = MEDIA_TYPES["json"]
    gets = {
        "/healthz": _operation("200 while ticks are being taken", [], json),
        "/metrics": _operation("Prometheus metrics", [], "text/plain"),
        "/openapi.json": _operation("This document", [], json),
        "/ws": _operation("A WebSocket. The parameters make a first subscription", _parameters(Subscribe)),
        "/schema/tick.json": _operation("The JSON Schema of a tick", [], json),
        "/schema/tick.arrow": _operation(
            "The Arrow schema of ticks, as a stream with no rows", [], MEDIA_TYPES["arrow"]
        ),
        "/api/load": _operation("The WebSocket of `ticklane load`. Its messages are private", []),
    }
    for name, kind in asking.READS.items():
        gets[f"/api/{name}"] = _operation(kind.__doc__ or name, _parameters(kind), *MEDIA_TYPES.values())
    for name, parameters in UDF.items():
        plain = [{"name": parameter, "in": "query", "schema": _TEXT} for parameter in parameters]
        gets[f"/udf/{name}"] = _operation(f"TradingView's UDF: {name}", plain, json)
    gets |= {path: _operation("The web page", [], mimetypes.guess_type(name)[0] or "") for path, name in FILES.items()}
    paths = {path: {"get": operation} for path, operation in gets.items()}
    paths["/api/history"]["delete"] = _operation(asking.Delete.__doc__ or "", _parameters(asking.Delete), json)
    paths["/api/rejects/replay"] = {"post": _operation(asking.Replay.__doc__ or "", _parameters(asking.Replay), json)}
    for name, change in asking.FLEET_CHANGES.items():
        paths[f"/api/fleet/{name}"] = {"post": _operation(change.__doc__ or "", _parameters(change), json)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "ticklane", "version": version("ticklane")},
        "paths": paths,
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}, {}],
    }
