"""Generated tokens on the gateway link, as columns and as rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, NamedTuple, final

from ts_wire.codec import backends, faults
from ts_wire.codec.tables import REQUIRED, RowPlan, first_ragged
from ts_wire.errors import DecodeError
from ts_wire.messages.bases import Batch, GatewayOutput
from ts_wire.text import counted

# Only this message in a finish detail tells a pause's abort from a failure: their codes are equal.
ABORTED_BY_PAUSE = "Aborted by pause"


@final
class WeightSpan(NamedTuple):
    """The weights `version` made `output_ids[start:stop]`. None stands for unknown ones."""

    version: str | None
    start: int
    stop: int


@final
@dataclass(slots=True)
class OutputRow:
    """One request's share of a `BatchTokenIDOutSlim`. A column that was left empty gives None.

    The last two fields do not travel, and do not count when rows are compared. A client sets them.

    Attributes:
        weight_version: The label of the weights that made all these tokens, if that is known.
        weight_spans: In a job's whole result, which weights made which of its tokens.
    """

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
    weight_version: str | None = field(default=None, compare=False)
    weight_spans: list[WeightSpan] | None = field(default=None, compare=False)

    @property
    def aborted_by_pause(self) -> bool | None:
        """Whether a pause ended the request. None if the engine aborted it and gave no reason."""
        if self.finished_reason != "abort":
            return False
        message = (self.finish_reason_detail or {}).get("message")
        return message == ABORTED_BY_PAUSE if message else None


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
        return columns_of_slim(self).rows()


class Columns(NamedTuple):
    """A batch's columns, in the order of a row's fields, and what the batch calls them."""

    batch: Batch
    plan: RowPlan
    values: Sequence[Any]
    names: Sequence[str]

    def rows(self) -> list[OutputRow]:
        batch, plan, values, names = self
        rows = backends.active.split_columns(plan, values)
        if rows is not None:
            return rows
        position = first_ragged(plan, values) or 0
        size, count = (0 if each is None else len(each) for each in (values[position], values[0]))
        sizes = f"{counted(size, 'entry', 'entries')} for {counted(count, 'request')}"
        raise faults.placed(DecodeError, [batch.tag(), names[position]], f"ragged column: {sizes}")


def columns_of_slim(batch: BatchTokenIDOutSlim) -> Columns:
    return Columns(batch, _ROWS, _columns_of(batch) + NO_COLUMNS, _COLUMNS)


# The fields of a row that have no column, and what stands in for theirs.
CLIENT_FIELDS, NO_COLUMNS = ("weight_version", "weight_spans"), ((), ())
# A column has the name of the row's field, except for these.
COLUMN_NAMES = {
    "rid": "rids",
    "finished_reason": "finished_reasons",
    "finish_reason_detail": "finish_reason_details",
}
_ROWS = RowPlan(
    OutputRow, {each.name: None for each in fields(OutputRow) if each.default is None}, REQUIRED
)
_COLUMNS = [COLUMN_NAMES.get(name, name) for name in _ROWS.names if name not in CLIENT_FIELDS]
_columns_of = attrgetter(*_COLUMNS)
