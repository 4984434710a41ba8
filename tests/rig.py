"""Real servers and daemons on loopback, for the tests and the benchmarks."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import orjson
import psycopg

from store import clickhouse_table
from ticklane import settings
from ticklane.servers import Nats, Postgres, free_port

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT.parent / "shared/samples"
CACHE = settings.load().cache_folder
TICKLANE = str(Path(sys.executable).with_name("ticklane"))
TICKS_STORES = {}
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith("TICKLANE_") or k == "TICKLANE_CACHE"}


def wait_for(condition, seconds=30, pause=0.02):
    """Give the first true result. Servers that are not up yet count as a false one."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := condition():
                return result
        except (OSError, psycopg.OperationalError) as error:
            result = error
        assert time.monotonic() < deadline, f"still {result!r} after {seconds} s"
        time.sleep(pause)


def start_nats(folder, config=""):
    server = Nats(folder, CACHE, port=0, config=config)
    server.start()
    return server


def start_postgres(folder, *, timescale=True, config=""):
    server = Postgres(folder, CACHE, timescale=timescale)
    with (server.data / "postgresql.conf").open("a") as file:
        file.write(config + "\n")
    server.start()
    return server


def kill(server):
    """Kill a server and all its children, as a power cut would."""
    pid = server.process.pid
    os.kill(pid, signal.SIGSTOP)
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(child), signal.SIGKILL)
    server.process.kill()
    server.process.wait()


def start_clickhouse(folder, stack):
    command = [sys.executable, "-m", "tests.clickhouse", folder, str(port := free_port())]
    stack.callback(stack.enter_context(subprocess.Popen(command, cwd=ROOT)).kill)
    wait_for(lambda: socket.create_connection(("127.0.0.1", port)).close() or True)
    return f"clickhouse://127.0.0.1:{port}"


def keep_ticks_in(clickhouse, url):
    TICKS_STORES[name] = f"{clickhouse}/{(name := url.rpartition('/')[2])}"
    return url


def ticks_store(url):
    """Give the ClickHouse database that a test keeps this database's ticks in, if any."""
    return TICKS_STORES.get((url or "").rpartition("/")[2])


def sql(url, query, parameters=None):
    """A query of the view of ticks goes to the store that has them."""
    if ticks_store(url) and "ticklane.ticks" in query:
        address = clickhouse_table.parse(ticks_store(url))
        client, query = clickhouse_table.Client(address), query.replace("ticklane.ticks", f"{address.database}.ticks")
        return list(zip(*(column.to_pylist() for column in client.query(query, parameters).columns), strict=True))
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query, parameters)
        return cursor.fetchall() if cursor.description is not None else None


def new_database(server):
    name = f"t{secrets.token_hex(4)}"
    sql(server.url, f"create database {name}")
    return f"{server.url.rpartition('/')[0]}/{name}"


def pub(subject, payload, format=None):
    payload = payload if isinstance(payload, bytes) else orjson.dumps(payload)
    if format:
        head = f"NATS/1.0\r\nTicklane-Format: {format}\r\n\r\n".encode()
        return b"HPUB %s %d %d\r\n%s\r\n" % (subject.encode(), len(head), len(head + payload), head + payload)
    return b"PUB %s %d\r\n%s\r\n" % (subject if isinstance(subject, bytes) else subject.encode(), len(payload), payload)


class Wire:
    """A bare NATS client, which shares no code with the product."""

    def __init__(self, url):
        self._socket = socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(url).port), 60)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file = self._socket.makefile("rb")
        self._file.readline()
        self._socket.sendall(b'CONNECT {"verbose":false,"headers":true}\r\n')
        self._messages = []

    def send(self, frames):
        """Write frames, and return once the broker has read them."""
        self._socket.sendall(frames)
        self._socket.sendall(b"PING\r\n")
        while not (line := self._file.readline()).startswith(b"PONG"):
            if not line or line.startswith(b"-ERR"):
                raise ConnectionError(line)
            if line.startswith(b"PING"):
                self._socket.sendall(b"PONG\r\n")
            if line.startswith(b"MSG"):
                words = line.split()
                self._messages.append((words[1].decode(), self._file.read(int(words[-1]) + 2)[:-2]))

    def publish(self, *payloads, subject="ticks.x", format=None):
        self.send(b"".join(pub(subject, payload, format) for payload in payloads))

    def subscribe(self, subject):
        self.send(b"SUB %s %d\r\n" % (subject.encode(), secrets.randbits(30)))

    def received(self):
        """Give the subject and JSON of every message so far."""
        self.send(b"")
        return [(subject, json.loads(payload)) for subject, payload in self._messages]

    def request(self, subject, payload):
        inbox, payload = (
            f"_INBOX.{secrets.token_hex(4)}",
            payload if isinstance(payload, bytes) else orjson.dumps(payload),
        )
        self.subscribe(inbox)
        self.send(b"PUB %s %s %d\r\n%s\r\n" % (subject.encode(), inbox.encode(), len(payload), payload))
        return wait_for(lambda: self.send(b"") or [body for to, body in self._messages if to == inbox], pause=1e-4)[0]

    def close(self):
        self._file.close()
        self._socket.close()


class Daemon:
    """`ticklane run` as a child process."""

    def __init__(self, folder, *, nats=None, store=None, config="", program=TICKLANE, **options):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.data, self.nats, self.store = folder, folder / "data", nats, store
        self.address = f"127.0.0.1:{free_port()}"
        self.process = None
        self._program = program
        chosen = {"nats": nats, "store": store, "http": self.address, "data": self.data}
        chosen |= {"ticks-store": ticks_store(store)} | options
        self.options = [f"--{key}={value}" for key, value in chosen.items() if value]
        self.configure(config)

    def configure(self, config):
        (self.folder / "ticklane.toml").write_text(config)

    def start(self, *, wait=True):
        with (self.folder / "log").open("ab") as log:
            command = [self._program, "run", *self.options]
            self.process = subprocess.Popen(command, cwd=self.folder, env=ENVIRONMENT, stdout=log, stderr=log)
        if wait:
            wait_for(lambda: self.process.poll() is not None or self.is_healthy(), 200)
            assert self.process.poll() is None, self.log
        return self

    def stop(self):
        self.process.terminate()
        return self.process.wait(100)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def command(self, *arguments, check=True, **options):
        command = [self._program, *arguments, *self.options]
        result = subprocess.run(command, cwd=self.folder, env=ENVIRONMENT, capture_output=True, text=True, **options)
        assert not check or not result.returncode, result.stderr
        return result

    def spawn(self, *arguments, **options):
        """Start a command beside it."""
        return subprocess.Popen([self._program, *arguments, *self.options], cwd=self.folder, env=ENVIRONMENT, **options)

    def fetch(self, path, headers=None, **options):
        """Give the status and body of a request."""
        request = urllib.request.Request(f"http://{self.address}{path}", headers=headers or {}, **options)
        try:
            with urllib.request.urlopen(request, timeout=60) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read()

    def get(self, name, **parameters):
        query = urllib.parse.urlencode({key.rstrip("_"): value for key, value in parameters.items()})
        return json.loads(self.fetch(f"/api/{name}?{query}")[1])

    def is_healthy(self):
        return self.fetch("/healthz")[0] == 200

    def counts(self):
        counts = self.get("status")["ticks"]
        assert 2 * counts["received"] == sum(counts.values())
        return counts

    def settle(self, received, seconds=60):
        """Wait until so many ticks have a fate, and give the counts that are not zero."""
        wait_for(lambda: (counts := self.counts())["received"] >= received and not counts["pending"], seconds)
        return {fate: count for fate, count in self.counts().items() if count and fate != "received"}

    def sql(self, query, parameters=None):
        return sql(self.store, query, parameters)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def memory_mb(self):
        return int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20

    @property
    def peak_memory_mb(self):
        return int(Path(f"/proc/{self.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) >> 10

    @property
    def cpu_s(self):
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
