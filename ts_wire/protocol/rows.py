"""One row type for the generated tokens of both links."""

from collections.abc import Sequence
from dataclasses import fields
from itertools import compress
from operator import attrgetter
from typing import Any

from ts_wire.codec import backends
from ts_wire.codec.limits import DEFAULT_LIMITS, Limits
from ts_wire.codec.tables import REQUIRED, RowPlan
from ts_wire.messages.internal import BatchTokenIDOut
from ts_wire.messages.outputs import (
    CLIENT_FIELDS,
    COLUMN_NAMES,
    NO_COLUMNS,
    BatchTokenIDOutSlim,
    Columns,
    OutputRow,
)

_ROW_FIELDS = [each.name for each in fields(OutputRow) if each.name not in CLIENT_FIELDS]
_optional_fields = attrgetter(*(each.name for each in fields(OutputRow) if each.default is None))
_ALWAYS_SENT = dict.fromkeys(("rid", "output_ids", "finished_reason"), REQUIRED)
_COUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens")
_OUTPUT_LOGPROBS = dict.fromkeys(("output_token_logprobs_val", "output_token_logprobs_idx"), list)

# What a row holds where the internal link's batch has no entry for it.
_RECEIVED = RowPlan(OutputRow, _ALWAYS_SENT | dict.fromkeys(_COUNTS, 0) | _OUTPUT_LOGPROBS, None)
# What a batch holds for a row that has None in a column which other rows use.
_SENT = RowPlan(
    OutputRow,
    _ALWAYS_SENT
    | dict.fromkeys(_COUNTS, REQUIRED)
    | {"finish_reason_detail": None, "accept_draft_tokens": None, "spec_verify_ct": 0},
    list,
    without=CLIENT_FIELDS,
)
_INTERNAL_NAMES = COLUMN_NAMES | {
    "finish_reason_detail": "finished_reasons",
    "accept_draft_tokens": "batch_accept_draft_tokens",
}
_INTERNAL_COLUMNS = [_INTERNAL_NAMES.get(name, name) for name in _ROW_FIELDS]
_OPTIONAL_INTERNAL_COLUMNS = _INTERNAL_COLUMNS[len(_ALWAYS_SENT) :]


def merge_into(row: OutputRow, later: OutputRow) -> None:
    """Make `row` cover both steps: lists are joined, and the later counts win."""
    has_top_logprobs = later.output_top_logprobs_val or later.output_top_logprobs_idx
    row.weight_version = later.weight_version
    if _optional_fields(row) == _optional_fields(later) and not has_top_logprobs:
        # What the loop below would do. This runs for every token of a reader that lags.
        row.output_ids += later.output_ids
        row.output_token_logprobs_val += later.output_token_logprobs_val
        row.output_token_logprobs_idx += later.output_token_logprobs_idx
        row.finished_reason, row.prompt_tokens = later.finished_reason, later.prompt_tokens
        row.completion_tokens, row.cached_tokens = later.completion_tokens, later.cached_tokens
        return
    for name in _ROW_FIELDS:
        old, new = getattr(row, name), getattr(later, name)
        if isinstance(old, list) and isinstance(new, list):
            # The prompt's log probabilities belong to no step, and may be repeated.
            if not (name.startswith("input_") and old == new):
                old.extend(new)
        elif new is not None:
            setattr(row, name, new)


def rows_of(batch: BatchTokenIDOut) -> list[OutputRow]:
    """Split a batch of the internal link.

    Raises:
        DecodeError: A column that is in use has too few or too many entries.
    """
    return columns_of_full(batch).rows()


def columns_of_full(batch: BatchTokenIDOut) -> Columns:
    rids, details = batch.rids or [], batch.finished_reasons or []
    if details.count(None) == len(details):
        reasons = [""] * len(details)
    else:
        reasons = ["" if detail is None else _finish_type(detail) for detail in details]
    columns: list[Any] = [rids, batch.output_ids, reasons]
    for name in _OPTIONAL_INTERNAL_COLUMNS:
        column = getattr(batch, name)
        # The engine fills some columns only for the requests that use them, without saying which.
        columns.append(column if len(column) == len(rids) else ())
    return Columns(batch, _RECEIVED, (*columns, *NO_COLUMNS), _INTERNAL_COLUMNS)


def _finish_type(detail: dict[Any, Any]) -> str:
    kind = detail.get("type")
    return kind if isinstance(kind, str) and kind else "stop"


def encode_rows(
    rows: Sequence[OutputRow],
    engine_index: int | None,
    limits: Limits = DEFAULT_LIMITS,
    **load: int,
) -> list[bytes]:
    """Return the frames of one step: for that engine of the gateway link, or the internal link's.

    Raises:
        EncodeError: A row's field is invalid.
    """
    batch = full_batch(rows) if engine_index is None else slim_batch(rows, engine_index, **load)
    return list(map(bytes, batch.encode_frames(limits=limits)))


def slim_batch(
    rows: Sequence[OutputRow], engine_index: int = 0, **load: int
) -> BatchTokenIDOutSlim:
    """Join rows for the gateway link."""
    columns: dict[str, Any] = backends.active.join_rows(_SENT, rows)
    for name, column_name in COLUMN_NAMES.items():
        columns[column_name] = columns.pop(name)
    for name in _OUTPUT_LOGPROBS:
        # The gateway drops a batch in which these are empty.
        columns[name] = columns[name] or [[] for _ in rows]
    columns.update(load)
    return BatchTokenIDOutSlim(engine_index=engine_index, **columns)


def full_batch(rows: Sequence[OutputRow]) -> BatchTokenIDOut:
    """Join rows for the internal link, as a scheduler does that leaves detokenising to others."""
    columns: dict[str, Any] = backends.active.join_rows(_SENT, rows)
    count = len(rows)
    reasons, details = columns.pop("finished_reason"), columns.pop("finish_reason_detail")
    finished: list[Any] = [None] * count
    for index in compress(range(count), reasons):
        detail = details[index] if details else None
        finished[index] = {"type": reasons[index], **(detail or {})}
    return BatchTokenIDOut(
        rids=columns.pop("rid"),
        finished_reasons=finished,
        decoded_texts=[""] * count,
        decode_ids=list(columns["output_ids"]),
        read_offsets=[0] * count,
        output_multi_ids=[],
        skip_special_tokens=[True] * count,
        spaces_between_special_tokens=[True] * count,
        no_stop_trim=[False] * count,
        input_token_ids_logprobs_val=[],
        input_token_ids_logprobs_idx=[],
        output_token_ids_logprobs_val=[],
        output_token_ids_logprobs_idx=[],
        output_hidden_states=[],
        batch_accept_draft_tokens=columns.pop("accept_draft_tokens"),
        output_extra_infos=[{}] * count,
        generated_time=0.0,
        **columns,
    )
