"""Hypothesis strategies for messages and their bytes. They need `pip install hypothesis`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from ts_wire.codec.annotations import struct_of
from ts_wire.codec.declaration import declaration_of
from ts_wire.codec.faults import nearest
from ts_wire.testing.generation.choices import Choices
from ts_wire.testing.generation.damage import damage
from ts_wire.testing.generation.encodings import vary
from ts_wire.testing.generation.sensible import SensibleValues
from ts_wire.testing.generation.values import Values, variants_of
from ts_wire.wire import Wire

__all__ = ["damaged", "encodings", "messages"]

_Message = TypeVar("_Message", bound=Wire)
_Item = TypeVar("_Item")


def messages(
    cls: type[_Message], /, *, sensible: bool = False, **overrides: Any
) -> st.SearchStrategy[_Message]:
    """Generate instances of a class, or of every variant of a family.

    Args:
        sensible: Give messages that a peer could have meant, with equal columns and values in
            range. Otherwise they are only well typed, and reach msgpack's boundaries.
        overrides: A strategy, or a fixed value, for single fields. In a family each applies to the
            variants that have such a field.
    """
    declaration = declaration_of(cls)
    if declaration is None:
        raise InvalidArgument(f"messages() takes a subclass of Wire, not {cls!r}")
    variants = variants_of(declaration.node) if declaration.is_family else [declaration]
    structs = [struct_of(variant) for variant in variants]
    known = {field.attribute for struct in structs for field in struct.fields}
    for name in overrides.keys() - known:
        raise InvalidArgument(f"{cls.__name__} has no field {name!r}{nearest(name, known)}")
    strategies = {
        name: value if isinstance(value, st.SearchStrategy) else st.just(value)
        for name, value in overrides.items()
    }
    values = SensibleValues() if sensible else Values()

    def make(choices: _DrawnChoices) -> Any:
        struct = choices.pick(structs)
        names = [field.attribute for field in struct.fields if field.attribute in strategies]
        given = {name: choices.draw(strategies[name]) for name in names}
        return values.instance(choices, struct, given)

    return _made(make)


def encodings(message: Wire) -> st.SearchStrategy[list[bytes]]:
    """Generate frames that all decode to `message`, as other peers may write it.

    They use wider formats and float32, leave out defaults, add a newer peer's fields, reorder
    maps, and put tensors of any size inline or in frames.
    """
    return _made(lambda choices: vary(choices, message))


def damaged(message: Wire) -> st.SearchStrategy[list[bytes]]:
    """Generate `message`'s frames with one to three faults.

    Most are a `DecodeError`; some decode to another message, as they would on a real link.
    """
    return _made(lambda choices: damage(choices, vary(choices, message)))


class _DrawnChoices:
    def __init__(self, draw: st.DrawFn) -> None:
        self.draw = draw

    def integer(self, lowest: int, highest: int) -> int:
        return self.draw(st.integers(lowest, highest))

    def pick(self, options: Sequence[_Item]) -> _Item:
        return options[self.integer(0, len(options) - 1)]

    def number(self) -> float:
        return self.draw(st.floats(allow_nan=False))

    def text(self) -> str:
        return self.draw(st.text(max_size=12))

    def binary(self) -> bytes:
        return self.draw(st.binary(max_size=12))

    def several(self, make: Callable[[Choices], _Item], most: int) -> list[_Item]:
        # Drawn as a list, so that the shrinker can delete any one item.
        return self.draw(st.lists(_made(make), max_size=most))


@st.composite
def _made(draw: st.DrawFn, make: Callable[[_DrawnChoices], _Item]) -> _Item:
    return make(_DrawnChoices(draw))
