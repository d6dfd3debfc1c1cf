"""What scenarios are written in: jobs, calls and waits, paced by the engine's own speed."""

import itertools
import math
import secrets
from collections.abc import Sequence
from typing import Any

from ts_wire.messages import control
from ts_wire.messages.calls import ControlCall
from ts_wire.messages.control_families import ControlRequest, MemoryBound
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.protocol.methods import body_of, method_of
from ts_wire.testing.check.calls import Call
from ts_wire.testing.check.exchange import Exchange
from ts_wire.testing.check.jobs import Job, plain_job
from ts_wire.testing.check.link import RawLink
from ts_wire.testing.check.reading import SchedulerInput, frames_of
from ts_wire.text import counted, quoted

NO_SUCH_METHOD = "ts_wire_check_no_such_method"
# A request that does not stream is silent for 50 steps.
_SILENT_STEPS = 60
_LONGEST_PREFILL = 8192
# Enough for more rows than may cross a pause, and for a new job to show itself.
_WATCHED_STEPS, _SHORTEST_WATCH = 6, 0.05
_MEMORY_PATIENCE = 3
_MOST_RANKS_PROBED = 64


class Frontend(Exchange):
    """Sends well-formed requests. A *rank* is a position, from 0, on either link.

    Attributes:
        engines: Whom a call goes to: each index, or None for the internal link.
        max_model_len: 0 if it is not known.
        is_rank_count_guessed: It was taken from the number of replies.
        step_seconds, first_token_seconds: How fast the engine was found to be.
    """

    def __init__(self, link: RawLink, timeout: float, max_model_len: int) -> None:
        super().__init__(link)
        self.engines: list[int | None] = [*sorted(link.registrations)] or [None]
        self.timeout, self.max_model_len = timeout, max_model_len
        self.is_rank_count_guessed = False
        self.step_seconds = self.first_token_seconds = 0.0
        # An engine may remember the ids of an earlier check.
        self._prefix = secrets.token_hex(2)
        self._numbers = itertools.count(1)
        self._call_ids = itertools.count(1 << 30)
        self._stalled: set[str] = set()

    @property
    def rank_count(self) -> int:
        return len(self.engines) if self.link.is_gateway else self.ranks or 1

    @property
    def takes_control(self) -> bool:
        return self.takes_tagged or self.takes_calls

    def new_job(self, tokens: int, **sampling: Any) -> TokenizedGenerateReqInput:
        return plain_job(f"check-{self._prefix}-{next(self._numbers)}", tokens, **sampling)

    def new_call(self, method: str, *args: Any) -> ControlCall:
        return ControlCall(call_id=next(self._call_ids), method=method, args=list(args))

    def engine_of(self, rank: int) -> int | None:
        return self.engines[rank % len(self.engines)]

    def submit(self, request: TokenizedGenerateReqInput, rank: int = 0) -> Job:
        if not self.link.is_gateway and self.rank_count > 1:
            request.data_parallel_rank = rank % self.rank_count
        job = self.post(request, self.engine_of(rank))
        assert isinstance(job, Job)
        return job

    def submit_to_all(self, tokens: int) -> list[Job]:
        ranks = range(min(self.rank_count, _MOST_RANKS_PROBED))
        return [self.submit(self.new_job(tokens), rank) for rank in ranks]

    def post(self, request: SchedulerInput, engine: int | None) -> Job | Call | None:
        return self.send(frames_of(request, self.link.is_gateway), engine)

    def ask(self, request: ControlRequest[Any] | str, *, tagged: bool = False) -> list[Call]:
        """Send an operation, or a bare method name, to every rank. A gateway's go by name."""
        calls = []
        for engine in self.engines:
            message: SchedulerInput
            if isinstance(request, str):
                message = self.new_call(request)
            elif self.takes_calls and not tagged and (method := method_of(request)).is_served:
                body = body_of(request)
                message = self.new_call(method.name, *([body] if body else []))
            else:
                message = request
            call = self.post(message, engine)
            assert isinstance(call, Call)
            calls.append(call)
        return calls

    def call(self, request: ControlRequest[Any] | str, *, tagged: bool = False) -> list[Call]:
        return self.answered(self.ask(request, tagged=tagged))

    def answered(self, calls: list[Call]) -> list[Call]:
        """Wait for every reply. A drain may take as long as requests go on getting tokens."""
        for call in calls:
            self._await_replies(call)
        return calls

    def sync(self) -> int:
        """Wait until every rank has read all that was sent, and return a message's number.

        The observer holds the answers to these queries against the engine's state.
        """
        if self.takes_tagged:
            queries = control.IsSchedulerPausedReqInput(), control.IsSleepingReqInput()
            self.answered([call for query in queries for call in self.ask(query)])
        elif self.takes_calls:
            self.call(NO_SUCH_METHOD)
        return self.count

    def begun(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._await_rows(job, is_one_token_enough=True)

    def finished(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self._await_rows(job, is_one_token_enough=False)

    def watch(self) -> None:
        """Give an engine that should be silent the time to make some tokens."""
        self.wait(lambda: False, self.quiet_seconds, for_tokens=False)

    @property
    def quiet_seconds(self) -> float:
        seconds = _WATCHED_STEPS * self.step_seconds + 2 * self.first_token_seconds
        return max(_SHORTEST_WATCH, seconds)

    def tokens_lasting(self, seconds: float) -> int:
        return math.ceil(seconds / max(self.step_seconds, 1e-5))

    def abort_all(self) -> None:
        for job in list(self.jobs.values()):
            if job.ended_at is None and not job.is_aborted:
                self.abort(job.rid, job.engine)

    def reopen(self) -> None:
        """End any drain, sleep and pause."""
        self.answered(self._ask_to_reopen())

    def let_go(self) -> None:
        """Send what restores the engine, and wait for nothing."""
        self.abort_all()
        self._ask_to_reopen()

    def restore(self) -> None:
        """Leave the engine awake, unpaused and idle, and see that it still works."""
        self.abort_all()
        self.reopen()
        self.answered(self.waiting())
        self.prove_alive()

    def prove_alive(self) -> None:
        was_in_doubt = self.is_in_doubt
        self.finished(self.submit_to_all(1))
        self.lift_doubt()
        if was_in_doubt and self.takes_control:
            # Its reply tells the observer the engine's state again.
            self.call(control.ResumeSchedulerReqInput())

    def _ask_to_reopen(self) -> list[Call]:
        if not (self.takes_control and self.is_disturbed):
            return []
        resume = control.ResumeSchedulerReqInput()
        # These go out together, so that they take effect even if no reply comes.
        steps = resume, control.ResumeMemoryOccupationReqInput(), resume
        return [call for step in steps for call in self.ask(step)]

    def _patience(self, name: str) -> float:
        # A long prompt holds everything else up, though by less than a step for each token.
        prompts = (job.request.input_ids or () for job in self.jobs.values() if not job.rows)
        steps = _SILENT_STEPS + min(sum(map(len, prompts)), _LONGEST_PREFILL)
        # An engine that has left things unanswered is broken anyway, and is given less time.
        is_hopeless = name in self._stalled or len(self._stalled) > 1
        timeout = self.timeout / 10 if is_hopeless else self.timeout
        return timeout + steps * self.step_seconds

    def _await_rows(self, job: Job, *, is_one_token_enough: bool) -> None:
        def is_done() -> object:
            return job.is_over or (is_one_token_enough and job.tokens)

        patience = self._patience("a job")
        if self.wait(is_done, patience, for_tokens=True):
            return
        self._stalled.add("a job")
        progress = f"after {counted(len(job.tokens), 'token')}" if job.rows else "from the start"
        text = f"request {quoted(job.rid)} never ended: {patience:.3g} s of silence {progress}"
        self.halt("unfinished-request", text, job.index, *list(job.rows)[-1:])

    def _await_replies(self, call: Call) -> None:
        patience = self._patience(call.name) + call.retry_seconds
        if isinstance(call.request, MemoryBound) and call.name not in self._stalled:
            patience *= _MEMORY_PATIENCE
        if self.wait(lambda: call.is_answered, patience, for_tokens=call.drains):
            return
        self._stalled.add(call.name)
        self.give_up_calls()
        whom = "" if call.engine is None else f" to engine {call.engine}"
        count = f"{len(call.replies)} of {counted(call.ranks or 1, 'reply', 'replies')}"
        text = f"{call.name}{whom} got {count} in {patience:.3g} s"
        self.halt("missing-replies", text, call.index, *call.replies)
