"""The parameters of each read, whatever carries them, and the errors that a reader gets."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import orjson
from msgspec import Meta, Struct, field

from lanes.trend import SECONDS_MAX

HISTORY_ROWS, HISTORY_ROWS_MAX = 25_000, 250_000
CANDLES, CANDLES_MAX = 25_000, 250_000
LISTED_MAX, FOUND_MAX = 1_000_000, 1_000
# How many series one pattern may match, for newest values and for candles.
MATCHES_MAX, CANDLE_MATCHES_MAX = 100_000, 5_000


class ReadError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        return {"error": {"code": self.code, "message": str(self)}}


def needs_admin() -> ReadError:
    return ReadError(403, "forbidden", "Changes and the details of the pipeline need an admin's token.")


def bad(parameter: str, problem: object) -> ReadError:
    return ReadError(400, "bad_parameter", f"{parameter}: {problem}")


_SHORT_TEXT = Meta(max_length=300, pattern=r"^[^\x00]*$")
type SeriesName = Annotated[str, _SHORT_TEXT, Meta(description="source:symbol")]
type Match = Annotated[str, _SHORT_TEXT, Meta(description="A pattern of series, with * and ?")]
type Point = Annotated[str, _SHORT_TEXT, Meta(description="One point of a curve")]
type Duration = Annotated[str, _SHORT_TEXT, Meta(description="A duration, such as 500ms or 10m")]
type Length = Annotated[str, _SHORT_TEXT, Meta(description="The length of a candle: 1s, 5m, 4h, 1d, 1w, 1mo")]
type Zone = Annotated[str, _SHORT_TEXT, Meta(description="A time zone whose days replace the session of the class")]
type Cursor = Annotated[str, _SHORT_TEXT, Meta(description="The `next` of the page before")]
type Time = Annotated[str | int | float, Meta(description="An epoch time, or ISO 8601 with an offset")]
type Text = Annotated[str, _SHORT_TEXT, Meta(description="Text to look for")]
type Few = Annotated[int, Meta(ge=1, le=FOUND_MAX)]
type Of = Literal["trade", "mid", "bid", "ask"]


class Asked(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: Literal["json", "arrow", "csv"] = "json"


class Status(Asked, frozen=True, kw_only=True):
    """The counts of ticks, and the state of each lane and source. `trend` adds so many of the last seconds."""

    trend: Annotated[int, Meta(ge=0, le=SECONDS_MAX)] = 0


class Whoami(Asked, frozen=True, kw_only=True):
    """The party that the reader is confined to, if any, and the daemon's time."""


class Series(Asked, frozen=True, kw_only=True):
    """The catalogue, by name. With `search` or `limit`, the best few."""

    match: Match = "*"
    search: Text | None = None
    limit: Few | None = None


class Last(Asked, frozen=True, kw_only=True):
    """The newest values, as a live message."""

    series: SeriesName | None = None
    match: Match | None = None


class Asof(Last, frozen=True, kw_only=True):
    """The newest values at or before a time, for each point."""

    at: Time
    max_age: Duration | None = None


class Span(Asked, frozen=True, kw_only=True):
    point: Point | None = None
    from_: Time | None = field(default=None, name="from")
    to: Time | None = None


class History(Span, frozen=True, kw_only=True):
    """One page of a span's ticks, in order."""

    series: SeriesName
    kind: Literal["trades", "quotes"] | None = None
    with_quotes: bool = False
    limit: Annotated[int, Meta(ge=1, le=HISTORY_ROWS_MAX)] = HISTORY_ROWS
    cursor: Cursor | None = None


class Candles(Span, frozen=True, kw_only=True):
    """The candles that start in a span. Without `from`, or with `limit`, the newest ones before `to`."""

    series: SeriesName | None = None
    match: Match | None = None
    interval: Length = "1m"
    of: Of | None = None
    tz: Zone | None = None
    limit: Annotated[int, Meta(ge=1, le=CANDLES_MAX)] | None = None


class Movers(Asked, frozen=True, kw_only=True):
    """This session's leaders."""

    match: Match = "*"
    by: Literal["change", "volume", "value"] = "change"
    limit: Annotated[int, Meta(ge=1, le=CANDLE_MATCHES_MAX)] = 20


class Gaps(Span, frozen=True, kw_only=True):
    """The newest gaps in a span, of one series or of all."""

    series: SeriesName | None = None
    limit: Few = FOUND_MAX


class Files(Asked, frozen=True, kw_only=True):
    """The files that have been loaded or are being watched: first those that are not finished, then the newest."""

    source: Text | None = None
    limit: Few = FOUND_MAX


class Replay(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Read rejects again, and store those that can now be read."""

    source: Text | None = None
    reason: Text | None = None


class Rejects(Files, frozen=True, kw_only=True):
    """The largest groups of rejects, by source and reason, each with the start of its newest."""

    reason: Text | None = None


class Delete(Span, frozen=True, kw_only=True):
    """Remove a span's ticks, and mend the candles."""

    series: SeriesName


type Instance = Annotated[str, _SHORT_TEXT, Meta(description="The name of an instance")]


class Fleet(Asked, frozen=True, kw_only=True):
    """Each instance's state, load and share."""


class Move(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Give an instance a source, the series that match, or with *, whatever is not assigned."""

    match: Match
    instance: Instance


class Drain(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Move an instance's share away, and wait until it can be stopped with no gap."""

    instance: Instance


class Balance(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Measure each series' rate, and even out the instances."""

    dry_run: bool = False


FLEET_CHANGES = {kind.__name__.lower(): kind for kind in (Move, Drain, Balance)}
READS: dict[str, type[Asked]] = {
    kind.__name__.lower(): kind
    for kind in (Series, Last, History, Asof, Candles, Movers, Gaps, Files, Rejects, Status, Whoami, Fleet)
}


def json_object(text: bytes | str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        raise bad("the request", "it has to be one short JSON object") from None


def convert[T: Struct](parameters: Mapping[str, Any] | Any, kind: type[T]) -> T:
    """Check parameters that come as text or as JSON values."""
    try:
        return msgspec.convert(parameters, kind, strict=False)
    except msgspec.ValidationError as error:
        names = ", ".join(found.encode_name for found in msgspec.structs.fields(kind))
        if found := re.match(r"Object (contains unknown|missing required) field `(.*)`", str(error), re.DOTALL):
            problem = (
                f"there is no such parameter; use {names}" if "unknown" in found[1] else "this parameter is needed"
            )
            raise bad(found[2][:100], problem) from None
        problem, _, name = str(error).partition(" - at `$.")
        raise bad(name.rstrip("`") or "the request", problem[:200]) from None
