"""A local stand-in for the four venues. It enforces their documented handshakes and limits, and replays messages."""

import asyncio
import json
import threading
import time

from aiohttp import web

from ticklane.servers import free_port


class Venue:
    def __init__(self, name, symbols, messages=(), instruments=None):
        self.name, self.symbols, self.messages, self._instruments = name, list(symbols), list(messages), instruments
        self.subscribed, self.violations, self.pings, self.links = [], [], 0, 0
        self.address, self._sockets, self._loop = f"127.0.0.1:{free_port()}", set(), asyncio.new_event_loop()
        app = web.Application()
        paths = {"binance": "/api/v3/exchangeInfo", "coinbase": "/products", "kucoin": "/api/v2/symbols"}
        app.add_routes([web.get("/ws", self._serve), web.get(paths.get(name, "/none"), self._list)])
        app.add_routes([web.post("/api/v1/bullet-public", self._grant)])
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._call(self._start())

    @property
    def options(self):
        return [f"--api=http://{self.address}", *[f"--url=ws://{self.address}/ws"] * (self.name != "kucoin")]

    def drop(self):
        for socket in list(self._sockets):
            self._call(socket.close())

    def close(self):
        self._call(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(30)

    async def _start(self):
        await self._runner.setup()
        await web.TCPSite(self._runner, *self.address.split(":")).start()

    async def _list(self, _):
        rows = [
            {"symbol": s, "id": s, "status": "TRADING" if self.name == "binance" else "online", "enableTrading": True}
            for s in self.symbols
        ]
        return web.json_response(
            self._instruments or (rows if self.name == "coinbase" else {"symbols": rows, "data": rows})
        )

    async def _grant(self, _):
        server = {"endpoint": f"ws://{self.address}/ws", "pingInterval": 500}
        return web.json_response({"code": "200000", "data": {"token": "T", "instanceServers": [server]}})

    def _require(self, holds, rule):
        self.violations += [] if holds else [rule]

    async def _serve(self, request):
        await (socket := web.WebSocketResponse()).prepare(request)
        self._sockets.add(socket)
        self.links, times, streams = self.links + 1, [time.monotonic()], 0
        if self.name == "kucoin":
            self._require(request.query.get("token") == "T", "a token")
            await socket.send_json({"id": "w", "type": "welcome"})
        async for message in socket:
            times.append(time.monotonic())
            self._require(
                self.name != "binance" or len(times) < 7 or times[-1] - times[-6] > 1, "five messages a second"
            )
            self._require(self.name != "coinbase" or times[1] - times[0] < 5, "a subscription within 5 s")
            symbols, reply = getattr(self, f"_{self.name}")(json.loads(message.data))
            streams += len(symbols)
            self._require(streams <= {"binance": 1_024, "kucoin": 300}.get(self.name, streams), "streams on one link")
            await socket.send_json(reply)
            self.subscribed += symbols
            while symbols and self.messages:
                await socket.send_str(self.messages.pop(0))
        self._sockets.discard(socket)
        return socket

    def _binance(self, asked):
        streams = [stream.split("@") for stream in asked["params"]]
        self._require(asked["method"] == "SUBSCRIBE" and isinstance(asked["id"], int), "SUBSCRIBE with an id")
        self._require(all(s == s.lower() and kind in ("trade", "bookTicker") for s, kind in streams), "stream names")
        return [symbol.upper() for symbol, _ in streams], {"result": None, "id": asked["id"]}

    def _coinbase(self, asked):
        self._require(
            asked["type"] == "subscribe" and set(asked["channels"]) <= {"matches", "ticker", "heartbeat"},
            "open channels",
        )
        return asked["product_ids"], {"type": "subscriptions", "channels": []}

    def _kraken(self, asked):
        if asked["params"]["channel"] == "instrument":
            return [], {
                "channel": "instrument",
                "type": "snapshot",
                "data": {"pairs": [{"symbol": s} for s in self.symbols]},
            }
        self._require(
            asked["params"]["channel"] == "trade" or asked["params"]["event_trigger"] == "bbo", "quotes on change"
        )
        return asked["params"]["symbol"], {"method": "subscribe", "success": True}

    def _kucoin(self, asked):
        if asked["type"] == "ping":
            self.pings += 1
            return [], {"id": asked["id"], "type": "pong"}
        symbols = asked["topic"].partition(":")[2].split(",")
        self._require(asked["type"] == "subscribe" and len(symbols) <= 100, "100 symbols to a topic")
        return symbols, {"id": asked["id"], "type": "ack"}
