"""What control operations do to an engine and its requests, and what made them slow or fail."""

from collections.abc import Hashable, Iterator

from ts_wire.observer import meanings
from ts_wire.observer.calls import CallPairing, drains
from ts_wire.observer.engines import Ending
from ts_wire.observer.events import Entry
from ts_wire.observer.exchanges import ControlExchange, Send, cause_text
from ts_wire.observer.findings import Finding, Findings
from ts_wire.observer.holds import hold_text, overlap
from ts_wire.observer.progress import LONG_WAIT
from ts_wire.observer.records import CallRecord, Record, StateRecord
from ts_wire.observer.referee import Cause, Referee
from ts_wire.observer.requests import Requests
from ts_wire.observer.rulings import Rulings
from ts_wire.rules import states
from ts_wire.wording import duration_text, requests_text


class Control:
    """`CallPairing` pairs the messages, and the referee knows the state. This joins the two."""

    def __init__(
        self, requests: Requests, calls: CallPairing, referee: Referee, rulings: Rulings
    ) -> None:
        self._requests, self._calls, self._referee, self._rulings = (
            requests,
            calls,
            referee,
            rulings,
        )
        self._frontend, self._observe = requests.frontend, requests.wishes.observe
        self._engines, self._holds = requests.engines, requests.holds
        self._weights, self._findings = requests.weights, requests.findings

    def ask(self, entry: Entry, question: meanings.CallSent) -> None:
        engines = self._engines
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
            exchange.awaited = requests_text(self._awaited(exchange))
            self._update_holds(entry, lane)

    def answer(self, entry: Entry, answer: meanings.CallAnswered) -> None:
        self._engines.hear(entry)
        found = self._calls.find(entry, answer)
        if found is None:
            # An operation that we did not see may have changed the engine's state.
            self._referee.gap(self._engines.lane_of(entry.engine))
            return
        exchange, send = found
        question, lane, cause = exchange.question, send.lane, None
        if entry.engine not in self._engines.lanes and (answer.has_id or len(exchange.sends) == 1):
            self._engines.tie(entry.engine, lane)
        if question.read_reply is not None:
            question.read_reply(answer)
        if not answer.success:
            cause = self._cause_of_refusal(send, question, answer)
        self._calls.pair(entry, answer, exchange, send, cause)
        if exchange.awaited and answer.success:
            cause = self._note_drain(entry, exchange, send)
        if question.operation is not None:
            self._rulings.entry = entry
            self._referee.reply(entry.index, send.index, answer)
            if isinstance(question.operation, states.WeightLoad):
                self._note_load(entry, exchange, send, answer.success)
            self._update_holds(entry, lane)
        if self._observe is not None:
            record = CallRecord(
                name=question.name,
                frontend=self._frontend,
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

    def unanswered(self, ending: Ending) -> Iterator[Record]:
        count = self._calls.engine_count(ending)
        for exchange in [*self._calls.retired_broadcasts(), *self._calls.unsettled()]:
            waits_for = requests_text(self._awaited(exchange))
            yield from exchange.unanswered(
                self._frontend, count, self._engines, ending.time, waits_for
            )
            if isinstance(exchange.question.operation, states.WeightLoad):
                for engine in exchange.silent(count, self._engines):
                    send = exchange.send_for(engine)
                    trouble = self._engines.trouble_after(send.index, engine)
                    hold = self._loading(exchange, send, engine)
                    hold.end = ending.time if trouble is None else trouble.elapsed
                    yield hold

    def conclude(self, findings: Findings, count: int, ending: Ending) -> set[str]:
        """Add what is wrong with `count` engines' replies. Return the requests that this names."""
        self._calls.judge_retired(findings, count, ending)
        explained, is_loading = set(), False
        for exchange in self._calls.unsettled():
            awaited = self._awaited(exchange)
            exchange.judge_outcome(findings)
            if exchange.judge_count(findings, count, self._engines, ending, requests_text(awaited)):
                explained.update(awaited)
            if isinstance(exchange.question.operation, states.WeightLoad):
                is_loading = exchange.lacking(count) > 0
        if not is_loading:
            self._weights.conclude(findings, self._engines, ending)
        return explained

    def _cause_of_refusal(
        self, send: Send, question: meanings.CallSent, answer: meanings.CallAnswered
    ) -> Cause | None:
        """The rulebook's reason adds something if it has a place, or the engine gave none."""
        cause = self._referee.why_refused(send.index)
        if cause is None or not answer.message:
            return cause
        return None if question.is_translated or cause.since is None else cause

    def _note_drain(self, entry: Entry, exchange: ControlExchange, send: Send) -> Cause:
        cause = Cause(f"it waited for {exchange.awaited}", None)
        if (entry.latency or 0) >= LONG_WAIT and not exchange.lacking(self._engines.so_far()):
            took = duration_text(entry.latency or 0)
            text = f"{exchange.question.name} took {took}: {cause.text}"
            self._findings.about(send, "slow-drain", text, is_fault=False, evidence=[entry.index])
        return cause

    def _note_load(
        self, entry: Entry, exchange: ControlExchange, send: Send, success: bool
    ) -> None:
        self._weights.answer(entry.engine, exchange, success)
        self._holds.close(entry, send.lane, self._loading(exchange, send, entry.engine))
        if success:
            for _, request in self._requests.on_engine(entry.engine):
                if request.outputs and not request.swap:
                    request.swap, request.outputs_at_swap = send.index, request.outputs

    def _loading(self, exchange: ControlExchange, send: Send, engine: int | None) -> StateRecord:
        assert isinstance(exchange.question.operation, states.WeightLoad)
        version = states.version_of(exchange.question.operation) or ""
        return self._holds.open("loading", version, engine, send.index, send.elapsed)

    def _update_holds(self, entry: Entry, lane: Hashable) -> None:
        holds, standing = self._holds, self._referee.state(lane)
        if holds.standings.get(lane) is standing:
            return
        before = holds.standings.get(lane)
        holds.update(entry, lane, self._engines.engine_of(lane), standing)
        if before is not None and before.closed_since and standing.phase == "running":
            self._note_stall(entry, lane, before.closed_since)

    def _note_stall(self, entry: Entry, lane: Hashable, since: int) -> None:
        """When an engine runs again, say which requests it has kept waiting, and why."""
        now = entry.elapsed
        holds = list(self._holds.during(lane, since, now))
        if now is None or not holds:
            return
        begun = min(now if hold.start is None else hold.start for hold in holds)
        if now - begun < LONG_WAIT:
            return
        waits = {
            rid: max(begun, request.heard_at or 0)
            for rid, request in self._requests.running.items()
            if request.lane == lane and self._requests.trouble_of(request) is None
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
        evidence = entry.index, *loads[:1]
        self._findings.add(
            Finding("stall", text, False, longest.index, rids[0], evidence, longest.start)
        )

    def _awaited(self, exchange: ControlExchange) -> list[str]:
        if not drains(exchange.question) or exchange.lacking(self._engines.so_far()) <= 0:
            return []
        sends = [s for s in exchange.sends if exchange.is_broadcast or not s.is_answered]
        awaited = [rid for send in sends for rid in self._referee.waits_for(send.index)]
        if awaited or not any(isinstance(send.lane, str) for send in sends):
            return awaited
        # After a late start, the requests from before it are on no known lane.
        running = self._requests.on_engine(self._engines.engine_of(sends[0].lane))
        return [rid for rid, request in running if not request.is_whole]
