"""A message as the page shows it: where it went, and its fields as short lines of text."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from ts_wire.capture.dialects.fields import fields_of
from ts_wire.capture.frontends.entry import Entry, tag_text
from ts_wire.codec.structs import default_of
from ts_wire.frames import Abort
from ts_wire.wire import Wire
from ts_wire.wording import clipped, printable, size_text, value_text

_WIDTH = 240
_MOST_LINES = 80
_EMPTY: tuple[object, ...] = (None, "", [], {})
_MOST_STRUCTS_OF_A_LIST = 3
# A field's indented name, its text, and whether it is folded away because it has its default.
_Line = tuple[str, str, bool]


def message_json(entry: Entry, rid: str | None) -> dict[str, Any]:
    """With `rid`, show only that request's row of a batch."""
    rids = entry.rids
    row = (rids.index(rid), len(rids)) if rid is not None and rid in rids and rids[1:] else None
    lines = list(islice(_message_lines(entry, row), 10 * _MOST_LINES))
    fields, defaults = (
        [(printable(name), text) for name, text, is_default in lines if is_default == wanted]
        for wanted in (False, True)
    )
    for each in fields, defaults:
        if len(each) > _MOST_LINES:
            each[_MOST_LINES:] = [("...", "ts-wire inspect --full shows the rest")]
    return {
        "tag": tag_text(entry.tag),
        "route": _route(entry),
        "fields": fields,
        "defaults": defaults,
    }


def _route(entry: Entry) -> str:
    engine = "the engine" if entry.engine is None else f"engine {entry.engine}"
    ways = {"frontend": [f"to {engine}"], "engine": [f"from {engine}"], None: []}
    parts = [*ways[entry.message.sender], size_text(sum(map(len, entry.message.frames)))]
    if entry.reply_to is not None:
        parts.append(f"answers #{entry.reply_to}")
    return ", ".join(parts)


def _message_lines(entry: Entry, row: tuple[int, int] | None) -> Iterator[_Line]:
    if entry.error is not None:
        yield "error", printable(clipped(str(entry.error), 2 * _WIDTH)), False
        for number, frame in enumerate(entry.message.frames):
            yield f"frame {number}", value_text(bytes(frame)), False
    elif isinstance(entry.value, Abort):
        yield "rids", value_text(entry.value.rids, _WIDTH), False
    elif isinstance(entry.value, Wire):
        yield from _struct_lines((), entry.value, row)


def _struct_lines(
    path: tuple[str, ...], struct: Wire, row: tuple[int, int] | None
) -> Iterator[_Line]:
    """`row` is a position and a count of rows: a list of that length is cut to that position.

    Most defaults are folded away. A message's own are shown unless they are empty, since a pause's
    mode, say, matters even then.
    """
    for field in fields_of(type(struct)):
        name, value = field.name, getattr(struct, field.attribute)
        if row is not None and isinstance(value, list) and len(value) == row[1]:
            yield from _value_lines(path, f"{name}[{row[0]}]", value[row[0]])
        elif not field.required and value == default_of(field) and (path or value in _EMPTY):
            yield ".".join([*path, name]), value_text(value, _WIDTH), True
        else:
            yield from _value_lines(path, name, value)
    unknown = struct.unknown_fields
    if unknown is not None and (unknown.trailing or unknown.named):
        yield from _value_lines(path, "(unknown)", unknown.trailing or unknown.named)


def _value_lines(path: tuple[str, ...], name: str, value: Any) -> Iterator[_Line]:
    indented = "  " * len(path) + name
    if isinstance(value, Wire):
        yield indented, "", False
        yield from _struct_lines((*path, name), value, None)
    elif isinstance(value, list) and value and isinstance(value[0], Wire):
        for position, item in enumerate(value[:_MOST_STRUCTS_OF_A_LIST]):
            yield from _value_lines(path, f"{name}[{position}]", item)
        if len(value) > _MOST_STRUCTS_OF_A_LIST:
            yield indented, f"... {len(value):,} items in all", False
    else:
        yield indented, value_text(value, _WIDTH), False
