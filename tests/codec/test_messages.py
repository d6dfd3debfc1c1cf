import copy
import inspect
import os
import pickle
import subprocess
import sys

import pytest
from msgpack import packb

import ts_wire as w
from tests.support import ROOT
from ts_wire.codec.structs import only_stores_fields
from ts_wire.messages.catalog import STRUCTS

pytestmark = pytest.mark.usefixtures("backend")
REQUESTS = [cls for cls in STRUCTS.values() if issubclass(cls, w.ControlRequest)]


def test_each_request_has_its_own_reply():
    assert set(REQUESTS) == set(w.AnyControlRequest.__args__)
    assert {cls.reply_type() for cls in REQUESTS} == set(w.AnyControlOutput.__args__)
    assert len(REQUESTS) == len(w.AnyControlOutput.__args__)
    for cls in REQUESTS:
        assert cls.reply_type().tag() == cls.tag().removesuffix("Input") + "Output"
        assert w.ControlRequest.knows(cls.tag())
        assert w.ControlOutput.knows(cls.reply_type().tag())
        assert not w.ControlOutput.knows(cls.tag())


def test_weight_loads_and_memory_moves_are_memory_bound():
    marked = {cls.tag() for cls in REQUESTS if issubclass(cls, w.MemoryBound)}
    assert marked >= {tag for tag in STRUCTS if "Input" in tag and "MemoryOccupation" in tag} | {
        tag for tag in STRUCTS if "Input" in tag and tag.startswith("UpdateWeight")
    }
    assert w.FlushCacheReqInput.tag() not in marked


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (w.FlushCacheReqOutput(success=False), (False, "")),
        (w.PauseSchedulerReqOutput(success=False, message="draining"), (False, "draining")),
        (w.SetInternalStateReqOutput(updated=False, server_args={}), (False, "")),
        (w.IsSleepingReqOutput(is_sleeping=False), (True, "")),
        (w.ControlReplySlim(call_id=1, success=True), (True, "")),
    ],
)
def test_outcomes(reply, outcome):
    assert reply.outcome() == outcome


def test_every_struct_is_documented_and_on_the_fast_path():
    for cls in STRUCTS.values():
        assert not cls.__doc__.startswith(cls.__name__ + "(")
        assert only_stores_fields(cls)
        assert cls.__dictoffset__ == 0


def test_messages_behave_like_dataclasses():
    message = w.ReleaseMemoryOccupationReqInput(tags=["weights"])
    assert repr(message) == "ReleaseMemoryOccupationReqInput(tags=['weights'])"
    assert message != w.ResumeMemoryOccupationReqInput(tags=["weights"])
    assert copy.copy(message).tags is message.tags
    assert copy.deepcopy(message) == message
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        assert pickle.loads(pickle.dumps(message, protocol)) == message


def test_the_methods_behave_like_python_methods():
    message = w.AbortReq(rid="a")
    assert list(inspect.signature(message.encode).parameters) == ["limits"]
    assert list(inspect.signature(w.Message.decode).parameters) == [
        "data",
        "limits",
        "token_arrays",
    ]
    assert message.encode.__doc__.startswith("Return the payload")
    assert w.Message.decode.__doc__.startswith("Read one payload")
    encode, decode = pickle.loads(pickle.dumps((message.encode, w.Message.decode)))
    assert decode(encode()) == message.decode(w.AbortReq.encode(message)) == message
    with pytest.raises(TypeError):
        message.encode(1)


def batch(**changes):
    columns = {
        "rids": ["a", "b"],
        "output_ids": [[1], [2, 3]],
        "finished_reasons": ["", "stop"],
        "prompt_tokens": [4, 5],
        "completion_tokens": [6, 7],
        "cached_tokens": [8, 9],
        "output_token_logprobs_val": [[], [-0.5]],
        "output_token_logprobs_idx": [[], [2]],
    }
    return w.BatchTokenIDOutSlim(**columns | changes)


def test_rows_follow_the_columns():
    rows = batch(spec_verify_ct=[10, 11], output_top_logprobs_idx=[[], [[1]]]).rows()
    assert rows[1] == w.OutputRow(
        "b", [2, 3], "stop", 5, 7, 9, [-0.5], [2], spec_verify_ct=11, output_top_logprobs_idx=[[1]]
    )
    assert [row.rid for row in rows] == ["a", "b"]


@pytest.mark.parametrize(
    ("changes", "column"),
    [
        ({"cached_tokens": []}, "cached_tokens"),
        ({"output_ids": [[1]] * 3}, "output_ids"),
        ({"spec_verify_ct": [1]}, "spec_verify_ct"),
        ({"rids": None}, "output_ids"),
    ],
)
def test_ragged_columns_give_no_rows(changes, column):
    with pytest.raises(w.DecodeError, match=f"BatchTokenIDOutSlim.{column}: ragged column"):
        batch(**changes).rows()


@pytest.mark.parametrize(
    ("request_", "type_byte"),
    [
        (w.TokenizedGenerateReqInput(sampling_params=w.SamplingParams()), b"\0"),
        (w.Abort(rids=["a", "b"]), b"\1"),
        (w.FlushCacheReqInput(), b"\2"),
        (w.ControlCall(call_id=2**40, method="flush_cache", args=[]), b"\2"),
        (
            w.EncodeRequest(
                request_id="r",
                bootstrap_host="h",
                bootstrap_port=1,
                bootstrap_room=2,
                items=[
                    w.MultimodalDataItem(
                        modality=1, feature=w.TensorHandle("int8", [256], bytes(256))
                    )
                ],
            ),
            b"\3",
        ),
    ],
)
def test_requests_travel_behind_their_type_byte(request_, type_byte):
    frames = w.encode_request(request_)
    assert frames[0] == type_byte
    assert w.decode_request(frames) == request_
    assert w.decode_request(tuple(map(bytearray, frames))) == request_


def test_special_frames():
    assert w.encode_request(w.Abort(rids=["a"])) == [b"\1", packb(["a"])]
    assert w.encode_output(w.EngineDead()) == [b"ENGINE_CORE_DEAD"]
    assert w.decode_output([memoryview(b"ENGINE_CORE_DEAD")]) == w.EngineDead()
    wide_call = b"\xdc\x00\x03\x01\xa1m\x90"
    assert w.decode_request([b"\2", wide_call]) == w.ControlCall(call_id=1, method="m", args=[])


@pytest.mark.parametrize(
    ("function", "value", "text"),
    [
        (w.encode_request, w.AbortReq(), "AbortReq: not one of the gateway link's requests"),
        (w.encode_request, w.Abort(rids="ab"), r"Abort.rids: expected .*got str 'ab'"),
        (w.encode_output, w.FlushCacheReqInput(), "not one of the gateway link's outputs"),
        (w.decode_request, [b"\0"], "expected a type byte and a payload, got 1 frame"),
        (w.decode_request, [b"\4", b"\x90"], "expected a type byte from 00 to 03"),
        (w.decode_request, b"\0\x90", "expected a list of frames, got bytes"),
        (w.decode_request, [b"\0", packb(["AbortReq"])], "unknown tag 'AbortReq'"),
        (w.decode_request, [b"\1", packb([1])], r"Abort.rids\[0\]: expected str"),
        (w.decode_request, [b"\1", b"\x90", b""], "1 surplus frame"),
        (w.decode_request, [b"\2", b""], "cut off"),
        (w.decode_output, [packb(["FlushCacheReqInput"])], "unknown tag"),
        (w.decode_output, [b"ENGINE_CORE_DEAD", b""], "got int 69"),
        (w.decode_output, [], "got an empty one"),
    ],
)
def test_framing_errors(function, value, text):
    expected = w.EncodeError if function.__name__.startswith("encode") else w.DecodeError
    with pytest.raises(expected, match=text):
        function(value)


def test_values_are_appended_and_read_one_at_a_time():
    encoder = w.Encoder()
    encoder.write(w.AbortReq(rid="a"))
    with pytest.raises(w.EncodeError):
        encoder.write([1, "two"], list[int])
    encoder.write(1, float)
    encoder.write({"k": (1,)})
    decoder = w.Decoder(encoder.getvalue())
    with pytest.raises(w.UnknownTagError):
        decoder.read(w.ControlOutput)
    assert decoder.read(w.ControlOutput | w.AbortReq) == w.AbortReq(rid="a")
    with pytest.raises(w.DecodeError) as caught:
        decoder.read(int)
    assert caught.value.offset == decoder.offset == len(w.AbortReq(rid="a").encode())
    assert (decoder.read(float), decoder.at_end) == (1.0, False)
    assert (decoder.read(), decoder.at_end) == ({"k": [1]}, True)
    with pytest.raises(w.TruncatedError):
        decoder.read()
    encoder.clear()
    assert encoder.getvalue() == b""


def test_a_decoder_limits_each_value_not_the_buffer():
    decoder = w.Decoder(packb("abc") * 2 + packb("abcd"), limits=w.Limits(max_bytes=4))
    assert [decoder.read(), decoder.read()] == ["abc", "abc"]
    with pytest.raises(w.LimitError):
        decoder.read()


def test_importing_is_light_and_builds_no_plan(backend):
    program = (
        "import sys, ts_wire\n"
        "heavy = 'torch numpy zmq construct dpkt rich hypothesis msgspec'.split()\n"
        "print(ts_wire.BACKEND, [name for name in heavy if name in sys.modules],"
        " ts_wire.AbortReq.__wire__.struct)"
    )
    environment = os.environ | {"TS_WIRE_BACKEND": backend}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=ROOT)
    assert output.decode().split() == [backend, "[]", "None"]
