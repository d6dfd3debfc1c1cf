"""The observer of one input and its output.

A frontend has one such link as a rule. A gateway has one for each worker, and every worker calls
itself engine 0. Where the capture shows that links are of one process, they count as one frontend,
and their engines are numbered apart.

A recording may go on after a frontend's process has ended. Time then stands still for its links.
They tell how its engines were left, until the frontend of a later process takes its place.
"""

from collections.abc import Iterator

from ts_wire.capture.message import ConnectionChange
from ts_wire.observer import meanings
from ts_wire.observer.events import Ending, Event, Policy
from ts_wire.observer.findings import Findings
from ts_wire.observer.observer import Observer
from ts_wire.observer.records import Record
from ts_wire.observer.status import EngineCondition

_MOST_ENGINES = 4096
_ENDED = "its frontend has ended"


class ObservedLink(Observer):
    """`number` counts the capture's links from 1."""

    def __init__(self, policy: Policy, number: int, frontend: int) -> None:
        super().__init__(policy, frontend)
        self.number = number
        self.process: int | None = None
        self.ended_at: float | None = None
        self._is_replaced = self._is_past_handshake = False
        # What the engines of this process are called, by link and by what they call themselves.
        self._numbers: dict[tuple[int, int], int] = {}

    def belong_to(self, process: int, links: list["ObservedLink"]) -> None:
        for other in links:
            other._is_replaced |= other.ended_at is not None
            if other.process is None or other._is_replaced:
                continue
            is_sibling = other.process == process
            # Frontends that are recorded together, such as vLLM's API servers, share engines.
            self.watchdog.debts.neighbours.append((other.watchdog.debts, not is_sibling))
            other.watchdog.debts.neighbours.append((self.watchdog.debts, not is_sibling))
            if is_sibling:
                self.reporter.frontend, self._numbers = other.reporter.frontend, other._numbers
        self.process = process

    def follow(self, event: Event, meaning: meanings.Meaning | None) -> None:
        self._is_past_handshake |= event.message.socket != "handshake"
        event.engine = self._number_of(event.engine)
        self.take(event, meaning)

    def follow_change(self, change: ConnectionChange, index: int, elapsed: float | None) -> None:
        self.change(change._replace(engine=self._number_of(change.engine)), index, elapsed)

    def conditions(self, now: float | None) -> Iterator[EngineCondition]:
        if self.ended_at is None:
            # vLLM's parent process shakes hands, and then leaves the engines to its API servers.
            has_handed_over = self.watchdog.debts.neighbours and not self._is_past_handshake
            for each in super().conditions(now):
                if not (has_handed_over and each.state == "unknown"):
                    yield each
        elif not self._is_replaced:
            for each in super().conditions(self.ended_at):
                is_known = each.state in ("stalled", "gone")
                yield each if is_known else each._replace(state="unknown", reason=_ENDED)

    def conclude(self, findings: Findings, ending: Ending) -> None:
        if ending.is_final or not self._is_replaced:
            super().conclude(findings, self._own(ending))

    def unfinished(self, ending: Ending) -> Iterator[Record]:
        return super().unfinished(self._own(ending))

    def _own(self, ending: Ending) -> Ending:
        if self.ended_at is None:
            return ending
        return ending._replace(time=self.ended_at, is_stopped=True)

    def _number_of(self, own: int | None) -> int | None:
        if own is None or self.process is None:
            return own
        numbers, key = self._numbers, (self.number, own)
        if key not in numbers and len(numbers) < _MOST_ENGINES:
            numbers[key] = max(numbers.values()) + 1 if own in numbers.values() else own
        return numbers.get(key, own)
