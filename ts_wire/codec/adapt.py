"""Which Python values a type takes when encoding, and the plain value that each stands for."""

import array
import os
from collections.abc import KeysView, Mapping, Sequence, Set, Sized, ValuesView
from dataclasses import MISSING
from enum import Enum
from typing import Any

import msgpack

from ts_wire.buffers import byte_view
from ts_wire.codec import classes, faults, plan, refinements
from ts_wire.codec.declaration import declaration_of
from ts_wire.codec.faults import Fault
from ts_wire.codec.formats import Format
from ts_wire.codec.limits import Limits
from ts_wire.codec.plan import Kind, Maker, Node
from ts_wire.codec.values import Ext, FrameRef, loaded_from_msgspec
from ts_wire.errors import TensorError
from ts_wire.tensor import arrays
from ts_wire.tensor.handle import TensorHandle
from ts_wire.text import counted, quoted

_FORMATS: dict[type, Format] = {
    type(None): Format.NIL,
    bool: Format.BOOL,
    int: Format.INT,
    float: Format.FLOAT,
    str: Format.STR,
    bytes: Format.BIN,
    list: Format.ARRAY,
    tuple: Format.ARRAY,
    dict: Format.MAP,
    Ext: Format.EXT,
}
_SEQUENCES = (Kind.LIST, Kind.VAR_TUPLE, Kind.TUPLE, Kind.SET)
_PLAIN_FORMS = {Kind.BYTES: plan.BYTES, Kind.EXT: plan.EXT}
_INTEGER_CODES = "bBhHiIlLqQ"


def adapt(node: Node, value: Any, limits: Limits) -> tuple[Node, Any]:
    """Return the node that writes `value`, never a union, and the plain value to write.

    Bytes may come back as a view, and a list of integers as a typed view.

    Raises:
        Fault: The type does not take the value.
    """
    try:
        format = _FORMATS.get(type(value))
        if format is None:
            adapted = _adapt_object(node, value, limits)
        else:
            adapted = _adapt_plain(node.by_format.get(format), value)
    except (Fault, RecursionError):
        raise
    except TensorError as error:
        raise Fault(str(error)) from error
    except Exception as error:
        raise faults.raised(f"reading this {type(value).__name__}", error) from error
    if adapted is None:
        raise Fault(f"expected {faults.expectation(node)}, got {_describe(value)}")
    member, plain = adapted
    if member.constraints is not None and member.kind is not Kind.DELEGATED:
        member.constraints.check(plain, len(plain) if isinstance(plain, Sized) else 0)
    while member.base is not None and member.base is not plan.RAW:
        member = member.base
    return _PLAIN_FORMS.get(member.kind, member), plain


def _adapt_plain(member: Node | None, value: Any) -> tuple[Node, Any] | None:
    if member is None or member.kind in (Kind.TAGGED, Kind.TENSOR, Kind.RAW, Kind.DELEGATED):
        return None
    if member.kind is Kind.STRUCT:
        return (member, value) if _spells_struct(member, value) else None
    if member.kind is Kind.INT and not -(1 << 63) <= value < 1 << 64:
        raise faults.out_of_range(value)
    if member.kind is Kind.FLOAT:
        try:
            return member, float(value)
        except OverflowError:
            raise Fault(f"int {quoted(value)} is too large for a float") from None
    if member.kind is Kind.CHOICE and refinements.choose(member, value) is not MISSING:
        return _adapt_plain(plan.STR if type(value) is str else plan.INT, value)
    if member.kind is Kind.CHOICE or (
        member.kind is Kind.TUPLE and len(value) != len(member.items)
    ):
        return None
    if member.kind is Kind.EXT and not (
        type(value.code) is int and -128 <= value.code < 128 and type(value.data) is bytes
    ):
        raise Fault("an Ext holds a code from -128 to 127, and bytes")
    return member, value


def _spells_struct(member: Node, value: Any) -> bool:
    """A TypedDict is any dict, and a NamedTuple any sequence of its length."""
    declaration: Any = member.declarations[0]
    if declaration.maker is Maker.NAMED_TUPLE:
        return len(value) == len(declaration.cls._fields)
    return declaration.maker is Maker.TYPED_DICT


def _adapt_instance(node: Node, value: Any) -> tuple[Node, Any] | None:
    """Adapt an instance of a msgspec Struct, a dataclass or an attrs class."""
    cls = type(value)
    declared = [each for member in node.by_format.values() for each in member.declarations]
    for declaration in declared:
        if declaration.cls is cls:
            return declaration.node, value
    own = classes.declare(cls, plan.WIRE)
    # A reader of the declared class skips what a subclass adds, unless the tag differs too.
    fits = node is plan.ANY or any(
        each.cls in cls.__mro__ and (each.layout, each.wire_tag) == (own.layout, own.wire_tag)
        for each in declared
    )
    return (own.node, value) if fits else None


def _adapt_object(node: Node, value: Any, limits: Limits) -> tuple[Node, Any] | None:
    if value is MISSING:
        raise faults.not_set()
    declaration = declaration_of(type(value))
    if declaration is not None:
        member = node.by_format.get(next(iter(declaration.node.by_format)))
        declared = [each.cls for each in member.declarations] if member else []
        fits = node is plan.ANY or any(cls in type(value).__mro__ for cls in declared)
        return (declaration.node, value) if fits else None
    if classes.maker_of(type(value)) in (Maker.STRUCT, Maker.DATACLASS, Maker.ATTRS):
        return _adapt_instance(node, value)
    for member in node.by_format.values():
        if member.kind is Kind.DELEGATED and isinstance(value, member.cls):
            return plan.RAW, refinements.write_delegated(member, value)
    if node.kind is Kind.RAW and type(value) is loaded_from_msgspec("Raw"):
        return plan.RAW, value
    if isinstance(value, FrameRef) and node is plan.ANY:
        return plan.FRAME, value
    if isinstance(value, TensorHandle) or arrays.is_array(value):
        return _adapt_array(node, value, limits)
    if isinstance(value, (bytes, bytearray, memoryview)):
        return _adapt_plain(node.by_format.get(Format.BIN), byte_view(value))
    if isinstance(value, Enum):
        choices = [member.enum for member in node.by_format.values() if member.enum]
        if choices and type(value) not in choices:
            return None
        return adapt(node, value.value, limits)
    plain = _plain_scalar(value)
    if plain is not None:
        return _adapt_plain(node.by_format.get(_FORMATS[type(plain)]), plain)
    return _adapt_collection(node, value, limits)


def _plain_scalar(value: Any) -> object:
    """Return the exact built-in that a scalar stands for, or None if it is no scalar."""
    # The base classes' own methods, since a subclass may override how it converts.
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if arrays.is_instance(value, "numpy", "generic") and value.dtype.kind not in "mM":
        item = float(value) if value.dtype.kind == "f" else value.item()
        return item if type(item) in (bool, int, float) else None
    if isinstance(value, os.PathLike):
        return str.__str__(os.fsdecode(value))
    if isinstance(value, msgpack.ExtType) or refinements.is_msgspec_ext(type(value)):
        return Ext(value.code, bytes(value.data))
    if isinstance(value, msgpack.Timestamp):
        return Ext(-1, value.to_bytes())
    return arrays.dtype_name(value)


def _adapt_array(node: Node, value: Any, limits: Limits) -> tuple[Node, Any] | None:
    member = node.by_format.get(Format.ARRAY)
    if node is plan.ANY or (member is not None and member.kind is Kind.TENSOR):
        return plan.TENSOR, TensorHandle.from_array(value)
    if member is None or member.kind not in _SEQUENCES:
        return None
    if isinstance(value, TensorHandle) or value.ndim == 0:
        return None
    _check_count(len(value), limits)
    if _holds_integers(member) and (view := arrays.integer_view(value)) is not None:
        return member, view
    return _adapt_plain(member, value.tolist() if value.ndim == 1 else list(value))


def _adapt_collection(node: Node, value: Any, limits: Limits) -> tuple[Node, Any] | None:
    if isinstance(value, Mapping):
        _check_count(len(value), limits)
        return _adapt_plain(node.by_format.get(Format.MAP), dict(value.items()))
    member = node.by_format.get(Format.ARRAY)
    if member is not None and member.kind is Kind.STRUCT and isinstance(value, tuple):
        return _adapt_plain(member, tuple(value))
    if member is None or member.kind not in _SEQUENCES:
        return None
    if isinstance(value, array.array) and value.typecode in _INTEGER_CODES:
        if _holds_integers(member):
            return member, memoryview(value)
    elif isinstance(value, Set) and not isinstance(value, KeysView):
        if not member.unordered:
            raise Fault(f"expected {node.name}, got a set: the order of these items matters")
    elif not isinstance(value, (Sequence, KeysView, ValuesView, array.array)):
        return None
    _check_count(len(value), limits)
    return _adapt_plain(member, list(value))


def _holds_integers(node: Node) -> bool:
    return node.kind is not Kind.TUPLE and node.items[0] is plan.INT


def _check_count(count: int, limits: Limits) -> None:
    """Refuse a huge `range` before it becomes a list."""
    if count > limits.max_values:
        raise faults.too_many_values(limits)


def _describe(value: Any) -> str:
    name = type(value).__name__
    if value is None:
        return "None"
    if type(value) in (bool, int, float, str, bytes):
        return f"{name} {quoted(value)}"
    if type(value) in (list, tuple, dict):
        return f"{name} of {counted(len(value), 'item')}"
    if arrays.is_array(value):
        return f"{name} of {arrays.dtype_name(value.dtype)} with {counted(value.ndim, 'dimension')}"
    return name
