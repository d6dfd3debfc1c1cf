"""Builds message classes from a description.

`dataclass` pastes attribute names into source code, and `typing` evaluates string annotations.
So a name from a description becomes an attribute only once checked, and no annotation is a string.
"""

import dataclasses
import functools
import keyword
import re
import types
from collections.abc import Container, Mapping
from enum import Enum, IntEnum
from typing import Annotated, Any, Literal, NamedTuple, Union

from ts_wire.codec.annotations import UNORDERED, WIRE_NAME, node_of, struct_of
from ts_wire.codec.constraints import Constraints
from ts_wire.codec.values import Ext
from ts_wire.errors import DeclarationError
from ts_wire.schema import defaults
from ts_wire.schema.errors import SchemaError
from ts_wire.schema.model import (
    NIL,
    UNSET,
    Choice,
    Description,
    FieldSpec,
    StructSpec,
    Type,
    number_range,
    union_of,
)
from ts_wire.tensor.handle import TensorHandle
from ts_wire.wire import Wire

_PRIMITIVES = {
    "nil": type(None),
    "bool": bool,
    "int": int,
    "float": float,
    "str": str,
    "bytes": bytes,
    "tensor": TensorHandle,
    "any": Any,
    "ext": Ext,
    "datetime": Any,
}
_TAKEN_BY_WIRE = frozenset({*dir(Wire), "mro", "self", "reply_type"})
# Subscripting these with run-time values is what a type checker forbids.
_List: Any = list
_Tuple: Any = tuple
_Dict: Any = dict


class Built(NamedTuple):
    classes: Mapping[str, type[Wire]]
    family: type[Wire]


def build(schema: Description) -> Built:
    family = _new_class("Message", Wire, {"__slots__": ()}, layout="tagged", family=True)
    builder = _Builder(schema, family)
    structs = sorted(schema.messages.values(), key=lambda struct: not _is_tagged_array(struct))
    fields = {struct.name: builder.declare(struct) for struct in structs}
    # Types come second, since structs may contain each other.
    for declared in fields.values():
        for slot, type_ in declared:
            slot.type = builder.annotation(type_)
    classes: dict[str, type[Wire]] = {}
    for struct in structs:
        cls = builder.classes[struct.name]
        try:
            struct_of(cls.__wire__)
        except RecursionError:
            error = SchemaError(f"{schema.name}: the structs inside {struct.name} nest too deeply")
            error.path = ("messages", struct.name)
            raise error from None
        classes.setdefault(struct.name if cls.tag() in classes else cls.tag(), cls)
        if struct.layout == "map":
            classes.setdefault(struct.name, cls)
    return Built(types.MappingProxyType(classes), family)


def wire_fields(struct: StructSpec) -> tuple[FieldSpec, ...]:
    """Return the keys of a struct's JSON form. A map's tag, or an integer one, is the first."""
    if struct.tag is None or _is_tagged_array(struct):
        return struct.fields
    name = struct.tag_field or _free_name("tag", {field.name for field in struct.fields})
    literal = Type("literal", values=(struct.tag,))
    return FieldSpec(name=name, type=literal, required=False, default=struct.tag), *struct.fields


def class_tags(schema: Description) -> dict[str, str]:
    """Return the tag of each struct whose class has that tag, by the struct's name.

    Any other class goes by its name, and holds the tag in a field. That will not do for the maps
    that share a union, since their tags must tell them apart.
    """
    structs = schema.messages
    tagged = [each for each in structs.values() if _is_tagged_array(each)]
    types_ = (field.type for struct in structs.values() for field in struct.fields)
    for union in (part for each in types_ for part in each.parts() if part.kind == "union"):
        members = (structs[each.name] for each in union.items if each.kind == "struct")
        maps = [each for each in members if each.layout == "map" and isinstance(each.tag, str)]
        tagged += maps if len(maps) > 1 else []
    return {each.name: str(each.tag) for each in tagged}


def _is_tagged_array(struct: StructSpec) -> bool:
    """A `Wire` class takes no integer for a tag."""
    return struct.layout == "tagged" and isinstance(struct.tag, str)


def _new_class(name: str, base: type, body: dict[str, Any], **options: Any) -> Any:
    body = {"__module__": __name__, **body}
    return types.new_class(name, (base,), options, lambda namespace: namespace.update(body))


def _free_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _identifiers(names: list[str], reserved: frozenset[str]) -> list[str]:
    """Return each name if it is a harmless identifier, and otherwise one made up from it."""
    result, given = [], set(names)
    for index, name in enumerate(names):
        safe = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
        if not safe[:1].isalpha():
            safe = f"field_{safe}"
        is_harmless = name.isascii() and name.isidentifier() and not name.startswith("_")
        if is_harmless and not keyword.iskeyword(name) and name not in reserved:
            result.append(name)
            continue
        made_up = _free_name(f"{safe}_{index}" if f"{safe}_" in given else f"{safe}_", given)
        given.add(made_up)
        result.append(made_up)
    return result


def _enum(name: str, members: Mapping[str, Choice]) -> Any:
    base: Any = IntEnum if all(type(value) is int for value in members.values()) else Enum
    names = _identifiers(list(members), frozenset({*dir(int), "mro", "name", "value"}))
    values = list(zip(names, members.values(), strict=True))
    mixin = str if all(type(value) is str for value in members.values()) else None
    return base(name, values, module=__name__, type=mixin)


class _Builder:
    def __init__(self, schema: Description, family: type[Wire]) -> None:
        self.classes: dict[str, type[Wire]] = {}
        self._family = family
        self._tags = class_tags(schema)
        self._enums = {name: _enum(name, members) for name, members in schema.enums.items()}

    def declare(self, struct: StructSpec) -> list[tuple["dataclasses.Field[Any]", Type]]:
        """Make a struct's class, and return its fields with the types that they are to get."""
        tag = self._tags.get(struct.name)
        fields = wire_fields(struct) if tag is None else struct.fields
        attributes = _identifiers([field.name for field in fields], _TAKEN_BY_WIRE)
        slots = dict(zip(attributes, map(self._slot, fields), strict=True))
        if len(fields) > len(struct.fields):
            # The tag comes from a factory, so that it is not left out as a default.
            slots[attributes[0]] = dataclasses.field(
                default_factory=lambda: struct.tag, metadata={WIRE_NAME: fields[0].name}
            )
        body: dict[str, Any] = {
            "__doc__": struct.doc or f"{struct.name}, built from a schema.",
            "__annotations__": dict.fromkeys(attributes, Any),
            **slots,
        }
        if (reply := struct.reply) is not None:
            body["reply_type"] = classmethod(lambda cls: self.classes[reply])
        layout = "array" if struct.layout == "tagged" and tag is None else struct.layout
        # The first struct to have a tag is the one that the family decodes.
        is_variant = tag is not None and layout == "tagged" and not self._family.knows(tag)
        cls = _new_class(
            struct.name,
            self._family if is_variant else Wire,
            body,
            layout=layout,
            tag=tag,
            tag_field=None if tag is None else struct.tag_field,
            # That is also how a field that is absent stays so.
            omit_defaults=struct.omits_defaults or any(f.computed_default == UNSET for f in fields),
        )
        self.classes[struct.name] = dataclasses.dataclass(slots=True, kw_only=True)(cls)
        return list(zip(slots.values(), map(type_as_sent, fields), strict=True))

    def _slot(self, field: FieldSpec) -> Any:
        slot = functools.partial(dataclasses.field, metadata={WIRE_NAME: field.name})
        if field.required:
            return slot()
        if isinstance(field.default, (list, dict)):
            return slot(default_factory=functools.partial(self._default, field))
        return slot(default=self._default(field))

    def _default(self, field: FieldSpec) -> Any:
        value = defaults.value_of(field.default)
        for member in field.type.members:
            if member.kind in ("tuple", "var_tuple") and isinstance(value, list):
                return tuple(value)
            if member.kind == "enum" and type(value) in (int, str):
                try:
                    return self._enums[member.name](value)
                except ValueError:
                    continue
        return value

    def annotation(self, type_: Type) -> Any:
        """Return the annotation of a type, or `Any` where the codec could not carry it."""
        if type_.constraints:
            bare = self.annotation(dataclasses.replace(type_, constraints=()))
            return Annotated[bare, _constraints(type_)]
        items = tuple(map(self.annotation, type_.items))
        annotation: Any
        match type_.kind:
            case "list":
                return _List[items[0]]
            case "set":
                return Annotated[_List[items[0]], UNORDERED]
            case "var_tuple":
                return _Tuple[items[0], ...]
            case "tuple":
                return _Tuple[items]
            case "literal":
                return Literal[type_.values]
            case "enum":
                return self._enums[type_.name]
            case "struct":
                return self.classes[type_.name]
            case "dict":
                annotation, fallback = _Dict[items], _Dict[Any, items[1]]
            case "union":
                annotation, fallback = Union[items], Any  # noqa: UP007
            case _:
                return _PRIMITIVES[type_.kind]
        try:
            node_of(annotation)
        except DeclarationError:
            return fallback
        return annotation


def _constraints(type_: Type) -> Constraints:
    """A pattern is left out: one from a file could take any time to match."""
    bounds: dict[str, Any] = {name: each for name, each in type_.constraints if name != "pattern"}
    if type_.kind != "int":
        return Constraints(**bounds)
    low, high = number_range(bounds, is_whole=True)
    step = bounds.get("multiple_of")
    return Constraints(ge=low, le=high, multiple_of=step if type(step) is int else None)


def type_as_sent(field: FieldSpec) -> Type:
    """msgspec checks nothing when it encodes, so `count: int = None` does send nil."""
    sends_nil = not field.required and field.computed_default is None and field.default is None
    return union_of([field.type, NIL]) if sends_nil else field.type
