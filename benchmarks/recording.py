"""What `ts-wire record` costs the process that it traces, and how many messages it can follow.

    python -m benchmarks.recording

A frontend on libzmq sends a message over ipc:// and waits for its echo, so that each message is a
system call of its own. It runs with and without a recorder, in turns. All figures are CPU time. The
thread that makes the call stands still while the tracer works, so its time is a delay.
"""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import zmq

import ts_wire

SIZES = (200, 4_000, 100_000, 1_000_000, 30_000_000)


class Cost(NamedTuple):
    """Seconds of CPU time. `all_tools` is the tracer and the recorder."""

    process: float
    tracer: float
    all_tools: float


def _echo(address: str) -> None:
    socket: zmq.Socket[bytes] = zmq.Context().socket(zmq.DEALER)
    socket.connect(address)
    while True:
        socket.send(socket.recv())


def _exchange(socket: "zmq.Socket[bytes]", payload: bytes, count: int) -> float:
    start = time.process_time()
    for _ in range(count):
        socket.send(payload)
        socket.recv()
    return time.process_time() - start


def _tracer_seconds() -> float:
    statuses = (path.read_text() for path in Path("/proc/self/task").glob("*/status"))
    thread = max(int(status.split("TracerPid:")[1].split()[0]) for status in statuses)
    return int(Path(f"/proc/{thread}/task/{thread}/schedstat").read_text().split()[0]) / 1e9


def _recorded(socket: "zmq.Socket[bytes]", payload: bytes, count: int, path: Path) -> Cost:
    words = ["-m", "ts_wire", "record", "--quiet", "--pid", str(os.getpid()), str(path)]
    pipes = subprocess.DEVNULL, subprocess.PIPE
    recorder = subprocess.Popen([sys.executable, *words], stdout=pipes[0], stderr=pipes[1])
    assert recorder.stderr is not None
    with recorder.stderr:
        if b"attached" not in (said := recorder.stderr.readline()):
            raise SystemExit(said.decode())
        before = _tracer_seconds()
        process, tracer = _exchange(socket, payload, count), _tracer_seconds() - before
        recorder.terminate()
        if f"after {2 * count:,} message".encode() not in (said := recorder.stderr.read()):
            raise SystemExit(f"the recorder missed some of {2 * count:,} messages: {said.decode()}")
    _, recorder.returncode, usage = os.wait4(recorder.pid, 0)
    path.unlink()
    return Cost(process, tracer, usage.ru_utime + usage.ru_stime)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--rounds", type=int, default=3, help="the median counts")
    rounds = range(parser.parse_args().rounds)
    print("| Bytes | The process alone, µs | Added to it | The tracer | The recorder |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, zmq.Context() as context:
        path, address = Path(folder) / "recording", f"ipc://{folder}/link"
        spawning = multiprocessing.get_context("spawn")
        engine = spawning.Process(target=_echo, args=[address], daemon=True)
        engine.start()
        with context.socket(zmq.DEALER) as socket:
            socket.bind(address)
            _exchange(socket, b"", 100)
            start_up = _recorded(socket, b"", 0, path).all_tools
            for size in SIZES:
                payload = ts_wire.AbortReq(rid="r" * size).encode()
                count = max(2, min(2000, 50_000_000 // size))
                _exchange(socket, payload, 2)
                runs = [
                    (_exchange(socket, payload, count), _recorded(socket, payload, count, path))
                    for _ in rounds
                ]
                columns = [
                    [alone for alone, _ in runs],
                    [cost.process - alone for alone, cost in runs],
                    [cost.tracer for _, cost in runs],
                    [cost.all_tools - cost.tracer - start_up for _, cost in runs],
                ]
                cells = (f"{statistics.median(each) * 1e6 / (2 * count):,.0f}" for each in columns)
                print(f"| {size:,} | {' | '.join(cells)} |", flush=True)
        engine.kill()


if __name__ == "__main__":
    main()
