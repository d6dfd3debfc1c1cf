"""Tells when a socket's peers come and go, without sending them anything.

A port scan or a metrics scraper opens a connection too, but never completes ZMQ's greeting. ZMQ
names the connection that opens or closes, but not the one that has greeted. So openings and
greetings are kept in order until they balance. A connection that closes before that was a peer's
only if the greetings cannot be accounted for without it.
"""

import itertools
import struct
from collections.abc import Iterator

import zmq

from ts_wire.sockets.context import Socket, Sockets, receive

_OPENED = int(zmq.EVENT_ACCEPTED | zmq.EVENT_CONNECTED)
_GREETED, _CLOSED = int(zmq.EVENT_HANDSHAKE_SUCCEEDED), int(zmq.EVENT_DISCONNECTED)
_LISTENING = int(zmq.EVENT_LISTENING)
_GREETING = -1
_names = itertools.count()


class Monitor:
    """Watches one socket. Make it before that socket binds or connects.

    Attributes:
        socket: Readable when there is news.
        listeners: The descriptors on which the watched socket accepts connections.
        descriptors: Those of the open connections.
        peers: How many of them speak ZMQ.
    """

    def __init__(self, sockets: Sockets, watched: Socket) -> None:
        address = f"inproc://monitor-{next(_names)}"
        watched.monitor(address, _LISTENING | _OPENED | _GREETED | _CLOSED)
        self.socket = sockets.open(zmq.PAIR)
        # ZMQ's I/O thread would block on a full queue of events.
        self.socket.set(zmq.RCVHWM, 0)
        self.socket.connect(address)
        self.listeners: set[int] = set()
        self.descriptors: set[int] = set()
        self.peers = 0
        self._sockets, self._watched = sockets, watched
        self._known: set[int] = set()
        self._unbalanced: list[int] = []

    def changes(self) -> Iterator[int | None]:
        """Yield None for a peer that came, and the descriptor of one that left."""
        while (frames := receive(self.socket)) is not None:
            event, descriptor = struct.unpack("=HI", frames[0])
            if event & _OPENED:
                self.descriptors.add(descriptor)
                self._unbalanced.append(descriptor)
            elif event == _GREETED:
                self._unbalanced.append(_GREETING)
                self._balance()
                self.peers += 1
                yield None
            elif event == _CLOSED and self._was_a_peer(descriptor):
                self.peers -= 1
                yield descriptor

    def note_listener(self) -> None:
        """Call this after binding. It reads the first event alone, which names the descriptor."""
        self.listeners.add(struct.unpack("=HI", self.socket.recv_multipart()[0])[1])

    def confirm(self, descriptor: int) -> None:
        """Note that a message came on this connection, so one of the greetings was its own."""
        unbalanced = self._unbalanced
        if descriptor in unbalanced and _GREETING in unbalanced[unbalanced.index(descriptor) :]:
            opening = unbalanced.index(descriptor)
            del unbalanced[unbalanced.index(_GREETING, opening)], unbalanced[opening]
            self._known.add(descriptor)
            self._balance()

    def saw_departure(self) -> bool:
        return any([change is not None for change in self.changes()])  # noqa: C419

    def close(self) -> None:
        """Stop watching, before the watched socket closes."""
        self._watched.monitor(None, 0)
        self._sockets.discard(self.socket, flush=False)

    def _was_a_peer(self, descriptor: int) -> bool:
        self.descriptors.discard(descriptor)
        if descriptor in self._known:
            self._known.remove(descriptor)
            return True
        if descriptor not in self._unbalanced:
            return False
        self._unbalanced.remove(descriptor)
        return self._balance()

    def _balance(self) -> bool:
        """Pair openings off with greetings. Return whether a greeting was left without one."""
        unbalanced = self._unbalanced
        waiting = paired = 0
        has_orphan = False
        for position, entry in enumerate(unbalanced if _GREETING in unbalanced else (), 1):
            waiting += -1 if entry == _GREETING else 1
            if waiting <= 0:
                has_orphan |= waiting < 0
                waiting, paired = 0, position
        self._known.update(entry for entry in unbalanced[:paired] if entry != _GREETING)
        del unbalanced[:paired]
        return has_orphan
