"""The likeliest state of an engine, and since when. It explains things, and accuses nobody."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

from ts_wire.observer.events import Event
from ts_wire.observer.records import StateRecord
from ts_wire.observer.reporter import Reporter
from ts_wire.rules import states
from ts_wire.rules.states import EngineState, Mode
from ts_wire.text import counted
from ts_wire.wording import printable

Phase: TypeAlias = Literal["unknown", "running", "draining", "paused", "asleep"]
_HOLDS_KEPT = 64


class Cause(NamedTuple):
    """Why something waits or was refused, and the number of the message that began that.

    Attributes:
        also: Another message that shows it, such as a wake of too little.
        requests: How many requests `text` speaks of, if it is about some.
    """

    text: str
    since: int | None
    also: int | None = None
    requests: int = 0

    @property
    def evidence(self) -> tuple[int, ...]:
        return tuple(filter(None, (self.since, self.also)))

    def __str__(self) -> str:
        who = counted(self.requests, "request is ", "requests are ") if self.requests else ""
        return who + printable(self.text) + ("" if self.since is None else f", since #{self.since}")


class LikelyState:
    """What an engine's replies have shown. The integers are numbers of calls.

    A *hold* is a stretch in which it keeps requests waiting: draining, paused, asleep or loading.

    Attributes:
        engine: Its number, or None where ranks share the state.
        state: The rulebook's state, leaving out a drain that is still pending.
        hold: The one that it is in, other than a load.
        closed_since: What stopped it from admitting requests, in this hold or an earlier one.
        last_release: The latest message that ended a hold.
    """

    def __init__(self, reporter: Reporter, engine: int | None, is_fresh: bool) -> None:
        self.engine, self.state = engine, EngineState()
        self.phase: Phase = "running" if is_fresh else "unknown"
        self.hold: StateRecord | None = None
        self.closed_since: int | None = None
        self.last_release = 0
        self._reporter = reporter
        self._released: dict[str, int] = {}
        self._last_wake: int | None = None
        self._was_wake_ignored = False
        self._past: deque[StateRecord] = deque(maxlen=_HOLDS_KEPT)
        self._before_drain: tuple[Phase, int, str] = self.phase, 0, ""

    @property
    def since(self) -> int | None:
        return None if self.hold is None else self.hold.index

    @property
    def since_before_drain(self) -> int | None:
        return self._before_drain[1] or None

    def start_drain(self, index: int, operation: object) -> None:
        self._before_drain = self.phase, self.since or 0, self.hold.detail if self.hold else ""
        if self.phase != "asleep":
            self.enter("draining", index, getattr(operation, "mode", ""))

    def refuse_drain(self) -> None:
        if self.phase == "draining":
            self.enter(*self._before_drain)

    def carry_out(self, index: int, operation: object, is_awake: bool | None = None) -> None:
        """Take a call that succeeded. After a wake, the engine may say whether it `is_awake`."""
        revision = self._reporter.revision or states.RELEASE
        state = states.drained(revision, states.transition(revision, self.state, operation).state)
        if isinstance(operation, states.Release):
            self._last_wake, self._was_wake_ignored = None, False
        elif isinstance(operation, states.Wake):
            self._last_wake = index
            self._was_wake_ignored = is_awake is False and not state.is_asleep
            if is_awake:
                self.be_told(index, is_paused=False)
            elif is_awake is False and self.phase != "asleep":
                self.state = replace(self.state, mode=Mode.FROZEN, is_asleep=True)
                self.enter("asleep", index)
            # In an unknown state, other regions may be released, or a pause be in force.
            if is_awake or self._was_wake_ignored or self.phase == "unknown":
                return
        self.state = state
        if not isinstance(operation, states.Switch):
            return
        self._released = {each: self._released.get(each, index) for each in sorted(state.released)}
        if state.is_asleep:
            since = self.since if self.phase == "asleep" else None
            self.enter("asleep", since or index, ", ".join(self._released))
        elif state.mode is Mode.OPEN:
            self.enter("running")
        elif self.phase != "paused" or isinstance(operation, states.Pause):
            self.enter("paused", index, getattr(operation, "mode", ""))

    def be_told(self, index: int, is_paused: bool) -> None:
        """Take the engine's own word on whether it is paused."""
        if not is_paused:
            self.state = replace(self.state, mode=Mode.OPEN, released=frozenset(), is_asleep=False)
            self._released = {}
            self.enter("running")
        elif self.phase in ("unknown", "running"):
            self.state = replace(self.state, mode=Mode.CLOSED)
            self.enter("paused", index)

    def hear_of_resume(self, event: Event) -> None:
        """Take a message that shows that another frontend has ended the pause."""
        if self.hold is not None:
            self._reporter.event = event
            self.be_told(event.index, is_paused=False)

    def enter(self, phase: Phase, index: int = 0, detail: str = "") -> None:
        event, hold = self._reporter.event, self.hold
        if hold is not None and (self.phase, hold.detail) == (phase, detail):
            return
        if hold is not None:
            hold.engine = self.engine
            self.close(hold, event)
        self.phase, self.hold = phase, None
        if phase in ("running", "unknown"):
            self.closed_since = None
        else:
            self.closed_since = self.closed_since or index
            self.hold = self.open(phase, detail, self.engine, index, event.elapsed)

    def holder(self, sent_at: float) -> Cause | None:
        """Return what keeps a request from running, given the number of its own message."""
        is_held = self.closed_since is not None and self.closed_since < sent_at
        if self.phase == "asleep" and self._released:
            verb = "is" if len(self._released) == 1 else "are"
            regions = " and ".join(map(_region_name, self._released))
            text = f"{regions} {verb} still released"
            if self._was_wake_ignored:
                text = f"the engine answered the wake #{self._last_wake} with false, so {text}"
            return Cause(text, min(self._released.values()), self._last_wake)
        if self.phase == "asleep":
            return Cause("the engine is asleep", self.since)
        if self.phase == "draining":
            return Cause("a pause or release is draining", self.since) if is_held else None
        if self.state.mode is Mode.FROZEN:
            return Cause("the engine is paused (keep)", self.since)
        is_held |= self.phase == "paused"
        return Cause("the engine is paused", self.since) if is_held else None

    def open(
        self, state: Any, detail: str, engine: int | None, index: int, start: float | None
    ) -> StateRecord:
        return StateRecord(
            state=state,
            frontend=self._reporter.frontend,
            engine=engine,
            detail=printable(detail[:80]),
            index=index,
            last_index=None,
            start=start,
            end=None,
        )

    def close(self, hold: StateRecord, event: Event) -> None:
        hold.last_index = self.last_release = event.index
        hold.end = event.elapsed
        self._past.append(hold)
        self._reporter.record(hold)

    def holds_since(self, index: float, now: float | None) -> Iterator[StateRecord]:
        """Yield the holds since a message. One that lasts is given as ending now."""
        if self.last_release > index:
            yield from (each for each in self._past if (each.last_index or 0) > index)
        if self.hold is not None:
            yield replace(self.hold, end=now)


def _region_name(region: str) -> str:
    # The name comes from the wire, and ends up on a terminal.
    return region if region.isidentifier() and len(region) < 32 else ascii(region[:32])
