"""Counts, bytes and latencies by type, in bounded memory."""

from dataclasses import dataclass, field

from ts_wire.capture.conversation.entry import Entry
from ts_wire.capture.display.summaries import call_name

_MOST_SAMPLES = 8192
_MOST_TYPES = 500
_OTHERS = "(others)"


class Latencies:
    """Keeps every value at first, and an evenly thinned sample of them later."""

    __slots__ = ("_samples", "_stride", "count", "longest")

    def __init__(self) -> None:
        self.count = 0
        self.longest = float("-inf")
        self._samples: list[float] = []
        self._stride = 1

    def add(self, seconds: float) -> None:
        if seconds > self.longest:
            self.longest = seconds
        if not self.count % self._stride:
            self._samples.append(seconds)
            if len(self._samples) > _MOST_SAMPLES:
                # An odd stride does not lock onto one of two ranks that answer in turn.
                self._samples, self._stride = self._samples[::3], self._stride * 3
        self.count += 1

    def quantile(self, share: float) -> float:
        ordered = sorted(self._samples)
        position = share * (len(ordered) - 1)
        below, above = ordered[int(position)], ordered[min(int(position) + 1, len(ordered) - 1)]
        return below + (above - below) * (position % 1)


@dataclass(slots=True)
class Row:
    count: int = 0
    size: int = 0
    latencies: Latencies = field(default_factory=Latencies)


class Stats:
    """A row for each tag, and for each method of `ControlCall`. Latencies go to the request's."""

    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}

    def add(self, entry: Entry) -> None:
        name = entry.tag if entry.tag != "ControlCall" else call_name(entry.value)
        row = self.rows.get(name) or self._new_row(name)
        row.count += 1
        for frame in entry.message.frames:
            row.size += len(frame)
        for name, seconds in entry.timings:
            (self.rows.get(name) or self._new_row(name)).latencies.add(seconds)

    def _new_row(self, name: str) -> Row:
        return self.rows.setdefault(name if len(self.rows) < _MOST_TYPES else _OTHERS, Row())
