"""Batches to rows and back, on both links."""

import copy
import dataclasses
import gc

import pytest

import ts_wire as w
from ts_wire.protocol.rows import encode_rows, full_batch, merge_into, rows_of, slim_batch

pytestmark = pytest.mark.usefixtures("backend")


def running(rid="a", **changes):
    return dataclasses.replace(w.OutputRow(rid, [7], "", 3, 1, 0, [], []), **changes)


FULL = w.OutputRow(
    rid="b",
    output_ids=[70_000, 2],
    finished_reason="stop",
    prompt_tokens=4,
    completion_tokens=5,
    cached_tokens=6,
    output_token_logprobs_val=[-0.5, -1.0],
    output_token_logprobs_idx=[70_000, 2],
    finish_reason_detail={"type": "stop", "matched": 2},
    spec_verify_ct=8,
    accept_draft_tokens=1.5,
    input_token_logprobs_val=[None, -2.0],
    input_token_logprobs_idx=[9, 10],
    input_top_logprobs_val=[None, [-3.0]],
    input_top_logprobs_idx=[None, [11]],
    output_top_logprobs_val=[[-4.0], [-5.0]],
    output_top_logprobs_idx=[[12], [13]],
)
LINKS = pytest.mark.parametrize("engine_index", [None, 3], ids=["internal", "gateway"])


def carried(rows, engine_index):
    batch = w.Message.decode_frames(encode_rows(rows, engine_index))
    if engine_index is None:
        return rows_of(batch)
    assert batch.engine_index == engine_index
    return batch.rows()


@LINKS
@pytest.mark.parametrize("rows", [[], [FULL], [running(str(n)) for n in range(300)]], ids=len)
def test_rows_arrive_as_they_were_sent(rows, engine_index):
    assert carried(rows, engine_index) == rows
    assert carried(tuple(rows), engine_index) == rows


@LINKS
def test_a_column_that_one_row_uses_is_filled_for_the_others(engine_index):
    plain, full = carried([running(), FULL], engine_index)
    assert full == FULL
    assert (plain.spec_verify_ct, plain.accept_draft_tokens) == (0, None)
    assert (plain.finish_reason_detail, plain.output_top_logprobs_val) == (None, [])


@LINKS
def test_a_wrong_field_names_its_column_and_row(engine_index):
    with pytest.raises(w.EncodeError, match=r"\.prompt_tokens\[1\]: expected int, got None"):
        encode_rows([running(), running(prompt_tokens=None)], engine_index)


@LINKS
def test_rows_of_another_class_and_rows_with_a_field_deleted(engine_index):
    names = [each.name for each in dataclasses.fields(FULL) if each.compare]
    lookalike = dataclasses.make_dataclass("Lookalike", names)(*dataclasses.astuple(FULL)[:-2])
    assert encode_rows([FULL, lookalike], engine_index) == encode_rows([FULL, FULL], engine_index)
    for name in names:
        broken = running()
        delattr(broken, name)
        with pytest.raises(AttributeError, match=name):
            encode_rows([running(), broken], engine_index)
    assert gc.isenabled()


def test_rows_get_lists_of_their_own_where_the_internal_link_sent_none():
    batch = full_batch([running("a"), running("b")])
    batch.output_token_logprobs_val, batch.cached_tokens = [[-1.0]], []
    first, second = rows_of(batch)
    first.output_token_logprobs_val.append(-2.0)
    assert second == running("b")


@pytest.mark.parametrize("column", ["output_ids", "finished_reasons"])
@pytest.mark.parametrize("size", [0, 1, 3])
def test_a_ragged_column_is_named(column, size):
    rows = [running("a"), running("b")]
    for batch, split in (full_batch(rows), rows_of), (slim_batch(rows), w.BatchTokenIDOutSlim.rows):
        setattr(batch, column, getattr(batch, column)[:1] * size)
        with pytest.raises(w.DecodeError, match=rf"\.{column}: ragged column: {size} entr.* for 2"):
            split(batch)


@pytest.mark.parametrize("spec_verify_ct", [None, 2])
def test_merging_joins_the_lists_and_takes_the_later_counts(spec_verify_ct):
    row = w.OutputRow("a", [1], "", 3, 1, 0, [-1.0], [1])
    later = w.OutputRow("a", [2], "stop", 4, 2, 5, [-2.0], [2], spec_verify_ct=spec_verify_ct)
    merge_into(row, later)
    lists = {"output_ids": [1, 2], "output_token_logprobs_idx": [1, 2]}
    assert row == dataclasses.replace(later, output_token_logprobs_val=[-1.0, -2.0], **lists)


def test_merging_repeats_a_steps_top_log_probabilities_but_not_the_prompts():
    row = copy.deepcopy(FULL)
    merge_into(row, FULL)
    assert row.output_top_logprobs_idx == FULL.output_top_logprobs_idx * 2
    assert row.input_top_logprobs_idx == FULL.input_top_logprobs_idx
