"""Which engines a frontend has, and what has befallen them.

How it works. An output names its engine, or its connection does. An input often does not:

- On the gateway link each engine has an input connection, which names it only when it opens. After
  a late start the engine goes by that connection, until an answer shows its number.
- On the internal link an input goes to all ranks or to any. It is then with the *pool*, a stand-in
  whose state the ranks share. While only one rank is known, the pool is that rank.
"""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ts_wire.observer.events import Ending, Event, is_addressed
from ts_wire.observer.reporter import Reporter
from ts_wire.observer.state import ObservedState
from ts_wire.observer.weights import HeldWeights

if TYPE_CHECKING:
    from ts_wire.observer.request import ObservedRequest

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


class ObservedEngine:
    """One engine, or the pool.

    Attributes:
        peer: Its end of the output connection.
        heard: Its latest row or reply.
        is_tied: It is known which inputs go to it.
    """

    def __init__(self, number: int | None, state: ObservedState, is_tied: bool = False) -> None:
        self.number, self.state, self.is_tied = number, state, is_tied
        self.peer: str | None = None
        self.heard: Event | None = None
        self.requests: dict[str, ObservedRequest] = {}
        self.weights = HeldWeights()

    def take(self, request: "ObservedRequest") -> None:
        del request.engine.requests[request.rid]
        request.engine, self.requests[request.rid] = self, request


class Engines:
    """The engines of one frontend.

    Attributes:
        present: Those that have been heard or have registered, by number.
        certain: How many answer a broadcast, or 0 if that is not sure.
        most_replies: The most that one broadcast has got.
    """

    def __init__(self, reporter: Reporter) -> None:
        self.pool = ObservedEngine(None, ObservedState(reporter, None))
        self.present: dict[int | None, ObservedEngine] = {}
        self.is_gateway_link = self.joined_late = False
        self.troubles: deque[Trouble] = deque(maxlen=_TROUBLES_KEPT)
        self.most_replies = 1
        self.certain = reporter.policy.engines or 0
        self._reporter = reporter
        # By number, and by the engine's end of the input connection.
        self._known: dict[Hashable, ObservedEngine] = {}
        self._registered: set[Hashable] = set()
        self._connected: set[str | None] = set()
        self._most_connected = 0

    def all(self) -> list[ObservedEngine]:
        return list(dict.fromkeys([*self._known.values(), self.pool]))

    def states(self) -> list[ObservedState]:
        return list(dict.fromkeys(each.state for each in self.all()))

    def so_far(self) -> int:
        """Return how many engines answer a broadcast, as far as the capture has shown."""
        return self.certain or max(self.most_replies, len(self.present), self._most_connected)

    def in_the_end(self, ending: Ending, by_replies: int) -> int:
        connections = ending.connections or self._most_connected
        return self.certain or max(connections, by_replies, len(self.present), 1)

    def get(self, key: int | str | None) -> ObservedEngine:
        """Return the engine with this number or input connection, or for None the pool."""
        engine = self._known.get(key)
        if engine is not None or key is None or len(self._known) >= _MOST_ENGINES:
            return engine or self.pool
        number = key if isinstance(key, int) else None
        state = ObservedState(self._reporter, number) if self.is_gateway_link else self.pool.state
        engine = self._known[key] = ObservedEngine(number, state)
        return engine

    def addressee(self, event: Event) -> ObservedEngine:
        """Return whom an input goes to, and give the event its engine if that is known."""
        if not is_addressed(event):
            return self.pool
        self.is_gateway_link = True
        engine = self.get(event.message.peer if event.engine is None else event.engine)
        if engine is not self.pool:
            event.engine, engine.is_tied = engine.number, engine.number is not None
        return engine

    def speaker(self, event: Event) -> ObservedEngine:
        """Return whom an output comes from, and note that it was heard."""
        engine = self.present.get(event.engine)
        if engine is None:
            self.is_gateway_link |= hasattr(event.value, "engine_index")
            engine = self._arrive(event.engine)
        engine.heard, engine.peer = event, event.message.peer
        return engine

    def tie(self, speaker: ObservedEngine, addressee: ObservedEngine) -> ObservedEngine:
        """Note that one answers what was sent to the other. Return what now stands for it."""
        if speaker.number is None or speaker.is_tied:
            return speaker
        speaker.is_tied = True
        if addressee is self.pool:
            speaker.state = addressee.state
            if self.so_far() > 1:
                return speaker
        if addressee.number is not None:
            return speaker
        addressee.number, addressee.is_tied = speaker.number, True
        addressee.heard, addressee.peer = speaker.heard, speaker.peer
        if addressee is not self.pool:
            addressee.state.likely.engine = speaker.number
        for request in list(speaker.requests.values()):
            addressee.take(request)
        self._known[speaker.number] = self.present[speaker.number] = addressee
        return addressee

    def register(self, number: int | None, identity: Hashable) -> None:
        if len(self._registered) >= _MOST_ENGINES:
            return
        self.is_gateway_link = True
        self._registered.add(identity if number is None else number)
        # After a late start, an engine that restarts is not the only one.
        if not self._reporter.policy.engines and not self.joined_late:
            self.certain = len(self._registered)
        if number not in self.present:
            self._arrive(number)

    def restart(self, engine: ObservedEngine) -> None:
        """Note that a fresh engine has taken this one's place, or will."""
        old = engine.state
        old.likely.enter("unknown")
        fresh = ObservedState(self._reporter, old.likely.engine, is_fresh=True)
        engine.weights = HeldWeights()
        for each in self.all() if old is self.pool.state else [engine]:
            if each.state is old:
                each.state = fresh

    def last_heard(self, number: int | None) -> Event | None:
        """Return an engine's latest message. For None, or if outputs are unnamed, that of any."""
        engine = self.present.get(number)
        if engine is not None and engine.heard is not None:
            return engine.heard
        if number is not None and (self.pool.heard is None or self.pool.number is not None):
            return None
        heard = (each.heard for each in self.all() if each.heard is not None)
        return max(heard, key=lambda event: event.index, default=None)

    def connect(self, kind: str, socket: str | None, peer: str | None) -> None:
        self.joined_late |= kind == "joined"
        if socket != "output":
            return
        if kind == "closed":
            self._connected.discard(peer)
        elif kind != "gap" and len(self._connected) < _MOST_ENGINES:
            self._connected.add(peer)
            self._most_connected = max(self._most_connected, len(self._connected))

    def trouble_after(
        self, index: int, number: int | None, heard_at: float | None = None
    ) -> Trouble | None:
        """Return the first thing to befall an engine since a message.

        What was outlived does not count: `heard_at` is the time of a later sign of life.
        """
        later = [
            each
            for each in self.troubles
            if each.index > index
            and (each.engine is None or number in (None, each.engine))
            and not each.is_before(heard_at)
        ]
        # Between the same two messages, what was lost comes before a hang-up.
        return min(later, key=lambda each: (each.index, not each.is_gap), default=None)

    def is_cut_short(self, ending: Ending) -> bool:
        """Return whether the traffic went on after the capture, so that things are under way."""
        return ending.is_stopped or bool(self._connected)

    def _arrive(self, number: int | None) -> ObservedEngine:
        engine = self.get(number)
        if engine is self.pool:
            return engine
        self.present[number] = engine
        if self.pool.number is not None:
            # The pool stood for the only rank. What has not begun may be with this one instead.
            first, self.pool = self.pool, ObservedEngine(None, self.pool.state)
            for request in [each for each in first.requests.values() if not each.outputs]:
                self.pool.take(request)
        return engine if self.is_gateway_link else self.tie(engine, self.pool)


def engine_name(number: int | None) -> str:
    return "an engine" if number is None else f"engine {number}"
