"""One call with its replies, and what is wrong with it."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ts_wire.messages.control import InitWeightsUpdateGroupReqInput
from ts_wire.messages.control_families import SHORT_TIMEOUT, MemoryBound
from ts_wire.observer.engines import Engines, ObservedEngine
from ts_wire.observer.events import CaptureEnd
from ts_wire.observer.findings import Findings
from ts_wire.observer.likely_state import Cause
from ts_wire.observer.meanings import CallAnswered, CallSent
from ts_wire.observer.records import CallRecord
from ts_wire.observer.state import Delivery
from ts_wire.rules import states
from ts_wire.text import counted
from ts_wire.wording import duration_text, engines_text, printable, value_text

_REASONS_SHOWN = 3
_LONG_OPERATIONS = MemoryBound, InitWeightsUpdateGroupReqInput


@dataclass(slots=True)
class ObservedReply:
    engine: int | None
    delivery: Delivery
    said: CallAnswered
    cause: Cause | None


class ObservedCall:
    """A call, which may go to several engines in a message each, with the replies so far.

    Attributes:
        deliveries: Its messages, and whom each went to.
        is_broadcast: Every engine answers it. Otherwise each delivery gets one reply.
        sources: Who has answered.
        is_superseded: It had some replies when the next of its type was sent.
        is_notable: A reply refused, or gave an answer that others may contradict.
        follows: The index of an earlier call of its type that was then still waiting.
        awaited: The requests that it waited for at first, if it drains.
    """

    def __init__(self, sent: CallSent, first: Delivery, is_broadcast: bool) -> None:
        self.sent, self.first, self.is_broadcast = sent, first, is_broadcast
        self.deliveries: dict[Delivery, ObservedEngine] = {}
        self.replies: list[ObservedReply] = []
        self.sources: set[Hashable] = set()
        self.is_superseded = self.is_notable = False
        self.follows: int | None = None
        self.awaited = ""

    @property
    def seconds(self) -> float:
        """How long it may take."""
        operation = self.sent.operation
        return self.sent.seconds or (operation.default_timeout() if operation else SHORT_TIMEOUT)

    @property
    def is_long(self) -> bool:
        """Whether it may keep an engine silent, as a load does."""
        return self.sent.seconds is not None or isinstance(self.sent.operation, _LONG_OPERATIONS)

    @property
    def waits_for_requests(self) -> bool:
        return self.sent.waits_for_requests and states.drains(self.sent.operation)

    def debtors(self, engines: Engines) -> list[tuple[Delivery, ObservedEngine]]:
        """Return the engines that owe a reply. The pool stands for those that cannot be named."""
        if self.is_broadcast:
            silent = dict.fromkeys(self.silent(engines.so_far(), engines))
            return [(self.first, engines.get(number)) for number in silent]
        strangers = (
            self.deliveries[reply.delivery].number != reply.engine for reply in self.replies
        )
        is_guess = any(strangers) or any(reply.engine is None for reply in self.replies)
        waiting = [each for each in self.deliveries.items() if not each[0].is_answered]
        return [(delivery, engines.pool) for delivery, _ in waiting[:1]] if is_guess else waiting

    def is_passed_over(self, engines: Engines) -> bool:
        """Return whether its debtors have answered a later call, which they read after this one."""
        operation = self.sent.operation
        # A drain is answered late, and so is a flush that is tried again.
        may_wait = self.sent.is_translated or states.drains(operation)
        if may_wait or (self.sent.has_id and (operation is None or states.flushes(operation))):
            return False
        return all(engine.last_answered > each.index for each, engine in self.debtors(engines))

    def lacking(self, engines: int) -> int:
        return (engines if self.is_broadcast else len(self.deliveries)) - len(self.replies)

    def delivery_to(self, engine: int | None) -> Delivery | None:
        """Return the message that this engine's reply would answer, if it owes one."""
        if self.is_broadcast:
            return self.first
        found = None
        for delivery, asked in self.deliveries.items():
            if not delivery.is_answered:
                if asked.number == engine:
                    return delivery
                if found is None and (engine is None or asked.number is None):
                    found = delivery
        return found

    def silent(self, count: int, engines: Engines) -> list[int | None]:
        """Return the engines that owe a reply, with None for those that cannot be named."""
        missing = max(0, self.lacking(count))
        asked = {*engines.present, *range(count)} if engines.present else set()
        if not self.is_broadcast:
            asked = {each.number for each in self.deliveries.values()}
        answered = {reply.engine for reply in self.replies}
        silent: list[int | None] = [*sorted(n for n in asked - answered if n is not None)]
        return silent if None not in answered and len(silent) == missing else [None] * missing

    def judge_outcome(self, findings: Findings) -> None:
        if not self.is_notable:
            return
        refusals = [reply for reply in self.replies if not reply.said.success]
        if not refusals:
            self._judge_states(findings)
            return
        word = refusals[0].said.refusal_word
        text = f"{self.sent.name}: {word} {'on' if word == 'failed' else 'by'} {_who(refusals)}"
        reasons = list(dict.fromkeys(each.said.message for each in refusals if each.said.message))
        if reasons:
            text += f" ({', '.join(value_text(each, 200) for each in reasons[:_REASONS_SHOWN])})"
        accepted = [reply for reply in self.replies if reply.said.success]
        if accepted:
            text += f", accepted by {_who(accepted)}: the ranks disagree"
        cause = refusals[0].cause
        if cause and cause.requests:
            counts = {each.delivery.state: each.cause.requests for each in refusals if each.cause}
            cause = cause._replace(requests=sum(counts.values()))
        text += f"; {cause}" if cause else ""
        rule = "disagreement" if accepted else "refusal"
        findings.about(self.first, rule, text, evidence=[cause.since] if cause else [])

    def _judge_states(self, findings: Findings) -> None:
        no, yes = ([r for r in self.replies if r.said.state is state] for state in (False, True))
        if no and yes:
            answers = f"answered false by {_who(no)}, true by {_who(yes)}"
            text = f"{self.sent.name}: {answers}: the ranks disagree"
            findings.about(self.first, "disagreement", text)

    def judge_count(
        self,
        findings: Findings,
        count: int,
        engines: Engines,
        ending: CaptureEnd,
        waits_for: str = "",
        is_in_time: bool = False,
    ) -> bool:
        """Report missing or surplus replies of `count` engines. Return whether that is a fault.

        Args:
            is_in_time: A healthy engine might not have answered yet.
        """
        name, first, got = self.sent.name, self.first, len(self.replies)
        wanted = got + self.lacking(count)
        if got > wanted:
            due = f"{wanted} {'was' if wanted == 1 else 'were'} due"
            text = f"{name}: {got} replies where {due}"
            findings.about(first, "surplus-reply", text, is_fault=not ending.is_partial)
        if got >= wanted:
            return False
        silent = self.silent(count, engines)
        text = f"{name}: {got} of {wanted} replies{_none_from(silent, engines)}"
        age = ending.since(first.elapsed)
        if age and (ending.is_stopped or waits_for):
            text += f", after {duration_text(age)}"
        trouble = engines.trouble_after(first.index, silent[0] if len(silent) == 1 else None)
        is_fault = not ending.has_hidden_gaps
        if trouble is not None:
            text, is_fault = f"{text}; {trouble.text} during this call", not trouble.is_gap
        elif not got and not self.sent.is_known:
            text, is_fault = f"{text}, if it has any", False
        else:
            text += f"; it waits for {waits_for}" if waits_for else ""
            if is_in_time and self._is_cut_off(silent, engines, ending):
                text, is_fault = f"{text}; it may still have been under way", False
            elif self.follows is not None:
                text += f"; #{self.follows} was still waiting, so the loss may be that call's"
        evidence = [self.follows if trouble is None else trouble.index]
        findings.about(first, "missing-replies", text, is_fault, None, evidence, age)
        return is_fault

    def _is_cut_off(self, silent: list[int | None], engines: Engines, ending: CaptureEnd) -> bool:
        """A packet capture ends with its last packet, so there only later outputs show that."""
        last, heard = next(reversed(self.deliveries)), map(engines.last_heard, silent)
        is_alive = all(each is not None and each.index > last.index for each in heard)
        return engines.is_cut_short(ending) and (ending.is_stopped or is_alive)

    def unanswered(
        self, frontend: int, count: int, engines: Engines, end: float | None, waits_for: str = ""
    ) -> Iterator[CallRecord]:
        for engine in self.silent(count, engines):
            delivery = self.delivery_to(engine) or self.first
            trouble = engines.trouble_after(delivery.index, engine)
            waiting = f"it waits for {waits_for}" if waits_for else None
            until = end if trouble is None or trouble.is_gap else trouble.elapsed
            yield CallRecord(
                name=self.sent.name,
                frontend=frontend,
                engine=engine,
                index=delivery.index,
                reply_index=None,
                start=delivery.elapsed,
                end=None if until == delivery.elapsed else until,
                outcome="unanswered",
                cause=waiting if trouble is None else trouble.text,
            )


def _none_from(silent: list[int | None], engines: Engines) -> str:
    named = [engine for engine in silent if engine is not None]
    if not named:
        return ""
    engine = engines.present.get(named[0]) if len(named) == 1 else None
    address = engine and engine.peer
    return f", none from {engines_text(named)}" + (f" at {printable(address)}" if address else "")


def _who(replies: list[ObservedReply]) -> str:
    engines = [reply.engine for reply in replies if reply.engine is not None]
    return (
        engines_text(engines) if len(engines) == len(replies) else counted(len(replies), "engine")
    )
