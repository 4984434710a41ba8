"""A file's ticks, set aside while it is judged, and given back in order of time with bounded memory."""

import os
import tempfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from lanes.tick import LATEST, TICK, Ticks, join
from lanes.units import MS

# This many ticks are sorted at a time, in 22 MB. Fewer stay in memory.
RUN_ROWS = 250_000
_PAGE_ROWS = 512


def by_time(ticks: Ticks) -> Ticks:
    times = ticks["time"]
    return ticks if (times[1:] >= times[:-1]).all() else ticks.take(np.argsort(times, kind="stable"))


class Spool:
    """Sorted runs lie in a nameless file, a page after another. Reading pages by their first time merges them."""

    def __init__(self) -> None:
        self.count = 0
        self._held: list[Ticks] = []
        self._file: IO[bytes] | None = None
        self._written = 0
        self._pages: list[np.ndarray] = []

    def add(self, ticks: Ticks) -> None:
        self._held += [ticks] * bool(len(ticks))
        self.count += len(ticks)
        if self.count - self._written >= RUN_ROWS:
            self._write_run()

    def close(self) -> None:
        self._held.clear()
        if self._file:
            self._file.close()

    def _write_run(self) -> None:
        # /tmp may be held in memory.
        self._file = self._file or tempfile.TemporaryFile(dir=os.environ.get("TMPDIR", "/var/tmp"))  # noqa: SIM115
        times = np.concatenate([ticks["time"] for ticks in self._held])
        for run in self._held if (times[1:] >= times[:-1]).all() else [by_time(join(self._held))]:
            starts = np.arange(0, len(run), _PAGE_ROWS)
            ends = np.minimum(starts + _PAGE_ROWS, len(run))
            self._pages.append(np.stack([run["time"][starts], self._written + starts, self._written + ends], axis=1))
            self._file.write(run.view(np.uint8).data)
            self._written += len(run)
        self._file.flush()
        self._held.clear()

    def _read(self, pages: np.ndarray, ticks: Ticks) -> None:
        assert self._file
        firsts = np.flatnonzero(np.append(True, pages[1:, 1] != pages[:-1, 2]))
        for start, end in zip(
            pages[firsts, 1].tolist(), np.maximum.reduceat(pages[:, 2], firsts).tolist(), strict=True
        ):
            os.preadv(self._file.fileno(), [ticks[: end - start].view(np.uint8).data], start * TICK.itemsize)
            ticks = ticks[end - start :]

    def slices(self) -> Iterator[Ticks]:
        """Yield copies of the ticks. A slice ends with a millisecond, unless that has very many."""
        if not self._file:
            yield from [by_time(join(self._held).copy())] if self._held else []
            return
        if self._held:
            self._write_run()
        pages = np.concatenate(self._pages)
        pages, left = pages[np.argsort(pages[:, 0], kind="stable")], np.empty(0, TICK)
        for start in range(0, len(pages), step := RUN_ROWS // _PAGE_ROWS):
            some = pages[start : start + step]
            ticks = np.empty(len(left) + int((some[:, 2] - some[:, 1]).sum()), TICK)
            ticks[: len(left)] = left
            self._read(some[np.argsort(some[:, 1])], ticks[len(left) :])
            next_ns = int(pages[start + step, 0]) if start + step < len(pages) else LATEST
            times = (ticks := by_time(ticks))["time"]
            if not (cut := int(times.searchsorted(next_ns - next_ns % MS))) and len(ticks) > RUN_ROWS:
                cut = int(times.searchsorted(next_ns, "right"))
            left = ticks[cut:].copy()
            if cut:
                yield ticks[:cut]
