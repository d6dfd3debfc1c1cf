"""Reads a value by walking its plan."""

from dataclasses import MISSING
from itertools import islice
from typing import Any

import msgpack

from ts_wire.codec import faults, memory, plan, structs
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.collisions import UNWATCHED_KEYS, CollisionWatch
from ts_wire.codec.faults import Fault, Key
from ts_wire.codec.formats import FIRST_BYTES, TENSOR_EXT_CODE, Format, read_head, read_number
from ts_wire.codec.frame_table import FrameReader, make_tensor
from ts_wire.codec.limits import Limits
from ts_wire.codec.plan import Kind, Node, Struct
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
) -> tuple[Any, int]:
    """Return the value that begins at `start`, and the offset after it."""
    reader = _Reader(node, data, start, frames, limits, token_arrays)
    try:
        if memory.exceeds_memory(data, start, limits):
            raise faults.too_much_memory(limits)
        return reader.read(node), reader.offset
    except Fault as fault:
        raise faults.placed_in_input(fault, reader.path, data, reader.blame) from fault.__cause__
    except RecursionError:
        raise faults.placed_in_input(
            faults.out_of_stack(), reader.path, data, reader.blame
        ) from None


class _Reader:
    def __init__(
        self,
        node: Node,
        data: memoryview,
        start: int,
        frames: FrameReader | None,
        limits: Limits,
        token_arrays: bool,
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
        self._values = 0

    def read(self, node: Node) -> Any:
        start = self.offset
        member = node.by_format.get(self._next_format())
        if member is None:
            raise faults.unexpected(node, self._data, start)
        match member.kind:
            case Kind.NIL | Kind.BOOL | Kind.INT | Kind.STR | Kind.BYTES:
                return self._read_scalar()
            case Kind.FLOAT:
                return float(self._read_scalar())
            case Kind.CHOICE:
                choice = member.choices.get(self._read_scalar(), MISSING)
                if choice is MISSING:
                    raise faults.unexpected(member, self._data, start)
                return choice
            case Kind.EXT:
                code, body = self._read_ext()
                return Ext(code, bytes(body))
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
        return items if node.kind is Kind.LIST else tuple(items)

    def _read_in_bulk(self, item: Node, count: int) -> list[Any]:
        """Read a list of short scalars in one call to msgpack. If that fails, read none."""
        if count < _FEWEST_IN_BULK or item.kind not in _BULK_TYPES:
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
            if count > UNWATCHED_KEYS:
                watch = self._watch_key(watch, entries, key, start)
            self.path[-1] = Key(key)
            entries[key] = self.read(node.items[1])
        self.path.pop()
        return entries

    def _watch_key(
        self, watch: CollisionWatch | None, entries: dict[Any, Any], key: Any, start: int
    ) -> CollisionWatch | None:
        if watch is not None or type(key) is not str:
            watch, self.blame = watch or CollisionWatch(), start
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
        if node.kind is Kind.TAGGED:
            struct = self._read_tag(node, count)
        else:
            struct = struct_of(node.declarations[0])
        if len(self.path) == 2:
            self.path[0] = struct.tag
        values: list[Any] = [MISSING] * len(struct.fields)
        if struct.layout == "map":
            unknown = self._read_named_fields(struct, count, values)
        else:
            unknown = self._read_positional_fields(struct, count, values)
        self.blame = self.offset
        for position, field in enumerate(struct.fields):
            if values[position] is MISSING:
                self.path[-1] = field.name
                values[position] = structs.default_of(field)
        self.path.pop()
        self.blame = start
        return structs.build(struct, [*values, unknown])

    def _read_tag(self, node: Node, count: int) -> Struct:
        if count == 0:
            raise faults.no_tag(self._data, None)
        if self._next_format() is not Format.STR:
            raise faults.no_tag(self._data, self.offset)
        tag = self._read_scalar()
        variant = node.find_variant(tag)
        if variant is None:
            raise faults.unknown_tag(node, tag)
        return struct_of(variant)

    def _read_positional_fields(
        self, struct: Struct, count: int, values: list[Any]
    ) -> UnknownFields | None:
        first = struct.first_position
        for position, field in enumerate(struct.fields[: count - first]):
            self.path[-1] = field.name
            values[position] = self.read(field.node)
        trailing = []
        for position in range(first + len(struct.fields), count):
            self.path[-1] = position
            trailing.append(self.read(plan.ANY))
        return UnknownFields(trailing=trailing) if trailing else None

    def _read_named_fields(
        self, struct: Struct, count: int, values: list[Any]
    ) -> UnknownFields | None:
        named: dict[Any, Any] = {}
        watch = None
        for _ in range(count):
            self.path[-1], start = None, self.offset
            key = self.read(plan.ANY_KEY)
            position = struct.positions.get(key)
            if position is None:
                if count > UNWATCHED_KEYS:
                    watch = self._watch_key(watch, named, key, start)
                self.path[-1] = Key(key)
                named[key] = self.read(plan.ANY)
            else:
                self.path[-1] = key
                values[position] = self.read(struct.fields[position].node)
        return UnknownFields(named=named) if named else None
