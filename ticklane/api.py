"""Requests to a daemon's HTTP interface, with the standard library alone so that commands start quickly."""

import json
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from email.message import Message
from typing import Any, NamedTuple

from ticklane.errors import ReadError, TicklaneError

# The columns of any read that hold times.
TIMES = ("time", "trade_time", "quote_time", "first_seen", "last_seen", "from", "to", "first", "last")

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _spell(value: object) -> str:
    if isinstance(value, datetime):
        return value.isoformat()
    if type(value).__name__ == "datetime64":
        return f"{value.astype('M8[ns]')}Z"  # type: ignore[attr-defined]
    return str(value).lower() if isinstance(value, bool) else str(value)


class Endpoint(NamedTuple):
    """A daemon's address. Its token is asked for each time, since the data folder's key changes with each start."""

    url: str
    token: Callable[[], str | None] = lambda: None

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {token}"} if (token := self.token()) else {}


def request(
    daemon: Endpoint, name: str, parameters: Mapping[str, object], *, method: str = "GET", timeout: float = 60
) -> tuple[bytes, Message]:
    """A token's rate limit is waited out."""
    query = urllib.parse.urlencode({key.rstrip("_"): _spell(v) for key, v in parameters.items() if v is not None})
    url, deadline = daemon.url, time.monotonic() + timeout
    while True:
        try:
            asking = urllib.request.Request(f"{url}/api/{name}?{query}", method=method)
            for header in daemon.headers.items():
                asking.add_unredirected_header(*header)
            with _OPENER.open(asking, timeout=timeout) as reply:
                return reply.read(), reply.headers
        except urllib.error.HTTPError as error:
            with error:
                is_ours = error.headers.get_content_type() == "application/json"
                found = json.load(error).get("error", {}) if is_ours else {}
            if found.get("code") != "rate_limited" or time.monotonic() > deadline:
                advice = " Commands and clients take it from TICKLANE_TOKEN." * (error.code == 401)
                message = found.get("message", f"{url} answers {error}")
                raise ReadError(found.get("code", "http"), message + advice) from None
            time.sleep(int(error.headers["Retry-After"]))
        except OSError as error:
            cause = getattr(error, "reason", error)
            raise TicklaneError(
                f"No daemon answers at {url} ({cause}). Start `ticklane run`, or pass its --http."
            ) from None


def get_json(daemon: Endpoint, name: str, **parameters: object) -> Any:
    return json.loads(request(daemon, name, parameters)[0])


def pages(
    daemon: Endpoint, name: str, parameters: Mapping[str, object], *, timeout: float = 60
) -> Iterator[tuple[bytes, list[dict[str, Any]]]]:
    """Yield each page of an Arrow or CSV reply, with the gaps that no earlier page has named."""
    cursor, named = None, list[dict[str, Any]]()
    while True:
        body, headers = request(daemon, name, {"cursor": cursor, **parameters}, timeout=timeout)
        gaps = [gap for gap in json.loads(headers.get("Ticklane-Gaps", "[]")) if gap not in named]
        named += gaps
        yield body, gaps
        if not (cursor := headers.get("Ticklane-Next")):
            return


def iso(time_ns: int) -> str:
    seconds, nanos = divmod(time_ns, 10**9)
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}{f'.{nanos:09}'.rstrip('0').rstrip('.')}Z"


def describe_gap(gap: Mapping[str, Any]) -> str:
    count = f"{gap['count']:,} ticks are" if gap["count"] else "Ticks may be"
    return f"{count} missing from {iso(gap['from'])} to {iso(gap['to'])} ({gap['reason']})"
