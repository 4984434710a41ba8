"""The writer's memory of what it has sent, which decides the ticks that are looked up in the store."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lanes.duplicates import Written
from lanes.tick import NEVER, TICK
from lanes.units import MS


def batch(rows):
    ticks = np.zeros(len(rows), TICK)
    ticks["slot"], ticks["time"], ticks["seq"] = np.array(rows).T
    ticks["time"] *= MS
    return ticks


@given(st.lists(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 12), st.integers(0, 2)), min_size=1, max_size=4)))
def test_every_tick_whose_twin_was_sent_before_is_looked_up(batches):
    written, sent = Written(2), set()
    for rows in batches:
        suspects = written.suspects(batch(rows), NEVER)
        named = set() if suspects is None else {(t["slot"], t["time"] // MS, t["seq"]) for t in suspects}
        assert named >= sent.intersection(rows)
        assert suspects is not None or len(set(rows)) == len(rows)
        sent.update(rows)


def test_a_backlog_between_many_batches_needs_no_look_up_and_a_repeat_still_does():
    written = Written(1)
    for ms in [*range(0, 3_000, 3), 1_000_000]:
        written.suspects(batch([(0, ms, ms)]), NEVER)
    assert len(written.suspects(batch([(0, 5_000, 5_000), (0, 6_000, 6_000)]), NEVER)) == 0
    repeats = [(0, ms, ms) for ms in range(0, 3_000, 3)]
    assert len(written.suspects(batch(repeats), NEVER)) == len(repeats)
