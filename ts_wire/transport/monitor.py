"""Tells when a socket's peers come and go, without sending them anything."""

import itertools
import struct
from collections.abc import Iterator

import zmq

from ts_wire.transport.sockets import Socket, Sockets, receive

_OPENED = int(zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED)
_REJECTED = int(
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_GREETED, _CLOSED = int(zmq.EVENT_HANDSHAKE_SUCCEEDED), int(zmq.EVENT_DISCONNECTED)
_names = itertools.count()


class Monitor:
    """Watches one socket. Make it before that socket binds or connects.

    Attributes:
        socket: Readable when there is news.
        descriptors: Those of the open connections.
        peers: How many of them speak ZMQ.
    """

    def __init__(self, sockets: Sockets, watched: Socket) -> None:
        address = f"inproc://monitor-{next(_names)}"
        watched.monitor(address, _OPENED | _REJECTED | _GREETED | _CLOSED)
        self.socket = sockets.open(zmq.PAIR)
        # ZMQ's I/O thread would block on a full queue of events.
        self.socket.set(zmq.RCVHWM, 0)
        self.socket.connect(address)
        self.descriptors: set[int] = set()
        self.peers = 0
        self._sockets, self._watched = sockets, watched
        self._silent: set[int] = set()
        self._was_rejected = False

    def changes(self) -> Iterator[int | None]:
        """Yield None for a peer that came, and the descriptor of one that left.

        A port scan or a load balancer's check is neither.
        """
        while (frames := receive(self.socket)) is not None:
            event, descriptor = struct.unpack("=HI", frames[0])
            was_rejected, self._was_rejected = self._was_rejected, bool(event & _REJECTED)
            if event & _OPENED:
                self.descriptors.add(descriptor)
                self._silent.add(descriptor)
            elif event == _GREETED:
                # The event does not say which connection it was.
                self._silent.clear()
                self.peers += 1
                yield None
            elif event == _CLOSED:
                is_stranger = was_rejected or descriptor in self._silent
                self.descriptors.discard(descriptor)
                self._silent.discard(descriptor)
                if self.peers and not is_stranger:
                    self.peers -= 1
                    yield descriptor

    def saw_departure(self) -> bool:
        return any([change is not None for change in self.changes()])  # noqa: C419

    def close(self) -> None:
        """Stop watching, before the watched socket closes."""
        self._watched.monitor(None, 0)
        self._sockets.discard(self.socket, flush=False)
