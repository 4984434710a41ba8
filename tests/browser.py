"""The machine's own Chromium, driven by Playwright."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=30_000)
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def new_page(**options):
    path = shutil.which("chromium")
    assert path, "the page's tests need Chromium: apt-get install chromium"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=_FLAGS) as chromium:
        yield chromium.new_page(**{"viewport": {"width": 1280, "height": 800}} | options)


def count_pixels(page, test):
    """Count the pixels of the chart's pane for which a JavaScript condition on r, g and b holds."""
    return page.evaluate(
        f"""() => {{
            const canvas = document.querySelector(".plot canvas");
            const {{ data }} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
            let count = 0;
            for (let i = 0; i < data.length; i += 4) {{
                const [r, g, b] = data.subarray(i, i + 3);
                count += {test};
            }}
            return count;
        }}"""
    )
