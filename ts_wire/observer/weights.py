"""Which weights each engine has, as far as its replies show."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ts_wire.observer.findings import Findings, Moment
from ts_wire.rules import states, weights
from ts_wire.text import counted
from ts_wire.wording import engines_text, value_text

if TYPE_CHECKING:
    from ts_wire.observer.request import ObservedRequest

_MOST_PROMPTS = 1024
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
        claim: What it has itself said of their version since the load.
        discarded_by: The number of a release that threw them away, until the next load.
        unflushed: A load since which the cache was not emptied, and the prompts served since.
    """

    def __init__(self) -> None:
        self.load: Load | None = None
        self.labels: weights.Labels = {}
        self.refused_at = self.discarded_by = 0
        self.claim: Load | None = None
        self.unflushed: tuple[int, set[tuple[int, ...]]] | None = None

    @property
    def version(self) -> str | None:
        """Their version, or else the number of their load."""
        if self.load is None:
            return None
        return f"#{self.load.index}" if self.load.version is None else self.load.version

    def take(self, index: int, elapsed: float | None, load: states.WeightLoad) -> None:
        self.load = Load(index, elapsed, states.version_of(load))
        if len(self.labels) > _MOST_PARAMETERS:
            self.labels.clear()
        weights.apply_load(self.labels, load)
        self.claim, self.discarded_by = None, 0
        self.unflushed = None if states.flushes(load) else (index, set())

    def hear_of(self, at: Moment, version: str) -> None:
        """Take the version that a batch names."""
        if self.claim is None or self.claim.version != version:
            self.claim = Load(at.index, at.elapsed, version)

    def serve(
        self, findings: Findings, at: Moment, request: "ObservedRequest", cached: int
    ) -> None:
        """Take a request's first output. Each of these findings is made once."""
        if self.discarded_by:
            text = (
                f"{request.engine.name} makes tokens, though #{self.discarded_by} discarded its "
                "weights and no load was seen since"
            )
            findings.about(at, "discarded-weights", text, True, request.rid, [self.discarded_by])
            self.discarded_by = 0
        if self.unflushed is None or not request.head:
            return
        load, heads = self.unflushed
        head = tuple(request.head)
        # Only a prompt that starts alike can have filled the cache since the load.
        if cached > 0 and not any(each[:cached] == head[:cached] for each in heads):
            text = (
                f"request {value_text(request.rid)} reuses {counted(cached, 'cached token')} from "
                f"before the load #{load}, which left the cache as it was"
            )
            findings.about(at, "stale-cache", text, False, request.rid, [request.index, load])
            self.unflushed = None
        heads.add(head)
        if len(heads) > _MOST_PROMPTS:
            self.unflushed = None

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


def compare_claims(findings: Findings, claims: Mapping[int, Load], may_be_stale: bool) -> bool:
    """Report engines that name different versions. Answers to one call are never stale."""
    latest = max(claims.values(), key=lambda claim: claim.index)
    groups: dict[str | None, list[int]] = {}
    for number, claim in claims.items():
        if not may_be_stale or claim.index == latest.index:
            groups.setdefault(claim.version, []).append(number)
    if len(groups) > 1:
        named = list(groups.items())[:_GROUPS_NAMED]
        told = "; ".join(f"{engines_text(each)} on version {value_text(v)}" for v, each in named)
        findings.about(latest, "different-weights", f"the ranks report different weights: {told}")
    return len(groups) > 1
