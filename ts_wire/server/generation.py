"""One request inside a server: what the model sees of it, and the rows that its tokens become."""

import contextlib
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, SupportsFloat, SupportsIndex, final

from ts_wire.messages.generate import SamplingParams, TokenizedGenerateReqInput
from ts_wire.messages.outputs import OutputRow
from ts_wire.protocol.errors import MisuseError
from ts_wire.rules import requests, rows
from ts_wire.rules.states import Revision
from ts_wire.text import quoted


@dataclass(frozen=True, slots=True)
class Model:
    """What a server's author supplies. `EngineServer` describes each part.

    Attributes:
        input_vocab_size: A prompt's ids are below it.
    """

    step: Callable[[Sequence["Generation"]], object]
    vocab_size: int
    input_vocab_size: int
    max_model_len: int
    max_running: int
    eos_token_ids: frozenset[int] = frozenset()
    decode: Callable[[list[int]], str] | None = None
    handlers: dict[type, Callable[[Any], object]] = field(default_factory=dict)


@final
class Generation:
    """A running request, as a model's step sees it.

    Attributes:
        request: As it arrived, but checked, and with `params` normalised.
        params: Its sampling parameters. The server heeds those that end a request.
        tokens: The prompt, and then every token added so far. Only `add` may change it.
        prompt_tokens: How many of them are the prompt.
        cached_tokens: Set this to report how much of the prompt came from a cache.
        state: Yours, such as a KV cache. When it is None, rebuild it from `tokens`: the server
            drops it when the request ends, and after a step that raised.
    """

    request: TokenizedGenerateReqInput
    params: SamplingParams
    tokens: list[int]
    prompt_tokens: int
    cached_tokens: int
    state: Any

    def __init__(self, request: TokenizedGenerateReqInput, model: Model, revision: Revision):
        self.request, self.params = request, request.sampling_params
        self.tokens = list(request.input_ids or ())
        self.prompt_tokens, self.cached_tokens, self.state = len(self.tokens), 0, None
        self._model, self._revision = model, revision
        # The model can overwrite the attributes above, so rows are made from these.
        self._rid, self._prompt_length = str(request.rid), len(self.tokens)
        self._length = self._prompt_length
        self._unsent: list[int] = []
        self._logprobs: list[float] | None = [] if requests.wants_logprobs(request) else None
        self._budget = rows.budget_of(revision, self.params, self._length, model.max_model_len)
        self._is_row_due = False
        self._ending: dict[str, Any] | None = None
        if max(self._budget, revision.fewest_tokens) == 0:
            self._ending = rows.ending(revision, 0, self._budget, None)

    def add(self, token: SupportsIndex, logprob: SupportsFloat | None = None) -> None:
        """Give the request its next token. One that comes after its end is left out.

        If this raises, the token was not added.

        Raises:
            MisuseError: It is no token id, or its log probability is wanted but missing or NaN.
        """
        if self._ending is not None:
            return
        token, produced = operator.index(token), self._length + 1 - self._prompt_length
        if not 0 <= token < self._model.vocab_size:
            raise MisuseError(f"{token} is no token id: vocab_size is {self._model.vocab_size:,}")
        if self._logprobs is not None and (logprob is None or math.isnan(logprob)):
            raise MisuseError(f"the request wants log probabilities, and got {logprob}")
        # Nothing changes until the author's `decode` has run, since that may raise.
        stop, is_row_due = self._stop(token, produced), rows.is_row_due(self.request, produced)
        self.tokens.append(token)
        self._unsent.append(token)
        if self._logprobs is not None and logprob is not None:
            self._logprobs.append(float(logprob))
        self._length += 1
        self._is_row_due |= is_row_due
        self._ending = rows.ending(self._revision, produced, self._budget, stop)

    def fail(self, message: str) -> None:
        """End the request with an `abort` row that gives this reason."""
        self._ending = {"type": "abort", "message": encodable(message)}

    def _stop(self, token: int, produced: int) -> int | str | None:
        """Return the stop token or stop string that this token completes."""
        params, decode = self.params, self._model.decode
        is_stop = token in self._model.eos_token_ids or token in (params.stop_token_ids or ())
        if is_stop and rows.may_stop(self._revision, params, produced):
            return token
        if not params.stop_strs or decode is None:
            return None
        # A character takes at most four tokens of one byte each.
        earlier = min(produced - 1, 4 * params.stop_str_max_len)
        tail = decode([*self.tokens[self._length - earlier :], token])
        return next((text for text in params.stop_strs if text in tail), None)

    def _take_row(self) -> OutputRow | None:
        """Return what has not been sent yet, if it is time to."""
        if not isinstance(self.tokens, list) or len(self.tokens) != self._length:
            self.fail("the step changed `tokens`, which only add() may do")
        if self._ending is None and not self._is_row_due:
            return None
        cached_tokens = self._checked_cached_tokens()
        new, logprobs = self._unsent, self._logprobs
        self._unsent, self._is_row_due = [], False
        if logprobs is not None:
            self._logprobs = []
        return OutputRow(
            self._rid,
            new,
            "" if self._ending is None else self._ending["type"],
            self._prompt_length,
            self._length - self._prompt_length,
            cached_tokens,
            logprobs or [],
            [] if logprobs is None else new,
            self._ending,
        )

    def _checked_cached_tokens(self) -> int:
        with contextlib.suppress(TypeError):
            if 0 <= (count := operator.index(self.cached_tokens)) < 1 << 32:
                return count
        self.fail(f"cached_tokens must be a count, not {quoted(self.cached_tokens)}")
        return 0


def objection_to_job(
    request: TokenizedGenerateReqInput, model: Model, revision: Revision, is_gateway: bool
) -> str | None:
    """Normalise a job's parameters, and return why the server will not run it, if it will not."""
    params, session = request.sampling_params, request.session_params
    if request.validation_error:
        return request.validation_error
    if not is_gateway:
        if not params.is_normalized or params.stop_strs is None:
            return "SamplingParams is not normalised, which crashes a real scheduler"
        # The frontend has made one request for each sample.
        params.n = 1
    requests.normalise(params, str(request.rid))
    if params.stop_strs and is_gateway and not revision.takes_gateway_stop_strings:
        return requests.STOP_STRINGS_REFUSED
    if params.stop_strs and model.decode is None:
        return "this engine has no tokenizer, so it takes no stop strings: send stop_token_ids"
    if session is not None and session.id is not None and not revision.takes_sessions:
        return f"{revision.name} has no sessions"
    wants_more = request.top_logprobs_num > 0 or request.token_ids_logprob
    if is_gateway and request.return_logprob and wants_more:
        return "this engine gives only the sampled token's log probability"
    return (
        requests.objection_to_length(len(request.input_ids or ()), model.max_model_len)
        or requests.objection_to_prompt(request.input_ids, model.input_vocab_size)
        or requests.objection_to_unpadded(request)
        or requests.objection_to(params)
        or requests.objection_of_sampler(params, model.input_vocab_size)
    )


def encodable(text: str) -> str:
    """An exception's text may hold lone surrogates, which the wire cannot."""
    return str(text).encode(errors="backslashreplace").decode()
