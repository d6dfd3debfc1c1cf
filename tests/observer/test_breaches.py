import itertools
import math

import pytest

import ts_wire
from tests.capture.builders import sent
from tests.support import ROOT
from ts_wire import OutputRow, SamplingParams, TokenizedGenerateReqInput
from ts_wire.capture import Entry
from ts_wire.observer import meanings
from ts_wire.observer.breaches import RULES
from ts_wire.observer.events import Policy
from ts_wire.observer.observer import Observer
from ts_wire.protocol.rows import full_batch, slim_batch
from ts_wire.rules.states import RELEASE, REVISION_1, Pause, Release, Resume, Wake


class Traffic:
    """Numbers the messages for an observer, and keeps what it says."""

    def __init__(self, join=slim_batch, ranks=1, revision=None, from_start=True):
        self.breaches, self.records, self.join, self.ranks = [], [], join, ranks
        self.observer = Observer(Policy(ranks, self.records.append, None, self.breaches.append))
        self.observer.reporter.revision, self.observer.control.is_in_doubt = revision, not ranks
        self.observer.engines.joined_late = not from_start
        self.numbers, self.counts, self.requests = itertools.count(1), {}, {}
        if from_start:
            self.restart()

    def take(self, meaning, time=None):
        entry = Entry(next(self.numbers), sent(b""), "Tag", None, None, None, time)
        self.observer.take(entry, meaning)
        return entry.index

    def restart(self):
        self.take(meanings.Cancellation([]))
        self.observer.engines.restart(self.observer.engines.pool)

    @property
    def likely(self):
        return self.observer.engines.pool.state.likely

    def holder(self, rid):
        return self.observer.requests.running[rid].holder

    @property
    def rules(self):
        assert {breach.rule for breach in self.breaches} <= RULES.keys()
        return [breach.rule for breach in self.breaches]

    def job(self, rid="a", logprobs=False, **sampling):
        params = SamplingParams(**sampling)
        request = TokenizedGenerateReqInput(
            rid=rid, input_ids=[1, 2, 3], sampling_params=params, return_logprob=logprobs
        )
        self.counts[rid] = 0
        return self.take(meanings.Jobs([request]))

    def row(self, tokens=(7,), reason="", rid="a", time=None, **changes):
        self.counts[rid] = self.counts.get(rid, 0) + len(tokens)
        row = OutputRow(rid, list(tokens), reason, 3, self.counts[rid], 0, [], [])
        for name, value in changes.items():
            setattr(row, name, value)
        return self.take(meanings.Rows(self.join([row])), time)

    def rows(self, count, **options):
        for _ in range(count):
            self.row(**options)

    def abort(self, rid="a"):
        self.take(meanings.Cancellation([rid]))

    def ask(self, request):
        index = self.take(meanings.CallSent(request.tag(), type(request), False, None, request))
        self.requests[index] = request
        return index

    def reply(self, asked_at, **fields):
        key, state = type(self.requests[asked_at]), fields.get("is_paused")
        self.take(meanings.CallAnswered(key, False, fields.get("success", True), "", state))

    def call(self, request, **fields):
        asked_at = self.ask(request)
        for _ in range(self.ranks or 1):
            self.reply(asked_at, **fields)
        return asked_at

    def is_paused(self, answer):
        self.call(ts_wire.IsSchedulerPausedReqInput(), is_paused=answer)


@pytest.fixture(params=[slim_batch, full_batch])
def traffic(request):
    return Traffic(request.param)


def scores(values, ids):
    return {"output_token_logprobs_val": values, "output_token_logprobs_idx": ids}


@pytest.mark.parametrize("healthy_rows", [0, 2])
@pytest.mark.parametrize(
    ("job", "row", "rule"),
    [
        ({}, {"completion_tokens": 9}, "lost-tokens"),
        ({}, {"tokens": [7, 7, 7, 7], "completion_tokens": 3}, "repeated-tokens"),
        ({}, {"tokens": [-1]}, "negative-token"),
        ({}, {"prompt_tokens": 4}, "wrong-count"),
        ({}, {"cached_tokens": -1}, "wrong-count"),
        ({"max_new_tokens": 3}, {"tokens": [7] * 4}, "too-many-tokens"),
        ({"stop_token_ids": [9]}, {"tokens": [9, 7]}, "past-stop-token"),
        ({}, {"reason": "done"}, "unknown-finish-reason"),
        ({"ignore_eos": True}, {"reason": "stop"}, "wrong-finish"),
        ({"logprobs": True}, {}, "missing-logprobs"),
        ({"logprobs": True}, scores([-1.0, -1.0], [7, 7]), "logprob-mismatch"),
        ({"logprobs": True}, scores([-1.0], [8]), "logprob-mismatch"),
        ({"logprobs": True}, scores([math.nan], [7]), "nan-logprobs"),
    ],
)
def test_a_wrong_row_is_named_with_its_job(traffic, job, row, rule, healthy_rows):
    sent_at = traffic.job(**job)
    traffic.rows(healthy_rows, **(scores([-1.0], [7]) if job.get("logprobs") else {}))
    assert traffic.rules == []
    index = traffic.row(**row)
    assert traffic.rules == [rule]
    [breach] = traffic.breaches
    assert (breach.index, breach.evidence[0], breach.rid) == (index, sent_at, "a")


def test_one_lost_row_is_named_once(traffic):
    traffic.job(max_new_tokens=5)
    traffic.row()
    traffic.counts["a"] += 1
    traffic.rows(2)
    traffic.row(reason="length")
    assert traffic.rules == ["lost-tokens"]


def test_a_count_that_is_always_off_turns_out_wrong_at_the_end(traffic):
    traffic.job(max_new_tokens=2)
    traffic.row(completion_tokens=4)
    traffic.row(completion_tokens=5, reason="length")
    assert traffic.rules == ["lost-tokens", "wrong-count"]


def test_a_stop_token_counts_across_rows_and_as_the_revision_says():
    for revision, rules in (RELEASE, ["past-stop-token"]), (REVISION_1, []), (None, []):
        traffic = Traffic(revision=revision)
        traffic.job(stop_token_ids=[9], min_new_tokens=2)
        traffic.row([9])
        traffic.row()
        assert traffic.rules == rules


def test_rows_after_the_end_and_of_unknown_requests(traffic):
    traffic.job()
    traffic.row(reason="stop")
    traffic.rows(2)
    traffic.rows(2, rid="b")
    assert traffic.rules == ["output-after-end", "unknown-request"]


def test_an_id_may_be_used_again_once_it_has_ended_but_not_before(traffic):
    for _ in range(2):
        traffic.job()
        traffic.row(reason="length")
    assert traffic.rules == []
    traffic.job()
    traffic.row()
    traffic.job()
    traffic.rows(2, reason="length")
    assert [(each.rule, each.by_frontend) for each in traffic.breaches] == [("duplicate-id", True)]


def test_any_number_of_rows_may_cross_an_abort_until_it_was_read(traffic):
    traffic.job()
    traffic.abort()
    traffic.rows(100)
    traffic.is_paused(False)
    traffic.rows(2)
    assert traffic.rules == []
    traffic.rows(20)
    assert traffic.rules == ["output-after-abort"]


def test_without_a_sign_that_an_abort_was_read_only_time_tells(traffic):
    traffic.job()
    traffic.abort()
    traffic.rows(100, time=1.0)
    assert traffic.rules == []
    traffic.row(time=60.0)
    assert traffic.rules == ["output-after-abort"]


def test_another_ranks_row_is_no_sign_that_an_abort_was_read():
    traffic = Traffic(ranks=2)
    traffic.is_paused(False)
    traffic.job()
    traffic.abort()
    traffic.job("b")
    traffic.row(rid="b")
    traffic.rows(100)
    assert traffic.rules == []


def test_a_keep_pause_binds_from_its_last_reply_but_for_a_step_under_way():
    traffic = Traffic(ranks=2)
    traffic.job()
    pause = traffic.ask(Pause(mode="keep"))
    traffic.reply(pause)
    traffic.rows(50)
    traffic.reply(pause)
    traffic.row()
    assert traffic.rules == []
    traffic.rows(5)
    assert traffic.rules == ["tokens-while-paused"]
    assert pause in traffic.breaches[0].evidence


@pytest.mark.parametrize("opener", [Resume(), Pause(mode="wait"), Release()])
def test_tokens_may_come_as_soon_as_something_that_unfreezes_was_sent(traffic, opener):
    traffic.job()
    traffic.call(Pause(mode="keep"))
    traffic.ask(opener)
    traffic.rows(10)
    assert traffic.rules == []


def test_a_sleeping_engine_stays_silent_until_its_last_region_wakes(traffic):
    release = traffic.call(Release())
    traffic.job()
    traffic.call(Resume(), success=False)
    traffic.call(Wake(tags=["weights"]))
    assert traffic.holder("a")[:2] == ("kv_cache is still released", release)
    traffic.row()
    assert traffic.rules == ["tokens-while-asleep"]


@pytest.mark.parametrize("request_", [Pause(mode="wait"), Pause(mode="abort"), Release()])
def test_a_drain_waits_for_running_requests_and_holds_later_ones(traffic, request_):
    traffic.job()
    traffic.row()
    drain = traffic.ask(request_)
    traffic.job("later")
    [call] = traffic.observer.control.calls.unsettled()
    assert call.awaited == "request 'a'"
    assert traffic.likely.phase == "draining"
    assert (traffic.holder("a"), traffic.holder("later").since) == (None, drain)
    traffic.reply(drain)
    assert traffic.rules == ["early-pause-reply"]


def test_a_job_that_runs_during_a_drain_was_not_held(traffic):
    pause = traffic.ask(Pause(mode="wait"))
    traffic.job()
    traffic.row(reason="length")
    traffic.reply(pause)
    assert traffic.rules == ["tokens-while-paused"]


def test_a_job_that_was_sent_just_before_a_pause_may_be_held(traffic):
    traffic.job()
    traffic.call(Pause(mode="abort"))
    traffic.call(Resume())
    traffic.row(reason="length")
    assert traffic.rules == []


def test_replies_that_the_state_rules_out(traffic):
    traffic.is_paused(True)
    traffic.call(Release())
    traffic.call(Resume())
    traffic.call(Pause(mode="keep"), success=False)
    assert traffic.rules == ["wrong-reply", "wrong-reply", "wrong-refusal"]


def test_where_the_revisions_differ_only_a_known_one_is_held_to():
    for revision, rules in (RELEASE, ["wrong-reply"]), (REVISION_1, []), (None, []):
        traffic = Traffic(revision=revision)
        traffic.call(Pause(mode="keep"))
        traffic.call(Wake())
        traffic.is_paused(True)
        assert traffic.rules == rules


def test_replies_out_of_order_and_ranks_that_disagree_lead_to_no_claims():
    traffic = Traffic()
    pause, resume = traffic.ask(Pause(mode="keep")), traffic.ask(Resume())
    traffic.reply(resume)
    traffic.reply(pause)
    traffic.job()
    traffic.rows(10)
    assert (traffic.rules, traffic.likely.phase) == ([], "running")
    traffic = Traffic(ranks=2)
    release = traffic.ask(Release())
    traffic.reply(release)
    traffic.reply(release, success=False)
    traffic.job()
    traffic.rows(10)
    traffic.is_paused(False)
    assert traffic.rules == []


def test_a_late_join_claims_only_what_it_goes_on_to_see():
    traffic = Traffic(from_start=False)
    traffic.counts["a"] = 40
    traffic.rows(2)
    traffic.is_paused(True)
    traffic.call(Pause(mode="keep"), success=False)
    assert traffic.rules == []
    traffic.call(Pause(mode="keep"))
    traffic.job("b")
    traffic.row(rid="b")
    traffic.row(completion_tokens=50)
    assert traffic.rules == ["tokens-while-paused", "lost-tokens"]


def test_a_gap_excuses_what_may_have_been_in_it(traffic):
    traffic.job()
    traffic.job("b")
    traffic.row()
    traffic.row(rid="b")
    traffic.call(Pause(mode="keep"))
    traffic.observer.doubt()
    traffic.counts["a"] += 5
    traffic.rows(10)
    traffic.row(reason="stop")
    traffic.call(Pause(mode="wait"))
    assert traffic.rules == []


def test_an_unknown_number_of_ranks_gives_causes_and_no_claims():
    traffic = Traffic(ranks=None)
    traffic.job()
    pause = traffic.call(Pause(mode="keep"))
    traffic.rows(10)
    assert (traffic.rules, traffic.holder("a").since) == ([], pause)


def test_a_restarted_engine_is_running_and_owes_nothing(traffic):
    traffic.job()
    traffic.row()
    traffic.call(Pause(mode="keep"))
    traffic.take(meanings.Exit())
    traffic.is_paused(False)
    traffic.call(Pause(mode="wait"))
    assert traffic.rules == []


def test_refusals_are_explained(traffic):
    def refuse(call):
        traffic.reply(call, success=False)
        return traffic.records[-1].cause

    traffic.job()
    traffic.row()
    keep = traffic.call(Pause(mode="keep"))
    flush = traffic.ask(ts_wire.FlushCacheReqInput())
    assert refuse(flush) == f"1 request is frozen by a keep pause, since #{keep}"
    first, second = traffic.ask(Pause(mode="wait")), traffic.ask(Pause(mode="wait"))
    assert refuse(second) == f"another pause or release is still draining, since #{first}"
    resume = traffic.ask(Resume())
    assert refuse(first).endswith(f"since #{resume}")


def test_the_likely_state_follows_pauses_and_survives_a_refused_release(traffic):
    pause, likely = traffic.call(Pause(mode="wait")), traffic.likely
    assert (likely.phase, likely.since, likely.hold.detail) == ("paused", pause, "wait")
    traffic.call(Release(tags=["nothing"]), success=False)
    assert (likely.phase, likely.since, likely.hold.detail) == ("paused", pause, "wait")
    traffic.call(Resume())
    traffic.call(Release(tags=["nothing"]), success=False)
    assert (likely.phase, likely.closed_since, traffic.rules) == ("running", None, [])


def test_the_docs_list_every_rule_for_engines():
    page = (ROOT / "docs" / "check.md").read_text("utf-8")
    missing = [name for name, rule in RULES.items() if f"| `{name}` | {rule.text} |" not in page]
    assert missing == ["duplicate-id"]
