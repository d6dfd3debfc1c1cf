"""`Wire`, the base of every struct, and `Message`, the family of the tagged ones."""

import reprlib
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex

from ts_wire.buffers import Buffer
from ts_wire.codec import backends, payloads
from ts_wire.codec.backends import use_backend as use_backend
from ts_wire.codec.declaration import ATTRIBUTE, Declaration, declaration_of
from ts_wire.codec.limits import DEFAULT_LIMITS, Limits
from ts_wire.codec.plan import Layout
from ts_wire.codec.values import UnknownFields

if TYPE_CHECKING:
    from typing_extensions import Self


_DEFAULT_TAG_FIELD = "type"
_latest = threading.local()


@dataclass(kw_only=True, slots=True, repr=False, eq=False)
class Wire:
    """Base of every struct. A subclass is a dataclass whose annotations say what goes on the wire.

    The class statement takes these options:

    - `layout`: "array" (the default), "map" or "tagged". Subclasses inherit it.
    - `tag`: the name on the wire, if it is not the class's. A map that has one is tagged too.
    - `tag_field`: the key of a map's tag, "type" by default. Subclasses inherit it.
    - `omit_defaults=True`: a map leaves out the fields that hold their defaults. It is inherited.
    - `family=True`: the class is never sent itself; it decodes its subclasses by tag.

    Attributes:
        unknown_fields: What a newer peer sent beyond the declared fields, or None. Equality
            ignores it; encoding writes it again.
    """

    __wire__: ClassVar[Declaration]
    unknown_fields: UnknownFields | None = field(default=None, compare=False)

    def __init_subclass__(
        cls,
        *,
        layout: Layout | None = None,
        tag: str | None = None,
        family: bool = False,
        tag_field: str | None = None,
        omit_defaults: bool | None = None,
    ) -> None:
        super(Wire, cls).__init_subclass__()
        inherited = cls.__wire__
        # `dataclass(slots=True)` builds the class a second time, without the options.
        if ATTRIBUTE in vars(cls):
            tag, family, tag_field = inherited.tag, inherited.is_family, inherited.tag_field
        elif (layout or inherited.layout) == "map" and tag_field is None:
            is_tagged = tag is not None or family
            tag_field = inherited.tag_field or (_DEFAULT_TAG_FIELD if is_tagged else None)
        cls.__wire__ = Declaration(
            cls,
            inherited.layout if layout is None else layout,
            cls.__name__ if tag is None else tag,
            family,
            tag_field=tag_field,
            omits_defaults=inherited.omits_defaults if omit_defaults is None else omit_defaults,
        )
        cls.__wire__.join_families()
        _latest.cls = weakref.ref(cls)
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


def _compares_by_identity(cls: type) -> bool:
    for base in cls.__mro__:
        options, declaration = vars(base).get("__dataclass_params__"), declaration_of(base)
        if options is not None and base is not Wire and not (declaration and declaration.is_family):
            return not options.eq
    return False


def _equals(self: Wire, other: object) -> Any:
    if type(other) is not type(self) or _compares_by_identity(type(self)):
        return self is other or NotImplemented
    names = [each.name for each in fields(self) if each.compare]
    return [getattr(self, name) for name in names] == [getattr(other, name) for name in names]


def _hash(self: Wire) -> int:
    if not _compares_by_identity(type(self)):
        raise TypeError(f"unhashable type: {type(self).__name__!r}")
    return object.__hash__(self)


# These serve the classes that `dataclass` gave no `__eq__`: those that asked for none, and those
# that add no field and so need no decorator.
Wire.__eq__, Wire.__hash__ = _equals, _hash  # type: ignore[method-assign, assignment]


class _FrozenOrNot:
    """Stands for `Wire`'s dataclass options, so that a subclass may be frozen.

    `dataclass` refuses a class that is frozen unless its bases are, and the reverse. When it looks,
    the class has its options but no fields yet, and `Wire` then claims to be whichever that is.
    """

    def __init__(self, options: object) -> None:
        self._options = options

    def __getattr__(self, name: str) -> Any:
        latest = vars(getattr(_latest, "cls", lambda: None)() or object)
        is_being_made = "__dataclass_params__" in latest and "__dataclass_fields__" not in latest
        options = latest["__dataclass_params__"] if is_being_made else vars(self).get("_options")
        return getattr(options, name)


Wire.__dataclass_params__ = _FrozenOrNot(vars(Wire)["__dataclass_params__"])  # type: ignore[attr-defined]
Wire.__wire__ = Declaration(Wire, "array", "Wire")
_PYTHON_METHODS = {
    name: vars(Wire)[name] for name in ("encode", "encode_frames", "decode", "decode_frames")
}


class Message(Wire, layout="tagged", family=True):
    """Every tagged struct: the protocol's own, and those that a program derives from it."""

    __slots__ = ()


def _install_methods(backend: Any) -> None:
    """The native back end replaces the four methods with C ones."""
    is_native = hasattr(backend, "methods_for")
    methods = backend.methods_for(_PYTHON_METHODS) if is_native else _PYTHON_METHODS
    for name, method in methods.items():
        setattr(Wire, name, method)


backends.follow(_install_methods)
