"""Runs the collected tests in forks: once to see what each covers, and then on mutants."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from multiprocessing.connection import Connection
from pathlib import Path

import coverage
import pytest

from fuzz.mutants.making import Mutant

_FORKING = multiprocessing.get_context("fork")
# A test hangs if it takes this many times as long as it did at first, and this many seconds more.
_SLOWER, _SPARE_SECONDS = 3, 5


class Suite:
    """The collected tests, each known by its position.

    Attributes:
        seconds: The CPU time and the clock's time of each test that passes without a mutant.
            No other test is run again.
    """

    def __init__(self, items: Sequence[pytest.Item], folders: Sequence[Path], scratch: Path):
        self.items = items
        self._has_failed = False
        self._folders, self._scratch = list(map(str, folders)), scratch
        self._tests_by_line: dict[Path, list[dict[int, list[str]]]] = {}
        self.seconds: dict[int, tuple[float, float]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_failed |= report.failed

    @contextlib.contextmanager
    def measuring(self, jobs: int) -> Iterator[None]:
        """In the background, run every test without a mutant, for its time and its lines."""
        files = {path: n % jobs for n, path in enumerate(dict.fromkeys(i.path for i in self.items))}

        def run_share(job: int, pipe: Connection) -> None:
            tests = [test for test, item in enumerate(self.items) if files[item.path] == job]
            lines = coverage.Coverage(self._scratch / f"{job}.lines", source=self._folders)
            lines.set_option("run:core", "ctrace")
            seconds = {}
            with lines.collect():
                for test, following in zip_longest(tests, tests[1:]):
                    lines.switch_context(str(test))
                    cpu, clock = time.process_time(), time.monotonic()
                    if self._passes(test, following):
                        seconds[test] = time.process_time() - cpu, time.monotonic() - clock
            lines.save()
            pipe.send(seconds)

        with contextlib.ExitStack() as stack:
            shares = (partial(run_share, job) for job in set(files.values()))
            pipes = [stack.enter_context(_forked(share)) for share in shares]
            yield
            for pipe in pipes:
                self.seconds |= pipe.recv()

    def tests_of(self, mutant: Mutant) -> list[int]:
        """Return the tests that reach a mutant: those of its own package first, by their speed."""
        if mutant.path not in self._tests_by_line:
            self._tests_by_line[mutant.path] = shares = []
            for data in map(coverage.CoverageData, self._scratch.glob("*.lines")):
                data.read()
                shares.append(data.contexts_by_lineno(str(mutant.path.resolve())))
        found = (each.get(n, ()) for each in self._tests_by_line[mutant.path] for n in mutant.lines)
        tests = {int(test) for names in found for test in names if test}
        folder = f"tests/{mutant.path.parts[1]}/"
        return sorted(
            tests & self.seconds.keys(),
            key=lambda test: (not self.items[test].nodeid.startswith(folder), self.seconds[test]),
        )

    def catcher(self, mutant: Mutant, tests: list[int], cpu_seconds: float) -> int | None:
        """Return a test that fails with the mutant, and fails again, but passes without it."""
        while (test := self._first_to_fail(mutant, tests, cpu_seconds)) is not None:
            fails_again = self._first_to_fail(mutant, [test], cpu_seconds) is not None
            if fails_again and self._first_to_fail(None, [test], cpu_seconds) is None:
                return test
            tests = tests[tests.index(test) + 1 :]
        return None

    def _first_to_fail(
        self, mutant: Mutant | None, tests: list[int], cpu_seconds: float
    ) -> int | None:
        """A test that hangs or crashes fails too. None are begun once the CPU time is used up."""

        def run(pipe: Connection) -> None:
            if mutant is not None:
                mutant.apply()
            pipe.send(True)
            for test, following in zip_longest(tests, tests[1:]):
                pipe.send(time.process_time() > cpu_seconds)
                pipe.send(self._passes(test, following))

        with _forked(run) as pipe:
            # If the mutant cannot be applied, this raises: that is no catch.
            pipe.recv()
            for test in tests:
                limit = _SLOWER * self.seconds[test][1] + _SPARE_SECONDS
                try:
                    if pipe.recv():
                        break
                    if not (pipe.poll(limit) and pipe.recv()):
                        return test
                except EOFError:
                    return test
        return None

    def _passes(self, test: int, following: int | None) -> bool:
        """The fixtures that the following test shares are kept for it."""
        self._has_failed, item = False, self.items[test]
        after = None if following is None else self.items[following]
        item.ihook.pytest_runtest_protocol(item=item, nextitem=after)
        return not self._has_failed


@contextlib.contextmanager
def _forked(work: Callable[[Connection], None]) -> Iterator[Connection]:
    """Yield what `work` sends from a fork. The fork and whatever it has started end afterwards."""
    reading, writing = _FORKING.Pipe(duplex=False)
    pid = os.fork()
    if pid == 0:
        try:
            os.setpgid(0, 0)
            for stream in 1, 2:
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            work(writing)
        finally:
            os._exit(0)
    writing.close()
    try:
        with reading:
            yield reading
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
