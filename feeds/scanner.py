"""Splits the bytes of a NATS connection into messages, without making an object for each."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lanes.kernel import Bytes, Records, constant, inline, kernel, same_bytes

# Each field is a place in the scanned bytes. A message's headers run from `headers` to `start`.
MESSAGE = np.dtype(
    [(name, "i8") for name in ("subject", "subject_end", "reply", "reply_end", "headers", "start", "end")]
)
# Bounds one slice of the receive thread's work to about a millisecond.
SLICE_MESSAGES = 4_096
# Subscriptions from this number on are read in bulk too.
MORE_SIDS = 10**9
_MSG, _HMSG = constant(b"MSG "), constant(b"HMSG ")
_SPACE, _CR, _LF, _ZERO = b" \r\n0"


class Scanned(NamedTuple):
    """The messages of the bulk subscription, and the frames that belong to someone else."""

    data: Bytes
    messages: Records
    others: bytes


@inline
def _word_end(data: Bytes, at: int) -> int:
    while data[at] != _SPACE and data[at] != _CR and data[at] != _LF:
        at += 1
    return at


@inline
def _number_before(data: Bytes, end: int) -> tuple[int, int]:
    """Read the digits that end at `end`. Give their value, and where the word before them ends."""
    value, scale = 0, 1
    while data[end - 1] != _SPACE:
        end -= 1
        value += (int(data[end]) - _ZERO) * scale
        scale *= 10
    return value, end - 1


@kernel
def _scan(data: Bytes, at: int, sid: int, messages: Records) -> tuple[int, int, int]:
    """Find messages until the bytes run out or another kind of frame comes.

    Give their count, where they end, and where that other frame ends.
    """
    count = 0
    while count < len(messages):
        line_end = at
        while line_end < len(data) and data[np.uint64(line_end)] != _LF:
            line_end += 1
        if line_end == len(data):
            break
        plain = line_end - at > len(_HMSG) and same_bytes(_MSG, 0, len(_MSG), data, at)
        if not plain and not (line_end - at > len(_HMSG) and same_bytes(_HMSG, 0, len(_HMSG), data, at)):
            return count, at, line_end + 1
        size, words_end = _number_before(data, line_end - 1)
        header_size = 0
        if not plain:
            header_size, words_end = _number_before(data, words_end)
        end = line_end + 1 + size
        if not 0 <= header_size <= size:
            return count, at, line_end + 1
        if end + 2 > len(data):
            break
        subject = at + (len(_MSG) if plain else len(_HMSG))
        subject_end = _word_end(data, subject)
        sid_end = _word_end(data, subject_end + 1) if subject_end < words_end else subject_end
        own = _number_before(data, sid_end)[0]
        if own != sid and own < MORE_SIDS:
            return count, at, end + 2
        message = messages[count]
        message["subject"], message["subject_end"] = subject, subject_end
        message["reply"], message["reply_end"] = min(sid_end + 1, words_end), words_end
        message["headers"], message["start"], message["end"] = line_end + 1, line_end + 1 + header_size, end
        count += 1
        at = end + 2
    return count, at, at


class Scanner:
    """Owned by the receive thread. It holds at most one read and one unfinished message, which the broker bounds."""

    def __init__(self, sid: int) -> None:
        self._sid = sid
        self._buffer = np.empty(2 << 20, np.uint8)
        self._start = self._end = 0
        self._messages = np.empty(SLICE_MESSAGES, MESSAGE)

    def feed(self, chunk: bytes) -> None:
        held = self._buffer[self._start : self._end]
        if len(held) + len(chunk) > len(self._buffer):
            self._buffer = np.empty(2 * (len(held) + len(chunk)), np.uint8)
        if held.base is not self._buffer or self._start:
            self._buffer[: len(held)] = held
        self._start, self._end = 0, len(held) + len(chunk)
        self._buffer[len(held) : self._end] = constant(chunk)

    def next(self) -> Scanned | None:
        """Give the next slice, which is valid until the next call, or None if more bytes are needed."""
        data = self._buffer[: self._end]
        count, others, end = _scan(data, self._start, self._sid, self._messages)
        if end == self._start:
            return None
        self._start = end
        return Scanned(data, self._messages[:count], data[others:end].tobytes())


def pack(subjects: Sequence[bytes], payloads: Sequence[bytes], heads: Sequence[bytes] = ()) -> tuple[Bytes, Records]:
    """Lay out messages from elsewhere as scanned ones. One subject may stand for all."""
    subjects = subjects if len(subjects) == len(payloads) else [*subjects] * len(payloads)
    parts = list(itertools.chain(*zip(subjects, heads or [b""] * len(payloads), payloads, strict=True)))
    ends = np.cumsum([0, *map(len, parts)])
    messages = np.empty(len(payloads), MESSAGE)
    messages["subject"], messages["start"], messages["end"] = ends[:-1:3], ends[2::3], ends[3::3]
    messages["subject_end"] = messages["reply"] = messages["reply_end"] = messages["headers"] = ends[1::3]
    return np.frombuffer(bytearray().join([*parts, b"\r\n"]), np.uint8), messages
