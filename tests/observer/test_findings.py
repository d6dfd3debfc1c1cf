import dataclasses
import tracemalloc

import msgpack
import pytest

import ts_wire as w
from tests.capture.builders import analyse, batch, listed_frames, received, request, rules, sent
from tests.support import CAPTURES
from ts_wire import schema
from ts_wire.capture import CapturedMessage, Timeline
from ts_wire.capture.frontends import copies
from ts_wire.observer import calls, requests

FLUSH, PAUSE, RESUME = (
    w.FlushCacheReqInput(),
    w.PauseSchedulerReqInput(),
    w.ResumeSchedulerReqInput(),
)
OK, NO = w.FlushCacheReqOutput(success=True), w.FlushCacheReqOutput(success=False)
RESUMED = w.ResumeSchedulerReqOutput(success=True)
REGISTRATION = msgpack.unpackb(listed_frames("gateway.jsonl")[3][0])


def texts(messages, **options):
    return [f"#{each.index} {each.text}" for each in analyse(messages, **options)[1]]


def registered(engine=0, lacks="", **changes):
    fields = {name: value for name, value in (REGISTRATION | changes).items() if name != lacks}
    return CapturedMessage([msgpack.packb(fields)], None, "input", "engine", engine)


def flushes(*reply_counts):
    return [m for count in reply_counts for m in [sent(FLUSH), *[received(OK)] * count]]


def call(call_id, engine=None, method="flush_cache", args=()):
    return sent(w.ControlCall(call_id=call_id, method=method, args=args), engine)


def answer(call_id, engine=0, success=True):
    return received(w.ControlReplySlim(call_id=call_id, success=success, engine_index=engine))


@pytest.mark.parametrize("classes", [None, schema.current().classes()], ids=["ours", "a schema's"])
@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("stuck_weight_update.pcap", ["disagreement", "missing-replies"]),
        ("gateway.pcap", ["refusal"] * 4 + ["engine-exit"]),
        ("two_engines.jsonl", ["refusal"] * 4 + ["engine-exit"]),
        ("large_image.jsonl", []),
        ("rl_calls.jsonl", []),
    ],
)
def test_real_captures(name, faults, classes):
    entries, findings = analyse(CAPTURES / name, classes=classes)
    assert rules(findings) == faults
    assert list(map(str, entries)) == list(map(str, analyse(CAPTURES / name)[0]))


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ((2, 2, 2), []),
        ((2, 1), ["#4 FlushCacheReqInput: 1 of 2 replies"]),
        ((1, 2), ["#1 FlushCacheReqInput: 1 of 2 replies"]),
        ((3, 2, 3), ["#5 FlushCacheReqInput: 2 of 3 replies"]),
        ((2, 2, 3), ["#7 FlushCacheReqInput: 3 replies where 2 were due"]),
        ((0,), ["#1 FlushCacheReqInput: 0 of 1 replies"]),
        ((1, *[2] * 30), ["#1 FlushCacheReqInput: 1 of 2 replies"]),
    ],
)
def test_the_number_of_engines_is_learned_from_other_calls(counts, expected):
    assert texts(flushes(*counts)) == expected


def test_a_rank_that_dies_is_missed_in_every_later_call():
    assert [text.count("1 of 2 replies") for text in texts(flushes(2, 1, 1, 1))] == [1, 1, 1]


def test_the_number_of_engines_is_given_or_comes_from_the_handshake():
    assert texts(flushes(1), engines=3) == ["#1 FlushCacheReqInput: 1 of 3 replies"]
    assert rules(analyse(flushes(2), engines=1)[1]) == ["surplus-reply"]
    assert texts([registered(0), registered(1), sent(FLUSH), received(OK, 0)]) == [
        "#3 FlushCacheReqInput: 1 of 2 replies, none from engine 1"
    ]


def test_a_late_reply_goes_to_its_own_call():
    entries, findings = analyse(
        [
            *(sent(FLUSH, time=0), received(OK, 0, 1), sent(FLUSH, time=5)),
            *(received(OK, 0, 6), received(OK, 1, 7), received(OK, 1, 8)),
        ]
    )
    pairs = [(entry.reply_to, entry.latency) for entry in entries[3:]]
    assert (pairs, findings) == ([(3, 1), (1, 7), (3, 3)], [])


def test_a_refusal_overtakes_a_pause_that_drains():
    refused, done = (w.PauseSchedulerReqOutput(success=each) for each in (False, True))
    entries, (finding,) = analyse([sent(PAUSE), sent(PAUSE), received(refused), received(done)])
    assert ([entry.reply_to for entry in entries[2:]], finding.index) == ([2, 1], 2)


def test_refusals_and_disagreement():
    assert rules(analyse([sent(FLUSH), received(NO), received(NO)])[1]) == ["refusal"]
    assert rules(analyse([sent(FLUSH), received(NO), received(OK)])[1]) == ["disagreement"]
    kept = w.SetInternalStateReqOutput(updated=False, server_args={})
    setting = [sent(w.SetInternalStateReq(server_args={})), received(kept)]
    assert rules(analyse(setting)[1]) == ["refusal"]


def test_ranks_that_answer_a_query_differently_disagree():
    states = [received(w.IsSchedulerPausedReqOutput(is_paused=bool(n)), n) for n in range(2)]
    assert texts([sent(w.IsSchedulerPausedReqInput()), *states]) == [
        "#1 IsSchedulerPausedReqInput: answered false by engine 0, true by engine 1: "
        "the ranks disagree"
    ]


def test_the_gateways_calls_to_each_engine_are_one_operation():
    both = [call(1, 0), call(2, 1)]
    assert texts([*both, answer(2, 1), answer(1, 0)]) == []
    assert texts([*both, answer(1, 0)]) == [
        "#1 ControlCall flush_cache: 1 of 2 replies, none from engine 1"
    ]
    assert rules(analyse([*both, answer(1, 0), answer(2, 1, False)])[1]) == ["disagreement"]
    unnamed = [registered(None), registered(None, data_parallel_rank=1), call(1), call(2)]
    assert texts([*unnamed, answer(2, 1)]) == ["#3 ControlCall flush_cache: 1 of 2 replies"]


def test_tagged_requests_on_the_gateway_link_get_one_reply_each():
    both = [sent(FLUSH, 0), sent(FLUSH, 1)]
    assert texts([*both, received(OK), received(OK), sent(RESUME, 1), received(RESUMED)]) == []
    assert texts([*both, received(OK)]) == ["#1 FlushCacheReqInput: 1 of 2 replies"]


@pytest.mark.parametrize(
    "messages",
    [
        [received(OK)],
        [sent(FLUSH), received(OK, 0), received(OK, 0)],
        [answer(9)],
        [call(1), answer(1), answer(1)],
    ],
)
def test_surplus_replies(messages):
    (finding,) = analyse(messages)[1]
    assert (finding.rule, finding.is_fault, finding.index) == ("surplus-reply", True, len(messages))


def test_requests_must_finish_or_be_aborted():
    messages = [sent(request(rid), 0) for rid in "abcde"]
    messages += [sent(w.Abort(["a"])), sent(w.AbortReq(rid="b"))]
    messages += [received(batch({"a": "", "c": "stop", "d": ""}))]
    assert texts(messages) == [
        "#4 request 'd' neither finished nor was aborted: 1 output",
        "#5 request 'e' neither finished nor was aborted: no output",
    ]


def test_outputs_for_unknown_and_finished_requests():
    outputs = [batch({"a": "stop"}), batch({"a": ""}), batch({"x": ""}), batch({"x": ""})]
    assert texts([sent(request("a")), *map(received, outputs)]) == [
        "#3 request 'a': a row came after its last (see #1, #2)",
        "#4 BatchTokenIDOutSlim: an output for the unknown request 'x'",
    ]


def test_the_internal_links_outputs_and_the_engines_own_aborts():
    columns = {each.name: [] for each in dataclasses.fields(w.BatchTokenIDOut)[1:]}
    columns |= {"rids": ["a"], "generated_time": 0.0}
    columns["finished_reasons"] = [{"type": "abort", "message": "n must be 1"}]
    output = w.BatchTokenIDOut(**columns)
    (finding,) = analyse([sent(request("a")), received(output)])[1]
    assert (finding.is_fault, finding.text) == (
        False,
        "the engine aborted request 'a': 'n must be 1'",
    )
    output.prompt_tokens = [1, 2]
    assert rules(analyse([sent(request("a")), received(output)])[1]) == ["ragged-columns"]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"cached_tokens": []}, "ragged columns: 1 request, but cached_tokens has 0"),
        ({"spec_verify_ct": [1, 2]}, "spec_verify_ct has 2"),
        ({"output_ids": [[5, -1]]}, "the token -1"),
    ],
)
def test_batches_that_the_gateway_drops(columns, words):
    (text,) = texts([sent(request("a")), received(batch({"a": "stop"}, **columns))])
    assert words in text


def test_a_weight_update_whose_lists_differ():
    lists = {"names": ["a", "b"], "shapes": [[1], [2]]}
    update = w.UpdateWeightsFromDistributedReqInput(
        **lists, dtype_names=["int8"], weight_version=""
    )
    as_call = call(1, 0, "update_weights_from_distributed", [lists | {"dtypes": ["int8"]}])
    for message in sent(update), as_call:
        assert "differ in length: 2 names, 1 dtype, 2 shapes" in texts([message])[0]


@pytest.mark.parametrize(
    ("changes", "rule", "words"),
    [
        ({"lacks": "vllm_version"}, "registration-refused", "lacks vllm_version"),
        ({"lacks": "max_model_len"}, "registration-refused", "lacks max_model_len"),
        ({"dtype": "auto"}, "registration-refused", "dtype 'auto'"),
        ({"kv_events_config": {}}, "registration-refused", "empty map"),
        ({"positional_layouts": {"ControlReplySlim": ["a"]}}, "control-calls-off", "['a']"),
        (
            {"lacks": "positional_layouts", "capabilities": {"request_types": ["control"]}},
            "control-calls-off",
            "lacks ControlReplySlim",
        ),
        (
            {"capabilities": {"output_columns": ["rids", "finished_reasons", "output_ids"]}},
            "layout-skew",
            "BatchTokenIDOutSlim.",
        ),
    ],
)
def test_faulty_registrations(changes, rule, words):
    finding = analyse([registered(**changes)])[1][0]
    assert (finding.rule, finding.is_fault) == (rule, True)
    assert words in finding.text


def test_a_newer_peer_gets_one_remark_for_each_struct():
    newer = request("a")
    newer.sampling_params.unknown_fields = w.UnknownFields(trailing=[5])
    reload = [sent(msgpack.packb(["ReloadForwardReqInput", None, None]))]
    reload += [received(msgpack.packb(["ReloadForwardReqOutput", None, None, True]))]
    twice = [sent(newer), sent(w.AbortReq(rid="a"))] * 2
    messages = [registered(speed=9), *twice, *reload]
    entries, findings = analyse(messages)
    assert rules(findings) == []
    assert rules(findings, faults=False) == ["newer-peer"] * 2 + ["unknown-tag"] * 2
    assert "SamplingParams has 1 unknown field" in findings[1].text
    assert entries[-1].reply_to == 6


def test_a_broken_reply_is_one_fault():
    broken = msgpack.packb(["FlushCacheReqOutput", None, None, 1])
    assert texts([sent(FLUSH), received(broken)]) == [
        "#2 FlushCacheReqOutput.success: expected bool, got int 1 (byte 23)"
    ]


def test_a_type_byte_must_fit_its_payload():
    for type_byte in b"\x00", b"\x03", b"\x07":
        message = CapturedMessage([type_byte, FLUSH.encode()], None, "input", "frontend")
        assert "undecodable" in rules(analyse([message])[1])


def test_findings_of_one_kind_are_counted_beyond_the_first():
    findings = analyse([sent(request(str(n))) for n in range(50)] + flushes(*[1] * 40), engines=2)[
        1
    ]
    assert [each.text for each in findings[40:]] == [
        "and 20 more of this kind",
        "and 30 more of this kind",
    ]


def test_asking_for_findings_changes_nothing():
    timeline = Timeline()
    timeline.feed(sent(FLUSH))
    assert timeline.findings() == timeline.findings() != []
    timeline.feed(received(OK))
    assert timeline.findings() == []


def test_memory_is_bounded_whatever_is_left_open(monkeypatch):
    for module, name in (
        (requests, "_MOST_RUNNING"),
        (requests, "_MOST_ENDED"),
        (calls, "_MOST_CALL_IDS"),
        (calls, "_MOST_WAITING"),
        (copies, "_MOST_REMEMBERED"),
    ):
        monkeypatch.setattr(module, name, 50)
    timeline, sizes = Timeline(), []
    tracemalloc.start()
    for n in range(1200):
        for message in (
            *(sent(request(f"r{n}")), received(batch({f"x{n}": ""})), sent(PAUSE), *flushes(2)),
            *(call(n, 0), call(10**6, 1, "same_id"), answer(-n)),
        ):
            timeline.feed(message)
        if n % 400 == 399:
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] - sizes[0] < 60_000
