"""What all control requests, and all their replies, have in common."""

# The overloads below narrow `cls` on purpose, which mypy reports.
# mypy: disable-error-code="misc, overload-overlap"

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar, get_args, overload

from ts_wire.errors import DeclarationError
from ts_wire.messages.bases import GatewayOutput, Routed, TaggedControlRequest

if TYPE_CHECKING:
    from ts_wire.buffers import Buffer
    from ts_wire.codec.limits import Limits
    from ts_wire.messages.control import AnyControlOutput, AnyControlRequest

    class _Variant(Protocol):
        """A reply that a program declares, as opposed to the family itself."""

        @property
        def success(self) -> bool: ...

    _Output = TypeVar("_Output", bound=AnyControlOutput | _Variant)
    _Request = TypeVar("_Request", bound=AnyControlRequest)


class Outcome(NamedTuple):
    """What one engine said about one operation."""

    success: bool
    message: str


class MemoryBound:
    """Marks a request whose time is that of moving weights or caches, so minutes are normal."""

    __slots__ = ()


class ControlOutput(Routed, GatewayOutput, family=True):
    """An engine's reply to a control request. It carries no call id and no rank.

    `decode` and `knows` cover the protocol's 17 replies, whatever else a program declares.
    """

    __slots__ = ()

    def outcome(self) -> Outcome:
        """Return whether this engine carried the operation out, and what it said."""
        return Outcome(getattr(self, "success", True), getattr(self, "message", None) or "")

    if TYPE_CHECKING:
        # A union of final classes lets a type checker prove that a `match` is exhaustive.

        @overload  # type: ignore[no-overload-impl]
        @classmethod
        def decode(cls: type[_Output], data: Buffer, *, limits: Limits = ...) -> _Output: ...
        @overload
        @classmethod
        def decode(cls, data: Buffer, *, limits: Limits = ...) -> AnyControlOutput: ...

        @overload  # type: ignore[no-overload-impl]
        @classmethod
        def decode_frames(
            cls: type[_Output], frames: Sequence[Buffer], *, limits: Limits = ...
        ) -> _Output: ...
        @overload
        @classmethod
        def decode_frames(
            cls, frames: Sequence[Buffer], *, limits: Limits = ...
        ) -> AnyControlOutput: ...


Reply_co = TypeVar("Reply_co", bound=ControlOutput, covariant=True)


class ControlRequest(TaggedControlRequest, Generic[Reply_co], family=True):
    """An operation on a scheduler. A variant is a `ControlRequest[ItsReply]`.

    `decode` and `knows` cover the protocol's 17 requests, whatever else a program declares.
    """

    __slots__ = ()

    @classmethod
    def reply_type(cls) -> type[Reply_co]:
        """Return the class of the reply that each engine sends."""
        for each in cls.__mro__:
            for base in vars(each).get("__orig_bases__", ()):
                for argument in get_args(base):
                    if isinstance(argument, type) and issubclass(argument, ControlOutput):
                        reply: Any = argument
                        return reply  # type: ignore[no-any-return]
        raise DeclarationError(
            f"{cls.__name__} names no reply: derive it from ControlRequest[ItsReply]"
        )

    if TYPE_CHECKING:

        @overload  # type: ignore[override,no-overload-impl]
        @classmethod
        def decode(cls: type[_Request], data: Buffer, *, limits: Limits = ...) -> _Request: ...
        @overload
        @classmethod
        def decode(cls, data: Buffer, *, limits: Limits = ...) -> AnyControlRequest: ...

        @overload  # type: ignore[override,no-overload-impl]
        @classmethod
        def decode_frames(
            cls: type[_Request], frames: Sequence[Buffer], *, limits: Limits = ...
        ) -> _Request: ...
        @overload
        @classmethod
        def decode_frames(
            cls, frames: Sequence[Buffer], *, limits: Limits = ...
        ) -> AnyControlRequest: ...
