"""Peers made of bare ZMQ sockets, which do exactly what a test tells them to."""

import subprocess
import sys
import time

import msgpack
import zmq

import ts_wire as w
from tests.support import ROOT
from ts_wire.protocol.handshake import declared
from ts_wire.protocol.rows import full_batch, slim_batch
from ts_wire.testing import SimulatedEngine
from ts_wire.transport import InferenceJobBuilder

PATIENCE = 30
REGISTRATION = w.EngineCoreReadyResponse(max_model_len=100)


def load(version):
    return w.UpdateWeightFromDiskReqInput(model_path="/ckpt", weight_version=version)


def loaded(message, success=True):
    return w.UpdateWeightFromDiskReqOutput(success=success, message=message)


def job(prompt=(4, 5), *, devices=None, rid=None, **sampling):
    builder = InferenceJobBuilder(prompt).with_state(w.SamplingParams(**sampling), rid=rid)
    return (builder if devices is None else builder.with_devices(devices)).build()


def batch(ranks, rid, ids, finished="", count=0, **fields):
    rows = [w.OutputRow(rid, ids, finished, 2, count, 0, [], [], **fields)]
    return (slim_batch if ranks.is_gateway else full_batch)(rows)


def tokens(stream):
    return [token for row in stream for token in row.output_ids]


def eventually(condition):
    """Polls for what another thread or process gives no signal of."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


def simulate(addresses, **options):
    if addresses.handshake:
        return SimulatedEngine.gateway(addresses.handshake, **options)
    return SimulatedEngine.internal(input=addresses.input, output=addresses.output, **options)


def link_flags(addresses):
    if addresses.handshake:
        return ["--handshake", addresses.handshake]
    return ["--input", addresses.input, "--output", addresses.output]


class Command(subprocess.Popen):
    """A `ts-wire` process that never outlives its `with` block."""

    def __init__(self, *words):
        pipe = subprocess.PIPE
        command = [sys.executable, "-m", "ts_wire", *map(str, words)]
        super().__init__(command, cwd=ROOT, stdout=pipe, stderr=pipe, text=True)

    def announced(self):
        """Returns the addresses in the line with which the command starts."""
        words = self.stderr.readline().replace(",", "").split()
        return [word for word in words if "://" in word]

    def stop(self):
        self.terminate()
        return self.communicate(timeout=PATIENCE)[0]

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)


class Bare:
    def __init__(self):
        self.context = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 64)
        self.sockets = []

    def socket(self, kind, address=None, identity=None):
        socket = self.context.socket(kind)
        self.sockets.append(socket)
        socket.rcvtimeo = socket.sndtimeo = PATIENCE * 1000
        if identity is not None:
            socket.identity = identity
        if address is not None:
            socket.connect(address)
        return socket

    def greet(self, handshake, index):
        """Says HELLO, and returns the socket and the addresses in the answer."""
        greeter = self.socket(zmq.DEALER, handshake, index.to_bytes(2, "little"))
        greeter.send(msgpack.packb({"status": "HELLO"}))
        return greeter, msgpack.unpackb(greeter.recv())["addresses"]

    def close(self):
        self.context.destroy(linger=200)


class Ranks(Bare):
    """All engines of one client, on either link."""

    def __init__(self, addresses, count=2, registration=None):
        super().__init__()
        self.is_gateway = addresses.handshake is not None
        if not self.is_gateway:
            self.outputs = [self.socket(zmq.PUSH, addresses.output) for _ in range(count)]
            self.inputs = [self.socket(zmq.PULL, addresses.input)]
            return
        self.inputs, self.outputs = [], []
        for index in range(count):
            identity = index.to_bytes(2, "little")
            greeter, invited = self.greet(addresses.handshake, index)
            self.outputs.append(self.socket(zmq.PUSH, invited["outputs"][0]))
            greeter.send(msgpack.packb({"status": "READY"}))
            self.inputs.append(self.socket(zmq.DEALER, invited["inputs"][0], identity))
            self.inputs[-1].send((registration or declared(REGISTRATION)).encode())

    def take(self, rank=0):
        frames = self.inputs[rank if self.is_gateway else 0].recv_multipart()
        return w.decode_request(frames) if self.is_gateway else w.Message.decode_frames(frames)

    def take_broadcast(self):
        first, *others = [self.take(rank) for rank in range(len(self.inputs))]
        assert all(other == first for other in others)
        return first

    def say(self, *outputs):
        """Sends over one connection, so that the order holds."""
        for output in outputs:
            self.outputs[0].send(output if isinstance(output, bytes) else output.encode())

    def sync(self, client):
        """Proves that nothing else was sent to the engines, and that the client has read all."""
        handle = client.submit(w.IsSleepingReqInput())
        assert self.take_broadcast() == w.IsSleepingReqInput()
        self.say(*[w.IsSleepingReqOutput(is_sleeping=False)] * len(self.outputs))
        assert handle.wait().success
