"""The perishable tier: `ticks.>` on core NATS."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Set
from typing import Protocol

import numpy as np

from feeds.decoder import Decoder
from feeds.link import LINK_ERRORS, Broker, Link, stay_linked
from feeds.passing import EVERYTHING, Sieve, subjects
from feeds.rejecting import PLACE_BITS
from feeds.scanner import Scanned
from lanes.engine import Engine
from lanes.kernel import Int64s
from lanes.plans import Plan
from lanes.tick import Ticks

log = logging.getLogger("ticklane")

# A full ring waits this long for its spiller, while the broker buffers, before it drops its oldest ticks.
_SPILL_WAIT_S = 1.0
_DRAIN_S = 5
# A read of this size has been waiting at the broker.
_BEHIND_BYTES = 64 << 10


class Live(Protocol):
    """The live path, as the feeds see it."""

    def attach(self, link: Link | None) -> None: ...

    def offer(self, ticks: Ticks, origins: Int64s, now_ns: int) -> Ticks:
        """Send what is due, and return the ticks less recent duplicates."""


class Receiver:
    """Owned by the receive thread. `outage` is what is being missed while it is not subscribed, and why."""

    def __init__(self, broker: Broker, engine: Engine, decoder: Decoder, live: Live) -> None:
        self.problem: str | None = "not connected yet"
        self.outage: tuple[dict[str | None, int], str] | None = None
        self.first_subscribed_ns: int | None = None
        self._broker = broker
        self._engine = engine
        self._decoder = decoder
        self._live = live
        self._link: Link | None = None
        self._last_link: Link | None = None
        self._draining = False
        self._spiller_is_stuck = False
        self._selected_by_symbol = self._by_symbol()
        self._sieve, self._replanning = Sieve([], ""), asyncio.Lock()

    @property
    def heard_until_ns(self) -> int:
        """A time before which no tick waits at the broker. A pause of this process holds it back."""
        return self._last_link.heard_until_ns if self._last_link else time.time_ns()

    async def run(self) -> None:
        await stay_linked(self._broker, "ticks", self.take, self._use, self._on_loss)

    async def drain(self) -> None:
        """Stop taking ticks, once those that the broker has accepted for us are in the rings."""
        self.note_outage()
        self._draining = True
        try:
            if self._link:
                await asyncio.wait_for(self._link.select(set()), _DRAIN_S)
        except LINK_ERRORS as error:
            log.warning("The broker did not confirm the end of the subscription: %s", error)
        since = self.outage[0] if self.outage else self._engine.unsafe_since(self.heard_until_ns, unheard_only=True)
        self.problem, self.outage = "stopping", (since, "downtime")

    async def finish(self, flush: Callable[[], None]) -> None:
        """Let `flush` send the last live messages, and wait until the broker has them."""
        flush()
        if self._link:
            with contextlib.suppress(*LINK_ERRORS):
                await asyncio.wait_for(self._link.round_trip(), 1)

    async def replan(self, plan: Plan | None) -> None:
        """Whatever was published before this is judged by the old plan, and we listen for both until then."""
        share = self._engine.share
        async with self._replanning:
            await self._select(self._subjects(share.plan) | self._subjects(plan))
            share.apply(plan, time.time_ns())
            self._sieve = Sieve(plan.assignments if plan else [], share.name)
            await self._select(self._subjects(plan))

    @property
    def has_other_subjects(self) -> bool:
        """Whether the settings or the map have changed what may be selected at the broker."""
        return self._by_symbol() != self._selected_by_symbol

    def _by_symbol(self) -> Set[str]:
        return self._engine.table.policy.sources_by_symbol - self._engine.table.mapping.keys()

    def _subjects(self, plan: Plan | None) -> frozenset[str]:
        self._selected_by_symbol = by_symbol = self._by_symbol()
        return subjects(plan.assignments, self._engine.share.name, by_symbol) if plan else EVERYTHING

    async def _select(self, chosen: frozenset[str]) -> None:
        if (link := self._link) and not self._draining:
            try:
                await link.select(chosen)
            except LINK_ERRORS:
                await link.abort()

    def note_outage(self) -> None:
        """Bring the gap of an outage that goes on up to date."""
        if (outage := self.outage) and not self._draining:
            self._engine.record_outage(outage[0], time.time_ns(), outage[1])

    async def take(self, scanned: Scanned) -> None:
        engine, first, now_ns = self._engine, 0, time.time_ns()
        if (wanted := self._sieve.wanted(scanned.data, scanned.messages)) is not None:
            scanned = scanned._replace(messages=scanned.messages.compress(wanted))
        times_ns = np.full(len(scanned.messages), now_ns)
        while first < len(scanned.messages):
            if first:
                await asyncio.sleep(0)
            now_ns = time.time_ns()
            decoded = self._decoder.decode(scanned.data, scanned.messages, times_ns, first, now_ns)
            first = decoded.end
            if (
                ours := engine.share.select(
                    decoded.ticks, int(times_ns[0]), now_ns, is_behind=len(scanned.data) > _BEHIND_BYTES
                )
            ) is not None:
                engine.sources.overhear(decoded.ticks, now_ns)
                decoded = decoded._replace(ticks=decoded.ticks.compress(ours), places=decoded.places[ours])
            for group in (group for group in decoded.rejected if engine.share.has_source(group.source)):
                engine.tally.receive(len(group.places), "rejected")
                engine.count_reject(group.source, group.reason, len(group.places))
                engine.notes.add_rejects(
                    group.source, (reject for _, reject in group.make()), len(group.places), now_ns
                )
            for gap in decoded.gaps:
                engine.notes.add_gap(gap, exact=True)
            ticks = self._live.offer(decoded.ticks, decoded.places >> PLACE_BITS, now_ns)
            engine.tally.receive(len(decoded.ticks) - len(ticks), "duplicate")
            if engine.has_room(len(ticks)):
                self._spiller_is_stuck = False
                engine.enqueue(ticks, now_ns)
            else:
                await self._enqueue_as_spilled(ticks.copy())

    async def _enqueue_as_spilled(self, ticks: Ticks) -> None:
        # A piece always fits a ring that is not crowded, and a crowded one is being spilled.
        piece, start = max(self._engine.lanes[0].ring.capacity // 8, 1), 0
        try:
            while start < len(ticks):
                deadline = time.monotonic() + _SPILL_WAIT_S
                while not self._spiller_is_stuck and not self._engine.has_room(min(piece, len(ticks) - start)):
                    await asyncio.sleep(0.001)
                    self._spiller_is_stuck = time.monotonic() > deadline
                self._engine.enqueue(ticks[start : start + piece], time.time_ns())
                start += piece
        finally:
            self._engine.enqueue(ticks[start:], time.time_ns())

    async def _use(self, link: Link) -> None:
        if self._draining:
            return
        async with self._replanning:
            await link.select(self._subjects(self._engine.share.plan))
            self._link = link
        self.note_outage()
        self.first_subscribed_ns = self.first_subscribed_ns or time.time_ns()
        self.problem, self.outage = None, None
        self._last_link = link
        self._live.attach(link)
        log.info("Taking ticks from %s", link.connected_url.netloc.rpartition("@")[2] if link.connected_url else "NATS")

    def _on_loss(self, problem: str) -> None:
        if self._link and not self._draining:
            self.outage = self._engine.unsafe_since(self.heard_until_ns, unheard_only=True), "broker_away"
        self._link, self.problem = None, problem
        self._live.attach(None)
        log.warning("Waiting for the broker: %s", problem)
