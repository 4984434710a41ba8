"""The errors and warnings that users see."""

from typing import Any


class TicklaneError(Exception):
    """Something failed for a reason that the message names."""


class ReadError(TicklaneError):
    """The daemon refused a read. `code` is one of those that docs/reading.md lists."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class GapWarning(UserWarning):
    """Ticks are, or may be, missing from the span that was read."""

    def __init__(self, gaps: list[dict[str, Any]], message: str) -> None:
        super().__init__(message)
        self.gaps = gaps
