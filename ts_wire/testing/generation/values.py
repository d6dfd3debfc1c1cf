"""Any value that a plan allows, msgpack's boundaries included."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ts_wire.codec import plan
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.declaration import Declaration
from ts_wire.codec.plan import Kind, Node, Struct
from ts_wire.codec.values import Ext
from ts_wire.errors import DeclarationError
from ts_wire.tensor.dtypes import DTYPES
from ts_wire.tensor.handle import TensorHandle
from ts_wire.testing.generation.choices import Choices, rarely

_EDGE_INTS = (
    *(0, -1, -32, -33, (1 << 64) - 1, -(1 << 63)),
    *((1 << bits) - below for bits in (7, 8, 16, 18, 30, 31, 32, 63) for below in (1, 0)),
    *(-(1 << bits) - below for bits in (7, 15, 31) for below in (0, 1)),
)
_EDGE_FLOATS = (0.0, -0.0, 1.0, 0.1, math.inf, -math.inf, 5e-324, 3.4028234663852886e38, 2.0**64)
_EDGE_SIZES = (31, 32, 255, 256) * 32 + (65535, 65536)
_EDGE_COUNTS = (15, 16) * 64 + (65535, 65536)
_EXT_SIZES = (0, 1, 2, 3, 4, 8, 16, 17, 255, 256)
_SCALARS = (plan.NIL, plan.INT, plan.BOOL, plan.STR, plan.FLOAT, plan.BYTES, plan.EXT)
_CONTAINERS = (Kind.LIST, Kind.VAR_TUPLE, Kind.DICT)
# Below this depth containers are empty and optional values nil, so recursive types end.
DEEPEST = 6


def variants_of(node: Node) -> list[Declaration]:
    if node.kind is Kind.STRUCT:
        return list(node.declarations)
    variants = [each for family in node.declarations for each in list(family.variants.values())]
    if not variants:
        raise DeclarationError(f"{node.name} has no variants to make")
    return variants


class Values:
    """Makes well-typed values that need not make sense."""

    def make(self, choices: Choices, node: Node, depth: int = 0) -> Any:
        if node.kind in _CONTAINERS and depth >= DEEPEST:
            return {Kind.LIST: list, Kind.VAR_TUPLE: tuple, Kind.DICT: dict}[node.kind]()
        match node.kind:
            case Kind.UNION | Kind.ANY:
                return self.make(choices, choices.pick(self.members(node, depth)), depth)
            case Kind.CHOICE:
                return choices.pick(list(node.choices.values()))
            case Kind.LIST:
                return self.items(choices, node.items[0], depth + 1)
            case Kind.VAR_TUPLE:
                return tuple(self.items(choices, node.items[0], depth + 1))
            case Kind.TUPLE:
                return tuple(self.make(choices, item, depth + 1) for item in node.items)
            case Kind.DICT:
                return self.entries(choices, node, depth + 1)
            case Kind.TENSOR:
                return self.tensor(choices)
            case Kind.STRUCT | Kind.TAGGED:
                return self.instance(choices, struct_of(choices.pick(variants_of(node))), {}, depth)
            case _:
                return self.scalar(choices, node.kind)

    def members(self, node: Node, depth: int) -> Sequence[Node]:
        """Return what a union or `Any` may be, simplest first."""
        if node.kind is Kind.ANY:
            containers = [each for each in node.by_format.values() if each.kind in _CONTAINERS]
            return [*_SCALARS, *containers]
        members = sorted(node.items, key=lambda member: member.kind)
        return members[:1] if depth >= DEEPEST else members

    def scalar(self, choices: Choices, kind: Kind) -> Any:
        match kind:
            case Kind.NIL:
                return None
            case Kind.BOOL:
                return choices.pick((False, True))
            case Kind.INT if rarely(choices, 3):
                return choices.pick(_EDGE_INTS)
            case Kind.INT:
                return choices.integer(-(1 << 63), (1 << 64) - 1)
            case Kind.FLOAT:
                return choices.pick(_EDGE_FLOATS) if rarely(choices, 3) else choices.number()
            case Kind.STR:
                text = choices.text()
                return text + "x" * (_stretch(choices, _EDGE_SIZES) - len(text.encode()))
            case Kind.BYTES:
                return choices.binary().ljust(_stretch(choices, _EDGE_SIZES), b"\0")
            case _:
                size = choices.pick(_EXT_SIZES)
                return Ext(choices.integer(-128, 127), choices.binary().ljust(size, b"\0")[:size])

    def items(self, choices: Choices, node: Node, depth: int) -> list[Any]:
        items = choices.several(partial(self.make, node=node, depth=depth), 4)
        if items and node.kind in (Kind.INT, Kind.BOOL, Kind.FLOAT, Kind.STR):
            count = _stretch(choices, _EDGE_COUNTS if node is plan.INT else _EDGE_COUNTS[:2])
            items += [items[index % len(items)] for index in range(count - len(items))]
        return items

    def entries(self, choices: Choices, node: Node, depth: int) -> dict[Any, Any]:
        key, value = node.items

        def entry(choices: Choices) -> tuple[Any, Any]:
            return self.make(choices, key, depth), self.make(choices, value, depth)

        entries = dict(choices.several(entry, 3))
        if entries and plan.STR in key.by_format.values():
            for index in range(len(entries), _stretch(choices, _EDGE_COUNTS[:2])):
                entries[f"key{index}"] = self.make(choices, value, DEEPEST)
        return entries

    def tensor(self, choices: Choices, dtypes: Sequence[str] = tuple(DTYPES)) -> TensorHandle:
        dtype = choices.pick(dtypes)
        # The last sizes straddle the 256 bytes from which a tensor gets a frame of its own.
        shape = choices.several(lambda choices: choices.pick((1, 0, 2, 3)), 2)
        shape += choices.pick([[], [], [16], [255], [256]])
        size = math.prod(shape) * DTYPES[dtype].itemsize
        pattern = choices.binary() or b"\0"
        if DTYPES[dtype].torch_name == "bool":
            pattern = bytes(byte & 1 for byte in pattern)
        return TensorHandle(dtype, shape, (pattern * (size // len(pattern) + 1))[:size])

    def instance(
        self, choices: Choices, struct: Struct, given: Mapping[str, Any], depth: int = 0
    ) -> Any:
        """Return an instance whose fields are made here, except the `given` ones."""
        made = {
            field.attribute: self.make(choices, field.node, depth + 1)
            for field in struct.fields
            if field.attribute not in given
        }
        return struct.cls(**made, **given)


def _stretch(choices: Choices, edges: Sequence[int]) -> int:
    """Now and then return a size at which msgpack changes format, and otherwise 0."""
    return choices.pick(edges) if rarely(choices, 8) else 0
