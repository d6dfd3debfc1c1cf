"""Values as JSON data, and back. `$` keys hold what JSON cannot; `_` keys are not fields."""

import array
import contextlib
import math
from dataclasses import MISSING
from enum import Enum
from typing import Any

from ts_wire.codec import classes, faults, plan, reference, refinements, structs
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.declaration import Declaration, declaration_of
from ts_wire.codec.faults import Fault, Key
from ts_wire.codec.formats import FIRST_BYTES, Format
from ts_wire.codec.limits import DEEPEST, DEFAULT_LIMITS
from ts_wire.codec.plan import Kind, Maker, Node, Struct
from ts_wire.codec.values import Ext, FrameRef, UnknownFields, loaded_from_msgspec
from ts_wire.errors import DecodeError, EncodeError, TensorError
from ts_wire.tensor import arrays
from ts_wire.tensor.handle import TensorHandle
from ts_wire.text import quoted

_FLOATS = {"nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_NOTATION = {
    "$bytes": "a hex string",
    "$float": "'nan', 'inf' or '-inf'",
    "$tensor": "[dtype, shape, hex]",
    "$map": "[[key, value], ...]",
    "$ext": "[code, hex]",
}
_UNTYPED = plan.MSGSPEC._replace(is_untyped=True)


def to_json(value: Any) -> Any:
    """Return a decoded value as data that `json.dumps` takes.

    A struct's unknown fields go under `_unknown`, and kept frames under the outermost `_frames`.
    """
    frames: dict[str, str] = {}
    data = _to_json(value, frames)
    if frames and declaration_of(type(value)) is not None:
        data["_frames"] = frames
    return data


def _to_json(value: Any, frames: dict[str, str]) -> Any:
    if isinstance(value, FrameRef):
        frames[str(int(value))] = value.data.hex()
        return int(value)
    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": repr(value)}
    if isinstance(value, (list, tuple, array.array)) and not hasattr(value, "_fields"):
        return [item if type(item) is int else _to_json(item, frames) for item in value]
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith(("$", "_")) for key in value):
            return {key: _to_json(item, frames) for key, item in value.items()}
        return {"$map": [[_to_json(k, frames), _to_json(v, frames)] for k, v in value.items()]}
    if isinstance(value, (bytes, bytearray, memoryview)):
        return {"$bytes": value.hex()}
    if isinstance(value, Ext) or refinements.is_msgspec_ext(type(value)):
        return {"$ext": [value.code, value.data.hex()]}
    if isinstance(value, TensorHandle):
        return {"$tensor": [value.dtype, list(value.shape), value.data.hex()]}
    declaration = declaration_of(type(value))
    if declaration is None and classes.maker_of(type(value)) is not None:
        declaration = classes.declare(type(value), _UNTYPED)
    if declaration is None:
        return _to_json(_as_on_the_wire(value), frames)
    return _struct_to_json(struct_of(declaration), value, frames)


def _as_on_the_wire(value: Any) -> Any:
    """Return what a reader with no types gets for a value. A set is sorted, if it can be."""
    if isinstance(value, (set, frozenset)):
        with contextlib.suppress(TypeError):
            return sorted(value)
        return list(value)
    if arrays.is_array(value):
        return TensorHandle.from_array(value)
    if refinements.is_delegated(type(value)):
        from ts_wire.codec.msgspec_bridge import write_delegated

        return _decoded(plan.ANY, write_delegated(value))
    if isinstance(value, loaded_from_msgspec("Raw", ())):
        return _decoded(plan.ANY, bytes(value))
    raise EncodeError(f"{type(value).__name__} has no JSON form")


def _decoded(node: Node, data: bytes) -> Any:
    return reference.decode(node, memoryview(data), 0, None, DEFAULT_LIMITS)[0]


def _struct_to_json(struct: Struct, instance: Any, frames: dict[str, str]) -> Any:
    declaration, unset = struct.declaration, loaded_from_msgspec("UNSET", MISSING)
    data: dict[str, Any] = {"_tag": declaration.tag}
    if declaration.tag_field is not None:
        data[declaration.tag_field] = declaration.wire_tag
    *values, unknown = structs.field_values(struct, instance)
    for field, value in zip(struct.fields, values, strict=True):
        if value is not unset and value is not MISSING:
            data[field.name] = _to_json(value, frames)
    if unknown is not None:
        _to_json(unknown.frames, frames)
        if unknown.trailing or unknown.named:
            data["_unknown"] = _to_json(unknown.trailing or unknown.named, frames)
    return data


def from_json(node: Node, data: Any) -> Any:
    """Return the value that `data` spells. Encoding it checks the types of its fields.

    Raises:
        EncodeError: The notation is broken, or a field is unknown or missing.
    """
    parser = _Parser(node)
    try:
        return parser.parse(node, data)
    except (Fault, TensorError) as fault:
        raise faults.placed(EncodeError, parser.path, str(fault)) from None
    except RecursionError:
        raise faults.placed(EncodeError, parser.path, str(faults.out_of_stack())) from None


class _Parser:
    def __init__(self, node: Node) -> None:
        self.path: list[Any] = [node.name]

    def parse(self, node: Node, data: Any) -> Any:
        if any(member.kind is Kind.RAW for member in node.by_format.values()):
            return _refined(node, self.parse(plan.ANY, data))
        if isinstance(data, list):
            return self._parse_list(node.by_format.get(Format.ARRAY), data)
        if not isinstance(data, dict):
            member = node.by_format.get(Format.STR if isinstance(data, str) else Format.INT)
            if member is not None and member.kind is Kind.CHOICE and type(data) in (int, str):
                choice = refinements.choose(member, data)
                return data if choice is MISSING else choice
            return data if member is None or member.cls is None else _refined(node, data)
        if len(data) == 1 and next(iter(data)).startswith("$"):
            return self._parse_notation(node, *next(iter(data.items())))
        declaration = _find_declaration(node, data)
        if declaration is not None:
            return self._parse_struct(struct_of(declaration), data)
        return self._parse_entries(node, list(data.items()))

    def _parse_at(self, step: str | int | Key, node: Node, data: Any) -> Any:
        if len(self.path) > DEEPEST:
            raise Fault(f"nested deeper than {DEEPEST} levels")
        self.path.append(step)
        value = self.parse(node, data)
        self.path.pop()
        return value

    def _parse_list(self, node: Node | None, data: list[Any]) -> Any:
        if node is None or not node.items or node.kind is Kind.CUSTOM:
            node = plan.ANY_LIST
        nodes = node.items if node.kind is Kind.TUPLE else node.items * len(data)
        if len(nodes) != len(data):
            return data
        items = [self._parse_at(index, nodes[index], item) for index, item in enumerate(data)]
        if node.kind is Kind.SET:
            try:
                return node.cls(items)
            except TypeError:
                raise Fault(f"expected {node.name}, whose items Python can hash") from None
        return items if node.kind is Kind.LIST else tuple(items)

    def _parse_entries(self, node: Node, entries: list[Any]) -> dict[Any, Any]:
        member = node.by_format.get(Format.MAP)
        if member is not None and member.declarations:
            # A TypedDict's value is a plain dict, so keys that start with `_` come in a `$map`.
            declaration = member.declarations[0]
            if declaration.maker is Maker.TYPED_DICT and all(
                type(key) is str for key, _ in entries
            ):
                return dict(self._parse_struct(struct_of(declaration), dict(entries)))
        key_node, value_node = (
            member if member and member.kind is Kind.DICT else plan.ANY_DICT
        ).items
        parsed = {}
        for key_data, value in entries:
            key = self.parse(key_node, key_data)
            try:
                hash(key)
            except TypeError:
                raise Fault(f"expected {key_node.name}, got {type(key).__name__}") from None
            parsed[key] = self._parse_at(Key(key), value_node, value)
        return parsed

    def _parse_notation(self, node: Node, key: str, data: Any) -> Any:
        match key, data:
            case "$bytes", str():
                return _refined(node, _from_hex(data))
            case "$float", "nan" | "inf" | "-inf":
                return _FLOATS[data]
            case "$tensor", [str(dtype), list(shape), str(digits)]:
                return _refined(node, TensorHandle(dtype, shape, _from_hex(digits)))
            case "$ext", [int(code), str(digits)]:
                return _refined(node, Ext(code, _from_hex(digits)))
            case "$map", list() if all(isinstance(pair, list) and len(pair) == 2 for pair in data):
                return self._parse_entries(node, data)
        if key in _NOTATION:
            raise Fault(f"{key} takes {_NOTATION[key]}")
        raise Fault(f"{quoted(key)} is none of {', '.join(_NOTATION)}; write such a key in a $map")

    def _parse_struct(self, struct: Struct, data: dict[str, Any]) -> Any:
        if len(self.path) == 1:
            self.path[0] = struct.tag
        tag_field, tag = struct.declaration.tag_field, struct.declaration.wire_tag
        if tag_field is not None and data.get(tag_field, tag) != tag:
            raise Fault(
                f"expected {tag!r} under {quoted(tag_field)}, got {quoted(data[tag_field])}"
            )
        for name in data:
            if name not in struct.positions and not name.startswith("_") and name != tag_field:
                raise Fault(f"unknown field {quoted(name)}{faults.nearest(name, struct.positions)}")
        values = []
        for field in struct.fields:
            given = data.get(field.name, MISSING)
            if given is MISSING:
                self.path.append(field.name)
                values.append(structs.default_of(field))
                self.path.pop()
            else:
                values.append(self._parse_at(field.name, field.node, given))
        # Only a `Wire` class keeps what it does not know.
        unknown = self._parse_unknown(data) if struct.declaration.maker is Maker.WIRE else None
        return structs.build(struct, [*values, unknown])

    def _parse_unknown(self, data: dict[str, Any]) -> UnknownFields | None:
        unknown = UnknownFields()
        extras = self._parse_at("_unknown", plan.ANY, data.get("_unknown", []))
        if isinstance(extras, list):
            unknown.trailing = extras
        elif isinstance(extras, dict):
            unknown.named = extras
        else:
            raise Fault("_unknown takes a list or a map")
        frames = data.get("_frames", {})
        if not isinstance(frames, dict) or not all(
            index.isdecimal() and len(index) < 10 and isinstance(digits, str)
            for index, digits in frames.items()
        ):
            raise Fault("_frames takes an object of frame indexes and hex strings")
        unknown.frames = [FrameRef(int(index), _from_hex(text)) for index, text in frames.items()]
        return unknown if extras or frames else None


def _refined(node: Node, value: Any) -> Any:
    """Turn a plain value into its field's own class, such as a `UUID`, as decoding does."""
    if all(member.cls is None or member.base is None for member in node.by_format.values()):
        return value
    try:
        data = reference.encode(plan.ANY, value, None, DEFAULT_LIMITS)
        member = node.by_format.get(FIRST_BYTES[data[0]][0])
        return value if member is None or member.cls is None else _decoded(member, data)
    except (DecodeError, EncodeError) as error:
        raise Fault(str(error)) from None


def _find_declaration(node: Node, data: dict[str, Any]) -> Declaration | None:
    """Return the class that a JSON object spells here, or None if it spells a map."""
    members = [member for member in node.by_format.values() if member.declarations]
    as_map, tag = node.by_format.get(Format.MAP), data.get("_tag")
    if not members or (tag is None and as_map is not None and as_map not in members):
        return None
    if tag is None and as_map is not None:
        first = as_map.declarations[0]
        if first.maker is Maker.TYPED_DICT:  # its values have no `_tag`
            return first
        if isinstance(keyed := data.get(first.tag_field or "_tag"), (int, str)):
            found = as_map.find_variant(keyed)
            if found is None:
                raise faults.unknown_tag(as_map, keyed)
            return found
    if tag is None and len(members) == 1 and members[0].only_class is not None:
        return members[0].only_class
    if not isinstance(tag, str):
        raise Fault(f"expected {node.name}, which needs a '_tag' string")
    for member in members:
        # An untagged class goes by its name, as does one whose tag is an integer.
        named = (each for each in member.declarations if each.tag == tag and each.wire_tag != tag)
        if (found := member.find_variant(tag) or next(named, None)) is not None:
            return found
    if members[0].kind is Kind.TAGGED:
        raise faults.unknown_tag(members[0], tag)
    raise Fault(f"expected {node.name}, got {quoted(tag)}")


def _from_hex(digits: str) -> bytes:
    try:
        return bytes.fromhex(digits)
    except ValueError as error:
        raise Fault(f"{quoted(digits)} is not hex: {error}") from None
