"""Reads from a daemon, as Arrow tables."""

import asyncio
import contextlib
import json
import os
import warnings
from collections.abc import Awaitable, Iterator
from datetime import datetime
from typing import Any, Literal

import pyarrow as pa

from ticklane import api, locate, settings
from ticklane.errors import GapWarning, TicklaneError

type Time = datetime | str | int | float
type Table = pa.Table

_PAGE_ROWS = 100_000


def tables(
    daemon: api.Endpoint, name: str, parameters: dict[str, Any], timeout: float
) -> Iterator[tuple[Table, list[dict[str, Any]]]]:
    """Yield each page with its times as timestamps, and its gaps."""
    for body, _ in api.pages(daemon, name, parameters | {"format": "arrow"}, timeout=timeout):
        table = pa.ipc.open_stream(body).read_all()
        fields = [
            field.with_type(pa.timestamp("ns", "UTC")) if field.name in api.TIMES else field for field in table.schema
        ]
        yield table.cast(pa.schema(fields)), json.loads(table.schema.metadata[b"gaps"])


class _Reads[T, S]:
    """The reads. `T` is a table and `S` a JSON object, each either as it is or to be awaited."""

    def __init__(self, url: str | None = None, *, token: str | None = None, timeout: float = 60) -> None:
        """`url` and `token` default to those of the settings."""
        url = url and (url if "://" in url else f"http://{url}").rstrip("/")
        self._daemon = api.Endpoint(url or "", lambda: token or os.environ.get("TICKLANE_TOKEN"))
        # The token of the settings file is only for the daemon that it names.
        with contextlib.suppress(*[TicklaneError] * bool(url)):
            if url in (None, "", (own := locate.daemon(settings.load(token=token))).url):
                self._daemon = own
        self.url = self._daemon.url
        self.timeout = timeout

    def series(self, match: str = "*", *, search: str | None = None, limit: int | None = None) -> T:
        """List the catalogue, or the best few that have some text in their name or description."""
        return self._table("series", match=match, search=search, limit=limit)

    def gaps(
        self, series: str | None = None, from_: Time | None = None, to: Time | None = None, *, limit: int | None = None
    ) -> T:
        """Give the newest gaps in a span, of one series or of all."""
        return self._table("gaps", series=series, from_=from_, to=to, limit=limit)

    def files(self, source: str | None = None, *, limit: int | None = None) -> T:
        """List the files that have been loaded or are being watched."""
        return self._table("files", source=source, limit=limit)

    def rejects(self, source: str | None = None, reason: str | None = None, *, limit: int | None = None) -> T:
        """Give the largest groups of rejects."""
        return self._table("rejects", source=source, reason=reason, limit=limit)

    def last(self, series: str | None = None, *, match: str | None = None) -> T:
        """Give the newest values, with a row for each series and point."""
        return self._table("last", series=series, match=match)

    def asof(self, series: str | None = None, *, at: Time, match: str | None = None, max_age: str | None = None) -> T:
        """Give the newest values at or before a time."""
        return self._table("asof", series=series, match=match, at=at, max_age=max_age)

    def history(
        self, series: str, from_: Time | None = None, to: Time | None = None, *, point: str | None = None,
        kind: Literal["trades", "quotes"] | None = None, with_quotes: bool = False, limit: int | None = None,
    ) -> T:  # fmt: skip
        """Give every tick of a span, through as many pages as it takes. With `limit`, only the first so many."""
        span = {"series": series, "from_": from_, "to": to, "point": point}
        return self._table("history", **span, kind=kind, with_quotes=with_quotes, limit=limit)

    def candles(
        self, series: str | None = None, interval: str = "1m", from_: Time | None = None, to: Time | None = None, *,
        match: str | None = None, point: str | None = None, of: Literal["trade", "mid", "bid", "ask"] | None = None,
        tz: str | None = None, limit: int | None = None,
    ) -> T:  # fmt: skip
        """Give the candles that start in a span. With `limit`, only the newest of them."""
        span = {"series": series, "match": match, "from_": from_, "to": to, "point": point}
        return self._table("candles", **span, interval=interval, of=of, tz=tz, limit=limit)

    def movers(self, match: str = "*", *, by: Literal["change", "volume", "value"] = "change", limit: int = 20) -> T:
        """Give this session's leaders."""
        return self._table("movers", match=match, by=by, limit=limit)

    def status(self, *, trend: int = 0) -> S:
        """Give the counts, the lanes and the sources. `trend` adds so many of the last seconds."""
        return self._object("status", trend=trend)

    def fleet(self) -> S:
        """Give the instances, and each one's share."""
        return self._object("fleet")

    def whoami(self) -> S:
        """Give the party that this client is confined to, if any."""
        return self._object("whoami")

    def _object(self, name: str, **parameters: Any) -> S:
        raise NotImplementedError

    def _table(self, name: str, **parameters: Any) -> T:
        raise NotImplementedError

    def _fetch(self, name: str, parameters: dict[str, Any]) -> Table:
        is_whole = name == "history" and parameters["limit"] is None
        found = tables(self._daemon, name, parameters | {"limit": _PAGE_ROWS} if is_whole else parameters, self.timeout)
        pages = list(found) if is_whole else [next(found)]
        gaps = list({json.dumps(gap): gap for _, own in pages for gap in own}.values())
        if gaps:
            warnings.warn(GapWarning(gaps, "; ".join(map(api.describe_gap, gaps[:3]))), stacklevel=4)
        return pa.concat_tables(table for table, _ in pages).replace_schema_metadata({"gaps": json.dumps(gaps)})


class Client(_Reads[Table, dict[str, Any]]):
    """Each read gives an Arrow table: call `.to_pandas()`, or pass it to `polars.DataFrame`.

    A span with gaps warns with a GapWarning, and lists them as JSON under `gaps` in the schema's metadata.
    """

    def _object(self, name: str, **parameters: Any) -> dict[str, Any]:
        found: dict[str, Any] = api.get_json(self._daemon, name, **parameters)
        return found

    def _table(self, name: str, **parameters: Any) -> Table:
        return self._fetch(name, parameters)


class AsyncClient(_Reads[Awaitable[Table], Awaitable[dict[str, Any]]]):
    """The same reads as Client's, to be awaited."""

    def _object(self, name: str, **parameters: Any) -> Awaitable[dict[str, Any]]:
        return asyncio.to_thread(api.get_json, self._daemon, name, **parameters)

    def _table(self, name: str, **parameters: Any) -> Awaitable[Table]:
        return asyncio.to_thread(self._fetch, name, parameters)
