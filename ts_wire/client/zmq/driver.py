"""The I/O thread, which alone touches a client's sockets and session.

Python raises KeyboardInterrupt, or whatever a signal handler raises, between any two bytecodes of
the main thread. Half a multipart message, or a session that is half updated, would harm every
other call. So a caller does one thing only: it appends a task to the inbox, which cannot be done by
halves. No signal handler runs in the I/O thread.
"""

import atexit
import math
import os
import select
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, Generic, TypeAlias, TypeVar

from ts_wire.client.session.groups import end_step
from ts_wire.client.session.pending import Stream
from ts_wire.client.waiting import LIVENESS_SECONDS, wake_all
from ts_wire.client.zmq.links import Link
from ts_wire.errors import WireError
from ts_wire.protocol.errors import CallError, ClosedError, MisuseError

Task: TypeAlias = Callable[[float], object] | Stream
_Result = TypeVar("_Result")
_TASKS_AT_ONCE = 256
_FORKED = "a client does not survive a fork: make a new one in this process"

_running: "weakref.WeakSet[Driver]" = weakref.WeakSet()


class Driver:
    """Runs a link on a thread of its own.

    Attributes:
        inbox: Tasks for that thread: functions that get the time, and jobs to submit. They run
            even after the end.
        posted: The ids of those jobs.
        end: Why nothing works any more, or None.
        answered: The locks of those who have asked in this turn. They are released last, since a
            caller that woke sooner would only fall asleep again, waiting for the GIL.
    """

    def __init__(self, link: Link) -> None:
        self.link, self.session = link, link.session
        self.inbox: deque[Task] = deque()
        self.posted: set[str] = set()
        self.end: str | None = None
        self.is_forked = False
        self.answered: list[threading.Lock] = []
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._is_asleep = False
        self._has_ended = threading.Lock()
        self._has_ended.acquire()
        self._thread = threading.Thread(target=self._run, name="ts-wire", daemon=True)
        _running.add(self)
        self._thread.start()

    def post(self, task: Task) -> None:
        """Have the task run soon. This is safe anywhere, even in a finaliser."""
        try:
            self.inbox.append(task)
            if self._is_asleep:
                self._is_asleep = False
                self._ring()
        except BaseException:
            self._ring()
            raise

    def ask(self, action: Callable[[float], _Result]) -> _Result:
        """Run the action on the I/O thread, and return or raise what it does."""
        self.check_open()
        if threading.get_ident() == self._thread.ident:
            raise MisuseError(
                "a client cannot be used from its own I/O thread, as in a log handler"
            )
        question = _Question(self, action)
        self.post(question)
        while not question.answered.acquire(True, LIVENESS_SECONDS):
            self.check_open()
        if question.error is not None:
            raise question.error
        return question.result

    def check_open(self) -> None:
        if self.end is not None:
            raise ClosedError(self.end)

    def close(self, reason: str = "the client is closed") -> None:
        """Fail whatever is pending, and release the sockets and the thread."""
        # A forked child must leave its parent's sockets and files alone.
        if not self.is_forked:
            self.post(lambda now: self._stop(reason))
            if threading.get_ident() != self._thread.ident:
                # After one interrupted join, Python takes the thread for ended.
                while self in _running:
                    self._has_ended.acquire(timeout=LIVENESS_SECONDS)
                self._thread.join()

    def wake_readers(self) -> None:
        """Wake those who wait for what has changed. Only the I/O thread may, while it lives."""
        changed, groups = self.session.changed, self.session.groups
        if groups:
            if self.end is not None:
                for group in groups:
                    group.keeps_open = False
                changed += groups
            end_step(groups, changed)
        wake_all(changed)
        changed.clear()

    def _ring(self) -> None:
        if not self.is_forked:
            try:  # noqa: SIM105 (`suppress` would cost as much as the rest of a post)
                self._bell.send(b"!")
            except OSError:
                pass

    def _stop(self, reason: str) -> None:
        self.end = self.end or reason

    def _run(self) -> None:
        try:
            self._serve()
        except BaseException as error:
            self._stop(f"the client's I/O worker died of {error!r}")
            self.link.report(ClosedError(self.end))
        finally:
            try:
                self.session.close(ClosedError, str(self.end))
                while self.inbox:
                    self._run_tasks(monotonic(), with_questions=True)
            finally:
                self.wake_readers()
                while self.answered:
                    self.answered.pop().release()
                self._release()

    def _release(self) -> None:
        try:
            with self._bell, self._ear:
                self.link.close()
        finally:
            _running.discard(self)
            self._has_ended.release()

    def _serve(self) -> None:
        link, session, inbox, unread = self.link, self.session, self.inbox, self.link.unread
        readers = link.readers | {self._ear.fileno(): lambda now: self._ear.recv(4096)}
        poller = select.poll()
        for descriptor in readers:
            poller.register(descriptor, select.POLLIN)
        unread.update(link.readers)
        is_unread, answered, wake_at = unread.__contains__, self.answered, 0.0
        while self.end is None:
            self._is_asleep = True
            seconds = 0 if inbox or unread else wake_at - monotonic()
            signalled = poller.poll(math.ceil(seconds * 1000) if seconds > 0 else 0)
            self._is_asleep = False
            now = monotonic()
            for descriptor, _ in signalled:
                unread.add(descriptor)
            # A posted job counts as sent. But what has happened comes before what callers ask
            # for, so that no old reply looks like the answer to a new call.
            if inbox and type(inbox[0]) is not _Question:
                self._run_tasks(now, with_questions=False)
            for descriptor in filter(is_unread, readers):
                unread.remove(descriptor)
                readers[descriptor](now)
            if inbox:
                self._run_tasks(now, with_questions=True)
            session.advance(now)
            wake_at = min(link.follow_up(now), session.wake_at)
            if session.changed:
                self.wake_readers()
            while answered:
                answered.pop().release()

    def _run_tasks(self, now: float, *, with_questions: bool) -> None:
        inbox = self.inbox
        for _ in range(min(len(inbox), _TASKS_AT_ONCE)):
            # It stays in the inbox while it runs, so that it still counts, and is never lost.
            task = inbox[0]
            if type(task) is Stream:
                self._submit(task, now)
            elif with_questions or type(task) is not _Question:
                task(now)
            else:
                return
            inbox.popleft()

    def _submit(self, stream: Stream, now: float) -> None:
        try:
            if self.end is not None:
                raise ClosedError(self.end)
            self.session.submit(stream, now)
        except CallError as error:
            stream.error, stream.is_done = error, True
            self.session.changed.append(stream)
        self.posted.discard(stream.rid)


class _Question(Generic[_Result]):
    __slots__ = ("_action", "_driver", "answered", "error", "result")
    result: _Result

    def __init__(self, driver: Driver, action: Callable[[float], _Result]) -> None:
        self._driver, self._action = driver, action
        self.error: Any = None
        self.answered = threading.Lock()
        self.answered.acquire()

    def __call__(self, now: float) -> None:
        try:
            self._driver.check_open()
            self.result = self._action(now)
        except WireError as error:
            self.error = error
        self._driver.answered.append(self.answered)


def _close_all() -> None:
    for driver in list(_running):
        driver.close()


def _disown_all() -> None:
    for driver in list(_running):
        driver.is_forked, driver.end = True, _FORKED
        driver.link.let_go()
    _running.clear()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
