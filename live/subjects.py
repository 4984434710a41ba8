"""Publishes on `live.*`, each message when it is due."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np

from lanes.conflation import Messages
from lanes.derived import Derived
from lanes.engine import Engine
from lanes.kernel import Int64s
from lanes.stamps import Stamps
from lanes.tick import Ticks
from lanes.units import MS, SECOND
from live.copies import Copier
from live.frames import Framer, Frames

# The event loop's timers count in milliseconds.
_TIMER_MIN_NS = MS
_CONGESTED_WAIT_NS = 5 * MS
# A party's copy needs no encoding, so it counts as this much of a message, averaged over so many.
_COPY_WEIGHT, _WEIGHED_MESSAGES = 0.25, 200


class Outlet(Protocol):
    """A connection to the broker."""

    @property
    def is_congested(self) -> bool: ...

    @property
    def max_payload(self) -> int: ...

    def write(self, frames: bytes) -> None: ...


class Subjects:
    """Owned by the receive thread."""

    def __init__(self, engine: Engine, stamps: Stamps) -> None:
        self._stamps, self._derived, self._is_deriving = stamps, Derived(engine.table, engine.window), False
        self.sent = 0
        self.listener: Callable[[Frames], None] = lambda frames: None
        self._engine = engine
        self._framer = Framer(engine.table)
        self._copier: Copier | None = None
        self._outlet: Outlet | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_ns = 0
        self._is_ending = False

    def attach(self, link: Outlet | None) -> None:
        self._outlet = link
        self._pump(time.time_ns())

    def offer(self, ticks: Ticks, origins: Int64s, now_ns: int) -> Ticks:
        congested = self._outlet is None or self._outlet.is_congested
        ticks, messages = self._engine.admit(ticks, origins, now_ns, congested=congested)
        self._send(messages, now_ns)
        self._pump(now_ns)
        return ticks

    def flush(self) -> None:
        """Send every value that waits, due or not."""
        self._is_ending = True
        while self._outlet and (messages := self._engine.conflator.collect(now_ns := time.time_ns(), everything=True)):
            self._send(messages, now_ns)

    def _on_timer(self) -> None:
        self._timer = None
        self._pump(time.time_ns())

    def _pump(self, now_ns: int) -> None:
        if self._outlet is None:
            return
        conflator = self._engine.conflator
        if self._outlet.is_congested:
            due_ns: int | None = now_ns + _CONGESTED_WAIT_NS
        else:
            self._send(conflator.collect(now_ns), now_ns)
            due_ns = conflator.next_due_ns()
        if due_ns is not None and (self._timer is None or due_ns < self._timer_ns - _TIMER_MIN_NS):
            if self._timer:
                self._timer.cancel()
            wait_ns = min(max(due_ns - now_ns, _TIMER_MIN_NS), SECOND // 2)
            self._timer = asyncio.get_running_loop().call_later(wait_ns / SECOND, self._on_timer)
            self._timer_ns = now_ns + wait_ns

    def _send(self, messages: Messages | None, now_ns: int) -> None:
        if messages is None or self._outlet is None:
            return
        ages_ns = np.zeros(len(self._engine.lanes), np.int64)
        for frames in self._framer.frames(messages, self._outlet.max_payload, now_ns, ages_ns):
            self._outlet.write(frames.data)
            self.listener(frames)
            self.sent += len(frames.payloads)
            if self._engine.access.parties:
                self._send_copies(self._outlet, frames)
            else:
                self._engine.conflator.weight = 1
        for lane, age_ns in zip(self._engine.lanes, ages_ns.tolist(), strict=True):
            lane.meter.published(age_ns)
        if self._engine.table.policy.derived and self._derived.observe(messages.rows["slot"]) and not self._is_deriving:
            self._is_deriving = True
            asyncio.get_running_loop().call_soon(self._derive)

    def _send_copies(self, outlet: Outlet, frames: Frames) -> None:
        if not self._copier or self._copier.access is not self._engine.access:
            self._copier = Copier(self._engine.table, self._engine.access)
        before, conflator = self._copier.copies, self._engine.conflator
        for data in self._copier.copy(frames):
            outlet.write(data)
        weight = 1 + _COPY_WEIGHT * (self._copier.copies - before) / len(frames.payloads)
        conflator.weight += (weight - conflator.weight) * min(len(frames.payloads) / _WEIGHED_MESSAGES, 1)

    def _derive(self) -> None:
        self._is_deriving, now_ns = False, time.time_ns()
        if not self._is_ending and len(ticks := self._derived.collect(now_ns)):
            ticks["arrival"] = self._stamps.take(len(ticks), now_ns) + np.arange(len(ticks))
            self._engine.enqueue(self.offer(ticks, np.arange(len(ticks)), now_ns), now_ns)
