"""Whole decisions: the next state, and the sentence of each refusal."""

from dataclasses import replace

import pytest

import ts_wire as w
from tests.rules.test_states import GROUP, KEEP, LOAD, SLEEP, START, STOP, WAIT, WAKE, broadcast
from ts_wire.rules import rows, states, weights
from ts_wire.rules.states import RELEASE, REVISION_1, Decision, EngineState, Mode, Release, Wake

ABORT, RESUME = states.Pause(mode="abort"), states.Resume()
OPEN, FROZEN = EngineState(), EngineState(Mode.FROZEN)
DRAINING = EngineState(Mode.CLOSED, WAIT)
ASLEEP = EngineState(Mode.FROZEN, released=states.USUAL_REGIONS, is_asleep=True)
HALF_AWAKE = replace(ASLEEP, released=frozenset({"kv_cache"}))
JOINED = EngineState(groups=frozenset({GROUP.group_name}))
PROFILING = EngineState(is_profiling=True)


@pytest.mark.parametrize(
    ("state", "operation", "expected"),
    [
        (OPEN, KEEP, Decision(FROZEN)),
        (OPEN, WAIT, Decision(DRAINING)),
        (OPEN, ABORT, Decision(EngineState(Mode.CLOSED, ABORT), aborts=True)),
        (OPEN, SLEEP, Decision(EngineState(Mode.CLOSED, SLEEP))),
        (DRAINING, RESUME, Decision(OPEN, cancels=True)),
        (FROZEN, RESUME, Decision(OPEN)),
        (ASLEEP, Wake(tags=["weights"]), Decision(HALF_AWAKE)),
        (HALF_AWAKE, WAKE, Decision(OPEN)),
        (DRAINING, WAKE, Decision(DRAINING)),
        (OPEN, GROUP, Decision(JOINED)),
        (JOINED, w.DestroyWeightsUpdateGroupReqInput(), Decision(OPEN)),
        (JOINED, broadcast(), Decision(replace(JOINED, weight_version="2"))),
        (OPEN, START, Decision(PROFILING)),
        (PROFILING, STOP, Decision(OPEN)),
        (FROZEN, w.FlushCacheReqInput(), Decision(FROZEN)),
    ],
)
@pytest.mark.parametrize("revision", [RELEASE, REVISION_1], ids=lambda each: each.name)
def test_what_follows_from_an_operation(revision, state, operation, expected):
    assert states.decide(revision, state, operation) == expected


@pytest.mark.parametrize(
    ("state", "operation", "reason"),
    [
        (DRAINING, KEEP, "another pause or release is still draining"),
        (ASLEEP, RESUME, "memory is released: resume that first"),
        (FROZEN, SLEEP, "a keep pause has frozen the scheduler: resume it first"),
        (HALF_AWAKE, SLEEP, "released already: ['kv_cache']"),
        (HALF_AWAKE, Wake(tags=["weights", "kv_cache"]), "not released: ['weights']"),
        (ASLEEP, LOAD, "memory is released: resume ['weights'] first"),
        (OPEN, broadcast(group_name="g"), "the group 'g' was never made"),
        (PROFILING, START, "a profile is running already"),
        (OPEN, STOP, "no profile is running"),
        (
            OPEN,
            Release(tags=["b", "a"]),
            "unknown regions: ('a', 'b'); there are ['kv_cache', 'nccl', 'weights']",
        ),
        (
            OPEN,
            w.SetInternalStateReq(server_args={}),
            "revision-1 does not support SetInternalStateReq",
        ),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(state, operation, reason):
    assert states.decide(REVISION_1, state, operation) == Decision(state, reason)


def test_a_drain_ends_closed_or_asleep():
    assert states.drained(RELEASE, DRAINING) == EngineState(Mode.CLOSED)
    further = replace(HALF_AWAKE, mode=Mode.CLOSED, drain=Release(tags=["weights"]))
    assert states.drained(REVISION_1, further) == ASLEEP
    of_nothing = EngineState(Mode.CLOSED, Release(tags=[]))
    assert [states.drained(each, of_nothing).is_asleep for each in (RELEASE, REVISION_1)] == [1, 0]


@pytest.mark.parametrize(
    ("state", "is_paused", "is_sleeping"),
    [(OPEN, False, False), (DRAINING, True, False), (HALF_AWAKE, True, True)],
)
def test_queries_tell_the_state(state, is_paused, is_sleeping):
    assert states.answer_to_query(state, w.IsSchedulerPausedReqInput()).is_paused is is_paused
    assert states.answer_to_query(state, w.IsSleepingReqInput()).is_sleeping is is_sleeping


def test_the_label_of_a_load_is_its_version_or_else_its_source():
    unflushed = replace(LOAD, flush_cache=False)
    assert [states.version_of(each) for each in (LOAD, unflushed)] == ["7", None]
    loads = unflushed, w.UpdateWeightFromDiskReqInput(model_path="/m"), broadcast()
    assert list(map(weights.label_of, loads)) == ["7", "/m", "2"]
    assert weights.label_of(replace(broadcast(), weight_version=None)) == ""


def test_a_miscount_gives_both_counts():
    assert rows.miscount(1, 3) == "2 tokens missing: 1 token came, and completion_tokens says 3"
    assert rows.miscount(3, 2) == "1 token repeated: 3 tokens came, and completion_tokens says 2"


def test_a_request_ends_at_its_own_limit_or_the_models():
    limits = [w.SamplingParams(max_new_tokens=most) for most in (None, 3, 99)]
    assert [rows.budget_of(RELEASE, params, 4, 20) for params in limits] == [14, 3, 14]
    stop, length = {"type": "stop", "matched": 0}, {"type": "length", "length": 3}
    cases = (2, None), (2, 0), (3, None), (3, 0)
    for revision, last in (RELEASE, length), (REVISION_1, stop):
        endings = [rows.ending(revision, produced, 3, matched) for produced, matched in cases]
        assert endings == [None, stop, length, last]


@pytest.mark.parametrize(
    ("stream", "interval", "due"),
    [(False, None, [1, 50, 100]), (True, 40, [1, 41, 81]), (True, None, list(range(1, 101)))],
)
def test_when_rows_are_sent(stream, interval, due):
    params = w.SamplingParams(stream_interval=interval)
    request = w.TokenizedGenerateReqInput(sampling_params=params, stream=stream)
    assert [count for count in range(1, 101) if rows.is_row_due(request, count)] == due
