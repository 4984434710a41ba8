"""Messages to checked ticks that know their slot and arrival."""

import itertools
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson

from feeds.arrow_ticks import UnreadableError, read_stream, read_table, spell_rows
from feeds.checks import settle
from feeds.fix import Fix
from feeds.fix_books import ENTRY, OTHER, Books
from feeds.formats import GAP, LISTING, TICKS, Custom, Formats
from feeds.json_rules import JsonRules
from feeds.json_ticks import SCRATCH_BYTES, read_messages
from feeds.rejecting import PLACE_BITS, Rejected, Slice, group_rejects, source_of
from feeds.rows import BAD_GAP, BAD_LISTING, DECODER_FAILED, KEY_BYTES_MAX, NO_FORMAT, ROW, WHOLE, Buffers
from feeds.scanner import SLICE_MESSAGES, pack
from lanes.headers import LISTING_BYTES_MAX, LISTINGS_MAX, GapReport, Listing
from lanes.kernel import Bytes, Int64s, Records, brief
from lanes.limits import MESSAGE_TICKS_MAX
from lanes.names import series_id
from lanes.notes import Gap
from lanes.stamps import Stamps
from lanes.table import NO_SLOT, Name, SeriesTable
from lanes.tick import TICK, Reject, Ticks

# A slice of plain messages ends with the one that takes it past this many ticks.
_SLICE_ROWS = 8_192
# Any other has one message, or at most this many bytes, which cannot make more rows than one message may.
_SLICE_BYTES = 2 * MESSAGE_TICKS_MAX
# A user's decoder runs in Python, so it gets this many messages at a time.
_CUSTOM_MESSAGES = 200
_ROWS_MAX = _SLICE_ROWS + 2 * MESSAGE_TICKS_MAX + 1

assert MESSAGE_TICKS_MAX < 1 << PLACE_BITS


class Decoded(NamedTuple):
    """One slice, valid until the next is decoded. It covers the messages before `end`."""

    ticks: Ticks
    places: Int64s
    rejected: list[Rejected]
    end: int
    gaps: Sequence[Gap] = ()


@brief
def _number_places(rows: Records, places: Int64s) -> None:
    for i in range(len(rows)):
        places[i] = np.int64(rows[i]["message"]) << PLACE_BITS | max(rows[i]["item"], 0)


def _as_json(value: object) -> str:
    if isinstance(value, Decimal):
        return str(value)
    raise TypeError(f"a tick cannot hold a {type(value).__name__}")


class Decoder:
    """Used by one thread. Any other may give it new `formats`."""

    def __init__(self, table: SeriesTable, stamps: Stamps | None = None, formats: Formats | None = None) -> None:
        self.formats = formats or Formats()
        self._table, self._stamps, self._books = table, stamps or Stamps(), Books()
        # Sized for the largest message. Only the pages that are used take memory.
        self._out = Buffers(
            np.empty(_ROWS_MAX, TICK),
            np.empty(_ROWS_MAX, ROW),
            np.empty(_ROWS_MAX * KEY_BYTES_MAX, np.uint8),
            np.empty(SCRATCH_BYTES, np.uint8),
        )
        self._places, self._entries = np.empty(_ROWS_MAX, np.int64), np.empty(_ROWS_MAX, ENTRY)
        self._numbers, self._restamps = np.empty(SLICE_MESSAGES, np.int32), np.empty(SLICE_MESSAGES, np.bool_)

    def decode(self, data: Bytes, messages: Records, times_ns: Int64s, first: int, now_ns: int) -> Decoded:
        """Decode one slice, from message `first` on. `times_ns` stands in for absent times."""
        formats, some = self.formats, messages[first : first + SLICE_MESSAGES]
        count, is_plain = formats.classify(data, some, _SLICE_BYTES, self._numbers, self._restamps)
        whole = Slice(data, messages, times_ns)
        if not is_plain:
            return self._decode_mixed(whole, formats, first, count, now_ns)
        rows, end = read_messages(data, messages[: first + count], times_ns, first, _SLICE_ROWS, *self._out)
        if end == first:
            return self._decode_arrow(whole, first, now_ns)
        return self._finish(whole, self._out.ticks[:rows], self._out.rows[:rows], end, now_ns)

    def _decode_arrow(self, whole: Slice, index: int, now_ns: int) -> Decoded:
        source, payload, out = source_of(whole.data, whole.messages[index]), whole.payload(index), self._out
        try:
            table = read_stream(payload)
            if count := table.num_rows:
                time_ns = int(whole.times_ns[index])
                read_table(table, source, index, time_ns, out.ticks[:count], out.rows[:count], out.keys, out.scratch)
        except UnreadableError as error:
            reject = Reject(self._stamps.take(1, now_ns), source, str(error).replace("\0", "")[:500], payload)
            place = index << PLACE_BITS
            rejected = Rejected(
                source, reject.reason, np.array([place]), np.array([True]), lambda: iter([(place, reject)])
            )
            return Decoded(out.ticks[:0], self._places[:0], [rejected], index + 1)
        whole.spell = lambda rows: spell_rows(table, rows["start"])
        return self._finish(whole, out.ticks[:count], out.rows[:count], index + 1, now_ns)

    def _decode_mixed(self, whole: Slice, formats: Formats, first: int, count: int, now_ns: int) -> Decoded:
        """Read the messages of each format together, and put their rows back in the order of the messages."""
        numbers = self._numbers[:count]
        is_custom = np.array([callable(found.reader) for found in formats.all] + [False])[numbers]
        numbers = numbers[: int(is_custom.cumsum().searchsorted(_CUSTOM_MESSAGES)) + 1]
        distinct = numbers[:1].tolist() if (numbers == numbers[0]).all() else np.unique(numbers).tolist()
        used, key, gaps, has_books = 0, 0, list[Gap](), False
        ticks, rows, keys, scratch = self._out
        for number in distinct:
            indexes, out = (
                np.flatnonzero(numbers == number) + first,
                Buffers(ticks[used:], rows[used:], keys[key:], scratch),
            )
            reader = formats.all[number].reader if number >= 0 else None
            made = self._read(whole, number, reader, indexes, out, self._entries[used:], gaps)
            own = rows[used : used + made]
            own["message"] = indexes[own["message"]]
            own["key"] += key
            own["key_end"] += key
            if not isinstance(reader, Fix) and len(distinct) > 1:
                self._entries["kind"][used : used + made] = OTHER
            used, key = used + made, int(own["key_end"][own["fault"] == 0].max(initial=key))
            has_books |= isinstance(reader, Fix)
        ticks, rows, entries = ticks[:used], rows[:used], self._entries[:used]
        if len(distinct) > 1 or whole.reasons:
            order = np.argsort(rows["message"], kind="stable")
            ticks, rows, entries = ticks.take(order), rows.take(order), entries.take(order)
        if (restamps := self._restamps[rows["message"] - first]).any():
            ticks["time"][restamps] = whole.times_ns[rows["message"][restamps]]
        whole.is_whole = np.append(np.zeros(first, np.bool_), numbers != TICKS)
        decoded = self._finish(whole, ticks, rows, first + len(numbers), now_ns, entries if has_books else None)
        for number in (number for number in distinct if number >= 0 and formats.all[number].is_contiguous):
            own_slots = decoded.ticks["slot"][numbers[(decoded.places >> PLACE_BITS) - first] == number]
            self._table.promise_contiguous(own_slots)
        return decoded._replace(gaps=gaps)

    def _read(
        self, whole: Slice, number: int, reader: Any, indexes: Int64s, out: Buffers, entries: Records, gaps: list[Gap]
    ) -> int:
        data, messages, times_ns = whole.data, whole.messages.take(indexes), whole.times_ns[indexes]
        if number == TICKS:
            return read_messages(data, messages, times_ns, 0, _ROWS_MAX, *out)[0]
        if isinstance(reader, JsonRules):
            return reader.read(data, messages, times_ns, out)
        if isinstance(reader, Fix):
            return reader.read(data, messages, times_ns, out, entries)
        if reader:
            return self._read_custom(whole, reader, indexes, out)
        if number == LISTING:
            return _fail(
                out, [at for at, index in enumerate(indexes) if not self._read_listing(whole, index)], BAD_LISTING
            )
        failed = [
            at for at, index in enumerate(indexes.tolist()) if number != GAP or not self._read_gap(whole, index, gaps)
        ]
        return _fail(out, failed, BAD_GAP if number == GAP else NO_FORMAT)

    def _read_listing(self, whole: Slice, index: int) -> bool:
        table, source, payload = self._table, source_of(whole.data, whole.messages[index]), whole.payload(index)
        try:
            listing = msgspec.json.decode(payload[: LISTING_BYTES_MAX + 1], type=Listing)
            metadata = orjson.dumps(listing.metadata)
        except msgspec.DecodeError, UnicodeError, RecursionError, orjson.JSONEncodeError:
            return False
        is_sound = rb"\u0000" not in metadata
        if (
            is_sound
            and len(table.listings) < LISTINGS_MAX
            and (name := table.mapped(Name(f"{source}:{listing.symbol}", None)))
        ):
            table.listings[name.series] = metadata
        return is_sound

    def _read_gap(self, whole: Slice, index: int, gaps: list[Gap]) -> bool:
        try:
            report = msgspec.json.decode(whole.payload(index), type=GapReport)
        except msgspec.DecodeError, UnicodeError, RecursionError:
            return False
        source = source_of(whole.data, whole.messages[index])
        if is_sound := report.from_ns < report.to_ns:
            symbols: list[str | None] = [self._table.mapping.get(source, {}).get(raw, raw) for raw in report.symbols]
            # A report that is repeated, or that has grown, is the same gap.
            for symbol in symbols or [None]:
                identity = series_id(f"{source}:{symbol or ''}:{report.from_ns}")
                gaps.append(Gap(report.from_ns, report.to_ns, "feed_away", source, symbol, id=identity))
        return is_sound

    def _read_custom(self, whole: Slice, function: Custom, indexes: Int64s, out: Buffers) -> int:
        """A user's function gives ticks as dicts, which the plain reader then takes as JSON."""
        payloads, failed = [], []
        for at, index in enumerate(indexes.tolist()):
            try:
                found = function(whole.payload(index))
                ticks = (
                    [found] if isinstance(found, dict) else list(itertools.islice(found or (), MESSAGE_TICKS_MAX + 1))
                )
                if whole.custom_ticks + len(ticks) > MESSAGE_TICKS_MAX:
                    raise ValueError("it gave too many ticks")
                payloads.append(orjson.dumps(ticks, _as_json, orjson.OPT_SERIALIZE_NUMPY))
                whole.custom_ticks += len(ticks)
            except Exception as error:
                whole.reasons[index] = f"the decoder raised {type(error).__name__}: {str(error)[:300]!a}"
                payloads.append(b"[]")
                failed.append(at)
        subjects = [b"ticks." + source_of(whole.data, whole.messages[index]).encode() for index in indexes.tolist()]
        data, messages = pack(subjects, payloads)
        count = read_messages(data, messages, whole.times_ns[indexes], 0, _ROWS_MAX, *out)[0]
        return count + _fail(out._replace(ticks=out.ticks[count:], rows=out.rows[count:]), failed, DECODER_FAILED)

    def _finish(
        self, whole: Slice, ticks: Ticks, rows: Records, end: int, now_ns: int, entries: Records | None = None
    ) -> Decoded:
        places = self._places[: len(ticks)]
        _number_places(rows, places)
        refusals = settle(self._table, ticks, rows, self._out.keys, self._stamps.take(len(ticks), now_ns))
        if refusals is None and entries is None:
            return Decoded(ticks, places, [], end)
        is_good = ticks["slot"] != NO_SLOT
        rejected = group_rejects(whole, ticks, rows, places, np.flatnonzero(~is_good), refusals or {})
        good = np.flatnonzero(is_good if entries is None else is_good & self._books.update(ticks, entries))
        return Decoded(ticks.take(good), places[good], rejected, end)


def _fail(out: Buffers, messages: list[int], fault: int) -> int:
    """Give each of some messages one row, which says that it cannot be read."""
    rows = out.rows[: len(messages)]
    rows[:], out.ticks[: len(messages)] = np.zeros(1, ROW), np.zeros(1, TICK)
    rows["message"], rows["fault"], rows["item"] = messages, fault, WHOLE
    return len(messages)
