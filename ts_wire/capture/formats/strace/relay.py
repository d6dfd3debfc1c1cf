"""Runs strace, and passes its output on. A program: relay.py SECONDS STRACE ARGUMENTS...

While strace waits to write, the traced threads wait too. So this process always takes its output.
If the recorder does not keep up, or is stopped, the oldest part is dropped and a line says so.

It ends strace, which then detaches, after SECONDS or when its own standard input closes. That
happens however the recorder ends. It imports only the standard library, so that it starts quickly.
"""

import contextlib
import fcntl
import os
import select
import signal
import subprocess
import sys
import time
from collections import deque

_MOST_BACKLOG = 1 << 27
_PIPE_BYTES = 1 << 20
_LONGEST_SLEEP_SECONDS = 3600
_STDIN, _STDOUT = 0, 1


class _Backlog:
    def __init__(self) -> None:
        self.chunks: deque[bytes] = deque()
        self._size = 0

    def add(self, chunk: bytes) -> None:
        self.chunks.append(chunk)
        self._size += len(chunk)
        if self._size > _MOST_BACKLOG:
            while self._size > _MOST_BACKLOG // 2:
                self._size -= len(self.chunks.popleft())
            self._put_back(_mark("dropped"))

    def write_some(self) -> None:
        chunk, written = self.chunks.popleft(), 0
        self._size -= len(chunk)
        try:
            written = os.write(_STDOUT, chunk)
        except BlockingIOError:
            pass
        except BrokenPipeError:
            return
        if written < len(chunk):
            self._put_back(chunk[written:])

    def _put_back(self, chunk: bytes) -> None:
        self.chunks.appendleft(chunk)
        self._size += len(chunk)


def _mark(word: str) -> bytes:
    return f"\n{time.time():.6f} --- ts-wire {word} ---\n".encode()


def main(seconds: float, command: list[str]) -> int:
    trace, trace_end = os.pipe()
    for pipe in trace, _STDOUT:
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    os.set_blocking(_STDOUT, False)
    strace = subprocess.Popen(
        [*command, "-o", f"/proc/self/fd/{trace_end}"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=[trace_end],
    )
    os.close(trace_end)
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        signal.signal(number, lambda *_: strace.terminate())
    backlog, sources, deadline = _Backlog(), [trace, _STDIN], time.monotonic() + seconds
    while trace in sources or backlog.chunks:
        wait = min(max(0, deadline - time.monotonic()), _LONGEST_SLEEP_SECONDS)
        readable, writable, _ = select.select(
            sources, [_STDOUT] if backlog.chunks else [], [], wait
        )
        if _STDIN in readable or time.monotonic() >= deadline:
            strace.terminate()
            sources, deadline = [each for each in sources if each != _STDIN], float("inf")
        if trace in readable:
            chunk = os.read(trace, _PIPE_BYTES)
            backlog.add(chunk or _mark("stopped"))
            if not chunk:
                sources.remove(trace)
        if writable:
            backlog.write_some()
    return 0 if strace.wait() in (0, -signal.SIGTERM, 128 + signal.SIGTERM) else 1


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
