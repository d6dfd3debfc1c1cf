"""The least that our clients' design can cost, for the workloads in which they do not win.

These trials keep what the design cannot do without: our native code, a row for each token of a
step, the checks of a job, and a thread that alone touches the sockets. They have no session, so
nothing ever times out, fails or ends.
"""

import queue
import threading
from typing import Any

import ts_wire as w
from benchmarks.frontends import Bare, Pace, count_rows
from ts_wire.client.native import short_cuts
from ts_wire.client.session.groups import StreamGroup
from ts_wire.client.session.pending import Stream
from ts_wire.messages.outputs import columns_of_slim
from ts_wire.protocol.rows import slim_batch
from ts_wire.rules.requests import normalise, objection_to

READING = "steps_by_thread"


class Floor(Bare):
    def __init__(self, is_gateway: bool, is_threaded: bool) -> None:
        super().__init__(is_gateway, is_threaded)
        self._native = short_cuts()
        sample = columns_of_slim(slim_batch([]))
        self._scan = self._native.Scanner(sample, columns_of_slim, False, w.Limits()).scan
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
        ids = self._native.packed_ids(prompt)
        return w.TokenizedGenerateReqInput(
            rid=rid, input_ids=ids, sampling_params=sampling, stream=True
        )

    def submit(self, request: Any) -> None:
        self._tasks.put((self._native.send, self._input, [*self._envelope, request.encode()]))
        self.jobs.append(request.rid)

    async def results_by_task(self, pace: Pace) -> int:
        """This only clears the way for the next jobs, and is not timed."""
        return await self.steps_by_thread(pace)

    async def steps_by_thread(self, pace: Pace) -> int:
        group, steps = StreamGroup(keeps_open=True), queue.SimpleQueue[list[w.OutputRow]]()
        running = {
            rid: Stream(rid, 1.0, [], rid=rid, wants_rows=True, group=group) for rid in self.jobs
        }
        dealer = self._native.Dealer(running, [])

        def read_steps() -> None:
            has_ended = False
            while not has_ended:
                dealer.deal(self._scan([self._output.recv()]), 0.0, None, id)
                has_ended = bool(group.step[0].finished_reason)
                steps.put(group.step)
                group.step = []

        counts, left = dict.fromkeys(self.jobs, 0), len(self.jobs)
        self._tasks.put((read_steps,))
        pace.start()
        while left:
            left -= count_rows(steps.get(), counts)
            pace.step_read()
        return sum(counts.values())

    def _serve(self) -> None:
        for action, *arguments in iter(self._tasks.get, None):
            action(*arguments)
