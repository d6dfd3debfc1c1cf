"""Counts, bytes and latencies by type, and the percentiles of requests, in bounded memory."""

from dataclasses import dataclass, field
from typing import final

from ts_wire.capture.frontends.entry import Entry
from ts_wire.observer.latencies import Latencies
from ts_wire.observer.meanings import CallSent
from ts_wire.observer.records import RequestRecord

_MOST_TYPES = 500
_OTHERS = "(others)"
_MEASURES = (
    *("prompt_tokens", "tokens", "first_token", "usual_gap", "longest_gap", "paused", "duration"),
)
_SHARES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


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
        name = meaning.name if type(meaning) is CallSent else entry.tag
        row = self.rows.get(name) or self._new_row(name)
        row.count += 1
        for frame in entry.message.frames:
            row.size += len(frame)
        if entry.timings:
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
