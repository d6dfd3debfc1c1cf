"""Plans of the types that offer a choice: unions, literals and enums.

A reader picks a union's member by the value's msgpack format, so no two members may share one.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from enum import Enum
from typing import Any

from ts_wire.codec import plan, refinements
from ts_wire.codec.classes import UnsupportedDeclarationError
from ts_wire.codec.constraints import Constraints
from ts_wire.codec.formats import Format
from ts_wire.codec.plan import Kind, Maker, Node, Style
from ts_wire.errors import DeclarationError


def enum_node(cls: type[Enum], style: Style) -> Node:
    members = [(member.value, member) for member in cls.__members__.values()]
    node = _choice(cls.__name__, members, style)
    if style.as_msgspec and len(node.by_format) > 1:
        raise DeclarationError(f"the values of {cls.__name__} mix integers and strings")
    node.enum = cls
    return node


def literal_node(values: Sequence[Any], style: Style) -> Node:
    members = [plan.NIL] if None in values else []
    truths = {value for value in values if type(value) is bool}
    others = [value for value in values if value is not None and type(value) is not bool]
    if len(truths) == 1:
        members.append(refinements.constrained(plan.BOOL, Constraints(only=truths.pop())))
    elif truths:
        members.append(plan.BOOL)
    if others or not members:
        name = "one of " + ", ".join(map(repr, others))
        members.append(_choice(name, [(value, value) for value in others], style))
    return members[0] if len(members) == 1 else _by_format(members)


def _choice(name: str, choices: Sequence[tuple[Any, object]], style: Style) -> Node:
    kinds = {type(value) for value, _ in choices}
    if not kinds or not kinds <= {int, str}:
        raise DeclarationError(f"the values of {name} must be integers or strings")
    integers = [value for value, _ in choices if type(value) is int]
    if style.as_msgspec and not all(-(1 << 63) <= value < 1 << 63 for value in integers):
        raise UnsupportedDeclarationError(f"the values of {name} must fit a signed 64-bit integer")
    formats = [Format.INT if kind is int else Format.STR for kind in kinds]
    return Node(Kind.CHOICE, name, choices=dict(choices)).accepting(*formats)


def union_node(given: Sequence[Node], style: Style) -> Node:
    flat = [item for node in given for item in (node.items if node.kind is Kind.UNION else [node])]
    for member in flat:
        if member.kind is Kind.ANY:
            return member
    # Beside other members msgspec ignores `Raw`.
    members = [member for member in dict.fromkeys(flat) if member.kind is not Kind.RAW] or flat[:1]
    members = _with_literals_joined(_with_tags_joined(_with_twins_joined(members), style), style)
    return members[0] if len(members) == 1 else _by_format(members)


def _precedence(member: Node, format: Format) -> int:
    """A member of higher rank leaves a format to any of lower rank: a float takes integers only
    if no other member does."""
    if member.kind is Kind.FLOAT and format is Format.INT:
        return 1
    if member.kind is Kind.DELEGATED and format in (Format.INT, Format.FLOAT):
        return 2
    return 1 if member.kind is Kind.CUSTOM and format is Format.NIL else 0


def _by_format(members: list[Node]) -> Node:
    members.sort(key=lambda member: member is plan.NIL)
    union = Node(Kind.UNION, " or ".join(member.name for member in members), tuple(members))
    for format in Format:
        takers = [member for member in members if format in member.by_format]
        takers.sort(key=lambda member: _precedence(member, format))
        if len(takers) > 1 and _precedence(takers[0], format) == _precedence(takers[1], format):
            raise DeclarationError(
                f"{takers[0].name} and {takers[1].name} are both a msgpack {format.name.lower()}, "
                "so a reader could not tell them apart"
            )
        if takers:
            union.by_format[format] = takers[0]
    if any(member.kind is Kind.CUSTOM for member in members) and members[1:] != [plan.NIL]:
        raise DeclarationError(f"{union.name}: a custom type can share a union only with None")
    return union


def _with_twins_joined(members: list[Node]) -> list[Node]:
    """A scalar that comes twice has the constraints of both, as in msgspec."""
    joined: dict[object, Node] = {}
    for member in members:
        is_scalar = member.kind in (Kind.INT, Kind.FLOAT, Kind.STR, Kind.BYTES, Kind.DELEGATED)
        key = (member.kind, member.cls) if is_scalar else member
        earlier = joined.setdefault(key, member)
        if earlier is not member and member.constraints is not None and member.base is not None:
            later = {k: v for k, v in asdict(member.constraints).items() if v is not None}
            both = replace(earlier.constraints or Constraints(), **later)
            joined[key] = refinements.constrained(member.base, both)
    return list(joined.values())


def _with_tags_joined(members: list[Node], style: Style) -> list[Node]:
    """Join the tagged classes of each layout, since their tags tell them apart."""
    structs = [m for m in members if m.declarations and m.declarations[0].maker is Maker.STRUCT]
    if style.as_msgspec and len({format for member in structs for format in member.by_format}) > 1:
        raise DeclarationError("a union's Structs must be all array_like, or none of them")
    for format in Format.ARRAY, Format.MAP:
        tagged = [each for each in members if each.kind is Kind.TAGGED and format in each.by_format]
        if len(tagged) > 1:
            name = " or ".join(member.name for member in tagged)
            declarations = tuple(each for member in tagged for each in member.declarations)
            joined = Node(Kind.TAGGED, name, declarations=declarations).accepting(format)
            _check_tags(joined)
            members = [joined, *(member for member in members if member not in tagged)]
    return members


def _check_tags(node: Node) -> None:
    structs = [each for each in node.declarations if each.maker is Maker.STRUCT]
    tag_fields = {each.cls.__struct_config__.tag_field for each in structs}  # type: ignore[attr-defined]
    if len(tag_fields) > 1 or len({each.tag_field for each in node.declarations}) > 1:
        raise DeclarationError(f"the classes of {node.name} differ in their tag_field")
    if len({type(each.wire_tag) for each in node.declarations}) > 1:
        raise DeclarationError(f"the tags of {node.name} mix integers and strings")
    holders: dict[object, type] = {}
    for each in node.declarations:
        holder = each.cls if each.is_family else holders.setdefault(each.wire_tag, each.cls)
        if holder is not each.cls:
            raise DeclarationError(
                f"{holder.__name__} and {each.cls.__name__} share the tag {each.wire_tag!r}"
            )


def _with_literals_joined(members: list[Node], style: Style) -> list[Node]:
    """Join the literals, and drop those of a type that the union takes whole."""
    literals = [member for member in members if member.kind is Kind.CHOICE and not member.enum]
    truths = [member for member in members if member.kind is Kind.BOOL]
    others = [member for member in members if member not in literals and member not in truths]
    whole = {{Kind.INT: int, Kind.STR: str}.get(member.kind) for member in others}
    values = [value for member in literals for value in member.choices]
    kept = list(dict.fromkeys(value for value in values if type(value) not in whole))
    if len(truths) > 1:
        onlies = {member.constraints.only if member.constraints else None for member in truths}
        joined = truths[0] if len(onlies) == 1 else plan.BOOL
        members = [joined, *(member for member in members if member not in truths)]
    if len(literals) > 1 or kept != values:
        members = [member for member in members if member not in literals]
        members = [literal_node(kept, style), *members] if kept else members
    return members
