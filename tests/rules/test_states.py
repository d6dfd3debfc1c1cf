"""Each revision's table, by the operations that tell the two apart."""

import pytest

import ts_wire as w
from ts_wire.rules import requests, rows, states
from ts_wire.rules.states import RELEASE, REVISION_1, Mode

KEEP, WAIT = w.PauseSchedulerReqInput(mode="keep"), w.PauseSchedulerReqInput(mode="wait")
SLEEP, WAKE = w.ReleaseMemoryOccupationReqInput(), w.ResumeMemoryOccupationReqInput()
LOAD = w.UpdateWeightsFromMooncakeReqInput(version=7, flush_cache=True, weight_version=None)
START, STOP = (w.ProfileReq(type=kind) for kind in w.ProfileReqType)
GROUP = w.InitWeightsUpdateGroupReqInput(
    master_address="a", master_port=1, rank_offset=1, world_size=2
)


def broadcast(**changes):
    tensors = {"names": ["w"], "dtype_names": ["bfloat16"], "shapes": [[2]]}
    return w.UpdateWeightsFromDistributedReqInput(weight_version="2", **tensors | changes)


def after(revision, *operations):
    """Return the last decision of an idle engine, once any drain is over."""
    decision = states.Decision(states.EngineState())
    for operation in operations:
        assert decision.refusal is None
        decision = states.decide(revision, decision.state, operation)
        if decision.state.drain is not None:
            decision = states.Decision(states.drained(revision, decision.state))
    return decision


@pytest.mark.parametrize(
    ("operations", "by_release", "by_revision_1"),
    [
        ([SLEEP, KEEP], True, False),
        ([SLEEP, LOAD], True, False),
        ([w.ReleaseMemoryOccupationReqInput(tags=["kv_cache"]), LOAD], True, True),
        ([KEEP, SLEEP], True, False),
        ([WAIT, SLEEP], True, True),
        ([w.ReleaseMemoryOccupationReqInput(tags=["nccl"])], False, True),
        ([w.UpdateWeightFromDiskReqInput(model_path="/m")], False, True),
        ([w.SetInternalStateReq(server_args={})], False, False),
        ([SLEEP, w.ResumeSchedulerReqInput()], False, False),
        ([STOP], False, False),
        ([START, START], False, False),
        ([START, STOP], True, True),
        ([broadcast()], False, False),
        ([GROUP, broadcast()], True, True),
        ([GROUP, w.DestroyWeightsUpdateGroupReqInput(), broadcast()], False, False),
        ([GROUP, broadcast(dtype_names=["torch.bfloat16"])], False, False),
        ([GROUP, broadcast(shapes=[])], False, False),
    ],
)
def test_who_accepts_what(operations, by_release, by_revision_1):
    accepted = [after(each, *operations).refusal is None for each in (RELEASE, REVISION_1)]
    assert accepted == [by_release, by_revision_1]


def test_waking_nothing_ends_a_pause_only_in_the_release():
    assert after(RELEASE, KEEP, WAKE).state.mode is Mode.OPEN
    assert after(REVISION_1, KEEP, WAKE).state.mode is Mode.FROZEN


@pytest.mark.parametrize("revision", [RELEASE, REVISION_1])
def test_a_pinned_cache_refuses_only_what_flushes(revision):
    idle = after(revision, GROUP).state
    flushing = [w.FlushCacheReqInput(), LOAD, broadcast()]
    for operation in *flushing, broadcast(flush_cache=False):
        decision = states.decide(revision, idle, operation, is_cache_pinned=True)
        assert (decision.refusal is not None) == (operation in flushing)
    assert after(revision, LOAD).state.weight_version == "7"


@pytest.mark.parametrize(
    ("params", "is_refused"),
    [
        ({"top_k": 127}, False),
        ({"top_k": 128}, True),
        ({"top_k": 500, "temperature": 0.0}, False),
        ({"logprobs": 0}, False),
        ({"logprobs": -1}, True),
        ({"logit_bias": {"99": 1.0}}, False),
        ({"logit_bias": {"100": 1.0}}, True),
        ({"logit_bias": {"-1": 1.0}}, True),
        ({"logit_bias": {"word": 1.0}}, True),
        ({"stream_interval": 0}, True),
        ({"top_p": float("nan")}, True),
    ],
)
def test_what_verify_refuses(params, is_refused):
    normal = requests.normalised(w.SamplingParams(**params), "r")
    objection = requests.objection_to(normal) or requests.objection_of_sampler(normal, 100)
    assert bool(objection) == is_refused
    assert not is_refused or next(iter(params)) in objection


def test_a_count_tells_holes_from_repeats():
    assert rows.miscount(3, 3) is rows.miscount(3, 0) is None
    assert rows.miscount(3, 5).startswith("2 tokens missing")
    assert rows.miscount(5, 4).startswith("1 token repeated")


def test_what_drains():
    calls = [*(states.Pause(mode=m) for m in ("wait", "abort", "keep")), states.Release()]
    assert [states.drains(each) for each in [*calls, states.Wake()]] == [1, 1, 0, 1, 0]


def test_a_release_lacks_an_operation_that_is_added_later():
    class Later:
        pass

    assert (states.RELEASE.supports(Later), states.REVISION_1.supports(Later)) == (False, True)
