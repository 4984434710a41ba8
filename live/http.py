"""The HTTP interface."""

import ipaddress
from collections.abc import Callable
from typing import Any

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from live.metrics import exposition


def _json(body: object, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def _error(status: int, code: str, message: str) -> web.Response:
    return _json({"error": {"code": code, "message": message}}, status)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def application(
    *, host: str, status: Callable[[], dict[str, Any]], problem: Callable[[], str | None]
) -> web.Application:
    """`problem` says why ticks are not being taken, or gives None."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        # A web page can point a name of its own at loopback, and would then count as the same origin.
        if is_loopback(host) and not is_loopback(request.url.host):
            return _error(403, "foreign_host", "This daemon listens on loopback, and answers only to that name.")
        try:
            return await handler(request)
        except web.HTTPClientError as error:
            return _error(
                error.status, error.reason.lower().replace(" ", "_"), f"{request.method} {request.path}: {error.reason}"
            )

    async def healthz(_: web.Request) -> web.Response:
        return _error(503, "not_ready", why) if (why := problem()) else _json({"status": "ok"})

    async def get_status(_: web.Request) -> web.Response:
        return _json(status())

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=exposition(status()), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    app = web.Application(middlewares=[guard])
    app.add_routes([web.get("/healthz", healthz), web.get("/api/status", get_status), web.get("/metrics", metrics)])
    return app
