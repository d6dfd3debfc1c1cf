"""Finds the gaps in the sequence numbers of KV events."""

from collections.abc import Hashable

from ts_wire.capture.dialects import shapes
from ts_wire.capture.frontends.entry import Entry
from ts_wire.observer.findings import Findings
from ts_wire.observer.meanings import CacheEvents
from ts_wire.text import counted

_MOST_STREAMS = 4096


class EventSequences:
    """Each rank counts its batches up by one, and each subscriber gets its own copy of them."""

    def __init__(self) -> None:
        self.findings = Findings()
        self._latest: dict[Hashable, tuple[int, int]] = {}

    def add(self, entry: Entry, events: CacheEvents) -> None:
        message = entry.message
        number = shapes.sequence_of(message.frames)
        stream = message.address, message.peer, message.frames[0], events.rank
        if number is None or (len(self._latest) >= _MOST_STREAMS and stream not in self._latest):
            return
        before, index = self._latest.get(stream, (number - 1, 0))
        self._latest[stream] = number, entry.index
        if number > before + 1:
            first, last = before + 1, number - 1
            which = f"number {first}" if first == last else f"numbers {first} to {last}"
            text = (
                f"KV events have a gap at sequence {which}: a subscriber has missed "
                f"{counted(last - before, 'batch', 'batches')}, so its view of the cache is stale"
            )
            self.findings.about(entry, "kv-gap", text, evidence=[index])
        elif number <= before:
            text = f"KV events go back from sequence number {before} to {number}: "
            text += "the publisher has restarted, or replays them"
            self.findings.about(entry, "kv-restart", text, is_fault=False, evidence=[index])
