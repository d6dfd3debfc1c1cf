"""A simulated process: the ranks that share an endpoint, and so die together.

That is one engine of the gateway link, or all ranks of the internal link. It is a task on the
simulator's event loop.
"""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, Literal, TypeAlias

from ts_wire.messages.control_families import ControlRequest
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.protocol.methods import is_named
from ts_wire.server.endpoint import EngineEndpoint
from ts_wire.server.engine_server import REQUESTS_BETWEEN_STEPS, hand_over
from ts_wire.server.responder import FrontendLost, Incoming, Operation
from ts_wire.testing.simulator.rank import Rank, RankSettings

Target: TypeAlias = type[ControlRequest[Any]] | str
_REQUESTS_KEPT = 10_000


@dataclass(slots=True)
class PlannedFault:
    """A fault that a test has asked for, and how many more times it strikes."""

    kind: Literal["delay", "refuse", "drop", "die", "exit"]
    target: Target
    times: float
    seconds: float = 0.0
    message: str = ""

    def hits(self, request: object) -> bool:
        if isinstance(self.target, str):
            return is_named(request, self.target)
        return isinstance(request, self.target)


class Journal:
    """What the processes share with the test's thread. Hold `changed` to touch any of them."""

    def __init__(self) -> None:
        self.changed = threading.Condition(threading.RLock())
        self.received: deque[tuple[int, object]] = deque(maxlen=_REQUESTS_KEPT)
        self.delayed: dict[object, Callable[[], None]] = {}

    def send_delayed(self, key: object) -> None:
        with self.changed:
            if key in self.delayed:
                self.delayed.pop(key)()


class Process:
    def __init__(
        self,
        endpoint: EngineEndpoint,
        indexes: Sequence[int],
        settings: RankSettings,
        journal: Journal,
    ) -> None:
        self.ranks = {index: Rank(index, settings, endpoint) for index in indexes}
        self.faults: dict[int, list[PlannedFault]] = {index: [] for index in indexes}
        self.is_alive = True
        self._schedulers = [rank.scheduler for rank in self.ranks.values()]
        for scheduler in self._schedulers:
            scheduler.siblings = self._schedulers
        self._endpoint, self._indexes, self._journal = endpoint, indexes, journal
        self._step_seconds = settings.step_seconds
        self._turn = 0
        # None while it lives. Then whether it tells the frontend that it exits.
        self._announces_end: bool | None = None
        self._stepper: asyncio.TimerHandle | None = None
        self._settler: asyncio.TimerHandle | None = None

    def start(self, loop: asyncio.AbstractEventLoop) -> "asyncio.Task[None]":
        self._loop, self._task = loop, loop.create_task(self._serve())
        self._task.add_done_callback(self._clean_up)
        return self._task

    def end(self, announce: bool) -> None:
        if self._announces_end is None:
            self._announces_end = announce
            self._task.cancel()

    async def _serve(self) -> None:
        while True:
            for _ in range(REQUESTS_BETWEEN_STEPS):
                incoming = await self._endpoint.receive_async()
                with self._journal.changed:
                    self._handle(incoming)
                    self._keep_stepping()
                if self._announces_end is not None:
                    return
            await asyncio.sleep(0)

    def _handle(self, incoming: Incoming) -> None:
        indexes = self._indexes
        if isinstance(incoming, TokenizedGenerateReqInput):
            indexes = [indexes[self._place(incoming.data_parallel_rank)]]
        for index in indexes:
            if isinstance(incoming, Operation):
                self._journal.received.append((index, incoming.request))
                self._operate(index, incoming)
                continue
            if not isinstance(incoming, FrontendLost):
                self._journal.received.append((index, incoming))
            hand_over(self.ranks[index].scheduler, incoming)

    def _place(self, pinned: int | None) -> int:
        """Like the real controller, take turns unless the request names a rank that exists."""
        if pinned is not None and 0 <= pinned < len(self._indexes):
            return pinned
        self._turn += 1
        return (self._turn - 1) % len(self._indexes)

    def _operate(self, index: int, call: Operation[Any]) -> None:
        fault, scheduler = self._take_fault(index, call.request), self.ranks[index].scheduler
        if fault is None:
            scheduler.operate(call, monotonic())
        elif fault.kind in ("die", "exit"):
            self._announces_end = fault.kind == "exit"
        elif fault.kind == "refuse":
            call.refuse(fault.message)
        else:
            scheduler.operate(call._delayed(partial(self._postpone, fault)), monotonic())

    def _postpone(self, fault: PlannedFault, answer: Callable[[], None]) -> None:
        if fault.kind == "delay":
            key = object()
            self._journal.delayed[key] = answer
            if fault.seconds < math.inf:
                self._loop.call_later(fault.seconds, self._journal.send_delayed, key)

    def _take_fault(self, index: int, request: object) -> PlannedFault | None:
        for position, fault in enumerate(self.faults[index]):
            if fault.hits(request):
                fault.times -= 1
                return fault if fault.times else self.faults[index].pop(position)
        return None

    def _keep_stepping(self) -> None:
        if self._stepper is None and any(each.has_work for each in self._schedulers):
            self._stepper = self._loop.call_later(self._step_seconds, self._step)
        deadlines = [each.deadline for each in self._schedulers if each.deadline is not None]
        if self._settler is not None:
            self._settler.cancel()
        if deadlines:
            self._settler = self._loop.call_at(min(deadlines), self._settle)
        self._journal.changed.notify_all()

    def _step(self) -> None:
        with self._journal.changed:
            self._stepper = None
            for scheduler in self._schedulers:
                scheduler.step(monotonic())
            self._keep_stepping()

    def _settle(self) -> None:
        with self._journal.changed:
            for scheduler in self._schedulers:
                scheduler.settle(monotonic())
            self._keep_stepping()

    def _clean_up(self, task: "asyncio.Task[None]") -> None:
        for timer in self._stepper, self._settler:
            if timer is not None:
                timer.cancel()
        self._endpoint.close(announce=self._announces_end is not False)
        with self._journal.changed:
            self.is_alive = False
            self._journal.changed.notify_all()
        if not task.cancelled():
            task.result()
