"""The one seam with nats-py's private parts: a connection whose first subscription is read in bulk.

nats-py still connects, and does TLS and credentials. Its read loop is replaced, and its parser gets every frame that
is not for that subscription. tests/test_link.py fails if the parts used here change.
"""

import asyncio
import contextlib
import functools
import itertools
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Set
from dataclasses import dataclass, field
from typing import Any, override

import nats.errors
from nats.aio.client import Client

from feeds.scanner import MORE_SIDS, Scanned, Scanner

log = logging.getLogger("ticklane")

_BULK_SID = 1
_READ_BYTES = 1 << 20
# Past this much unsent, the broker is not keeping up, and live messages are conflated until it does.
_CONGESTED_BYTES = 4 << 20
_PING_S = 1
_SILENT_PINGS_MAX = 3
_RETRY_S = 0.25
LINK_ERRORS = (OSError, nats.errors.Error)


@dataclass(frozen=True, slots=True)
class Broker:
    """Where NATS is. `options` are those of nats-py's `connect`, for TLS and credentials."""

    urls: list[str]
    options: dict[str, Any] = field(default_factory=dict)


class Link(Client):
    """One connection, used on one event loop and never reopened."""

    def __init__(self, on_messages: Callable[[Scanned], Awaitable[None]]) -> None:
        super().__init__()
        self._on_messages = on_messages
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._silent_pings = 0
        self._selected, self._sids, self._group = dict[str, int](), itertools.count(MORE_SIDS), secrets.token_hex(4)
        # Everything that the broker had for us before this time has been taken.
        self.heard_until_ns = time.time_ns()

    async def subscribe_bulk(self, subject: str) -> None:
        """Subscribe, and return once the broker has agreed. No other subscription may come before it."""
        bulk = await self.subscribe(subject)
        assert bulk._id == _BULK_SID
        await self.round_trip()
        if self.last_error:
            raise self.last_error

    async def select(self, subjects: Set[str]) -> None:
        """Read these subjects in bulk. Return once the broker has agreed, and all that it had queued has been taken.

        They share a queue group, so a message that two of them match comes once.
        """
        asked_ns, known = time.time_ns(), self._selected
        self._selected = {subject: known.get(subject) or next(self._sids) for subject in subjects}
        added = (f"SUB {subject} {self._group} {self._selected[subject]}\r\n" for subject in subjects - known.keys())
        self.write("".join([*added, *(f"UNSUB {known[gone]}\r\n" for gone in known.keys() - subjects)]).encode())
        await self.round_trip()
        if "permissions violation for subscription" in str(self.last_error):
            raise self.last_error or AssertionError
        self.heard_until_ns = max(asked_ns, self.heard_until_ns)

    async def round_trip(self) -> None:
        # nats-py sends a PING ahead of the commands that it has queued.
        await self._flush_pending(force_flush=True)
        await self.flush()

    @property
    def is_congested(self) -> bool:
        socket = self._socket
        return socket is None or socket.is_closing() or socket.get_write_buffer_size() > _CONGESTED_BYTES

    def write(self, frames: bytes) -> None:
        """Send ready protocol frames."""
        if (socket := self._socket) and not socket.is_closing():
            socket.write(frames)

    async def watch(self) -> None:
        """Raise once the link has ended or fallen silent. It counts pings, since time passes in a pause too."""
        while not (await asyncio.wait([self._ended], timeout=_PING_S))[0]:
            self._silent_pings += 1
            if self._silent_pings > _SILENT_PINGS_MAX:
                raise ConnectionError("the broker does not answer")
            if "permissions violation for subscription" in str(self.last_error):
                break
            if not self._pongs:
                (pong := asyncio.Future[bool]()).add_done_callback(functools.partial(self._on_pong, time.time_ns()))
                await self._send_ping(pong)
        else:
            self._ended.result()
        raise self.last_error or ConnectionError("the broker closed the connection")

    async def abort(self) -> None:
        """Close without waiting for a peer that may be gone."""
        if socket := self._socket:
            socket.abort()
        with contextlib.suppress(*LINK_ERRORS, RuntimeError):
            await asyncio.wait_for(self.close(), 1)
        if self._ended.done():
            self._ended.exception()

    def _on_pong(self, asked_ns: int, pong: asyncio.Future[bool]) -> None:
        if not pong.cancelled():
            self.heard_until_ns = max(asked_ns, self.heard_until_ns)

    @property
    def _socket(self) -> asyncio.WriteTransport | None:
        writer = getattr(self._transport, "_io_writer", None)
        return writer.transport if writer else None

    @override
    async def _read_loop(self) -> None:
        assert self._transport
        scanner = Scanner(_BULK_SID)
        try:
            while chunk := await self._transport.read(_READ_BYTES):
                scanner.feed(chunk)
                while scanned := scanner.next():
                    self._silent_pings = 0
                    if len(scanned.messages):
                        await self._on_messages(scanned)
                    if scanned.others:
                        await self._ps.parse(scanned.others)
                self._silent_pings = 0
        except Exception as error:
            self._ended.set_exception(error)
        finally:
            if not self._ended.done():
                self._ended.set_result(None)


async def stay_linked(
    broker: Broker,
    name: str,
    on_messages: Callable[[Scanned], Awaitable[None]],
    use: Callable[[Link], Awaitable[None]],
    on_loss: Callable[[str], None],
) -> None:
    """Connect and `use` the link, for ever. Each loss leads to the next server, of those given or discovered."""
    urls = list(broker.urls)

    async def report(error: Exception) -> None:
        if "permissions violation" in str(error):
            log.error("The broker refuses the %s connection: %s", name, error)

    for attempt in itertools.count():
        link, url = Link(on_messages), urls[attempt % len(urls)]
        try:
            await asyncio.wait_for(
                link.connect(url, name=f"ticklane {name}", error_cb=report, **_ONCE | broker.options), 5
            )
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(link.watch())
                    await use(link)
            except* LINK_ERRORS as errors:
                raise errors.exceptions[0] from None
        except LINK_ERRORS as error:
            on_loss(str(link.last_error or error) or "it did not answer in time")
        finally:
            login = url.partition("://")[2].rpartition("@")[0]
            for server in link.discovered_servers:
                found = f"{url.partition('://')[0]}://{login}{'@' * bool(login)}{server.netloc}"
                urls += [found] * (found not in urls)
            await link.abort()
        await asyncio.sleep(_RETRY_S / len(urls))


# nats-py tries once and sends no pings: `stay_linked` and `watch` do both, and never give up.
_ONCE: dict[str, Any] = {"allow_reconnect": False, "max_reconnect_attempts": 1, "reconnect_time_wait": 0}
_ONCE |= {"connect_timeout": 2, "ping_interval": 10**8}
