"""The internal link, where only connections tell who is there, and the fence after one breaks."""

import pytest

import ts_wire as w
from tests.client.session.desk import FLUSH, FLUSHED, Desk, failure, refusal, row
from ts_wire.client.session.internal import InternalSession

IS_PAUSED, IS_SLEEPING = w.IsSchedulerPausedReqInput(), w.IsSleepingReqInput()
OPEN, PAUSED = (w.IsSchedulerPausedReqOutput(is_paused=each) for each in (False, True))
AWAKE = w.IsSleepingReqOutput(is_sleeping=False)
WAIT = w.PauseSchedulerReqInput(mode="wait")


def requests(desk):
    return [request for _, request in desk.sent()]


def cut_and_heal(desk):
    """Every connection breaks and is made again. The engine may or may not be the same."""
    for step in desk.leave, desk.join:
        for engine in range(desk.session.engines):
            step(engine)
    desk.sent()


def test_what_this_link_does_not_have_is_refused():
    desk = Desk(False)
    assert refusal(desk.ask, engines=[0]) == (
        "UnsupportedError: FlushCacheReqInput: on the internal link every rank gets every call"
    )
    assert refusal(desk.call, "own") == (
        "UnsupportedError: call 'own': the internal link has no calls by name; "
        "submit a ControlRequest"
    )
    text = "InvalidJobError: unknown engine 2: the ranks are 0 to 1"
    assert refusal(desk.generate, devices=[1, 2]) == text
    assert "top_k must be at most 127" in refusal(desk.generate, top_k=128)
    desk.session = InternalSession(desk, 1, 9, max_model_len=3)
    assert refusal(desk.generate).startswith("InvalidJobError: a prompt of 2 tokens leaves no room")


def test_a_wait_for_the_engines_says_how_many_are_connected():
    desk = Desk(False, 3, present=[])

    def attendance():
        ready = desk.ready(timeout=2)
        desk.wait(2)
        return failure(ready).removeprefix("CallTimeoutError: waiting timed out after 2 s: ")

    assert attendance() == "no engine is connected; a firewall (here)"
    desk.join(0), desk.join(1), desk.join(2), desk.leave(2)
    assert attendance() == "2 of 3 engines connected; a firewall (here)"
    assert [(each.kind, each.engine) for each in desk.session.roster.changes] == [
        *[("joined", None), ("left", None)]
    ]
    # What left may have been no rank, and a reset says so.
    desk.session.reset(None)
    assert (desk.ready().is_done, desk.session.roster.changes[-1].kind) == (True, "joined")


def test_while_two_engines_take_input_calls_fail_and_aborts_go_to_both():
    desk = Desk(False, 1)
    call, stream = desk.ask(), desk.generate()
    desk.sent()
    desk.join(0)
    why = (
        "2 engines are connected to the input, and each would get only some of the requests: "
        "stop all but one, or give each a client of its own (here)"
    )
    assert desk.problems() == [
        f"SurplusEngineError: an engine connected: {why}",
        "SurplusEngineError: one rank too many has connected: the client expects 1 (engines), "
        "and counts so many replies",
    ]
    later = desk.ask()
    desk.wait(1)
    assert failure(call) == failure(later) == f"SurplusEngineError: FlushCacheReqInput: {why}"
    assert desk.session.cancel(stream)
    assert desk.sent() == [(0, w.AbortReq(rid="r"))] * 2


@pytest.mark.parametrize("heard", [None, "rows", "a reply"])
def test_a_spare_connection_that_closes_matters_only_if_it_was_heard(heard):
    desk = Desk(False, 1)
    stream = desk.generate()
    desk.session.on_connect("output")
    if heard == "rows":
        desk.rows(row("r", [1], 1), engine=7)
    elif heard:
        desk.ask(), desk.say(FLUSHED, 7)
    else:
        desk.rows(row("unknown", [1], 1), engine=7), desk.say(FLUSHED, 7), desk.say(FLUSH, 7)
        assert desk.problems()[-1].endswith(": dropped an unsolicited FlushCacheReqInput")
    desk.session.on_disconnect("output", desk.now, 7)
    desk.wait(9.5)
    assert not stream.is_done
    desk.wait(0.5)
    assert stream.is_done == bool(heard)


def test_a_request_that_ran_on_while_the_engine_was_cut_off_is_aborted_once():
    desk = Desk(False, 1)
    desk.generate("cut"), desk.session.cancel(desk.generate("cancelled"))
    cut_and_heal(desk)
    for count in 1, 2:
        desk.rows(row("cut", [1], count), row("cancelled", [1], count))
    assert (requests(desk), desk.problems()) == ([w.AbortReq(rid="cut")], [])


def test_after_a_loss_queries_show_that_no_old_reply_can_come():
    desk = Desk(False)
    desk.ask(), desk.ask(w.ResumeSchedulerReqInput())
    cut_and_heal(desk)
    call = desk.ask()
    # One query, and one more for each slow operation that may be queued.
    for _ in range(3):
        assert requests(desk) == [IS_PAUSED]
        desk.say(OPEN, 0, 1)
    assert requests(desk) == [FLUSH]
    desk.say(FLUSHED, 0, 1)
    desk.ask(w.ResumeSchedulerReqInput())
    assert (call.result.success, desk.tags()) == (True, [(0, "ResumeSchedulerReqInput")])


def test_a_reset_ends_the_queries():
    desk = Desk(False)
    desk.ask()
    cut_and_heal(desk)
    desk.ask()
    assert desk.session.reset(w.IsSleepingReqOutput) == 0
    assert desk.session.reset(None) == 2
    desk.ask(IS_PAUSED)
    assert requests(desk) == [IS_PAUSED, FLUSH, IS_PAUSED]


def test_a_second_loss_starts_the_queries_anew():
    desk = Desk(False, 1)
    desk.ask()
    cut_and_heal(desk)
    desk.ask(), desk.say(OPEN)
    desk.session.on_connect("output")
    desk.session.on_disconnect("output", desk.now, 0)
    desk.sent()
    for _ in range(2):
        desk.say(OPEN, 5)
        assert requests(desk) == [IS_PAUSED]
    desk.say(OPEN, 5)
    assert requests(desk) == [FLUSH]


@pytest.mark.parametrize("answer", [OPEN, PAUSED])
def test_a_pause_that_may_still_be_draining_cannot_be_repeated(answer):
    desk = Desk(False, 1)
    desk.ask(WAIT)
    cut_and_heal(desk)
    call = desk.ask(WAIT)
    desk.say(answer, 0, 0)
    assert requests(desk) == [IS_PAUSED] * 2 + [WAIT] * (answer is OPEN)
    if answer is PAUSED:
        text = "EngineDeadError: PauseSchedulerReqInput was not sent: a connection was lost"
        assert failure(call).startswith(text)
        assert failure(call).endswith("or call reset() if it has drained (here)")


def test_if_every_query_is_in_doubt_one_is_asked_more_often_than_it_is_owed():
    desk = Desk(False)
    desk.ask(IS_PAUSED), desk.ask(IS_SLEEPING), desk.ask(w.GetInternalStateReq())
    desk.say(AWAKE)
    cut_and_heal(desk)
    desk.ask(IS_PAUSED)
    for _ in range(2):
        assert requests(desk) == [IS_SLEEPING]
        desk.say(AWAKE, 0, 1)
    assert requests(desk) == [IS_PAUSED]
    assert desk.session.reset(w.IsSleepingReqOutput) == 1


@pytest.mark.parametrize("is_heard_again", [False, True])
def test_the_queries_wait_while_a_former_engines_connection_may_be_open(is_heard_again):
    desk = Desk(False, 1)
    desk.ask(IS_SLEEPING), desk.say(AWAKE, 0), desk.ask()
    desk.session.on_disconnect("input", desk.now)
    desk.wait(0.125)
    desk.session.on_connect("input")
    desk.ask(), desk.sent()
    desk.say(OPEN, 0 if is_heard_again else 5)
    assert requests(desk) == [IS_PAUSED] * is_heard_again
