"""A FIX log as checked ticks, through the decoder that reads FIX from the wire."""

import time
from collections.abc import Callable, Iterator

import numpy as np

from feeds.decoder import Decoder
from feeds.files.opening import File, blocks
from feeds.files.rows import Content, Rows
from feeds.formats import Formats
from feeds.rejecting import PLACE_BITS
from feeds.scanner import pack
from lanes.choices import Choices
from lanes.rules import Decoding
from lanes.table import SeriesTable
from lanes.tick import blank_ticks, join
from lanes.units import FOREVER


class FixReader:
    def __init__(self, file: File, choices: Choices, table: SeriesTable) -> None:
        self.content = Content()
        self._file, self._subject = file, f"file.{choices.source}".encode()
        decoding = Decoding(format="fix", price_scale=choices.price_scale or 1, symbol_tag=choices.symbol_tag)
        self._decoder = Decoder(table, formats=Formats({choices.source: decoding}))

    def read(self, advance: Callable[[float], None]) -> Iterator[Rows]:
        return map(self._convert, self.content.take(blocks(self._file, advance)))

    def _convert(self, block: bytes) -> Rows:
        lines = block.splitlines()
        filled = np.array([at for at, line in enumerate(lines) if line.strip()], np.int64)
        data, messages = pack([self._subject], [lines[at] for at in filled.tolist()])
        # A message in a file has no time of arrival to stand in for its own.
        times_ns, parts, bad, first = np.full(len(messages), FOREVER * 3 // 2), [blank_ticks(0)], dict[int, str](), 0
        while first < len(messages):
            decoded = self._decoder.decode(data, messages, times_ns, first, time.time_ns())
            parts.append(ticks := decoded.ticks.copy())
            ticks["arrival"], first = filled[decoded.places >> PLACE_BITS], decoded.end
            for group in decoded.rejected:
                bad |= dict.fromkeys(filled[group.places >> PLACE_BITS].tolist(), group.reason)
        ticks = join(parts)
        passed = np.setdiff1d(filled, np.append(ticks["arrival"], list(bad)))
        return Rows(ticks, len(lines), passed, dict(sorted(bad.items())), lines.__getitem__)
