"""The likeliest state of an engine, and since when. It explains things, and accuses nobody."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

from ts_wire.rules import states
from ts_wire.rules.states import EngineState, Mode, Revision

Phase: TypeAlias = Literal["unknown", "running", "draining", "paused", "asleep"]


class Cause(NamedTuple):
    """Why something waits or was refused, and the number of the message that began that."""

    text: str
    since: int | None


@dataclass(frozen=True, slots=True)
class Standing:
    """What an engine's replies have shown of it. The integers are numbers of requests.

    Attributes:
        since: What began the phase.
        closed_since: What stopped it from admitting requests, in this phase or an earlier one.
        released: What released each region.
        mode: That of the pause which is in force or draining, if it was seen.
        state: The rulebook's state, leaving out a drain that is still pending.
    """

    phase: Phase = "unknown"
    since: int | None = None
    closed_since: int | None = None
    released: Mapping[str, int] = field(default_factory=dict)
    weights_since: int | None = None
    mode: str | None = None
    state: EngineState = field(default_factory=EngineState)

    @property
    def weight_version(self) -> str | None:
        return self.state.weight_version

    def entering(self, phase: Phase, index: int, request: object = None) -> "Standing":
        mode = request.mode if isinstance(request, states.Pause) else None
        if phase == self.phase and mode in (None, self.mode):
            return self
        closed_since = None if phase == "running" else self.closed_since or index
        since = self.since if phase == self.phase == "asleep" else index
        return replace(self, phase=phase, since=since, closed_since=closed_since, mode=mode)

    def after(self, revision: Revision, request: object, index: int) -> "Standing":
        """Return the standing once the engine has carried the request out."""
        state = states.transition(revision, self.state, request).state
        if state.drain is not None:
            state = states.drained(revision, state)
        if isinstance(request, states.WeightLoad):
            return replace(self, state=state, weights_since=index)
        if not isinstance(request, Switch):
            return self if state is self.state else replace(self, state=state)
        if self.phase == "unknown" and isinstance(request, states.Wake):
            # Other regions may still be released, or a pause may be in force.
            return self
        released = {region: self.released.get(region, index) for region in sorted(state.released)}
        awake: Phase = "running" if state.mode is Mode.OPEN else "paused"
        changed = replace(self, state=state, released=released)
        return changed.entering("asleep" if state.is_asleep else awake, index, request)

    def told(self, is_paused: bool, index: int) -> "Standing":
        """Return the standing once the engine has said whether it is paused."""
        if not is_paused and self.phase == "running":
            return self
        if not is_paused:
            state = replace(self.state, mode=Mode.OPEN, released=frozenset(), is_asleep=False)
            return replace(self, state=state, released={}).entering("running", index)
        if self.phase not in ("unknown", "running"):
            return self
        return replace(self, state=replace(self.state, mode=Mode.CLOSED)).entering("paused", index)

    def holds(self, sent_at: int) -> Cause | None:
        """Return what keeps a request from running, given the number of its own message."""
        is_held = self.closed_since is not None and self.closed_since < sent_at
        if self.phase == "asleep" and self.released:
            verb = "is" if len(self.released) == 1 else "are"
            regions = " and ".join(map(_region_name, self.released))
            return Cause(f"{regions} {verb} still released", min(self.released.values()))
        if self.phase == "draining":
            return Cause("a pause or release is draining", self.since) if is_held else None
        if self.state.mode is Mode.FROZEN:
            return Cause("the engine is paused (keep)", self.since)
        return Cause("the engine is paused", self.since) if is_held else None


# The operations that change whether an engine admits and steps requests.
Switch: TypeAlias = states.Pause | states.Resume | states.Release | states.Wake


def _region_name(region: str) -> str:
    # The name comes from the wire, and ends up on a terminal.
    return region if region.isidentifier() and len(region) < 32 else ascii(region[:32])
