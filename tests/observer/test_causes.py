"""Why things were stuck, slow or refused, and what a partial capture may claim."""

import dataclasses
import random

import pytest

import ts_wire as w
from tests.capture.builders import (
    analyse,
    batch,
    pcap_of,
    received,
    request,
    rules,
    segments_of,
    sent,
)
from tests.support import CAPTURES, DATA
from ts_wire.capture import Capture, CapturedMessage, Timeline
from ts_wire.capture.message import ConnectionChange
from ts_wire.messages.conventions import Outcome

FLUSH, FLUSHED = w.FlushCacheReqInput(), w.FlushCacheReqOutput(success=True)
KEEP, WAIT = w.PauseSchedulerReqInput(mode="keep"), w.PauseSchedulerReqInput(mode="wait")
PAUSED = w.PauseSchedulerReqOutput(success=True)
RESUME, RESUMED = w.ResumeSchedulerReqInput(), w.ResumeSchedulerReqOutput(success=True)
DEAD = b"ENGINE_CORE_DEAD"
DISORDERS = 30


def load(version):
    return w.UpdateWeightFromDiskReqInput(model_path="/m", weight_version=version)


def loaded(success=True):
    return w.UpdateWeightFromDiskReqOutput(success=success, message="")


def row(rid, reason="", engine=0, time=None):
    return received(batch({rid: reason}, engine_index=engine), engine, time)


def after(kind, message, socket="output", engine=None):
    message.changes = [ConnectionChange(kind, message.time, socket, None, "peer", engine)]
    return message


def faults(source):
    return [each for each in analyse(source)[1] if each.is_fault]


def stopped_at(time, messages):
    capture, timeline = Capture(b""), Timeline()
    capture._coverage.end_time = time
    for message in messages:
        timeline.feed(message)
    return timeline.findings(capture)


@pytest.mark.parametrize(
    ("name", "expected", "words"),
    [
        ("lost_tokens.jsonl", [("lost-tokens", 4)], "3 tokens came, and completion_tokens says 5"),
        ("logprob_skew.jsonl", [("logprob-mismatch", 3)], "1 token and 2 log probabilities"),
        ("nan_logprobs.jsonl", [("nan-logprobs", 2)], "NaN"),
        ("duplicate_id.jsonl", [("duplicate-id", 3)], "sent again"),
        ("torch_dtype.hex", [("weight-tensors", 1)], "'torch.bfloat16' is not"),
        (
            "partial_wake.jsonl",
            [("engine-stalled", 5), ("unfinished-request", 5), ("unfinished-request", 6)],
            "kv_cache is still released, since #1",
        ),
        ("stuck_drain.jsonl", [("missing-replies", 3)], "it waits for request 'slow'"),
        ("engine_restart.tswire", [("missing-replies", 5)], "engine 0 died"),
        ("kv_multipart.log", [("kv-gap", 3)], "sequence number 2"),
        ("relayed_load.pcap", [], ""),
        ("concurrent_calls.pcap", [], ""),
    ],
)
def test_inputs_from_the_field(name, expected, words):
    found = faults(DATA / "conversations" / name)
    assert [(each.rule, each.index) for each in found] == expected
    assert all(words in each.text for each in found)


def test_after_a_restart_replies_go_to_their_own_calls():
    entries, _ = analyse(DATA / "conversations" / "engine_restart.tswire")
    assert {e.index: e.reply_to for e in entries if e.reply_to} == {11: 10, 13: 12}


def test_a_relayed_load_report_does_not_turn_requests_round():
    entries, _ = analyse(DATA / "conversations" / "relayed_load.pcap")
    assert {e.message.sender for e in entries if e.tag.endswith("ReqInput")} == {"frontend"}


def test_the_stock_engines_stall_and_refused_flush_have_their_cause():
    findings = {(f.rule, f.index): f for f in analyse(CAPTURES / "stock_engine.pcap")[1]}
    assert [key for key, each in findings.items() if each.is_fault] == [
        ("refusal", 32),
        ("refusal", 124),
    ]
    assert "frozen by a keep pause, since #28" in findings["refusal", 32].text
    assert findings["refusal", 32].evidence == (28,)
    assert "1.51 s: the engine was paused (keep)" in findings["stall", 28].text


@pytest.mark.parametrize("name", ["stock_engine.pcap", "vllm.pcap"])
def test_a_real_capture_that_starts_anywhere_has_no_new_fault(name):
    segments = segments_of(name)
    for start in range(0, len(segments), 13):
        assert set(rules(analyse(pcap_of(segments[start:]))[1])) <= {"refusal"}, start


@pytest.mark.parametrize("name", ["stock_engine.pcap", "vllm.pcap"])
def test_a_real_capture_that_lacks_a_packet_has_no_new_fault(name):
    segments = segments_of(name)
    for lost in [at for at, each in enumerate(segments) if len(each.data) > 20][::4]:
        findings = analyse(pcap_of(segments[:lost] + segments[lost + 1 :]))[1]
        assert set(rules(findings)) <= {"refusal"}, lost


@pytest.mark.parametrize("name", ["stock_engine.pcap", "vllm.pcap"])
def test_a_recording_that_is_stopped_anywhere_has_no_new_fault(name):
    messages = list(Capture(CAPTURES / name))
    for end in range(1, len(messages), 2):
        findings = stopped_at(messages[end].time, messages[:end])
        assert set(rules(findings)) <= {"refusal"}, end


def test_a_call_is_late_only_once_its_engine_has_had_time():
    messages = [sent(FLUSH, time=10)]
    assert rules(stopped_at(10.2, messages), faults=False) == ["missing-replies"]
    assert rules(stopped_at(19.9, messages)) == []
    _, finding = stopped_at(25, messages)
    assert (finding.is_fault, "after 15.00 s" in finding.text) == (True, True)
    assert rules(stopped_at(1500, [sent(load("2"), time=10)])) == []


def test_a_request_is_late_once_its_engine_has_long_been_silent():
    messages = [sent(request("a", stream=True), 0, 0), row("a", time=1)]
    assert rules(stopped_at(2, messages), faults=False) == ["under-way"]
    finding, _ = stopped_at(31, messages)
    assert finding.text.endswith("its engine has been silent for 30.00 s, since #2")


def test_a_refusal_is_whatever_the_replys_own_outcome_says(monkeypatch):
    refusal = Outcome(False, "too hot")
    monkeypatch.setattr(w.IsSleepingReqOutput, "outcome", lambda self: refusal)
    messages = [sent(w.IsSleepingReqInput()), received(w.IsSleepingReqOutput(is_sleeping=False))]
    entries, (finding,) = analyse(messages)
    assert (finding.rule, "too hot" in finding.text) == ("refusal", True)
    assert entries[1].is_refusal
    assert "REFUSED" in str(entries[1])


@pytest.mark.parametrize(
    "death", [received(DEAD, 0), after("closed", row("other", engine=1), engine=0)]
)
def test_an_engine_that_dies_is_the_cause_of_what_it_leaves_open(death):
    messages = [sent(request("a"), 0), sent(request("other"), 1), sent(FLUSH, 0), death]
    found = {each.index: each.text for each in faults([*messages, row("other", "length", 1)])}
    assert "engine 0 died" in found[1]
    assert "engine 0 died" in found[3]
    assert 2 not in found


def test_a_lost_reply_does_not_shift_the_later_ones():
    entries, findings = analyse(
        [sent(FLUSH, 0), after("gap", sent(FLUSH, 0)), received(FLUSHED, 0)]
    )
    assert (entries[2].reply_to, rules(findings)) == (2, [])


def test_a_slow_drain_names_the_requests_that_it_waited_for():
    messages = [sent(request("slow"), 0, 0), row("slow", time=0.1), sent(WAIT, 0, 1)]
    (finding,) = analyse([*messages, row("slow", "length", time=9), received(PAUSED, 0, 9)])[1]
    assert finding.text == "PauseSchedulerReqInput took 8.00 s: it waited for request 'slow'"


def test_tokens_during_a_pause_are_a_fault_only_once_every_rank_has_paused():
    start = [sent(request("a")), sent(KEEP), received(PAUSED, 0)]
    rows = [received(internal_row("a"), 1)] * 5
    end = [sent(w.AbortReq(rid="a"))]
    assert rules(analyse([*start, *rows, received(PAUSED, 1), *end])[1]) == []
    messages = [*start, received(PAUSED, 1), *rows, *end]
    assert rules(analyse(messages, engines=2)[1]) == ["tokens-while-paused"]


def internal_row(rid):
    columns = {each.name: [] for each in dataclasses.fields(w.BatchTokenIDOut)[1:]}
    columns["generated_time"] = 0.0
    given = {"rids": [rid], "output_ids": [[7]], "finished_reasons": [None]}
    return w.BatchTokenIDOut(**columns | given)


def test_ranks_that_end_up_on_different_weights():
    both = [sent(load("1")), received(loaded(), 0), received(loaded(), 1)]
    split = [*both, sent(load("2")), received(loaded(), 0), received(loaded(False), 1)]
    assert rules(analyse(split)[1]) == ["disagreement", "different-weights"]
    assert faults(split)[1].text.endswith(
        "engine 0 on version '2', since #4; engine 1 on version '1', since #1"
    )
    again = [sent(load("2")), received(loaded(), 0), received(loaded(), 1)]
    assert rules(analyse(split + again)[1]) == ["disagreement"]


def test_an_engine_that_was_never_asked_keeps_its_weights_unless_we_came_late():
    messages = [sent(FLUSH, 1), received(FLUSHED, 1), sent(load("2"), 0), received(loaded(), 0)]
    assert rules(analyse(messages)[1]) == ["different-weights"]
    after("joined", messages[0])
    assert rules(analyse(messages)[1]) == []


def test_a_request_whose_tokens_come_from_two_versions():
    messages = [sent(request("a"), 0, 0), row("a", time=0.1), sent(KEEP, 0, 0.2)]
    messages += [received(PAUSED, 0, 0.2), sent(load("2"), 0, 0.3), received(loaded(), 0, 6)]
    messages += [sent(RESUME, 0, 6.7), received(RESUMED, 0, 6.7), row("a", "length", time=6.8)]
    mixed, stall = analyse(messages)[1]
    assert (mixed.rule, mixed.rid, mixed.evidence) == ("mixed-weights", "a", (5,))
    assert stall.text == (
        "request 'a' stood still for 6.50 s: the engine was paused (keep) from #3 to #8, "
        "and loaded weights at #5"
    )


def test_a_pasted_batch_is_judged_by_itself():
    nan = batch(
        {"a": ""}, output_token_logprobs_val=[[float("nan")]], output_token_logprobs_idx=[[7]]
    )
    assert rules(analyse([CapturedMessage([nan.encode()])])[1]) == ["nan-logprobs"]


def test_a_handshake_that_leads_to_ipc_points_to_record():
    messages = list(Capture(CAPTURES / "gateway.jsonl"))
    (finding,) = analyse(messages[:3])[1]
    assert (finding.rule, "ts-wire record --pid" in finding.text) == ("ipc-unseen", True)
    assert "ipc-unseen" not in rules(analyse(messages)[1], faults=False)


def test_no_disorder_of_real_messages_raises_or_prints_a_control_character():
    rng = random.Random(0)
    paths = [CAPTURES / name for name in ("vllm.pcap", "stock_engine.pcap", "two_engines.jsonl")]
    paths += [
        DATA / "conversations" / name for name in ("engine_restart.tswire", "kv_multipart.log")
    ]
    paths += [
        DATA / "outages" / f"{name}.tswire" for name in ("routed_around", "frozen_before_attach")
    ]
    pool = [message for path in paths for message in Capture(path) if len(message.frames[-1]) < 999]
    alerts = []
    for _ in range(DISORDERS):
        records, start = [], rng.randrange(len(pool))
        timeline = Timeline(
            observe=records.append, patience=0.05, alert=lambda f, _: alerts.append(f)
        )
        for message in [*rng.sample(pool, 10), *pool[start : start + 30], *rng.sample(pool, 10)]:
            entry = timeline.feed(disturbed(message, rng))
            assert str(entry).isprintable()
            if message.time and rng.random() < 0.2:
                timeline.advance(message.time + rng.random())
                assert timeline.status().text.isprintable()
        assert all(str(finding).isprintable() for finding in timeline.findings())
        assert all(record.frontend for record in records + timeline.unfinished())
    assert alerts and all(str(finding).isprintable() for finding in alerts)


def disturbed(message, rng):
    message = dataclasses.replace(message)
    payload = bytearray(message.frames[-1])
    payload[rng.randrange(min(len(payload), 90))] = rng.choice(b"\0\1\x1b\x90\xa0\xc0\xc2\xff")
    kind, socket = (
        rng.choice(["opened", "joined", "closed", "gap"]),
        rng.choice(["input", "output"]),
    )
    address, engine = rng.choice([None, "h:1", "h:2", "g:1"]), rng.choice([None, 0, 1])
    peer, process = rng.choice(["p\x1b", "q of process 1"]), rng.choice([None, 1, 2])
    options = {
        "frames": [*message.frames[:-1], bytes(payload)],
        "changes": [ConnectionChange(kind, message.time, socket, address, peer, engine, process)],
        "peer": peer,
        "time": None,
        "address": address,
        "engine": engine,
        "socket": socket,
    }
    for name, value in options.items():
        if rng.random() < 0.15:
            setattr(message, name, value)
    return message


def test_a_refusal_overtakes_only_a_call_that_drains():
    refused = w.FlushCacheReqOutput(success=False)
    entries, _ = analyse([sent(FLUSH), sent(FLUSH), received(refused), received(FLUSHED)])
    assert [entry.reply_to for entry in entries[2:]] == [1, 2]


def test_a_request_with_no_token_after_a_load_has_no_mixed_weights():
    messages = [sent(request("a"), 0), row("a"), sent(load("2"), 0), received(loaded(), 0)]
    assert analyse([*messages, sent(w.Abort(["a"]), 0)])[1] == []


def test_an_engine_that_dies_loses_its_weights():
    messages = [sent(load("2"), 0), received(loaded(), 0), received(DEAD, 0)]
    timeline = Timeline(observe=(records := []).append)
    for message in [*messages, sent(request("a"), 0), row("a", "length")]:
        timeline.feed(message)
    assert [each.weight_versions for each in records if hasattr(each, "rid")] == [[None]]
