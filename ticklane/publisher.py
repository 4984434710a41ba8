"""Sends ticks to ticklane from Python."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import math
import secrets
import threading
import time
from collections.abc import Coroutine, Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, Self

import nats.errors
import nats.js.errors
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from nats.aio.client import Client

from lanes.fields import FIELDS
from lanes.headers import FORMAT
from lanes.limits import MESSAGE_BYTES_MAX, MESSAGE_TICKS_MAX
from lanes.names import NAME, NAME_RULE
from lanes.tables import arrow_bytes
from ticklane import locate, settings
from ticklane.errors import TicklaneError

type Number = float | int | Decimal | str

# The broker's limit counts headers too.
_HEADER_BYTES = 256
# Single ticks that may wait to be sent, before `send` waits for them.
_QUEUE_MAX = 50_000
_ACK_S = 2


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise TicklaneError(f"time {value} has no zone. Give it one, for example with tzinfo=datetime.UTC.")
        return value.isoformat()
    if isinstance(value, np.datetime64):
        return f"{np.datetime_as_string(value, unit='ns')}Z"
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        raise TicklaneError(f"{value} is not a valid number. Pass None for a value that is absent.")
    return str(value) if isinstance(value, Decimal) else value


def _column(values: Any) -> Any:
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":
        return pa.array(values.astype("M8[ns]"), pa.timestamp("ns", "UTC"))
    if isinstance(values, np.ndarray) and values.dtype.kind == "S":
        return pa.array(np.char.decode(values))
    return values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)


def _table(columns: Any, symbol: str | None) -> Any:
    if isinstance(columns, np.ndarray) and columns.dtype.names:
        columns = {name: columns[name] for name in columns.dtype.names}
    if isinstance(columns, Mapping):
        columns = {name: _column(values) for name, values in columns.items() if name in FIELDS}
    table = pa.table(columns)
    found = {name: table[name] for name in table.column_names if name in FIELDS}
    if symbol is not None:
        found["symbol"] = pa.repeat(symbol, len(table))
    if "symbol" not in found:
        raise TicklaneError("There is no symbol column. Add one, or pass symbol=.")
    if not found.keys() & {"price", "bid", "ask", "bid_size", "ask_size"}:
        raise TicklaneError(f"There is no price, bid or ask among the columns: {', '.join(table.column_names)}")
    if "time" not in found and (unused := [f.name for f in table.schema if pa.types.is_timestamp(f.type)]):
        raise TicklaneError(f"There is no time column, so every tick would be stamped now. Rename {unused[0]} to time.")
    if "time" in found and pa.types.is_timestamp(found["time"].type) and found["time"].type.tz is None:
        raise TicklaneError("The time column has no zone. Give it one, for example with .dt.tz_localize('UTC').")
    # A slice of a dictionary or a view would carry all of its text along.
    shared = {
        k: v.cast(pa.string()) for k, v in found.items() if pa.types.is_dictionary(v.type) or v.type == pa.string_view()
    }
    return pa.table(found | shared)


def _arrow_payloads(table: Any, limit_bytes: int) -> Iterator[bytes]:
    """Split a table to fit, keeping together the points that a curve has at one time."""
    rows = min(max(len(table) * limit_bytes // max(table.nbytes, 1) * 9 // 10, 1), MESSAGE_TICKS_MAX)
    while len(table):
        count = min(rows, len(table))
        if "point" in table.column_names and count < len(table):
            keys = [table[name].slice(0, count + 1) for name in ("symbol", "time") if name in table.column_names]
            same = np.logical_and.reduce([pc.equal(key, key[count]).fill_null(False).to_numpy() for key in keys])
            count = int(np.flatnonzero(~same).max(initial=count - 1)) + 1
        if len(payload := arrow_bytes(table.slice(0, count).combine_chunks())) <= limit_bytes:
            yield payload
            table = table.slice(count)
        elif count > 1:
            rows = count // 2
        else:
            raise TicklaneError(f"One row is larger than the broker's payload limit of {limit_bytes:,} bytes.")


def _json_payloads(ticks: list[bytes], limit_bytes: int) -> Iterator[bytes]:
    if len(payload := b"[%s]" % b",".join(ticks)) <= limit_bytes or len(ticks) == 1:
        yield payload
    else:
        yield from _json_payloads(ticks[: len(ticks) // 2], limit_bytes)
        yield from _json_payloads(ticks[len(ticks) // 2 :], limit_bytes)


class Publisher:
    """Sends the ticks of one source. Any thread may use it; a thread of its own does the sending.

    `nats` defaults to the daemon's setting, or to its private broker. With `durable`, each call returns once
    JetStream has acknowledged its ticks, and raises if that has not happened within `timeout` seconds.
    """

    def __init__(self, source: str, nats: str | None = None, *, durable: bool = False, timeout: float = 30) -> None:
        if not NAME.fullmatch(source):
            raise TicklaneError(f"The source {source!r} is not {NAME_RULE}.")
        chosen = settings.load(nats=nats)
        self._subject = f"{'durable' if durable else 'ticks'}.{source}"
        self._durable = durable
        self._timeout = timeout
        self._queue: list[bytes] = []
        self._lock = threading.Lock()
        self._sending = asyncio.Lock()
        self._error: Exception | None = None
        self._lost: BaseException | None = None
        self._client = Client()
        connecting = self._connect(locate.nats_urls(chosen), locate.nats_options(chosen))
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="ticklane publisher", daemon=True)
        self._thread.start()
        try:
            self._call(connecting)
        except BaseException:
            self._shut_down()
            raise
        atexit.register(self.close)

    def send(
        self, symbol: str, *, time: datetime | np.datetime64 | float | str | None = None,
        price: Number | None = None, size: Number | None = None, side: Literal["buy", "sell"] | None = None,
        bid: Number | None = None, ask: Number | None = None, bid_size: Number | None = None,
        ask_size: Number | None = None, total_volume: Number | None = None, point: str | None = None,
        seq: int | None = None,
    ) -> None:  # fmt: skip
        """Send one tick. Ticks that come faster than they can be sent share a message."""
        values = (price, size, bid, ask, bid_size, ask_size, total_volume, symbol, time, seq, side, point)
        tick = orjson.dumps(
            {key: _plain(value) for key, value in zip(FIELDS, values, strict=True) if value is not None}
        )
        self._check()
        if self._durable:
            self._call(self._send(tick))
            return
        with self._lock:
            self._queue.append(tick)
            waiting = len(self._queue)
        if waiting >= _QUEUE_MAX:
            self._call(self._send())
        elif waiting == 1:
            asyncio.run_coroutine_threadsafe(self._send(), self._loop).add_done_callback(self._note_loss)

    def send_columns(self, columns: Any, *, symbol: str | None = None) -> None:
        """Send a pandas, polars or Arrow table, a numpy record array, or a dict of arrays, named as a tick's fields.

        `symbol` stands in for a column. NaN in numpy or pandas means absent, and numpy's datetime64 is UTC.
        """
        self._check()
        try:
            table = _table(columns, symbol)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise TicklaneError(f"These columns cannot be sent: {error}") from error
        for payload in _arrow_payloads(table, self._limit_bytes):
            self._call(self._send(payload))

    def flush(self) -> None:
        """Return once the broker has every tick sent so far."""
        self._check()
        self._call(self._flush())
        self._check()

    def close(self) -> None:
        if not self._loop.is_closed():
            atexit.unregister(self.close)
            try:
                self.flush()
            finally:
                self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _limit_bytes(self) -> int:
        return min(self._client.max_payload, MESSAGE_BYTES_MAX) - _HEADER_BYTES

    def _call(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except (nats.errors.Error, OSError) as error:
            raise TicklaneError(settings.mask(f"NATS did not take the ticks: {self._error or error!r}")) from error

    def _check(self) -> None:
        if self._loop.is_closed():
            raise TicklaneError("This publisher is closed.")
        if lost := self._lost:
            self._lost = None
            raise TicklaneError(f"Earlier ticks could not be sent: {lost}") from lost

    def _note_loss(self, sent: concurrent.futures.Future[None]) -> None:
        self._lost = self._lost or (None if sent.cancelled() else sent.exception())

    def _shut_down(self) -> None:
        with contextlib.suppress(TicklaneError):
            self._call(asyncio.wait_for(self._client.close(), 1))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _connect(self, urls: list[str], options: dict[str, Any]) -> None:
        async def note(error: Exception) -> None:
            self._error = error
            if "permissions violation" in str(error):
                self._lost = error

        async def forget() -> None:
            self._error = None

        retries: dict[str, Any] = {"max_reconnect_attempts": -1, "reconnect_time_wait": 0.25, "ping_interval": 5}
        try:
            async with asyncio.timeout(min(self._timeout, 5)):
                await self._client.connect(urls, error_cb=note, reconnected_cb=forget, **retries | options)
        except TimeoutError:
            raise TicklaneError(settings.mask(f"Cannot connect to NATS at {', '.join(urls)}: {self._error}")) from None
        await forget()

    async def _send(self, *payloads: bytes) -> None:
        """Send the queued ticks and then any payloads, keeping the order of the calls."""
        async with self._sending:
            with self._lock:
                ticks, self._queue = self._queue, []
            for payload in [*(_json_payloads(ticks, self._limit_bytes) if ticks else ()), *payloads]:
                if self._durable:
                    await self._publish_durably(payload)
                else:
                    async with asyncio.timeout(self._timeout):
                        while not self._client.is_connected and not self._client.is_closed:
                            await asyncio.sleep(0.02)
                    await self._client.publish(self._subject, payload, headers={FORMAT: "ticks"})

    async def _publish_durably(self, payload: bytes) -> None:
        # The stream drops a repeat of the same id, so a message whose acknowledgement is lost can be sent again.
        headers, deadline = {"Nats-Msg-Id": secrets.token_hex(12), FORMAT: "ticks"}, time.monotonic() + self._timeout
        while True:
            try:
                await self._client.jetstream().publish(self._subject, payload, _ACK_S, headers=headers)
                return
            except nats.js.errors.APIError as error:
                problem = f"the stream refuses them: {error.description}"
                if "maximum" in problem or error.code != 503:
                    raise TicklaneError(f"The ticks were not stored, as {problem}") from error
            except nats.js.errors.NoStreamResponseError:
                problem = "there is no durable stream. The daemon creates it, on a broker with JetStream"
            except nats.errors.Error as error:
                problem = str(self._error or error)
            if time.monotonic() > deadline:
                raise TicklaneError(f"The ticks were not acknowledged within {self._timeout} s: {problem}")
            await asyncio.sleep(0.1)

    async def _flush(self) -> None:
        await self._send()
        if not self._durable:
            # The first PING may overtake what nats-py has queued, and the second cannot.
            for _ in range(2):
                await self._client.flush(math.ceil(self._timeout))
