"""The HTTP interface."""

import ipaddress
import secrets
from collections.abc import Callable, Collection

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from lanes import fields
from lanes.tables import arrow_bytes
from live import openapi, static
from live.asking import READS, ReadError, Replay, convert
from live.encoding import MEDIA_TYPES, to_json
from live.loading import Loading
from live.metrics import exposition
from live.reads import Reads
from live.sockets import Sockets
from live.udf import Udf


def _json(body: object, status: int = 200) -> web.Response:
    return web.Response(body=to_json(body), status=status, content_type="application/json")


def is_loopback(host: str | None) -> bool:
    try:
        return host in ("127.0.0.1", "localhost") or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _parameters(request: web.Request) -> dict[str, str]:
    return {key: value for key, value in request.query.items() if value}


def application(
    reads: Reads, sockets: Sockets, loading: Loading, *, host: str, origins: Collection[str], key: str,
    problem: Callable[[], str | None],
) -> web.Application:  # fmt: skip
    """`origins` are the other web origins that may read. `problem` says why no ticks are taken, or gives None.

    The `key`, which lies in the data folder, lets a command make changes through an address that is not loopback.
    """
    is_private, udf = is_loopback(host), Udf(reads)

    def check(request: web.Request, origin: str | None) -> None:
        # A web page can point a name of its own at loopback, and would then count as the same origin.
        if is_private and not is_loopback(request.host.rpartition(":")[0].strip("[]") or request.host):
            raise ReadError(403, "foreign_host", "This daemon listens on loopback, and answers only to that name.")
        if origin and origin.partition("://")[2] != request.host and (origin not in origins or request.method != "GET"):
            raise ReadError(
                403, "foreign_origin", "Pages of another origin may not read. The setting origins allows some."
            )

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        origin = request.headers.get("Origin")
        try:
            check(request, origin)
            response = await handler(request)
        except ReadError as error:
            response = _json(error.body, error.status)
        except web.HTTPClientError as error:
            code, message = error.reason.lower().replace(" ", "_"), f"{request.method} {request.path}: {error.reason}"
            response = _json(ReadError(error.status, code, message).body, error.status)
        if not response.prepared:
            response.headers["X-Content-Type-Options"] = "nosniff"
            if origin in origins:
                response.headers.update(
                    {"Access-Control-Allow-Origin": str(origin), "Access-Control-Expose-Headers": "*", "Vary": "Origin"}
                )
        return response

    async def healthz(_: web.Request) -> web.Response:
        if why := problem():
            raise ReadError(503, "not_ready", why)
        return _json({"status": "ok"})

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=exposition(reads.status()), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def describe(_: web.Request) -> web.Response:
        return _json(openapi.document())

    async def tick_schema(request: web.Request) -> web.Response:
        if request.path.endswith(".json"):
            return _json(fields.json_schema())
        return web.Response(body=arrow_bytes(fields.arrow_schema().empty_table()), content_type=MEDIA_TYPES["arrow"])

    async def read(request: web.Request) -> web.Response:
        body, media_type, headers = await reads.answer(request.path.removeprefix("/api/"), _parameters(request))
        return web.Response(body=body, content_type=media_type, headers=headers)

    def check_may_change(request: web.Request) -> None:
        has_key = secrets.compare_digest(
            request.headers.get("Authorization", "").encode(errors="replace"), f"Bearer {key}".encode()
        )
        if not has_key and (not is_private or request.headers.get("Origin") in origins):
            raise ReadError(403, "forbidden", "Changes need a daemon that listens on loopback, or its data folder.")

    async def load(request: web.Request) -> web.StreamResponse:
        check_may_change(request)
        return await loading.serve(request)

    async def replay(request: web.Request) -> web.Response:
        check_may_change(request)
        return _json(await loading.replay(convert(_parameters(request), Replay)))

    async def delete(request: web.Request) -> web.Response:
        check_may_change(request)
        return _json(await reads.delete(_parameters(request)))

    async def datafeed(request: web.Request) -> web.Response:
        answer, parameters = getattr(udf, request.path.removeprefix("/udf/")), _parameters(request)
        try:
            return _json(await reads.run(lambda: answer(parameters)))
        except ReadError as error:
            # A chart looks for these words, in a reply that succeeds.
            return _json({"s": "error", "errmsg": "unknown_symbol" if error.status == 404 else str(error)})

    app = web.Application(middlewares=[guard])
    gets: dict[str, Handler] = {
        "/healthz": healthz,
        "/metrics": metrics,
        "/openapi.json": describe,
        "/ws": sockets.serve,
        "/api/load": load,
    }
    gets |= dict.fromkeys(static.FILES, static.serve)
    gets |= dict.fromkeys(("/schema/tick.json", "/schema/tick.arrow"), tick_schema)
    gets |= {f"/api/{name}": read for name in READS} | {f"/udf/{name}": datafeed for name in openapi.UDF}
    app.add_routes(
        [
            *(web.get(path, handler, allow_head=False) for path, handler in gets.items()),
            web.post("/api/rejects/replay", replay),
            web.delete("/api/history", delete),
        ]
    )
    app.on_shutdown.append(sockets.close)
    return app
