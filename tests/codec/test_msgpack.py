"""ts_wire.msgpack: what it shares with msgspec, and what it adds."""

import dataclasses
import datetime
import enum
import gc
import os
import pickle
import subprocess
import sys
from collections import OrderedDict
from random import Random
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict, TypeVar

import msgspec
import pytest
from hypothesis import given, settings, strategies
from msgspec import Struct

import ts_wire as w
from fuzz.against_msgspec import compare_everything
from ts_wire import msgpack

pytestmark = pytest.mark.usefixtures("backend")
T = TypeVar("T")
checked = msgpack.Encoder(check=True).encode


@settings(max_examples=int(os.environ.get("TS_WIRE_EXAMPLES", 120)))
@given(strategies.integers(0, 1 << 32))
def test_no_difference_from_msgspec_on_any_type_value_or_damage(seed):
    compare_everything(Random(seed))


class Level(enum.IntEnum):
    LOW = 0


class Sampling(Struct, array_like=True):
    temperature: float = 1.0
    ignore_eos: bool = False
    stops: set[int] | None = None
    level: Level = Level.LOW
    top_k: Annotated[int, msgspec.Meta(ge=-1)] = -1


class Job(Struct, tag=True):
    ids: list[int]
    sampling: Sampling | None = None
    extra: Any = None


class LaterJob(Job):
    pass


class Box(Struct, Generic[T]):
    content: T


class Crate(Struct):
    box: Box[int]
    job: Job | None = None


class Span(NamedTuple):
    start: int


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Job([1], Sampling(ignore_eos=1)), "Job.sampling.ignore_eos: expected bool, got int 1"),
        (Job([1, 2.0]), "Job.ids[1]: expected int, got float 2.0"),
        (Job([], Sampling(stops={"a"})), "Job.sampling.stops[0]: expected int, got str 'a'"),
        (Sampling(level=7), "Sampling.level: expected Level (one of 0), got int 7"),
        (Sampling(top_k=-2), "Sampling.top_k: expected a number >= -1, got -2"),
        (Job([], ["hot"]), "Job.sampling.temperature: expected float, got str 'hot'"),
        (Job([], extra={"k": Job(None)}), "Job.extra['k'].ids: expected list[int], got nil"),
        (Crate(Box("a")), "Crate.box.content: expected int, got str 'a'"),
        (Crate(Box(1), LaterJob([])), "Crate.job: unknown tag 'LaterJob'"),
        (Crate(msgspec.Raw(b"")), "Crate.box: cut off"),
        ([Span("a")], "[0].start: expected int, got str 'a'"),
    ],
)
def test_check_refuses_what_the_peer_would_and_names_the_place(value, text):
    assert msgpack.encode(value) == msgspec.msgpack.encode(value)
    with pytest.raises(w.EncodeError) as caught:
        checked(value)
    assert text in str(caught.value)
    assert isinstance(caught.value, msgspec.EncodeError)


def test_check_changes_no_byte_and_calls_each_hook_once():
    asked = []
    value = Job((1, 2j), Sampling(temperature=1, stops=[3], level=0))
    data = msgpack.encode(value, enc_hook=lambda each: asked.append(each) or 2, check=True)
    assert data == msgspec.msgpack.encode(value, enc_hook=lambda _: 2)
    assert asked == [2j]


def test_a_class_that_no_decoder_can_read_is_written_all_the_same():
    class Local(Struct):
        value: "Unknown"  # noqa: F821

    assert checked(Local(1)) == msgpack.encode(Local(1)) == msgspec.msgpack.encode(Local(1))
    with pytest.raises(w.DeclarationError, match=r"Local\.value: cannot resolve"):
        msgpack.Decoder(Local)


def test_errors_are_ours_and_msgspecs_and_can_be_sent_to_another_process():
    with pytest.raises(msgspec.ValidationError) as caught:
        msgpack.decode(msgpack.encode(Job([1, "a"])), type=Job)
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert type(error) is type(caught.value)
        assert isinstance(error, w.DecodeError)
        assert str(error) == "Job.ids[1]: expected int, got str 'a' (byte 16)"
        assert (error.path, error.offset) == (("Job", "ids", 1), 16)
    for value, builtin in (2**64, OverflowError), ("\ud800", UnicodeEncodeError), (2j, TypeError):
        with pytest.raises(builtin, match=r"\[0\]: ") as caught:
            msgpack.encode([value])
        assert isinstance(caught.value, w.EncodeError)


@pytest.mark.parametrize(
    "limits", [w.Limits(max_depth=2), w.Limits(max_values=5), w.Limits(max_bytes=9)]
)
def test_limits_hold_in_both_directions(limits):
    value = [Sampling(stops={1})]
    with pytest.raises(w.EncodeError, match="Limits"):
        msgpack.encode(value, limits=limits)
    with pytest.raises(w.LimitError) as caught:
        msgpack.decode(msgpack.encode(value), type=list[Sampling], limits=limits)
    assert isinstance(caught.value, msgspec.DecodeError)


def test_a_set_whose_items_were_chosen_to_collide_is_refused():
    honest = list(range(0, 3_000_000, 1000))
    assert msgpack.decode(msgpack.encode(honest), type=set[int]) == set(honest)
    # These nine integers hash alike, and so do all tuples of them.
    alike = [step * (2**61 - 1) for step in range(9)]
    hostile = [(a, b, c, d) for a in alike for b in alike for c in alike for d in alike]
    with pytest.raises(w.LimitError, match="this set's items collide"):
        msgpack.decode(msgpack.encode(hostile), type=set[tuple[int, ...]])


def test_containers_are_written_from_their_storage_as_msgspec_does():
    class Lying(list):
        def __iter__(self):
            return iter(())

    moved = OrderedDict(a=1, b=2)
    moved.move_to_end("a")
    worn = set(range(20))
    worn -= set(range(3, 18))
    for value in Lying([1]), moved, worn, [[], [1], [0.5], [], "a", -1, {-1}]:
        assert msgpack.encode(value) == msgspec.msgpack.encode(value)


@pytest.mark.parametrize("slots", [False, True])
def test_a_dataclass_is_written_from_what_its_instance_stores(slots):
    @dataclasses.dataclass(slots=slots)
    class Config:
        size: int = 1
        seed: dataclasses.InitVar[int] = 2
        derived: int = dataclasses.field(default=3, init=False)

    for encode in msgpack.encode, checked:
        assert encode(Config()) == msgspec.msgpack.encode(Config())


def test_enums_and_literals_with_far_apart_values():
    values = [-(2**63), -1, 0, 8, 16, 2**63 - 1]
    wide = enum.IntEnum("Wide", {f"V{index}": value for index, value in enumerate(values)})
    literal = Literal[tuple(values)]
    for kind in wide, literal, literal | Literal["a"]:
        assert [msgpack.decode(msgpack.encode(value), type=kind) for value in values] == values
        with pytest.raises(msgspec.ValidationError):
            msgpack.decode(b"\x07", type=kind)


def test_a_hook_may_drop_what_is_being_written():
    job = Job([1], extra=[2j, "kept" * 100])

    def hook(_):
        job.extra = None
        gc.collect()
        return 2

    assert msgpack.decode(msgpack.encode([job], enc_hook=hook))[0]["extra"] == [2, "kept" * 100]


def test_a_struct_is_never_seen_half_built():
    seen = []

    class Pair(Struct):
        first: complex
        second: int

    def hook(cls, value):
        seen.extend(each for each in gc.get_objects() if type(each) is Pair)
        return complex(value)

    assert msgpack.decode(b"\x82\xa5first\x01\xa6second\x02", type=Pair, dec_hook=hook).second == 2
    assert seen == []


def test_a_wire_class_keeps_its_layout_and_its_checks():
    reply = w.FlushCacheReqOutput(success=True)
    data = msgpack.encode([reply])
    assert data == b"\x91" + reply.encode()
    assert msgpack.decode(data, type=list[w.ControlOutput]) == [reply]
    with pytest.raises(msgspec.EncodeError, match="expected bool"):
        msgpack.encode(w.FlushCacheReqOutput(success=1))


def test_a_typed_dict_keeps_the_order_of_the_wire():
    class Point(TypedDict, total=False):
        x: int
        y: int
        z: int

    assert list(msgpack.decode(msgpack.encode({"y": 1, "w": 0, "x": 2}), type=Point)) == ["y", "x"]


def test_only_times_and_the_like_are_handed_to_msgspec(monkeypatch):
    from ts_wire.codec import msgspec_bridge

    @dataclasses.dataclass
    class Entry:
        job: Job
        day: datetime.date

    handed = []
    write = msgspec_bridge.write_delegated
    monkeypatch.setattr(
        msgspec_bridge, "write_delegated", lambda value, *how: handed.append(value) or write(value)
    )
    entry = Entry(Job([1], Sampling(stops={2})), datetime.date(2024, 2, 29))
    assert msgpack.decode(checked(entry), type=Entry) == entry
    assert handed == [entry.day]


def test_the_reference_warns_once_and_a_missing_msgspec_is_named(backend):
    program = "from ts_wire import msgpack; msgpack.encode(1); msgpack.Decoder().decode(b'1')"
    if backend == "native":
        program = f"import sys; sys.modules['msgspec'] = None; {program}"
    environment = os.environ | {"TS_WIRE_BACKEND": backend}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    expected = b"far slower than msgspec" if backend == "python" else b"pip install msgspec"
    assert done.stderr.count(b"Warning: ") == (backend == "python")
    assert expected in done.stderr
