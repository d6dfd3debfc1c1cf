"""The other ways to write a message that a reader must accept."""

import contextlib
import math
import struct as binary
from typing import Any

from ts_wire.codec import plan, reference, structs
from ts_wire.codec.adapt import adapt
from ts_wire.codec.annotations import complete, node_of, struct_of
from ts_wire.codec.faults import Fault
from ts_wire.codec.formats import TENSOR_EXT_CODE, Format
from ts_wire.codec.frame_table import FrameWriter
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.codec.plan import Field, Kind, Node, Struct
from ts_wire.tensor.handle import TensorHandle
from ts_wire.testing.generation.choices import Choices, rarely
from ts_wire.testing.generation.values import DEEPEST, Values
from ts_wire.testing.generation.writing import EncHook, as_msgspec, is_wire

# For each format: the first byte of its one-byte header and the lengths that fit there, and then
# the first bytes of its longer headers with the widths of their length fields.
_HEADERS = {
    Format.STR: (0xA0, 32, ((0xD9, 1), (0xDA, 2), (0xDB, 4))),
    Format.BIN: (0, 0, ((0xC4, 1), (0xC5, 2), (0xC6, 4))),
    Format.EXT: (0, 0, ((0xC7, 1), (0xC8, 2), (0xC9, 4))),
    Format.ARRAY: (0x90, 16, ((0xDC, 2), (0xDD, 4))),
    Format.MAP: (0x80, 16, ((0xDE, 2), (0xDF, 4))),
}
# The items of a longer list are written canonically, since each choice costs the shrinker time.
_MOST_VARIED_ITEMS = 20
_UNTYPED = (Kind.ANY, Kind.CUSTOM)
_PLAIN = (type(None), bool, int, float, str, bytes, list, tuple, dict)


def vary(choices: Choices, message: Any, enc_hook: EncHook = None) -> list[bytes]:
    """Return frames that decode to a message equal to `message`."""
    node = complete(node_of(type(message), plan.MSGSPEC))
    if not is_wire(message):
        as_msgspec(message, enc_hook)  # raises what is wrong with it
        return [_MsgspecVarier(choices, enc_hook).write(node, message)]
    canonical = FrameWriter()
    reference.encode(node, message, canonical, DEFAULT_LIMITS)
    frames = FrameWriter(canonical.kept)
    payload = _Varier(choices, frames).write(node, message)
    return [payload, *map(bytes, frames.frames())]


class _Varier:
    def __init__(self, choices: Choices, frames: FrameWriter | None) -> None:
        self._choices = choices
        self._frames = frames

    def as_usual(self, declared: Node, given: Any) -> bytes:
        return reference.encode(declared, given, self._frames, DEFAULT_LIMITS)

    def write(self, declared: Node, given: Any) -> bytes:
        node, value = adapt(declared, given, DEFAULT_LIMITS)
        match node.kind:
            case Kind.INT:
                return self._choices.pick(_int_forms(value))
            case Kind.FLOAT:
                takes_ints = declared.by_format.get(Format.INT) is plan.FLOAT
                return self._choices.pick(_float_forms(value, takes_ints))
            case Kind.STR:
                return self._header(Format.STR, len(value.encode())) + bytes(value.encode())
            case Kind.BYTES:
                return self._header(Format.BIN, len(value)) + bytes(value)
            case Kind.EXT:
                return self._ext(value.code, value.data)
            case Kind.LIST | Kind.VAR_TUPLE | Kind.TUPLE | Kind.SET if (
                len(value) <= _MOST_VARIED_ITEMS
            ):
                nodes = node.items if node.kind is Kind.TUPLE else node.items * len(value)
                return self._container(Format.ARRAY, list(map(self.write, nodes, value)))
            case Kind.DICT:
                entries = [b"".join(map(self.write, node.items, each)) for each in value.items()]
                return self._container(Format.MAP, entries)
            case Kind.TENSOR:
                return self._tensor(value)
            case Kind.STRUCT | Kind.TAGGED:
                return self._struct(struct_of(node.declarations[0]), value)
            case _:
                return self.as_usual(declared, given)

    def _header(self, format: Format, length: int) -> bytes:
        first, room, wider = _HEADERS[format]
        forms = [bytes([first + length])] if length < room else []
        forms += [
            bytes([first]) + length.to_bytes(width, "big")
            for first, width in wider
            if length < 1 << 8 * width
        ]
        if format is Format.EXT and length in (1, 2, 4, 8, 16):
            forms.insert(0, bytes([0xD3 + length.bit_length()]))
        return self._choices.pick(forms)

    def _container(self, format: Format, parts: list[bytes]) -> bytes:
        return self._header(format, len(parts)) + b"".join(parts)

    def _ext(self, code: int, data: bytes) -> bytes:
        return self._header(Format.EXT, len(data)) + bytes([code & 0xFF]) + data

    def _tensor(self, tensor: TensorHandle) -> bytes:
        parts = [self.write(plan.STR, tensor.dtype), self.write(plan.SHAPE, tensor.shape)]
        if self._frames is not None and rarely(self._choices, 2):
            parts.append(self.write(plan.INT, self._frames.add(tensor.data)))
        else:
            parts.append(self._ext(TENSOR_EXT_CODE, bytes(tensor.data)))
        return self._container(Format.ARRAY, parts)

    def _struct(self, struct: Struct, instance: Any) -> bytes:
        *values, unknown = structs.field_values(struct, instance)
        declaration = struct.declaration
        fields = [
            (field, value)
            for field, value in zip(struct.fields, values, strict=True)
            if value is not plan.ABSENT
            and not (struct.layout == "map" and structs.is_left_out(declaration, field, value))
        ]
        tag = [] if declaration.wire_tag is None else [self.write(plan.ANY, declaration.wire_tag)]
        extras = [] if unknown is None else structs.unknown_entries(struct, unknown, self._frames)
        if not extras and not declaration.forbids_unknown and rarely(self._choices, 4):
            # As a newer peer writes it.
            newer = Values(is_wire=self._frames is not None).make(
                self._choices, plan.ANY, DEEPEST - 1
            )
            extras = [("newer field", newer)]
        if struct.layout == "map":
            entries = [self.write(plan.STR, declaration.tag_field) + each for each in tag]
            entries += [
                self.write(plan.STR, field.name) + self.write(field.node, value)
                for field, value in fields
                if not (_is_default(field, value) and rarely(self._choices, 3))
            ]
            entries += [b"".join(map(self.write, plan.ANY_DICT.items, each)) for each in extras]
            cut = self._choices.integer(0, len(entries))
            return self._container(Format.MAP, entries[cut:] + entries[:cut])
        while not extras and fields and _is_default(*fields[-1]) and rarely(self._choices, 2):
            fields.pop()  # as an older peer writes it
        parts = tag + [self.write(field.node, value) for field, value in fields]
        parts += [self.write(plan.ANY, value) for _, value in extras]
        return self._container(Format.ARRAY, parts)


class _MsgspecVarier(_Varier):
    """Varies what is plainly of its declared type, and leaves the rest to msgspec's ways."""

    def __init__(self, choices: Choices, enc_hook: EncHook) -> None:
        super().__init__(choices, None)
        self._enc_hook = enc_hook

    def as_usual(self, declared: Node, given: Any) -> bytes:
        return as_msgspec(given, self._enc_hook)

    def write(self, declared: Node, given: Any) -> bytes:
        is_untyped = any(each.kind in _UNTYPED for each in (declared, *declared.by_format.values()))
        if is_untyped and type(given) not in _PLAIN:
            return self.as_usual(declared, given)
        try:
            return super().write(plan.ANY if is_untyped else declared, given)
        except Fault:  # msgspec checks no type, and defaults such as `count: int = None` are common
            return self.as_usual(declared, given)


def _is_default(field: Field, value: Any) -> bool:
    # Compared as text, since 0, False and -0.0 are equal but are not the same value on the wire.
    # A factory such as `time.time` would not give the reader the same value again.
    is_constant = field.default_factory is None or isinstance(field.default_factory, type)
    return not field.required and is_constant and repr(structs.default_of(field)) == repr(value)


def _int_forms(value: int) -> list[bytes]:
    forms = [bytes([value & 0xFF])] if -32 <= value < 128 else []
    for first, signed in (0xCC, False), (0xD0, True):
        for head, size in enumerate((1, 2, 4, 8), first):
            with contextlib.suppress(OverflowError):
                forms.append(bytes([head]) + value.to_bytes(size, "big", signed=signed))
    return forms


def _float_forms(value: float, takes_ints: bool) -> list[bytes]:
    forms = [b"\xcb" + binary.pack(">d", value)]
    if math.isinf(value) or abs(value) <= 3.4028234663852886e38:
        narrow = binary.pack(">f", value)
        if binary.unpack(">f", narrow)[0] == value:
            forms.append(b"\xca" + narrow)
    if takes_ints and value.is_integer() and repr(value) != "-0.0":
        forms += _int_forms(int(value))
    return forms
