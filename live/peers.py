"""Reads in a fleet: each instance answers for its own series, from its own window."""

import heapq
from collections.abc import Callable
from typing import Any, Protocol

import msgspec
import numpy as np

from live import asking
from live.asking import Asked, ReadError
from live.movers import rank
from live.plant import OWNER

type Reply = dict[str, Any]

# The reads that need the memory of their series' owner.
OWNED = (asking.Last, asking.History, asking.Candles, asking.Movers, asking.Gaps)
_TRIES = 20


class PeerAwayError(Exception):
    """An instance does not answer."""


class MovedError(Exception):
    """An instance goes by another assignment than the one who asks."""


class Peers(Protocol):
    """Any thread but the event loop's may ask."""

    name: str

    def view(self) -> tuple[int, Callable[[str], str], set[str]] | None:
        """Give the number of the assignment, its owner of a series and its instances. A lone daemon has none."""

    def ask(self, instance: str, flip: int, asked: Asked) -> Callable[[], Reply]:
        """Send a read, and give what waits for its reply."""


def _enc_hook(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    body = value.tolist() if value.dtype.kind == "O" else value.tobytes()
    return msgspec.msgpack.Ext(1, msgspec.msgpack.encode((value.dtype.str, body)))


def _ext_hook(_: int, data: memoryview) -> Any:
    kind, body = msgspec.msgpack.decode(data)
    return np.array(body, object) if isinstance(body, list) else np.frombuffer(body, kind)


pack, unpack = msgspec.msgpack.Encoder(enc_hook=_enc_hook).encode, msgspec.msgpack.Decoder(ext_hook=_ext_hook).decode


def gather(peers: Peers, asked: Asked, here: Callable[[Asked], Reply], may_wait: Callable[[], None]) -> Reply:
    """Answer from the owners. For one that is away, the store answers, and names what it may lack."""
    series, match = getattr(asked, "series", None), getattr(asked, "match", None)
    for _ in range(_TRIES):
        if not isinstance(asked, OWNED) or (series is None) == (match is None) or not (view := peers.view()):
            return here(asked)
        flip, owner, instances = view
        if (instances := {owner(series)} if series is not None else instances) == {peers.name}:
            return here(asked)
        may_wait()
        waiting, replies = {name: peers.ask(name, flip, asked) for name in instances - {peers.name}}, []
        try:
            for name in sorted(instances, key=waiting.__contains__):
                try:
                    replies.append(waiting[name]() if name in waiting else _of(name, asked, here))
                except PeerAwayError:
                    replies.append(_of(name, asked, here))
        except MovedError:
            continue
        return replies[0] if series is not None else _merge(asked, replies)
    raise ReadError(503, "busy", "The series is changing hands. Try again shortly.")


def _of(instance: str, asked: Asked, here: Callable[[Asked], Reply]) -> Reply:
    with OWNER.set(instance):
        return here(asked)


def _merge(asked: Asked, replies: list[Reply]) -> Reply:
    if isinstance(asked, asking.Movers):
        rows = [row for reply in replies for row in reply["movers"]]
        return {"movers": sorted(rows, key=lambda row: (rank(row, asked.by), row["series"]))[: asked.limit]}
    return {"series": list(heapq.merge(*(reply["series"] for reply in replies), key=lambda one: one["series"]))}
