"""A program that copies what other processes send and receive on their sockets.

How it works. With ptrace, the kernel stops a traced thread before and after each system call. After
a call that moved bytes on a socket, this copies just those bytes and lets the thread go on. strace
cannot do that: it prints all that a write was offered, and libzmq offers the whole rest of a large
message to each of the many writes that it takes.

A stopped thread waits for this program, so this program waits for nothing else. If the recorder
does not take its output, the oldest part is dropped. However it ends, the kernel lets the threads
go. It imports only the standard library, so that it starts quickly and stays small.

Each line on standard input says what to trace from now on: a JSON object that gives each process's
threads, or null for all of them. It ends on `STOP`, when that input closes, or after the seconds in
its argument. Its output is a stream of events, each a `HEADER` and the bytes that were moved.
"""

import contextlib
import ctypes
import errno
import json
import os
import select
import signal
import struct
import sys
import time
from collections import deque

# Kind, time, process, file descriptor, the socket's inode, and how many bytes follow.
HEADER = struct.Struct("<BdiiQQ")
# HUNG_UP: the other end has closed. LOST: a call's bytes could not be read. DROPPED: events are
# missing here. REFUSED: the descriptor's place holds the errno. TICK: all earlier events are out,
# and the descriptor's place says how many lines of input have taken effect.
SENT, RECEIVED, HUNG_UP, LOST, DROPPED, REFUSED, TICK = range(7)
STOP = b"."

_CALL_NAMES = "read", "write", "readv", "writev", "sendto", "recvfrom", "sendmsg", "recvmsg"
CALL_NUMBERS = {
    "x86_64": (0, 1, 19, 20, 44, 45, 46, 47),
    "aarch64": (63, 64, 65, 66, 206, 207, 211, 212),
}
_SENDS = {"write", "writev", "sendto", "sendmsg"}
# Which argument holds the flags of a call that can peek.
_FLAGS_AT, _PEEK = {"recvfrom": 3, "recvmsg": 2}, 2
_HANG_UPS = {-errno.ECONNRESET, -errno.EPIPE, -errno.ETIMEDOUT}

# From linux/ptrace.h.
_DETACH, _SYSCALL, _SEIZE, _INTERRUPT, _LISTEN, _GET_CALL = 17, 24, 0x4206, 0x4207, 0x4208, 0x420E
_MARK_CALLS, _FOLLOW_THREADS = 1, 8
_AT_CALL, _EVENT_STOP, _WAIT_FOR_THREADS = 0x85, 128, 0x40000000
_ENTRY, _EXIT = 1, 2
_ENTRY_INFO, _EXIT_INFO = struct.Struct("24x7Q"), struct.Struct("24xq")
_IO_VECTOR, _MESSAGE_HEADER = struct.Struct("QQ"), struct.Struct("16xQQ")
# An argument that is a C int fills only the low bits of its register.
_INT_BITS = 0x7FFFFFFF

_TICK_SECONDS, _RETRY_SECONDS = 0.05, 0.002
_PIPE_BYTES = 1 << 20
MOST_BACKLOG = 1 << 27
_STDIN, _STDOUT = 0, 1


class _Output:
    """Puts events in the order of their times, and writes them without ever waiting."""

    def __init__(self) -> None:
        # The time of day may be set back or forth, which would look like silence.
        self._epoch = time.time() - time.monotonic()
        self._batch: list[tuple[float, bytes, bytes]] = []
        self._backlog: deque[bytes] = deque()
        self._backlog_size = self.batch_size = self.lines_obeyed = 0
        # What is being written. It is never dropped, as its start may be out already.
        self.unwritten = memoryview(b"")

    def add(
        self, kind: int, at: float, process: int = 0, fd: int = 0, inode: int = 0, data: bytes = b""
    ) -> None:
        header = HEADER.pack(kind, self._epoch + at, process, fd, inode, len(data))
        self._batch.append((at, header, data))
        self.batch_size += len(data)

    def release(self, until: float) -> None:
        """Queue the events up to a time for writing, with a tick after them."""
        self.add(TICK, until, fd=self.lines_obeyed)
        self._batch.sort(key=lambda event: event[0])
        chunk = b"".join([part for at, *parts in self._batch if at <= until for part in parts])
        self._batch, self.batch_size = [each for each in self._batch if each[0] > until], 0
        if self._backlog_size > MOST_BACKLOG:
            while self._backlog_size > MOST_BACKLOG // 2:
                self._backlog_size -= len(self._backlog.popleft())
            self._backlog.appendleft(HEADER.pack(DROPPED, 0, 0, 0, 0, 0))
            self._backlog_size += HEADER.size
        self._backlog.append(chunk)
        self._backlog_size += len(chunk)

    def write(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.unwritten or self._backlog:
                if not self.unwritten:
                    self.unwritten = memoryview(self._backlog.popleft())
                    self._backlog_size -= len(self.unwritten)
                self.unwritten = self.unwritten[os.write(_STDOUT, self.unwritten) :]


class _Tracer:
    def __init__(self, output: _Output) -> None:
        self._output = output
        libc = ctypes.CDLL(None, use_errno=True)
        number, pointer = ctypes.c_long, ctypes.c_void_p
        self._ptrace, self._read_vectors = libc.ptrace, libc.process_vm_readv
        self._ptrace.argtypes = [number, number, number, pointer]
        self._read_vectors.argtypes = [number, pointer, number, pointer, number, number]
        self._read_vectors.restype = ctypes.c_ssize_t
        # Unlike Python's own, this returns when a signal comes.
        self._wait = libc.waitpid
        self._buffer = ctypes.create_string_buffer(_PIPE_BYTES)
        self._names = dict(zip(CALL_NUMBERS[os.uname().machine], _CALL_NAMES, strict=True))
        self._info = ctypes.create_string_buffer(88)
        self._wanted: dict[int, list[int] | None] = {}
        # For each traced thread: its process, and the call on a socket that it is in.
        self._processes: dict[int, int] = {}
        self._calls: dict[int, tuple[str, float, int, list[int]]] = {}
        self._input = b""

    def run(self, seconds: float) -> None:
        output, next_tick = self._output, 0.0
        select.select([_STDIN], [], [])
        deadline = time.monotonic() + seconds
        status = (ctypes.c_int * 1)()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        while True:
            now = time.monotonic()
            if now >= next_tick or output.batch_size >= _PIPE_BYTES // 2:
                if not self._take_input():
                    return
                output.release(self._settled(time.monotonic()))
                output.write()
                if now >= deadline:
                    return
                pause = _RETRY_SECONDS if output.unwritten else _TICK_SECONDS
                next_tick = now + pause
                signal.setitimer(signal.ITIMER_REAL, pause, pause)
            if (thread := self._wait(-1, status, _WAIT_FOR_THREADS)) > 0:
                self._attend(thread, status[0])
            elif ctypes.get_errno() == errno.ECHILD:
                signal.pause()

    def _settled(self, now: float) -> float:
        """Return the time up to which all events are known.

        A write counts from its start, or another thread's read of the reply could overtake it.
        """
        starts = (start for name, start, _, _ in self._calls.values() if name in _SENDS)
        return min((start for start in starts if now - start < 1), default=now)

    def _take_input(self) -> bool:
        """Return False if it is time to end."""
        try:
            chunk = os.read(_STDIN, _PIPE_BYTES)
        except BlockingIOError:
            return True
        if not chunk or STOP in chunk:
            return False
        *lines, self._input = (self._input + chunk).split(b"\n")
        for line in lines:
            self._wanted = {int(pid): threads for pid, threads in json.loads(line).items()}
            for thread in self._processes:
                if not self._is_wanted(thread):
                    # Only a stopped thread can be let go.
                    self._ptrace(_INTERRUPT, thread, 0, None)
            for process in self._wanted:
                self._seize(process)
            self._output.lines_obeyed += 1
        return True

    def _seize(self, process: int) -> None:
        tried, error = set(self._processes), 0
        # Until a thread is traced, it can start others unseen.
        while fresh := set(self._wanted[process] or _threads_of(process)) - tried:
            tried |= fresh
            for thread in fresh:
                if self._ptrace(_SEIZE, thread, 0, _MARK_CALLS | _FOLLOW_THREADS) == 0:
                    self._processes[thread] = process
                    self._ptrace(_INTERRUPT, thread, 0, None)
                elif ctypes.get_errno() != errno.ESRCH:
                    error = ctypes.get_errno()
        if error and process not in self._processes.values():
            self._output.add(REFUSED, time.monotonic(), process, error)

    def _is_wanted(self, thread: int) -> bool:
        threads = self._wanted.get(self._processes[thread], ())
        return threads is None or thread in threads

    def _attend(self, thread: int, status: int) -> None:
        """Deal with a thread that has stopped or ended, and let it go on."""
        request, stop_signal, event, passed_on = _SYSCALL, status >> 8 & 0xFF, status >> 16, 0
        if not os.WIFSTOPPED(status):
            self._forget(thread)
            return
        if thread not in self._processes:  # A traced thread has started it.
            parents = (each for each in self._wanted if thread in _threads_of(each))
            self._processes[thread] = next(parents, 0)
        if stop_signal == _AT_CALL:
            self._at_call(thread)
        elif not event:
            passed_on = stop_signal
        elif event == _EVENT_STOP and stop_signal != signal.SIGTRAP:
            request = _LISTEN  # Somebody has stopped the process, and it must stay so.
        if not self._is_wanted(thread):
            request = _DETACH
            self._forget(thread)
        self._ptrace(request, thread, 0, passed_on)

    def _forget(self, thread: int) -> None:
        self._processes.pop(thread, None)
        self._calls.pop(thread, None)

    def _at_call(self, thread: int) -> None:
        info, call = self._info, self._calls.pop(thread, None)
        if self._ptrace(_GET_CALL, thread, len(info), info) < 0:
            if ctypes.get_errno() != errno.ESRCH:
                sys.exit("this kernel does not tell a thread's system calls, as Linux 5.3 does")
        elif ord(info[0]) == _ENTRY:
            number, *arguments = _ENTRY_INFO.unpack_from(info)
            name = self._names.get(number)
            if name is not None and (inode := _socket_inode(thread, arguments[0])):
                self._calls[thread] = name, time.monotonic(), inode, arguments
        elif ord(info[0]) == _EXIT and call is not None:
            self._after_call(thread, *call, _EXIT_INFO.unpack_from(info)[0])

    def _after_call(
        self, thread: int, name: str, start: float, inode: int, arguments: list[int], result: int
    ) -> None:
        is_send, place = name in _SENDS, (self._processes[thread], arguments[0] & _INT_BITS, inode)
        at = start if is_send else time.monotonic()
        if result in _HANG_UPS or (result == 0 and not is_send):
            self._output.add(HUNG_UP, at, *place)
        elif result > 0 and not (name in _FLAGS_AT and arguments[_FLAGS_AT[name]] & _PEEK):
            try:
                data = self._moved(thread, name, arguments, result)
                self._output.add(SENT if is_send else RECEIVED, at, *place, data)
            except OSError:
                self._output.add(LOST, at, *place)

    def _moved(self, thread: int, name: str, arguments: list[int], size: int) -> bytes:
        """Return the first `size` bytes of a call's buffers."""

        def read(vectors: bytes, size: int) -> bytes:
            buffer = self._buffer if size <= _PIPE_BYTES else ctypes.create_string_buffer(size)
            own, count = _IO_VECTOR.pack(ctypes.addressof(buffer), size), len(vectors) // 16
            if self._read_vectors(thread, own, 1, vectors, count, 0) != size:
                raise OSError
            return ctypes.string_at(buffer, size)

        def read_at(address: int, size: int) -> bytes:
            return read(_IO_VECTOR.pack(address, size), size)

        _, address, count, *_ = arguments
        if name.endswith("msg"):
            address, count = _MESSAGE_HEADER.unpack(read_at(address, _MESSAGE_HEADER.size))
        elif not name.endswith("v"):
            return read_at(address, size)
        return read(read_at(address, (count & _INT_BITS) * _IO_VECTOR.size), size)


def _threads_of(process: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{process}/task")))
    except OSError:
        return []


def _socket_inode(thread: int, fd: int) -> int:
    """Return 0 unless the descriptor is a socket's."""
    try:
        target = os.readlink(f"/proc/{thread}/fd/{fd & _INT_BITS}")
    except OSError:
        return 0
    return int(target[8:-1]) if target.startswith("socket:[") else 0


def main(seconds: float) -> None:
    import fcntl
    from concurrent.futures import ThreadPoolExecutor

    with contextlib.suppress(OSError):
        fcntl.fcntl(_STDOUT, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    for pipe in _STDIN, _STDOUT:
        os.set_blocking(pipe, False)
    # A timer wakes the thread that traces, and only that one.
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    output = _Output()
    with contextlib.suppress(BrokenPipeError):
        # When the thread that traces ends, all others are let go. Only then may this wait.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(_Tracer(output).run, seconds).result()
        signal.setitimer(signal.ITIMER_REAL, 0)
        output.release(time.monotonic())
        os.set_blocking(_STDOUT, True)
        output.write()


if __name__ == "__main__":
    main(float(sys.argv[1]))
