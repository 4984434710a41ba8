"""Takes a venue's messages off the wire, untouched."""

import asyncio
import difflib
import logging
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import aiohttp
import orjson

from feeds.venues.descriptions import Venue
from lanes.headers import FORMAT, LISTING_BYTES_MAX
from lanes.limits import MESSAGE_BYTES_MAX
from lanes.names import any_of
from lanes.units import SECOND

log = logging.getLogger("ticklane")

_ANSWER_S = 15
_RETRY_S, _RETRY_MAX_S = 0.5, 60
# A link that has lasted this long was sound, so the waits start again from the shortest.
_SOUND_S = 60
# A venue's clock may differ from ours by this much.
_MARGIN_NS = SECOND
_WIRE_ERRORS = (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError, AttributeError)


class Outlet(Protocol):
    def put(self, message: bytes, headers: dict[str, str] | None = None) -> None: ...

    def report(self, from_ns: int, to_ns: int, symbols: Sequence[str]) -> None:
        """Say that some symbols were not heard in a span."""


class UnknownSymbolError(Exception):
    """The venue lists no such symbol."""


def is_pattern(symbol: str) -> bool:
    return "*" in symbol or "?" in symbol


def _why(error: BaseException) -> str:
    """A venue's address may hold a token, so an error that quotes one is told by its status."""
    if isinstance(error, BaseExceptionGroup):
        return _why(error.exceptions[0])
    return f"it answers {error.status}" if isinstance(error, aiohttp.ClientResponseError) else str(error) or "no answer"


class _Link:
    """Some symbols on one connection. `heard_ns` is the time up to which nothing of them has been missed."""

    def __init__(self, symbols: list[str], heard_ns: int | None) -> None:
        self.symbols, self.heard_ns, self.is_up = symbols, heard_ns, False
        self.up_ns = 0
        self.grown = asyncio.Event()


class Consumer:
    """Runs on one event loop. `since_ns` is when an earlier run was last sure of the same symbols."""

    def __init__(
        self, name: str, venue: Venue, wanted: Sequence[str], outlet: Outlet, *, refresh_s: float, since_ns: int | None
    ) -> None:
        self._name, self._venue, self._wanted, self._outlet = name, venue, wanted, outlet
        self._refresh_s, self._since_ns = refresh_s, since_ns
        self._links: list[_Link] = []
        self._listed: set[str] = set()
        self._connecting = asyncio.Lock()
        self._connected = -_RETRY_MAX_S * 1.0

    @property
    def heard_ns(self) -> int | None:
        return min((link.heard_ns for link in self._links if link.heard_ns), default=self._since_ns)

    async def run(self) -> None:
        timeout = aiohttp.ClientTimeout(total=_ANSWER_S)
        async with (
            aiohttp.ClientSession(timeout=timeout, raise_for_status=True, trust_env=True) as self._session,
            asyncio.TaskGroup() as tasks,
        ):
            listed_ns, failures = self._since_ns, 0
            while True:
                asked_ns, found = time.time_ns(), await self._symbols()
                known = {symbol for link in self._links for symbol in link.symbols}
                self._add([symbol for symbol in found or () if symbol not in known], listed_ns, tasks.create_task)
                self._listed = set(found) if found else self._listed
                listed_ns, failures = (listed_ns, failures + 1) if found is None else (asked_ns, 0)
                await asyncio.sleep(min(_backoff(failures), self._refresh_s) if failures else self._refresh_s)

    def _add(self, symbols: list[str], since_ns: int | None, start: Callable[[Any], object]) -> None:
        most = self._venue.symbols_per_link
        if symbols:
            log.info(
                "Taking %s from %s", ", ".join(symbols) if len(symbols) < 10 else f"{len(symbols)} symbols", self._name
            )
        if symbols and self._links and since_ns:
            # A new listing may have traded since the list before.
            self._outlet.report(since_ns, time.time_ns() + _MARGIN_NS, symbols)
        for link in self._links:
            room = most - len(link.symbols)
            link.symbols, symbols = link.symbols + symbols[:room], symbols[room:]
            link.grown.set()
        for at in range(0, len(symbols), most):
            self._links.append(link := _Link(symbols[at : at + most], since_ns))
            start(self._keep(link))

    async def _symbols(self) -> list[str] | None:
        exact = [symbol for symbol in dict.fromkeys(self._wanted) if not is_pattern(symbol)]
        try:
            listed = await self._list()
        except _WIRE_ERRORS as error:
            log.warning("The instruments of %s cannot be listed: %s", self._name, _why(error))
            return exact if len(exact) == len(set(self._wanted)) else None
        for symbol in () if self._links else self._wanted:
            if not any(map(any_of([symbol]).fullmatch, listed)):
                if not is_pattern(symbol):
                    spelled = {"".join(filter(str.isalnum, one)).upper(): one for one in listed}
                    near = difflib.get_close_matches("".join(filter(str.isalnum, symbol)).upper(), spelled, 3)
                    advice = f" Did you mean {' or '.join(spelled[one] for one in near)}?" * bool(near)
                    raise UnknownSymbolError(f"{self._name} does not trade {symbol}.{advice}")
                log.warning("No symbol of %s matches %s yet", self._name, symbol)
        chosen = sorted(filter(any_of(self._wanted).fullmatch, listed))
        for symbol in chosen:
            if len(listing := orjson.dumps({"symbol": symbol, "metadata": listed[symbol]})) <= LISTING_BYTES_MAX:
                self._outlet.put(listing, {FORMAT: "listing"})
        return chosen

    async def _list(self) -> dict[str, Any]:
        venue = self._venue
        if isinstance(venue.instruments, str):
            async with self._session.get(venue.api + venue.instruments) as reply:
                return venue.listed(orjson.loads(await reply.read())) or {}
        socket, _ = await self._connect()
        async with socket, asyncio.timeout(_ANSWER_S):
            await socket.send_json(venue.instruments)
            while (found := venue.listed(await socket.receive_json())) is None:
                pass
            return found

    async def _connect(self) -> tuple[aiohttp.ClientWebSocketResponse, float]:
        """Give a socket, and the time between its pings."""
        venue = self._venue
        url, between_pings_s = venue.url, venue.between_pings_s
        async with self._connecting:
            await asyncio.sleep(self._connected + venue.between_connects_s - time.monotonic())
            self._connected = time.monotonic()
        if venue.token:
            async with self._session.post(venue.api + venue.token) as reply:
                grant = orjson.loads(await reply.read())["data"]
            server = grant["instanceServers"][0]
            url, between_pings_s = f"{url or server['endpoint']}?token={grant['token']}", server["pingInterval"] / 1_100
        heartbeat = None if venue.silence_s else venue.between_pings_s
        return await self._session.ws_connect(url, max_msg_size=MESSAGE_BYTES_MAX, heartbeat=heartbeat), between_pings_s

    async def _keep(self, link: _Link) -> None:
        failures = 0
        while True:
            started = time.monotonic()
            # A venue refuses a whole subscription for one symbol that it no longer lists.
            link.symbols = [symbol for symbol in link.symbols if symbol in self._listed] or link.symbols
            try:
                socket, between_pings_s = await self._connect()
                async with socket, asyncio.TaskGroup() as tasks:
                    if self._venue.token and (await socket.receive_json(timeout=_ANSWER_S))["type"] != "welcome":
                        raise ConnectionError("it sent no welcome")
                    tasks.create_task(self._speak(socket, link, between_pings_s))
                    await self._listen(socket, link)
            except* _WIRE_ERRORS as errors:
                log.warning("The link to %s is down: %s", self._name, _why(errors))
            link.is_up, failures = False, 0 if time.monotonic() - started > _SOUND_S else failures + 1
            link.heard_ns = link.heard_ns or time.time_ns()
            self._outlet.report(link.heard_ns - _MARGIN_NS, time.time_ns(), link.symbols)
            await asyncio.sleep(_backoff(failures))

    async def _listen(self, socket: aiohttp.ClientWebSocketResponse, link: _Link) -> None:
        while (message := await socket.receive(self._venue.silence_s)).type in (
            aiohttp.WSMsgType.TEXT,
            aiohttp.WSMsgType.BINARY,
        ):
            self._outlet.put(data := message.data.encode() if isinstance(message.data, str) else message.data)
            link.heard_ns = time.time_ns() if link.is_up else link.heard_ns
            if b'"error"' in data or b'"msg"' in data:
                # A subscription may have been refused, so nothing counts as heard until all are made again.
                link.heard_ns = link.up_ns if time.time_ns() - link.up_ns < _ANSWER_S * SECOND else link.heard_ns
                raise ConnectionError(f"it says {data[:300].decode(errors='replace')}")
        raise ConnectionError(str(socket.exception() or "the venue closed it"))

    async def _speak(self, socket: aiohttp.ClientWebSocketResponse, link: _Link, between_pings_s: float) -> None:
        """Everything that we send goes through here, so that it keeps to the venue's rate."""
        venue, subscribed, pinged = self._venue, 0, time.monotonic()
        while True:
            link.grown.clear()
            some = link.symbols[subscribed:][: venue.symbols_per_message]
            messages, subscribed = venue.subscribe(some) if some else [], subscribed + len(some)
            if venue.ping and time.monotonic() >= pinged + between_pings_s:
                messages, pinged = [*messages, venue.ping()], time.monotonic()
            for message in messages:
                await socket.send_json(message)
                await asyncio.sleep(venue.between_sends_s)
            if subscribed == len(link.symbols):
                if not link.is_up and link.heard_ns:
                    self._outlet.report(link.heard_ns - _MARGIN_NS, time.time_ns() + _MARGIN_NS, link.symbols)
                if not link.is_up:
                    link.is_up, link.heard_ns = True, (now_ns := time.time_ns())
                    link.up_ns = now_ns
                waiting = asyncio.ensure_future(link.grown.wait())
                try:
                    await asyncio.wait(
                        [waiting], timeout=pinged + between_pings_s - time.monotonic() if venue.ping else None
                    )
                finally:
                    waiting.cancel()


def _backoff(failures: int) -> float:
    return min(_RETRY_S * 2.0 ** min(failures, 10), _RETRY_MAX_S) * random.uniform(0.5, 1)
