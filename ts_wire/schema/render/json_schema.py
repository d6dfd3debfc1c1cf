"""A JSON Schema for the lines that `ts-wire inspect --json` prints."""

from typing import Any
from urllib.parse import quote

from ts_wire.schema.file.writer import indented
from ts_wire.schema.model import SEQUENCES, Description, StructSpec, Type
from ts_wire.schema.render.classes import class_tags, type_as_sent, wire_fields

_Json = dict[str, Any]
_STRING: _Json = {"type": "string"}
_NUMBER: _Json = {"type": "number"}
_COUNT: _Json = {"type": "integer", "minimum": 0}
_HEX: _Json = {"type": "string", "pattern": "^([0-9a-f]{2})*$"}
# The keys of a line that are not fields.
_LINE_KEYS: dict[str, _Json] = {
    "_frames": {"type": "object", "additionalProperties": _HEX},
    "_index": _COUNT,
    "_time": _NUMBER,
    "_socket": {"enum": ["handshake", "input", "output", "events"]},
    "_sender": {"enum": ["frontend", "engine"]},
    "_engine": _COUNT,
    "_peer": _STRING,
    "_address": _STRING,
    "_frontend": _COUNT,
    "_dialect": _STRING,
    "_delimiter": {"const": True},
    "_topic": _STRING,
    "_sequence": _COUNT,
    "_texts": {"type": "object", "additionalProperties": _STRING},
    "_type_byte": _COUNT,
    "_reply_to": _COUNT,
    "_latency": _NUMBER,
}


def json_schema(schema: Description) -> str:
    """Return the text of a draft 2020-12 schema that each line of output satisfies."""
    structs = schema.messages.values()
    lines: dict[str, list[_Json]] = {"Abort": [_ref("$abort")], "EngineDead": [_ref("$dead")]}
    tags = {name: name for name in schema.messages} | class_tags(schema)
    for struct in structs:
        lines.setdefault(tags[struct.name], []).append(_ref(struct.name))
    lines.setdefault("KVEventBatch", [_ref("$events")])
    # Choosing by tag, rather than `oneOf`, lets a validator name the field that is wrong.
    by_tag = [
        {"if": {"properties": {"_tag": {"const": tag}}}, "then": _any_of(shapes)}
        for tag, shapes in lines.items()
    ]
    document = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"A line of ts-wire inspect --json ({schema.name})",
        "type": "object",
        "properties": _LINE_KEYS,
        "if": _any_of(
            [{"required": ["_error"]}, {"required": ["_raw"], "not": {"required": ["_dialect"]}}]
        ),
        "then": _ref("$undecodable"),
        # Another engine's message has that engine's fields.
        "else": {"if": {"required": ["_dialect"]}, "else": _ref("$message")},
        "$defs": {
            **_notation(),
            "$message": {
                "required": ["_tag"],
                "properties": {"_tag": {"enum": list(lines)}},
                "allOf": by_tag,
            },
            **{struct.name: _struct(schema, struct, tags[struct.name]) for struct in structs},
        },
    }
    return indented(document, levels=4) + "\n"


def _ref(name: str) -> _Json:
    pointer = name.replace("~", "~0").replace("/", "~1")
    return {"$ref": f"#/$defs/{quote(pointer, safe='$~')}"}


def _any_of(options: list[_Json]) -> _Json:
    return options[0] if len(options) == 1 else {"anyOf": options}


def _array(item: _Json) -> _Json:
    return {"type": "array", "items": item}


def _tuple(*items: _Json) -> _Json:
    sized = {"type": "array", "minItems": len(items), "maxItems": len(items)}
    return sized | ({"prefixItems": list(items)} if items else {})


def _object(required: dict[str, _Json], optional: dict[str, _Json] | None = None) -> _Json:
    return {
        "type": "object",
        "properties": required | (optional or {}),
        "required": list(required),
        "additionalProperties": False,
    }


def _record(required: dict[str, _Json], optional: dict[str, _Json] | None = None) -> _Json:
    """Later releases may add keys that start with `_`."""
    return _object(required, optional) | {"patternProperties": {"^_": {}}}


def _map(key: _Json, value: _Json) -> _Json:
    plain = {
        "type": "object",
        "propertyNames": {"allOf": [{"not": {"pattern": "^[$_]"}}, key]},
        "additionalProperties": value,
    }
    return {"anyOf": [plain, _object({"$map": _array(_tuple(key, value))})]}


def _notation() -> dict[str, _Json]:
    anything = _ref("$any")
    return {
        "$int": {"type": "integer", "minimum": -(1 << 63), "maximum": (1 << 64) - 1},
        "$float": _any_of([_NUMBER, _object({"$float": {"enum": ["nan", "inf", "-inf"]}})]),
        "$bytes": _object({"$bytes": _HEX}),
        "$tensor": _object({"$tensor": _tuple(_STRING, _array(_COUNT), _HEX)}),
        "$ext": _object({"$ext": _tuple({"type": "integer"}, _HEX)}),
        "$any": _any_of(
            [
                {"type": ["null", "boolean", "number", "string"]},
                _array(anything),
                _map(anything, anything),
                *map(_ref, ("$float", "$bytes", "$ext")),
            ]
        ),
        "$abort": _record({"_tag": {"const": "Abort"}, "rids": _array(_STRING)}),
        "$dead": _record({"_tag": {"const": "EngineDead"}}),
        "$events": _record(
            {
                "_tag": {"const": "KVEventBatch"},
                "ts": _ref("$float"),
                "events": _array({"type": "object", "required": ["_tag"]}),
                "attn_dp_rank": _any_of([_ref("$int"), {"type": "null"}]),
            },
            {"_unknown": anything},
        ),
        "$undecodable": _record(
            {"_raw": _array(_HEX)}, {"_error": _STRING, "_offset": _COUNT, "_tag": _STRING}
        ),
    }


def _struct(schema: Description, struct: StructSpec, tag: str) -> _Json:
    fields = {"_tag": {"const": tag}}
    for field in wire_fields(struct):
        shape = _type(schema, type_as_sent(field))
        if field.computed_default is not None:
            shape = _any_of([shape, {"type": "null"}])
        fields[field.name] = shape | ({"description": field.doc} if field.doc else {})
    described = {"description": struct.doc} if struct.doc else {}
    return described | _record(fields, {"_unknown": _ref("$any")})


def _type(schema: Description, type_: Type) -> _Json:
    items = [_type(schema, item) for item in type_.items]
    if type_.kind in SEQUENCES:
        return _array(items[0])
    match type_.kind:
        case "tuple":
            return _tuple(*items)
        case "dict":
            return _map(*items)
        case "union":
            return _any_of(items)
        case "literal":
            return {"enum": list(type_.values)}
        case "enum":
            return {"enum": list(dict.fromkeys(schema.enums[type_.name].values()))}
        case "struct":
            return _ref(type_.name)
        case "datetime":
            return _any_of([_ref("$ext"), _STRING])
    simple = {"nil": "null", "bool": "boolean", "str": "string"}.get(type_.kind)
    return {"type": simple} if simple else _ref(f"${type_.kind}")
