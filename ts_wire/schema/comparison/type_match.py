"""Whether a reader of one type takes all that a writer of another may send."""

from collections.abc import Mapping
from dataclasses import dataclass

from ts_wire.schema.model import ANY, SEQUENCES, Choice, Description, Type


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
    kinds = {member.kind for member in expected.members}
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
            return all(
                each in choices or _takes_kind(type(each).__name__, kinds) for each in values
            )
        if not _is_container(member):
            return _takes_kind(member.kind, kinds)
        rival = member if member in containers else first.get(member.kind == "dict")
        pairs = None if rival is None else item_pairs(rival, member)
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


def _takes_kind(kind: str, kinds: set[str]) -> bool:
    return kind in kinds or (kind == "int" and "float" in kinds)
