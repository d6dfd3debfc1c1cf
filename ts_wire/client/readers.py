"""Takes rows from a stream, or steps from a group of streams, in a thread or in a task."""

from asyncio import CancelledError, get_running_loop
from collections import deque
from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias

from ts_wire.client.native import short_cuts
from ts_wire.client.session import backlog
from ts_wire.client.session.groups import StreamGroup
from ts_wire.client.session.pending import Stream
from ts_wire.client.waiting import LIVENESS_SECONDS, Owner, TaskWaiter, block, conclude, task_waiter

Feed: TypeAlias = Stream | StreamGroup


class StreamOwner(Owner, Protocol):
    def abandon(self, feed: Feed) -> None:
        """Cancel without waiting. A finaliser calls this, in the middle of anything."""

    def fetch(self, feed: Feed) -> None:
        """Have the rows that are held back made ready soon."""

    def catch_up(self, stream: Stream) -> None:
        """Wait until the job has been sent, if it can be sent now."""


class Reader:
    """Reads the queue `rows` of a stream or a group.

    As an iterator it yields that queue, each time that there is something in it. The row itself is
    taken by `map`, in C. So no interrupt can land between taking a row and handing it over.
    """

    __slots__ = ("_feed", "_owner", "_rows", "_waiter")

    def __init__(self, owner: StreamOwner, feed: Feed) -> None:
        self._owner, self._feed = owner, feed
        self._rows: deque[Any] = feed.rows
        self._waiter: TaskWaiter | None = None

    def rows(self) -> Iterator[Any]:
        return map(deque.popleft, self)

    def __iter__(self) -> "Reader":
        return self

    def __aiter__(self) -> "Reader":
        return self

    def __next__(self) -> deque[Any]:
        owner, feed, rows = self._owner, self._feed, self._rows
        while not rows:
            if feed.is_done:
                if self._is_drained():
                    raise StopIteration
                continue
            owner.check_may_block()
            if feed.holds_rows_back:
                owner.fetch(feed)
            block(owner, feed, rows)
        return rows

    async def __anext__(self) -> Any:
        """This is `suspend` written out, since it runs for every token."""
        feed, rows = self._feed, self._rows
        while not rows:
            waiter = self._waiter
            if feed.is_done:
                if self._is_drained():
                    raise StopAsyncIteration
                continue
            if waiter is None or waiter is not feed.waiter or waiter.callback is not None:
                self._waiter = task_waiter(self._owner, feed)
                continue
            if feed.holds_rows_back:
                self._owner.fetch(feed)
            try:
                await waiter
            except BaseException as error:
                if not self.survives(error, waiter):
                    raise
        # Python runs signal handlers after a call, such as popleft(), but not after a deletion.
        row = rows[0]
        del rows[0]
        return row

    def survives(self, error: BaseException, waiter: TaskWaiter) -> bool:
        """Deal with what was thrown into a waiting task, and return whether it may wait again."""
        if isinstance(error, CancelledError):
            self.cancel()
        # A task of another loop has taken over. Asking each time would cost a system call.
        if isinstance(error, RuntimeError) and waiter._loop is not get_running_loop():
            self._waiter = None
            return True
        return False

    def cancel(self) -> None:
        self._owner.cancel(self._feed)

    def _is_drained(self) -> bool:
        """Return whether a feed that is done has nothing left, or raise its error then."""
        if isinstance(self._feed, Stream):
            backlog.release_at_end(self._feed)
        if self._rows:
            return False
        conclude(self._owner, self._feed)
        return True


class Loop(Reader):
    """One loop over a feed. A `break` drops it, even if the feed's handle is still held."""

    __slots__ = ("_handle",)

    def __init__(self, owner: StreamOwner, feed: Feed, handle: object) -> None:
        super().__init__(owner, feed)
        self._handle = handle

    def short_cut(self) -> Any:
        """Return an iterator in native code that stands in front of this one, if there is one."""
        native = short_cuts()
        return None if native is None else native.QuickReader(self, self._feed, LIVENESS_SECONDS)

    def __del__(self) -> None:
        abandon(self)


def abandon(holder: Any) -> None:
    # An interrupt may have left the holder half built.
    feed = getattr(holder, "_feed", None)
    if feed is not None and not feed.is_done:
        holder._owner.abandon(feed)
