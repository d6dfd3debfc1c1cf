"""Bounds on what one payload may hold."""

from dataclasses import dataclass

# Both back ends recurse; this many levels fit a small thread stack and Python's default limit.
DEEPEST = 256
_CEILINGS = {
    "max_depth": DEEPEST,
    "max_values": (1 << 32) - 1,
    "max_bytes": 1 << 62,
    "max_memory": 1 << 62,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """What one payload may hold, when decoding and when encoding.

    Attributes:
        max_depth: Levels of arrays and maps, the message itself included. At most 256.
        max_values: Array items, map keys and map values, all levels together.
        max_bytes: The payload's size. Tensors in frames of their own do not count.
        max_memory: The bytes of Python objects that decoding may build, as estimated beforehand.
            The text of strings and the bytes of bins count towards `max_bytes` instead.
    """

    max_depth: int = 128
    max_values: int = 1 << 26
    max_bytes: int = 1 << 31
    max_memory: int = 1 << 30

    def __post_init__(self) -> None:
        for name, ceiling in _CEILINGS.items():
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= ceiling:
                raise ValueError(f"{name} must be an integer from 1 to {ceiling:,}, not {value!r}")


DEFAULT_LIMITS = Limits()
