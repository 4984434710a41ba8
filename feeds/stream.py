"""The JetStream streams: the one behind `durable.>`, and the raw record of venues, which drops its oldest."""

import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from nats.aio.client import Client
from nats.js import JetStreamContext, api
from nats.js.errors import NotFoundError

from lanes.headers import FORMAT

STREAM, RAW_STREAM = "TICKLANE", "TICKLANE_RAW"
_IDENTITY = "ticklane.id"


class Stream(NamedTuple):
    """A stream that is made again starts again at 1, so positions are only good together with its identity."""

    identity: str
    first: int
    last: int


def _describe(info: api.StreamInfo) -> Stream:
    return Stream((info.config.metadata or {})[_IDENTITY], info.state.first_seq, info.state.last_seq)


def replicas(link: Client) -> int:
    return 3 if len(link.servers) >= 3 else 1


async def ensure(jetstream: JetStreamContext, *, limit_bytes: int, replicas: int, renew: bool = False) -> Stream:
    """Create the stream, or bring its limit up to date. With `renew`, give it a new identity."""
    fresh = {_IDENTITY: secrets.token_hex(8)}
    try:
        info = await jetstream.stream_info(STREAM)
    except NotFoundError:
        config = api.StreamConfig(
            name=STREAM,
            subjects=["durable.>"],
            discard=api.DiscardPolicy.NEW,
            max_bytes=limit_bytes,
            num_replicas=replicas,
            duplicate_window=120,
            metadata=fresh,
        )
        return _describe(await jetstream.add_stream(config))
    known = info.config.metadata or {}
    metadata = known | fresh if renew else fresh | known
    if (metadata, limit_bytes) != (known, info.config.max_bytes):
        info = await jetstream.update_stream(replace(info.config, metadata=metadata, max_bytes=limit_bytes))
    return _describe(info)


async def identity(jetstream: JetStreamContext) -> str | None:
    return ((await jetstream.stream_info(STREAM)).config.metadata or {}).get(_IDENTITY)


async def first_after(jetstream: JetStreamContext, found: Stream, time_ns: int) -> int:
    """Give the number of the first message that reached the stream after a time, to the microsecond."""
    low, high = max(found.first, 1), found.last + 1
    while low < high:
        stamp = (await jetstream.get_msg(STREAM, middle := (low + high) // 2)).time
        is_later = stamp is None or stamp > datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=time_ns // 1_000)
        low, high = (low, middle) if is_later else (middle + 1, high)
    return low


async def add_reader(jetstream: JetStreamContext, first: int) -> str:
    """Make a consumer that starts at a message. It takes no acknowledgements: the ledger holds the position."""
    config = api.ConsumerConfig(
        name=f"ticklane-{secrets.token_hex(8)}",
        deliver_policy=api.DeliverPolicy.BY_START_SEQUENCE,
        opt_start_seq=first,
        ack_policy=api.AckPolicy.NONE,
        inactive_threshold=10,
        mem_storage=True,
        num_replicas=1,
    )
    return (await jetstream.add_consumer(STREAM, config)).name


def raw_subject(source: str) -> str:
    return f"raw.{source}"


async def ensure_for_producer(link: Client, *, limit_bytes: int, with_raw: bool) -> None:
    """Create the streams that are missing, as when no daemon has run yet. Those that exist are left as they are."""
    jetstream = link.jetstream(timeout=5)
    try:
        await jetstream.stream_info(STREAM)
    except NotFoundError:
        await ensure(jetstream, limit_bytes=limit_bytes, replicas=replicas(link))
    try:
        _ = with_raw and await jetstream.stream_info(RAW_STREAM)
    except NotFoundError:
        await jetstream.add_stream(name=RAW_STREAM, subjects=[raw_subject("*")], max_bytes=limit_bytes // 4)


async def read_raw(
    jetstream: JetStreamContext, source: str, from_ns: int, to_ns: int
) -> AsyncIterator[tuple[int, bytes, str | None]]:
    """Yield the time, bytes and format of each message that the record has now."""
    last = (await jetstream.get_last_msg(RAW_STREAM, raw_subject(source))).seq or 0
    config = api.ConsumerConfig(ack_policy=api.AckPolicy.NONE, inactive_threshold=3_600, mem_storage=True)
    reader = await jetstream.pull_subscribe(raw_subject(source), stream=RAW_STREAM, config=config)
    try:
        while True:
            for message in await reader.fetch(1_000, timeout=10):
                time_ns = int(message.reply.split(".")[-2 if message.reply.count(".") == 8 else 9])
                if from_ns <= time_ns < to_ns:
                    yield time_ns, message.data, (message.headers or {}).get(FORMAT)
                if message.metadata.sequence.stream >= last or time_ns >= to_ns:
                    return
    finally:
        await jetstream.delete_consumer(RAW_STREAM, (await reader.consumer_info()).name)
