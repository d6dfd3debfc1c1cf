"""Generated tokens on the gateway link, as columns and as rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, final

from ts_wire.codec import backends, faults
from ts_wire.codec.tables import REQUIRED, RowPlan, first_ragged
from ts_wire.errors import DecodeError
from ts_wire.messages.bases import Batch, GatewayOutput
from ts_wire.text import counted


@final
@dataclass(slots=True)
class OutputRow:
    """One request's share of a `BatchTokenIDOutSlim`. A column that was left empty gives None."""

    rid: str
    output_ids: list[int]
    finished_reason: str
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    output_token_logprobs_val: list[float]
    output_token_logprobs_idx: list[int]
    finish_reason_detail: dict[str, Any] | None = None
    spec_verify_ct: int | None = None
    accept_draft_tokens: float | None = None
    input_token_logprobs_val: list[float | None] | None = None
    input_token_logprobs_idx: list[int] | None = None
    input_top_logprobs_val: list[list[float] | None] | None = None
    input_top_logprobs_idx: list[list[int] | None] | None = None
    output_top_logprobs_val: list[list[float]] | None = None
    output_top_logprobs_idx: list[list[int]] | None = None


@dataclass(slots=True, kw_only=True)
class BatchTokenIDOutSlim(Batch, GatewayOutput):
    """One step's new tokens for every running request, on the gateway link.

    The seven columns after `rids` have one entry for each request. Those from
    `finish_reason_details` on (revision 1) have that many, or none.

    Attributes:
        finished_reasons: Empty while a request runs, then `stop`, `length` or `abort`.
    """

    output_ids: list[list[int]]
    finished_reasons: list[str]
    prompt_tokens: list[int]
    completion_tokens: list[int]
    cached_tokens: list[int]
    output_token_logprobs_val: list[list[float]]
    output_token_logprobs_idx: list[list[int]]
    engine_index: int = 0
    num_running: int = 0
    num_waiting: int = 0
    kv_active_pages: int = 0
    kv_total_pages: int = 0
    finish_reason_details: list[dict[str, Any] | None] = field(default_factory=list)
    spec_verify_ct: list[int] = field(default_factory=list)
    accept_draft_tokens: list[float | None] = field(default_factory=list)
    input_token_logprobs_val: list[list[float | None]] = field(default_factory=list)
    input_token_logprobs_idx: list[list[int]] = field(default_factory=list)
    input_top_logprobs_val: list[list[list[float] | None]] = field(default_factory=list)
    input_top_logprobs_idx: list[list[list[int] | None]] = field(default_factory=list)
    output_top_logprobs_val: list[list[list[float]]] = field(default_factory=list)
    output_top_logprobs_idx: list[list[list[int]]] = field(default_factory=list)

    def rows(self) -> list[OutputRow]:
        """Return one row for each request. The rows share the batch's lists.

        Raises:
            DecodeError: A column has too few or too many entries. The gateway drops such a batch.
        """
        return split_batch(self, _ROWS, _columns_of(self), _COLUMNS)


def split_batch(
    batch: Batch, plan: RowPlan, columns: Sequence[Any], names: Sequence[str]
) -> list[OutputRow]:
    """Return the rows of a batch's columns, which come in the order of a row's fields."""
    rows = backends.active.split_columns(plan, columns)
    if rows is not None:
        return rows
    position = first_ragged(plan, columns) or 0
    size, count = (0 if each is None else len(each) for each in (columns[position], columns[0]))
    reason = f"ragged column: {counted(size, 'entry', 'entries')} for {counted(count, 'request')}"
    raise faults.placed(DecodeError, [batch.tag(), names[position]], reason)


# A column has the name of the row's field, except for these.
COLUMN_NAMES = {
    "rid": "rids",
    "finished_reason": "finished_reasons",
    "finish_reason_detail": "finish_reason_details",
}
_ROWS = RowPlan(
    OutputRow, {each.name: None for each in fields(OutputRow) if each.default is None}, REQUIRED
)
_COLUMNS = [COLUMN_NAMES.get(name, name) for name in _ROWS.names]
_columns_of = attrgetter(*_COLUMNS)
