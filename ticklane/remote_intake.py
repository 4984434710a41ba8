"""The intake of a running daemon."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import aiohttp
import msgspec

from lanes.loading import IntakeError, IntakeLostError
from live.loading import signature
from ticklane.api import Endpoint
from ticklane.errors import TicklaneError


class RemoteIntake:
    """Stands for each method of lanes.loading.Intake."""

    def __init__(
        self, runner: asyncio.Runner, socket: aiohttp.ClientWebSocketResponse, greeting: dict[str, str]
    ) -> None:
        self.greeting = greeting
        self._runner, self._socket = runner, socket

    def __getattr__(self, method: str) -> Any:
        return functools.partial(self._call, method)

    def _call(self, method: str, *arguments: object) -> Any:
        async def exchange() -> Any:
            await self._socket.send_bytes(msgspec.msgpack.encode((method, arguments)))
            return await self._socket.receive_bytes()

        try:
            reply = self._runner.get_loop().run_until_complete(exchange())
        except (aiohttp.ClientError, OSError, aiohttp.WSMessageTypeError) as error:
            raise IntakeLostError from error
        problem, result = msgspec.msgpack.decode(reply, type=tuple[str | None, msgspec.Raw])
        if problem:
            raise IntakeError(problem)
        return msgspec.msgpack.decode(result, type=signature(method)[1])


@contextlib.contextmanager
def connect(daemon: Endpoint) -> Iterator[RemoteIntake | None]:
    """Give None if no daemon listens there."""
    url, headers = daemon.url, daemon.headers

    async def start(stack: contextlib.AsyncExitStack) -> RemoteIntake | None:
        session = await stack.enter_async_context(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=20)))
        try:
            socket = await session.ws_connect(f"{url}/api/load", max_msg_size=0, headers=headers)
            return RemoteIntake(runner, socket, await socket.receive_json())
        except aiohttp.WSServerHandshakeError as error:
            if error.status in (401, 403):
                raise TicklaneError(
                    f"The daemon at {url} needs an admin's token in TICKLANE_TOKEN, or its --data and its user."
                ) from None
            raise TicklaneError(
                f"{url} takes no files: it answers {error.status}. Is it this version of ticklane?"
            ) from None
        except aiohttp.ClientError, OSError, aiohttp.WSMessageTypeError:
            return None

    with asyncio.Runner() as runner:
        stack = contextlib.AsyncExitStack()
        try:
            yield runner.run(start(stack))
        finally:
            runner.run(stack.aclose())
