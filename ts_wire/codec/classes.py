"""Reads the classes that have fields: their options, and each field's name, type and default."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import MISSING
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from ts_wire.codec import hints
from ts_wire.codec.declaration import Declaration, declaration_of
from ts_wire.codec.plan import ABSENT, UNKNOWN_FIELDS, Layout, Maker, Style
from ts_wire.codec.values import loaded_from_msgspec
from ts_wire.errors import DeclarationError

# In a dataclass field's metadata: the field's name on the wire, where Python cannot spell it.
WIRE_NAME = "wire_name"
RESERVED_NAMES = frozenset({"encode", "encode_frames", "decode", "decode_frames", "tag", "knows"})


class UnsupportedDeclarationError(DeclarationError, NotImplementedError):
    """For the declarations that msgspec refuses as not implemented."""


class DeclaredField(NamedTuple):
    """One field. `annotation` gives its type, or raises what is wrong with the field."""

    name: str
    attribute: str
    annotation: Callable[[], Any]
    default: Any = MISSING
    default_factory: Callable[[], Any] | None = None


def maker_of(cls: object) -> Maker | None:
    if not isinstance(cls, type) or get_origin(cls) is not None:
        return None
    if declaration_of(cls) is not None:
        return Maker.WIRE
    if issubclass(cls, loaded_from_msgspec("Struct", ())):
        return Maker.STRUCT
    if issubclass(cls, dict) and hasattr(cls, "__total__"):
        return Maker.TYPED_DICT
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return Maker.NAMED_TUPLE
    if hasattr(cls, "__dataclass_fields__"):
        return Maker.DATACLASS
    return Maker.ATTRS if hasattr(cls, "__attrs_attrs__") else None


def declare(annotation: Any, style: Style) -> Declaration:
    """Return the declaration of a class for which `maker_of` has an answer, or of `Box[int]`."""
    own = declaration_of(hints.class_of(annotation))
    if own is not None:
        return own
    try:
        hash(annotation)
    except TypeError:
        return _declare.__wrapped__(annotation, style)
    return _declare(annotation, style)


@functools.lru_cache(maxsize=4096)
def _declare(annotation: Any, style: Style) -> Declaration:
    cls = hints.class_of(annotation)
    maker = maker_of(cls)
    assert maker is not None
    common: dict[str, Any] = {"maker": maker, "annotation": annotation, "style": style}
    if maker is Maker.NAMED_TUPLE:
        return Declaration(cls, "array", cls.__name__, forbids_unknown=True, **common)
    if maker is not Maker.STRUCT:
        return Declaration(cls, "map", cls.__name__, **common)
    config = cls.__struct_config__
    layout: Layout = "array" if config.tag is None else "tagged"
    return Declaration(
        cls,
        layout if config.array_like else "map",
        cls.__name__ if config.tag is None else config.tag,
        tag_field=None if config.array_like else config.tag_field,
        omits_defaults=config.omit_defaults,
        forbids_unknown=config.forbid_unknown_fields,
        **common,
    )


def fields_of(declaration: Declaration) -> Iterator[DeclaredField]:
    """Yield a class's fields in wire order."""
    return _FIELD_READERS[declaration.maker](declaration.cls, declaration.annotation)


def _typed(annotation: Any, name: str, otherwise: Any = Any) -> Callable[[], Any]:
    return functools.partial(hints.field_type, annotation, name, otherwise)


def _refused(name: str, reason: str, error: type[Exception] = DeclarationError) -> DeclaredField:
    def refuse() -> None:
        raise error(reason)

    return DeclaredField(name, name, refuse)


def _struct_fields(cls: Any, annotation: Any) -> Iterator[DeclaredField]:
    attributes, given = cls.__struct_fields__, cls.__struct_defaults__
    no_default = loaded_from_msgspec("NODEFAULT")
    defaults = (no_default,) * (len(attributes) - len(given)) + given
    for name, attribute, default in zip(
        cls.__struct_encode_fields__, attributes, defaults, strict=True
    ):
        is_factory = type(default).__module__ == "msgspec._core" and hasattr(default, "factory")
        value = MISSING if is_factory or default is no_default else default
        factory = default.factory if is_factory else None
        yield DeclaredField(name, attribute, _typed(annotation, attribute), value, factory)


def _named_tuple_fields(cls: Any, annotation: Any) -> Iterator[DeclaredField]:
    for name in cls._fields:
        yield DeclaredField(
            name, name, _typed(annotation, name), cls._field_defaults.get(name, MISSING)
        )


def _typed_dict_fields(cls: Any, annotation: Any) -> Iterator[DeclaredField]:
    for name in inspect.get_annotations(cls):
        hint = hints.field_type(annotation, name)
        # `__required_keys__` misses a `Required` or `NotRequired` in a quoted annotation.
        bare = get_args(hint)[0] if get_origin(hint) is Annotated else hint
        qualifier = getattr(get_origin(bare), "_name", None)
        is_required = qualifier == "Required" or (
            qualifier != "NotRequired" and name in cls.__required_keys__
        )
        yield DeclaredField(
            name, name, _typed(annotation, name), MISSING if is_required else ABSENT
        )


def _attrs_fields(cls: Any, annotation: Any) -> Iterator[DeclaredField]:
    for attribute in cls.__attrs_attrs__:
        name, default = attribute.name, attribute.default
        typed = _typed(annotation, name, attribute.type or Any)
        if not type(default).__module__.startswith("attr."):
            yield DeclaredField(name, name, typed, default)
        elif getattr(default, "takes_self", False):
            yield _refused(name, "a default cannot take self", UnsupportedDeclarationError)
        else:
            yield DeclaredField(name, name, typed, MISSING, getattr(default, "factory", None))


def _dataclass_fields(cls: Any, annotation: Any) -> Iterator[DeclaredField]:
    stored = {field.name for field in dataclasses.fields(cls)}
    lineage = hints.ancestors(annotation)
    for name, field in cls.__dataclass_fields__.items():
        if name in stored:
            owner = _owner(cls, field)
            typed = functools.partial(hints.resolved, field.type, owner, lineage[owner])
            factory = None if field.default_factory is MISSING else field.default_factory
            yield DeclaredField(name, name, typed, field.default, factory)
        elif "InitVar" in str(field.type):
            yield _refused(name, "an InitVar is not stored, so it cannot be sent")


def _owner(cls: type, field: "dataclasses.Field[Any]") -> type:
    """Return the class whose body declared `field`."""
    return next(
        base
        for base in reversed(cls.__mro__)
        if vars(base).get("__dataclass_fields__", {}).get(field.name) is field
    )


def _wire_fields(cls: Any, annotation: Any) -> Iterator[DeclaredField]:
    if cls.__wire__.is_family:
        raise DeclarationError(f"{cls.__name__} is a family: only its variants go on the wire")
    for base in cls.__mro__:
        if declaration_of(base) and "__dataclass_fields__" not in vars(base):
            for name, written in inspect.get_annotations(base).items():
                if "ClassVar" not in str(written):
                    raise DeclarationError(f"{base.__name__}.{name}: the class needs @dataclass")
    for declared in _dataclass_fields(cls, annotation):
        field = cls.__dataclass_fields__[declared.name]
        name = field.metadata.get(WIRE_NAME, field.name)
        if field.name == UNKNOWN_FIELDS:
            if _owner(cls, field).__module__ != "ts_wire.wire":
                yield _refused(field.name, "that name holds the fields of newer peers")
        elif field.name in RESERVED_NAMES:
            yield _refused(
                field.name,
                "the name would hide a method; rename the field, "
                f"and give it metadata={{{WIRE_NAME!r}: {field.name!r}}}",
            )
        elif not field.init:
            yield _refused(field.name, "decoding cannot set a field with init=False")
        elif not isinstance(name, str) or not name.isprintable():
            yield _refused(field.name, f"{WIRE_NAME} is a printable string")
        else:
            yield declared._replace(name=name)


_FIELD_READERS = {
    Maker.WIRE: _wire_fields,
    Maker.STRUCT: _struct_fields,
    Maker.DATACLASS: _dataclass_fields,
    Maker.ATTRS: _attrs_fields,
    Maker.NAMED_TUPLE: _named_tuple_fields,
    Maker.TYPED_DICT: _typed_dict_fields,
}
