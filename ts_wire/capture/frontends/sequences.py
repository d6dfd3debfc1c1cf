"""Finds the gaps in the sequence numbers of KV events."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from ts_wire.capture.dialects import shapes
from ts_wire.capture.frontends.entry import Entry
from ts_wire.observer.findings import Finding, Findings
from ts_wire.observer.meanings import CacheEvents
from ts_wire.text import counted

_MOST_STREAMS = 4096
_MOST_OPEN_GAPS = 16


@dataclass(slots=True)
class _Gap:
    """Numbers that a subscriber has missed. A replay takes them off the front."""

    rank: int | None
    missing: range
    index: int
    elapsed: float | None
    before: int


class EventSequences:
    """Each rank counts its batches up by one, and each subscriber gets its own copy of them."""

    def __init__(self, take_finding: Callable[[Finding], None] | None) -> None:
        self._findings = Findings(take_finding)
        # The latest number and its message, for each connection and for each publisher as a whole.
        self._latest: dict[Hashable, tuple[int, int]] = {}
        self._gaps: list[_Gap] = []

    def add(self, entry: Entry, events: CacheEvents) -> None:
        message, envelope = entry.message, shapes.envelope_of(entry.message.frames)
        number, publisher = envelope.sequence, (message.address, envelope.topic, events.rank)
        if number is None:
            return
        # A replay comes from another socket of the publisher, and may lack the topic.
        for gap in self._gaps:
            if number in gap.missing[:1] and gap.rank == events.rank:
                gap.missing = gap.missing[1:]
                self._gaps = [each for each in self._gaps if each.missing]
                return
        if len(self._latest) >= _MOST_STREAMS:
            self._latest.clear()
        newest, newest_index = self._latest.get(publisher, (number - 1, 0))
        # A subscriber that reconnects has a new address, and should go on where the last one was.
        fresh = (min(newest, number - 1), newest_index)
        before, index = self._latest.get((publisher, message.peer), fresh)
        self._latest[publisher, message.peer] = number, entry.index
        if number > newest or number <= before:
            self._latest[publisher] = number, entry.index
        if number > before + 1:
            missing = range(before + 1, number)
            self._gaps.append(_Gap(events.rank, missing, entry.index, entry.elapsed, index))
            if len(self._gaps) > _MOST_OPEN_GAPS:
                _report(self._findings, self._gaps.pop(0))
        elif number <= before:
            text = f"KV events go back from sequence number {before} to {number}: "
            text += "the publisher has restarted, or replays them"
            self._findings.about(entry, "kv-restart", text, is_fault=False, evidence=[index])

    def conclude(self, findings: Findings, has_gaps: bool, is_final: bool) -> None:
        own = Findings()
        if is_final:
            own.absorb(self._findings)
        for gap in self._gaps:
            _report(own, gap)
        findings.absorb(own, "or else the capture has" if has_gaps else "")


def _report(findings: Findings, gap: _Gap) -> None:
    first, last = gap.missing.start, gap.missing.stop - 1
    which = f"number {first}" if first == last else f"numbers {first} to {last}"
    text = (
        f"KV events have a gap at sequence {which}: a subscriber has missed "
        f"{counted(last - first + 1, 'batch', 'batches')}, so its view of the cache is stale"
    )
    findings.about(gap, "kv-gap", text, evidence=[gap.before])
