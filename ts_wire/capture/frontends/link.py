"""The observer of one input and its output.

A frontend has one such link as a rule. A gateway has one for each worker, and every worker calls
itself engine 0. Where the capture shows that links are of one process, they count as one frontend,
and their engines are numbered apart.

Frontends in several processes, such as vLLM's API servers, may share engines. `record` names the
process at each connection's other end, and engines in one process are twins.

A recording may go on after a frontend's process has ended. Time then stands still for its links.
They tell how its engines were left, until the frontend of a later process takes its place.
"""

from collections.abc import Iterator

from ts_wire.capture.message import ConnectionChange
from ts_wire.observer import meanings
from ts_wire.observer.engines import ObservedEngine
from ts_wire.observer.events import CaptureEnd, Event, Policy
from ts_wire.observer.findings import Findings
from ts_wire.observer.observer import Observer
from ts_wire.observer.records import Record
from ts_wire.observer.status import EngineCondition, merged

_MOST_ENGINES = 4096
_OF = " of process "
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
        # The process of each engine that a connection names, until the link's kind is known.
        self._announced: dict[int, str] = {}
        # For all links together: an engine in each such process.
        self._by_process: dict[tuple[int, str], ObservedEngine] = {}

    def belong_to(self, process: int, links: list["ObservedLink"]) -> None:
        for other in links:
            other._is_replaced |= other.ended_at is not None
            if other.process is None or other._is_replaced:
                continue
            self._by_process = other._by_process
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
        if self._announced and (self.engines.is_gateway_link or self.engines.present):
            self._meet_announced()

    def follow_change(self, change: ConnectionChange, index: int, elapsed: float | None) -> None:
        number, process = self._number_of(change.engine), (change.peer or "").partition(_OF)[2]
        if (
            process
            and number is not None
            and change.kind in ("opened", "joined")
            and change.socket in ("input", "output")
        ):
            self._announced[number] = process
        self.change(change._replace(engine=number), index, elapsed)

    def end(self, elapsed: float | None) -> None:
        self.ended_at = max(elapsed or 0.0, self.watchdog.now)
        for engine in self.engines.all():
            others = [each for each in engine.twins if each is not engine]
            for key in [key for key, each in self._by_process.items() if each is engine]:
                del self._by_process[key]
                if others:
                    self._by_process[key] = others[0]
            engine.leave_twins()

    def conditions(self, now: float | None) -> Iterator[EngineCondition]:
        if self.ended_at is None:
            # vLLM's parent process shakes hands, and then leaves the engines to its API servers.
            has_handed_over = self.watchdog.debts.neighbours and not self._is_past_handshake
            for each in super().conditions(now):
                if not (has_handed_over and each.state in ("unknown", "idle")):
                    yield each
        elif not self._is_replaced:
            for each in super().conditions(self.ended_at):
                is_known = each.state in ("stalled", "gone")
                yield each if is_known else each._replace(state="unknown", reason=_ENDED)

    def conclude(self, findings: Findings, ending: CaptureEnd) -> None:
        if ending.is_final or not self._is_replaced:
            super().conclude(findings, self._own(ending))

    def unfinished(self, ending: CaptureEnd) -> Iterator[Record]:
        return super().unfinished(self._own(ending))

    def _meet_announced(self) -> None:
        for number, process in self._announced.items():
            engine = self.engines.meet(number)
            if len(self._by_process) < _MOST_ENGINES and len(engine.twins) == 1:
                twin = self._by_process.setdefault((number, process), engine)
                if twin is not engine:
                    engine.join(twin)
        self._announced.clear()

    def _own(self, ending: CaptureEnd) -> CaptureEnd:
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


def conditions_of(links: list[ObservedLink], now: float | None) -> list[EngineCondition]:
    """Return a row for each engine, however many frontends it has."""
    rows: dict[object, list[EngineCondition]] = {}
    for link in links:
        for row in link.conditions(now):
            engine = link.engines.present.get(row.engine)
            rows.setdefault(engine.twins[0] if engine else (link, row.name), []).append(row)
    return list(map(merged, rows.values()))
