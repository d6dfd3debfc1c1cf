"""Taking struct instances apart and building them: the steps that both back ends share."""

import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any

import msgpack

from ts_wire.codec import faults
from ts_wire.codec.declaration import Declaration
from ts_wire.codec.faults import Fault, raised
from ts_wire.codec.frame_table import FrameWriter, keep_frame
from ts_wire.codec.plan import ABSENT, UNKNOWN_FIELDS, Field, Maker, Struct
from ts_wire.codec.values import FrameRef, UnknownFields, loaded_from_msgspec
from ts_wire.text import quoted


def only_stores_fields(cls: Any) -> bool:
    """Return whether calling the class only stores its fields, and then runs any `__post_init__`.

    That is so if `__init__` is the one that `dataclass` wrote, and nothing else steps in.
    """
    code = getattr(cls.__init__, "__code__", None)
    owner = next(vars(base) for base in cls.__mro__ if "__init__" in vars(base))
    if code is None or owner.get("__dataclass_fields__") is not cls.__dataclass_fields__:
        return False
    names = {field.name for field in fields(cls)}
    used = {*code.co_names, *code.co_consts} - {None}
    if hasattr(cls, "__post_init__"):
        names.add("__post_init__")
    is_frozen = owner["__dataclass_params__"].frozen
    untouched = ["__new__", "__getattribute__", *([] if is_frozen else ["__setattr__"])]
    return (
        code.co_filename == "<string>"
        and used == (names | {"__setattr__"} if is_frozen else names)
        and type(cls) is type
        and not hasattr(cls, "__del__")
        and all(getattr(cls, name) is getattr(object, name) for name in untouched)
    )


def can_build_in_place(struct: Struct) -> bool:
    """Return whether `build` comes down to storing the fields and calling `post_init_of`."""
    maker = struct.declaration.maker
    if maker is Maker.WIRE:
        return only_stores_fields(struct.cls)
    return maker in (Maker.STRUCT, Maker.DATACLASS)


def post_init_of(cls: type) -> Any:
    return getattr(cls, "__post_init__", None)


def most_entries(struct: Struct) -> int:
    """Return the count that sets the width of a map's header, however many fields are left out.

    That is how msgspec writes it. For a dataclass it counts the class variables too.
    """
    if struct.declaration.maker is Maker.DATACLASS:
        return len(struct.cls.__dataclass_fields__)  # type: ignore[attr-defined]
    return len(struct.fields) + (struct.declaration.wire_tag is not None)


def skips_missing(declaration: Declaration) -> bool:
    """Return whether a field that an instance lacks is left out, and not an error."""
    return declaration.maker is Maker.DATACLASS and declaration.style.as_msgspec


def is_left_out(declaration: Declaration, field: Field, value: Any) -> bool:
    """Return whether a map leaves this field out."""
    if value is MISSING:
        return skips_missing(declaration)
    if value is loaded_from_msgspec("UNSET", MISSING):
        return True
    is_empty_default = type(value) is field.default_factory and type(value) in (list, dict, set)
    return declaration.omits_defaults and (
        value is field.default or (is_empty_default and not value)
    )


def packed(name: str | int) -> bytes:
    result: bytes = msgpack.packb(name)
    return result


def field_values(struct: Struct, instance: Any) -> list[Any]:
    """Return each field's value, or MISSING where it is unset, and last the unknown fields."""
    maker = struct.declaration.maker
    if maker is Maker.NAMED_TUPLE:
        return [*instance, None]
    if maker is Maker.TYPED_DICT:
        return [*(instance.get(field.name, field.default) for field in struct.fields), None]
    read = _stored if skips_missing(struct.declaration) else getattr
    try:
        values = [read(instance, field.attribute, MISSING) for field in struct.fields]
        return [*values, getattr(instance, UNKNOWN_FIELDS, None) if maker is Maker.WIRE else None]
    except RecursionError:
        raise
    except Exception as error:
        if struct.declaration.style.as_msgspec:
            raise
        raise raised("reading its fields", error) from error


def lies_in_dict(cls: type, name: str) -> bool:
    """Return whether an instance has this attribute of its own only if its `__dict__` has it."""
    is_computed = hasattr(cls, "__getattr__") or "__getattribute__" in {
        each for base in cls.__mro__[:-1] for each in vars(base)
    }
    return not is_computed and not inspect.isdatadescriptor(inspect.getattr_static(cls, name, None))


def _stored(instance: object, name: str, otherwise: object) -> object:
    """msgspec does not write a default that a dataclass's instance only inherits from its class."""
    if lies_in_dict(type(instance), name):
        return getattr(instance, "__dict__", {}).get(name, otherwise)
    return getattr(instance, name, otherwise)


def typed_entries(struct: Struct, entries: Mapping[Any, Any]) -> list[tuple[int, Any]]:
    """Return a TypedDict's values in the dict's own order, each with its field's position."""
    for key in entries:
        if key not in struct.positions:
            raise faults.unknown_field(key, struct.positions)
    for field in struct.fields:
        if field.required and field.name not in entries:
            raise Fault(f"the required key {quoted(field.name)} is missing")
    return [(struct.positions[key], value) for key, value in entries.items()]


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
        if key in struct.positions or (key is not None and key == struct.declaration.tag_field):
            raise Fault(f"{UNKNOWN_FIELDS}.named repeats the declared field {quoted(key)}")
    return list(unknown.named.items())


def default_of(field: Field, as_msgspec: bool = False) -> Any:
    if field.required:
        raise Fault(f"a required field is missing: expected {field.node.name}")
    try:
        return field.default if field.default_factory is None else field.default_factory()
    except RecursionError:
        raise
    except Exception as error:
        if as_msgspec:
            raise
        raise raised("its default_factory", error) from error


def build(struct: Struct, values: Sequence[Any]) -> Any:
    """Make an instance from values in the order of `field_values`."""
    cls: Any = struct.cls
    arguments = {field.attribute: values[index] for index, field in enumerate(struct.fields)}
    try:
        match struct.declaration.maker:
            case Maker.NAMED_TUPLE:
                return tuple.__new__(cls, arguments.values())
            case Maker.TYPED_DICT:
                return {key: value for key, value in arguments.items() if value is not ABSENT}
            case Maker.DATACLASS | Maker.ATTRS:
                return _build_without_init(cls, arguments)
        if values[-1] is not None:
            arguments[UNKNOWN_FIELDS] = values[-1]
        return cls(**arguments)
    except Exception as error:
        raise refusal(struct, error) from error


def _build_without_init(cls: Any, arguments: dict[str, Any]) -> Any:
    """Build as msgspec does, which also sets the fields that `__init__` does not take."""
    instance = object.__new__(cls)
    is_attrs = not hasattr(cls, "__dataclass_fields__")
    if is_attrs and hasattr(cls, "__attrs_pre_init__"):
        cls.__attrs_pre_init__(instance)
    for name, value in arguments.items():
        object.__setattr__(instance, name, value)
    for attribute in cls.__attrs_attrs__ if is_attrs else ():
        if attribute.validator is not None:
            attribute.validator(instance, attribute, arguments[attribute.name])
    post_init = getattr(cls, "__attrs_post_init__", None) if is_attrs else post_init_of(cls)
    if post_init is not None:
        post_init(instance)
    return instance


def refusal(struct: Struct, error: Exception) -> Fault:
    """Return the fault for an error that a class raised while it was being built."""
    return faults.refusal(f"{struct.cls.__name__}()", error, struct.declaration.style.as_msgspec)
