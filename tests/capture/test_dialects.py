"""vLLM, KV events and SGLang."""

import array
import json
import math
import struct

import msgpack
import pytest
from jsonschema import Draft202012Validator

import ts_wire as w
from tests.capture.builders import analyse, request, rules
from tests.cli.running import run
from tests.support import CAPTURES, DATA, ROOT
from ts_wire.capture import Capture, CapturedMessage

VLLM = CAPTURES / "vllm.pcap"
MESSAGES = list(Capture(VLLM))
ENTRIES = analyse(MESSAGES)[0]
REQUEST = next(entry for entry in ENTRIES if entry.tag == "EngineCoreRequest")
KV_LOG = DATA / "conversations" / "kv_multipart.log"


def job(rid):
    fields = msgpack.unpackb(REQUEST.message.frames[1])
    return CapturedMessage([b"\0", msgpack.packb([rid, *fields[1:]])], 0, "input", "frontend", 0)


def call(call_id, method, *args, engine=0):
    frames = [b"\3", msgpack.packb([0, call_id, method, args])]
    return CapturedMessage(frames, 0, "input", "frontend", engine)


def outputs(rows=(), utility=None, engine=0, version=None):
    payload = msgpack.packb([engine, rows, None, 1.0, utility, None, None, None, version])
    return CapturedMessage([payload], 0, "output", "engine")


def answer(call_id, result=None, engine=0):
    return outputs(utility=[call_id, None, [None, result]], engine=engine)


def tensor(dtype, code, values, shape):
    return [dtype, shape, msgpack.ExtType(3, struct.pack(f"<{len(values)}{code}", *values))]


def events(sequence, rank=0, topic=b""):
    payload = w.KVEventBatch(ts=1.0, events=[w.AllBlocksCleared()], attn_dp_rank=rank).encode()
    return CapturedMessage([topic, sequence.to_bytes(8, "big"), payload])


def test_every_message_of_vllm_is_named_and_only_its_failed_call_is_a_fault():
    result = run("inspect", "--json", VLLM)
    tags = [each["_tag"] for each in result.objects]
    counts = [tags.count(tag) for tag in ("EngineCoreRequest", "EngineCoreOutputs", "KVEventBatch")]
    assert counts == [4, 28, 2]
    assert not any("_error" in each or "_unknown" in each for each in result.objects)
    (fault,) = [line for line in result.err.splitlines() if line.startswith("fault")]
    assert "UtilityCall no_such_method: failed on engine 0" in fault
    assert "gateway" not in result.err


def test_calls_are_paired_by_id_and_requests_followed_to_their_end():
    answered = {entry.reply_to for entry in ENTRIES}
    asked = [e for e in ENTRIES if e.tag in ("UtilityCall", "EngineCoreRequest")]
    assert [entry.rids for entry in asked if entry.index not in answered] == [["c-af8b0245"]]


@pytest.mark.parametrize("name", ["vllm_ipc.strace", "vllm_ipc_plain.strace"])
def test_vllm_is_recognised_when_joined_late(name):
    entries, findings = analyse(CAPTURES / name)
    assert ({entry.dialect for entry in entries}, rules(findings)) == ({"vllm"}, [])


def test_a_stopped_vllm_leaves_its_call_unanswered():
    fault = analyse(CAPTURES / "vllm_ipc_stopped.strace")[1][0]
    assert fault.is_fault
    assert fault.text.startswith(
        "UtilityCall reset_prefix_cache: 0 of 1 replies, none from engine 0"
    )


def test_a_pasted_message_of_vllm_needs_no_type():
    for entry in ENTRIES[2:]:
        for frames in entry.message.frames, entry.message.frames[-1:]:
            assert analyse([CapturedMessage(frames)])[0][0].tag == entry.tag
    assert run("inspect", REQUEST.message.frames[1].hex()).out.startswith("EngineCoreRequest")


@pytest.mark.parametrize("path", [VLLM, KV_LOG])
def test_json_lines_are_valid_and_read_back_the_same(path):
    validator = Draft202012Validator(
        json.loads((ROOT / "schemas/inspect.schema.json").read_bytes())
    )
    first = run("inspect", "--json", path)
    for line in first.objects:
        validator.validate(line)
    frames = run("encode", "--frames", stdin=first.out).out
    assert run("inspect", "--json", stdin=first.out).objects == first.objects
    assert run("inspect", "--json", stdin=frames).objects == first.objects


def test_diff_names_vllms_fields():
    first, second = (job(rid).frames[1].hex() for rid in "ab")
    assert run("diff", first, second).out == "EngineCoreRequest.request_id: 'a' -> 'b'\n"


def test_a_schema_gives_another_version_of_vllm(tmp_path):
    text = (ROOT / "schemas/vllm-0.35.0.json").read_text("utf-8")
    (tmp_path / "next.json").write_text(text.replace('"arrival_time"', '"arrived_at"'), "utf-8")
    result = run("inspect", "--json", "--schema", tmp_path / "next.json", VLLM)
    assert "arrived_at" in result.objects[REQUEST.index - 1]
    assert result.err == run("inspect", "--json", VLLM).err


def test_what_holds_a_request_of_vllm():
    asleep = [call(1, "sleep", 1, "abort", True), answer(1), call(2, "wake_up", ["weights"])]
    (finding,) = analyse([*asleep, answer(2, False), job("a")])[1]
    assert finding.text.endswith("kv_cache is still released, since #1")
    (finding,) = analyse([job("a"), outputs([["a", [5]]]), call(1, "pause_generation", "wait")])[1]
    assert finding.text.endswith("it waits for request 'a'")


def test_vllm_refuses_to_reset_its_cache_by_answering_false():
    messages = [job("a"), outputs([["a", [5]]]), call(1, "reset_prefix_cache"), answer(1, False)]
    assert "refused by engine 0; 1 request is running" in analyse(messages)[1][1].text


def test_the_rules_of_any_engine_hold_for_vllm_and_tokenspeeds_do_not():
    def ending(reason, logprobs=None):
        return outputs([["a", [5], logprobs, None, None, reason]])

    ids = tensor("<i4", "i", [5], [1, 1])
    nan = [ids, tensor("<f4", "f", [math.nan], [1, 1]), ids]
    assert rules(analyse([job("a"), ending(1, nan)])[1]) == ["nan-logprobs"]
    assert rules(analyse([job("a"), job("a"), ending(1)])[1]) == ["duplicate-id"]
    repetition = 4
    assert analyse([job("a"), ending(repetition)])[1] == []
    twice = [call(1, "sleep", 1), answer(1), call(2, "sleep", 1), answer(2)]
    assert analyse(twice)[1] == []


def test_vllms_ranks_may_disagree():
    asked = [call(n, "is_scheduler_paused", engine=n) for n in range(2)]
    assert rules(analyse([*asked, answer(0, True), answer(1, False, 1)])[1]) == ["disagreement"]


def test_pasted_kv_events_show_their_fields():
    out = run("inspect", "--tree", KV_LOG).out
    assert "KVEventBatch  sequence 3: 1 BlockStored, 1 BlockRemoved" in out
    assert "topic 'kv-events'\nsequence number 3\n" in out
    assert "token_ids: [5, 6, 7, 8]" in out


def test_each_rank_and_topic_has_its_own_sequence():
    streams = [events(7), events(0, rank=1), events(3, topic=b"t"), events(8), events(1, rank=1)]
    assert analyse(streams)[1] == []
    (gap,) = analyse([*streams, events(12)])[1]
    assert (gap.index, gap.evidence, "numbers 9 to 11" in gap.text) == (6, (4,), True)
    assert rules(analyse([events(7), events(0)])[1], faults=False) == ["kv-restart"]


def test_sglangs_token_ids_are_no_pickle():
    ids = msgpack.ExtType(1, b"\0\0\0\2\xa1q" + array.array("q", [11, 22, 33]).tobytes())
    out = run("inspect", stdin=msgpack.packb(["NovelReqInput", None, ids])).out
    assert ("ext 1: [11, 22, 33]" in out, "pickle" in out) == (True, False)


@pytest.mark.parametrize(
    ("module", "variable"),
    [(b"sglang.srt", "SGLANG_USE_PICKLE_IPC=0"), (b"tokenspeed", "TOKENSPEED_USE_PICKLE_IPC")],
)
def test_the_advice_about_a_pickle_names_its_engines_variable(module, variable):
    data = b"\x80\x04c" + module + b".io_struct\nFlushCacheReqInput\n)\x81."
    out = run("inspect", data.hex()).out
    assert (variable in out, out.count("_USE_PICKLE_IPC")) == (True, 1)


def test_json_does_not_repeat_a_frame_that_many_tensors_name():
    feature = w.TensorHandle(dtype="uint8", shape=(1 << 20,), data=bytes(1 << 20))
    item = w.MultimodalDataItem(modality=w.Modality.IMAGE, feature=feature)
    payload, frame = request(
        "r", multimodal_inputs=w.MultimodalInputs(mm_items=[item])
    ).encode_frames()
    fields = msgpack.unpackb(payload)
    (inputs,) = [each for each in fields if isinstance(each, list) and isinstance(each[0], list)]
    inputs[0] *= 1000
    frames = [msgpack.packb(fields).hex(), frame.hex()]
    (line,) = run("inspect", "--json", stdin=json.dumps({"frames": frames})).objects
    assert (line["_raw"], "share frames" in line["_error"]) == (frames, True)
