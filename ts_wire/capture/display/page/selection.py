"""What a page keeps of a capture of any size, in bounded memory.

The records themselves wait in the spool. Here each is known by its key, which is its number there.
"""

import heapq
import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from ts_wire.observer.findings import Finding
from ts_wire.observer.records import CallRecord, Record, RequestRecord, StateRecord
from ts_wire.wording import value_text

_Record = TypeVar("_Record")
# A record's claim to one of a contest's places. The highest win, and None does not compete.
_Score: TypeAlias = Callable[[_Record], float | None]
_ORDINARY_ENDINGS = ("stop", "length")
# A string as a finding's text quotes it. An apostrophe follows a letter, so it starts none.
_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1)[^\\])*\1""")


class Shortlist(Generic[_Record]):
    """Keeps the winners of some contests, and an even sample of all records to set them against.

    Attributes:
        groups: By name, the kinds of record of which the page says how many it has kept.
        counts: How many records each group has.
    """

    def __init__(
        self,
        sample_size: int,
        *contests: tuple[int, _Score[_Record]],
        **groups: Callable[[_Record], bool],
    ) -> None:
        """A contest is its number of places, and its score."""
        self.count = 0
        self.groups = groups
        self.counts: Counter[str] = Counter()
        # Seeded, so that a capture always gives the same page.
        draw = random.Random(0).random
        self._contests = [*contests, (sample_size, lambda _: draw())]
        self._winners: list[list[tuple[float, int]]] = [[] for _ in self._contests]

    def add(self, key: int, record: _Record) -> None:
        self.count += 1
        for name, has in self.groups.items():
            self.counts[name] += has(record)
        for (places, score_of), winners in zip(self._contests, self._winners, strict=True):
            score = score_of(record)
            if score is not None:
                # Of equal scores the earlier wins, since a cause comes before its effects.
                enter = heapq.heappush if len(winners) < places else heapq.heappushpop
                enter(winners, (score, -key))

    def keys(self, *more: Sequence[int]) -> list[int]:
        """Return each contest's best, then each one's second best, and so on; the sample last.

        `more` are the winners of further contests, the best first.
        """
        *contests, sample = (
            [-key for _, key in sorted(winners, reverse=True)] for winners in self._winners
        )
        return [key for tier in zip_longest(*contests, *more) for key in tier if key] + sample


def of_requests() -> Shortlist[RequestRecord]:
    return Shortlist(
        2500,
        (1500, lambda request: -request.index if request.is_faulty else None),
        (300, lambda request: request.index if request.is_faulty else None),
        (400, lambda request: max((s.end - s.start for s in request.stalls), default=None)),
        (400, lambda each: None if each.ending in _ORDINARY_ENDINGS else each.duration or 0),
        (400, lambda request: request.duration),
        (400, lambda request: request.first_token),
        (400, lambda request: request.longest_gap),
        faulty=lambda request: request.is_faulty,
        stalled=lambda request: bool(request.stalls),
    )


def of_calls() -> Shortlist[CallRecord]:
    return Shortlist(
        1500,
        (600, lambda call: -call.index if call.outcome == "refused" else None),
        (600, lambda call: -call.index if call.outcome == "unanswered" else None),
        (300, lambda call: None if call.outcome == "ok" else call.index),
        (300, _length),
        refused=lambda call: call.outcome == "refused",
        unanswered=lambda call: call.outcome == "unanswered",
    )


def of_states() -> Shortlist[StateRecord]:
    return Shortlist(
        3000, (1000, lambda band: 0 if band.last_index is None else None), (1000, _length)
    )


def _length(record: CallRecord | StateRecord) -> float | None:
    return None if record.start is None or record.end is None else record.end - record.start


class Name(NamedTuple):
    """How a finding refers to a record: a request by its id, bare or quoted; others by an index."""

    kind: type
    value: str | int | None


def named_by(
    findings: Sequence[Finding], records: Iterable[tuple[int, Record]]
) -> list[dict[int, type]]:
    """Return for each finding the keys and kinds of the records that it names, requests first."""
    names = [list(_names_in(finding)) for finding in findings]
    askers: dict[Name, list[int]] = defaultdict(list)
    for position, each in enumerate(names):
        for name in each:
            askers[name].append(position)
    best: dict[tuple[int, Name], tuple[tuple[float, ...], int]] = {}
    for key, record in records:
        for name in _names_of(record):
            for position in askers.get(name, ()):
                candidate = _misfit(record, findings[position]), key
                best[position, name] = min(best.get((position, name), candidate), candidate)
    return [
        {best[position, name][1]: name.kind for name in each if (position, name) in best}
        for position, each in enumerate(names)
    ]


def _names_in(finding: Finding) -> Iterator[Name]:
    yield Name(RequestRecord, finding.rid)
    yield from (Name(RequestRecord, each[0]) for each in _QUOTED.finditer(finding.text))
    for index in finding.index, *finding.evidence:
        if index is not None:
            yield from (Name(CallRecord, index), Name(StateRecord, index))


def _names_of(record: Record) -> list[Name]:
    if isinstance(record, RequestRecord):
        return [Name(RequestRecord, record.rid), Name(RequestRecord, value_text(record.rid))]
    if isinstance(record, CallRecord):
        return [Name(CallRecord, record.index), Name(CallRecord, record.reply_index)]
    return [Name(StateRecord, record.index)]


def _misfit(record: Record, finding: Finding) -> tuple[float, ...]:
    """An id may be used again, and many engines answer one call. The least misfit is meant."""
    is_elsewhere = finding.frontend not in (None, record.frontend)
    is_on_another = finding.engine not in (None, record.engine)
    if not isinstance(record, RequestRecord):
        is_fine = getattr(record, "outcome", None) == "ok"
        return is_elsewhere, is_on_another, is_fine, -(_length(record) or 0)
    last = math.inf if record.ending == "unfinished" else record.last_index
    index = finding.index or math.inf
    return is_elsewhere, max(record.index - index, index - last if index > last else 0)
