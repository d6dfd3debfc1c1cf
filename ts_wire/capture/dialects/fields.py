"""Reads a message by its field names, so that a schema's classes work like ours."""

from typing import Any

from ts_wire.codec.annotations import struct_of
from ts_wire.codec.formats import Format
from ts_wire.codec.plan import Field, Kind, Node
from ts_wire.wire import Wire


def fields_of(cls: type) -> tuple[Field, ...]:
    return struct_of(cls.__wire__).fields if issubclass(cls, Wire) else ()


def list_in(value: object, name: str) -> list[Any]:
    found = getattr(value, name, None)
    return found if isinstance(found, list) else []


def item_of(node: Node) -> Node | None:
    """Return the type of a list's items, or None if the type allows more than lists and nil."""
    array = node.by_format.get(Format.ARRAY)
    only_lists = node.by_format.keys() <= {Format.ARRAY, Format.NIL}
    return array.items[0] if array is not None and array.kind is Kind.LIST and only_lists else None


def names_engine(cls: type) -> bool:
    return any(f.attribute == "engine_index" and f.node.kind is Kind.INT for f in fields_of(cls))
