"""The same messages as msgspec structs, declared the way the engine declares them."""

import dataclasses
import functools
import operator
import types
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec

import ts_wire
from ts_wire.messages.catalog import STRUCTS

_struct_types: dict[type, Any] = {}


def struct_type(cls: type[ts_wire.Wire]) -> Any:
    if cls not in _struct_types:
        _struct_types[cls] = _declare(cls)
    return _struct_types[cls]


def _declare(cls: type[ts_wire.Wire]) -> Any:
    fields = []
    for field in dataclasses.fields(cls)[1:]:  # the first one holds unknown fields
        default = msgspec.NODEFAULT if field.default is dataclasses.MISSING else field.default
        if field.default_factory is not dataclasses.MISSING:
            default = msgspec.field(default_factory=field.default_factory)
        fields.append((field.name, _translated(field.type), default))
    layout = cls.__wire__.layout
    tagging: dict[str, Any] = {"tag": True, "tag_field": "_tag"} if layout == "tagged" else {}
    return msgspec.defstruct(
        cls.__name__, fields, kw_only=True, array_like=layout != "map", **tagging
    )


def _translated(annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _translated(arguments[0])
    if origin in (Union, types.UnionType):
        return functools.reduce(operator.or_, map(_translated, arguments))
    if origin in (list, dict, tuple):
        return origin[tuple(map(_translated, arguments))]
    if isinstance(annotation, type) and issubclass(annotation, ts_wire.Wire):
        return struct_type(annotation)
    return annotation


def as_struct(value: Any) -> Any:
    """Return a message as a msgspec struct that shares its lists, so both read the same memory."""
    if not isinstance(value, ts_wire.Wire):
        return value
    cls = struct_type(type(value))
    return cls(**{name: as_struct(getattr(value, name)) for name in cls.__struct_fields__})


_TAGGED = [struct_type(cls) for cls in STRUCTS.values() if issubclass(cls, ts_wire.Message)]
ENCODER = msgspec.msgpack.Encoder()
ANY_MESSAGE = functools.reduce(operator.or_, _TAGGED)
DECODER = msgspec.msgpack.Decoder(ANY_MESSAGE)
