"""Fuzz the parsers under AddressSanitizer and UBSan. It needs Linux, clang, Cython and atheris."""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz import harness
from fuzz.targets import TARGETS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=int, default=60, help="for each target (default: 60)")
    length.add_argument("--inputs", type=int, help="stop each target after this many instead")
    parser.add_argument("--seed", type=int, default=0, help="default: a random one")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--folder", type=Path, default=harness.ROOT / "build/fuzz")
    arguments = parser.parse_args()
    if not set(arguments.targets) <= set(TARGETS):
        parser.error(f"the targets are {', '.join(TARGETS)}")
    folder = arguments.folder.resolve()
    harness.copy_sources(folder)
    harness.build(folder)
    end = (
        f"-runs={arguments.inputs}" if arguments.inputs else f"-max_total_time={arguments.seconds}"
    )

    def fuzz(target: str) -> bool:
        result = harness.run(folder, target, [end, f"-seed={arguments.seed}"])
        print(result if result.passed else f"{result.log[-4000:]}\n{result}", flush=True)
        return result.passed

    with ThreadPoolExecutor(arguments.jobs) as pool:
        return 0 if all(list(pool.map(fuzz, arguments.targets or TARGETS))) else 1


if __name__ == "__main__":
    sys.exit(main())
