"""Quantiles in bounded memory."""

_MOST_SAMPLES = 8192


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
