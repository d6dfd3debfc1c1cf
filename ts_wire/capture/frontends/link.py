"""The observer of one input and its output.

A frontend has one such link as a rule. A gateway has one for each worker, and every worker calls
itself engine 0. Where the capture shows that links are of one process, they count as one frontend,
and their engines are numbered apart.
"""

from ts_wire.capture.message import ConnectionChange
from ts_wire.observer import meanings
from ts_wire.observer.events import Event, Policy
from ts_wire.observer.observer import Observer

_MOST_ENGINES = 4096


class ObservedLink(Observer):
    """`number` counts the capture's links from 1."""

    def __init__(self, policy: Policy, number: int, frontend: int) -> None:
        super().__init__(policy, frontend)
        self.number = number
        self.process: int | None = None
        # What the engines of this process are called, by link and by what they call themselves.
        self._numbers: dict[tuple[int, int], int] = {}

    def belong_to(self, process: int, links: list["ObservedLink"]) -> None:
        for other in links:
            if other.process is None:
                continue
            is_sibling = other.process == process
            # Frontends that are recorded together, such as vLLM's API servers, share engines.
            self.watchdog.debts.neighbours.append((other.watchdog.debts, not is_sibling))
            other.watchdog.debts.neighbours.append((self.watchdog.debts, not is_sibling))
            if is_sibling:
                self.reporter.frontend, self._numbers = other.reporter.frontend, other._numbers
        self.process = process

    def follow(self, event: Event, meaning: meanings.Meaning | None) -> None:
        event.engine = self._number_of(event.engine)
        self.take(event, meaning)

    def follow_change(self, change: ConnectionChange, index: int, elapsed: float | None) -> None:
        self.change(change._replace(engine=self._number_of(change.engine)), index, elapsed)

    def _number_of(self, own: int | None) -> int | None:
        if own is None or self.process is None:
            return own
        numbers, key = self._numbers, (self.number, own)
        if key not in numbers and len(numbers) < _MOST_ENGINES:
            numbers[key] = max(numbers.values()) + 1 if own in numbers.values() else own
        return numbers.get(key, own)
