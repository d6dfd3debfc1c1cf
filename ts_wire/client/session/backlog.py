"""Keeps the tokens that a stream's reader has not taken yet.

A reader that iterates, and keeps up, finds each row in `stream.rows`. In any other case new tokens
are appended to a single row, `stream.gathered`, which costs far less than many short ones and wakes
nobody. That is so while the reader waits for the whole result, or lags by `ROWS_KEPT_APART` rows,
or has not come yet. One who comes late may still want the engine's own rows, so until then
`stream.cuts` notes where the first of them ended.

A gathered row never spans two weight versions. It moves to `rows`, and a new one begins.

Only the I/O thread calls these functions until the stream is done, and then only its reader.
"""

from dataclasses import fields, replace
from itertools import groupby
from operator import attrgetter, length_hint
from typing import Any

from ts_wire.client.session.pending import Cut, Stream
from ts_wire.messages.outputs import OutputRow, WeightSpan
from ts_wire.protocol.rows import merge_into

ROWS_KEPT_APART = 63
LIGHT_TOKENS = 64
# About what Python spends on a token, and on a further log probability with its id.
_TOKEN_BYTES, _ENTRY_BYTES = 128, 80
_NAMES = [each.name for each in fields(OutputRow)]
_all_fields = attrgetter(*_NAMES)
_rare_lists = attrgetter(*(name for name in _NAMES if "input_" in name or "_top_" in name))


def is_light(row: OutputRow) -> bool:
    """Return whether a row is too small to be worth counting among a few."""
    return len(row.output_ids) < LIGHT_TOKENS and not _has_further_logprobs(row)


def gather(stream: Stream, row: OutputRow) -> int:
    """Keep a row, and return about how many bytes the stream's unread tokens take now."""
    cuts, gathered = stream.cuts, stream.gathered
    if gathered is not None and gathered.weight_version != row.weight_version:
        release(stream)
    elif gathered is not None and cuts is not None:
        has_room = len(stream.rows) + len(cuts) < ROWS_KEPT_APART
        if stream.is_counted and _can_be_cut_apart(gathered, row):
            cuts += [_cut_after(gathered)] if has_room else []
        elif has_room:
            release(stream)
        else:
            _release_all_but_last(stream)
            stream.cuts = None
    if stream.gathered is None:
        stream.gathered = row
    else:
        merge_into(stream.gathered, row)
    stream.gathered_bytes += _size_beyond_tokens(row)
    # The reader has taken the oldest rows since their sizes were noted.
    del stream.sizes[: max(0, len(stream.sizes) - stream.rows_unread)]
    return sum(stream.sizes) + _gathered_size(stream)


def release(stream: Stream) -> None:
    """Move what has been gathered to the rows."""
    _release_all_but_last(stream)
    if stream.gathered is not None:
        stream.sizes.append(_gathered_size(stream))
        stream.rows.append(stream.gathered)
        stream.gathered, stream.gathered_bytes = None, 0


def release_at_end(stream: Stream) -> None:
    """As `release`, for the reader of a stream that is done. It may be interrupted and repeated."""
    if stream.gathered is not None:
        if stream.remainder is None:
            stream.remainder = iter(_cut_apart(stream.gathered, stream.cuts))
        stream.rows.extend(stream.remainder)
        stream.gathered = None


def whole_output(stream: Stream) -> OutputRow | None:
    """Return all that is unread of a stream that is done, as one row. It stays unread."""
    if stream.remainder is not None:
        release_at_end(stream)
    whole = stream.gathered
    if whole is not None and not stream.rows:
        count = len(whole.output_ids)
        whole.weight_spans = [WeightSpan(whole.weight_version, 0, count)] if count else []
        whole.weight_version = whole.weight_version if count else None
        return whole
    rows = [*stream.rows] if whole is None else [*stream.rows, whole]
    if not rows:
        return None
    whole = _copy(rows[0])
    for row in rows[1:]:
        merge_into(whole, _copy(row))
    whole.weight_spans = spans = _spans_of(rows)
    whole.weight_version = spans[0].version if len(spans) == 1 else None
    return whole


def _spans_of(rows: list[OutputRow]) -> list[WeightSpan]:
    spans: list[WeightSpan] = []
    with_tokens = (row for row in rows if row.output_ids)
    for version, run in groupby(with_tokens, attrgetter("weight_version")):
        start = spans[-1].stop if spans else 0
        spans.append(WeightSpan(version, start, start + sum(len(row.output_ids) for row in run)))
    return spans


def _copy(row: OutputRow) -> OutputRow:
    values: list[Any] = [each.copy() if type(each) is list else each for each in _all_fields(row)]
    return OutputRow(*values)


def _can_be_cut_apart(gathered: OutputRow, row: OutputRow) -> bool:
    """Return whether `_cut_apart` would give both back as they are, once they are merged."""
    each_token_has_one = bool(gathered.output_token_logprobs_val or row.output_token_logprobs_val)
    return (
        (gathered.prompt_tokens, gathered.cached_tokens) == (row.prompt_tokens, row.cached_tokens)
        and (gathered.spec_verify_ct is None or row.spec_verify_ct is not None)
        and (gathered.accept_draft_tokens is None or row.accept_draft_tokens is not None)
        and gathered.finish_reason_detail is None
        and _rare_lists(gathered) == _rare_lists(row)
        and not any(_rare_lists(row))
        and all(
            len(logprobs) == len(each.output_ids) * each_token_has_one
            for each in (gathered, row)
            for logprobs in (each.output_token_logprobs_val, each.output_token_logprobs_idx)
        )
    )


def _cut_after(row: OutputRow) -> Cut:
    if row.spec_verify_ct is None and row.accept_draft_tokens is None:
        return row.completion_tokens
    return row.completion_tokens, row.spec_verify_ct, row.accept_draft_tokens


def _cut_apart(gathered: OutputRow, cuts: list[Cut] | None) -> list[OutputRow]:
    if not cuts:
        return [gathered]
    empty = replace(gathered, output_ids=[], finished_reason="", finish_reason_detail=None)
    empty.output_token_logprobs_val, empty.output_token_logprobs_idx = [], []
    earlier = gathered.completion_tokens - len(gathered.output_ids)
    rows, part = [], slice(0, 0)
    for cut in [*cuts, _cut_after(gathered)]:
        row = _copy(empty)
        row.completion_tokens, row.spec_verify_ct, row.accept_draft_tokens = (
            (cut, None, None) if isinstance(cut, int) else cut
        )
        part = slice(part.stop, row.completion_tokens - earlier)
        row.output_ids = gathered.output_ids[part]
        row.output_token_logprobs_val = gathered.output_token_logprobs_val[part]
        row.output_token_logprobs_idx = gathered.output_token_logprobs_idx[part]
        rows.append(row)
    rows[-1].finished_reason = gathered.finished_reason
    rows[-1].finish_reason_detail = gathered.finish_reason_detail
    return rows


def _release_all_but_last(stream: Stream) -> None:
    cuts = stream.cuts
    if cuts and stream.gathered is not None:
        *rows, stream.gathered = _cut_apart(stream.gathered, cuts)
        stream.sizes += [_TOKEN_BYTES * len(row.output_ids) for row in rows]
        stream.rows.extend(rows)
        cuts.clear()


def _gathered_size(stream: Stream) -> int:
    tokens = 0 if stream.gathered is None else len(stream.gathered.output_ids)
    return _TOKEN_BYTES * tokens + stream.gathered_bytes


def _has_further_logprobs(row: OutputRow) -> bool:
    return bool(
        row.output_top_logprobs_val or row.input_token_logprobs_val or row.input_top_logprobs_val
    )


def _size_beyond_tokens(row: OutputRow) -> int:
    if not _has_further_logprobs(row):
        return 0
    tops = [*(row.output_top_logprobs_val or ()), *(row.input_top_logprobs_val or ())]
    # A list costs about as much as two entries. The internal link allows any value in its place.
    entries = 2 * len(tops) + sum(map(length_hint, tops)) + len(row.input_token_logprobs_val or ())
    return _ENTRY_BYTES * entries
