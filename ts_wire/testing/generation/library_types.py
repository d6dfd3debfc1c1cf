"""Values of the classes that other libraries have: times, UUIDs, decimals, arrays and dtypes."""

import datetime
import decimal
import sys
import uuid
from typing import Any

from ts_wire.codec import hints
from ts_wire.codec.plan import Node
from ts_wire.tensor.handle import TensorHandle
from ts_wire.testing.generation.choices import Choices

_NUMPY_DTYPES = ("<f4", "<f2", "<f8", "<i4", "<i8", "|u1", "|b1")
_TORCH_DTYPES = ("float32", "bfloat16", "float16", "int32", "int64", "uint8", "bool")
# The classes that an engine's hooks send as tensors.
ARRAYS = {
    "numpy.ndarray": (_NUMPY_DTYPES, TensorHandle.to_numpy),
    "torch.Tensor": (_TORCH_DTYPES, TensorHandle.to_torch),
}
DTYPE = "torch.dtype"
KNOWN = (*ARRAYS, DTYPE, "builtins.object")
_MICROSECONDS = 10**6 * 86_400


def name_of(node: Node) -> str:
    cls = hints.class_of(node.cls)
    return f"{cls.__module__}.{cls.__qualname__}"


def dtype(choices: Choices) -> Any:
    return getattr(sys.modules["torch"], choices.pick(_TORCH_DTYPES))


def delegated(choices: Choices, node: Node) -> Any:
    if node.cls is uuid.UUID:
        return uuid.UUID(bytes=choices.binary().ljust(16, b"\0"))
    if node.cls is decimal.Decimal:
        return decimal.Decimal(choices.integer(-(10**12), 10**12)).scaleb(-choices.integer(0, 12))
    span = datetime.timedelta(
        choices.integer(-40_000, 400_000), 0, choices.integer(0, _MICROSECONDS)
    )
    if node.cls is datetime.timedelta:
        return span
    has_zone = node.constraints.tz if node.constraints else None
    zone = (
        datetime.timezone.utc
        if (choices.pick((False, True)) if has_zone is None else has_zone)
        else None
    )
    moment = datetime.datetime(1970, 1, 1, tzinfo=zone) + span
    return {datetime.date: moment.date(), datetime.time: moment.timetz()}.get(node.cls, moment)
