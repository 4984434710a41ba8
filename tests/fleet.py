"""A fleet on a NATS cluster, a feed that knows what it has sent, and the checks of both promises."""

import asyncio
import contextlib
import json
import threading
import time
import urllib.parse
from collections import Counter

import nats
import orjson

from tests import rig
from tests.rig import sql, wait_for
from ticklane.servers import free_port

SYMBOLS = 8


def start_cluster(folder, stack):
    ports = [free_port() for _ in range(3)]
    routes = ", ".join(f"'nats://127.0.0.1:{port}'" for port in ports)
    nodes = []
    for number, port in enumerate(ports):
        config = f"server_name: n{number}\ncluster {{name: test, listen: '127.0.0.1:{port}', routes: [{routes}]}}"
        nodes.append(node := rig.start_nats(folder / f"nats{number}", config))
        stack.callback(node.stop)
    return nodes


def post(daemon, name, **parameters):
    status, body = daemon.fetch(f"/api/fleet/{name}?{urllib.parse.urlencode(parameters)}", method="POST")
    assert status == 200, body
    return json.loads(body)


def states(daemon):
    return {one["instance"]: one["state"] for one in daemon.get("fleet")["instances"]}


def settled(daemons, seconds=60):
    """Wait until the daemons are one fleet, with no move under way."""

    def is_settled(daemon):
        found = list(states(daemon).values())
        return (
            sum(state in ("live", "drained", "returning") for state in found)
            == len(daemons)
            > found.count("migrating")
            == 0
        )

    wait_for(lambda: all(map(is_settled, daemons)), seconds)


class Feed:
    """Sends ticks without a seq, so that only the fleet can keep them from repeating. A tick's price is its number.

    The sources whose name starts with d are durable. It also listens to the live subjects.
    """

    def __init__(self, url, sources, rate):
        self.sent, self.live, self.is_stamped = [], [], True
        self._url, self._sources, self._rate, self._is_ending = url, sources, rate, False
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)
        self._thread.start()

    def stop(self):
        self._is_ending = True
        self._thread.join()

    async def _run(self):
        async def hear(message):
            self.live.append(message.data)

        async def keep(source, payload, identity):
            while True:
                with contextlib.suppress(nats.errors.Error):
                    headers = {"Nats-Msg-Id": identity}
                    return await client.jetstream().publish(f"durable.{source}", payload, 1, headers=headers)
                await asyncio.sleep(0.2)

        client, started = await nats.connect(self._url), time.monotonic()
        await client.subscribe("live.>", cb=hear)
        async with asyncio.TaskGroup() as tasks:
            while not self._is_ending:
                each = int((time.monotonic() - started) * self._rate - len(self.sent)) // len(self._sources)
                for source in self._sources if each else ():
                    first, now_ns = len(self.sent), time.time_ns() // 1_000 * 1_000
                    ticks = [{"symbol": f"S{n % SYMBOLS}", "price": n, "size": 1} for n in range(first, first + each)]
                    self.sent += [(source, tick["symbol"], now_ns) for tick in ticks]
                    payload = orjson.dumps([tick | {"time": now_ns} for tick in ticks] if self.is_stamped else ticks)
                    if source.startswith("d"):
                        tasks.create_task(keep(source, payload, str(first)))
                    else:
                        await client.publish(f"ticks.{source}", payload)
                await asyncio.sleep(0.005)
        await client.flush()
        await asyncio.sleep(0.3)
        await client.close()

    def steps_back(self):
        newest, found = {}, []
        for message in map(orjson.loads, self.live):
            if message["time"] < newest.get(message["series"], 0):
                found.append((message["series"], message["time"] - newest[message["series"]]))
            newest[message["series"]] = message["time"]
        return found


def account(feed, daemons, store):
    """Stop the feed. Give the numbers that are missing, having checked that each is in a gap, and all the rest."""
    feed.stop()
    durable = sum(source.startswith("d") for source, _, _ in feed.sent)
    with contextlib.suppress(AssertionError):
        wait_for(lambda: sql(store, "select count(*) from ticklane.ticks where left(source, 1) = 'd'")[0][0] >= durable)
    wait_for(
        lambda: not any(one.counts()["pending"] for one in daemons) and not sql(store, "table ticklane_private.letters")
    )
    stored = Counter(int(price) for (price,) in sql(store, "select price from ticklane.ticks"))
    assert not [number for number, count in stored.items() if count > 1][:20], "repeated"
    missing = [number for number in range(len(feed.sent)) if number not in stored]
    lost = [(number, *feed.sent[number]) for number in missing if feed.sent[number][0].startswith("d")]
    assert not lost, f"{len(lost)} durable ticks of {len(feed.sent)} are lost, from {lost[0]} to {lost[-1]}"

    def outside_gaps():
        gaps = sql(store, "select source, symbol, from_ns, to_ns from ticklane.gaps")
        return [
            (source, symbol, time_ns)
            for source, symbol, time_ns in {feed.sent[number] for number in missing}
            # A tick that came without a time is in its gap by its arrival.
            if not any(
                one in (None, source) and own in (None, symbol) and from_ns - slack_ns <= time_ns < to_ns
                for one, own, from_ns, to_ns in gaps
            )
        ]

    slack_ns = 0 if feed.is_stamped else 10**9
    with contextlib.suppress(AssertionError):
        wait_for(lambda: not outside_gaps(), 5)
    assert not sorted(outside_gaps())[:20], "silently missing"
    made = """select source, symbol, time_ns - time_ns % 60000000000, count(*), sum(size), min(price), max(price)
        from ticklane.ticks group by 1, 2, 3"""
    kept = "select source, symbol, time_ns, count, volume, low, high from ticklane.candles"
    with contextlib.suppress(AssertionError):
        wait_for(lambda: set(sql(store, made)) == set(sql(store, kept)), 15)
    assert not set(sql(store, made)) ^ set(sql(store, kept)), "wrong candles"
    return missing
