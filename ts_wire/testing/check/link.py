"""A frontend's sockets with no guards: any frames go out, and all that comes is handed over."""

import contextlib
import math
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

import zmq

from ts_wire.errors import WireError
from ts_wire.protocol import handshake
from ts_wire.sockets.context import POLLIN, Socket, Sockets, receive, send
from ts_wire.sockets.greeting import greet
from ts_wire.sockets.monitor import Monitor
from ts_wire.transport import Addresses

# Last words travel on another connection than the one whose end gives a death away.
_LAST_WORDS_SECONDS = 0.1
_LONGEST_POLL_SECONDS = 60


class Arrival(NamedTuple):
    """One output. `connection` tells senders apart, which the messages often do not."""

    frames: list[bytes]
    connection: int


class RawLink:
    """Binds either link, and greets the engines of the gateway link.

    Attributes:
        registrations: The frames that each engine of the gateway link registered with.
        has_lost_peer: An engine has closed its connection to the input socket.
    """

    def __init__(self, wanted: Addresses) -> None:
        self.is_gateway = wanted.handshake is not None
        self.registrations: dict[int, list[bytes]] = {}
        self.has_lost_peer = self.is_closed = False
        self._wanted, self._sockets = wanted, Sockets()
        self._poller = zmq.Poller()
        try:
            self.addresses = self._bind(wanted)
        except BaseException:
            self._sockets.close()
            raise

    @property
    def peers(self) -> int:
        """How many engines are connected to the input socket."""
        return self._monitor.peers

    def send(self, frames: Sequence[bytes], engine: int | None) -> bool:
        """Queue a request, or return False if no engine is there to take it."""
        identity = [] if engine is None else [handshake.identity_of(engine)]
        return send(self._input, [*identity, *frames])

    def receive(self, seconds: float) -> Arrival | None:
        """Return the next output, or None after `seconds` or when an engine has come or gone."""
        arrival = self._next_output()
        if arrival is None:
            self._poller.poll(math.ceil(min(max(0, seconds), _LONGEST_POLL_SECONDS) * 1000))
            had_lost_peer = self.has_lost_peer
            self._follow_peers()
            if self.has_lost_peer and not had_lost_peer:
                self._output.poll(int(_LAST_WORDS_SECONDS * 1000))
            arrival = self._next_output()
        return arrival

    def await_peers(self, count: int, seconds: float) -> bool:
        """Wait until `count` engines can be sent requests. Outputs that come first are dropped."""
        deadline = monotonic() + seconds
        while (len(self.registrations) if self.is_gateway else self.peers) < count:
            if monotonic() >= deadline:
                return False
            self.receive(deadline - monotonic())
        return True

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._sockets.close()

    def _bind(self, wanted: Addresses) -> Addresses:
        sockets = self._sockets
        self._input = sockets.open(zmq.ROUTER if self.is_gateway else zmq.PUSH, queue=0)
        self._output = sockets.open(zmq.PULL)
        self._monitor = Monitor(sockets, self._input)
        self._greetings: Socket | None = None
        self._poller.register(self._output, POLLIN)
        self._poller.register(self._monitor.socket, POLLIN)
        output = sockets.bind(self._output, wanted.output)
        input = sockets.bind(self._input, wanted.input)
        if wanted.handshake is None:
            return Addresses(input, output)
        self._greetings = sockets.open(zmq.ROUTER)
        self._poller.register(self._greetings, POLLIN)
        self._poller.register(self._input, POLLIN)
        return Addresses(input, output, sockets.bind(self._greetings, wanted.handshake))

    def _next_output(self) -> Arrival | None:
        try:
            frames = self._output.recv_multipart(zmq.NOBLOCK, copy=False)
        except zmq.Again:
            return None
        return Arrival([frame.bytes for frame in frames], int(frames[0].get(zmq.SRCFD)))

    def _follow_peers(self) -> None:
        self.has_lost_peer |= self._monitor.saw_departure()
        if self._greetings is None:
            return
        greet(self._greetings, self._wanted, self.addresses)
        while (frames := receive(self._input)) is not None:
            with contextlib.suppress(WireError):
                self.registrations.setdefault(handshake.index_of(frames[0]), list(frames[1:]))
