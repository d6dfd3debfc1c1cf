"""Turns the referee's breaches into findings, keeping those that a capture can vouch for."""

from collections.abc import Mapping

from ts_wire.observer.engines import Ending
from ts_wire.observer.events import Entry
from ts_wire.observer.findings import Findings
from ts_wire.observer.referee import Breach, Referee
from ts_wire.observer.requests import Request

# What holds of any engine. The rest is TokenSpeed's alone.
_UNIVERSAL = frozenset(
    ["negative-token", "too-many-tokens", "nan-logprobs", "duplicate-id", "output-after-end"]
)
# What one row shows by itself, so that no missing message explains it.
_SELF_EVIDENT = frozenset(
    ["negative-token", "nan-logprobs", "logprob-mismatch", "unknown-finish-reason"]
)
# What is true only if we knew how many ranks had to answer.
_OF_STATE = frozenset(
    [
        *("tokens-while-paused", "tokens-while-asleep", "early-pause-reply"),
        *("wrong-reply", "output-after-abort"),
    ]
)
# `Requests` knows better whether a request was missed, and every refusal is a finding anyway.
_FOUND_ELSEWHERE = ("unknown-request", "wrong-refusal")
# These spoil a client's accounts, but no token.
_HARMLESS = ("wrong-count",)
# The inspector's own name for this is released.
_RENAMED = {"output-after-end": "unknown-request"}


class Rulings:
    """Takes the breaches of one conversation.

    Attributes:
        entry: The message that the referee is looking at.
        ranks: How many ranks it was last told answer a broadcast, or 0 before the first.
    """

    def __init__(self, running: Mapping[str, Request]) -> None:
        self.entry: Entry
        self.ranks = 0
        self._running = running
        self._sure, self._if_whole = Findings(), Findings()
        self._by_ranks: dict[int, Findings] = {}

    def take(self, breach: Breach) -> None:
        is_translated = getattr(self.entry._meaning, "is_translated", False)
        if breach.rule in _FOUND_ELSEWHERE or (is_translated and breach.rule not in _UNIVERSAL):
            return
        findings = self._sure if breach.rule in _SELF_EVIDENT else self._if_whole
        if self.ranks and breach.rule in _OF_STATE:
            findings = self._by_ranks.setdefault(self.ranks, Findings())
        rule = _RENAMED.get(breach.rule, breach.rule)
        evidence = sorted({breach.index, *breach.evidence} - {self.entry.index})
        shown_by = f" (see {', '.join(f'#{index}' for index in evidence)})" if evidence else ""
        is_fault = rule not in _HARMLESS
        findings.about(self.entry, rule, breach.text + shown_by, is_fault, breach.rid, evidence)
        if is_fault and breach.rid is not None and breach.rid in self._running:
            self._running[breach.rid].is_faulty = True

    def conclude(self, findings: Findings, ranks: int, ending: Ending) -> None:
        excuse = (
            "the capture lacks messages, which may explain it" if ending.has_hidden_gaps else ""
        )
        findings.absorb(self._sure)
        findings.absorb(self._if_whole, excuse)
        for assumed, found in self._by_ranks.items():
            if assumed >= ranks:
                findings.absorb(found, excuse)


def judge_alone(entry: Entry, batch: object, findings: Findings) -> None:
    """Report what is wrong with a pasted batch, which has no conversation."""
    rulings = Rulings({})
    rulings.entry = entry
    Referee(rulings.take).batch(entry.index, batch)
    findings.absorb(rulings._sure)
