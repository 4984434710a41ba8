"""Finds the server programs on this machine, and unpacks Debian's where they are missing."""

import logging
import platform
import re
import shutil
import subprocess
from pathlib import Path

from ticklane.errors import TicklaneError

log = logging.getLogger("ticklane")

_NATS_MIN = (2, 10)
_POSTGRES_MIN = 14
_INSTALL = {
    "nats-server": (
        "`brew install nats-server`, `micromamba install -c conda-forge nats-server`, or "
        "`docker run -p 127.0.0.1:4222:4222 nats -js` with --nats nats://127.0.0.1:4222"
    ),
    "PostgreSQL": (
        "`brew install postgresql@17`, `micromamba install -c conda-forge postgresql`, or "
        "`docker run -p 127.0.0.1:5432:5432 -e POSTGRES_PASSWORD=… timescale/timescaledb:latest-pg17` with --store"
    ),
}


def _is_supported_debian() -> bool:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return False
    return release["ID"] == "debian" and release.get("VERSION_ID") in ("12", "13")


def _unpacked(cache: Path, missing: str) -> Path:
    root = cache / "debian13"
    if not (root / ".ready").exists():
        if not _is_supported_debian():
            raise TicklaneError(f"{missing} is not installed. Use {_INSTALL[missing]}.")
        log.info("Unpacking Debian 13's PostgreSQL, TimescaleDB and nats-server into %s", root)
        script = Path(__file__).with_name("debian-servers.sh")
        result = subprocess.run(["bash", script, root], capture_output=True, text=True)
        if result.returncode:
            raise TicklaneError(f"Debian's servers could not be unpacked into {root}: {result.stderr.strip()[-800:]}")
    return root


def _version(program: Path) -> tuple[int, ...]:
    output = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"(\d+)(?:\.(\d+))?", output)
    return (int(found[1]), int(found[2] or 0)) if found else (0, 0)


def nats_server(cache: Path) -> Path:
    found = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")
    if found and _version(Path(found)) >= _NATS_MIN:
        return Path(found)
    return _unpacked(cache, "nats-server") / "bin/nats-server"


def has_timescale(folder: Path) -> bool:
    """Tell whether the PostgreSQL in a folder of programs has the extension, in Debian's layout or the usual ones."""
    shares = [folder / f"../../../../share/postgresql/{folder.parent.name}", folder / "../share"]
    shares += folder.glob("../share/postgresql*")
    return any((share / "extension/timescaledb.control").exists() for share in shares)


def postgres_folder(cache: Path, major: int | None = None, *, timescale: bool = True) -> Path:
    """Give the folder of PostgreSQL's programs. Data that exists fixes the `major` version."""
    on_path = [Path(found).resolve() for found in [shutil.which("postgres")] if found]
    installed = [*on_path, *sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"), reverse=True)]

    def fits(program: Path) -> bool:
        return (found := _version(program)[0]) == (major or found) and found >= _POSTGRES_MIN

    folders = sorted((program.parent for program in filter(fits, installed)), key=has_timescale, reverse=True)
    if folders and (has_timescale(folders[0]) or not timescale or not _is_supported_debian()):
        return folders[0]
    if major in (None, 17):
        return _unpacked(cache, "PostgreSQL") / "usr/lib/postgresql/17/bin"
    raise TicklaneError(f"The private database was made by PostgreSQL {major}, which is not installed any more.")
