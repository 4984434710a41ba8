"""OHLCV files."""

from collections.abc import Iterable, Iterator

import numpy as np

from feeds.files.reading import BAR_VALUES
from feeds.files.rows import BAR_COLUMNS
from lanes.bars import BAR, Bars
from lanes.choices import RefusedError
from lanes.kernel import Int32s
from lanes.tick import Ticks
from lanes.units import DAY, MINUTE

# Among this many bars of the stated length, some two would follow each other.
_STEPS_MIN = 10


def _by_slot(ticks: Ticks) -> tuple[Ticks, np.ndarray]:
    """Sort by slot, and give the time from each bar to the next of its slot, or -1."""
    ticks = ticks.take(np.argsort(ticks["slot"], kind="stable"))
    return ticks, np.where(np.diff(ticks["slot"]) == 0, np.diff(ticks["time"]), -1)


def check_length(slices: Iterable[Ticks], length: str) -> None:
    """Refuse bars that are shorter or longer than the user has said."""
    unit_ns, count, shortest_ns = DAY if length == "1d" else MINUTE, 0, np.iinfo(np.int64).max
    for ticks, steps_ns in map(_by_slot, slices):
        values = np.nan_to_num(ticks["values"])
        if len(clashes := np.flatnonzero((steps_ns == 0) & (values[1:] != values[:-1]).any(axis=1))):
            when = np.datetime64(int(ticks["time"][clashes[0]]), "ns").astype("M8[D]" if length == "1d" else "M8[m]")
            raise RefusedError(f"it has different bars for {when}, so they are not of {length}, or not of one symbol.")
        count, shortest_ns = count + int((steps_ns > 0).sum()), steps_ns[steps_ns > 0].min(initial=shortest_ns)
    if count >= _STEPS_MIN and shortest_ns > unit_ns:
        raise RefusedError(
            f"its bars are at least {shortest_ns // unit_ns}{length[1]} apart, so they are not of {length}."
        )


def bars_of(slices: Iterable[Ticks]) -> Iterator[tuple[Int32s, Bars]]:
    for ticks, steps_ns in map(_by_slot, slices):
        ticks = ticks.compress(np.append(True, steps_ns != 0))
        bars = np.zeros(len(ticks), BAR)
        bars["time"] = ticks["time"]
        for name in BAR_VALUES:
            bars[name] = np.nan_to_num(ticks["values"][:, BAR_COLUMNS[name]]).clip(
                max=1e18 if name == "count" else None
            )
        bars["count"] = np.maximum(bars["count"], 1)
        yield ticks["slot"], bars
