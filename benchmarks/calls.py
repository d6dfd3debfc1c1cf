"""Control calls: the round trip against bare pyzmq, and many engines.

python -m benchmarks.calls [--quick]
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

import msgspec
import zmq
import zmq.asyncio

from benchmarks.scripted_engine import IDENTITY, connect
from benchmarks.timing import duration, print_table, take_turns
from ts_wire import FlushCacheReqInput, FlushCacheReqOutput
from ts_wire.sockets.context import send
from ts_wire.testing import SimulatedEngine
from ts_wire.transport import Addresses, AsyncClient

Call = Callable[[], Awaitable[object]]
_LOOPBACK = "tcp://127.0.0.1:*"


class BareRequest(msgspec.Struct, tag="FlushCacheReqInput", array_like=True):
    rid: str | None = None
    http_worker_ipc: str | None = None


class BareReply(msgspec.Struct, tag="FlushCacheReqOutput", array_like=True):
    rid: str | None = None
    http_worker_ipc: str | None = None
    success: bool = True


def answer_flushes(addresses: Addresses, is_gateway: bool) -> None:
    """The engine that both rivals call: as fast as Python allows, so that it hides little."""
    input, output = connect(addresses, is_gateway)
    encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(BareRequest).decode
    while True:
        decode(input.recv_multipart()[-1])
        output.send(encode(BareReply()))


@contextlib.contextmanager
def engine_process(addresses: Addresses, is_gateway: bool) -> Iterator[None]:
    spawn = multiprocessing.get_context("spawn")
    process = spawn.Process(target=answer_flushes, args=(addresses, is_gateway), daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def bare_sockets(
    stack: contextlib.AsyncExitStack, is_gateway: bool
) -> tuple[Any, Any, list[bytes]]:
    """Return the input and the output of an engine, and the frames that go before a request."""
    context = zmq.Context()
    stack.callback(context.destroy, 0)
    input, output = context.socket(zmq.ROUTER if is_gateway else zmq.PUSH), context.socket(zmq.PULL)
    input.bind(_LOOPBACK)
    output.bind(_LOOPBACK)
    addresses = Addresses(*(each.get_string(zmq.LAST_ENDPOINT) for each in (input, output)))
    stack.enter_context(engine_process(addresses, is_gateway))
    if is_gateway:
        input.recv_multipart()
    # The floor sends without waiting, which would lose a request until the engine has connected.
    input.poll(flags=zmq.POLLOUT)
    return input, output, [IDENTITY, b"\x02"] if is_gateway else []


async def bare_call(stack: contextlib.AsyncExitStack, is_gateway: bool) -> Call:
    """Send, then receive: no timeout, no matching and no notice of a dead engine."""
    *sockets, envelope = bare_sockets(stack, is_gateway)
    input, output = map(zmq.asyncio.Socket.from_socket, sockets)
    encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(BareReply).decode

    async def call() -> bool:
        await input.send_multipart([*envelope, encode(BareRequest())])
        return decode((await output.recv_multipart())[0]).success

    return call


async def floor_call(stack: contextlib.AsyncExitStack, is_gateway: bool) -> Call:
    """The same through an I/O thread, which has sent the request when the caller goes on."""
    input, output, envelope = bare_sockets(stack, is_gateway)
    loop = asyncio.get_running_loop()
    calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
    sent: queue.SimpleQueue[None] = queue.SimpleQueue()

    def serve() -> None:
        for frames, reply in iter(calls.get, None):
            send(input, frames)
            sent.put(None)
            loop.call_soon_threadsafe(reply.set_result, FlushCacheReqOutput.decode(output.recv()))

    async def call() -> bool:
        reply: asyncio.Future[FlushCacheReqOutput] = loop.create_future()
        calls.put(([*envelope, FlushCacheReqInput().encode()], reply))
        sent.get()
        return (await reply).success

    threading.Thread(target=serve, daemon=True).start()
    stack.callback(calls.put, None)
    return call


async def client_call(stack: contextlib.AsyncExitStack, is_gateway: bool) -> Call:
    client = AsyncClient.gateway() if is_gateway else AsyncClient.internal()
    await stack.enter_async_context(client)
    stack.enter_context(engine_process(client.addresses, is_gateway))

    async def call() -> bool:
        return (await client.submit(FlushCacheReqInput())).success

    return call


async def mean_seconds(
    call: Call, count: int, clock: Callable[[], float] = time.perf_counter
) -> float:
    start = clock()
    for _ in range(count):
        assert await call()
    return (clock() - start) / count


async def round_trip(
    is_gateway: bool, rounds: int, clock: Callable[[], float] = time.process_time
) -> list[str]:
    async with contextlib.AsyncExitStack() as stack:
        calls = [await make(stack, is_gateway) for make in (bare_call, floor_call, client_call)]
        rivals = [partial(mean_seconds, call, 100, clock) for call in calls]
        return await take_turns(*rivals, rounds=rounds)


async def fleet(engines: int, calls: int) -> list[str]:
    async with AsyncClient.gateway(engines=engines) as client:

        async def call() -> bool:
            replies = (await client.call("flush_cache")).replies
            return [reply.engine_index for reply in replies] == list(range(engines))

        with SimulatedEngine.gateway(client.addresses.handshake, ranks=engines):
            await client.wait_ready()
            return [str(engines), f"{calls:,}", duration(await mean_seconds(call, calls))]


def main(is_quick: bool) -> None:
    # Each link gets a new loop. The bare sockets stay registered with theirs when they close, so it
    # would never hear a later socket that got the same file descriptor.
    rounds = 20 if is_quick else 200
    rows = [
        [link, *asyncio.run(round_trip(link == "gateway", rounds, time.perf_counter))]
        for link in ("internal", "gateway")
    ]
    print_table(
        "Round trip, by the clock",
        ["Link", "pyzmq and msgspec", "AsyncClient", "Ratio", "Floor"],
        rows,
    )
    rows = [asyncio.run(fleet(64, 20 if is_quick else 500))]
    print_table("One client, calls by name", ["Engines", "Calls", "Time for each"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="small sizes, for a smoke test")
    main(parser.parse_args().quick)
