"""Private nats-server and PostgreSQL processes, on loopback."""

import contextlib
import fcntl
import logging
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from ticklane import programs
from ticklane.errors import TicklaneError
from ticklane.files import has_daemon, holding_store, write_private

log = logging.getLogger("ticklane")

NATS_PORT = 4222
_START_S = 120
_STOP_S = 60


def free_port(wanted: int = 0) -> int:
    """Give the wanted port if it is free, and else another."""
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", wanted)) as listener:
        return int(listener.getsockname()[1])
    return free_port()


def _remembered(path: Path, make: Callable[[], object]) -> str:
    if not path.exists():
        write_private(path, str(make()).encode())
    return path.read_text().strip()


class Server:
    """One server process. It inherits a lock on its pid file, which shows for how long it outlives a killed daemon."""

    url: str
    _stop_signal = signal.SIGINT

    def __init__(self, folder: Path, name: str) -> None:
        self.name = name
        self.folder = folder
        self.process: subprocess.Popen[bytes] | None = None
        self.log_path = folder / f"{name}.log"
        folder.mkdir(parents=True, exist_ok=True)

    def start(self) -> None:
        with (self.folder / f"{self.name}.pid").open("a+") as pid_file, self.log_path.open("ab") as output:
            self._stop_leftover(pid_file)
            self.process = self._spawn(pid_file.fileno(), stdout=output, stderr=output, start_new_session=True)
            pid_file.truncate(0)
            pid_file.write(str(self.process.pid))
        deadline = time.monotonic() + _START_S
        while not self._is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                ending = " ".join(self.log_path.read_text(errors="replace").splitlines()[-4:])
                raise TicklaneError(f"The private {self.name} did not start. {self.log_path} ends: {ending}")
            time.sleep(0.02)

    def revive(self) -> None:
        if self.process is None or self.process.poll() is not None:
            log.error("The private %s has died and is being started again; see %s", self.name, self.log_path)
            self.start()

    def stop(self) -> None:
        if process := self.process:
            self.process = None
            process.send_signal(self._stop_signal)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_S)
            process.kill()
            process.wait()

    def _stop_leftover(self, pid_file: IO[str]) -> None:
        for attempt in range(_STOP_S * 20):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(pid_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            if not attempt:
                pid_file.seek(0)
                with contextlib.suppress(ProcessLookupError, ValueError):
                    os.kill(int(pid_file.read()), self._stop_signal)
            time.sleep(0.05)
        raise TicklaneError(f"An earlier private {self.name} is still running in {self.folder}. Stop it first.")

    def _spawn(self, inherited: int, **options: Any) -> subprocess.Popen[bytes]:
        raise NotImplementedError

    def _is_ready(self) -> bool:
        raise NotImplementedError


class Nats(Server):
    """The port is kept from run to run, since producers depend on it."""

    def __init__(self, folder: Path, cache: Path, *, port: int = NATS_PORT, config: str = "max_pending: 512MB") -> None:
        super().__init__(folder, "nats-server")
        self._program = programs.nats_server(cache)
        self.port = int(_remembered(folder / "nats-server.port", lambda: free_port(port)))
        self.url = f"nats://127.0.0.1:{self.port}"
        (folder / "nats-server.conf").write_text(
            f"listen: 127.0.0.1:{self.port}\njetstream {{ store_dir: './' }}\n{config}\n"
        )

    def _spawn(self, inherited: int, **options: Any) -> subprocess.Popen[bytes]:
        if free_port(self.port) != self.port:
            path = self.folder / "nats-server.port"
            raise TicklaneError(
                f"Port {self.port} of the private broker is in use. Free it, or write another in {path}."
            )
        return subprocess.Popen(
            [self._program, "-c", "nats-server.conf"], cwd=self.folder, pass_fds=[inherited], **options
        )

    def _is_ready(self) -> bool:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1) as link:
            return link.recv(4) == b"INFO"
        return False


class Postgres(Server):
    """As root it runs under another account, which reaches its folder through an open descriptor.

    That works wherever the folder is, with no need to open the folders above it.
    """

    def __init__(self, folder: Path, cache: Path, *, timescale: bool = True) -> None:
        super().__init__(folder, "postgres")
        self.data = folder / "postgres"
        major = int((self.data / "PG_VERSION").read_text()) if (self.data / "PG_VERSION").exists() else None
        if major:
            timescale = "timescaledb" in (self.data / "postgresql.conf").read_text()
        self.programs = programs.postgres_folder(cache, major, timescale=timescale)
        self.port = 0
        self._password = _remembered(folder / "postgres.password", lambda: secrets.token_urlsafe(24))
        if not major:
            self._create(timescale=timescale and programs.has_timescale(self.programs))

    def run(self, program: str, *arguments: str, data: Path, inherited: int | None = None, **options: Any) -> Any:
        """Start one of PostgreSQL's programs on a data folder, as the folder's owner."""
        descriptor, owner = os.open(data, os.O_RDONLY), data.stat()
        if as_root := os.geteuid() == 0:
            options |= {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []}
        command = [self.programs / program, "-D", f"/proc/self/fd/{descriptor}" if as_root else data, *arguments]
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("PG", "TICKLANE"))}
        try:
            descriptors = [descriptor, *([inherited] if inherited else [])]
            return subprocess.Popen(
                command, cwd="/", env=environment | {"LC_ALL": "C"}, pass_fds=descriptors, **options
            )
        except PermissionError:
            raise TicklaneError(
                f"PostgreSQL's account may not run {self.programs}. Set `cache` to an open folder."
            ) from None
        finally:
            os.close(descriptor)

    def make_folder(self, path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(mode=0o700)
        if os.geteuid() == 0:
            account = pwd.getpwnam(
                "postgres" if "postgres" in {entry.pw_name for entry in pwd.getpwall()} else "nobody"
            )
            os.chown(path, account.pw_uid, account.pw_gid)

    def _create(self, *, timescale: bool) -> None:
        """Make the database beside its place and then move it there, so that an interrupted attempt leaves nothing."""
        self.make_folder(new := self.folder / "postgres.new")
        reader, writer = os.pipe()
        if os.geteuid() == 0:
            os.fchown(reader, new.stat().st_uid, -1)
        os.write(writer, self._password.encode())
        os.close(writer)
        arguments = ["-U", "ticklane", "-A", "scram-sha-256", f"--pwfile=/dev/fd/{reader}", "-E", "UTF8", "--no-locale"]
        initdb = self.run(
            "initdb", *arguments, data=new, inherited=reader, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        os.close(reader)
        output = initdb.communicate()[0].decode(errors="replace")
        if initdb.returncode:
            raise TicklaneError(f"The private database could not be made: {output.strip()[-800:]}")
        memory_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        with (new / "postgresql.conf").open("a") as config:
            config.write(
                f"listen_addresses = '127.0.0.1'\nunix_socket_directories = ''\ntimezone = 'UTC'\njit = off\n"
                f"shared_buffers = {min(memory_mb // 8, 2048)}MB\nmax_wal_size = 4GB\n"
                "max_locks_per_transaction = 1024\n"
                + "shared_preload_libraries = 'timescaledb'\ntimescaledb.telemetry_level = off\n"
                * timescale
            )
        new.rename(self.data)

    def _spawn(self, inherited: int, **options: Any) -> subprocess.Popen[bytes]:
        # The lock shows that no server is left, whatever process has the old pid now.
        (self.data / "postmaster.pid").unlink(missing_ok=True)
        if not self.port:
            self.port = free_port(int(_remembered(self.folder / "postgres.port", free_port)))
            self.url = f"postgresql://ticklane:{self._password}@127.0.0.1:{self.port}/postgres"
        process: subprocess.Popen[bytes] = self.run(
            "postgres", "-p", str(self.port), data=self.data, inherited=inherited, **options
        )
        return process

    def _is_ready(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return (self.data / "postmaster.pid").read_text().split()[-1:] in (["ready"], ["standby"])
        return False


@contextlib.contextmanager
def private_store(folder: Path, cache: Path) -> Iterator[str | None]:
    """Run a data folder's database for a command, and give its URL. None means that someone else has it."""
    with holding_store(folder, wait_s=0) as is_held:
        if not is_held or has_daemon(folder):
            yield None
            return
        server = Postgres(folder / "store", cache)
        try:
            server.start()
            yield server.url
        finally:
            server.stop()
