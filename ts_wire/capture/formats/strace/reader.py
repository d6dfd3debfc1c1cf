"""The messages in strace's output: system calls to flows to ZMTP."""

import functools
import re
from collections.abc import Iterable, Iterator

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.formats.flow import UNNAMED
from ts_wire.capture.formats.socket_calls import SocketCalls, SocketEnd
from ts_wire.capture.formats.strace.calls import SENDS, SystemCall, read_calls, unescaped
from ts_wire.capture.message import CapturedMessage
from ts_wire.text import counted

# How `-yy` describes a socket. In another network namespace, and with `-y`, it has only an inode.
_TCP = re.compile(r"TCP(?:v6)?:\[([][\w.:%]{1,80})->([][\w.:%]{1,80})\]")
_BY_INODE = re.compile(
    r'(?:UNIX(?:-STREAM)?|TCP(?:v6)?|socket):\[(\d{1,20})(?:->(\d{1,20}))?(?:,(@?)"(.*)")?\]'
)


def read_strace(
    lines: Iterable[str], coverage: Coverage, catalog: Catalog
) -> Iterator[CapturedMessage]:
    calls, found_any, longest_cut = SocketCalls(coverage, catalog), False, 0
    for call in read_calls(lines):
        messages = _take(call, calls)
        found_any |= bool(messages)
        if len(call.data) < (call.size or 0):
            longest_cut = max(longest_cut, len(call.data))
        yield from messages
    calls.flows.conclude(found_any)
    if calls.flows.reports.cuts:
        coverage.findings.remark(
            "cut-short",
            f"strace cut {counted(calls.flows.reports.cuts, 'string')} short at {longest_cut:,} "
            "bytes, and their messages are missing: run it with a larger -s, such as -s 10000000",
        )


def _take(call: SystemCall, calls: SocketCalls) -> list[CapturedMessage]:
    socket = _socket_of(call.descriptor)
    if socket is None:
        return []
    may_be_file = call.descriptor.isdecimal() and call.name.startswith(("read", "write"))
    if (not call.size or may_be_file) and not calls.knows(socket):
        return []
    if call.size == 0:
        calls.hang_up(socket, call.time)
        return []
    flow = calls.flow_of(socket, call.name in SENDS, call.data)
    if flow is None:
        return []
    messages = calls.flows.feed(flow, call.time, call.data)
    if call.size is None:
        calls.lose_call(flow, call.time, "whose line is cut off or wrapped")
    elif len(call.data) < call.size:
        flow.cuts += 1
        calls.flows.lose(flow, call.time)
    return messages


@functools.lru_cache(maxsize=4096)
def _socket_of(descriptor: str) -> SocketEnd | None:
    """Return None for a file, a pipe or a socket that carries no stream."""
    number, _, description = descriptor.removesuffix(">").partition("<")
    if not description:
        return SocketEnd(f"{UNNAMED}{number}", f"{UNNAMED}{number}-peer")
    try:
        description = unescaped(description).decode(errors="replace")
    except ValueError:
        return None
    if tcp := _TCP.fullmatch(description):
        return SocketEnd(tcp[1], tcp[2])
    match = _BY_INODE.fullmatch(description)
    if match is None:
        return None
    inode, other, abstract, path = match.groups()
    address = f"ipc://{abstract}{path}" if path and path.isprintable() else None
    return SocketEnd(UNNAMED + inode, UNNAMED + (other or f"{inode}-peer"), address)
