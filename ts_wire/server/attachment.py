"""An engine's sockets to one frontend, from the first greeting until either side leaves."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from time import monotonic
from typing import Any

import zmq

from ts_wire.errors import EncodeError, WireError
from ts_wire.frames import ENGINE_CORE_DEAD, encode_output
from ts_wire.messages.calls import ControlReplySlim
from ts_wire.messages.outputs import BatchTokenIDOutSlim
from ts_wire.protocol import handshake
from ts_wire.protocol.errors import QueueFullError
from ts_wire.protocol.multipart import Frames
from ts_wire.server.responder import Incoming, Intake, Responder
from ts_wire.sockets.context import POLLOUT, Socket, Sockets, receive, send
from ts_wire.sockets.monitor import Monitor
from ts_wire.sockets.problems import Problems
from ts_wire.wire import Message

_QUEUED_OUTPUTS = 10_000
_SEND_SECONDS = 30.0


class Attachment(ABC):
    """Listens on one socket at a time, and sends on another.

    Attributes:
        is_lost: The frontend has left.
        descriptors: They turn readable when `take` may have something new.
        has_served: A request has been handed over.
    """

    def __init__(self, sockets: Sockets, problems: Problems, address: str, intake: Intake) -> None:
        self.address = address
        self.responder = Responder(intake, self.send, problems.report)
        self.is_lost = self.has_served = False
        self._sockets = sockets
        self._output: Socket | None = None
        self._output_lock = threading.Lock()
        self._is_closing = False
        self.descriptors: Sequence[int] = ()

    @abstractmethod
    def encode(self, output: Any) -> Sequence[bytes | memoryview]: ...

    @property
    def is_connected(self) -> bool:
        return self._output is not None and self._monitor.peers > 0 and not self.is_lost

    def advance(self) -> None:
        self.is_lost |= self._monitor.saw_departure()

    def take(self) -> Incoming | None:
        """Return the next request. What a frontend sent before it left still counts."""
        if self._output is None:
            self.advance()
        while self._output is not None:
            frames = receive(self._listener)
            if frames is None:
                was_lost = self.is_lost
                self.advance()
                if self.is_lost == was_lost:
                    break
            elif (incoming := self.responder.read(frames)) is not None:
                self.has_served = True
                return incoming
        return None

    def send(self, frames: Frames) -> None:
        deadline = monotonic() + _SEND_SECONDS
        with self._output_lock:
            while self._output is not None and not self._is_closing:
                if send(self._output, frames):
                    return
                if monotonic() > deadline:
                    raise QueueFullError(f"the frontend at {self.address} has stopped reading")
                self._output.poll(100, POLLOUT)

    def close(self, *, announce: bool, flush: bool) -> None:
        self._is_closing = True
        self.is_lost |= self._monitor.saw_departure()
        with self._output_lock:
            output, self._output = self._output, None
        # With nobody to hear them, the last messages are not worth waiting for.
        flush = flush and not self.is_lost and self._monitor.peers > 0
        if output is not None:
            if announce and self.responder.index is not None:
                send(output, [ENGINE_CORE_DEAD])
            self._sockets.discard(output, flush=flush)
        self._stop_listening(flush=flush)

    def _listen(self, kind: int, address: str, identity: bytes | None = None) -> None:
        self._listener = self._sockets.open(kind, identity=identity)
        self._monitor = Monitor(self._sockets, self._listener)
        try:
            self._sockets.connect(self._listener, address)
        except WireError:
            self._stop_listening(flush=False)
            raise
        self.descriptors = self._listener.fileno(), self._monitor.socket.fileno()

    def _stop_listening(self, *, flush: bool) -> None:
        self._monitor.close()
        self._sockets.discard(self._listener, flush=flush)

    def _open_output(self, address: str) -> Socket:
        output = self._sockets.open(zmq.PUSH, queue=_QUEUED_OUTPUTS)
        try:
            self._sockets.connect(output, address)
        except WireError:
            self._sockets.discard(output)
            raise
        return output


class InternalAttachment(Attachment):
    def __init__(
        self, sockets: Sockets, problems: Problems, input: str, output: str, intake: Intake
    ) -> None:
        super().__init__(sockets, problems, input, intake)
        self._output = self._open_output(output)
        self._listen(zmq.PULL, input)

    def encode(self, output: Any) -> Sequence[bytes | memoryview]:
        if isinstance(output, Message) and not isinstance(
            output, (BatchTokenIDOutSlim, ControlReplySlim)
        ):
            return output.encode_frames()
        raise EncodeError(f"{type(output).__name__}: not one of the internal link's outputs")


class GatewayAttachment(Attachment):
    def __init__(
        self,
        sockets: Sockets,
        problems: Problems,
        address: str,
        intake: Intake,
        registration: bytes,
    ) -> None:
        super().__init__(sockets, problems, address, intake)
        self._identity, self._registration = handshake.identity_of(intake.index or 0), registration
        self._listen(zmq.DEALER, address, self._identity)
        send(self._listener, [handshake.step("HELLO")])

    def encode(self, output: Any) -> Sequence[bytes | memoryview]:
        return encode_output(output)

    def advance(self) -> None:
        while self._output is None and (frames := receive(self._listener)) is not None:
            try:
                self._accept(*handshake.invited_to(frames))
            except WireError as error:
                self.responder.report(error)
        super().advance()

    def _accept(self, input: str, output: str) -> None:
        greeter = self._listener, self._monitor
        pusher = self._open_output(output)
        try:
            self._listen(zmq.DEALER, input, self._identity)
        except WireError:
            self._sockets.discard(pusher)
            self._listener, self._monitor = greeter
            raise
        send(greeter[0], [handshake.step("READY")])
        greeter[1].close()
        self._sockets.discard(greeter[0])
        send(self._listener, [self._registration])
        self._output = pusher
