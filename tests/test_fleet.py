import asyncio
import json
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import nats
import pytest
from playwright.sync_api import expect

from lanes.balance import balance
from lanes.plans import Assignment
from tests import rig
from tests.fleet import Feed, account, post, settled, start_cluster, states
from tests.rig import sql, wait_for

CONFIG = 'lanes = 2\nclass.default.max_age = "3s"'


@pytest.fixture
def start(daemon):
    def start(names, *, config=CONFIG, **options):
        first = daemon(config, folder=names[0], name=names[0], **options)
        wait_for(lambda: first.get("fleet")["instances"][0]["http"], 60)
        daemons = [first, *(daemon(config, folder=name, name=name, wait=False, **options) for name in names[1:])]
        settled(daemons, 120)
        return daemons

    return start


def owners(running):
    return {one["series"]: one["owner"] for one in running.get("series")["series"]}


def flows(store, source):
    """Wait until a tick from after now is stored."""
    query, now_ns = f"select max(time_ns) from ticklane.ticks where source = '{source}'", time.time_ns()
    wait_for(lambda: (sql(store, query)[0][0] or 0) > now_ns, 60)


def test_moves_under_load_lose_and_repeat_nothing_and_a_drained_instance_leaves_no_gap(start, broker, store):
    a, b, c = daemons = start("abc")
    a.command("shard", "move", "y:S1", "c")
    feed, dice = Feed(broker.url, ["x", "y", "d", "dd"], 3_000), random.Random(1)
    flows(store, "y")
    assert wait_for(lambda: owners(b).get("y:S1")) == "c"
    for match in ("x:*", "d:*", "x:S?", "*", "x:*", "dd:S2", "y:*", "d:*", "*"):
        post(dice.choice(daemons), "move", match=match, instance=dice.choice("abc"))
    assert post(a, "balance", dry_run=True)["moves"]
    assert {move["to"] for move in post(b, "balance")["moves"]} <= set("abc")
    assert set(owners(c).values()) == set("abc")
    assert "drained" in b.command("shard", "drain", "a").stdout
    assert a.stop() == 0
    a.start()
    post(c, "move", match="x:*", instance="a")
    settled(daemons)
    assert not account(feed, daemons, store)
    assert not feed.steps_back()
    assert not sql(store, "table ticklane.gaps")
    assert sql(store, "select distinct status, owner from ticklane.series where source = 'x'") == [("active", "a")]


@pytest.mark.usefixtures("each_tick_store")
def test_a_dead_instance_is_taken_over_and_a_paused_one_stores_no_duplicates(start, broker, store):
    a, b, c = daemons = start("abc")
    for match, instance in (("x:*", "b"), ("d:*", "b"), ("y:*", "c"), ("dd:*", "c")):
        post(a, "move", match=match, instance=instance)
    settled(daemons)
    feed = Feed(broker.url, ["x", "y", "z", "d", "dd"], 2_000)
    flows(store, "dd")
    b.kill()
    c.process.send_signal(signal.SIGSTOP)
    assert "backlog" in json.dumps(a.get("history", series="x:S1", limit=1)) or owners(a)["x:S1"] == "a"
    for source in ("x", "y", "d", "dd"):
        flows(store, source)
    c.process.send_signal(signal.SIGCONT)
    b.start()
    post(a, "move", match="y:*", instance="c")
    settled(daemons)
    missing = account(feed, daemons, store)
    assert {feed.sent[number][0] for number in missing} <= {"x", "y"}
    assert set(sql(store, "select source from ticklane.gaps where reason = 'taken_over'")) >= {("x",), ("y",)}
    assert not b.get("history", series="z:S1", limit=1)["gaps"]


def test_ticks_without_a_time_are_never_repeated_by_a_move(start, broker, store):
    a, _ = daemons = start("ab")
    feed = Feed(broker.url, ["x"], 2_000)
    feed.is_stamped = False
    flows(store, "x")
    post(a, "move", match="x:*", instance="b")
    settled(daemons)
    flows(store, "x")
    account(feed, daemons, store)
    assert {reason for (reason,) in sql(store, "select reason from ticklane.gaps")} <= {"moved"}


def test_a_fleet_goes_on_without_a_node_or_its_bucket_and_restarts_from_disk(start, store, tmp_path, stack):
    nodes = start_cluster(tmp_path, stack)
    a, b = daemons = start("ab", nats=",".join(node.url for node in nodes[1:]))
    post(a, "move", match="x:*", instance="b")
    settled(daemons)
    feed = Feed(nodes[2].url, ["x", "y"], 1_000)

    async def delete_bucket():
        async with await nats.connect(nodes[2].url) as client:
            await client.jetstream().delete_key_value("ticklane")

    asyncio.run(delete_bucket())
    wait_for(lambda: b.fetch("/api/fleet/move?match=y:S1&instance=b", method="POST")[0] == 200, 60)
    settled(daemons)
    # With two of three nodes gone, JetStream has no majority.
    for node in nodes[:2]:
        rig.kill(node)
    wait_for(lambda: a.get("status")["links"]["fleet"] != "ok")
    b.stop()
    b.start()
    for source in ("x", "y"):
        flows(store, source)
    assert a.fetch("/api/fleet/move?match=x&instance=a", method="POST")[0] == 503
    account(feed, daemons, store)
    assert b.get("status")["sources"][0]["ticks"]
    assert owners(a)["x:S1"] == owners(a)["y:S1"] == "b" != owners(a)["y:S2"]


def test_any_instance_answers_any_read_and_takes_any_file(start, wire, store, page):
    config = f'{CONFIG}\nsource.y.symbol_in_subject = true\n[class.off]\nmatch = ["x:OFF"]\nstore = "none"'
    a, b = daemons = start("ab", config=config)
    page.goto(f"http://{a.address}/#view=fleet")
    page.get_by_label("Series or pattern").fill("x:*")
    expect(page.get_by_label("Instance")).to_contain_text("b")
    page.get_by_label("Instance").select_option("b")
    page.get_by_role("button", name="Move").click()
    expect(page.get_by_role("status")).to_have_text("Done.")
    expect(page.locator("#instances tr").last).to_contain_text("x")
    post(a, "move", match="y:B", instance="b")
    settled(daemons)
    wire.publish([{"symbol": symbol, "price": 2, "size": 1} for symbol in ("A", "OFF")], b"junk")
    for symbol in "AB":
        wire.publish({"symbol": symbol, "price": 3, "size": 2}, subject=f"ticks.y.{symbol}")
    assert (a.settle(1), b.settle(4)) == ({"stored": 1}, {"stored": 2, "unstored": 1, "rejected": 1})
    wait_for(lambda: len(owners(a)) == 4)
    assert a.get("history", series="x:OFF", from_=time.time_ns() - 10**10)["price"] == [2]
    for name in ("last", "candles", "movers"):
        assert a.get(name, match="*") == b.get(name, match="*")
    assert [one["price"] for one in a.get("last", match="*")["series"]] == [2, 2, 3, 3]
    assert a.get("last", series="x:NONE")["error"]["code"] == "unknown_series"
    assert json.loads(a.fetch("/udf/history?symbol=x:A&resolution=1&to=4000000000&countback=5")[1])["c"] == [2]
    assert "x" in a.command("status", "--fleet").stdout

    async def follow():
        async with aiohttp.ClientSession() as session, session.ws_connect(f"http://{a.address}/ws?match=x:*") as link:
            assert len((await link.receive_json(timeout=30))["data"]) == 2
            await link.send_json({"series": "x:A", "candles": "1d"})
            assert (await link.receive_json(timeout=30))["data"]["close"] == [2]
            wire.publish({"symbol": "A", "price": 5})
            found = {one["type"]: one["data"] for one in [await link.receive_json(timeout=30) for _ in range(2)]}
            assert (found["tick"]["price"], found["candles"]["close"]) == (5, [5])

    # Playwright has this thread's event loop.
    with ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, follow()).result()
    (a.folder / "t.csv").write_text("symbol,time,price,size\nA,1700000000,7,1\nB,1700000000,8,1\n")
    a.command("load", "t.csv", "--source=y")
    assert [one["close"] for one in a.get("candles", match="y:*", to=1_700_000_100)["series"]] == [[7], [8]]
    assert "instance b" in a.command("load", "t.csv", "--source=y", "--replace", check=False).stderr
    assert "Deleted 1" in a.command("delete", "y:B", "--from=1600000000", "--to=1700000100", "--yes").stdout
    assert states(a) == {"a": "live", "b": "live"}


def test_the_catalogue_gives_status_rate_and_metadata_and_a_pause_leaves_a_gap(daemon, wire):
    running = daemon()
    wire.publish({"symbol": "A", "metadata": {"lot": 5}}, format="listing")
    wire.publish({"symbol": "A", "price": 1}, {"symbol": "B", "price": 1})
    running.settle(2)

    def listed():
        return running.get("series", match="x:A")["series"][0]

    assert wait_for(lambda: listed()["rate"] and listed()["metadata"]) == {"lot": 5}
    running.command("series", "pause", "x:A")
    running.command("series", "retire", "x:B")
    wait_for(lambda: "x:A" in (running.data / "access.json").read_text())
    wire.publish({"symbol": "A", "price": 2})
    assert running.settle(3) == {"stored": 2, "unstored": 1}
    assert running.sql("select status from ticklane.series order by symbol") == [("paused",), ("retired",)]
    assert running.sql("select symbol, reason from ticklane.gaps") == [("A", "paused")]
    running.command("series", "resume", "x:A")
    wait_for(lambda: [gap["reason"] for gap in running.get("history", series="x:A")["gaps"]] == ["paused"])
    wire.publish({"symbol": "A", "price": 3}, {"symbol": "B", "price": 3})
    assert running.settle(5) == {"stored": 4, "unstored": 1}
    wait_for(lambda: running.sql("select distinct status, owner from ticklane.series") == [("active", "main")])


@pytest.mark.parametrize("seed", range(20))
def test_a_balance_evens_out_the_load_and_then_rests(seed):
    dice = random.Random(seed)
    rates = {f"s{dice.randrange(6)}:{number}": dice.uniform(1, 100) for number in range(200)}
    assignment = Assignment("a", {"s0": "b"})
    for move in balance(assignment, rates, list("abc")):
        assert assignment.owner(move.key) == move.from_
        assignment = assignment.given([move.key], move.to)
    loads = [sum(rate for series, rate in rates.items() if assignment.owner(series) == name) for name in "abc"]
    assert max(loads) - min(loads) <= 0.11 * sum(loads) / 3
    assert not balance(assignment, rates, list("abc"))
