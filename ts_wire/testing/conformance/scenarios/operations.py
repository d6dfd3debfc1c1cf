"""Scenarios of replies, and of flushes."""

from ts_wire.messages import control
from ts_wire.rules.states import Pause, Resume
from ts_wire.testing.conformance.frontend import NO_SUCH_METHOD, Frontend
from ts_wire.testing.conformance.jobs import Job, prompt_of
from ts_wire.testing.conformance.scenarios.basis import (
    Scenario,
    SkipError,
    blame_calls,
    blame_job,
    fitting,
    is_refused,
    needs_control,
    needs_gateway,
    race,
)

# More than one page of the usual sizes.
_CACHED_PROMPT_TOKENS = 130
_FROZEN_TOKENS = 500


@Scenario
def one_reply_each(frontend: Frontend) -> None:
    """Tagged requests get one reply of their own type from each rank, also several at once."""
    if not frontend.takes_tagged:
        raise SkipError("the engine does not declare that it takes them")
    requests = (
        control.GetInternalStateReq(),
        control.FlushCacheReqInput(),
        control.IsSleepingReqInput(),
        control.FlushCacheReqInput(),
        control.IsSchedulerPausedReqInput(),
    )
    frontend.call(control.FlushCacheReqInput(), tagged=True)
    frontend.answered([call for each in requests for call in frontend.ask(each, tagged=True)])
    for request in Pause(mode="keep"), Resume():
        frontend.call(request, tagged=True)
        frontend.sync()


@Scenario
def calls_by_name(frontend: Frontend) -> None:
    """A call gets one reply with its id and the engine's index; an unknown method is refused."""
    needs_gateway(frontend)
    needs_control(frontend)
    unknown = frontend.ask(NO_SUCH_METHOD)
    calls = frontend.answered([*unknown, *frontend.ask("flush_cache")])
    if accepted := [call for call in unknown if not call.refusals]:
        blame_calls(frontend, accepted, "succeeded, though there is no such method")
    for call in calls:
        named = [getattr(reply, "engine_index", None) for reply in call.replies.values()]
        if named != [call.engine]:
            text = f"went to engine {call.engine}, and its reply has the engine_index {named[0]}"
            blame_calls(frontend, [call], text)

    def attempt(jobs: list[Job]) -> bool:
        pauses = frontend.ask("pause_generation")
        read_by = frontend.sync()
        frontend.answered(pauses)
        if jobs[0].reason == "abort":
            text = "a pause without a mode aborted it, but by name the default is wait"
            blame_job(frontend, jobs[0], "wrong-finish", text, pauses[0].index)
        return jobs[0].outlasts(read_by)

    race(frontend, [0], attempt)


@Scenario
def separate_ranks(frontend: Frontend) -> None:
    """Several replies on the internal link come from as many ranks: idle ones answer first."""
    if not frontend.is_rank_count_guessed or frontend.rank_count == 1:
        raise SkipError("it tests a count of several ranks that was worked out")

    def attempt(jobs: list[Job]) -> bool:
        [pause] = frontend.ask(Pause(mode="wait"))
        read_by = frontend.sync()
        frontend.answered([pause])
        was_draining = jobs[0].outlasts(read_by)
        if was_draining and not jobs[0].outlasts(min(pause.replies)):
            text = (
                f"every reply comes {frontend.rank_count} times, but all waited for one job, as "
                "if from one rank; if the ranks do drain together, say how many there are"
            )
            frontend.blame("surplus-reply", text, max(pause.replies), pause.index, *pause.replies)
        return was_draining

    race(frontend, [0], attempt)


@Scenario
def flush(frontend: Frontend) -> None:
    """A flush that succeeds has emptied the cache, and one under a frozen job is refused."""
    needs_control(frontend)
    length = fitting(frontend, _CACHED_PROMPT_TOKENS, prompt_tokens=_CACHED_PROMPT_TOKENS)
    prompt = prompt_of(str(frontend.new_job(1).rid), length)

    def submit(tokens: int) -> Job:
        request = frontend.new_job(fitting(frontend, tokens, len(prompt)))
        request.input_ids = prompt
        frontend.begun([job := frontend.submit(request)])
        return job

    def reuses_cache(job: Job) -> bool:
        frontend.finished([job])
        return any(row.cached_tokens for row in job.rows.values())

    reuses_cache(submit(2))
    if not reuses_cache(submit(2)):
        raise SkipError("the engine reports no cached tokens for a prompt that it has just seen")
    # The released engine frees a finished job's pages in the step after its last row.
    frontend.watch()
    flushes = frontend.call(control.FlushCacheReqInput())
    if is_refused(flushes):
        raise SkipError("the engine refuses to flush")
    if reuses_cache(job := submit(2)):
        blame_calls(frontend, flushes, "succeeded, but the cache was used again", *job.rows)
    job = submit(_FROZEN_TOKENS)
    [pause, *_] = frontend.call(Pause(mode="keep"))
    # By name, a refusal comes only after seconds of further tries.
    flushes = frontend.call(control.FlushCacheReqInput(), tagged=frontend.takes_tagged)
    frontend.watch()
    if job.ended_at is None and not is_refused(flushes):
        text = "succeeded while a frozen job used the cache"
        blame_calls(frontend, flushes, text, job.index, pause.index)
