"""One message as a tree of named fields, alone or beside its bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import MISSING

from ts_wire.capture import Entry
from ts_wire.capture.dialects.decoding import PICKLE, Catalog
from ts_wire.capture.dialects.shapes import envelope_of, payload_frames
from ts_wire.capture.dialects.signals import Signal
from ts_wire.cli.terminal import FAINT, FAULT, NAME, REMARK, STRONG, Line
from ts_wire.codec import plan
from ts_wire.codec.faults import Key
from ts_wire.codec.scanner import Role, Span, scan
from ts_wire.codec.values import Ext
from ts_wire.errors import UnknownTagError
from ts_wire.text import counted
from ts_wire.wording import size_text, value_text

_ITEMS_LISTED = 8
_BYTES_A_ROW, _ROWS_A_SPAN = 12, 4


def message_lines(entry: Entry, catalog: Catalog, full: bool, with_hex: bool) -> Iterator[Line]:
    given = entry.message.frames
    if isinstance(entry.value, Signal):
        yield [(entry.tag, STRONG), (f" ({entry.value.SAYS})", FAINT)]
        return
    frames = payload_frames(given) or [b""]
    for frame, text in zip(given, _envelope(entry, catalog), strict=False):
        label: Line = [(text, FAINT)]
        yield from _beside(frame, 0, len(frame), label, full) if with_hex else [label]
    for span, label in _labelled_spans(entry, catalog, frames, full):
        if with_hex:
            yield from _beside(frames[0], span.start, span.end, label, full, _fault_in(span, entry))
        else:
            yield label
    for index, frame in enumerate(frames[1:], 1):
        label = [(f"frame {index}: ", NAME), (value_text(bytes(frame), None) if full else "", "")]
        if with_hex or not full:
            label = [label[0], (size_text(len(frame)), "")]
        yield from _beside(frame, 0, len(frame), label, full) if with_hex else [label]


def _envelope(entry: Entry, catalog: Catalog) -> list[str]:
    """Return a label for each frame before the payload."""
    _, has_delimiter, type_byte, topic, sequence = envelope_of(entry.message.frames)
    labels = ["empty delimiter"] if has_delimiter else []
    if type_byte is not None:
        name = (entry._dialect or catalog.fallback).TYPE_BYTES.get(type_byte, "unknown")
        labels.append(f"type byte {type_byte.hex()} ({name})")
    if topic is not None:
        labels.append(f"topic {value_text(topic.decode(errors='backslashreplace'))}")
    return labels if sequence is None else [*labels, f"sequence number {sequence}"]


def _labelled_spans(
    entry: Entry, catalog: Catalog, frames: Sequence[bytes], full: bool
) -> Iterator[tuple[Span, Line]]:
    payload = frames[0]
    whole = Span(Role.VALUE, 0, None, 0, len(payload))
    if entry.tag == PICKLE:
        yield whole, [(f"a pickle of protocol {payload[1]}, {size_text(len(payload))}", FAULT)]
        return
    if entry.tag == "EngineDead" and entry.error is None:
        yield whole, [("EngineDead", STRONG), (" (the exit sentinel)", FAINT)]
        return
    fault = None if entry.error is None else entry.error.offset
    node = catalog.choose(entry.message, entry._dialect)[1]
    is_marked = False
    for span in scan(node, payload, fault=fault, most_items=None if full else _ITEMS_LISTED):
        label = [("  " * span.depth, ""), *_step(span), *_content(span, frames, full)]
        if span.depth == 0 and span.role is not Role.TRAILING:
            label = _heading(entry, span, label)
        if span.is_unknown:
            label.append(("  (unknown to us)", REMARK))
        if not is_marked and _fault_in(span, entry) is not None:
            is_marked = True
            label.append((f"  <-- byte {fault}: {_reason(entry)}", FAULT))
        yield span, label


def _heading(entry: Entry, span: Span, label: list[tuple[str, str]]) -> list[tuple[str, str]]:
    size = size_text(sum(map(len, payload_frames(entry.message.frames))))
    if entry.tag == "Abort":
        label = [("Abort", STRONG), (" of the requests", "")]
    elif span.role is not Role.STRUCT and isinstance(entry.error, UnknownTagError):
        label = [("unknown message: ", STRONG), *label]
    said = entry._dialect.heading(entry.tag, entry.value) if entry._dialect and entry.value else ""
    return [*label, (f" ({size})", FAINT), (f": {said}" if said else "", "")]


def _fault_in(span: Span, entry: Entry) -> int | None:
    fault = None if entry.error is None else entry.error.offset
    if fault is None:
        return None
    if span.role is Role.ABSENT:
        return fault if span.value is MISSING and span.start == fault else None
    is_at_end = span.role is Role.UNREADABLE and span.end == fault
    return fault if span.start <= fault < span.end or is_at_end else None


def _reason(entry: Entry) -> str:
    assert entry.error is not None
    return str(entry.error).partition(": ")[2].replace(f" (byte {entry.error.offset})", "")


def _step(span: Span) -> Line:
    if span.step is None:
        return []
    if isinstance(span.step, Key):
        return [(f"{value_text(span.step.value)}: ", NAME)]
    name = span.step if isinstance(span.step, str) else f"[{span.step}]"
    return [(f"{name}: ", FAINT if span.role is Role.ABSENT else NAME)]


def _content(span: Span, frames: Sequence[bytes], full: bool) -> Line:
    size, width = counted(span.end - span.start, "byte"), None if full else 72
    match span.role:
        case Role.STRUCT:
            return [(span.value, STRONG)]
        case Role.ARRAY:
            return [(f"array of {counted(span.value, 'item')}", FAINT)]
        case Role.MAP:
            return [(f"map of {counted(span.value, 'entry', 'entries')}", FAINT)]
        case Role.SKIPPED:
            return [(f"... {span.value:,} more", FAINT)]
        case Role.ABSENT if span.value is MISSING:
            return [("(absent, and required)", FAULT)]
        case Role.ABSENT:
            return [(f"{value_text(span.value, width)}  (absent)", FAINT)]
        case Role.UNREADABLE:
            return [(f"({size} unreadable)" if span.end > span.start else "(cut off)", FAULT)]
        case Role.TRAILING:
            return [(f"({size} more)", FAULT)]
    if span.node is plan.TENSOR and (text := _tensor(span.value, frames, full)):
        return [(text, "")]
    is_choice = span.node.enum is not None
    value = span.node.choices.get(span.value, span.value) if is_choice else span.value
    text = value_text(value, width)
    if isinstance(value, str) and width is not None and len(value) > width:
        return [(text, ""), (f" ({len(value):,} characters)", FAINT)]
    return [(text, "")]


def _tensor(parts: object, frames: Sequence[bytes], full: bool) -> str:
    match parts:
        case [str(dtype), list(shape), Ext(data=data)]:
            place = f"{size_text(len(data))} inline" + (f": {data.hex()}" if full else "")
        case [str(dtype), list(shape), int(index)] if 0 < index < len(frames):
            place = f"{size_text(len(frames[index]))} in frame {index}"
        case _:
            return ""
    return f"tensor {value_text(dtype)[1:-1]} {value_text(shape, None if full else 72)}, {place}"


def _beside(
    data: bytes, start: int, end: int, label: Line, full: bool, fault: int | None = None
) -> Iterator[Line]:
    """Yield rows of an offset and bytes, the first with the label."""
    rows = range(start, max(end, start + 1), _BYTES_A_ROW)
    shown = rows if full or len(rows) <= _ROWS_A_SPAN else rows[: _ROWS_A_SPAN - 1]
    for at in shown:
        digits = data[at : min(at + _BYTES_A_ROW, end)].hex(" ")
        offset = f"{at if digits else '':>6}  "
        column = digits.ljust(3 * _BYTES_A_ROW + 1), "" if fault is None else FAULT
        yield [(offset, FAINT), column, *(label if at == start else [])]
    if len(shown) < len(rows):
        yield [(f"{'':8}... {counted(end - rows[len(shown)], 'more byte')}", FAINT)]
