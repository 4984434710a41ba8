"""Keeps a long-running process small and quick to switch threads."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

import pyarrow

# A thread that comes back from a kernel or a socket waits this long for the GIL. Python's default is 5 ms.
_SWITCH_INTERVAL_S = 0.0005
_M_ARENA_MAX = -8


class _NoPandas:
    """pyarrow loads pandas wherever it is installed, which would cost 50 MB for nothing."""

    def find_spec(self, fullname: str, path: object, target: object = None) -> None:
        if fullname == "pandas":
            raise ModuleNotFoundError("pandas is kept out of this process", name=fullname)


@contextlib.contextmanager
def _without_pandas() -> Iterator[None]:
    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def share_one_heap() -> None:
    """With a heap for each thread, each keeps its own largest batches."""
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def start() -> None:
    # Arrow's own allocator keeps what a burst has used.
    pyarrow.set_memory_pool(pyarrow.system_memory_pool())
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    # pyarrow looks for pandas only once.
    with _without_pandas():
        pyarrow.array([0])
