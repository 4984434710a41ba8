"""Sorts a slice's faulty rows into rejects. A flood of them costs Python nothing until their bytes are asked for."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from feeds.json_ticks import source_span
from feeds.rows import BAD_SOURCE, DECODER_FAILED, WHOLE, reason
from lanes.headers import FORMAT
from lanes.kernel import Bools, Bytes, Int64s, Records, brief, mix
from lanes.limits import MESSAGE_BYTES_MAX, SOURCE_BYTES_MAX
from lanes.table import NO_SLOT
from lanes.tick import Reject, Ticks

# A place is a message's number in its slice, shifted by this many bits, plus the tick's item in the message.
PLACE_BITS = 20
# Of a message past the size limit, only this much is kept.
_OVERSIZE_KEPT_BYTES = 64 << 10
_MADE_AT_ONCE = 1_000
_FORMAT = re.compile(rb"(?i)\n%s: ?([\w-]{1,32})\r" % FORMAT.encode())


@dataclass(slots=True)
class Slice:
    """Messages. Those that are flagged `is_whole` are kept whole, and the others tick by tick, or as `spell` says."""

    data: Bytes
    messages: Records
    times_ns: Int64s
    is_whole: Bools | None = None
    spell: Callable[[Records], Iterator[bytes]] | None = None
    custom_ticks: int = 0
    reasons: dict[int, str] = field(default_factory=dict)

    def payload(self, index: int) -> bytes:
        *_, start, end = self.messages[index].item()
        return self.data[start:end].tobytes()


class Rejected(NamedTuple):
    """Ticks of one source that failed for one reason. `make` copies their bytes, and gives each with its place.

    One that `is_whole` stands for a message that could not be read at all.
    """

    source: str
    reason: str
    places: Int64s
    is_whole: Bools
    make: Callable[[], Iterator[tuple[int, Reject]]]


def source_of(data: Bytes, message: Any) -> str:
    subject = data[message["subject"] : message["subject_end"]].tobytes()
    token = subject.partition(b".")[2].partition(b".")[0][:SOURCE_BYTES_MAX]
    return token.decode("ascii", "backslashreplace").replace("\0", "")


@brief
def _key(data: Bytes, messages: Records, rows: Records, bad: Int64s, keys: Int64s) -> None:
    for i in range(len(bad)):
        row = rows[bad[i]]
        start, end = source_span(data, messages[row["message"]])
        end = messages[row["message"]]["subject_end"] if row["fault"] == BAD_SOURCE else end
        key = mix(mix(keys[i], row["fault"]), row["field"])
        for at in range(start, end):
            key = mix(key, data[at])
        keys[i] = key


def _make(
    whole: Slice, source: str, why: str, ticks: Ticks, rows: Records, places: Int64s, members: Int64s
) -> Iterator[tuple[int, Reject]]:
    data, own, indexes = whole.data.data, rows.take(members), np.array(rows["message"])
    spelled, messages = whole.spell(own) if whole.spell else None, whole.messages.take(own["message"])
    is_whole = np.zeros(len(own), np.bool_) if whole.is_whole is None else whole.is_whole[own["message"]]
    starts, ends = (np.where(is_whole, messages[edge], own[edge]) for edge in ("start", "end"))
    ends = np.where(ends - starts <= MESSAGE_BYTES_MAX, ends, starts + _OVERSIZE_KEPT_BYTES)
    # A message that is kept whole gives one reject, which counts its failed items and lists its sound ones.
    firsts = np.flatnonzero(~is_whole | np.append(True, np.diff(own["message"]) != 0))
    siblings = indexes.searchsorted(own["message"]), indexes.searchsorted(own["message"], "right")
    columns = (
        places[members],
        ticks["arrival"][members],
        whole.times_ns[own["message"]],
        messages["headers"],
        messages["start"],
    )
    table = np.column_stack([*columns, starts, ends, *siblings, is_whole])[firsts]
    for part in range(0, len(table), _MADE_AT_ONCE):
        counts = np.diff(firsts[part:][: _MADE_AT_ONCE + 1], append=len(own)).tolist()
        for row, count in zip(table[part:][:_MADE_AT_ONCE].tolist(), counts, strict=False):
            place, arrival, time_ns, headers, payload, start, end, first, after, is_kept_whole = row
            named = _FORMAT.search(data[headers:payload]) if headers < payload else None
            format = "ticks" if spelled else named[1].decode() if named else None
            done = None
            if is_kept_whole and after - first > count:
                done = rows["item"][first:after][ticks["slot"][first:after] != NO_SLOT].tolist()
            body = next(spelled) if spelled else bytes(data[start:end])
            yield place, Reject(arrival, source, why, body, None, format, done, time_ns, count)


def group_rejects(
    whole: Slice, ticks: Ticks, rows: Records, places: Int64s, bad: Int64s, refusals: dict[int, str]
) -> list[Rejected]:
    """`refusals` has the reasons of the rows that have no fault."""
    failed = bad[rows["fault"][bad] == DECODER_FAILED].tolist() if whole.reasons else ()
    texts = refusals | {row: whole.reasons[int(rows["message"][row])] for row in failed}
    keys = np.zeros(len(bad), np.int64)
    keys[bad.searchsorted(list(texts))] = list(map(hash, texts.values()))
    _key(whole.data, whole.messages, rows, bad, keys)
    if whole.is_whole is not None:
        # A message that is kept whole is kept once, under its first reason.
        indexes = rows["message"][bad]
        keys = np.where(whole.is_whole[indexes], keys[indexes.searchsorted(indexes)], keys)
    order = np.argsort(keys, kind="stable")

    def group(members: Int64s) -> Rejected:
        first = rows[members[0]]
        source = source_of(whole.data, whole.messages[first["message"]])
        why = texts.get(int(members[0])) or reason(first["fault"], first["field"])
        make = functools.partial(_make, whole, source, why, ticks, rows, places, members)
        return Rejected(source, why, places[members], rows["item"][members] == WHOLE, make)

    return list(map(group, np.split(bad[order], np.flatnonzero(np.diff(keys[order])) + 1))) if len(bad) else []
