"""A description for people: as `ts-wire schema show` prints it, and as a Markdown reference."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence

from ts_wire.schema import defaults
from ts_wire.schema.comparison.structs import spelled_layout
from ts_wire.schema.describe import CURRENT_NAME
from ts_wire.schema.file import shipped
from ts_wire.schema.model import Description, StructSpec

_DIRECTIONS = {"to_engine": "frontend to engine", "from_engine": "engine to frontend"}
_WIDTH = 100
# What the rest of a description says about a struct, by its name and the kind of fact.
_Mentions = defaultdict[tuple[str, str], list[str]]


def overview(schema: Description) -> str:
    rows = [("message", "layout", "fields", "direction", "reply")]
    rows += [
        (name, each.layout, str(len(each.fields)), _direction(each), each.reply or "")
        for name, each in schema.messages.items()
    ]
    return "\n".join(_aligned(rows)) + "\n"


def details(schema: Description, struct: StructSpec) -> str:
    lines, facts = [struct.name], _facts(struct, _mentions(schema))
    for paragraph in filter(None, struct.doc.split("\n\n")):
        lines += textwrap.wrap(paragraph, _WIDTH)
    lines += ["", *_aligned([(f"{key}:", text) for key, text in facts]), ""]
    rows = [("position" if struct.layout != "map" else "order", "field", "type", "default")]
    lines += _aligned([*rows, *_rows(struct)])
    notes = [f"{field.name}: {field.doc}" for field in struct.fields if field.doc]
    notes += [
        f"{field.name}: could not resolve {', '.join(field.unresolved)}"
        for field in struct.fields
        if field.unresolved
    ]
    notes += [f"{name}: {_members(schema, name)}" for name in _referred_to(struct, "enum")]
    lines += [""] if notes else []
    lines += [
        line for note in notes for line in textwrap.wrap(note, _WIDTH, subsequent_indent="  ")
    ]
    return "\n".join(lines) + "\n"


def markdown(schema: Description) -> str:
    blocks = [
        "# Messages",
        f"Every struct of {_code(schema.name)}, with its fields in wire order. A position is an "
        "index into the\nstruct's array, where a tag is at 0. A map is read in any order.",
        "This page is the output of `ts-wire schema export --format markdown`.",
        _table(
            ("Message", "Layout", "Direction", "Reply"),
            [
                (
                    _link(name),
                    each.layout,
                    _direction(each),
                    _link(each.reply) if each.reply else "",
                )
                for name, each in schema.messages.items()
            ],
        ),
    ]
    mentions = _mentions(schema)
    for struct in schema.messages.values():
        blocks += _section(schema, struct, mentions)
    if schema.enums:
        rows = [(_code(name), _code(_members(schema, name))) for name in schema.enums]
        blocks += ["## Enums", _table(("Enum", "Values on the wire"), rows)]
    return "\n\n".join(blocks) + "\n"


def _section(schema: Description, struct: StructSpec, mentions: _Mentions) -> list[str]:
    facts = [f"- {key.capitalize()}: {_escaped(text)}" for key, text in _facts(struct, mentions)]
    notes = {field.name: _escaped(field.doc) for field in struct.fields}
    if schema.name == CURRENT_NAME:
        released = shipped.first_release().find(struct.name)
        if released is None:
            facts.append(f"- Not in {shipped.first_release().name}")
        else:
            for name in notes.keys() - {field.name for field in released.fields}:
                notes[name] = f"{notes[name]} Not in {shipped.first_release().name}.".strip()
    rows = [
        (position, _code(name), _code(type_), default and _code(default), notes.get(name, ""))
        for position, name, type_, default in _rows(struct)
    ]
    heading = (
        "Order" if struct.layout == "map" else "Position",
        "Field",
        "Type",
        "Default",
        "Note",
    )
    doc = [_escaped(paragraph) for paragraph in struct.doc.split("\n\n") if paragraph]
    return [f"## {_code(struct.name)}", *doc, "\n".join(facts), _table(heading, rows)]


def _direction(struct: StructSpec) -> str:
    return _DIRECTIONS.get(struct.direction or "", "")


def _mentions(schema: Description) -> _Mentions:
    mentions: _Mentions = defaultdict(list)
    for name, request_type in schema.request_types.items():
        for member in request_type.payload.members:
            text = f"{request_type.byte:02x} ({name}) on the gateway link"
            mentions[member.name, "type byte"].append(text)
    for struct in schema.messages.values():
        if struct.reply:
            mentions[struct.name, "reply"].append(struct.reply)
            mentions[struct.reply, "answers"].append(struct.name)
        for name in _referred_to(struct, "struct"):
            mentions[name, "part of"].append(struct.name)
    return mentions


def _referred_to(struct: StructSpec, kind: str) -> list[str]:
    parts = (part for field in struct.fields for part in field.type.parts())
    return list(dict.fromkeys(part.name for part in parts if part.kind == kind))


def _facts(struct: StructSpec, mentions: _Mentions) -> list[tuple[str, str]]:
    strictness = ", refusing unknown fields" if struct.refuses_unknown else ""
    omission = ", leaving defaults out" if struct.omits_defaults else ""
    facts = {
        "layout": spelled_layout(struct) + strictness + omission,
        "direction": _direction(struct),
    }
    for key in "type byte", "reply", "answers", "part of":
        facts[key] = ", ".join(mentions[struct.name, key])
    return [(key, text) for key, text in facts.items() if text]


def _rows(struct: StructSpec) -> list[tuple[str, str, str, str]]:
    tag = [("0", "(tag)", repr(struct.tag), "")] if struct.layout == "tagged" else []
    return tag + [
        (str(position), field.name, str(field.type), defaults.spelled(field))
        for position, field in enumerate(struct.fields, struct.first_position)
    ]


def _members(schema: Description, enum: str) -> str:
    return ", ".join(f"{name} = {value!r}" for name, value in schema.enums[enum].items())


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    # One long cell does not push a whole column aside.
    widths = [min(max(map(len, column)), 60) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    cells = ([cell.replace("|", "\\|").replace("\n", " ") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _code(text: str) -> str:
    return f"`{text.replace('`', chr(39))}`"


def _link(name: str) -> str:
    return f"[{_code(name)}](#{re.sub(r'[^a-z0-9_-]', '', name.lower())})"


def _escaped(prose: str) -> str:
    """Keep code spans, but let no text from a file become a link or markup."""
    return re.sub(r"(`\w[\w .]*`)|[<>\[\]&`\\]", lambda match: match[1] or f"\\{match[0]}", prose)
