"""`msgspec.msgpack`, on ts_wire's core: `from ts_wire import msgpack` takes its place.

It reads and writes a program's own Structs, dataclasses and the like, and gives the bytes and
values that msgspec does. It adds `check` and `limits`.
"""

import builtins
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any, Generic, Literal, TypeAlias, TypeVar, final, overload

from ts_wire.buffers import Buffer
from ts_wire.codec import backends, payloads, plan
from ts_wire.codec.annotations import complete, node_of
from ts_wire.codec.limits import DEFAULT_LIMITS, Limits
from ts_wire.codec.msgspec_bridge import Ext
from ts_wire.codec.options import DecodeOptions, EncodeOptions

__all__ = ["Decoder", "Encoder", "Ext", "decode", "encode"]

_Value = TypeVar("_Value")
_EncHook: TypeAlias = Callable[[Any], Any] | None
_DecHook: TypeAlias = Callable[[Any, Any], Any] | None
_ExtHook: TypeAlias = Callable[[int, memoryview], Any] | None
_Order: TypeAlias = Literal["deterministic", "sorted"] | None

if backends.BACKEND != "native":
    warnings.warn(
        "ts_wire.msgpack runs on the pure-Python back end, which is far slower than msgspec: "
        "install ts_wire from a wheel, or with a C compiler and Python's headers",
        RuntimeWarning,
        stacklevel=2,
    )


def _check_arguments(limits: object, **hooks: object) -> None:
    if not isinstance(limits, Limits):
        raise TypeError(f"limits must be a ts_wire.Limits, not {type(limits).__name__}")
    for name, hook in hooks.items():
        if hook is not None and not callable(hook):
            raise TypeError(f"{name} must be callable, and {type(hook).__name__} is not")


def _check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _option(name: str) -> Any:
    return property(operator.attrgetter(f"_options.{name}"), doc=f"The `{name}` that was given.")


@final
class Encoder:
    """Writes any value by its class. One encoder may serve several threads.

    Args:
        enc_hook: Turns an object of any other class into one that can be written.
        decimal_format: "string", "number", or a function like `enc_hook`.
        order: "deterministic" sorts dicts and sets; "sorted" also sorts the fields of maps.
        check: Holds each struct's fields to their types, and so refuses what a decoder of that
            class would. The bytes are the same either way.
    """

    __slots__ = ("_limits", "_native", "_options")
    enc_hook: _EncHook = _option("enc_hook")
    decimal_format: Any = _option("decimal_format")
    uuid_format: str = _option("uuid_format")
    order: _Order = _option("order")
    check: bool = _option("check")

    def __init__(
        self,
        *,
        enc_hook: _EncHook = None,
        decimal_format: Literal["string", "number"] | Callable[[Any], Any] = "string",
        uuid_format: Literal["canonical", "hex", "bytes"] = "canonical",
        order: _Order = None,
        check: bool = False,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        _check_arguments(limits, enc_hook=enc_hook)
        if not callable(decimal_format):
            _check_choice("decimal_format", decimal_format, "string", "number")
        _check_choice("uuid_format", uuid_format, "canonical", "hex", "bytes")
        _check_choice("order", order, None, "deterministic", "sorted")
        self._options = EncodeOptions(enc_hook, decimal_format, uuid_format, order, bool(check))
        self._limits = limits
        self._native: object = None

    def encode(self, obj: Any, /) -> bytes:
        """Return the bytes of a value.

        Raises:
            EncodeError: It has no msgpack form, is past a limit or, with `check`, is ill-typed.
        """
        return backends.active.encode(plan.ANY, obj, None, self._limits, self._options)

    def encode_into(self, obj: Any, buffer: bytearray, offset: int = 0, /) -> None:
        """Write a value at `offset`, or at the end if that is -1. The buffer then ends with it."""
        if type(buffer) is not bytearray:
            raise TypeError(f"buffer must be a bytearray, not {type(buffer).__name__}")
        if (offset := operator.index(offset)) < -1:
            raise ValueError(f"offset must be -1 or more, not {offset}")
        into = buffer, len(buffer) if offset == -1 else offset
        backends.active.encode(plan.ANY, obj, None, self._limits, self._options, into)


@final
class Decoder(Generic[_Value]):
    """Reads values of one type. One decoder may serve several threads.

    Args:
        strict: If false, a number or a string may stand for another type, as "1" for 1.
        dec_hook: Takes a class that the codec does not know and the plain value that was read,
            and returns an instance.
        ext_hook: Takes the code and a view of an untyped extension value, and returns any value.

    Raises:
        DeclarationError: The type, or one inside it, cannot be read.
    """

    __slots__ = ("_limits", "_native", "_node", "_options", "_strict", "_type")
    dec_hook: _DecHook = _option("dec_hook")
    ext_hook: _ExtHook = _option("ext_hook")

    @overload
    def __init__(
        self: "Decoder[_Value]",
        type: builtins.type[_Value],
        *,
        strict: bool = ...,
        dec_hook: _DecHook = ...,
        ext_hook: _ExtHook = ...,
        limits: Limits = ...,
    ) -> None: ...
    @overload
    def __init__(
        self: "Decoder[Any]",
        type: Any = ...,
        *,
        strict: bool = ...,
        dec_hook: _DecHook = ...,
        ext_hook: _ExtHook = ...,
        limits: Limits = ...,
    ) -> None: ...
    def __init__(
        self,
        type: Any = Any,
        *,
        strict: bool = True,
        dec_hook: _DecHook = None,
        ext_hook: _ExtHook = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        _check_arguments(limits, dec_hook=dec_hook, ext_hook=ext_hook)
        self._node = complete(node_of(type, plan.MSGSPEC if strict else plan.LAX))
        self._options = DecodeOptions(dec_hook, ext_hook)
        self._type, self._strict, self._limits = type, bool(strict), limits
        self._native: object = None

    @property
    def type(self) -> Any:
        """The type that it reads."""
        return self._type

    @property
    def strict(self) -> bool:
        """The `strict` that was given."""
        return self._strict

    def decode(self, buf: Buffer, /) -> _Value:
        """Read one value from any buffer.

        Raises:
            DecodeError: The bytes are not one such value.
        """
        value: _Value = payloads.decode_payload(
            backends.active, self._node, buf, None, self._limits, False, self._options
        )
        return value

    def __repr__(self) -> str:
        return f"ts_wire.msgpack.Decoder({self._type!r})"


_PLAIN_ENCODERS = Encoder(), Encoder(check=True)


def encode(
    obj: Any,
    /,
    *,
    enc_hook: _EncHook = None,
    order: _Order = None,
    check: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> bytes:
    """Return the bytes of a value. The options are those of `Encoder`, which is quicker."""
    if enc_hook is None and order is None and limits is DEFAULT_LIMITS:
        return _PLAIN_ENCODERS[1 if check else 0].encode(obj)
    return Encoder(enc_hook=enc_hook, order=order, check=check, limits=limits).encode(obj)


@functools.lru_cache(maxsize=256, typed=True)
def _plain_decoder(type: Any) -> Decoder[Any]:
    return Decoder(type)


@overload
def decode(
    buf: Buffer,
    /,
    *,
    type: type[_Value],
    strict: bool = ...,
    dec_hook: _DecHook = ...,
    ext_hook: _ExtHook = ...,
    limits: Limits = ...,
) -> _Value: ...
@overload
def decode(
    buf: Buffer,
    /,
    *,
    type: Any = ...,
    strict: bool = ...,
    dec_hook: _DecHook = ...,
    ext_hook: _ExtHook = ...,
    limits: Limits = ...,
) -> Any: ...
def decode(
    buf: Buffer,
    /,
    *,
    type: Any = Any,
    strict: bool = True,
    dec_hook: _DecHook = None,
    ext_hook: _ExtHook = None,
    limits: Limits = DEFAULT_LIMITS,
) -> Any:
    """Read one value from any buffer. The options are those of `Decoder`, which is quicker."""
    if strict and dec_hook is None and ext_hook is None and limits is DEFAULT_LIMITS:
        try:
            decoder = _plain_decoder(type)
        except TypeError:  # the type has no hash, or else this raises the same again
            decoder = Decoder(type)
    else:
        decoder = Decoder(type, strict=strict, dec_hook=dec_hook, ext_hook=ext_hook, limits=limits)
    return decoder.decode(buf)


_PYTHON_METHODS = Encoder.encode, Encoder.encode_into, Decoder.decode


def _install_methods(backend: Any) -> None:
    """The native back end replaces the three methods with C ones."""
    methods: Any = _PYTHON_METHODS
    if hasattr(backend, "coder_methods_for"):
        methods = backend.coder_methods_for(Encoder, Decoder, *methods)
    Encoder.encode, Encoder.encode_into, Decoder.decode = methods  # type: ignore[method-assign]


backends.follow(_install_methods)
