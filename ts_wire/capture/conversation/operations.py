"""One control operation with its replies, and what is wrong with it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from ts_wire.capture.display.wording import engines_text, printable, value_text
from ts_wire.capture.findings import Findings

_REASONS_SHOWN = 3


@dataclass(slots=True)
class Reply:
    """`source` tells engines apart even where their indexes are unknown."""

    source: Hashable
    engine: int | None
    refusal: str | None
    answer: bool | None


@dataclass(slots=True, eq=False)
class Send:
    index: int
    time: float | None
    target: Hashable
    engine: int | None


@dataclass(slots=True, eq=False)
class Operation:
    """A request, or the copies of it that went to several engines.

    Attributes:
        content: What all copies have in common.
        is_broadcast: Every engine answers it. Otherwise each copy gets one reply.
        is_known: We know that this type of request has a reply.
        is_superseded: It had some replies when the next of its type was sent.
        is_notable: A reply refused, or gave an answer that others may contradict.
        follows: The index of an earlier call of its type that was then still waiting.
    """

    name: str
    content: object
    is_broadcast: bool
    sends: list[Send]
    is_known: bool = True
    is_superseded: bool = False
    is_notable: bool = False
    follows: int | None = None
    replies: list[Reply] = field(default_factory=list)
    sources: set[Hashable] = field(default_factory=set)

    def lacking(self, engines: int) -> int:
        return (engines if self.is_broadcast else len(self.sends)) - len(self.replies)

    def takes(self, reply: Reply) -> bool:
        """Return whether the engine of this reply was asked, and a reply is still due."""
        if self.is_broadcast:
            return True
        return len(self.replies) < len(self.sends) and (
            reply.engine is None or any(send.engine in (reply.engine, None) for send in self.sends)
        )

    def judge_outcome(self, findings: Findings) -> None:
        if not self.is_notable:
            return
        refusals = [reply for reply in self.replies if reply.refusal is not None]
        if not refusals:
            self._judge_answers(findings)
            return
        text = f"{self.name}: refused{_by(refusals)}"
        reasons = list(dict.fromkeys(reply.refusal for reply in refusals if reply.refusal))
        if reasons:
            text += f" ({', '.join(value_text(each, 200) for each in reasons[:_REASONS_SHOWN])})"
        accepted = [reply for reply in self.replies if reply.refusal is None]
        if accepted:
            text += f", accepted{_by(accepted)}: the ranks disagree"
        findings.fault("disagreement" if accepted else "refusal", text, self.sends[0].index)

    def _judge_answers(self, findings: Findings) -> None:
        no, yes = ([r for r in self.replies if r.answer is answer] for answer in (False, True))
        if no and yes:
            text = f"{self.name}: answered false{_by(no)}, true{_by(yes)}: the ranks disagree"
            findings.fault("disagreement", text, self.sends[0].index)

    def judge_count(
        self, findings: Findings, engines: int, peers: Mapping[int, str | None]
    ) -> None:
        """`peers` holds the engines that are known to exist, with their addresses."""
        got, index = len(self.replies), self.sends[0].index
        wanted = got + self.lacking(engines)
        if got > wanted:
            text = (
                f"{self.name}: {got} replies where {wanted} {'was' if wanted == 1 else 'were'} due"
            )
            findings.fault("surplus-reply", text, index)
        elif got < wanted:
            text = f"{self.name}: {got} of {wanted} replies{self._silent(wanted - got, peers)}"
            if self.follows is not None:
                text += f"; #{self.follows} was still waiting, so the loss may be that call's"
            if got or self.is_known:
                findings.fault("missing-replies", text, index)
            else:
                findings.remark("missing-replies", f"{text}, if it has any", index)

    def _silent(self, missing: int, peers: Mapping[int, str | None]) -> str:
        asked = set(peers) if self.is_broadcast else {send.engine for send in self.sends}
        answered = {reply.engine for reply in self.replies}
        silent = [engine for engine in asked - answered if engine is not None]
        if None in answered or len(silent) != missing:
            return ""
        address = peers.get(silent[0]) if missing == 1 else None
        return f", none from {engines_text(silent)}" + (
            f" at {printable(address)}" if address else ""
        )


def _by(replies: list[Reply]) -> str:
    engines = [reply.engine for reply in replies if reply.engine is not None]
    if len(engines) == len(replies):
        return f" by {engines_text(engines)}"
    return f" by {len(replies)} engine{'s' * (len(replies) > 1)}"
