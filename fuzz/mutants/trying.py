"""Runs the collected tests in forks: once to see what each covers, and then on mutants."""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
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
        self._data_file = scratch / "coverage"
        self._coverage = coverage.Coverage(self._data_file, source=list(map(str, folders)))
        self._coverage.set_option("run:core", "ctrace")
        self.seconds: dict[int, tuple[float, float]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._has_failed |= report.failed

    def measure(self) -> None:
        """Run every test without a mutant, and note its time and the lines that it runs."""

        def run_all(pipe: Connection) -> None:
            seconds = {}
            with self._coverage.collect():
                for test in range(len(self.items)):
                    self._coverage.switch_context(str(test))
                    cpu, clock = time.process_time(), time.monotonic()
                    if self._passes(test, test + 1):
                        seconds[test] = time.process_time() - cpu, time.monotonic() - clock
            self._coverage.save()
            pipe.send(seconds)

        with _forked(run_all) as pipe:
            self.seconds = pipe.recv()

    def tests_of(self, mutant: Mutant) -> list[int]:
        """Return the tests that reach a mutant: those of its own package first, by their speed."""
        data = coverage.CoverageData(self._data_file)
        data.read()
        by_line = data.contexts_by_lineno(str(mutant.path.resolve()))
        tests = {int(test) for line in mutant.lines for test in by_line.get(line, ()) if test}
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
            for test, following in zip(tests, [*tests[1:], len(self.items)], strict=False):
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

    def _passes(self, test: int, following: int) -> bool:
        """The fixtures that the following test shares are kept for it."""
        self._has_failed, item = False, self.items[test]
        after = self.items[following] if following < len(self.items) else None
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
