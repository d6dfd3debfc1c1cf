"""What an engine that replaces another has missed, and when it gets jobs."""

import pytest

import ts_wire as w
from tests.client.session.desk import Desk, failure
from ts_wire.transport import EngineChange

KEEP, RESUME = ("pause_generation", {"mode": "keep"}), ("continue_generation",)
SLEEP = ("release_memory_occupation",)


def load(version):
    return "update_weights_from_disk", {"model_path": "/m", "weight_version": version}


def do(desk, *calls, engines=None, **answers):
    for each in calls:
        call = desk.call(*each, engines=engines)
        desk.answer_calls(**answers)
        desk.session.cancel(call)


def replace(desk, *engines):
    for step in desk.leave, desk.join:
        for engine in engines:
            step(engine)
    return [text.removeprefix("UnexpectedMessageError: ") for text in desk.problems()]


@pytest.mark.parametrize(
    ("calls", "answers", "missed"),
    [
        ([KEEP], {}, "a pause"),
        ([SLEEP], {}, "a release of memory"),
        ([KEEP, load("2")], {}, "a pause and the weights '2'"),
        ([KEEP, RESUME], {}, ""),
        ([load("2")], {"refusing": [0]}, ""),
        ([load("2")], {"refusing": [1]}, "the weights '2'"),
        ([load("2")], {"silent": [0], "refusing": [1]}, "the weights '2'"),
        ([KEEP, RESUME], {"silent": [0]}, "a pause"),
    ],
)
def test_a_newcomer_is_told_from_a_member_by_the_cautious_guess(calls, answers, missed):
    desk = Desk(True)
    do(desk, *calls, **answers)
    told = [f"engine 1 missed {missed}: it gets no job until it is level or admitted"]
    assert replace(desk, 1) == (told if missed else [])
    assert list(desk.session.roster.changes)[2:] == [
        EngineChange(3, "left", 1),
        EngineChange(4, "joined", 1, missed),
    ]
    assert desk.session.roster.newcomers == ({1: missed} if missed else {})


def test_a_newcomer_gets_its_job_once_it_has_surely_loaded():
    desk = Desk(True)
    do(desk, load("2"))
    replace(desk, 1)
    impatient = desk.generate("a", timeout=1, devices=[1])
    desk.generate("b", devices=[1]), desk.wait(1)
    why = "2 of 2 engines registered; engine 1 missed the weights '2' and is not admitted (here)"
    assert failure(impatient).endswith(f"not sent: {why}")
    do(desk, load("2"), engines=[1], silent=[1])
    do(desk, load("3"), engines=[1])
    assert desk.sent() == []
    do(desk, load("2"), engines=[1])
    assert desk.tags() == [(1, "TokenizedGenerateReqInput")]
    assert desk.session.roster.changes[-1] == EngineChange(5, "admitted", 1, "the weights '2'")


def test_a_program_may_admit_a_newcomer():
    desk = Desk(True)
    do(desk, KEEP)
    replace(desk, 1)
    desk.generate(devices=[1])
    for _ in range(2):
        desk.session.admit(1), desk.wait(0)
    assert desk.tags() == [(1, "TokenizedGenerateReqInput")]
    assert desk.session.roster.changes[-1] == EngineChange(5, "admitted", 1, "a pause")


def test_a_call_that_is_under_way_is_missed_until_it_fails():
    desk = Desk(True)
    desk.call(*load("2"), engines=[0])
    replace(desk, 1)
    missed = "call 'update_weights_from_disk', which is under way"
    assert desk.session.roster.newcomers == {1: missed}
    desk.answer_calls(refusing=[0])
    assert desk.session.roster.newcomers == {}


def test_when_no_member_is_left_newcomers_serve_and_that_is_reported():
    anyway = "missed a pause, and gets jobs since no older engine is left"
    desk = Desk(True)
    do(desk, KEEP)
    assert replace(desk, 0, 1) == [f"engine 0 {anyway}", f"engine 1 {anyway}"]
    do(desk, KEEP)
    replace(desk, 1), desk.leave(0)
    assert desk.problems() == [f"UnexpectedMessageError: engine 1 {anyway}"]
    internal = Desk(False, 1)
    tensors = {"names": ["w"], "dtype_names": ["int8"], "shapes": [[1]], "weight_version": None}
    internal.ask(w.UpdateWeightsFromDistributedReqInput(**tensors))
    assert replace(internal, 0) == [
        "the engine, if it is a new one, missed a weight load, "
        "and gets jobs since no older engine is left"
    ]


def test_a_version_is_known_only_from_the_yes_to_the_last_load():
    desk = Desk(True)
    roster = desk.session.roster

    def versions():
        return [roster.version_on(engine) for engine in (0, 1, 2)]

    do(desk, load("1"), KEEP)
    assert versions() == ["1", "1", None]
    desk.call(*load("2"))
    overtaken = desk.sent()
    assert versions() == [None] * 3
    do(desk, load("3"), refusing=[1])
    for engine, call in overtaken:
        desk.say(w.ControlReplySlim(call_id=call.call_id, success=True), engine)
    assert versions() == ["3", None, None]
    before = roster.incarnations
    replace(desk, 0)
    assert versions() == [None] * 3
    assert [roster.incarnations[each] is before[each] for each in (0, 1)] == [False, True]
