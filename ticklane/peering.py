"""Questions between the instances of a fleet, over NATS."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from feeds.link import LINK_ERRORS, Broker, Link, stay_linked
from feeds.scanner import Scanned
from lanes.access import READER
from live.asking import READS, Asked, ReadError, convert
from live.peers import MovedError, PeerAwayError, Reply, pack, unpack
from live.plant import OWNER
from live.reads import TIME_LIMIT_S, Reads
from live.sockets import Sockets
from ticklane.coordinator import Coordinator
from ticklane.pipeline import Pipeline

# An instance says at once that it has a question, so that one that is paused is soon given up on.
_HEARD_S, _PATIENCE_S = 1, TIME_LIMIT_S + 2
_HEARD, _MORE, _LAST = b"h", b"m", b"l"
_AGREE_S = 0.05


class Peering:
    """Owned by the main thread's event loop, on a connection of its own. `errands` are the questions beside reads."""

    def __init__(self, pipeline: Pipeline, coordinator: Coordinator, broker: Broker) -> None:
        self.name = pipeline.who.instance
        self.errands: dict[str, Callable[[Any], Awaitable[Any]]] = {}
        self._fleet, self._coordinator, self._broker = pipeline.fleet, coordinator, broker
        self._loop = asyncio.get_running_loop()
        self._link: Link | None = None
        self._waiting: dict[str, asyncio.Queue[bytes]] = {}
        self._running: set[asyncio.Task[None]] = set()

    async def run(self, reads: Reads, sockets: Sockets) -> None:
        await self._coordinator.in_fleet.wait()
        self._reads, self._sockets = reads, sockets
        await stay_linked(self._broker, "peers", self._overhear, self._use, self._on_loss)

    def view(self) -> tuple[int, Callable[[str], str], set[str]] | None:
        written = self._fleet.written
        return written and (written.flip, written.plan.writing.owner, written.plan.writing.instances)

    def ask(self, instance: str, flip: int, asked: Asked) -> Callable[[], Reply]:
        question = {"flip": flip, "reader": READER.get(), "parameters": msgspec.to_builtins(asked)}
        asking = self.request(instance, type(asked).__name__.lower(), question)
        return asyncio.run_coroutine_threadsafe(asking, self._loop).result

    async def request(self, instance: str, kind: str, question: Any, patience_s: float = _PATIENCE_S) -> Any:
        if instance == self.name:
            return await self.errands[kind](question)
        if not (link := self._link):
            raise PeerAwayError
        parts, inbox = list[bytes](), f"{self._subject(self.name)}.reply.{secrets.token_hex(8)}"
        self._waiting[inbox] = replies = asyncio.Queue[bytes]()
        try:
            await link.publish(f"{self._subject(instance)}.ask.{kind}", pack(question), inbox)
            while not parts or not parts[-1].startswith(_LAST):
                parts.append(await asyncio.wait_for(replies.get(), patience_s if parts else _HEARD_S))
                if not parts[-1]:
                    raise PeerAwayError
        except (*LINK_ERRORS, TimeoutError):
            raise PeerAwayError from None
        finally:
            del self._waiting[inbox]
        error, reply = unpack(b"".join(part[1:] for part in parts))
        if error:
            raise ReadError(*error) if error[0] else MovedError
        return reply

    def _subject(self, instance: str) -> str:
        return f"fleet.{self._coordinator.identity}.{instance}"

    def _on_loss(self, _: str) -> None:
        self._link = None

    async def _use(self, link: Link) -> None:
        await link.subscribe_bulk(link.new_inbox())
        await link.subscribe(f"{self._subject(self.name)}.>", cb=self._take)
        self._link, self._sockets.tune = link, self._tune
        while True:
            await self._tune()
            await asyncio.sleep(5)

    async def _tune(self) -> None:
        with contextlib.suppress(*LINK_ERRORS):
            if self._link:
                await self._link.select(self._sockets.subjects())

    async def _overhear(self, scanned: Scanned) -> None:
        data = scanned.data.data
        self._sockets.overhear([bytes(data[start:end]) for *_, start, end in scanned.messages.tolist()])

    async def _take(self, message: Any) -> None:
        if replies := self._waiting.get(message.subject):
            replies.put_nowait(message.data)
        elif message.subject.split(".")[3] == "ask" and message.reply.startswith(self._subject("")) and self._link:
            self._running.add(task := asyncio.create_task(self._answer(self._link, message)))
            task.add_done_callback(self._running.discard)

    async def _answer(self, link: Link, message: Any) -> None:
        with contextlib.suppress(*LINK_ERRORS):
            await link.publish(message.reply, _HEARD)
            kind, question = message.subject.rpartition(".")[2], unpack(message.data)
            try:
                body = pack(
                    (None, await (self._read(kind, question) if kind in READS else self.errands[kind](question)))
                )
            except ReadError as error:
                body = pack(((error.status, error.code, str(error)), None))
            size = link.max_payload - 1
            for at in range(0, len(body), size):
                await link.publish(message.reply, (_MORE if at + size < len(body) else _LAST) + body[at : at + size])

    async def _read(self, kind: str, question: Any) -> Reply:
        deadline = time.monotonic() + _AGREE_S
        while not (view := self.view()) or view[0] != question["flip"]:
            if time.monotonic() > deadline:
                raise ReadError(0, "", "")
            await asyncio.sleep(_AGREE_S / 10)
        asked = convert(question["parameters"], READS[kind])
        with READER.set(question["reader"]), OWNER.set(self.name):
            return await self._reads.run(lambda: self._reads.reply(asked))
