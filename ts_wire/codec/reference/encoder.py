"""Writes a value by walking its plan."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgpack

from ts_wire.codec import faults, plan, stand_ins, structs
from ts_wire.codec.adapt import adapt
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.faults import Fault, Key
from ts_wire.codec.formats import TENSOR_EXT_CODE
from ts_wire.codec.frame_table import FrameWriter, keep_frame, tensor_data
from ts_wire.codec.limits import Limits
from ts_wire.codec.options import EncodeOptions
from ts_wire.codec.plan import Kind, Maker, Node, Struct
from ts_wire.codec.reference import decoder
from ts_wire.tensor.handle import TensorHandle

# Shorter values are covered by the size check at the end.
_LONG_VALUE = 256
_FIXEXT = {1: b"\xd4", 2: b"\xd5", 4: b"\xd6", 8: b"\xd7", 16: b"\xd8"}


def encode(
    node: Node,
    value: object,
    frames: FrameWriter | None,
    limits: Limits,
    options: EncodeOptions | None = None,
    into: tuple[bytearray, int] | None = None,
) -> bytes:
    """Return the payload for `value`. Without `frames`, tensors go inline.

    With `into`, a buffer and an offset, the payload goes there, as far as it was written.
    """
    writer, as_msgspec = _Writer(node, frames, limits, options), options is not None
    try:
        writer.write(node, value)
        if len(writer.output) > limits.max_bytes:
            raise faults.too_large(limits)
    except Fault as fault:
        raise faults.placed_in_value(fault, writer.path, as_msgspec) from fault.__cause__
    except RecursionError:
        raise faults.placed_in_value(faults.out_of_stack(), writer.path, as_msgspec) from None
    finally:
        if into is not None:
            stand_ins.copy_into(*into, writer.output)
    return bytes(writer.output) if into is None else b""


class _Writer:
    def __init__(
        self, node: Node, frames: FrameWriter | None, limits: Limits, options: EncodeOptions | None
    ) -> None:
        self.output = bytearray()
        # The root's name, then a step for each open container. A fault leaves it in place.
        self.path: list[Any] = [node.name]
        self._frames = frames
        self._limits = limits
        self._options = options
        self._values = 0
        self._packer = msgpack.Packer()

    def write(self, node: Node, value: Any) -> None:
        if self._options is None:
            self._write_plain(*adapt(node, value, self._limits))
            return
        start = len(self.output)
        member, plain = stand_ins.stand_in(value, self._options, self._limits)
        if member.declarations and isinstance(plain, (tuple, dict)):
            self.write(member, plain)
        else:
            self._write_plain(member, plain)
        if self._options.check and node is not plan.ANY:
            stand_ins.verify(decoder.decode, node, bytes(self.output[start:]), self._limits)

    def _write_plain(self, node: Node, value: Any) -> None:
        match node.kind:
            case Kind.RAW:
                self._check_room(len(value))
                self.output += value
            case Kind.NIL | Kind.BOOL | Kind.INT | Kind.FLOAT:
                self.output += self._packer.pack(value)
            case Kind.STR:
                self._write_str(value)
            case Kind.BYTES:
                self._check_room(len(value))
                self.output += self._packer.pack(value)
            case Kind.EXT:
                self._write_ext(value.code, value.data)
            case Kind.LIST | Kind.VAR_TUPLE | Kind.TUPLE | Kind.SET:
                self._write_sequence(node, value)
            case Kind.DICT:
                self._write_dict(node, value)
            case Kind.TENSOR:
                self._write_tensor(value)
            case Kind.FRAME:
                self.output += self._packer.pack(keep_frame(self._frames, value))
            case _:
                self._write_struct(struct_of(node.declarations[0]), value)

    @contextmanager
    def _container(self, count: int, is_map: bool = False) -> Iterator[None]:
        self._values += 2 * count if is_map else count
        if self._values > self._limits.max_values:
            raise faults.too_many_values(self._limits)
        if len(self.path) > self._limits.max_depth:
            raise faults.too_deep_to_encode(self._limits)
        packer = self._packer
        self.output += packer.pack_map_header(count) if is_map else packer.pack_array_header(count)
        self.path.append(None)
        yield
        self.path.pop()

    def _check_room(self, size: int) -> None:
        if size >= 1 << 32:
            raise faults.too_long_for_msgpack(size)
        if size >= _LONG_VALUE and len(self.output) + size > self._limits.max_bytes:
            raise faults.too_large(self._limits)

    def _write_str(self, text: str) -> None:
        try:
            self._check_room(len(text) if text.isascii() else len(text.encode()))
        except UnicodeEncodeError as error:
            raise faults.invalid_text(error) from None
        self.output += self._packer.pack(text)

    def _write_ext(self, code: int, data: bytes | memoryview) -> None:
        # By hand, since msgpack's ExtType refuses the negative codes.
        size = len(data)
        self._check_room(size)
        first, width = (0xC7, 1) if size < 1 << 8 else (0xC8, 2) if size < 1 << 16 else (0xC9, 4)
        self.output += _FIXEXT.get(size) or bytes([first]) + size.to_bytes(width, "big")
        self.output.append(code & 0xFF)
        self.output += data

    def _write_sequence(self, node: Node, items: Any) -> None:
        count = len(items)
        with self._container(count):
            if node.kind is not Kind.TUPLE and node.items[0] is plan.INT and self._ints(items):
                return
            for index in range(count):
                self.path[-1] = index
                self.write(node.items[index if node.kind is Kind.TUPLE else 0], items[index])
                self._check_unchanged(len(items) == count)

    def _ints(self, items: Any) -> bool:
        """Write token ids in one call to msgpack, if they are all valid."""
        items = list(items)
        if set(map(type, items)) != {int} or min(items) < -(1 << 63) or max(items) >= 1 << 64:
            return False
        self.output += self._packer.pack(items)[len(self._packer.pack_array_header(len(items))) :]
        return True

    def _write_dict(self, node: Node, entries: dict[Any, Any]) -> None:
        count = len(entries)
        with self._container(count, is_map=True):
            for key, value in list(entries.items()):
                self._write_entry(node, key, value)
                self._check_unchanged(len(entries) == count)

    def _write_entry(self, node: Node, key: Any, value: Any) -> None:
        self.path[-1] = Key(key)
        # msgspec takes a subclass of str as a key, though not as a value.
        is_text = self._options is not None and isinstance(key, str)
        self.write(node.items[0], str.__str__(key) if is_text else key)
        self.write(node.items[1], value)

    def _check_unchanged(self, unchanged: bool) -> None:
        if not unchanged:
            self.path[-1] = None
            raise faults.changed()

    def _write_tensor(self, tensor: TensorHandle) -> None:
        with self._container(3):
            self.write(plan.STR, tensor.dtype)
            self.write(plan.SHAPE, tensor.shape)
            data = tensor_data(self._frames, tensor)
            if isinstance(data, int):
                self.write(plan.INT, data)
            else:
                self._write_ext(TENSOR_EXT_CODE, data)

    def _write_struct(self, struct: Struct, instance: Any) -> None:
        if len(self.path) == 1:
            self.path[0] = struct.tag
        options, maker = self._options, struct.declaration.maker
        if maker is Maker.TYPED_DICT:
            entries = structs.typed_entries(struct, instance)
            with self._container(len(entries), is_map=True):
                for position, value in entries:
                    self._write_field(struct, position, value)
            return
        if maker is Maker.WIRE:
            self._options = None  # its own rules hold inside it
        *values, unknown = structs.field_values(struct, instance)
        extras = [] if unknown is None else structs.unknown_entries(struct, unknown, self._frames)
        if struct.layout == "map":
            self._write_named_fields(struct, values, extras)
        else:
            self._write_positional_fields(struct, values, extras)
        self._options = options

    def _write_field(self, struct: Struct, position: int, value: Any) -> None:
        field = struct.fields[position]
        self.path[-1] = field.name
        if struct.layout == "map":
            self.output += self._packer.pack(field.name)
        self.write(field.node, value)

    def _write_positional_fields(self, struct: Struct, values: list[Any], extras: Any) -> None:
        with self._container(struct.first_position + len(values) + len(extras)):
            if struct.layout == "tagged":
                self.output += self._packer.pack(struct.declaration.wire_tag)
            for position, value in enumerate(values):
                self._write_field(struct, position, value)
            for self.path[-1], value in extras:
                self.write(plan.ANY, value)

    def _write_named_fields(self, struct: Struct, values: list[Any], extras: Any) -> None:
        declaration, start = struct.declaration, len(self.output)
        count = len(extras) + (declaration.tag_field is not None)
        with self._container(structs.most_entries(struct) + len(extras), is_map=True):
            body = len(self.output)
            if declaration.tag_field is not None:
                self.output += self._packer.pack(declaration.tag_field)
                self.output += self._packer.pack(declaration.wire_tag)
            for position, value in enumerate(values):
                if not structs.is_left_out(declaration, struct.fields[position], value):
                    self._write_field(struct, position, value)
                    count += 1
            for key, value in extras:
                self._write_entry(plan.ANY_DICT, key, value)
        # The header keeps its width, and gets the count of what was written.
        if body == start + 1:
            self.output[start] = 0x80 | count
        else:
            self.output[start + 1 : body] = count.to_bytes(body - start - 1, "big")
