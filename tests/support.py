"""Engines and ticks for the tests that need no server."""

import numpy as np
import orjson

from feeds.decoder import Decoder
from feeds.scanner import Scanner
from lanes.engine import Engine
from lanes.tick import NO_SEQ, SIDES, VALUES
from ticklane.settings import parse

NOW = 1_800_000_000 * 10**9


def make_engine(config="", *, lanes=1, ring_ticks=1_000, series_max=5_000):
    return Engine(parse(config).policy(), lanes=lanes, ring_ticks=ring_ticks, series_max=series_max)


def frame(payload, subject="ticks.x"):
    payload = payload if isinstance(payload, bytes) else orjson.dumps(payload)
    return b"MSG %s 1 %d\r\n%s\r\n" % (subject if isinstance(subject, bytes) else subject.encode(), len(payload), payload)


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
    """Give ticks as a producer would write them, less what is absent."""
    found = []
    for tick in ticks:
        name = table.names[tick["slot"]]
        fields = {"symbol": name.series.partition(":")[2], "point": name.point, "time": int(tick["time"])}
        fields |= {"seq": None if tick["seq"] == NO_SEQ else int(tick["seq"]), "side": SIDES[tick["side"]]}
        fields |= {key: None if np.isnan(v) else float(v) for key, v in zip(VALUES, tick["values"], strict=True)}
        found.append({key: value for key, value in fields.items() if value is not None})
    return found


class Reader:
    """Decodes payloads into plain ticks and rejects."""

    def __init__(self, engine=None):
        self.engine = engine or make_engine(series_max=200_000)
        self.decoder = Decoder(self.engine.table)

    def __call__(self, *payloads, subject="ticks.x"):
        ticks, rejects = [], []
        for decoded in slices(self.decoder, b"".join(frame(payload, subject) for payload in payloads)):
            ticks += as_dicts(self.engine.table, decoded.ticks)
            rejects += [reject for group in decoded.rejected for reject in group.make()]
        return ticks, sorted(rejects)

    def ticks(self, payload, now=NOW, subject="ticks.x"):
        """Give the tick records of one sound message, and their places."""
        decoded = next(slices(self.decoder, frame(payload, subject), now))
        assert not decoded.rejected
        return decoded.ticks.copy(), decoded.places.copy()
