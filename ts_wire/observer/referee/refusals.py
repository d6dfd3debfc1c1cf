"""Explains a refusal by the rulebook, since the reply often gives no reason."""

from collections.abc import Sequence
from dataclasses import replace

from ts_wire.messages.control import ProfileReq
from ts_wire.observer.referee.operations import Ask
from ts_wire.observer.referee.standing import Cause
from ts_wire.rules import states
from ts_wire.rules.states import EngineState, Mode, Revision
from ts_wire.text import counted


def cause_of_refusal(ask: Ask, pinning: Sequence[int], revision: Revision | None) -> Cause | None:
    """Return the likeliest cause. `pinning` has the numbers of the jobs that may use the cache."""
    engine, request, standing = ask.engine, ask.request, ask.engine.standing
    for later in engine.switches if ask is engine.drain else ():
        if isinstance(later.request, states.Resume) and later.index > ask.index:
            return Cause(f"it was {states.RESUMED_TOO_SOON}", later.index)
    state, drain = standing.state, engine.drain
    if drain is not None and drain.index < ask.index:
        state = states.transition(states.RELEASE, state, drain.request).state
    if not engine.is_seen_from_start:
        # A profile, a release or a group may date from before the first message.
        if isinstance(request, ProfileReq | states.Wake):
            return None
        state = replace(state, groups=frozenset([getattr(request, "group_name", "")]))
    # Revision 1 has every reason that depends on the state.
    revision = revision or states.REVISION_1
    reason = states.decide(revision, state, request, is_cache_pinned=bool(pinning)).refusal
    if reason == states.CACHE_IS_PINNED:
        requests = counted(len(pinning), "request is", "requests are")
        if state.mode is Mode.FROZEN:
            return Cause(f"{requests} frozen by a keep pause", standing.since)
        return Cause(f"{requests} running", pinning[0])
    if reason is None:
        return None
    is_of_state = states.decide(revision, EngineState(), request).refusal != reason
    return Cause(reason, standing.since if is_of_state else None)
