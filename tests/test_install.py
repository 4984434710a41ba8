"""Private servers, the demo, and installs outside the checkout."""

import contextlib
import os
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import psycopg
import pytest

from tests import rig
from tests.rig import ENVIRONMENT, ROOT, TICKLANE, Daemon, wait_for
from ticklane import TicklaneError, programs
from ticklane.servers import free_port


@contextlib.contextmanager
def private_daemon(folder, **options):
    (folder / "data/nats").mkdir(parents=True)
    (folder / "data/nats/nats-server.port").write_text(str(free_port()))
    running = Daemon(folder, **options)
    try:
        yield running.start()
    finally:
        print(running.log)
        running.stop()


def publish(running, python=sys.executable):
    script = "import ticklane; ticklane.Publisher('demo').send('A', price=1.5)"
    subprocess.run(
        [python, "-c", script], cwd=running.folder, env=ENVIRONMENT | {"TICKLANE_DATA": str(running.data)}, check=True
    )
    running.settle(1)


def pid_of(running, name):
    return int(next(running.data.glob(f"*/{name}.pid")).read_text())


def test_private_servers_keep_their_data_through_a_stop_a_kill_and_their_own_death(tmp_path):
    with private_daemon(tmp_path) as running:
        publish(running)
        password = (running.data / "store/postgres.password").read_text()
        assert "private postgres" in running.log
        assert password not in running.log
        with pytest.raises(psycopg.OperationalError, match="password"):
            psycopg.connect(host="127.0.0.1", port=(running.data / "store/postgres.port").read_text(), user="ticklane")
        assert "already running" in running.command("run", check=False).stderr
        servers = [pid_of(running, name) for name in ("postgres", "nats-server")]
        assert running.stop() == 0
        assert not any(Path(f"/proc/{pid}").exists() for pid in servers)
        running.start().kill()
        os.kill(pid_of(running.start(), "nats-server"), 9)
        wait_for(lambda: "has died" in running.log and running.log.count("Taking ticks") == 4)
        publish(running)
        assert running.command("sql", "select count(*), min(price) from ticks").stdout == "count,min\n2,1.5\n"


def test_the_demo_runs_apart_from_the_users_own_servers(store, broker, wire):
    wire.subscribe(">")
    theirs = {"TICKLANE_STORE": store, "TICKLANE_NATS": broker.url}
    output = subprocess.check_output([TICKLANE, "demo", "--seconds=2"], env=ENVIRONMENT | theirs, text=True)
    assert "synthetic:EUR/USD" in output
    assert "store ok" in output
    assert output.rstrip().splitlines()[-1].startswith("Open http://127.0.0.1:")
    assert (wire.received(), rig.sql(store, "select to_regnamespace('ticklane')")) == ([], [(None,)])


def test_off_debian_a_missing_server_comes_with_the_command_that_installs_it(tmp_path, monkeypatch):
    monkeypatch.setattr(programs.platform, "freedesktop_os_release", lambda: {"ID": "fedora"})
    monkeypatch.setattr(programs.shutil, "which", lambda *_, **__: None)
    with pytest.raises(TicklaneError, match=r"brew install nats-server.*conda-forge.*docker run"):
        programs.nats_server(tmp_path)


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_runs_the_main_job_from_a_folder_with_clashing_names(tmp_path, kind):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    if kind == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    package = next(tmp_path.glob("*.whl")) if kind == "wheel" else f"git+file://{ROOT}"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", package], check=True)
    # The libraries are borrowed. A path in a .pth file does not bring the checkout's own .pth along.
    next(tmp_path.glob("venv/lib/*/site-packages")).joinpath("libraries.pth").write_text(sysconfig.get_path("purelib"))
    (folder := tmp_path / "work").mkdir()
    for name in ("store", "live", "feeds"):
        (folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    with private_daemon(folder, program=tmp_path / "venv/bin/ticklane") as running:
        publish(running, python)
        assert running.command("sql", "select source, symbol, price from ticks").stdout.split() == [
            "source,symbol,price",
            "demo,A,1.5",
        ]
    assert list(tmp_path.glob("venv/lib/*/site-packages/feeds/__pycache__/*.nbi"))


def test_ctrl_c_ends_the_demo_quietly_and_leaves_nothing(tmp_path):
    (folder := tmp_path / "tmp").mkdir()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([TICKLANE, "demo"], env=ENVIRONMENT | {"TMPDIR": str(folder)}, **pipes) as demo:
        assert demo.stdout.readline().startswith("Open ")
        demo.send_signal(signal.SIGINT)
        assert "Traceback" not in demo.stdout.read()
    assert (demo.returncode, list(folder.iterdir())) == (0, [])
