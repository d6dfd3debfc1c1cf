"""Tells a stalled engine from an idle one.

How it works. An engine is *stalled* once it has owed something, and sent nothing, for the patience.
It can owe four things:

    tokens      while it has requests. Those that its load reports count will do too.
    a reply     while a call to it is unanswered
    a step      of the handshake, once the frontend has taken its own
    a report    if it has been sending load reports at fixed intervals

The wait for tokens belongs to the engine, not to a request. When a caller gives up, the clock only
stops, and it goes on with the next request. So a hang is seen even if every caller times out before
the patience is over. Only a token sets the clock back, or the end of a pause.

A long operation, such as a load, explains silence for as long as it may take. That covers every
engine that takes part, and any that is paused meanwhile, as in a swap that goes engine by engine.

Nothing runs on a timer. `look` works out from these books what is stalled at a given time. It is
also asked just before a message changes the books after a long silence. So a recording gives the
same outages as watching live did.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import inf

from ts_wire.observer.call import ObservedCall
from ts_wire.observer.calls import Calls
from ts_wire.observer.engines import Engines, ObservedEngine
from ts_wire.observer.events import Event
from ts_wire.observer.findings import Finding, Moment
from ts_wire.observer.groups import OwedCalls, crossed
from ts_wire.observer.meanings import LoadReport
from ts_wire.observer.records import StateRecord
from ts_wire.observer.reporter import Reporter
from ts_wire.observer.request import ObservedRequest
from ts_wire.observer.requests import Requests
from ts_wire.observer.silence import Outage
from ts_wire.observer.state import Delivery
from ts_wire.text import counted
from ts_wire.wording import duration_text

# These are shares of the patience. A caller that leaves sooner has hung up, not given up.
_GIVING_UP = 0.1
# A break this short between one caller and the next does not stop the clock.
_SHORT_BREAK = 0.2
# The most by which requests that do not stream lengthen the patience.
_LONGEST_QUIET_STEPS = 5.0
_MOST_RANKS = 4096


@dataclass(slots=True)
class Outlook:
    """How the engines stand at one time.

    Attributes:
        calls: Those that each engine has yet to answer, oldest first.
        excused: The engines whose silence a long operation explains.
    """

    calls: OwedCalls
    outages: dict[ObservedEngine, Outage] = field(default_factory=dict)
    excused: set[ObservedEngine] = field(default_factory=set)


class Watchdog:
    """Is told of each message before the other books are.

    Attributes:
        now: The time of the latest message that had one.
        neighbours: Those of the other links that were recorded with this one, each with whether
            it shares this one's engines, as vLLM's API servers do.
    """

    def __init__(
        self, reporter: Reporter, engines: Engines, requests: Requests, calls: Calls
    ) -> None:
        self.now, self.patience = 0.0, reporter.policy.patience
        self.neighbours: list[tuple[Watchdog, bool]] = []
        self._reporter, self._engines, self._requests, self._calls = (
            reporter, engines, requests, calls,
        )  # fmt: skip

    def request(self, event: Event, engine: ObservedEngine) -> None:
        """Start the clock of an engine that has had no request, or let it go on."""
        silence = engine.silence
        left_at, waited, had_output = silence.last_abort
        idle = self.now - left_at
        if silence.outage is not None and silence.outage.debt == "tokens":
            return
        if not silence.gave_up or (had_output and idle >= self.patience):
            silence.since, silence.at, silence.gave_up = self.now, event, 0
        elif idle > min(waited, self.patience * _SHORT_BREAK):
            silence.since += idle

    def abort(self, request: ObservedRequest) -> None:
        now, silence = self.now, request.engine.silence
        if now - (request.heard_at or 0) >= self.patience:
            self._assign(request)
            silence = request.engine.silence
        waited = now - max(silence.since, request.heard_at or 0)
        if waited >= self.patience * _GIVING_UP:
            silence.gave_up += 1
        if silence.gave_up:
            silence.last_abort = now, waited, request.outputs > 0
            # Thousands may give up at once.
            if (
                now - silence.checked_at >= self.patience * _GIVING_UP
                or len(request.engine.requests) == 1
            ):
                silence.checked_at = now
                self.check(request.engine)

    def tokens(self, event: Event, engine: ObservedEngine) -> None:
        now, silence = self.now, engine.silence
        if (
            silence.outage is not None
            or now - silence.heard_at >= self.patience
            or now - silence.since >= self.patience
        ):
            self.check(engine)
            self._recover(event, engine)
        silence.since = silence.heard_at = now
        silence.at, silence.gave_up = event, 0
        pool = self._engines.pool
        if pool is not engine and (pool.requests or pool.silence.gave_up):
            # Any rank may have the requests that have had no output yet.
            self.tokens(event, pool)

    def sign_of_life(self, event: Event, engine: ObservedEngine) -> None:
        """Take a message that pays any debt but that of tokens."""
        silence = engine.silence
        if self.now - silence.heard_at >= self.patience:
            self.check(engine)
        is_free = not engine.requests and engine.state.likely.hold is None
        if silence.outage is not None and silence.outage.debt != "tokens":
            self._recover(event, engine)
        elif is_free and silence.gave_up:
            self.restart(event, engine)
        silence.heard_at, silence.invited = self.now, None

    def report(self, event: Event, engine: ObservedEngine, report: LoadReport) -> None:
        """A report that comes at fixed intervals has its own thread, so only a change is work."""
        if not report.is_periodic:
            (self.tokens if report.running else self.sign_of_life)(event, engine)
            return
        silence, before = engine.silence, engine.silence.report
        if silence.reported is not None and self.now - _time(silence.reported) >= self.patience:
            self.check(engine)
        if silence.outage is not None and silence.outage.debt == "report":
            self._close(event, engine)
            self.restart(event, engine)
        has_moved = before is not None and (before.running, before.pages) != (
            report.running,
            report.pages,
        )
        if has_moved and engine.state.likely.hold is None:
            self.tokens(event, engine)
        if before is None or has_moved or not before.running + before.waiting:
            silence.moved = event
        silence.report, silence.reported = report, event
        for rank in range(min(engine.number or 0, _MOST_RANKS)) if before is None else ():
            # Ranks count from 0, so the lower ones exist and owe their reports too.
            lower = self._engines.meet(rank).silence
            lower.reported = lower.reported or event

    def restart(self, event: Event, engine: ObservedEngine) -> None:
        """Set the clock back, since what held the engine is over."""
        self._recover(event, engine)
        engine.silence.since, engine.silence.at, engine.silence.gave_up = self.now, event, 0

    def check(self, engine: ObservedEngine) -> None:
        """Note an outage before the message that would hide it."""
        if engine.silence.outage is None:
            engine.silence.outage = self._outage_of(engine, self.now, Outlook(self._owed_calls()))

    def end(self, at: Moment, engine: ObservedEngine) -> None:
        """Close the books of an engine that has died."""
        self.check(engine)
        self._close(at, engine, has_died=True)
        engine.silence = type(engine.silence)(since=self.now, at=at)

    def look(self, now: float | None) -> Outlook:
        outlook, pool = Outlook(self._owed_calls()), self._engines.pool
        for request in list(pool.requests.values()) if now is not None else ():
            if (now or 0) - (request.heard_at or 0) < self.patience:
                break
            self._assign(request)
        for engine in self._engines.all():
            outage = engine.silence.outage
            if outage is None and now is not None:
                outage = self._outage_of(engine, now, outlook)
            # The pool's trouble is that of a rank, if one is named.
            if outage is not None and (
                engine is not pool or engine.number is not None or not outlook.outages
            ):
                outlook.outages[engine] = outage
        return outlook

    def long_holds(self, now: float, outlook: Outlook) -> Iterator[Finding]:
        """Yield the pauses that have outlasted the patience. A frontend may admit nothing then."""
        for engine in self._engines.all():
            hold = engine.state.likely.hold
            if hold is None or hold.start is None or hold.state == "draining":
                continue
            is_shown = engine.key is None and len(self._engines.all()) > 1
            if is_shown or engine in outlook.outages or engine.death is not None:
                continue
            if now - max(hold.start, self._explained_until(engine, outlook)) >= self.patience:
                text = f"{engine.name} has been {hold.state} for {duration_text(now - hold.start)}"
                text += ", and no load is under way"
                yield Finding(
                    "left-paused", text, False, hold.index, None, (), hold.start, engine.number,
                    seconds=now - hold.start,
                )  # fmt: skip

    def reason(self, engine: ObservedEngine, outage: Outage, now: float) -> str:
        gave_up = engine.silence.gave_up
        is_silent = engine.silence.heard_at <= outage.start and engine.silence.report is None
        text = f"it owes {outage.owed}, and {'has been silent' if is_silent else 'none has come'}"
        text += f" for {duration_text(now - outage.start)}, since #{outage.at.index}"
        text += f"; {outage.cause}" if outage.cause else ""
        return text + (f"; {counted(gave_up, 'caller')} gave up" if gave_up else "")

    def finding(
        self, engine: ObservedEngine, outage: Outage, now: float, text: str, is_fault: bool = True
    ) -> Finding:
        at, evidence = outage.at, outage.cause.evidence if outage.cause else ()
        return Finding(
            "engine-stalled" if is_fault else "stall", f"{engine.name} {text}", is_fault,
            at.index, outage.rid, evidence, at.elapsed, engine.number, seconds=now - outage.start,
        )  # fmt: skip

    def record(self, engine: ObservedEngine, outage: Outage, now: float | None) -> StateRecord:
        likely, index = engine.state.likely, outage.at.index
        record = likely.open("stalled", f"owes {outage.owed}", engine.number, index, outage.start)
        record.end = now
        return record

    def _recover(self, event: Event, engine: ObservedEngine) -> None:
        # Reports name their rank, and outputs may be numbered by connection instead.
        if engine.silence.outage is not None and engine.silence.outage.debt != "report":
            self._close(event, engine)

    def _close(self, at: Moment, engine: ObservedEngine, has_died: bool = False) -> None:
        outage, engine.silence.outage, gave_up = engine.silence.outage, None, engine.silence.gave_up
        if outage is None:
            return
        record = self.record(engine, outage, self.now)
        record.last_index = at.index
        self._reporter.record(record)
        # A pause that passes without harm has a remark of its own.
        if gave_up or has_died or outage.cause is None:
            text = f"was stalled for {duration_text(self.now - outage.start)}, from "
            text += f"#{outage.at.index} {'until it died' if has_died else f'to #{at.index}'}"
            text += f": it owed {outage.owed}" + (f"; {outage.cause}" if outage.cause else "")
            text += f"; {counted(gave_up, 'caller')} gave up" if gave_up else ""
            finding = self.finding(engine, outage, self.now, text, bool(gave_up) or has_died)
            self._reporter.findings.add(finding)

    def _outage_of(self, engine: ObservedEngine, now: float, outlook: Outlook) -> Outage | None:
        if engine.death is not None:
            return None
        late = [
            each
            for each in self._debts(engine, now, outlook)
            if now - each.start - each.grace >= self.patience
        ]
        if not late:
            return None
        # An engine that no longer reports is the cause of whatever else it owes.
        outage = min(late, key=lambda each: (each.debt != "report", each.start))
        outage.start = max(outage.start, self._explained_until(engine, outlook))
        if now - outage.start >= self.patience:
            return outage
        outlook.excused.add(engine)
        return None

    def _debts(self, engine: ObservedEngine, now: float, outlook: Outlook) -> Iterator[Outage]:
        silence, engines, likely = engine.silence, self._engines, engine.state.likely
        # Until an answer has shown whose a connection is, any such engine may be its own.
        is_pool = engine is engines.pool
        others = (e for e in engines.present.values() if is_pool or not e.is_tied)
        floor = (
            max((e.silence.heard_at for e in others), default=-inf)
            if engine.number is None
            else -inf
        )
        if silence.at is not None and now - silence.since >= self.patience:
            waiting = [each for each in engine.requests.values() if self._is_owed(each)]
            if waiting:
                twins = self._twins(engine)
                start = max(
                    silence.since, -inf if is_pool else floor, *(e.last_token for e in twins)
                )
                causes = [(each.holder, each.rid) for each in waiting[:1] + waiting[-1:]]
                causes += [(each.state.likely.holder(inf), waiting[0].rid) for each in twins]
                held = next((each for each in causes if each[0]), causes[0])
                grace = self._due_from(waiting, start) - start if held[0] is None else 0
                yield Outage(start, silence.at, "tokens", "tokens", *held, grace)
        if (report := silence.report) and silence.moved and report.running + report.waiting:
            start = max(_time(silence.moved), *(each.last_token for each in engines.all()))
            held_count = counted(report.running + report.waiting, "request")
            owed = f"tokens for the {held_count} that it reports"
            yield Outage(
                max(start, silence.since if silence.at else -inf),
                silence.moved,
                "tokens",
                owed,
                likely.holder(inf),
            )
        for call, delivery in outlook.calls.get(engine, ())[:1]:
            start = max(_time(delivery), silence.heard_at, floor)
            # Until a drain is over, what the engine owes is tokens.
            if not self._is_draining(call, delivery):
                yield Outage(start, delivery, "reply", f"a reply to {call.sent.name}")
        if silence.invited is not None:
            yield Outage(
                _time(silence.invited), silence.invited, "handshake", "the READY of its handshake"
            )
        if silence.reported is not None:
            yield Outage(
                _time(silence.reported), silence.reported, "report", "its next load report"
            )

    def _is_owed(self, request: ObservedRequest) -> bool:
        """One that began unseen may have been aborted before, unless a caller has waited for it."""
        is_sure = request.is_whole or (
            request.row_epoch == self._requests.epoch
            and (not request.may_be_aborted or request.engine.silence.gave_up > 0)
        )
        return is_sure and self._requests.trouble_of(request) is None

    def _due_from(self, waiting: list[ObservedRequest], start: float) -> float:
        """A request that does not stream gets no row for many steps, which take their time."""
        quiet = [each for each in waiting if each.quiet_steps > 1 and each.count]
        if not quiet:
            return start
        step = min(((each.heard_at or 0) - (each.elapsed or 0)) / each.count for each in quiet)
        allowance = step * min(each.quiet_steps for each in quiet)
        due = [start + min(allowance, self.patience * _LONGEST_QUIET_STEPS)]
        # The others get a row in every step, from when they came.
        due += [each.heard_at or 0 for each in waiting if each.quiet_steps < 2 or not each.count]
        return max(start, min(due))

    def _twins(self, engine: ObservedEngine) -> list[ObservedEngine]:
        """Return the same engine as other frontends see it."""
        others = (each for other, _ in self.neighbours for each in other._engines.all())
        return [each for each in others if engine.process and each.process == engine.process]

    def _assign(self, request: ObservedRequest) -> None:
        """A request that later ones have overtaken is with the one rank that has been silent."""
        engines, sent_at = self._engines, request.elapsed or 0
        if request.engine is not engines.pool or request.index > self._requests.last_begun:
            return
        silent = [each for each in engines.present.values() if each.silence.heard_at < sent_at]
        if len(silent) == 1 and len(engines.present) > 1 and not request.outputs:
            if not silent[0].requests and not silent[0].silence.gave_up:
                silent[0].silence.since, silent[0].silence.at = sent_at, request
            silent[0].take(request)

    def _owed_calls(self) -> OwedCalls:
        owed, engines = defaultdict(list), self._engines
        for call in self._calls.unsettled():
            for delivery, engine in call.debtors(engines) if call.sent.is_known else ():
                # If the engine went on long after a call, the reply is lost, not late.
                is_lost = engine.silence.heard_at - _time(delivery) >= self.patience
                is_due = not is_lost or delivery is delivery.state.drain
                if is_due and engines.trouble_after(delivery.index, engine.key) is None:
                    owed[engine].append((call, delivery))
        return dict(owed)

    def _explained_until(self, engine: ObservedEngine, outlook: Outlook) -> float:
        is_held = engine.state.likely.hold is not None
        busy = self._busy(outlook.calls)
        times = [t for e, t in busy if is_held or e.state is engine.state or not engine.is_tied]
        for other, shares_engines in self.neighbours:
            if shares_engines or is_held:
                times += [until for _, until in other._busy(other._owed_calls())]
        return max(times, default=-inf)

    def _busy(self, owed: OwedCalls) -> list[tuple[ObservedEngine, float]]:
        """Return until when long operations explain each engine's silence."""
        busy = [(each, each.silence.busy_until) for each in self._engines.all()]
        # An engine takes its calls in order, and starts on a release only once it has drained.
        stuck = crossed(owed)
        current = dict(calls[0] for engine, calls in owed.items() if engine not in stuck)
        for call, delivery in current.items():
            if call.is_long and not self._is_draining(call, delivery):
                until = _time(delivery) + call.seconds
                busy += [(each, until) for each in call.deliveries.values()]
        return busy

    def _is_draining(self, call: ObservedCall, delivery: Delivery) -> bool:
        return call.waits_for_requests and bool(self._requests.admitted(delivery.state))


def _time(moment: Moment) -> float:
    return inf if moment.elapsed is None else moment.elapsed
