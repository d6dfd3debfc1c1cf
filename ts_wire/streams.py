"""Several values in one buffer."""

from typing import Any, TypeVar, final, overload

from ts_wire.buffers import Buffer
from ts_wire.codec import backends, faults, payloads
from ts_wire.codec.annotations import node_of
from ts_wire.codec.limits import DEFAULT_LIMITS, Limits
from ts_wire.errors import TruncatedError

_Value = TypeVar("_Value")


@final
class Encoder:
    """Appends values to one buffer, with tensors inline. `limits` applies to each value."""

    def __init__(self, *, limits: Limits = DEFAULT_LIMITS) -> None:
        self._limits = limits
        self._buffer = bytearray()

    def write(self, value: object, as_type: Any = Any) -> None:
        """Append a message or a plain value, checked against `as_type`.

        Raises:
            EncodeError: The value does not fit. The buffer is as it was.
        """
        self._buffer.extend(backends.active.encode(node_of(as_type), value, None, self._limits))

    def getvalue(self) -> bytes:
        """Return everything written so far."""
        return bytes(self._buffer)

    def clear(self) -> None:
        """Empty the buffer."""
        self._buffer.clear()


@final
class Decoder:
    """Reads the values of one buffer, one at a time. The options are those of `Wire.decode`."""

    def __init__(
        self, data: Buffer, *, limits: Limits = DEFAULT_LIMITS, token_arrays: bool = False
    ) -> None:
        self._data = payloads.input_view("Decoder", data)
        self._limits = limits
        self._token_arrays = token_arrays
        self._offset = 0

    @property
    def offset(self) -> int:
        """Where the next value starts."""
        return self._offset

    @property
    def at_end(self) -> bool:
        """Whether every value has been read."""
        return self._offset == len(self._data)

    @overload
    def read(self, as_type: type[_Value]) -> _Value: ...
    @overload
    def read(self, as_type: Any = ...) -> Any: ...
    def read(self, as_type: Any = Any) -> Any:
        """Read the next value as a class, a family, a union of them or a plain type.

        Raises:
            DecodeError: It is something else. The offset stays, so `read()` can step over it.
        """
        node, start, limits = node_of(as_type), self._offset, self._limits
        window = self._data[: start + limits.max_bytes]
        try:
            value, self._offset = backends.active.decode(
                node, window, start, None, limits, self._token_arrays
            )
        except TruncatedError:
            if len(window) == len(self._data):
                raise
            fault = faults.too_large(limits)
            raise faults.placed_in_input(fault, [node.name], window, start) from None
        return value
