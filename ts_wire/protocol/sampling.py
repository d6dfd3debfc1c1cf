"""Sampling parameters as a scheduler needs them."""

import math
import zlib
from dataclasses import replace

from ts_wire.messages.generate import SamplingParams

_GREEDY_BELOW = 1e-6
_TOP_K_OFF = 1 << 30
_CLOSED_RANGES = {
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (0, 2),
}


def normalised(given: SamplingParams, rid: str) -> SamplingParams:
    """Return a normalised copy. Normalising twice changes nothing."""
    stop = given.stop_strs if given.stop is None else given.stop
    stop_strs = [stop] if isinstance(stop, str) else list(stop or ())
    params = replace(
        given,
        stop_token_ids=given.stop_token_ids or None,
        stop_strs=stop_strs,
        stop_str_max_len=max(map(len, stop_strs), default=0),
        is_normalized=True,
    )
    if params.temperature < _GREEDY_BELOW:
        params.temperature, params.top_k = 1.0, 1
    if params.top_k == 1:
        params.seed = 0
    elif params.top_k == -1:
        params.top_k = _TOP_K_OFF
    if params.seed is None:
        params.seed = zlib.crc32(rid.encode())
    return params


def objection_to(params: SamplingParams) -> str | None:
    """Return why every engine would refuse these normalised parameters, or None."""
    rules = {
        "n": (params.n == 1, "1 (submit one job for each sample)"),
        "temperature": (math.isfinite(params.temperature), "finite"),
        "top_p": (0 < params.top_p <= 1, "above 0 and at most 1"),
        "top_k": (params.top_k >= 1, "positive, or -1 for no limit"),
        "max_new_tokens": ((params.max_new_tokens or 0) >= 0, "0 or more"),
        "min_new_tokens": (
            params.min_new_tokens >= 0
            and (params.max_new_tokens is None or params.min_new_tokens <= params.max_new_tokens),
            "from 0 to max_new_tokens",
        ),
    }
    for name, (low, high) in _CLOSED_RANGES.items():
        rules[name] = (low <= getattr(params, name) <= high, f"from {low} to {high}")
    for name, (holds, expected) in rules.items():
        if not holds:
            return f"SamplingParams.{name} must be {expected}, not {getattr(params, name)}"
    if [params.json_schema, params.regex, params.ebnf].count(None) < 2:
        return "SamplingParams takes only one of json_schema, regex and ebnf"
    return None


def objection_to_length(prompt_tokens: int, max_model_len: int) -> str | None:
    """Return why the prompt does not fit, or None. A limit of 0 is an unknown one."""
    if 0 < max_model_len <= prompt_tokens:
        return (
            f"a prompt of {prompt_tokens:,} tokens leaves no room to generate: "
            f"max_model_len is {max_model_len:,}"
        )
    return None


STOP_STRINGS_REFUSED = "the gateway link takes no stop strings: send stop_token_ids"
