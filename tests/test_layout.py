"""Which package may import which."""

import ast
import subprocess
import sys

import pytest

from tests.rig import ROOT

PACKAGES = {"ticklane", "feeds", "live", "store", "lanes"}
INPUT_AND_OUTPUT = {"aiohttp", "asyncio", "nats", "psycopg", "socket", "subprocess"}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", sorted(PACKAGES - {"ticklane"}))
def test_imports_point_one_way(package):
    barred = PACKAGES - {package, "lanes"} | (INPUT_AND_OUTPUT if package == "lanes" else set())
    paths = sorted((ROOT / package).rglob("*.py"))
    assert paths
    assert not [(path, name) for path in paths for name in imported(path) if name in barred]


def test_the_command_line_starts_without_the_heavy_libraries():
    script = "import sys, ticklane.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"aiohttp", "nats", "numba", "numpy", "psycopg", "pyarrow"}.intersection(loaded)
