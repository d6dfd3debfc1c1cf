"""How many random mutants of the rules, the observer and the client's session the tests catch.

It prints each mutant that they miss, and exits with 0 only if they catch 90%. Run it from the
project's folder, on Linux, after `pip install mutmut`.
"""

import argparse
import gc
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from mutmut.configuration import config

from fuzz.mutants.making import Mutant, sample
from fuzz.mutants.trying import Suite

# The tests that concern that code, under tests/. Others may catch more, which is not counted.
TESTS = [
    *("rules", "observer", "client/session", "client/test_*.py"),
    *("capture/dialects", "capture/frontends", "cli/test_requests.py"),
]
TARGET = 0.9
# The workers inherit it from the process that they are forks of.
_suite: Suite


class Trial:
    """A plugin that takes over once pytest has collected the tests."""

    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._scratch = arguments, scratch
        self.share = 0.0

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        global _suite
        if session.testsfailed:
            return True
        arguments = self._arguments
        folders = list(map(Path, arguments.folders))
        _suite = Suite(session.items, folders, self._scratch)
        session.config.pluginmanager.register(_suite)
        # Otherwise each fork's garbage collections would go through, and so copy, all of memory.
        gc.collect()
        gc.freeze()
        with _suite.measuring(arguments.jobs):
            mutants, possible = sample(folders, arguments.count, arguments.seed)
        print(
            f"{len(_suite.seconds):,} of {len(session.items):,} tests pass without a mutant",
            flush=True,
        )
        tried: Counter[str] = Counter()
        caught: Counter[str] = Counter()
        with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
            misses = pool.map(_why_missed, mutants, [arguments.seconds] * len(mutants))
            for mutant, why in zip(mutants, misses, strict=True):
                part = mutant.path.parts[1]
                tried[part] += 1
                caught[part] += why is None
                if why is not None:
                    place = f"{mutant.path}:{mutant.lines.start} {'.'.join(mutant.names)}"
                    print(f"\n{place}: {why}\n{mutant.change}", flush=True)
        self.share = caught.total() / tried.total()
        print(f"\nSeed {arguments.seed} drew {tried.total()} of {possible:,} mutants.")
        print(", ".join(f"{part}: {caught[part]} of {count}" for part, count in tried.items()))
        print(f"The tests catch {caught.total()}, which is {self.share:.1%}.")
        return True


def _why_missed(mutant: Mutant, cpu_seconds: float) -> str | None:
    tests = _suite.tests_of(mutant)
    if not tests:
        return "no test reaches it"
    is_caught = _suite.catcher(mutant, tests, cpu_seconds) is not None
    return None if is_caught else f"missed by the tests that reach it ({len(tests):,})"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m fuzz.mutants", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1)
    add("--count", type=int, default=300, help="how many mutants to draw")
    add("--seconds", type=float, default=5, help="CPU time after which a mutant counts as missed")
    add("--jobs", type=int, default=os.cpu_count(), help="how many mutants to try at once")
    add("--folders", nargs="+", default=config().source_paths, help="what to mutate")
    usual = [str(path) for pattern in TESTS for path in sorted(Path("tests").glob(pattern))]
    add("--tests", nargs="+", default=usual, help="what to run")
    arguments = parser.parse_args()
    # That a property fails is enough. The tests' own profile inherits this.
    settings.register_profile("unshrunk", phases=[Phase.explicit, Phase.generate])
    settings.load_profile("unshrunk")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PYTEST_DEBUG_TEMPROOT"] = scratch
        trial = Trial(arguments, Path(scratch))
        options = ["-qq", "--tb=line", "--assert=plain", "--capture=sys", "-p", "no:cacheprovider"]
        pytest.main([*options, *arguments.tests], plugins=[trial])
    return trial.share < TARGET


if __name__ == "__main__":
    sys.exit(main())
