"""Names the sockets of another process, and finds the processes at their other ends.

The kernel lends a copy of a descriptor to whoever may trace its owner. Nothing is read from the
copy, or changed: it is asked for its addresses and closed. That works across network namespaces.
"""

import contextlib
import ctypes
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from ts_wire.capture.formats.flow import UNNAMED
from ts_wire.capture.tracing import processes
from ts_wire.wording import clipped, printable

# The numbers of pidfd_open and pidfd_getfd, on every processor.
_OPEN_PROCESS, _COPY_DESCRIPTOR = 434, 438
_CREDENTIALS = struct.Struct("iII")


class StreamSocket(NamedTuple):
    """A TCP or Unix socket. An end without an address goes by the socket's inode.

    Attributes:
        peer_process: The process at the other end of a Unix socket.
    """

    own: str
    other: str
    is_listening: bool = False
    is_tcp: bool = False
    peer_process: int | None = None


def describe(pid: int, fd: int, inode: int) -> StreamSocket | None:
    """Return None for a socket of another kind. One that is closed by now has no addresses."""
    unnamed = StreamSocket(f"{UNNAMED}{inode}-own", f"{UNNAMED}{inode}")
    try:
        copy = _copy(pid, fd)
    except OSError:
        return unnamed
    try:
        if os.fstat(copy).st_ino != inode:
            raise OSError
        borrowed = socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        return unnamed
    with borrowed as it:
        is_tcp = it.family in (socket.AF_INET, socket.AF_INET6)
        if it.type != socket.SOCK_STREAM or not (is_tcp or it.family == socket.AF_UNIX):
            return None
        own, other, peer_process = _text(it.getsockname()) or unnamed.own, unnamed.other, None
        if it.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            return StreamSocket(own, other, True, is_tcp)
        with contextlib.suppress(OSError):
            other = _text(it.getpeername()) or other
        if not is_tcp:
            credentials = it.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            peer_process = _CREDENTIALS.unpack(credentials)[0] or None
        return StreamSocket(own, other, False, is_tcp, peer_process)


def peer_processes(pid: int, sockets: Iterable[StreamSocket]) -> dict[StreamSocket, int]:
    """Find the process at the other end of each of a process's sockets, if it is on this host."""
    sockets = list(sockets)
    found = {each: each.peer_process for each in sockets if each.peer_process is not None}
    mirrored = {(each.other, each.own): each for each in sockets if each.is_tcp}
    by_inode: dict[int, StreamSocket] = {}
    for table in ("net/tcp", "net/tcp6") if mirrored else ():
        for row in map(str.split, processes.read(pid, table).splitlines()[1:]):
            ends = _from_table(row[1]), _from_table(row[2])
            if ends in mirrored and int(row[9]):
                by_inode[int(row[9])] = mirrored[ends]
    # Engines start after their frontends as a rule, so the search ends sooner from the back.
    for other in reversed(processes.everybody()):
        for _, inode in processes.sockets_of(other) if by_inode else ():
            if inode in by_inode:
                found[by_inode.pop(inode)] = other
    return found


def _copy(pid: int, fd: int) -> int:
    def call(*numbers: int) -> int:
        result: int = ctypes.CDLL(None).syscall(*map(ctypes.c_long, numbers))
        if result < 0:
            raise OSError
        return result

    process = call(_OPEN_PROCESS, pid, 0)
    try:
        return call(_COPY_DESCRIPTOR, process, fd, 0)
    finally:
        os.close(process)


def _text(address: Any) -> str:
    if isinstance(address, tuple):
        return _tcp_text(ipaddress.ip_address(address[0].partition("%")[0]), address[1])
    path = os.fsdecode(address).replace("\0", "@", 1)
    return path and f"ipc://{clipped(printable(path), 120)}"


def _from_table(text: str) -> str:
    """The kernel's tables give an address as words of 32 bits, in hex."""
    host, _, port = text.partition(":")
    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
    return _tcp_text(ipaddress.ip_address(struct.pack(f"={len(words)}I", *words)), int(port, 16))


def _tcp_text(host: ipaddress.IPv4Address | ipaddress.IPv6Address, port: int) -> str:
    host = getattr(host, "ipv4_mapped", None) or host
    return f"[{host}]:{port}" if host.version == 6 else f"{host}:{port}"
