"""Where an observer's findings and records go."""

from collections import defaultdict
from dataclasses import replace

from ts_wire.observer.breaches import RULES, Breach
from ts_wire.observer.events import CaptureEnd, Event, Policy
from ts_wire.observer.findings import Finding, Findings
from ts_wire.observer.records import Record
from ts_wire.rules.states import Revision

_MISSED = "the capture may have missed its request"


class Reporter:
    """Keeps findings apart by what the capture must have for them to be true (`Rule.needs`).

    That may be known only when the capture ends, and `conclude` then excuses or drops them.

    Attributes:
        frontend: The number that records and findings carry.
        event, meaning: The message that is being judged.
        revision: None claims only what holds in every revision.
        is_partial: The capture is already known to have joined late, or to lack messages.
        ranks: How many ranks were last taken to answer a broadcast, or 0 before the first.
    """

    def __init__(self, policy: Policy, frontend: int) -> None:
        self.policy, self.frontend = policy, frontend
        self.event: Event
        self.meaning: object = None
        self.revision: Revision | None = None
        self.ranks = 0
        self.is_partial = False
        self.findings = Findings(self._pass_on)
        self.needing: dict[str | int, Findings] = defaultdict(Findings)
        self.needing["row"], self.needing["messages"] = self.findings, Findings(self._pass_on)
        self.needing["start"] = Findings(lambda found: self._pass_on(found, self.is_partial))

    def record(self, record: Record) -> None:
        if self.policy.observe is not None:
            self.policy.observe(record)

    def breach(self, breach: Breach) -> bool:
        """Report a breach of the rulebook, and return whether it counts as a fault."""
        rule = RULES[breach.rule]
        if self.policy.take_breach is not None:
            self.policy.take_breach(breach)
            return True
        is_translated = getattr(self.meaning, "is_translated", False)
        if rule.finding == "" or (is_translated and not rule.is_universal):
            return False
        evidence = sorted({breach.index, *breach.evidence} - {self.event.index})
        shown_by = f" (see {', '.join(f'#{index}' for index in evidence)})" if evidence else ""
        needs = (self.ranks or "messages") if rule.needs == "ranks" else rule.needs
        name, text = rule.finding or breach.rule, breach.text + shown_by
        self.needing[needs].about(self.event, name, text, rule.is_fault, breach.rid, evidence)
        return rule.is_fault

    def conclude(self, findings: Findings, ranks: int, ending: CaptureEnd) -> None:
        for needs, found in self.needing.items():
            excuse = ""
            if needs == "start":
                excuse = _MISSED if ending.is_partial else ""
            elif needs != "row" and ending.has_hidden_gaps:
                excuse = "the capture lacks messages, which may explain it"
            # Those that were passed on at once are not repeated while the traffic goes on.
            if ending.is_final if isinstance(needs, str) else needs >= ranks:
                findings.absorb(found, excuse)

    def _pass_on(self, finding: Finding, is_excused: bool = False) -> None:
        if self.policy.take_finding is not None:
            if is_excused:
                finding = replace(finding, text=f"{finding.text}; {_MISSED}", is_fault=False)
            self.policy.take_finding(replace(finding, frontend=self.frontend))
