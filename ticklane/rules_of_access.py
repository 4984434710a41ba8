"""Keeps the engine's rules of access in step with the store and the settings."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from lanes.access import ADMIN, Access, Rules, Token
from ticklane.files import write_private

if TYPE_CHECKING:
    from lanes.engine import Engine

log = logging.getLogger("ticklane")


def save_copy(folder: Path, rules: Rules) -> None:
    write_private(folder / "access.json", msgspec.json.encode(rules))


class Following:
    """Any thread may use it. It starts from the data folder's copy, which serves while the store is away."""

    def __init__(self, folder: Path, engine: Engine) -> None:
        self.on_change: Callable[[], object] = bool
        self._folder, self._engine, self._lock = folder, engine, threading.RLock()
        self._saved: Rules | None = None
        try:
            self._saved = msgspec.json.decode((folder / "access.json").read_bytes(), type=Rules)
        except FileNotFoundError:
            pass
        except OSError, msgspec.DecodeError:
            log.warning("access.json cannot be read, so only commands are let in until the store answers")
            self._saved = Rules(tokens=[Token(b"", ADMIN, 0, is_revoked=True)])
        self._enforce(self._saved)

    def take(self, rules: Rules | None = None) -> None:
        """Put new rules in force, or with none, the owners of a new policy."""
        with self._lock:
            self._enforce(rules or self._engine.access.rules)
            self.on_change()
            self.save()

    def _enforce(self, rules: Rules | None) -> None:
        self._engine.access = Access(rules, self._engine.table.policy.owners)
        self._engine.table.pause(set(rules.paused if rules else ()))

    def save(self) -> None:
        with self._lock:
            if (rules := self._engine.access.rules) and rules is not self._saved:
                try:
                    save_copy(self._folder, rules)
                    self._saved = rules
                except OSError as error:
                    log.warning("access.json is out of date, which matters at a start without the store: %s", error)
