"""One rank of a server: it obeys the rulebook, and calls the model. It has no sockets or clock.

The rulebook's `EngineState` says whether requests are admitted and stepped. This keeps the
requests themselves, running or held, and the one operation that waits for them to drain. Every
entry point ends in `settle`, which does whatever the new state calls for.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, TypeAlias

from ts_wire.errors import WireError
from ts_wire.messages import control, conventions
from ts_wire.messages.control_families import ControlOutput
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.outputs import ABORTED_BY_PAUSE
from ts_wire.protocol.methods import method_named
from ts_wire.rules import states
from ts_wire.rules.states import Mode, Pause, Release, Resume, Revision, Wake
from ts_wire.server.generation import Generation, Model, objection_to_job
from ts_wire.server.responder import Operation, aborted_row
from ts_wire.text import quoted

StateQuery: TypeAlias = control.GetInternalStateReq

PAGE_TOKENS = 16
# The scheduler answers these by itself.
OWN_OPERATIONS = (Pause, Resume, control.IsSchedulerPausedReqInput, control.IsSleepingReqInput)
_ABORTS_KEPT = 100_000


class Scheduler:
    """Takes one frontend's requests, and gives the model's errors to `report`.

    `emit` sends rows. It takes the arguments of `EngineEndpoint.send_rows`.

    Attributes:
        running: The admitted requests, by id. A step gets the first `max_running` of them.
        held: Those that came while the engine was not open.
        siblings: The ranks that share a cache with this one, itself included.
    """

    def __init__(
        self,
        model: Model,
        revision: Revision,
        is_gateway: bool,
        emit: Callable[..., None],
        report: Callable[[WireError], None],
    ) -> None:
        self.state = states.EngineState()
        self.running: dict[str, Generation] = {}
        self.held: dict[str, Generation] = {}
        self.siblings: Sequence[Scheduler] = [self]
        self._model, self._is_gateway = model, is_gateway
        # What a server supports follows from its handlers.
        self._revision = replace(revision, supports=lambda _: True)
        self._emit, self._report = emit, report
        # The pause or release that drains, and the mode to go back to if its handler fails.
        self._drain: tuple[Operation[Any], Mode] | None = None
        # Flushes that wait for the cache to be free, each after its deadline.
        self._flushes: list[tuple[float, Operation[Any]]] = []
        # Only release 0.1.1 keeps these three: see `Revision`.
        self._early_aborts: dict[str, float] = {}
        self._aborted_while_held: dict[str, Generation] = {}
        self._aborted_while_frozen: set[str] = set()

    @property
    def has_work(self) -> bool:
        return bool(self.running) and self.state.mode is not Mode.FROZEN

    @property
    def deadline(self) -> float | None:
        """When the next waiting flush runs out of time. Call `settle` then."""
        return min((deadline for deadline, _ in self._flushes), default=None)

    def summary(self) -> dict[str, Any]:
        return {
            "running": list(self.running),
            "held": list(self.held),
            "is_paused": self.state.mode is not Mode.OPEN,
            "is_profiling": self.state.is_profiling,
            "released": sorted(self.state.released),
            "weight_version": self.state.weight_version,
            "groups": sorted(self.state.groups),
        }

    def add(self, request: TokenizedGenerateReqInput, now: float) -> None:
        rid = str(request.rid)
        request = replace(request, sampling_params=replace(request.sampling_params))
        objection = objection_to_job(request, self._model, self._revision, self._is_gateway)
        twin = self.running.get(rid) or self.held.get(rid)
        if twin is not None:
            # Rows name a request only by its id, so neither of the two can go on.
            twin.fail(f"the id {quoted(rid)} was sent again while it ran")
            self._send([twin])
        elif objection is not None:
            self._emit([aborted_row(rid, objection)], **self._load())
        else:
            self.held[rid] = Generation(request, self._model, self._revision)
            if self._early_aborts.pop(rid, now) > now:
                self.abort([rid], now)
        self.settle(now)

    def abort(self, rids: Iterable[str], now: float) -> None:
        """Drop these requests. The frontend asked for that, so it gets no row about them."""
        lingers = not self._revision.ends_held_at_once
        for rid in rids:
            if rid in self.held and lingers:
                self._aborted_while_held[rid] = self.held.pop(rid)
            elif rid in self.running and lingers and self.state.mode is Mode.FROZEN:
                self._aborted_while_frozen.add(rid)
            elif rid in self._aborted_while_held:
                continue
            elif not self._forget(rid) and self._revision.early_abort_seconds:
                self._early_aborts[rid] = now + self._revision.early_abort_seconds
                if len(self._early_aborts) > _ABORTS_KEPT:
                    del self._early_aborts[next(iter(self._early_aborts))]
        self.settle(now)

    def drop_all(self, now: float) -> None:
        """Forget all that a frontend which has left had sent, so that the next meets none of it."""
        for rid in [*self.running, *self.held]:
            self._forget(rid)
        self._aborted_while_held, self._early_aborts = {}, {}
        self.settle(now)

    def step(self, now: float) -> None:
        """Let the model step the running requests, and send what it gave them."""
        if self.has_work:
            batch = self._batch()
            self._step_model([each for each in batch if each._ending is None])
            self._send(batch)
        self.settle(now)

    def operate(self, call: Operation[Any], now: float) -> None:
        """Carry a control operation out and answer it, now or once drained."""
        if (objection := self._objection_to(call)) is not None:
            call.refuse(objection)
        elif (answer := states.answer_to_query(self.state, call.request)) is not None:
            call.reply(answer)
        elif isinstance(call.request, StateQuery) and StateQuery not in self._model.handlers:
            call.reply(control.GetInternalStateReqOutput(internal_state=self.summary()))
        elif call.method is not None and method_named(call.method).takes_timeout:
            self._flushes.append((now + max(call._timeout, states.SHORTEST_FLUSH_SECONDS), call))
        else:
            self._decide(call)
        self.settle(now)

    def _objection_to(self, call: Operation[Any]) -> str | None:
        request, handlers = call.request, self._model.handlers
        if call.method is not None and not method_named(call.method).is_served:
            return f"{quoted(call.method)} is not served by name: send {request.tag()}"
        if isinstance(request, Release):
            is_supported = Release in handlers and Wake in handlers
        else:
            needs_none = isinstance(request, (*OWN_OPERATIONS, Wake, StateQuery))
            is_supported = needs_none or type(request) in handlers
        return None if is_supported else f"this engine does not support {request.tag()}"

    def _decide(self, call: Operation[Any]) -> None:
        request, pinned = call.request, self._is_cache_pinned()
        decision = states.decide(self._revision, self.state, request, is_cache_pinned=pinned)
        if decision.refusal is not None:
            call.refuse(decision.refusal)
        elif decision.state.drain is request:
            self._drain, self.state = (call, self.state.mode), decision.state
            if decision.aborts:
                self._abort_for_pause()
        else:
            if decision.cancels and self._drain is not None:
                (cancelled, _), self._drain = self._drain, None
                cancelled.refuse(states.RESUMED_TOO_SOON)
            if self._carry_out(call):
                self.state = decision.state

    def _carry_out(self, call: Operation[Any]) -> bool:
        """Run the author's handlers, answer, and return whether that was a success."""
        request, handlers = call.request, self._model.handlers
        handler = handlers.get(type(request))
        if isinstance(request, (Release, Wake)):
            request = replace(request, tags=sorted(states.regions_of(request, self.state)))
            handler = handler if request.tags else None
        flush = handlers.get(control.FlushCacheReqInput)
        try:
            if flush and isinstance(request, states.WeightLoad) and request.flush_cache:
                flushed = flush(control.FlushCacheReqInput())
                if isinstance(flushed, ControlOutput) and not flushed.outcome().success:
                    call.refuse("the cache could not be flushed")
                    return False
            reply = None if handler is None else handler(request)
            if reply is None or isinstance(reply, str):
                reply = conventions.success_of(request.reply_type(), reply or "")
            if not isinstance(reply, ControlOutput):
                raise TypeError(f"expected None, a message or a reply, but got {quoted(reply)}")
            call.reply(reply)
        except Exception as error:
            call.refuse(self._blame(f"the handler of {request.tag()}", error))
            return False
        return bool(reply.outcome().success)

    def _abort_for_pause(self) -> None:
        self.held, self._aborted_while_held = self._aborted_while_held | self.held, {}
        everyone = [*self.running.values(), *self.held.values()]
        for generation in everyone:
            generation.fail(ABORTED_BY_PAUSE)
        self._send(everyone if self._revision.ends_held_at_once else list(self.running.values()))

    def settle(self, now: float) -> None:
        """Answer a drain that is over, admit held requests, and try waiting flushes again."""
        while self._aborted_while_frozen and self.state.mode is not Mode.FROZEN:
            self._forget(self._aborted_while_frozen.pop())
        if self._drain is not None and not self.running:
            (call, mode_before), self._drain = self._drain, None
            if self._carry_out(call):
                self.state = states.drained(self._revision, self.state)
            else:
                self.state = replace(self.state, mode=mode_before, drain=None)
        if self.state.mode is Mode.OPEN:
            admitted, self.held, self._aborted_while_held = self.held, {}, {}
            self.running.update(admitted)
            self._send(list(admitted.values()))
        if self._flushes:
            waiting, self._flushes = self._flushes, []
            for deadline, call in waiting:
                if now < deadline and self._is_cache_pinned():
                    self._flushes.append((deadline, call))
                else:
                    self._decide(call)

    def _step_model(self, batch: list[Generation], *, is_retry: bool = False) -> None:
        """If a step raises, each request that got nothing has a step alone, to find the culprit."""
        lengths = [each._length for each in batch]
        try:
            returned = self._model.step(tuple(batch)) if batch else None
            if returned is not None and lengths == [each._length for each in batch]:
                raise TypeError(f"a step calls add(), but this one returned {quoted(returned)}")
        except Exception as error:
            reason = self._blame("the step", error)
            for each, length in zip(batch, lengths, strict=True):
                # The step may have left it ahead of the tokens, or half written.
                each.state = None
                if is_retry:
                    each.fail(reason)
                elif each._ending is None and each._length == length:
                    self._step_model([each], is_retry=True)

    def _blame(self, culprit: str, error: Exception) -> str:
        problem = WireError(f"{culprit} raised {error!r}")
        problem.__cause__ = error
        self._report(problem)
        return str(problem)

    def _send(self, generations: Sequence[Generation]) -> None:
        rows = [row for each in generations if (row := each._take_row()) is not None]
        for row in rows:
            if row.finished_reason:
                self._forget(row.rid)
        if rows:
            self._emit(rows, **self._load())

    def _forget(self, rid: str) -> bool:
        self._aborted_while_frozen.discard(rid)
        generation = self.running.pop(rid, None) or self.held.pop(rid, None)
        if generation is not None:
            generation.state = None
        return generation is not None

    def _batch(self) -> list[Generation]:
        return list(islice(self.running.values(), self._model.max_running))

    def _is_cache_pinned(self) -> bool:
        batches = (rank._batch() for rank in self.siblings)
        return any(each._length >= PAGE_TOKENS for batch in batches for each in batch)

    def _load(self) -> dict[str, int]:
        batch = self._batch()
        return {
            "num_running": len(batch),
            "num_waiting": len(self.running) - len(batch) + len(self.held),
            "kv_active_pages": sum(_pages(each._length) for each in batch),
            "kv_total_pages": total_pages(self._model),
        }


def total_pages(model: Model) -> int:
    return model.max_running * _pages(model.max_model_len)


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
