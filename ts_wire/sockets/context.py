"""ZMQ sockets that are opened with clear errors and closed without a trace."""

import contextlib
import os
import shutil
import socket as sockets
import stat
import tempfile
from collections.abc import Sequence
from typing import TypeAlias

import zmq
import zmq.backend

from ts_wire.protocol.errors import AddressError
from ts_wire.protocol.multipart import Frames
from ts_wire.sockets.addresses import check_address, is_wildcard

Socket: TypeAlias = "zmq.Socket[bytes]"

# Plain integers: pyzmq's enums cost a microsecond for each operation on them.
NOBLOCK, POLLIN, POLLOUT = int(zmq.NOBLOCK), int(zmq.POLLIN), int(zmq.POLLOUT)
_MORE = NOBLOCK | int(zmq.SNDMORE)
# What `Socket.send` wraps, for options that we do not use.
_send_frame = zmq.backend.Socket.send
_SOURCE = int(zmq.SRCFD)
LINGER_SECONDS = 0.5
_GREETING_MS = 5000
# The kernel's own probes notice a host that has vanished, and no peer sees a message.
_KEEPALIVE = {
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 5,
    zmq.TCP_KEEPALIVE_INTVL: 3,
    zmq.TCP_KEEPALIVE_CNT: 5,
}


class Sockets:
    """A ZMQ context, with every socket and ipc file that was made through it."""

    def __init__(self, most_engines: int = 1) -> None:
        self._context = zmq.Context()
        limit = self._context.get(zmq.SOCKET_LIMIT)
        self._context.set(zmq.MAX_SOCKETS, min(limit, 1024 + 16 * most_engines))
        self._files: dict[Socket, str | None] = {}
        self._directory: str | None = None
        self._names = 0

    def open(self, kind: int, *, identity: bytes | None = None, queue: int = 1000) -> Socket:
        try:
            socket = self._context.socket(kind)
        except zmq.ZMQError as error:
            raise AddressError(f"cannot open a socket: {error}") from None
        self._files[socket] = None
        socket.set(zmq.LINGER, int(LINGER_SECONDS * 1000))
        socket.set(zmq.SNDHWM, queue)
        socket.set(zmq.BACKLOG, 1024)
        for option, value in _KEEPALIVE.items():
            socket.set(option, value)
        if identity is not None:
            socket.set(zmq.IDENTITY, identity)
        if kind == zmq.ROUTER:
            socket.set(zmq.ROUTER_MANDATORY, 1)
            # A restarted engine may be back before its old connection is known to be gone.
            socket.set(zmq.ROUTER_HANDOVER, 1)
        return socket

    def bind(self, socket: Socket, address: str) -> str:
        """Bind, and return the address for peers, with any wildcard filled in."""
        check_address(address)
        if address == "ipc://*":
            address = self._private_path()
        path = address[6:] if address.startswith("ipc://") and address[6] != "@" else None
        try:
            if path is not None:
                _check_vacant(path)
            socket.set(zmq.IPV6, address.startswith("tcp://["))
            # ZMQ takes what it does not understand, such as an HTTP request, for its oldest
            # protocol, and deals that peer its share of the messages. With a domain it hangs up.
            socket.set(zmq.ZAP_DOMAIN, b"ts-wire")
            socket.set(zmq.HANDSHAKE_IVL, _GREETING_MS)
            socket.bind(address.replace("tcp://localhost:", "tcp://127.0.0.1:"))
        except (zmq.ZMQError, OSError) as error:
            raise AddressError(f"cannot bind {address!r}: {_reason(error)}") from None
        if path is not None:
            self._files[socket] = os.path.abspath(path)
            return f"ipc://{self._files[socket]}" if not os.path.isabs(path) else address
        bound = socket.get_string(zmq.LAST_ENDPOINT)
        if is_wildcard(address):
            return f"tcp://{sockets.gethostname()}:{bound.rpartition(':')[2]}"
        return bound

    def connect(self, socket: Socket, address: str) -> None:
        check_address(address)
        try:
            socket.set(zmq.IPV6, address.startswith("tcp://["))
            socket.connect(address)
        except zmq.ZMQError as error:
            raise AddressError(f"cannot connect to {address!r}: {_reason(error)}") from None

    def discard(self, socket: Socket, *, flush: bool = True) -> None:
        path = self._files.pop(socket, None)
        socket.close(None if flush else 0)
        if path is not None:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def close(self) -> None:
        # Events that nobody is left to read would block ZMQ's I/O thread.
        for socket in self._files:
            socket.monitor(None, 0)
        for socket in list(self._files):
            self.discard(socket)
        self._context.term()
        if self._directory is not None:
            shutil.rmtree(self._directory, ignore_errors=True)

    def _private_path(self) -> str:
        if self._directory is None:
            self._directory = tempfile.mkdtemp(prefix="ts-wire-")
        self._names += 1
        return f"ipc://{self._directory}/{self._names}.sock"


def receive(socket: Socket) -> Frames | None:
    try:
        return socket.recv_multipart(NOBLOCK)
    except zmq.Again:
        return None


def receive_with_source(socket: Socket) -> tuple[int, Frames] | None:
    """Return a message, after the descriptor of the connection that it came on."""
    if not events(socket) & POLLIN:
        return None
    frame = socket.recv(NOBLOCK, copy=False)
    frames = [frame.bytes]
    while frame.more:
        frame = socket.recv(NOBLOCK, copy=False)
        frames.append(frame.bytes)
    return int(frame.get(_SOURCE)), frames


def send(socket: Socket, frames: Sequence[bytes]) -> bool:
    """Queue a message, or return False if there is no room. One for a peer that left is dropped."""
    for _ in range(2):
        try:
            for frame in frames[:-1]:
                _send_frame(socket, frame, _MORE)
            _send_frame(socket, frames[-1], NOBLOCK)
        except zmq.Again:
            # A send looks at a socket's own news only once a millisecond; this makes it look.
            events(socket)
            continue
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
        return True
    return False


def events(socket: Socket) -> int:
    return int(socket.get(zmq.EVENTS))


def _check_vacant(path: str) -> None:
    """ZMQ would delete whatever is at the path, be it a document or a live server's socket."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise OSError("a file that is not a socket is in the way")
    with sockets.socket(sockets.AF_UNIX) as visitor:
        visitor.settimeout(1)
        if visitor.connect_ex(path) == 0:
            raise OSError("Address already in use")


def _reason(error: Exception) -> str:
    return str(error).partition(" (addr=")[0]
