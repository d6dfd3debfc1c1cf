"""Follows what one frontend and its engines say to each other, and finds the faults.

How it works. An observer is fed messages by their meaning, and the changes of connections. It has
no I/O and no clock, and its memory is bounded. It keeps one record for each thing that it follows:

    ObservedEngine    engines.py    who it is, its requests, its weights and its silence
    ObservedState     state.py      whether it is paused or asleep; ranks may share one
    ObservedRequest   request.py    its tokens so far
    ObservedCall      call.py       its replies so far

What a message shows to be wrong is reported at once. What is wrong only as long as nothing more
comes, such as a stall or a missing reply, is added by `conclude` for a given time. A capture asks
for that at its end. A live view asks as time passes, and so sees such faults arise and clear.
"""

from collections.abc import Callable, Iterator
from math import inf
from typing import Any

from ts_wire.observer import meanings, status, unfinished
from ts_wire.observer.control import Control
from ts_wire.observer.deaths import Deaths
from ts_wire.observer.engines import Engines, ObservedEngine, Trouble
from ts_wire.observer.events import CaptureEnd, Change, Event, Policy
from ts_wire.observer.findings import Findings
from ts_wire.observer.records import Record
from ts_wire.observer.reporter import Reporter
from ts_wire.observer.requests import Requests
from ts_wire.wording import value_text


class Observer:
    """Call `take` with each message, in the order in which the frontend saw them."""

    def __init__(self, policy: Policy, frontend: int = 1) -> None:
        self.reporter = Reporter(policy, frontend)
        self.engines = Engines(self.reporter)
        self.requests = Requests(self.reporter, self.engines)
        self.control = Control(self.reporter, self.engines, self.requests)
        self.watchdog = self.control.watchdog
        self._deaths = Deaths(self.reporter, self.engines, self.requests, self.watchdog)
        self._invitation: tuple[Event, meanings.Invitation] | None = None
        self._has_registration = self._has_rows = False

    def take(self, event: Event, meaning: meanings.Meaning | None) -> None:
        follow = _FOLLOW.get(type(meaning))
        if follow is not None:
            reporter = self.reporter
            reporter.event, reporter.meaning = event, meaning
            if event.elapsed is not None:
                self.watchdog.now = event.elapsed
            follow(self, event, meaning)

    def change(self, change: Change, index: int, elapsed: float | None) -> None:
        """Take what happened to a connection before the message `index`."""
        engines = self.engines
        engines.connect(change.kind, change.socket, change.peer)
        self.reporter.is_partial |= change.kind in ("joined", "gap")
        if elapsed is not None:
            self.watchdog.now = max(self.watchdog.now, elapsed)
        if change.kind == "gap":
            engines.troubles.append(Trouble(index, elapsed, None, _GAP, is_gap=True))
            self.doubt()
            for engine in engines.all():
                # Its outputs may be what is missing.
                engine.silence.since = engine.silence.heard_at = self.watchdog.now
        elif change.kind == "closed":
            self._deaths.hang_up(change, index, elapsed)

    def doubt(self) -> None:
        """Note that messages may be missing, or could not be read."""
        self.requests.epoch += 1
        for state in self.engines.states():
            state.forget()

    def expects(self, meaning: meanings.Meaning | None) -> bool:
        """Return whether an output answers something that this frontend has sent."""
        if isinstance(meaning, meanings.CallAnswered):
            return self.control.calls.expects(meaning)
        requests = map(self.requests.running.get, meanings.rids_of(meaning))
        return any(request is not None and request.is_whole for request in requests)

    def held_since(self) -> int | None:
        """Return the earliest call by which an engine is paused, draining or asleep now."""
        since = (state.likely.closed_since for state in self.engines.states())
        return min(filter(None, since), default=None)

    def unfinished(self, ending: CaptureEnd) -> Iterator[Record]:
        """Yield the records of all that is still open."""
        yield from self.requests.unfinished(ending.time)
        yield from self.control.unanswered(ending)
        for state in self.engines.states():
            yield from state.likely.holds_since(inf, ending.time)
        for engine, outage in self.watchdog.look(ending.time).outages.items():
            yield self.watchdog.record(engine, outage, ending.time)
        for engine in self.engines.all():
            if engine.death is not None and (ending.since(engine.death.elapsed) or 0) > 0:
                yield self._deaths.record(engine, ending.time)

    def conditions(self, now: float | None) -> Iterator[status.EngineCondition]:
        return status.conditions(self.reporter.frontend, self.engines, self.watchdog, now)

    def conclude(self, findings: Findings, ending: CaptureEnd) -> None:
        """Add all that is wrong if the traffic ends here."""
        count, watchdog = self.control.calls.engine_count(ending), self.watchdog
        outlook, stalls = watchdog.look(ending.time), Findings(most=findings.most)
        for finding in watchdog.standing(ending.time or 0, outlook):
            stalls.add(finding)
        excuse = "or else the capture lacks what ended it" if ending.has_hidden_gaps else ""
        findings.absorb(stalls, excuse)
        self._deaths.conclude(findings, ending)
        self.reporter.conclude(findings, count, ending)
        explained = self.control.conclude(findings, count, ending, outlook)
        unfinished.judge_running(
            findings, self.requests, self.engines, ending, outlook, watchdog.patience, explained
        )
        self._conclude_handshake(findings)

    def _conclude_handshake(self, findings: Findings) -> None:
        if self._invitation is None or self._has_registration or self.engines.last_heard(None):
            return
        event, invitation = self._invitation
        unseen = [a for a in invitation.inputs + invitation.outputs if a.startswith("ipc://")]
        # What has shown an ipc:// handshake would have shown the rest too.
        if unseen and not (event.message.address or "").startswith("ipc://"):
            text = (
                f"nothing follows the handshake, which names {value_text(unseen[0], 120)}: "
                "no packet capture holds ipc:// traffic. "
                "Record the frontend with 'ts-wire record --pid PID FILE'"
            )
            findings.about(event, "ipc-unseen", text, is_fault=False)

    def _jobs(self, event: Event, jobs: meanings.Jobs) -> None:
        engine, self._deaths.last_use = self.engines.addressee(event), event.elapsed
        if not engine.requests and jobs.owes_output and not engine.has_requests:
            self.watchdog.request(event, engine)
        self.requests.submit(event, jobs, engine)

    def _cancellation(self, event: Event, cancellation: meanings.Cancellation) -> None:
        self.engines.addressee(event)
        self.requests.abort(event, cancellation.rids, self.watchdog.abort)

    def _rows(self, event: Event, rows: meanings.Rows) -> None:
        if not rows.is_echo:
            self._has_rows = True
        elif self._has_rows:
            return
        engine = self.engines.present.get(event.engine)
        if engine is not None and engine.is_tied and engine.death is None and engine.heard:
            engine.heard = event
        else:
            engine = self._speaker(event)
            known = filter(None, map(self.requests.running.get, rows.batch.rids or ()))
            if not engine.is_tied and (request := next((e for e in known if e.is_whole), None)):
                engine = self.engines.tie(engine, request.engine)
        watchdog = self.watchdog
        watchdog.tokens(event, engine)
        engine.silence.last_token = watchdog.now
        if (version := rows.weight_version) is not None:
            engine.weights.hear_of(event, version)
        if rows.is_translated and engine.state.likely.hold is not None:
            self._notice_resume(event, rows, engine)
        self.requests.output(event, rows, engine)

    def _notice_resume(self, event: Event, rows: meanings.Rows, engine: ObservedEngine) -> None:
        """Another frontend of the same engine may have ended its pause."""
        likely = engine.state.likely
        for rid, tokens in meanings.tokens_of(rows) if engine.state.drain is None else ():
            request = self.requests.running.get(rid)
            if (
                tokens
                and request
                and request.is_whole
                and request.index > (likely.closed_since or inf)
            ):
                likely.hear_of_resume(event)

    def _load_report(self, event: Event, report: meanings.LoadReport) -> None:
        if event.message.socket == "output":
            engine = self.engines.meet(report.rank) if report.is_periodic else self._speaker(event)
            if engine.death is not None:
                self._deaths.revive(event, engine)
            self.watchdog.report(event, engine, report)

    def _fleet_report(self, event: Event, fleet: meanings.FleetReport) -> None:
        for report in fleet.reports if self.engines.is_gateway_link else ():
            self.watchdog.load(event, self.engines.meet(report.rank), report)

    def _speaker(self, event: Event) -> ObservedEngine:
        engine = self.engines.present.get(event.engine)
        if engine is not None and engine.death is None and engine.heard is not None:
            engine.heard = event
            return engine
        self.engines.is_gateway_link |= hasattr(event.value, "engine_index")
        engine = self.engines.get(event.engine)
        if engine.death is not None:
            self._deaths.revive(event, engine)
        return self.engines.speaker(event)

    def _call(self, event: Event, sent: meanings.CallSent) -> None:
        self._deaths.last_use = event.elapsed
        self.control.call(event, sent, self.engines.addressee(event))

    def _reply(self, event: Event, reply: meanings.CallAnswered) -> None:
        self.control.reply(event, reply, self._speaker(event))

    def _greeting(self, event: Event, greeting: meanings.Greeting) -> None:
        if event.engine is not None:
            self.engines.register(event.engine, None)
        if greeting.is_ready:
            self.watchdog.sign_of_life(event, self.engines.get(event.engine))

    def _invite(self, event: Event, invitation: meanings.Invitation) -> None:
        self._invitation = event, invitation
        self.engines.get(event.engine).silence.invited = event

    def _registration(self, event: Event, registration: meanings.Registration) -> None:
        self._has_registration = True
        self.engines.register(event.engine, registration.identity)
        engine = self.engines.get(event.engine)
        if event.engine is not None or self.engines.so_far() == 1:
            engine = (
                self._deaths.bury(event, f"its successor registered at #{event.index}") or engine
            )
        self._deaths.revive(event, engine, is_sure=True)
        self.watchdog.sign_of_life(event, engine)

    def _exit(self, event: Event, meaning: meanings.Exit) -> None:
        self._deaths.exit(event)


def judge_alone(event: Event, rows: meanings.Rows, findings: Findings) -> None:
    """Report what is wrong with a pasted batch, which has no conversation."""
    observer = Observer(Policy())
    observer.take(event, rows)
    for finding in observer.reporter.findings.listed():
        if finding.is_fault:
            findings.add(finding)


_GAP = "the capture has a gap"
_FOLLOW: dict[type, Callable[[Observer, Event, Any], None]] = {
    meanings.Jobs: Observer._jobs,
    meanings.Cancellation: Observer._cancellation,
    meanings.Rows: Observer._rows,
    meanings.CallSent: Observer._call,
    meanings.CallAnswered: Observer._reply,
    meanings.LoadReport: Observer._load_report,
    meanings.FleetReport: Observer._fleet_report,
    meanings.Greeting: Observer._greeting,
    meanings.Invitation: Observer._invite,
    meanings.Registration: Observer._registration,
    meanings.Exit: Observer._exit,
}
