"""Describes our own dataclasses, from the plans that the codec runs."""

import functools
import inspect
import re
from collections.abc import Iterable

from ts_wire import frames
from ts_wire.codec import plan
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.plan import Kind, Node
from ts_wire.codec.structs import default_of
from ts_wire.messages import conventions
from ts_wire.messages.catalog import STRUCTS
from ts_wire.messages.control_families import ControlOutput, ControlRequest
from ts_wire.schema import defaults
from ts_wire.schema.model import (
    Choice,
    Description,
    FieldSpec,
    RequestType,
    StructSpec,
    Type,
    union_of,
)
from ts_wire.wire import Wire

CURRENT_NAME = "revision 1"
_ATTRIBUTE = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)


@functools.cache
def own_messages() -> Description:
    enums: dict[str, dict[str, Choice]] = {}
    messages = {name: _struct(cls, enums) for name, cls in STRUCTS.items()}
    requests, replies = (
        tuple(name for name, cls in STRUCTS.items() if issubclass(cls, family))
        for family in (ControlRequest, ControlOutput)
    )
    request_types = {
        "add": (frames.ADD, _any_of(["TokenizedGenerateReqInput"])),
        "abort": (frames.ABORT, Type("list", (Type("str"),))),
        "control": (frames.CONTROL, _any_of([*requests, "ControlCall"])),
        "encode": (frames.ENCODE, _any_of(["EncodeRequest"])),
    }
    return Description(
        name=CURRENT_NAME,
        messages=messages,
        enums=enums,
        unions={
            "ControlRequest": requests,
            "ControlOutput": replies,
            "GatewayOutput": ("BatchTokenIDOutSlim", "ControlReplySlim", *replies),
        },
        request_types={
            name: RequestType(byte=byte[0], payload=payload)
            for name, (byte, payload) in request_types.items()
        },
    )


def _any_of(names: Iterable[str]) -> Type:
    return union_of(Type("struct", name=name) for name in names)


def _struct(cls: type[Wire], enums: dict[str, dict[str, Choice]]) -> StructSpec:
    struct = struct_of(cls.__wire__)
    docs = {name: text for base in reversed(cls.__mro__) for name, text in _field_docs(base)}
    return StructSpec(
        name=struct.tag,
        layout=struct.layout,
        fields=tuple(_field(each, docs.get(each.attribute, ""), enums) for each in struct.fields),
        tag=struct.tag if struct.layout == "tagged" else None,
        direction=conventions.direction_of(struct.tag),
        reply=_reply_to(cls),
        doc="\n\n".join(map(_one_line, _docstring(cls)[0].strip().split("\n\n"))),
    )


def _reply_to(cls: type[Wire]) -> str | None:
    if issubclass(cls, ControlRequest):
        return str(cls.reply_type().tag())
    name = conventions.reply_name(cls.tag())
    return name if name in STRUCTS else None


def _docstring(cls: type) -> tuple[str, str]:
    """Return a class's own prose, and its list of attributes."""
    prose, _, attributes = inspect.cleandoc(cls.__doc__ or "").partition("\nAttributes:\n")
    return prose, attributes


def _field_docs(cls: type) -> list[tuple[str, str]]:
    return [(name, _one_line(text)) for name, text in _ATTRIBUTE.findall(_docstring(cls)[1])]


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _field(field: plan.Field, doc: str, enums: dict[str, dict[str, Choice]]) -> FieldSpec:
    return FieldSpec(
        name=field.name,
        type=_type(field.node, enums),
        required=field.required,
        default=None if field.required else defaults.notation_of(default_of(field)),
        doc=doc,
    )


def _type(node: Node, enums: dict[str, dict[str, Choice]]) -> Type:
    items = tuple(_type(item, enums) for item in node.items)
    if node.enum is not None:
        enums[node.name] = {member.name: member.value for member in node.enum}
        return Type("enum", name=node.name)
    if node.kind is Kind.CHOICE:
        return Type("literal", values=tuple(node.choices))
    if node.kind is Kind.STRUCT:
        return _any_of([node.name])
    if node.kind is Kind.TAGGED:
        return _any_of(tag for each in node.declarations for tag in each.variants if tag in STRUCTS)
    if node.kind is Kind.UNION:
        return union_of(items)
    return Type("set" if node.unordered else node.kind.name.lower(), items)
