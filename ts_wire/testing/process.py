"""What dies together: one engine of the gateway link, or all ranks of the internal link."""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

from ts_wire.frames import Abort
from ts_wire.messages.control_families import ControlRequest
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.protocol.methods import is_named
from ts_wire.protocol.serving import FrontendLost, Incoming, Operation
from ts_wire.testing.scheduler import Model, Scheduler
from ts_wire.transport.endpoint import EngineEndpoint

Target: TypeAlias = type[ControlRequest[Any]] | str
_REQUESTS_KEPT = 10_000
_REQUESTS_AT_ONCE = 64


@dataclass(slots=True)
class Fault:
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
        self, endpoint: EngineEndpoint, ranks: Sequence[int], model: Model, journal: Journal
    ) -> None:
        self.schedulers = {rank: Scheduler(rank, model, endpoint.send_rows) for rank in ranks}
        self.faults: dict[int, list[Fault]] = {rank: [] for rank in ranks}
        self.is_alive = True
        self._endpoint, self._ranks, self._journal = endpoint, ranks, journal
        self._step_seconds = model.step_seconds
        self._turn = 0
        self._announces_end: bool | None = None
        self._stepper: asyncio.TimerHandle | None = None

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
            for _ in range(_REQUESTS_AT_ONCE):
                incoming = await self._endpoint.receive_async()
                with self._journal.changed:
                    self._handle(incoming)
                    self._keep_stepping()
                if self._announces_end is not None:
                    return
            await asyncio.sleep(0)

    def _handle(self, incoming: Incoming) -> None:
        ranks = self._ranks
        if isinstance(incoming, TokenizedGenerateReqInput):
            pinned = incoming.data_parallel_rank
            ranks = [ranks[(self._turn if pinned is None else pinned) % len(ranks)]]
            self._turn += pinned is None
        for rank in ranks:
            scheduler = self.schedulers[rank]
            if isinstance(incoming, FrontendLost):
                scheduler.abort(None)
                continue
            request = incoming.request if isinstance(incoming, Operation) else incoming
            self._journal.received.append((rank, request))
            if isinstance(incoming, Operation):
                self._operate(scheduler, incoming)
            elif isinstance(incoming, Abort):
                scheduler.abort(incoming.rids)
            elif isinstance(incoming, TokenizedGenerateReqInput):
                scheduler.add(incoming)

    def _operate(self, scheduler: Scheduler, operation: Operation[Any]) -> None:
        fault = self._take_fault(scheduler.rank, operation.request)

        def say(words: Callable[[Any], None], what: object) -> None:
            if fault is None:
                words(what)
            elif fault.kind == "delay":
                key = object()
                self._journal.delayed[key] = partial(words, what)
                if fault.seconds < math.inf:
                    self._loop.call_later(fault.seconds, self._journal.send_delayed, key)

        if fault is not None and fault.kind in ("die", "exit"):
            self._announces_end = fault.kind == "exit"
        elif fault is not None and fault.kind == "refuse":
            operation.refuse(fault.message)
        else:
            refusal = scheduler.operate(operation.request, partial(say, operation.reply))
            if refusal is not None:
                say(operation.refuse, refusal)

    def _take_fault(self, rank: int, request: object) -> Fault | None:
        for position, fault in enumerate(self.faults[rank]):
            if fault.hits(request):
                fault.times -= 1
                return fault if fault.times else self.faults[rank].pop(position)
        return None

    def _keep_stepping(self) -> None:
        if self._stepper is None and any(each.has_work for each in self.schedulers.values()):
            self._stepper = self._loop.call_later(self._step_seconds, self._step)
        self._journal.changed.notify_all()

    def _step(self) -> None:
        with self._journal.changed:
            self._stepper = None
            for scheduler in self.schedulers.values():
                scheduler.step()
            self._keep_stepping()

    def _bury(self, task: "asyncio.Task[None]") -> None:
        if self._stepper is not None:
            self._stepper.cancel()
        self._endpoint.close(announce=self._announces_end is not False)
        with self._journal.changed:
            self.is_alive = False
            self._journal.changed.notify_all()
        if not task.cancelled():
            task.result()
