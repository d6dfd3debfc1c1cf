"""Translates vLLM's requests and rows. They may be of any version, so any field may be missing."""

import math
import struct
from collections.abc import Mapping
from typing import Any

from ts_wire.messages.generate import SamplingParams, TokenizedGenerateReqInput
from ts_wire.observer import meanings
from ts_wire.tensor.handle import TensorHandle

_INTEGERS = {"<i4": "i", "int32": "i", "<i8": "q", "int64": "q"}
_FLOATS = {"<f4": "f", "float32": "f"}
_FINISH_REASONS = dict(enumerate(["stop", "length", "abort", "error", "repetition"]))
# In every release that has them, `resumable` is a request's first boolean, and `abort_immediately`
# stands this many places after it.
_PLACES_TO_ABORT_FLAG = 4
_MOST_STREAMS = 1 << 16


class RequestReader:
    """Remembers the resumable requests, whose input comes in pieces under one id.

    A piece that is not resumable ends such a stream. Its prompt is a stand-in, and gets no output.
    """

    def __init__(self) -> None:
        self._streams: dict[str, None] = {}

    def jobs(self, request: Any) -> meanings.Jobs:
        rid, streams = str(getattr(request, "request_id", "")), self._streams
        is_resumable, aborts_at_once = _flags(request)
        ends_stream = not is_resumable and rid in streams
        streams.pop(rid, None)
        if is_resumable:
            streams[rid] = None
            if len(streams) > _MOST_STREAMS:
                del streams[next(iter(streams))]
        most = getattr(getattr(request, "sampling_params", None), "max_tokens", None)
        job = TokenizedGenerateReqInput(
            rid=rid,
            input_ids=_token_ids(getattr(request, "prompt_token_ids", None)),
            sampling_params=SamplingParams(max_new_tokens=most if isinstance(most, int) else None),
            stream=True,
        )
        return meanings.Jobs(
            [job],
            is_translated=True,
            is_open_ended=is_resumable or ends_stream,
            owes_output=not (ends_stream or aborts_at_once),
        )


def _flags(request: Any) -> tuple[bool, bool]:
    """Return `resumable` and `abort_immediately`, also of an outline, which does not name them."""
    if hasattr(request, "resumable") or request.unknown_fields is None:
        return getattr(request, "resumable", False), getattr(request, "abort_immediately", False)
    rest = request.unknown_fields.trailing
    first = next((at for at, value in enumerate(rest) if isinstance(value, bool)), len(rest))
    flags = [*rest[first::_PLACES_TO_ABORT_FLAG], None, None]
    return flags[0] is True, flags[1] is True


def rows_of(rows: list[Any], weight_version: object) -> meanings.Rows:
    tokens = [_token_ids(getattr(row, "new_token_ids", None)) or [] for row in rows]
    logprobs = list(map(_sampled_logprobs, rows))
    batch = meanings.plain_batch(
        [str(getattr(row, "request_id", "")) for row in rows],
        tokens,
        [_reason(getattr(row, "finish_reason", None)) for row in rows],
        cached_tokens=list(map(_cached_tokens, rows)),
        output_token_logprobs_val=logprobs,
        output_token_logprobs_idx=[ids[: len(v)] for ids, v in zip(tokens, logprobs, strict=True)],
        finish_reason_details=[
            {"message": getattr(getattr(row, "error", None), "message", None)} for row in rows
        ],
    )
    return meanings.Rows(batch, True, weight_version if isinstance(weight_version, str) else None)


def _reason(reason: Any) -> str:
    """A schema gives an enum, and an outline its number."""
    if reason is None:
        return ""
    known = _FINISH_REASONS.get(reason, reason) if type(reason) is int else reason
    return str(getattr(reason, "name", known)).lower()


def _cached_tokens(row: Any) -> int:
    count = getattr(getattr(row, "prefill_stats", None) or row, "num_cached_tokens", 0)
    return count if isinstance(count, int) else 0


def _token_ids(given: object) -> list[int] | None:
    if isinstance(given, list):
        return given if all(type(token) is int for token in given) else None
    return _numbers(given, _INTEGERS) or None


def _sampled_logprobs(row: Any) -> list[float]:
    """Each token has a list of log probabilities, of which the first is its own."""
    if getattr(row, "num_nans_in_logits", 0):
        # One NaN among the logits makes every log probability NaN, whether or not they are sent.
        return [math.nan]
    given = getattr(getattr(row, "new_logprobs", None), "logprobs", None)
    if isinstance(given, list):
        return [each[0] for each in given if isinstance(each, list) and _starts_with_float(each)]
    values = _numbers(given, _FLOATS)
    return values[:: given.shape[-1]] if values and given and given.shape else []


def _starts_with_float(values: list[Any]) -> bool:
    return bool(values) and isinstance(values[0], float)


def _numbers(tensor: object, codes: Mapping[str, str]) -> list[Any]:
    if not isinstance(tensor, TensorHandle) or tensor.dtype not in codes:
        return []
    code = codes[tensor.dtype]
    return list(struct.unpack(f"<{tensor.nbytes // struct.calcsize(code)}{code}", tensor.data))
