"""The strategies and the JSON form, on Structs, dataclasses and every type of field."""

import dataclasses
import json
from typing import Annotated

import msgspec
import numpy
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from msgspec import Meta

from tests.schema import made_up
from ts_wire.codec import plan
from ts_wire.codec.annotations import node_of
from ts_wire.codec.json_form import from_json, to_json
from ts_wire.testing.generation.choices import GaveUpError, SeededChoices
from ts_wire.testing.generation.values import Values
from ts_wire.testing.strategies import damaged, encodings, messages


def decode(payload, cls):
    return (
        cls.decode(payload) if cls is made_up.Trainer else msgspec.msgpack.decode(payload, type=cls)
    )


@pytest.mark.parametrize("sensible", [False, True])
@pytest.mark.parametrize("name", ["Request", "Stamp", "Sampling", "Boxed", "Labels", "Trainer"])
@settings(max_examples=8)
@given(data=st.data())
def test_msgspec_reads_every_encoding_and_json_gives_it_back(name, sensible, data):
    cls = getattr(made_up, name)
    message = data.draw(messages(cls, sensible=sensible))
    if name != "Labels":  # a plain dict does not say its type
        (payload,) = data.draw(encodings(message))
        assert decode(payload, cls) == message
        assert data.draw(damaged(message)) != []
    text = json.dumps(to_json(message), allow_nan=False)
    parsed = from_json(node_of(cls, plan.MSGSPEC), json.loads(text))
    assert (parsed, type(parsed)) == (message, type(message))


@pytest.mark.parametrize(
    ("type_", "meta"),
    [
        (int, Meta(gt=2**62, multiple_of=1000)),
        (int, Meta(ge=5, le=5)),
        (float, Meta(gt=0, lt=1e-300)),
        (float, Meta(lt=-1e300)),
        (float, Meta(ge=1, multiple_of=0.25)),
        (str, Meta(min_length=40)),
        (bytes, Meta(max_length=0)),
        (dict[bool, int], Meta(min_length=2)),
        (tuple[int, ...], Meta(min_length=20, max_length=21)),
    ],
)
def test_constraints_are_kept(type_, meta):
    annotation = Annotated[type_, meta]
    for seed in range(20):
        value = Values().make(SeededChoices(seed), node_of(annotation, plan.MSGSPEC))
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=annotation) == value


def test_constraints_that_nothing_keeps_are_named():
    node = node_of(Annotated[set[bool], Meta(min_length=3)], plan.MSGSPEC)
    with pytest.raises(GaveUpError, match=r"found no set\[bool\] that keeps"):
        Values().make(SeededChoices(0), node)


def test_bounds_and_several_flags_are_reached():
    search = settings(max_examples=1000, phases=[Phase.generate])
    fixed = {"ids": [1], "sampling": made_up.Sampling(), "span": None, "labels": {}}
    found = find(
        messages(made_up.Submit, **fixed), lambda m: m.rank == 63 and m.access == 3, settings=search
    )
    assert found.ids == [1]


@dataclasses.dataclass
class Picky:
    size: int
    note: str = ""
    magic: int = 0x5EED

    def __post_init__(self):
        if self.magic != 0x5EED or not 0 <= self.size <= 4096:
            raise ValueError("no")


def test_a_class_that_refuses_some_values_gets_the_others():
    search = settings(phases=[Phase.generate])
    assert find(messages(Picky), lambda m: m.note and m.size, settings=search).magic == 0x5EED


@settings(max_examples=8)
@given(messages(made_up.Hooked), st.data())
def test_arrays_go_as_engines_send_them_and_other_classes_by_hook(message, data):
    assert (type(message.data), message.handle) == (numpy.ndarray, None)
    dtype, shape, body = msgspec.msgpack.decode(data.draw(encodings(message))[0])["data"]
    assert (numpy.dtype(dtype), tuple(shape)) == (message.data.dtype, message.data.shape)
    assert (body.code, body.data) == (3, message.data.tobytes())
    message.handle = made_up.Handle()
    (payload,) = data.draw(encodings(message, enc_hook=lambda each: type(each).__name__))
    assert msgspec.msgpack.decode(payload)["handle"] == "Handle"


class Leaf(msgspec.Struct, tag=True):
    pass


class Fork(msgspec.Struct, tag=True):
    first: "Fork | Leaf"
    second: "Fork | Leaf"
    third: "Fork | Leaf"


class Endless(msgspec.Struct):
    inner: "Endless"


def test_a_tree_ends_or_is_called_endless():
    choices = SeededChoices(0)
    assert all(Values().make(choices, node_of(Fork, plan.MSGSPEC)).first for _ in range(5))
    with pytest.raises(GaveUpError, match="every Endless holds another"):
        Values().make(choices, node_of(Endless, plan.MSGSPEC))
