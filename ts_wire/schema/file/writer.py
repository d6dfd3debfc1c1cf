"""Writes schema files, one field to a line so that a diff shows what moved."""

import json
from dataclasses import replace
from typing import Any

from ts_wire.schema.model import (
    FORMAT_KEY,
    SEQUENCES,
    Description,
    FieldSpec,
    StructSpec,
    Type,
)


def dumps(schema: Description) -> str:
    request_types = {
        name: {"byte": each.byte, "payload": _type(each.payload)}
        for name, each in schema.request_types.items()
    }
    sections = _given(
        remarks=list(schema.remarks),
        enums={name: dict(members) for name, members in schema.enums.items()},
        unions={name: list(members) for name, members in schema.unions.items()},
        request_types=request_types,
    )
    messages = {name: _struct(each) for name, each in schema.messages.items()}
    data = {FORMAT_KEY: _version_for(schema), "name": schema.name, **sections, "messages": messages}
    return indented(data, levels=4) + "\n"


def _version_for(schema: Description) -> int:
    """Return the oldest format that can hold a description, so that more readers can open it."""
    structs = schema.messages.values()
    types = [field.type for struct in structs for field in struct.fields]
    types += [each.payload for each in schema.request_types.values()]
    parts = (part for each in types for part in each.parts())
    has_newer_type = any(part.constraints or part.kind in ("ext", "datetime") for part in parts)
    return 2 if has_newer_type or any(struct.omits_defaults for struct in structs) else 1


def indented(data: Any, levels: int, margin: str = "") -> str:
    """Return JSON whose outer `levels` have a line for each item."""
    if not levels or not data or not isinstance(data, (dict, list)):
        return json.dumps(data)
    inner = margin + "  "
    if isinstance(data, list):
        brackets, lines = "[]", [indented(item, levels - 1, inner) for item in data]
    else:
        brackets = "{}"
        lines = [f"{json.dumps(k)}: {indented(v, levels - 1, inner)}" for k, v in data.items()]
    body = ",\n".join(inner + line for line in lines)
    return f"{brackets[0]}\n{body}\n{margin}{brackets[1]}"


def _given(**entries: Any) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if value}


def _struct(struct: StructSpec) -> dict[str, Any]:
    data: dict[str, Any] = {"layout": struct.layout}
    if struct.tag is not None:
        data["tag"] = struct.tag
    data |= _given(
        tag_field=struct.tag_field,
        refuses_unknown=struct.refuses_unknown,
        omits_defaults=struct.omits_defaults,
        direction=struct.direction,
        reply=struct.reply,
        doc=struct.doc,
    )
    return data | {"fields": [_field(field) for field in struct.fields]}


def _field(field: FieldSpec) -> dict[str, Any]:
    data = {"name": field.name, "type": _type(field.type)}
    if field.computed_default is not None:
        data["computed_default"] = field.computed_default
    elif not field.required:
        data["default"] = field.default
    return data | _given(unresolved=list(field.unresolved), doc=field.doc)


def _type(type_: Type) -> Any:
    if type_.constraints:
        return {"constrained": [_type(replace(type_, constraints=())), dict(type_.constraints)]}
    if type_.kind in SEQUENCES:
        return {type_.kind: _type(type_.items[0])}
    if type_.kind in ("tuple", "dict", "union"):
        return {type_.kind: [_type(item) for item in type_.items]}
    if type_.kind == "literal":
        return {"literal": list(type_.values)}
    return {type_.kind: type_.name} if type_.name else type_.kind
