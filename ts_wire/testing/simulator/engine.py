"""Simulated engines on real sockets, with faults on demand."""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any, final

from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.messages.control_families import ControlRequest
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.protocol.arguments import integer
from ts_wire.protocol.arguments import seconds as checked_seconds
from ts_wire.protocol.errors import MisuseError
from ts_wire.protocol.handshake import MOST_ENGINES, declared
from ts_wire.protocol.methods import operation_named
from ts_wire.rules.states import REVISION_1, REVISIONS
from ts_wire.server.endpoint import EngineEndpoint
from ts_wire.server.responder import Intake
from ts_wire.server.scheduler import PAGE_TOKENS
from ts_wire.testing.simulator.process import Journal, PlannedFault, Process, Target
from ts_wire.testing.simulator.rank import MOST_RUNNING, RankSettings
from ts_wire.text import quoted


@final
class SimulatedEngine:
    """Stands in for an engine, to test a frontend without a GPU. It runs in a thread of its own.

    It keeps the rules of its `revision`: "revision-1" or "release-0.1.1". Tokens depend only on the
    prompt, their position and the weight version. A fault's `operation` is a request class, a tag
    or a method name; it strikes `times` times (None: always) on `rank` (None: on each).
    """

    def __init__(
        self, endpoints: Mapping[range, EngineEndpoint], settings: RankSettings, start: bool
    ) -> None:
        self._journal = Journal()
        self._changed = self._journal.changed
        self._process_of: dict[int, Process] = {}
        self._loop = asyncio.SelectorEventLoop()
        tasks = []
        for ranks, endpoint in endpoints.items():
            process = Process(endpoint, ranks, settings, self._journal)
            self._process_of.update(dict.fromkeys(ranks, process))
            tasks.append(process.start(self._loop))
        self._thread = threading.Thread(
            target=self._work, args=[tasks], name="ts-wire-engine", daemon=True
        )
        if start:
            self.start()

    @classmethod
    def gateway(
        cls,
        handshake: str | None,
        *,
        ranks: int = 1,
        first_index: int = 0,
        vocab_size: int = 16,
        max_model_len: int = 4096,
        step_seconds: float = 0.001,
        start: bool = True,
        revision: str = REVISION_1.name,
    ) -> "SimulatedEngine":
        """Connect `ranks` engines to the gateway link, numbered from `first_index`."""
        settings = _settings(revision, ranks, vocab_size, max_model_len, step_seconds)
        first = integer("first_index", first_index, 0, MOST_ENGINES - ranks)
        endpoints = {}
        with contextlib.ExitStack() as undo:
            for index in range(first, first + ranks):
                registration = _registration(settings, index - first, ranks)
                is_deaf = not settings.revision.takes_gateway_control
                intake = Intake(index, 1, DEFAULT_LIMITS, is_deaf=is_deaf)
                endpoint = EngineEndpoint._registering(handshake or "", registration, intake)
                endpoints[range(index, index + 1)] = undo.enter_context(endpoint)
            undo.pop_all()
        return cls(endpoints, settings, start)

    @classmethod
    def internal(
        cls,
        *,
        input: str,
        output: str,
        ranks: int = 1,
        vocab_size: int = 16,
        max_model_len: int = 4096,
        step_seconds: float = 0.001,
        start: bool = True,
        revision: str = REVISION_1.name,
    ) -> "SimulatedEngine":
        """Connect a controller with `ranks` ranks to the internal link."""
        settings = _settings(revision, ranks, vocab_size, max_model_len, step_seconds)
        endpoint = EngineEndpoint.internal(input=input, output=output, ranks=ranks)
        return cls({range(ranks): endpoint}, settings, start)

    def start(self) -> None:
        """Begin to serve. With `start=False`, faults can be set before the first request."""
        if self._thread.ident is None:
            self._thread.start()

    def delay(
        self, operation: Target, seconds: float, *, rank: int | None = None, times: int | None = 1
    ) -> None:
        """Carry the operation out, but answer late: after `seconds`, or on `send_delayed()`."""
        self._inject(
            rank, times, "delay", operation, seconds=checked_seconds(seconds, 0, "seconds")
        )

    def refuse(
        self,
        operation: Target,
        message: str = "refused on request",
        *,
        rank: int | None = None,
        times: int | None = 1,
    ) -> None:
        """Answer with a failure, and do nothing."""
        self._inject(rank, times, "refuse", operation, message=message)

    def drop(self, operation: Target, *, rank: int | None = None, times: int | None = 1) -> None:
        """Carry the operation out, and never answer."""
        self._inject(rank, times, "drop", operation)

    def die(
        self, operation: Target | None = None, *, rank: int | None = None, announce: bool = False
    ) -> None:
        """Vanish as if killed: now, or when the operation arrives. `announce` exits properly.

        On the internal link one rank takes all the others with it.
        """
        if operation is not None:
            self._inject(rank, 1, "exit" if announce else "die", operation)
            return
        doomed = {self._process_of[each] for each in self._ranks(rank)}
        for process in doomed:
            # The loop closes when the last rank has died.
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(process.end, announce)
        self.start()
        self.wait_until(lambda: not any(process.is_alive for process in doomed))

    def send_delayed(self) -> None:
        """Send every delayed answer now."""
        with self._changed:
            for key in list(self._journal.delayed):
                self._journal.send_delayed(key)

    def state(self, rank: int = 0) -> dict[str, Any]:
        """Return what `GetInternalStateReq` would: requests, pause, memory and weight version."""
        self._ranks(rank)
        with self._changed:
            return self._process_of[rank].ranks[rank].state()

    @property
    def received(self) -> list[tuple[int, object]]:
        """The latest 10,000 requests, each after the rank that got it."""
        with self._changed:
            return list(self._journal.received)

    @property
    def is_alive(self) -> bool:
        """Whether any rank is left."""
        return any(process.is_alive for process in self._process_of.values())

    def wait_until(self, condition: Callable[[], object], timeout: float = 60) -> bool:
        """Block until a condition on `state`, `received` or `is_alive` holds; False on timeout."""
        limit = min(checked_seconds(timeout, 0), threading.TIMEOUT_MAX)
        with self._changed:
            return bool(self._changed.wait_for(condition, limit))

    def close(self) -> None:
        """Exit properly, and release the thread and sockets."""
        self.die(announce=True)
        self._thread.join()

    def __enter__(self) -> "SimulatedEngine":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _ranks(self, rank: int | None) -> list[int]:
        ranks = list(self._process_of)
        if rank is not None and rank not in ranks:
            raise MisuseError(f"no rank {rank}: the ranks are {ranks[0]} to {ranks[-1]}")
        return ranks if rank is None else [rank]

    def _inject(
        self, rank: int | None, times: int | None, kind: Any, target: Target, **details: Any
    ) -> None:
        if not (isinstance(target, type) and issubclass(target, ControlRequest)):
            operation_named(str(target))
        count = math.inf if times is None else integer("times", times, 1, 1 << 62)
        with self._changed:
            for each in self._ranks(rank):
                self._process_of[each].faults[each].append(
                    PlannedFault(kind, target, count, **details)
                )

    def _work(self, tasks: "list[asyncio.Task[None]]") -> None:
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(asyncio.wait(tasks))


def _settings(
    revision: str, ranks: int, vocab_size: int, max_model_len: int, step_seconds: float
) -> RankSettings:
    integer("ranks", ranks, 1, MOST_ENGINES)
    if not isinstance(revision, str) or revision not in REVISIONS:
        raise MisuseError(f"revision is {' or '.join(REVISIONS)}, not {quoted(revision)}")
    return RankSettings(
        REVISIONS[revision],
        integer("vocab_size", vocab_size, 1, 1 << 31),
        integer("max_model_len", max_model_len, 2, 1 << 31),
        checked_seconds(step_seconds, 0, "step_seconds"),
    )


def _registration(settings: RankSettings, rank: int, ranks: int) -> EngineCoreReadyResponse:
    registration = EngineCoreReadyResponse(
        max_model_len=settings.max_model_len,
        num_gpu_blocks=1024,
        prefix_granularity=PAGE_TOKENS,
        vllm_version="ts-wire-simulated",
        world_size=ranks,
        data_parallel_size=ranks,
        data_parallel_rank=rank,
        max_num_seqs=MOST_RUNNING,
        instance_id="simulated",
    )
    return declared(registration) if settings.revision.takes_gateway_control else registration
