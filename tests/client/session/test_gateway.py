"""The gateway link: who is served, calls by name, and whose connection has broken."""

from dataclasses import replace

import msgpack
import pytest

import ts_wire as w
from tests.client.session.desk import FLUSH, FLUSHED, Desk, failure, refusal, row
from tests.transport.support import REGISTRATION
from ts_wire.client.session.fleet import named
from ts_wire.protocol.handshake import declared

DEAD = "exited or lost its connection"


def registration(request_types=("add", "abort", "control"), revision=1, **fields):
    given = declared(replace(REGISTRATION, **fields))
    given.capabilities.request_types = list(request_types)
    given.capabilities.wire_revision = revision
    return given


def attendance(desk):
    ready = desk.ready(timeout=1)
    desk.wait(1)
    return failure(ready).removeprefix("CallTimeoutError: waiting timed out after 1 s: ")


def test_a_wait_for_the_engines_says_who_has_come():
    desk = Desk(True, 3, present=[])
    assert attendance(desk) == "0 of 3 engines registered; a firewall (here)"
    desk.session.fleet.on_hello(1)
    desk.join(1)
    for index in 0, 2, 2:
        desk.session.fleet.on_hello(index)
    assert desk.session.fleet.known_indexes() == 3
    assert attendance(desk) == (
        "1 of 3 engines registered: engine 1; "
        "engine 2 came more than once: two ranks may share that index; "
        "engine 0, 2 shook hands but has not registered: it may still be loading, or be unable to "
        "reach the input address; a firewall (here)"
    )
    desk.join(2)
    assert "engine 1, 2; engine 2 came more than once" in attendance(desk)
    assert named(range(8)) + ", ..." == named(range(9)) == "engine 0, 1, 2, 3, 4, 5, 6, 7, ..."


def test_nothing_for_the_whole_fleet_is_sent_until_it_is_whole():
    desk = Desk(True, present=[0])
    call, stream = desk.ask(timeout=1), desk.generate(timeout=1)
    desk.ask(w.IsSleepingReqInput(), engines=[0])
    desk.wait(1)
    assert desk.tags() == [(0, "IsSleepingReqInput")]
    why = "not sent: 1 of 2 engines registered: engine 0; a firewall (here)"
    assert failure(call).endswith(f"after 1 s: 0 of 2 replies; {why}")
    assert failure(stream).endswith(f"after 1 s: {why}")


def test_an_index_that_registers_again_has_restarted_and_one_too_many_is_ignored():
    desk = Desk(True)
    first, second = desk.generate("a"), desk.generate("b")
    desk.join(1)
    text = "engine 1 registered again: it has restarted, or two engines share that index"
    assert desk.problems() == [f"UnexpectedMessageError: {text}"]
    desk.wait(0.125)
    assert (first.is_done, second.is_done, list(desk.session.fleet.present)) == (0, 1, [0, 1])
    text = "UnexpectedMessageError: ignored engine 2: the client expects 2 and has them all"
    assert refusal(desk.join, 2) == refusal(desk.session.fleet.on_hello, 2) == text


def test_another_index_may_take_a_dead_engines_place():
    desk = Desk(True)
    desk.leave(0)
    assert not desk.ask(engines=[0]).is_done
    desk.join(5)
    text = "unknown engine 0: the fleet is engine 1, 5"
    assert refusal(desk.ask, engines=[0]) == f"UnsupportedError: {text}"
    assert refusal(desk.generate, devices=[0]) == f"InvalidJobError: {text}"


def test_a_job_goes_only_where_it_would_be_taken():
    desk = Desk(True, 3, present=[])
    desk.join(0, registration(["abort"]))
    desk.join(1, registration(max_model_len=4))
    desk.join(2, registration(revision=0))
    desk.generate("long", prompt=[1, 2, 3]), desk.generate("stops", stop="."), desk.generate("b")
    assert [engine for engine, _ in desk.sent()] == [2, 2, 1]
    text = "InvalidJobError: engine 0: it did not declare the request type 'add'"
    assert refusal(desk.generate, devices=[0, 1], stop=".") == text
    text = "InvalidJobError: engine 1: the gateway link takes no stop strings: send stop_token_ids"
    assert refusal(desk.generate, devices=[1], stop=".") == text
    assert refusal(desk.ask) == (
        "UnsupportedError: FlushCacheReqInput: engine 0 did not declare the request type "
        "'control', so it would drop this without a reply"
    )
    assert desk.ready().is_done


def test_vllm_is_refused_until_it_leaves():
    vllm = w.EngineCoreReadyResponse.decode(
        msgpack.packb({"max_model_len": 9, "vllm_version": "0.9", "block_size": 16})
    )
    desk = Desk(True, 1, present=[])
    text = (
        "engine 0 is vLLM '0.9', which shares only the handshake with TokenSpeed and would die of "
        "its first request"
    )
    assert refusal(desk.join, 0, vllm) == f"UnsupportedError: {text}"
    assert refusal(desk.generate) == f"UnsupportedError: request 'r': {text}"
    desk.leave(0)
    assert not desk.generate().is_done


def test_calls_by_name_are_told_apart_by_id_and_given_in_the_engines_order():
    desk = Desk(True)
    first, second = desk.call("flush_cache"), desk.call("own", 1, timeout=1)
    sent = desk.sent()
    assert [(engine, call.call_id, call.args) for engine, call in sent] == [
        *[(0, 1, []), (1, 2, []), (0, 3, [1]), (1, 4, [1])]
    ]
    for call_id, engine in (2, 1), (3, 0), (1, 0):
        desk.say(w.ControlReplySlim(call_id=call_id, success=True, message=str(call_id)), engine)
    assert [(each.engine_index, each.message) for each in first.result.replies] == [
        *[(0, "1"), (1, "2")]
    ]
    assert first.result.engines == [0, 1]
    desk.wait(1)
    text = "call 'own' timed out after 1 s: 1 of 2 replies, none from engine 1 (here)"
    assert (failure(second), second.error.engines) == (f"CallTimeoutError: {text}", [0])
    for message in "late", None:
        desk.say(w.ControlReplySlim(call_id=4, success=False, message=message))
    text = "UnexpectedMessageError: dropped a late, surplus or unsolicited answer to call 4"
    assert desk.problems() == [f"{text} (success=False, {said!r})" for said in ("late", "")]


def test_an_operation_that_has_no_call_by_name_asks_one_engine_at_a_time():
    desk = Desk(True)
    call = desk.call("is_sleeping")
    for engine in 0, 1:
        assert desk.sent() == [(engine, w.IsSleepingReqInput())]
        desk.say(w.IsSleepingReqOutput(is_sleeping=bool(engine)), engine)
    assert call.result.replies == [
        w.ControlReplySlim(call_id=0, success=True, message=message, engine_index=engine)
        for engine, message in enumerate(['{"is_sleeping": false}', '{"is_sleeping": true}'])
    ]
    assert (call.name, call.result.engines) == ("call 'is_sleeping'", (0, 1))
    assert call.result.disagreement == "the ranks disagree on is_sleeping (False, True)"


def group(**fields):
    given = {"master_address": "a", "master_port": 1, "rank_offset": 1, "world_size": 3}
    return w.InitWeightsUpdateGroupReqInput(**given | fields)


def test_a_group_is_asked_for_by_name_and_only_if_it_could_meet():
    desk = Desk(True, present=[])
    for engine in 0, 1:
        desk.join(engine, registration(world_size=2))
    name = "InvalidJobError: InitWeightsUpdateGroupReqInput: "
    assert refusal(desk.ask, group()).startswith(f"{name}engine 0, 1 are separate workers, ")
    text = "the worker of engine 1 takes 2 ranks from rank_offset 2, but world_size is 3"
    assert refusal(desk.ask, group(rank_offset=2), engines=[1]) == name + text
    for offset in -1, 3:
        text = f"rank_offset {offset} is no rank of a world_size of 3"
        assert refusal(desk.ask, group(rank_offset=offset), engines=[1]) == name + text
    calls = [desk.ask(group(rank_offset=engine), engines=[engine]) for engine in (0, 1)]
    desk.answer_calls(refusing=[1])
    assert [call.result.replies for call in calls] == [
        [w.InitWeightsUpdateGroupReqOutput(success=each, message="")] for each in (True, False)
    ]
    ranks = Desk(True, present=[])
    for engine in 0, 1:
        ranks.join(engine, registration(world_size=2, data_parallel_rank=engine))
    assert not ranks.ask(group()).is_done


def test_a_death_spares_what_does_not_depend_on_that_engine():
    desk = Desk(True)
    spared = desk.generate("a"), desk.ask(engines=[0]), desk.call("own")
    doomed = desk.generate("b"), desk.ask(w.IsSleepingReqInput()), desk.call("own", engines=[1])
    desk.say(w.ControlReplySlim(call_id=2, success=True), 1)
    desk.session.on_disconnect(1, desk.now)
    desk.wait(0.0625)
    assert not any(item.is_done for item in doomed)
    desk.sent()
    desk.wait(20)
    assert [item.is_done for item in (*spared, *doomed)] == [False] * 3 + [True] * 3
    assert desk.sent() == []
    desk.generate("c")
    assert desk.tags() == [(0, "TokenizedGenerateReqInput")]
    pinned = desk.generate("d", devices=[1])
    desk.wait(1)
    assert failure(pinned) == f"EngineDeadError: request 'd': engine 1 {DEAD} (here)"


@pytest.mark.parametrize(("size", "who"), [(1, "engine 0"), (2, "an engine")])
def test_the_last_word_of_an_engine_does_not_name_it(size, who):
    desk = Desk(True, size)
    call = desk.ask()
    desk.say(b"ENGINE_CORE_DEAD")
    desk.wait(0.0625)
    desk.say(b"ENGINE_CORE_DEAD")
    desk.wait(0.0625)
    text = f"FlushCacheReqInput: {who} {DEAD}; 0 of {size} replies (here)"
    assert failure(call) == f"EngineDeadError: {text}"


@pytest.mark.parametrize("heard", ["its rows", "its reply", "the other's rows"])
def test_a_broken_output_connection_gives_that_engines_requests_ten_seconds(heard):
    desk = Desk(True)
    other, silent = desk.generate("other", devices=[0]), desk.generate("silent", devices=[1])
    lively = desk.generate("lively", devices=[1])
    if heard == "its reply":
        desk.sent(), desk.call("own", engines=[1]), desk.answer_calls()
    else:
        engine, rid = (1, "silent") if heard == "its rows" else (0, "other")
        desk.rows(row(rid, [1], 1), engine=engine)
    desk.session.on_output_lost(1, desk.now)
    desk.wait(9.5)
    desk.rows(row("lively", [1], 1), engine=7)
    assert not silent.is_done
    desk.wait(0.5)
    text = f"EngineDeadError: request 'silent': an engine {DEAD}; no further output (here)"
    assert [failure(each) for each in (other, silent, lively)] == [None, text, None]


def test_a_stream_without_counts_cannot_outlive_a_broken_connection():
    desk = Desk(True, 1)
    stream = desk.generate()
    desk.rows(row("r", [1], 0))
    desk.session.on_output_lost(0, desk.now)
    text = f"EngineDeadError: request 'r': its engine {DEAD}; no further output (here)"
    assert failure(stream) == text


@pytest.mark.parametrize("order", ["a stranger", "input first", "output first", "too far apart"])
def test_a_connection_that_was_never_heard_may_be_nobodys_or_a_leavers(order):
    desk = Desk(True)
    stream = desk.generate(devices=[0])
    if order == "a stranger":
        desk.session.on_output_opened()
    elif order != "output first":
        desk.session.on_disconnect(1, desk.now)
        desk.wait(30 + (order == "too far apart"))
        desk.session.on_registration(1, registration(), desk.now)
    desk.session.on_output_lost(9, desk.now)
    if order == "output first":
        desk.session.on_disconnect(1, desk.now)
    desk.wait(11)
    assert stream.is_done == (order == "too far apart")


def test_a_dead_engines_reply_is_awaited_while_its_connection_is_open():
    desk = Desk(True, 1)
    desk.generate(), desk.rows(row("r", [1], 1)), desk.ask()
    desk.session.on_disconnect(0, desk.now)
    desk.wait(0.125)
    desk.session.on_registration(0, registration(), desk.now)
    call = desk.ask(timeout=1)
    desk.wait(1)
    assert failure(call).endswith(
        "an earlier call is still owed 1 reply, and since a connection was lost it is not known "
        "whether it was dropped; if none will come, call reset() (here)"
    )
    call = desk.ask()
    desk.sent()
    desk.session.on_output_opened()
    desk.session.on_output_lost(0, desk.now)
    desk.wait(0)
    assert desk.sent() == [(0, FLUSH)]
    desk.say(FLUSHED, 1)
    assert call.result.success


def test_after_a_death_only_the_survivors_are_asked_whether_their_reply_is_still_to_come():
    desk = Desk(True, 3)
    desk.ask(engines=[1, 2]), desk.leave(2), desk.sent()
    desk.ask(engines=[1])
    for _ in range(2):
        assert desk.tags() == [(1, "IsSchedulerPausedReqInput")]
        desk.say(w.IsSchedulerPausedReqOutput(is_paused=False), 1)
    assert desk.sent() == [(1, FLUSH)]
