"""Messages and families that users declare."""

import dataclasses
import enum
from dataclasses import InitVar, dataclass, field, make_dataclass
from typing import Annotated, Any, Literal, NewType, Optional

import pytest
from msgpack import packb

import ts_wire as w

pytestmark = pytest.mark.usefixtures("backend")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Trainer(w.Message, family=True):
    pass


@dataclass(slots=True, kw_only=True)
class Step(Trainer):
    number: int
    colour: Colour = Colour.RED


@dataclass
class Tree(Trainer, tag="tree"):
    label: int | float | str
    children: "list[Tree]" = field(default_factory=list)
    then: Trainer | w.ControlOutput | None = None


@dataclass(slots=True, kw_only=True)
class Reloaded(w.ControlOutput):
    success: bool


@dataclass(slots=True, kw_only=True)
class Reload(w.ControlRequest[Reloaded], w.MemoryBound):
    pass


def holder(annotation, *options, **class_options):
    return make_dataclass(
        "Holder", [("value", annotation, *options)], bases=(w.Wire,), **class_options
    )


def test_a_family_decodes_its_own_variants_only():
    assert Step(number=1).encode() == packb(["Step", 1, "red"])
    assert Trainer.decode(packb(["Step", 2, "blue"])) == Step(number=2, colour=Colour.BLUE)
    assert (Trainer.knows("tree"), Trainer.knows("Tree"), Trainer.knows("AbortReq")) == (1, 0, 0)
    with pytest.raises(w.UnknownTagError):
        Trainer.decode(w.AbortReq().encode())
    with pytest.raises(w.DeclarationError, match="Trainer is a family"):
        Trainer().encode()


def test_they_decode_beside_ours_and_leave_the_control_families_alone():
    tree = Tree(1, [Tree(1.0), Tree("a", then=w.FlushCacheReqOutput(success=True))], Step(number=3))
    assert repr(w.Message.decode(tree.encode())) == repr(tree)
    assert w.Message.decode(Reloaded(success=True).encode()) == Reloaded(success=True)
    assert not w.ControlOutput.knows("Reloaded")
    assert not w.ControlRequest.knows("Reload")
    assert Reload.reply_type() is Reloaded
    assert w.decode_request(w.encode_request(Reload())) == Reload()
    assert w.decode_output(w.encode_output(Reloaded(success=False))).outcome() == (False, "")


def test_our_tags_cannot_be_taken():
    @dataclass(slots=True, kw_only=True)
    class FlushCacheReqOutput(w.Message):
        other: str

    assert FlushCacheReqOutput.decode(packb(["FlushCacheReqOutput", "a"])).other == "a"
    ours = w.FlushCacheReqOutput(success=True)
    assert w.Message.decode(ours.encode()) == ours


def test_a_redefinition_takes_over_but_two_modules_cannot_share_a_tag():
    class Family(w.Wire, layout="tagged", family=True):
        pass

    for _ in range(2):
        latest = type("Ping", (Family,), {"__module__": "first"})
        assert type(Family.decode(packb(["Ping"]))) is latest
    rival = type("Ping", (Family,), {"__module__": "second"})
    with pytest.raises(w.UnknownTagError, match="declared in first and second"):
        Family.decode(packb(["Ping"]))
    assert type(rival.decode(packb(["Ping"]))) is rival
    assert not w.Message.knows("Ping")


def test_a_family_may_have_hundreds_of_variants():
    class Family(w.Wire, layout="tagged", family=True):
        pass

    variants = [type(f"Variant{number}", (Family,), {"__slots__": ()}) for number in range(300)]
    for _ in range(2):
        assert [type(Family.decode(cls().encode())) for cls in variants] == variants


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Optional[bytes], b"x"),  # noqa: UP045
        (Literal[1, "a", None], None),
        (Literal["a"] | Literal["b"], "b"),
        (NewType("Rank", int), 3),
        (Annotated[list[int], {"unhashable": True}], [1]),
        (dict[tuple[int, Any], Colour], {(1, (2,)): Colour.RED}),
        (tuple[()], ()),
        (tuple, (1, "a")),
        (list, [{}]),
        (w.SessionParams | w.ReadyMessage | int, w.ReadyMessage(local=True)),
        (list[list[float | None]], [[1.0, None], []]),
    ],
)
@pytest.mark.parametrize("slots", [False, True])
def test_what_the_codec_carries(annotation, value, slots):
    cls = holder(annotation, slots=slots)
    assert repr(cls.decode(cls(value).encode()).value) == repr(value)


@dataclass
class NotWire:
    number: int


@pytest.mark.parametrize(
    ("cls", "text"),
    [
        (holder(complex), "cannot carry complex"),
        (holder(set[list[int]]), "cannot be a map's key or a set's item"),
        (holder(dict[NotWire, int]), "cannot be a map's key"),
        (holder(list[int] | list[str]), "could not tell them apart"),
        (holder(w.TensorHandle | w.SessionParams), "could not tell them apart"),
        (holder(dict[list[int], int]), "cannot be a map's key"),
        (holder(Literal[1.5]), "must be integers or strings"),
        (holder("Missing"), "cannot resolve the annotation"),
        (holder(int, field(default=0, init=False)), "init=False"),
        (holder(InitVar[int]), "InitVar"),
        (type("Holder", (w.Wire,), {"__annotations__": {"value": int}}), "needs @dataclass"),
        (make_dataclass("Outer", [("x", holder(complex) | None)], bases=(w.Wire,)), "complex"),
    ],
)
def test_what_it_cannot_carry_fails_with_the_fields_name(cls, text):
    for _ in range(2):
        with pytest.raises(w.DeclarationError, match=f"Holder.value: .*{text}"):
            cls.decode(b"\x91\xc0")


def test_a_name_that_python_needs_can_be_a_wire_name():
    @dataclass
    class Clash(w.Wire, layout="map"):
        tag: str = ""

    @dataclass
    class Renamed(w.Wire, layout="map"):
        tag_: str = field(default="", metadata={"wire_name": "tag"})

    with pytest.raises(w.DeclarationError, match=r"Clash\.tag: the name would hide a method"):
        Clash().encode()
    assert Renamed("a").encode() == packb({"tag": "a"})
    assert Renamed.decode(packb({"tag": "b"})) == Renamed("b")


def test_a_class_keeps_its_own_behaviour():
    @dataclass(slots=True, kw_only=True)
    class Port(w.Wire):
        number: int

        def __post_init__(self):
            if self.number > 65535:
                raise ValueError("too high")

        @classmethod
        def decode(cls, data):
            return super(Port, cls).decode(bytes.fromhex(data))

    @dataclass(slots=True, kw_only=True)
    class NamedPort(Port):
        name: str = "http"

    assert NamedPort.decode("9150") == NamedPort(number=80)
    with pytest.raises(w.DecodeError, match="raised ValueError") as caught:
        Port.decode(packb([70000]).hex())
    assert isinstance(caught.value.__cause__, ValueError)


def test_a_constructor_stays_a_dataclass_constructor_once_the_class_is_in_use():
    @dataclass(slots=True)
    class Point(w.Wire):
        x: int
        y: int = 2
        rest: list[int] = field(default_factory=list)

    Point(1).encode()
    assert dataclasses.astuple(Point(y=5, x=1)) == (None, 1, 5, [])
    assert Point(1, 5) == Point(**{"".join("x"): 1, "y": 5})
    assert Point(x=1).rest is not Point(x=1).rest
    for arguments, text in ({}, "missing 1 required"), ({"x": 1, "z": 1}, "unexpected keyword"):
        with pytest.raises(TypeError, match=text):
            Point(**arguments)
    Point.note = "modified"
    assert Point(x=1) == Point(x=1) == Point(1)
    generated = Point.__init__
    Point.__init__ = lambda self, x: generated(self, x + 1)
    assert (Point(x=1).x, Point(x=1).x) == (2, 2)
