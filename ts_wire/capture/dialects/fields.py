"""Reads a message by its field names, so that a schema's classes work like ours."""

import functools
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


def structs_in(cls: type) -> set[type]:
    """Return the classes that a struct's fields may hold, at any depth."""
    found: set[type] = set()
    nodes = [field.node for field in fields_of(cls)]
    while nodes:
        node = nodes.pop()
        new = {each.cls for each in node.declarations} - found
        found |= new
        nodes += [*node.items, *(field.node for each in new for field in fields_of(each))]
    return found


@functools.lru_cache(maxsize=256)
def have_same_fields(one: type, other: type) -> bool:
    """Return whether two structs, and those in them, give each field the same name and place."""
    ours, theirs = (
        {tuple(field.name for field in fields_of(each)) for each in (cls, *structs_in(cls))}
        for cls in (one, other)
    )
    return ours == theirs
