"""What can go wrong with a call. An engine's refusal is none of these: it is a result."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from ts_wire.errors import WireError
from ts_wire.messages.outputs import OutputRow
from ts_wire.wire import Message


class CallError(WireError):
    """A call or stream ended without its result.

    Attributes:
        replies: Those that had arrived.
        engines: Who sent each of them; None where the wire does not say.
        failures: Over HTTP, why each of the other workers gave none.
        was_sent: False if no engine can have seen the request.
        output: From waiting for a job's whole result, the tokens that had come, if any row had.
    """

    replies: Sequence[Message] = ()
    engines: Sequence[int | str | None] = ()
    failures: Mapping[str, "CallError"] = MappingProxyType({})
    was_sent: bool = False
    output: OutputRow | None = None


class CallTimeoutError(CallError, TimeoutError):
    """The time ran out. Engines that got the request may still carry it out."""


class CallCancelledError(CallError):
    """The caller gave the call or stream up."""


class EngineDeadError(CallError):
    """An engine exited, or its connection broke."""


class SurplusEngineError(CallError):
    """More engines take requests than the client expects, so each would get only some of them."""


class LostTokensError(CallError):
    """A stream's rows do not add up to the engine's own count.

    Attributes:
        missing: How many tokens did not arrive. It is negative if some came twice.
    """

    missing: int = 0


class BrokenReplyError(CallError):
    """An engine answered with bytes that cannot be decoded. `__cause__` says where."""


class ClosedError(CallError):
    """The client or endpoint is closed, or its I/O worker has died."""


class QueueFullError(CallError):
    """A queue has reached its bound."""


class UnsupportedError(CallError):
    """This link, or one of its engines, does not take such a message."""


class InvalidJobError(CallError, ValueError):
    """An engine would refuse the job."""


class MisuseError(WireError, ValueError):
    """An argument is invalid, or something that works once was used again."""


class AddressError(WireError):
    """An address is malformed, or cannot be bound."""


class UnexpectedMessageError(WireError):
    """A peer sent something that nothing waits for. It is reported, never raised at a caller."""


class LayoutWarning(UserWarning):
    """An engine registered with columns or layouts that differ from those of this library."""


class FieldWarning(UserWarning):
    """A call by name has a key that names no field of its operation, so engines ignore it."""
