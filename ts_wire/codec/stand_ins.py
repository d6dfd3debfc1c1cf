"""How `ts_wire.msgpack` writes a value: by its class alone, as msgspec does.

This is the counterpart of `adapt.py`, where the declared type decides. With `check`, a value that
is not plainly of its field's type is written in the same way, and `verify` then reads those bytes
as the peer would. So checking never changes a byte, and refuses just what the decoder does.
"""

import functools
from collections.abc import Callable
from dataclasses import MISSING
from enum import Enum, EnumMeta, IntEnum
from typing import Any
from uuid import UUID

from ts_wire.codec import classes, faults, plan, refinements, structs
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.declaration import Declaration
from ts_wire.codec.faults import Fault
from ts_wire.codec.limits import Limits
from ts_wire.codec.options import DecodeOptions, EncodeOptions
from ts_wire.codec.plan import Maker, Node
from ts_wire.codec.values import loaded_from_msgspec
from ts_wire.errors import DeclarationError
from ts_wire.text import quoted

_SCALARS: dict[type, Node] = {
    type(None): plan.NIL,
    bool: plan.BOOL,
    int: plan.INT,
    float: plan.FLOAT,
    str: plan.STR,
    bytes: plan.BYTES,
}
_UNTYPED = plan.MSGSPEC._replace(is_untyped=True)
_ONLY_CHECKS = DecodeOptions(only_checks=True)


class Handling(IntEnum):
    """What is done with the instances of a class. The native core has the same list."""

    SCALAR = 0
    LIST = 1
    DICT = 2
    TUPLE = 3
    SET = 4
    STRUCT = 5  # a msgspec Struct or a dataclass
    WIRE = 6
    BUFFER = 7
    EXT = 8
    RAW = 9
    ENUM = 10
    DELEGATED = 11
    NAMED_TUPLE = 12
    OBJECT = 13  # an attrs class, or one that only looks like a dataclass
    HOOK = 14


@functools.lru_cache(maxsize=1024)
def handling_of(cls: type) -> Handling:
    """The first test that a class passes decides, in the order that msgspec has."""
    maker = classes.maker_of(cls)
    is_dataclass = hasattr(cls, "__dataclass_params__") and isinstance(
        getattr(cls, "__dataclass_fields__", None), dict
    )
    tests = [
        (cls in _SCALARS, Handling.SCALAR),
        (issubclass(cls, list), Handling.LIST),
        (issubclass(cls, dict), Handling.DICT),
        (maker is Maker.WIRE, Handling.WIRE),
        (maker is Maker.STRUCT, Handling.STRUCT),
        (cls in (bytearray, memoryview), Handling.BUFFER),
        (maker is Maker.NAMED_TUPLE, Handling.NAMED_TUPLE),
        (issubclass(cls, tuple), Handling.TUPLE),
        (refinements.is_delegated(cls) or issubclass(cls, UUID), Handling.DELEGATED),
        (refinements.is_msgspec_ext(cls), Handling.EXT),
        (cls is loaded_from_msgspec("Raw"), Handling.RAW),
        (isinstance(cls, EnumMeta), Handling.ENUM),
        (issubclass(cls, (set, frozenset)), Handling.SET),
        (is_dataclass, Handling.STRUCT),
        (maker is Maker.DATACLASS or "__attrs_attrs__" in vars(cls), Handling.OBJECT),
    ]
    return next((handling for applies, handling in tests if applies), Handling.HOOK)


@functools.lru_cache(maxsize=1024)
def declaration_for(cls: type, check: bool) -> Declaration:
    """Return the declaration that writes a class's instances."""
    if check:
        try:
            return struct_of(classes.declare(cls, plan.MSGSPEC)).declaration
        except DeclarationError:
            pass  # No decoder can be made for this class, so none can refuse its fields.
    return classes.declare(cls, _UNTYPED)


def stand_in(value: Any, options: EncodeOptions, limits: Limits) -> tuple[Node, Any]:
    """Return a node and the value to write for it. That value fits the node, unless it is a plain
    container that stands for a struct: that one is still to be verified.
    """
    for _ in range(limits.max_depth):
        cls: type = type(value)
        handling = handling_of(cls)
        if handling is Handling.ENUM:
            value = _plain_member(value)
        elif handling is Handling.HOOK:
            value = call_hook(value, options)
        elif cls.__name__ == "Decimal" and callable(options.decimal_format):
            value = options.decimal_format(value)
        else:
            return _plain_form(handling, value, options)
    raise faults.too_deep_to_encode(limits)


def _plain_member(member: Enum) -> Any:
    if isinstance(member, int):
        return int.__int__(member)
    return str.__str__(member) if isinstance(member, str) else member._value_


def call_hook(value: Any, options: EncodeOptions) -> Any:
    if value is MISSING:
        raise faults.not_set()
    if options.enc_hook is None:
        reason = f"{type(value).__name__} has no msgpack form: give the encoder an enc_hook"
        raise Fault(reason, like=TypeError)
    return options.enc_hook(value)


def _plain_form(handling: Handling, value: Any, options: EncodeOptions) -> tuple[Node, Any]:
    cls: Any = type(value)
    match handling:
        case Handling.SCALAR:
            if cls is int and not -(1 << 63) <= value < 1 << 64:
                raise faults.out_of_range(value)
            return _SCALARS[cls], value
        case Handling.LIST:
            return plan.ANY_LIST, value if cls is list else list.copy(value)
        case Handling.DICT:
            entries = value if cls in (dict, InOrder) else dict(dict.items(value))
            return plan.ANY_DICT, in_order(entries, options)
        case Handling.SET:
            return plan.ANY_LIST, list(value) if options.order is None else _sorted(value)
        case Handling.BUFFER:
            return plan.BYTES, _contiguous(value)
        case Handling.EXT:
            return plan.EXT, type(value)(value.code, _contiguous(value.data))
        case Handling.RAW:
            return plan.RAW, value
        case Handling.DELEGATED:
            from ts_wire.codec.msgspec_bridge import write_delegated

            as_number = options.decimal_format == "number"
            return plan.RAW, write_delegated(value, options.uuid_format, as_number)
        case Handling.WIRE:
            return cls.__wire__.node, value
        case Handling.TUPLE | Handling.NAMED_TUPLE:
            is_checked = options.check and handling is Handling.NAMED_TUPLE
            node = declaration_for(cls, True).node if is_checked else plan.ANY_LIST
            return node, tuple(tuple.__iter__(value))
    return _struct_form(handling, value, options)


def _contiguous(data: Any) -> memoryview:
    view = memoryview(data)
    if not view.c_contiguous:
        raise Fault("these bytes are not contiguous", like=BufferError)
    return view.cast("B") if view.nbytes else memoryview(b"")


def _struct_form(handling: Handling, value: Any, options: EncodeOptions) -> tuple[Node, Any]:
    cls: type = type(value)
    is_sorted = options.order == "sorted"
    if handling is Handling.OBJECT:
        entries = _object_entries(value)
        is_checked = options.check and not hasattr(cls, "__dataclass_fields__")
        node = declaration_for(cls, True).node if is_checked else plan.ANY_DICT
        return node, in_order(entries, options) if is_sorted else InOrder(entries)
    declaration = declaration_for(cls, options.check)
    if not is_sorted or declaration.layout != "map":
        return declaration.node, value
    struct = struct_of(declaration)
    entries = {
        field.name: held
        for field, held in zip(struct.fields, structs.field_values(struct, value), strict=False)
        if not structs.is_left_out(declaration, field, held)
    }
    if declaration.tag_field is not None:
        entries[declaration.tag_field] = declaration.wire_tag
    return declaration.node if options.check else plan.ANY_DICT, in_order(entries, options)


class InOrder(dict[str, Any]):
    """Entries that keep their order, whatever `order` is."""


def _object_entries(value: Any) -> dict[str, Any]:
    cls, entries = type(value), {}
    if hasattr(cls, "__dataclass_fields__"):
        names = value.__dataclass_fields__
        if not isinstance(names, dict):
            raise Fault(f"{cls.__name__}.__dataclass_fields__ is no dict", like=RuntimeError)
    else:
        slots = [name for base in cls.__mro__ for name in sorted(vars(base).get("__slots__", ()))]
        names = [name for name in [*getattr(value, "__dict__", ()), *slots] if name[0] != "_"]
    for name in names:
        try:
            entries[name] = getattr(value, name)
        except (AttributeError, KeyError):
            continue
    unset = loaded_from_msgspec("UNSET")
    return {name: held for name, held in entries.items() if held is not unset}


def in_order(entries: dict[Any, Any], options: EncodeOptions) -> dict[Any, Any]:
    if options.order is None or type(entries) is InOrder:
        return entries
    for key in entries:
        if not isinstance(key, str):
            reason = f"with `order`, a dict's keys must be strings, and {quoted(key)} is none"
            raise Fault(reason, like=TypeError)
    return dict(sorted(entries.items(), key=lambda entry: str.__str__(entry[0])))


def _sorted(items: Any) -> list[Any]:
    try:
        return sorted(items)
    except TypeError as error:
        raise Fault(f"this set cannot be put in order: {error}", like=TypeError) from None


def copy_into(buffer: bytearray, offset: int, payload: bytes | bytearray) -> None:
    """Make the buffer end with the payload, at `offset`. Any gap before it is filled with zeros."""
    buffer.extend(bytes(max(0, offset - len(buffer))))
    buffer[offset:] = payload


def verify(decode: Callable[..., Any], node: Node, data: bytes, limits: Limits) -> None:
    """Raise a Fault if a decoder of this type would refuse these bytes."""
    end = decode(node, memoryview(data), 0, None, limits, False, _ONLY_CHECKS)[1]
    if end != len(data):
        raise faults.trailing_bytes(len(data) - end)
