"""Reads by NATS request, on `ticklane.<name>` or under a party's prefix."""

import asyncio
import re
from collections import Counter

from feeds.link import Broker, Link, stay_linked
from feeds.scanner import Scanned
from lanes.access import READER, inbox_of
from live.asking import ReadError, json_object
from live.encoding import to_json
from live.reads import Reads

# A requester must not be able to make the daemon publish ticks, live messages, broker commands or to a party.
_REPLY = re.compile(rb"(?!(?:ticks|durable|live|ticklane|party|raw|fleet)\.|\$)[^*>]{1,1000}")
_INBOX = re.compile(rb"[^*>]{1,1000}")
_REQUEST_BYTES_MAX = 4_096
_RUNNING_MAX, _PARTY_RUNNING_MAX = 2_000, 100


class Requests:
    """Owned by the main thread's event loop, on a connection of its own."""

    def __init__(self, broker: Broker, reads: Reads, *, for_parties: bool = False) -> None:
        self._for_parties = for_parties
        self.has_tried = False
        self._broker = broker
        self._reads = reads
        self._asking = Counter[str | None]()
        self._link: Link | None = None
        self._running: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        await stay_linked(
            self._broker, "parties" if self._for_parties else "requests", self._take, self._use, self._on_loss
        )

    async def _use(self, link: Link) -> None:
        self._link = link
        await link.subscribe_bulk("party.*.*.ticklane.*" if self._for_parties else "ticklane.*")
        self.has_tried = True

    def _on_loss(self, _: str) -> None:
        self._link, self.has_tried = None, True

    async def _take(self, scanned: Scanned) -> None:
        data = scanned.data.data
        for subject, subject_end, reply, reply_end, _, start, end in scanned.messages.tolist():
            *prefix, _, name = bytes(data[subject:subject_end]).decode(errors="replace").split(".")
            party, to = "/".join(prefix[1:]) or None, bytes(data[reply:reply_end])
            inboxes = (b"_INBOX.", f"{inbox_of(party)}.".encode()) if party else ()
            may_reply = _INBOX.fullmatch(to) and to.startswith(inboxes) if party else _REPLY.fullmatch(to)
            if may_reply and len(self._running) < _RUNNING_MAX:
                task = asyncio.create_task(
                    self._answer(party, name, bytes(data[start : min(end, start + _REQUEST_BYTES_MAX)]), to)
                )
                self._running.add(task)
                task.add_done_callback(self._running.discard)

    async def _answer(self, party: str | None, name: str, payload: bytes, to: bytes) -> None:
        READER.set(party)
        if not (link := self._link):
            return
        self._asking[party] += 1
        try:
            if party and self._asking[party] > _PARTY_RUNNING_MAX:
                raise ReadError(429, "too_many", f"A party may have {_PARTY_RUNNING_MAX} requests under way.")
            body, _, headers = await self._reads.answer(
                name, json_object(payload or b"{}"), size_limit=link.max_payload
            )
        except ReadError as error:
            body, headers = to_json(error.body), {}
        finally:
            self._asking -= Counter([party])
        if headers:
            head = "".join(
                ["NATS/1.0\r\n", *(f"{key}: {value}\r\n" for key, value in headers.items()), "\r\n"]
            ).encode()
            link.write(b"HPUB %s %d %d\r\n%s%s\r\n" % (to, len(head), len(head) + len(body), head, body))
        else:
            link.write(b"PUB %s %d\r\n%s\r\n" % (to, len(body), body))
