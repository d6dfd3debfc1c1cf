"""Which engines a frontend has, and what has befallen them.

How it works. An output names its engine, or its connection does. An input often does not:

- On the gateway link each engine has an input connection, which names it only when it opens. After
  a late start the engine goes by that connection, until an answer shows its number.
- On the internal link an input goes to all ranks or to any. It is then with the *pool*, a stand-in
  whose state the ranks share. While only one rank is known, the pool is that rank.
"""

import copy
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ts_wire.observer.events import CaptureEnd, Change, Event, is_addressed
from ts_wire.observer.reporter import Reporter
from ts_wire.observer.silence import Silence
from ts_wire.observer.state import ObservedState
from ts_wire.observer.weights import HeldWeights
from ts_wire.wording import printable

if TYPE_CHECKING:
    from ts_wire.observer.request import ObservedRequest

_MOST_ENGINES = 4096
_TROUBLES_KEPT = 64


@dataclass(frozen=True, slots=True)
class Trouble:
    """Something after which an answer that was due may never come.

    Attributes:
        index: The message that shows it, or else the next one.
        engine: As in `ObservedEngine.key`. None if it may concern any.
        is_gap: It is the capture that failed, so nobody is to blame.
    """

    index: int
    elapsed: float | None
    engine: int | str | None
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
        inlet, peer: Its ends of the input and of the output connection.
        heard: Its latest row or reply.
        is_tied: It is known which inputs go to it.
        last_answered: The number of the latest call that it has answered.
        twins: The same engine as each frontend sees it, this one too. They share one `silence`.
        death: What showed that it is gone.
    """

    def __init__(self, number: int | None, state: ObservedState, inlet: str | None = None) -> None:
        self.number, self.state, self.inlet = number, state, inlet
        self.peer: str | None = None
        self.is_tied = False
        self.heard: Event | None = None
        self.tokens = self.last_answered = 0
        self.twins = [self]
        self.death: Trouble | None = None
        self.requests: dict[str, ObservedRequest] = {}
        self.weights, self.silence = HeldWeights(), Silence()

    @property
    def key(self) -> int | str | None:
        """Its number, or else its input connection. None for the pool."""
        return self.inlet if self.number is None else self.number

    @property
    def has_requests(self) -> bool:
        return any(each.requests for each in self.twins)

    @property
    def name(self) -> str:
        if self.number is not None:
            return f"engine {self.number}"
        return "an engine" if self.inlet is None else f"the engine at {printable(self.inlet)}"

    @property
    def is_held(self) -> bool:
        return any(each.state.likely.hold for each in self.twins)

    def join(self, twin: "ObservedEngine") -> None:
        if twin.silence.at is not None or self.silence.at is None:
            self.silence = twin.silence
        self.twins = twin.twins
        self.twins.append(self)
        for each in self.twins:
            each.silence = self.silence

    def leave_twins(self) -> None:
        self.twins.remove(self)
        self.twins, self.silence = [self], copy.copy(self.silence)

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

    def in_the_end(self, ending: CaptureEnd, by_replies: int) -> int:
        connections = ending.connections or self._most_connected
        return self.certain or max(connections, by_replies, len(self.present), 1)

    def get(self, key: int | str | None) -> ObservedEngine:
        """Return the engine with this number or input connection, or for None the pool."""
        engine = self._known.get(key)
        if engine is not None or key is None or len(self._known) >= _MOST_ENGINES:
            return engine or self.pool
        number, inlet = (key, None) if isinstance(key, int) else (None, key)
        state = ObservedState(self._reporter, number) if self.is_gateway_link else self.pool.state
        engine = self._known[key] = ObservedEngine(number, state, inlet)
        return engine

    def meet(self, number: int | None) -> ObservedEngine:
        """Return an engine that is known to be there."""
        return self.present.get(number) or self._arrive(number)

    def at_end_of(self, change: Change) -> ObservedEngine | None:
        """Return whose connection has changed, if that can be told."""
        if change.socket not in ("input", "output"):
            return None
        known = (e for e in self.all() if change.peer and change.peer in (e.peer, e.inlet))
        if engine := next(known, None):
            return engine
        if change.engine is not None and (self.is_gateway_link or change.socket == "output"):
            return self.get(change.engine)
        everyone = [each for each in self.all() if each is not self.pool] or [self.pool]
        is_alone = len(everyone) == 1 and self.so_far() == 1 and change.socket == "output"
        return everyone[0] if is_alone and everyone[0].peer in (None, change.peer) else None

    def drop_connections(self, engine: ObservedEngine) -> None:
        """Forget the connections of an engine that was replaced."""
        if engine.number is not None or not engine.requests:
            self._known.pop(engine.inlet, None)
            engine.inlet = engine.peer = None

    def addressee(self, event: Event) -> ObservedEngine:
        """Return whom an input goes to, and give the event its engine if that is known."""
        if not is_addressed(event):
            return self.pool
        self.is_gateway_link = True
        key = event.message.peer if event.engine is None else event.engine
        engine = self._known.get(key) or self.get(key)
        if engine is not self.pool:
            event.engine, engine.is_tied = engine.number, engine.number is not None
            if engine.inlet is None:
                engine.inlet = event.message.peer
        return engine

    def speaker(self, event: Event) -> ObservedEngine:
        """Return whom an output comes from, and note that it was heard."""
        engine = self.meet(event.engine)
        engine.heard, engine.peer = event, event.message.peer
        return engine

    def tie(self, speaker: ObservedEngine, addressee: ObservedEngine) -> ObservedEngine:
        """Note that one answers what was sent to the other. Return what now stands for it."""
        if speaker.number is None or speaker.is_tied:
            return speaker
        speaker.is_tied = True
        if addressee is self.pool:
            speaker.state = addressee.state
            if self.so_far() > 1 or speaker.number:
                return speaker
        if addressee.number is not None:
            return speaker
        addressee.number, addressee.is_tied = speaker.number, True
        addressee.heard, addressee.peer = speaker.heard, speaker.peer
        addressee.tokens = speaker.tokens
        if (
            addressee.silence.outage is None
            and speaker.silence.heard_at > addressee.silence.heard_at
        ):
            addressee.silence = speaker.silence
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
        self.meet(number)

    def restart(self, engine: ObservedEngine) -> None:
        """Note that a fresh engine has taken this one's place, or will."""
        old = engine.state
        old.likely.enter("unknown")
        fresh = ObservedState(self._reporter, old.likely.engine, is_fresh=True)
        engine.weights, engine.heard = HeldWeights(), None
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

    def last_token_of(self, engine: ObservedEngine) -> float:
        """On the internal link it is not sure which connection is which rank's, so any counts."""
        is_unsure = engine.key is None or (engine.silence.report and not self.is_gateway_link)
        return max(each.silence.last_token for each in (self.all() if is_unsure else [engine]))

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
        self, index: int, key: int | str | None, heard_at: float | None = None
    ) -> Trouble | None:
        """Return the first thing to befall an engine since a message.

        What was outlived does not count: `heard_at` is the time of a later sign of life.
        """
        later = [
            each
            for each in self.troubles
            if each.index > index
            and (each.engine is None or key in (None, each.engine) or self._may_be(key, each))
            and not each.is_before(heard_at)
        ]
        # Between the same two messages, what was lost comes before a hang-up.
        return min(later, key=lambda each: (each.index, not each.is_gap), default=None)

    def is_cut_short(self, ending: CaptureEnd) -> bool:
        """Return whether the traffic went on after the capture, so that things are under way."""
        return ending.is_stopped or bool(self._connected)

    def _may_be(self, key: int | str | None, trouble: Trouble) -> bool:
        """An engine that goes by its connection may be any whose input is not known."""
        other = self._known.get(trouble.engine)
        return (
            isinstance(key, str)
            and isinstance(trouble.engine, int)
            and not (other and other.is_tied)
        )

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
