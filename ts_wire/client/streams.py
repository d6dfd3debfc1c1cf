"""A job's output: row by row, as a whole, or step by step together with that of other jobs."""

from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar, final

from ts_wire.client.readers import Feed, Loop, Reader, StreamOwner, abandon
from ts_wire.client.session import backlog
from ts_wire.client.session.groups import StreamGroup
from ts_wire.client.session.pending import Stream
from ts_wire.client.waiting import block, check_unwatched, conclude, suspend
from ts_wire.messages.outputs import OutputRow
from ts_wire.protocol.errors import CallError, MisuseError
from ts_wire.text import quoted

if TYPE_CHECKING:
    from typing_extensions import Self

_Item = TypeVar("_Item")


class _Iterable(Generic[_Item]):
    """Serves `for` and `async for`. Whoever leaves early cancels the feed."""

    _feed: Feed

    def __init__(self, owner: StreamOwner, feed: Feed) -> None:
        self._owner, self._feed = owner, feed

    def cancel(self) -> bool:
        """Abort whatever still runs; False if all had ended."""
        return self._owner.cancel(self._feed)

    if TYPE_CHECKING:

        def __next__(self) -> _Item: ...

    else:

        @property
        def __next__(self) -> Callable[[], _Item]:
            # A property, so that what `next` calls is written in C. See `Reader`.
            return Reader(self._owner, self._for_iterating()).rows().__next__

    async def __anext__(self) -> _Item:
        item: _Item = await anext(Reader(self._owner, self._for_iterating()))
        return item

    def __iter__(self) -> Iterator[_Item]:
        loop = Loop(self._owner, self._for_iterating(), self)
        return loop.short_cut() or loop.rows()

    def __aiter__(self) -> AsyncIterator[_Item]:
        loop = Loop(self._owner, self._for_iterating(), self)
        return loop.short_cut() or loop

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *error: object) -> None:
        self.cancel()

    async def __aenter__(self) -> "Self":
        return self

    async def __aexit__(self, *error: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        abandon(self)

    def _for_iterating(self) -> Feed:
        return self._feed


@final
class TokenStream(_Iterable[OutputRow]):
    """A job's output. Get it whole with `wait()` or `await`, or row by row with `for` or
    `async for`. The last row has a `finished_reason`.

    Leaving the loop or a `with` block early, or dropping the stream, aborts the request.
    """

    _feed: Stream

    @property
    def rid(self) -> str:
        """The request's id."""
        return self._feed.rid

    @property
    def engine(self) -> int | None:
        """The engine that runs it. None before it is sent, or if a controller chooses."""
        self._owner.catch_up(self._feed)
        return next((index for index in self._feed.sent_to if index >= 0), None)

    def wait(self) -> OutputRow:
        """Block until the job ends, and return its output as one row, less any rows read before.

        Raises:
            CallError: The job failed. The error's `output` has the tokens that came.
            MisuseError: Someone else reads the stream, or has read all of it.
        """
        self._owner.check_may_block()
        block(self._owner, self._for_waiting())
        return self._result()

    def __await__(self) -> Generator[Any, None, OutputRow]:
        yield from suspend(self._owner, self._for_waiting()).__await__()
        return self._result()

    def _for_iterating(self) -> Stream:
        stream = self._feed
        if not stream.wants_rows or stream.group is not None:
            self._check_free()
            stream.wants_rows = True
        return stream

    def _for_waiting(self) -> Stream:
        stream = self._feed
        self._check_free()
        stream.wants_rows, stream.cuts = False, None
        return stream

    def _check_free(self) -> None:
        if self._feed.group is not None:
            raise MisuseError(f"{self._feed.name} is read in steps, together with others")
        check_unwatched(self._feed)

    def _result(self) -> OutputRow:
        stream = self._feed
        output = backlog.whole_output(stream)
        if isinstance(stream.error, CallError):
            stream.error.output = output
        conclude(self._owner, stream)
        if output is None:
            raise MisuseError(f"every row of {stream.name} has been read already")
        return output


@final
class StepStream(_Iterable[list[OutputRow]]):
    """What `steps` returns: for each engine step, a list of its rows for the streams added.

    Each stream has one last row, with a `finished_reason`. That is `error` if the stream failed,
    and its own `wait()` then raises the error. Leaving the loop or a `with` block early, or
    dropping this, aborts all the requests.
    """

    _feed: StreamGroup

    def add(self, stream: TokenStream) -> None:
        """Have this stream's rows come with the steps, from its first unread one. Any thread may.

        Raises:
            MisuseError: It is another client's or has another reader, or the steps were cancelled.
        """
        group = self._feed
        if not isinstance(stream, TokenStream) or stream._owner is not self._owner:
            raise MisuseError(f"steps take the streams of their own client, not {quoted(stream)}")
        if group.is_cancelled:
            raise MisuseError(f"{stream._feed.name} cannot join steps that were cancelled")
        if stream._feed.group is not group:
            stream._check_free()
        stream._feed.group = group
        try:
            group.joining.append((stream._feed, stream))
        finally:
            self._owner.fetch(group)
