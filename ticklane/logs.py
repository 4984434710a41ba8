"""Logs: readable on a terminal and JSON otherwise, rate-limited, with warnings kept for the store."""

import logging
import sys
from datetime import UTC, datetime
from typing import override

import orjson

from lanes.notes import Event, Notes
from ticklane.settings import mask

# Of one kind of message, this many pass in each period, and the same words only once.
_BURST = 10
_PERIOD_S = 10


class _RateLimit(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._kinds: dict[object, tuple[float, set[str], int]] = {}

    @override
    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        since, said, held = self._kinds.get(record.msg, (0, set(), 0))
        if record.created - since > _PERIOD_S:
            since, said = record.created, set()
        message = record.getMessage()
        if message in said or len(said) >= _BURST:
            self._kinds[record.msg] = since, said, held + 1
            return False
        self._kinds[record.msg] = since, said | {message}, 0
        record.msg, record.args = mask(message) + (f" ({held:,} like it were not logged)" if held else ""), None
        return True


class _Json(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": datetime.fromtimestamp(record.created, UTC), "level": record.levelname.lower()}
        line["message"] = record.getMessage().encode(errors="replace").decode()
        if record.exc_info:
            line["exception"] = mask(self.formatException(record.exc_info))
        return orjson.dumps(line).decode()


class _KeepWarnings(logging.Handler):
    def __init__(self, notes: Notes) -> None:
        super().__init__(logging.WARNING)
        self._notes = notes
        self._last_ns = 0

    @override
    def emit(self, record: logging.LogRecord) -> None:
        self._last_ns = max(int(record.created * 1e9), self._last_ns + 1)
        message = record.getMessage().replace("\0", "").encode(errors="replace").decode()
        self._notes.events.append(Event(self._last_ns, record.levelname.lower(), message))


def start() -> None:
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.logging import RichHandler

        handler: logging.Handler = RichHandler(console=Console(stderr=True), show_path=False, log_time_format="%X")
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(_Json())
    logging.getLogger().addHandler(handler)
    logging.getLogger("ticklane").setLevel(logging.INFO)
    logging.getLogger("ticklane").addFilter(_RateLimit())


def keep_warnings(notes: Notes) -> None:
    logging.getLogger("ticklane").addHandler(_KeepWarnings(notes))


def without_detail() -> logging.Logger:
    """Give a logger for the HTTP server, whose error for a malformed request quotes its headers."""

    def is_sound(record: logging.LogRecord) -> bool:
        return not record.exc_info or not isinstance(record.exc_info[1], HttpProcessingError)

    from aiohttp.http import HttpProcessingError

    (logger := logging.getLogger("aiohttp.server")).addFilter(is_sound)
    # It would quote a token that comes as a subprotocol.
    logging.getLogger("aiohttp.websocket").disabled = True
    return logger
