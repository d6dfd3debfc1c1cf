import functools
from dataclasses import replace

import pytest

import ts_wire
from tests.testing.check.support import both_links, checking, flaw, rules_in, simulator
from ts_wire import Abort, FlushCacheReqInput, TokenizedGenerateReqInput
from ts_wire.rules.states import REVISIONS, Pause, Release, Resume
from ts_wire.testing import EngineCheck
from ts_wire.testing.check import exchange
from ts_wire.testing.check import link as link_module
from ts_wire.testing.check.link import Arrival
from ts_wire.testing.check.scenarios import SCENARIOS
from ts_wire.transport import Client, MisuseError


@both_links
@pytest.mark.parametrize("revision", REVISIONS)
def test_the_simulator_keeps_the_rules_and_is_left_as_it_was(link, revision):
    with (
        checking(link, start=None, engines=None) as check,
        simulator(check.addresses, ranks=2, revision=revision) as engine,
    ):
        before = [engine.state(rank) for rank in range(2)]
        report = check.run()
        assert report, str(report)
        assert [engine.state(rank) for rank in range(2)] == before
    assert (report.link, report.ranks, report.revision) == (link, 2, revision)
    statuses = {verdict.name: verdict.status for verdict in report.verdicts}
    assert statuses.keys() == {"contact", *SCENARIOS}
    takes_control = link == "internal" or REVISIONS[revision].takes_gateway_control
    assert statuses["stop-token"] == statuses["abort"] == "kept"
    assert statuses["wait-pause"] == statuses["sleep"] == ("kept" if takes_control else "skipped")


@pytest.mark.parametrize(
    "model", [{"step_seconds": 0}, {"step_seconds": 0.02}, {"max_model_len": 40, "vocab_size": 8}]
)
def test_fast_slow_and_small_engines_raise_no_alarm(model):
    with checking("gateway", start=functools.partial(simulator, **model)) as check:
        report = check.run("not-streaming", "abort", "keep-pause", "wait-pause", "second-pause")
    assert report, str(report)


def each_row(when, change):
    return flaw(row=lambda row: change(row) if when(row) else [row])


def second_row(change):
    return each_row(lambda row: row.completion_tokens == 2 and not row.finished_reason, change)


def last_row(change):
    return each_row(lambda row: row.finished_reason == "length", change)


def jobs_get(**sampling):
    def request(job, _):
        if not isinstance(job, TokenizedGenerateReqInput):
            return [job]
        params = job.sampling_params
        changes = {name: change(getattr(params, name)) for name, change in sampling.items()}
        return [replace(job, sampling_params=replace(params, **changes))]

    return flaw(request=request)


def only_says_yes_to(operation):
    def request(each, say_yes):
        if each != operation:
            return [each]
        say_yes()
        return []

    return flaw(request=request)


def answers_early(operation):
    def request(each, say_yes):
        if each == operation:
            say_yes()
        return [each]

    return flaw(request=request, reply=lambda reply, to: [] if to == operation else [reply])


def replies_to(cls, change):
    return flaw(reply=lambda reply, to: change(reply) if isinstance(to, cls) else [reply])


def scored(values, ids):
    changes = {"output_token_logprobs_val": values, "output_token_logprobs_idx": ids}
    return each_row(lambda row: row.output_token_logprobs_val, lambda r: [replace(r, **changes)])


def ending(reason):
    return last_row(lambda row: [replace(row, finished_reason=reason, finish_reason_detail=None)])


IsPaused = ts_wire.IsSchedulerPausedReqInput
PLANTED = [
    ("lost-tokens", "streaming", second_row(lambda row: [])),
    ("lost-tokens", "streaming", jobs_get(max_new_tokens=lambda most: min(most, 8))),
    ("repeated-tokens", "streaming", second_row(lambda row: [row, row])),
    ("negative-token", "streaming", second_row(lambda row: [replace(row, output_ids=[-1])])),
    ("wrong-count", "streaming", second_row(lambda row: [replace(row, prompt_tokens=99)])),
    ("wrong-count", "streaming", last_row(lambda row: [replace(row, completion_tokens=99)])),
    ("wrong-count", "streaming", last_row(lambda row: [replace(row, completion_tokens=0)])),
    ("too-many-tokens", "streaming", jobs_get(max_new_tokens=lambda most: most + 1)),
    ("too-many-tokens", "streaming", jobs_get(max_new_tokens=lambda most: None)),
    ("past-stop-token", "stop-token", jobs_get(stop_token_ids=lambda ids: None)),
    ("unknown-finish-reason", "streaming", ending("done")),
    ("wrong-finish", "streaming", ending("stop")),
    ("missing-logprobs", "logprobs", scored([], [])),
    ("logprob-mismatch", "logprobs", scored([-1.0] * 9, [4] * 9)),
    ("logprob-mismatch", "logprobs", scored([-1.0], [99])),
    ("tokens-while-paused", "keep-pause", only_says_yes_to(Pause(mode="keep"))),
    ("tokens-while-paused", "idle-pauses", only_says_yes_to(Pause(mode="wait"))),
    ("tokens-while-asleep", "sleep", only_says_yes_to(Release(tags=["kv_cache"]))),
    ("output-after-end", "streaming", last_row(lambda row: [row, row])),
    ("output-after-abort", "abort", flaw(request=lambda r, _: [] if type(r) is Abort else [r])),
    ("unknown-request", "streaming", second_row(lambda r: [r, replace(r, rid=r.rid + "?")])),
    ("early-pause-reply", "wait-pause", answers_early(Pause(mode="wait"))),
    ("early-pause-reply", "release-drains", answers_early(Release(tags=["kv_cache"]))),
    ("surplus-reply", "one-reply-each", replies_to(FlushCacheReqInput, lambda each: [each] * 2)),
    ("surplus-reply", "keep-pause", replies_to(Pause, lambda reply: [reply] * 2)),
    ("wrong-reply", "idle-pauses", replies_to(IsPaused, lambda r: [replace(r, is_paused=False)])),
    ("wrong-reply", "second-pause", replies_to(Pause, lambda r: [replace(r, success=True)])),
    ("wrong-refusal", "idle-pauses", replies_to(Pause, lambda r: [replace(r, success=False)])),
]
OTHER_REPLY = ts_wire.RebalanceExpertsReqOutput(success=True, message="")
# These are found by waiting in vain.
PLANTED_SILENCES = [
    ("missing-replies", "one-reply-each", replies_to(FlushCacheReqInput, lambda reply: [])),
    ("wrong-reply", "one-reply-each", replies_to(FlushCacheReqInput, lambda _: [OTHER_REPLY])),
    ("unfinished-request", "streaming", each_row(lambda r: r.completion_tokens == 9, lambda r: [])),
]


@both_links
@pytest.mark.parametrize(("rule", "scenario", "planted"), PLANTED + PLANTED_SILENCES)
def test_a_planted_breach_is_named_and_shown(link, rule, scenario, planted):
    timeout = 1 if (rule, scenario, planted) in PLANTED_SILENCES else 60
    # A slower engine leaves a scenario more time to catch it in the act.
    start = functools.partial(simulator, step_seconds=0.002)
    with checking(link, planted, start=start, revision="revision-1", timeout=timeout) as check:
        report = check.run(scenario)
    verdict = report.verdicts[-1]
    assert not report
    assert (verdict.name, verdict.status) == (scenario, "broken")
    [breach] = [each for each in verdict.breaches if each.rule == rule]
    assert {breach.index, *breach.evidence} <= verdict.messages.keys()
    assert f"[{rule}]" in str(verdict)


def test_one_token_long_after_an_abort(monkeypatch):
    monkeypatch.setattr(exchange, "_LONG_AFTER_SECONDS", 0)
    seen = []

    def row(row):
        seen.append(row)
        if not row.output_token_logprobs_val:
            return [row]
        unfinished = {each.rid: each for each in seen}.values()
        return [next(each for each in unfinished if not each.finished_reason), row]

    with checking("gateway", flaw(row=row)) as check:
        assert "output-after-abort" in rules_in(check.run("abort", "logprobs"))


def with_a_cache(*, is_flushed, is_guarded):
    """Prompts of 18 tokens are reported as cached, from their second use."""
    uses = []

    def row(row):
        if row.prompt_tokens != 18:
            return [row]
        uses.append(row.rid)
        return [row if row.rid == uses[0] else replace(row, cached_tokens=16)]

    def reply(reply, to):
        if isinstance(to, FlushCacheReqInput) and is_flushed:
            uses.clear()
        return [reply if is_guarded or to != FlushCacheReqInput() else replace(reply, success=True)]

    return flaw(row=row, reply=reply)


@pytest.mark.parametrize(
    ("is_flushed", "is_guarded", "words"),
    [
        (True, True, "2 kept"),
        (False, True, "the cache was used again"),
        (True, False, "while a frozen job used the cache"),
    ],
)
def test_flushes_are_judged_by_the_cached_tokens(is_flushed, is_guarded, words):
    with checking("internal", with_a_cache(is_flushed=is_flushed, is_guarded=is_guarded)) as check:
        assert words in str(check.run("flush"))


def test_doubling_every_reply_does_not_pass_for_two_ranks():
    doubling = flaw(reply=lambda reply, _: [reply, reply])
    with checking("internal", doubling, engines=None) as check:
        assert rules_in(check.run("separate-ranks")) == {"surplus-reply"}


def test_one_rank_of_three_that_does_not_answer():
    with (
        checking("internal", start=None, engines=None, timeout=1) as check,
        simulator(check.addresses, ranks=3, start=False) as engine,
    ):
        engine.drop(FlushCacheReqInput, rank=1, times=None)
        engine.start()
        report = check.run("one-reply-each")
    assert "got 2 of 3 replies" in str(report)


def test_engines_behind_one_connection_raise_no_alarm(monkeypatch, tmp_path):
    monkeypatch.setattr(link_module, "Arrival", lambda frames, _: Arrival(frames, 0))
    with checking("gateway", start=functools.partial(simulator, ranks=3), engines=3) as check:
        for report in (
            check.run("one-reply-each", "wait-pause", "second-pause"),
            check.fuzz(25, kinds=["sensible"], save=tmp_path / "failure.tswire"),
        ):
            assert report, str(report)


def test_the_wrong_revision_is_noticed():
    with checking("internal", revision="release-0.1.1") as check:
        assert "wrong-refusal" in rules_in(check.run("sleep"))


@both_links
def test_a_death_is_blamed_on_its_scenario_and_the_rest_are_skipped(link):
    with checking(link, start=None) as check, simulator(check.addresses) as engine:
        engine.die(Release)
        report = check.run("streaming", "sleep", "logprobs")
    assert [each.status for each in report.verdicts] == ["kept", "kept", "broken", "skipped"]
    assert rules_in(report) == {"engine-exit"}


def test_an_engine_that_was_left_asleep_is_woken_first():
    with Client.internal() as client, simulator(addresses := client.addresses) as engine:
        assert client.submit(Release()).wait().success
        client.close()
        with EngineCheck.internal(input=addresses.input, output=addresses.output) as check:
            assert check.run("streaming")
        assert not engine.state()["is_paused"]


def test_an_interrupt_resumes_the_engine():
    pauses = []

    def interrupt(reply):
        pauses.append(reply)
        raise KeyboardInterrupt

    with (
        checking("gateway", replies_to(Pause, interrupt), start=None) as check,
        simulator(check.addresses) as engine,
    ):
        with pytest.raises(KeyboardInterrupt):
            check.run("keep-pause")
        assert pauses[0].success
        assert engine.wait_until(lambda: engine.received[-1][1] == Resume(), 60)


def test_wrong_names_are_refused_before_any_engine_is_awaited():
    with pytest.raises(MisuseError, match="revision-1"):
        EngineCheck.internal(revision="revision1")
    with EngineCheck.internal() as check, pytest.raises(MisuseError, match="wait-pause"):
        check.run("wait_pause")
