"""Which weights each engine has, as far as its replies show."""

from collections.abc import Mapping
from dataclasses import dataclass

from ts_wire.observer.findings import Findings
from ts_wire.rules import states, weights
from ts_wire.wording import engines_text, value_text

_GROUPS_NAMED = 4
_MOST_PARAMETERS = 100_000


@dataclass(frozen=True, slots=True)
class Load:
    """The number and time of a call that loaded weights, and their version if it gave one."""

    index: int
    elapsed: float | None
    version: str | None


class HeldWeights:
    """One engine's. Without a `load`, they are those from before any load was seen.

    Attributes:
        refused_at: The number of the latest load that it refused.
    """

    def __init__(self) -> None:
        self.load: Load | None = None
        self.labels: weights.Labels = {}
        self.refused_at = 0

    @property
    def version(self) -> str | None:
        """Their version, or else the number of their load."""
        load = self.load
        return load and (f"#{load.index}" if load.version is None else load.version)

    def take(self, index: int, elapsed: float | None, load: states.WeightLoad) -> None:
        self.load = Load(index, elapsed, states.version_of(load))
        if len(self.labels) > _MOST_PARAMETERS:
            self.labels.clear()
        weights.apply_load(self.labels, load)

    def __str__(self) -> str:
        if self.load is None:
            return "those from before any load"
        version = self.load.version
        name = "unlabelled ones" if version is None else f"version {value_text(version)}"
        return f"{name}, since #{self.load.index}"


def compare(
    findings: Findings, held: Mapping[int, HeldWeights], latest: Load, may_miss: bool
) -> None:
    """Report ranks on different weights. If a load `may_miss`, only a refusal shows that."""
    newest = next(each for each in held.values() if each.load is latest)
    groups: list[tuple[HeldWeights, list[int]]] = []
    for number, own in held.items():
        is_sure = not may_miss or own.refused_at >= latest.index
        if is_sure or weights.are_same(own.labels, newest.labels):
            group = next((g for g in groups if weights.are_same(own.labels, g[0].labels)), None)
            if group is not None:
                group[1].append(number)
            elif len(groups) < _GROUPS_NAMED:
                groups.append((own, [number]))
    if len(groups) > 1:
        told = "; ".join(f"{engines_text(numbers)} on {own}" for own, numbers in groups)
        findings.about(
            latest, "different-weights", f"the ranks end up on different weights: {told}"
        )
