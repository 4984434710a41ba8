"""The seam with nats-py's private parts. If these fail after an upgrade, mend feeds/link.py."""

import asyncio
import inspect

import pytest
from nats.aio.client import Client

from feeds.link import Link
from tests.rig import pub


def test_nats_py_still_reads_through_the_loop_that_we_replace():
    assert "self._read_loop()" in inspect.getsource(Client._process_connect_init)
    body = inspect.getsource(Client._read_loop)
    assert "self._transport.read(" in body
    assert "self._ps.parse(" in body


def test_bulk_messages_never_become_msg_objects_while_other_subscriptions_still_work(broker, wire):
    async def run():
        payloads = []

        async def take(scanned):
            payloads.extend(scanned.data[start:end].tobytes() for *_, start, end in scanned.messages.tolist())

        link = Link(take)
        await link.connect(broker.url, allow_reconnect=False)
        await link.subscribe_bulk("none")
        await link.select({"ticks.>", "ticks.a"})
        other = await link.subscribe("other")
        await link.round_trip()
        headers = b"HPUB ticks.a 18 19\r\nNATS/1.0\r\nA: b\r\n\r\n3\r\n"
        wire.send(pub("ticks.a", b"1") + pub(b"ticks.\xff", b"2") + pub("other", b"o") + headers)
        assert (await other.next_msg(10)).data == b"o"
        link.write(pub("ticks.own", b"4"))
        await link.select(set())
        assert (payloads, link.stats["in_msgs"], link.is_congested) == ([b"1", b"2", b"3", b"4"], 1, False)
        broker.stop()
        with pytest.raises(ConnectionError):
            await link.watch()
        await link.abort()

    asyncio.run(run())
