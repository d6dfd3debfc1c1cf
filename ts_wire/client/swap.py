"""One safe weight swap, on every link: pause, load, verify, resume.

Each step must succeed on every engine before the next one starts, so a failure leaves the fleet
paused. The steps after the pause go to exactly the engines that answered it. A resume that only
some carry out is undone by another pause.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any, Literal, NamedTuple, TypeAlias, cast, final

from ts_wire.client.handles import ExecutionHandle
from ts_wire.client.procedures import Waiting
from ts_wire.client.session.results import CallResult
from ts_wire.client.session.submissions import vetted
from ts_wire.client.swap_report import EngineStatus, Step, SwapError, Weights, swap_error
from ts_wire.client.zmq.carrier import Carrier
from ts_wire.messages import control
from ts_wire.messages.calls import ControlReplySlim
from ts_wire.messages.control_families import ControlOutput, ControlRequest
from ts_wire.protocol import methods
from ts_wire.protocol.errors import CallError, EngineDeadError, MisuseError, UnsupportedError
from ts_wire.rules.states import WeightLoad, version_of
from ts_wire.text import quoted

PauseMode: TypeAlias = Literal["wait", "abort", "keep"]
LinkName: TypeAlias = Literal["internal", "gateway", "http"]
Engine: TypeAlias = int | str | None
# A silent engine may have carried the request out. Where it was unsent or unsupported, none has.
Verdict: TypeAlias = Literal["yes", "no", "unsupported", "unsent", "silent"]
Ending: TypeAlias = CallResult[Any] | CallError

# How long the engines have to say why a broadcast failed.
_GRACE_SECONDS = 1.0


class _Answer(NamedTuple):
    engine: Engine
    verdict: Verdict
    message: str
    reply: object = None
    is_gone: bool = False

    def status(self, weights: Weights, *, is_paused: bool) -> EngineStatus:
        message = self.message or ("it is gone" if self.is_gone else "")
        return EngineStatus(self.engine, weights, is_paused and not self.is_gone, message)


def checked_loads(given: object, pause: PauseMode, link: LinkName) -> list[WeightLoad]:
    """Return copies of the loads. Whatever is certain to fail is refused before the pause."""
    loads: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    if not loads or not all(isinstance(load, WeightLoad) for load in loads):
        raise MisuseError("swap_weights takes an UpdateWeight... request, or a list of them")
    control.PauseSchedulerReqInput(mode=pause).encode()
    for load in loads:
        vetted(load)
        if link == "http" and not methods.method_of(load).is_served:
            raise UnsupportedError(f"{load.tag()} has no HTTP route: it needs a ZMQ link")
        if pause == "keep" and link == "http":
            raise MisuseError(
                "after a 'keep' pause a stock frontend's load waits for the frozen requests "
                "for ever: pause with 'wait' or 'abort'"
            )
        if pause == "keep" and load.flush_cache:
            raise MisuseError("frozen requests pin the cache, so 'keep' needs flush_cache=False")
    return [load.decode(load.encode()) for load in loads]


@final
class Swap:
    """`ranks` is how many the internal link has."""

    def __init__(
        self,
        carrier: Carrier,
        link: LinkName,
        ranks: int,
        waiting: Waiting,
        pause: PauseMode,
        timeout: float | None,
    ) -> None:
        self._link, self._ranks = link, ranks
        self._carrier, self._waiting, self._timeout = carrier, waiting, timeout
        self._pause = control.PauseSchedulerReqInput(mode=pause)
        self._engines: Sequence[Engine] | None = None

    async def run(
        self, loads: Sequence[WeightLoad], broadcast: Callable[[Any], object] | None
    ) -> CallResult[Any]:
        paused = await self._ask(self._pause)
        if isinstance(paused, CallError) or not paused.success:
            answers = self._answers(paused)
            fleet = [each.status("old", is_paused=each.verdict == "yes") for each in answers]
            raise _error("pause", paused, fleet)
        self._engines, changes = paused.engines, self._carrier.changes[-1:]
        for done, load in enumerate(loads):
            result = await self._load(load, broadcast, done, len(loads))
        versions = [version for load in loads if (version := version_of(load)) is not None]
        await self._verify(versions[-1] if versions else None, changes[0].number if changes else 0)
        await self._resume()
        return result

    async def _load(
        self, load: WeightLoad, broadcast: Callable[[Any], object] | None, done: int, count: int
    ) -> CallResult[Any]:
        weights: dict[Verdict, Weights] = {
            "yes": "new" if done + 1 == count else "partial",
            "no": "partial" if done else "refused",
            "unsupported": "partial" if done else "old",
            "unsent": "partial" if done else "old",
            "silent": "unknown",
        }
        pending, failure = self._start(load, self._engines), None
        if broadcast is not None and not isinstance(pending, CallError):
            failure = await self._broadcast(broadcast, load, pending)
        ending = await self._finish(pending)
        if failure is None and isinstance(ending, CallResult) and ending.success:
            return ending
        fleet = [
            each.status(weights[each.verdict], is_paused=True) for each in self._answers(ending)
        ]
        if failure is None:
            raise _error("load", ending, fleet)
        raise _error("broadcast", ending, fleet, f"it raised {failure!r}") from failure

    async def _broadcast(
        self, broadcast: Callable[[Any], object], load: WeightLoad, pending: ExecutionHandle[Any]
    ) -> Exception | None:
        try:
            await self._waiting.run(broadcast, load)
        except Exception as failure:
            # The engines may wait for the rest of the broadcast for half an hour. We do not.
            deadline = monotonic() + _GRACE_SECONDS
            while not pending.done() and monotonic() < deadline:
                await self._waiting.sleep(0.01)
            pending.cancel()
            return failure
        except BaseException:
            pending.cancel()
            raise
        return None

    async def _verify(self, version: str | None, last_change: int) -> None:
        """Make sure that the same engines are still there, and that none names another version."""
        ending = await self._finish(self._start_query())
        came_or_went = {each.engine for each in self._carrier.changes if each.number > last_change}
        fleet = []
        for answer in self._answers(ending):
            engine, held = answer.engine, self._version_in(answer.reply)
            if engine in came_or_went or engine not in (self._engines or ()):
                status = EngineStatus(engine, "unknown", False, "it came or went during the swap")
            elif answer.verdict in ("silent", "unsent"):
                status = answer.status("unknown", is_paused=True)
            elif version is not None and held is not None and held != version:
                status = EngineStatus(engine, "unknown", True, f"its version is {held}")
            else:
                status = EngineStatus(engine, "new", True)
            fleet.append(status)
        # A gateway may have dropped a worker from its list, or be down itself.
        unheard = Counter(self._engines) - Counter(each.engine for each in fleet)
        fleet += [EngineStatus(each, "unknown", False, "it is gone") for each in unheard]
        if any(each.weights != "new" for each in fleet):
            wanted = "the new weights" if version is None else f"version {quoted(version)}"
            raise _error("verify", ending, fleet, f"not every engine is known to hold {wanted}")

    async def _resume(self) -> None:
        resumed = await self._ask(control.ResumeSchedulerReqInput())
        if isinstance(resumed, CallResult) and resumed.success:
            return
        faults = {each.engine: each.message for each in self._answers(resumed) if each.message}
        # On the gateway link, a call that names a dead engine is sent to nobody.
        living = [each for each in self._engines or () if each in self._carrier.registrations]
        again = await self._finish(self._start(self._pause, living or self._engines))
        fleet = [
            EngineStatus(each.engine, "new", each.verdict == "yes", faults.get(each.engine, ""))
            for each in self._answers(again)
        ]
        if living and isinstance(again, CallResult):
            gone = [each for each in self._engines or () if each not in living]
            fleet += [EngineStatus(each, "unknown", False, "it is gone") for each in gone]
        raise _error("resume", resumed, fleet)

    async def _ask(self, request: ControlRequest[Any]) -> Ending:
        return await self._finish(self._start(request, self._engines))

    def _start(
        self, request: ControlRequest[Any], engines: Sequence[Engine] | None
    ) -> ExecutionHandle[Any] | CallError:
        carrier, timeout = self._carrier, self._timeout
        try:
            if self._link == "internal":
                return ExecutionHandle(carrier, carrier.start_request(request, timeout, None))
            # Only the reply to a call by name says which engine it is from.
            name, body = methods.method_of(request).name, methods.body_of(request)
            call = carrier.start_call(name, [body] if body else [], timeout, engines)
        except CallError as error:
            return error
        return ExecutionHandle(carrier, call)

    def _start_query(self) -> ExecutionHandle[Any] | CallError:
        if self._link != "http":
            return self._start(control.GetInternalStateReq(), self._engines)
        # It goes to all, so that it also finds a worker that has joined a gateway meanwhile.
        call = self._carrier.start_call("get_weight_version", [], self._timeout, None)
        return ExecutionHandle(self._carrier, call)

    def _version_in(self, reply: object) -> str | None:
        """Return the version in an answer to the query, or None: a real scheduler has none."""
        state: Any = getattr(reply, "internal_state", None)
        if isinstance(reply, ControlReplySlim) and reply.success:
            if self._link == "http":
                return reply.message
            state = json.loads(reply.message or "")["internal_state"]
        version = state.get("weight_version") if isinstance(state, dict) else None
        return None if version is None else str(version)

    async def _finish(self, pending: ExecutionHandle[Any] | CallError) -> Ending:
        try:
            return (
                pending if isinstance(pending, CallError) else await self._waiting.result(pending)
            )
        except CallError as error:
            return error

    def _answers(self, ending: Ending) -> list[_Answer]:
        """Return one for each engine, whether it has answered or not."""
        answers = []
        for engine, reply in zip(ending.engines, ending.replies, strict=True):
            success, message = cast(ControlOutput, reply).outcome()
            verdict: Verdict = "yes" if success else "no"
            answers.append(_Answer(engine, verdict, "" if success else message, reply))
        if isinstance(ending, CallResult):
            return answers
        if ending.failures:
            return answers + [_unanswered(*each) for each in ending.failures.items()]
        present = self._carrier.registrations
        expected = self._engines or ([None] * self._ranks if self._link == "internal" else present)
        for engine in (Counter(expected) - Counter(ending.engines)).elements():
            answer = _unanswered(engine, ending)._replace(message="")
            answers.append(answer._replace(is_gone=answer.is_gone and engine not in present))
        return answers


def _unanswered(engine: Engine, error: CallError) -> _Answer:
    verdict: Verdict = "silent" if error.was_sent else "unsent"
    if isinstance(error, UnsupportedError):
        verdict = "unsupported"
    return _Answer(engine, verdict, str(error), is_gone=isinstance(error, EngineDeadError))


def _error(step: Step, ending: Ending, fleet: list[EngineStatus], reason: str = "") -> SwapError:
    is_error = isinstance(ending, CallError)
    error = swap_error(step, reason or (str(ending) if is_error else "it was refused"), fleet)
    error.replies, error.engines, error.was_sent = ending.replies, ending.engines, True
    if isinstance(ending, CallError):
        error.failures, error.__cause__ = dict(ending.failures), ending
        error.was_sent = ending.was_sent or step != "pause"
    return error
