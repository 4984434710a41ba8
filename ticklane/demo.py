"""`ticklane demo`: a daemon, its private servers and a synthetic market, apart from any real ones."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import termios
import time
import tty
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import nats
import orjson
import pyarrow.parquet
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from lanes.names import subject_tail
from ticklane import api, child, locate, settings, synthetic, terminal
from ticklane.errors import TicklaneError
from ticklane.publisher import Publisher
from ticklane.servers import free_port

_STEP_S = 0.01
_SHOW_S = 0.25
_FLAG_S, _TRIAL_S = 5, {"b": 10, "s": 20}
_SHOWN = ("BTC-USD", "ETH-USD", "EUR/USD", "USD/JPY")


@contextlib.contextmanager
def _daemon(folder: Path) -> Iterator[settings.Settings]:
    """Run a daemon on ports that no real producer knows."""
    (folder / "nats").mkdir()
    (folder / "nats/nats-server.port").write_text(str(free_port()))
    chosen = {"data": str(folder), "http": f"127.0.0.1:{free_port()}", "name": "demo"}
    with child.daemon(chosen, api.Endpoint(f"http://{chosen['http']}"), folder / "daemon.log"):
        yield settings.parse("", chosen)


def _load_past(chosen: settings.Settings, market: synthetic.Market) -> None:
    """Bring the market's past in as files, the way that a user would."""
    for name, (table, arguments) in market.past().items():
        pyarrow.parquet.write_table(table, path := chosen.folder / f"{name}.parquet")
        options = [f"--source={synthetic.SOURCE}", f"--data={chosen.data}"]
        done = subprocess.run([*child.COMMAND, *arguments, path, *options], capture_output=True, text=True)
        if done.returncode:
            raise TicklaneError(f"The demo's history was not loaded: {done.stderr.strip()}")


class _Trials:
    """What the keys set off, each for a while."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._until = {"b": 0.0, "s": 0.0}
        self._is_stalled = False

    def press(self, key: str) -> None:
        if key in self._until:
            self._until[key] = time.monotonic() + _TRIAL_S[key]

    def is_on(self, key: str) -> bool:
        return time.monotonic() < self._until[key]

    def stall(self, is_stalled: bool) -> None:
        """Freeze or thaw the database, as a disk that hangs would."""
        if is_stalled != self._is_stalled:
            self._is_stalled, pid = is_stalled, (self._folder / "store/postgres.pid").read_text()
            with contextlib.suppress(OSError):
                os.kill(int(pid), order := signal.SIGSTOP if is_stalled else signal.SIGCONT)
                for backend in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(int(backend), order)

    def describe(self) -> Text:
        if self.is_on("s"):
            return Text("The store is stalled. Prices stay fresh, and ticks wait to be stored.", "yellow")
        if self.is_on("b"):
            return Text("A tenfold burst is running. Prices stay fresh, and every tick is stored.", "yellow")
        return Text("Press b for a tenfold burst, s to stall the store, or Ctrl-C to end.")


def _has_keyboard() -> bool:
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    return False


@contextlib.contextmanager
def _keys(press: Callable[[str], None]) -> Iterator[None]:
    if not _has_keyboard():
        yield
        return
    loop, before = asyncio.get_running_loop(), tty.setcbreak(sys.stdin)
    loop.add_reader(sys.stdin, lambda: press(os.read(sys.stdin.fileno(), 1).decode(errors="replace").lower()))
    try:
        yield
    finally:
        loop.remove_reader(sys.stdin)
        with contextlib.suppress(termios.error):
            termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


def _address(chosen: settings.Settings) -> Text:
    return Text.assemble("Open ", (f"http://{chosen.http}/#series={synthetic.SOURCE}:BTC-USD", "bold underline"))


def _view(
    chosen: settings.Settings, newest: dict[str, dict[str, Any]], status: dict[str, Any], trials: _Trials
) -> Group:
    def row(series: str, message: dict[str, Any]) -> list[object]:
        prices = [f"{message[key]:,}" if key in message else "" for key in ("price", "bid", "ask")]
        return [series, *prices, message["count"], f"{message['age_ms']:.0f} ms"]

    rows = (row(*item) for item in sorted(newest.items()))
    return Group(
        Text(f"Synthetic data, deleted at the end. Other commands find it with --data {chosen.data}", "bold yellow"),
        terminal.table(["series", "price", "bid", "ask", "ticks", "age"], rows),
        "",
        terminal.status_view(status, with_sources=False),
        "",
        trials.describe(),
        _address(chosen),
    )


async def _play(chosen: settings.Settings, market: synthetic.Market, seconds: float | None, keys: str) -> None:
    url, newest, trials = locate.server_url(chosen, "nats"), dict[str, dict[str, Any]](), _Trials(chosen.folder)

    async def take(message: Any) -> None:
        values = orjson.loads(message.data)
        newest[values["series"]] = values | {"age_ms": (time.time_ns() - values["time"]) / 1e6}

    def send(publisher: Publisher) -> None:
        for columns in market.until(time.time_ns(), 10 if trials.is_on("b") else 1):
            publisher.send_columns(columns)

    async def feed(publisher: Publisher) -> None:
        while True:
            await asyncio.to_thread(send, publisher)
            await asyncio.sleep(_STEP_S)

    for key in keys:
        asyncio.get_running_loop().call_later(_FLAG_S, trials.press, key)
    async with await nats.connect(url) as client:
        for symbol in _SHOWN:
            await client.subscribe(f"live.*.{subject_tail(f'{synthetic.SOURCE}:{symbol}')}", cb=take)
        if not sys.stdout.isatty():
            print(_address(chosen), flush=True)
        with Publisher(synthetic.SOURCE, url) as publisher, Live(auto_refresh=False) as screen, _keys(trials.press):
            feeding, started = asyncio.create_task(feed(publisher)), time.monotonic()
            try:
                while not feeding.done() and (seconds is None or time.monotonic() - started < seconds):
                    await asyncio.sleep(_SHOW_S)
                    trials.stall(trials.is_on("s"))
                    status = await asyncio.to_thread(api.get_json, locate.daemon(chosen), "status")
                    screen.update(_view(chosen, newest, status, trials), refresh=True)
            finally:
                trials.stall(False)
                feeding.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await feeding


def run(seconds: float | None, keys: str) -> None:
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
        with Console(stderr=True).status("Loading some hours of ticks, and a year of daily bars."):
            _load_past(chosen, market := synthetic.Market())
        asyncio.run(_play(chosen, market, seconds, keys))
