"""The one definition of a tick's columns, and of a tick that could not be read."""

from typing import NamedTuple

import numpy as np

from lanes.fields import VALUES as VALUES
from lanes.kernel import Records
from lanes.units import SECOND

type Ticks = Records

# The places of the float columns, in which NaN means absent.
PRICE, SIZE, BID, ASK, BID_SIZE, ASK_SIZE, TOTAL_VOLUME = range(len(VALUES))
VALUE_COUNT = len(VALUES)
SIDES = (None, "buy", "sell")
NO_SIDE, BUY, SELL = range(len(SIDES))
# An absent seq is the least one, so it sorts first.
NO_SEQ = -(1 << 63)
NEVER = -(1 << 63)
LATEST = (1 << 63) - 1
# A clock may run this far ahead of ours before its stamps stop being trusted.
SKEW_MAX_NS = SECOND

# `slot` is the row of the series and point in this process's SeriesTable.
TICK = np.dtype(
    [
        ("time", "<i8"),
        ("arrival", "<i8"),
        ("seq", "<i8"),
        ("values", "<f8", VALUE_COUNT),
        ("slot", "<i4"),
        ("side", "<i4"),
    ]
)

_BLANK = np.array([(0, 0, NO_SEQ, np.nan, 0, NO_SIDE)], TICK)


def blank_ticks(count: int) -> Ticks:
    """Make ticks in which everything is absent."""
    return _BLANK.repeat(count)


def join(parts: list[Records]) -> Records:
    """Concatenate as raw bytes, which is many times faster than numpy's field-by-field copy."""
    if len(parts) == 1:
        return parts[0]
    return np.frombuffer(bytearray().join([part.view(np.uint8).data for part in parts]), parts[0].dtype)


def in_order(ticks: Ticks) -> Ticks:
    """Sort by time, then seq, then arrival."""
    times = ticks["time"]
    if (times[1:] > times[:-1]).all():
        return ticks
    return ticks.take(np.lexsort((ticks["arrival"], ticks["seq"], times)))


def plain_fields(tick: np.void, symbol: str, point: str | None) -> dict[str, str | float]:
    """Give a tick as a producer would write it, less what is absent."""
    fields = {"symbol": symbol, "point": point, "time": int(tick["time"]), "side": SIDES[tick["side"]]}
    fields["seq"] = None if tick["seq"] == NO_SEQ else int(tick["seq"])
    fields.update(zip(VALUES, tick["values"].tolist(), strict=True))
    return {key: value for key, value in fields.items() if value is not None and value == value}


class Reject(NamedTuple):
    """A message or tick that could not be read or stored. `position` is its place in a file or a stream.

    To read it again takes the `format` that its header named, the items of it that are `done`, and the time
    that stands in for an absent one. `ticks` counts the items that failed.
    """

    arrival: int
    source: str
    reason: str
    body: bytes
    position: str | None = None
    format: str | None = None
    done: list[int] | None = None
    time_ns: int | None = None
    ticks: int = 1
