"""What a daemon leaves for its next run: from when ticks may be missing, and what the store has not been told."""

import logging
from pathlib import Path

import msgspec

from lanes.notes import Gap
from lanes.tick import Reject
from ticklane.files import write_private

log = logging.getLogger("ticklane")


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """Version 1. `unsafe_since` has a time for all sources, under None, and for each source that lags it."""

    version: int = 1
    epoch: int
    arrival_ns: int
    stopped: bool
    unsafe_since: dict[str | None, int]
    gaps: list[Gap]
    rejects: list[Reject]

    def save(self, folder: Path) -> None:
        try:
            write_private(folder / "checkpoint", msgspec.msgpack.encode(self))
        except OSError as error:
            log.warning("The checkpoint cannot be written, so the gap after a crash would be wider: %s", error)


def load(folder: Path) -> Checkpoint | None:
    try:
        return msgspec.msgpack.decode((folder / "checkpoint").read_bytes(), type=Checkpoint)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        log.warning("The checkpoint cannot be read, so the store's heartbeat stands in for it: %s", error)
        return None
