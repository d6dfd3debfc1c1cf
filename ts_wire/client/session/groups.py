"""Streams that one reader takes together, a step at a time.

A member's rows reach its own `rows` first, as for any reader that iterates. After each batch they
move on to the group's queue, all as one step. While that queue is full they stay where they are, so
a stream's own bounds hold for a group that lags.

As with a stream, the I/O thread changes a group and one caller reads it, with no lock between them.
"""

from collections import deque
from typing import final

from ts_wire.client.session import backlog
from ts_wire.client.session.pending import Awaited, Stream, Waiter
from ts_wire.errors import WireError
from ts_wire.messages.outputs import OutputRow


@final
class StreamGroup:
    """What a `StepStream` reads.

    Attributes:
        rows: The steps that are ready for the reader, each a list of rows.
        step: The one that is being put together.
        joining: Streams that a caller has added, and the I/O thread has not seen yet. Each is with
            its handle, as in `members`, since dropping that would abort it.
        members: Those whose last row is not in `rows` yet.
        lagging: Those that keep their rows until the reader has caught up.
    """

    name = "the steps"
    error: WireError | None = None

    def __init__(self, keeps_open: bool) -> None:
        self.rows: deque[list[OutputRow]] = deque()
        self.step: list[OutputRow] = []
        self.joining: deque[tuple[Stream, object]] = deque()
        self.members: dict[Stream, object] = {}
        self.lagging: dict[Stream, None] = {}
        self.waiter: Waiter | None = None
        self.keeps_open, self.is_cancelled = keeps_open, False
        self._ended: list[Stream] = []

    @property
    def is_done(self) -> bool:
        """Whether no more steps will come, unless a stream is added."""
        # In the order in which a stream moves through them, so that none can slip past.
        return not (self.joining or self.members or self.keeps_open)

    @property
    def holds_rows_back(self) -> bool:
        return bool(self.joining or self.lagging)

    def take_in(self) -> None:
        """Make members of the streams that were added."""
        while self.joining:
            stream, handle = self.joining[0]
            if stream not in self.members:
                stream.group, stream.wants_rows, self.members[stream] = self, True, handle
                self.collect(stream)
            self.joining.popleft()

    def collect(self, stream: Stream) -> None:
        """Move a member's rows to the step, unless the reader lags."""
        if stream.is_done:
            self._collect_last(stream)
        elif len(self.rows) >= backlog.ROWS_KEPT_APART or (self.rows and stream in self.lagging):
            self.lagging[stream] = None
        else:
            self.lagging.pop(stream, None)
            backlog.release(stream)
            self.step += stream.rows
            stream.rows.clear()

    def publish(self) -> bool:
        """End the step, and return whether the reader has news."""
        if self.lagging and not self.rows:
            for stream in list(self.lagging):
                self.collect(stream)
        has_news = bool(self.step or self._ended)
        if self.step:
            self.rows.append(self.step)
            self.step = []
        while self._ended:
            del self.members[self._ended.pop()]
        return has_news

    def _collect_last(self, stream: Stream) -> None:
        if stream.rows or stream.gathered is not None:
            backlog.release_at_end(stream)
            self.step += stream.rows
            stream.rows.clear()
        if stream.error is not None:
            self.step.append(_error_row(stream, stream.error))
        self.lagging.pop(stream, None)
        stream.group = None
        self._ended.append(stream)


def end_step(groups: dict[StreamGroup, None], changed: list[Awaited], start: int = 0) -> None:
    """Give each group, as one step, the news of its members that are in `changed` from `start`."""
    for item in changed[start:]:
        if type(item) is Stream and item.group is not None and item in item.group.members:
            item.group.collect(item)
    for group in list(groups):
        if group.publish():
            changed.append(group)
        if group.is_done:
            del groups[group]


def _error_row(stream: Stream, error: WireError) -> OutputRow:
    detail = {"type": "error", "err_type": type(error).__name__, "message": str(error)}
    return OutputRow(
        stream.rid, [], "error", stream.prompt_tokens, stream.received, 0, [], [], detail
    )
