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
def own_folder(folder: Path) -> Iterator[None]:
    """Create the data folder, and keep other daemons out of it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("a")
    except OSError as error:
        raise TicklaneError(f"data: {folder} cannot be used: {error.strerror}") from None
    with lock:
        # A command that is only looking holds the lock for a moment.
        for _ in range(20):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.01)
        else:
            raise TicklaneError(f"Another daemon is already running on {folder}. Stop it, or pass another --data.")
        yield


def is_owned(folder: Path) -> bool:
    """Tell whether a daemon is running on a data folder."""
    with (folder / "lock").open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
