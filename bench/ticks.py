"""The race's ticks, at each stage of their way."""

import time

import numpy as np

from lanes.table import Name
from lanes.tick import PRICE, SIZE, blank_ticks
from store.copy import Encoder
from tests.support import make_engine


def records(engine, count, *, series=1_000, start_ns=None, step_ns=1_000):
    dice, ticks = np.random.default_rng(1), blank_ticks(count)
    slots = np.array([engine.table.intern(Name(f"race:S{number:07}", None)) for number in range(series)])
    ticks["slot"], ticks["seq"] = slots[dice.integers(0, series, count)], np.arange(count)
    ticks["time"] = ticks["arrival"] = (start_ns or time.time_ns() // 1_000 * 1_000) + np.arange(count) * step_ns
    ticks["values"][:, PRICE], ticks["values"][:, SIZE] = (
        (100 + dice.random(count)).round(4),
        dice.integers(1, 99, count),
    )
    return ticks


def copy_batches(count, rows, connections):
    """Give each connection's share of the series, as encoded batches."""
    engine = make_engine(lanes=connections)
    ticks, encoder, shares = records(engine, count), Encoder(engine.table, rows), []
    for lane in range(connections):
        own = ticks[engine.table.slots["lane"][ticks["slot"]] == lane]
        encoded = (encoder.encode(own[at : at + rows]) for at in range(0, len(own), rows))
        shares.append([(batch.statement(), bytes(batch.data)) for batch in encoded])
    return shares
