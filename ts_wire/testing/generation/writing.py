"""Writes a message as its own program would: by `Wire`'s methods, or else as msgspec does."""

from collections.abc import Callable
from typing import Any, TypeAlias

from ts_wire.codec import backends, plan
from ts_wire.codec.declaration import declaration_of
from ts_wire.codec.faults import Fault
from ts_wire.codec.formats import TENSOR_EXT_CODE
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.codec.options import EncodeOptions
from ts_wire.tensor import arrays
from ts_wire.tensor.handle import TensorHandle

EncHook: TypeAlias = Callable[[Any], Any] | None


def is_wire(message: object) -> bool:
    return declaration_of(type(message)) is not None


def as_msgspec(value: Any, enc_hook: EncHook = None) -> bytes:
    """Return the bytes of any value. With no hook, tensors go inline, as engines read them."""
    options = EncodeOptions(enc_hook or _engine_hook)
    return backends.active.encode(plan.ANY, value, None, DEFAULT_LIMITS, options)


def _engine_hook(value: Any) -> Any:
    if arrays.is_array(value):
        from ts_wire.codec.msgspec_bridge import Ext

        tensor = TensorHandle.from_array(value)
        return tensor.dtype, tensor.shape, Ext(TENSOR_EXT_CODE, bytes(tensor.data))
    if (name := arrays.dtype_name(value)) is None:
        raise Fault(f"{type(value).__name__} has no msgpack form without its program's enc_hook")
    return name
