"""Whether a reader of one type takes all that a writer of another may send."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ts_wire.schema.model import ANY, SEQUENCES, Choice, Description, Type, number_range

_ALSO_READ_AS = {"int": "float"}


@dataclass(frozen=True, slots=True)
class Side:
    """One end of a link.

    Attributes:
        partners: For each of its structs, the other end's name for it.
        is_vague: Its `any` stands for a type that is not known, so it is given the benefit.
    """

    schema: Description
    partners: Mapping[str, str]
    is_vague: bool = False

    def choices(self, type_: Type) -> tuple[Choice, ...]:
        is_enum = type_.kind == "enum"
        return tuple(self.schema.enums[type_.name].values()) if is_enum else type_.values


def takes(reader: Side, expected: Type, writer: Side, sent: Type) -> bool:
    if expected == ANY or (sent == ANY and writer.is_vague):
        return True
    by_kind = {member.kind: member for member in expected.members}
    structs = {member.name for member in expected.members if member.kind == "struct"}
    choices = {value for member in expected.members for value in reader.choices(member)}
    containers = {member: None for member in expected.members if _is_container(member)}
    # msgspec allows a union one array and one map. Beyond that, only an equal member counts.
    first = {member.kind == "dict": member for member in reversed(containers)}

    def takes_member(member: Type) -> bool:
        if member.kind == "struct":
            return writer.partners.get(member.name) in structs
        if member.kind in ("literal", "enum"):
            values = writer.choices(member)
            return all(each in choices or takes_member(_just(each)) for each in values)
        if not _is_container(member):
            rival = by_kind.get(member.kind) or by_kind.get(_ALSO_READ_AS.get(member.kind, ""))
            return rival is not None and _is_within(member, rival)
        rival = member if member in containers else first.get(member.kind == "dict")
        if rival is None or not _is_within(member, rival):
            return False
        pairs = item_pairs(rival, member)
        return pairs is not None and all(takes(reader, a, writer, b) for a, b in pairs)

    return all(map(takes_member, sent.members))


def item_pairs(expected: Type, sent: Type) -> list[tuple[Type, Type]] | None:
    """Pair the items of two containers, or return None if one's shape does not fit the other."""
    if expected.kind in SEQUENCES and sent.kind != "dict":
        return [(expected.items[0], item) for item in sent.items]
    if expected.kind == sent.kind and len(expected.items) == len(sent.items):
        return list(zip(expected.items, sent.items, strict=True))
    return None


def _is_container(type_: Type) -> bool:
    return type_.kind in (*SEQUENCES, "tuple", "dict")


def _just(value: Choice) -> Type:
    """Return a type whose constraints say all that they can about one value."""
    if isinstance(value, str):
        return Type("str").constrained({"min_length": len(value), "max_length": len(value)})
    return Type("int").constrained({"ge": value, "le": value, "multiple_of": abs(value) or None})


def _is_within(sent: Type, expected: Type) -> bool:
    """Return whether the constraints of `sent` imply those of `expected`.

    No pattern is run, so only the same pattern implies one.
    """
    ours, theirs = dict[str, Any](sent.constraints), dict[str, Any](expected.constraints)
    if sent.kind == "tuple":
        ours = dict.fromkeys(("min_length", "max_length"), len(sent.items))
    (low, high), (lowest, highest) = _range(sent.kind, ours), _range(sent.kind, theirs)
    step = ours.get("multiple_of", 1 if sent.kind == "int" else math.nan)
    return (
        lowest <= low
        and high <= highest
        and ("multiple_of" not in theirs or step % theirs["multiple_of"] == 0)
        and theirs.get("pattern") in (None, ours.get("pattern"))
    )


def _range(kind: str, bounds: Mapping[str, Any]) -> tuple[float, float]:
    """Return the least and the greatest number, or length, that the bounds allow."""
    if kind not in ("int", "float"):
        return bounds.get("min_length", 0), bounds.get("max_length", math.inf)
    return number_range(bounds, is_whole=kind == "int")
