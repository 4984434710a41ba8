"""Commands that look at a running daemon."""

import contextlib
import functools
import json
import sys
import time
from typing import Any

from lanes.access import prefix_of
from lanes.names import any_of, split_series, subject_tail
from ticklane import api, locate
from ticklane.errors import TicklaneError
from ticklane.settings import Settings, mask


def status(settings: Settings, *, watch: bool, as_json: bool, of_fleet: bool, name: str | None) -> None:
    ask = functools.partial(api.get_json, locate.daemon(settings), "fleet" if of_fleet else "status")
    if name and not of_fleet and (found := ask()["name"]) != name:
        raise TicklaneError(f"This is the daemon {found}. To reach {name}, pass its --data or --http.")
    if as_json:
        print(json.dumps(ask()), flush=True)
        while watch:
            time.sleep(1)
            print(json.dumps(ask()), flush=True)
        return
    from rich.console import Console
    from rich.live import Live

    from ticklane import terminal

    view = terminal.fleet_view if of_fleet else terminal.status_view
    if not watch:
        Console().print(view(ask()))
        return
    with Live(view(ask()), auto_refresh=False) as screen, contextlib.suppress(KeyboardInterrupt):
        while True:
            screen.refresh()
            time.sleep(1)
            try:
                screen.update(view(ask()))
            except TicklaneError as error:
                screen.update(terminal.cell(error, "bold red"))


def config(settings: Settings) -> None:
    import msgspec

    if running := locate.running_settings(settings):
        print(f"# The settings of the daemon that runs on {settings.folder}")
    print(msgspec.toml.encode(running or settings.shown()).decode(), end="")


def tail(settings: Settings, series: str, count: int | None) -> None:
    import asyncio

    import nats
    import nats.errors

    pattern = any_of([series])
    try:
        is_pattern = "*" in series or "?" in series
        subject = "live.>" if is_pattern else f"live.*.{subject_tail(':'.join(split_series(series)))}"
    except ValueError as error:
        raise TicklaneError(str(error)) from None
    subject = (prefix_of(settings.party) if settings.party else "") + subject
    urls, options = locate.nats_urls(settings), locate.nats_options(settings)

    async def follow() -> None:
        async def complain(error: Exception) -> None:
            print(mask(f"NATS: {error}"), file=sys.stderr)

        try:
            connecting = nats.connect(urls, error_cb=complain, max_reconnect_attempts=-1, **options)
            client = await asyncio.wait_for(connecting, 3)
        except OSError, nats.errors.Error:
            raise TicklaneError(mask(f"Cannot connect to NATS at {', '.join(urls)}")) from None
        lines: asyncio.Queue[bytes] = asyncio.Queue(1_000)

        async def take(message: Any) -> None:
            if not is_pattern or pattern.fullmatch(json.loads(message.data)["series"]):
                await lines.put(message.data + b"\n")

        await client.subscribe(subject, cb=take)
        if sys.stderr.isatty():
            print(f"Waiting for {series} on {subject}", file=sys.stderr)
        for _ in range(count or sys.maxsize):
            sys.stdout.buffer.write(await lines.get())
            if lines.empty():
                sys.stdout.buffer.flush()
        await client.close()

    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(follow())
