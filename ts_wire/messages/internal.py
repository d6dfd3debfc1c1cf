"""The other messages of the engine's internal link."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Annotated, Any

from ts_wire.codec.annotations import PROMPT
from ts_wire.messages.bases import Batch, Routed
from ts_wire.messages.generate import SamplingParams
from ts_wire.wire import Message


class BlockReqType(IntEnum):
    """What a `BlockReqInput` does."""

    BLOCK = 1
    UNBLOCK = 2


@dataclass(slots=True, kw_only=True)
class TokenizedEmbeddingReqInput(Routed):
    """Asks for the embedding of a prompt."""

    input_text: str | None = None
    input_ids: Annotated[list[int], PROMPT] | None = None
    sampling_params: SamplingParams
    created_time: float = 0.0


@dataclass(slots=True, kw_only=True)
class GetWeightsByNameReqInput(Routed):
    """Asks for the first `truncate_size` values of the parameter `name`."""

    name: str
    truncate_size: int = 100


@dataclass(slots=True, kw_only=True)
class GetWeightsByNameReqOutput(Routed):
    """The values that `GetWeightsByNameReqInput` asked for."""

    parameter: list[Any]


@dataclass(slots=True, kw_only=True)
class AbortReq(Routed):
    """Cancels the request `rid` on the internal link. It gets no reply and no final output."""


@dataclass(slots=True, kw_only=True)
class ConfigureLoggingReq(Routed):
    """Changes how requests are logged and dumped. A field left as None stays as it is."""

    log_requests: bool | None = None
    log_requests_level: int | None = None
    dump_requests_folder: str | None = None
    dump_requests_threshold: int | None = None


@dataclass(slots=True, kw_only=True)
class OpenSessionReqInput(Routed):
    """Opens a session, whose requests build on each other's tokens."""

    capacity_of_str_len: int
    session_id: str | None = None


@dataclass(slots=True, kw_only=True)
class CloseSessionReqInput(Routed):
    """Closes a session."""

    session_id: str


@dataclass(slots=True, kw_only=True)
class OpenSessionReqOutput(Routed):
    """Says whether the session was opened, and its id."""

    session_id: str | None
    success: bool


@dataclass(slots=True, kw_only=True)
class HealthCheckOutput(Routed):
    """A scheduler's sign of life."""


@dataclass(slots=True, kw_only=True)
class RpcReqInput(Routed):
    """Calls a scheduler method by name."""

    method: str
    parameters: dict[Any, Any] | None = None


@dataclass(slots=True, kw_only=True)
class RpcReqOutput(Routed):
    """Says how an `RpcReqInput` went."""

    success: bool
    message: str


@dataclass(slots=True, kw_only=True)
class GetLoadReqOutput(Routed):
    """How busy one data-parallel rank is."""

    dp_rank: int = 0
    num_reqs: int = 0
    num_waiting_reqs: int = 0
    num_pages: int = 0


@dataclass(slots=True, kw_only=True)
class BlockReqInput(Routed):
    """Makes a scheduler hold its input back, or take it up again."""

    type: BlockReqType = BlockReqType.BLOCK


@dataclass(slots=True, kw_only=True)
class BatchTokenIDOut(Batch):
    """One step's output for every running request, on the internal link.

    `output_ids` holds the new tokens, a finish reason is a map or None, and unused columns are
    empty.
    """

    finished_reasons: list[dict[Any, Any] | None]
    decoded_texts: list[str]
    decode_ids: list[list[int]]
    read_offsets: list[int]
    output_ids: list[list[int]] | None
    output_multi_ids: list[list[int]] | None
    skip_special_tokens: list[bool]
    spaces_between_special_tokens: list[bool]
    no_stop_trim: list[bool]
    prompt_tokens: list[int]
    completion_tokens: list[int]
    cached_tokens: list[int]
    spec_verify_ct: list[int]
    input_token_logprobs_val: list[list[float | None]]
    input_token_logprobs_idx: list[list[int]]
    output_token_logprobs_val: list[list[float]]
    output_token_logprobs_idx: list[list[int]]
    input_top_logprobs_val: list[list[Any]]
    input_top_logprobs_idx: list[list[Any]]
    output_top_logprobs_val: list[list[Any]]
    output_top_logprobs_idx: list[list[Any]]
    input_token_ids_logprobs_val: list[list[Any]]
    input_token_ids_logprobs_idx: list[list[Any]]
    output_token_ids_logprobs_val: list[list[Any]]
    output_token_ids_logprobs_idx: list[list[Any]]
    output_hidden_states: list[list[float]]
    batch_accept_draft_tokens: list[float | None]
    output_extra_infos: list[dict[str, Any]]
    generated_time: float


@dataclass(slots=True, kw_only=True)
class BatchStrOut(Batch):
    """One step's output after detokenising."""

    finished_reasons: list[dict[Any, Any] | None]
    output_strs: list[str]
    output_ids: list[int] | None
    prompt_tokens: list[int]
    completion_tokens: list[int]
    cached_tokens: list[int]
    spec_verify_ct: list[int]
    input_token_logprobs_val: list[list[float | None]]
    input_token_logprobs_idx: list[list[int]]
    output_token_logprobs_val: list[list[float]]
    output_token_logprobs_idx: list[list[int]]
    input_top_logprobs_val: list[list[Any]]
    input_top_logprobs_idx: list[list[Any]]
    output_top_logprobs_val: list[list[Any]]
    output_top_logprobs_idx: list[list[Any]]
    input_token_ids_logprobs_val: list[list[Any]]
    input_token_ids_logprobs_idx: list[list[Any]]
    output_token_ids_logprobs_val: list[list[Any]]
    output_token_ids_logprobs_idx: list[list[Any]]
    output_hidden_states: list[list[float]]
    batch_accept_draft_tokens: list[float | None]
    output_extra_infos: list[dict[str, Any]]
    generated_time: float


@dataclass(slots=True, kw_only=True)
class BatchEmbeddingOut(Batch):
    """The embeddings of finished embedding requests."""

    finished_reasons: list[dict[Any, Any] | None]
    embeddings: list[Any]
    prompt_tokens: list[int]


@dataclass(slots=True, kw_only=True)
class LoadSnapshot(Message):
    """A rank's load, good for `valid_for_ms`. `sequence` orders the snapshots of one `epoch`."""

    epoch: str
    sequence: int
    dp_rank: int
    num_running_reqs: int
    num_waiting_reqs: int
    num_active_pages: int
    num_used_pages: int
    max_total_pages: int
    valid_for_ms: int


@dataclass(slots=True, kw_only=True)
class PickleWrapper(Message):
    """A pickled Python object. ts_wire hands the bytes over and never loads them."""

    data: bytes
