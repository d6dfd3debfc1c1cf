"""The rivals of the end-to-end benchmarks: our clients, and what pyzmq and msgspec alone give.

Each can `build` and `submit` a job, and `read` all its jobs, with a task or thread for each. The
last of these readers gets `on_step`, to call after each of its rows.
"""

import asyncio
import queue
import threading
import uuid
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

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


class Bare:
    """It checks nothing, has no timeouts, and notices neither a lost token nor a dead engine."""

    def __init__(self, is_gateway: bool, is_threaded: bool) -> None:
        self._is_gateway, self._is_threaded = is_gateway, is_threaded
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
        self._rids: list[str] = []

    async def wait_ready(self) -> None:
        if self._is_gateway:
            self._input.recv_multipart()

    def build(self, rid: str, prompt: list[int]) -> Any:
        sampling = _Sampling(max_new_tokens=1000, temperature=0.7)
        return _Request(rid=rid, input_ids=prompt, sampling_params=sampling, stream=True)

    def submit(self, request: Any) -> None:
        self._input.send_multipart([*self._envelope, self._encode(request)])
        self._rids.append(request.rid)

    async def read(self, start: Callback, on_step: Callback) -> int:
        rids, self._rids = self._rids, []
        if self._is_threaded:
            return self._read_in_threads(rids, start, on_step)
        queues: dict[str, Any] = {rid: asyncio.Queue() for rid in rids}
        output = zmq.asyncio.Socket.from_socket(self._output)

        async def deal() -> None:
            while queues:
                self._deal(await output.recv(), queues)

        async def read(own: Any, on_step: Callback | None) -> int:
            count, is_last = 0, False
            while not is_last:
                ids, is_last, _ = await own.get()
                count += len(ids)
                if on_step:
                    on_step()
            return count

        tasks = [asyncio.create_task(read(*each)) for each in _readers(queues.values(), on_step)]
        await asyncio.sleep(0)
        start()
        await deal()
        return sum(await asyncio.gather(*tasks))

    async def close(self) -> None:
        self._context.destroy(0)

    def _read_in_threads(self, rids: list[str], start: Callback, on_step: Callback) -> int:
        queues: dict[str, Any] = {rid: queue.SimpleQueue() for rid in rids}

        def read(own: Any, on_step: Callback | None) -> int:
            count, is_last = 0, False
            while not is_last:
                ids, is_last, _ = own.get()
                count += len(ids)
                if on_step:
                    on_step()
            return count

        def deal() -> None:
            start()
            while queues:
                self._deal(self._output.recv(), queues)

        return _in_threads(read, _readers(queues.values(), on_step), deal)

    def _deal(self, payload: bytes, queues: dict[str, Any]) -> None:
        batch = self._decode(payload)
        columns = batch.output_ids, batch.finished_reasons, batch.output_token_logprobs_val
        for rid, ids, reason, logprobs in zip(batch.rids, *columns, strict=True):
            (queues.pop(rid) if reason else queues[rid]).put_nowait((ids, reason, logprobs))


class Ours:
    def __init__(self, is_gateway: bool, is_threaded: bool) -> None:
        cls: Any = Client if is_threaded else AsyncClient
        self._client = cls.gateway() if is_gateway else cls.internal()
        self._is_threaded = is_threaded
        self.addresses = self._client.addresses
        self._streams: list[TokenStream] = []

    async def wait_ready(self) -> None:
        if (waiting := self._client.wait_ready()) is not None:
            await waiting

    def build(self, rid: str, prompt: list[int]) -> Any:
        sampling = w.SamplingParams(max_new_tokens=1000, temperature=0.7)
        return InferenceJobBuilder(prompt).with_state(sampling, rid=rid).build()

    def submit(self, job: Any) -> None:
        self._streams.append(self._client.submit(job))

    async def read(self, start: Callback, on_step: Callback) -> int:
        streams, self._streams = self._streams, []
        if self._is_threaded:
            return _in_threads(_count_tokens, _readers(streams, on_step), start)

        async def read(stream: TokenStream, on_step: Callback | None) -> int:
            count = 0
            async for row in stream:
                count += len(row.output_ids)
                if on_step:
                    on_step()
            return count

        tasks = [asyncio.create_task(read(*each)) for each in _readers(streams, on_step)]
        await asyncio.sleep(0)
        start()
        return sum(await asyncio.gather(*tasks))

    async def close(self) -> None:
        if (closing := self._client.close()) is not None:
            await closing


def new_rids(count: int) -> list[str]:
    return [uuid.uuid4().hex for _ in range(count)]


def _count_tokens(stream: TokenStream, on_step: Callback | None) -> int:
    count = 0
    for row in stream:
        count += len(row.output_ids)
        if on_step:
            on_step()
    return count


def _readers(sources: Iterable[Any], on_step: Callback) -> list[tuple[Any, Callback | None]]:
    *others, last = sources
    return [*((source, None) for source in others), (last, on_step)]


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
