"""Which engines a frontend has, what has happened to them, and how the capture ends."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from ts_wire.observer.events import ConnectionChange, Entry

_MOST_ENGINES = 4096
_TROUBLES_KEPT = 64


@dataclass(frozen=True, slots=True)
class Trouble:
    """Something after which an answer that was due may never come.

    Attributes:
        index: The message that shows it, or else the next one.
        engine: None if it may concern any.
        is_gap: It is the capture that failed, so nobody is to blame.
    """

    index: int
    elapsed: float | None
    engine: int | None
    text: str
    is_gap: bool = False

    def is_before(self, time: float | None) -> bool:
        """A gap is noticed with the next message, and a connection closes after its last."""
        if time is None or self.elapsed is None:
            return False
        return self.elapsed <= time if self.is_gap else self.elapsed < time


class Ending(NamedTuple):
    """How a capture ends.

    Attributes:
        time: Seconds since its first message.
        is_stopped: `time` is when it was stopped, which may be long after its last message.
        is_partial: It joined late, or lacks messages.
        has_hidden_gaps: It lacks messages, and does not say where.
        connections: How many engines were connected at once, if it counted them.
    """

    time: float | None
    is_stopped: bool = False
    is_partial: bool = False
    has_hidden_gaps: bool = False
    connections: int = 0

    def since(self, elapsed: float | None) -> float | None:
        return None if self.time is None or elapsed is None else self.time - elapsed


class Engines:
    """The engines of one frontend.

    A *lane* is what shares one state: an engine on the gateway link, or (None) all the ranks of
    the internal link. Inputs name their engine only when a connection opens, so after a late start
    a lane goes by the connection's address, until an answer shows which engine that is.

    Attributes:
        peers: The engines that were heard, with their addresses.
        heard: The latest message from each.
        lanes: By engine, once that is sure.
        most_replies: The most that one broadcast has got.
    """

    def __init__(self, given: int | None) -> None:
        self.peers: dict[int, str | None] = {}
        self.heard: dict[int | None, Entry] = {}
        self.lanes: dict[int | None, Hashable] = {}
        self.is_gateway_link = self.joined_late = False
        self.troubles: deque[Trouble] = deque(maxlen=_TROUBLES_KEPT)
        self.most_replies = 1
        self.certain = given or 0
        self._is_given = bool(given)
        self._registered: set[Hashable] = set()
        self._engine_at: dict[Hashable, int] = {}
        self._connected: set[str | None] = set()
        self._most_connected = 0

    def so_far(self) -> int:
        """Return how many engines answer a broadcast, as far as the capture has shown."""
        return self.certain or max(self.most_replies, len(self.peers), self._most_connected)

    def in_the_end(self, ending: Ending, by_replies: int) -> int:
        connections = ending.connections or self._most_connected
        return self.certain or max(connections, by_replies, len(self.peers), 1)

    def register(self, engine: int | None, identity: Hashable) -> None:
        if len(self._registered) >= _MOST_ENGINES:
            return
        self.is_gateway_link = True
        self._registered.add(identity if engine is None else engine)
        # After a late start, an engine that restarts is not the only one.
        if not self._is_given and not self.joined_late:
            self.certain = len(self._registered)
        if engine is not None:
            self.peers.setdefault(engine, None)

    def hear(self, entry: Entry) -> None:
        engine = entry.engine
        if len(self.heard) < _MOST_ENGINES:
            self.heard[engine] = entry
            if engine is not None:
                self.peers[engine] = entry.message.peer

    def last_heard(self, engine: int | None) -> Entry | None:
        """Return an engine's latest message; for None, that of any."""
        if engine in self.heard and engine is not None:
            return self.heard[engine]
        if engine is not None and None not in self.heard:
            return None
        return max(self.heard.values(), key=lambda entry: entry.index, default=None)

    def lane_to(self, entry: Entry) -> Hashable:
        """Return the lane that an input goes to, and give the entry its engine if that is known."""
        frames = entry.message.frames
        if len(frames) < 2 or len(frames[0]) != 1:
            return None
        self.is_gateway_link = True
        if entry.engine is not None:
            return entry.engine
        entry.engine = self._engine_at.get(entry.message.peer)
        return entry.message.peer

    def lane_of(self, engine: int | None) -> Hashable:
        return self.lanes.get(engine, engine if self.is_gateway_link else None)

    def engine_of(self, lane: Hashable) -> int | None:
        return lane if isinstance(lane, int) else self._engine_at.get(lane)

    def tie(self, engine: int | None, lane: Hashable) -> None:
        """Note that this engine answers what was sent on that lane."""
        if len(self.lanes) < _MOST_ENGINES:
            self.lanes[engine] = lane
            if isinstance(lane, str) and engine is not None:
                self._engine_at[lane] = engine

    def connect(self, change: ConnectionChange) -> None:
        self.joined_late |= change.kind == "joined"
        if change.socket != "output":
            return
        if change.kind == "closed":
            self._connected.discard(change.peer)
        elif change.kind != "gap" and len(self._connected) < _MOST_ENGINES:
            self._connected.add(change.peer)
            self._most_connected = max(self._most_connected, len(self._connected))

    def trouble_after(
        self, index: int, engine: int | None, heard_at: float | None = None
    ) -> Trouble | None:
        """Return the first thing to befall an engine since a message.

        What was outlived does not count: `heard_at` is the time of a later sign of life.
        """
        later = [
            each
            for each in self.troubles
            if each.index > index
            and (each.engine is None or engine in (None, each.engine))
            and not each.is_before(heard_at)
        ]
        # Between the same two messages, what was lost comes before a hang-up.
        return min(later, key=lambda each: (each.index, not each.is_gap), default=None)

    def is_cut_short(self, ending: Ending) -> bool:
        """Return whether the traffic went on after the capture, so that things are under way."""
        return ending.is_stopped or bool(self._connected)


def engine_name(engine: int | None) -> str:
    return "an engine" if engine is None else f"engine {engine}"
