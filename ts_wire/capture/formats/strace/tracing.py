"""Attaches strace to a running process, at as little cost to that process as it can."""

import contextlib
import io
import math
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import cast

from ts_wire.capture.formats.strace.calls import RECEIVES, SENDS
from ts_wire.capture.message import CaptureError
from ts_wire.wording import printable

# libzmq does all its socket I/O on these threads, so the others can run untraced.
_ZMQ_THREAD = "ZMQbg/IO/"
# The rest are not system calls on every processor.
_CALLS = ",".join(name for name in (*SENDS, *RECEIVES) if name not in ("send", "recv"))
# One call seldom moves more. A write prints all that it was offered, so more would cost time.
_LONGEST_STRING = 6 << 20
_POLL_SECONDS = 0.005
_INSTALL = (
    "strace is not installed. Install it, such as with 'apt-get install strace' or 'dnf install "
    "strace'. For a container that lacks it, run ts-wire on the host with the host's PID, or in "
    "'kubectl debug --profile=general --target=CONTAINER'"
)
_PERMISSION = (
    "Run ts-wire as root or with CAP_SYS_PTRACE; the process's own user is enough only where "
    "'sysctl kernel.yama.ptrace_scope' is 0. A container needs that capability: 'docker run "
    "--cap-add SYS_PTRACE', 'docker exec --privileged', or in Kubernetes SYS_PTRACE under "
    "securityContext.capabilities.add. Or run ts-wire on the host, with the host's PID"
)


class Tracing:
    """strace, attached to a process from the moment that this is made.

    Attributes:
        output: What strace prints. It ends after `stop`, after `seconds`, or with the process.
        name: The process's.

    Raises:
        CaptureError: It cannot attach. The text says what to do.
    """

    def __init__(self, pid: int, seconds: float | None = None) -> None:
        if sys.platform != "linux":
            raise CaptureError("recording a process needs Linux; elsewhere use 'ts-wire tap'")
        strace = shutil.which("strace")
        if strace is None:
            raise CaptureError(_INSTALL)
        self.name, threads = _name_of(pid), _zmq_threads(pid)
        tracer = next(filter(None, map(_tracer_of, threads or [pid])), 0)
        if tracer:
            raise CaptureError(
                f"process {pid} is already traced by process {tracer}; end that first"
            )
        words = [strace, "-qq", "-ttt", "-yy", "-xx", "-s", str(_LONGEST_STRING)]
        words += ["-e", f"trace={_CALLS}", "-e", "signal=none"]
        # Without libzmq any thread may do the I/O, but a program that the process starts does not.
        words += [f"-p{each}" for each in threads] or ["-f", "-b", "execve", f"-p{pid}"]
        relay = [sys.executable, "-I", "-S", str(Path(__file__).with_name("relay.py"))]
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # In a session of its own, Ctrl-Z cannot stop strace, and with it the traced threads.
        self._relay = subprocess.Popen(
            [*relay, str(math.inf if seconds is None else seconds), *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
        )
        self.output = cast(io.BufferedReader, self._relay.stdout)
        try:
            self._wait_until_attached(pid, threads or [pid])
        except BaseException:
            self.close()
            raise

    def stop(self) -> None:
        """Detach. A signal handler may call this."""
        self._relay.terminate()

    def failure(self) -> str | None:
        """Detach without reading on, and return what strace said if it failed."""
        for pipe in filter(None, (self._relay.stdin, self._relay.stdout)):
            pipe.close()
        if self._relay.wait() in (0, -signal.SIGTERM):
            return None
        self._errors.seek(0)
        lines = self._errors.read(1 << 16).decode(errors="replace").splitlines()
        return printable(lines[-1]) if lines else "strace was killed"

    def close(self) -> None:
        with self._errors:
            self.failure()

    def _wait_until_attached(self, pid: int, threads: list[int]) -> None:
        while not select.select([self.output], [], [], _POLL_SECONDS)[0]:
            if all(map(_tracer_of, threads)):
                return
        # strace's own lines start with a number. The relay's, when strace has ended, do not.
        if self.output.peek(1)[:1].isdigit() or self._relay.wait() == 0:
            return
        reason = self.failure() or "it was ended"
        is_forbidden = any(
            word in reason for word in ("not permitted", "denied", "not implemented")
        )
        advice = f". {_PERMISSION}" if is_forbidden else ""
        raise CaptureError(f"cannot attach to process {pid}: {reason}{advice}")


def _name_of(pid: int) -> str:
    try:
        return printable(Path(f"/proc/{pid}/comm").read_text(errors="replace").strip())
    except PermissionError:
        raise CaptureError(f"cannot look at process {pid}. {_PERMISSION}") from None
    except OSError:
        raise CaptureError(
            f"there is no process {pid}. A container numbers its processes itself: give the PID "
            "that 'ps' shows where ts-wire runs"
        ) from None


def _zmq_threads(pid: int) -> list[int]:
    threads = []
    for path in Path(f"/proc/{pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if path.read_text(errors="replace").startswith(_ZMQ_THREAD):
                threads.append(int(path.parent.name))
    return threads


def _tracer_of(thread: int) -> int:
    """Return the process that traces a thread, or 0."""
    with contextlib.suppress(OSError, IndexError):
        status = Path(f"/proc/{thread}/status").read_text(errors="replace")
        return int(status.split("\nTracerPid:")[1].split()[0])
    return 0
