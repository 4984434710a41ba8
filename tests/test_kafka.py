import itertools
import signal

import confluent_kafka
import orjson
import pytest

from tests import rig
from tests.rig import sql, wait_for
from tests.test_formats import MESSAGES, T0


class Cluster:
    """librdkafka's mock cluster, which lives as long as its producer."""

    def __init__(self):
        self.producer = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0, "linger.ms": 0})
        [broker] = self.producer.list_topics("ticks", timeout=30).brokers.values()
        self.numbers, self.sent = itertools.count(), 0
        options = '{"session.timeout.ms" = 3000, "heartbeat.interval.ms" = 300, "max.poll.interval.ms" = 6000}'
        address = f"{broker.host}:{broker.port}"
        self.config = f'[source.k.kafka]\nbrokers = "{address}"\ntopics = ["ticks"]\noptions = {options}\n'

    def send(self, count, padding=0):
        """Send messages of three ticks that have no seq, so that only positions can keep them from repeating."""
        for _ in range(count):
            numbers = list(itertools.islice(self.numbers, 3))
            ticks = [{"symbol": f"S{n % 5}", "time": T0 + n, "price": n, "x": "x" * padding} for n in numbers]
            self.producer.produce("ticks", orjson.dumps(ticks), partition=0 if padding else numbers[0] % 4)
            self.sent += 3
        self.producer.flush()


@pytest.fixture
def cluster():
    return Cluster()


def stored(store):
    return sql(store, "select count(*), count(distinct price) from ticklane.ticks")[0]


def test_ticks_are_stored_once_through_kills_and_rebalances(daemon, cluster, store, tmp_path, stack):
    def flow(until):
        wait_for(lambda: cluster.send(20) or until(), 90)

    first = daemon(f"lanes = 2\n{cluster.config}")
    flow(lambda: first.counts()["stored"] > 1_000)
    cluster.send(2_000)
    first.kill()
    first.configure(f"lanes = 3\n{cluster.config}")
    first.start()
    stack.callback((other := rig.start_nats(tmp_path / "other")).stop)
    second = daemon(cluster.config, folder="b", name="b", nats=other.url)
    flow(lambda: first.counts()["stored"] > 500 and second.counts()["stored"] > 500)
    cluster.send(2_000)
    second.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: stored(store)[0] >= cluster.sent, 90)
    second.process.send_signal(signal.SIGCONT)
    before = second.counts()["stored"]
    flow(lambda: second.counts()["stored"] > before + 500)
    wait_for(lambda: stored(store)[0] >= cluster.sent and not first.counts()["pending"] + second.counts()["pending"])
    assert stored(store) == (cluster.sent, cluster.sent)


def test_headers_rejects_and_offsets_that_kafka_has_dropped(daemon, cluster, wire):
    running = daemon(cluster.config)
    wire.subscribe("live.*.k.AB")
    cluster.producer.produce(
        "ticks", orjson.dumps(MESSAGES["binance"][2][0]), partition=0, headers={"Ticklane-Format": "binance"}
    )
    cluster.producer.produce("ticks", b"junk", partition=0)
    cluster.producer.produce("ticks", None, partition=0)
    cluster.producer.flush()
    assert running.settle(2) == {"stored": 1, "rejected": 1}
    assert running.sql("select position, body from ticklane.rejects") == [("ticks/0:1", b"junk")]
    assert running.get("status")["links"]["kafka k"] == "ok"
    running.stop()
    # The mock keeps 5 MB of a partition.
    for _ in range(30):
        cluster.send(1, padding=100_000)
    running.start()
    assert wait_for(lambda: running.sql("select source from ticklane.gaps where reason = 'kafka_lost'")) == [("k",)]
    wait_for(lambda: running.sql("select max(price) from ticklane.ticks") == [(89,)])
