"""Rows on their way to a stream or a group: their bounds, their labels, and broken batches."""

from dataclasses import dataclass

import msgpack
import pytest

import ts_wire as w
from tests.client.session.desk import Desk, failure, row
from tests.transport.support import load, loaded
from ts_wire.client.session import backlog, delivery, groups

pytestmark = pytest.mark.usefixtures("backend")
APART = backlog.ROWS_KEPT_APART


def reading(desk, rid="r", **options):
    stream = desk.generate(rid, **options)
    stream.wants_rows = True
    return stream


def tokens(desk, stream, count=1):
    desk.rows(row(stream.rid, [7] * count, stream.received + count))


def test_a_reader_that_lags_finds_the_first_rows_apart_and_the_rest_as_one():
    desk = Desk(True, 1)
    stream = reading(desk)
    for _ in range(APART):
        tokens(desk, stream)
    assert (len(stream.rows), stream.gathered) == (APART, None)
    for _ in range(3):
        tokens(desk, stream)
    assert (len(stream.rows), len(stream.gathered.output_ids)) == (APART, 3)
    stream.rows.popleft()
    tokens(desk, stream)
    assert (sum(len(each.output_ids) for each in stream.rows), stream.gathered) == (APART + 3, None)


@pytest.mark.parametrize("wants_rows", [True, False])
def test_one_row_may_be_of_any_size_but_unread_ones_are_bounded(wants_rows, monkeypatch):
    monkeypatch.setattr(delivery, "MOST_UNREAD_BYTES", 1 << 20)
    desk, most = Desk(True, 1), (1 << 20) // 128
    stream, other = desk.generate("r"), desk.generate("other")
    stream.wants_rows = wants_rows
    tokens(desk, other, most + 1)
    # A row that its reader gets at once is not counted.
    for count in [1] * wants_rows + [most - 64, 64]:
        tokens(desk, stream, count)
    assert (failure(stream), failure(other)) == (None, None)
    tokens(desk, stream, 64)
    text = "QueueFullError: request 'r' was aborted with over 1 MiB of tokens unread"
    assert failure(stream) == text


@pytest.mark.parametrize(
    ("is_paused", "interval", "labels"),
    [
        (True, None, ["1", "1", "2", "2"]),
        (True, 2, ["1", "1", None, "2"]),
        (False, None, ["1", None, None, "2"]),
    ],
)
def test_a_row_has_a_version_only_if_all_its_tokens_have_it(is_paused, interval, labels):
    desk = Desk(False, 1)
    desk.ask(load("1")), desk.say(loaded(""))
    stream = reading(desk, stream_interval=interval)
    tokens(desk, stream)
    if is_paused:
        desk.ask(w.PauseSchedulerReqInput(mode="keep"))
        desk.say(w.PauseSchedulerReqOutput(success=True, message=""))
    desk.ask(load("2"))
    tokens(desk, stream)
    desk.say(loaded(""))
    tokens(desk, stream), tokens(desk, stream)
    assert [each.weight_version for each in stream.rows] == labels


def test_a_group_gets_a_step_for_each_batch_and_an_error_as_a_last_row():
    desk, group = Desk(True, 1), groups.StreamGroup(keeps_open=False)
    first, second = desk.generate("a"), desk.generate("b")
    tokens(desk, first)
    group.joining.extend([(first, "handle"), (second, "handle")])
    desk.session.groups[group] = None
    group.take_in()
    desk.rows(row("a", [1], 2, "stop"), row("b", [2], 1))
    assert (desk.session.changed[-1], group.is_cancelled) == (group, False)
    desk.session.changed.clear()
    desk.rows(row("b", [3], 5))
    detail = {"type": "error", "err_type": "LostTokensError", "message": str(second.error)}
    assert list(group.rows) == [
        [row("a", [7], 1), row("a", [1], 2, "stop"), row("b", [2], 1)],
        [row("b", [], 1, "error", finish_reason_detail=detail)],
    ]
    assert (group.is_done, desk.session.groups, first.group) == (True, {}, None)


def test_a_group_that_lags_leaves_rows_with_their_streams_until_it_has_caught_up():
    desk, group = Desk(True, 1), groups.StreamGroup(keeps_open=True)
    stream = desk.generate()
    group.joining.append((stream, "handle"))
    desk.session.groups[group] = None
    group.take_in()
    for _ in range(APART + 1):
        tokens(desk, stream)
    group.rows.popleft()
    tokens(desk, stream)
    assert (len(group.rows), len(stream.rows), group.holds_rows_back) == (APART - 1, 2, True)
    assert not group.publish()
    group.rows.clear()
    assert group.publish()
    assert ([len(step) for step in group.rows], group.holds_rows_back) == ([2], False)


@pytest.mark.parametrize("is_gateway", [True, False])
def test_a_broken_batch_fails_the_streams_that_it_names_or_else_all(is_gateway):
    desk = Desk(is_gateway, 1)
    streams = [desk.generate(rid) for rid in "ab"]
    tag = "BatchTokenIDOutSlim" if is_gateway else "BatchTokenIDOut"
    desk.say(msgpack.packb([[tag], ["a"]]))
    assert (len(desk.problems()), failure(streams[0])) == (1, None)
    for rids, failed in (["a", "x"], [True, False]), (["a", 1], [True, True]):
        desk.say(msgpack.packb([tag, rids, "broken"]))
        assert [stream.is_done for stream in streams] == failed
        cause = streams[sum(failed) - 1].error.__cause__
        assert desk.problems() == [f"{type(cause).__name__}: {cause}"]


def test_a_reply_is_read_as_its_calls_class_even_after_that_was_declared_anew():
    def declare():
        @dataclass(slots=True, kw_only=True)
        class CoolDownReqOutput(w.ControlOutput):
            success: bool

        @dataclass(slots=True, kw_only=True)
        class CoolDownReqInput(w.ControlRequest[CoolDownReqOutput]):
            pass

        return CoolDownReqInput(), CoolDownReqOutput(success=True)

    desk, (request, reply), _ = Desk(False, 1), declare(), declare()
    call = desk.ask(request)
    desk.say(reply)
    assert call.result.replies == [reply]
