"""Engines that hang up or exit, and those that take their places."""

from ts_wire.observer import unfinished
from ts_wire.observer.engines import Engines, ObservedEngine, Trouble
from ts_wire.observer.events import CaptureEnd, Change, Event
from ts_wire.observer.findings import Finding, Findings
from ts_wire.observer.records import StateRecord
from ts_wire.observer.reporter import Reporter
from ts_wire.observer.request import ObservedRequest
from ts_wire.observer.requests import Requests
from ts_wire.observer.watchdog import Watchdog
from ts_wire.text import counted

# In an orderly shutdown the engine may go first, and the frontend within this many seconds.
_SHUTDOWN_SECONDS = 5.0
# Last words may come this long after another of the engine's connections has closed.
_LAST_WORDS_SECONDS = 1.0
_EXITED = "it exited (ENGINE_CORE_DEAD)"


class Deaths:
    """An engine that is gone is a fault if it had requests, or if its frontend lives on.

    Attributes:
        last_use: When the frontend last sent a request or a call.
    """

    def __init__(
        self, reporter: Reporter, engines: Engines, requests: Requests, watchdog: Watchdog
    ) -> None:
        self.last_use: float | None = None
        self._reporter, self._engines, self._requests, self._watchdog = (
            reporter, engines, requests, watchdog,
        )  # fmt: skip

    def hang_up(self, change: Change, index: int, elapsed: float | None) -> None:
        engines = self._engines
        engine = engines.at_end_of(change)
        if engine is not None and engine.death is not None:
            return
        if engine is None and change.socket != "output":
            return
        key = None if engine is None else engine.key
        is_named = engine is not engines.pool or change.engine is not None
        name = engine.name if engine is not None and is_named else "an engine"
        trouble = Trouble(index, elapsed, key, f"{name} died or hung up")
        if engine is None and not any(each.death for each in engines.all()):
            engine = engines.get(change.peer)
        if engine is not None:
            self._watchdog.end(trouble, engine)
            engine.death = Trouble(index, elapsed, key, "its connection closed")
        engines.troubles.append(trouble)
        self._requests.epoch += 1
        (engine or engines.pool).state.forget()

    def exit(self, event: Event) -> None:
        text = f"{_name_in(event)} exited (ENGINE_CORE_DEAD)"
        self._reporter.findings.about(event, "engine-exit", text)
        if (engine := self.bury(event, f"#{event.index}")) is not None:
            engine.death = Trouble(event.index, event.elapsed, engine.key, _EXITED)

    def bury(self, event: Event, sign: str) -> ObservedEngine | None:
        """End what was with an engine that has exited or been replaced, if it is known which."""
        engines, requests = self._engines, self._requests
        text = f"{_name_in(event)} died ({sign})"
        trouble = Trouble(event.index, event.elapsed, event.engine, text)
        is_known = event.engine is not None or engines.so_far() == 1
        engine = engines.get(event.engine)
        if event.engine is None and len(engines.present) == 1:
            (engine,) = engines.present.values()
        if is_known and engine.silence.invited is None:
            self._watchdog.end(event, engine)
        engines.troubles.append(trouble)
        if not is_known:
            return None
        for request in requests.on(engines.get(event.engine)):
            first = requests.trouble_of(request) or trouble
            request.is_faulty = not (first.is_gap or request.may_be_aborted)
            # The newcomer may be handed what was sent while nobody was there.
            request.is_shared = True
            findings = self._reporter.findings
            unfinished.report(findings, request, first.text, request.is_faulty, first.index)
            requests.end(event, request, "lost")
        engines.restart(engine)
        return engine

    def revive(self, event: Event, engine: ObservedEngine, is_sure: bool = False) -> None:
        """Take a message from an engine that was gone. A registration `is_sure` to be new."""
        for each in {engine, *(e for e in self._engines.all() if e.number is None and is_sure)}:
            death = each.death
            if death is None:
                continue
            gone_for = (event.elapsed or 0) - (death.elapsed or 0)
            if is_sure or gone_for > _LAST_WORDS_SECONDS:
                record = self.record(each, event.elapsed)
                record.last_index, each.death = event.index, None
                self._reporter.record(record)
                if death.text != _EXITED:
                    text = f"was gone until #{event.index}: {death.text}"
                    self._reporter.findings.add(_finding(each, death, text, gone_for))
                self._engines.drop_connections(each)

    def record(self, engine: ObservedEngine, end: float | None) -> StateRecord:
        assert engine.death is not None
        death = engine.death
        record = engine.state.likely.open("gone", "", engine.number, death.index, death.elapsed)
        record.end = end
        return record

    def conclude(self, findings: Findings, ending: CaptureEnd) -> None:
        grace = min(_SHUTDOWN_SECONDS, self._watchdog.patience)
        for engine in self._engines.all():
            death = engine.death
            if death is None or death.text == _EXITED or death.elapsed is None:
                continue
            gone_for = max(0.0, ending.since(death.elapsed) or 0)
            is_missed = self.last_use is not None and self.last_use > death.elapsed
            left = (
                0 if ending.has_hidden_gaps else sum(map(self._is_left, engine.requests.values()))
            )
            # A packet capture may go on with the traffic of other frontends.
            outlived = gone_for if ending.is_stopped else self._watchdog.now - death.elapsed
            if left or is_missed or outlived >= grace:
                why = f"with {counted(left, 'request')}" if left else "and its frontend lives on"
                text = f"is gone, {why}: {death.text}"
                findings.add(_finding(engine, death, text, gone_for))

    def _is_left(self, request: ObservedRequest) -> bool:
        trouble = self._requests.trouble_of(request)
        return not request.may_be_aborted and not (trouble and trouble.is_gap)


def _name_in(event: Event) -> str:
    return "an engine" if event.engine is None else f"engine {event.engine}"


def _finding(engine: ObservedEngine, death: Trouble, text: str, seconds: float) -> Finding:
    text = f"{engine.name} {text}"
    return Finding(
        "engine-gone", text, True, elapsed=death.elapsed, engine=engine.number, seconds=seconds
    )
