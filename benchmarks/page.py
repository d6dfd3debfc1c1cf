"""The size of `ts-wire inspect --html`'s page, the memory that it takes, and its time to open.

    python -m benchmarks.page                    15,000 requests, then 150,000, which make 1 GB
    python -m benchmarks.page --requests 5000    a quick run

Opening is from the start of the browser's navigation to the first frame after the page has drawn.
It needs what `benchmarks/browsers.py` names.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.browsers import opened
from benchmarks.captures import measure
from benchmarks.fleet import Fleet
from ts_wire.capture import RecordingWriter

_AFTER_A_FRAME = """const resolve = arguments[0];
    const isDrawn = () => document.querySelector("#lanes path") != null;
    requestAnimationFrame(() => setTimeout(() => resolve(isDrawn() ? performance.now() : null)))"""


def seconds_to_open(path: Path, browser: str) -> float:
    """Return the best of three tries."""
    tries: list[float] = []
    with opened(browser) as driver:
        for _ in range(3):
            driver.get("about:blank")
            driver.get(path.as_uri())
            milliseconds = driver.execute_async_script(_AFTER_A_FRAME)
            if milliseconds is None:
                raise SystemExit("the page drew nothing")
            tries.append(milliseconds / 1000)
    return min(tries)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--requests", type=int, nargs="+", default=[15_000, 150_000])
    arguments = parser.parse_args()
    print("| Requests | Capture, MB | CPU, s | Memory, MB | Page, MB | Chromium, s | Firefox, s |")
    print("|---|---|---|---|---|---|---|")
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
            chromium, firefox = (seconds_to_open(page, each) for each in ("chromium", "firefox"))
            capture_size, page_size = (path.stat().st_size / 1e6 for path in (capture, page))
            print(
                f"| {requests:,} | {capture_size:,.0f} | {seconds:.0f} | {peak:.0f} "
                f"| {page_size:.1f} | {chromium:.2f} | {firefox:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
