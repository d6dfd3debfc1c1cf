"""Scenarios of replies, and of flushes."""

from ts_wire.messages import control
from ts_wire.rules.states import Pause, Resume
from ts_wire.testing.check.frontend import NO_SUCH_METHOD, Frontend
from ts_wire.testing.check.jobs import Job, prompt_of
from ts_wire.testing.check.scenarios.basis import (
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

# Each is more than a page of some usual size.
_SHORT_PROMPT_TOKENS, _LONG_PROMPT_TOKENS = 18, 130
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
    prompt = _cached_prompt(frontend)
    # The released engine frees a finished job's pages in the step after its last row.
    frontend.watch()
    flushes = frontend.call(control.FlushCacheReqInput())
    if is_refused(flushes):
        raise SkipError("the engine refuses to flush")
    frontend.finished([job := _submit(frontend, prompt, 2)])
    if _reuses_cache(job):
        blame_calls(frontend, flushes, "succeeded, but the cache was used again", *job.rows)
    frontend.begun([job := _submit(frontend, prompt, _FROZEN_TOKENS)])
    [pause, *_] = frontend.call(Pause(mode="keep"))
    # By name, a refusal comes only after seconds of further tries.
    flushes = frontend.call(control.FlushCacheReqInput(), tagged=frontend.takes_tagged)
    frontend.watch()
    if job.ended_at is None and not is_refused(flushes):
        text = "succeeded while a frozen job used the cache"
        blame_calls(frontend, flushes, text, job.index, pause.index)


def _cached_prompt(frontend: Frontend) -> list[int]:
    """Return a prompt that the engine has just shown to be in its cache."""
    text = prompt_of(str(frontend.new_job(1).rid), _LONG_PROMPT_TOKENS)
    short = text[:_SHORT_PROMPT_TOKENS]
    for prompt in short, text:
        if prompt is text and not _has_room(frontend, short, len(text) + 2):
            break
        for _ in range(2):
            frontend.finished([job := _submit(frontend, prompt, 2)])
        if _reuses_cache(job):
            return prompt
    raise SkipError("the engine reports no cached tokens for a prompt that it has just seen")


def _has_room(frontend: Frontend, prompt: list[int], tokens: int) -> bool:
    """A prompt that is too long kills the released engine, but a long output is merely cut."""
    wanted = tokens - len(prompt)
    if frontend.max_model_len:
        return fitting(frontend, wanted, len(prompt)) == wanted
    frontend.finished([job := _submit(frontend, prompt, wanted)])
    return len(job.tokens) >= wanted


def _submit(frontend: Frontend, prompt: list[int], tokens: int) -> Job:
    request = frontend.new_job(fitting(frontend, tokens, len(prompt)))
    request.input_ids = prompt
    return frontend.submit(request)


def _reuses_cache(job: Job) -> bool:
    return any(row.cached_tokens for row in job.rows.values())
