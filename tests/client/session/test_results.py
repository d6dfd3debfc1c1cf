"""How the replies of several engines become one result."""

import ts_wire as w
from ts_wire.client.session.results import as_named_reply, result_of


def loaded(success, message):
    return w.UpdateWeightFromDiskReqOutput(success=success, message=message)


def test_refusals_come_first_and_each_message_once():
    replies = [loaded(True, "a"), loaded(False, "z"), loaded(True, "a"), loaded(True, "")]
    result = result_of(replies)
    assert (result.success, bool(result), result.message) == (False, False, "z | a")
    assert (result.replies, result.engines, result.disagreement) == (replies, [None] * 4, "")
    assert result_of([]).success


def test_answers_that_differ_are_listed_if_they_are_short():
    for count, rest in (8, ""), (9, ", ..."):
        result = result_of([w.IsSleepingReqOutput(is_sleeping=n == 1) for n in range(count)])
        text = f"the ranks disagree on is_sleeping (False, True{', False' * 6}{rest})"
        assert (result.success, result.message, result.disagreement) == (True, text, text)
    states = [w.GetInternalStateReqOutput(internal_state={"a": n}) for n in (1, 2)]
    assert result_of(states).disagreement == "the ranks disagree on internal_state"
    assert result_of(states[:1] * 2).disagreement == ""


def test_a_tagged_reply_can_stand_for_one_by_name():
    for success, message in (False, "no"), (True, None):
        expected = w.ControlReplySlim(call_id=0, success=success, message=message, engine_index=3)
        assert as_named_reply(loaded(success, message or ""), 3) == expected
