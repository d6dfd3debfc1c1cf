"""What a frontend waits for: calls, token streams and the engines themselves."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar, final

from ts_wire.messages.calls import ControlReplySlim
from ts_wire.messages.control_families import ControlOutput
from ts_wire.messages.outputs import OutputRow
from ts_wire.protocol.errors import CallError
from ts_wire.protocol.rows import merge_into

Frames: TypeAlias = list[bytes]
AnyReply_co = TypeVar("AnyReply_co", bound=ControlOutput | ControlReplySlim, covariant=True)

_ROWS_KEPT_APART = 64


@final
@dataclass(slots=True)
class CallResult(Generic[AnyReply_co]):
    """What all engines said about one operation.

    Attributes:
        success: Whether every engine carried it out.
        message: Each distinct message once, joined by " | ", those of refusals first.
        replies: One for each engine. Tagged replies name no rank and are in order of arrival;
            those of a call by name are in order of `engine_index`.
    """

    success: bool
    message: str
    replies: Sequence[AnyReply_co]

    def __bool__(self) -> bool:
        return self.success


def result_of(replies: Sequence[AnyReply_co]) -> CallResult[AnyReply_co]:
    outcomes = sorted([reply.outcome() for reply in replies])
    messages = dict.fromkeys([message for _, message in outcomes if message])
    return CallResult(outcomes[0].success, " | ".join(messages), replies)


@dataclass(slots=True, eq=False)
class Pending:
    """Something submitted. It ends once: with its replies, or with `error`.

    Attributes:
        wanted: The engines that the caller named, if any.
        give_up_at: When to stop waiting for a dead engine's replacement.
        sent_to: The engines that got the request.
        wake: Called once, on the next change. Whoever waits sets it.
    """

    name: str
    timeout: float
    frames: Frames
    wanted: Sequence[int] | None = None
    deadline: float = math.inf
    give_up_at: float = math.inf
    sent_to: Sequence[int] = ()
    replies: list[Any] = field(default_factory=list)
    is_done: bool = False
    error: CallError | None = None
    wake: Callable[[], None] | None = None

    def notify(self) -> None:
        wake, self.wake = self.wake, None
        if wake is not None:
            wake()


@final
class Readiness(Pending):
    """Ends when every engine is connected."""

    __slots__ = ()


@final
@dataclass(slots=True, eq=False, kw_only=True)
class TaggedCall(Pending):
    reply_type: type[ControlOutput]


@final
@dataclass(slots=True, eq=False)
class NamedCall(Pending):
    """A `ControlCall`. `unanswered` maps each call id that is still open to its engine."""

    unanswered: dict[int, int] = field(default_factory=dict)


@final
@dataclass(slots=True, eq=False, kw_only=True)
class Stream(Pending):
    rid: str
    prompt_tokens: int
    has_stop_strings: bool
    rows: deque[OutputRow] = field(default_factory=deque)
    unread_tokens: int = 0

    def put(self, row: OutputRow) -> None:
        """Keep a row. A reader that lags gets longer rows, which cost far less than many."""
        self.unread_tokens += len(row.output_ids)
        if len(self.rows) < _ROWS_KEPT_APART:
            self.rows.append(row)
        else:
            merge_into(self.rows[-1], row)

    def take(self) -> OutputRow:
        row = self.rows.popleft()
        self.unread_tokens -= len(row.output_ids)
        return row


def snapshot(frames: Sequence[bytes | memoryview]) -> Frames:
    """Copy tensor frames, which are views of memory that the caller may overwrite."""
    return list(map(bytes, frames))
