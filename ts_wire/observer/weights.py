"""Which weights each engine has, as far as its replies show."""

from dataclasses import dataclass

from ts_wire.messages.control_families import SHORT_TIMEOUT
from ts_wire.observer.engines import Ending, Engines
from ts_wire.observer.exchanges import ControlExchange
from ts_wire.observer.findings import Findings
from ts_wire.rules import states
from ts_wire.wording import engines_text, value_text

_MOST_ENGINES = 4096
_GROUPS_NAMED = 4


@dataclass(frozen=True, slots=True)
class Load:
    """Weights that an engine has loaded.

    Attributes:
        label: Their version, or else the number of the call.
        identity: Equal for equal weights.
    """

    index: int
    elapsed: float | None
    label: str
    identity: object


class Weights:
    """An engine that is not in `loaded` has the weights that it had before any load was seen."""

    def __init__(self) -> None:
        self.loaded: dict[int | None, Load] = {}
        self._refused: dict[int | None, int] = {}

    def answer(self, engine: int | None, exchange: ControlExchange, success: bool) -> None:
        if len(self.loaded) + len(self._refused) >= _MOST_ENGINES:
            return
        first, operation = exchange.sends[0], exchange.question.operation
        assert isinstance(operation, states.WeightLoad)
        if not success:
            self._refused[engine] = first.index
            return
        version = states.version_of(operation)
        label = f"#{first.index}" if version is None else version
        identity = hash(repr(operation)) if version is None else version
        self.loaded[engine] = Load(first.index, first.elapsed, label, identity)

    def forget(self, engine: int | None) -> None:
        self.loaded.pop(engine, None)

    def conclude(self, findings: Findings, engines: Engines, ending: Ending) -> None:
        """Report ranks on different weights. The caller knows that no load is unanswered."""
        if not self.loaded or None in self.loaded:
            return
        latest = max(self.loaded.values(), key=lambda load: load.index)
        age = ending.since(latest.elapsed)
        # A capture may lack an engine's load, or end while engines take their turns.
        may_miss = ending.is_partial or (
            engines.is_cut_short(ending) and (age or 0) < SHORT_TIMEOUT
        )
        groups: dict[object, list[int]] = {}
        for engine in engines.peers:
            load = self.loaded.get(engine)
            has_latest = load is not None and load.identity == latest.identity
            if has_latest or not may_miss or self._refused.get(engine, 0) >= latest.index:
                groups.setdefault(load and load.identity, []).append(engine)
        if len(groups) > 1:
            told = [self._describe(group) for group in list(groups.values())[:_GROUPS_NAMED]]
            text = f"the ranks end up on different weights: {'; '.join(told)}"
            findings.about(latest, "different-weights", text)

    def _describe(self, group: list[int]) -> str:
        load = self.loaded.get(group[0])
        if load is None:
            return f"{engines_text(group)} on those from before any load"
        name = (
            f"version {value_text(load.label)}"
            if load.label == load.identity
            else "unlabelled ones"
        )
        return f"{engines_text(group)} on {name}, since #{load.index}"
