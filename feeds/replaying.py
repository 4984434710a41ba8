"""Reads rejects again, under the formats and the map that are in force now."""

import time
from collections import defaultdict

import numpy as np

from feeds.decoder import Decoder
from feeds.rejecting import PLACE_BITS
from feeds.scanner import pack
from lanes.headers import FORMAT
from lanes.loading import Reread
from lanes.tick import Reject, blank_ticks, join


def reread(decoder: Decoder, rejects: list[Reject]) -> Reread:
    heads = [f"\n{FORMAT}: {reject.format}\r\n".encode() if reject.format else b"" for reject in rejects]
    data, messages = pack([f"ticks.{reject.source}".encode() for reject in rejects], [r.body for r in rejects], heads)
    times_ns = np.array([reject.time_ns or reject.arrival for reject in rejects])
    done = [set(reject.done or ()) for reject in rejects]
    parts, places, first = [blank_ticks(0)], list[tuple[int, int]](), 0
    failed = defaultdict[int, dict[int | None, str]](dict)

    def own(found: np.ndarray) -> list[tuple[int, int, bool]]:
        pairs = (divmod(place, 1 << PLACE_BITS) for place in found.tolist())
        return [(at, item, item not in done[at]) for at, item in pairs]

    while first < len(messages):
        decoded = decoder.decode(data, messages, times_ns, first, time.time_ns())
        found, first = own(decoded.places), decoded.end
        parts.append(decoded.ticks.compress([is_wanted for *_, is_wanted in found]))
        places += [(at, item) for at, item, is_wanted in found if is_wanted]
        for group in decoded.rejected:
            for (at, item, is_wanted), is_whole in zip(own(group.places), group.is_whole.tolist(), strict=True):
                if is_whole or is_wanted:
                    failed[at][None if is_whole else item] = group.reason
    return Reread(join(parts), places, dict(failed))
