"""Between calls by name and typed requests, as the operations' own `Method`s declare."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from ts_wire.codec import faults
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.formats import Format
from ts_wire.codec.plan import Field
from ts_wire.errors import EncodeError
from ts_wire.messages.bases import Routed, TaggedControlRequest
from ts_wire.messages.calls import ControlCall
from ts_wire.messages.control_families import ControlRequest, Method
from ts_wire.protocol.errors import UnsupportedError
from ts_wire.text import quoted

# The protocol's own operations, by method name.
METHODS: dict[str, type[ControlRequest[Any]]] = {
    method.name: variant.cls
    for variant in ControlRequest.__wire__.variants.values()
    if issubclass(variant.cls, ControlRequest)
    for method in variant.cls.__methods__
}


def operation_named(name: str) -> type[ControlRequest[Any]]:
    """Return the request class for a method name or a tag.

    Raises:
        UnsupportedError: There is none.
    """
    variants = TaggedControlRequest.__wire__.variants
    if name in METHODS:
        return METHODS[name]
    if name in variants:
        return variants[name].cls
    nearest = faults.nearest(name, [*METHODS, *variants])
    raise UnsupportedError(f"unknown operation {quoted(name)}{nearest}")


def method_named(name: str) -> Method:
    """Return a name's declaration. A tag counts as a method that changes nothing and is not served.

    Raises:
        UnsupportedError: There is no such operation.
    """
    declared = (each for each in operation_named(name).__methods__ if each.name == name)
    return next(declared, Method(name, is_served=False))


def method_of(request: ControlRequest[Any]) -> Method:
    """Return the method that stands for a request."""
    fitting = (each for each in request.__methods__ if _is_implied(request, each))
    return next(fitting, Method(request.tag(), is_served=False))


def is_named(request: object, name: str) -> bool:
    """Return whether the request is the operation with this method name or tag."""
    return isinstance(request, operation_named(name)) and _is_implied(request, method_named(name))


def body_fields(name: str) -> dict[str, Field]:
    """Return a method's fields, by their keys in its body."""
    method = method_named(name)
    return {
        method.spellings.get(field.name, field.name): field
        for field in struct_of(operation_named(name).__wire__).fields
        if field.name not in method.implies
    }


def body_of(request: ControlRequest[Any]) -> dict[str, Any]:
    """Return the body that `method_of(request)` reads as this request, in plain values.

    Defaults are spelled out, since a route's are not the struct's.

    Raises:
        EncodeError: A value does not fit its field.
    """
    plain = request.decode(request.encode())
    routing = Routed.__dataclass_fields__
    return {
        key: value.value if isinstance(value, Enum) else value
        for key, field in body_fields(method_of(request).name).items()
        if field.name not in routing and (value := getattr(plain, field.attribute)) is not None
    }


def respelled(name: str, body: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return a caller's body with the route's keys, where it has the struct's."""
    spellings = method_named(name).spellings
    return {spellings.get(key, key): value for key, value in body.items()}


def stray_keys(name: str, body: Mapping[Any, Any]) -> list[str]:
    """Return a sentence for each key of a body that names no field."""
    fields = body_fields(name)
    return [
        f"{name} has no field {quoted(key)}{faults.nearest(str(key), fields)}"
        for key in body
        if key not in fields and key not in method_named(name).implies
    ]


def request_of(call: ControlCall) -> ControlRequest[Any]:
    """Return the typed request that an engine takes a call for.

    Raises:
        UnsupportedError: The method is unknown.
        EncodeError: The arguments do not fit it.
    """
    match call.args:
        case [] | [None]:
            return request_named(call.method, {})
        case [int() | float()] if method_named(call.method).takes_timeout:
            return request_named(call.method, {})
        case [dict(body)]:
            return request_named(call.method, body)
    tag = operation_named(call.method).tag()
    raise faults.placed(EncodeError, [tag], "args must be empty, or one map of fields")


def timeout_in(call: ControlCall) -> float:
    """Return the seconds that stand in place of a call's body, or 0."""
    match call.args:
        case [int() | float() as seconds] if seconds > 0:
            return float(seconds)
    return 0.0


def request_named(name: str, body: Mapping[Any, Any]) -> ControlRequest[Any]:
    """Read a body as an engine does. Nil counts as absent.

    Raises:
        UnsupportedError: The method is unknown.
        EncodeError: The body does not fit it.
    """
    cls, method = operation_named(name), method_named(name)
    if method.refuses_other_keys and (strays := stray_keys(name, body)):
        raise EncodeError(strays[0])
    values = dict(method.implies)
    for key, field in body_fields(name).items():
        value = body.get(key)
        if value is None:
            default = method.defaults.get(field.name)
            value = default(values) if callable(default) else default
        if value is not None or (field.required and Format.NIL in field.node.by_format):
            values[field.attribute] = value
        elif field.required:
            reason = f"a required field is missing: expected {field.node.name}"
            raise faults.placed(EncodeError, [cls.tag(), key], reason)
    request: ControlRequest[Any] = cls.decode(cls(**values).encode())
    return request


def _is_implied(request: object, method: Method) -> bool:
    return all(getattr(request, name) == value for name, value in method.implies.items())
