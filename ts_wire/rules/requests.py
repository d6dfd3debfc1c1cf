"""What an engine needs of a request, whatever its state. An objection is a sentence, or None."""

import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace

from ts_wire.codec import faults
from ts_wire.messages.control import UpdateWeightsFromDistributedReqInput
from ts_wire.messages.generate import SamplingParams, TokenizedGenerateReqInput
from ts_wire.tensor.dtypes import DTYPES
from ts_wire.text import quoted

STOP_STRINGS_REFUSED = "the gateway link takes no stop strings: send stop_token_ids"
# The scheduler keeps the last two positions for itself, and dies if a prompt takes one.
RESERVED_POSITIONS = 2
# The scheduler holds token ids as 32-bit integers.
LARGEST_VOCABULARY = 1 << 31

_GREEDY_BELOW = 1e-6
_TOP_K_OFF = 1 << 30
_LARGEST_TOP_K = 127
_TOKEN_ID = re.compile(r"\s*\+?[0-9]{1,10}\s*")
TORCH_DTYPES = frozenset(
    [name for name in DTYPES if name.isidentifier()]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in range(1, 8)]
    + ["bit", "chalf", "cfloat", "cdouble", "qint8", "qint32", "quint8", "quint4x2", "quint2x4"]
    + ["bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"]
)


def normalised(given: SamplingParams, rid: str) -> SamplingParams:
    """Return a normalised copy. Normalising twice changes nothing."""
    params = replace(given)
    normalise(params, rid)
    return params


def normalise(params: SamplingParams, rid: str) -> None:
    """Put the parameters, in place, into the form that a scheduler needs."""
    stop = params.stop_strs if params.stop is None else params.stop
    params.stop_strs = [stop] if isinstance(stop, str) else list(stop or ())
    params.stop_str_max_len = max(map(len, params.stop_strs)) if stop else 0
    params.stop_token_ids = params.stop_token_ids or None
    params.is_normalized = True
    if params.temperature < _GREEDY_BELOW:
        params.temperature, params.top_k = 1.0, 1
    if params.top_k == 1:
        params.seed = 0
    elif params.top_k == -1:
        params.top_k = _TOP_K_OFF
    if params.seed is None:
        params.seed = seed_of(rid)


def seed_of(rid: str) -> int:
    """Return the seed of a request that brings none."""
    return zlib.crc32(rid.encode())


def wants_logprobs(request: TokenizedGenerateReqInput) -> bool:
    return request.return_logprob or request.sampling_params.logprobs is not None


def objection_to(params: SamplingParams) -> str | None:
    """Object to normalised parameters that make no sense to any engine."""
    most = params.max_new_tokens
    if params.n != 1:
        return _must_be(params, "n", "1 (submit one job for each sample)")
    if not math.isfinite(params.temperature):
        return _must_be(params, "temperature", "finite")
    if not 0.0 < params.top_p <= 1.0:
        return _must_be(params, "top_p", "above 0 and at most 1")
    if params.top_k < 1:
        return _must_be(params, "top_k", "positive, or -1 for no limit")
    if most is not None and most < 0:
        return _must_be(params, "max_new_tokens", "0 or more")
    if params.min_new_tokens < 0 or (most is not None and params.min_new_tokens > most):
        return _must_be(params, "min_new_tokens", "from 0 to max_new_tokens")
    if not 0.0 <= params.min_p <= 1.0:
        return _must_be(params, "min_p", "from 0 to 1")
    if not -2.0 <= params.frequency_penalty <= 2.0:
        return _must_be(params, "frequency_penalty", "from -2 to 2")
    if not -2.0 <= params.presence_penalty <= 2.0:
        return _must_be(params, "presence_penalty", "from -2 to 2")
    if not 0.0 <= params.repetition_penalty <= 2.0:
        return _must_be(params, "repetition_penalty", "from 0 to 2")
    if params.stream_interval is not None and params.stream_interval < 1:
        # The scheduler divides by it.
        return _must_be(params, "stream_interval", "1 or more")
    if (params.json_schema, params.regex, params.ebnf).count(None) < 2:
        return "SamplingParams takes only one of json_schema, regex and ebnf"
    return None


def objection_of_sampler(
    params: SamplingParams, vocab_size: int = LARGEST_VOCABULARY
) -> str | None:
    """Object to what else the engine's `verify()` refuses, since its sampler cannot do it."""
    if params.top_k > _LARGEST_TOP_K and params.top_k != _TOP_K_OFF:
        return _must_be(params, "top_k", f"at most {_LARGEST_TOP_K}, or -1 for no limit")
    if params.logprobs:
        return _must_be(params, "logprobs", "0 (the sampled token's) or None")
    for key in params.logit_bias or ():
        if not _TOKEN_ID.fullmatch(key) or int(key) >= vocab_size:
            return f"SamplingParams.logit_bias: the key {quoted(key)} is not a token id"
    return None


def objection_to_length(prompt_tokens: int, max_model_len: int) -> str | None:
    """Object to a prompt that does not fit. A limit of 0 is an unknown one."""
    most = max_model_len - RESERVED_POSITIONS
    if max_model_len > 0 and prompt_tokens > most:
        return (
            f"a prompt of {prompt_tokens:,} tokens leaves no room to generate: "
            f"max_model_len is {max_model_len:,}, so a prompt has at most {max(most, 0):,}"
        )
    return None


def objection_to_prompt(
    input_ids: Sequence[int] | None, vocab_size: int = LARGEST_VOCABULARY
) -> str | None:
    """Object to a missing prompt, and to an id that is no token. This reads every id."""
    if not input_ids:
        return "input_ids is empty: a prompt needs at least one token, even beside input_embeds"
    if min(input_ids) >= 0 and max(input_ids) < vocab_size:
        return None
    at = next(at for at, token in enumerate(input_ids) if not 0 <= token < vocab_size)
    return f"input_ids[{at}] must be a token id from 0 to {vocab_size - 1:,}, not {input_ids[at]}"


def objection_to_unpadded(request: TokenizedGenerateReqInput) -> str | None:
    """The scheduler pairs log probabilities with the unpadded ids, and dies if they do not fit."""
    unpadded = request.input_ids_unpadded
    if unpadded is None or not wants_logprobs(request):
        return None
    if len(unpadded) == len(request.input_ids or ()):
        return None
    return "with log probabilities, input_ids_unpadded must be as long as input_ids"


def objection_to_operation(request: object) -> str | None:
    """Object to a load on which the engine would fail while the trainer hangs in its broadcast."""
    if not isinstance(request, UpdateWeightsFromDistributedReqInput):
        return None
    return objection_to_weights(request.names, request.dtype_names, request.shapes)


def objection_to_weights(
    names: Sequence[str], dtypes: Sequence[str], shapes: Sequence[Sequence[int]]
) -> str | None:
    if not len(names) == len(dtypes) == len(shapes):
        return (
            f"names, dtype_names and shapes differ in length: {len(names):,}, {len(dtypes):,} "
            f"and {len(shapes):,}"
        )
    for at, (dtype, shape) in enumerate(zip(dtypes, shapes, strict=True)):
        if dtype not in TORCH_DTYPES:
            nearest = faults.nearest(dtype.removeprefix("torch."), sorted(TORCH_DTYPES))
            return f"dtype_names[{at}]: {quoted(dtype)} is not the name of a torch dtype{nearest}"
        if min(shape, default=0) < 0:
            return f"shapes[{at}] has a negative dimension"
    return None


def _must_be(params: SamplingParams, name: str, expected: str) -> str:
    return f"SamplingParams.{name} must be {expected}, not {getattr(params, name)}"
