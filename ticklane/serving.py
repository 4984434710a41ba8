"""Wires a pipeline to everything that it is asked through: HTTP, NATS requests and the other instances."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Coroutine
from importlib.metadata import version
from typing import Any

from aiohttp import web

from feeds.link import Broker
from live import asking, http
from live.asking import ReadError
from live.gate import Gate
from live.loading import Loading
from live.peers import PeerAwayError
from live.sockets import Sockets
from store.intake import LocalIntake
from ticklane import logs
from ticklane.coordinator import Coordinator
from ticklane.errors import TicklaneError
from ticklane.peering import Peering
from ticklane.pipeline import Pipeline
from ticklane.reading import DELETE_S, make_reads
from ticklane.requests import Requests
from ticklane.settings import mask
from ticklane.sharding import Sharding

log = logging.getLogger("ticklane")


class Serving:
    """Owned by the main thread's event loop."""

    def __init__(self, pipeline: Pipeline, coordinator: Coordinator, broker: Broker, key: str) -> None:
        self._pipeline, self._broker, self._engine = pipeline, broker, pipeline.engine
        self._is_private = http.is_loopback(pipeline.settings.address[0])
        self._gate = Gate(lambda: pipeline.engine.access, key, is_private=self._is_private)
        self._peering = Peering(pipeline, coordinator, broker)
        self._reads = reads = make_reads(pipeline, coordinator, self._peering)
        self._sharding = Sharding(pipeline, coordinator, self._peering, reads)
        self._sockets, self._requests = Sockets(reads, self._gate), Requests(broker, reads)
        greeting = {"version": version("ticklane"), "application": pipeline.who.application()}
        self._loading = Loading(lambda: LocalIntake(pipeline.storing), greeting, self._gate)
        self._has_parties, self._is_stopping = asyncio.Event(), False
        reads.fleet, self._peering.errands["delete"] = self._sharding.describe, reads.delete
        pipeline.subjects.listener = self._sockets.hand_over

    async def start(
        self, stack: contextlib.AsyncExitStack, spawn: Callable[[Coroutine[Any, Any, None]], object]
    ) -> None:
        settings, loop = self._pipeline.settings, asyncio.get_running_loop()
        stack.callback(self._reads.close)
        self._follow_access()
        self._pipeline.following.on_change = lambda: loop.is_closed() or loop.call_soon_threadsafe(self._follow_access)
        for work in (self._requests.run(), self._answer_parties(), self._peering.run(self._reads, self._sockets)):
            spawn(work)
        parts = self._reads, self._sockets, self._loading, self._gate
        app = http.application(*parts, origins=settings.origins, problem=self._problem, change=self._change)
        runner = web.AppRunner(app, access_log=None, logger=logs.without_detail(), shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, *settings.address).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise TicklaneError(f"http: cannot listen on {settings.http}: {cause}. Pass another --http.") from None
        log.info("Serving HTTP on http://%s", settings.http)
        if not self._is_private:
            log.info("That is not loopback, so readers need a token. `ticklane token create --admin` makes one")

    def stop(self) -> None:
        self._is_stopping = True
        self._loading.stop()

    def _follow_access(self) -> None:
        self._sockets.review()
        if self._engine.access.parties:
            self._has_parties.set()

    async def _answer_parties(self) -> None:
        """A broker that serves no parties need not allow their subjects."""
        await self._has_parties.wait()
        await Requests(self._broker, self._reads, for_parties=True).run()

    def _problem(self) -> str | None:
        receiver = self._pipeline.receiver
        if self._is_stopping:
            return "The daemon is stopping."
        if (plan := self._engine.share.plan) and self._engine.share.name not in plan.members:
            return "The store belongs to a fleet, which this instance cannot join without NATS key-value."
        if receiver.problem or not self._pipeline.durable.has_tried or not self._requests.has_tried:
            return mask(f"No ticks are being taken from NATS: {receiver.problem or 'still starting'}")
        return None

    async def _change(self, name: str, parameters: dict[str, str]) -> object:
        if name in asking.FLEET_CHANGES:
            return await getattr(self._sharding, name)(asking.convert(parameters, asking.FLEET_CHANGES[name]))
        owner = self._pipeline.fleet.owner(parameters.get("series", ""))
        try:
            return await self._peering.request(owner, "delete", parameters, DELETE_S + 10)
        except PeerAwayError:
            raise ReadError(
                503, "instance_away", f"The instance {owner} has this series, and does not answer."
            ) from None
