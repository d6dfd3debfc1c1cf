"""The plots' values over time, in bounded memory."""

import math
import operator
from collections.abc import Callable
from typing import Generic, TypeAlias, TypeVar

from ts_wire.observer.records import RequestRecord

_Value = TypeVar("_Value")
# A length in seconds, and the key of the request that waited.
_Wait: TypeAlias = tuple[float, int]
# As many dots of one colour as the latency plot has room for.
_MOST_DOTS = 256


class Series(Generic[_Value]):
    """Combines values in buckets of time, which double in width whenever there are too many."""

    def __init__(
        self, combine: Callable[[_Value, _Value], _Value], most: int, width: float = 0.001
    ) -> None:
        self.width = width
        self.buckets: dict[int, _Value] = {}
        self._combine, self._most = combine, most

    def add(self, time: float, value: _Value) -> None:
        bucket = time // self.width
        if math.isfinite(bucket):
            self._put(int(bucket), value)
            self._widen()

    def thinned(self, most: int) -> "Series[_Value]":
        series = Series(self._combine, most, self.width)
        series.buckets = dict(self.buckets)
        series._widen()
        return series

    def _put(self, bucket: int, value: _Value) -> None:
        before = self.buckets.get(bucket)
        self.buckets[bucket] = value if before is None else self._combine(before, value)

    def _widen(self) -> None:
        while len(self.buckets) > self._most:
            narrow, self.buckets = self.buckets, {}
            self.width *= 2
            for bucket, value in narrow.items():
                self._put(bucket // 2, value)


class Plots:
    """The tokens in each bucket, and its worst wait of each kind."""

    def __init__(self) -> None:
        self.tokens: Series[int] = Series(operator.add, 8192)
        self.waits: dict[str, Series[_Wait]] = {
            name: Series(max, 4096) for name in ("first_token", "usual_gap", "longest_gap")
        }

    def add_waits(self, key: int, request: RequestRecord) -> None:
        """Put each wait at the time at which it ended, or at which the capture did."""
        if request.start is None or request.duration is None:
            return
        end = request.start + request.duration
        first = request.duration if request.is_whole and not request.tokens else request.first_token
        if first:
            self.waits["first_token"].add(request.start + first, (first, key))
        if request.usual_gap is not None:
            self.waits["usual_gap"].add(end, (request.usual_gap, key))
        if request.longest_gap is not None:
            stall = max(request.stalls, key=lambda each: each.end - each.start, default=None)
            is_that_stall = stall and stall.end - stall.start <= request.longest_gap * 1.001
            time = stall.end if stall and is_that_stall else end
            self.waits["longest_gap"].add(time, (request.longest_gap, key))

    def keys_of_dots(self) -> list[list[int]]:
        """Return for each kind of wait the requests behind its unzoomed dots, worst first."""
        dots = (series.thinned(_MOST_DOTS).buckets.values() for series in self.waits.values())
        return [[key for _, key in sorted(waits, reverse=True)] for waits in dots]

    def keys(self) -> set[int]:
        return {key for series in self.waits.values() for _, key in series.buckets.values()}

    def to_json(self) -> dict[str, object]:
        tokens = {"width": self.tokens.width, "buckets": list(self.tokens.buckets.items())}
        data: dict[str, object] = {"tokens": tokens}
        for name, series in self.waits.items():
            buckets = [(at, round(wait, 6), key) for at, (wait, key) in series.buckets.items()]
            data[name] = {"width": series.width, "buckets": buckets}
        return data
