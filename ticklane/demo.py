"""`ticklane demo`: a daemon, its private servers and a synthetic market, apart from any real ones."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nats
import orjson
from rich.console import Group
from rich.live import Live
from rich.text import Text

from ticklane import api, child, locate, settings, synthetic, terminal
from ticklane.publisher import Publisher
from ticklane.servers import free_port

_STEP_S = 0.01
_SHOW_S = 0.25


@contextlib.contextmanager
def _daemon(folder: Path) -> Iterator[settings.Settings]:
    """Run a daemon on ports that no real producer knows."""
    (folder / "nats").mkdir()
    (folder / "nats/nats-server.port").write_text(str(free_port()))
    chosen = {"data": str(folder), "http": f"127.0.0.1:{free_port()}", "name": "demo"}
    with child.daemon(chosen, f"http://{chosen['http']}", folder / "daemon.log"):
        yield settings.parse("", chosen)


def _view(chosen: settings.Settings, newest: dict[str, dict[str, Any]], status: dict[str, Any]) -> Group:
    def row(series: str, message: dict[str, Any]) -> list[object]:
        prices = [f"{message[key]:,}" if key in message else "" for key in ("price", "bid", "ask")]
        return [series, *prices, message["count"], f"{message['age_ms']:.0f} ms"]

    return Group(
        Text("Synthetic data, deleted when you press Ctrl-C", "bold yellow"),
        "",
        terminal.table(
            ["series", "price", "bid", "ask", "ticks", "age"], (row(*item) for item in sorted(newest.items()))
        ),
        "",
        terminal.status_view(status),
        "",
        Text(f"Try: {Path(sys.argv[0])} candles synthetic:BTC-USD --interval 1s --data {chosen.data}", "dim"),
    )


async def _play(chosen: settings.Settings, seconds: float | None) -> None:
    url, market, newest = locate.server_url(chosen, "nats"), synthetic.Market(), dict[str, dict[str, Any]]()

    async def take(message: Any) -> None:
        values = orjson.loads(message.data)
        newest[values["series"]] = values | {"age_ms": (time.time_ns() - values["time"]) / 1e6}

    async def feed(publisher: Publisher) -> None:
        while True:
            await asyncio.to_thread(publisher.send_columns, market.until(time.time_ns()))
            await asyncio.sleep(_STEP_S)

    async with await nats.connect(url) as client:
        for symbol in synthetic.NAMED:
            await client.subscribe(f"live.*.{synthetic.subject(symbol)}", cb=take)
        with Publisher(synthetic.SOURCE, url) as publisher, Live(auto_refresh=False) as screen:
            feeding, started = asyncio.create_task(feed(publisher)), time.monotonic()
            while not feeding.done() and (seconds is None or time.monotonic() - started < seconds):
                await asyncio.sleep(_SHOW_S)
                status = await asyncio.to_thread(api.get_json, locate.http_url(chosen), "status")
                screen.update(_view(chosen, newest, status), refresh=True)
            feeding.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await feeding


def run(seconds: float | None) -> None:
    # Neither the environment nor the working folder may point the demo at a user's own servers.
    for name in [name for name in os.environ if name.startswith("TICKLANE_") and name != "TICKLANE_CACHE"]:
        del os.environ[name]
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: signal.raise_signal(signal.SIGINT))
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="ticklane-demo-") as folder,
        contextlib.chdir(folder),
        _daemon(Path(folder)) as chosen,
    ):
        asyncio.run(_play(chosen, seconds))
