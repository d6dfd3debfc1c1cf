import array
import collections
import dataclasses
import enum
import mmap
from pathlib import Path, PurePosixPath

import msgpack
import pytest

import ts_wire as w

pytestmark = pytest.mark.usefixtures("backend")


def refusal(message, **options):
    with pytest.raises(w.EncodeError) as caught:
        message.encode(**options)
    return caught.value


def state(value):
    return w.SetInternalStateReq(server_args={"key": value})


def update(**changes):
    fields = {"names": ["a"], "dtype_names": ["float32"], "shapes": [[1]], "weight_version": None}
    return w.UpdateWeightsFromDistributedReqInput(**fields | changes)


def request(**fields):
    return w.TokenizedGenerateReqInput(sampling_params=w.SamplingParams(), **fields)


@pytest.mark.parametrize(
    ("message", "text"),
    [
        (update(weight_version=7), ".weight_version: expected str or nil, got int 7"),
        (update(rid=1.5), ".rid: expected str or list[str] or nil, got float 1.5"),
        (update(names="abc"), ".names: expected list[str], got str 'abc'"),
        (update(names=None), ".names: expected list[str], got None"),
        (update(names=["a", b"b"]), ".names[1]: expected str, got bytes b'b'"),
        (update(names=iter("a")), ".names: expected list[str], got "),
        (update(names={"a"}), ".names: expected list[str], got a set: the order"),
        (update(shapes=[[1], [2, True]]), ".shapes[1][1]: expected int, got bool True"),
        (update(shapes=[b"\x01"]), ".shapes[0]: expected list[int], got bytes"),
        (request(input_ids=[*range(99), 1.0]), ".input_ids[99]: expected int, got float 1.0"),
        (w.FlushCacheReqOutput(success=1), ".success: expected bool, got int 1"),
        (w.SamplingParams(temperature=True), ".temperature: expected float, got bool True"),
        (w.SamplingParams(temperature=10**400), ".temperature: int <1329 bits> is too large"),
        (w.SamplingParams(logit_bias={5: 1.0}), ".logit_bias[5]: expected str, got int 5"),
        (w.PauseSchedulerReqInput(mode="x"), ".mode: expected one of 'abort', 'wait', 'keep', got"),
        (w.ProfileReq(type=3), ".type: expected ProfileReqType (one of 1, 2), got int 3"),
        (w.ProfileReq(type=True), ".type: expected ProfileReqType (one of 1, 2), got bool"),
        (w.ProfileReq(type=w.BlockReqType.BLOCK), ".type: expected ProfileReqType (one of 1, 2)"),
        (w.PickleWrapper(data="text"), ".data: expected bytes, got str 'text'"),
        (request(session_params=w.SamplingParams()), ".session_params: expected SessionParams or"),
        (request(session_params=[None] * 4), ".session_params: expected SessionParams or nil"),
        (w.MultimodalDataItem(modality=1, offsets=[(1, 2, 3)]), ".offsets[0]: expected tuple[int"),
        (w.MultimodalDataItem(modality=1, feature=[1.0]), ".feature: expected tensor or nil"),
        (state([{"a": 2**64}]), ".server_args['key'][0]['a']: int 18446744073709551616 is outside"),
        (state(-(2**63) - 1), ".server_args['key']: int -9223372036854775809 is outside"),
        (state("a\ud800"), r".server_args['key']: str has no UTF-8 form: lone surrogate '\ud800'"),
        (state(object()), ".server_args['key']: expected any msgpack value, got object"),
        (state(w.Ext(300, b"")), ".server_args['key']: an Ext holds a code from -128 to 127"),
    ],
)
def test_a_wrong_value_is_refused_with_its_place(message, text):
    assert str(refusal(message)).startswith(message.tag() + text)


def test_the_path_is_data_too():
    error = refusal(state([0, {7: 2**64}]))
    assert error.path == ("SetInternalStateReq", "server_args", "key", 1, 7)
    assert error.offset is None


def test_a_value_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    error = refusal(state(loop))
    assert "contains itself" in str(error)
    assert error.path[:3] == ("SetInternalStateReq", "server_args", "key")
    assert len(str(error)) < 200


def test_an_unset_field_is_named():
    message = w.FlushCacheReqOutput(success=True)
    message.encode()
    del message.success
    assert str(refusal(message)) == "FlushCacheReqOutput.success: the field is not set"


@pytest.mark.parametrize(("size", "text"), [(4 << 30, "4 GiB"), (3 << 30, "Limits.max_bytes")])
def test_huge_bytes_are_refused_without_being_read(size, text):
    untouched = mmap.mmap(-1, size, prot=mmap.PROT_READ)
    error = refusal(w.PickleWrapper(data=memoryview(untouched)))
    assert error.path == ("PickleWrapper", "data")
    assert text in str(error)


def test_a_huge_range_is_refused_before_it_is_a_list():
    assert "Limits.max_values" in str(refusal(request(input_ids=range(10**12))))


@dataclasses.dataclass(slots=True)
class Shapes(w.Wire):
    shapes: list[list[int]]


def test_limits_apply_to_encoding():
    message = Shapes([[1, 2], [3]])
    size = len(message.encode())
    assert message.encode(limits=w.Limits(max_depth=3, max_values=6, max_bytes=size))
    assert refusal(message, limits=w.Limits(max_depth=2)).path[1:] == ("shapes", 0)
    assert refusal(message, limits=w.Limits(max_values=5)).path[1:] == ("shapes", 1)
    assert "max_bytes" in str(refusal(message, limits=w.Limits(max_bytes=size - 1)))


class Name(str):
    def __str__(self):
        return "not this"


class Count(int):
    def __int__(self):
        return -1


class Mode(str, enum.Enum):
    WAIT = "wait"


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        (update(names=("a",), shapes=(range(3),)), update(shapes=[[0, 1, 2]])),
        (update(names={"a": 0}.keys(), shapes=collections.deque([(1,)])), update()),
        (update(names=[Name("a")], shapes=[[Count(1)]]), update()),
        (request(input_ids=array.array("h", [-300, 5])), request(input_ids=[-300, 5])),
        (w.SamplingParams(temperature=1), w.SamplingParams(temperature=1.0)),
        (w.SamplingParams(stop_token_ids={7}), w.SamplingParams(stop_token_ids=[7])),
        (
            w.ReleaseMemoryOccupationReqInput(tags=frozenset(["weights"])),
            w.ReleaseMemoryOccupationReqInput(tags=["weights"]),
        ),
        (
            w.UpdateWeightFromDiskReqInput(model_path=PurePosixPath("/ckpt")),
            w.UpdateWeightFromDiskReqInput(model_path="/ckpt"),
        ),
        (w.ProfileReq(type=2), w.ProfileReq(type=w.ProfileReqType.STOP_PROFILE)),
        (w.PauseSchedulerReqInput(mode=Mode.WAIT), w.PauseSchedulerReqInput(mode="wait")),
        (w.PickleWrapper(data=bytearray(b"ab")), w.PickleWrapper(data=b"ab")),
        (w.PickleWrapper(data=memoryview(b"a_b")[::2]), w.PickleWrapper(data=b"ab")),
        (
            w.MultimodalDataItem(modality=1, offsets=[[1, 2]]),
            w.MultimodalDataItem(modality=w.Modality.IMAGE, offsets=[(1, 2)]),
        ),
        (state([Path("a"), {3}, w.Modality.VIDEO]), state(["a", [3], 2])),
        (state(Shapes([[1]])), state([[[1]]])),
        (state(msgpack.ExtType(5, b"x")), state(w.Ext(5, b"x"))),
        (state(msgpack.Timestamp(1)), state(w.Ext(-1, b"\0\0\0\1"))),
    ],
)
def test_a_stand_in_is_written_as_the_plain_value(given, plain):
    assert given.encode() == plain.encode()


def test_an_ordered_dict_keeps_its_own_order():
    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    assert state(ordered).encode() == state({"b": 2, "a": 1}).encode()


@pytest.mark.parametrize("size", [0, 15, 16, 31, 32, 255, 256, 65535, 65536])
def test_headers_take_the_shortest_form(size):
    ints = [
        sign * (2**bits + step) for bits in range(63) for step in (-1, 0, 1) for sign in (1, -1)
    ]
    args = ["x" * size, "é" * size, b"x" * size, [0] * size, dict.fromkeys(range(size)), ints]
    call = w.ControlCall(call_id=2**64 - 1, method="m", args=args)
    assert call.encode() == msgpack.packb([2**64 - 1, "m", args])
    assert w.ControlCall.decode(call.encode()) == call


class Meddler:
    """A path that runs `action` in the middle of encoding."""

    def __init__(self, action):
        self.action = action

    def __fspath__(self):
        self.action()
        return "path"


@pytest.mark.parametrize("change", [list.clear, lambda items: items.extend(["x"] * 1000)])
def test_a_list_that_changes_size_is_refused(change):
    names = ["a" * 100, "b"]
    names.insert(1, Meddler(lambda: change(names)))
    assert str(refusal(update(names=names))).endswith(
        ".names: its size changed while it was being encoded"
    )


@pytest.mark.parametrize("change", [dict.clear, lambda entries: entries.update(z=1)])
def test_a_dict_that_changes_size_is_refused(change):
    entries = {"a": 1}
    entries["b" * 50] = [Meddler(lambda: change(entries)), "after"]
    assert "size changed" in str(refusal(state(entries)))


def test_a_field_that_is_replaced_meanwhile_is_written_whole():
    message = update()
    message.names = [Meddler(lambda: setattr(message, "names", [])), "b" * 99]
    assert message.encode() == update(names=["path", "b" * 99]).encode()


def test_encoding_may_be_re_entered():
    inner, results = request(input_ids=list(range(5000))), []
    outer = update(names=["a", Meddler(lambda: results.append(inner.encode())), "c"])
    assert outer.encode() == update(names=["a", "path", "c"]).encode()
    assert results == [inner.encode()]


def test_a_value_that_raises_is_an_encode_error():
    error = refusal(update(names=[Meddler(lambda: 1 / 0)]))
    assert error.path[1:] == ("names", 0)
    assert isinstance(error.__cause__, ZeroDivisionError)


def test_a_changed_message_encodes_its_new_values():
    message = w.Message.decode(update().encode())
    message.names.append("b")
    changed = dataclasses.replace(message, weight_version="2")
    assert changed.encode() == update(names=["a", "b"], weight_version="2").encode()
