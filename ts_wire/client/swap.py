"""One safe weight swap, on every link: pause, load, verify, resume.

Each step must succeed on every engine before the next one starts, so a failure leaves the fleet
paused. The steps after the pause go to exactly the engines that answered it. A resume that only
some carry out is undone by another pause.

An engine may be replaced at any moment. So the swap also checks the fleet between loads, after the
resume, and before it reports a failure. `swap_evidence` says what such a check can show.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, cast, final

from ts_wire.client.handles import ExecutionHandle
from ts_wire.client.procedures import Waiting
from ts_wire.client.session.pending import Pending
from ts_wire.client.session.results import VERSION_METHOD, CallResult
from ts_wire.client.swap_evidence import Evidence
from ts_wire.client.swap_loads import LinkName, Loads, PauseMode
from ts_wire.client.swap_report import (
    Answer,
    Ending,
    Engine,
    EngineStatus,
    Step,
    SwapError,
    Verdict,
    Weights,
    answers_in,
    named,
    swap_error,
)
from ts_wire.client.zmq.carrier import Carrier
from ts_wire.messages.control_families import ControlRequest
from ts_wire.protocol import methods
from ts_wire.protocol.errors import CallError
from ts_wire.rules.states import Pause, Resume, WeightLoad, version_of

if TYPE_CHECKING:
    from ts_wire.client.http.carrier import HttpCarrier

# Sends a load's tensors while its call is pending. It may return early if that call has failed.
Send: TypeAlias = Callable[[Any, ExecutionHandle[Any]], Awaitable[None]]

_POLL_SECONDS = 0.01
# How many polls the engines have to say why a load or its broadcast failed.
_GRACE_POLLS = 100
# The most that the report of a failure waits for each check.
_LAST_CHECK_SECONDS = 5.0
_MAY_BE_ALL = "it took every load so far, and the generator was not asked if more follow"


@final
class Swap:
    """One attempt. `size` is how many engines a ZMQ link has.

    Attributes:
        is_over: Whoever runs the swap sets this when `run` has ended in any way.
    """

    def __init__(
        self,
        carrier: Carrier,
        link: LinkName,
        size: int,
        waiting: Waiting,
        pause: PauseMode,
        timeout: float | None,
    ) -> None:
        self.is_over = False
        self._carrier, self._link, self._size = carrier, link, size
        self._http = cast("HttpCarrier", carrier) if link == "http" else None
        self._waiting, self._timeout, self._pause = waiting, timeout, Pause(mode=pause)
        self.evidence = Evidence(carrier, self._http)

    @property
    def is_under_way(self) -> bool:
        return not self.is_over or self._waiting.is_busy

    @property
    def _engines(self) -> Sequence[Engine]:
        return self.evidence.engines

    async def run(self, loads: Loads, send: Send | None) -> CallResult[Any]:
        load = await loads.take()
        assert load is not None
        await self._pause_all()
        if self._http is not None and version_of(load) is None:
            # Such a load leaves each worker's version as it is.
            versions = await self._ask_versions(self._engines, self._timeout)
            self.evidence.note_first_versions(self._answers(versions, ()))
        while load is not None:
            result = await self._load(load, send, loads)
            # A load may hold its tensors, so it is dropped before the next one is made.
            del load
            load = await self._next(loads, result)
            if load is None or self._http is not None or self.evidence.find_replaced():
                await self._verify("new" if load is None else "partial")
        await self._resume()
        result.unverified = self.evidence.why_unverified()
        if result.unverified:
            said = [result.message, f"not verified: {result.unverified}"]
            result.message = " | ".join(filter(None, said))
        return result

    # The steps.

    async def _pause_all(self) -> None:
        self.evidence.note_late_resumes()
        call = self._start(self._pause, None)
        ending = await self._finish(call)
        answers = self._answers(ending, self._everyone())
        self.evidence.note_pause(answers, call.incarnations)
        twins = self._http.twins_among(self._engines) if self._http and _is_success(ending) else []
        if twins or not _is_success(ending):
            fleet = [each.status("old", is_paused=each.verdict == "yes") for each in answers]
            reason = f"the gateway lists {named(twins)} twice, so a load may reach it twice"
            raise await self._failure("pause", ending, fleet, reason if twins else "")

    async def _load(self, load: WeightLoad, send: Send | None, loads: Loads) -> CallResult[Any]:
        call = self._start(load, self._engines)
        failure = None if send is None else await self._send_tensors(send, load, call)
        ending = await self._finish(call)
        answers = self._answers(ending, self._engines)
        self.evidence.note_load(answers, version_of(load))
        if failure is None and isinstance(ending, CallResult) and ending.success:
            return ending
        is_first, has_more = loads.taken == 1, loads.has_more
        weights: dict[Verdict, Weights] = {
            "yes": "unknown" if has_more is None else "partial" if has_more else "new",
            "no": "refused" if is_first else "partial",
            "unsupported": "old" if is_first else "partial",
            "unsent": "old" if is_first else "partial",
            "silent": "unknown",
        }
        fleet = [each.status(weights[each.verdict], is_paused=True) for each in answers]
        fleet = [
            replace(status, message=_MAY_BE_ALL)
            if each.verdict == "yes" and has_more is None
            else status
            for status, each in zip(fleet, answers, strict=True)
        ]
        if failure is None:
            refusals = any(each.verdict == "no" for each in answers)
            raise await self._failure("load", ending, fleet, "it was refused" if refusals else "")
        raise await self._failure("broadcast", ending, fleet, f"it raised {failure!r}") from failure

    async def _send_tensors(self, send: Send, load: WeightLoad, call: Pending) -> Exception | None:
        """Return what `send` raised. It is not begun for a load that never leaves."""
        handle, failure = ExecutionHandle[Any](self._carrier, call), None
        try:
            while self._http is None and not (call.sent_to or call.is_done):
                await self._waiting.sleep(_POLL_SECONDS)
            if call.error is None or call.sent_to:
                try:
                    await send(load, handle)
                except Exception as error:
                    failure = error
            if failure is not None or call.has_failed():
                # The others may wait for the rest of the broadcast for half an hour. We do not.
                for _ in range(_GRACE_POLLS):
                    if not call.is_done:
                        await self._waiting.sleep(_POLL_SECONDS)
                handle.cancel()
        except BaseException:
            handle.cancel()
            raise
        return failure

    async def _next(self, loads: Loads, last: CallResult[Any]) -> WeightLoad | None:
        try:
            return await loads.take()
        except Exception as error:
            fleet = [EngineStatus(each, "partial", True) for each in self._engines]
            reason = f"taking the next load raised {error!r}"
            raise await self._failure("load", last, fleet, reason) from error

    async def _verify(self, weights: Weights) -> None:
        ending, fleet = await self._check(weights)
        if self.evidence.lost:
            reason = "not every engine is known to hold what was loaded"
            raise await self._failure("verify", ending, fleet, reason)

    async def _resume(self) -> None:
        ending = await self._finish(self._start(Resume(), self._engines))
        answers = self._answers(ending, self._engines)
        self.evidence.note_deaths(answers)
        fleet = [each.status("new", is_paused=False) for each in answers]
        reason = ""
        if _is_success(ending):
            if self._http is not None:
                ending, fleet = await self._check("new")
            if not (self.evidence.find_replaced() or self.evidence.lost):
                return
            reason = "not every engine is known to have kept what was loaded"
        paused = await self._pause_again([each.engine for each in fleet])
        fleet = [replace(each, is_paused=each.engine in paused) for each in fleet]
        raise await self._failure("resume", ending, fleet, reason)

    async def _failure(
        self, step: Step, ending: Ending, fleet: list[EngineStatus], reason: str
    ) -> SwapError:
        """Check once more what `fleet` claims, pause what may have restarted, and say the rest."""
        if step in ("load", "broadcast", "resume"):
            await self._check_last(ending, fleet)
        unsure = [] if step == "pause" else self._may_have_restarted(ending, fleet)
        paused = await self._pause_again(unsure)
        fleet = self.evidence.corrected(fleet, {each: each in paused for each in unsure})
        reason = reason or (str(ending) if isinstance(ending, CallError) else "it was refused")
        return swap_error(step, reason, fleet, ending)

    # The checks.

    async def _check(self, weights: Weights) -> tuple[Ending, list[EngineStatus]]:
        """Ask every engine for its version. Over HTTP this also finds a worker that has joined."""
        ending = await self._ask_versions(None, self._timeout)
        return ending, self.evidence.note_check(self._answers(ending, self._engines), weights)

    async def _check_last(self, ending: Ending, fleet: list[EngineStatus]) -> None:
        limit = min(_LAST_CHECK_SECONDS, self._timeout or _LAST_CHECK_SECONDS)
        loaded = [each.engine for each in fleet if each.weights in ("new", "partial")]
        if self._http is not None and loaded:
            self.evidence.note_versions(self._answers(await self._ask_versions(loaded, limit), ()))
        elif self._link == "internal" and isinstance(ending, CallResult):
            # A reply that we counted may have been a former frontend's. Then ours comes as a
            # surplus, within two of the scheduler's rounds.
            for _ in range(2):
                if isinstance(await self._ask_versions(None, limit), CallError):
                    self.evidence.lost[None] = "it did not answer a check after the failure"
                    break

    def _may_have_restarted(self, ending: Ending, fleet: list[EngineStatus]) -> list[Engine]:
        """Return the engines that answer, but may not be paused although they once said so."""
        if self._http is None:
            return list(self.evidence.find_replaced())
        failures = ending.failures if isinstance(ending, CallError) else {}
        mute = {name for name, error in failures.items() if error.was_sent}
        answering = [each.engine for each in fleet if each.is_paused and each.engine not in mute]
        return [each for each in answering if not self.evidence.is_confirmed(each)]

    # The calls.

    def _everyone(self) -> list[Engine]:
        """Return the engines of the gateway link, with those that have died and left a gap."""
        latest = [each.engine for each in reversed(self._carrier.changes)]
        known: list[Engine] = [*self._carrier.registrations, *latest]
        return list(dict.fromkeys(known))[: self._size]

    async def _pause_again(self, engines: Sequence[Engine]) -> set[Engine]:
        """Return those of the engines that are paused for certain."""
        before = self._carrier.incarnations
        # A call that names a dead engine of a ZMQ link is sent to nobody.
        present = [each for each in engines if self._http is not None or each in before]
        if not present:
            return set()
        self.evidence.note_late_resumes()
        answers = self._answers(await self._finish(self._start(self._pause, present)), present)
        self.evidence.note_deaths(answers)
        now = self._carrier.incarnations
        paused = {each for each in present if now.get(each) == before.get(each)}
        return paused - {each.engine for each in answers if each.verdict != "yes"}

    async def _ask_versions(self, engines: Sequence[Engine] | None, limit: float | None) -> Ending:
        try:
            call = self._carrier.start_call(VERSION_METHOD, [], limit, engines)
        except CallError as error:
            return error
        return await self._finish(call)

    def _start(self, request: ControlRequest[Any], engines: Sequence[Engine] | None) -> Pending:
        return start_call(self._carrier, self._link, request, self._timeout, engines)

    async def _finish(self, call: Pending) -> Ending:
        try:
            return await self._waiting.result(ExecutionHandle(self._carrier, call))
        except CallError as error:
            return error

    def _answers(self, ending: Ending, expected: Sequence[Engine]) -> list[Answer]:
        if self._link != "internal":
            return answers_in(ending, expected)
        # A link's only rank has a number in results, but the roster knows no rank by name.
        ranks: list[Engine] = [0] if self._size == 1 else [None] * self._size
        return [each._replace(engine=None) for each in answers_in(ending, ranks)]


def start_call(
    carrier: Carrier,
    link: LinkName,
    request: ControlRequest[Any],
    timeout: float | None,
    engines: Sequence[Engine] | None,
) -> Pending:
    """Send a request. If that fails at once, the call that is returned has ended in the error."""
    try:
        if link == "internal":
            return carrier.start_request(request, timeout, None)
        # Only the reply to a call by name says which engine it is from.
        name, body = methods.method_of(request).name, methods.body_of(request)
        return carrier.start_call(name, [body] if body else [], timeout, engines)
    except CallError as error:
        return Pending(request.tag(), 0.0, [], error=error, is_done=True)


def _is_success(ending: Ending) -> bool:
    return isinstance(ending, CallResult) and ending.success
