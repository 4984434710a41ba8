"""The headers that a message may have, and the message that reports a gap."""

from typing import Annotated

from msgspec import Meta, Struct, field

# Names the message's format, in place of its source's.
FORMAT = "Ticklane-Format"
# Gives the message's ticks the time of its arrival.
RESTAMP = "Ticklane-Restamp"

GAP_SYMBOLS_MAX = 100

type _Nanoseconds = Annotated[int, Meta(ge=10**17, le=2**62)]


class GapReport(Struct, frozen=True, forbid_unknown_fields=True):
    """A span in which a producer has missed ticks, of some symbols or of its whole source."""

    from_ns: _Nanoseconds = field(name="from")
    to_ns: _Nanoseconds = field(name="to")
    symbols: Annotated[list[Annotated[str, Meta(pattern=r"\A[^\x00]{1,128}\Z")]], Meta(max_length=GAP_SYMBOLS_MAX)] = []
