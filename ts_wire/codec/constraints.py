"""What `Annotated[..., msgspec.Meta(...)]` asks of a value, beside its type."""

import math
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ts_wire.codec.faults import Fault
from ts_wire.codec.plan import Kind, Node
from ts_wire.codec.values import loaded_from_msgspec
from ts_wire.errors import DeclarationError
from ts_wire.text import quoted

_COMPARISONS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}
_SIZED = (Kind.STR, Kind.BYTES, Kind.LIST, Kind.VAR_TUPLE, Kind.SET, Kind.DICT)
# Each of Meta's constraints, and the kinds that it applies to.
_APPLIES_TO: dict[str, tuple[Kind, ...]] = {
    **dict.fromkeys([*_COMPARISONS, "multiple_of"], (Kind.INT, Kind.FLOAT)),
    "pattern": (Kind.STR,),
    "min_length": _SIZED,
    "max_length": _SIZED,
    "tz": (Kind.DELEGATED,),
}


@dataclass(frozen=True, slots=True)
class Constraints:
    """Meta's constraints, and `only`: the one value of `Literal[True]` or `Literal[False]`."""

    gt: float | None = None
    ge: float | None = None
    lt: float | None = None
    le: float | None = None
    multiple_of: float | None = None
    pattern: str | None = None
    min_length: int | None = None
    max_length: int | None = None
    tz: bool | None = None
    only: bool | None = None

    def check(self, value: Any, length: int) -> None:
        """Raise a Fault unless the value keeps to them. A set's length includes its repeats."""
        if self.min_length is not None and length < self.min_length:
            raise Fault(f"expected a length of at least {self.min_length:,}, got {length:,}")
        if self.max_length is not None and length > self.max_length:
            raise Fault(f"expected a length of at most {self.max_length:,}, got {length:,}")
        if (wanted := self._broken_by(value)) is not None:
            raise Fault(f"expected {wanted}, got {quoted(value)}")

    def _broken_by(self, value: Any) -> str | None:
        for name, sign in _COMPARISONS.items():
            bound = getattr(self, name)
            if bound is not None and not getattr(operator, name)(value, type(value)(bound)):
                return f"a number {sign} {bound}"
        step = self.multiple_of
        if step is not None and (value in (math.inf, -math.inf) or value % type(value)(step)):
            return f"a multiple of {step}"
        if self.pattern is not None and not re.search(self.pattern, value):
            return f"a str that matches {self.pattern!r}"
        if self.tz is not None and (value.tzinfo is not None) != self.tz:
            return "a time with a time zone" if self.tz else "a time with no time zone"
        return None if self.only in (None, value) else repr(self.only)


def constraints_of(node: Node, marks: Iterable[object]) -> Constraints | None:
    """Return what the marks of an `Annotated` ask of the type that `node` plans."""
    given: dict[str, Any] = {}
    for mark in marks:
        if type(mark) not in (Constraints, loaded_from_msgspec("Meta")):
            continue
        for name, kinds in _APPLIES_TO.items():
            if (value := getattr(mark, name)) is None:
                continue
            if name in given:
                raise DeclarationError(f"{node.name} has the constraint {name} twice")
            if (
                node.kind not in kinds
                or (name == "tz" and not hasattr(node.cls, "tzinfo"))
                or (node.kind is Kind.INT and type(value) is float)
            ):
                raise DeclarationError(f"the constraint {name}={value!r} does not fit {node.name}")
            given[name] = value
    return Constraints(**given) if given else None
