"""vLLM's messages, of its shipped version and of others."""

import json
import math
import struct

import msgpack
import pytest
from jsonschema import Draft202012Validator

from tests.capture.builders import analyse, rules
from tests.capture.dialects.vllm_builders import SAMPLES, VLLM, answer, call, job, outputs
from tests.cli.running import run
from tests.support import CAPTURES, DATA, ROOT
from ts_wire import schema
from ts_wire.capture import Capture, CapturedMessage
from ts_wire.capture.display.notation import entry_to_json

MESSAGES = list(Capture(VLLM))
ENTRIES = analyse(MESSAGES)[0]
REQUEST = next(entry for entry in ENTRIES if entry.tag == "EngineCoreRequest")


def tensor(dtype, code, values, shape):
    return [dtype, shape, msgpack.ExtType(3, struct.pack(f"<{len(values)}{code}", *values))]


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


@pytest.mark.parametrize(
    "path",
    [
        VLLM,
        DATA / "conversations/kv_multipart.log",
        *(SAMPLES / name for name in ("vllm_0.10.jsonl", "vllm_0.20.jsonl", "kv_replay.pcap")),
    ],
    ids=lambda path: path.name,
)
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


@pytest.mark.parametrize("version", ["0.10", "0.20", "0.24"])
def test_another_version_gives_ids_tokens_endings_and_one_remark(version):
    records = []
    entries, (remark,) = analyse(SAMPLES / f"vllm_{version}.jsonl", observe=records.append)
    assert (remark.rule, remark.is_fault, "--schema" in remark.text) == (
        "other-version",
        False,
        True,
    )
    assert {entry.dialect for entry in entries} == {"vllm"}
    ended = [(r.rid, r.prompt_tokens, r.tokens, r.ending) for r in records if hasattr(r, "rid")]
    assert ended == [("a", 3, 2, "length")]
    assert "request_id: 'a'" in run("inspect", "--tree", SAMPLES / f"vllm_{version}.jsonl").out


@pytest.mark.parametrize(
    ("media", "row"),
    [
        ([None] * 3, ["a", [5], None, None, 0, 77, None]),
        ([None], ["a", [5], None, None, None, 0, 77, None, None, None, 3]),
    ],
)
def test_the_ending_is_read_wherever_a_version_has_it(media, row):
    sent = job("a")
    fields = ["a", [1, 2], *media, {"max_tokens": 9}, None, 2, 1.5, None, None]
    sent.frames[1] = msgpack.packb(fields)
    entries, findings = analyse([sent, outputs([row])])
    assert str(entries[0]).endswith("'a', 2 tokens, up to 9 more")
    assert ("finished: 'stop'" in str(entries[1]), rules(findings)) == (True, [])


def test_a_message_is_broken_if_no_version_explains_it():
    old = outputs([["a", [5], *[None] * 8, 3]])
    registration = next(each.message for each in ENTRIES if each.tag == "EngineCoreReadyResponse")
    shipped = schema.revision("vllm-0.35.0").classes()
    assert analyse([old])[0][0].error is None
    assert analyse([old], classes=shipped)[0][0].error is not None
    assert analyse([registration, old])[0][1].error is not None
    assert analyse([outputs([["a", ["five"]]])])[0][0].error is not None


def test_a_message_is_read_by_its_own_schema_unless_the_user_gave_one():
    text = (ROOT / "schemas/vllm-0.35.0.json").read_text("utf-8")
    message, shipped = job("a"), schema.revision("vllm-0.35.0").classes()
    message.schema = schema.loads(text.replace('"arrival_time"', '"arrived_at"'))
    entries = analyse([message, job("b")])[0] + analyse([message], classes=shipped)[0]
    assert [hasattr(entry.value, "arrived_at") for entry in entries] == [True, False, False]
    message.schema = schema.loads(text)
    entries += analyse([message])[0]
    assert ["_raw" in entry_to_json(entry) for entry in entries] == [True, False, False, False]


@pytest.mark.parametrize("name", ["vllm_0.10_nan.jsonl", "nans_in_logits.jsonl"])
def test_a_nan_is_a_fault_however_it_is_sent(name):
    assert rules(analyse(SAMPLES / name)[1]) == ["nan-logprobs"]


def test_the_coordinator_is_read_and_is_no_frontend():
    entries, findings = analyse(SAMPLES / "coordinator.pcap")
    assert {"CoordinatorReady", "CoordinatorReport"} <= {entry.tag for entry in entries}
    assert [(each.rule, each.is_fault) for each in findings] == [("disconnected", False)]


def test_a_registration_is_vllms_whatever_its_settings_name():
    sent = next(each.message for each in ENTRIES if each.tag == "EngineCoreReadyResponse")
    settings = {"backends": ["tokenspeed_mla"], "prefix_granularity": 1}
    payload = msgpack.packb(msgpack.unpackb(sent.frames[0]) | {"vllm_config": settings})
    (entry,), findings = analyse([CapturedMessage([payload], 0, "input", "engine", 0)])
    assert (entry.dialect, findings) == ("vllm", [])
