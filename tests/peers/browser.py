"""Opens the page in the machine's Chromium. To remake the README's picture:

python -m tests.peers.browser
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.cli.running import run
from tests.support import CAPTURES, ROOT

LAPTOP = {"width": 1280, "height": 720}


@contextlib.contextmanager
def chromium():
    path = shutil.which("chromium")
    assert path, "the page's tests need chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=path, args=["--disable-gpu", "--disable-lcd-text"]
        )


def page_of(capture, folder):
    path = Path(folder) / "page.html"
    result = run("inspect", "--html", path, capture)
    assert result.status in (0, 1), result.err
    return path.as_uri()


if __name__ == "__main__":
    with chromium() as browser, tempfile.TemporaryDirectory() as scratch:
        page = browser.new_page(viewport=LAPTOP)
        page.goto(page_of(CAPTURES / "stock_engine.pcap", scratch))
        table = page.locator("table").bounding_box()
        area = {
            "x": 0,
            "y": 0,
            "width": LAPTOP["width"],
            "height": table["y"] + table["height"] + 14,
        }
        page.screenshot(path=ROOT / "docs/page.png", full_page=True, clip=area)
