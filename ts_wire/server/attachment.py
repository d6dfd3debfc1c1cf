"""An engine's sockets to one frontend, from the first greeting until either side leaves."""

import math
import threading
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
from ts_wire.server.connection import Connection
from ts_wire.server.responder import Incoming, Intake, Responder
from ts_wire.sockets.context import POLLOUT, Sockets, receive
from ts_wire.sockets.problems import Problems
from ts_wire.wire import Message

_SEND_SECONDS = 30.0
_INVITATION_SECONDS = 30.0


class Attachment:
    """Receives on one connection, and sends on another. Any thread may send.

    Attributes:
        is_lost: The frontend has left.
        has_served: A request has been handed over.
        is_patient: Sending waits for a slow frontend for as long as that is there.
    """

    _input: Connection
    _output: Connection | None = None

    def __init__(self, problems: Problems, address: str, intake: Intake) -> None:
        self.address = address
        self.responder = Responder(intake, self.send, problems.report)
        self.is_lost = self.has_served = self.is_patient = self._is_closing = False
        self._output_lock = threading.Lock()

    @property
    def is_connected(self) -> bool:
        has_output = self._output is not None and self._output.has_connected
        return has_output and self._input.has_connected and not self.is_lost

    @property
    def descriptors(self) -> list[int]:
        """They turn readable when `take` may have something new."""
        connections = filter(None, (self._input, self._output))
        return [self._input.socket.fileno(), *(each.descriptor for each in connections)]

    def encode(self, output: Any) -> list[bytes | memoryview]:
        if self.responder.index is not None:
            return encode_output(output)
        is_slim = isinstance(output, (BatchTokenIDOutSlim, ControlReplySlim))
        if is_slim or not isinstance(output, Message):
            raise EncodeError(f"{type(output).__name__}: not one of the internal link's outputs")
        return output.encode_frames()

    def advance(self) -> None:
        """Go on connecting, and find out whether the frontend has left."""
        self._input.advance()
        self.is_lost |= self._input.has_ended
        # A sender that holds the lock for long watches the output itself.
        if self._output_lock.acquire(blocking=False):
            try:
                self._advance_output()
            finally:
                self._output_lock.release()

    def take(self) -> Incoming | None:
        """Return the next request. What a frontend sent before it left still counts."""
        if not self.is_connected:
            self.advance()
        while self._output is not None:
            frames = receive(self._input.socket)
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
        """Queue an output. It is dropped if the frontend has left."""
        deadline = monotonic() + _SEND_SECONDS
        with self._output_lock:
            while self._output is not None and not (self._is_closing or self.is_lost):
                if self._output.send(frames):
                    return
                if monotonic() > deadline:
                    error = QueueFullError(f"the frontend at {self.address} has stopped reading")
                    if not self.is_patient:
                        raise error
                    self.responder.report(WireError(f"{error}; still waiting for it"))
                    deadline += _SEND_SECONDS
                self._output.socket.poll(100, POLLOUT)
                self._advance_output()

    def close(self, *, announce: bool, flush: bool) -> None:
        self._is_closing = True
        self.advance()
        # With nobody to hear them, the last messages are not worth waiting for.
        flush = flush and not self.is_lost and self._input.has_connected
        with self._output_lock:
            output, self._output = self._output, None
        if output is not None:
            if announce and self.responder.index is not None:
                output.send([ENGINE_CORE_DEAD])
            output.close(flush=flush)
        self._input.close(flush=flush)

    def _advance_output(self) -> None:
        if self._output is not None and not self.is_lost:
            self._output.advance()
            self.is_lost |= self._output.has_ended


class InternalAttachment(Attachment):
    def __init__(
        self, sockets: Sockets, problems: Problems, input: str, output: str, intake: Intake
    ) -> None:
        super().__init__(problems, input, intake)
        self._output = Connection(sockets, zmq.PUSH, output)
        self._input = Connection(sockets, zmq.PULL, input)


class GatewayAttachment(Attachment):
    """Its input is the handshake socket, until the frontend has said where the other two are."""

    def __init__(
        self,
        sockets: Sockets,
        problems: Problems,
        address: str,
        intake: Intake,
        registration: bytes,
    ) -> None:
        super().__init__(problems, address, intake)
        self._sockets, self._registration = sockets, registration
        self._give_up_at = math.inf
        self._identity = handshake.identity_of(intake.index or 0)
        self._input = Connection(sockets, zmq.DEALER, address, self._identity)
        self._input.send([handshake.step("HELLO")])

    def advance(self) -> None:
        super().advance()
        while self._output is None and not (self.is_lost or self._is_closing):
            if (frames := receive(self._input.socket)) is None:
                break
            try:
                self._accept(*handshake.invited_to(frames))
            except WireError as error:
                self.responder.report(error)
        # A frontend that died just after its invitation leaves addresses that nobody answers at.
        self.is_lost |= not self._input.has_connected and monotonic() > self._give_up_at

    def _accept(self, input: str, output: str) -> None:
        greeter, pusher = self._input, Connection(self._sockets, zmq.PUSH, output)
        try:
            self._input = Connection(self._sockets, zmq.DEALER, input, self._identity)
        except WireError:
            pusher.close()
            raise
        greeter.send([handshake.step("READY")])
        greeter.close(flush=True)
        self._input.send([self._registration])
        self._output, self._give_up_at = pusher, monotonic() + _INVITATION_SECONDS
