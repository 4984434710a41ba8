"""Arrival stamps."""

import threading


class Stamps:
    """Any thread may take some. They follow the clock, and strictly rise."""

    def __init__(self, last_ns: int = 0) -> None:
        self.last_ns = last_ns
        self._lock = threading.Lock()

    def take(self, count: int, now_ns: int) -> int:
        """Give the first of so many stamps in a row."""
        with self._lock:
            first_ns = max(now_ns, self.last_ns + 1)
            self.last_ns = first_ns + count - 1
            return first_ns
