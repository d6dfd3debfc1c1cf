"""A call that a scenario has sent, and the replies that the observer has paired with it."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ts_wire.errors import WireError
from ts_wire.messages.calls import ControlCall, ControlReplySlim
from ts_wire.messages.control_families import SHORT_TIMEOUT, ControlOutput, ControlRequest
from ts_wire.protocol.methods import method_named, request_of, timeout_in
from ts_wire.rules.states import SHORTEST_FLUSH_SECONDS, drains
from ts_wire.text import quoted

Reply: TypeAlias = ControlOutput | ControlReplySlim


@dataclass(slots=True, eq=False)
class Call:
    """One control message, to one engine of the gateway link or to all ranks of the internal link.

    Attributes:
        key: What marks its replies: their class, or the call id.
        request: What it asks for, if that is an operation which engines serve.
        ranks: How many replies it gets, or None while that is being found out.
        replies: By the numbers of their messages.
        retry_seconds: How long the engine may go on trying before it refuses.
    """

    index: int
    engine: int | None
    name: str
    key: type | int
    request: ControlRequest[Any] | None
    ranks: int | None
    replies: dict[int, Reply] = field(default_factory=dict)
    retry_seconds: float = 0.0

    @property
    def is_answered(self) -> bool:
        return self.ranks is not None and len(self.replies) >= self.ranks

    @property
    def drains(self) -> bool:
        return drains(self.request)

    @property
    def refusals(self) -> list[str]:
        outcomes = [reply.outcome() for reply in self.replies.values()]
        return [outcome.message for outcome in outcomes if not outcome.success]


def named_call(index: int, engine: int | None, message: ControlCall) -> Call:
    call = Call(index, engine, f"the call {quoted(message.method)}", message.call_id, None, 1)
    with contextlib.suppress(WireError):
        method = method_named(message.method)
        if method.takes_timeout:
            seconds = max(SHORTEST_FLUSH_SECONDS, timeout_in(message))
            call.retry_seconds = min(seconds, SHORT_TIMEOUT)
        if method.is_served:
            call.request = request_of(message)
    return call
