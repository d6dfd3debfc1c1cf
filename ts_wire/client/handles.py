"""What `submit` returns. Each can be waited for by a thread or by a task."""

import threading
from asyncio import CancelledError, get_running_loop
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, Generic, Protocol, final

from ts_wire.client.session.pending import Pending, Stream
from ts_wire.client.session.results import AnyReply_co, CallResult
from ts_wire.client.waiting import Owner, TaskWaiter, block, conclude, suspend, task_waiter
from ts_wire.messages.outputs import OutputRow
from ts_wire.protocol.errors import MisuseError


class StreamOwner(Owner, Protocol):
    def abandon(self, stream: Stream) -> None:
        """Cancel without waiting. A finaliser calls this, in the middle of anything."""

    def fetch_overflow(self, stream: Stream) -> None:
        """Have the overflow moved to the rows soon."""

    def catch_up(self, stream: Stream) -> None:
        """Wait until the job has been sent, if it can be sent now."""


@final
class ExecutionHandle(Generic[AnyReply_co]):
    """A call that is under way. Get its result once, with `wait()` or `await`."""

    __slots__ = ("_call", "_owner", "_unused")

    def __init__(self, owner: Owner, call: Pending) -> None:
        self._owner, self._call = owner, call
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
        return self._owner.cancel(self._call)

    def wait(self) -> CallResult[AnyReply_co]:
        """Block until every engine has answered.

        Raises:
            CallError: There is no result, and the subclass says why.
            MisuseError: The handle was used before.
        """
        self._owner.check_may_block()
        self._use()
        block(self._owner, self._call)
        return self._result()

    def __await__(self) -> Generator[Any, None, CallResult[AnyReply_co]]:
        self._use()
        yield from suspend(self._owner, self._call).__await__()
        return self._result()

    def __repr__(self) -> str:
        return f"<ExecutionHandle of {self._call.name}, {'done' if self.done() else 'pending'}>"

    def _use(self) -> None:
        if not self._unused.acquire(blocking=False):
            raise MisuseError(f"the handle of {self._call.name} was waited for already")

    def _result(self) -> CallResult[AnyReply_co]:
        conclude(self._owner, self._call)
        assert self._call.result is not None
        return self._call.result


class _RowReader:
    """Reads one stream's rows.

    As an iterator it yields the queue of rows, each time that there is one in it. The row itself is
    taken by `map`, in C. So no interrupt can land between taking a row and handing it over.
    """

    __slots__ = ("_owner", "_stream", "_waiter")

    def __init__(self, owner: StreamOwner, stream: Stream) -> None:
        self._owner, self._stream = owner, stream
        self._waiter: TaskWaiter | None = None

    def rows(self) -> Iterator[OutputRow]:
        return map(deque.popleft, self)

    def __iter__(self) -> "_RowReader":
        return self

    def __aiter__(self) -> "_RowReader":
        return self

    def __next__(self) -> deque[OutputRow]:
        owner, stream = self._owner, self._stream
        if not stream.rows and not stream.is_done:
            owner.check_may_block()
            if stream.overflow is not None:
                owner.fetch_overflow(stream)
            block(owner, stream)
        if not stream.rows:
            conclude(owner, stream)
            raise StopIteration
        return stream.rows

    async def __anext__(self) -> OutputRow:
        """This is `suspend` written out, since it runs for every token."""
        stream = self._stream
        rows = stream.rows
        while not rows:
            waiter = self._waiter
            if stream.is_done:
                if rows:
                    break
                conclude(self._owner, stream)
                raise StopAsyncIteration
            if waiter is None or waiter is not stream.waiter or waiter.callback is not None:
                self._waiter = task_waiter(self._owner, stream)
                continue
            if stream.overflow is not None:
                self._owner.fetch_overflow(stream)
            try:
                await waiter
            except CancelledError:
                self._owner.cancel(stream)
                raise
            except RuntimeError:
                # A task of another loop has taken over. Asking each time would cost a system call.
                if waiter._loop is get_running_loop():
                    raise
                self._waiter = None
        # Python runs signal handlers after a call, such as popleft(), but not after a deletion.
        row = rows[0]
        del rows[0]
        return row


class _Loop(_RowReader):
    """One loop over a stream. A `break` drops it, even if the stream itself is still held."""

    __slots__ = ("_handle",)

    def __init__(self, handle: "TokenStream") -> None:
        super().__init__(handle._owner, handle._stream)
        self._handle = handle

    def __del__(self) -> None:
        _abandon(self)


@final
class TokenStream:
    """A job's outputs, for `for` or `async for`. The last one has a `finished_reason`.

    Leaving the loop or a `with` block early, or dropping the stream, aborts the request.
    """

    def __init__(self, owner: StreamOwner, stream: Stream) -> None:
        self._owner, self._stream = owner, stream

    @property
    def rid(self) -> str:
        """The request's id."""
        return self._stream.rid

    @property
    def engine(self) -> int | None:
        """The engine that runs it. None before it is sent, or if a controller chooses."""
        self._owner.catch_up(self._stream)
        return next((index for index in self._stream.sent_to if index >= 0), None)

    def cancel(self) -> bool:
        """Abort the request; False if it had ended."""
        return self._owner.cancel(self._stream)

    if TYPE_CHECKING:

        def __next__(self) -> OutputRow: ...

    else:

        @property
        def __next__(self) -> Callable[[], OutputRow]:
            # A property, so that what `next` calls is written in C. See `_RowReader`.
            return _RowReader(self._owner, self._stream).rows().__next__

    async def __anext__(self) -> OutputRow:
        return await anext(_RowReader(self._owner, self._stream))

    def __iter__(self) -> Iterator[OutputRow]:
        return _Loop(self).rows()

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
        _abandon(self)


def _abandon(holder: TokenStream | _Loop) -> None:
    # An interrupt may have left the holder half built.
    stream = getattr(holder, "_stream", None)
    if stream is not None and not stream.is_done:
        holder._owner.abandon(stream)
