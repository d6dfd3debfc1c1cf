"""An engine in a process of its own, which sends what a benchmark tells it to."""

import contextlib
import multiprocessing
import random
import time
from collections.abc import Iterator
from ctypes import c_int
from dataclasses import dataclass
from multiprocessing.connection import Connection

import zmq

from ts_wire import EngineCoreReadyResponse, OutputRow
from ts_wire.protocol import handshake
from ts_wire.protocol.rows import full_batch, slim_batch
from ts_wire.protocol.salvage import first_two
from ts_wire.sockets.context import Socket
from ts_wire.transport import Addresses

IDENTITY = handshake.identity_of(0)
VOCABULARY = 150_000


@dataclass(frozen=True)
class Script:
    """Take `jobs` requests, and then give each one token in each of `steps` steps.

    Before a step the engine sleeps for `pause`. If it `waits_for_reader`, it sleeps on until the
    frontend has read the last one. So each token wakes its reader, however busy the machine is.
    """

    jobs: int
    steps: int = 0
    pause: float = 0.01
    with_logprobs: bool = False
    waits_for_reader: bool = True


class ScriptedEngine:
    def __init__(self, pipe: Connection, steps_read: c_int) -> None:
        self._pipe, self._steps_read = pipe, steps_read

    def expect(self, script: Script) -> None:
        self._steps_read.value = 0
        self._pipe.send(script)
        self._pipe.recv()

    def wait_for_jobs(self) -> None:
        self._pipe.recv()

    def start_steps(self) -> None:
        self._pipe.send(None)

    def note_step_read(self) -> None:
        self._steps_read.value += 1


@contextlib.contextmanager
def scripted_engine(addresses: Addresses, is_gateway: bool) -> Iterator[ScriptedEngine]:
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    steps_read = spawn.RawValue(c_int)
    arguments = addresses, is_gateway, theirs, steps_read
    process = spawn.Process(target=_serve, args=arguments, daemon=True)
    process.start()
    try:
        yield ScriptedEngine(ours, steps_read)
    finally:
        process.kill()
        process.join()


def connect(addresses: Addresses, is_gateway: bool) -> tuple[Socket, Socket]:
    """Return an engine's input and output socket."""
    context = zmq.Context()
    input, output = context.socket(zmq.DEALER if is_gateway else zmq.PULL), context.socket(zmq.PUSH)
    input.set(zmq.IDENTITY, IDENTITY)
    input.connect(addresses.input)
    output.connect(addresses.output)
    if is_gateway:
        input.send(handshake.declared(EngineCoreReadyResponse(max_model_len=1 << 15)).encode())
    return input, output


def _serve(addresses: Addresses, is_gateway: bool, pipe: Connection, steps_read: c_int) -> None:
    input, output = connect(addresses, is_gateway)
    chance, join = random.Random(0), slim_batch if is_gateway else full_batch
    while True:
        script = pipe.recv()
        pipe.send(None)
        payloads = [input.recv_multipart()[-1] for _ in range(script.jobs)]
        rids = [first_two([payload])[1] for payload in payloads]
        batches = [
            join([_row(rid, step, script, chance) for rid in rids]).encode()
            for step in range(1, script.steps + 1)
        ]
        pipe.send(None)
        pipe.recv()
        for step, batch in enumerate(batches):
            time.sleep(script.pause)
            while script.waits_for_reader and steps_read.value < step:
                time.sleep(script.pause)
            output.send(batch)


def _row(rid: str, step: int, script: Script, chance: random.Random) -> OutputRow:
    token = chance.randrange(VOCABULARY)
    logprobs = ([-chance.random()], [token]) if script.with_logprobs else ([], [])
    reason = "length" if step == script.steps else ""
    return OutputRow(rid, [token], reason, 512, step, 0, *logprobs)
