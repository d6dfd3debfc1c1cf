"""Runs `ts-wire record` on a process that the test has started."""

import contextlib
import os
import signal
import subprocess
import threading
from pathlib import Path

from tests.capture.builders import analyse
from tests.transport.support import PATIENCE, Command, eventually


class Recorder(Command):
    """Attached from the moment that it is made.

    Attributes:
        lines: What it has shown so far.
    """

    def __init__(self, pid, path, *flags):
        super().__init__("record", "--pid", pid, path, *flags)
        self.path, self.lines = path, []
        self._reader = threading.Thread(target=lambda: self.lines.extend(self.stdout))
        self._reader.start()
        said = self.stderr.readline()
        assert "attached to" in said, said

    def see(self, text, times=1):
        eventually(lambda: sum(text in line for line in list(self.lines)) >= times)

    def finish(self):
        """Press Ctrl-C. Return the recording's entries, and its faults, which it showed too."""
        self.send_signal(signal.SIGINT)
        status = self.wait(PATIENCE)
        self._reader.join()
        entries, findings = analyse(self.path)
        faults = [str(finding) for finding in findings if finding.is_fault]
        assert [line.strip() for line in self.lines if line.startswith("fault:")] == faults
        assert status == (1 if faults else 0)
        assert [entry.error for entry in entries] == [None] * len(entries)
        return entries, faults

    def __exit__(self, *error):
        self.kill()
        self._reader.join()
        super().__exit__(*error)


@contextlib.contextmanager
def stopped(*pids):
    """Freeze processes, as a hung engine is."""
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        eventually(lambda: all(status_of(pid, "State").startswith("T") for pid in pids))
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


def status_of(thread, key):
    return Path(f"/proc/{thread}/status").read_text().split(f"\n{key}:")[1].split()[0]


def traced_threads(pid):
    """Return the names of a process's threads that are being traced."""
    names = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):
            if status_of(task.name, "TracerPid") != "0":
                names.append((task / "comm").read_text().strip())
    return names


@contextlib.contextmanager
def process(*words, **options):
    with subprocess.Popen(list(map(str, words)), **options) as running:
        try:
            yield running
        finally:
            running.kill()
