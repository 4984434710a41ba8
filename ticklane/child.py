"""A daemon that a command starts for as long as it runs."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from rich.console import Console

from ticklane import api
from ticklane.errors import TicklaneError

COMMAND = (sys.executable, "-P", "-m", "ticklane")
_PR_SET_PDEATHSIG = 1


def is_ready(endpoint: api.Endpoint) -> bool:
    with contextlib.suppress(TicklaneError):
        return bool(api.get_json(endpoint, "status")["links"]["nats"] == "ok")
    return False


@contextlib.contextmanager
def daemon(
    options: Mapping[str, str | None], endpoint: api.Endpoint, log_path: Path, **secrets: str | None
) -> Iterator[None]:
    """The `secrets` go through the environment, which the process list hides."""
    environment = os.environ | {f"TICKLANE_{key.upper()}": url for key, url in secrets.items() if url}
    command = [*COMMAND, "run", *(f"--{k}={v}" for k, v in options.items() if v)]
    prctl = ctypes.CDLL(None).prctl
    with (
        log_path.open("wb") as log,
        # It ends with us, even if we are killed.
        subprocess.Popen(
            command,
            env=environment,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
        ) as child,
    ):
        try:
            with Console(stderr=True).status("Starting a daemon. The first start also unpacks servers and compiles."):
                while not is_ready(endpoint):
                    if child.poll() is not None:
                        raise TicklaneError(f"The daemon did not start: {log_path.read_text().splitlines()[-1]}")
                    time.sleep(0.1)
            yield
        finally:
            child.terminate()
            # After Ctrl-C, Popen itself would not wait.
            child.wait()
