"""One row type for the generated tokens of both links."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from ts_wire.codec import faults
from ts_wire.errors import DecodeError
from ts_wire.messages.internal import BatchTokenIDOut
from ts_wire.messages.outputs import BatchTokenIDOutSlim, OutputRow
from ts_wire.text import counted

_ROW_FIELDS = [each.name for each in fields(OutputRow)]
_LOGPROBS = [name for name in _ROW_FIELDS if "logprobs" in name]
_COUNTS = ["prompt_tokens", "completion_tokens", "cached_tokens"]


def merge_into(row: OutputRow, later: OutputRow) -> None:
    """Make `row` cover both steps: lists are joined, and the later counts win."""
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
    rids = batch.rids or []
    for name in "output_ids", "finished_reasons":
        size = len(getattr(batch, name) or ())
        if size != len(rids):
            entries, requests = counted(size, "entry", "entries"), counted(len(rids), "request")
            reason = f"ragged column: {entries} for {requests}"
            raise faults.placed(DecodeError, [batch.tag(), name], reason)
    rows = [
        OutputRow(rid, ids, _finish_type(detail), 0, 0, 0, [], [], detail)
        for rid, ids, detail in zip(
            rids, batch.output_ids or (), batch.finished_reasons, strict=True
        )
    ]
    columns = {name: getattr(batch, name) for name in (*_COUNTS, *_LOGPROBS, "spec_verify_ct")}
    columns["accept_draft_tokens"] = batch.batch_accept_draft_tokens
    for name, column in columns.items():
        # The engine fills some columns only for the requests that use them, without saying which.
        if len(column) == len(rows):
            for row, value in zip(rows, column, strict=True):
                setattr(row, name, value)
    return rows


def _finish_type(detail: dict[Any, Any] | None) -> str:
    if detail is None:
        return ""
    kind = detail.get("type")
    return kind if isinstance(kind, str) and kind else "stop"


def slim_batch(rows: Sequence[OutputRow]) -> BatchTokenIDOutSlim:
    """Join rows for the gateway link."""
    return BatchTokenIDOutSlim(
        rids=[row.rid for row in rows],
        finished_reasons=[row.finished_reason for row in rows],
        finish_reason_details=_optional_column(rows, "finish_reason_detail", None),
        accept_draft_tokens=_optional_column(rows, "accept_draft_tokens", None),
        **_shared_columns(rows),
    )


def full_batch(rows: Sequence[OutputRow]) -> BatchTokenIDOut:
    """Join rows for the internal link, as a scheduler does that leaves detokenising to others."""
    count = len(rows)
    return BatchTokenIDOut(
        rids=[row.rid for row in rows],
        finished_reasons=[
            {"type": row.finished_reason, **(row.finish_reason_detail or {})}
            if row.finished_reason
            else None
            for row in rows
        ],
        decoded_texts=[""] * count,
        decode_ids=[row.output_ids for row in rows],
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
        batch_accept_draft_tokens=_optional_column(rows, "accept_draft_tokens", None),
        output_extra_infos=[{} for _ in rows],
        generated_time=0.0,
        **_shared_columns(rows),
    )


def _shared_columns(rows: Sequence[OutputRow]) -> dict[str, Any]:
    columns = {name: [getattr(row, name) for row in rows] for name in ("output_ids", *_COUNTS)}
    columns["spec_verify_ct"] = _optional_column(rows, "spec_verify_ct", 0)
    return columns | {name: _optional_column(rows, name, []) for name in _LOGPROBS}


def _optional_column(rows: Sequence[OutputRow], name: str, filler: object) -> list[Any]:
    values = [getattr(row, name) for row in rows]
    if values.count(None) == len(values):
        return []
    return [filler if value is None else value for value in values]
