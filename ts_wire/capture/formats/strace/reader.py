"""The messages in strace's output: system calls to flows to ZMTP."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.formats.flow import UNNAMED, Flow
from ts_wire.capture.formats.flows import MOST_FLOWS, Flows
from ts_wire.capture.formats.strace.calls import SENDS, Mark, SystemCall, read_calls, unescaped
from ts_wire.capture.formats.zmtp import State
from ts_wire.capture.message import CapturedMessage, ConnectionChange
from ts_wire.text import counted

# How `-yy` describes a socket. In another network namespace, and with `-y`, it has only an inode.
_TCP = re.compile(r"TCP(?:v6)?:\[([][\w.:%]{1,80})->([][\w.:%]{1,80})\]")
_BY_INODE = re.compile(
    r'(?:UNIX(?:-STREAM)?|TCP(?:v6)?|socket):\[(\d{1,20})(?:->(\d{1,20}))?(?:,(@?)"(.*)")?\]'
)
_GREETING = re.compile(rb"\xff.{8}\x7f", re.DOTALL)


class _Socket(NamedTuple):
    """The traced end of a connection. `own` and `other` tell the two ends from all others."""

    own: str
    other: str
    path: str | None = None
    is_described: bool = True


class _TracedFlow(Flow):
    """A flow in system calls. Where both ends are traced, only one end's calls count."""

    def __init__(self, source: str, target: str, is_seen_by_sender: bool) -> None:
        super().__init__(source, target, from_start=False)
        self.is_seen_by_sender = is_seen_by_sender


def read_strace(lines: Iterable[str], coverage: Coverage) -> Iterator[CapturedMessage]:
    trace, found_any, longest_cut = _Trace(coverage), False, 0
    for call in read_calls(lines):
        if isinstance(call, SystemCall):
            messages = trace.add(call)
            found_any |= bool(messages)
            if len(call.data) < (call.size or 0):
                longest_cut = max(longest_cut, len(call.data))
            yield from messages
        else:
            trace.mark(call)
    trace.flows.conclude(found_any)
    if trace.flows.reports.cuts:
        coverage.findings.remark(
            "cut-short",
            f"strace cut {counted(trace.flows.reports.cuts, 'string')} short at {longest_cut:,} "
            "bytes, and their messages are missing: run it with a larger -s, such as -s 10000000",
        )


class _Trace:
    def __init__(self, coverage: Coverage) -> None:
        self.flows = Flows[_TracedFlow](coverage)
        self._coverage = coverage
        self._paths: dict[str, str] = {}
        self._others: dict[str, str] = {}

    def add(self, call: SystemCall) -> list[CapturedMessage]:
        socket = _socket_of(call.descriptor)
        if socket is None:
            return []
        own, other = self._ends_of(socket)
        # A flow's key is its source, which a socket knows even before it has been accepted.
        outgoing, incoming = (own, other), (other, own)
        is_new = self._key(outgoing) not in self.flows.by_key
        is_new &= self._key(incoming) not in self.flows.by_key
        may_be_file = not socket.is_described and call.name.startswith(("read", "write"))
        if is_new and (not call.size or may_be_file):
            return []
        if call.size == 0:
            self.flows.close(self._flow(incoming, False), call.time)
            self.flows.retire(self._key(incoming))
            self.flows.retire(self._key(outgoing))
            return []
        is_send = call.name in SENDS
        ends = outgoing if is_send else incoming
        if _GREETING.match(call.data):
            self._begin_again(ends)
        flow = self._flow(ends, is_send)
        if flow.is_seen_by_sender != is_send:
            return []
        messages = self.flows.feed(flow, call.time, call.data)
        if call.size is None:
            self._damaged(flow, call)
        elif len(call.data) < call.size:
            flow.cuts += 1
            self.flows.lose(flow, call.time)
        return messages

    def mark(self, mark: Mark) -> None:
        if mark.word == "stopped":
            self._coverage.end_time = mark.time
        elif mark.word == "dropped":
            self._coverage.has_gaps = True
            text = "the recorder fell behind, and dropped traffic so as not to hold the process up"
            self._coverage.findings.remark("gap", text)
            for flow in self.flows.by_key.values():
                flow.zmtp.lose()
            self.flows.changes.append(ConnectionChange("gap", mark.time))

    def _damaged(self, flow: Flow, call: SystemCall) -> None:
        self.flows.lose(flow, call.time)
        if flow.zmtp.may_be_zmtp:
            self._coverage.has_gaps = True
            text = f"{flow} lacks a call whose line is cut off or wrapped, and any message in it"
            self._coverage.findings.remark("gap", text)

    def _ends_of(self, socket: _Socket) -> tuple[str, str]:
        """Learn from a description, and make up for one whose other end is gone by now."""
        if len(self._others) > MOST_FLOWS:
            self._others.clear()
            self._paths.clear()
        if socket.path is not None and socket.own not in self._paths:
            self._paths[socket.own] = socket.path
            # The other end may have been traced first, and it does not know the path.
            flow = self.flows.by_key.get(socket.other)
            if flow is not None and flow.socket is None and not flow.is_ready:
                flow.target, flow.is_from_listener = socket.path, False
        if socket.other.endswith("-peer"):
            return socket.own, self._others.get(socket.own, socket.other)
        self._others[socket.own] = socket.other
        return socket.own, socket.other

    @staticmethod
    def _key(ends: tuple[str, str]) -> object:
        return ends[0] if ends[0].startswith(UNNAMED) else ends

    def _flow(self, ends: tuple[str, str], is_send: bool) -> _TracedFlow:
        flow = self.flows.by_key.get(self._key(ends))
        if flow is None:
            source, target = (self._paths.get(end, end) for end in ends)
            flow = _TracedFlow(source, target, is_send)
            if (source, target) != ends:
                flow.is_from_listener = source != ends[0]
            self.flows.add(self._key(ends), flow, self._key((ends[1], ends[0])))
        return flow

    def _begin_again(self, ends: tuple[str, str]) -> None:
        """A greeting between two messages is a new connection's, under an old number or port."""
        flow = self.flows.by_key.get(self._key(ends))
        if flow is None or flow.zmtp.state is State.GREETING or flow.zmtp.unfinished:
            return
        if flow.zmtp.is_greeted and not flow.is_ready:
            return  # The other traced end has only now read this connection's greeting.
        if flow.reverse is not None and flow.reverse.zmtp.state is not State.GREETING:
            self.flows.retire(self._key((ends[1], ends[0])))
        self.flows.retire(self._key(ends))


@functools.lru_cache(maxsize=4096)
def _socket_of(descriptor: str) -> _Socket | None:
    """Return None for a file, a pipe or a socket that carries no stream."""
    number, _, description = descriptor.removesuffix(">").partition("<")
    if not description:
        return _Socket(f"{UNNAMED}{number}", f"{UNNAMED}{number}-peer", is_described=False)
    try:
        description = unescaped(description).decode(errors="replace")
    except ValueError:
        return None
    if tcp := _TCP.fullmatch(description):
        return _Socket(tcp[1], tcp[2])
    match = _BY_INODE.fullmatch(description)
    if match is None:
        return None
    inode, other, abstract, path = match.groups()
    address = f"ipc://{abstract}{path}" if path and path.isprintable() else None
    return _Socket(UNNAMED + inode, UNNAMED + (other or f"{inode}-peer"), address)
