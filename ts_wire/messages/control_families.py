"""What all control requests, and all their replies, have in common."""

# The overloads below narrow `cls` on purpose, which mypy reports.
# mypy: disable-error-code="misc, overload-overlap"

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar, overload

from ts_wire.errors import DeclarationError
from ts_wire.messages.bases import GatewayOutput, Routed, TaggedControlRequest
from ts_wire.messages.conventions import Outcome, outcome_in_fields, refusal_of

if TYPE_CHECKING:
    from typing_extensions import Self

    from ts_wire.buffers import Buffer
    from ts_wire.codec.limits import Limits
    from ts_wire.messages.control import AnyControlOutput, AnyControlRequest

    class _Variant(Protocol):
        """A reply that a program declares, as opposed to the family itself."""

        @property
        def success(self) -> bool: ...

    _Output = TypeVar("_Output", bound=AnyControlOutput | _Variant)
    _Request = TypeVar("_Request", bound=AnyControlRequest)

SHORT_TIMEOUT = 60.0
LONG_TIMEOUT = 1800.0


@dataclass(frozen=True, slots=True)
class Method:
    """A name by which an operation is called: as a `ControlCall`, or as an HTTP route.

    Its body has the request's fields, but for these differences.

    Attributes:
        is_served: False if no engine takes this name, so that the operation must go tagged.
        implies: The fields that the name itself sets.
        defaults: By field. A function gets the other fields' values.
        spellings: The body's key, by field.
        takes_timeout: A number of seconds stands in place of the body.
        refuses_other_keys: Other methods ignore a key that names no field.
    """

    name: str
    is_served: bool = True
    implies: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    spellings: Mapping[str, str] = field(default_factory=dict)
    takes_timeout: bool = False
    refuses_other_keys: bool = False


class MemoryBound:
    """Marks a request whose time is that of moving weights or caches, so minutes are normal."""

    __slots__ = ()


class ControlOutput(Routed, GatewayOutput, family=True):
    """An engine's reply to a control request. It carries no call id and no rank.

    `decode` and `knows` cover the protocol's replies, whatever else a program declares.
    """

    __slots__ = ()

    def outcome(self) -> Outcome:
        """Return whether this engine carried the operation out, and what it said."""
        return outcome_in_fields(self)

    @classmethod
    def refusal(cls, message: str) -> "Self | None":
        """Return a reply that says no, or None if this class has no way to, like a query's.

        `success` is false, `message` holds the reason, and other required fields are blank.
        Override this together with `outcome` if your reply fails in another way.
        """
        reply: Self | None = refusal_of(cls, message)
        return reply

    if TYPE_CHECKING:
        # A union of final classes lets a type checker prove that a `match` is exhaustive.

        @overload  # type: ignore[no-overload-impl]
        @classmethod
        def decode(
            cls: type[_Output], data: Buffer, *, limits: Limits = ..., token_arrays: bool = ...
        ) -> _Output: ...
        @overload
        @classmethod
        def decode(
            cls, data: Buffer, *, limits: Limits = ..., token_arrays: bool = ...
        ) -> AnyControlOutput: ...

        @overload  # type: ignore[no-overload-impl]
        @classmethod
        def decode_frames(
            cls: type[_Output],
            frames: Sequence[Buffer],
            *,
            limits: Limits = ...,
            token_arrays: bool = ...,
        ) -> _Output: ...
        @overload
        @classmethod
        def decode_frames(
            cls, frames: Sequence[Buffer], *, limits: Limits = ..., token_arrays: bool = ...
        ) -> AnyControlOutput: ...


Reply_co = TypeVar("Reply_co", bound=ControlOutput, covariant=True)


class ControlRequest(TaggedControlRequest, Generic[Reply_co], family=True):
    """An operation on a scheduler. A variant is a `ControlRequest[ItsReply]`.

    `decode` and `knows` cover the protocol's requests, whatever else a program declares.
    """

    __slots__ = ()
    __methods__: ClassVar[tuple[Method, ...]] = ()

    def default_timeout(self) -> float:
        """Return the seconds that a caller waits for the replies, unless told otherwise."""
        return LONG_TIMEOUT if isinstance(self, MemoryBound) else SHORT_TIMEOUT

    @classmethod
    def reply_type(cls) -> type[Reply_co]:
        """Return the class of the reply that each engine sends."""
        return _reply_type_of(cls)  # type: ignore[arg-type,no-any-return]

    if TYPE_CHECKING:

        @overload  # type: ignore[override,no-overload-impl]
        @classmethod
        def decode(
            cls: type[_Request], data: Buffer, *, limits: Limits = ..., token_arrays: bool = ...
        ) -> _Request: ...
        @overload
        @classmethod
        def decode(
            cls, data: Buffer, *, limits: Limits = ..., token_arrays: bool = ...
        ) -> AnyControlRequest: ...

        @overload  # type: ignore[override,no-overload-impl]
        @classmethod
        def decode_frames(
            cls: type[_Request],
            frames: Sequence[Buffer],
            *,
            limits: Limits = ...,
            token_arrays: bool = ...,
        ) -> _Request: ...
        @overload
        @classmethod
        def decode_frames(
            cls, frames: Sequence[Buffer], *, limits: Limits = ..., token_arrays: bool = ...
        ) -> AnyControlRequest: ...


@lru_cache(maxsize=256)
def _reply_type_of(cls: type) -> Any:
    for each in cls.__mro__:
        for base in vars(each).get("__orig_bases__", ()):
            for argument in getattr(base, "__args__", ()):
                if isinstance(argument, type) and issubclass(argument, ControlOutput):
                    return argument
    raise DeclarationError(
        f"{cls.__name__} names no reply: derive it from ControlRequest[ItsReply]"
    )
