"""Recognises a request that is seen again on its way to the ranks.

With data-parallel ranks a controller takes each request from the frontend and forwards it, so a
capture of that host holds it on several connections. Equal requests may also simply be sent twice.
So they are counted: the third flush on one connection is the same as the third on another.
"""

from collections import Counter
from collections.abc import Hashable
from typing import TypeAlias

from ts_wire.capture.frontends.entry import Entry
from ts_wire.observer.meanings import Jobs

# All copies of one request share one such set: the conversations that have taken it.
Takers: TypeAlias = set[int]

_MOST_REMEMBERED = 8192
_LAG_KEPT = 64
# After this many seconds nothing is still being forwarded, so the counts start again.
_FORWARDING_TIME = 5.0


class _Repeats:
    __slots__ = ("counts", "elapsed", "takers")

    def __init__(self) -> None:
        self.counts: Counter[Hashable] = Counter()
        self.takers: dict[int, Takers] = {}
        self.elapsed = 0.0


class Copies:
    def __init__(self) -> None:
        # Two generations, so that the most recent are remembered in bounded memory.
        self._recent: dict[Hashable, _Repeats] = {}
        self._earlier: dict[Hashable, _Repeats] = {}

    def takers_of(self, entry: Entry) -> Takers:
        message, meaning, now = entry.message, entry._meaning, entry.elapsed or 0.0
        # The controller may add to a job, so that goes by its id.
        is_job = isinstance(meaning, Jobs) and len(meaning.requests) == 1
        key = str(entry.rids) if is_job else hash(message.frames[0])
        repeats = self._recent.get(key) or self._earlier.get(key)
        if repeats is None or now - repeats.elapsed > _FORWARDING_TIME:
            repeats = _Repeats()
        if len(self._recent) >= _MOST_REMEMBERED:
            self._earlier, self._recent = self._recent, {}
        self._recent[key], repeats.elapsed = repeats, now
        connection = message.address, message.peer
        number = repeats.counts[connection] = repeats.counts[connection] + 1
        repeats.takers.pop(number - _LAG_KEPT, None)
        return repeats.takers.setdefault(number, set())
