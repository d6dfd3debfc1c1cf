"""Engines that register, leave and rejoin on the gateway link, and calls to some of them."""

import contextlib
import json
import subprocess
import sys
from dataclasses import replace

import pytest

import ts_wire as w
from tests.support import ROOT
from tests.transport.support import (
    PATIENCE,
    REGISTRATION,
    Bare,
    Ranks,
    eventually,
    job,
    load,
    simulate,
    tokens,
)
from ts_wire import transport as t

PAUSE, RESUME = w.PauseSchedulerReqInput(mode="wait"), w.ResumeSchedulerReqInput()


@pytest.fixture
def link():
    return "gateway"


def must(client, *requests, engines=None):
    for request in requests:
        assert client.submit(request, engines=engines).wait()


@contextlib.contextmanager
def replaced(client, engines, *ranks):
    for rank in ranks:
        engines.die(rank=rank)
    eventually(lambda: not client.registrations.keys() & set(ranks))
    with simulate(client.addresses, first_index=ranks[0], ranks=len(ranks)) as newcomers:
        client.wait_ready(PATIENCE)
        yield newcomers


def placed(client):
    streams = [client.submit(job()) for _ in range(4)]
    return {stream.engine for stream in streams}


@pytest.mark.parametrize("remedy", ["the same load", "a newer load", "admit"])
def test_a_newcomer_gets_no_job_until_it_is_level_or_admitted(client, engines, remedy):
    must(client, PAUSE, load("400"))
    with replaced(client, engines, 1):
        assert client.newcomers == {1: "a pause and the weights '400'"}
        assert "engine 1 missed a pause and the weights '400'" in str(client.problems[-1])
        assert placed(client) == {0}
        must(client, RESUME)
        assert (client.newcomers, placed(client)) == ({1: "the weights '400'"}, {0})
        pinned = client.submit(job(max_new_tokens=2), engines=[1])
        assert pinned.engine is None
        if remedy == "admit":
            client.admit(1)
        elif remedy == "the same load":
            must(client, load("400"), engines=[1])
        else:
            must(client, load("401"))
        assert (client.newcomers, len(tokens(pinned)), placed(client)) == ({}, 2, {0, 1})
        story = [(change.kind, change.engine) for change in client.changes[2:]]
        assert story == [("left", 1), ("joined", 1), ("admitted", 1)]


def test_a_refused_load_neither_levels_a_newcomer_nor_leaves_one_behind(client, engines):
    engines.refuse("update_weights_from_disk")
    assert not client.submit(load("1")).wait()
    with replaced(client, engines, 1):
        assert client.newcomers == {}
        must(client, load("2"), engines=[0])
    with replaced(client, engines, 1) as newcomer:
        newcomer.refuse("update_weights_from_disk")
        assert not client.call("update_weights_from_disk", {"model_path": "/3"}).wait()
        assert client.newcomers == {1: "the weights '/3'"}


def test_a_newcomer_needs_every_part_of_a_load_in_parts(client, engines):
    def part(name):
        tensors = {"names": [name], "dtype_names": ["float16"], "shapes": [[1]]}
        return w.UpdateWeightsFromDistributedReqInput(**tensors, weight_version="7")

    group = w.InitWeightsUpdateGroupReqInput(
        master_address="trainer", master_port=1, rank_offset=1, world_size=3
    )
    must(client, group, part("a"))
    with replaced(client, engines, 1):
        must(client, group, engines=[1])
        must(client, part("b"))
        assert list(client.newcomers) == [1]
        must(client, part("a"), engines=[1])
        assert client.newcomers == {}


def group_at(rank_offset, world_size=3):
    return w.InitWeightsUpdateGroupReqInput(
        master_address="trainer", master_port=1, rank_offset=rank_offset, world_size=world_size
    )


def test_workers_join_a_group_all_at_once(client, ranks):
    handles = [client.submit(group_at(1 + index), engines=[index]) for index in (0, 1)]
    calls = [ranks.take(index) for index in (0, 1)]
    assert [call.args[0]["rank_offset"] for call in calls] == [1, 2]
    ranks.say(*[w.ControlReplySlim(call_id=call.call_id, success=True) for call in calls])
    joined = w.InitWeightsUpdateGroupReqOutput(success=True, message="")
    results = [handle.wait() for handle in handles]
    assert [(each.engines, each.replies) for each in results] == [([0], [joined]), ([1], [joined])]


def test_a_group_that_could_never_meet_is_refused(client, ranks):
    for group, reason in (group_at(1), "separate workers"), (group_at(3), "is no rank"):
        with pytest.raises(t.InvalidJobError, match=reason):
            client.submit(group)
    ranks.sync(client)


def test_a_worker_must_fit_into_its_group(client, engines):
    with pytest.raises(t.InvalidJobError, match="takes 2 ranks from rank_offset 2"):
        client.submit(group_at(2))


def test_an_engine_that_reports_no_version_has_the_one_that_it_loaded(client, ranks):
    def versions():
        handle = client.call("get_weight_version", engines=[0])
        assert ranks.take() == w.GetInternalStateReq()
        ranks.say(w.GetInternalStateReqOutput(internal_state={}))
        return handle.wait()

    assert not versions()
    loading = client.submit(load("7"), engines=[0])
    ranks.take()
    ranks.say(w.UpdateWeightFromDiskReqOutput(success=True, message=""))
    assert loading.wait() and versions().message == "7"


def test_if_every_engine_is_a_newcomer_jobs_flow(client, engines):
    must(client, load("400"))
    with replaced(client, engines, 0, 1):
        assert (client.newcomers, placed(client)) == ({}, {0, 1})
        assert sum("missed the weights '400'" in str(each) for each in client.problems) == 2


def test_a_result_says_who_answered_and_when_ranks_disagree(client, engines):
    assert list(client.submit(PAUSE, engines=[1]).wait().engines) == [1]
    tagged = client.submit(w.IsSchedulerPausedReqInput()).wait()
    assert (tagged.success, list(tagged.engines)) == (True, [None, None])
    assert "disagree on is_paused" in tagged.disagreement and tagged.disagreement in tagged.message
    by_name = client.call("is_paused").wait()
    assert [json.loads(reply.message)["is_paused"] for reply in by_name.replies] == [False, True]
    assert (list(by_name.engines), by_name.disagreement[-13:]) == ([0, 1], "(False, True)")
    assert client.submit(w.IsSleepingReqInput()).wait().disagreement == ""


@pytest.mark.parametrize("link", ["internal", "gateway"])
def test_aborting_by_id_and_all(client, engines):
    streams = [client.submit(job(rid=rid, devices=[0])) for rid in "abc"]
    assert client.abort("a", "not ours").wait()
    assert [stream.cancel() for stream in streams[:2]] == [False, True]
    assert client.abort_all().wait()
    with pytest.raises(t.CallCancelledError):
        tokens(streams[2])
    assert client.submit(w.GetInternalStateReq()).wait().replies[0].internal_state["running"] == []


def test_a_key_that_names_no_field_warns(client, ranks):
    with pytest.warns(t.FieldWarning, match=r"no field 'mod'.*'mode'") as caught:
        client.call("pause_generation", {"mod": "wait"})
    assert caught[0].filename == __file__
    client.call("a_newer_method", {"anything": 1})


def test_a_load_goes_in_the_routes_spelling_or_not_at_all(client, ranks):
    body = {"names": ["a"], "dtype_names": ["torch.bfloat16"], "shapes": [[1]]}
    typed = w.UpdateWeightsFromDistributedReqInput(**body, weight_version=None)
    method = "update_weights_from_distributed"
    for attempt in lambda: client.call(method, body), lambda: client.submit(typed):
        with pytest.raises(t.InvalidJobError, match="not the name of a torch dtype"):
            attempt()
    client.call(method, body | {"dtype_names": ["bfloat16"]})
    assert ranks.take().args == [{"names": ["a"], "dtypes": ["bfloat16"], "shapes": [[1]]}]


def test_a_pause_that_waits_gets_the_long_timeout(client):
    assert client.call("pause_generation").timeout == client.submit(PAUSE).timeout == 1800
    assert client.call("pause_generation", {"mode": "keep"}).timeout == 60


def with_keys(**keys):
    return replace(REGISTRATION, unknown_fields=w.UnknownFields(named=keys))


def test_request_types_count_at_the_top_of_a_registration_too(client):
    registration = with_keys(request_types=["add", "abort", "control"])
    with contextlib.closing(Ranks(client.addresses, 2, registration)) as ranks:
        ranks.sync(client)
        with pytest.raises(t.InvalidJobError, match="stop strings"):
            client.submit(job(stop="END"))


def test_vllm_is_refused_by_name_and_sent_nothing():
    registration = replace(with_keys(block_size=16), vllm_version="0.35.0")
    with t.Client.gateway() as client:
        early = client.submit(job())
        with contextlib.closing(Ranks(client.addresses, 1, registration)) as vllm:
            for attempt in lambda: next(early), client.wait_ready, lambda: client.submit(job()):
                with pytest.raises(t.UnsupportedError, match=r"engine 0 is vLLM '0\.35\.0'"):
                    attempt()
            assert not vllm.inputs[0].poll(0)


def test_a_failed_registration_names_its_cause():
    with t.Client.gateway(engines=2) as client, contextlib.closing(Bare()) as bare:
        bare.greet(client.addresses.handshake, 0)
        with pytest.raises(t.CallTimeoutError, match="engine 0 shook hands but has not registered"):
            client.wait_ready(0)
        bare.greet(client.addresses.handshake, 0)
        with pytest.raises(t.CallTimeoutError, match="two ranks may share"):
            client.wait_ready(0)


def test_importing_the_transport_loads_neither_capture_nor_schema():
    code = "import sys, ts_wire.transport; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "ts_wire.transport" in loaded
    assert not {"ts_wire.capture", "ts_wire.schema"} & set(loaded)
