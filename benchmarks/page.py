"""The size of `ts-wire inspect --html`'s page, the memory that it takes, and its time to open.

    python -m benchmarks.page                    15,000 requests, then 150,000, which make 1 GB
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


def seconds_to_open(path: Path) -> tuple[float, float]:
    """Return the time on the clock and the tab's CPU time: the best of three new tabs."""
    tries = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(3):
            with browser.new_page() as page:
                session = page.context.new_cdp_session(page)
                session.send("Performance.enable")
                page.goto(path.as_uri())
                seconds = page.evaluate(_AFTER_A_FRAME) / 1000
                metrics = session.send("Performance.getMetrics")["metrics"]
                if not page.locator("#lanes path").count():
                    raise SystemExit("the page drew nothing")
            tries.append((seconds, next(m["value"] for m in metrics if m["name"] == "ProcessTime")))
    return min(tries)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--requests", type=int, nargs="+", default=[15_000, 150_000])
    arguments = parser.parse_args()
    print(
        "| Requests | Capture, MB | CPU seconds | Peak memory, MB | Page, MB | Opens in, s (CPU) |"
    )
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
            opening, opening_cpu = seconds_to_open(page)
            capture_size, page_size = (path.stat().st_size / 1e6 for path in (capture, page))
            print(
                f"| {requests:,} | {capture_size:,.0f} | {seconds:.0f} | {peak:.0f} "
                f"| {page_size:.1f} | {opening:.2f} ({opening_cpu:.2f}) |",
                flush=True,
            )


if __name__ == "__main__":
    main()
