"""What one frontend and its engines say to each other, held against the rulebook."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ts_wire.capture.conversation.calls import Calls, drains
from ts_wire.capture.conversation.engines import Ending, Engines, Trouble, engine_name
from ts_wire.capture.conversation.entry import Entry
from ts_wire.capture.conversation.exchanges import Exchange, Send, cause_text
from ts_wire.capture.conversation.holds import Holds, hold_text, overlap
from ts_wire.capture.conversation.progress import LONG_WAIT
from ts_wire.capture.conversation.records import CallRecord, Record
from ts_wire.capture.conversation.requests import Requests, Wishes
from ts_wire.capture.conversation.rulings import Rulings
from ts_wire.capture.conversation.weights import Weights
from ts_wire.capture.dialects import meanings
from ts_wire.capture.display.wording import duration_text, requests_text, value_text
from ts_wire.capture.findings import Findings
from ts_wire.capture.message import ConnectionChange
from ts_wire.messages.conventions import Outcome
from ts_wire.rules import states
from ts_wire.rules.referee import Cause, Referee


class Conversation:
    """Takes one frontend's messages by their meaning. `FOLLOW` has the method for each."""

    def __init__(self, number: int, wishes: Wishes) -> None:
        self.number, self._observe = number, wishes.observe
        self.engines = engines = Engines(wishes.engines)
        self._findings = findings = Findings()
        self._holds, self._weights = Holds(number, wishes.observe), Weights()
        self._calls = Calls(engines, findings)
        self._requests = Requests(number, wishes, engines, self._holds, self._weights, findings)
        self._rulings = Rulings(self._requests.running)
        self._referee = Referee(self._rulings.take)
        self._invitation: tuple[Entry, meanings.Invitation] | None = None
        self._has_registration = self._has_rows = False

    @property
    def has_begun(self) -> bool:
        return bool(self.engines.heard or self._requests.running or any(self._calls.unsettled()))

    def expects(self, meaning: meanings.Meaning | None) -> bool:
        """Return whether an output answers something that this frontend has sent."""
        if isinstance(meaning, meanings.Answer):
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
        count = self._calls.engine_count(ending)
        for exchange in [*self._calls.retired_broadcasts(), *self._calls.unsettled()]:
            awaited = self._awaited(exchange)
            waits_for = requests_text(awaited) if awaited else ""
            yield from exchange.unanswered(self.number, count, self.engines, ending.time, waits_for)
            if isinstance(exchange.question.operation, states.WeightLoad):
                for engine in exchange.silent(count, self.engines):
                    send = exchange.send_for(engine)
                    trouble = self.engines.trouble_after(send.index, engine)
                    hold = self._loading(exchange, send, engine)
                    hold.end = ending.time if trouble is None else trouble.elapsed
                    yield hold
        for lane in self._holds.current:
            yield from self._holds.lasting(lane, ending.time)

    def conclude(self, findings: Findings, ending: Ending) -> None:
        """Add what is wrong if the conversation ends here."""
        findings.absorb(self._findings)
        count, explained = self._calls.engine_count(ending), set[str]()
        self._calls.judge_retired(findings, count, ending)
        is_loading = False
        for exchange in self._calls.unsettled():
            awaited = self._awaited(exchange)
            waits_for = requests_text(awaited) if awaited else ""
            exchange.judge_outcome(findings)
            if exchange.judge_count(findings, count, self.engines, ending, waits_for):
                explained.update(awaited)
            if isinstance(exchange.question.operation, states.WeightLoad):
                is_loading = exchange.lacking(count) > 0
        self._requests.conclude(findings, ending, self._referee.holder, explained)
        self._rulings.conclude(findings, count, ending)
        if not is_loading:
            self._weights.conclude(findings, self.engines, ending)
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

    def _question(self, entry: Entry, question: meanings.Question) -> None:
        engines = self.engines
        lane = engines.lane_to(entry)
        exchange = self._calls.ask(entry, question, lane)
        if question.operation is None:
            return
        ranks: int | None = 1
        if lane is None:
            ranks = engines.so_far()
            self._rulings.ranks = ranks
            # The capture does not say to which of several engines this went.
            if engines.is_gateway_link and ranks > 1:
                ranks = None
        self._referee.control(entry.index, question.operation, lane, ranks)
        if drains(question):
            awaited = self._awaited(exchange)
            exchange.awaited = requests_text(awaited) if awaited else ""
            self._update_holds(entry, lane)

    def _answer(self, entry: Entry, answer: meanings.Answer) -> None:
        self.engines.hear(entry)
        found = self._calls.find(entry, answer)
        if found is None:
            return
        exchange, send = found
        question, lane, cause = exchange.question, send.lane, None
        if entry.engine not in self.engines.lanes and (answer.has_id or len(exchange.sends) == 1):
            self.engines.tie(entry.engine, lane)
        if question.false_refuses and answer.state is False:
            answer.success, answer.state = False, None
        if not answer.success:
            cause = self._cause_of_refusal(send, question, answer)
        self._calls.pair(entry, answer, exchange, send, cause)
        if exchange.awaited and answer.success:
            cause = self._note_drain(entry, exchange, send)
        if question.operation is not None:
            self._rulings.entry = entry
            reply = answer.reply or _Verdict(Outcome(answer.success, answer.message))
            self._referee.reply(entry.index, send.index, reply)
            if isinstance(question.operation, states.WeightLoad):
                self._note_load(entry, exchange, send, answer.success)
            self._update_holds(entry, lane)
        if self._observe is not None:
            record = CallRecord(
                name=question.name,
                frontend=self.number,
                engine=entry.engine,
                index=send.index,
                reply_index=entry.index,
                start=send.elapsed,
                end=entry.elapsed,
                outcome="ok" if answer.success else "refused",
                message=answer.message,
                cause=cause_text(cause) if cause else None,
            )
            self._observe(record)

    def _cause_of_refusal(
        self, send: Send, question: meanings.Question, answer: meanings.Answer
    ) -> Cause | None:
        """The rulebook's reason adds something if it has a place, or the engine gave none."""
        cause = self._referee.why_refused(send.index)
        if cause is None or not answer.message:
            return cause
        return None if question.is_translated or cause.since is None else cause

    def _note_drain(self, entry: Entry, exchange: Exchange, send: Send) -> Cause:
        cause = Cause(f"it waited for {exchange.awaited}", None)
        if (entry.latency or 0) >= LONG_WAIT and not exchange.lacking(self.engines.so_far()):
            took = duration_text(entry.latency or 0)
            text = f"{exchange.question.name} took {took}: {cause.text}"
            self._findings.about(send, "slow-drain", text, is_fault=False, evidence=[entry.index])
        return cause

    def _note_load(self, entry: Entry, exchange: Exchange, send: Send, success: bool) -> None:
        self._weights.answer(entry.engine, exchange, success)
        self._holds.close(entry, send.lane, self._loading(exchange, send, entry.engine))
        if success:
            for _, request in self._requests.on_engine(entry.engine):
                if request.outputs and not request.swap:
                    request.swap, request.outputs_at_swap = send.index, request.outputs

    def _loading(self, exchange: Exchange, send: Send, engine: int | None) -> Any:
        assert isinstance(exchange.question.operation, states.WeightLoad)
        version = states.version_of(exchange.question.operation) or ""
        return self._holds.open("loading", version, engine, send.index, send.elapsed)

    def _update_holds(self, entry: Entry, lane: Hashable) -> None:
        holds, standing = self._holds, self._referee.state(lane)
        if holds.standings.get(lane) is standing:
            return
        before = holds.standings.get(lane)
        holds.update(entry, lane, self.engines.engine_of(lane), standing)
        if before is not None and before.closed_since and standing.phase == "running":
            self._note_stall(entry, lane, before.closed_since)

    def _note_stall(self, entry: Entry, lane: Hashable, since: int) -> None:
        """When an engine runs again, say which requests it has kept waiting, and why."""
        now = entry.elapsed
        holds = list(self._holds.during(lane, since, now))
        if now is None or not holds:
            return
        begun = min(now if hold.start is None else hold.start for hold in holds)
        waits = {
            rid: max(begun, request.heard_at or 0)
            for rid, request in self._requests.running.items()
            if request.lane == lane
        }
        rids = sorted(
            (rid for rid in waits if now - waits[rid] >= LONG_WAIT), key=waits.__getitem__
        )
        if not rids:
            return
        start = waits[rids[0]]
        longest = max(holds, key=lambda hold: overlap(hold, start, now))
        loads = [hold.index for hold in holds if hold.state == "loading" and hold is not longest]
        text = (
            f"{requests_text(rids)} stood still for {duration_text(now - start)}: "
            f"{hold_text(longest)} from #{longest.index} to #{longest.last_index}"
        ) + (f", and loaded weights at #{loads[0]}" if loads else "")
        at = Trouble(longest.index, longest.start, None, text)
        self._findings.about(at, "stall", text, False, rids[0], [entry.index, *loads[:1]])

    def _awaited(self, exchange: Exchange) -> list[str]:
        if not drains(exchange.question):
            return []
        sends = [s for s in exchange.sends if exchange.is_broadcast or not s.is_answered]
        awaited = [rid for send in sends for rid in self._referee.waits_for(send.index)]
        if awaited or not any(isinstance(send.lane, str) for send in sends):
            return awaited
        # After a late start, the requests from before it are on no known lane.
        running = self._requests.on_engine(self.engines.engine_of(sends[0].lane))
        return [rid for rid, request in running if not request.is_whole]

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


class _Verdict:
    """Stands in, for the referee, for a reply that none of our classes fits."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = lambda: outcome


_GAP = "the capture has a gap"
FOLLOW: dict[type, Callable[[Conversation, Entry, Any], None]] = {
    meanings.Jobs: Conversation._jobs,
    meanings.Cancellation: Conversation._cancellation,
    meanings.Rows: Conversation._rows,
    meanings.Question: Conversation._question,
    meanings.Answer: Conversation._answer,
    meanings.Greeting: Conversation._greeting,
    meanings.Invitation: Conversation._invite,
    meanings.Registration: Conversation._registration,
    meanings.Exit: Conversation._exit,
}
