"""Waits on many ZMQ sockets, at a cost that depends only on how many of them are busy.

`zmq.Poller` asks every socket on every call. This leaves the waiting to the kernel, on each
socket's descriptor. That descriptor signals news, not messages: any use of the socket may swallow
the signal. So a socket that was used has to be touched, and is then asked directly.
"""

import selectors
from collections.abc import Callable

import zmq

from ts_wire.sockets.context import POLLIN, Socket, events


class TapPoller:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._readers: dict[Socket, tuple[int, Callable[[], None]]] = {}
        self._touched: dict[Socket, None] = {}

    def watch(self, socket: Socket, read: Callable[[], None]) -> None:
        """Call `read` when a message waits. Unless it takes all, it has to touch the socket."""
        descriptor = int(socket.get(zmq.FD))
        self._selector.register(descriptor, selectors.EVENT_READ, socket)
        self._readers[socket] = descriptor, read
        self.touch(socket)

    def forget(self, socket: Socket) -> None:
        """Stop watching a socket, before it closes."""
        if socket in self._readers:
            self._selector.unregister(self._readers.pop(socket)[0])
        self._touched.pop(socket, None)

    def touch(self, socket: Socket) -> None:
        if socket in self._readers and events(socket) & POLLIN:
            self._touched[socket] = None

    def poll(self, timeout: float) -> None:
        """Wait for at most `timeout` seconds, and call the readers that have something to read."""
        signalled = self._selector.select(0 if self._touched else timeout)
        sockets, self._touched = self._touched, {}
        sockets.update((key.data, None) for key, _ in signalled)
        for socket in sockets:
            if socket in self._readers and events(socket) & POLLIN:
                self._readers[socket][1]()

    def close(self) -> None:
        self._selector.close()
