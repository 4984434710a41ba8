import asyncio
import shutil
import threading
import time

import nats
import numpy as np
import pytest

from feeds.stream import STREAM
from tests import rig
from tests.rig import wait_for
from tests.test_faults import prices
from ticklane import Publisher, TicklaneError


def batch(start, count=100):
    numbers = np.arange(start, start + count)
    return {"symbol": np.char.mod("S%d", numbers % 11), "price": numbers * 1.0}


def jetstream(broker, call):
    async def run():
        async with await nats.connect(broker.url) as client:
            return await call(client.jetstream())

    return asyncio.run(run())


def test_durable_ticks_wait_for_the_store_and_go_live_only_after_it(daemon, broker, wire, store, proxy):
    link = proxy(store)
    running = daemon('[class.default]\nmax_age = "1m"', store=link.url)
    wire.subscribe("live.>")
    link.cut()
    before = time.time_ns()
    with Publisher("x", broker.url, durable=True) as publisher:
        publisher.send("OLD", price=0, time=before - 3600 * 10**9)
        publisher.send("A", price=1)
    after = time.time_ns()
    wire.publish(b"garbage", subject="durable.x")
    wire.publish({"symbol": "QUOTE", "bid": 1})
    wait_for(lambda: running.counts()["pending"] == 3)
    assert [message["series"] for _, message in wire.received()] == ["x:QUOTE"]
    wait_for(
        lambda: [gap["reason"] for gap in running.get("history", series="x:A", from_=before)["gaps"]] == ["backlog"]
    )
    link.mend()
    assert running.settle(4) == {"stored": 3, "rejected": 1}
    [_, (_, message)] = wait_for(lambda: len(found := wire.received()) > 1 and found)
    assert message["series"] == "x:A"
    assert before < message["time"] < after
    wait_for(lambda: jetstream(broker, lambda js: js.stream_info(STREAM)).state.messages == 0)
    assert running.sql("select body from ticklane.rejects") == [(b"garbage",)]


@pytest.mark.usefixtures("each_tick_store")
def test_killing_the_daemon_or_the_broker_loses_and_repeats_nothing_whatever_the_lanes(daemon, broker, store):
    running, sent, done = daemon("lanes = 2"), [], threading.Event()

    def feed():
        with Publisher("x", broker.url, durable=True, timeout=100) as publisher:
            while not done.wait(0.002):
                publisher.send_columns(batch(len(sent) * 100))
                sent.append(True)

    feeder = threading.Thread(target=feed)
    feeder.start()
    try:
        for lanes in (3, None, 1, 2):
            stored = running.counts()["stored"]
            wait_for(lambda: running.counts()["stored"] > stored + 3_000)  # noqa: B023
            if lanes:
                running.kill()
                running.configure(f"lanes = {lanes}")
                running.start()
            else:
                rig.kill(broker)
                broker.start()
    finally:
        done.set()
        feeder.join()
    wait_for(lambda: running.sql("select count(*) from ticklane.ticks")[0][0] >= len(sent) * 100)
    assert running.stop() == 0
    assert prices(store) == list(range(len(sent) * 100))


def test_a_full_stream_refuses_the_publisher_and_sheds_nothing(daemon, broker, store):
    running, sent = daemon('durable_limit = "100KB"'), 0
    running.stop()
    with Publisher("x", broker.url, durable=True) as publisher, pytest.raises(TicklaneError, match="maximum bytes"):
        while sent < 100_000:
            publisher.send_columns(batch(sent))
            sent += 100
    assert running.start().settle(sent) == {"stored": sent}
    assert prices(store) == list(range(sent))


@pytest.mark.parametrize("harm", ["delete", "purge"])
def test_a_stream_that_is_deleted_or_purged_is_followed_and_leaves_a_gap(daemon, broker, store, harm):
    running = daemon()
    with Publisher("x", broker.url, durable=True) as publisher:
        publisher.send_columns(batch(0))
        running.settle(100)
        running.stop()
        lost_ns = time.time_ns()
        publisher.send("A", price=-1, time=lost_ns)
        jetstream(broker, lambda js: getattr(js, f"{harm}_stream")(STREAM))
        running.start()
        publisher.send_columns(batch(100))
    running.settle(100)
    assert prices(store) == list(range(200))
    query = "select from ticklane.gaps where reason = 'durable_lost' and %s between from_ns and to_ns"
    wait_for(lambda: running.sql(query, [lost_ns]))


def test_a_stream_that_loses_its_tail_repeats_nothing_and_leaves_a_gap(daemon, broker, store):
    running, files, old = daemon(), broker.folder / "jetstream", broker.folder / "old"
    running.stop()
    with Publisher("x", broker.url, durable=True) as publisher:
        publisher.send_columns(batch(0))
        broker.stop(), shutil.copytree(files, old), broker.start()
        for start in (100, 200, 300):
            publisher.send_columns(batch(start))
        running.start().settle(400)
        broker.stop(), shutil.rmtree(files), old.rename(files), broker.start()
        publisher.send_columns(batch(400))
    running.settle(500)
    assert prices(store) == list(range(500))
    wait_for(lambda: running.sql("select from ticklane.gaps where reason = 'durable_lost'"))
