"""What holds on both links: bounds, timeouts, cancelling, and replies that carry no id."""

import pytest

import ts_wire as w
from tests.client.session.desk import FLUSH, FLUSHED, Desk, failure, refusal, row
from ts_wire.client.session import agenda, request_ids
from ts_wire.protocol.errors import ClosedError

pytestmark = pytest.mark.parametrize("is_gateway", [True, False], ids=["gateway", "internal"])
DEAD = "exited or lost its connection"


def aborted(desk):
    return [each.rids[0] if desk.is_gateway else each.rid for _, each in desk.sent()]


def test_a_reply_is_attributed_only_if_one_engine_was_asked(is_gateway):
    for size, senders in (1, [0]), (2, [None, None]):
        desk = Desk(is_gateway, size)
        call = desk.ask()
        desk.say(FLUSHED, *range(size))
        assert (call.result.replies, call.result.engines) == ([FLUSHED] * size, senders)
        assert (desk.session.changed, call.frames, desk.problems()) == ([call], [], [])


def test_a_timeout_comes_on_time_and_says_what_held_the_call(is_gateway):
    desk = Desk(is_gateway)
    first, second, third = (desk.ask(timeout=seconds) for seconds in (2, 1, 3))
    desk.say(FLUSHED)
    desk.wait(0.5)
    assert not second.is_done
    desk.wait(0.5)
    text = "CallTimeoutError: FlushCacheReqInput timed out after {} s: {} of 2 replies{} (here)"
    why = "; not sent: it was queued behind another call of its type"
    assert (failure(second), second.error.was_sent) == (text.format(1, 0, why), False)
    desk.wait(2)
    assert (failure(first), first.error.was_sent) == (text.format(2, 1, ""), True)
    assert (first.error.replies, first.error.engines) == ([FLUSHED], [None])
    why = "; not sent: an earlier call is still owed 1 reply; if none will come, call reset()"
    assert failure(third) == text.format(3, 0, why)
    desk.say(w.FlushCacheReqOutput(success=False), 1, 1)
    assert desk.problems() == [
        "UnexpectedMessageError: dropped a late FlushCacheReqOutput (success=False, '')",
        "UnexpectedMessageError: dropped a surplus or unsolicited FlushCacheReqOutput",
    ]


def test_a_reset_forgets_only_the_replies_to_ended_calls_of_its_type(is_gateway):
    desk = Desk(is_gateway)
    for request in FLUSH, w.IsSleepingReqInput(), w.ResumeSchedulerReqInput():
        call = desk.ask(request)
        assert (desk.session.cancel(call), desk.session.cancel(call)) == (True, False)
    assert failure(call) == "CallCancelledError: ResumeSchedulerReqInput was cancelled"
    desk.ask(w.IsSchedulerPausedReqInput())
    desk.ask()
    desk.sent()
    assert desk.session.reset(w.FlushCacheReqOutput) == 2
    desk.wait(0)
    assert desk.sent()[0] == (0, FLUSH)
    assert [desk.session.reset(None) for _ in range(2)] == [4, 0]


def test_calls_and_streams_have_a_bound_each(is_gateway):
    desk = Desk(is_gateway, max_pending=2)
    desk.generate("a")
    expected = "InvalidJobError: rid 'a' is running: give the job a new one"
    assert refusal(desk.generate, "a") == expected
    desk.generate("b"), desk.ask(), desk.ask()
    text = "QueueFullError: {} pending already (max_pending)"
    assert refusal(desk.generate, "c") == text.format("request 'c': 2 streams")
    assert refusal(desk.ask) == text.format("FlushCacheReqInput: 2 calls")


def test_what_waits_to_be_sent_is_bounded_in_bytes(is_gateway, monkeypatch):
    monkeypatch.setattr(agenda, "MOST_UNSENT_BYTES", 3 << 19)
    desk = Desk(is_gateway, 1, present=[])
    large = w.UpdateWeightFromDiskReqInput(model_path="x" * (1 << 20))
    first, _ = desk.ask(large), desk.ask()
    assert refusal(desk.ask, large).startswith(
        "QueueFullError: UpdateWeightFromDiskReqInput: 1 MiB of requests wait to be sent already ("
    )
    desk.session.cancel(first)
    desk.ask(large)
    desk.join(0)
    assert not desk.ask(large).is_done
    most, small = agenda.MOST_UNSENT_BYTES, agenda.SMALL_BYTES
    sizes = (0, most + 1), (most, small - 1), (most - small, small), (most - small + 1, small)
    assert [agenda.fits(*each) for each in sizes] == [True, True, True, False]


def test_an_engine_that_reads_nothing_is_sent_nothing(is_gateway):
    desk = Desk(is_gateway)
    stream = desk.generate()
    desk.sent()
    desk.full = {0}
    text = "QueueFullError: FlushCacheReqInput: an engine has stopped reading its input (here)"
    assert failure(desk.ask()) == text
    desk.session.cancel(stream)
    text = "request 'r' could not be aborted: its engine has stopped reading its input"
    assert (desk.sent(), desk.problems()) == ([], [f"QueueFullError: {text}"])


def test_closing_ends_everything_even_if_sending_fails(is_gateway):
    desk = Desk(is_gateway)
    items = desk.ask(), desk.generate(), desk.ask()
    desk.send = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        desk.session.close(ClosedError, "closed")
    assert [failure(each) for each in items] == [f"ClosedError: {i.name}: closed" for i in items]
    assert desk.session.changed == list(items)


def test_an_aborted_id_travels_under_another_and_can_be_aborted_by_either(is_gateway):
    desk = Desk(is_gateway, 1)
    desk.session.abort(["r"])
    assert (aborted(desk), desk.problems()) == (["r"], [])
    for wire_id, rids in ("r~1", ["r"]), ("r~2", ["r~2"]), ("r~3", None):
        stream = desk.generate("r")
        assert [request.rid for _, request in desk.sent()] == [wire_id]
        desk.rows(row("r", [1], 1), row(wire_id, [2, 3], 2))
        assert stream.received == 2
        desk.session.abort(rids)
        assert failure(stream) == "CallCancelledError: request 'r' was cancelled"
        assert aborted(desk) == [wire_id]
    desk.rows(row("r~3", [4], 3), row("x", [1], 1), row("y", [1], 1))
    text = "UnexpectedMessageError: dropped tokens for 2 unknown requests, such as 'x'"
    assert desk.problems() == [text]


def test_aborted_ids_are_remembered_for_a_time_and_up_to_a_number(is_gateway, monkeypatch):
    monkeypatch.setattr(request_ids, "_FEWEST_REMEMBERED", 2)
    monkeypatch.setattr(request_ids, "_MOST_REMEMBERED", 4)
    desk, remembered = Desk(is_gateway), []
    for rids, seconds in ("abcdeb", 0), ("f", 600), ("g", 601), ("h", 1202):
        desk.session.advance(seconds)
        desk.session.abort(rids)
        remembered.append("".join(desk.session.ids.aborted))
    assert remembered == ["cdeb", "debf", "fg", "gh"]


def test_a_streams_timeout_starts_anew_with_each_row(is_gateway):
    desk = Desk(is_gateway, 1)
    stream = desk.generate(timeout=2)
    desk.wait(1.5)
    desk.rows(row("r", [1], 1))
    desk.sent()
    desk.wait(1.5)
    assert not stream.is_done
    desk.wait(0.5)
    text = "CallTimeoutError: request 'r' timed out after 2 s: no further output (here)"
    assert (failure(stream), aborted(desk)) == (text, ["r"])


@pytest.mark.parametrize(("finished", "aborts"), [("", ["r"]), ("stop", [])])
def test_a_row_that_does_not_add_up_fails_its_stream(is_gateway, finished, aborts):
    desk = Desk(is_gateway, 1)
    stream = desk.generate()
    desk.sent()
    desk.rows(row("r", [1], 3, finished))
    text = "request 'r' has 2 tokens missing: 1 token came, and completion_tokens says 3 (here)"
    assert (failure(stream), stream.error.missing) == (f"LostTokensError: {text}", 2)
    assert aborted(desk) == aborts


def test_jobs_go_to_the_engine_with_the_fewest(is_gateway):
    desk = Desk(is_gateway)
    streams = [desk.generate(rid, devices=[0, 1]) for rid in "abc"]
    for rid in "ac":
        desk.rows(row(rid, [1], 1, "stop"))
    streams += [desk.generate(rid, devices=[1, 0]) for rid in "def"]
    places = [e if is_gateway else request.data_parallel_rank for e, request in desk.sent()]
    assert places == [0, 1, 0, 0, 1, 0]


def test_a_broken_reply_fails_its_call_and_is_counted(is_gateway):
    desk = Desk(is_gateway)
    first, second = desk.ask(), desk.ask()
    desk.sent()
    desk.say(FLUSHED.encode()[:-1])
    cause = first.error.__cause__
    text = f"BrokenReplyError: FlushCacheReqInput got a broken reply: {cause} (here)"
    assert (failure(first), desk.problems()) == (text, [f"{type(cause).__name__}: {cause}"])
    assert (first.error.path, first.error.offset, desk.sent()) == (cause.path, cause.offset, [])
    desk.say(FLUSHED, 1, 0, 1)
    assert second.result.success


def test_a_death_fails_what_was_sent_and_new_calls_wait_a_second_for_a_successor(is_gateway):
    desk = Desk(is_gateway, 1)
    who = "engine 0" if is_gateway else "an engine"
    call, stream = desk.ask(), desk.generate()
    desk.leave(0)
    text = f"EngineDeadError: FlushCacheReqInput: {who} {DEAD}"
    assert failure(call) == f"{text}; 0 of 1 replies (here)"
    assert (
        failure(stream) == f"EngineDeadError: request 'r': {who} {DEAD}; no further output (here)"
    )
    hopeless, ready = desk.ask(), desk.ready()
    desk.wait(0.5)
    lucky = desk.ask(w.ResumeSchedulerReqInput())
    assert not hopeless.is_done
    desk.wait(0.5)
    assert (failure(hopeless), failure(ready)) == (f"{text} (here)", None)
    desk.sent()
    desk.join(0)
    desk.wait(5)
    assert (ready.is_done, ready.error, failure(lucky)) == (True, None, None)
    assert desk.tags() == [(0, "ResumeSchedulerReqInput")]


def test_the_version_is_the_engines_own_word_or_else_that_of_the_last_load(is_gateway):
    desk = Desk(is_gateway)

    def versions(*states):
        call = desk.call("get_weight_version")
        for engine, state in enumerate(states):
            desk.say(w.GetInternalStateReqOutput(internal_state=state), engine)
        assert call.name == "call 'get_weight_version'"
        return [(each.success, each.message) for each in call.result.replies], call.result

    assert versions({}, {"weight_version": None})[0] == [
        (False, "it reports no weight version"),
        (True, None),
    ]
    desk.ask(w.UpdateWeightFromDiskReqInput(model_path="/m", weight_version="7"))
    desk.say(w.UpdateWeightFromDiskReqOutput(success=True, message=""), 0, 1)
    replies, result = versions({}, {"weight_version": 8})
    assert replies == [(True, "7"), (True, "8")]
    text = "the workers disagree on weight_version ('7', '8')"
    assert (result.message, result.disagreement) == (text, text)
    assert list(result.engines) == ([0, 1] if is_gateway else [None, None])
    assert [each.engine_index for each in result.replies] == [0, int(is_gateway)]
    assert versions({}, {})[1].disagreement == ""
    # One reply too many shows that an earlier one was not the answer to this client's load.
    desk.say(w.UpdateWeightFromDiskReqOutput(success=True, message=""))
    assert not versions({}, {})[1].success
