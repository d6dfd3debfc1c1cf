import array
import pickle
import sys
import traceback
import tracemalloc

import pytest
from msgpack import ExtType, packb

import ts_wire as w
from tests.support import VECTORS, from_hex

pytestmark = pytest.mark.usefixtures("backend")
FLUSHED = ["FlushCacheReqOutput", None, None, True]
CALL = bytes.fromhex("9301a16d91")  # ControlCall(1, "m", [ and one value to come


def refusal(cls, *frames, expected=w.DecodeError, **options):
    with pytest.raises(expected) as caught:
        cls.decode_frames(list(frames), **options)
    return caught.value


def test_an_error_names_the_field_what_came_and_the_byte():
    data = packb(["InitWeightsUpdateGroupReqInput", None, None, "192.0.2.10", "29500", 1, 9])
    error = refusal(w.ControlRequest, data)
    assert str(error) == (
        "InitWeightsUpdateGroupReqInput.master_port: expected int, got str '29500' (byte 45)"
    )
    assert (error.path, error.offset) == (("InitWeightsUpdateGroupReqInput", "master_port"), 45)
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.path, copy.offset) == (str(error), error.path, error.offset)


@pytest.mark.parametrize(
    ("cls", "value", "text"),
    [
        (w.Message, [*FLUSHED[:3], 1], "FlushCacheReqOutput.success: expected bool, got int 1"),
        (w.Message, [*FLUSHED[:3], "new", True], "FlushCacheReqOutput.success: expected bool"),
        (w.Message, FLUSHED[:3], "FlushCacheReqOutput.success: a required field is missing"),
        (w.Message, ["PickleWrapper", "a"], "PickleWrapper.data: expected bytes, got str 'a'"),
        (w.Message, ["AbortReq", b"a"], "AbortReq.rid: expected str or list[str] or nil, got byt"),
        (w.Message, ["ProfileReq", None, None, 3], "ProfileReq.type: expected ProfileReqType"),
        (w.Message, [], "Message: expected a tag (str) as the first item, got an empty array"),
        (w.Message, [1], "Message: expected a tag (str) as the first item, got int 1"),
        (w.Message, {}, "Message: expected Message, got map of 0 entries"),
        (w.SamplingParams, [True], "SamplingParams.max_new_tokens: expected int or nil, got bool"),
        (w.SamplingParams, [1.0], "SamplingParams.max_new_tokens: expected int or nil, got float"),
        (w.SamplingParams, [1, None, [*range(50), None]], "SamplingParams.stop_token_ids[50]: "),
        (w.MultimodalDataItem, [1, 1, 1, [[1]]], "MultimodalDataItem.offsets[0]: expected tuple"),
        (w.HandshakeInitMessage, {}, "HandshakeInitMessage.addresses: a required field is missing"),
        (w.ReadyMessage, {"local": 1}, "ReadyMessage.local: expected bool or nil, got int 1"),
    ],
)
def test_a_wrong_value_is_refused(cls, value, text):
    assert str(refusal(cls, packb(value))).startswith(text)


def test_an_unknown_tag_names_the_nearest():
    error = refusal(w.ControlOutput, packb(["FlushCacheOutput"]), expected=w.UnknownTagError)
    assert error.tag == "FlushCacheOutput"
    assert "the nearest known one is 'FlushCacheReqOutput' (byte 1)" in str(error)
    refusal(w.ControlRequest, packb(FLUSHED), expected=w.UnknownTagError)
    refusal(w.IsSleepingReqOutput, packb(FLUSHED), expected=w.UnknownTagError)


def test_text_from_the_wire_is_escaped_and_short():
    hostile = "\x1b[2J\n" + "x" * 10_000
    for value in [hostile], [*FLUSHED[:3], hostile], ["SetInternalStateReq", None, None, {1: 2}]:
        text = str(refusal(w.Message, packb(value)))
        assert text.isprintable()
        assert len(text) < 250


def test_every_cut_is_refused_with_an_offset():
    for vector in VECTORS[-21:]:
        payload, *rest = from_hex(vector["frames"])
        for size in range(len(payload)):
            cls = getattr(w, vector["type"])
            error = refusal(cls, payload[:size], *rest, expected=w.TruncatedError)
            assert 0 <= error.offset <= size


def test_trailing_bytes_and_invalid_text_have_offsets():
    data = packb(FLUSHED)
    assert refusal(w.Message, data + b"\xc0").offset == len(data)
    error = refusal(w.ControlCall, CALL + b"\xa3a\xff!")
    assert (error.path, error.offset) == (("ControlCall", "args", 0), 5)
    assert "not valid UTF-8: invalid start byte at byte 7" in str(error)
    assert "0xc1" in str(refusal(w.ControlCall, CALL + b"\xc1"))


@pytest.mark.parametrize("first", [0xC6, 0xC9, 0xDB, 0xDD, 0xDF])
def test_a_header_cannot_announce_more_than_there_is(first):
    data = CALL + bytes([first]) + b"\xff" * 4 + bytes(100)
    assert refusal(w.ControlCall, data, expected=w.TruncatedError).offset == 5


def test_nested_headers_do_not_multiply_memory():
    size, levels = 100_000, 100
    headers = [b"\xdd" + (size + 5 * level).to_bytes(4, "big") for level in reversed(range(levels))]
    data = CALL + b"".join(headers) + bytes(size)
    tracemalloc.start()
    refusal(w.ControlCall, data, expected=w.TruncatedError)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * len(data)


@pytest.mark.parametrize("level", [b"\x91", b"\x81\x00"])
@pytest.mark.parametrize("start", [CALL, b"\x94\x01\xa1m\x90", CALL + b"\x81"])
@pytest.mark.parametrize("recursion_limit", [None, 1_000_000])
def test_deep_nesting_is_a_limit_error(level, start, recursion_limit):
    original = sys.getrecursionlimit()
    sys.setrecursionlimit(recursion_limit or original)
    try:
        is_map_key = start.endswith(b"\x81") and level != b"\x91"
        data = start + level * 100_000 + b"\xc0\xc0"
        refusal(w.ControlCall, data, expected=w.DecodeError if is_map_key else w.LimitError)
    finally:
        sys.setrecursionlimit(original)


def test_deep_nesting_is_a_limit_error_with_little_stack_left():
    def descend():
        try:
            return descend()
        except RecursionError:
            return w.ControlCall.decode(CALL + b"\x91" * 100_000 + b"\xc0")

    with pytest.raises(w.LimitError):
        descend()


def test_limits_are_exact_and_adjustable():
    def nested(levels):
        return CALL + b"\x91" * (levels - 2) + b"\xc0"

    assert w.ControlCall.decode(nested(128)).encode() == nested(128)
    refusal(w.ControlCall, nested(129), expected=w.LimitError)
    deepest = w.Limits(max_depth=256)
    assert w.ControlCall.decode(nested(256), limits=deepest).encode(limits=deepest) == nested(256)
    data = packb(FLUSHED)
    assert w.Message.decode(data, limits=w.Limits(max_values=4, max_bytes=len(data), max_depth=1))
    for limits in w.Limits(max_values=3), w.Limits(max_bytes=len(data) - 1):
        refusal(w.Message, data, expected=w.LimitError, limits=limits)
    assert w.Limits() == w.Limits(max_depth=128, max_values=2**26, max_bytes=2**31)
    with pytest.raises(ValueError, match="max_depth must be an integer from 1 to 256"):
        w.Limits(max_depth=257)


def test_too_many_values_are_refused_at_the_header():
    count = 2**26
    data = CALL + b"\xdd" + count.to_bytes(4, "big") + bytes(count)
    assert refusal(w.ControlCall, data, expected=w.LimitError).offset == 5


def test_keys_inside_any():
    assert w.ControlCall.decode(CALL + b"\x81\x92\x01\x91\x02\xc0").args == [{(1, (2,)): None}]
    assert "expected a map key" in str(refusal(w.ControlCall, CALL + b"\x81\x91\x80\xc0"))


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


def test_pickles_are_never_loaded():
    bomb = pickle.dumps(Bomb())
    for cls in w.Message, w.ReadyMessage:
        assert "this is a pickle" in str(refusal(cls, bomb))
    assert w.Message.decode(packb(["PickleWrapper", bomb])).data == bomb
    assert w.ControlCall.decode(CALL + packb(ExtType(1, bomb))).args == [w.Ext(1, bomb)]


def test_decoding_does_not_normalise():
    params = w.SamplingParams.decode(packb([None, "end", [3, 1, 3], 0, 1.0, 1]))
    assert params == w.SamplingParams(stop="end", stop_token_ids=[3, 1, 3], temperature=0, top_k=1)
    assert type(params.temperature) is float


def test_defaults_are_not_shared():
    first, second = (w.HandshakeAddresses.decode(b"\x80") for _ in range(2))
    first.inputs.append("a")
    assert second.inputs == []


def test_any_buffer_decodes():
    data = packb(FLUSHED)
    strided = memoryview(bytes(byte for each in data for byte in (each, 0)))[::2]
    for buffer in bytearray(data), memoryview(data), array.array("b", data), strided:
        assert w.Message.decode(buffer) == w.FlushCacheReqOutput(success=True)
    assert w.Message.decode_frames((data,)) == w.Message.decode(data=data)


@pytest.mark.parametrize("wrong", ["text", None, 5, [b"\x90"]])
def test_what_is_no_buffer_is_a_decode_error(wrong):
    with pytest.raises(w.DecodeError, match="expected a bytes-like object"):
        w.Message.decode(wrong)


@pytest.mark.parametrize("wrong", [b"\x90", [], None, [None]])
def test_what_is_no_list_of_frames_is_a_decode_error(wrong):
    with pytest.raises(w.DecodeError, match="expected a"):
        w.Message.decode_frames(wrong)


@pytest.mark.parametrize(
    ("tensor", "text"),
    [
        (["uint8", [4], 0], "frame index 0 is invalid"),
        (["uint8", [4], -1], "frame index -1 is invalid"),
        (["uint8", [4], True], "feature.data: expected ext type 3 or a frame index, got bool"),
        (["uint8", [4], 2], "frame index 2 is past the end"),
        (["uint8", [-4], 1], "a shape cannot have a dimension of -4"),
        (["uint8", None, 1], "feature.shape: expected a shape, got nil"),
        (["uint8", [1] * 65, 1], "at most 64 dimensions"),
        (["uint8", [2**62] * 64, 1], "over 2**64 bytes"),
        (["float32", [4], 1], "float32 of shape [4] takes 16 bytes, but the data has 4"),
        (["uint8", [], ExtType(3, b"")], "takes 1 byte, but the data has 0"),
        (["|O", [4], 1], "unsupported dtype '|O'"),
        (["load", [4], 1], "unsupported dtype 'load'"),
        (["uint8", [1], ExtType(1, b"x")], "got ext type 1"),
        (["uint8", [4]], "expected tensor [dtype, shape, data], got array of 2 items"),
    ],
)
def test_a_broken_tensor_is_refused(tensor, text):
    error = refusal(w.MultimodalDataItem, packb([1, None, None, None, tensor]), b"abcd")
    assert text in str(error)
    assert error.path[:2] == ("MultimodalDataItem", "feature")


def test_a_traceback_does_not_repeat_the_path():
    error = refusal(w.ControlCall, CALL + b"\x91" * 100 + b"\xc1")
    assert len(traceback.extract_tb(error.__traceback__)) < 12
