"""The rivals of the end-to-end benchmarks: our clients, and what pyzmq and msgspec alone give.

Each can `build` and `submit` a job, and has one method for each way to read all its jobs. These
call `Pace.start` when they are ready, and return how many tokens they saw. Those that see each
step call `Pace.step_read` after it.
"""

import asyncio
import queue
import threading
import uuid
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

import msgspec
import zmq
import zmq.asyncio

import ts_wire as w
from benchmarks.baselines import struct_type
from benchmarks.scripted_engine import IDENTITY
from ts_wire.transport import Addresses, AsyncClient, Client, InferenceJobBuilder, TokenStream

Callback: TypeAlias = Callable[[], None]

_LOOPBACK = "tcp://127.0.0.1:*"
_Request, _Sampling = struct_type(w.TokenizedGenerateReqInput), struct_type(w.SamplingParams)


class Pace(NamedTuple):
    start: Callback
    step_read: Callback


class Bare:
    """It checks nothing, has no timeouts, and notices neither a lost token nor a dead engine."""

    def __init__(self, is_gateway: bool, is_threaded: bool) -> None:
        self._is_gateway = is_gateway
        self._context = zmq.Context()
        self._input = self._context.socket(zmq.ROUTER if is_gateway else zmq.PUSH)
        self._output = self._context.socket(zmq.PULL)
        self._input.set(zmq.SNDHWM, 0)
        self._input.bind(_LOOPBACK)
        self._output.bind(_LOOPBACK)
        sockets = self._input, self._output
        self.addresses = Addresses(*(each.get_string(zmq.LAST_ENDPOINT) for each in sockets))
        self._envelope = [IDENTITY, b"\x00"] if is_gateway else []
        self._encode = msgspec.msgpack.Encoder().encode
        batch = struct_type(w.BatchTokenIDOutSlim if is_gateway else w.BatchTokenIDOut)
        self._decode = msgspec.msgpack.Decoder(batch).decode
        self._receive = zmq.asyncio.Socket.from_socket(self._output).recv
        self.jobs: list[str] = []

    async def wait_ready(self) -> None:
        if self._is_gateway:
            self._input.recv_multipart()

    async def close(self) -> None:
        self._context.destroy(0)

    def build(self, rid: str, prompt: list[int]) -> Any:
        sampling = _Sampling(max_new_tokens=1000, temperature=0.7)
        return _Request(rid=rid, input_ids=prompt, sampling_params=sampling, stream=True)

    def submit(self, request: Any) -> None:
        self._input.send_multipart([*self._envelope, self._encode(request)])
        self.jobs.append(request.rid)

    async def results_by_task(self, pace: Pace) -> int:
        tokens: dict[str, list[int]] = {rid: [] for rid in self.jobs}
        results = {rid: asyncio.get_running_loop().create_future() for rid in self.jobs}
        tasks = await _started(map(_awaited, results.values()), pace)
        while tokens:
            batch = self._decode(await self._receive())
            for rid, ids, reason in zip(batch.rids, batch.output_ids, batch.finished_reasons):  # noqa: B905
                tokens[rid] += ids
                if reason:
                    results.pop(rid).set_result(tokens.pop(rid))
        return sum(map(len, await asyncio.gather(*tasks)))

    async def results_by_thread(self, pace: Pace) -> int:
        tokens: dict[str, list[int]] = {rid: [] for rid in self.jobs}
        results = []
        pace.start()
        while tokens:
            batch = self._decode(self._output.recv())
            for rid, ids, reason in zip(batch.rids, batch.output_ids, batch.finished_reasons):  # noqa: B905
                tokens[rid] += ids
                if reason:
                    results.append(tokens.pop(rid))
        return sum(map(len, results))

    async def steps_by_task(self, pace: Pace) -> int:
        counts, running = dict.fromkeys(self.jobs, 0), len(self.jobs)
        pace.start()
        while running:
            running -= _count_columns(self._decode(await self._receive()), counts)
            pace.step_read()
        return sum(counts.values())

    async def steps_by_thread(self, pace: Pace) -> int:
        counts, running = dict.fromkeys(self.jobs, 0), len(self.jobs)
        pace.start()
        while running:
            running -= _count_columns(self._decode(self._output.recv()), counts)
            pace.step_read()
        return sum(counts.values())

    async def rows_by_task(self, pace: Pace) -> int:
        async def read(own: Any, step_read: Callback | None) -> int:
            count, is_last = 0, False
            while not is_last:
                ids, is_last, _ = await own.get()
                count += len(ids)
                if step_read:
                    step_read()
            return count

        queues: dict[str, Any] = {rid: asyncio.Queue() for rid in self.jobs}
        tasks = await _started((read(*each) for each in _readers(queues.values(), pace)), pace)
        while queues:
            self._deal(await self._receive(), queues)
        return sum(await asyncio.gather(*tasks))

    async def rows_by_thread(self, pace: Pace, kind: Callable[[], Any] = queue.Queue) -> int:
        def read(own: Any, step_read: Callback | None) -> int:
            count, is_last = 0, False
            while not is_last:
                ids, is_last, _ = own.get()
                count += len(ids)
                if step_read:
                    step_read()
            return count

        def deal() -> None:
            pace.start()
            while queues:
                self._deal(self._output.recv(), queues)

        queues: dict[str, Any] = {rid: kind() for rid in self.jobs}
        return _in_threads(read, _readers(queues.values(), pace), deal)

    async def rows_by_simple_queue(self, pace: Pace) -> int:
        return await self.rows_by_thread(pace, queue.SimpleQueue)

    def _deal(self, payload: bytes, queues: dict[str, Any]) -> None:
        batch = self._decode(payload)
        columns = batch.output_ids, batch.finished_reasons, batch.output_token_logprobs_val
        for rid, ids, reason, logprobs in zip(batch.rids, *columns, strict=True):
            (queues.pop(rid) if reason else queues[rid]).put_nowait((ids, reason, logprobs))


class Ours:
    def __init__(self, is_gateway: bool, is_threaded: bool) -> None:
        cls: Any = Client if is_threaded else AsyncClient
        self._client = cls.gateway() if is_gateway else cls.internal()
        self.addresses = self._client.addresses
        self.jobs: list[TokenStream] = []

    async def wait_ready(self) -> None:
        if (waiting := self._client.wait_ready()) is not None:
            await waiting

    async def close(self) -> None:
        if (closing := self._client.close()) is not None:
            await closing

    def build(self, rid: str, prompt: list[int]) -> Any:
        sampling = w.SamplingParams(max_new_tokens=1000, temperature=0.7)
        return InferenceJobBuilder(prompt).with_state(sampling, rid=rid).build()

    def submit(self, job: Any) -> None:
        self.jobs.append(self._client.submit(job))

    async def results_by_task(self, pace: Pace) -> int:
        tasks = await _started(map(_awaited, self.jobs), pace)
        return sum(len(row.output_ids) for row in await asyncio.gather(*tasks))

    async def results_by_thread(self, pace: Pace) -> int:
        pace.start()
        return sum(len(stream.wait().output_ids) for stream in self.jobs)

    async def steps_by_task(self, pace: Pace) -> int:
        counts, steps = self._steps(pace)
        async for step in steps:
            count_rows(step, counts)
            pace.step_read()
        return sum(counts.values())

    async def steps_by_thread(self, pace: Pace) -> int:
        counts, steps = self._steps(pace)
        for step in steps:
            count_rows(step, counts)
            pace.step_read()
        return sum(counts.values())

    async def rows_by_task(self, pace: Pace) -> int:
        async def read(stream: TokenStream, step_read: Callback | None) -> int:
            count = 0
            async for row in stream:
                count += len(row.output_ids)
                if step_read:
                    step_read()
            return count

        tasks = await _started((read(*each) for each in _readers(self.jobs, pace)), pace)
        return sum(await asyncio.gather(*tasks))

    async def rows_by_thread(self, pace: Pace) -> int:
        def read(stream: TokenStream, step_read: Callback | None) -> int:
            count = 0
            for row in stream:
                count += len(row.output_ids)
                if step_read:
                    step_read()
            return count

        return _in_threads(read, _readers(self.jobs, pace), pace.start)

    rows_by_simple_queue = rows_by_thread

    def _steps(self, pace: Pace) -> tuple[dict[str, int], Any]:
        counts = dict.fromkeys([stream.rid for stream in self.jobs], 0)
        steps = self._client.steps(self.jobs)
        # As for the other ways to read, getting ready is not timed. This waits until that is over.
        self._client.abort()
        pace.start()
        return counts, steps


def new_rids(count: int) -> list[str]:
    return [uuid.uuid4().hex for _ in range(count)]


def _count_columns(batch: Any, counts: dict[str, int]) -> int:
    """What a server does at the least: find each request, and see its tokens and its end."""
    ended = 0
    for rid, ids, reason in zip(batch.rids, batch.output_ids, batch.finished_reasons):  # noqa: B905
        counts[rid] += len(ids)
        if reason:
            ended += 1
    return ended


def count_rows(rows: list[w.OutputRow], counts: dict[str, int]) -> int:
    ended = 0
    for row in rows:
        counts[row.rid] += len(row.output_ids)
        if row.finished_reason:
            ended += 1
    return ended


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


async def _started(readers: Iterable[Any], pace: Pace) -> list["asyncio.Task[Any]"]:
    tasks = list(map(asyncio.create_task, readers))
    await asyncio.sleep(0)
    pace.start()
    return tasks


def _readers(sources: Iterable[Any], pace: Pace) -> list[tuple[Any, Callback | None]]:
    """The last reader to get its row says that the step has been read."""
    *others, last = sources
    return [*((source, None) for source in others), (last, pace.step_read)]


def _in_threads(read: Callable[..., int], readers: Iterable[Any], main: Callback) -> int:
    counts: list[int] = []
    threads = [
        threading.Thread(target=lambda *each: counts.append(read(*each)), args=each)
        for each in readers
    ]
    for thread in threads:
        thread.start()
    main()
    for thread in threads:
        thread.join()
    return sum(counts)
