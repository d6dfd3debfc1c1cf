"""One safe weight swap, on every link: pause, load, verify, resume.

Each step must succeed on every engine before the next one starts, so a failure leaves the fleet
paused. The steps after the pause go to exactly the engines that answered it. A resume that only
some carry out is undone by another pause.

A yes is worth something only while the process that said it is still there, since a replacement
starts with its boot weights and is not paused. So the swap *checks* the fleet between loads, before
the resume and after it, and once more before it reports a failure.

- On the ZMQ links a replacement shows as a new connection, and so as a new incarnation.
- Over HTTP it shows only as a version that falls back. That takes a worker which reports its
  version, and a version that our own loads gave it: any other may be the one that it boots with.

An engine that fails a check is *lost*: its weights are unknown for the rest of the swap. Where a
check cannot tell, the engine is *in doubt*: the swap goes on, and its result says `unverified`.
"""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, cast, final

from ts_wire.client.handles import ExecutionHandle
from ts_wire.client.procedures import Waiting
from ts_wire.client.session.pending import Pending
from ts_wire.client.session.results import NO_VERSION, VERSION_METHOD, CallResult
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
_GONE, _REPLACED = "it is gone", "it came or went during the swap"
_ANSWERED_TWICE = "it was replaced during the swap, or also answered a former frontend's load"
_NOT_OURS = "a restart would not have shown, since a load names no weight_version"
_LATE_LOAD = "an earlier load got no answer, and may land at any time; if it cannot, call reset()"


@final
class Swap:
    """One attempt. `size` is how many engines a ZMQ link has.

    Attributes:
        version: The last one that these loads, or those of the swap before, have named.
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
        self.version: str | None = None
        self.is_over = False
        self._carrier, self._link, self._size = carrier, link, size
        self._http = cast("HttpCarrier", carrier) if link == "http" else None
        self._waiting, self._timeout, self._pause = waiting, timeout, Pause(mode=pause)
        # Those that answered the pause, and which processes they were.
        self._engines: Sequence[Engine] = ()
        self._incarnations: Mapping[Engine, object] = {}
        # The version that each should report. It is missing where that is not known.
        self._expected: dict[Engine, str] = {}
        self._last_load_has_version = False
        self._versionless: set[Engine] = set()
        self._lost: dict[Engine, str] = {}
        self._doubts: dict[Engine, str] = {}

    @property
    def is_under_way(self) -> bool:
        return not self.is_over or self._waiting.is_busy

    async def run(self, loads: Loads, send: Send | None) -> CallResult[Any]:
        load = await loads.take()
        assert load is not None
        await self._pause_all()
        if self._http is not None and version_of(load) is None:
            await self._note_versions()
        while load is not None:
            result = await self._load(load, send, loads)
            # A load may hold its tensors, so it is dropped before the next one is made.
            del load
            load = await self._next(loads, result)
            if load is None or self._http is not None or self._find_replaced():
                await self._verify("new" if load is None else "partial")
        await self._resume()
        result.unverified = self._why_unverified()
        if result.unverified:
            said = [result.message, f"not verified: {result.unverified}"]
            result.message = " | ".join(filter(None, said))
        return result

    # The steps.

    async def _pause_all(self) -> None:
        call = self._start(self._pause, None)
        ending = await self._finish(call)
        self._incarnations = call.incarnations or self._carrier.incarnations
        answers = self._answers(ending, self._everyone())
        self._engines = [each.engine for each in answers]
        twins = self._http.twins_among(self._engines) if self._http and _is_success(ending) else []
        if twins or not _is_success(ending):
            self._note_deaths(answers)
            fleet = [each.status("old", is_paused=each.verdict == "yes") for each in answers]
            reason = f"the gateway lists {named(twins)} twice, so a load may reach it twice"
            raise await self._failure("pause", ending, fleet, reason if twins else "")
        self._note_late_loads()

    async def _load(self, load: WeightLoad, send: Send | None, loads: Loads) -> CallResult[Any]:
        call = self._start(load, self._engines)
        failure = None if send is None else await self._send_tensors(send, load, call)
        ending = await self._finish(call)
        answers = self._answers(ending, self._engines)
        self._note_deaths(answers)
        version = version_of(load)
        self._last_load_has_version = version is not None
        if version is not None:
            self.version = version
            for each in answers:
                if each.verdict == "yes":
                    self._expected[each.engine] = version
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
        if has_more is None:
            why = "it took every load so far, and the generator was not asked if more follow"
            fleet = [
                replace(status, message=why) if answer.verdict == "yes" else status
                for status, answer in zip(fleet, answers, strict=True)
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
        if self._lost:
            reason = "not every engine is known to hold what was loaded"
            raise await self._failure("verify", ending, fleet, reason)

    async def _resume(self) -> None:
        ending = await self._finish(self._start(Resume(), self._engines))
        answers = self._answers(ending, self._engines)
        self._note_deaths(answers)
        fleet = [each.status("new", is_paused=False) for each in answers]
        reason = ""
        if _is_success(ending):
            if self._http is not None:
                ending, fleet = await self._check("new")
            if not (self._find_replaced() or self._lost):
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
        self._find_replaced()
        unsure = [] if step == "pause" else self._may_have_restarted(ending, fleet)
        paused = await self._pause_again(unsure)
        replaced = self._find_replaced()
        late = self._http.unanswered() if self._http else []
        resuming = {name for name, operation in late if operation is Resume}
        true_fleet = []
        for each in fleet:
            engine, weights, message = each.engine, each.weights, each.message
            doubt = self._doubts.get(engine) if weights in ("new", "partial", "refused") else None
            if (why := self._lost.get(engine, doubt)) is not None:
                weights, message = "unknown", why
            is_paused = each.is_paused and engine not in replaced
            if engine in unsure:
                is_paused = engine in paused
            is_paused &= engine not in resuming
            true_fleet.append(EngineStatus(engine, weights, is_paused, message))
        reason = reason or (str(ending) if isinstance(ending, CallError) else "it was refused")
        return swap_error(step, reason, true_fleet, ending)

    # The checks.

    async def _check(self, weights: Weights) -> tuple[Ending, list[EngineStatus]]:
        """Ask every engine for its version. Over HTTP this also finds a worker that has joined."""
        ending = await self._ask_versions(None, self._timeout)
        answers = self._answers(ending, self._engines)
        self._find_replaced()
        fleet = []
        for answer in answers:
            engine = answer.engine
            if engine not in self._engines:
                self._lost[engine] = _REPLACED
            elif answer.verdict in ("silent", "unsent"):
                self._lost.setdefault(engine, answer.message or "it did not tell its version")
            else:
                self._compare(answer)
            is_paused = engine in self._engines and not answer.is_gone
            fleet.append(EngineStatus(engine, weights, is_paused))
            if self._http is not None and not self._is_confirmed(engine):
                why = NO_VERSION if engine in self._versionless else _NOT_OURS
                self._doubts.setdefault(engine, why)
        # A gateway may have dropped a worker from its list.
        for engine in Counter(self._engines) - Counter(each.engine for each in fleet):
            self._lost[engine] = _GONE
            fleet.append(EngineStatus(engine, "unknown", False))
        self._note_late_loads()
        return ending, fleet

    async def _check_last(self, ending: Ending, fleet: list[EngineStatus]) -> None:
        limit = min(_LAST_CHECK_SECONDS, self._timeout or _LAST_CHECK_SECONDS)
        loaded = [each.engine for each in fleet if each.weights in ("new", "partial")]
        if self._http is not None and loaded:
            for answer in self._answers(await self._ask_versions(loaded, limit), loaded):
                if answer.verdict in ("yes", "unsupported"):
                    self._compare(answer)
                elif answer.is_gone:
                    self._lost.setdefault(answer.engine, _GONE)
        elif self._link == "internal" and isinstance(ending, CallResult):
            # A reply that we counted may have been a former frontend's. Then ours comes as a
            # surplus, within two of the scheduler's rounds.
            for _ in range(2):
                await self._ask_versions(None, limit)

    async def _note_versions(self) -> None:
        """A first load that names no version leaves each worker's as it is."""
        for each in self._answers(await self._ask_versions(self._engines, self._timeout), ()):
            if each.verdict == "yes":
                self._expected[each.engine] = each.message

    def _compare(self, answer: Answer) -> None:
        engine, expected = answer.engine, self._expected.get(answer.engine)
        if answer.verdict == "yes" and expected not in (None, answer.message):
            self._lost.setdefault(engine, f"its version is {answer.message or None}")
        elif answer.verdict == "no" and self._last_load_has_version:
            # The session forgets an engine's version only when somebody sends it another load.
            self._lost.setdefault(engine, "it got another load during the swap")
        elif answer.verdict == "unsupported":
            self._versionless.add(engine)

    def _is_confirmed(self, engine: Engine) -> bool:
        """Return whether a worker reports a version that it cannot have booted with."""
        is_ours = self.version is not None and self._expected.get(engine) == self.version
        return is_ours and engine not in self._versionless and engine not in self._lost

    def _find_replaced(self) -> set[Engine]:
        """Return the engines whose process is not the one that answered the pause, as lost."""
        now, replaced = self._carrier.incarnations, set[Engine]()
        for engine in self._engines:
            if engine in now and now[engine] != self._incarnations.get(engine):
                self._lost[engine] = _ANSWERED_TWICE if engine is None else _REPLACED
            elif engine not in now and self._http is None:
                self._lost[engine] = _GONE
            else:
                continue
            replaced.add(engine)
        return replaced

    def _note_deaths(self, answers: Iterable[Answer]) -> None:
        for each in answers:
            if each.is_gone and (each.verdict == "silent" or self._expected.get(each.engine)):
                self._lost[each.engine] = each.message

    def _note_late_loads(self) -> None:
        for name, operation in self._http.unanswered() if self._http else ():
            if issubclass(operation, WeightLoad) and name in self._engines:
                self._doubts[name] = _LATE_LOAD

    def _may_have_restarted(self, ending: Ending, fleet: list[EngineStatus]) -> list[Engine]:
        """Return the engines that answer, but may not be paused although they once said so."""
        if self._http is None:
            return list(self._find_replaced())
        failures = ending.failures if isinstance(ending, CallError) else {}
        mute = {name for name, error in failures.items() if error.was_sent}
        return [
            each.engine
            for each in fleet
            if each.is_paused and each.engine not in mute and not self._is_confirmed(each.engine)
        ]

    def _why_unverified(self) -> str:
        by_reason: dict[str, list[Engine]] = {}
        for engine, reason in self._doubts.items():
            by_reason.setdefault(reason, []).append(engine)
        return "; ".join(f"{named(engines)}: {reason}" for reason, engines in by_reason.items())

    # The calls.

    def _everyone(self) -> list[Engine]:
        """Return whom a pause needs. Over HTTP the call itself finds that out."""
        if self._link != "gateway":
            return [None] * self._size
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
        answers = self._answers(await self._finish(self._start(self._pause, present)), present)
        self._note_deaths(answers)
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
        ranks = [0] if self._size == 1 else expected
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
