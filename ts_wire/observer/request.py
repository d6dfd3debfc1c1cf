"""One request: what it has been sent so far, and what is wrong with its next row."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from ts_wire.messages.generate import SamplingParams, TokenizedGenerateReqInput
from ts_wire.observer.engines import ObservedEngine
from ts_wire.observer.events import Event
from ts_wire.observer.likely_state import Cause
from ts_wire.observer.meanings import reason_name
from ts_wire.observer.timings import Timings
from ts_wire.rules import rows
from ts_wire.rules.states import REVISIONS, Revision
from ts_wire.text import counted, quoted

# A rule's name, and what was seen.
Complaint: TypeAlias = tuple[str, str]
_STOPS = ("stop_token_ids", "stop", "stop_strs", "json_schema", "regex", "ebnf", "structural_tag")
_FEW_STOPS = 8
_HEAD_TOKENS = 4
UNSEEN_JOB = TokenizedGenerateReqInput(sampling_params=SamplingParams(), stream=True)
# A keep pause is answered at once, while the device may still be working on a step or two.
_ROWS_AFTER_KEEP = 2
# "Long after an abort": this many rows after a sign that it was read, or else over this long.
ROWS_AFTER_ABORT = 8
_ROWS_AFTER_UNREAD_ABORT, _SECONDS_AFTER_UNREAD_ABORT = 50, 5.0


class Row(NamedTuple):
    """One request's share of a batch. Log probabilities are None where they cannot be told."""

    tokens: list[int]
    reason: Any
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    logprobs: list[float] | None
    logprob_ids: list[int] | None


class ObservedRequest:
    """`index` and `elapsed` are those of its own message or, unless `is_whole`, its first output.

    Attributes:
        epoch, row_epoch: How many gaps the capture had had at `index`, and at its latest row.
        heard_at: The time of its latest message.
        count: The tokens that came.
        skew: By how much the engine's own count differs, after rows were lost or repeated.
        quiet_steps: How many steps may pass without a row.
        head: The first tokens of its prompt.
        is_plain: A row needs no closer look if its counts agree.
        is_shared: Another request has the same id, so that a row may be either's.
        blamed: The rules that were reported for it.
        swap, outputs_at_swap: A load that changed the weights under it, and its outputs by then.
    """

    # What few requests ever change stands here, so that starting one stays cheap.
    is_shared = is_faulty = False
    aborted_at = stop_position = outputs_at_swap = 0
    blamed: tuple[str, ...] = ()
    _kept_by = _rows_since_keep = _rows_since_abort = _rows_since_abort_was_read = 0
    _late_since = math.inf

    def __init__(
        self, rid: str, event: Event, engine: ObservedEngine, epoch: int, job: Any = UNSEEN_JOB
    ) -> None:
        self.rid, self.index, self.tag, self.engine = rid, event.index, event.tag, engine
        self.elapsed = self.heard_at = event.elapsed
        self.epoch = self.row_epoch = epoch
        self.outputs = self.count = self.last_row = self.skew = self.swap = 0
        self.timings: Timings | None = None
        self.params = params = job.sampling_params
        self.most: float = math.inf if params.max_new_tokens is None else params.max_new_tokens
        self.stops = params.stop_token_ids or ()
        if len(self.stops) > _FEW_STOPS:
            self.stops = frozenset(self.stops)
        self.wants_logprobs: bool = job.return_logprob
        has_more = job.session_params or job.input_embeds or job.multimodal_inputs
        self.prompt = 0 if has_more or not job.input_ids else len(job.input_ids)
        self.head = job.input_ids and job.input_ids[:_HEAD_TOKENS]
        self.quiet_steps = (params.stream_interval or 1) if job.stream else rows.UNSTREAMED_INTERVAL
        self.is_whole = self.is_plain = job is not UNSEEN_JOB

    @property
    def may_be_aborted(self) -> bool:
        """A few outputs cross an abort, which may have come just before the capture."""
        return not self.is_whole and self.outputs <= ROWS_AFTER_ABORT

    @property
    def holder(self) -> Cause | None:
        """What keeps it from running."""
        return self.engine.state.likely.holder(self.index if self.is_whole else 0)

    def add(self, row: Row, epoch: int, revision: Revision | None) -> Iterator[Complaint]:
        """Count the row in, and yield what is wrong with it."""
        self.count += len(row.tokens)
        reason = reason_name(row.reason)
        yield from _malformed(row, reason)
        if self.is_shared:
            return
        # An engine that gives a request up need not know its counts.
        if reason != "abort":
            yield from self._counts(row, epoch)
            if self.wants_logprobs and row.tokens and row.logprobs == row.logprob_ids == []:
                yield "missing-logprobs", "it asked for log probabilities, and a row has none"
        if self.is_whole and self.epoch == epoch:
            yield from self._ending(row, reason, [revision] if revision else [*REVISIONS.values()])

    def broken_silence(self, silenced_at: int) -> Complaint | None:
        """Count in a row of tokens from an engine that has been told to make none."""
        if self.engine.state.may_be_kept and self.index < silenced_at:
            self._rows_since_keep = self._rows_since_keep + 1 if self._kept_by == silenced_at else 1
            self._kept_by = silenced_at
            if self._rows_since_keep <= _ROWS_AFTER_KEEP:
                return None
        if self.engine.state.is_asleep:
            return "tokens-while-asleep", "it got tokens while memory was released"
        return "tokens-while-paused", "it got tokens while the engine was paused"

    def late_row(self, time: float | None) -> Complaint | None:
        """Count in a row that came after the request had ended, or was aborted."""
        if not self.aborted_at:
            return "output-after-end", "a row came after its last"
        self._rows_since_abort += 1
        if self.engine.state.read_up_to > self.aborted_at:
            self._rows_since_abort_was_read += 1
        is_long = self._rows_since_abort_was_read > ROWS_AFTER_ABORT
        if time is not None:
            self._late_since = min(self._late_since, time)
            if self._rows_since_abort > _ROWS_AFTER_UNREAD_ABORT:
                is_long = is_long or time - self._late_since > _SECONDS_AFTER_UNREAD_ABORT
        if not is_long:
            return None
        return (
            "output-after-abort",
            f"it still runs, {self._rows_since_abort:,} rows after its abort",
        )

    def _counts(self, row: Row, epoch: int) -> Iterator[Complaint]:
        is_first = not self.last_row
        if self.prompt and row.prompt_tokens not in (0, self.prompt):
            prompt = counted(self.prompt, "token")
            yield "wrong-count", f"prompt_tokens is {row.prompt_tokens:,} for a prompt of {prompt}"
        self.prompt = row.prompt_tokens
        # Later the count may grow, when a request loses its place in the cache and starts again.
        if row.cached_tokens < 0 or (is_first and 0 < row.prompt_tokens < row.cached_tokens):
            prompt = counted(row.prompt_tokens, "token")
            yield "wrong-count", f"cached_tokens is {row.cached_tokens:,} for a prompt of {prompt}"
        has_all_rows = self.row_epoch == epoch and (self.is_whole or not is_first)
        miscount = rows.miscount(self.count + self.skew, row.completion_tokens)
        if miscount is not None:
            is_short = row.completion_tokens > self.count + self.skew
            if has_all_rows:
                yield "lost-tokens" if is_short else "repeated-tokens", miscount
            self.skew = row.completion_tokens - self.count
        self.row_epoch = epoch

    def _ending(self, row: Row, reason: str, revisions: Sequence[Revision]) -> Iterator[Complaint]:
        # Repeated tokens were named already, and are no overrun.
        made = min(self.count, self.count + self.skew)
        if made > max(self.most, *(each.fewest_tokens for each in revisions)):
            yield "too-many-tokens", f"{counted(made, 'token')} came; max_new_tokens is {self.most}"
        if reason == "length" and self.skew and self.count == self.most:
            count = f"completion_tokens is {row.completion_tokens:,}"
            yield "wrong-count", f"{count}, though all {counted(self.count, 'token')} came"
        if not self.stop_position and any(token in self.stops for token in row.tokens):
            for position, token in enumerate(row.tokens, made - len(row.tokens) + 1):
                if all(rows.is_stop_token(r, self.params, token, position) for r in revisions):
                    self.stop_position = position
                    break
        if self.stop_position and made > self.stop_position:
            yield "past-stop-token", f"token {self.stop_position:,} was a stop token, and more came"
        is_endless = reason == "stop" and getattr(self.params, "ignore_eos", False)
        if is_endless and all(getattr(self.params, name, None) in (None, []) for name in _STOPS):
            yield "wrong-finish", "it ended with stop, though ignore_eos is set"


def _malformed(row: Row, reason: str) -> Iterator[Complaint]:
    """Yield what is wrong with a row, whatever was asked for."""
    if min(row.tokens, default=0) < 0:
        yield (
            "negative-token",
            f"it got the token {min(row.tokens)}, and the gateway drops the batch",
        )
    if reason and reason not in rows.FINISH_REASONS:
        yield "unknown-finish-reason", f"it ended with {quoted(reason)}, not stop, length or abort"
    if row.logprobs is None or row.logprob_ids is None or not (row.logprobs or row.logprob_ids):
        return
    if len(row.logprobs) != len(row.tokens):
        values = counted(len(row.logprobs), "log probability", "log probabilities")
        yield "logprob-mismatch", f"a row has {counted(len(row.tokens), 'token')} and {values}"
    elif row.logprob_ids != row.tokens:
        yield "logprob-mismatch", "the ids of a row's log probabilities are not its tokens"
    if any(value != value for value in row.logprobs):
        yield "nan-logprobs", "a log probability is NaN"
