"""What a weight swap knows of each engine, from the answers that it has had. It sends nothing.

A yes is worth something only while the process that said it is still there, since a replacement
starts with its boot weights and is not paused.

- On the ZMQ links a replacement shows as a new connection, and so as a new *incarnation*.
- Over HTTP it shows only as a version that falls back. That takes a worker which reports its
  version, and a version that our own loads gave it: any other may be the one that it boots with.

An engine that shows such a sign, or fails to answer a check, is *lost*: its weights are unknown for
the rest of the swap. Where a check cannot tell, the engine is *in doubt*: the swap goes on, and its
result says `unverified`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, final

from ts_wire.client.session.results import NO_VERSION
from ts_wire.client.swap_report import Answer, Engine, EngineStatus, Weights, named
from ts_wire.client.zmq.carrier import Carrier
from ts_wire.rules.states import Resume, WeightLoad

if TYPE_CHECKING:
    from ts_wire.client.http.carrier import HttpCarrier

_GONE, _REPLACED = "it is gone", "it came or went during the swap"
_ANSWERED_TWICE = "it was replaced during the swap, or also answered a former frontend's load"
_NOT_OURS = "a restart would not have shown, since a load names no weight_version"
_LATE_LOAD = "an earlier load got no answer, and may land at any time; if it cannot, call reset()"


@final
class Evidence:
    """`http` is the carrier once more if it is that of the HTTP link, and else None.

    Attributes:
        engines: Those that the pause went to.
        version: The last one that this swap's loads have named, or else an earlier swap's.
        lost: For each engine whose weights are unknown, why.
    """

    def __init__(self, carrier: Carrier, http: "HttpCarrier | None") -> None:
        self.engines: Sequence[Engine] = ()
        self.version: str | None = None
        self.lost: dict[Engine, str] = {}
        self._carrier, self._http = carrier, http
        self._incarnations: Mapping[Engine, object] = {}
        self._doubts: dict[Engine, str] = {}
        # The version that each engine should report, where that is known.
        self._expected: dict[Engine, str] = {}
        self._last_load_has_version = False
        self._versionless: set[Engine] = set()
        self._may_have_resumed: set[Engine] = set()

    def note_pause(
        self, answers: Sequence[Answer], incarnations: Mapping[Engine, object] | None
    ) -> None:
        self.engines = [each.engine for each in answers]
        self._incarnations = incarnations or self._carrier.incarnations
        self.note_deaths(answers)
        self._note_late_loads()

    def note_late_resumes(self) -> None:
        """Call this before each pause. A resume that is still on its way may arrive after it."""
        self._may_have_resumed |= {name for name, each in self._unanswered() if each is Resume}

    def note_load(self, answers: Sequence[Answer], version: str | None) -> None:
        self.note_deaths(answers)
        self._last_load_has_version = version is not None
        if version is not None:
            self.version = version
            self._expected |= {each.engine: version for each in answers if each.verdict == "yes"}

    def note_first_versions(self, answers: Iterable[Answer]) -> None:
        self._expected |= {each.engine: each.message for each in answers if each.verdict == "yes"}

    def note_deaths(self, answers: Iterable[Answer]) -> None:
        for each in answers:
            if each.is_gone and (each.verdict == "silent" or each.engine in self._expected):
                self.lost[each.engine] = each.message

    def note_versions(self, answers: Iterable[Answer]) -> None:
        """Hold the answers to `get_weight_version` against what was loaded."""
        for engine, verdict, message, is_gone in answers:
            if verdict == "yes" and self._expected.get(engine, message) != message:
                self.lost.setdefault(engine, f"its version is {message or None}")
            elif verdict == "no" and self._last_load_has_version:
                # A session forgets the version that it has loaded only if it sends another load.
                self.lost.setdefault(engine, "it got another load during the swap")
            elif verdict == "unsupported":
                self._versionless.add(engine)
            elif is_gone:
                self.lost.setdefault(engine, message)

    def note_check(self, answers: Sequence[Answer], weights: Weights) -> list[EngineStatus]:
        """Take every engine's answer to `get_weight_version`. Each is to hold `weights`."""
        self.find_replaced()
        self.note_versions(answers)
        self._note_late_loads()
        ours, fleet = set(self.engines), []
        for engine, verdict, message, is_gone in answers:
            if engine not in ours:
                self.lost[engine] = _REPLACED
            elif verdict in ("silent", "unsent"):
                self.lost.setdefault(engine, message or "it did not tell its version")
            elif self._http is not None and not self.is_confirmed(engine):
                why = NO_VERSION if engine in self._versionless else _NOT_OURS
                self._doubts.setdefault(engine, why)
            fleet.append(EngineStatus(engine, weights, engine in ours and not is_gone))
        # A gateway may have dropped a worker from its list.
        for engine in ours.difference(each.engine for each in answers):
            self.lost[engine] = _GONE
            fleet.append(EngineStatus(engine, weights, False))
        return fleet

    def is_confirmed(self, engine: Engine) -> bool:
        """Return whether a worker has a version that it reports and cannot have booted with."""
        is_ours = self.version is not None and self._expected.get(engine) == self.version
        return is_ours and engine not in self._versionless and engine not in self.lost

    def find_replaced(self) -> set[Engine]:
        """Return the engines whose process is not the one that got the pause. They are lost."""
        now, replaced = self._carrier.incarnations, {}
        for engine in self.engines:
            if engine in now and now[engine] != self._incarnations.get(engine):
                replaced[engine] = _ANSWERED_TWICE if engine is None else _REPLACED
            elif engine not in now and self._http is None:
                replaced[engine] = _GONE
        self.lost |= replaced
        return set(replaced)

    def corrected(
        self, fleet: Iterable[EngineStatus], paused_anew: Mapping[Engine, bool]
    ) -> list[EngineStatus]:
        """Return the statuses without what is not known to be true."""
        replaced = self.find_replaced()
        self.note_late_resumes()
        statuses = []
        for each in fleet:
            engine = each.engine
            doubt = None if each.weights in ("old", "unknown") else self._doubts.get(engine)
            why = self.lost.get(engine, doubt)
            is_paused = paused_anew.get(engine, each.is_paused and engine not in replaced)
            weights: Weights = each.weights if why is None else "unknown"
            is_paused = is_paused and engine not in self._may_have_resumed
            statuses.append(EngineStatus(engine, weights, is_paused, why or each.message))
        return statuses

    def why_unverified(self) -> str:
        by_reason: dict[str, list[Engine]] = {}
        for engine, reason in self._doubts.items():
            by_reason.setdefault(reason, []).append(engine)
        return "; ".join(f"{named(engines)}: {reason}" for reason, engines in by_reason.items())

    def _note_late_loads(self) -> None:
        for name, operation in self._unanswered():
            if issubclass(operation, WeightLoad) and name in self.engines:
                self._doubts[name] = _LATE_LOAD

    def _unanswered(self) -> list[tuple[str, type]]:
        # On a ZMQ link an engine gets its calls in order, so none can land late.
        return [] if self._http is None else self._http.unanswered()
