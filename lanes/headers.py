"""The headers that a message may have, and the messages that report a gap or a listing."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

# Names the message's format, in place of its source's.
FORMAT = "Ticklane-Format"
# Gives the message's ticks the time of its arrival.
RESTAMP = "Ticklane-Restamp"

GAP_SYMBOLS_MAX = 100
LISTING_BYTES_MAX, LISTINGS_MAX = 16 << 10, 10_000

type _Nanoseconds = Annotated[int, Meta(ge=10**17, le=2**62)]


class GapReport(Struct, frozen=True, forbid_unknown_fields=True):
    """A span in which a producer has missed ticks, of some symbols or of its whole source."""

    from_ns: _Nanoseconds = field(name="from")
    to_ns: _Nanoseconds = field(name="to")
    symbols: Annotated[list[Annotated[str, Meta(pattern=r"\A[^\x00]{1,128}\Z")]], Meta(max_length=GAP_SYMBOLS_MAX)] = []


class Listing(Struct, frozen=True, forbid_unknown_fields=True):
    """What a venue says of one of its instruments."""

    symbol: Annotated[str, Meta(pattern=r"\A[^\x00]{1,128}\Z")]
    metadata: dict[str, Any]
