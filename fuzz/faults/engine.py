"""An engine whose every token and reply can be foretold. It answers calls in their order.

It connects in one of two ways. `endpoint` is this library's `EngineEndpoint`. `sockets` is what
the real scheduler has: bare ZMQ sockets that reconnect unnoticed, while its requests run on.

It notes what it does for a swap in deeds.jsonl. A pause stops no tokens, so that the other callers
can tell a failure from a swap.

SIGUSR1 makes its next call slow, as a weight load is. SIGTERM makes it exit in good order.
"""

import contextlib
import gc
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, Protocol

import zmq

import ts_wire as w
from fuzz.faults.history import RANKS, Deed, line_of, reply_to, token_of
from fuzz.faults.network import address_of
from ts_wire.transport import EngineEndpoint, FrontendLost, Operation

STEP_SECONDS = 0.05
SLOW_CALL_SECONDS = 0.8
_LABEL_FIELDS = ("weight_version", "profile_id", "group_name")
_INTERNAL_STATE: dict[str, Any] = {"weight_version": None}
_ANSWERS_TO_QUERIES: dict[type, w.Message] = {
    w.IsSchedulerPausedReqInput: w.IsSchedulerPausedReqOutput(is_paused=False),
    w.IsSleepingReqInput: w.IsSleepingReqOutput(is_sleeping=False),
    w.GetInternalStateReq: w.GetInternalStateReqOutput(internal_state=_INTERNAL_STATE),
}
_REGISTRATION = w.EngineCoreReadyResponse(
    max_model_len=4096,
    capabilities=w.WireCapabilities(
        wire_revision=1,
        request_types=["add", "abort", "control"],
        output_columns=[column.name for column in fields(w.BatchTokenIDOutSlim)],
    ),
)


@dataclass
class Call:
    fields: Mapping[str, Any]
    answer: Callable[[int, bool, str], None]
    is_resume: bool


class Link(Protocol):
    def receive(self) -> object:
        """Return the next request, or None if there is none yet."""

    def send_rows(self, rank: int, rows: list[w.OutputRow]) -> None: ...

    def close(self) -> None: ...


def _tagged_call(request: Any, send: Callable[[int, Any], None]) -> Call:
    def answer(rank: int, success: bool, message: str) -> None:
        reply = _ANSWERS_TO_QUERIES.get(type(request))
        send(rank, reply or request.reply_type()(success=success, message=message))

    body = {each.name: getattr(request, each.name) for each in fields(request)}
    return Call(body, answer, isinstance(request, w.ResumeSchedulerReqInput))


class EndpointLink:
    def __init__(self, index: int | None) -> None:
        if index is None:
            input, output = address_of("input"), address_of("output")
            self._endpoint = EngineEndpoint.internal(input=input, output=output, ranks=RANKS)
        else:
            handshake = address_of("handshake")
            self._endpoint = EngineEndpoint.gateway(handshake, _REGISTRATION, index=index)

    def receive(self) -> object:
        incoming = self._endpoint.receive(0)
        if isinstance(incoming, Operation):
            return _tagged_call(incoming.request, lambda _, reply: incoming.reply(reply))
        return incoming

    def send_rows(self, rank: int, rows: list[w.OutputRow]) -> None:
        self._endpoint.send_rows(rows)

    def close(self) -> None:
        self._endpoint.close()


class InternalSockets:
    """One connection takes the requests, and each rank answers on its own."""

    def __init__(self) -> None:
        self._input = _connected(zmq.PULL, address_of("input"))
        self._outputs = [_connected(zmq.PUSH, address_of("output")) for _ in range(RANKS)]
        columns = fields(w.BatchTokenIDOut)
        self._unused: dict[str, Any] = {c.name: [] for c in columns if c.default is MISSING}

    def receive(self) -> object:
        if not (frames := _next_message(self._input)):
            return None
        request = w.Message.decode_frames(frames)
        if isinstance(request, w.AbortReq):
            return w.Abort([str(request.rid)])
        if isinstance(request, w.ControlRequest):
            return _tagged_call(request, self._send)
        return request

    def send_rows(self, rank: int, rows: list[w.OutputRow]) -> None:
        reasons = [{"type": row.finished_reason} if row.finished_reason else None for row in rows]
        used = {**_columns(rows), "finished_reasons": reasons, "generated_time": 0.0}
        self._send(rank, w.BatchTokenIDOut(**self._unused | used))

    def close(self) -> None:
        zmq.Context.instance().destroy()

    def _send(self, rank: int, output: w.Message) -> None:
        self._outputs[rank].send(output.encode())


class GatewaySockets:
    """It registers once, so the client cannot know it again after its input was reset."""

    def __init__(self, index: int) -> None:
        identity = index.to_bytes(2, "little")
        with _connected(zmq.DEALER, address_of("handshake"), identity) as greeter:
            greeter.send(w.ReadyMessage(status="HELLO").encode())
            addresses = w.HandshakeInitMessage.decode(greeter.recv()).addresses
            greeter.send(w.ReadyMessage(status="READY").encode())
        self._input = _connected(zmq.DEALER, addresses.inputs[0], identity)
        self._input.send(_REGISTRATION.encode())
        self._output = _connected(zmq.PUSH, addresses.outputs[0])

    def receive(self) -> object:
        if not (frames := _next_message(self._input)):
            return None
        request = w.decode_request(frames)
        if isinstance(request, w.ControlRequest):
            return _tagged_call(request, self._send)
        if not isinstance(request, w.ControlCall):
            return request

        def answer(rank: int, success: bool, message: str) -> None:
            reply = w.ControlReplySlim(
                call_id=request.call_id, success=success, message=message, engine_index=rank
            )
            self._send(rank, reply)

        body = request.args[0] if request.args else {}
        return Call(body, answer, request.method == "continue_generation")

    def send_rows(self, rank: int, rows: list[w.OutputRow]) -> None:
        reasons = [row.finished_reason for row in rows]
        batch = w.BatchTokenIDOutSlim(**_columns(rows), finished_reasons=reasons, engine_index=rank)
        self._send(rank, batch)

    def close(self) -> None:
        self._output.send_multipart(w.encode_output(w.EngineDead()))
        zmq.Context.instance().destroy()

    def _send(self, rank: int, output: w.Message) -> None:
        self._output.send(output.encode())


def _connected(kind: int, address: str, identity: bytes = b"") -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.linger = 500
    if identity:
        socket.identity = identity
    socket.connect(address)
    return socket


def _next_message(socket: "zmq.Socket[bytes]") -> list[bytes]:
    try:
        return socket.recv_multipart(zmq.NOBLOCK)
    except zmq.Again:
        return []


def _columns(rows: list[w.OutputRow]) -> dict[str, Any]:
    names = ["output_ids", "prompt_tokens", "completion_tokens", "cached_tokens"]
    names += ["output_token_logprobs_val", "output_token_logprobs_idx"]
    columns = {name: [getattr(row, name) for row in rows] for name in names}
    return {"rids": [row.rid for row in rows], **columns}


@dataclass
class Generation:
    rid: str
    serial: int
    length: int
    rank: int
    sent: int = 0

    def next_row(self) -> w.OutputRow:
        token = token_of(self.serial, self.sent)
        self.sent += 1
        reason = "length" if self.sent == self.length else ""
        return w.OutputRow(self.rid, [token], reason, 1, self.sent, 0, [], [])


class Engine:
    def __init__(self, link: Link, ranks: list[int]) -> None:
        self._link, self._ranks = link, ranks
        self._running: list[Generation] = []
        self._last_swap = ""
        self.is_slow = self.is_exiting = False

    def serve(self) -> None:
        while not self.is_exiting:
            while (request := self._link.receive()) is not None:
                self._take(request)
            for rank in self._ranks:
                if rows := [each.next_row() for each in self._running if each.rank == rank]:
                    self._link.send_rows(rank, rows)
            self._running = [each for each in self._running if each.sent < each.length]
            time.sleep(STEP_SECONDS)

    def _take(self, request: object) -> None:
        match request:
            case w.TokenizedGenerateReqInput(rid=str(rid), input_ids=[serial]):
                pin = request.data_parallel_rank
                rank = self._ranks[(serial if pin is None else pin) % len(self._ranks)]
                length = request.sampling_params.max_new_tokens or 1
                self._running.append(Generation(rid, serial, length, rank))
            case Call():
                if self.is_slow:
                    self.is_slow = False
                    time.sleep(SLOW_CALL_SECONDS)
                for rank in self._ranks:
                    self._answer(request, rank)
            case w.Abort(rids):
                self._running = [each for each in self._running if each.rid not in rids]
            case FrontendLost():
                self._running.clear()
            case _:
                raise AssertionError(f"the workload never sends {request!r}")

    def _answer(self, call: Call, rank: int) -> None:
        label = next(filter(None, map(call.fields.get, _LABEL_FIELDS)), "")
        success, message = reply_to(label, rank)
        steps = ["resume"] if call.is_resume else call.fields.get("names", [])
        if success and steps:
            self._last_swap = label or self._last_swap
            if call.fields.get("weight_version"):
                _INTERNAL_STATE["weight_version"] = label
            with open("deeds.jsonl", "a", encoding="utf-8") as file:
                file.write(line_of(Deed(self._last_swap, steps[0], rank, os.getpid())))
        call.answer(rank, success, message)


def _serve(link_name: str, engine_kind: str, host_index: str) -> None:
    index = int(host_index) if link_name == "gateway" else None
    link: Link
    if engine_kind == "endpoint":
        link = EndpointLink(index)
    else:
        link = InternalSockets() if index is None else GatewaySockets(index)
    engine = Engine(link, list(range(RANKS)) if index is None else [index])
    signal.signal(signal.SIGUSR1, lambda *_: setattr(engine, "is_slow", True))
    signal.signal(signal.SIGTERM, lambda *_: setattr(engine, "is_exiting", True))
    with contextlib.closing(link):
        engine.serve()


def main() -> None:
    """Fork an engine for each line of input, and print its pid. That spares it the imports.

    Engines are reaped only when the input ends, so until then a pid is never another process's.
    """
    engines = []
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    # A Ctrl-C ends the harness, and so the input.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()
    for _ in sys.stdin:
        if not (pid := os.fork()):
            _serve(*sys.argv[1:])
            os._exit(0)
        engines.append(pid)
        print(pid, flush=True)
    for pid in engines:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


if __name__ == "__main__":
    main()
