"""The one module that imports msgspec: for its classes, and for dates, times, UUIDs and decimals.

Its names are bound on import, so that a program may then put ours in the place of
`msgspec.msgpack`.
"""

import functools
from collections.abc import Callable
from datetime import datetime
from typing import Any

from ts_wire.codec.faults import Fault
from ts_wire.codec.options import DecodeOptions
from ts_wire.errors import DecodeError

try:
    import msgspec
    from msgspec.msgpack import Decoder, Encoder, Ext
except ImportError as error:
    raise ImportError("this needs msgspec: pip install msgspec") from error

__all__ = ["Ext"]
TIMESTAMP_CODE = -1


@functools.cache
def reader_of(cls: type, is_strict: bool) -> Callable[[memoryview], Any]:
    decoder: Decoder[Any] = Decoder(cls, strict=is_strict)

    def read(data: memoryview) -> Any:
        try:
            return decoder.decode(data)
        except msgspec.DecodeError as error:
            raise Fault(f"expected {cls.__name__}: {error}") from None

    return read


def write_delegated(
    value: object, uuid_format: Any = "canonical", as_number: bool = False
) -> bytes:
    return _encoder_for(uuid_format, "number" if as_number else "string").encode(value)


@functools.cache
def _encoder_for(uuid_format: Any, decimal_format: Any) -> Encoder:
    return Encoder(uuid_format=uuid_format, decimal_format=decimal_format)


def read_ext(options: DecodeOptions, code: int, body: memoryview, whole: memoryview) -> Any:
    """Return an extension value that no type was declared for."""
    if code == TIMESTAMP_CODE:
        return reader_of(datetime, True)(whole)
    return Ext(code, bytes(body)) if options.ext_hook is None else options.ext_hook(code, body)


@functools.cache
def joined_error(ours: Any, like: Any) -> Any:
    """Return a class that is one of our errors, and also what msgspec raises in its place."""
    theirs: type[Exception] = msgspec.EncodeError
    if issubclass(ours, DecodeError):
        theirs = msgspec.ValidationError if like is None else msgspec.DecodeError
    namespace = {
        "__module__": ours.__module__,
        "__doc__": ours.__doc__,
        # UnicodeEncodeError would ask for five arguments.
        "__init__": Exception.__init__,
        "__str__": Exception.__str__,
        "__reduce__": lambda self: (_unpickled_error, (ours, like, self.args), vars(self)),
    }
    return type(ours.__name__, (ours, theirs, *([like] if like else [])), namespace)


def _unpickled_error(ours: Any, like: Any, arguments: tuple[Any, ...]) -> Any:
    return joined_error(ours, like)(*arguments)
