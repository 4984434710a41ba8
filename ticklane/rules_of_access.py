"""Keeps the engine's rules of access in step with the store and the settings."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from lanes.access import Access, Rules
from lanes.engine import Engine
from ticklane.files import write_private


class Following:
    """Any thread may use it. It starts from the data folder's copy, which serves while the store is away."""

    def __init__(self, folder: Path, engine: Engine) -> None:
        self.on_change: Callable[[], object] = bool
        self._path, self._engine, self._lock = folder / "access.json", engine, threading.Lock()
        with contextlib.suppress(OSError, msgspec.DecodeError):
            engine.access = Access(msgspec.json.decode(self._path.read_bytes(), type=Rules), engine.table.policy.owners)

    def take(self, rules: Rules | None = None) -> None:
        """Put new rules in force, or with none, the owners of a new policy."""
        with self._lock:
            known = self._engine.access.rules
            self._engine.access = Access(rules or known, self._engine.table.policy.owners)
            self.on_change()
            if rules and rules != known:
                with contextlib.suppress(OSError):
                    write_private(self._path, msgspec.json.encode(rules))
