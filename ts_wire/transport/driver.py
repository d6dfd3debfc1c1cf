"""Runs a link on an event loop: the caller's own, or that of a worker thread."""

import asyncio
import contextlib
import math
import os
import threading
import warnings
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

import zmq

from ts_wire.protocol.errors import ClosedError, LayoutWarning
from ts_wire.protocol.pending import Pending
from ts_wire.transport.links import Link
from ts_wire.transport.sockets import POLLIN

_Result = TypeVar("_Result")
_LONGEST_TIMER = 3600.0


class Driver:
    """Serialises all use of a link. Any thread sends for itself; the loop reads and keeps time.

    Attributes:
        thread: The one that runs the loop.
        end: Why nothing works any more, or None.
    """

    def __init__(
        self, link: Link, loop: asyncio.AbstractEventLoop, thread: threading.Thread
    ) -> None:
        self.link, self.session, self.loop, self.thread = link, link.session, loop, thread
        self.lock = threading.RLock()
        self.end: str | None = None
        self.process = os.getpid()
        self._descriptors = {socket: socket.fileno() for socket in link.readers}
        self._watched = [(descriptor, POLLIN) for descriptor in self._descriptors.values()]
        self._abandoned: deque[Pending] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        link.unread.update(link.readers)
        for descriptor in self._descriptors.values():
            loop.add_reader(descriptor, self._on_event)
        loop.call_soon(self._on_event)

    def run(self, action: Callable[[float], _Result]) -> _Result:
        """Act on the session once it knows all that has happened, so no old reply looks new."""
        self.check_alive()
        with self.lock:
            if self.end is not None:
                raise ClosedError(self.end)
            now = monotonic()
            try:
                self._read(now)
                return action(now)
            finally:
                self._follow_up(now)

    def cancel(self, item: Pending) -> bool:
        try:
            return not item.is_done and self.run(lambda now: self.session.cancel(item))
        except ClosedError:
            return False

    def abandon(self, item: Pending) -> None:
        """Cancel from a finaliser, which may run in the middle of anything."""
        if not item.is_done:
            self._abandoned.append(item)
            self._soon(self._on_event)

    def check_alive(self) -> None:
        if self.process != os.getpid():
            # The lock may have been held at the fork, and the sockets are the parent's.
            raise ClosedError("a client does not survive a fork: make a new one in this process")
        if self.end is None and (self.loop.is_closed() or not self.thread.is_alive()):
            self.stop("the client's I/O worker is gone: its event loop has ended")

    def warn(self) -> None:
        """Issue warnings in a caller's thread, where a filter may turn them into exceptions."""
        while self.link.warnings:
            with contextlib.suppress(IndexError):
                warnings.warn(self.link.warnings.pop(0), LayoutWarning, stacklevel=3)

    def stop(self, reason: str) -> None:
        """Fail whatever is pending, and refuse whatever comes."""
        with self.lock:
            if self.end is None:
                self.end = reason
                self.session.close(ClosedError, reason)

    def detach(self) -> None:
        """Leave the loop. Call it on the loop's thread, or once that has ended."""
        if self._timer is not None:
            self._timer.cancel()
        while self._descriptors and not self.loop.is_closed():
            self.loop.remove_reader(self._descriptors.popitem()[1])

    def _on_event(self) -> None:
        with self.lock:
            try:
                if self.end is None:
                    now = monotonic()
                    self._read(now)
                    self._follow_up(now)
            except Exception as error:
                self.stop(f"the client's I/O worker died of {error!r}")
                self.link.report(ClosedError(self.end))
            if self.end is not None:
                self.detach()

    def _read(self, now: float) -> None:
        unread = self.link.unread
        signalled = dict(zmq.zmq_poll(self._watched, 0))
        if signalled or unread:
            for socket, read in self.link.readers.items():
                if socket in unread or self._descriptors[socket] in signalled:
                    unread.discard(socket)
                    read(now)
        while self._abandoned:
            self.session.cancel(self._abandoned.popleft())

    def _follow_up(self, now: float) -> None:
        self.session.advance(now)
        if self.link.unread:
            self.link.recheck_input()
            if self.link.unread:
                self._soon(self._on_event)
        # The timer is left alone unless it is too late, so most calls never touch it.
        if self.session.wake_at < self._timer_at:
            self._timer_at = self.session.wake_at
            self._soon(self._set_timer)

    def _set_timer(self) -> None:
        with self.lock:
            if self._timer is not None:
                self._timer.cancel()
            if self.end is None:
                delay = min(self._timer_at - monotonic(), _LONGEST_TIMER)
                self._timer = self.loop.call_later(delay, self._on_timer)

    def _on_timer(self) -> None:
        with self.lock:
            self._timer_at = math.inf
            self._on_event()

    def _soon(self, callback: Callable[[], None]) -> None:
        # A closed loop is noticed by whoever calls or waits next.
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(callback)
