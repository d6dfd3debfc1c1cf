"""Finds out what engine has connected: its ranks, its speed and its revision."""

import contextlib
import statistics

from ts_wire.errors import DecodeError
from ts_wire.messages import control
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.protocol.errors import CallTimeoutError, UnsupportedError
from ts_wire.protocol.registrations import foreign_engine, request_types, takes_control
from ts_wire.rules import states
from ts_wire.testing.check.calls import Call
from ts_wire.testing.check.exchange import HaltError
from ts_wire.testing.check.frontend import Frontend
from ts_wire.testing.check.link import RawLink
from ts_wire.text import counted, quoted

# How long to listen for one more rank, where nothing says how many there are.
_STRAGGLER_SECONDS = 0.25
_TIMED_TOKENS = 8
# An engine may connect before it has loaded its model, or compile for its first job.
FIRST_JOB_PATIENCE = 12


def await_engines(link: RawLink, engines: int | None, seconds: float) -> None:
    """Wait for the rest of a gateway's engines, once the first is there.

    Raises:
        CallTimeoutError: Some did not come.
    """
    if not link.is_gateway:
        return
    wanted = engines or max(each.data_parallel_size for each in registrations(link))
    if not link.await_peers(wanted, seconds):
        count = f"{len(link.registrations)} of {counted(wanted, 'engine')}"
        hint = "" if engines else ", as data_parallel_size announces; say how many there are"
        raise CallTimeoutError(f"{count} registered in {seconds:g} s{hint}")
    while not engines and link.await_peers(len(link.registrations) + 1, _STRAGGLER_SECONDS):
        pass


def registrations(link: RawLink) -> list[EngineCoreReadyResponse]:
    """Decode the registrations.

    Raises:
        UnsupportedError: One is not that of a TokenSpeed engine.
    """
    found = []
    for index, frames in link.registrations.items():
        try:
            found.append(EngineCoreReadyResponse.decode_frames(frames))
        except DecodeError as error:
            raise UnsupportedError(f"engine {index} has no valid registration: {error}") from None
        if (name := foreign_engine(found[-1])) is not None:
            raise UnsupportedError(f"engine {index} is {name}, which speaks another protocol")
    return found


def meet(frontend: Frontend, ranks: int | None) -> None:
    """Open the engine, whatever its last frontend left, and learn what scenarios need to know.

    Raises:
        HaltError: It has died, or runs no job.
    """
    frontend.ranks = ranks
    if frontend.link.is_gateway:
        _read_registrations(frontend)
    calls = []
    if frontend.takes_control:
        calls += frontend.ask(control.ResumeSchedulerReqInput())
        calls += frontend.ask(control.ResumeMemoryOccupationReqInput())
    is_counting = ranks is None and not frontend.link.is_gateway
    if is_counting:
        calls += frontend.ask(control.IsSchedulerPausedReqInput())
        calls += frontend.ask(control.IsSleepingReqInput())
        calls += frontend.ask(control.GetInternalStateReq())
    _measure_speed(frontend)
    if is_counting:
        _count_ranks(frontend, calls)
    # An engine that lacks a reply can still be checked for the rest.
    with contextlib.suppress(HaltError):
        frontend.answered(frontend.waiting())
    with contextlib.suppress(HaltError):
        frontend.prove_alive()
        if frontend.observer.reporter.revision is None and not frontend.link.is_gateway:
            _tell_revision(frontend)
    if frontend.is_dead:
        raise HaltError


def _read_registrations(frontend: Frontend) -> None:
    found = registrations(frontend.link)
    frontend.takes_tagged = all(takes_control(each, by_name=False) for each in found)
    frontend.takes_calls = all(takes_control(each, by_name=True) for each in found)
    frontend.max_model_len = frontend.max_model_len or min(each.max_model_len for each in found)
    if frontend.observer.reporter.revision is not None:
        return
    if all(request_types(each) is not None for each in found):
        frontend.observer.reporter.revision = states.REVISION_1
    elif not frontend.takes_control:
        frontend.observer.reporter.revision = states.RELEASE


def _measure_speed(frontend: Frontend) -> None:
    timeout = frontend.timeout
    frontend.timeout *= FIRST_JOB_PATIENCE
    try:
        frontend.begun(first := frontend.submit_to_all(2))
    finally:
        frontend.timeout = timeout
    # Until steps are timed, one may take a few times as long as the first token did.
    frontend.step_seconds = max(job.times[-1] - job.times[0] for job in first) / 10
    frontend.finished(first)
    frontend.finished(jobs := frontend.submit_to_all(_TIMED_TOKENS))
    for job in jobs:
        if not job.tokens:
            text = f"request {quoted(job.rid)}: a plain job got no tokens{job.explanation}"
            frontend.halt("wrong-finish", text, job.ended_at or job.index, job.index)
    frontend.first_token_seconds = max(job.times[1] - job.times[0] for job in jobs)
    frontend.step_seconds = max((job.times[-1] - job.times[0]) / len(job.tokens) for job in jobs)


def _count_ranks(frontend: Frontend, calls: list[Call]) -> None:
    """Every rank answers every call, and most calls get the right number."""
    frontend.wait(lambda: any(call.replies for call in calls), frontend.timeout, for_tokens=False)
    quiet = max(_STRAGGLER_SECONDS, frontend.quiet_seconds)
    counts: list[int] = []
    while counts != (counts := [len(call.replies) for call in calls]):
        frontend.wait(lambda: False, quiet, for_tokens=False)
    ranks = frontend.ranks = max(1, statistics.median_low(counts))
    frontend.is_rank_count_guessed = True
    for call in calls:
        call.ranks = ranks
        if len(call.replies) > ranks:
            text = f"{call.name} got {len(call.replies)} replies, and other requests {ranks}"
            frontend.blame("surplus-reply", text, max(call.replies), call.index, *call.replies)


def _tell_revision(frontend: Frontend) -> None:
    """Waking an engine that is not asleep ends a pause in one revision only."""
    frontend.call(control.PauseSchedulerReqInput(mode="keep"))
    [wake] = frontend.call(control.ResumeMemoryOccupationReqInput())
    [query] = frontend.call(control.IsSchedulerPausedReqInput())
    frontend.call(control.ResumeSchedulerReqInput())
    if not wake.refusals:
        has_resumed = not any(getattr(each, "is_paused", 0) for each in query.replies.values())
        frontend.observer.reporter.revision = next(
            each for each in states.REVISIONS.values() if each.any_wake_resumes == has_resumed
        )
