"""The manual's examples, run as they are written."""

import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import click
import pytest

from tests.rig import ENVIRONMENT, ROOT, TICKLANE
from tests.support import Reader
from ticklane import cli, settings

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
# These install, or need servers that other tests bring. Their options are still checked.
NOT_RUN = re.compile(r"^(make|pip|python3|ticklane (run|feed|store|shard move))\b.*", re.MULTILINE)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run(running, *command):
    found = {"TICKLANE_NATS": running.nats, "TICKLANE_STORE": running.store, "TICKLANE_DATA": str(running.data)}
    found["PATH"] = f"{Path(TICKLANE).parent}:{ENVIRONMENT['PATH']}"
    done = subprocess.run(
        command, cwd=running.folder, env=ENVIRONMENT | found, input="y\n", capture_output=True, text=True
    )
    assert not done.returncode, done.stderr
    return done.stdout


def follow(running, page):
    return run(running, "bash", "-exc", NOT_RUN.sub("", "".join(blocks(page, "sh"))))


def test_the_python_examples_run_from_a_folder_with_clashing_names(daemon):
    running = daemon()
    for name in ("store", "live", "feeds"):
        (running.folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    for page in ("docs/feeding.md", "docs/reading.md"):
        [example] = blocks(page, "python")
        output = run(running, sys.executable, "-c", example)
        assert running.settle(5) == {"stored": 5}
    assert output.startswith("2 ")


def test_a_new_user_can_follow_the_first_pages(daemon):
    running = daemon()
    output = follow(running, "docs/getting-started.md")
    assert ",468.1,468.45,468.1,468.45,250" in output, output
    (running.folder / "trades.csv").write_text("time,symbol,price\n2027-01-04T15:00:00Z,IBM,1\n")
    assert "470.25" in follow(running, "README.md")
    assert running.settle(7) == {"stored": 7}


def test_the_commands_of_the_other_pages_run(daemon):
    running = daemon()
    (running.folder / "trades.csv").write_text("time,symbol,price\n2027-01-04 09:15:00,INFY,1\n")
    (running.folder / "symbols.csv").write_text("symbol,target\nXDG/USD,DOGE-USD\n")
    (running.folder / "dumps").mkdir()
    (running.folder / "dumps/monday").write_text("2027-01-04 09:15:00,1.08,1.09,0\n")
    with zipfile.ZipFile(running.folder / "BTCUSDT-trades-2027-01.zip", "w") as archive:
        archive.writestr("BTCUSDT-trades-2027-01.csv", "1,97012.5,0.25,24253,1799057702500,True,True\n")
    pages = ("files", "reading", "feeds", "scaling", "access")
    assert {page for page in PAGES if blocks(page, "sh")} == {"README.md", "docs/getting-started.md"} | {
        f"docs/{page}.md" for page in pages
    }
    assert "DOGE-USD" in "".join(follow(running, f"docs/{page}.md") for page in pages)
    assert running.sql("select source, symbol from ticklane.ticks") == [("ebs", "EUR/USD")]
    assert (running.folder / "ticks.parquet").exists()


@pytest.mark.parametrize("page", PAGES)
def test_each_command_setting_and_link_that_a_page_names_exists(page):
    text = (ROOT / page).read_text()
    for line in re.findall(r"(?:^|`)ticklane ([a-z][^`\n]*)", "".join(blocks(page, "sh")), re.MULTILINE) + re.findall(
        r"`ticklane ([a-z][^`\n]*)`", text
    ):
        command, words = cli.main, shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0) if words[:1] and words[0] in command.commands else "list"]
        options = {name for parameter in command.params for name in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options, line
    for example in blocks(page, "toml"):
        settings.parse(example).policy()
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", text):
        linked = (ROOT / page).parent / target if target else ROOT / page
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_example_messages_are_read():
    [tick], [mapped, _, *_] = blocks("docs/feeding.md", "json"), blocks("docs/feeds.md", "toml")
    assert Reader()(tick.encode())[0][0]["price"] == 97012.5
    message = mapped.splitlines()[0].removeprefix("# ").encode()
    [found], _ = Reader(config=mapped)(message, subject="ticks.acme")
    assert (found["symbol"], found["price"], found["side"]) == ("ACME", 101.25, "buy")


def test_the_settings_page_shows_the_real_defaults():
    [example] = blocks("docs/settings.md", "toml")
    assert settings.parse(example).classes["default"] == settings.ClassSettings()
    page = (ROOT / "docs/settings.md").read_text()
    assert not [key for key in settings.Settings.__struct_encode_fields__[:-2] if f"`{key}`" not in page]
