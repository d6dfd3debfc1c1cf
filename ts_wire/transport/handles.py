"""What `submit` returns. Each can be waited for by a thread or by a task."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Generator, Iterator
from typing import Any, Generic, final

from ts_wire.messages.outputs import OutputRow
from ts_wire.protocol.errors import MisuseError
from ts_wire.protocol.pending import AnyReply_co, CallResult, Pending, Stream, result_of
from ts_wire.transport.driver import Driver

_LIVENESS_SECONDS = 0.5


def _has_news(item: Pending) -> bool:
    return item.is_done or (isinstance(item, Stream) and bool(item.rows))


def _check_unwatched(item: Pending) -> None:
    if item.wake is not None:
        raise MisuseError(f"another thread or task is waiting for {item.name}")


def check_may_block(driver: Driver) -> None:
    driver.check_alive()
    if threading.current_thread() is driver.thread and driver.end is None:
        raise MisuseError("blocking here would stop the client's own event loop: use await")


def block(driver: Driver, item: Pending) -> None:
    """Wait in this thread until the item has news. An interruption cancels it."""
    with driver.lock:
        if _has_news(item):
            return
        _check_unwatched(item)
        signal = threading.Lock()
        signal.acquire()
        item.wake = signal.release
    try:
        while not signal.acquire(timeout=_LIVENESS_SECONDS):
            driver.check_alive()
    except BaseException:
        driver.cancel(item)
        raise


async def suspend(driver: Driver, item: Pending) -> None:
    """Wait in this task until the item has news. Cancelling the task cancels it."""
    loop = asyncio.get_running_loop()
    driver.check_alive()
    future, thread = loop.create_future(), threading.get_ident()

    def resolve() -> None:
        if not future.done():
            future.set_result(None)

    def wake() -> None:
        # The waiter's loop may have been closed under it.
        with contextlib.suppress(RuntimeError):
            if threading.get_ident() == thread:
                resolve()
            else:
                loop.call_soon_threadsafe(resolve)

    with driver.lock:
        if _has_news(item):
            return
        _check_unwatched(item)
        item.wake = wake
    try:
        await future
    except asyncio.CancelledError:
        driver.cancel(item)
        raise


def conclude(driver: Driver, item: Pending) -> None:
    driver.warn()
    if item.error is not None:
        raise item.error


@final
class ExecutionHandle(Generic[AnyReply_co]):
    """A call that is under way. Get its result once, with `wait()` or `await`."""

    __slots__ = ("_call", "_driver", "_unused")

    def __init__(self, driver: Driver, call: Pending) -> None:
        self._driver, self._call = driver, call
        self._unused = threading.Lock()

    @property
    def timeout(self) -> float:
        """The seconds that the call has, counted from `submit`."""
        return self._call.timeout

    def done(self) -> bool:
        """Return whether waiting would return, or raise, at once."""
        return self._call.is_done

    def cancel(self) -> bool:
        """Give the call up; False if it had ended. Engines that have it still carry it out."""
        return self._driver.cancel(self._call)

    def wait(self) -> CallResult[AnyReply_co]:
        """Block until every engine has answered.

        Raises:
            CallError: There is no result, and the subclass says why.
            MisuseError: The handle was used before.
        """
        check_may_block(self._driver)
        self._use()
        block(self._driver, self._call)
        return self._result()

    def __await__(self) -> Generator[Any, None, CallResult[AnyReply_co]]:
        self._use()
        yield from suspend(self._driver, self._call).__await__()
        return self._result()

    def __repr__(self) -> str:
        return f"<ExecutionHandle of {self._call.name}, {'done' if self.done() else 'pending'}>"

    def _use(self) -> None:
        if not self._unused.acquire(blocking=False):
            raise MisuseError(f"the handle of {self._call.name} was waited for already")

    def _result(self) -> CallResult[AnyReply_co]:
        conclude(self._driver, self._call)
        return result_of(self._call.replies)


@final
class TokenStream:
    """A job's outputs, for `for` or `async for`. The last one has a `finished_reason`.

    Leaving the loop or a `with` block early, or dropping the stream, aborts the request.
    """

    def __init__(self, driver: Driver, stream: Stream) -> None:
        self._driver, self._stream = driver, stream

    @property
    def rid(self) -> str:
        """The request's id."""
        return self._stream.rid

    @property
    def engine(self) -> int | None:
        """The engine that runs it. None before it is sent, or if a controller chooses."""
        return next((index for index in self._stream.sent_to if index >= 0), None)

    def cancel(self) -> bool:
        """Abort the request; False if it had ended."""
        return self._driver.cancel(self._stream)

    def __next__(self) -> OutputRow:
        check_may_block(self._driver)
        block(self._driver, self._stream)
        return self._take(StopIteration)

    async def __anext__(self) -> OutputRow:
        await suspend(self._driver, self._stream)
        return self._take(StopAsyncIteration)

    def __iter__(self) -> Iterator[OutputRow]:
        return _Loop(self)

    def __aiter__(self) -> AsyncIterator[OutputRow]:
        return _Loop(self)

    def __enter__(self) -> "TokenStream":
        return self

    def __exit__(self, *error: object) -> None:
        self.cancel()

    async def __aenter__(self) -> "TokenStream":
        return self

    async def __aexit__(self, *error: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self._abandon()

    def _abandon(self) -> None:
        self._driver.abandon(self._stream)

    def _take(self, end: type[Exception]) -> OutputRow:
        with self._driver.lock:
            if self._stream.rows:
                return self._stream.take()
        conclude(self._driver, self._stream)
        raise end


class _Loop:
    """One loop over a stream. A `break` drops it, even if the stream itself is still held."""

    def __init__(self, stream: TokenStream) -> None:
        self._stream = stream

    def __iter__(self) -> "_Loop":
        return self

    def __aiter__(self) -> "_Loop":
        return self

    def __next__(self) -> OutputRow:
        return next(self._stream)

    async def __anext__(self) -> OutputRow:
        return await anext(self._stream)

    def __del__(self) -> None:
        self._stream._abandon()
