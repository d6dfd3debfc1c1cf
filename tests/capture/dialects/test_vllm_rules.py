"""What vLLM's requests and calls mean to the observer."""

import msgpack
import pytest

from tests.capture.builders import analyse, rules
from tests.capture.dialects.vllm_builders import SAMPLES, answer, call, job, outputs
from ts_wire.capture import Timeline

ENDED = outputs([["a", [5], None, None, None, 1]])


def calls(*steps):
    """Each step is a method, its arguments and its result."""
    for number, (method, *args, result) in enumerate(steps, 1):
        yield from (call(number, method, *args), answer(number, result))


def state_after(messages):
    timeline = Timeline()
    for message in messages:
        timeline.feed(message)
    return timeline.status().state


def as_older_version(message, without):
    """Older requests have a list as their prompt, and lack these fields."""
    fields = msgpack.unpackb(message.frames[1])
    fields[1] = [1, 2]
    message.frames[1] = msgpack.packb([v for at, v in enumerate(fields) if at not in without])
    return message


@pytest.mark.parametrize(
    ("name", "faults", "words"),
    [
        ("abort_immediately.jsonl", [], ""),
        ("stream_idle.jsonl", [], ""),
        ("sleep2.tswire", ["discarded-weights"], "#1 discarded its weights"),
        ("versions_differ.jsonl", ["different-weights"], "engine 1 on version '6'"),
        (
            "wake_ignored_tags.jsonl",
            ["engine-stalled", "unfinished-request", "unfinished-request"],
            "#5 with false, so kv_cache is still released",
        ),
    ],
)
def test_a_sample_gives_its_faults(name, faults, words):
    findings = analyse(SAMPLES / name)[1]
    assert rules(findings) == faults
    assert all(words in each.text for each in findings if each.is_fault)


@pytest.mark.parametrize("without", [None, (20, 21, 22), (10, 20, 21, 22)])
def test_what_a_request_is_owed_in_any_version(without):
    def faults(*messages):
        for each in messages if without else ():
            if each.socket == "input":
                as_older_version(each, without)
        return rules(analyse(list(messages))[1])

    assert faults(job("a")) == ["unfinished-request"]
    assert faults(job("a", "abort_immediately")) == []
    assert faults(job("a", "resumable")) == ["unfinished-request"]
    assert faults(job("a", "resumable"), ENDED, job("a", "resumable"), ENDED, job("a")) == []
    # The pieces may all be sent before the first is done.
    assert faults(job("a", "resumable"), job("a", "resumable"), job("a"), ENDED, ENDED) == []
    assert faults(job("a", "resumable"), ENDED, job("a"), job("a")) == ["unfinished-request"]


@pytest.mark.parametrize("method", [["sleep", 0], ["sleep", 1], ["pause_generation"]])
@pytest.mark.parametrize("mode", ["wait", "abort", "keep"])
def test_only_the_mode_wait_waits_for_requests(method, mode):
    reply = answer(1)
    reply.time = 4
    ending = [] if mode == "keep" else [ENDED]
    findings = analyse([job("a"), outputs([["a", [5]]]), call(1, *method, mode), *ending, reply])[1]
    assert ("slow-drain" in rules(findings, faults=False)) == (mode == "wait")


@pytest.mark.parametrize(
    ("steps", "state"),
    [
        ([("sleep", 0, "keep", None)], "paused"),
        ([("sleep", 0, "keep", None), ("wake_up", ["scheduling"], True)], "idle"),
        ([("pause_generation", "keep", None), ("wake_up", None, True)], "idle"),
        ([("sleep", 1, None), ("wake_up", ["scheduling"], False)], "asleep"),
        ([("sleep", 1, None), ("wake_up", ["weights"], False)], "asleep"),
        (
            [
                ("sleep", 1, None),
                ("wake_up", ["weights", "nonsense"], False),
                ("wake_up", ["kv_cache"], False),
            ],
            "asleep",
        ),
        ([("sleep", 1, None), ("wake_up", ["weights", "kv_cache"], True)], "idle"),
        ([("sleep", 1, None), ("wake_up", None, None)], "idle"),
        ([("wake_up", ["weights"], False)], "asleep"),
        ([("checkpoint_prepare", "wait", None)], "paused"),
        ([("checkpoint_prepare", "wait", "no")], "idle"),
        ([("checkpoint_prepare", None), ("checkpoint_restore", None)], "idle"),
    ],
)
def test_the_state_after_calls(steps, state):
    assert state_after(calls(*steps)) == state


@pytest.mark.parametrize(
    ("level", "method", "faults"),
    [
        (1, "report_device_id", []),
        (2, "report_device_id", ["discarded-weights"]),
        (2, "init_weight_update_group", ["discarded-weights"]),
        (2, "reload_weights", []),
        (2, "update_weights_from_ipc_handles", []),
    ],
)
def test_a_sleep_of_level_two_needs_a_load(level, method, faults):
    steps = ("sleep", level, None), ("wake_up", None, True), ("collective_rpc", method, [None])
    assert rules(analyse([*calls(*steps), job("a"), ENDED])[1]) == faults


@pytest.mark.parametrize("versions", ["77", "76"])
def test_ranks_differ_by_the_labels_that_they_were_given_or_send(versions):
    told = [call(n, "set_weight_version", version, engine=n) for n, version in enumerate(versions)]
    told += [answer(n, engine=n) for n in range(2)]
    sent = [job("a"), job("b")]
    sent[1].engine = 1
    sent += [
        outputs([[rid, [5], None, None, None, 1]], engine=n, version=versions[n])
        for n, rid in enumerate("ab")
    ]
    for messages in told, sent:
        assert rules(analyse(messages)[1]) == ["different-weights"] * (versions == "76")


def test_checksums_may_differ():
    asked = [call(n, "compute_weight_checksums", engine=n) for n in range(2)]
    assert analyse([*asked, *(answer(n, [{"w": str(n)}], n) for n in range(2))])[1] == []


def test_what_holds_a_request_of_vllm():
    asleep = [call(1, "sleep", 1, "abort", True), answer(1), call(2, "wake_up", ["weights"])]
    (finding,) = analyse([*asleep, answer(2, False), job("a")])[1]
    assert finding.text.endswith("kv_cache is still released, since #1")
    (finding,) = analyse([job("a"), outputs([["a", [5]]]), call(1, "pause_generation", "wait")])[1]
    assert finding.text.endswith("it waits for request 'a'")


def test_vllm_refuses_to_reset_its_cache_by_answering_false():
    messages = [job("a"), outputs([["a", [5]]]), call(1, "reset_prefix_cache"), answer(1, False)]
    assert "refused by engine 0; 1 request is running" in analyse(messages)[1][1].text


def test_vllm_refuses_a_checkpoint_by_answering_with_text():
    (fault,) = analyse(SAMPLES / "checkpoint_refused.jsonl")[1]
    assert (fault.rule, "requires --enable-sleep-mode" in fault.text) == ("refusal", True)
