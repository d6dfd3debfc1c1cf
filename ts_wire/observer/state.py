"""Follows an engine's state through its calls, and judges their replies.

An observer is often unsure of the state: it joined late, messages are missing, the revision is not
known, or the ranks answered differently. So it keeps the *set* of states that each rank may be in,
and moves each through the rulebook's `decide`. A reply is wrong only if no state in the set allows
it, and the engine must be silent only if it must in all of them. Calls and outputs cross on the
wire, so a call binds the engine only from its reply.

Replies name no call and no rank, and a drain's reply comes late. Where two pauses, resumes,
releases or wakes are under way at once, their order of effect cannot be told, and the set is given
up. The next of them that succeeds alone gives a new one.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, get_args

from ts_wire.messages import control
from ts_wire.observer.breaches import Breach
from ts_wire.observer.likely_state import Cause, LikelyState
from ts_wire.observer.meanings import CallAnswered
from ts_wire.observer.reporter import Reporter
from ts_wire.rules import states
from ts_wire.rules.states import REVISIONS, EngineState, Mode, Revision
from ts_wire.text import quoted

# A revision's name, and a state under it.
_Possibility: TypeAlias = tuple[str, EngineState]
_SWITCHES = frozenset(get_args(states.Switch))
_MOST_SWITCHES = 64
# These come often, and neither change the state nor tell of it.
INERT = frozenset([control.FlushCacheReqInput, control.GetInternalStateReq])
_QUERIES = {
    control.IsSchedulerPausedReqInput: "is_paused",
    control.IsSleepingReqInput: "is_sleeping",
}


@dataclass(slots=True, eq=False)
class Delivery:
    """One message of a call: to one engine, or to all the ranks that share a state.

    Attributes:
        operation: The call as one of the rulebook's, or None.
        target: Tells engines apart even where their numbers are unknown.
        ranks: How many answer it, or None if that is not known.
        is_alone: No other call that changes the mode was under way at the same time.
        answers: Each rank's success, or its answer to a query, where that matters.
        intruder: A later request's id, and the message that showed it running during this drain.
    """

    index: int
    elapsed: float | None
    operation: Any
    target: Hashable
    state: "ObservedState"
    ranks: int | None
    is_answered: bool = False
    is_alone: bool = False
    answers: tuple[bool, ...] = ()
    intruder: tuple[str, int] | None = None


class ObservedState:
    """That of one engine on the gateway link, or of all the ranks of the internal link.

    Attributes:
        drain: The call that is probably draining.
        silenced_by: The call and the reply since which it must make no tokens, if certain.
        read_up_to: The number of the last message that every rank has certainly read.
    """

    def __init__(self, reporter: Reporter, engine: int | None, is_fresh: bool = False) -> None:
        self.likely = LikelyState(reporter, engine, is_fresh)
        self.is_one_rank = engine is not None
        self.drain: Delivery | None = None
        self.silenced_by: tuple[int, ...] | None = None
        self.read_up_to = 0
        self._reporter, self._is_seen_from_start = reporter, is_fresh
        self._possible = {(name, EngineState()) for name in REVISIONS} if is_fresh else set()
        # The pauses, resumes, releases and wakes that are under way.
        self._switches: list[Delivery] = []
        self._last_switch = 0
        self._last_change: tuple[int, ...] = ()

    @property
    def is_asleep(self) -> bool:
        return all(state.is_asleep for _, state in self._possible)

    @property
    def may_be_kept(self) -> bool:
        return any(each.mode is Mode.FROZEN and not each.is_asleep for _, each in self._possible)

    def call(self, call: Delivery) -> None:
        self.is_one_rank = call.ranks == 1 or self.likely.engine is not None
        call.is_alone = not self._switches and call.ranks is not None
        if type(call.operation) not in _SWITCHES:
            return
        # An engine may have more regions than the rulebook knows.
        if not states.USUAL_REGIONS.issuperset(getattr(call.operation, "tags", None) or ()):
            call.is_alone = False
        if self._switches:
            self._switches[-1].is_alone = False
        if len(self._switches) >= _MOST_SWITCHES:
            self.forget()
        self._switches.append(call)
        self._last_switch, self.silenced_by = call.index, None
        if states.drains(call.operation) and self.drain is None:
            self.drain = call
            self.likely.start_drain(call.index, call.operation)

    def reply(self, call: Delivery, index: int, reply: CallAnswered) -> bool:
        """Take one rank's reply, and return whether it was the last."""
        kind, ranks = type(call.operation), call.ranks or 1
        if self.likely.hold is not None and self.likely.phase == "unknown":
            # This ends a drain that was lost sight of.
            self.likely.enter("unknown")
        if len(call.answers) >= ranks:
            return False
        call.answers += (kind not in INERT and self._read(call, index, reply),)
        if len(call.answers) < ranks:
            return False
        if call.ranks is not None and call.index > self.read_up_to:
            self.read_up_to = call.index
        if kind in _SWITCHES:
            if call in self._switches:
                self._switch(call, index, reply.is_awake)
        elif kind in _QUERIES:
            if kind is control.IsSchedulerPausedReqInput and call.is_alone:
                self.likely.be_told(index, any(call.answers))
        elif True in call.answers:
            self.likely.carry_out(call.index, call.operation)
        return True

    def forget(self) -> None:
        """Give up what is certain, and stop waiting for the calls that are under way."""
        self._possible, self.silenced_by, self._is_seen_from_start = set(), None, False
        self._switches = []
        if self.drain is not None:
            self.drain, self.likely.phase = None, "unknown"

    def why_refused(self, call: Delivery, pinning: Sequence[int]) -> Cause | None:
        """Return the likeliest cause. `pinning` numbers the requests that may use the cache."""
        operation, likely = call.operation, self.likely
        since = likely.since_before_drain if call is self.drain else likely.since
        for later in self._switches if call is self.drain else ():
            if isinstance(later.operation, states.Resume) and later.index > call.index:
                return Cause(f"it was {states.RESUMED_TOO_SOON}", later.index)
        state, drain = self.likely.state, self.drain
        if drain is not None and drain.index < call.index:
            state = states.transition(states.RELEASE, state, drain.operation).state
        if not self._is_seen_from_start:
            # A profile, a release or a group may date from before the first message.
            if isinstance(operation, control.ProfileReq | states.Wake):
                return None
            state = replace(state, groups=frozenset([getattr(operation, "group_name", "")]))
        # Revision 1 has every reason that depends on the state.
        revision = self._reporter.revision or states.REVISION_1
        reason = states.decide(revision, state, operation, is_cache_pinned=bool(pinning)).refusal
        if reason == states.CACHE_IS_PINNED:
            if state.mode is Mode.FROZEN:
                return Cause("frozen by a keep pause", since, requests=len(pinning))
            return Cause("running", pinning[0], requests=len(pinning))
        if reason is None:
            return None
        is_of_state = states.decide(revision, EngineState(), operation).refusal != reason
        return Cause(reason, since if is_of_state else None)

    def _read(self, call: Delivery, index: int, reply: CallAnswered) -> bool:
        """Return the reply's success, or its answer to a query, and judge that if it can be."""
        query = _QUERIES.get(type(call.operation))
        answer = reply.state if query else reply.success
        if not isinstance(answer, bool) or (query and self._last_switch > call.index):
            call.is_alone = False
        possible = self._under_revision(self._possible)
        if not (call.is_alone and possible and (query or call in self._switches)):
            return bool(answer)
        if complaint := _complaint(call.operation, bool(answer), reply.message, possible):
            rule, text = complaint
            revision = self._reporter.revision
            text += "" if revision is None else f" (by the rules of {revision.name})"
            self._reporter.breach(Breach(rule, text, index, (*self._last_change, call.index)))
            # A wrong answer to a query takes back no promise that an earlier reply made.
            if not query:
                self._possible, self.silenced_by = set(), None
        return bool(answer)

    def _switch(self, call: Delivery, index: int, is_awake: bool | None) -> None:
        operation, switches = call.operation, self._switches
        if isinstance(operation, states.Resume) and call.ranks and all(call.answers):
            # Whatever came before, every rank is open now, and no drain is left.
            del switches[: switches.index(call)]
            self._possible, call.is_alone = set(), self._last_switch == call.index
        switches.remove(call)
        if self.drain is not None and self.drain not in switches:
            self.drain = None
            if not any(call.answers):
                self.likely.refuse_drain()
        if any(call.answers):
            self._last_change = call.index, index
            if self.drain is None or not isinstance(operation, states.Wake) or operation.tags:
                self.likely.carry_out(call.index, operation, is_awake)
        self._possible = self._after(call) if call.is_alone else set()
        modes = {state.mode for _, state in self._under_revision(self._possible)}
        if modes and Mode.OPEN not in modes and not switches and self._last_change:
            self.silenced_by = self._last_change

    def _after(self, call: Delivery) -> set[_Possibility]:
        before, operation = self._possible, call.operation
        if not before:
            # A drain that began unseen is over only if a pause, resume or release succeeds.
            if not all(call.answers) or isinstance(operation, states.Wake):
                return set()
            before = _EVERY_STATE
        after = set() if all(call.answers) else set(before)
        for name, state in self._under_revision(before) if any(call.answers) else ():
            decision = states.decide(REVISIONS[name], state, operation)
            if decision.refusal is None:
                done = states.drained(REVISIONS[name], decision.state)
                after.add((name, done))
                if isinstance(operation, states.Release) and operation.tags is None:
                    after.add((name, replace(done, released=REVISIONS[name].regions)))
        return after

    def _under_revision(self, possible: Iterable[_Possibility]) -> list[_Possibility]:
        revision = self._reporter.revision
        return [each for each in possible if revision is None or each[0] == revision.name]


def _complaint(
    operation: Any, answer: bool, said: str, possible: list[_Possibility]
) -> tuple[str, str] | None:
    """Return the rule that an answer breaks in every possible state, and how."""
    tag, query = operation.tag(), _QUERIES.get(type(operation))
    if query:
        if any(getattr(states.answer_to_query(s, operation), query) == answer for _, s in possible):
            return None
        text = f"{tag} was answered with {query}={answer}"
        return "wrong-reply", f"{text}, but the engine's earlier replies say the opposite"
    refusals = [states.decide(REVISIONS[name], s, operation).refusal for name, s in possible]
    if answer and all(refusals):
        return "wrong-reply", f"{tag} succeeded, but must be refused: {min(map(str, refusals))}"
    # Releasing and waking need a device, which may fail or be unable.
    if answer or any(refusals) or not isinstance(operation, states.Pause | states.Resume):
        return None
    return "wrong-refusal", f"{tag} was refused ({quoted(said)}), though nothing stood in its way"


def _states_of(revision: Revision) -> Iterator[EngineState]:
    yield from map(EngineState, Mode)
    for count in range(0 if revision.any_wake_resumes else 1, len(revision.regions) + 1):
        for regions in itertools.combinations(revision.regions, count):
            for mode in Mode.CLOSED, Mode.FROZEN:
                yield EngineState(mode, released=frozenset(regions), is_asleep=True)


_EVERY_STATE = {(name, state) for name, each in REVISIONS.items() for state in _states_of(each)}
