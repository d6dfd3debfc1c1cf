"""The choices that generation makes. The first option, or the lowest, is always the simplest."""

import contextlib
import random
import struct
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol, TypeVar

from ts_wire.errors import WireError

# How often a value is made anew, if a constraint or its class refuses it.
ATTEMPTS = 30
_Item = TypeVar("_Item")


class Choices(Protocol):
    def integer(self, lowest: int, highest: int) -> int: ...
    def pick(self, options: Sequence[_Item]) -> _Item: ...
    def number(self) -> float:
        """Return any float but NaN, which would make a message unequal to itself."""

    def text(self) -> str: ...
    def binary(self) -> bytes: ...
    def several(self, make: Callable[["Choices"], _Item], most: int) -> list[_Item]: ...
    def matching(self, pattern: str, is_wanted: Callable[[str], bool]) -> str: ...
    def of_class(self, cls: Any) -> Any:
        """Return an instance of a class that only a program's hooks know."""

    def give_up(self, reason: str) -> NoReturn: ...


class GaveUpError(WireError):
    """No value of a type could be made."""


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

    def matching(self, pattern: str, is_wanted: Callable[[str], bool]) -> str:
        """These choices alone are Hypothesis's, and so depend on its version."""
        try:
            from hypothesis import Phase, errors, find, settings, strategies
        except ImportError:
            self.give_up("text for a pattern needs Hypothesis: pip install hypothesis")
        search = settings(phases=[Phase.generate], database=None, max_examples=500)
        texts, seeded = strategies.from_regex(pattern), random.Random(self._bits(64))
        # The search starts with the simplest text, so it is made to go on for a few more.
        found: list[str] = []

        def is_enough(text: str) -> bool:
            found.extend([text] if is_wanted(text) else [])
            return len(found) > 4

        with contextlib.suppress(errors.HypothesisException):
            find(texts, is_enough, settings=search, random=seeded)
        return (
            self.pick(found) if found else self.give_up(f"found no text that matches {pattern!r}")
        )

    def of_class(self, cls: Any) -> Any:
        self.give_up(
            f"only its program's hooks know {cls.__name__}; the strategies can be told how"
        )

    def give_up(self, reason: str) -> NoReturn:
        raise GaveUpError(reason)
