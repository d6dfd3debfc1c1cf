"""Hypothesis strategies for messages and their bytes. They need `pip install hypothesis`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, overload

from hypothesis import event, reject
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from ts_wire.codec.annotations import struct_of
from ts_wire.codec.faults import nearest
from ts_wire.codec.plan import Maker
from ts_wire.schema.errors import SchemaError
from ts_wire.schema.references import messages_of
from ts_wire.testing.generation.choices import Choices
from ts_wire.testing.generation.damage import damage
from ts_wire.testing.generation.encodings import vary
from ts_wire.testing.generation.sensible import SensibleValues
from ts_wire.testing.generation.values import Values
from ts_wire.testing.generation.writing import EncHook

__all__ = ["damaged", "encodings", "messages"]

_Message = TypeVar("_Message")
_Item = TypeVar("_Item")
# Making a strategy costs as much as drawing from it, so these are kept.
_integers = functools.lru_cache(maxsize=1024)(st.integers)
_NUMBERS, _TEXTS, _BINARIES = (
    st.floats(allow_nan=False),
    st.text(max_size=12),
    st.binary(max_size=12),
)


@overload
def messages(
    cls: type[_Message], /, *, sensible: bool = ..., **overrides: Any
) -> st.SearchStrategy[_Message]: ...
@overload
def messages(cls: Any, /, *, sensible: bool = ..., **overrides: Any) -> st.SearchStrategy[Any]: ...
def messages(cls: Any, /, *, sensible: bool = False, **overrides: Any) -> st.SearchStrategy[Any]:
    """Generate instances of a class, or of every class in a family or union.

    The class is a `Wire` class, a msgspec Struct, a dataclass, a NamedTuple or a TypedDict.

    Args:
        sensible: Give messages that a peer could have meant, with equal columns and values in
            range. Otherwise they are only well typed, and reach msgpack's boundaries.
        overrides: A strategy, or a fixed value, for single fields. In a family each applies to the
            variants that have such a field.
    """
    try:
        structs = [struct_of(each) for each in messages_of(cls)]
    except SchemaError as error:
        raise InvalidArgument(f"messages(): {error}") from None
    known = {field.attribute for struct in structs for field in struct.fields}
    for name in overrides.keys() - known:
        raise InvalidArgument(
            f"{getattr(cls, '__name__', cls)} has no field {name!r}{nearest(name, known)}"
        )
    strategies = {
        name: value if isinstance(value, st.SearchStrategy) else st.just(value)
        for name, value in overrides.items()
    }

    def make(choices: _DrawnChoices) -> Any:
        struct = choices.pick(structs)
        names = [field.attribute for field in struct.fields if field.attribute in strategies]
        given = {name: choices.draw(strategies[name]) for name in names}
        values = (SensibleValues if sensible else Values)(struct.declaration.maker is Maker.WIRE)
        return values.instance(choices, struct, given)

    return _made(make)


def encodings(message: object, *, enc_hook: EncHook = None) -> st.SearchStrategy[list[bytes]]:
    """Generate frames that all decode to `message`, as other peers may write it.

    They use wider formats and float32, leave out defaults, add a newer peer's fields, reorder
    maps, and put tensors of any size inline or in frames. Any but a `Wire` class has one frame,
    and `enc_hook` is msgspec's.
    """
    return _made(lambda choices: vary(choices, message, enc_hook))


def damaged(message: object, *, enc_hook: EncHook = None) -> st.SearchStrategy[list[bytes]]:
    """Generate `message`'s frames with one to three faults.

    Most are a `DecodeError`; some decode to another message, as they would on a real link.
    """
    return _made(lambda choices: damage(choices, vary(choices, message, enc_hook)))


class _DrawnChoices:
    def __init__(self, draw: st.DrawFn) -> None:
        self.draw = draw

    def integer(self, lowest: int, highest: int) -> int:
        return self.draw(_integers(lowest, highest))

    def pick(self, options: Sequence[_Item]) -> _Item:
        return options[self.integer(0, len(options) - 1)]

    def number(self) -> float:
        return self.draw(_NUMBERS)

    def text(self) -> str:
        return self.draw(_TEXTS)

    def binary(self) -> bytes:
        return self.draw(_BINARIES)

    def several(self, make: Callable[[Choices], _Item], most: int) -> list[_Item]:
        # Drawn as a list, so that the shrinker can delete any one item.
        return self.draw(st.lists(_made(make), max_size=most))

    def matching(self, pattern: str, is_wanted: Callable[[str], bool]) -> str:
        return self.draw(st.from_regex(pattern).filter(is_wanted))

    def of_class(self, cls: Any) -> Any:
        return self.draw(st.from_type(cls))

    def give_up(self, reason: str) -> NoReturn:
        event(reason)
        reject()


@st.composite
def _made(draw: st.DrawFn, make: Callable[[_DrawnChoices], _Item]) -> _Item:
    return make(_DrawnChoices(draw))
