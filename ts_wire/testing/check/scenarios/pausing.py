"""Scenarios of pauses and sleep."""

from collections.abc import Sequence

from ts_wire.observer.request import ROWS_AFTER_ABORT
from ts_wire.rules.states import Pause, Release, Resume, Wake
from ts_wire.testing.check.calls import Call
from ts_wire.testing.check.frontend import Frontend
from ts_wire.testing.check.jobs import Job
from ts_wire.testing.check.scenarios.basis import (
    Scenario,
    SkipError,
    blame_calls,
    blame_job,
    expect_unharmed,
    expect_whole,
    is_refused,
    last_reply,
    needs_control,
    race,
)
from ts_wire.text import quoted

_MOST_RANKS_RACED = 8
# Releasing the weights would lose them.
_CACHE = ["kv_cache"]


@Scenario
def idle_pauses(frontend: Frontend) -> None:
    """An idle engine answers each kind of pause, says that it is paused, and holds new jobs."""
    needs_control(frontend)
    frontend.call(Resume())
    frontend.sync()
    for pause in Pause(mode="keep"), Pause(mode="wait"), Pause(mode="abort"):
        frontend.call(pause)
        _hold_and_run(frontend, Resume())


@Scenario
def keep_pause(frontend: Frontend) -> None:
    """A `keep` pause freezes running jobs, and they go on after the resume."""
    needs_control(frontend)

    def attempt(jobs: list[Job]) -> bool:
        frontend.call(Pause(mode="keep"))
        frontend.watch()
        were_frozen = any(job.ended_at is None for job in jobs)
        frontend.call(Resume())
        expect_unharmed(frontend, jobs)
        return were_frozen

    race(frontend, _ranks(frontend), attempt)


@Scenario
def wait_pause(frontend: Frontend) -> None:
    """A `wait` pause answers once running jobs have finished, and holds later ones."""
    needs_control(frontend)
    _drain(frontend, Pause(mode="wait"), Resume())


@Scenario
def abort_pause(frontend: Frontend) -> None:
    """An `abort` pause ends running jobs with `abort`, and then answers."""
    needs_control(frontend)

    def attempt(jobs: list[Job]) -> bool:
        pauses = frontend.ask(Pause(mode="abort"))
        read_by = frontend.sync()
        frontend.answered(pauses)
        frontend.finished(jobs)
        for job in jobs:
            if job.reason != "abort" and sum(at > read_by for at in job.rows) > ROWS_AFTER_ABORT:
                text = "an abort pause let it run on"
                blame_job(frontend, job, "output-after-abort", text, pauses[0].index)
        frontend.watch()
        return any(job.reason == "abort" for job in jobs)

    race(frontend, _ranks(frontend), attempt)


@Scenario
def abort_held(frontend: Frontend) -> None:
    """A held job never runs once the frontend, or an `abort` pause, has aborted it."""
    needs_control(frontend)
    frontend.call(Pause(mode="wait"))
    cancelled, held = (frontend.submit(frontend.new_job(4)) for _ in range(2))
    # The released engine lets a job off that arrives together with what would abort it.
    frontend.sync()
    frontend.sync()
    frontend.abort(cancelled.rid, cancelled.engine)
    [pause, *_] = frontend.call(Pause(mode="abort"))
    frontend.call(Resume())
    frontend.finished([held])
    expect_whole(frontend, [frontend.submit(frontend.new_job(4))])
    for job in cancelled, held:
        if job.tokens and not frontend.breaches:
            text = "it was aborted while held, and ran after the resume"
            blame_job(frontend, job, "output-after-abort", text, pause.index)


@Scenario
def second_pause(frontend: Frontend) -> None:
    """A pause is refused while another drains, and the first is still answered."""
    needs_control(frontend)

    def attempt(jobs: list[Job]) -> bool:
        first, second = frontend.ask(Pause(mode="wait")), frontend.ask(Pause(mode="wait"))
        read_by = frontend.sync()
        frontend.answered([*first, *second])
        was_draining = jobs[0].outlasts(read_by)
        # Replies that name no call may have been paired either way.
        if was_draining and not is_refused([*first, *second]):
            text = "succeeded during another pause's drain"
            blame_calls(frontend, second, text, first[0].index, jobs[0].index)
        return was_draining

    race(frontend, [0], attempt)


@Scenario
def resume_during_drain(frontend: Frontend) -> None:
    """A resume makes a pause that still drains fail."""
    needs_control(frontend)

    def attempt(jobs: list[Job]) -> bool:
        pauses, resumes = frontend.ask(Pause(mode="wait")), frontend.ask(Resume())
        frontend.answered([*resumes, *pauses])
        was_draining = jobs[0].outlasts(last_reply(resumes))
        if was_draining and not is_refused(pauses):
            text = "succeeded, though a resume came before it had drained"
            blame_calls(frontend, pauses, text, resumes[0].index, jobs[0].index)
        if is_refused(resumes):
            refused = [call for call in resumes if call.refusals]
            blame_calls(frontend, refused, "was refused during a drain", pauses[0].index)
        frontend.sync()
        return was_draining

    race(frontend, [0], attempt)


@Scenario
def sleep(frontend: Frontend) -> None:
    """With its cache released an engine holds jobs and refuses a resume, until it is woken."""
    needs_control(frontend)
    _fall_asleep(frontend)
    _hold_and_run(frontend, Wake(tags=_CACHE))
    _fall_asleep(frontend)
    for refused in Resume(), Release(tags=_CACHE), Wake(tags=["weights"]):
        frontend.call(refused)
    # The revisions differ on this one.
    frontend.call(Pause(mode="keep"))
    _expect_success(frontend, frontend.call(Wake()))
    frontend.sync()


@Scenario
def release_drains(frontend: Frontend) -> None:
    """A release answers once running jobs have finished, and holds later ones."""
    needs_control(frontend)
    _fall_asleep(frontend)
    frontend.call(Wake())
    _drain(frontend, Release(tags=_CACHE), Wake())


@Scenario
def wrong_regions(frontend: Frontend) -> None:
    """Releasing an unknown region is refused, and so is waking one that is awake."""
    needs_control(frontend)
    frontend.call(Wake(tags=_CACHE))
    releases = frontend.call(Release(tags=["no_such_region"]))
    if accepted := [call for call in releases if not call.refusals]:
        blame_calls(frontend, accepted, "succeeded for a region that does not exist")
    frontend.sync()


def _ranks(frontend: Frontend) -> range:
    return range(min(frontend.rank_count, _MOST_RANKS_RACED))


def _drain(frontend: Frontend, request: Pause | Release, undo: Resume | Wake) -> None:
    def attempt(jobs: list[Job]) -> bool:
        calls = frontend.ask(request)
        latecomer = frontend.submit(frontend.new_job(2), jobs[0].request.data_parallel_rank or 0)
        read_by = frontend.sync()
        frontend.answered(calls)
        expect_unharmed(frontend, jobs)
        frontend.watch()
        frontend.call(undo)
        expect_whole(frontend, [latecomer])
        return any(job.outlasts(read_by) for job in jobs)

    # Replies name no rank on the internal link, so a hasty one shows only if it alone has a job.
    ranks = _ranks(frontend)
    for group in [ranks] if frontend.link.is_gateway else [[rank] for rank in ranks]:
        race(frontend, group, attempt)


def _fall_asleep(frontend: Frontend) -> None:
    calls = frontend.call(Release(tags=_CACHE))
    if is_refused(calls):
        reason = next(text for call in calls for text in call.refusals)
        raise SkipError(f"the engine does not release its cache ({quoted(reason)})")


def _hold_and_run(frontend: Frontend, opener: Resume | Wake) -> None:
    jobs = frontend.submit_to_all(3)
    frontend.sync()
    frontend.watch()
    calls = frontend.call(opener)
    if not is_refused(calls):
        expect_whole(frontend, jobs)
    elif isinstance(opener, Wake):
        _expect_success(frontend, calls)
    frontend.sync()


def _expect_success(frontend: Frontend, calls: Sequence[Call]) -> None:
    if refused := [call for call in calls if call.refusals]:
        blame_calls(frontend, refused, f"was refused ({quoted(refused[0].refusals[0])})")
