"""Compares two descriptions, as writer and reader in each direction."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ts_wire.schema import defaults
from ts_wire.schema.comparison.findings import Finding
from ts_wire.schema.comparison.pairing import pair_structs
from ts_wire.schema.comparison.type_match import Side, takes
from ts_wire.schema.file import shipped
from ts_wire.schema.model import UNSET, Description, FieldSpec, StructSpec

# A rule, a field and a consequence.
_Difference = tuple[str, str | None, str]


def compare(base: Description, other: Description) -> list[Finding]:
    """Return how `other` differs from `base`, breaking findings first."""
    if base.name == other.name:
        base = replace(base, name=f"{base.name} (base)")
        other = replace(other, name=f"{other.name} (other)")
    pairs = pair_structs(base, other)
    ours, theirs = Side(base, pairs), Side(other, {b: a for a, b in pairs.items()})
    findings = [
        Finding(rule, name, field, consequence)
        for name, struct in base.messages.items()
        if name in pairs
        for rule, field, consequence in _Pair(ours, struct, theirs, other.messages[pairs[name]])
    ]
    for side, lacking in (ours, other), (theirs, base):
        only = f"only {side.schema.name} has it"
        unread = f"{only}, so {lacking.name} cannot read it"
        base_class = f"{only}, as the base of other structs; that matters only if it is sent itself"
        findings += [
            Finding(
                "message-on-one-side",
                name,
                None,
                base_class if name in side.schema.unions else unread,
            )
            for name in side.schema.messages
            if name not in side.partners
        ]
    return sorted(findings, key=lambda finding: not finding.breaking)


def spelled_layout(struct: StructSpec) -> str:
    if struct.tag is None:
        return "a map" if struct.layout == "map" else "an array with no tag"
    if struct.layout == "map":
        return f"a map whose key {struct.tag_field!r} holds the tag {struct.tag!r}"
    return "a tagged array" if struct.tag == struct.name else f"an array tagged {struct.tag!r}"


class _End:
    """One side's version of a struct."""

    def __init__(self, side: Side, struct: StructSpec) -> None:
        self.side = side
        self.name = side.schema.name
        self.struct = struct
        self.fields = dict(enumerate(struct.fields, struct.first_position))
        self.positions = {field.name: at for at, field in reversed(self.fields.items())}


class _Pair:
    """The differences between two versions of one struct."""

    def __init__(self, base: Side, ours: StructSpec, other: Side, theirs: StructSpec) -> None:
        self._base, self._other = _End(base, ours), _End(other, theirs)
        self._is_positional = ours.layout != "map"

    def __iter__(self) -> Iterator[_Difference]:
        base, other = self._base, self._other
        ours, theirs = base.struct, other.struct
        if (ours.layout, ours.tag, ours.tag_field) != (theirs.layout, theirs.tag, theirs.tag_field):
            layouts = self._each(spelled_layout(ours), spelled_layout(theirs))
            yield "layout-changed", None, f"it is {layouts}, so neither reads the other's"
            return
        if ours.reply and theirs.reply and base.side.partners.get(ours.reply) != theirs.reply:
            replies = self._each(ours.reply, theirs.reply)
            yield "reply-changed", None, f"its reply is {replies}, so a caller waits in vain"
        yield from self._unmatched(base, other)
        yield from self._unmatched(other, base)
        for position, field in base.fields.items():
            if field.name in other.positions:
                yield from self._common(field, position, other.positions[field.name])

    def _each(self, ours: object, theirs: object) -> str:
        return f"{ours} in {self._base.name} and {theirs} in {self._other.name}"

    def _unmatched(self, owner: _End, peer: _End) -> Iterator[_Difference]:
        """Report the fields that `owner` has and `peer` lacks."""
        is_base, released = owner is self._base, _released_fields(owner)
        for position, field in owner.fields.items():
            if field.name in peer.positions and owner.positions[field.name] == position:
                continue
            only = f"only {owner.name} has it"
            rival = peer.fields.get(position) if self._is_positional else None
            if rival is not None and rival.name not in owner.positions:
                if is_base:
                    consequence = (
                        f"position {position} is {self._each(field.name, rival.name)}, so each "
                        "side takes one for the other; that is harmless only if it is a renaming"
                    )
                    yield "field-replaced", field.name, consequence
            elif rival is not None:
                consequence = (
                    f"{only}, at position {position}, where {peer.name} reads {rival.name}"
                )
                yield "field-removed" if is_base else "field-inserted", field.name, consequence
            elif field.required:
                consequence = f"{only} and requires it, so it refuses what {peer.name} sends"
                rule = "field-removed" if is_base else "required-field-appended"
                yield rule, field.name, consequence
            elif peer.struct.refuses_unknown:
                consequence = f"{only}, and {peer.name} refuses a message with unknown fields"
                yield "appended-field-refused", field.name, consequence
            elif field.name in released:
                consequence = f"{peer.name} has lost this released field, and drops its value"
                yield "field-removed", field.name, consequence
            else:
                default = field.computed_default or defaults.spelled(field)
                consequence = f"{peer.name} ignores it; without it, {owner.name} uses {default}"
                yield "appended-field-ignored", field.name, consequence

    def _common(self, ours: FieldSpec, position: int, their_position: int) -> Iterator[_Difference]:
        theirs = self._other.fields[their_position]
        if self._is_positional and position != their_position:
            yield "field-moved", ours.name, self._moved(position, their_position)
        yield from self._types(ours, theirs)
        yield from self._enums(ours, theirs)
        if not _same_default(ours, theirs):
            given = self._each(defaults.spelled(ours), defaults.spelled(theirs))
            writers = (self._base, ours, theirs), (self._other, theirs, ours)
            omitting = [end.name for end, *fields in writers if _is_misread(end.struct, *fields)]
            if omitting:
                consequence = f"its default is {given}, and {omitting[0]} leaves it out of messages"
                yield "omitted-field-misread", ours.name, consequence
            else:
                consequence = f"it is {given}, which matters when it is left out"
                yield "default-changed", ours.name, consequence

    def _moved(self, position: int, their_position: int) -> str:
        outcomes = [
            f"{end.name} reads it as {end.fields[at].name}"
            if at in end.fields
            else f"{end.name} drops it"
            for end, at in ((self._other, position), (self._base, their_position))
        ]
        return f"its position is {self._each(position, their_position)}: {', and '.join(outcomes)}"

    def _types(self, ours: FieldSpec, theirs: FieldSpec) -> Iterator[_Difference]:
        base = replace(self._base.side, is_vague=bool(ours.unresolved))
        other = replace(self._other.side, is_vague=bool(theirs.unresolved))
        base_takes = takes(base, ours.type, other, theirs.type)
        other_takes = takes(other, theirs.type, base, ours.type)
        if not (base_takes and other_takes):
            reader, writer = (other, base) if base_takes else (base, other)
            outcome = "each side refuses values that the other may send"
            if base_takes or other_takes:
                outcome = f"{reader.schema.name} refuses values that {writer.schema.name} may send"
            consequence = f"it is {self._each(ours.type, theirs.type)}, so {outcome}"
            yield "field-retyped", ours.name, consequence
        elif ours.unresolved != theirs.unresolved:
            names = ", ".join(dict.fromkeys(ours.unresolved + theirs.unresolved))
            consequence = f"{names} could not be resolved, so the type is not fully checked"
            yield "type-unresolved", ours.name, consequence

    def _enums(self, ours: FieldSpec, theirs: FieldSpec) -> Iterator[_Difference]:
        our_enums, their_enums = (
            [end.side.schema.enums[part.name] for part in field.type.parts() if part.kind == "enum"]
            for end, field in ((self._base, ours), (self._other, theirs))
        )
        changes = [
            f"{member} is {self._each(repr(value), repr(their_enum[member]))}"
            for our_enum, their_enum in zip(our_enums, their_enums, strict=False)
            for member, value in our_enum.items()
            if their_enum.get(member, value) != value
        ]
        if changes:
            consequence = f"{'; '.join(changes[:4])}, so one side misreads or refuses the other's"
            yield "enum-value-changed", ours.name, consequence


def _released_fields(end: _End) -> set[str]:
    """Return the fields that a struct has had since the first release, if it stems from there.

    A last field that one side lacks was either appended or removed, and only history can tell.
    """
    first = shipped.first_release().find(end.struct.name)
    names = [] if first is None else [field.name for field in first.fields]
    if end.struct.layout == "map":
        return set(names) if all(name in end.positions for name in names) else set()
    starts_alike = [field.name for field in end.struct.fields[: len(names)]] == names
    return set(names) if starts_alike else set()


def _is_misread(struct: StructSpec, written: FieldSpec, read: FieldSpec) -> bool:
    """Return whether a writer leaves a field out, though the reader has another default or none."""
    if written.computed_default == UNSET:
        return read.required
    are_known = written.computed_default is None and read.computed_default is None
    return struct.omits_defaults and not written.required and (read.required or are_known)


def _same_default(ours: FieldSpec, theirs: FieldSpec) -> bool:
    if (ours.required, ours.computed_default) != (theirs.required, theirs.computed_default):
        return False
    return bool(_strict(ours.default) == _strict(theirs.default))


def _strict(data: Any) -> Any:
    """Python's `True == 1` does not hold on the wire, though `1 == 1.0` does for a default."""
    if isinstance(data, list):
        return list(map(_strict, data))
    if isinstance(data, dict):
        return {key: _strict(item) for key, item in data.items()}
    return isinstance(data, bool), data
