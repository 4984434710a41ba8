"""Kafka topics into the durable tier. Offsets are kept in the store's ledger, in the transaction of their ticks."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from feeds.decoder import Decoder
from feeds.pacer import Pacer, Place, last_whole
from feeds.scanner import pack
from lanes.cursors import Claims, Reign
from lanes.engine import Engine
from lanes.headers import FORMAT
from lanes.kernel import Bytes, Int64s, Records
from lanes.lane import Lease
from lanes.notes import Gap
from lanes.rules import Kafka
from lanes.units import MS

log = logging.getLogger("ticklane")

_MESSAGES_AT_ONCE = 4_096
# The client returns a batch when it is full or this time is up.
_BUSY_S, _IDLE_S = 0.005, 0.2
_COMMIT_S, _RETRY_S = 2, 10
_DEFAULTS = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 100, "session.timeout.ms": 10_000}
# These carry the guarantee, so the settings cannot change them.
_FIXED = {"enable.auto.commit": False, "auto.offset.reset": "error", "enable.partition.eof": True}


class Leases(Protocol):
    def take(self, name: str, *, anew: bool) -> tuple[Lease, str, Mapping[str, int], int] | None:
        """Shut out whoever has read an input before. Give its name in the ledger, its positions and its newest time.

        With `anew`, its positions start again. None means that the store is away.
        """


@dataclass(slots=True)
class _Partition:
    """Until it has a `place`, it is paused. A message's number is its offset plus one."""

    place: Place | None = None
    next_offset: int = 0
    time_ns: int = 0
    is_behind: bool = False
    retry: float = 0


def check(chosen: Kafka) -> None:
    try:
        import confluent_kafka  # noqa: F401
    except ImportError:
        raise ValueError("it needs an extra: pip install 'ticklane[kafka]'") from None
    if fixed := [key for key in chosen.options if key in _FIXED]:
        raise ValueError(f"options.{fixed[0]} is set by ticklane")
    if not chosen.topics:
        raise ValueError("it needs topics")


class KafkaSource:
    """Owned by the receive thread. The client is used on a thread of its own, one call at a time."""

    def __init__(
        self, source: str, chosen: Kafka, engine: Engine, decoder: Decoder, pacer: Pacer, leases: Leases
    ) -> None:
        self.problem: str | None = "not connected yet"
        self._source, self._chosen, self._engine, self._decoder = source, chosen, engine, decoder
        self._pacer, self._leases = pacer, leases
        self._partitions: dict[tuple[str, int], _Partition] = {}
        self._has_moved = self._is_busy = False
        self._committed = 0.0

    def behind_from_ns(self, now_ns: int) -> int | None:
        unread = [one.time_ns for one in self._partitions.copy().values() if one.is_behind and one.time_ns]
        return self._pacer.behind_from_ns(now_ns, min(unread, default=None))

    async def run(self) -> None:
        """Read while this instance owns the source."""
        while True:
            if self._engine.share.has_source(self._source):
                await self._read()
            self.problem, self._partitions = None, {}
            await asyncio.sleep(_IDLE_S)

    async def _read(self) -> None:
        import confluent_kafka as kafka

        chosen, loop, thread = self._chosen, asyncio.get_running_loop(), ThreadPoolExecutor(1, f"kafka {self._source}")
        options = {"bootstrap.servers": chosen.brokers, "group.id": chosen.group or f"ticklane-{self._source}"}
        self._kafka: Any = kafka
        self._consumer: Any = self._kafka.Consumer(
            _DEFAULTS | options | chosen.options | _FIXED | {"error_cb": self._on_error, "logger": log, "log_level": 2}
        )
        self._consumer.subscribe(list(chosen.topics), on_assign=self._on_assign, on_revoke=self._on_revoke)
        try:
            while self._engine.share.has_source(self._source):
                # While the store is behind, the group is told that we are alive, and nothing is fetched.
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._pacer.until(self._pacer.has_room), 1)
                found = await loop.run_in_executor(thread, self._fetch, self._pacer.has_room(), self._pacer.is_idle)
                for place, data, messages, numbers, times_ns in found:
                    first = 0
                    while first < len(messages) and not self._pacer.is_paused:
                        decoded = self._decoder.decode(data, messages, times_ns, first, time.time_ns())
                        self._pacer.hand_over(place, decoded, numbers, int(times_ns[first]))
                        first = decoded.end
                        await asyncio.sleep(0)
        finally:
            closing = thread.submit(self._consumer.close)
            thread.shutdown(wait=False)
        await asyncio.wrap_future(closing)

    def _on_error(self, error: Any) -> None:
        self.problem = error.str()
        log.warning("Kafka, for the source %s: %s", self._source, self.problem)

    def _on_assign(self, _: Any, partitions: list[Any]) -> None:
        self._partitions |= {(one.topic, one.partition): _Partition() for one in partitions}
        self._has_moved, self.problem = True, None
        for one in partitions:
            one.offset = self._kafka.OFFSET_END
        cooperates = "cooperative" in str(self._chosen.options.get("partition.assignment.strategy"))
        cooperates |= self._chosen.options.get("group.protocol") == "consumer"
        (self._consumer.incremental_assign if cooperates else self._consumer.assign)(partitions)

    def _on_revoke(self, _: Any, partitions: list[Any]) -> None:
        for one in partitions:
            self._partitions.pop((one.topic, one.partition), None)
        self._has_moved = True

    def _place(self, topic: str, number: int, own: _Partition) -> None:
        """Take a partition over, and find where the store has it."""
        name, partition = f"kafka {self._source} {topic} {number}", self._kafka.TopicPartition(topic, number)
        if not (taken := self._leases.take(name, anew=False)):
            self.problem = "waiting for the store"
            return
        # Only now that no other reader can add to the store is it held against what Kafka has.
        low, high = self._consumer.get_watermark_offsets(partition, 2)
        lease, known_as, positions, own.time_ns = taken
        claims = self._claims(known_as, positions)
        own.next_offset = max(stored_until := last_whole(claims.complete), low)
        if claims.furthest and not low <= stored_until <= high:
            log.error("Kafka no longer has offset %d of %s/%d, so ticks are lost", stored_until, topic, number)
            from_ns = max(own.time_ns - self._engine.table.policy.max_age_ns, 0)
            self._engine.notes.add_gap(Gap(from_ns, time.time_ns(), "kafka_lost", self._source))
        if own.next_offset > high:
            # The log was cut or made anew. What it has from before our newest tick is stored already.
            partition.offset = own.time_ns // MS + 1
            first = self._consumer.offsets_for_times([partition], 2)[0].offset
            if not (taken := self._leases.take(name, anew=True)):
                return
            lease, known_as, own.next_offset = taken[0], taken[1], first if first >= 0 else high
            claims = self._claims(known_as, {})
        stored, own.is_behind = [own.next_offset for _ in self._engine.lanes], own.next_offset < high
        own.place = Place(known_as, claims, stored, lambda n: f"{topic}/{number}:{n - 1}", lease)
        self._has_moved, self.problem = True, None

    def _claims(self, known_as: str, positions: Mapping[str, int]) -> Claims:
        return Claims(self._engine.table, [Reign(None, {"": dict(positions)})], "", f"{known_as} ")

    def _place_all(self, is_idle: bool) -> None:
        """Our own batches are stored first, since the decoders' state has already moved past them."""
        for (topic, number), own in self._partitions.items():
            if own.place and own.place.lease and own.place.lease.lost.is_set():
                own.place = None
            if not own.place and is_idle and time.monotonic() > own.retry:
                try:
                    self._place(topic, number, own)
                except self._kafka.KafkaException as error:
                    self._on_error(error.args[0])
                own.retry = time.monotonic() + (1 if self.problem == "waiting for the store" else _RETRY_S)

    def _fetch(self, has_room: bool, is_idle: bool) -> list[tuple[Place, Bytes, Records, Int64s, Int64s]]:
        try:
            self._place_all(is_idle)
            # Nothing is fetched while a partition waits for the writers to finish.
            has_room &= is_idle or all(own.place or time.monotonic() < own.retry for own in self._partitions.values())
            self._steer(has_room)
            found = self._consumer.consume(1, _IDLE_S) if not self._is_busy else []
            found += self._consumer.consume(_MESSAGES_AT_ONCE, _BUSY_S if self._is_busy else 0)
            self._commit()
        except self._kafka.KafkaException as error:
            self._on_error(error.args[0])
            self._has_moved = True
            time.sleep(1)
            return []
        self._is_busy = len(found) > 10
        # What was fetched around a rebalance may not follow on from where the store is.
        if self._has_moved or not has_room:
            self._has_moved = True
            return []
        return self._sort(found)

    def _steer(self, has_room: bool) -> None:
        """After any upset, fetch each partition again from the offset that we need next."""
        if has_room and not self._has_moved:
            return
        for (topic, number), own in self._partitions.items():
            partition = self._kafka.TopicPartition(topic, number, own.next_offset)
            if has_room and own.place:
                self._consumer.resume([partition])
                self._consumer.seek(partition)
            else:
                self._consumer.pause([partition])
        self._has_moved = False

    def _commit(self) -> None:
        """Tell Kafka too, for the tools that show a group's lag."""
        if time.monotonic() > self._committed + _COMMIT_S:
            self._committed, make = time.monotonic(), self._kafka.TopicPartition
            if offsets := [make(*key, min(own.place.stored)) for key, own in self._partitions.items() if own.place]:
                self._consumer.commit(offsets=offsets)

    def _sort(self, found: list[Any]) -> list[tuple[Place, Bytes, Records, Int64s, Int64s]]:
        groups, codes = defaultdict[tuple[str, int], list[Any]](list), self._kafka.KafkaError
        ended, upset = [], []
        for message in found:
            key = message.topic(), message.partition()
            if not (error := message.error()):
                groups[key].append(message)
            elif error.code() == codes._PARTITION_EOF:
                ended.append(key)
            else:
                upset += [key] * (error.code() == codes._AUTO_OFFSET_RESET)
                self._on_error(error)
        batches = []
        for key, messages in groups.items():
            if (own := self._partitions.get(key)) and own.place:
                numbers = np.array([message.offset() for message in messages]) + 1
                times_ns = (
                    np.array([message.timestamp()[1] for message in messages]).clip(-1, time.time_ns() // MS) * MS
                )
                times_ns[times_ns <= 0] = time.time_ns()
                payloads = [b"[]" if (value := message.value()) is None else value for message in messages]
                heads = list(map(_head, messages))
                packed = pack([f"kafka.{self._source}".encode()], payloads, heads)
                batches.append((own.place, *packed, numbers, times_ns))
                own.next_offset, own.time_ns, own.is_behind, self.problem = (
                    int(numbers[-1]),
                    int(times_ns[-1]),
                    True,
                    None,
                )
        for key in self._partitions.keys() & ended:
            self._partitions[key].is_behind = False
        for key in self._partitions.keys() & upset:
            self._partitions[key].place = None
        return batches


def _head(message: Any) -> bytes:
    try:
        found = [value for key, value in message.headers() or () if key.lower() == FORMAT.lower()]
    except UnicodeError, SystemError:
        return b""
    return b"\n%s: %s\r\n" % (FORMAT.encode(), found[0] or b"") if found else b""
