"""What scenarios share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ts_wire.rules.requests import RESERVED_POSITIONS
from ts_wire.testing.check.calls import Call
from ts_wire.testing.check.frontend import Frontend
from ts_wire.testing.check.jobs import PROMPT_TOKENS, Job
from ts_wire.text import counted, quoted

# A job must still be running when a pause arrives. Each later try makes it longer.
_RACE_SECONDS = (0.05, 0.4, 3.0)
_FEWEST_RACE_TOKENS, _MOST_RACE_TOKENS = 24, 30_000


class SkipError(Exception):
    """The scenario cannot be played with this engine, for the reason given."""


@dataclass(frozen=True, slots=True)
class Scenario:
    """A function's name is the scenario's, and its docstring says what an engine must do."""

    play: Callable[[Frontend], None]

    @property
    def name(self) -> str:
        return self.play.__name__.replace("_", "-")

    @property
    def summary(self) -> str:
        return (self.play.__doc__ or "").partition("\n")[0]


def needs_control(frontend: Frontend) -> None:
    if not frontend.takes_control:
        raise SkipError("the engine declares no control operations")


def needs_gateway(frontend: Frontend) -> None:
    if not frontend.link.is_gateway:
        raise SkipError("it is for the gateway link")


def fitting(frontend: Frontend, tokens: int, prompt_tokens: int = PROMPT_TOKENS) -> int:
    """Return that many tokens, or as many as the model has room for."""
    room = frontend.max_model_len - RESERVED_POSITIONS - prompt_tokens
    return max(1, min(tokens, room)) if frontend.max_model_len else tokens


def race(frontend: Frontend, ranks: Sequence[int], attempt: Callable[[list[Job]], bool]) -> None:
    """Call `attempt` with a running job on each rank, until it says that they lasted."""
    for seconds in _RACE_SECONDS:
        tokens = max(_FEWEST_RACE_TOKENS, min(frontend.tokens_lasting(seconds), _MOST_RACE_TOKENS))
        jobs = _running_jobs(frontend, ranks, fitting(frontend, tokens))
        if attempt(jobs) or frontend.breaches:
            return
        frontend.restore()
    raise SkipError("every job had ended before the engine read the next request")


def _running_jobs(frontend: Frontend, ranks: Sequence[int], tokens: int) -> list[Job]:
    while True:
        frontend.begun(jobs := [frontend.submit(frontend.new_job(tokens), rank) for rank in ranks])
        # An engine may refuse a job that is too long for its model, instead of cutting it short.
        if all(job.tokens for job in jobs) or tokens <= _FEWEST_RACE_TOKENS:
            return jobs
        frontend.abort_all()
        tokens //= 2


def expect_unharmed(frontend: Frontend, jobs: Sequence[Job]) -> None:
    """Wait for plain jobs, which the engine has no reason to abort."""
    frontend.finished(jobs)
    for job in jobs:
        if job.reason == "abort":
            blame_job(frontend, job, "wrong-finish", f"the engine aborted it{job.explanation}")


def expect_whole(frontend: Frontend, jobs: Sequence[Job]) -> None:
    """Wait for plain jobs that are short enough for any model."""
    expect_unharmed(frontend, jobs)
    for job in jobs:
        row, wanted = job.final_row, job.request.sampling_params.max_new_tokens or 0
        if row is None or row.finished_reason != "length":
            continue
        if len(job.tokens) < wanted:
            text = f"it ended with length after {len(job.tokens)} of {counted(wanted, 'token')}"
            blame_job(frontend, job, "lost-tokens", text)
        if not (row.prompt_tokens and row.completion_tokens):
            blame_job(frontend, job, "wrong-count", "prompt_tokens or completion_tokens is 0")


def blame_job(frontend: Frontend, job: Job, rule: str, text: str, *evidence: int) -> None:
    last = max(job.rows, default=job.index)
    frontend.blame(rule, f"request {quoted(job.rid)}: {text}", last, job.index, *evidence)


def blame_calls(frontend: Frontend, calls: Sequence[Call], text: str, *evidence: int) -> None:
    """Name a wrong reply, by the first call's."""
    call = calls[0]
    frontend.blame("wrong-reply", f"{call.name} {text}", max(call.replies), call.index, *evidence)


def is_refused(calls: Sequence[Call]) -> bool:
    return any(call.refusals for call in calls)


def last_reply(calls: Sequence[Call]) -> int:
    return max(index for call in calls for index in call.replies)
