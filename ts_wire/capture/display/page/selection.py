"""What a page keeps of a capture of any size, in bounded memory."""

import heapq
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Generic, TypeVar

from ts_wire.observer.records import CallRecord, RequestRecord, StateRecord

_Record = TypeVar("_Record")
# A record's claim to one of a contest's places. The highest win, and None does not compete.
_Score = Callable[[_Record], float | None]
_MOST_BUCKETS = 8192
_ORDINARY_ENDINGS = ("stop", "length")


class Shortlist(Generic[_Record]):
    """Keeps the winners of some contests, and an even sample of all records to set them against."""

    def __init__(self, sample_size: int, *contests: tuple[int, _Score[_Record]]) -> None:
        """A contest is its number of places, and its score."""
        self.count = 0
        # Seeded, so that a capture always gives the same page.
        draw = random.Random(0).random
        self._contests = [*contests, (sample_size, lambda _: draw())]
        self._winners: list[list[tuple[float, int, _Record]]] = [[] for _ in self._contests]

    def add(self, record: _Record) -> None:
        self.count += 1
        for (places, score_of), winners in zip(self._contests, self._winners, strict=True):
            score = score_of(record)
            if score is not None:
                # Of equal scores the earlier wins, since a cause comes before its effects.
                enter = heapq.heappush if len(winners) < places else heapq.heappushpop
                enter(winners, (score, -self.count, record))

    def __iter__(self) -> Iterator[_Record]:
        """Yield each contest's best, then each one's second best, and so on; the sample last."""
        *contests, sample = (sorted(winners, reverse=True) for winners in self._winners)
        ranked = [winner for tier in zip_longest(*contests) for winner in tier if winner] + sample
        return iter({number: record for _, number, record in ranked}.values())


def of_requests() -> Shortlist[RequestRecord]:
    return Shortlist(
        2500,
        (1500, lambda request: -request.index if request.is_faulty else None),
        (300, lambda request: request.index if request.is_faulty else None),
        (400, lambda request: -request.index if request.stalls else None),
        (400, lambda each: None if each.ending in _ORDINARY_ENDINGS else each.duration or 0),
        (400, lambda request: request.duration),
        (400, lambda request: request.first_token),
        (400, lambda request: request.longest_gap),
    )


def of_calls() -> Shortlist[CallRecord]:
    return Shortlist(
        1500,
        (600, lambda call: -call.index if call.outcome == "refused" else None),
        (600, lambda call: -call.index if call.outcome == "unanswered" else None),
        (300, lambda call: None if call.outcome == "ok" else call.index),
        (300, _length),
    )


def of_states() -> Shortlist[StateRecord]:
    return Shortlist(
        3000, (1000, lambda band: 0 if band.last_index is None else None), (1000, _length)
    )


def _length(record: CallRecord | StateRecord) -> float | None:
    return None if record.start is None or record.end is None else record.end - record.start


class Series:
    """Values over time, combined in buckets that double in width whenever there are too many."""

    def __init__(self, combine: Callable[[float, float], float]) -> None:
        self._combine = combine
        self._width = 0.001
        self._buckets: dict[float, float] = defaultdict(int)

    def add(self, time: float, value: float) -> None:
        bucket = time // self._width
        if not math.isfinite(bucket):
            return
        self._buckets[bucket] = self._combine(self._buckets[bucket], value)
        while len(self._buckets) > _MOST_BUCKETS:
            narrow, self._buckets = self._buckets, defaultdict(int)
            self._width *= 2
            for bucket, value in narrow.items():
                self._buckets[bucket // 2] = self._combine(self._buckets[bucket // 2], value)

    def to_json(self) -> dict[str, object]:
        buckets = [[int(bucket), round(value, 6)] for bucket, value in self._buckets.items()]
        return {"width": self._width, "buckets": buckets}
