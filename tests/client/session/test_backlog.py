"""Rows that nobody has read yet come back as they were sent, and their size is known."""

import copy

import pytest

import ts_wire as w
from tests.client.session.desk import row
from ts_wire.client.session import backlog
from ts_wire.client.session.pending import Stream

APART = backlog.ROWS_KEPT_APART
LOGPROBS = {"output_token_logprobs_val": [-1.0, -2.0], "output_token_logprobs_idx": [1, 2]}


def rows_with(*changes):
    """Return a row of two tokens for each change of its fields."""
    rows = [row("r", [count, count + 1], 2 * count + 2) for count in range(len(changes))]
    for each, fields in zip(rows, changes, strict=True):
        for name, value in copy.deepcopy(fields).items():
            setattr(each, name, value)
    return rows


def gathering(rows):
    """Return a stream that was given the rows, and its unread bytes after each."""
    stream = Stream("r", 1, [], rid="r", prompt_tokens=2, has_stop_strings=False)
    return stream, [backlog.gather(stream, each) for each in copy.deepcopy(rows)]


@pytest.mark.parametrize("release", [backlog.release, backlog.release_at_end])
@pytest.mark.parametrize(
    "odd",
    [
        {},
        LOGPROBS,
        {"output_token_logprobs_val": [-1.0, -2.0]},
        {"cached_tokens": 1},
        {"accept_draft_tokens": 0.5},
        {"finish_reason_detail": {"type": "note"}},
        {"input_token_logprobs_val": [None, -1.0]},
        {"output_top_logprobs_val": [[-1.0], [-2.0]]},
        {"weight_version": "2"},
    ],
    ids=lambda odd: "+".join(odd),
)
def test_a_late_reader_gets_the_engines_own_rows(odd, release):
    last = {"finished_reason": "stop", "finish_reason_detail": {"type": "stop"}}
    sent = rows_with({}, {}, odd, odd, odd, {}, last)
    stream, _ = gathering(sent)
    release(stream)
    assert (list(stream.rows), stream.gathered) == (sent, None)
    assert [each.weight_version for each in stream.rows] == [each.weight_version for each in sent]


@pytest.mark.parametrize("fields", [{}, LOGPROBS])
def test_plain_rows_wait_as_one_and_only_the_first_are_cut_apart_again(fields):
    sent = rows_with(*[fields] * (APART + 3))
    assert not gathering(sent[: APART + 1])[0].rows
    stream, sizes = gathering(sent)
    assert sizes == [256 * count for count in range(1, APART + 4)]
    backlog.release(stream)
    assert list(stream.rows)[:APART] == sent[:APART]
    assert [len(each.output_ids) for each in list(stream.rows)[APART:]] == [6]


def test_further_log_probabilities_count_as_bytes_until_they_are_read():
    tops = {"output_top_logprobs_val": [[-1.0], [-1.0, -2.0]]}
    prompt = {"input_token_logprobs_val": [None, -1.0], "input_top_logprobs_val": [None, [-1.0]]}
    sent = rows_with({}, {}, tops, prompt, {})
    assert list(map(backlog.is_light, sent)) == [True, True, False, False, True]
    stream, sizes = gathering(sent)
    heavy = 256 + 80 * 7
    assert sizes == [256, 512, 512 + heavy, 512 + 2 * heavy, 768 + 2 * heavy]
    for _ in range(3):
        stream.rows.popleft()
    assert backlog.gather(stream, row("r", [9], 11)) == heavy + 256 + 128
    long_rows = (row("r", range(count), count) for count in (63, 64))
    assert list(map(backlog.is_light, long_rows)) == [True, False]


def test_the_whole_output_says_which_weights_made_which_tokens():
    def whole(*changes):
        stream, _ = gathering(rows_with(*changes))
        first, again = (copy.deepcopy(backlog.whole_output(stream)) for _ in range(2))
        assert first == again
        return first and (first.output_ids, first.weight_version, first.weight_spans)

    old, new, empty = {"weight_version": "1"}, {"weight_version": "2"}, {"output_ids": []}
    assert whole() is None
    assert whole(old | empty) == ([], None, [])
    assert whole(old, old) == ([0, 1, 1, 2], "1", [w.WeightSpan("1", 0, 4)])
    assert whole(old, new | empty) == ([0, 1], "1", [w.WeightSpan("1", 0, 2)])
    spans = [w.WeightSpan("1", 0, 2), w.WeightSpan(None, 2, 4), w.WeightSpan("2", 4, 8)]
    assert whole(old, {}, new, new) == ([0, 1, 1, 2, 2, 3, 3, 4], None, spans)
