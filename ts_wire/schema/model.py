"""A description of a protocol, as plain data."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

from ts_wire.codec.plan import Layout
from ts_wire.messages.conventions import Direction
from ts_wire.schema import limits

FORMAT_KEY = "ts_wire_schema"
FORMAT_VERSION = 2
PRIMITIVES = ("nil", "bool", "int", "float", "str", "bytes", "tensor", "any", "ext", "datetime")
# Arrays of any length. They differ only in what a program holds them in.
SEQUENCES = ("list", "set", "var_tuple")
_NUMBERS, _SIZES = ("gt", "ge", "lt", "le", "multiple_of"), ("min_length", "max_length")
# The constraints that each kind of type may have, under msgspec's names for them.
CONSTRAINTS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("int", "float"), _NUMBERS),
    **dict.fromkeys((*SEQUENCES, "bytes", "dict"), _SIZES),
    "str": (*_SIZES, "pattern"),
}
# The computed default of a field that has none, but which a message may leave out.
UNSET = "UNSET"
# The engine's handshake classes carry it; their names never travel.
_ENGINE_PREFIX = "Wire"

Choice: TypeAlias = int | str


@dataclass(frozen=True, slots=True)
class Type:
    """What a field holds.

    Attributes:
        kind: A primitive, a sequence, "tuple", "dict", "union", "literal", "enum" or "struct".
        name: Which enum or struct.
        values: A literal's.
        constraints: Each bound by its name, in the order of `CONSTRAINTS`.
    """

    kind: str
    items: tuple["Type", ...] = ()
    name: str = ""
    values: tuple[Choice, ...] = ()
    constraints: tuple[tuple[str, int | float | str], ...] = ()

    @property
    def members(self) -> tuple["Type", ...]:
        return self.items if self.kind == "union" else (self,)

    def parts(self) -> Iterator["Type"]:
        """Yield this type and every type inside it."""
        yield self
        for item in self.items:
            yield from item.parts()

    def constrained(self, bounds: Mapping[str, Any]) -> "Type":
        """Return this type with those of `bounds` that apply to its kind."""
        given = dict(self.constraints) | dict(bounds)
        names = (name for name in CONSTRAINTS.get(self.kind, ()) if given.get(name) is not None)
        return replace(self, constraints=tuple((name, given[name]) for name in names))

    def __str__(self) -> str:
        if self.constraints:
            bounds = ", ".join(f"{name}={bound!r}" for name, bound in self.constraints)
            return f"{replace(self, constraints=())}({bounds})"
        items = list(map(str, self.items))
        match self.kind:
            case "union":
                return " or ".join(items)
            case "literal":
                return " or ".join(map(repr, self.values))
            case "var_tuple":
                return f"tuple[{items[0]}, ...]"
            case "list" | "set" | "tuple" | "dict":
                return f"{self.kind}[{', '.join(items)}]"
        return self.name or self.kind


ANY, NIL = Type("any"), Type("nil")
# Classes that msgspec leaves to hooks, and the form that the engines' hooks give them.
HOOKED: dict[object, Type] = {
    **dict.fromkeys(
        ("torch.Tensor", "numpy.ndarray", "numpy.typing.NDArray", "torch.LongTensor"),
        Type("tensor"),
    ),
    "torch.dtype": Type("str"),
    "torch.Size": Type("var_tuple", (Type("int"),)),
}


def as_name(text: str, most: int = limits.MAX_NAME_CHARACTERS) -> str:
    """Return text as a description can hold it: printable, and not too long."""
    text = text if text.isprintable() else ascii(text)[1:-1]
    return text if len(text) <= most else text[: most - 3] + "..."


def union_of(types: Iterable[Type]) -> Type:
    """Return the flat union of `types`, with one literal at most and nil last."""
    flat = [member for each in types for member in each.members]
    if ANY in flat:
        return ANY
    literal = Type("literal", values=tuple(dict.fromkeys(v for each in flat for v in each.values)))
    members = list(dict.fromkeys(literal if each.kind == "literal" else each for each in flat))
    members.sort(key=lambda member: member == NIL)
    return members[0] if len(members) == 1 else Type("union", tuple(members))


def number_range(bounds: Mapping[str, Any], is_whole: bool) -> tuple[Any, Any]:
    """Return the least and the greatest of msgpack's integers or floats that the bounds allow."""
    low: list[Any] = [-(1 << 63) if is_whole else -math.inf]
    high: list[Any] = [(1 << 64) - 1 if is_whole else math.inf]
    if "ge" in bounds:
        low.append(math.ceil(bounds["ge"]) if is_whole else float(bounds["ge"]))
    if "le" in bounds:
        high.append(math.floor(bounds["le"]) if is_whole else float(bounds["le"]))
    if (bound := bounds.get("gt")) is not None:
        low.append(math.floor(bound) + 1 if is_whole else math.nextafter(bound, math.inf))
    if (bound := bounds.get("lt")) is not None:
        high.append(math.ceil(bound) - 1 if is_whole else math.nextafter(bound, -math.inf))
    return max(low), min(high)


@dataclass(frozen=True, slots=True, kw_only=True)
class FieldSpec:
    """One field of a struct.

    Attributes:
        default: In the JSON notation. It means nothing if the field is required.
        computed_default: The source text of a default that only running the engine would give.
        unresolved: The source's spelling of each type that is described as `any` for want of more.
    """

    name: str
    type: Type
    required: bool = True
    default: Any = None
    computed_default: str | None = None
    unresolved: tuple[str, ...] = ()
    doc: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class StructSpec:
    """A message, or a part of one.

    Attributes:
        tag: A tagged array's first element, or the value of a tagged map's `tag_field`.
        refuses_unknown: Its reader fails on fields that it does not know.
        omits_defaults: It is a map whose writer leaves out the fields that are at their defaults.
    """

    name: str
    layout: Layout
    fields: tuple[FieldSpec, ...]
    tag: Choice | None = None
    tag_field: str | None = None
    refuses_unknown: bool = False
    omits_defaults: bool = False
    direction: Direction | None = None
    reply: str | None = None
    doc: str = ""

    @property
    def first_position(self) -> int:
        """The array index of the first field."""
        return 1 if self.layout == "tagged" else 0


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestType:
    """A type byte of the gateway link, and the payload that follows it."""

    byte: int
    payload: Type


@dataclass(frozen=True, kw_only=True, repr=False)
class Description:
    """The messages of one revision of a protocol.

    Attributes:
        name: What findings call it.
        messages: Every struct by name, those that only travel inside others included.
        enums: Each enum's wire values, by member.
        unions: Named sets of messages, such as those that derive from one base.
        request_types: The gateway link's type bytes, by name.
        remarks: What reading a source could not tell.
        root: The one struct that was asked for by name, if it was. No file keeps it.
    """

    name: str
    messages: Mapping[str, StructSpec]
    enums: Mapping[str, Mapping[str, Choice]] = field(default_factory=dict)
    unions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    request_types: Mapping[str, RequestType] = field(default_factory=dict)
    remarks: tuple[str, ...] = ()
    root: str | None = field(default=None, compare=False)

    def find(self, name: str) -> StructSpec | None:
        """Return the message with this tag or name. An untagged one may have the prefix `Wire`."""
        found = self._by_tag.get(name) or self.messages.get(name)
        if found is not None:
            return found
        near = self.messages.get(_ENGINE_PREFIX + name)
        near = near or self.messages.get(name.removeprefix(_ENGINE_PREFIX))
        return near if near is not None and near.tag is None else None

    @cached_property
    def _by_tag(self) -> dict[Choice | None, StructSpec]:
        tagged = [each for each in self.messages.values() if each.layout == "tagged"]
        return {each.tag: each for each in reversed(tagged)}
