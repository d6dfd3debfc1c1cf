"""What a frontend waits for: calls, token streams and the engines themselves.

The I/O thread changes these objects, and one caller reads each, with no lock between them. So
`is_done` is set last, and a row is never changed once it is in `rows`.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, final

from ts_wire.client.session.results import CallResult
from ts_wire.errors import WireError
from ts_wire.messages.control_families import ControlOutput
from ts_wire.messages.outputs import OutputRow
from ts_wire.protocol.multipart import Frames

if TYPE_CHECKING:
    from ts_wire.client.session.groups import StreamGroup
    from ts_wire.client.session.lanes import Lane

# A row's `completion_tokens`, with its two figures of speculative decoding if it has either.
Cut: TypeAlias = int | tuple[int, int | None, float | None]


class Waiter(Protocol):
    """A thread or task that waits. Waking it when there is no news does no harm."""

    def wake(self) -> None: ...

    def is_taken(self) -> bool:
        """Return whether someone other than the caller is waiting on it now."""


class Awaited(Protocol):
    """What a thread or task can wait for: something `Pending`, or a group of streams."""

    name: str
    error: WireError | None
    waiter: Waiter | None

    @property
    def is_done(self) -> bool: ...


@dataclass(slots=True, eq=False)
class Pending:
    """Something submitted. It ends once: with `result`, or with `error`.

    Attributes:
        frames: The request, until it is sent.
        wanted: The engines that the caller named, if any.
        lasting: A copy of the request, if it is one that a later engine would have missed.
        give_up_at: When to stop waiting for a dead engine's replacement.
        sent_to: The engines that got the request.
        incarnations: Which processes those engines were when it was sent, for a lasting call.
        waiter: Whoever waits sets it.
    """

    name: str
    timeout: float
    frames: Frames
    wanted: Sequence[int] | None = None
    lasting: object = None
    deadline: float = math.inf
    give_up_at: float = math.inf
    sent_to: Sequence[int] = ()
    replies: list[Any] = field(default_factory=list)
    result: CallResult[Any] | None = None
    error: WireError | None = None
    is_done: bool = False
    waiter: Waiter | None = None
    incarnations: Mapping[Any, object] | None = None

    def has_failed(self) -> bool:
        """Return whether a call is bound to fail, though some engines may still be at work."""
        return self.error is not None or not all(each.outcome().success for each in self.replies)

    def notify(self) -> None:
        waiter = self.waiter
        if waiter is not None:
            waiter.wake()


@final
class Readiness(Pending):
    """Ends when every engine is connected."""

    __slots__ = ()


@final
@dataclass(slots=True, eq=False)
class TaggedCall(Pending):
    """A control request.

    Attributes:
        lane: That of its type, once it is no longer held.
        says_who: Ask one engine at a time, and give the replies as those of a call by name.
        unasked: The engines whose turn is still to come.
        wants_version: Each reply becomes a reply by name, whose message is the weight version.
    """

    reply_type: type[ControlOutput] = field(kw_only=True)
    lane: "Lane | None" = None
    says_who: bool = False
    unasked: Sequence[int] = ()
    wants_version: bool = False


@final
@dataclass(slots=True, eq=False)
class NamedCall(Pending):
    """A `ControlCall`.

    Attributes:
        unanswered: For each call id that is still open, its engine.
        reply_type: The class to give the replies, if the caller submitted a typed request.
    """

    unanswered: dict[int, int] = field(default_factory=dict)
    reply_type: type[ControlOutput] | None = None


@final
@dataclass(slots=True, eq=False)
class Stream(Pending):
    """A job and its outputs. `backlog` explains where those wait, and `versions` their labels.

    Attributes:
        holds_tokens_back: The engine does not send each token at once.
        wire_id: What the engine calls it. That is `rid`, unless `rid` was aborted lately.
        received: How many tokens have come.
        is_counted: False once a row has come without the engine's own count.
        weight_version: The label of the weights that make its tokens now.
        may_straddle: Its next row may hold tokens of the weights before those.
        wants_rows: Its reader iterates, or is a group. The reader sets this.
        rows: Ready for the reader.
        gathered: All later rows, joined into one.
        cuts: Where the first of those ended. None if nobody will ask.
        remainder: Those rows, while the reader of a stream that is done moves them to `rows`.
        sizes: The estimated bytes of the unread rows, but for light ones.
        gathered_bytes: The same for what `gathered` holds besides tokens.
    """

    rid: str = ""
    prompt_tokens: int = 0
    has_stop_strings: bool = False
    holds_tokens_back: bool = False
    wire_id: str = ""
    received: int = 0
    is_counted: bool = True
    weight_version: str | None = None
    may_straddle: bool = False
    wants_rows: bool = False
    group: "StreamGroup | None" = None
    rows: deque[OutputRow] = field(default_factory=deque)
    gathered: OutputRow | None = None
    cuts: list[Cut] | None = field(default_factory=list)
    remainder: Iterator[OutputRow] | None = None
    sizes: list[int] = field(default_factory=list)
    gathered_bytes: int = 0

    @property
    def holds_rows_back(self) -> bool:
        """Whether a reader that finds no rows must ask the I/O thread for them."""
        return self.gathered is not None

    @property
    def rows_unread(self) -> int:
        """At most how many of its rows wait for the reader, here and in its group's steps."""
        group = self.group
        return len(self.rows) + (0 if group is None else len(group.rows))
