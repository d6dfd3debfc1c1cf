"""How a thread or a task waits for an item that another thread completes.

No lock is shared with that thread, so an interrupt cannot leave one held. The waiter first puts
itself on the item and then looks for news. The other thread first makes the news and then looks for
a waiter. One of them is bound to see the other.
"""

import threading
from asyncio import AbstractEventLoop, CancelledError, get_running_loop
from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import Context
from itertools import repeat
from typing import Any, Protocol

from ts_wire.client.native import short_cuts
from ts_wire.client.session.pending import Awaited
from ts_wire.protocol.errors import MisuseError

LIVENESS_SECONDS = 0.5


class Owner(Protocol):
    """Whatever completes the items that handles wait for."""

    def cancel(self, item: Any) -> bool: ...

    def check_alive(self) -> None:
        """Make sure that pending items will end, or raise."""

    def check_may_block(self) -> None: ...

    def warn(self) -> None: ...


class ThreadWaiter:
    __slots__ = ("signal", "thread")

    def __init__(self) -> None:
        self.signal = threading.Lock()
        self.signal.acquire()
        self.thread: int | None = None

    def wake(self) -> None:
        if self.signal.locked():
            # Not `suppress`, which would cost more than the release.
            try:  # noqa: SIM105
                self.signal.release()
            except RuntimeError:
                pass

    def is_taken(self) -> bool:
        return self.thread not in (None, threading.get_ident())


class TaskWaiter:
    """What a task awaits: as much of a future as `asyncio.Task` needs, and good for many uses.

    A real future schedules a callback of its own on the loop, which costs more than all else that
    happens to a token. With these, one callback resumes all the tasks that a batch concerns.
    """

    __slots__ = ("_asyncio_future_blocking", "_loop", "callback", "context")
    context: Context

    def __init__(self, loop: AbstractEventLoop) -> None:
        self._loop = loop
        self.callback: Callable[[Any], object] | None = None
        self._asyncio_future_blocking = False

    def __await__(self) -> Any:
        self._asyncio_future_blocking = True
        return repeat(self, 1)

    def add_done_callback(self, callback: Callable[[Any], object], *, context: Context) -> None:
        self.callback = callback
        self.context = context

    def result(self) -> None:
        pass

    def done(self) -> bool:
        return self.callback is None

    def cancelled(self) -> bool:
        return False

    def cancel(self, msg: object = None) -> bool:
        """Say no, so that the task throws `CancelledError` in by itself when it is resumed."""
        self.wake()
        return False

    def is_taken(self) -> bool:
        return self.callback is not None

    def wake(self) -> None:
        _resume_soon(self._loop, [self])

    def resume(self) -> None:
        callback = self.callback
        if callback is not None:
            self.callback = None
            self.context.run(callback, self)


def wake_all(items: list[Awaited]) -> None:
    native = short_cuts()
    tasks = _wake_threads(items) if native is None else native.wake_threads(items)
    for loop, on_loop in tasks.items():
        _resume_soon(loop, on_loop)


def _wake_threads(items: list[Awaited]) -> dict[AbstractEventLoop, list[TaskWaiter]]:
    """Wake the threads that wait for these items, and return the waiting tasks by loop."""
    tasks: dict[AbstractEventLoop, list[TaskWaiter]] = {}
    loop, on_loop = None, []
    for item in items:
        waiter = item.waiter
        if type(waiter) is TaskWaiter:
            if waiter._loop is not loop:
                loop = waiter._loop
                on_loop = tasks.setdefault(loop, [])
            on_loop.append(waiter)
        elif waiter is not None:
            waiter.wake()
    return tasks


def block(owner: Owner, item: Awaited, rows: Sized = ()) -> None:
    """Wait in this thread until the item is done, or has `rows`. An interruption cancels it."""
    if item.is_done or rows:
        return
    owner.check_alive()
    waiter = item.waiter
    check_unwatched(item)
    if type(waiter) is not ThreadWaiter:
        waiter = item.waiter = ThreadWaiter()
    try:
        waiter.thread = threading.get_ident()
        while not (item.is_done or rows):
            if not waiter.signal.acquire(timeout=LIVENESS_SECONDS):
                owner.check_alive()
    except BaseException:
        owner.cancel(item)
        raise
    finally:
        waiter.thread = None


async def suspend(owner: Owner, item: Awaited) -> None:
    """Wait in this task until the item is done. Cancelling the task cancels it."""
    if item.is_done:
        return
    waiter = task_waiter(owner, item)
    try:
        while not item.is_done:
            await waiter
    except CancelledError:
        owner.cancel(item)
        raise


def task_waiter(owner: Owner, item: Awaited) -> TaskWaiter:
    """Put a waiter for the running loop on the item, unless it has one."""
    owner.check_alive()
    check_unwatched(item)
    loop, native = get_running_loop(), short_cuts()
    if getattr(item.waiter, "_loop", None) is not loop:
        item.waiter = TaskWaiter(loop) if native is None else native.TaskWaiter(loop, _resume_soon)
    return item.waiter  # type: ignore[return-value]


def conclude(owner: Owner, item: Awaited) -> None:
    owner.warn()
    if item.error is not None:
        raise item.error


def check_unwatched(item: Awaited) -> None:
    waiter = item.waiter
    if waiter is not None and waiter.is_taken():
        raise MisuseError(f"another thread or task is waiting for {item.name}")


def _resume_soon(loop: AbstractEventLoop, waiters: Iterable[TaskWaiter]) -> None:
    # The waiters' loop may have been closed under them.
    try:  # noqa: SIM105 (`suppress` would cost more than the call)
        loop.call_soon_threadsafe(_resume, loop, iter(waiters))
    except RuntimeError:
        pass


def _resume(loop: AbstractEventLoop, waiters: Iterator[TaskWaiter]) -> None:
    native = short_cuts()
    try:
        if native is not None:
            native.resume_each(waiters)
        for waiter in waiters:
            waiter.resume()
    except BaseException:
        # A task has let KeyboardInterrupt or SystemExit through. The others still have news.
        _resume_soon(loop, waiters)
        raise
