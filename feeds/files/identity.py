"""Tells which earlier loads a file's content begins with, whatever its name."""

import hashlib
import itertools
import re
from collections import deque
from typing import NamedTuple

from feeds.files.opening import File, blocks
from lanes.loading import Load

_DATA_LINE = re.compile(rb"(?:\D*\d){6}")


def heads(file: File) -> list[bytes]:
    """Give digests of the first two lines that look like data. A load is filed under the last that its file had."""
    lines = next(blocks(file), b"")[: 1 << 16].splitlines()
    found = list(itertools.islice(filter(_DATA_LINE.match, lines), 2)) or [b""]
    return [hashlib.sha256(b"\n".join(found[:count])).digest()[:16] for count in range(1, len(found) + 1)]


class Match(NamedTuple):
    """A load that a file begins with. Its tail `is_cut` if that line has since grown."""

    load: Load
    is_cut: bool
    is_whole_file: bool


def matches(file: File, candidates: list[Load]) -> list[Match]:
    waiting, found = deque(sorted(candidates, key=lambda load: load.size)), list[tuple[Load, bytes]]()
    digest, hashed, size = hashlib.sha256(), 0, 0
    for data in itertools.chain(blocks(file) if waiting else (), [b""]):
        view, start, size = memoryview(data), size, size + len(data)
        while waiting and (waiting[0].size < size or (not data and waiting[0].size == size)):
            load = waiting.popleft()
            digest.update(view[hashed - start : load.size - start])
            hashed = load.size
            if digest.digest() == load.digest:
                found.append((load, re.compile(rb"[^\r\n]*").match(data, hashed - start)[0]))  # type: ignore[index]
        if waiting:
            digest.update(view[hashed - start :])
            hashed = size
    return [
        Match(load, bool(load.tail) and line != load.tail, size == load.size + len(load.tail))
        for load, line in found
        if line.startswith(load.tail)
    ]
