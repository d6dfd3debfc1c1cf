"""Numbers, text and lengths that keep to a field's constraints."""

import contextlib
import dataclasses
import math
from collections.abc import Sized
from typing import Any

from ts_wire.codec.constraints import Constraints
from ts_wire.codec.faults import Fault
from ts_wire.codec.plan import Kind
from ts_wire.schema.model import number_range
from ts_wire.testing.generation.choices import Choices, rarely

# A bound further above the shortest length than this is not reached.
_LONGEST_STRETCH = 300


def allows(constraints: Constraints, value: Any) -> bool:
    with contextlib.suppress(Fault):
        constraints.check(value, len(value) if isinstance(value, Sized) else 0)
        return True
    return False


def length(choices: Choices, constraints: Constraints, wanted: int) -> int:
    """Return the allowed length that is nearest to `wanted`, or now and then the longest."""
    shortest, longest = constraints.min_length or 0, constraints.max_length
    if longest is not None and longest - shortest <= _LONGEST_STRETCH and rarely(choices, 8):
        return longest
    return max(shortest, wanted if longest is None else min(wanted, longest))


def scalar(choices: Choices, kind: Kind, constraints: Constraints, free: Any) -> Any:
    """Return `free`, a value of that kind, or one in its place. It may still break a constraint."""
    if kind is Kind.BOOL:
        return constraints.only
    if constraints.pattern is not None:
        return choices.matching(constraints.pattern, lambda text: allows(constraints, text))
    if kind in (Kind.STR, Kind.BYTES):
        size = length(choices, constraints, len(free))
        return free[:size].ljust(size, "x" if kind is Kind.STR else b"\0")
    if allows(constraints, free) and not rarely(choices, 4):
        return free
    bounds = {
        name: each for name, each in dataclasses.asdict(constraints).items() if each is not None
    }
    low, high = number_range(bounds, is_whole=kind is Kind.INT)
    step: Any = constraints.multiple_of or (1 if kind is Kind.INT else None)
    if step is None:
        near, far = (high, low) if math.isinf(low) else (low, high)
        span = max(min(far - near, 100.0), -100.0)
        return choices.pick((near, far, near + span * choices.integer(1, 99) / 100))
    if kind is Kind.FLOAT:
        # Further out a float has too few digits to be a multiple.
        low, high = max(low, min(high, 0.0) - step * 2**20), min(high, max(low, 0.0) + step * 2**20)
    first, last = int(-(-low // step)), int(high // step)
    count = choices.pick((choices.integer(first, max(first, last)), first, last))
    return type(free)(count * step)
