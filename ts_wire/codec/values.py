"""Values that decoding gives beside the declared types."""

import array
import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, final

from ts_wire.buffers import Buffer, byte_view


@final
@dataclass(frozen=True, slots=True)
class Ext:
    """A msgpack extension value inside an `Any` field. A timestamp has code -1.

    The bytes are never interpreted: codes 1 and 2 hold pickles.
    """

    code: int
    data: bytes


@final
class FrameRef(int):
    """The index of a frame that no tensor field claimed, together with that frame's `data`.

    Encoding puts the frame back at this index, so the index cannot dangle.
    """

    data: memoryview

    def __new__(cls, index: int, data: Buffer) -> "FrameRef":
        self = super().__new__(cls, index)
        self.data = byte_view(data)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameRef, (int(self), bytes(self.data))


@final
@dataclass(slots=True, kw_only=True)
class UnknownFields:
    """What a newer peer sent beyond the declared fields. Encoding writes it again.

    Attributes:
        trailing: The values after an array's last declared field.
        named: A map's entries whose keys name no declared field.
        frames: Frames that nothing in the payload is known to refer to.
    """

    trailing: list[Any] = field(default_factory=list)
    named: dict[Hashable, Any] = field(default_factory=dict)
    frames: list[FrameRef] = field(default_factory=list)


def loaded_from_msgspec(name: str, otherwise: Any = None) -> Any:
    """Return one of msgspec's names without importing it: unimported, nothing can refer to them."""
    return getattr(sys.modules.get("msgspec"), name, otherwise)


def as_token_array(ids: list[int]) -> "array.array[int] | list[int]":
    """Return the ids as 32-bit integers, or the list itself if one of them does not fit."""
    try:
        return array.array("i", ids)
    except OverflowError:
        return ids


def are_below(values: object, bound: int) -> bool:
    """Return whether this is a list, tuple or token array of plain ints from 0 to `bound` - 1."""
    items: Any = values
    if type(items) not in (list, tuple) and (
        type(items) is not array.array or items.typecode != "i"
    ):
        return False
    return not items or (set(map(type, items)) == {int} and min(items) >= 0 and max(items) < bound)
