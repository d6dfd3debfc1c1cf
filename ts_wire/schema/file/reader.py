"""Reads schema files. Nothing in one is evaluated, and every name is printable."""

import math
import os
from collections.abc import Collection
from typing import cast, get_args

from ts_wire.codec.plan import Layout
from ts_wire.errors import EncodeError
from ts_wire.messages.conventions import Direction
from ts_wire.schema import defaults, limits
from ts_wire.schema.errors import SchemaError
from ts_wire.schema.file import json_cursor
from ts_wire.schema.file.json_cursor import Cursor
from ts_wire.schema.model import (
    CONSTRAINTS,
    FORMAT_KEY,
    FORMAT_VERSION,
    PRIMITIVES,
    SEQUENCES,
    Choice,
    Description,
    FieldSpec,
    RequestType,
    StructSpec,
    Type,
    union_of,
)
from ts_wire.text import quoted

_COMPOUNDS = (*SEQUENCES, "tuple", "dict", "union", "literal", "enum", "struct", "constrained")
_FLAGS = ("refuses_unknown", "omits_defaults")
_STRUCT_OPTIONS = ("tag", "tag_field", *_FLAGS, "direction", "reply", "doc")
_FIELD_OPTIONS = ("default", "computed_default", "unresolved", "doc")


def load(path: str | os.PathLike[str]) -> Description:
    origin = os.fspath(path)
    try:
        with open(path, "rb") as file:
            data = file.read(limits.MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise SchemaError(f"{origin}: {getattr(error, 'strerror', None) or error}") from error
    return _schema(json_cursor.parse(data, origin))


def loads(data: bytes | str) -> Description:
    return _schema(json_cursor.parse(data if isinstance(data, str) else bytes(data), "schema"))


def is_choice(value: object) -> bool:
    """Return whether a description can hold `value` as a literal's or an enum's."""
    if type(value) is str:
        return not value or json_cursor.is_name(value)
    return type(value) is int and -(1 << 63) <= value < 1 << 64


def is_bound(name: str, value: object) -> bool:
    """Return whether a description can hold `value` as that constraint's."""
    if name == "pattern":
        return type(value) is str and is_choice(value)
    if name.endswith("_length"):
        return type(value) is int and 0 <= value < 1 << 63
    if (type(value) is float and math.isfinite(value)) or (type(value) is int and is_choice(value)):
        return name != "multiple_of" or cast(float, value) > 0
    return False


def _schema(root: Cursor) -> Description:
    _check_version(root)
    top = root.record(
        (FORMAT_KEY, "name", "messages"), ("remarks", "enums", "unions", "request_types")
    )
    messages, enums, unions, request_types = (
        top[key].entries(limits.MAX_STRUCTS) if key in top else {}
        for key in ("messages", "enums", "unions", "request_types")
    )
    reader = _References(messages, enums)
    remarks = top["remarks"].items(limits.MAX_FILE_BYTES) if "remarks" in top else []
    return Description(
        name=top["name"].name(),
        messages={name: reader.struct(name, each) for name, each in messages.items()},
        enums={name: _enum(each) for name, each in enums.items()},
        unions={name: reader.union(each) for name, each in unions.items()},
        request_types={name: reader.request_type(each) for name, each in request_types.items()},
        remarks=tuple(remark.prose() for remark in remarks),
    )


def _check_version(root: Cursor) -> None:
    """Comes before any other check: a newer format may have keys that this one lacks."""
    if FORMAT_KEY not in root.expect(dict):
        raise root.error(
            f"not a schema file: the key {FORMAT_KEY!r} is missing; "
            "'ts-wire schema export' writes one"
        )
    cursor = Cursor(root.value[FORMAT_KEY], root.origin, (FORMAT_KEY,))
    version = cursor.expect(int)
    if not 1 <= version <= FORMAT_VERSION:
        remedy = "; upgrade ts_wire" if version > FORMAT_VERSION else ""
        raise cursor.error(
            f"the file has format version {quoted(version)}, "
            f"and this release reads versions 1 to {FORMAT_VERSION}{remedy}"
        )


def _choice(cursor: Cursor) -> Choice:
    if not is_choice(cursor.value):
        expected = "a 64-bit integer or a short printable string"
        raise cursor.error(f"expected {expected}, got {cursor.described()}")
    return cast(Choice, cursor.value)


def _enum(cursor: Cursor) -> dict[str, Choice]:
    members = {name: _choice(value) for name, value in cursor.entries().items()}
    if not members:
        raise cursor.error("an enum needs a member")
    return members


def _constrained(type_: Type, cursor: Cursor) -> Type:
    bounds = cursor.record((), CONSTRAINTS.get(type_.kind, ()))
    for name, bound in bounds.items():
        if not is_bound(name, bound.value):
            raise bound.error(f"{name} cannot be {bound.described()}")
    return type_.constrained({name: bound.value for name, bound in bounds.items()})


def _default(cursor: Cursor) -> object:
    try:
        return defaults.notation_of(defaults.value_of(cursor.value))
    except EncodeError as error:
        raise cursor.error(f"cannot be sent as {error}") from None


class _References:
    """Reads the parts that refer to messages and enums by name."""

    def __init__(self, messages: Collection[str], enums: Collection[str]) -> None:
        self._messages = messages
        self._enums = enums

    def union(self, cursor: Cursor) -> tuple[str, ...]:
        members = cursor.items(limits.MAX_STRUCTS)
        return tuple(member.one_of(self._messages, "message") for member in members)

    def request_type(self, cursor: Cursor) -> RequestType:
        entry = cursor.record(("byte", "payload"), ())
        if not 0 <= entry["byte"].expect(int) <= 255:
            raise entry["byte"].error("expected an integer from 0 to 255")
        return RequestType(byte=entry["byte"].value, payload=self._whole_type(entry["payload"]))

    def struct(self, name: str, cursor: Cursor) -> StructSpec:
        entry = cursor.record(("layout", "fields"), _STRUCT_OPTIONS)
        layout = cast(Layout, entry["layout"].one_of(get_args(Layout), "layout"))
        tag = _choice(entry["tag"]) if "tag" in entry else name if layout == "tagged" else None
        tag_field = entry["tag_field"].name() if "tag_field" in entry else None
        if layout == "array" and tag is not None:
            raise entry["tag"].error("an array with a tag has the layout 'tagged'")
        if (tag_field is not None) != (layout == "map" and tag is not None):
            raise cursor.error("a map with a 'tag' has a 'tag_field', and nothing else has one")
        refuses_unknown, omits_defaults = (
            key in entry and entry[key].expect(bool) for key in _FLAGS
        )
        if omits_defaults and layout != "map":
            raise entry["omits_defaults"].error("only a map leaves fields out")
        fields: dict[str, FieldSpec] = {}
        for item in entry["fields"].items():
            field = self._field(item)
            if field.name in fields or field.name == tag_field:
                raise item.error(f"the name {quoted(field.name)} stands twice")
            fields[field.name] = field
        directions = get_args(Direction)
        direction = (
            entry["direction"].one_of(directions, "direction") if "direction" in entry else None
        )
        return StructSpec(
            name=name,
            layout=layout,
            fields=tuple(fields.values()),
            tag=tag,
            tag_field=tag_field,
            refuses_unknown=refuses_unknown,
            omits_defaults=omits_defaults,
            direction=cast(Direction | None, direction),
            reply=entry["reply"].one_of(self._messages, "message") if "reply" in entry else None,
            doc=entry["doc"].prose() if "doc" in entry else "",
        )

    def _field(self, cursor: Cursor) -> FieldSpec:
        entry = cursor.record(("name", "type"), _FIELD_OPTIONS)
        default, computed = entry.get("default"), entry.get("computed_default")
        if default and computed:
            raise cursor.error("a field has a 'default' or a 'computed_default', not both")
        unresolved = entry["unresolved"].items() if "unresolved" in entry else []
        return FieldSpec(
            name=entry["name"].name(),
            type=self._whole_type(entry["type"]),
            required=not (default or computed),
            default=default and _default(default),
            computed_default=computed.name() if computed else None,
            unresolved=tuple(each.name() for each in unresolved),
            doc=entry["doc"].prose() if "doc" in entry else "",
        )

    def _whole_type(self, cursor: Cursor) -> Type:
        self._parts_left = limits.MAX_ITEMS
        return self._type(cursor, 1)

    def _type(self, cursor: Cursor, depth: int) -> Type:
        self._parts_left -= 1
        if depth > limits.MAX_TYPE_DEPTH or self._parts_left < 0:
            raise cursor.error(
                f"the type is past the limit of {limits.MAX_TYPE_DEPTH} levels "
                f"or {limits.MAX_ITEMS:,} parts"
            )
        if isinstance(cursor.value, str):
            return Type(cursor.one_of(PRIMITIVES, "type"))
        if not isinstance(cursor.value, dict) or len(cursor.value) != 1:
            expected = "a type's name, or an object with one key"
            raise cursor.error(f"expected {expected}, got {cursor.described()}")
        ((kind, inner),) = cursor.record((), _COMPOUNDS).items()
        if kind in SEQUENCES:
            return Type(kind, (self._type(inner, depth + 1),))
        if kind in ("enum", "struct"):
            known = self._enums if kind == "enum" else self._messages
            return Type(kind, name=inner.one_of(known, kind))
        given = inner.items()
        if kind == "constrained":
            if len(given) != 2:
                raise inner.error("expected [type, constraints]")
            return _constrained(self._type(given[0], depth + 1), given[1])
        if kind == "dict" and len(given) != 2:
            raise inner.error("expected [key type, value type]")
        if kind != "tuple" and not given:
            raise inner.error(f"a {kind} cannot be empty")
        if kind == "literal":
            return union_of([Type(kind, values=tuple(map(_choice, given)))])
        items = tuple(self._type(item, depth + 1) for item in given)
        union = union_of(items) if kind == "union" else None
        if union and any(len(member.values) > limits.MAX_ITEMS for member in union.members):
            raise inner.error(f"more literal values than the limit of {limits.MAX_ITEMS:,}")
        return union or Type(kind, items)
