"""The daemon's `[watch]` tables. Each runs in a process of its own, so that reading a file never holds the GIL."""

import asyncio
import logging
import os
import sys
import threading

import msgspec

from ticklane import logs
from ticklane.errors import TicklaneError
from ticklane.settings import Settings, Watch

log = logging.getLogger("ticklane")

_RESTART_S = 5


async def keep_watching(settings: Settings, watch: Watch) -> None:
    while True:
        child = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", __name__, stdin=asyncio.subprocess.PIPE, start_new_session=True
        )
        assert child.stdin
        try:
            child.stdin.write(msgspec.json.encode((msgspec.structs.replace(settings, token=None), watch)) + b"\n")
            log.error("The watcher of %s ended with status %d, and is started again", watch.dir, await child.wait())
        finally:
            child.stdin.close()
        await asyncio.sleep(_RESTART_S)


def _main() -> None:
    def end_with_daemon() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    settings, watch = msgspec.json.decode(sys.stdin.buffer.readline(), type=tuple[Settings, Watch])
    threading.Thread(target=end_with_daemon, daemon=True).start()
    logs.start()
    from ticklane import watching

    try:
        watching.run(settings, watch, daemon_only=True)
    except TicklaneError as error:
        sys.exit(f"watch: {error}")


if __name__ == "__main__":
    _main()
