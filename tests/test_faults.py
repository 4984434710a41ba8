"""Each fault, on real servers: what is missing must lie in a gap, and nothing may be stored twice."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import urllib.parse
from base64 import b32encode

import nkeys
import psycopg
import pytest
import trustme

from tests import rig
from tests.rig import Wire, wait_for
from ticklane import Publisher
from ticklane.servers import free_port


def numbered(start, count, symbols=7):
    """Ticks with no seq, so that only the ledger keeps them from being stored twice."""
    now = time.time_ns()
    return [{"symbol": f"S{n % symbols}", "price": n, "time": now + n - start} for n in range(start, start + count)]


def prices(url):
    return [price for (price,) in rig.sql(url, "select price from ticklane.ticks order by price")]


def all_explained(url, sent, reasons):
    stored = prices(url)
    assert len(stored) == len(set(stored))
    gaps = rig.sql(url, "select from_ns, to_ns, symbol from ticklane.gaps where reason = any(%s)", [reasons])
    absent = {tick["price"] for tick in sent} - set(stored)
    missing = [tick for tick in sent if tick["price"] in absent]
    return missing and all(any(a <= t["time"] < b and s in (None, t["symbol"]) for a, b, s in gaps) for t in missing)


def states(running):
    return {lane["state"] for lane in running.get("status")["lanes"]}


def test_while_the_store_is_away_live_goes_on_and_new_ticks_are_stored_before_the_backlog(daemon, wire, store, proxy):
    link = proxy(store)
    link.cut()
    running = daemon("ring_ticks = 4096\nlanes = 1", store=link.url)
    wire.subscribe("live.*.x.NEW")
    wire.publish(*numbered(0, 150_000))
    wait_for(lambda: running.get("status")["lanes"][0]["spilled"] == 150_000 and states(running) == {"catching_up"})
    running.process.send_signal(signal.SIGSTOP)
    wire.publish({"symbol": "NEW", "price": 150_000})
    link.mend()
    running.process.send_signal(signal.SIGCONT)
    assert running.settle(150_001) == {"stored": 150_001}
    assert prices(store) == list(range(150_001))
    assert [message["price"] for _, message in wire.received()] == [150_000]
    assert running.sql("select ticks from ticklane_private.batches where ticks > 0 order by number desc limit 1") != [
        (1,)
    ]
    wait_for(lambda: states(running) == {"live"})
    assert (running.sql("select * from ticklane.gaps"), list((running.data / "spill").iterdir())) == ([], [])


@pytest.mark.usefixtures("each_tick_store")
def test_spill_and_a_commit_in_doubt_survive_a_restart_with_other_lanes_and_never_go_live(daemon, wire, store, proxy):
    link = proxy(store)
    running = daemon("lanes = 2", store=link.url)
    link.commit_fault = "stay down"
    wire.publish(numbered(0, 1))
    wait_for(lambda: not link.is_open)
    wire.publish(numbered(1, 999), b"garbage")
    assert running.stop() == 0
    wire.subscribe("live.>")
    link.mend()
    running.configure("lanes = 3")
    assert running.start().settle(1000) == {"stored": 999, "duplicate": 1}
    assert (prices(store), wire.received()) == (list(range(1000)), [])
    wait_for(lambda: running.sql("select reason from ticklane.gaps") == [("downtime",)])
    assert running.sql("select body from ticklane.rejects") == [(b"garbage",)]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ('ring_ticks = 4096\nspill_limit = "500KB"', "spill_full"),
        ('[class.default]\nbacklog = "drop"\nmax_age = "1s"', "backlog_dropped"),
        ("ring_ticks = 4096", "ring_full"),
    ],
)
def test_what_is_shed_is_the_oldest_and_is_counted_in_gaps(daemon, wire, store, proxy, config, reason):
    link = proxy(store)
    link.cut()
    running = daemon(config, store=link.url)
    if reason == "ring_full":
        (running.data / "spill").rename(running.data / "elsewhere")
    wire.publish(*(sent := numbered(0, 20_000)))
    wait_for(lambda: running.counts()["received"] == 20_000 and "shedding" in states(running))
    link.mend()
    wait_for(lambda: running.get("status")["links"]["store"] == "ok")
    counts = running.settle(20_000)
    wait_for(
        lambda: (
            running.sql("select sum(count) from ticklane.gaps where reason = %s", [reason]) == [(counts["dropped"],)]
        )
    )
    assert all_explained(store, sent, [reason])
    assert len(prices(store)) == counts.get("stored", 0) == 20_000 - counts["dropped"]
    assert reason == "backlog_dropped" or prices(store)[-500:] == list(range(19_500, 20_000))
    assert running.get("status")["sources"][0]["losses"] == {reason: counts["dropped"]}


def test_a_full_disk_loses_nothing_that_the_ring_can_hold(daemon, wire, store, proxy, tmp_path, stack):
    (data := tmp_path / "a/data").mkdir(parents=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=300k", "tmpfs", data], capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")
    stack.callback(subprocess.run, ["umount", "--lazy", data])
    link = proxy(store)
    link.cut()
    running = daemon(store=link.url)
    wire.publish(*numbered(0, 1_000))
    wait_for(lambda: running.get("status")["spill"]["bytes"])
    wire.publish(*numbered(1_000, 19_000))
    wait_for(lambda: "No space left" in running.log)
    link.mend()
    assert running.settle(20_000) == {"stored": 20_000}
    assert prices(store) == list(range(20_000))


@pytest.mark.parametrize("folder", ["a", "a new one"])
def test_a_crash_leaves_a_gap_over_what_was_held_and_missed_even_if_the_folder_is_lost(daemon, wire, store, folder):
    running = daemon('[class.default]\nmax_age = "500ms"')
    with psycopg.connect(store) as blocker:
        blocker.execute("lock table ticklane_private.ticks")
        wire.publish(held := numbered(0, 100))
        wait_for(lambda: running.counts()["pending"] == 100)
        running.kill()
    wire.publish(missed := numbered(100, 100))
    daemon(folder=folder)
    wait_for(lambda: all_explained(store, held + missed, ["crash"]))


def test_links_that_fall_silent_are_noticed_and_the_brokers_leaves_a_gap(daemon, broker, wire, store, proxy):
    to_broker, to_store = proxy(broker.url), proxy(store)
    running = daemon(nats=to_broker.url, store=to_store.url)
    to_store.silence()
    wire.publish(numbered(0, 100))
    wait_for(lambda: running.counts()["received"] == 100)
    to_broker.silence()
    wire.publish(missed := numbered(100, 100))
    wait_for(lambda: all_explained(store, missed, ["broker_away"]) and running.is_healthy())
    wire.publish(numbered(200, 100))
    assert running.settle(200) == {"stored": 200}
    assert prices(store) == [*range(100), *range(200, 300)]


def test_the_daemon_starts_before_its_broker_and_is_healthy_only_while_it_takes_ticks(daemon, broker):
    broker.stop()
    running = daemon(wait=False)
    wait_for(lambda: "Waiting for the broker" in running.log, 200)
    for _ in range(2):
        wait_for(lambda: running.fetch("/healthz")[0] == 503)
        broker.start()
        wait_for(running.is_healthy)
        broker.stop()


def test_a_lane_that_is_stuck_holds_up_no_other(daemon, wire, store):
    running = daemon("lanes = 2")
    wire.publish(numbered(0, 100, 20))
    running.settle(100)
    with psycopg.connect(store) as blocker:
        blocker.execute("""insert into ticklane_private.batches
            select 'main', 0, max(number) + 1, 0, 'settle' from ticklane_private.batches where lane = 0""")
        wire.publish(numbered(100, 100, 20))
        wait_for(lambda: [bool(lane["depth"]) for lane in running.get("status")["lanes"]] == [True, False])
        blocker.rollback()
    assert running.settle(200) == {"stored": 200}


def test_a_thread_that_dies_takes_the_process_down_and_its_ticks_are_kept(daemon, wire, tmp_path, store):
    program = tmp_path / "faulty"
    fault = "store.transactions.StoreSink.stage = lambda *_, **__: 1 / 0"
    program.write_text(f"#!{sys.executable}\nimport store.transactions, ticklane.cli\n{fault}\nticklane.cli.main()")
    program.chmod(0o755)
    running = daemon(program=program)
    wire.publish(numbered(0, 10))
    assert running.process.wait(60) == 1
    assert "ZeroDivisionError" in running.log
    daemon().settle(10)
    assert prices(store) == list(range(10))


def test_a_second_daemon_of_the_same_name_takes_over_and_the_first_stops(daemon):
    first, second = daemon(), daemon(folder="b")
    assert (first.process.wait(60), second.is_healthy()) == (1, True)
    assert "Another daemon named 'main'" in first.log


def test_the_daemon_follows_a_postgres_failover(daemon, wire, tmp_path, stack):
    primary = rig.start_postgres(tmp_path / "primary", config="shared_buffers = 32MB")
    stack.callback(primary.stop)
    (tmp_path / "standby").mkdir()
    primary.make_folder(tmp_path / "standby/postgres")
    assert (
        primary.run(
            "pg_basebackup", "-R", "-c", "fast", "--no-sync", "-d", primary.url, data=tmp_path / "standby/postgres"
        ).wait()
        == 0
    )
    (tmp_path / "standby/postgres.password").write_text(urllib.parse.urlsplit(primary.url).password)
    standby = rig.start_postgres(tmp_path / "standby")
    stack.callback(standby.stop)
    running = daemon(store=standby.url.replace(f":{standby.port}", f":{standby.port},127.0.0.1:{primary.port}"))
    wire.publish(numbered(0, 100))
    running.settle(100)
    wait_for(
        lambda: rig.sql(standby.url, "select to_regclass('ticklane.ticks')")[0][0] and len(prices(standby.url)) == 100
    )
    rig.sql(standby.url, "alter system set primary_conninfo = ''")
    rig.sql(standby.url, "select pg_reload_conf()")
    wait_for(lambda: not rig.sql(standby.url, "select from pg_stat_wal_receiver"))
    wire.publish(undone := numbered(100, 100))
    running.settle(200)
    rig.kill(primary)
    rig.sql(standby.url, "select pg_promote()")
    wire.publish(numbered(200, 100))
    running.settle(300)
    assert prices(standby.url) == [*range(100), *range(200, 300)]
    wait_for(lambda: all_explained(standby.url, undone, ["store_lost"]))


def test_the_daemon_follows_a_nats_cluster_to_a_server_that_it_was_not_told_of(daemon, tmp_path, stack):
    routes = [f"127.0.0.1:{free_port()}" for _ in range(3)]
    cluster = f"name: c, routes: {[f'nats://{route}' for route in routes]}"
    nodes = [
        rig.start_nats(tmp_path / f"n{n}", f"server_name: n{n}\ncluster {{ listen: {routes[n]}, {cluster} }}")
        for n in range(3)
    ]
    for node in nodes:
        stack.callback(node.stop)
    running = daemon(nats=nodes[0].url)
    with Publisher("x", nodes[2].url, durable=True, timeout=60) as publisher:
        publisher.send("A", price=1)
        running.settle(1)
        rig.kill(nodes[0])
        publisher.send("A", price=2)
    running.settle(2, 100)
    with contextlib.closing(Wire(nodes[1].url)) as wire:
        wait_for(lambda: wire.publish({"symbol": "B", "price": 3}) or running.counts()["stored"] > 2)
    assert prices(running.store)[:3] == [1, 2, 3]


def user_keys():
    body = bytes(
        [nkeys.PREFIX_BYTE_SEED | nkeys.PREFIX_BYTE_USER >> 5, (nkeys.PREFIX_BYTE_USER & 31) << 3]
    ) + os.urandom(32)
    seed = b32encode(body + nkeys.crc16(body).to_bytes(2, "little")).rstrip(b"=")
    return seed, nkeys.from_seed(seed).public_key.decode()


@pytest.mark.parametrize("login", ["password", "nkey"])
def test_tls_and_credentials_work_and_no_secret_is_shown(daemon, tmp_path, stack, monkeypatch, login):
    authority, (seed, public) = trustme.CA(), user_keys()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both := tmp_path / "both.pem")
    (tmp_path / "seed").write_bytes(seed + b"\n")
    tls = f'tls {{ cert_file: "{both}", key_file: "{both}", ca_file: "{tmp_path}/ca.pem", verify: true }}'
    server = rig.start_nats(
        tmp_path / "tls", f"{tls}\nauthorization {{ users: [{{user: me, password: s3cret}}, {{nkey: {public}}}] }}"
    )
    stack.callback(server.stop)
    url = server.url.replace("nats://", "tls://me:s3cret@" if login == "password" else "tls://")
    config = (
        f'nats_tls_ca = "{tmp_path}/ca.pem"\nnats_tls_cert = "{both}"\n'
        + f'nats_credentials = "{tmp_path}/seed"' * (login == "nkey")
    )
    running = daemon(config, nats=url)
    monkeypatch.chdir(running.folder)
    for durable in (False, True):
        with Publisher("x", url, durable=durable) as publisher:
            publisher.send("A", price=1)
    assert running.settle(2) == {"stored": 2}
    assert "s3cret" not in running.log + running.command("config").stdout + running.command("status", "--json").stdout
    stranger = daemon(nats=url, folder="b", name="b", wait=False)
    wait_for(lambda: "certificate verify failed" in stranger.log, 100)
    assert not stranger.is_healthy()


def test_a_subscription_that_the_broker_forbids_does_not_look_healthy(daemon, tmp_path, stack):
    user = '{user: me, password: pw, permissions: {subscribe: {deny: "ticks.>"}}}'
    server = rig.start_nats(tmp_path / "strict", f"authorization {{ users: [{user}] }}")
    stack.callback(server.stop)
    running = daemon(nats=server.url.replace("//", "//me:pw@"), wait=False)
    wait_for(lambda: b"permissions violation" in running.fetch("/healthz")[1], 100)
    assert not running.is_healthy()
    config = server.folder / "nats-server.conf"
    strict = config.read_text()
    for text, is_healthy in ((strict.replace("ticks.>", "other"), True), (strict, False)):
        config.write_text(text)
        server.process.send_signal(signal.SIGHUP)
        wait_for(lambda: running.is_healthy() == is_healthy)  # noqa: B023


def test_what_a_paused_daemon_misses_lies_in_a_gap(daemon, broker, wire, store, proxy):
    link = proxy(broker.url)
    running = daemon('[class.default]\nmax_age = "200ms"', nats=link.url)
    running.process.send_signal(signal.SIGSTOP)
    link.cut()
    wire.publish(missed := numbered(0, 10))
    time.sleep(1)
    link.mend()
    running.process.send_signal(signal.SIGCONT)
    wait_for(lambda: all_explained(store, missed, ["broker_away"]))
