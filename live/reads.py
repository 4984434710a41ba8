"""The one implementation behind every way of reading."""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import numpy as np
from msgspec import structs, to_builtins

from lanes.access import READER
from lanes.bars import BAR, Bars
from lanes.kernel import Int64s
from lanes.reading import ArchiveError
from lanes.table import TableFullError
from lanes.tick import LATEST
from live import asking, catalogue
from live.asking import READS, Asked, ReadError, bad
from live.candles import COLUMNS, CandleReads
from live.encoding import Encoded, encode
from live.history import history
from live.latest import Latest
from live.movers import movers
from live.peers import Peers, gather
from live.plant import OWNER, NeedsStoreError, Plant

CONNECTIONS = 4
TIME_LIMIT_S = 10
_WAITING_MAX = 1_000
_PIPELINE = ("status", "files", "fleet")

type Remove = Callable[[int, Int64s, int, int], Awaitable[int]]


class Reads:
    """Owned by the main thread's event loop. What memory can answer is answered there; the rest goes to a thread."""

    def __init__(
        self, plant: Plant, status: Callable[[], dict[str, Any]], remove: Remove, peers: Peers | None = None
    ) -> None:
        self.peers, self.fleet = peers, cast(Callable[[], dict[str, Any]], dict)
        # Other instances' reads have threads of their own, or two could wait for each other.
        self._peers_threads = ThreadPoolExecutor(CONNECTIONS, "peer")
        self.plant = plant
        self.latest = Latest(plant)
        self.candles = CandleReads(plant)
        self.status = status
        self._remove = remove
        self._threads = ThreadPoolExecutor(CONNECTIONS, "read")
        self._waiting = 0

    def close(self) -> None:
        for threads in (self._threads, self._peers_threads):
            threads.shutdown(wait=False, cancel_futures=True)

    async def answer(self, name: str, parameters: Mapping[str, Any] | Any, *, size_limit: int = LATEST) -> Encoded:
        if name not in READS:
            raise ReadError(
                404, "unknown_read", f"There is no read named {name[:100]!r}. There are: {', '.join(READS)}"
            )
        if name in _PIPELINE and READER.get():
            raise asking.needs_admin()
        asked = asking.convert(parameters, READS[name])
        if name in ("status", "whoami", "fleet"):
            return self._fit(name, asked, size_limit)
        return await self.run(lambda: self._fit(name, asked, size_limit))

    async def run[T](self, work: Callable[[], T]) -> T:
        self.plant.engine.read_ns = self.plant.clock()
        try:
            try:
                return work()
            except NeedsStoreError:
                pass
            if self._waiting >= _WAITING_MAX:
                raise ReadError(503, "busy", "Too many reads are waiting for the store. Try again shortly.")
            self._waiting += 1
            try:
                deadline = time.monotonic() + TIME_LIMIT_S
                return await asyncio.get_running_loop().run_in_executor(
                    self._peers_threads if OWNER.get() else self._threads,
                    contextvars.copy_context().run,
                    self._patiently,
                    work,
                    deadline,
                )
            finally:
                self._waiting -= 1
        except ArchiveError as error:
            if error.timed_out:
                raise ReadError(504, "timeout", f"The read was stopped, as {error}. Ask for less.") from None
            raise ReadError(503, "store_away", "This read needs the store, which is away. `status` says why.") from None
        except TableFullError as error:
            raise ReadError(503, "series_full", f"The series cannot be read, as {error}") from None

    async def delete(self, parameters: Mapping[str, Any]) -> dict[str, int]:
        plant, asked = self.plant, asking.convert(parameters, asking.Delete)
        if asked.from_ is None or asked.to is None:
            raise bad("from" if asked.from_ is None else "to", "this parameter is needed")
        from_ns, to_ns = plant.span_of(asked)

        def find() -> tuple[int, list[int]]:
            plant.learn([head := plant.head(asked.series)])
            _ = plant.archive
            return head, [plant.slot(head, asked.point)] if asked.point else plant.slots(head)

        head, slots = await self.run(find)
        if plant.backlog_gaps(head, from_ns, to_ns):
            raise ReadError(409, "backlog", "Some of this span is not written yet. Try again once the lane is live.")
        try:
            return {"deleted": await self._remove(head, np.array(slots, np.int64), from_ns, to_ns)}
        except ArchiveError as error:
            raise ReadError(
                503, "store_away", f"The store did not confirm the deletion: {error}. Run it again."
            ) from None
        finally:
            plant.engine.backfills.note([head])

    def _patiently[T](self, work: Callable[[], T], deadline: float) -> T:
        self.plant.patience.deadline = deadline
        return work()

    def _fit(self, name: str, asked: Asked, size_limit: int) -> Encoded:
        """Answer within a size. A page of history shrinks until it fits, and its cursor leads on."""
        while True:
            reply = self.reply(asked)
            encoded = encode(name, reply, asked.format)
            size = len(encoded.body) + sum(len(key) + len(value) + 4 for key, value in encoded.headers.items()) + 16
            if size <= size_limit:
                return encoded
            if not isinstance(asked, asking.History) or len(reply["time"]) <= 1:
                message = (
                    f"The reply has {size:,} bytes, and the broker allows {size_limit:,}. Ask for less, or use HTTP."
                )
                raise ReadError(413, "too_large", message)
            asked = structs.replace(asked, limit=max(len(reply["time"]) * size_limit // size * 9 // 10, 1))

    def reply(self, asked: Asked) -> dict[str, Any]:
        """Call it under `run`."""
        if self.peers and not OWNER.get():
            return gather(self.peers, asked, self._reply, self.plant.may_wait)
        return self._reply(asked)

    def newest(self, head: int, asked: asking.Candles, span: tuple[int, int], count: int) -> tuple[Bars, list[Any]]:
        """Give a series' last candles in a span, and the fields of their gaps."""
        series, (from_ns, to_ns) = self.plant.name(head), (f"{np.datetime64(edge, 'ns')}Z" for edge in span)
        reply = self.reply(structs.replace(asked, series=series, from_=from_ns, to=to_ns, limit=count))
        bars = np.zeros(len(reply["time"]), BAR)
        for name in COLUMNS:
            bars[name] = reply[name]
        return bars, reply["gaps"]

    def _reply(self, asked: Asked) -> dict[str, Any]:
        match asked:
            case asking.Candles():
                return self.candles.candles(asked)
            case asking.History():
                return history(self.plant, asked)
            case asking.Asof():
                return self.latest.asof(asked)
            case asking.Last():
                return self.latest.last(asked)
            case asking.Movers():
                return movers(self.plant, self.candles, asked)
            case asking.Series():
                return catalogue.series(self.plant, asked)
            case asking.Gaps():
                return catalogue.gaps(self.plant, asked)
            case asking.Rejects():
                return catalogue.rejects(self.plant, asked)
            case asking.Fleet():
                return self.fleet()
            case asking.Whoami():
                return {"party": READER.get(), "time": self.plant.clock()}
            case asking.Files():
                return {"files": to_builtins(self.plant.archive.files(asked.source, asked.limit))}
            case asking.Status(trend=seconds) if seconds:
                return self.status() | {"trend": self.plant.engine.trend.read(seconds)}
        return self.status()
