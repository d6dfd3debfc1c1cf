"""Counts, bytes and latencies by type, and the percentiles of requests, in bounded memory."""

from dataclasses import dataclass, field
from typing import final

from ts_wire.capture.conversation.entry import Entry
from ts_wire.capture.conversation.records import RequestRecord
from ts_wire.capture.dialects.meanings import Question

_MOST_SAMPLES = 8192
_MOST_TYPES = 500
_OTHERS = "(others)"
_MEASURES = (
    *("prompt_tokens", "tokens", "first_token", "usual_gap", "longest_gap", "paused", "duration"),
)
_SHARES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


class Latencies:
    """Keeps every value at first, and an evenly thinned sample of them later."""

    __slots__ = ("_most", "_samples", "_stride", "count", "longest")

    def __init__(self, most: int = _MOST_SAMPLES) -> None:
        self._most = most
        self.count = 0
        self.longest = float("-inf")
        self._samples: list[float] = []
        self._stride = 1

    def add(self, seconds: float) -> None:
        if seconds > self.longest:
            self.longest = seconds
        if not self.count % self._stride:
            self._samples.append(seconds)
            if len(self._samples) > self._most:
                # An odd stride does not lock onto one of two ranks that answer in turn.
                self._samples, self._stride = self._samples[::3], self._stride * 3
        self.count += 1

    def quantile(self, share: float) -> float:
        ordered = sorted(self._samples)
        position = share * (len(ordered) - 1)
        below, above = ordered[int(position)], ordered[min(int(position) + 1, len(ordered) - 1)]
        return below + (above - below) * (position % 1)


@dataclass(slots=True)
class Totals:
    count: int = 0
    size: int = 0
    latencies: Latencies = field(default_factory=Latencies)


class Stats:
    """A row for each tag, and for each method called by name. Latencies go to the request's."""

    def __init__(self) -> None:
        self.rows: dict[str, Totals] = {}

    def add(self, entry: Entry) -> None:
        meaning = entry._meaning
        name = meaning.name if type(meaning) is Question else entry.tag
        row = self.rows.get(name) or self._new_row(name)
        row.count += 1
        for frame in entry.message.frames:
            row.size += len(frame)
        for name, seconds in entry.timings:
            (self.rows.get(name) or self._new_row(name)).latencies.add(seconds)

    def _new_row(self, name: str) -> Totals:
        return self.rows.setdefault(name if len(self.rows) < _MOST_TYPES else _OTHERS, Totals())


@final
class RequestStats:
    """The percentiles of requests. Above 8,192 of them, all but `max` come from an even sample."""

    def __init__(self) -> None:
        self._measures = {name: Latencies() for name in _MEASURES}

    def add(self, record: RequestRecord) -> None:
        """Count a request in. One whose start or end is missing adds nothing to the totals."""
        is_complete = record.is_whole and record.ending != "unfinished"
        for name, values in self._measures.items():
            value = getattr(record, name)
            if value is not None and (is_complete or name not in ("tokens", "duration")):
                values.add(value)

    def percentiles(self) -> dict[str, dict[str, float]]:
        """Return `p50`, `p90`, `p99` and `max`, for each number in the records that has any."""
        return {
            name: {key: values.quantile(share) for key, share in _SHARES.items()}
            | {"max": values.longest}
            for name, values in self._measures.items()
            if values.count
        }
