"""Messages to checked ticks that know their slot and arrival."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feeds.arrow_ticks import UnreadableError, read_stream, read_table, spell_rows
from feeds.checks import settle
from feeds.json_ticks import SCRATCH_BYTES, read_messages
from feeds.rows import KEY_BYTES_MAX, ROW, reason
from lanes.kernel import Bytes, Int64s, Records, brief
from lanes.limits import MESSAGE_BYTES_MAX, MESSAGE_TICKS_MAX, SOURCE_BYTES_MAX
from lanes.stamps import Stamps
from lanes.table import NO_SLOT, SeriesTable
from lanes.tick import TICK, Reject, Ticks

# A slice ends with the message that takes it past this many ticks.
_SLICE_ROWS = 8_192
_ROWS_MAX = _SLICE_ROWS + MESSAGE_TICKS_MAX + 1
# Of a message past the size limit, only this much is kept.
_OVERSIZE_KEPT_BYTES = 64 << 10
# A place is a message's number in its slice, shifted by this many bits, plus the tick's number in the message.
PLACE_BITS = 20
assert MESSAGE_TICKS_MAX < 1 << PLACE_BITS


class Rejected(NamedTuple):
    """Ticks of one source that failed for one reason. Their bytes are only copied if someone asks."""

    source: str
    reason: str
    places: Int64s
    make: Callable[[], Iterator[Reject]]


class Decoded(NamedTuple):
    """One slice, valid until the next is decoded. It covers the messages before `end`."""

    ticks: Ticks
    places: Int64s
    rejected: list[Rejected]
    end: int


@brief
def _number_places(rows: Records, places: Int64s) -> None:
    for i in range(len(rows)):
        follows = i > 0 and rows[i - 1]["message"] == rows[i]["message"]
        places[i] = places[i - 1] + 1 if follows else np.int64(rows[i]["message"]) << PLACE_BITS


def _source(data: Bytes, message: Any) -> str:
    subject = data[message["subject"] : message["subject_end"]].tobytes()
    token = subject.partition(b".")[2].partition(b".")[0][:SOURCE_BYTES_MAX]
    return token.decode("ascii", "backslashreplace").replace("\0", "")


class Decoder:
    """Owned by the receive thread, for both tiers."""

    def __init__(self, table: SeriesTable, stamps: Stamps | None = None) -> None:
        self._stamps = stamps or Stamps()
        self._table = table
        # Sized for the largest message. Only the pages that are used take memory.
        self._ticks = np.empty(_ROWS_MAX, TICK)
        self._rows = np.empty(_ROWS_MAX, ROW)
        self._places = np.empty(_ROWS_MAX, np.int64)
        self._keys = np.empty(_ROWS_MAX * KEY_BYTES_MAX, np.uint8)
        self._scratch = np.empty(SCRATCH_BYTES, np.uint8)

    def decode(self, data: Bytes, messages: Records, times_ns: Int64s, first: int, now_ns: int) -> Decoded:
        """Decode one slice, from message `first` on. `times_ns` stands in for absent times."""
        count, end = read_messages(
            data, messages, times_ns, first, _SLICE_ROWS, self._ticks, self._rows, self._keys, self._scratch
        )
        if end == first:
            return self._decode_arrow(data, messages, first, int(times_ns[first]), now_ns)

        def bodies(rows: Records) -> Iterator[bytes]:
            for start, stop in rows[["start", "end"]].tolist():
                yield data[
                    start : stop if stop - start <= MESSAGE_BYTES_MAX else start + _OVERSIZE_KEPT_BYTES
                ].tobytes()

        return self._finish(count, end, now_ns, lambda message: _source(data, messages[message]), bodies)

    def _decode_arrow(self, data: Bytes, messages: Records, index: int, time_ns: int, now_ns: int) -> Decoded:
        source, payload = (
            _source(data, messages[index]),
            data[messages[index]["start"] : messages[index]["end"]].tobytes(),
        )
        try:
            table = read_stream(payload)
            if count := table.num_rows:
                read_table(
                    table, source, index, time_ns, self._ticks[:count], self._rows[:count], self._keys, self._scratch
                )
        except UnreadableError as error:
            reject = Reject(self._stamps.take(1, now_ns), source, str(error).replace("\0", "")[:500], payload)
            rejected = Rejected(source, reject.reason, np.array([index << PLACE_BITS]), lambda: iter([reject]))
            return Decoded(self._ticks[:0], self._places[:0], [rejected], index + 1)

        return self._finish(count, index + 1, now_ns, lambda _: source, lambda rows: spell_rows(table, rows["start"]))

    def _finish(
        self,
        count: int,
        end: int,
        now_ns: int,
        source_of: Callable[[int], str],
        bodies_of: Callable[[Records], Iterator[bytes]],
    ) -> Decoded:
        ticks, rows, places, table = self._ticks[:count], self._rows[:count], self._places[:count], self._table
        stamp_ns = self._stamps.take(count, now_ns)
        _number_places(rows, places)
        if (refusals := settle(table, ticks, rows, self._keys, stamp_ns)) is None:
            return Decoded(ticks, places, [], end)
        bad = np.flatnonzero(ticks["slot"] == NO_SLOT)
        sources = {message: source_of(message) for message in set(rows["message"][bad].tolist())}
        groups: dict[tuple[str, str | tuple[int, int]], list[int]] = {}
        for i, (message, fault, field) in zip(
            bad.tolist(), rows[["message", "fault", "field"]][bad].tolist(), strict=True
        ):
            groups.setdefault((sources[message], refusals.get(i) or (fault, field)), []).append(i)

        def group(source: str, why: str, members: list[int]) -> Rejected:
            def make() -> Iterator[Reject]:
                return (
                    Reject(stamp_ns + i, source, why, body)
                    for i, body in zip(members, bodies_of(rows[members]), strict=True)
                )

            return Rejected(source, why, places[members], make)

        rejected = [
            group(source, why if isinstance(why, str) else reason(*why), members)
            for (source, why), members in groups.items()
        ]
        good = np.flatnonzero(ticks["slot"] != NO_SLOT)
        return Decoded(ticks.take(good), places[good], rejected, end)
