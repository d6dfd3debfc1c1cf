"""Which engines have come and gone, what they hold, and whether a newcomer may have jobs.

An engine that replaces another starts with its boot weights, awake and not paused. So the client
remembers what its own calls have done to each engine. A newcomer gets no job while a member is
paused or asleep, or holds weights that the newcomer has not loaded too. Once none of that is so,
or the program admits it, or no member is left, it becomes a member itself.

If a call's outcome is unknown, the cautious guess is made: a member has paused or loaded, and a
newcomer has not.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, final

from ts_wire.client.session.pending import Pending
from ts_wire.errors import WireError
from ts_wire.messages.control import InitWeightsUpdateGroupReqInput
from ts_wire.protocol.errors import UnexpectedMessageError
from ts_wire.rules import states, weights
from ts_wire.rules.states import REVISION_1, EngineState, Mode
from ts_wire.text import quoted

Engine: TypeAlias = int | None
# The operations that a newcomer can miss.
Lasting: TypeAlias = states.Switch | states.WeightLoad | InitWeightsUpdateGroupReqInput

_CHANGES_KEPT = 1000
_SERVES_ANYWAY = "and gets jobs since no older engine is left"


@final
@dataclass(frozen=True, slots=True)
class EngineChange:
    """An engine joined or left, or a newcomer was admitted to jobs.

    Attributes:
        number: Counts up from 1, so a program can tell which changes it has seen.
        engine: Its index. None on the internal link, where engines have no names.
        missed: What the fleet did before it joined, or "".
    """

    number: int
    kind: Literal["joined", "left", "admitted"]
    engine: int | None
    missed: str = ""


@dataclass(slots=True)
class _Record:
    """What calls have done to one engine.

    Attributes:
        joined: The number of the `EngineChange` in which it joined.
        left: The number of the one in which it left, or 0.
        labels: What it is taken to have loaded, by the cautious guess.
        version: The version that it is known to hold, or None.
        last_load: The load that was sent to it last. Only that one's reply can tell the version.
        is_mode_known: Whether it is paused, as `state` has it, is more than the cautious guess.
    """

    joined: int
    left: int = 0
    state: EngineState = field(default_factory=EngineState)
    labels: weights.Labels = field(default_factory=dict)
    version: str | None = None
    last_load: Pending | None = None
    is_mode_known: bool = True

    def note_switch(self, request: states.Switch, success: bool | None) -> None:
        """None is an unknown outcome. Revisions differ on a wake while nothing sleeps."""
        is_wake = isinstance(request, states.Wake)
        if success is None or (is_wake and not self.state.is_asleep):
            self.is_mode_known = False
        elif success and not is_wake:
            self.is_mode_known = True

    def apply(self, request: object) -> None:
        accepted = states.transition(REVISION_1, self.state, request).state
        self.state = states.drained(REVISION_1, accepted)
        if isinstance(request, states.WeightLoad):
            weights.apply_load(self.labels, request)

    def missed_by(self, other: "_Record") -> list[str]:
        missed = []
        if self.state.mode is not Mode.OPEN:
            missed.append("a release of memory" if self.state.is_asleep else "a pause")
        if (label := weights.missed_label(self.labels, other.labels)) is not None:
            missed.append(f"the weights {quoted(label)}" if label else "a weight load")
        return missed


class Roster:
    """The engines that are present. The internal link's ranks are one engine here, named None.

    Attributes:
        newcomers: Those that get no jobs, and what each has missed.
        incarnations: For each engine, a value that changes when another process may have taken
            its place. Other threads read these two, so they are replaced and never changed.
    """

    def __init__(self, report: Callable[[WireError], None]) -> None:
        self.changes: deque[EngineChange] = deque(maxlen=_CHANGES_KEPT)
        self.newcomers: dict[int, str] = {}
        self.incarnations: dict[Engine, object] = {}
        self._report = report
        self._numbers = itertools.count(1)
        self._present: dict[Engine, _Record] = {}
        self._departed: dict[Engine, _Record] = {}
        self._under_way: dict[Pending, dict[Engine, _Record]] = {}

    def __contains__(self, engine: Engine) -> bool:
        return engine in self._present

    def version_on(self, engine: Engine) -> str | None:
        """Return the version of the weights behind the rows that are read now, if it is known.

        It is unknown from the moment a load is sent until the engine has said yes to it.
        """
        record = self._record_of(engine)
        return None if record is None else record.version

    def is_loading(self, engine: Engine) -> bool:
        record = self._record_of(engine)
        return record is not None and record.last_load in self._under_way

    def is_surely_paused(self, engine: Engine) -> bool:
        record = self._record_of(engine)
        if record is None or not record.is_mode_known or record.state.mode is Mode.OPEN:
            return False
        return not any(
            isinstance(call.lasting, states.Switch) and (None in records or engine in records)
            for call, records in self._under_way.items()
        )

    def join(self, engine: Engine) -> None:
        record = _Record(next(self._numbers))
        who = "the engine, if it is a new one," if engine is None else f"engine {engine}"
        if (missed := self._missed_by(record)) and engine is not None:
            self.newcomers = {**self.newcomers, engine: missed}
            self._tell(f"{who} missed {missed}: it gets no job until it is level or admitted")
        elif missed := self._missed_by_all(engine, record):
            self._tell(f"{who} missed {missed}, {_SERVES_ANYWAY}")
        self._departed.pop(engine, None)
        self._present[engine] = record
        self.incarnations = {**self.incarnations, engine: object()}
        self.changes.append(EngineChange(record.joined, "joined", engine, missed))

    def leave(self, engine: Engine) -> None:
        record = self._departed[engine] = self._present.pop(engine)
        record.left = next(self._numbers)
        self.changes.append(EngineChange(record.left, "left", engine))
        self.newcomers = {index: text for index, text in self.newcomers.items() if index != engine}
        self.incarnations = {each: self.incarnations[each] for each in self._present}

    def distrust(self) -> None:
        """Forget what loads have shown, because a reply was taken for the wrong one."""
        for record in self._present.values():
            record.version = record.last_load = None
        self.incarnations = {engine: object() for engine in self._present}

    def admit(self, engine: int) -> None:
        newcomers = dict(self.newcomers)
        missed = newcomers.pop(engine, None)
        if missed is not None:
            self.changes.append(EngineChange(next(self._numbers), "admitted", engine, missed))
            self.newcomers = newcomers

    def call_sent(self, call: Pending, engines: Iterable[int]) -> None:
        names: Iterable[Engine] = [None] if None in self._present else engines
        records = self._under_way.setdefault(call, {})
        for name in filter(self.__contains__, names):
            record = records[name] = self._present[name]
            if isinstance(call.lasting, states.WeightLoad):
                record.version, record.last_load = None, call

    def call_ended(self, call: Pending, senders: Sequence[int | None]) -> None:
        records = self._under_way.pop(call, {})
        said = [reply.outcome().success for reply in call.replies]
        if len(said) == len(call.sent_to) and len(set(said)) == 1:
            outcomes = dict.fromkeys(records, said[0])
        else:
            outcomes = {who: yes for who, yes in zip(senders, said, strict=True) if who is not None}
        is_undoing = isinstance(call.lasting, states.Resume | states.Wake)
        for engine, record in records.items():
            if isinstance(call.lasting, states.Switch):
                record.note_switch(call.lasting, outcomes.get(engine))
            if outcomes.get(engine, not is_undoing and engine not in self.newcomers):
                record.apply(call.lasting)
            is_last = record.last_load is call
            if is_last and outcomes.get(engine) and isinstance(call.lasting, states.WeightLoad):
                record.version = states.version_of(call.lasting)
        self.review()

    def review(self) -> None:
        """Admit the newcomers that no longer lack anything."""
        missed = {engine: self._missed_by(self._present[engine]) for engine in self.newcomers}
        is_orphaned = bool(missed) and not self._members()
        for engine in [engine for engine, text in missed.items() if not text]:
            if is_orphaned:
                self._tell(f"engine {engine} missed {self.newcomers[engine]}, {_SERVES_ANYWAY}")
            self.admit(engine)
        self.newcomers = {engine: text for engine, text in missed.items() if text}

    def _record_of(self, engine: Engine) -> _Record | None:
        return self._present.get(None) or self._present.get(engine)

    def _tell(self, news: str) -> None:
        self._report(UnexpectedMessageError(news))

    def _members(self) -> list[_Record]:
        return [record for engine, record in self._present.items() if engine not in self.newcomers]

    def _missed_by(self, newcomer: _Record) -> str:
        members = self._members()
        missed = [each for member in members for each in member.missed_by(newcomer)]
        if members and not missed:
            missed = [
                f"{call.name}, which is under way"
                for call in self._under_way
                if not isinstance(call.lasting, InitWeightsUpdateGroupReqInput)
            ]
        return " and ".join(dict.fromkeys(missed))

    def _missed_by_all(self, engine: Engine, newcomer: _Record) -> str:
        """Compare with the engine that this one replaces, if no member has outlived that."""
        former = self._departed.get(engine) or next(reversed(self._departed.values()), None)
        if former is None or any(each.joined < former.left for each in self._members()):
            return ""
        return " and ".join(former.missed_by(newcomer))
