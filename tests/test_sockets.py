import asyncio
import contextlib
import time

import aiohttp

from lanes.units import MINUTE


@contextlib.asynccontextmanager
async def socket(running, query=""):
    async with aiohttp.ClientSession() as session, session.ws_connect(f"http://{running.address}/ws{query}") as link:
        yield link


async def until(link, is_last):
    messages = []
    while not messages or not is_last(messages[-1]):
        messages.append(await link.receive_json(timeout=30))
    return messages


def test_a_pattern_gets_a_snapshot_and_then_new_series_too_until_it_unsubscribes(daemon, wire):
    running = daemon()
    wire.publish({"symbol": "A1", "price": 1, "time": 1_700_000_000})
    running.settle(1)

    async def run():
        async with socket(running) as link:
            await link.send_json({"match": "x:A*"})
            snapshot = await link.receive_json(timeout=30)
            assert (snapshot["type"], snapshot["id"], [m["price"] for m in snapshot["data"]]) == (
                "snapshot",
                "x:A*",
                [1],
            )
            wire.publish({"symbol": "B", "price": 2}, {"symbol": "A2", "price": 3})
            tick = await link.receive_json(timeout=30)
            assert (tick["type"], tick["data"]["series"], tick["data"]["price"]) == ("tick", "x:A2", 3)
            await link.send_json({"op": "unsubscribe", "match": "x:A*"})
            for request, words in (
                ("{", "JSON"),
                ('{"series":"x:A3"}', "Did you mean"),
                ('{"series":"x:B","interval":"x"}', "interval"),
            ):
                await link.send_str(request)
                assert words in (await link.receive_json(timeout=30))["error"]["message"]
                wire.publish({"symbol": "A2", "price": 4})

    asyncio.run(run())


def test_a_stalled_subscriber_delays_nobody_and_then_gets_the_newest_values_with_every_tick_counted(daemon, wire):
    running, count = daemon('[class.default]\ninterval = "0s"\nmax_age = "1m"'), 60_000
    wire.publish({"symbol": "A", "price": 0})
    running.settle(1)

    async def run():
        async with socket(running, "?series=x:A") as stalled, socket(running, "?series=x:A&interval=50ms") as paced:
            for link in (stalled, paced):
                await link.receive_json(timeout=30)
            for start in range(1, count + 1, 50):
                wire.publish(*({"symbol": "A", "price": n, "size": 1} for n in range(start, start + 50)))
            for link in (paced, stalled):
                ticks = [
                    message["data"] for message in await until(link, lambda message: message["data"]["price"] == count)
                ]
                assert sum(tick["count"] for tick in ticks) == sum(tick["volume"] for tick in ticks) == count
                assert (ticks[0]["low"], ticks[-1]["high"], len(ticks) < count / 10) == (1, count, True)

    asyncio.run(run())


def test_a_candle_stream_sends_what_changes_late_ticks_included(daemon, wire):
    running, start = daemon(), time.time_ns() // MINUTE * MINUTE - 30 * MINUTE
    wire.publish([{"symbol": "A", "price": n, "time": start + n * MINUTE} for n in range(5)])
    running.settle(5)

    async def run():
        async with socket(running, "?series=x:A&candles=1m&limit=4") as link:
            snapshot = await link.receive_json(timeout=30)
            assert (snapshot["type"], snapshot["data"]["close"]) == ("snapshot", [1, 2, 3, 4])
            for minute in (4, 2, 5):
                wire.publish({"symbol": "A", "price": 9, "time": start + minute * MINUTE + 1})
                change = await link.receive_json(timeout=30)
                assert (change["type"], change["data"]["time"], change["data"]["close"]) == (
                    "candles",
                    [start + minute * MINUTE],
                    [9],
                )
            assert await asyncio.to_thread(running.stop) == 0

    asyncio.run(run())
