"""`ticklane feed`."""

import asyncio
import contextlib
import hashlib
import logging
import signal
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path

import uvloop
from msgspec import structs

from feeds.link import Broker
from feeds.outbox import Outbox
from feeds.venues.consumer import Consumer, UnknownSymbolError, is_pattern
from feeds.venues.descriptions import Venue
from ticklane import child, locate
from ticklane.errors import TicklaneError
from ticklane.files import has_daemon, write_private
from ticklane.settings import Settings

log = logging.getLogger("ticklane")

_DRAIN_S = 5


@contextlib.contextmanager
def _broker(settings: Settings, config: str | None) -> Iterator[Broker]:
    """With no broker named and no daemon running, start a daemon."""
    with contextlib.ExitStack() as stack:
        settings.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not settings.nats and not has_daemon(settings.folder):
            if child.is_ready(endpoint := locate.daemon(structs.replace(settings, token=None))):
                raise TicklaneError(
                    f"A daemon with another data folder runs at {endpoint.url}. Pass its --data or --nats."
                )
            options = {"data": settings.data, "http": settings.http, "name": settings.name, "config": config}
            stack.enter_context(
                child.daemon(
                    options,
                    endpoint,
                    settings.folder / "daemon.log",
                    store=settings.store,
                    ticks_store=settings.ticks_store,
                )
            )
            log.info("No daemon was running, so one runs on %s until this command ends", settings.folder)
        yield Broker(locate.nats_urls(settings), locate.nats_options(settings) if settings.nats else {})


async def _consume(consumer: Consumer, outbox: Outbox, mark: Path) -> None:
    """`mark` holds the time before which nothing is missing, from which the next run reports its gap."""

    def leave_mark() -> None:
        if heard_ns := consumer.heard_ns:
            with contextlib.suppress(OSError):
                write_private(mark, str(outbox.sure_ns(heard_ns)).encode())

    ending, loop = asyncio.Event(), asyncio.get_running_loop()
    for stop in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(stop, ending.set)
    async with asyncio.TaskGroup() as tasks:
        sending, consuming = tasks.create_task(outbox.run()), tasks.create_task(consumer.run())
        told, sent = time.monotonic(), 0
        while not ending.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ending.wait(), 1)
            leave_mark()
            if time.monotonic() - told > 60 or outbox.sent > sent == 0:
                log.info("%s messages passed on", f"{outbox.sent:,}")
                told, sent = time.monotonic(), outbox.sent
        consuming.cancel()
        await outbox.drain(_DRAIN_S)
        leave_mark()
        sending.cancel()


def feed(
    settings: Settings, config: str | None, name: str, venue: Venue, symbols: Sequence[str], *, source: str,
    durable: bool, refresh_s: float,
) -> None:  # fmt: skip
    with _broker(settings, config) as broker:
        digest = hashlib.sha256("\0".join(sorted(symbols)).encode(errors="replace")).hexdigest()[:12]
        mark, since_ns = settings.folder / f"feed-{source}-{digest}", None
        with contextlib.suppress(OSError, ValueError):
            since_ns = int(mark.read_bytes())
        first = next((f"{source}:{symbol}" for symbol in symbols if not is_pattern(symbol)), None)
        log.info(
            "The chart is at %s/%s",
            locate.http_url(settings),
            f"#{urllib.parse.urlencode({'series': first})}" * bool(first),
        )
        outbox = Outbox(broker, source, name, durable_limit=settings.durable_limit_bytes * durable, keeps_raw=durable)
        try:
            uvloop.run(
                _consume(Consumer(name, venue, symbols, outbox, refresh_s=refresh_s, since_ns=since_ns), outbox, mark)
            )
        except* UnknownSymbolError as errors:
            while isinstance(error := errors.exceptions[0], ExceptionGroup):
                errors = error
            raise TicklaneError(str(error)) from None
