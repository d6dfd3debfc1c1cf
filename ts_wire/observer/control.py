"""What calls do to an engine and its requests, and what made them slow or fail."""

from collections.abc import Iterable, Iterator
from typing import get_args

from ts_wire.messages.control_families import SHORT_TIMEOUT
from ts_wire.observer import groups, weights
from ts_wire.observer.call import ObservedCall
from ts_wire.observer.calls import Calls
from ts_wire.observer.debts import Outlook
from ts_wire.observer.engines import Engines, ObservedEngine
from ts_wire.observer.events import CaptureEnd, Event
from ts_wire.observer.findings import Finding, Findings
from ts_wire.observer.likely_state import Cause
from ts_wire.observer.meanings import CallAnswered, CallSent
from ts_wire.observer.records import CallRecord, Record, StateRecord
from ts_wire.observer.reporter import Reporter
from ts_wire.observer.requests import Requests
from ts_wire.observer.state import INERT, Delivery, ObservedState
from ts_wire.observer.timings import LONG_WAIT, hold_text, overlap
from ts_wire.observer.watchdog import Watchdog
from ts_wire.rules import states
from ts_wire.wording import duration_text, requests_text

_OPENERS = states.Resume, states.Wake
_LOADS = frozenset(get_args(states.WeightLoad))


class Control:
    """`Calls` pairs the messages, and `ObservedState` judges them. This joins the two.

    Attributes:
        is_in_doubt: It is not sure which replies are to come, so that none proves a state.
    """

    def __init__(self, reporter: Reporter, engines: Engines, requests: Requests) -> None:
        self.calls, self.is_in_doubt = Calls(reporter, engines), False
        self.watchdog = Watchdog(reporter, engines, requests, self.calls)
        self._reporter, self._engines, self._requests = reporter, engines, requests

    def call(self, event: Event, sent: CallSent, engine: ObservedEngine) -> None:
        engines, ranks = self._engines, 1
        if engine is engines.pool and sent.operation is not None:
            ranks = self._reporter.ranks = engines.so_far()
        # On the gateway link, the capture does not say to which of several engines this went.
        is_unsure = self.is_in_doubt or (engines.is_gateway_link and ranks > 1)
        target = event.message.peer if event.engine is None else event.engine
        delivery = Delivery(
            event.index, event.elapsed, sent.operation, target, engine.state,
            None if is_unsure else ranks,
        )  # fmt: skip
        if engine.requests:
            self.watchdog.check_again(engine)
        call = self.calls.add(event, sent, delivery, engine)
        if sent.operation is not None:
            engine.state.call(delivery)
            if self._requests.running:
                call.awaited = requests_text(self._awaited(call))

    def reply(self, event: Event, reply: CallAnswered, engine: ObservedEngine) -> None:
        found = self.calls.find(event, reply)
        if found is None:
            self.watchdog.sign_of_life(event, engine)
            # A call that we did not see may have changed the engine's state.
            self._requests.epoch += 1
            engine.state.forget()
            return
        call, delivery = found
        if not engine.is_tied and (reply.has_id or len(call.deliveries) == 1):
            engine = self._engines.tie(engine, call.deliveries[delivery])
        # An unnamed reply is a sign of life of the engine that was asked.
        asked = engine if event.engine is not None else call.deliveries[delivery]
        self.watchdog.sign_of_life(event, asked)
        is_last_reply = call.lacking(self._engines.so_far()) <= 1
        if event.engine is not None or not call.is_broadcast or is_last_reply:
            asked.last_answered = delivery.index
        if call.sent.read_reply is not None:
            call.sent.read_reply(reply)
        cause = None if reply.success else self._cause_of_refusal(call, delivery, reply)
        self.calls.pair(event, reply, call, delivery, cause)
        if call.awaited and reply.success:
            cause = self._note_drain(event, call, delivery)
        if call.is_long:
            asked.silence.busy_until = self.watchdog.now
        if type(delivery.operation) in _LOADS:
            self._note_load(event, call, delivery, engine, reply.success)
        elif reply.success and (call.sent.is_translated or asked.weights.unflushed):
            _note_weights(call, reply, asked.weights)
        if type(delivery.operation) in INERT:
            delivery.state.reply(delivery, event.index, reply)
        elif delivery.operation is not None:
            self._change_state(event, delivery, reply)
        if self._reporter.policy.observe is not None:
            record = CallRecord(
                name=call.sent.name,
                frontend=self._reporter.frontend,
                engine=event.engine,
                index=delivery.index,
                reply_index=event.index,
                start=delivery.elapsed,
                end=event.elapsed,
                outcome="ok" if reply.success else "refused",
                message=reply.message,
                cause=str(cause) if cause else None,
            )
            self._reporter.record(record)

    def unanswered(self, ending: CaptureEnd) -> Iterator[Record]:
        count, engines = self.calls.engine_count(ending), self._engines
        for call in [*self.calls.retired_broadcasts(), *self.calls.unsettled()]:
            waits_for = requests_text(self._awaited(call))
            yield from call.unanswered(
                self._reporter.frontend, count, engines, ending.time, waits_for
            )
            if isinstance(call.first.operation, states.WeightLoad):
                for number in call.silent(count, engines):
                    hold = _loading(call.delivery_to(number) or call.first, number)
                    trouble = engines.trouble_after(hold.index, number)
                    hold.end = ending.time if trouble is None else trouble.elapsed
                    hold.last_index = None if trouble is None else trouble.index
                    yield hold

    def conclude(
        self, findings: Findings, count: int, ending: CaptureEnd, outlook: Outlook
    ) -> set[str]:
        """Add what is wrong with `count` engines' replies. Return the requests that this names."""
        self.calls.judge_retired(findings, count, ending)
        explained, is_loading, patience = set(), False, self.watchdog.patience
        stuck = groups.crossed(outlook.calls)
        if stuck and (not ending.is_stopped or any(each in outlook.outages for each in stuck)):
            groups.report(findings, outlook.calls, stuck)
        crossed = {call for engine in stuck for call, _ in outlook.calls[engine]}
        late = {call for engine in outlook.outages for call, _ in outlook.calls.get(engine, ())}
        excused = {call for engine in outlook.excused for call, _ in outlook.calls.get(engine, ())}
        for call in self.calls.unsettled():
            awaited = self._awaited(call)
            age = ending.since(next(reversed(call.deliveries)).elapsed)
            if ending.is_final or call.lacking(count) <= 0 or (age or 0) >= patience:
                call.judge_outcome(findings)
            is_in_time = age is not None and (
                age < patience or call in excused or (call not in late and age < call.seconds)
            )
            is_in_time = is_in_time and not call.is_passed_over(self._engines)
            # While it lasts, a stall is alarm enough for all that it holds up.
            is_covered = call in crossed or (call in late and not ending.is_final)
            waits_for = requests_text(awaited)
            if not is_covered and call.judge_count(
                findings, count, self._engines, ending, waits_for, is_in_time
            ):
                explained.update(awaited)
            if isinstance(call.first.operation, states.WeightLoad):
                is_loading = call.lacking(count) > 0
        if not is_loading:
            self._compare_weights(findings, ending)
        return explained

    def _compare_weights(self, findings: Findings, ending: CaptureEnd) -> None:
        engines = self._engines
        held = {n: each.weights for n, each in engines.present.items() if n is not None}
        loads = [each.load for each in held.values() if each.load is not None]
        claims = {n: each.claim for n, each in held.items() if each.claim is not None}
        if claims and weights.compare_claims(
            findings, claims, self._may_miss(ending, claims.values())
        ):
            return
        # A load whose reply named no engine leaves all in doubt.
        if not loads or (engines.pool.number is None and engines.pool.weights.load):
            return
        latest, may_miss = max(loads, key=lambda load: load.index), self._may_miss(ending, loads)
        weights.compare(findings, held, latest, may_miss)

    def _may_miss(self, ending: CaptureEnd, loads: Iterable[weights.Load]) -> bool:
        """A capture may lack an engine's load, or end while engines take their turns."""
        is_recent = any((ending.since(load.elapsed) or 0) < SHORT_TIMEOUT for load in loads)
        return ending.is_partial or (self._engines.is_cut_short(ending) and is_recent)

    def _cause_of_refusal(
        self, call: ObservedCall, delivery: Delivery, reply: CallAnswered
    ) -> Cause | None:
        """The rulebook's reason adds something if it has a place, or the engine gave none."""
        if delivery.operation is None:
            return None
        state = delivery.state
        pinning = self._requests.admitted(state) if states.flushes(delivery.operation) else []
        cause = state.why_refused(delivery, [each.index for each in pinning])
        if cause is None or not reply.message:
            return cause
        return None if call.sent.is_translated or cause.since is None else cause

    def _note_drain(self, event: Event, call: ObservedCall, delivery: Delivery) -> Cause:
        cause, latency = Cause(f"it waited for {call.awaited}", None), event.latency or 0
        if latency >= LONG_WAIT and not call.lacking(self._engines.so_far()):
            text = f"{call.sent.name} took {duration_text(latency)}: {cause}"
            self._reporter.findings.about(
                delivery, "slow-drain", text, False, None, [event.index], latency
            )
        return cause

    def _note_load(
        self,
        event: Event,
        call: ObservedCall,
        delivery: Delivery,
        engine: ObservedEngine,
        success: bool,
    ) -> None:
        delivery.state.likely.close(_loading(delivery, event.engine), event)
        if not success:
            engine.weights.refused_at = call.first.index
            return
        engine.weights.take(call.first.index, call.first.elapsed, delivery.operation)
        for request in self._requests.on(engine):
            if request.outputs and not request.swap:
                request.swap, request.outputs_at_swap = delivery.index, request.outputs

    def _change_state(self, event: Event, delivery: Delivery, reply: CallAnswered) -> None:
        state = delivery.state
        was_draining, closed_since = delivery is state.drain, state.likely.closed_since
        held: list[ObservedEngine] = []
        if type(delivery.operation) in _OPENERS:
            held = [each for each in self._engines.all() if each.state is state and each.is_held]
            for engine in held:
                self.watchdog.check_again(engine)
        is_last = state.reply(delivery, event.index, reply)
        if is_last and was_draining and delivery.is_alone and all(delivery.answers):
            self._requests.judge_drain(delivery, event.index)
        if not (held or closed_since) or state.likely.phase != "running":
            return
        if closed_since and event.elapsed is not None:
            self._note_pause(event.index, event.elapsed, state, closed_since)
        for engine in held:
            self.watchdog.restart(event, engine)
            for twin in engine.twins:
                twin.state.likely.hear_of_resume(event)

    def _note_pause(self, index: int, now: float, state: ObservedState, since: int) -> None:
        """When an engine runs again, say which requests it has kept waiting, and why."""
        holds = list(state.likely.holds_since(since, now))
        begun = min((hold.start for hold in holds if hold.start is not None), default=now)
        if now - begun < LONG_WAIT:
            return
        waits = {
            rid: max(begun, request.heard_at or 0)
            for rid, request in self._requests.running.items()
            if request.engine.state is state and self._requests.trouble_of(request) is None
        }
        rids = sorted(
            (rid for rid in waits if now - waits[rid] >= LONG_WAIT), key=waits.__getitem__
        )
        if not rids:
            return
        start = waits[rids[0]]
        longest = max(holds, key=lambda hold: overlap(hold, start, now))
        loads = [
            hold.index for hold in holds if hold.state == "loading" and hold.index != longest.index
        ]
        text = (
            f"{requests_text(rids)} stood still for {duration_text(now - start)}: "
            f"{hold_text(longest)} from #{longest.index} to #{longest.last_index}"
        ) + (f", and loaded weights at #{loads[0]}" if loads else "")
        evidence = index, *loads[:1]
        self._reporter.findings.add(
            Finding(
                "stall",
                text,
                False,
                longest.index,
                rids[0],
                evidence,
                longest.start,
                seconds=now - start,
            )
        )

    def _awaited(self, call: ObservedCall) -> list[str]:
        """Return the requests that a pending pause or release waits for."""
        if not call.waits_for_requests or call.lacking(self._engines.so_far()) <= 0:
            return []
        waiting = [each for each in call.deliveries if call.is_broadcast or not each.is_answered]
        return [request.rid for each in waiting for request in self._requests.admitted(each.state)]


def _note_weights(call: ObservedCall, reply: CallAnswered, held: weights.HeldWeights) -> None:
    """Take what a successful call other than a load shows of an engine's weights and cache."""
    sent, first = call.sent, call.first
    if reply.weight_version is not None:
        held.claim = weights.Load(first.index, first.elapsed, reply.weight_version)
    if sent.discards_weights:
        held.discarded_by = first.index
    if (
        sent.clears_cache
        or states.flushes(sent.operation)
        or isinstance(sent.operation, states.Release)
    ):
        held.unflushed = None


def _loading(delivery: Delivery, engine: int | None) -> StateRecord:
    version = states.version_of(delivery.operation) or ""
    return delivery.state.likely.open("loading", version, engine, delivery.index, delivery.elapsed)
