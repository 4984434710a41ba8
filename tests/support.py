"""Engines and ticks for the tests that need no server."""

import numpy as np
import orjson
from hypothesis import strategies as st

from feeds.decoder import Decoder
from feeds.formats import Formats
from feeds.scanner import Scanner
from lanes.engine import Engine
from lanes.tick import plain_fields
from ticklane.settings import parse

NOW = 1_800_000_000 * 10**9


def make_engine(config="", *, lanes=1, ring_ticks=1_000, series_max=5_000, window_bytes=1 << 20):
    return Engine(
        parse(config).policy(), lanes=lanes, ring_ticks=ring_ticks, series_max=series_max, window_bytes=window_bytes
    )


def frame(payload, subject="ticks.x", format=None):
    payload = payload if isinstance(payload, bytes) else orjson.dumps(payload)
    if format:
        head = f"NATS/1.0\r\nTicklane-Format: {format}\r\n\r\n".encode()
        return b"HMSG %s 1 %d %d\r\n%s\r\n" % (subject.encode(), len(head), len(head + payload), head + payload)
    return b"MSG %s 1 %d\r\n%s\r\n" % (
        subject if isinstance(subject, bytes) else subject.encode(),
        len(payload),
        payload,
    )


def slices(decoder, frames, now=NOW):
    scanner = Scanner(1)
    scanner.feed(frames)
    while scanned := scanner.next():
        first = 0
        while first < len(scanned.messages):
            decoded = decoder.decode(scanned.data, scanned.messages, np.full(len(scanned.messages), now), first, now)
            first = decoded.end
            yield decoded


def as_dicts(table, ticks):
    names = [table.names[slot] for slot in ticks["slot"]]
    return [plain_fields(t, name.series.partition(":")[2], name.point) for t, name in zip(ticks, names, strict=True)]


class Reader:
    """Decodes payloads into plain ticks and rejects."""

    def __init__(self, engine=None, config=""):
        self.engine = engine or make_engine(config, series_max=200_000)
        self.decoder = Decoder(self.engine.table, formats=Formats(parse(config).sources))

    def __call__(self, *payloads, subject="ticks.x", format=None):
        return self.frames(b"".join(frame(payload, subject, format) for payload in payloads))

    def frames(self, frames):
        ticks, rejects = [], []
        for decoded in slices(self.decoder, frames):
            ticks += as_dicts(self.engine.table, decoded.ticks)
            rejects += [reject for group in decoded.rejected for _, reject in group.make()]
        return ticks, sorted(rejects, key=lambda reject: reject.arrival)

    def ticks(self, payload, now=NOW, subject="ticks.x"):
        """Give the tick records of one sound message, and their places."""
        decoded = next(slices(self.decoder, frame(payload, subject), now))
        assert not decoded.rejected
        return decoded.ticks.copy(), decoded.places.copy()


prices = st.floats(allow_nan=False, allow_infinity=False)
sizes = st.floats(0, 1e18)


def names(size):
    return st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=size)


@st.composite
def ticks(draw, times=st.integers(10**17, NOW)):  # noqa: B008
    """A sound tick with any mix of fields."""
    optional = dict.fromkeys(("price", "bid", "ask"), prices)
    optional |= dict.fromkeys(("size", "bid_size", "ask_size", "total_volume"), sizes)
    optional |= {
        "side": st.sampled_from(["buy", "sell"]),
        "seq": st.integers(-(2**63) + 1, 2**63 - 1),
        "point": names(16),
    }
    tick = draw(st.fixed_dictionaries({"symbol": names(32), "time": times}, optional=optional))
    return tick | {draw(st.sampled_from(["price", "bid", "ask"])): draw(prices)}
