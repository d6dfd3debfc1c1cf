"""The shell command that runs an engine."""

import contextlib
import os
import signal
import subprocess
import sys
import threading

from ts_wire.transport import Addresses

_EXIT_SECONDS = 3.0


class Command:
    """Runs in a process group of its own, so that its children can be ended with it.

    Its output goes to standard error, which keeps standard output for the report.

    Attributes:
        has_said_it: A line of its output has held the `awaited` text.
    """

    def __init__(self, command: str, addresses: Addresses, awaited: str | None) -> None:
        names = ["handshake"] if addresses.handshake else ["input", "output"]
        given = {f"TS_WIRE_{name.upper()}": getattr(addresses, name) for name in names}
        self.has_said_it = threading.Event()
        self._process = subprocess.Popen(
            command,
            shell=True,
            env=os.environ | given,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="backslashreplace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._pass_output_on, args=[awaited], daemon=True)
        self._reader.start()

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def stop(self) -> None:
        # The second signal is for children that outlive the shell, and for a hung engine.
        for number in signal.SIGTERM, signal.SIGKILL:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)
            # The output ends once every process that shares it has gone.
            self._reader.join(_EXIT_SECONDS)
        self._process.wait()

    def _pass_output_on(self, awaited: str | None) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                sys.stderr.write(line)
                if awaited is not None and awaited in line:
                    self.has_said_it.set()
