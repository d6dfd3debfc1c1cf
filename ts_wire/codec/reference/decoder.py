"""Reads a value by walking its plan."""

from dataclasses import MISSING
from itertools import islice
from typing import Any

import msgpack

from ts_wire.codec import faults, hints, memory, plan, refinements, structs
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.collisions import UNWATCHED_KEYS, CollisionWatch, check_hashable, make_set
from ts_wire.codec.faults import Fault, Key
from ts_wire.codec.formats import FIRST_BYTES, TENSOR_EXT_CODE, Format, read_head, read_number
from ts_wire.codec.frame_table import FrameReader, make_tensor
from ts_wire.codec.limits import Limits
from ts_wire.codec.options import DecodeOptions
from ts_wire.codec.plan import Kind, Maker, Node, Struct
from ts_wire.codec.values import Ext, UnknownFields, as_token_array

_FEWEST_IN_BULK = 8
_WIDEST_NUMBER = 9
# By an item's kind, the types that it takes just as msgpack gives them.
_BULK_TYPES: dict[Kind, set[type]] = {
    Kind.INT: {int},
    Kind.FLOAT: {float},
    Kind.ANY: {type(None), bool, int, float, str, bytes},
}


def decode(
    node: Node,
    data: memoryview,
    start: int,
    frames: FrameReader | None,
    limits: Limits,
    token_arrays: bool = False,
    options: DecodeOptions | None = None,
) -> tuple[Any, int]:
    """Return the value that begins at `start`, and the offset after it."""
    reader = _Reader(node, data, start, frames, limits, token_arrays, options)
    try:
        if memory.exceeds_memory(data, start, limits):
            raise faults.too_much_memory(limits)
        return reader.read(node), reader.offset
    except Fault as found:
        fault = found
    except RecursionError:
        fault = faults.out_of_stack()
    if options is not None and options.only_checks:
        raise faults.found_by_check(fault, reader.path)
    error = faults.placed_in_input(fault, reader.path, data, reader.blame, options is not None)
    error.__context__ = fault.__cause__
    raise error from fault.__cause__


class _Reader:
    def __init__(
        self,
        node: Node,
        data: memoryview,
        start: int,
        frames: FrameReader | None,
        limits: Limits,
        token_arrays: bool,
        options: DecodeOptions | None,
    ) -> None:
        self.offset = start
        # Where a fault would be: a step for each open container, and the offset of the value.
        self.path: list[Any] = [node.name]
        self.blame = start
        self._data = data
        self._size = len(data) - start
        self._frames = frames
        self._limits = limits
        self._token_arrays = token_arrays
        self._options = options
        self._only_checks = options is not None and options.only_checks
        self._values = 0

    def read(self, node: Node) -> Any:
        start = self.offset
        member = node.by_format.get(self._next_format())
        if member is None:
            raise faults.unexpected(node, self._data, start)
        if member.base is not None and member.refine is not None:
            value = self.read(member.base)
            self.blame = start
            return member.refine(value, self._data[start : self.offset])
        match member.kind:
            case Kind.NIL | Kind.BOOL | Kind.INT | Kind.STR | Kind.BYTES:
                return self._read_scalar()
            case Kind.FLOAT:
                return float(self._read_scalar())
            case Kind.CHOICE:
                choice = refinements.choose(member, self._read_scalar())
                if choice is MISSING:
                    raise faults.unexpected(member, self._data, start)
                return choice
            case Kind.EXT:
                code, body = self._read_ext()
                if self._options is None:
                    return Ext(code, bytes(body))
                from ts_wire.codec.msgspec_bridge import read_ext

                return read_ext(self._options, code, body, self._data[start : self.offset])
            case Kind.RAW:
                return self._skip()
            case Kind.CUSTOM:
                value = self.read(member.items[0])
                self.blame = start
                return self._make_custom(member, value)
            case Kind.SET:
                items = self._read_sequence(member)
                self.blame = start
                return make_set(member.cls, items)
            case Kind.LIST | Kind.VAR_TUPLE | Kind.TUPLE:
                return self._read_sequence(member)
            case Kind.DICT:
                return self._read_dict(member)
            case Kind.TENSOR:
                return self._read_tensor()
            case _:
                return self._read_struct(member)

    def _next_format(self) -> Format:
        self.blame = self.offset
        if self.offset >= len(self._data):
            raise faults.cut_off(self._data, self.offset)
        return FIRST_BYTES[self._data[self.offset]][0]

    def _skip_scalar(self) -> int:
        """Move past a value that is no container, and return the offset of its body."""
        head = read_head(self._data, self.offset)
        if head is None or head.body + head.length > len(self._data):
            raise faults.cut_off(self._data, self.offset)
        self.offset = head.body + head.length
        return head.body

    def _skip(self) -> None:
        """Move past any value, and look at nothing but its headers."""
        pending = 1
        while pending:
            format, pending = self._next_format(), pending - 1
            head = read_head(self._data, self.offset)
            if format is Format.INVALID:
                raise faults.unexpected(plan.RAW, self._data, self.offset)
            if head is not None and format in (Format.ARRAY, Format.MAP):
                pending += head.length * (2 if format is Format.MAP else 1)
                self.offset = head.body
            else:
                self._skip_scalar()

    def _make_custom(self, node: Node, value: Any) -> Any:
        if self._options is None or self._only_checks:
            return None if self._only_checks else value
        if self._options.dec_hook is not None:
            try:
                value = self._options.dec_hook(node.cls, value)
            except Exception as error:
                raise faults.refusal("dec_hook", error, as_msgspec=True) from error
        if not isinstance(value, hints.class_of(node.cls)):
            raise faults.not_converted(node, value)
        return value

    def _read_scalar(self) -> Any:
        start, body = self.offset, self._skip_scalar()
        format = FIRST_BYTES[self._data[start]][0]
        if format is Format.BIN:
            return bytes(self._data[body : self.offset])
        if format is not Format.STR:
            return read_number(self._data, start)
        try:
            return str(self._data[body : self.offset], "utf-8")
        except UnicodeDecodeError as error:
            raise faults.invalid_utf8(error, body) from None

    def _read_ext(self) -> tuple[int, memoryview]:
        body = self._skip_scalar()
        code = int.from_bytes(self._data[body - 1 : body], "big", signed=True)
        return code, self._data[body : self.offset]

    def _open(self) -> int:
        """Enter an array or a map, and return its length."""
        head = read_head(self._data, self.offset)
        if head is None:
            raise faults.cut_off(self._data, self.offset)
        count = 2 * head.length if head.format is Format.MAP else head.length
        self._values += count
        # Each value takes a byte at least, so headers cannot announce more than the input holds.
        if count > len(self._data) - head.body or self._values > self._size:
            raise faults.cut_off(self._data, self.offset)
        if self._values > self._limits.max_values:
            raise faults.too_many_values(self._limits)
        if len(self.path) > self._limits.max_depth:
            raise faults.too_deep(self._limits)
        self.offset = head.body
        self.path.append(None)
        return head.length

    def _read_sequence(self, node: Node) -> Any:
        start, count = self.offset, self._open()
        is_fixed = node.kind is Kind.TUPLE
        if is_fixed and count != len(node.items):
            raise faults.unexpected(node, self._data, start)
        items = [] if is_fixed else self._read_in_bulk(node.items[0], count)
        for index in range(len(items), count):
            self.path[-1] = index
            items.append(self.read(node.items[index if is_fixed else 0]))
        self.path.pop()
        if count == 3 and self._frames is not None and node.items[0] is plan.ANY:
            self._frames.link_tensor(items)
        if node.holds_prompt and self._token_arrays:
            return as_token_array(items)
        return items if node.kind in (Kind.LIST, Kind.SET) else tuple(items)

    def _read_in_bulk(self, item: Node, count: int) -> list[Any]:
        """Read a list of short scalars in one call to msgpack. If that fails, read none."""
        if count < _FEWEST_IN_BULK or item.kind not in _BULK_TYPES or item.base is not None:
            return []
        window = self._data[self.offset : self.offset + count * _WIDEST_NUMBER]
        unpacker = msgpack.Unpacker(
            max_buffer_size=len(window), max_array_len=0, max_map_len=0, max_ext_len=0
        )
        unpacker.feed(window)
        try:
            items = list(islice(unpacker, count))
        except (ValueError, msgpack.UnpackException):
            return []
        if len(items) < count or not set(map(type, items)) <= _BULK_TYPES[item.kind]:
            return []
        self.offset += unpacker.tell()
        return items

    def _read_dict(self, node: Node) -> dict[Any, Any]:
        entries: dict[Any, Any] = {}
        count, watch = self._open(), None
        for _ in range(count):
            self.path[-1], start = None, self.offset
            key = self.read(node.items[0])
            watch = self._watch_key(watch, entries, key, start, count)
            self.path[-1] = Key(key)
            entries[key] = self.read(node.items[1])
        self.path.pop()
        return entries

    def _watch_key(
        self, watch: CollisionWatch | None, entries: dict[Any, Any], key: Any, at: int, count: int
    ) -> CollisionWatch | None:
        if watch is not None or type(key) is not str:
            self.blame = at
            check_hashable(key)
            if count > UNWATCHED_KEYS:
                watch = watch or CollisionWatch()
                watch.admit(entries, key)
        return watch

    def _read_tensor(self) -> Any:
        start = self.offset
        if self._open() != 3:
            raise faults.unexpected(plan.TENSOR, self._data, start)
        self.path[-1] = "dtype"
        dtype = self.read(plan.STR)
        self.path[-1] = "shape"
        shape = self.read(plan.SHAPE)
        self.path[-1] = "data"
        if self._next_format() is Format.EXT:
            code, data = self._read_ext()
            if code != TENSOR_EXT_CODE:
                raise faults.unexpected(plan.TENSOR_DATA, self._data, self.blame)
        else:
            data = self.read(plan.TENSOR_DATA)
        self.path.pop()
        self.blame = start
        return make_tensor(dtype, shape, data, self._frames)

    def _read_struct(self, node: Node) -> Any:
        start, count = self.offset, self._open()
        if node.kind is Kind.STRUCT:
            struct = struct_of(node.declarations[0])
        elif Format.MAP in node.by_format:
            struct = self._find_tag(node, count, start)
        elif count:
            struct = self._read_tag(node)
        else:
            raise faults.no_tag(node, self._data, None)
        if len(self.path) == 2:
            self.path[0] = struct.tag
        values: dict[int, Any] = {}
        if struct.layout == "map":
            unknown = self._read_named_fields(node, struct, count, values)
        else:
            unknown = self._read_positional_fields(struct, count, values)
        sent = [struct.fields[position].name for position in values]
        self.blame = self.offset
        for position, field in enumerate(struct.fields):
            if position not in values and (field.required or not self._only_checks):
                self.path[-1] = field.name
                values[position] = structs.default_of(field, struct.declaration.style.as_msgspec)
        self.path.pop()
        self.blame = start
        if self._only_checks:
            return None
        instance = structs.build(struct, [*(values[key] for key in sorted(values)), unknown])
        is_dict = struct.declaration.maker is Maker.TYPED_DICT
        return {name: instance[name] for name in sent} if is_dict else instance

    def _read_tag(self, node: Node) -> Struct:
        if self._next_format() is not node.tag_format:
            raise faults.no_tag(node, self._data, self.offset)
        tag = self._read_scalar()
        variant = node.find_variant(tag)
        if variant is None:
            raise faults.unknown_tag(node, tag)
        return struct_of(variant)

    def _find_tag(self, node: Node, count: int, start: int) -> Struct:
        """Look ahead for a map's tag. A lone class may do without it."""
        first, struct = self.offset, None
        for _ in range(count):
            if self._next_format() is not Format.STR:
                self._skip()
            elif self._read_name() == node.declarations[0].tag_field:
                struct = self._read_tag(node)
                break
            self._skip()
        self.offset, self.blame = first, start
        if struct is not None:
            return struct
        if node.only_class is None:
            raise faults.no_tag(node, self._data, None)
        return struct_of(node.only_class)

    def _read_name(self) -> str:
        """Read a key that must be a str. One that is no UTF-8 just names no field."""
        if self._next_format() is not Format.STR:
            raise faults.unexpected(plan.STR, self._data, self.offset)
        return str(self._data[self._skip_scalar() : self.offset], "utf-8", "surrogateescape")

    def _read_positional_fields(
        self, struct: Struct, count: int, values: dict[int, Any]
    ) -> UnknownFields | None:
        first = struct.first_position
        for position, field in enumerate(struct.fields[: count - first]):
            self.path[-1] = field.name
            values[position] = self.read(field.node)
        trailing = []
        for position in range(first + len(struct.fields), count):
            self.path[-1], self.blame = position, self.offset
            if struct.declaration.forbids_unknown:
                raise faults.too_many_fields(len(struct.fields), count - first)
            if struct.declaration.maker is Maker.WIRE:
                trailing.append(self.read(plan.ANY))
            else:
                self._skip()
        return UnknownFields(trailing=trailing) if trailing else None

    def _read_named_fields(
        self, node: Node, struct: Struct, count: int, values: dict[int, Any]
    ) -> UnknownFields | None:
        named: dict[Any, Any] = {}
        declaration, watch = struct.declaration, None
        keeps_unknown = declaration.maker is Maker.WIRE
        for _ in range(count):
            self.path[-1], start = None, self.offset
            key = self.read(plan.ANY_KEY) if keeps_unknown else self._read_name()
            position = struct.positions.get(key) if type(key) is str else None
            if position is not None:
                self.path[-1] = key
                values[position] = self.read(struct.fields[position].node)
            elif type(key) is str and key == declaration.tag_field:
                if (other := self._read_tag(node)) is not struct:
                    raise faults.second_tag(other.declaration.wire_tag)
            elif keeps_unknown:
                watch = self._watch_key(watch, named, key, start, count)
                self.path[-1] = Key(key)
                named[key] = self.read(plan.ANY)
            elif declaration.forbids_unknown:
                raise faults.unknown_field(key, struct.positions)
            else:
                self._skip()
        return UnknownFields(named=named) if named else None
