"""A socket that connects to one frontend, and never to the next one.

Left to itself, ZMQ reconnects in the background. If the frontend restarted while the server was
busy, the new one would get the replies and tokens that were meant for the old one. So ZMQ is told
to wait for days before it tries again. While no frontend has answered yet, `advance` does the
trying. After that nobody does, and the endpoint makes new sockets for the next frontend.
"""

import itertools
import math
import struct
from time import monotonic

import zmq

from ts_wire.errors import WireError
from ts_wire.protocol.multipart import Frames
from ts_wire.sockets.context import Sockets, receive, send

RETRY_SECONDS = 0.1
# Turning reconnection off altogether would also drop what a frontend sent just before it left.
_NEVER_MS = 1 << 29
_QUEUED_MESSAGES = 10_000
_GREETED, _FAILED = int(zmq.EVENT_HANDSHAKE_SUCCEEDED), int(zmq.EVENT_CONNECT_RETRIED)
_CLOSED = int(zmq.EVENT_DISCONNECTED)
_names = itertools.count()


class Connection:
    """One socket and its monitor. Only one thread at a time may use it.

    Attributes:
        descriptor: It turns readable when `advance` may have news.
    """

    def __init__(
        self, sockets: Sockets, kind: int, address: str, identity: bytes | None = None
    ) -> None:
        self._sockets, self._address = sockets, address
        self.socket = sockets.open(kind, identity=identity, queue=_QUEUED_MESSAGES)
        self.socket.set(zmq.RECONNECT_IVL, _NEVER_MS)
        events = f"inproc://connection-{next(_names)}"
        self.socket.monitor(events, _GREETED | _FAILED | _CLOSED)
        self._events = sockets.open(zmq.PAIR)
        self._events.connect(events)
        self.descriptor = self._events.fileno()
        self.has_connected = self.has_ended = False
        self._retry_at = math.inf
        # A failed attempt takes its queue with it, so the next one sends these again.
        self._unsent: list[Frames] = []
        try:
            sockets.connect(self.socket, address)
        except WireError:
            self.close()
            raise

    def advance(self) -> None:
        """Note what has become of the connection, and try again if it is time to."""
        while (frames := receive(self._events)) is not None:
            event = struct.unpack("=HI", frames[0])[0]
            if self.has_connected:
                self.has_ended = True
            elif event == _GREETED:
                self.has_connected, self._unsent = True, []
            elif event == _FAILED:
                self._retry_at = monotonic() + RETRY_SECONDS
        if monotonic() >= self._retry_at:
            self._retry_at = math.inf
            self.socket.disconnect(self._address)
            self._sockets.connect(self.socket, self._address)
            for frames in self._unsent:
                send(self.socket, frames)

    def send(self, frames: Frames) -> bool:
        """Queue a message, or return False if there is no room."""
        is_queued = send(self.socket, frames)
        if is_queued and not self.has_connected:
            self._unsent.append(frames)
        return is_queued

    def close(self, *, flush: bool = False) -> None:
        self.socket.monitor(None, 0)
        self._sockets.discard(self._events, flush=False)
        self._sockets.discard(self.socket, flush=flush)
