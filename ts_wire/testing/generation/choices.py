"""The choices that generation makes. The first option, or the lowest, is always the simplest."""

import random
import struct
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

_Item = TypeVar("_Item")


class Choices(Protocol):
    def integer(self, lowest: int, highest: int) -> int: ...
    def pick(self, options: Sequence[_Item]) -> _Item: ...
    def number(self) -> float:
        """Return any float but NaN, which would make a message unequal to itself."""

    def text(self) -> str: ...
    def binary(self) -> bytes: ...
    def several(self, make: Callable[["Choices"], _Item], most: int) -> list[_Item]: ...


def rarely(choices: Choices, one_in: int) -> bool:
    return choices.pick(range(one_in)) == one_in - 1


class SeededChoices:
    """Gives the same choices for the same seed on every Python: it only uses raw random bits."""

    def __init__(self, seed: int) -> None:
        self._bits = random.Random(seed).getrandbits

    def _below(self, count: int) -> int:
        return self._bits(count.bit_length() + 16) % count

    def integer(self, lowest: int, highest: int) -> int:
        if highest - lowest < 1 << 20:
            return lowest + self._below(highest - lowest + 1)
        # Each width is as likely as any other.
        value = self._bits(1 + self._below(64)) * self.pick((1, 1, -1))
        return value if lowest <= value <= highest else lowest + value % (highest - lowest + 1)

    def pick(self, options: Sequence[_Item]) -> _Item:
        return options[self._below(len(options))]

    def number(self) -> float:
        value: float = struct.unpack(">d", self._bits(64).to_bytes(8, "big"))[0]
        return value if value == value and rarely(self, 4) else self.integer(-4096, 4096) / 1024

    def text(self) -> str:
        alphabet = self.pick(("abcdefgh_-.0123", 'az\0\n\x1b"\\\x7f\x80é权\uffff😀'))
        return "".join(self.several(lambda _: self.pick(alphabet), 12))

    def binary(self) -> bytes:
        return bytes(self.several(lambda _: self._bits(8), 12))

    def several(self, make: Callable[[Choices], _Item], most: int) -> list[_Item]:
        return [make(self) for _ in range(self._below(most + 1))]
