"""Types that are read in two steps: as a plainer type by a back end, and then here.

So each is written once, and neither back end knows of it. See `Node.base`.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import MISSING
from types import ModuleType
from typing import Any

from ts_wire.codec import plan
from ts_wire.codec.constraints import Constraints
from ts_wire.codec.faults import Fault
from ts_wire.codec.formats import Format, Head, read_head
from ts_wire.codec.plan import Kind, Node
from ts_wire.codec.values import loaded_from_msgspec
from ts_wire.errors import DeclarationError, TensorError
from ts_wire.tensor.handle import TensorHandle

# The classes that msgspec reads and writes for us, by module and name, with their formats.
_DELEGATED = {
    ("datetime", "datetime"): (Format.STR, Format.EXT),
    ("datetime", "date"): (Format.STR,),
    ("datetime", "time"): (Format.STR,),
    ("datetime", "timedelta"): (Format.STR,),
    ("uuid", "UUID"): (Format.STR, Format.BIN),
    ("decimal", "Decimal"): (Format.STR, Format.INT, Format.FLOAT),
}
_TENSORS = {
    ("numpy", "ndarray"): TensorHandle.to_numpy,
    ("torch", "Tensor"): TensorHandle.to_torch,
}


def _full_name(cls: Any) -> tuple[str, str]:
    """Classes are told by name, so that the modules which hold them need not be imported."""
    return getattr(cls, "__module__", ""), getattr(cls, "__qualname__", "")


def is_delegated(cls: type) -> bool:
    return _full_name(cls) in _DELEGATED


def is_msgspec_ext(cls: type) -> bool:
    return _full_name(cls) == ("msgspec.msgpack", "Ext")


def _bridge() -> ModuleType:
    from ts_wire.codec import msgspec_bridge

    return msgspec_bridge


def _head(data: memoryview) -> Head:
    head = read_head(data, 0)
    assert head is not None  # the base has read it
    return head


def _refined(
    like: Node, base: Node, refine: Callable[[Any, memoryview], Any], **changes: Any
) -> Node:
    node = dataclasses.replace(like, base=base, refine=refine, native=None, **changes)
    return node.accepting(*like.by_format)


def constrained(node: Node, constraints: Constraints) -> Node:
    def refine(value: Any, data: memoryview) -> Any:
        constraints.check(value, len(value) if node.kind is Kind.STR else _head(data).length)
        return value

    return _refined(node, node, refine, constraints=constraints)


def node_for(cls: Any, style: plan.Style) -> Node | None:
    """Return the plan of a class that is read in two steps, or None for any other."""
    if cls is bytearray:
        return _refined(plan.BYTES, plan.BYTES, lambda value, _: bytearray(value), cls=cls)
    if cls is memoryview:
        return _refined(plan.BYTES, plan.RAW, lambda _, data: data[_head(data).body :], cls=cls)
    if cls is loaded_from_msgspec("Raw", MISSING):
        return _refined(plan.RAW, plan.RAW, lambda _, data: cls(data), cls=cls)
    if is_msgspec_ext(cls):
        return _refined(plan.EXT, plan.RAW, lambda _, data: _read_ext(cls, data), cls=cls)
    if is_delegated(cls):
        return _delegated(cls, is_strict=not style.is_lax)
    if not style.as_msgspec and _full_name(cls) in _TENSORS:
        return _refined(plan.TENSOR, plan.TENSOR, lambda value, _: _to_array(cls, value), cls=cls)
    return None


def _read_ext(cls: Any, data: memoryview) -> Any:
    body = _head(data).body
    return cls(int.from_bytes(data[body - 1 : body], "big", signed=True), bytes(data[body:]))


def _to_array(cls: type, tensor: TensorHandle) -> Any:
    try:
        return _TENSORS[_full_name(cls)](tensor)
    except TensorError as error:
        raise Fault(str(error)) from None


def _delegated(cls: type, is_strict: bool) -> Node:
    try:
        read = _bridge().reader_of(cls, is_strict)
    except ImportError as error:
        raise DeclarationError(f"{cls.__name__}: {error}") from None
    like = Node(Kind.DELEGATED, cls.__name__).accepting(*_DELEGATED[_full_name(cls)])
    return _refined(like, plan.RAW, lambda _, data: read(data), cls=cls)


def write_delegated(node: Node, value: object) -> bytes:
    """Return the bytes of a value for a DELEGATED node, which must be able to read them."""
    data: bytes = _bridge().write_delegated(value)
    refine(node, None, memoryview(data))
    return data


def refine(node: Node, value: Any, data: memoryview) -> Any:
    """Take the value of a node's plainest base through every later step."""
    if node.base is None or node.refine is None:
        return value
    return node.refine(refine(node.base, value, data), data)


def choose(node: Node, value: int | str) -> Any:
    """Return what a CHOICE decodes a value to, or MISSING. A flag has more than its members."""
    choice = node.choices.get(value, MISSING)
    if choice is not MISSING or node.enum is None:
        return choice
    try:
        member = node.enum._missing_(value)
    except Exception:
        return MISSING
    return MISSING if member is None else member
