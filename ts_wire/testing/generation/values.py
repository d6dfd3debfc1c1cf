"""Any value that a plan allows, msgpack's boundaries included."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from enum import Flag
from functools import partial
from typing import Any

from ts_wire.codec import plan, reference, refinements, structs
from ts_wire.codec.annotations import struct_of
from ts_wire.codec.declaration import Declaration
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.codec.plan import Field, Kind, Maker, Node, Struct
from ts_wire.codec.values import Ext, loaded_from_msgspec
from ts_wire.errors import DeclarationError
from ts_wire.tensor.dtypes import DTYPES
from ts_wire.tensor.handle import TensorHandle
from ts_wire.testing.generation import constrained, library_types
from ts_wire.testing.generation.building import accepted_instance
from ts_wire.testing.generation.choices import ATTEMPTS, Choices, rarely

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
_CONTAINERS: dict[Kind, type] = {
    Kind.LIST: list,
    Kind.VAR_TUPLE: tuple,
    Kind.DICT: dict,
    Kind.SET: set,
}
# Below this depth containers are empty and optional values nil, so recursive types end.
DEEPEST = 6
FLOAT_DTYPES = ("bfloat16", "float16", "float32")
_WORDS = ("alpha", "beta", "gamma", "delta")


def variants_of(node: Node) -> list[Declaration]:
    if node.kind is Kind.STRUCT:
        return list(node.declarations)
    variants = [each for family in node.declarations for each in list(family.variants.values())]
    if not variants:
        raise DeclarationError(f"{node.name} has no variants to make")
    return variants


def _variant(choices: Choices, node: Node, depth: int) -> Struct:
    """Pick a class. Deep down it is one that need hold no other, so that a tree ends."""
    variants = variants_of(node)
    if depth > 8 * DEEPEST:
        choices.give_up(f"every {node.name} holds another, without end")
    if depth >= DEEPEST:
        variants = [
            each
            for each in variants
            if not any(field.node.declarations for field in struct_of(each).fields)
        ] or variants
    return struct_of(choices.pick(variants))


class Values:
    """Makes well-typed values that need not make sense.

    Args:
        is_wire: They are for a `Wire` class. No other codec writes our `Ext` in an `Any` field.
    """

    def __init__(self, is_wire: bool = True) -> None:
        self._scalars = _SCALARS if is_wire else _SCALARS[:-1]

    def make(self, choices: Choices, node: Node, depth: int = 0) -> Any:
        if node.constraints is None or node.kind is Kind.DELEGATED:
            return self._make(choices, node, depth)
        for _ in range(ATTEMPTS):
            value = self._make(choices, node, depth)
            if node.kind in _CONTAINERS:
                value = self._resized(choices, node, value, depth)
            else:
                plain = value if node.cls is None else bytes(value)
                fitted = constrained.scalar(choices, node.kind, node.constraints, plain)
                value = fitted if node.cls is None else node.cls(fitted)
            if constrained.allows(node.constraints, value):
                return value
        choices.give_up(f"found no {node.name} that keeps to its constraints")

    def _make(self, choices: Choices, node: Node, depth: int) -> Any:
        if node.kind in _CONTAINERS and (depth >= DEEPEST or not all(map(can_make, node.items))):
            return (node.cls or _CONTAINERS[node.kind])()
        match node.kind:
            case Kind.UNION | Kind.ANY:
                members = self.members(node, depth)
                usable = [each for each in members if can_make(each)] or members
                return self.make(choices, choices.pick(usable), depth)
            case Kind.CHOICE if node.enum is not None and issubclass(node.enum, Flag):
                bits = list(node.choices.values())
                some = choices.several(lambda choices: choices.pick(bits), 3)
                return functools.reduce(operator.or_, some, node.enum(0))
            case Kind.CHOICE:
                return choices.pick(list(node.choices.values()))
            case Kind.LIST | Kind.VAR_TUPLE | Kind.SET:
                items = self.items(choices, node.items[0], depth + 1)
                return (node.cls or _CONTAINERS[node.kind])(items)
            case Kind.TUPLE:
                return tuple(self.make(choices, item, depth + 1) for item in node.items)
            case Kind.DICT:
                return self.entries(choices, node, depth + 1)
            case Kind.STRUCT | Kind.TAGGED:
                return self.instance(choices, _variant(choices, node, depth), {}, depth)
            case _ if node.cls is not None:
                return self._of_class(choices, node, depth)
            case Kind.TENSOR:
                return self.tensor(choices)
            case _:
                return self.scalar(choices, node.kind)

    def _of_class(self, choices: Choices, node: Node, depth: int) -> Any:
        name = library_types.name_of(node)
        if node.kind is Kind.DELEGATED:
            return library_types.delegated(choices, node)
        if name in library_types.ARRAYS:
            dtypes, convert = library_types.ARRAYS[name]
            return convert(self.tensor(choices, dtypes))
        if name == library_types.DTYPE:
            return library_types.dtype(choices)
        if node.kind is Kind.BYTES:
            return node.cls(self.scalar(choices, Kind.BYTES))
        if node.kind is Kind.CUSTOM and node.cls is not object:
            return choices.of_class(node.cls)
        if node.kind is Kind.EXT:
            return node.cls(choices.integer(0, 127), choices.binary())
        value = Values(is_wire=False).make(
            choices, node.items[0] if node.items else plan.ANY, depth
        )
        if node.kind is Kind.CUSTOM:
            return value
        raw = reference.encode(plan.ANY, value, None, DEFAULT_LIMITS)
        return refinements.refine(node, None, memoryview(raw))

    def _resized(self, choices: Choices, node: Node, made: Any, depth: int) -> Any:
        assert node.constraints is not None
        count = constrained.length(choices, node.constraints, len(made))
        kind, items = type(made), list(made.items() if node.kind is Kind.DICT else made)
        made = kind(items[:count])
        # In a set or a map a new item may be one that is there already.
        for _ in range(ATTEMPTS):
            for _ in range(count - len(made)):
                parts = [self.make(choices, part, depth + 1) for part in node.items]
                items.append(parts if node.kind is Kind.DICT else parts[0])
            if len(made) < count:
                made = kind(items)
        return made

    def members(self, node: Node, depth: int) -> Sequence[Node]:
        """Return what a union or `Any` may be, simplest first."""
        if node.kind is Kind.ANY:
            containers = [each for each in node.by_format.values() if each.kind in _CONTAINERS]
            return [*self._scalars, *containers]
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
            field.attribute: self.field(choices, struct, field, depth + 1)
            for field in struct.fields
            if field.attribute not in given
        }
        return self.built(choices, struct, made, given, depth)

    def field(self, choices: Choices, struct: Struct, field: Field, depth: int) -> Any:
        if field.required:
            return self.make(choices, field.node, depth)
        # Only a map can leave a field out.
        is_unset = field.default is loaded_from_msgspec("UNSET", plan.ABSENT)
        may_be_absent = struct.layout == "map" and (is_unset or field.default is plan.ABSENT)
        if not can_make(field.node) or (may_be_absent and not rarely(choices, 2)):
            return structs.default_of(field)
        return self.make(choices, field.node, depth)

    def built(
        self,
        choices: Choices,
        struct: Struct,
        made: Mapping[str, Any],
        given: Mapping[str, Any],
        depth: int,
    ) -> Any:
        def plainer(field: Field) -> Any:
            return PlainValues().make(choices, field.node, depth + 1)

        return accepted_instance(choices, struct, made, given, plainer)


class PlainValues(Values):
    """Makes small numbers, short names and ordinary tensors."""

    def members(self, node: Node, depth: int) -> Sequence[Node]:
        if node is plan.ANY_KEY:
            return [plan.STR]
        return [each for each in super().members(node, depth) if each is not plan.EXT]

    def scalar(self, choices: Choices, kind: Kind) -> Any:
        match kind:
            case Kind.INT:
                return choices.integer(0, 4096)
            case Kind.FLOAT:
                return choices.integer(0, 100) / 100
            case Kind.STR:
                return plain_name(choices)
            case Kind.BYTES:
                return choices.binary()
            case _:
                return super().scalar(choices, kind)

    def items(self, choices: Choices, node: Node, depth: int) -> list[Any]:
        return choices.several(partial(self.make, node=node, depth=depth), 4)

    def tensor(
        self, choices: Choices, dtypes: Sequence[str] = (*FLOAT_DTYPES, "int64")
    ) -> TensorHandle:
        return super().tensor(choices, dtypes)


def plain_name(choices: Choices) -> str:
    return f"{choices.pick(_WORDS)}-{choices.integer(0, 999)}"


@functools.lru_cache(maxsize=1024)
def can_make(node: Node, inside: frozenset[Declaration] = frozenset()) -> bool:
    """Return whether the type has a value that needs no class which only a program's hooks know."""
    match node.kind:
        case Kind.CUSTOM:
            return library_types.name_of(node) in library_types.KNOWN
        case Kind.UNION:
            return any(can_make(item, inside) for item in node.items)
        case Kind.TUPLE:
            return all(can_make(item, inside) for item in node.items)
    return all(
        can_make(field.node, inside | {each})
        for each in node.declarations
        if each.maker is not Maker.WIRE and each not in inside
        for field in struct_of(each).fields
        if field.required
    )


def _stretch(choices: Choices, edges: Sequence[int]) -> int:
    """Now and then return a size at which msgpack changes format, and otherwise 0."""
    return choices.pick(edges) if rarely(choices, 8) else 0
