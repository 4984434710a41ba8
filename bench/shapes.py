"""The burst in other shapes, worst first. Usage: python -m bench.shapes [SHAPE…]"""

import contextlib
import sys
import time

import numpy as np

from bench.compare import TABLE
from bench.stage import PATIENT_BROKER, burst, show, stage
from lanes.units import DAY, SECOND
from tests import rig

TICKS = 2_000_000
PLAIN = '{{"symbol":"S{symbol}","time":{us},"price":{price},"size":{size},"seq":{seq}}}'
QUOTE = (
    '{{"symbol":"S{symbol}","time":{ns},"price":{price},"size":{size},"side":"buy","bid":{price},"ask":1{price},'
    '"bid_size":{size},"ask_size":{size},"total_volume":{seq},"seq":{seq}}}'
)
dice = np.random.default_rng(2)


def frames(*templates, series=1_000, symbols=None, back_ns=0, first=0):
    symbols = dice.integers(0, series, TICKS) if symbols is None else symbols
    # Spelling them takes about this long.
    times_ns = time.time_ns() + 6 * SECOND + np.arange(TICKS) * (SECOND // TICKS) - back_ns
    values = (100 + dice.random(TICKS)).round(4), dice.integers(1, 999, TICKS), dice.integers(0, len(templates), TICKS)
    isos = times_ns.astype("M8[ns]").astype(str) if "{iso}" in templates[0] else times_ns
    rows = enumerate(zip(*(column.tolist() for column in (symbols, times_ns, isos, *values)), strict=True), first)
    payloads = (
        templates[kind].format(symbol=symbol, ns=ns, us=ns // 1_000, iso=iso, price=price, size=size, seq=seq)
        for seq, (symbol, ns, iso, price, size, kind) in rows
    )
    return "".join(f"PUB ticks.race {len(payload)}\r\n{payload}\r\n" for payload in payloads).encode()


def shuffled():
    return ["{{" + ", ".join(dice.permutation(PLAIN[2:-2].split(","))) + "}}" for _ in range(50)]


# Each shape's bursts. Only the last is timed.
SHAPES = {
    "plain": [lambda: frames(PLAIN)],
    "one series": [lambda: frames(PLAIN, series=1)],
    "100,000 new series": [lambda: frames(PLAIN, series=100_000)],
    "100,000 known series": [lambda: frames(PLAIN, series=100_000), lambda: frames(PLAIN, series=100_000, first=TICKS)],
    "one series has 90%": [lambda: frames(PLAIN, symbols=dice.integers(0, 1_000, TICKS) * (dice.random(TICKS) < 0.1))],
    "every field": [lambda: frames(QUOTE)],
    "text prices, ISO times": [lambda: frames(PLAIN.replace("{us}", '"{iso}Z"').replace("{price}", '"{price}"'))],
    "shuffled keys": [lambda: frames(*shuffled())],
    "curves of 20 points": [
        lambda: frames(*(PLAIN.replace("}}}", f'}},"point":"{n}Y"}}}}') for n in range(20)), series=50)
    ],
    "1% late, over 30 days": [
        lambda: frames(PLAIN, back_ns=dice.integers(0, 30 * DAY, TICKS) * (dice.random(TICKS) < 0.01))
    ],
    "30 days in order": [lambda: frames(PLAIN, series=10, back_ns=np.linspace(30 * DAY, 0, TICKS).astype(int))],
    "a store of 20M": [
        lambda: burst(10 * TICKS, encoding="arrow", batch=10_000),
        lambda: frames(PLAIN.replace("S{symbol}", "S{symbol:07}"), first=10**11),
    ],
}


def rate(bursts):
    with stage(PATIENT_BROKER) as servers, contextlib.closing(rig.Wire(servers.broker.url)) as wire:
        daemon = servers.daemon()
        for make in bursts[:-1]:
            wire.send(make())
            rig.wait_for(lambda: time.sleep(1) or not daemon.counts()["pending"], 120)
            time.sleep(5)
        return servers.burst_rate(bursts[-1](), TABLE, TICKS)


def engine_alone():
    with stage(PATIENT_BROKER) as servers, contextlib.closing(rig.Wire(servers.broker.url)) as wire:
        daemon, data = servers.daemon('class.default.store = "none"'), burst(5 * TICKS, encoding="arrow", batch=10_000)
        started = time.monotonic()
        wire.send(data)
        daemon.settle(5 * TICKS)
        return 5 * TICKS / (time.monotonic() - started)


def main(words):
    rates = {
        name: rate(bursts)
        for name, bursts in SHAPES.items()
        if name == "plain" or any(word in name for word in words or [""])
    }
    for name in sorted(rates, key=rates.get):
        show(name, f"{rates[name]:>9,.0f} ticks/s  {rates[name] / rates['plain']:.0%}")
    if not words:
        show('the engine alone: Arrow in, store = "none"', f"{engine_alone():,.0f} ticks/s")


if __name__ == "__main__":
    main(sys.argv[1:])
