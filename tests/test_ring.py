import threading

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lanes.ring import Ring
from lanes.tick import blank_ticks


def numbered(start, count):
    ticks = blank_ticks(count)
    ticks["arrival"] = ticks["time"] = np.arange(start, start + count)
    return ticks


@given(st.integers(1, 9), st.lists(st.tuples(st.booleans(), st.integers(0, 12))))
def test_a_ring_is_a_queue_that_hands_back_its_oldest_when_full(capacity, steps):
    ring, model, pushed = Ring(capacity), [], 1
    for is_push, count in steps:
        if is_push:
            lost = [stamp for part in ring.push(numbered(pushed, count)) for stamp in part["arrival"]]
            model, pushed = [*model, *range(pushed, pushed + count)], pushed + count
            assert lost == model[:-capacity]
            model = model[-capacity:]
        else:
            assert ring.take(count)["arrival"].tolist() == model[:count]
            model = model[count:]
        assert (len(ring), ring.oldest_arrival()) == (len(model), model[0] if model else None)
        assert ring.count_before(pushed - 2) == sum(stamp < pushed - 2 for stamp in model)


def test_each_tick_is_taken_or_lost_once_while_threads_race():
    ring, taken, lost, done = Ring(5_000), [], [], threading.Event()

    def take():
        while not done.is_set() or len(ring):
            taken.append(ring.take(3_000))
            done.wait(0.0001)

    takers = [threading.Thread(target=take) for _ in range(2)]
    for thread in takers:
        thread.start()
    for start in range(0, 400_000, 2_000):
        lost += ring.push(numbered(start, 2_000))
    done.set()
    for thread in takers:
        thread.join()
    everything = np.concatenate(taken + lost)
    assert np.array_equal(np.sort(everything["arrival"]), np.arange(400_000))
    assert np.array_equal(everything["arrival"], everything["time"])
