"""The stretches in which an engine holds its requests: draining, paused, asleep or loading."""

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from ts_wire.observer.events import Entry
from ts_wire.observer.records import Observer, StateRecord
from ts_wire.observer.referee import Standing
from ts_wire.wording import printable

_HOLDS_KEPT = 64
_MOST_LANES = 4096


class Holds:
    """Turns the changes of each lane's standing into records, and keeps the latest ones.

    Attributes:
        last_index: The latest message that ended a stretch.
        current: By lane, the stretch that it is in.
        standings: By lane, as last seen.
    """

    def __init__(self, frontend: int, observe: Observer | None) -> None:
        self.last_index = 0
        self.current: dict[Hashable, StateRecord] = {}
        self._frontend, self._observe = frontend, observe
        self.standings: dict[Hashable, Standing] = {}
        self._past: deque[tuple[Hashable, StateRecord]] = deque(maxlen=_HOLDS_KEPT)

    def update(
        self, entry: Entry, lane: Hashable, engine: int | None, standing: Standing | None
    ) -> None:
        """Take a lane's standing after a message. None is that of an engine that is gone."""
        if standing is None:
            self.standings.pop(lane, None)
        elif len(self.standings) > _MOST_LANES:
            return
        else:
            self.standings[lane] = standing
        state: Any = standing and standing.phase
        detail = (", ".join(standing.released) or standing.mode or "") if standing else ""
        before = self.current.get(lane)
        if before is not None and (before.state, before.detail) == (state, detail):
            return
        if before is not None:
            del self.current[lane]
            before.engine = engine
            self.close(entry, lane, before)
        if standing is not None and state in ("draining", "paused", "asleep"):
            index = standing.since or entry.index
            self.current[lane] = self.open(state, detail, engine, index, entry.elapsed)

    def open(
        self, state: Any, detail: str, engine: int | None, index: int, start: float | None
    ) -> StateRecord:
        return StateRecord(
            state=state,
            frontend=self._frontend,
            engine=engine,
            detail=printable(detail[:80]),
            index=index,
            last_index=None,
            start=start,
            end=None,
        )

    def close(self, entry: Entry, lane: Hashable, hold: StateRecord) -> None:
        hold.last_index = self.last_index = entry.index
        hold.end = entry.elapsed
        self._past.append((lane, hold))
        if self._observe is not None:
            self._observe(hold)

    def during(self, lane: Hashable, index: int, now: float | None) -> Iterator[StateRecord]:
        """Yield a lane's stretches since a message. One that lasts is given as ending now."""
        if self.last_index > index:
            yield from (h for at, h in self._past if at == lane and (h.last_index or 0) > index)
        yield from self.lasting(lane, now)

    def lasting(self, lane: Hashable, now: float | None) -> Iterator[StateRecord]:
        if lane in self.current:
            yield replace(self.current[lane], end=now)


def overlap(hold: StateRecord, start: float, end: float) -> float:
    if hold.start is None or hold.end is None:
        return 0.0
    return max(0.0, min(end, hold.end) - max(start, hold.start))


def hold_text(hold: StateRecord) -> str:
    if hold.state == "asleep":
        return f"the engine was asleep ({hold.detail} released)"
    what = "loading weights" if hold.state == "loading" else hold.state
    return f"the engine was {what}" + (f" ({hold.detail})" if hold.detail else "")
