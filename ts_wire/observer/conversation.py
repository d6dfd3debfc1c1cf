"""What one frontend and its engines say to each other, held against the rulebook."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ts_wire.observer import meanings
from ts_wire.observer.calls import CallPairing
from ts_wire.observer.control import Control
from ts_wire.observer.engines import Ending, Engines, Trouble, engine_name
from ts_wire.observer.events import ConnectionChange, Entry
from ts_wire.observer.findings import Findings
from ts_wire.observer.holds import Holds
from ts_wire.observer.records import Record
from ts_wire.observer.referee import Referee
from ts_wire.observer.requests import Requests, Wishes
from ts_wire.observer.rulings import Rulings
from ts_wire.observer.weights import Weights
from ts_wire.wording import value_text


class Conversation:
    """Takes one frontend's messages by their meaning. `FOLLOW` has the method for each."""

    def __init__(self, number: int, wishes: Wishes) -> None:
        self.number = number
        self.engines = engines = Engines(wishes.engines)
        self._findings = findings = Findings()
        self._holds, self._weights = Holds(number, wishes.observe), Weights()
        self._calls = CallPairing(engines, findings)
        self._requests = Requests(number, wishes, engines, self._holds, self._weights, findings)
        self._rulings = Rulings(self._requests.running)
        self._referee = Referee(self._rulings.take)
        self._control = Control(self._requests, self._calls, self._referee, self._rulings)
        self._invitation: tuple[Entry, meanings.Invitation] | None = None
        self._has_registration = self._has_rows = False

    def expects(self, meaning: meanings.Meaning | None) -> bool:
        """Return whether an output answers something that this frontend has sent."""
        if isinstance(meaning, meanings.CallAnswered):
            return self._calls.expects(meaning)
        requests = map(self._requests.running.get, meanings.rids_of(meaning))
        return any(request is not None and request.is_whole for request in requests)

    def held_since(self) -> int | None:
        """Return the earliest call by which an engine is paused, draining or asleep now."""
        standings = map(self._referee.state, self._holds.current)
        return min((each.closed_since for each in standings if each.closed_since), default=None)

    def change(self, change: ConnectionChange, index: int, elapsed: float | None) -> None:
        self.engines.connect(change)
        if change.kind == "gap":
            self.engines.troubles.append(Trouble(index, elapsed, None, _GAP, is_gap=True))
            self._referee.gap()
        elif change.kind == "closed" and change.socket == "output":
            text = f"{engine_name(change.engine)} died or hung up"
            self.engines.troubles.append(Trouble(index, elapsed, change.engine, text))
            self._referee.gap(self.engines.lane_of(change.engine))

    def unreadable(self) -> None:
        """Note a message that does not decode, and may have held tokens."""
        self._referee.gap()

    def records_of_unfinished(self, ending: Ending) -> Iterator[Record]:
        yield from self._requests.unfinished(ending)
        yield from self._control.unanswered(ending)
        for lane in self._holds.current:
            yield from self._holds.lasting(lane, ending.time)

    def conclude(self, findings: Findings, ending: Ending) -> None:
        """Add what is wrong if the conversation ends here."""
        findings.absorb(self._findings)
        count = self._calls.engine_count(ending)
        explained = self._control.conclude(findings, count, ending)
        self._requests.conclude(findings, ending, self._referee.holder, explained)
        self._rulings.conclude(findings, count, ending)
        excuse = "the capture may have missed its request" if ending.is_partial else ""
        findings.absorb(self._calls.orphans, excuse)
        findings.absorb(self._requests.orphans, excuse)
        self._conclude_handshake(findings)

    def _conclude_handshake(self, findings: Findings) -> None:
        if self._invitation is None or self._has_registration or self.engines.heard:
            return
        entry, invitation = self._invitation
        unseen = [
            each for each in invitation.inputs + invitation.outputs if each.startswith("ipc://")
        ]
        if unseen:
            text = (
                f"nothing follows the handshake, which names {value_text(unseen[0], 120)}: "
                "no packet capture holds ipc:// traffic. "
                "Record the frontend with 'ts-wire record --pid PID FILE'"
            )
            findings.about(entry, "ipc-unseen", text, is_fault=False)

    def _jobs(self, entry: Entry, jobs: meanings.Jobs) -> None:
        lane = self.engines.lane_to(entry)
        self._rulings.entry = entry
        for request in jobs.requests:
            self._referee.job(entry.index, request, lane)
            rid = request.rid
            for each in (rid,) if type(rid) is str else rid or ():
                self._requests.start(entry, each, request.input_ids, lane)

    def _cancellation(self, entry: Entry, cancellation: meanings.Cancellation) -> None:
        self.engines.lane_to(entry)
        rids = cancellation.rids
        self._referee.abort(entry.index, rids)
        for rid in list(self._requests.running) if rids is None else rids:
            self._requests.end(entry, rid, "cancelled")

    def _rows(self, entry: Entry, rows: meanings.Rows) -> None:
        engines, engine = self.engines, entry.engine
        if not rows.is_echo:
            self._has_rows = True
        elif self._has_rows:
            return
        if engine in engines.lanes:
            lane, engines.heard[engine] = engines.lanes[engine], entry
        else:
            lane = self._find_lane(entry, rows)
        self._rulings.entry = entry
        self._referee.batch(entry.index, rows.batch, lane, entry.elapsed)
        self._requests.output(entry, rows, lane)

    def _find_lane(self, entry: Entry, rows: meanings.Rows) -> Hashable:
        self.engines.hear(entry)
        self.engines.is_gateway_link |= hasattr(entry.value, "engine_index")
        for rid in rows.batch.rids or ():
            request = self._requests.running.get(rid)
            if request is not None and request.is_whole:
                self.engines.tie(entry.engine, request.lane)
                break
        return self.engines.lane_of(entry.engine)

    def _question(self, entry: Entry, question: meanings.CallSent) -> None:
        self._control.ask(entry, question)

    def _answer(self, entry: Entry, answer: meanings.CallAnswered) -> None:
        self._control.answer(entry, answer)

    def _greeting(self, entry: Entry, greeting: meanings.Greeting) -> None:
        if entry.engine is not None:
            self.engines.register(entry.engine, None)

    def _invite(self, entry: Entry, invitation: meanings.Invitation) -> None:
        self._invitation = entry, invitation

    def _registration(self, entry: Entry, registration: meanings.Registration) -> None:
        engines, engine = self.engines, entry.engine
        self._has_registration = True
        engines.register(engine, registration.identity)
        if engine is not None or engines.so_far() == 1:
            text = f"{engine_name(engine)} died (its successor registered at #{entry.index})"
            self._bury(entry, engine, text)
            engines.lanes.pop(engine, None)
            self._referee.restarted(engine)

    def _exit(self, entry: Entry, meaning: meanings.Exit) -> None:
        text = f"{engine_name(entry.engine)} exited (ENGINE_CORE_DEAD)"
        self._findings.about(entry, "engine-exit", text)
        text = f"{engine_name(entry.engine)} died (#{entry.index})"
        if entry.engine is None and self.engines.so_far() > 1:
            self.engines.troubles.append(Trouble(entry.index, entry.elapsed, None, text))
        else:
            self._bury(entry, entry.engine, text)
            self._referee.restarted(self.engines.lane_of(entry.engine))

    def _bury(self, entry: Entry, engine: int | None, text: str) -> None:
        trouble = Trouble(entry.index, entry.elapsed, engine, text)
        self.engines.troubles.append(trouble)
        self._requests.lose(entry, trouble)
        self._weights.forget(engine)
        self._holds.update(entry, self.engines.lane_of(engine), engine, None)


_GAP = "the capture has a gap"
FOLLOW: dict[type, Callable[[Conversation, Entry, Any], None]] = {
    meanings.Jobs: Conversation._jobs,
    meanings.Cancellation: Conversation._cancellation,
    meanings.Rows: Conversation._rows,
    meanings.CallSent: Conversation._question,
    meanings.CallAnswered: Conversation._answer,
    meanings.Greeting: Conversation._greeting,
    meanings.Invitation: Conversation._invite,
    meanings.Registration: Conversation._registration,
    meanings.Exit: Conversation._exit,
}
