"""Maps a payload's bytes to fields. It reads on where the decoder stops, and explains nothing."""

from collections.abc import Generator, Iterator
from dataclasses import MISSING, dataclass
from enum import Enum
from typing import Any, TypeAlias

from ts_wire.codec import backends, plan
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.faults import Key
from ts_wire.codec.formats import FIRST_BYTES, Format, Head, read_head
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.codec.plan import Field, Kind, Node, Struct
from ts_wire.errors import DecodeError

Step: TypeAlias = str | int | Key | None
_TENSOR_PARTS = ("dtype", "shape", "data")
# By format: the header's size without its length field, and the values in each item of a container.
_EXTENTS = dict.fromkeys(Format, (1, 0)) | {
    Format.ARRAY: (1, 1),
    Format.MAP: (1, 2),
    Format.EXT: (2, 0),
}


class Role(Enum):
    VALUE = "a whole value"
    STRUCT = "the header and tag of a struct, whose tag is the value"
    ARRAY = "the header of an array, whose length is the value"
    MAP = "the header of a map, whose length is the value"
    ABSENT = "a field that is not on the wire; the value is its default, or MISSING"
    SKIPPED = "items that are not listed, whose number is the value"
    UNREADABLE = "bytes that make no value"
    TRAILING = "bytes after the message"


@dataclass(slots=True)
class Span:
    """A run of bytes. The spans of a payload cover it in order, each byte once.

    Attributes:
        step: The field name, position or key. A map's key shares the span of its value.
        node: The plan that the value fits, or ANY.
        is_unknown: The struct does not declare this field.
    """

    role: Role
    depth: int
    step: Step
    start: int
    end: int
    value: Any = None
    node: Node = plan.ANY
    is_unknown: bool = False


_Walk: TypeAlias = Generator[Span, None, None]


def scan(
    node: Node, data: bytes, *, fault: int | None = None, most_items: int | None = None
) -> Iterator[Span]:
    """Yield the spans of a payload, however broken it is.

    Args:
        fault: The offset of the decoder's error. The value there gets a span of its own.
        most_items: How many items of a list or map to give spans to, beside the faulty one.
    """
    if backends.active.exceeds_memory(memoryview(data), 0, DEFAULT_LIMITS):
        # Its parts may each be within the limit, but reading them all is what the limit prevents.
        yield Span(Role.UNREADABLE, 0, None, 0, len(data))
        return
    scanner = _Scanner(memoryview(data), -1 if fault is None else fault, most_items)
    try:
        yield from scanner.walk(node, 0, None, 0)
    except _Lost:
        return
    if scanner.at < len(data):
        yield Span(Role.TRAILING, 0, None, scanner.at, len(data))


class _Lost(Exception):  # noqa: N818
    """Nothing says where the next value starts."""


class _Scanner:
    def __init__(self, data: memoryview, fault: int, most_items: int | None) -> None:
        self.at = 0
        self._data, self._fault, self._most_items = data, fault, most_items

    def walk(self, node: Node, depth: int, step: Step, start: int, unknown: bool = False) -> _Walk:
        """Yield the spans of the next value. Its first starts at `start`, before any key."""
        head, at = read_head(self._data, self.at), self.at
        span = Span(Role.UNREADABLE, depth, step, start, len(self._data), is_unknown=unknown)
        is_container = head is not None and head.format in (Format.ARRAY, Format.MAP)
        if head is None or head.format is Format.INVALID or depth >= DEFAULT_LIMITS.max_depth:
            yield span
            raise _Lost
        span.node = node.by_format.get(head.format) or plan.ANY.by_format[head.format]
        if not is_container or (depth and _may_be_one_span(span.node, head)):
            value, end = self._decode()
            holds_fault = is_container and at < self._fault < end
            if value is not MISSING and not holds_fault and not _holds_maps(value):
                span.role, span.value, span.end = Role.VALUE, value, end
                self.at = end
                yield span
                return
            self.at = at
        if is_container:
            span.end = self.at = head.body
            yield from self._walk_container(span, head)
            return
        self.at = head.body + head.length
        span.end = min(self.at, len(self._data))
        yield span
        if self.at > len(self._data):
            raise _Lost

    def _decode(self, node: Node = plan.ANY) -> tuple[Any, int]:
        try:
            return backends.active.decode(node, self._data, self.at, None, DEFAULT_LIMITS)
        except DecodeError:
            return MISSING, self.at

    def _walk_container(self, span: Span, head: Head) -> _Walk:
        node, count, depth = span.node, head.length, span.depth + 1
        struct = self._struct_at(node, count)
        if struct is not None:
            span.role, span.value, span.end = Role.STRUCT, struct.tag, self.at
            yield span
            yield from self._walk_struct(struct, count - struct.first_position, depth)
            return
        is_map = head.format is Format.MAP
        span.role, span.value = Role.MAP if is_map else Role.ARRAY, count
        yield span
        index = 0
        while index < count:
            # An unknown message's fields are all worth a line.
            most = self._most_items and self._most_items * (8 if depth == 1 or is_map else 1)
            if most is not None and index >= most:
                start, skipped = self.at, self._skip(count - index, 2 if is_map else 1)
                if skipped:
                    yield Span(Role.SKIPPED, depth, None, start, self.at, skipped)
                    index += skipped
                    if index == count:
                        return
            if is_map:
                start, key = self.at, (yield from self._key(depth))
                yield from self.walk(_item_node(node, 1), depth, Key(key), start)
            else:
                step = _TENSOR_PARTS[index] if node.kind is Kind.TENSOR and index < 3 else index
                yield from self.walk(_item_node(node, index), depth, step, self.at)
            index += 1

    def _struct_at(self, node: Node, count: int) -> Struct | None:
        if node.kind is Kind.STRUCT:
            return struct_of(node.declarations[0])
        if node.kind is not Kind.TAGGED or not count:
            return None
        key = node.declarations[0].tag_field
        if key is None:
            tag, end = self._decode(plan.INT if node.tag_format is Format.INT else plan.STR)
        else:
            tag, end = self._look_up(key, count), self.at
        variant = node.find_variant(tag) if type(tag) in (str, int) else None
        if variant is None and key is not None and tag is None:
            variant = node.only_class
        if variant is None:
            return None
        self.at = end
        return struct_of(variant)

    def _look_up(self, key: str, count: int) -> Any:
        """Return the value of a key in the map that has just been entered, or None."""
        start, value = self.at, None
        for _ in range(count):
            found, end = self._decode(plan.STR)
            if found == key:
                self.at = end
                value = self._decode()[0]
                break
            if not self._skip(1, 2):
                break
        self.at = start
        return value

    def _walk_struct(self, struct: Struct, count: int, depth: int) -> _Walk:
        absent = dict(enumerate(struct.fields))
        for index in range(count):
            start, position = self.at, index
            step: Step = index + struct.first_position
            if struct.layout == "map":
                key = yield from self._key(depth)
                position, step = struct.positions.get(key, len(struct.fields)), Key(key)
            if position < len(struct.fields):
                field = struct.fields[position]
                absent.pop(position, None)
                yield from self.walk(field.node, depth, field.name, start)
            elif step == Key(struct.declaration.tag_field or MISSING):
                yield from self.walk(plan.ANY, depth, struct.declaration.tag_field, start)
            else:
                yield from self.walk(plan.ANY, depth, step, start, unknown=True)
        for field in absent.values():
            yield Span(Role.ABSENT, depth, field.name, self.at, self.at, _default(field))

    def _key(self, depth: int) -> Generator[Span, None, Any]:
        key, end = self._decode(plan.ANY_KEY)
        if key is MISSING:
            yield Span(Role.UNREADABLE, depth, None, self.at, len(self._data))
            raise _Lost
        self.at = end
        return key

    def _skip(self, count: int, values_each: int) -> int:
        """Move past up to `count` items, stopping before one that is faulty. Return how many."""
        data, invalid = self._data, Format.INVALID
        for skipped in range(count):
            at, left = self.at, values_each
            while left:
                if at >= len(data):
                    return skipped
                format, width, length = FIRST_BYTES[data[at]]
                if format is invalid:
                    return skipped
                if width:
                    length = int.from_bytes(data[at + 1 : at + 1 + width], "big")
                header, values_per_item = _EXTENTS[format]
                at += header + width + (0 if values_per_item else length)
                left += values_per_item * length - 1
            if at > len(data) or self.at <= self._fault < at:
                return skipped
            self.at = at
        return count


def _may_be_one_span(node: Node, head: Head) -> bool:
    if node.declarations:
        return False
    return not head.length or (head.format is Format.ARRAY and not _names_fields(node))


def _holds_maps(value: object) -> bool:
    return isinstance(value, list) and any(type(item) is dict and item for item in value)


def _names_fields(node: Node) -> bool:
    return any(
        item.declarations or item.kind is Kind.TENSOR or _names_fields(item) for item in node.items
    )


def _item_node(node: Node, index: int) -> Node:
    if node.kind in (Kind.LIST, Kind.VAR_TUPLE, Kind.SET):
        return node.items[0]
    is_positional = node.kind in (Kind.TUPLE, Kind.DICT) and index < len(node.items)
    return node.items[index] if is_positional else plan.ANY


def _default(field: Field) -> Any:
    return field.default if field.default_factory is None else field.default_factory()
