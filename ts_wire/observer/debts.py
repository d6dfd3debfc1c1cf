"""Works out what each engine owes at a given time, and whether it is stalled. It changes nothing.

An engine is *stalled* once it has owed something, and sent none of it, for the patience. It owes:

    tokens      while it has requests. Those that its load reports count will do too.
    a reply     while a call to it is unanswered
    a step      of the handshake, once the frontend has taken its own
    a report    if it has been sending load reports at fixed intervals

A long operation, such as a load, explains silence for as long as it may take. That covers every
engine that takes part, and any that is paused meanwhile, as in a swap that goes engine by engine.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from ts_wire.observer.call import ObservedCall
from ts_wire.observer.calls import Calls
from ts_wire.observer.engines import Engines, ObservedEngine
from ts_wire.observer.groups import OwedCalls, crossed
from ts_wire.observer.request import ObservedRequest
from ts_wire.observer.requests import Requests
from ts_wire.observer.silence import Outage, time_of
from ts_wire.observer.state import Delivery
from ts_wire.text import counted

# Requests that do not stream lengthen the patience by at most this many times itself.
_LONGEST_GRACE = 5.0
_MOST_CALLS = 4096


@dataclass(slots=True)
class Outlook:
    """How the engines stand at one time. A long operation explains the silence of the `excused`."""

    calls: OwedCalls
    outages: dict[ObservedEngine, Outage] = field(default_factory=dict)
    excused: set[ObservedEngine] = field(default_factory=set)


class Debts:
    """Those of one link's engines.

    Attributes:
        neighbours: Those of the other links that were recorded with this one, each with whether
            it may share this one's engines, as vLLM's API servers do.
    """

    def __init__(self, patience: float, engines: Engines, requests: Requests, calls: Calls) -> None:
        self.neighbours: list[tuple[Debts, bool]] = []
        self._patience, self._engines = patience, engines
        self._requests, self._calls = requests, calls

    def owed_calls(self) -> OwedCalls:
        owed, engines = defaultdict(list), self._engines
        for call in self._calls.unsettled(_MOST_CALLS):
            if not call.sent.is_known or call.is_passed_over(engines):
                continue
            for delivery, engine in call.debtors(engines):
                # If the engine went on long after a call, the reply is lost, not late.
                is_lost = engine.silence.heard_at - time_of(delivery) >= self._patience
                is_due = not is_lost or delivery is delivery.state.drain
                if is_due and engines.trouble_after(delivery.index, engine.key) is None:
                    owed[engine].append((call, delivery))
        return dict(owed)

    def outage_of(self, engine: ObservedEngine, now: float, outlook: Outlook) -> Outage | None:
        debts = () if engine.death else self._debts_of(engine, now, outlook.calls)
        late = [each for each in debts if now - each.start - each.grace >= self._patience]
        if not late:
            return None
        # That an engine no longer reports explains whatever else it owes.
        outage = min(late, key=lambda each: (each.debt != "report", each.start))
        outage.start = max(outage.start, self.explained_until(engine, outlook.calls))
        if now - outage.start >= self._patience:
            return outage
        outlook.excused.add(engine)
        return None

    def explained_until(self, engine: ObservedEngine, owed: OwedCalls) -> float:
        """Return the time up to which long operations explain an engine's silence."""
        is_held = engine.is_held
        times = [
            until
            for other, until in self._busy(owed)
            if is_held or other.state is engine.state or not engine.is_tied
        ]
        for neighbour, shares_engines in self.neighbours:
            if shares_engines or is_held:
                times += [until for _, until in neighbour._busy(neighbour.owed_calls())]
        return max(times, default=-inf)

    def _debts_of(self, engine: ObservedEngine, now: float, owed: OwedCalls) -> Iterator[Outage]:
        silence, engines, report = engine.silence, self._engines, engine.silence.report
        is_pool, heard_at = engine is engines.pool, -inf
        if engine.number is None:
            # Until an answer shows which engine this is, another's outputs may be its own.
            others = (each for each in engines.present.values() if is_pool or not each.is_tied)
            heard_at = max((each.silence.heard_at for each in others), default=-inf)
        if now - silence.since >= self._patience:
            yield from self._tokens(
                engine, silence.since if is_pool else max(silence.since, heard_at)
            )
        if report and silence.moved and (count := report.running + report.waiting):
            start = max(time_of(silence.moved), engines.last_token_of(engine))
            text = f"tokens for the {counted(count, 'request')} that it reports"
            causes = filter(None, (each.state.likely.holder(inf) for each in engine.twins))
            yield Outage(start, silence.moved, "tokens", text, next(causes, None))
        for call, delivery in owed.get(engine, ())[:1]:
            # Until a drain is over, what the engine owes is tokens.
            if not self._is_draining(call, delivery):
                start = max(time_of(delivery), silence.heard_at, heard_at)
                yield Outage(start, delivery, "reply", f"a reply to {call.sent.name}")
        if (at := silence.invited) is not None:
            yield Outage(time_of(at), at, "handshake", "the READY of its handshake")
        if (at := silence.reported) is not None:
            yield Outage(time_of(at), at, "report", "its next load report")

    def _tokens(self, engine: ObservedEngine, start: float) -> Iterator[Outage]:
        waiting = [each for each in engine.requests.values() if self._is_owed(each)]
        others = [each for each in engine.twins if each is not engine]
        waiting += [each for twin in others for each in twin.requests.values() if each.is_whole]
        if not waiting or engine.silence.at is None:
            return
        causes = [(each.holder, each.rid) for each in (waiting[0], waiting[-1])]
        causes += [(each.state.likely.holder(inf), waiting[0].rid) for each in others]
        cause, rid = next((each for each in causes if each[0]), causes[0])
        grace = 0.0 if cause else self._grace(waiting, start)
        yield Outage(start, engine.silence.at, "tokens", "tokens", cause, rid, grace)

    def _is_owed(self, request: ObservedRequest) -> bool:
        """One that began unseen may have been aborted before, unless a caller has waited for it."""
        is_sure = request.is_whole or (
            request.row_epoch == self._requests.epoch
            and (not request.may_be_aborted or request.engine.silence.gave_up > 0)
        )
        return is_sure and self._requests.trouble_of(request) is None

    def _grace(self, waiting: list[ObservedRequest], start: float) -> float:
        """A request that does not stream gets no row for many steps, which take their time."""
        quiet = [each for each in waiting if each.quiet_steps > 1 and each.count]
        if not quiet:
            return 0.0
        step = min(((each.heard_at or 0) - (each.elapsed or 0)) / each.count for each in quiet)
        graces = [step * min(each.quiet_steps for each in quiet), self._patience * _LONGEST_GRACE]
        # Any other request is due a row from when it came.
        graces += [(r.heard_at or 0) - start for r in waiting if r.quiet_steps < 2 or not r.count]
        return max(0.0, min(graces))

    def _busy(self, owed: OwedCalls) -> list[tuple[ObservedEngine, float]]:
        busy = [(each, each.silence.busy_until) for each in self._engines.all()]
        # An engine takes its calls in order, and starts on a release only once it has drained.
        stuck = crossed(owed)
        current = dict(calls[0] for engine, calls in owed.items() if engine not in stuck)
        for call, delivery in current.items():
            if call.is_long and not self._is_draining(call, delivery):
                until = time_of(delivery) + call.seconds
                busy += [(each, until) for each in call.deliveries.values()]
        return busy

    def _is_draining(self, call: ObservedCall, delivery: Delivery) -> bool:
        return call.waits_for_requests and bool(self._requests.admitted(delivery.state))
