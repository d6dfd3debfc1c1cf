"""The least that our clients' design can cost, for the workloads in which they lose.

These trials keep what the design cannot do without: our codec, a row for each token of a step, the
checks of a job, and a thread that alone touches the sockets. They have no session, so they keep no
counts, timeouts or bounds, and do not even find a token's request.
"""

import asyncio
import queue
import threading
from array import array
from collections.abc import Callable, Iterator
from typing import Any

import ts_wire as w
from benchmarks.frontends import Bare, Pace, count_rows
from ts_wire.client.native import short_cuts
from ts_wire.codec.limits import DEFAULT_LIMITS
from ts_wire.messages.outputs import columns_of_slim
from ts_wire.rules.requests import normalise, objection_to
from ts_wire.sockets.context import send

READINGS = ("results_by_task", "results_by_thread", "steps_by_task", "steps_by_thread")


class Floor(Bare):
    def __init__(self, is_gateway: bool, is_threaded: bool) -> None:
        super().__init__(is_gateway, is_threaded)
        self._native = short_cuts()
        self._tasks: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    async def close(self) -> None:
        self._tasks.put(None)
        self._thread.join()
        await super().close()

    def build(self, rid: str, prompt: list[int]) -> Any:
        sampling = w.SamplingParams(max_new_tokens=1000, temperature=0.7)
        normalise(sampling, rid)
        assert objection_to(sampling) is None
        ids: Any = array("i", self._native.packed_ids(prompt))
        return w.TokenizedGenerateReqInput(
            rid=rid, input_ids=ids, sampling_params=sampling, stream=True
        )

    def submit(self, request: Any) -> None:
        self._tasks.put((send, self._input, [*self._envelope, request.encode()]))
        self.jobs.append(request.rid)

    async def results_by_thread(self, pace: Pace) -> int:
        pace.start()
        return sum(len(batch.rids) for batch in self._batches())

    results_by_task = results_by_thread

    async def steps_by_task(self, pace: Pace) -> int:
        steps: asyncio.Queue[Any] = asyncio.Queue()
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
        counts, running = self._start(pace, lambda rows: call_soon(steps.put_nowait, rows))
        while running:
            running -= count_rows(await steps.get(), counts)
            pace.step_read()
        return sum(counts.values())

    async def steps_by_thread(self, pace: Pace) -> int:
        steps: queue.SimpleQueue[Any] = queue.SimpleQueue()
        counts, running = self._start(pace, steps.put)
        while running:
            running -= count_rows(steps.get(), counts)
            pace.step_read()
        return sum(counts.values())

    def _start(self, pace: Pace, hand_over: Callable[[Any], object]) -> tuple[dict[str, int], int]:
        def read_steps() -> None:
            for batch in self._batches():
                rows: list[w.OutputRow] = []
                self._native.deliver_columns(columns_of_slim(batch), {}, [], 0, rows.append, None)
                hand_over(rows)
                del batch, rows

        counts = dict.fromkeys(self.jobs, 0)
        self._tasks.put((read_steps,))
        pace.start()
        return counts, len(counts)

    def _batches(self) -> Iterator[Any]:
        has_ended = False
        while not has_ended:
            frames = [self._output.recv()]
            batch = self._native.decode_untracked(w.BatchTokenIDOutSlim, frames, DEFAULT_LIMITS)
            has_ended = bool(batch.finished_reasons[0])
            yield batch
            del batch

    def _serve(self) -> None:
        for action, *arguments in iter(self._tasks.get, None):
            action(*arguments)
