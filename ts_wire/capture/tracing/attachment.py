"""Attaches to running processes, and gives the messages of the frontends among them.

How it works. Each second the processes that were named, and all their descendants, are surveyed:

- One that has libzmq's I/O threads is traced on those alone, so that Python's threads run free.
- One without them is traced on every thread, if it has accepted a connection at an `ipc://`
  path, as the gateway does. So is a named one with other sockets, until a frontend is found.
- Engines are left alone. Their titles give most of them away, and their first message the others.

`tracer` copies the bytes, and `traced` makes messages of them.
"""

import contextlib
import errno
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from time import monotonic
from typing import BinaryIO, NamedTuple, cast

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.message import CapturedMessage, CaptureError, ConnectionChange
from ts_wire.capture.tracing import processes, tracer
from ts_wire.capture.tracing.installed import InstalledSchemas
from ts_wire.capture.tracing.traced import TracedProcess
from ts_wire.wire import Wire
from ts_wire.wording import printable

_SURVEY_SECONDS = 1.0
_MOST_NAMED = 4
_MALLOC_THRESHOLDS = "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"
_PERMISSION = (
    "Run ts-wire as root or with CAP_SYS_PTRACE; the process's own user is enough only where "
    "'sysctl kernel.yama.ptrace_scope' is 0. A container needs that capability: 'docker run "
    "--cap-add SYS_PTRACE', 'docker exec --privileged', or in Kubernetes SYS_PTRACE under "
    "securityContext.capabilities.add. Or run ts-wire on the host, with the host's PID"
)


class Tick(NamedTuple):
    """All that happened up to `time` has been given, but for these changes.

    Attributes:
        missing: Which frontend has ended, if it was named or was the last. Otherwise "".
        lag: How many seconds ago that was.
    """

    time: float
    changes: list[ConnectionChange]
    missing: str
    lag: float


class _Event(NamedTuple):
    kind: int
    time: float
    pid: int
    fd: int
    inode: int
    data: bytes


class Tracing:
    """Attached from the moment that it is made. Iterate it for messages and, between them, ticks.

    The iteration ends after `stop`, after `seconds`, or when all the processes have ended.

    Args:
        classes: What to read messages by. Without them, a vLLM is read by its own source.

    Attributes:
        name: That of the processes that were named.
        have_ended: All the processes have.

    Raises:
        CaptureError: It cannot attach. The text says what to do.
    """

    def __init__(
        self,
        pids: Sequence[int],
        seconds: float | None,
        coverage: Coverage,
        classes: Mapping[str, type[Wire]] | None,
    ) -> None:
        _check_system()
        self._named = list(dict.fromkeys(map(_process_of, pids)))
        self.name, self.have_ended = " and ".join(map(processes.name_of, self._named)), False
        self._coverage, self._catalog = coverage, Catalog(classes)
        self._schemas = InstalledSchemas(coverage.findings) if classes is None else None
        self._known: dict[int, TracedProcess] = {}
        self._wanted: dict[int, list[int] | None] = {}
        self._family: list[int] = []
        self._is_heard, self._missing = False, ""
        self._has_lost_named = False
        self._stopped: set[int] = set()
        self._changes: list[ConnectionChange] = []
        self._lines_sent = 0
        wanted = self._choose(0)
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # In a session of its own, Ctrl-Z cannot stop the tracer, and with it the traced threads.
        self._tracer = subprocess.Popen(
            [
                sys.executable,
                "-I",
                "-S",
                tracer.__file__,
                "inf" if seconds is None else str(seconds),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            # Or malloc hands each large piece back to the kernel, which takes most of the time.
            env=os.environ | dict.fromkeys(_MALLOC_THRESHOLDS, str(16 << 20)),
            start_new_session=True,
        )
        self._input = cast(BinaryIO, self._tracer.stdin)
        self._output = cast(BinaryIO, self._tracer.stdout)
        try:
            self._ask_for(wanted)
            self._wait_until_attached()
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[CapturedMessage | Tick]:
        next_survey, clocks_apart = 0.0, math.inf
        for event in iter(self._next_event, None):
            if event.kind == tracer.TICK:
                if event.fd == self._lines_sent and event.time >= next_survey:
                    next_survey = event.time + _SURVEY_SECONDS
                    self._survey(event.time)
                clocks_apart = min(clocks_apart, monotonic() - event.time)
                lag = monotonic() - event.time - clocks_apart
                yield Tick(event.time, self._take_changes(), self._missing, lag)
            elif event.kind == tracer.DROPPED:
                self._dropped()
            elif event.kind == tracer.REFUSED:
                self._coverage.findings.remark("not-attached", _refusal(event.pid, event.fd))
            elif (process := self._known.get(event.pid)) is not None:
                yield from self._messages_of(process, event)
        self._conclude()

    def stop(self) -> None:
        """Detach. A signal handler may call this."""
        with contextlib.suppress(OSError, ValueError):
            os.write(self._input.fileno(), tracer.STOP)

    def close(self) -> None:
        with self._errors, self._output, self._input:
            self._tracer.kill()
            self._tracer.wait()

    def _messages_of(self, process: TracedProcess, event: _Event) -> Iterator[CapturedMessage]:
        was_heard = process.is_heard
        for message in process.take(event.kind, event.time, event.fd, event.inode, event.data):
            if not (was_heard or self._has_lost_named):
                self._missing = ""
            if self._schemas is not None:
                message.schema = self._schemas.schema_for(process.pid, message)
            yield message

    def _next_event(self) -> _Event | None:
        header = self._output.read(tracer.HEADER.size)
        if len(header) < tracer.HEADER.size:
            return None
        kind, time, pid, fd, inode, size = tracer.HEADER.unpack(header)
        return _Event(kind, time, pid, fd, inode, self._output.read(size))

    def _wait_until_attached(self) -> None:
        event = self._next_event()
        if event is not None and event.kind == tracer.REFUSED:
            raise CaptureError(_refusal(event.pid, event.fd))
        if event is None:
            raise CaptureError(f"cannot attach to {self.name}: {self._failure() or 'it was ended'}")

    def _survey(self, time: float) -> None:
        if (wanted := self._choose(time)) != self._wanted:
            self._ask_for(wanted)
        for process in self._known.values():
            if process.pid in wanted:
                self._changes += process.ended_engines(time)
        self._look_for_stopped()
        if self.have_ended:
            self.stop()

    def _choose(self, time: float) -> dict[int, list[int] | None]:
        """Return the threads to trace of each process, or None for all of a process's."""
        self._family = processes.family_of([*self._named, *self._wanted])
        self.have_ended = not self._family
        self._named = [pid for pid in self._named if pid in self._family]
        # One that has ended is kept until the tracer knows, since its last events are on their way.
        for pid in set(self._known) - {*self._family, *self._wanted}:
            self._bury(self._known.pop(pid), time)
        has_frontend = any(each.is_heard for each in self._known.values() if not each.is_named)
        wanted: dict[int, list[int] | None] = {}
        for pid in self._family:
            if pid not in self._known:
                self._known[pid] = TracedProcess(
                    pid, pid in self._named, self._coverage, self._catalog
                )
            process = self._known[pid]
            process.family = self._family
            if process.is_engine or (not process.is_named and processes.is_behind_frontend(pid)):
                continue
            if threads := processes.zmq_threads(pid):
                wanted[pid], process.has_libzmq = threads, True
            elif process.may_speak_without_libzmq(process.is_named and not has_frontend):
                wanted[pid] = None
        for pid in wanted.keys() - self._wanted.keys():
            self._known[pid].look_at_peers()
            if self._schemas is not None:
                self._schemas.prepare(pid)
        return wanted

    def _ask_for(self, wanted: dict[int, list[int] | None]) -> None:
        self._wanted = wanted
        self._lines_sent += 1
        with contextlib.suppress(BrokenPipeError):
            os.write(self._input.fileno(), json.dumps(wanted).encode() + b"\n")

    def _look_for_stopped(self) -> None:
        """Remark on each frontend or engine that a signal has stopped, as the system shows."""
        watched = {pid for pid in self._family if pid in self._wanted or processes.is_engine(pid)}
        watched = watched.union(*(self._known[pid].peer_processes() for pid in self._wanted))
        stopped = set(filter(processes.is_stopped, watched))
        for pid in sorted(stopped - self._stopped):
            text = f"a signal has stopped {processes.name_of(pid)}: 'kill -CONT {pid}' undoes that"
            self._coverage.findings.remark("stopped-process", text)
        self._stopped = stopped

    def _take_changes(self) -> list[ConnectionChange]:
        changes, self._changes = self._changes, []
        return changes + [each for known in self._known.values() for each in known.take_changes()]

    def _dropped(self) -> None:
        text = "the recorder fell behind, and dropped traffic so as not to hold the process up"
        self._coverage.findings.remark("gap", text)
        for pid in self._wanted:
            self._known[pid].calls.lose_all(None)

    def _bury(self, process: TracedProcess, time: float) -> None:
        """Forget a process that has ended."""
        self._let_go(process)
        if self._schemas is not None:
            self._schemas.forget(process.pid)
        if process.is_heard and not self.have_ended:
            self._changes.append(ConnectionChange("closed", time, process=process.pid))
            self._coverage.findings.remark("frontend-ended", f"{process.name} has ended")
            self._has_lost_named |= process.is_named
            if process.is_named or not any(each.is_heard for each in self._known.values()):
                self._missing = f"{process.name} has ended"

    def _let_go(self, process: TracedProcess) -> None:
        if not process.is_engine:
            most = self._coverage.engines
            self._changes += process.take_changes()
            process.calls.flows.conclude(process.is_heard)
            self._coverage.engines = max(most, self._coverage.engines)
            self._is_heard |= process.is_heard

    def _conclude(self) -> None:
        if failure := self._failure():
            self._coverage.findings.fault("unreadable", f"the trace broke off: {failure}")
        self._look_for_stopped()
        for process in self._known.values():
            self._let_go(process)
        self._coverage.last_changes = self._take_changes()
        if not self._is_heard:
            text = f"{self.name} sent and received no message. {self._why_silent()}"
            self._coverage.findings.remark("no-messages", text)

    def _why_silent(self) -> str:
        if self.have_ended:
            return "It has ended"
        if self._stopped:
            names = list(map(processes.name_of, sorted(self._stopped)[:_MOST_NAMED]))
            return f"The system shows why: {' and '.join(names)} is stopped"
        sockets = [each for pid in self._wanted for each in self._known[pid].look_at_sockets()]
        if not sockets:
            return "Neither it nor a child has a ZMQ socket, so it is not the frontend"
        connected = {each.own for each in sockets if not each.is_listening}
        # A TCP port without a connection may be an HTTP server's.
        waiting = [
            each.own
            for each in sockets
            if each.is_listening and each.own not in connected and not (each.is_tcp and connected)
        ]
        if waiting:
            return f"No engine is connected to {', '.join(waiting[:_MOST_NAMED])}"
        return (
            "An idle engine and a hung one look alike: while it records, send a short request, or "
            "a call such as a flush"
        )

    def _failure(self) -> str | None:
        """Wait for the tracer to end, and return what it said if it failed."""
        if self._tracer.wait() in (0, -signal.SIGTERM):
            return None
        self._errors.seek(0)
        lines = self._errors.read(1 << 16).decode(errors="replace").splitlines()
        return printable(lines[-1]) if lines else "the tracer was killed"


def _check_system() -> None:
    if sys.platform != "linux":
        raise CaptureError("recording a process needs Linux; elsewhere use 'ts-wire tap'")
    if os.uname().machine not in tracer.CALL_NUMBERS:
        raise CaptureError(
            f"recording a process needs {' or '.join(tracer.CALL_NUMBERS)}; on other processors "
            "run strace, and give its output to 'ts-wire inspect'"
        )


def _process_of(pid: int) -> int:
    """Check a PID that the user gave. A thread's number stands for its process."""
    try:
        os.readlink(f"/proc/{pid}/root")
        return int(processes.status(pid, "Tgid"))
    except PermissionError:
        raise CaptureError(f"cannot look at process {pid}. {_PERMISSION}") from None
    except (OSError, ValueError):
        raise CaptureError(
            f"there is no process {pid}. A container numbers its processes itself: give the PID "
            "that 'ps' shows where ts-wire runs"
        ) from None


def _refusal(pid: int, error: int) -> str:
    tracers = {processes.status(thread, "TracerPid") for thread in processes.threads_of(pid)}
    if others := tracers - {"", "0"}:
        return f"process {pid} is already traced by process {min(others)}; end that first"
    advice = f". {_PERMISSION}" if error in (errno.EPERM, errno.EACCES, errno.ENOSYS) else ""
    return f"cannot attach to process {pid}: {os.strerror(error)}{advice}"
