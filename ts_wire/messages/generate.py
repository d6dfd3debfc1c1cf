"""Requests for generation."""

from dataclasses import dataclass
from typing import Annotated, Any

from ts_wire.codec.annotations import PROMPT, UNORDERED
from ts_wire.messages.bases import Routed
from ts_wire.messages.multimodal import MultimodalInputs
from ts_wire.wire import Wire


@dataclass(slots=True, kw_only=True)
class SamplingParams(Wire):
    """How to sample, and when to stop.

    The codec treats these as plain data and never normalises them, though a scheduler needs them
    normalised.

    Attributes:
        stop_token_ids: A set to the engine. The wire's order and duplicates are kept.
        top_k: -1, or 2**30 once normalised, turns it off.
        stop_strs: Derived from `stop` by normalising, as is `stop_str_max_len`.
    """

    max_new_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: Annotated[list[int], UNORDERED] | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    json_schema: str | None = None
    regex: str | None = None
    ebnf: str | None = None
    structural_tag: str | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    no_stop_trim: bool = False
    thinking_budget: int | None = None
    custom_params: dict[str, Any] | None = None
    stream_interval: int | None = None
    logit_bias: dict[str, float] | None = None
    seed: int | None = None
    logprobs: int | None = None
    n: int = 1
    stop_strs: str | list[str] | None = None
    stop_str_max_len: int = 0
    is_normalized: bool = False


@dataclass(slots=True, kw_only=True)
class SessionParams(Wire):
    """Continues the session `id` from its request `rid`. Release 0.1.1 aborts such a request."""

    id: str | None = None
    rid: str | None = None
    offset: int | None = None
    replace: bool | None = None


@dataclass(slots=True, kw_only=True)
class TokenizedGenerateReqInput(Routed):
    """Asks an engine to generate from a prompt of token ids. Outputs name it by `rid`.

    Attributes:
        logprob_start_len: The prompt position from which to return log probabilities; -1 for none.
        data_parallel_rank: Pins the request to a rank, on the internal link.
        validation_error: If set, the engine ends the request with an `abort` output that gives this
            reason.
    """

    input_text: str | None = None
    input_ids: Annotated[list[int], PROMPT] | None = None
    sampling_params: SamplingParams
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    token_ids_logprob: list[int] | None = None
    stream: bool = False
    input_embeds: list[Any] | None = None
    session_params: SessionParams | None = None
    custom_logit_processor: str | None = None
    return_hidden_states: bool = False
    created_time: float = 0.0
    bootstrap_host: str | None = None
    bootstrap_port: int | None = None
    bootstrap_room: int | None = None
    input_multi_ids: list[list[int]] | None = None
    input_extra_infos: list[dict[Any, Any]] | None = None
    input_ids_unpadded: Annotated[list[int], PROMPT] | None = None
    multimodal_inputs: MultimodalInputs | None = None
    validation_error: str | None = None
    data_parallel_rank: int | None = None
