"""The job on nats-py, orjson and asyncpg's binary COPY. Usage: on_asyncio.py NATS_URL STORE_URL"""

import asyncio
import sys
from datetime import UTC, datetime

import asyncpg
import nats
import orjson
import uvloop

COLUMNS = ("at", "symbol", "price", "size", "seq")
waiting = []


async def on_message(message):
    fields = orjson.loads(message.data)
    at = datetime.fromtimestamp(fields["time"] / 10**6, UTC)
    waiting.append((at, fields["symbol"], fields["price"], fields["size"], fields["seq"]))


async def pipe():
    database, client = await asyncpg.connect(sys.argv[2]), await nats.connect(sys.argv[1])
    await client.subscribe("ticks.>", cb=on_message, pending_msgs_limit=10**7, pending_bytes_limit=2**31)
    while True:
        if len(waiting) < 10_000:
            await asyncio.sleep(0.05)
        if records := waiting[:]:
            waiting.clear()
            await database.copy_records_to_table("peer", records=records, columns=COLUMNS)


uvloop.run(pipe())
