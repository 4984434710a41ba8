"""Messages to checked ticks that know their slot and arrival."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from feeds.arrow_ticks import UnreadableError, read_stream, read_table, spell_rows
from feeds.json_ticks import SCRATCH_BYTES, read_messages
from feeds.rows import KEY_BYTES_MAX, NEGATIVE, NO_VALUE, NOT_FINITE, ROW, TIME, TOO_NEW, TOO_OLD, blame, reason
from feeds.times import EARLIEST_NS
from lanes.kernel import AHEAD, Bytes, Int64s, Records, kernel, prefetch, slot_ahead
from lanes.limits import MESSAGE_BYTES_MAX, MESSAGE_TICKS_MAX, SOURCE_BYTES_MAX
from lanes.newest import has_side
from lanes.table import NO_SLOT, Name, SeriesTable, TableFullError, find_slot, home_cell
from lanes.tick import ASK, ASK_SIZE, BID, BID_SIZE, PRICE, TICK, VALUE_COUNT, Reject, Ticks
from lanes.units import DAY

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


@kernel
def _check(
    ticks: Ticks, rows: Records, places: Int64s, keys: Bytes, arrival_ns: int,
    index: Int64s, text: Bytes, seed: int,
) -> int:  # fmt: skip
    """Stamp each tick, check it and find its slot. Give the number that are faulty or have no slot yet."""
    unsettled = 0
    for i in range(len(ticks)):
        row = rows[i]
        ticks[i]["slot"] = 0 if row["fault"] else home_cell(index, seed, keys, row["key"], row["key_end"])
    for i in range(len(ticks)):
        prefetch(index, slot_ahead(ticks, i, 2 * AHEAD))
        prefetch(text, index[slot_ahead(ticks, i, AHEAD)] >> 32)
        tick, row = ticks[i], rows[i]
        tick["arrival"] = arrival_ns + i
        follows = i > 0 and rows[i - 1]["message"] == row["message"]
        places[i] = places[i - 1] + 1 if follows else np.int64(row["message"]) << PLACE_BITS
        for column in range(VALUE_COUNT):
            value = tick["values"][column]
            blame(row, NOT_FINITE * np.isinf(value), column)
            blame(row, NEGATIVE * (value < 0 and column not in (PRICE, BID, ASK)), column)
        if np.isnan(tick["values"][PRICE]) and not has_side(tick, BID, BID_SIZE) and not has_side(tick, ASK, ASK_SIZE):
            blame(row, NO_VALUE, 0)
        blame(row, TOO_NEW * (tick["time"] > arrival_ns + DAY) + TOO_OLD * (tick["time"] < EARLIEST_NS), TIME)
        tick["slot"] = (
            NO_SLOT if row["fault"] else find_slot(index, text, tick["slot"], keys, row["key"], row["key_end"])
        )
        unsettled += tick["slot"] == NO_SLOT
    return unsettled


def _source(data: Bytes, message: Any) -> str:
    subject = data[message["subject"] : message["subject_end"]].tobytes()
    token = subject.partition(b".")[2].partition(b".")[0][:SOURCE_BYTES_MAX]
    return token.decode("ascii", "backslashreplace").replace("\0", "")


class Decoder:
    """Owned by the receive thread, for both tiers, so that arrival stamps strictly rise."""

    def __init__(self, table: SeriesTable, *, arrival_ns: int = 0) -> None:
        self.arrival_ns = arrival_ns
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
            reject = Reject(self._stamp(1, now_ns), source, str(error).replace("\0", "")[:500], payload)
            rejected = Rejected(source, reject.reason, np.array([index << PLACE_BITS]), lambda: iter([reject]))
            return Decoded(self._ticks[:0], self._places[:0], [rejected], index + 1)

        return self._finish(count, index + 1, now_ns, lambda _: source, lambda rows: spell_rows(table, rows["start"]))

    def _stamp(self, count: int, now_ns: int) -> int:
        first_ns = max(now_ns, self.arrival_ns + 1)
        self.arrival_ns = first_ns + count - 1
        return first_ns

    def _finish(
        self,
        count: int,
        end: int,
        now_ns: int,
        source_of: Callable[[int], str],
        bodies_of: Callable[[Records], Iterator[bytes]],
    ) -> Decoded:
        ticks, rows, places, table = self._ticks[:count], self._rows[:count], self._places[:count], self._table
        stamp_ns = self._stamp(count, now_ns)
        if not _check(ticks, rows, places, self._keys, stamp_ns, table.index, table.text, table.seed):
            return Decoded(ticks, places, [], end)
        refusals = self._add_new_series(ticks, rows)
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

    def _add_new_series(self, ticks: Ticks, rows: Records) -> dict[int, str]:
        """Give a slot to each sound tick that has none. Return the reason for each that cannot have one."""
        new = np.flatnonzero((ticks["slot"] == NO_SLOT) & (rows["fault"] == 0))
        keys = memoryview(self._keys)
        names = [bytes(keys[start:end]) for start, end in rows[["key", "key_end"]][new].tolist()]
        slots: dict[bytes, int] = {}
        refused: dict[bytes, str] = {}
        for key in dict.fromkeys(names):
            try:
                series, _, point = key.decode().partition("\0")
                slots[key] = self._table.intern(Name(series, point or None))
            except UnicodeDecodeError:
                refused[key] = "symbol or point is not valid UTF-8"
            except TableFullError as error:
                refused[key] = str(error)
        ticks["slot"][new] = [slots.get(key, NO_SLOT) for key in names]
        return {i: refused[key] for i, key in zip(new.tolist(), names, strict=True) if key in refused}
