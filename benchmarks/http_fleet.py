"""A call over HTTP to many mock workers, beside a call to the slowest of them alone.

python -m benchmarks.http_fleet [--quick]
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import statistics
import time
from functools import partial
from multiprocessing.connection import Connection

from benchmarks.timing import duration, print_table
from ts_wire import FlushCacheReqInput
from ts_wire.transport import Client

WORKERS = 256
_YES = {"success": True, "message": ""}


async def _answer(
    delays: list[float], own: int | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Answer as the worker `own`, or as a gateway to all of them."""
    path = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
    status, body = 200, dict[str, object](_YES)
    if path == "/v1/rl/workers":
        status = 200 if own is None else 404
        body = {"workers": [{"id": str(at), "url": f"ipc://{at}"} for at in range(len(delays))]}
    else:
        await reader.readexactly(len("{}"))
        await asyncio.sleep(delays[int(path.split("/")[4]) if own is None else own])
        body = {"status": 200, "body": body} if own is None else body
    content = json.dumps(body).encode()
    writer.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(content), content))
    writer.close()


def _serve(delays: list[float], pipe: Connection) -> None:
    async def serve() -> None:
        servers = [
            await asyncio.start_server(partial(_answer, delays, own), "127.0.0.1", 0, backlog=1024)
            for own in (None, *range(len(delays)))
        ]
        pipe.send([f"http://127.0.0.1:{each.sockets[0].getsockname()[1]}" for each in servers])
        await asyncio.Event().wait()

    asyncio.run(serve())


def _time(client: Client, workers: int) -> tuple[float, float]:
    """Return a call's wall time, and the client's CPU time."""
    wall, cpu = time.perf_counter(), time.process_time()
    result = client.submit(FlushCacheReqInput()).wait()
    assert result.success and len(result.replies) == workers
    return time.perf_counter() - wall, time.process_time() - cpu


def measure(slowest: float, rounds: int) -> list[list[str]]:
    # The slowest worker comes last, where it is asked latest.
    generator = random.Random(0)
    delays = sorted([generator.uniform(0, slowest) for _ in range(WORKERS - 1)] + [slowest])
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(delays, theirs))
    process.start()
    try:
        gateway, *urls = ours.recv()
        with Client.http(urls[-1]) as one, Client.http(*urls) as each, Client.http(gateway) as via:
            rivals = {"the slowest alone": (one, 1), f"{WORKERS} URLs": (each, WORKERS)}
            rivals[f"a gateway of {WORKERS}"] = (via, WORKERS)
            for client, _ in rivals.values():
                client.wait_ready()
            times = [[_time(*rival) for rival in rivals.values()] for _ in range(rounds)]
    finally:
        process.kill()
        process.join()
    return [
        [
            f"{slowest:g} s",
            name,
            duration(statistics.median(row[at][0] for row in times)),
            f"{statistics.median(row[at][0] / row[0][0] for row in times):.2f}",
            duration(statistics.median(row[at][1] for row in times)),
        ]
        for at, name in enumerate(rivals)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    is_quick = parser.parse_args().quick
    rows = measure(1.0, 1) if is_quick else measure(1.0, 5) + measure(5.0, 3)
    header = ["Slowest worker", "Call to", "Takes", "Ratio", "Client CPU"]
    print_table("One flush over HTTP", header, rows)


if __name__ == "__main__":
    main()
