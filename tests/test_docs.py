import re
import subprocess
import sys

from tests.rig import ENVIRONMENT, ROOT
from ticklane import settings


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_python_examples_run_from_a_folder_with_clashing_names(daemon, broker):
    running = daemon()
    for name in ("store", "live", "feeds"):
        (running.folder / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    environment = ENVIRONMENT | {"TICKLANE_NATS": broker.url, "TICKLANE_DATA": str(running.data)}
    for page in ("docs/feeding.md", "docs/reading.md"):
        [example] = blocks(page, "python")
        output = subprocess.check_output(
            [sys.executable, "-c", example], cwd=running.folder, env=environment, text=True
        )
        assert running.settle(5) == {"stored": 5}
    assert output.startswith("2 ")


def test_the_settings_page_shows_the_real_defaults():
    [example] = blocks("docs/settings.md", "toml")
    assert settings.parse(example).classes["default"] == settings.ClassSettings()
    page = (ROOT / "docs/settings.md").read_text()
    assert not [key for key in settings.Settings.__struct_encode_fields__[:-2] if f"`{key}`" not in page]
