"""Plays a sequence of requests, made up or recorded, and sees that the engine comes through."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ts_wire.testing.check.calls import Call
from ts_wire.testing.check.frontend import Frontend
from ts_wire.testing.check.jobs import Job

# A job for more tokens than this only has to begin.
_SHORT_JOB_TOKENS = 64


class Milestone(NamedTuple):
    """A job's first or last row, or a call's replies, which count as its beginning."""

    step: int
    stage: Literal["begun", "ended"]


@dataclass(frozen=True, slots=True)
class PlayStep:
    """One request.

    Attributes:
        number: What milestones know it by, whichever other steps are left out.
        after: What to wait for before it is sent.
        label: What is odd about a generated one.
        runs_to_end: A job that must end however long it is.
    """

    number: int
    frames: Sequence[bytes]
    engine: int | None = None
    after: Sequence[Milestone] = ()
    label: str = ""
    runs_to_end: bool = False


def send_steps(frontend: Frontend, steps: Sequence[PlayStep]) -> list[Job]:
    """Send each step in its time, and return the long jobs that need not end."""
    owed: dict[int, Job | Call | None] = {}
    for step in steps:
        for milestone in step.after:
            _reach(frontend, owed.get(milestone.step), milestone)
        engine = step.engine
        if engine not in frontend.engines:
            engine = frontend.engine_of(engine or 0)
        owed[step.number] = frontend.send(step.frames, engine)
    jobs = [owed[step.number] for step in steps if not step.runs_to_end]
    return [job for job in jobs if isinstance(job, Job) and _is_long(job)]


def settle(frontend: Frontend, long_jobs: Sequence[Job]) -> None:
    """Collect all that the engine owes, and restore it."""
    if any(call.drains for call in frontend.waiting()):
        _abort(frontend, long_jobs)
    _abort(frontend, [job for job in frontend.jobs.values() if not job.is_owed])
    frontend.answered(frontend.waiting())
    if frontend.is_disturbed:
        frontend.sync()
    frontend.reopen()
    for job in long_jobs:
        frontend.begun([job] if job.is_owed else [])
        _abort(frontend, [job])
    frontend.finished([job for job in frontend.jobs.values() if job.is_owed])
    frontend.prove_alive()


def _is_long(job: Job) -> bool:
    most = job.request.sampling_params.max_new_tokens
    return most is None or most > _SHORT_JOB_TOKENS


def _abort(frontend: Frontend, jobs: Iterable[Job]) -> None:
    for job in jobs:
        if job.ended_at is None and not job.is_aborted:
            frontend.abort(job.rid, job.engine)


def _reach(frontend: Frontend, item: Job | Call | None, milestone: Milestone) -> None:
    """Wait for a milestone. Some need a later step to be reached, so only `settle` insists."""
    quiet = frontend.quiet_seconds
    if isinstance(item, Call):
        if item.drains:
            frontend.wait(lambda: item.is_answered, quiet, for_tokens=True)
        else:
            frontend.answered([item])
    elif item is not None and not frontend.is_held(item):
        if milestone.stage == "begun":
            frontend.wait(lambda: item.is_over or item.rows, quiet, for_tokens=False)
        elif item.is_owed and not frontend.is_disturbed:
            frontend.finished([item])
        else:
            frontend.wait(lambda: item.is_over, quiet, for_tokens=True)
