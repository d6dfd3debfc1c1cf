"""The size of `ts-wire inspect --html`'s page, the memory that it takes, and its time to open.

    python -m benchmarks.page                    150,000 requests, then as many as make 1 GB
    python -m benchmarks.page --requests 5000    a quick run

Opening is from the start of Chromium's navigation to the first frame after the page has drawn.
It needs `pip install playwright` and a `chromium` on the PATH.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.captures import measure
from benchmarks.fleet import Fleet
from ts_wire.capture import RecordingWriter

_AFTER_A_FRAME = """new Promise((resolve) =>
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now()))))"""


def seconds_to_open(path: Path) -> float:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(path.as_uri())
        milliseconds = page.evaluate(_AFTER_A_FRAME)
        if not page.locator("#lanes path").count():
            raise SystemExit("the page drew nothing")
    return float(milliseconds) / 1000


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--requests", type=int, nargs="+", default=[150_000, 450_000])
    arguments = parser.parse_args()
    print("| Requests | Capture, MB | CPU seconds | Peak memory, MB | Page, MB | Opens in, s |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        capture, page = Path(folder) / "fleet.tswire", Path(folder) / "fleet.html"
        for requests in arguments.requests:
            with RecordingWriter(capture) as writer:
                for message in Fleet(requests):
                    writer.write(message)
            command = [
                sys.executable,
                "-m",
                "ts_wire",
                "inspect",
                "--html",
                str(page),
                str(capture),
            ]
            seconds, peak, output = measure(command)
            if f'"request_count":{requests},' not in page.read_text("utf-8"):
                raise SystemExit(f"the page does not count {requests:,} requests:\n{output}")
            capture_size, page_size = (path.stat().st_size / 1e6 for path in (capture, page))
            print(
                f"| {requests:,} | {capture_size:,.0f} | {seconds:.0f} | {peak:.0f} "
                f"| {page_size:.1f} | {seconds_to_open(page):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
