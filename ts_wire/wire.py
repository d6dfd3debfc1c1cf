"""`Wire`, the base of every struct, and `Message`, the family of the tagged ones."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex

from ts_wire.buffers import Buffer
from ts_wire.codec import backends, payloads
from ts_wire.codec.declaration import ATTRIBUTE, Declaration
from ts_wire.codec.limits import DEFAULT_LIMITS, Limits
from ts_wire.codec.plan import Layout
from ts_wire.codec.values import UnknownFields

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass(kw_only=True, slots=True, repr=False)
class Wire:
    """Base of every struct. A subclass is a dataclass whose annotations say what goes on the wire.

    The class statement takes three options:

    - `layout`: "array" (the default), "map" or "tagged". Subclasses inherit it.
    - `tag`: the name on the wire, if it is not the class's.
    - `family=True`: the class is never sent itself; it decodes its subclasses by tag.

    Attributes:
        unknown_fields: What a newer peer sent beyond the declared fields, or None. Equality
            ignores it; encoding writes it again.
    """

    __wire__: ClassVar[Declaration]
    unknown_fields: UnknownFields | None = field(default=None, compare=False)

    def __init_subclass__(
        cls, *, layout: Layout | None = None, tag: str | None = None, family: bool = False
    ) -> None:
        super(Wire, cls).__init_subclass__()
        # `dataclass(slots=True)` builds the class a second time, without the options.
        first = vars(cls).get(ATTRIBUTE)
        if first is not None:
            layout, tag, family = first.layout, first.tag, first.is_family
        inherited = cls.__wire__.layout if layout is None else layout
        cls.__wire__ = Declaration(cls, inherited, cls.__name__ if tag is None else tag, family)
        cls.__wire__.join_families()
        if "__repr__" not in vars(cls):
            # `dataclass` leaves a repr that the class already has.
            cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    @classmethod
    def tag(cls) -> str:
        """Return the name that stands for this class on the wire and in JSON."""
        return cls.__wire__.tag

    @classmethod
    def knows(cls, tag: str) -> bool:
        """Return whether `decode` on this class reads messages with that tag."""
        return isinstance(tag, str) and tag in cls.__wire__.variants

    def encode(self, *, limits: Limits = DEFAULT_LIMITS) -> bytes:
        """Return the payload, with tensors inline.

        Raises:
            EncodeError: A value does not fit its field.
        """
        return backends.active.encode(self.__wire__.node, self, None, limits)

    def encode_frames(self, *, limits: Limits = DEFAULT_LIMITS) -> list[bytes | memoryview]:
        """Return the payload, then a view of each tensor of 256 bytes or more.

        Raises:
            EncodeError: A value does not fit its field.
        """
        return payloads.encode_frames(backends.active, self.__wire__.node, self, limits)

    @classmethod
    def decode(
        cls, data: Buffer, *, limits: Limits = DEFAULT_LIMITS, token_arrays: bool = False
    ) -> "Self":
        """Read one payload from any buffer. A tagged class picks the variant by its tag.

        With `token_arrays`, a prompt is an `array.array("i")`, unless an id needs more bits.

        Raises:
            DecodeError: The bytes are not one such message.
        """
        value: Self = payloads.decode_payload(
            backends.active, cls.__wire__.node, data, None, limits, token_arrays
        )
        return value

    @classmethod
    def decode_frames(
        cls,
        frames: Sequence[Buffer],
        *,
        limits: Limits = DEFAULT_LIMITS,
        token_arrays: bool = False,
    ) -> "Self":
        """Read a payload and its tensor frames. Tensors share the frames' memory.

        Raises:
            DecodeError: The frames are not one such message.
        """
        value: Self = payloads.decode_frames(
            backends.active, cls.__wire__.node, frames, limits, token_arrays
        )
        return value

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        unknown, *declared = fields(self)
        shown = [
            f"{each.name}={value!r}"
            for each in (*declared, unknown)
            if each.repr
            and hasattr(self, each.name)
            and ((value := getattr(self, each.name)) is not None or each.default is not None)
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # Pickle's two oldest protocols refuse slots, but they can store what protocol 2 returns.
        return object.__reduce_ex__(self, max(int(protocol), 2))


Wire.__wire__ = Declaration(Wire, "array", "Wire", is_family=False)
_PYTHON_METHODS = {
    name: vars(Wire)[name] for name in ("encode", "encode_frames", "decode", "decode_frames")
}


class Message(Wire, layout="tagged", family=True):
    """Every tagged struct: the protocol's own, and those that a program derives from it."""

    __slots__ = ()


def use_backend(name: backends.BackendName) -> None:
    """Switch every class to one back end. The native one replaces the methods with C ones."""
    backend: Any = backends.load(name)
    backends.active = backend
    methods = backend.methods_for(_PYTHON_METHODS) if name == "native" else _PYTHON_METHODS
    for method_name, method in methods.items():
        setattr(Wire, method_name, method)


use_backend(backends.BACKEND)
