"""The field types and class options that `Wire` shares with ts_wire.msgpack."""

import dataclasses
import datetime
import enum
import subprocess
import sys
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, make_dataclass
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar

import msgspec
import numpy as np
import pytest
from msgpack import packb

import ts_wire as w

pytestmark = pytest.mark.usefixtures("backend")
T = TypeVar("T")


@dataclass
class Plain:
    size: int
    names: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Frozen:
    size: int = 1


@dataclass
class Box(Generic[T]):
    content: T


class Span(NamedTuple):
    start: int
    stop: float = 1.0


class Options(TypedDict, total=False):
    depth: int
    name: str


class Named(TypedDict):
    name: str


class Theirs(msgspec.Struct, tag=7, array_like=True):
    size: int


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


def holder(annotation):
    return make_dataclass("Holder", [("value", annotation)], bases=(w.Wire,), slots=True)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Plain, Plain(1, ["a"])),
        (dict[Frozen, Box[Span]], {Frozen(2): Box(Span(1))}),
        (Options, {"name": "a", "depth": 1}),
        (Options | None, {}),
        (Theirs, Theirs(1)),
        (set[int], {1, 70_000}),
        (frozenset[tuple[str, Any]], frozenset({("a", (1,))})),
        (Mapping[str, Sequence[int]], {"a": [1]}),
        (Access, Access.READ | Access.WRITE),
        (Access, Access(0)),
        (Literal[True], True),
        (bytearray, bytearray(b"a")),
        (datetime.date, datetime.date(2024, 2, 29)),
        (Annotated[list[int], msgspec.Meta(max_length=1)], [1]),
    ],
)
def test_a_field_has_msgspecs_bytes_and_comes_back(annotation, value):
    cls = holder(annotation)
    assert cls(value).encode() == msgspec.msgpack.encode([value])
    assert repr(cls.decode(cls(value).encode()).value) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "value", "text"),
    [
        (Annotated[int, msgspec.Meta(ge=0)], -1, "value: expected a number >= 0, got -1"),
        (Annotated[str, msgspec.Meta(pattern="^a")] | None, "b", "value: expected a str that"),
        (Annotated[set[int], msgspec.Meta(min_length=2)], {1}, "value: expected a length of"),
        (list[Annotated[float, msgspec.Meta(lt=1)]], [0.0] * 9 + [1.0], r"value\[9\]: expected"),
        (Plain, Plain("a"), "value.size: expected int"),
        (Box[int], Box("a"), "value.content: expected int"),
        (Span, Span("a"), "value.start: expected int"),
        (Span, (1, 2.0, 3), "value.*expected"),
        (Named, {}, "value.*required"),
        (Options, {"depth": "a"}, "value.depth: expected int"),
        (set[int], {"a"}, r"value\[0\]: expected int"),
        (Literal[True], False, "value: expected True"),
    ],
)
def test_a_wrong_value_is_refused_in_both_directions(annotation, value, text):
    cls = holder(annotation)
    with pytest.raises(w.EncodeError, match=f"Holder.{text}"):
        cls(value).encode()
    with pytest.raises(w.DecodeError, match=f"Holder.{text}"):
        cls.decode(msgspec.msgpack.encode([value]))


def test_a_mistyped_key_or_another_class_is_not_sent():
    with pytest.raises(w.EncodeError, match="unknown field 'dept'"):
        holder(Options)({"dept": 1}).encode()
    with pytest.raises(w.EncodeError, match="expected Plain, got Frozen"):
        holder(Plain)(Frozen()).encode()
    assert holder(Mapping[str, int])(types.MappingProxyType({})).encode() == packb([{}])


def test_an_array_field_shares_its_frame():
    cls = holder(np.ndarray | None)
    frames = [bytearray(frame) for frame in cls(np.ones((10, 10), np.float32)).encode_frames()]
    array = cls.decode_frames(frames).value
    assert (type(array), array.shape, array.sum()) == (np.ndarray, (10, 10), 100)
    array[:] = 0
    assert not any(frames[1])


def test_the_marks_are_public():
    ids = holder(Annotated[list[int], w.PROMPT])
    assert ids.decode(packb([[1]]), token_arrays=True).value.typecode == "i"
    assert holder(Annotated[list[int], w.UNORDERED])({1}).encode() == packb([[1]])


@pytest.mark.parametrize("slots", [False, True])
def test_a_wire_class_may_be_frozen(slots):
    class Family(w.Wire, layout="tagged", family=True):
        __slots__ = ()

    @dataclass(frozen=True, slots=slots)
    class Rank(Family):
        index: int

    @dataclass(slots=slots)
    class Thawed(Family):
        index: int

    rank = Family.decode_frames([packb(["Rank", 1, "newer"]), b"spare"])
    assert {rank} == {Rank(1)}
    assert dataclasses.replace(rank, index=2).encode_frames() == [
        packb(["Rank", 2, "newer"]),
        b"spare",
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        rank.index = 2
    Thawed(1).index = 2
    assert dataclass(frozen=True)(type("FrozenReply", (w.ControlOutput,), {}))().rid is None


@pytest.mark.parametrize("base", [w.Wire, w.ControlOutput])
def test_without_eq_an_instance_equals_only_itself(base):
    @dataclass(eq=False, kw_only=True)
    class Unique(base):
        size: int = 0

    class Undecorated(base):
        pass

    one, other = Unique(), Unique()
    assert one == one != other
    assert len({one, other, one}) == 2
    assert Undecorated() == Undecorated()


def test_two_classes_of_one_module_cannot_share_a_tag():
    class Family(w.Wire, layout="tagged", family=True):
        pass

    @dataclass(slots=True)
    class First(Family, tag="same"):
        pass

    for base in Family, First:
        with pytest.raises(w.DeclarationError, match="Second: First has the tag 'same'"):
            types.new_class(
                "Second", (base,), {"tag": "same"}, lambda body: body.update(__module__=__name__)
            )
    assert type(Family.decode(packb(["same"]))) is First


def test_a_map_with_a_tag_is_tagged():
    @dataclass(slots=True)
    class Stored(w.Wire, layout="map", tag="X"):
        size: int

    assert Stored(1).encode() == packb({"type": "X", "size": 1})
    for sent in {"type": "X", "size": 1}, {"size": 1, "type": "X"}, {"size": 1}:
        assert Stored.decode(packb(sent)).encode() == Stored(1).encode()
    with pytest.raises(w.UnknownTagError):
        Stored.decode(packb({"type": "Y", "size": 1}))


def test_a_family_of_maps_that_omit_their_defaults():
    class Event(w.Wire, layout="map", family=True, tag_field="kind", omit_defaults=True):
        __slots__ = ()

    @dataclass(slots=True)
    class Added(Event):
        size: int = 0
        names: list[str] = field(default_factory=list)

    @dataclass(slots=True)
    class Cleared(Event):
        pass

    assert Added().encode() == packb({"kind": "Added"})
    assert Event.decode(packb({"size": 2, "kind": "Added"})) == Added(2)
    newer = packb({"kind": "Added", "names": ["a"], "newer": 1})
    assert Event.decode(newer).encode() == newer
    with pytest.raises(w.DecodeError, match="under 'kind', got no such key"):
        Event.decode(packb({"size": 2}))
    with pytest.raises(w.DecodeError, match="a second tag, 'Cleared'"):
        Event.decode(b"\x82" + b"".join(map(packb, ["kind", "Added", "kind", Cleared.tag()])))


WITHOUT_MSGSPEC = """
import dataclasses, sys, typing
sys.modules["msgspec"] = None
import ts_wire

@dataclasses.dataclass
class Plain:
    span: typing.NamedTuple("Span", [("start", int)])

@dataclasses.dataclass(frozen=True)
class Holder(ts_wire.Wire):
    value: dict[frozenset[int], Plain]

data = Holder({frozenset({1}): Plain((2,))}).encode()
assert Holder.decode(data).value[frozenset({1})].span.start == 2
"""


def test_none_of_it_needs_msgspec():
    subprocess.run([sys.executable, "-c", WITHOUT_MSGSPEC], check=True)
