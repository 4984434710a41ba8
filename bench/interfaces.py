"""Each read through each interface, on a small store and a large one. Usage: python -m bench.interfaces"""

import asyncio
import contextlib
import json
import statistics
import subprocess
import time
import warnings

import aiohttp
import numpy as np
import psycopg

from bench.reads import fill
from bench.stage import PATIENT_BROKER, stage
from lanes.units import MINUTE, SECOND
from tests import rig
from ticklane import Client, GapWarning

ONE, FEW = "x:S0000000", "x:S00000??"
READS = {
    "last": (
        "last",
        {"series": ONE},
        "select price from ticks where symbol = 'S0000000' order by time desc limit 1",
    ),
    "last of 100": ("last", {"match": FEW}, None),
    "asof": ("asof", {"series": ONE, "at": "{at}"}, None),
    "1,000 ticks": (
        "history",
        {"series": ONE, "from_": "{at}"},
        "table ticks where symbol = 'S0000000' and time >= {time}",
    ),
    "candles": ("candles", {"series": ONE}, "table candles where symbol = 'S0000000'"),
    "candles of 100": ("candles", {"match": FEW, "limit": 10}, "table candles where symbol like 'S00000__'"),
    "movers of 100": ("movers", {"match": FEW}, None),
    "100 series": ("series", {"match": FEW}, "table series where symbol like 'S00000__'"),
    "a search": ("series", {"search": "0000077"}, None),
    "a misspelt name": ("last", {"series": "x:S000000"}, None),
    "gaps": ("gaps", {}, "table gaps"),
}


def median_ms(work, rounds=7):
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        times.append(1_000 * (time.perf_counter() - started))
    return statistics.median(times)


async def snapshot(address, parameters):
    async with aiohttp.ClientSession() as session, session.ws_connect(f"http://{address}/ws") as link:
        await link.send_json(parameters)
        await link.receive()


def measure(series, ticks):
    print(f"\n{series:,} series, {ticks:,} ticks; ms\n{'':18}" + "".join(f"{way:>9}" for way in WAYS), flush=True)
    with stage(PATIENT_BROKER) as servers, psycopg.connect(servers.postgres.url, autocommit=True) as connection:
        daemon, now_ns, symbols = servers.daemon(), time.time_ns(), np.char.mod("S%07d", np.arange(series))
        rounds = (symbols[np.arange(at, at + 100_000) % series] for at in range(0, ticks - ticks // 10, 100_000))
        fill(servers, daemon, "x", ((some, now_ns - MINUTE + np.arange(len(some))) for some in rounds))
        times_ns = now_ns - SECOND * np.arange(ticks // 10)[::-1] // 10
        fill(servers, daemon, "x", [(symbols[:1].repeat(len(times_ns)), times_ns - 2 * MINUTE)])
        daemon.stop()
        connection.execute("analyze; set search_path = ticklane")
        daemon.start()
        time.sleep(5)
        client, wire = (
            Client(daemon.address),
            servers.stack.enter_context(contextlib.closing(rig.Wire(servers.broker.url))),
        )
        at = int(times_ns[-1_000]) - 2 * MINUTE
        for title, (name, parameters, query) in READS.items():
            asked = {key: at if value == "{at}" else value for key, value in parameters.items()}
            plain = {key.rstrip("_"): value for key, value in asked.items()}
            words = [value if key in ("series", "match") else f"--{key}={value}" for key, value in plain.items()]
            works = [
                lambda name=name, asked=asked: daemon.get(name, **asked),
                lambda name=name, plain=plain: wire.request(f"ticklane.{name}", json.dumps(plain).encode()),
                name in ("last", "candles")
                and (
                    lambda name=name, plain=plain: asyncio.run(
                        snapshot(daemon.address, plain | {"candles": "1m"} if name == "candles" else plain)
                    )
                ),
                "misspelt" not in title and (lambda name=name, asked=asked: getattr(client, name)(**asked)),
                query
                and (
                    lambda query=query: connection.execute(
                        query.replace("table", "select * from").format(time=f"to_timestamp({at / 1e9})")
                    ).fetchall()
                ),
                lambda name=name, words=words: subprocess.run(
                    [rig.TICKLANE, name, *words, f"--http={daemon.address}"], capture_output=True
                ),
            ]
            print(f"{title:18}" + "".join(f"{median_ms(work):9.1f}" if work else " " * 9 for work in works), flush=True)


WAYS = ("HTTP", "NATS", "/ws", "Client", "SQL", "command")

if __name__ == "__main__":
    warnings.simplefilter("ignore", GapWarning)
    print(f"ticklane --help: {median_ms(lambda: subprocess.run([rig.TICKLANE, '--help'], capture_output=True)):.0f} ms")
    measure(100, 100_000)
    measure(100_000, 10_000_000)
