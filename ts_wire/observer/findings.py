"""What is wrong with a capture or with the conversation in it, kept in bounded memory."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, final

MOST_OF_A_RULE = 20


@final
@dataclass(frozen=True, slots=True)
class Finding:
    """A fault, or a mere remark.

    Attributes:
        rule: A stable name for the kind of finding, such as `missing-replies`.
        text: One line, safe to print.
        index: The number of the message that it is about, counted from 1.
        rid: The request that it is about.
        evidence: The numbers of other messages that show it, such as the call that caused it.
        elapsed: The time of its message, as in `Entry`.
        engine: The engine that is stalled or gone, if its number is known.
        frontend: The number of the conversation that it is about.
        seconds: How long a wait lasted. Where findings are cut, the longest are kept.
        count: How many findings it stands for. The last line of a rule sums up those that are cut.
    """

    rule: str
    text: str
    is_fault: bool
    index: int | None = None
    rid: str | None = field(default=None, repr=False, compare=False)
    evidence: tuple[int, ...] = field(default=(), repr=False, compare=False)
    elapsed: float | None = field(default=None, repr=False, compare=False)
    engine: int | None = field(default=None, repr=False, compare=False)
    frontend: int | None = field(default=None, repr=False, compare=False)
    seconds: float = field(default=0.0, repr=False, compare=False)
    count: int = field(default=1, repr=False, compare=False)

    def __str__(self) -> str:
        place = "" if self.index is None else f"#{self.index} "
        return f"{'fault' if self.is_fault else 'remark'}: {place}{self.text} [{self.rule}]"


class Moment(Protocol):
    """A message's number and time."""

    @property
    def index(self) -> int: ...
    @property
    def elapsed(self) -> float | None: ...


class Findings:
    """Keeps the worst findings of each rule, or else the first, and counts the rest."""

    def __init__(
        self, on_add: Callable[[Finding], None] | None = None, most: int = MOST_OF_A_RULE
    ) -> None:
        self.on_add, self.most = on_add, most
        self._counts: Counter[tuple[str, bool]] = Counter()
        # By a serial number, which keeps their order.
        self._kept: dict[int, Finding] = {}
        self._by_kind: dict[tuple[str, bool], list[int]] = {}
        self._serials = itertools.count()

    def add(self, finding: Finding) -> None:
        kind = finding.rule, finding.is_fault
        self._counts[kind] += 1
        alike = self._by_kind.setdefault(kind, [])
        if len(alike) >= self.most and finding.seconds:
            mildest = min(reversed(alike), key=lambda serial: self._kept[serial].seconds)
            if self._kept[mildest].seconds < finding.seconds:
                alike.remove(mildest)
                del self._kept[mildest]
        if len(alike) < self.most:
            alike.append(next(self._serials))
            self._kept[alike[-1]] = finding
        if self.on_add is not None:
            self.on_add(finding)

    def fault(self, rule: str, text: str, index: int | None = None) -> None:
        self.add(Finding(rule, text, True, index))

    def remark(self, rule: str, text: str, index: int | None = None) -> None:
        self.add(Finding(rule, text, False, index))

    def about(
        self,
        at: Moment,
        rule: str,
        text: str,
        is_fault: bool = True,
        rid: str | None = None,
        evidence: Iterable[int | None] = (),
        seconds: float | None = None,
    ) -> None:
        others = tuple(index for index in evidence if index is not None)
        self.add(
            Finding(rule, text, is_fault, at.index, rid, others, at.elapsed, seconds=seconds or 0)
        )

    def count_more(self, rule: str, is_fault: bool, count: int) -> None:
        """Count findings whose details were not kept."""
        self._counts[rule, is_fault] += count

    def absorb(self, other: "Findings", excuse: str = "", prefix: str = "", **changes: Any) -> None:
        """Add another's findings. With an excuse, its faults become remarks that give it."""
        left = other._counts.copy()
        for finding in other._kept.values():
            left[finding.rule, finding.is_fault] -= 1
            text = prefix + finding.text + (f"; {excuse}" if excuse else "")
            self.add(
                replace(finding, text=text, is_fault=finding.is_fault and not excuse, **changes)
            )
        for (rule, is_fault), count in left.items():
            self.count_more(rule, is_fault and not excuse, count)

    def listed(self) -> list[Finding]:
        """Return faults before remarks, each in the order of their messages."""
        listed = sorted(self._kept.values(), key=lambda finding: finding.index or 0)
        left = self._counts - Counter((each.rule, each.is_fault) for each in listed)
        for (rule, is_fault), count in left.items():
            listed.append(Finding(rule, f"and {count:,} more of this kind", is_fault, count=count))
        return sorted(listed, key=lambda finding: not finding.is_fault)
