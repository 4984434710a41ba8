"""The HTTP interface."""

import ipaddress
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from lanes import fields
from lanes.access import READER
from lanes.tables import arrow_bytes
from live import openapi, static
from live.asking import FLEET_CHANGES, READS, ReadError, Replay, convert
from live.encoding import MEDIA_TYPES, to_json
from live.gate import Gate, Need, TooFastError, party_of
from live.loading import Loading
from live.metrics import exposition
from live.reads import Reads
from live.sockets import Sockets
from live.udf import Udf

_PREFLIGHT = {"Access-Control-Allow-Headers": "Authorization", "Access-Control-Max-Age": "600"}


def _json(body: object, status: int = 200) -> web.Response:
    return web.Response(body=to_json(body), status=status, content_type="application/json")


def is_loopback(host: str | None) -> bool:
    try:
        return host in ("127.0.0.1", "localhost") or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _parameters(request: web.Request) -> dict[str, str]:
    return {key: value for key, value in request.query.items() if value}


def _guard(gate: Gate, needs: Mapping[tuple[str, str], Need], origins: Collection[str]) -> Middleware:
    """`origins` are the other web origins that may read."""

    def check(request: web.Request, origin: str | None, need: Need) -> None:
        # A web page can point a name of its own at loopback, and would then count as the same origin.
        if gate.is_open and not is_loopback(request.host.rpartition(":")[0].strip("[]") or request.host):
            raise ReadError(403, "foreign_host", "This daemon listens on loopback, and answers only to that name.")
        if origin and origin.partition("://")[2] != request.host and (origin not in origins or need == "admin"):
            raise ReadError(
                403, "foreign_origin", "Pages of another origin may not do this. The setting origins lets some read."
            )

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        origin, need = request.headers.get("Origin"), needs.get((request.method, request.path), "reader")
        try:
            check(request, origin, need)
            if request.method == "OPTIONS" and origin in origins:
                response: web.StreamResponse = web.Response(status=204, headers=_PREFLIGHT)
            else:
                with READER.set(party_of(gate.admit(request, need))):
                    response = await handler(request)
        except ReadError as error:
            response = _json(error.body, error.status)
            if isinstance(error, TooFastError):
                response.headers["Retry-After"] = str(error.retry_s)
            elif error.status == 401:
                response.headers["WWW-Authenticate"] = "Bearer"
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

    return guard


def application(
    reads: Reads, sockets: Sockets, loading: Loading, gate: Gate, *, origins: Collection[str],
    problem: Callable[[], str | None], change: Callable[[str, dict[str, str]], Awaitable[object]],
) -> web.Application:  # fmt: skip
    """`problem` says why no ticks are taken, or gives None. `change` deletes, or changes the fleet."""
    udf = Udf(reads)

    async def healthz(_: web.Request) -> web.Response:
        if why := problem():
            raise ReadError(503, "not_ready", why if gate.is_open else "No ticks are being taken. `status` says why.")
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

    async def replay(request: web.Request) -> web.Response:
        return _json(await loading.replay(convert(_parameters(request), Replay)))

    async def changing(request: web.Request) -> web.Response:
        return _json(await change(request.path.rpartition("/")[2], _parameters(request)))

    async def datafeed(request: web.Request) -> web.Response:
        answer, parameters = getattr(udf, request.path.removeprefix("/udf/")), _parameters(request)
        try:
            return _json(await reads.run(lambda: answer(parameters)))
        except ReadError as error:
            # A chart looks for these words, in a reply that succeeds.
            return _json({"s": "error", "errmsg": "unknown_symbol" if error.status == 404 else str(error)})

    routes: list[tuple[str, Iterable[str], Need, Handler]] = [
        ("GET", ["/healthz"], "nothing", healthz),
        ("GET", static.FILES, "nothing", static.serve),
        ("GET", ["/openapi.json"], "reader", describe),
        ("GET", ["/schema/tick.json", "/schema/tick.arrow"], "reader", tick_schema),
        ("GET", ["/ws"], "reader", sockets.serve),
        ("GET", [f"/api/{name}" for name in READS], "reader", read),
        ("GET", [f"/udf/{name}" for name in openapi.UDF], "reader", datafeed),
        ("GET", ["/metrics"], "metrics", metrics),
        ("GET", ["/api/load"], "admin", loading.serve),
        ("POST", ["/api/rejects/replay"], "admin", replay),
        ("DELETE", ["/api/history"], "admin", changing),
        ("POST", [f"/api/fleet/{name}" for name in FLEET_CHANGES], "admin", changing),
    ]
    needs = {(method, path): need for method, paths, need, _ in routes for path in paths}
    app = web.Application(middlewares=[_guard(gate, needs, origins)])
    for method, paths, _, serve in routes:
        for path in paths:
            app.router.add_route(method, path, serve)
    app.on_shutdown.append(sockets.close)
    return app
