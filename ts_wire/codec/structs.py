"""Taking struct instances apart and building them: the steps that both back ends share."""

from collections.abc import Hashable, Sequence
from dataclasses import MISSING, fields
from typing import Any

import msgpack

from ts_wire.codec.faults import Fault, raised
from ts_wire.codec.frame_table import FrameWriter, keep_frame
from ts_wire.codec.plan import UNKNOWN_FIELDS, Field, Struct
from ts_wire.codec.values import FrameRef, UnknownFields
from ts_wire.text import quoted


def only_stores_fields(cls: Any) -> bool:
    """Return whether building an instance runs no code but the `__init__` that dataclass wrote."""
    code = getattr(cls.__init__, "__code__", None)
    owner = next(vars(base) for base in cls.__mro__ if "__init__" in vars(base))
    return (
        code is not None
        and code.co_filename == "<string>"
        and owner.get("__dataclass_fields__") is cls.__dataclass_fields__
        and set(code.co_names) == {field.name for field in fields(cls)}
        and set(code.co_consts) <= {None}
        and type(cls) is type
        and not hasattr(cls, "__post_init__")
        and not hasattr(cls, "__del__")
        and all(
            getattr(cls, name) is getattr(object, name)
            for name in ("__new__", "__setattr__", "__getattribute__")
        )
    )


def packed(name: str) -> bytes:
    result: bytes = msgpack.packb(name)
    return result


def field_values(struct: Struct, instance: object) -> list[Any]:
    """Return each field's value, or MISSING where it is unset, and last the unknown fields."""
    try:
        values = [getattr(instance, field.attribute, MISSING) for field in struct.fields]
        return [*values, getattr(instance, UNKNOWN_FIELDS, None)]
    except RecursionError:
        raise
    except Exception as error:
        raise raised("reading its fields", error) from error


def unknown_entries(
    struct: Struct, unknown: object, frames: FrameWriter | None
) -> list[tuple[Hashable, Any]]:
    """Return what to write after the declared fields, each with its key or array position."""
    if not (
        isinstance(unknown, UnknownFields)
        and isinstance(unknown.trailing, (list, tuple))
        and isinstance(unknown.named, dict)
        and isinstance(unknown.frames, (list, tuple))
        and all(isinstance(frame, FrameRef) for frame in unknown.frames)
    ):
        raise Fault(f"{UNKNOWN_FIELDS} must be None or a well-formed UnknownFields")
    for frame in unknown.frames:
        keep_frame(frames, frame)
    if struct.layout != "map":
        if unknown.named:
            raise Fault(f"an array cannot carry {UNKNOWN_FIELDS}.named")
        return list(enumerate(unknown.trailing, len(struct.fields) + struct.first_position))
    if unknown.trailing:
        raise Fault(f"a map cannot carry {UNKNOWN_FIELDS}.trailing")
    for key in unknown.named:
        if key in struct.positions:
            raise Fault(f"{UNKNOWN_FIELDS}.named repeats the declared field {quoted(key)}")
    return list(unknown.named.items())


def default_of(field: Field) -> Any:
    if field.required:
        raise Fault(f"a required field is missing: expected {field.node.name}")
    try:
        return field.default if field.default_factory is None else field.default_factory()
    except RecursionError:
        raise
    except Exception as error:
        raise raised("its default_factory", error) from error


def build(struct: Struct, values: Sequence[Any]) -> Any:
    """Call the class with values in the order of `field_values`."""
    arguments = {field.attribute: values[index] for index, field in enumerate(struct.fields)}
    if values[-1] is not None:
        arguments[UNKNOWN_FIELDS] = values[-1]
    try:
        return struct.cls(**arguments)
    except RecursionError:
        raise
    except Exception as error:
        raise raised(f"{struct.cls.__name__}()", error) from error
