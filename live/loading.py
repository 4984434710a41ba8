"""`/api/load`: an intake's methods over a WebSocket, for `ticklane load`. Both ends are of one version."""

import asyncio
import contextlib
import functools
import types
import typing
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import msgspec
from aiohttp import WSMsgType, web

from lanes.loading import Intake, IntakeError, IntakeLostError, replay_all
from live import asking
from live.asking import ReadError
from live.gate import Gate, presented

MESSAGE_BYTES_MAX = 256 << 20
_SESSIONS_MAX = 16
_CLAIMS_MAX = 10


class Served(Intake, Protocol):
    def stop(self) -> None: ...

    def close(self) -> None: ...


@functools.cache
def signature(method: str) -> tuple[Any, Any]:
    """Give the types of a method's arguments, as a tuple, and of its result."""
    *arguments, result = typing.get_type_hints(vars(Intake)[method]).values()
    return types.GenericAlias(tuple, tuple(arguments)), result


def _call(intake: Intake, message: bytes) -> bytes:
    """Answer with an error or None, and the result."""
    try:
        method, arguments = msgspec.msgpack.decode(message, type=tuple[str, msgspec.Raw])
        arguments = msgspec.msgpack.decode(arguments, type=signature(method)[0])
    except msgspec.DecodeError, KeyError:
        return msgspec.msgpack.encode(("the daemon does not understand the request", None))
    try:
        return msgspec.msgpack.encode((None, getattr(intake, method)(*arguments)))
    except IntakeError as error:
        return msgspec.msgpack.encode((str(error), None))


class Loading:
    """Owned by the main thread's event loop. Each socket has an intake, and a thread for it."""

    def __init__(self, new_intake: Callable[[], Served], greeting: dict[str, str], gate: Gate) -> None:
        self._new_intake, self._greeting, self._gate = new_intake, greeting, gate
        self._is_stopped = False
        self._open: dict[object, Served] = {}

    async def serve(self, request: web.Request) -> web.WebSocketResponse:
        if len(self._open) >= _SESSIONS_MAX:
            raise web.HTTPTooManyRequests
        socket = web.WebSocketResponse(max_msg_size=MESSAGE_BYTES_MAX, compress=False)
        await socket.prepare(request)
        intake = self._open[socket] = self._new_intake()
        thread, loop = ThreadPoolExecutor(1, "load"), asyncio.get_running_loop()
        try:
            await socket.send_json(self._greeting)
            while (message := await socket.receive()).type == WSMsgType.BINARY and not self._is_stopped:
                self._gate.identify(presented(request))
                await socket.send_bytes(await loop.run_in_executor(thread, _call, intake, message.data))
        except IntakeLostError, ConnectionError, ReadError:
            pass
        finally:
            del self._open[socket]
            intake.stop()
            thread.submit(intake.close)
            thread.shutdown(wait=False)
        return socket

    async def replay(self, asked: asking.Replay) -> dict[str, int]:
        def work() -> dict[str, int]:
            with contextlib.closing(self._new_intake()) as intake:
                self._open[intake] = intake
                try:
                    if not any(intake.claim() for _ in range(_CLAIMS_MAX)):
                        raise ReadError(
                            409, "busy", "A load or a replay is running, or the store is behind. Try again."
                        )
                    return replay_all(intake, asked.source, asked.reason)
                except (IntakeError, IntakeLostError) as error:
                    raise ReadError(503, "store_away", f"The replay stopped, and can be run again: {error}") from None
                finally:
                    del self._open[intake]

        return await asyncio.to_thread(work)

    def stop(self) -> None:
        """End the loads, so that the writers can finish. Each is resumed by its own command."""
        self._is_stopped = True
        for intake in self._open.copy().values():
            intake.stop()
