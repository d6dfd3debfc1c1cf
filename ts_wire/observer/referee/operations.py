"""Follows one engine's state through its control operations, and judges their replies.

An observer is often unsure of the state: it joined late, messages are missing, the revision is not
known, or the ranks answered differently. So it keeps the *set* of states that each rank may be in,
and moves each through the rulebook's `decide`. A reply is wrong only if no state in the set allows
it, and the engine must be silent only if it must in all of them.

Replies name no request and no rank, and a drain's reply comes late. Where two pauses, resumes,
releases or wakes are under way at once, their order of effect cannot be told, and the set is given
up. The next of them that succeeds alone gives a new one.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, get_args

from ts_wire.messages import control
from ts_wire.messages.control_families import ControlRequest
from ts_wire.observer.referee.breaches import Breach
from ts_wire.observer.referee.standing import Standing, Switch
from ts_wire.rules import states
from ts_wire.rules.states import REVISIONS, EngineState, Mode, Revision
from ts_wire.text import quoted

# A revision's name, and a state under it.
_Possibility: TypeAlias = tuple[str, EngineState]
_SWITCHES = frozenset(get_args(Switch))
# These come often, and neither change the state nor tell of it.
_INERT = frozenset([control.FlushCacheReqInput, control.GetInternalStateReq])
_QUERIES = {
    control.IsSchedulerPausedReqInput: "is_paused",
    control.IsSleepingReqInput: "is_sleeping",
}


@dataclass(slots=True, eq=False)
class Ask:
    """A control request that is not yet answered by every rank.

    Attributes:
        ranks: How many answer it, or None if that is not known.
        is_alone: No other request that changes the mode was under way at the same time.
        answers: Each rank's success, or its answer to a query, where that matters.
        intruder: A later job's id, and the message that showed it running during this drain.
    """

    index: int
    request: ControlRequest[Any]
    engine: "Follower"
    ranks: int | None
    is_alone: bool
    answers: list[bool]
    intruder: tuple[str, int] | None = None


def starts_drain(request: object) -> bool:
    is_pause = isinstance(request, states.Pause) and request.mode != "keep"
    return is_pause or isinstance(request, states.Release)


class Follower:
    """One engine, or all the ranks of the internal link.

    Attributes:
        switches: The pauses, resumes, releases and wakes that are under way.
        drain: The one of them that is probably draining.
        silenced_by: The request and the reply since which it must make no tokens, if certain.
        read_up_to: The number of the last request that every rank has certainly read.
    """

    def __init__(self, report: Callable[[Breach], None], is_fresh: bool, is_one_rank: bool) -> None:
        self.standing = Standing("running" if is_fresh else "unknown")
        self.is_seen_from_start, self.is_one_rank = is_fresh, is_one_rank
        self.switches: list[Ask] = []
        self.drain: Ask | None = None
        self.silenced_by: tuple[int, ...] | None = None
        self.read_up_to = 0
        self._report = report
        self._possible = {(name, EngineState()) for name in REVISIONS} if is_fresh else set()
        self._last_switch = 0
        self._last_change: tuple[int, ...] = ()
        self._before_drain = self.standing

    @property
    def is_asleep(self) -> bool:
        return all(state.is_asleep for _, state in self._possible)

    @property
    def may_be_kept(self) -> bool:
        return any(each.mode is Mode.FROZEN and not each.is_asleep for _, each in self._possible)

    def ask(self, index: int, request: ControlRequest[Any], ranks: int | None) -> Ask:
        ask = Ask(index, request, self, ranks, not self.switches and ranks is not None, [])
        if type(request) in _SWITCHES:
            # An engine may have more regions than the rulebook knows.
            if not states.USUAL_REGIONS.issuperset(getattr(request, "tags", None) or ()):
                ask.is_alone = False
            if self.switches:
                self.switches[-1].is_alone = False
            self.switches.append(ask)
            self._last_switch, self.silenced_by = index, None
            if starts_drain(request) and self.drain is None:
                self.drain, self._before_drain = ask, self.standing
            if ask is self.drain and self.standing.phase != "asleep":
                self.standing = self.standing.entering("draining", index, request)
        return ask

    def answer(self, ask: Ask, index: int, reply: Any, revision: Revision | None) -> bool:
        """Take one rank's reply, and return whether it was the last."""
        kind = type(ask.request)
        ask.answers.append(kind not in _INERT and self._read(ask, index, reply, revision))
        if len(ask.answers) < (ask.ranks or 1):
            return False
        if ask.ranks is not None and ask.index > self.read_up_to:
            self.read_up_to = ask.index
        if kind in _SWITCHES:
            if ask in self.switches:
                self._switch(ask, index, revision)
        elif kind in _QUERIES:
            if kind is control.IsSchedulerPausedReqInput and ask.is_alone:
                self.standing = self.standing.told(any(ask.answers), ask.index)
        elif True in ask.answers:
            self.standing = self.standing.after(revision or states.RELEASE, ask.request, ask.index)
        return True

    def forget(self, ask: Ask | None = None) -> None:
        """Give up what is certain, and stop waiting for one request or for all."""
        self._possible, self.silenced_by, self.is_seen_from_start = set(), None, False
        self.switches = [each for each in self.switches if ask not in (None, each)]
        if ask in (None, self.drain) and self.drain is not None:
            self.drain = None
            self.standing = replace(self.standing, phase="unknown", since=None)

    def _read(self, ask: Ask, index: int, reply: Any, revision: Revision | None) -> bool:
        """Return the reply's success, or its answer to a query, and judge that if it can be."""
        query = _QUERIES.get(type(ask.request))
        answer = getattr(reply, query, None) if query else reply.outcome().success
        if not isinstance(answer, bool) or (query and self._last_switch > ask.index):
            ask.is_alone = False
        if ask.is_alone and self._possible and (query or ask in self.switches):
            self._judge(ask, index, bool(answer), reply, revision)
        return bool(answer)

    def _judge(
        self, ask: Ask, index: int, answer: bool, reply: Any, revision: Revision | None
    ) -> None:
        request, tag = ask.request, ask.request.tag()
        possible = list(_under(revision, self._possible))
        query = _QUERIES.get(type(request))
        if query:
            if any(
                getattr(states.answer_to_query(s, request), query) == answer for _, s in possible
            ):
                return
            is_wrong, rule = True, "wrong-reply"
            text = f"{tag} was answered with {query}={answer}, but the engine's earlier replies "
            text += "say the opposite"
        else:
            refusals = [states.decide(REVISIONS[n], s, request).refusal for n, s in possible]
            if answer:
                is_wrong, rule = all(refusals), "wrong-reply"
                text = (
                    f"{tag} succeeded, but must be refused: {min(map(str, refusals), default='')}"
                )
            else:
                # Releasing and waking need a device, which may fail or be unable.
                must_work = isinstance(request, states.Pause | states.Resume)
                is_wrong, rule = must_work and not any(refusals), "wrong-refusal"
                said = quoted(reply.outcome().message)
                text = f"{tag} was refused ({said}), though nothing stood in its way"
        if possible and is_wrong:
            text += "" if revision is None else f" (by the rules of {revision.name})"
            self._report(Breach(rule, text, index, (*self._last_change, ask.index)))
            # A wrong answer to a query takes back no promise that an earlier reply made.
            if not query:
                self._possible, self.silenced_by = set(), None

    def _switch(self, ask: Ask, index: int, revision: Revision | None) -> None:
        if isinstance(ask.request, states.Resume) and ask.ranks and all(ask.answers):
            # Whatever came before, every rank is open now, and no drain is left.
            del self.switches[: self.switches.index(ask)]
            self._possible, ask.is_alone = set(), self._last_switch == ask.index
        self.switches.remove(ask)
        if self.drain is not None and self.drain not in self.switches:
            self.drain = None
            if not any(ask.answers):
                before = self._before_drain
                self.standing = replace(
                    self.standing,
                    phase=before.phase,
                    since=before.since,
                    mode=before.mode,
                    closed_since=before.closed_since,
                )
        if any(ask.answers):
            self._last_change = ask.index, index
            if self.drain is None or not isinstance(ask.request, states.Wake) or ask.request.tags:
                likely = revision or states.RELEASE
                self.standing = self.standing.after(likely, ask.request, ask.index)
        self._possible = self._after(ask, revision) if ask.is_alone else set()
        modes = {state.mode for _, state in _under(revision, self._possible)}
        if modes and Mode.OPEN not in modes and not self.switches and self._last_change:
            self.silenced_by = self._last_change

    def _after(self, ask: Ask, revision: Revision | None) -> set[_Possibility]:
        before = self._possible
        if not before:
            # A drain that began unseen is over only if one of these three succeeds everywhere.
            if not all(ask.answers) or isinstance(ask.request, states.Wake):
                return set()
            before = _EVERY_STATE
        after = set() if all(ask.answers) else set(before)
        for name, state in _under(revision, before) if any(ask.answers) else ():
            decision = states.decide(REVISIONS[name], state, ask.request)
            if decision.refusal is None:
                done = states.drained(REVISIONS[name], decision.state)
                after.add((name, done))
                if isinstance(ask.request, states.Release) and ask.request.tags is None:
                    after.add((name, replace(done, released=REVISIONS[name].regions)))
        return after


def _under(revision: Revision | None, possible: Iterable[_Possibility]) -> Iterator[_Possibility]:
    return (each for each in possible if revision is None or each[0] == revision.name)


def _states_of(revision: Revision) -> Iterator[EngineState]:
    yield from map(EngineState, Mode)
    for count in range(0 if revision.any_wake_resumes else 1, len(revision.regions) + 1):
        for regions in itertools.combinations(revision.regions, count):
            for mode in Mode.CLOSED, Mode.FROZEN:
                yield EngineState(mode, released=frozenset(regions), is_asleep=True)


_EVERY_STATE = {(name, state) for name, each in REVISIONS.items() for state in _states_of(each)}
