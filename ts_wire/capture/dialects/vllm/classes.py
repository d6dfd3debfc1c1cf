"""The classes of vLLM's messages that no schema gives: bare tuples, signals and outlines.

vLLM inserts and removes fields from one release to the next. An *outline* of a struct has only its
first fields, which hold the ids, the tokens and the endings, and leaves the rest unknown. There is
one for each way in which releases lay those out.
"""

import functools
from dataclasses import dataclass, field, make_dataclass
from typing import Any

from ts_wire.capture.dialects.signals import Signal
from ts_wire.tensor.handle import TensorHandle
from ts_wire.wire import Wire


@dataclass(slots=True, kw_only=True)
class UtilityCall(Wire):
    """A call of an engine core's method."""

    client_index: int
    call_id: int
    method: str
    args: list[Any]


@dataclass(slots=True, kw_only=True)
class StartDPWave(Wire):
    """Wakes the data-parallel ranks, but for the one that has the request."""

    wave: int
    exclude_engine_index: int | None


@dataclass(slots=True, kw_only=True)
class CoordinatorReport(Wire):
    """What the data-parallel coordinator tells the frontends.

    Attributes:
        loads: For each engine, its waiting and its running requests, and perhaps its cache's usage.
    """

    loads: list[list[int | float]] | None
    current_wave: int
    engines_running: bool


class CoordinatorReady(Signal):
    SAYS = "the data-parallel coordinator has heard from every engine"


class EngineReady(Signal):
    SAYS = "an engine registers with an empty frame, as in older releases"


class _MapOutline(Wire, layout="map"):
    __slots__ = ()


def _outline(tag: str, base: type[Wire] = Wire, required: int = 2, **types: Any) -> Any:
    """Return a struct with these fields. Those after the `required` first ones may be absent."""
    fields: list[Any] = [
        (name, type_) if position < required else (name, type_ | None, field(default=None))
        for position, (name, type_) in enumerate(types.items())
    ]
    return make_dataclass(tag, fields, bases=(base,), kw_only=True, slots=True)


_ARRAY = list[Any]


def _request(prompt: Any, **between: Any) -> Any:
    params = _outline("SamplingParams", _MapOutline, 0, max_tokens=int)
    fields = {"request_id": str, "prompt_token_ids": prompt | None, **between}
    return _outline("EngineCoreRequest", **fields, sampling_params=params)


def _outputs(logprobs: Any, **between: Any) -> Any:
    row = _outline(
        "EngineCoreOutput",
        request_id=str,
        new_token_ids=list[int],
        new_logprobs=_outline("LogprobsLists", logprob_token_ids=_ARRAY, logprobs=logprobs),
        new_prompt_logprobs_tensors=_ARRAY,
        **between,
        finish_reason=int,
    )
    counts = _outline("SchedulerStats", _MapOutline, 0, num_running_reqs=int, num_waiting_reqs=int)
    return _outline(
        "EngineCoreOutputs",
        engine_index=int,
        outputs=list[row],  # type: ignore[valid-type]
        scheduler_stats=counts,
        timestamp=float,
        utility_output=_outline(
            "UtilityOutput", call_id=int, failure_message=str | None, result=Any, required=3
        ),
    )


@functools.cache
def outlines() -> dict[str, list[type[Wire]]]:
    """Return the outlines of each message, by its tag, in the order in which to try them."""
    return {
        "EngineCoreRequest": [
            # Before the media had a struct, they took three fields.
            _request(list[int], mm_kwargs=_ARRAY, mm_hashes=_ARRAY, mm_placeholders=_ARRAY),
            _request(list[int], mm_features=_ARRAY),
            _request(TensorHandle, mm_features=_ARRAY),
        ],
        "EngineCoreOutputs": [
            _outputs(TensorHandle, pooling_output=_ARRAY),
            _outputs(list[list[float]], pooling_output=_ARRAY),
            # Before there was pooling, the finish reason stood in its place.
            _outputs(list[list[float]]),
        ],
        "KVEventBatch": [_outline("KVEventBatch", ts=float, events=_ARRAY, data_parallel_rank=int)],
        "EngineCoreReadyResponse": [
            _outline(
                "EngineCoreReadyResponse",
                _MapOutline,
                required=1,
                max_model_len=int,
                dtype=str,
                vllm_version=str,
                data_parallel_rank=int,
                instance_id=str,
            )
        ],
    }
