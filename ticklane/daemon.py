"""`ticklane run`: the process, from start to exit."""

import asyncio
import contextlib
import gc
import logging
import secrets
import signal
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop
from msgspec import structs

from feeds.link import Broker
from store.database import NOT_TRIED, connection_options
from store.errors import FencedError, StoreRefusedError
from ticklane import decoding, lean, locate, logs
from ticklane.coordinator import Coordinator
from ticklane.errors import TicklaneError
from ticklane.files import holding_store, own_folder
from ticklane.pipeline import Pipeline
from ticklane.servers import Nats, Postgres, Server
from ticklane.serving import Serving
from ticklane.settings import POLICY_KEYS, Settings, Watch, mask, split_nats
from ticklane.warm import warm_up
from ticklane.watchers import keep_watching

log = logging.getLogger("ticklane")

_STORE_WAIT_S, _FLEET_WAIT_S = 3, 2
_GIVE_WAY_S = 90


def _check_watch(watch: Watch) -> None:
    from feeds.files.reading import check_choices

    try:
        check_choices(watch)
    except ValueError as error:
        raise TicklaneError(f"watch: {str(error).replace('--', '')}") from None


class Daemon:
    """Owned by the main thread, which serves HTTP and signals, and supervises the rest."""

    def __init__(self, load: Callable[[], Settings]) -> None:
        self._load = load
        self._settings = load()
        self._servers: list[Server] = []
        self._private_urls: dict[str, str] = {}
        self._key = secrets.token_urlsafe(24)
        self._ending = asyncio.Event()
        self._failure: BaseException | None = None
        self._pipeline: Pipeline | None = None
        self._reloading = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        settings, loop = self._settings, asyncio.get_running_loop()
        for stop in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(stop, self._ending.set)
        loop.add_signal_handler(signal.SIGHUP, self._on_hangup)

        def fail(error: BaseException) -> None:
            self._failure = self._failure or error
            loop.call_soon_threadsafe(self._ending.set)

        def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
            task = asyncio.create_task(work)
            task.add_done_callback(lambda _: None if task.cancelled() else fail(task.exception() or AssertionError()))
            stack.callback(task.cancel)
            return task

        options = locate.nats_options(structs.replace(settings, party=None))
        for watch in settings.watches:
            _check_watch(watch)
        if settings.store:
            connection_options(settings.store)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(own_folder(settings.folder))
            if not settings.store and not stack.enter_context(holding_store(settings.folder, wait_s=_GIVE_WAY_S)):
                raise TicklaneError(f"A command is using the private store in {settings.folder}. End it first.")
            urls = self._private_urls = self._start_private_servers(stack)
            broker = Broker(split_nats(settings.nats or urls["nats"]), options if settings.nats else {})
            self._pipeline = pipeline = Pipeline(settings, broker, settings.store or urls["store"], fail)
            logs.keep_warnings(pipeline.engine.notes)
            coordinator = Coordinator(pipeline, broker)
            await (serving := Serving(pipeline, coordinator, broker, self._key)).start(stack, spawn)
            locate.announce(settings, urls, self._key)
            stack.callback(locate.withdraw, settings)
            pipeline.start_store()
            await self._warm_up()
            # A store that answers is migrated, or refused, before the first tick.
            deadline = loop.time() + _STORE_WAIT_S
            sessions = pipeline.keeper.session, pipeline.porter.session
            while any(session.problem == NOT_TRIED for session in sessions) and loop.time() < deadline:
                if await self._ends_within(0.01):
                    break
            coordinating = spawn(coordinator.run())
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(coordinator.has_tried.wait(), _FLEET_WAIT_S)
            if not self._ending.is_set():
                try:
                    await self._flow(pipeline, serving, coordinator)
                finally:
                    coordinating.cancel()
        if self._failure:
            raise self._failure

    async def _warm_up(self) -> None:
        notice = asyncio.get_running_loop().call_later(3, log.info, "Compiling kernels, which only a first start does")
        await asyncio.to_thread(warm_up)
        notice.cancel()
        # The collector would otherwise walk numba's objects again and again, with every thread stopped.
        gc.collect()
        gc.freeze()

    async def _flow(self, pipeline: Pipeline, serving: Serving, coordinator: Coordinator) -> None:
        pipeline.start_flow()
        reviving = asyncio.create_task(self._keep_servers_alive())
        watchers = [asyncio.create_task(keep_watching(self._settings, watch)) for watch in self._settings.watches]
        try:
            while not await self._ends_within(1):
                pipeline.review()
                await asyncio.to_thread(pipeline.following.save)
        finally:
            self._ending.set()
            serving.stop()
            for watcher in watchers:
                watcher.cancel()
            await reviving
            is_fenced = isinstance(self._failure, FencedError)
            await asyncio.to_thread(pipeline.stop_taking)
            # Another daemon of our name has the heartbeat now.
            await coordinator.leave(says_so=not is_fenced)
            safe = await asyncio.to_thread(pipeline.stop, fenced=is_fenced)
        if not safe and not self._failure:
            raise TicklaneError("Some ticks could be neither stored nor spilled. The next start records their gap.")
        counts = pipeline.engine.counts()
        fates = (
            f"{count} {fate}" for fate, count in counts.items() if fate != "received" and (count or fate == "stored")
        )
        log.info("Stopped after %d ticks: %s", counts["received"], ", ".join(fates))

    async def _ends_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._ending.wait(), seconds)
        return self._ending.is_set()

    def _start_private_servers(self, stack: contextlib.AsyncExitStack) -> dict[str, str]:
        settings, urls = self._settings, {}
        for key, kind in (("nats", Nats), ("store", Postgres)):
            if not getattr(settings, key):
                server = kind(settings.folder / key, settings.cache_folder)
                stack.callback(server.stop)
                server.start()
                self._servers.append(server)
                urls[key] = server.url
                log.info(
                    "No --%s given: started a private %s at %s in %s", key, server.name, mask(server.url), server.folder
                )
        return urls

    async def _keep_servers_alive(self) -> None:
        while self._servers and not await self._ends_within(1):
            for server in self._servers:
                try:
                    await asyncio.to_thread(server.revive)
                except (TicklaneError, OSError) as error:
                    log.error("Trying again: %s", error)

    def _on_hangup(self) -> None:
        self._tasks.add(task := asyncio.create_task(self._reload()))
        task.add_done_callback(self._tasks.discard)

    async def _reload(self) -> None:
        async with self._reloading:
            try:
                new = self._load()
                formats = await asyncio.to_thread(decoding.formats_of, new)
            except TicklaneError as error:
                log.error("The settings were not reloaded, and the old ones stay. %s", error)
                return
            fixed = [f.name for f in structs.fields(Settings) if f.encode_name not in POLICY_KEYS]
            changed = [name for name in fixed if getattr(new, name) != getattr(self._settings, name)]
            kafkas = [{name: s.kafka for name, s in one.sources.items() if s.kafka} for one in (new, self._settings)]
            if changed := changed + ["kafka"] * (kafkas[0] != kafkas[1]):
                log.warning(
                    "These settings only change at a restart: %s", ", ".join(changed).replace("watches", "watch")
                )
            self._settings = structs.replace(new, **{name: getattr(self._settings, name) for name in fixed})
            if pipeline := self._pipeline:
                await asyncio.to_thread(pipeline.engine.table.apply, new.policy())
                pipeline.settings, pipeline.decoder.formats = self._settings, formats
                await asyncio.to_thread(pipeline.following.take)
                pipeline.retention.due.set()
                locate.announce(self._settings, self._private_urls, self._key)
            log.info("Reloaded the policy")


def run(load: Callable[[], Settings]) -> int:
    """Run until a signal or a failure, and give the exit status."""
    logs.start()
    lean.start()
    try:
        uvloop.run(Daemon(load).run())
    except (TicklaneError, StoreRefusedError) as error:
        log.critical("%s", error)
    except Exception:
        log.critical("A part of the daemon has failed, so the whole stops", exc_info=True)
    else:
        return 0
    return 1
