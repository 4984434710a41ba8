"""Market ticks from NATS, fresh to live subscribers and complete in TimescaleDB."""

import importlib
from typing import TYPE_CHECKING, Any

from ticklane.errors import GapWarning, ReadError, TicklaneError

if TYPE_CHECKING:
    from ticklane.client import AsyncClient, Client
    from ticklane.publisher import Publisher

__all__ = ["AsyncClient", "Client", "GapWarning", "Publisher", "ReadError", "TicklaneError"]

# Loaded on first use, so that the command line starts quickly.
_MODULES = {"AsyncClient": "ticklane.client", "Client": "ticklane.client", "Publisher": "ticklane.publisher"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'ticklane' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
