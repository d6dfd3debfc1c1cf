"""Follows what one frontend and its engines say to each other, and finds the faults.

How it works. An observer is fed messages by their meaning, and the changes of connections. It has
no I/O and no clock, and its memory is bounded. It keeps one record for each thing that it follows:

    ObservedEngine    engines.py    who it is, its requests and its weights
    ObservedState     state.py      whether it is paused or asleep; ranks may share one
    ObservedRequest   request.py    its tokens so far
    ObservedCall      call.py       its replies so far

What a message shows to be wrong is reported at once. What is wrong only if nothing more comes, such
as a missing reply, is added by `conclude`. That changes nothing, so it may be called at any time.
"""

from collections.abc import Callable, Iterator
from math import inf
from typing import Any

from ts_wire.observer import meanings, unfinished
from ts_wire.observer.control import Control
from ts_wire.observer.engines import Engines, Trouble, engine_name
from ts_wire.observer.events import Change, Ending, Event, Policy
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
        self._invitation: tuple[Event, meanings.Invitation] | None = None
        self._has_registration = self._has_rows = False

    def take(self, event: Event, meaning: meanings.Meaning | None) -> None:
        follow = _FOLLOW.get(type(meaning))
        if follow is not None:
            self.reporter.event, self.reporter.meaning = event, meaning
            follow(self, event, meaning)

    def change(self, change: Change, index: int, elapsed: float | None) -> None:
        """Take what happened to a connection before the message `index`."""
        engines = self.engines
        engines.connect(change.kind, change.socket, change.peer)
        if change.kind == "gap":
            engines.troubles.append(Trouble(index, elapsed, None, _GAP, is_gap=True))
            self.doubt()
        elif change.kind == "closed" and change.socket == "output":
            text = f"{engine_name(change.engine)} died or hung up"
            engines.troubles.append(Trouble(index, elapsed, change.engine, text))
            self.requests.epoch += 1
            engines.get(change.engine).state.forget()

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

    def unfinished(self, ending: Ending) -> Iterator[Record]:
        """Yield the records of all that is still open."""
        yield from self.requests.unfinished(ending.time)
        yield from self.control.unanswered(ending)
        for state in self.engines.states():
            yield from state.likely.holds_since(inf, ending.time)

    def conclude(self, findings: Findings, ending: Ending) -> None:
        """Add all that is wrong if the traffic ends here."""
        count = self.control.calls.engine_count(ending)
        self.reporter.conclude(findings, count, ending)
        explained = self.control.conclude(findings, count, ending)
        unfinished.judge_running(findings, self.requests, self.engines, ending, explained)
        self._conclude_handshake(findings)

    def _conclude_handshake(self, findings: Findings) -> None:
        if self._invitation is None or self._has_registration or self.engines.last_heard(None):
            return
        event, invitation = self._invitation
        unseen = [a for a in invitation.inputs + invitation.outputs if a.startswith("ipc://")]
        if unseen:
            text = (
                f"nothing follows the handshake, which names {value_text(unseen[0], 120)}: "
                "no packet capture holds ipc:// traffic. "
                "Record the frontend with 'ts-wire record --pid PID FILE'"
            )
            findings.about(event, "ipc-unseen", text, is_fault=False)

    def _jobs(self, event: Event, jobs: meanings.Jobs) -> None:
        self.requests.submit(event, jobs, self.engines.addressee(event))

    def _cancellation(self, event: Event, cancellation: meanings.Cancellation) -> None:
        self.engines.addressee(event)
        self.requests.abort(event, cancellation.rids)

    def _rows(self, event: Event, rows: meanings.Rows) -> None:
        if not rows.is_echo:
            self._has_rows = True
        elif self._has_rows:
            return
        engine = self.engines.speaker(event)
        if not engine.is_tied:
            known = filter(None, map(self.requests.running.get, rows.batch.rids or ()))
            if request := next((each for each in known if each.is_whole), None):
                engine = self.engines.tie(engine, request.engine)
        self.requests.output(event, rows, engine)

    def _call(self, event: Event, sent: meanings.CallSent) -> None:
        self.control.call(event, sent, self.engines.addressee(event))

    def _reply(self, event: Event, reply: meanings.CallAnswered) -> None:
        self.control.reply(event, reply, self.engines.speaker(event))

    def _greeting(self, event: Event, greeting: meanings.Greeting) -> None:
        if event.engine is not None:
            self.engines.register(event.engine, None)

    def _invite(self, event: Event, invitation: meanings.Invitation) -> None:
        self._invitation = event, invitation

    def _registration(self, event: Event, registration: meanings.Registration) -> None:
        self._has_registration = True
        self.engines.register(event.engine, registration.identity)
        if event.engine is not None or self.engines.so_far() == 1:
            self._bury(event, f"its successor registered at #{event.index}")

    def _exit(self, event: Event, meaning: meanings.Exit) -> None:
        text = f"{engine_name(event.engine)} exited (ENGINE_CORE_DEAD)"
        self.reporter.findings.about(event, "engine-exit", text)
        self._bury(event, f"#{event.index}")

    def _bury(self, event: Event, sign: str) -> None:
        engines, requests = self.engines, self.requests
        text = f"{engine_name(event.engine)} died ({sign})"
        trouble = Trouble(event.index, event.elapsed, event.engine, text)
        engines.troubles.append(trouble)
        if event.engine is None and engines.so_far() > 1:
            return
        engine = engines.get(event.engine)
        for request in requests.on(engine):
            first = requests.trouble_of(request) or trouble
            request.is_faulty = not (first.is_gap or request.may_be_aborted)
            # The newcomer may be handed what was sent while nobody was there.
            request.is_shared = True
            findings = self.reporter.findings
            unfinished.report(findings, request, first.text, request.is_faulty, first.index)
            requests.end(event, request, "lost")
        engines.restart(engine)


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
    meanings.Greeting: Observer._greeting,
    meanings.Invitation: Observer._invite,
    meanings.Registration: Observer._registration,
    meanings.Exit: Observer._exit,
}
