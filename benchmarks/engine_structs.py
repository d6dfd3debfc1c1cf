"""Messages as msgspec Structs in the shapes that TokenSpeed and vLLM declare, and pools of them."""

import enum
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy
from msgspec import Struct

from benchmarks import baselines, workloads
from benchmarks.workloads import VOCABULARY


class Sampling(Struct, kw_only=True, array_like=True):
    """TokenSpeed's: an array of every setting, with a set and a `__post_init__`."""

    max_new_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: set[int] | None = None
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

    def __post_init__(self) -> None:
        if not self.is_normalized:
            self.stop_strs, self.is_normalized = self.stop, True


class Request(Struct, tag=True, tag_field="_tag", kw_only=True, array_like=True):
    rid: str | list[str] | None = None
    http_worker_ipc: str | None = None
    input_text: str | None = None
    input_ids: list[int] | None = None
    sampling_params: Sampling
    return_logprob: bool = False
    logprob_start_len: int = -1
    top_logprobs_num: int = 0
    token_ids_logprob: list[int] | None = None
    stream: bool = False
    input_embeds: numpy.ndarray[Any, Any] | None = None
    created_time: float = 0.0


class FinishReason(enum.IntEnum):
    STOP = 0
    LENGTH = 1
    ABORT = 2


class Event(Struct):
    type: int
    timestamp: float


class Output(Struct, array_like=True, omit_defaults=True, gc=False):
    """vLLM's: one struct for each request of a step."""

    request_id: str
    new_token_ids: list[int]
    new_logprobs: tuple[Any, Any, Any] | None = None
    new_prompt_logprobs_tensors: tuple[Any, Any, Any] | None = None
    pooling_output: numpy.ndarray[Any, Any] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    events: list[Event] | None = None
    kv_transfer_params: dict[str, Any] | None = None
    ec_transfer_params: dict[str, Any] | None = None
    trace_headers: dict[str, str] | None = None
    prefill_stats: dict[str, int] | None = None
    routed_experts: numpy.ndarray[Any, Any] | None = None
    num_nans_in_logits: int = 0
    mm_cache_miss_hashes: list[str] | None = None
    new_sampling_mask: tuple[Any, Any] | None = None
    spec_decode_metrics: dict[str, int] | None = None
    prompt_token_id_logprobs: numpy.ndarray[Any, Any] | None = None
    error: dict[str, str] | None = None
    watermarking: bool | None = None


@dataclass
class Stats:
    num_running_reqs: int = 0
    num_waiting_reqs: int = 0
    kv_cache_usage: float = 0.0


class Outputs(Struct, array_like=True, omit_defaults=True, gc=False):
    engine_index: int = 0
    outputs: list[Output] = msgspec.field(default_factory=list)
    scheduler_stats: Stats | None = None
    timestamp: float = 0.0
    finished_requests: set[str] | None = None

    def __post_init__(self) -> None:
        self.timestamp = self.timestamp or 1.0


def enc_hook(array: Any) -> Any:
    return array.dtype.str, array.shape, msgspec.msgpack.Ext(3, array.data)


def dec_hook(cls: type, parts: Any) -> Any:
    dtype, shape, data = parts
    return numpy.frombuffer(data, dtype).reshape(shape)


def ext_hook(code: int, data: memoryview) -> memoryview:
    return data


def _request(rng: random.Random, size: int) -> Request:
    sampling = Sampling(
        max_new_tokens=rng.randrange(16, 4096),
        stop_token_ids={rng.randrange(VOCABULARY) for _ in range(rng.randrange(1, 4))},
        temperature=rng.random(),
        top_k=rng.choice([-1, 1, 50, 1 << 30]),
        ignore_eos=rng.random() < 0.1,
    )
    return Request(
        rid=workloads.request_id(rng),
        input_ids=[rng.randrange(VOCABULARY) for _ in range(size)],
        sampling_params=sampling,
        stream=rng.random() < 0.5,
        created_time=rng.random() * 1e9,
    )


def _embeddings(rng: random.Random, size: int) -> Request:
    request = _request(rng, 0)
    request.input_embeds = numpy.full((size, 16), rng.random(), numpy.float32)
    return request


def _outputs(rng: random.Random, size: int) -> Outputs:
    outputs = [
        Output(
            workloads.request_id(rng),
            [rng.randrange(VOCABULARY)],
            finish_reason=rng.choices([None, *FinishReason], [96, 2, 1, 1])[0],
            events=[Event(1, rng.random()), Event(2, rng.random())]
            if rng.random() < 0.02
            else None,
        )
        for _ in range(size)
    ]
    return Outputs(0, outputs, Stats(size, rng.randrange(64), rng.random()), rng.random())


def _translated(make: Callable[[random.Random, int], Any]) -> Callable[[random.Random, int], Any]:
    return lambda rng, size: baselines.as_struct(make(rng, size))


# Each with the type that its reader asks for: TokenSpeed's is the union of all its messages.
ANY_MESSAGE: Any = baselines.ANY_MESSAGE | Request
WORKLOADS: list[tuple[workloads.Workload, Any]] = [
    (workloads.Workload("Small reply", _translated(workloads.small_reply), 1, 2000), ANY_MESSAGE),
    (workloads.Workload("Request, 64 ids", _request, 64, 500), ANY_MESSAGE),
    (workloads.Workload("Request, 8,192 ids", _request, 8192, 30), ANY_MESSAGE),
    (
        workloads.Workload("Batch in columns", _translated(workloads.output_batch), 256, 60),
        ANY_MESSAGE,
    ),
    (workloads.Workload("256 outputs as structs", _outputs, 256, 40), Outputs),
]
THROUGH_HOOKS = workloads.Workload("A tensor through hooks", _embeddings, 4, 500), ANY_MESSAGE
