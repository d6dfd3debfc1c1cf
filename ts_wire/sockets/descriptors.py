"""What ZMQ does not tell about its connections, asked of the kernel by descriptor."""

import contextlib
import os
import socket
import struct
import sys

# A peer's kernel answers within a round trip, however busy or frozen its program is.
_SILENT_MS = 20_000
# From Linux's tcp_info: the unanswered retransmissions and probes, then the milliseconds since
# data was last sent, and since anything was last acknowledged.
_TCP_INFO = struct.Struct("2xBB40xI8xI")


def local_host(descriptor: int, address: str) -> str | None:
    """Return the host part of the address at which this TCP connection's peer reached us."""
    if address.startswith("tcp://"):
        with contextlib.suppress(OSError), _duplicate(descriptor, address) as connection:
            host = str(connection.getsockname()[0]).removeprefix("::ffff:")
            return f"[{host}]" if ":" in host else host
    return None


def hang_up_if_vanished(descriptor: int, address: str) -> None:
    """End a connection whose peer has stopped acknowledging what we send. Only Linux can tell.

    Keepalive does not run while data is unacknowledged, and the kernel retransmits for a quarter
    of an hour. TCP_USER_TIMEOUT would shorten that, but it also ends the connection to a live
    engine that is too busy to read.
    """
    if sys.platform != "linux" or not address.startswith("tcp://"):
        return
    with contextlib.suppress(OSError), _duplicate(descriptor, address) as connection:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        retransmissions, probes, since_sent, since_acknowledged = _TCP_INFO.unpack(info)
        is_unanswered = probes > 1 or (retransmissions > 1 and since_sent < since_acknowledged)
        if is_unanswered and since_acknowledged > _SILENT_MS:
            # What is still queued must not reach the engine if it comes back.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.shutdown(socket.SHUT_RDWR)


def let_go(descriptor: int, address: str) -> None:
    """In a forked child, drop its copy of a socket. The number stays taken, by the null device."""
    with contextlib.suppress(OSError), _duplicate(descriptor, address), open(os.devnull) as null:
        os.dup2(null.fileno(), descriptor, inheritable=False)


def make_room(count: int) -> str | None:
    """Raise the process's soft limit until `count` more descriptors fit, or say why not."""
    if sys.platform == "win32":
        return None
    # Windows has neither this module nor such a limit.
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        used = len(os.listdir("/dev/fd"))
    except OSError:
        used = soft if _are_used_up() else 0
    needed = used + count
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return None
    if hard == resource.RLIM_INFINITY or needed <= hard:
        # The rest of the program needs descriptors too.
        wanted = 2 * needed
        roomier = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (roomier, hard))
            return None
    return (
        f"too many open files: the engines' connections need {count:,} file descriptors, and "
        f"{used:,} of {soft:,} are in use (see ulimit -n)"
    )


def _are_used_up() -> bool:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return True
    return False


def _duplicate(descriptor: int, address: str) -> socket.socket:
    """Return a duplicate of a socket that is bound to this address, or raise `OSError`.

    ZMQ may close a connection at any moment, and its number may then be reused for anything.
    """
    duplicate = os.dup(descriptor)
    try:
        connection = socket.socket(fileno=duplicate)
    except OSError:
        os.close(duplicate)
        raise
    with contextlib.ExitStack() as stack:
        name = stack.enter_context(connection).getsockname()
        is_ipc = connection.family == socket.AF_UNIX
        ending = os.fsdecode(name).replace("\0", "@") if is_ipc else f":{name[1]}"
        if not ending or not address.endswith(ending):
            raise OSError(f"descriptor {descriptor} is no longer bound to {address}")
        stack.pop_all()
    return connection
