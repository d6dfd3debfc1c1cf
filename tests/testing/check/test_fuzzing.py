import contextlib
import functools
from dataclasses import replace

import pytest

import ts_wire
from tests.testing.check.support import both_links, checking, flaw, rules_in, simulator
from ts_wire import SamplingParams, TokenizedGenerateReqInput
from ts_wire.capture import Capture, CapturedMessage, RecordingWriter
from ts_wire.rules.states import REVISIONS, Pause, Release
from ts_wire.testing.check import oddities, reading
from ts_wire.testing.check.jobs import plain_job
from ts_wire.testing.check.playback import PlayStep
from ts_wire.testing.check.sequences import KINDS, Sequences
from ts_wire.testing.check.shrinking import shrink
from ts_wire.transport import MisuseError


def requests_in(path, link):
    sent = [each for each in Capture(path) if each.sender == "frontend"]
    return [reading.request_in(each.frames, link == "gateway") for each in sent]


@both_links
@pytest.mark.parametrize("revision", REVISIONS)
def test_the_simulator_comes_through(link, revision, tmp_path):
    start = functools.partial(simulator, ranks=2, revision=revision, step_seconds=0.0002)
    with checking(link, start=start, engines=2, max_model_len=4096) as check:
        report = check.fuzz(30, seed=5, save=tmp_path / "failure.tswire")
    assert report, str(report)
    assert list(tmp_path.iterdir()) == []


@contextlib.contextmanager
def dying_of_releases(addresses):
    with simulator(addresses) as engine:
        engine.die(Release)
        yield


@both_links
def test_a_death_is_shrunk_by_restarts_and_a_replay_confirms_the_fix(link, tmp_path):
    with checking(link, start=dying_of_releases) as check:
        report = check.fuzz(200, save=tmp_path / "failure.tswire")
    path = report.verdicts[-1].recording
    assert (rules_in(report), path) == ({"engine-exit"}, tmp_path / "failure.tswire")
    [killer] = requests_in(path, link)
    assert isinstance(killer, Release) or killer.method == "release_memory_occupation"
    with checking(link, start=dying_of_releases) as check:
        assert rules_in(check.replay(path)) == {"engine-exit"}
    with checking(link) as check:
        assert check.replay(path)


def test_without_restarts_the_deadly_sequence_is_saved_and_no_file_is_lost(tmp_path):
    (taken := tmp_path / "failure.tswire").write_text("mine")
    with checking("internal", start=None) as check, dying_of_releases(check.addresses):
        path = check.fuzz(200, save=taken).verdicts[-1].recording
    assert (taken.read_text(), path.name) == ("mine", "failure-2.tswire")
    assert any(isinstance(each, Release) for each in requests_in(path, "internal"))


def test_a_broken_rule_is_shrunk_with_the_engine_alive(tmp_path):
    def row(row):
        is_late = row.completion_tokens == 11 and row.prompt_tokens == 17
        return [replace(row, output_ids=[-1]) if is_late else row]

    with checking("gateway", flaw(row=row), start=None) as check, simulator(check.addresses):
        report = check.fuzz(500, kinds=["sensible"], save=tmp_path / "failure.tswire")
        path = report.verdicts[-1].recording
        assert rules_in(report) == rules_in(check.replay(path)) == {"negative-token"}
    [job] = requests_in(path, "gateway")
    assert len(job.input_ids) == 17


def test_a_hang_is_found_and_replayed(tmp_path):
    mute = flaw(reply=lambda reply, to: [] if to == Pause(mode="abort") else [reply])
    with checking("internal", mute, timeout=1) as check:
        report = check.fuzz(200, save=tmp_path / "failure.tswire", shrink_seconds=0)
        again = check.replay(report.verdicts[-1].recording)
    assert "missing-replies" in rules_in(report) & rules_in(again)


def test_a_failure_that_needs_an_earlier_sequence_keeps_its_cause(tmp_path):
    seen = []

    def request(each, say_yes):
        seen.append(each)
        if isinstance(each, ts_wire.FlushCacheReqInput) and ts_wire.GetInternalStateReq() in seen:
            say_yes()
        return [each]

    def start(addresses):
        seen.clear()
        return simulator(addresses)

    with checking("internal", flaw(request=request), start=start) as check:
        report = check.fuzz(200, kinds=["sensible"], save=tmp_path / "failure.tswire")
    with checking("internal", flaw(request=request), start=start) as check:
        assert rules_in(check.replay(path := report.verdicts[-1].recording)) == {"surplus-reply"}
    assert requests_in(path, "internal")[0] == ts_wire.GetInternalStateReq()


def test_an_engine_may_take_a_damaged_message_for_an_abort(tmp_path):
    job = plain_job("a", 5)
    requests = [reading.frames_of(each, True) for each in (job, ts_wire.Abort(["a"]))]
    with RecordingWriter(tmp_path / "damaged.tswire") as recording:
        for frames in requests[0], [*requests[1], b"surplus"]:
            recording.write(CapturedMessage(frames, None, "input", "frontend", 0))
    with checking("gateway", flaw(request=lambda each, _: [] if each == job else [each])) as check:
        assert check.replay(tmp_path / "damaged.tswire")


def test_shrinking_leaves_only_what_is_needed_and_seldom_fails():
    steps, failures = [PlayStep(number, []) for number in range(200)], []

    def still_fails(tried):
        if fails := {17, 90, 91} <= {step.number for step in tried}:
            failures.append(tried)
        return fails

    assert [step.number for step in shrink(steps, still_fails)] == [17, 90, 91]
    assert len(failures) < 20


@both_links
def test_sequences_follow_their_seed_and_reach_outside_the_engine_nowhere(link):
    with checking(link) as check:
        check.run("logprobs")
        sequences = [Sequences(check._frontend, seed, KINDS) for seed in (1, 1, 2)]
    assert sequences[0].make(3) == sequences[1].make(3) != sequences[2].make(3)
    steps = [step for number in range(100) for step in sequences[0].make(number)]
    requests = [reading.request_in(step.frames, link == "gateway") for step in steps]
    assert None in requests
    for request in requests:
        if isinstance(request, ts_wire.UpdateWeightsFromDistributedReqInput):
            assert request.group_name == oddities.NO_SUCH_GROUP
        elif request != ts_wire.SetInternalStateReq(server_args={}):
            assert oddities.is_harmless(request)
    remote = TokenizedGenerateReqInput(sampling_params=SamplingParams(), bootstrap_host="192.0.2.1")
    for harmful in remote, Release(), ts_wire.UpdateWeightFromDiskReqInput(model_path="/"):
        assert not oddities.is_harmless(harmful)


@both_links
def test_a_recording_of_the_scenarios_replays_only_on_its_own_link(link, tmp_path):
    path = tmp_path / "scenarios.tswire"
    with checking(link) as check:
        assert check.run("keep-pause", "wait-pause", "abort", "sleep", save=path)
    with checking(link) as check:
        report = check.replay(path)
    assert report, str(report)
    other = "gateway" if link == "internal" else "internal"
    with checking(other) as check, pytest.raises(MisuseError, match=f"of the {link} link"):
        check.replay(path)


def test_a_recording_is_not_replayed_in_part(tmp_path):
    frames = [ts_wire.FlushCacheReqInput().encode()]
    with RecordingWriter(path := tmp_path / "damaged.tswire") as recording:
        for _ in range(2):
            recording.write(CapturedMessage(frames, None, "input", "frontend"))
    path.write_bytes(path.read_bytes().replace(b"Flush", b"Blush", 1))
    with checking("internal") as check, pytest.raises(MisuseError, match=r"whole: .* is damaged"):
        check.replay(path)
