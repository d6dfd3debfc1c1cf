"""What dies together: one engine of the gateway link, or all ranks of the internal link."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, Literal, TypeAlias

from ts_wire.messages.control_families import ControlOutput, ControlRequest
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.protocol.methods import is_named
from ts_wire.server.endpoint import EngineEndpoint
from ts_wire.server.engine_server import REQUESTS_BETWEEN_STEPS, hand_over
from ts_wire.server.responder import FrontendLost, Incoming, Operation
from ts_wire.testing.simulator.rank import Rank, RankSettings

Target: TypeAlias = type[ControlRequest[Any]] | str
_REQUESTS_KEPT = 10_000


@dataclass(slots=True)
class Mishap:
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


class _LateOperation:
    """Stands in for an operation whose answer is delayed or dropped."""

    def __init__(self, operation: Operation[Any], put_off: Callable[[Callable[[], None]], None]):
        self.request, self.method = operation.request, operation.method
        self._timeout = operation._timeout
        self._operation, self._put_off = operation, put_off

    def reply(self, reply: ControlOutput) -> None:
        self._put_off(partial(self._operation.reply, reply))

    def refuse(self, message: str) -> None:
        self._put_off(partial(self._operation.refuse, message))


class Process:
    def __init__(
        self,
        endpoint: EngineEndpoint,
        indexes: Sequence[int],
        settings: RankSettings,
        journal: Journal,
    ) -> None:
        self.ranks = {index: Rank(index, settings, endpoint) for index in indexes}
        self.mishaps: dict[int, list[Mishap]] = {index: [] for index in indexes}
        self.is_alive = True
        self._schedulers = [rank.scheduler for rank in self.ranks.values()]
        for scheduler in self._schedulers:
            scheduler.fleet = self._schedulers
        self._endpoint, self._indexes, self._journal = endpoint, indexes, journal
        self._step_seconds = settings.step_seconds
        self._turn = 0
        self._announces_end: bool | None = None
        self._stepper: asyncio.TimerHandle | None = None
        self._settler: asyncio.TimerHandle | None = None

    def start(self, loop: asyncio.AbstractEventLoop) -> "asyncio.Task[None]":
        self._loop, self._task = loop, loop.create_task(self._serve())
        self._task.add_done_callback(self._bury)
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

    def _operate(self, index: int, operation: Operation[Any]) -> None:
        mishap, scheduler = self._take_mishap(index, operation.request), self.ranks[index].scheduler
        if mishap is None:
            scheduler.operate(operation, monotonic())
        elif mishap.kind in ("die", "exit"):
            self._announces_end = mishap.kind == "exit"
        elif mishap.kind == "refuse":
            operation.refuse(mishap.message)
        else:
            scheduler.operate(
                _LateOperation(operation, partial(self._put_off, mishap)), monotonic()
            )

    def _put_off(self, mishap: Mishap, answer: Callable[[], None]) -> None:
        if mishap.kind == "delay":
            key = object()
            self._journal.delayed[key] = answer
            if mishap.seconds < math.inf:
                self._loop.call_later(mishap.seconds, self._journal.send_delayed, key)

    def _take_mishap(self, index: int, request: object) -> Mishap | None:
        for position, mishap in enumerate(self.mishaps[index]):
            if mishap.hits(request):
                mishap.times -= 1
                return mishap if mishap.times else self.mishaps[index].pop(position)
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

    def _bury(self, task: "asyncio.Task[None]") -> None:
        for timer in self._stepper, self._settler:
            if timer is not None:
                timer.cancel()
        self._endpoint.close(announce=self._announces_end is not False)
        with self._journal.changed:
            self.is_alive = False
            self._journal.changed.notify_all()
        if not task.cancelled():
            task.result()
