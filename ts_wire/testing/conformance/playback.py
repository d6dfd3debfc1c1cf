"""Plays a sequence of requests, made up or recorded, and sees that the engine comes through."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ts_wire.capture import CapturedMessage
from ts_wire.errors import DecodeError
from ts_wire.frames import ABORT, ADD, CONTROL, ENCODE
from ts_wire.messages.calls import ControlCall, ControlReplySlim
from ts_wire.messages.control_families import ControlRequest
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.messages.internal import BatchTokenIDOut
from ts_wire.messages.outputs import BatchTokenIDOutSlim
from ts_wire.protocol.errors import MisuseError
from ts_wire.protocol.registrations import foreign_engine
from ts_wire.testing.conformance import reading
from ts_wire.testing.conformance.calls import Call
from ts_wire.testing.conformance.frontend import Frontend
from ts_wire.testing.conformance.jobs import Job

# A job for more tokens than this only has to begin.
_SHORT_JOB_TOKENS = 64


class Milestone(NamedTuple):
    """A job's first or last row, or a call's replies, which count as its beginning."""

    step: int
    stage: Literal["begun", "ended"]


@dataclass(frozen=True, slots=True)
class Step:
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


def send_steps(frontend: Frontend, steps: Sequence[Step]) -> list[Job]:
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
    if any(call.drains for call in frontend.calls.waiting()):
        _abort(frontend, long_jobs)
    _abort(frontend, [job for job in frontend.jobs.values() if not job.is_owed])
    frontend.answered(frontend.calls.waiting())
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
    elif item is not None and frontend.referee.holder(item.rid) is None:
        if milestone.stage == "begun":
            frontend.wait(lambda: item.is_over or item.rows, quiet, for_tokens=False)
        elif item.is_owed and not frontend.is_disturbed:
            frontend.finished([item])
        else:
            frontend.wait(lambda: item.is_over, quiet, for_tokens=True)


def recorded_steps(messages: Iterable[CapturedMessage], is_gateway: bool) -> list[Step]:
    """Return a capture's requests, each to be sent once the engine has got as far as it had then.

    Raises:
        MisuseError: It has no requests, or is of the other link or of another protocol.
    """
    requests: list[tuple[CapturedMessage, list[Milestone]]] = []
    progress = _Progress(is_gateway)
    for message in messages:
        if message.socket == "output":
            with contextlib.suppress(DecodeError):
                progress.receive(reading.output_in(message.frames, is_gateway))
        elif message.socket != "input" or not message.frames:
            continue
        elif message.sender == "engine":
            with contextlib.suppress(DecodeError):
                if name := foreign_engine(EngineCoreReadyResponse.decode_frames(message.frames)):
                    raise MisuseError(f"the recording is of {name}, which speaks another protocol")
        # A capture may also hold a controller's copies to its ranks, or another frontend.
        elif not requests or message.address == requests[0][0].address:
            requests.append((message, progress.send(len(requests), message.frames)))
    if not requests:
        raise MisuseError("the recording holds no requests to an engine")
    was_gateway = any(_is_of_gateway(message) for message, _ in requests)
    if was_gateway != is_gateway:
        link = "gateway" if was_gateway else "internal"
        raise MisuseError(f"the recording is of the {link} link, so replay it on that one")
    return [
        Step(number, message.frames, message.engine, after, runs_to_end=number in progress.ended)
        for number, (message, after) in enumerate(requests)
        # The frontend passes these on to its controller. They are stale, and ask for nothing.
        if is_gateway or not message.frames[0][1:].startswith(b"\xacLoadSnapshot")
    ]


def _is_of_gateway(message: CapturedMessage) -> bool:
    has_type_byte = len(message.frames) > 1 and message.frames[0] in (ADD, ABORT, CONTROL, ENCODE)
    return has_type_byte or message.engine is not None


class _Progress:
    """Notes which recorded requests had been answered before each later one."""

    def __init__(self, is_gateway: bool) -> None:
        self.ended: set[int] = set()
        self._is_gateway = is_gateway
        self._reached: list[Milestone] = []
        self._jobs: dict[str, int] = {}
        self._begun: set[int] = set()
        self._calls: dict[type | int, list[int]] = {}

    def send(self, number: int, frames: Sequence[bytes]) -> list[Milestone]:
        request = reading.request_in(frames, self._is_gateway)
        if isinstance(request, TokenizedGenerateReqInput):
            self._jobs[str(request.rid)] = number
        elif isinstance(request, ControlCall | ControlRequest):
            key = request.call_id if isinstance(request, ControlCall) else request.reply_type()
            self._calls.setdefault(key, []).append(number)
        reached, self._reached = self._reached, []
        return reached

    def receive(self, output: object) -> None:
        if isinstance(output, BatchTokenIDOutSlim | BatchTokenIDOut):
            for rid, reason in zip(output.rids or (), output.finished_reasons, strict=False):
                if (number := self._jobs.get(rid)) is None:
                    continue
                if reason:
                    self.ended.add(self._jobs.pop(rid))
                if reason or number not in self._begun:
                    self._begun.add(number)
                    self._reached.append(Milestone(number, "ended" if reason else "begun"))
            return
        key = output.call_id if isinstance(output, ControlReplySlim) else type(output)
        if waiting := self._calls.get(key):
            self._reached.append(Milestone(waiting.pop(0), "begun"))
