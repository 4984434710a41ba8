"""Small files under the data folder."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ticklane.errors import TicklaneError


def write_private(path: Path, content: bytes) -> None:
    """Replace a file in one step. Only its owner may read it."""
    draft = path.with_suffix(".new")
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


@contextlib.contextmanager
def _holding(folder: Path, name: str, wait_s: float) -> Iterator[bool]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / name).open("a")
    except OSError as error:
        raise TicklaneError(f"data: {folder} cannot be used: {error.strerror}") from None
    deadline, is_held = time.monotonic() + wait_s, False
    with lock:
        while not is_held:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_held = True
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    break
                time.sleep(0.01)
        yield is_held


@contextlib.contextmanager
def own_folder(folder: Path) -> Iterator[None]:
    """Create the data folder, and keep other daemons out of it."""
    # A command that is only looking holds the lock for a moment.
    with _holding(folder, "lock", 0.2) as is_held:
        if not is_held:
            raise TicklaneError(f"Another daemon is already running on {folder}. Stop it, or pass another --data.")
        yield


def holding_store(folder: Path, *, wait_s: float) -> contextlib.AbstractContextManager[bool]:
    """Try to be the one that runs the private database. A command lets go of it when a daemon starts."""
    return _holding(folder, "store.lock", wait_s)


def has_daemon(folder: Path) -> bool:
    """Tell whether a daemon is running on a data folder."""
    try:
        with (folder / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
