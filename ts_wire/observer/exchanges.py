"""One control operation with its replies, and what is wrong with it."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ts_wire.messages.control_families import SHORT_TIMEOUT, MemoryBound
from ts_wire.observer.engines import Ending, Engines
from ts_wire.observer.findings import Findings
from ts_wire.observer.meanings import CallSent
from ts_wire.observer.records import CallRecord
from ts_wire.observer.referee import Cause
from ts_wire.text import counted
from ts_wire.wording import duration_text, engines_text, printable, value_text

_REASONS_SHOWN = 3
# When a capture is cut short, a silent engine has this many seconds to have answered.
_PATIENCE = 1.0


@dataclass(slots=True, eq=False)
class Send:
    """One copy of a request. `target` tells engines apart even where their indexes are unknown."""

    index: int
    elapsed: float | None
    target: Hashable
    engine: int | None
    lane: Hashable
    is_answered: bool = False


@dataclass(slots=True)
class Reply:
    """`refusal` is the engine's reason, which may be empty, or None if it did not refuse."""

    source: Hashable
    engine: int | None
    refusal: str | None
    state: bool | None
    refusal_word: str
    cause: Cause | None


class ControlExchange:
    """A request, or the copies of it that went to several engines, with the replies so far.

    Attributes:
        is_broadcast: Every engine answers it. Otherwise each copy gets one reply.
        sources: Who has answered.
        is_superseded: It had some replies when the next of its type was sent.
        is_notable: A reply refused, or gave an answer that others may contradict.
        follows: The index of an earlier call of its type that was then still waiting.
        awaited: The requests that it waited for at first, if it drains.
    """

    is_superseded = is_notable = False
    follows: int | None = None
    awaited = ""

    def __init__(self, question: CallSent, send: Send, is_broadcast: bool) -> None:
        self.question, self.is_broadcast = question, is_broadcast
        self.sends = [send]
        self.replies: list[Reply] = []
        self.sources: set[Hashable] = set()

    def lacking(self, engines: int) -> int:
        return (engines if self.is_broadcast else len(self.sends)) - len(self.replies)

    def takes_from(self, engine: int | None) -> bool:
        """Return whether this engine was asked, and a reply is still due."""
        if self.is_broadcast:
            return True
        return len(self.replies) < len(self.sends) and (
            engine is None or any(send.engine in (engine, None) for send in self.sends)
        )

    def send_for(self, engine: int | None) -> Send:
        """Return the copy that this engine's reply answers."""
        if len(self.sends) == 1:
            return self.sends[0]
        waiting = [send for send in self.sends if not send.is_answered] or self.sends
        return next((send for send in waiting if send.engine == engine), waiting[0])

    def silent(self, count: int, engines: Engines) -> list[int | None]:
        """Return the engines that owe a reply, with None for those that cannot be named."""
        missing = max(0, self.lacking(count))
        asked = {*engines.peers, *range(count)} if engines.peers else set()
        if not self.is_broadcast:
            asked = {each for s in self.sends if (each := engines.engine_of(s.lane)) is not None}
        answered = {reply.engine for reply in self.replies}
        silent: list[int | None] = [*sorted(asked - answered)]
        return silent if None not in answered and len(silent) == missing else [None] * missing

    def judge_outcome(self, findings: Findings) -> None:
        if not self.is_notable:
            return
        refusals = [reply for reply in self.replies if reply.refusal is not None]
        if not refusals:
            self._judge_states(findings)
            return
        word = refusals[0].refusal_word
        text = f"{self.question.name}: {word} {'on' if word == 'failed' else 'by'} {_who(refusals)}"
        reasons = list(dict.fromkeys(reply.refusal for reply in refusals if reply.refusal))
        if reasons:
            text += f" ({', '.join(value_text(each, 200) for each in reasons[:_REASONS_SHOWN])})"
        accepted = [reply for reply in self.replies if reply.refusal is None]
        if accepted:
            text += f", accepted by {_who(accepted)}: the ranks disagree"
        cause = refusals[0].cause
        text += f"; {cause_text(cause)}" if cause else ""
        rule = "disagreement" if accepted else "refusal"
        findings.about(self.sends[0], rule, text, evidence=[cause.since] if cause else [])

    def _judge_states(self, findings: Findings) -> None:
        no, yes = ([r for r in self.replies if r.state is state] for state in (False, True))
        if no and yes:
            answers = f"answered false by {_who(no)}, true by {_who(yes)}"
            text = f"{self.question.name}: {answers}: the ranks disagree"
            findings.about(self.sends[0], "disagreement", text)

    def judge_count(
        self, findings: Findings, count: int, engines: Engines, ending: Ending, waits_for: str = ""
    ) -> bool:
        """Report missing or surplus replies of `count` engines. Return whether that is a fault."""
        name, first, got = self.question.name, self.sends[0], len(self.replies)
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
        elif not got and not self.question.is_known:
            text, is_fault = f"{text}, if it has any", False
        else:
            text += f"; it waits for {waits_for}" if waits_for else ""
            if self._is_under_way(silent, engines, ending):
                text, is_fault = f"{text}; it may still have been under way", False
            elif self.follows is not None:
                text += f"; #{self.follows} was still waiting, so the loss may be that call's"
        evidence = [self.follows if trouble is None else trouble.index]
        findings.about(first, "missing-replies", text, is_fault, evidence=evidence)
        return is_fault

    def _is_under_way(self, silent: list[int | None], engines: Engines, ending: Ending) -> bool:
        """Return whether a healthy engine might not have answered by the end of the capture."""
        age = ending.since(self.sends[-1].elapsed)
        if age is None or not engines.is_cut_short(ending):
            return False
        heard = [engines.last_heard(engine) for engine in silent]
        is_alive = all(each is not None and each.index > self.sends[-1].index for each in heard)
        if not is_alive and not ending.is_stopped:
            # A packet capture ends with its last packet, however long it ran on.
            return False
        is_busy = is_alive and all(
            each is not None and (ending.since(each.elapsed) or 0) < _PATIENCE for each in heard
        )
        is_slow = isinstance(self.question.operation, MemoryBound)
        return age < (SHORT_TIMEOUT if is_slow or is_busy else _PATIENCE)

    def unanswered(
        self, frontend: int, count: int, engines: Engines, end: float | None, waits_for: str = ""
    ) -> Iterator[CallRecord]:
        for engine in self.silent(count, engines):
            send = self.send_for(engine)
            trouble = engines.trouble_after(send.index, engine)
            waiting = f"it waits for {waits_for}" if waits_for else None
            yield CallRecord(
                name=self.question.name,
                frontend=frontend,
                engine=engine,
                index=send.index,
                reply_index=None,
                start=send.elapsed,
                end=end if trouble is None or trouble.is_gap else trouble.elapsed,
                outcome="unanswered",
                cause=waiting if trouble is None else trouble.text,
            )


def cause_text(cause: Cause) -> str:
    return printable(cause.text) + ("" if cause.since is None else f", since #{cause.since}")


def _none_from(silent: list[int | None], engines: Engines) -> str:
    named = [engine for engine in silent if engine is not None]
    if not named:
        return ""
    address = engines.peers.get(named[0]) if len(named) == 1 else None
    return f", none from {engines_text(named)}" + (f" at {printable(address)}" if address else "")


def _who(replies: list[Reply]) -> str:
    engines = [reply.engine for reply in replies if reply.engine is not None]
    return (
        engines_text(engines) if len(engines) == len(replies) else counted(len(replies), "engine")
    )
