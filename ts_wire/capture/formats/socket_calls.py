"""From the reads and writes on a process's sockets to flows, and so to messages."""

import re
from typing import NamedTuple

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.formats.flow import UNNAMED, Flow
from ts_wire.capture.formats.flows import MOST_FLOWS, Flows
from ts_wire.capture.formats.zmtp import State
from ts_wire.capture.message import ConnectionChange

_GREETING = re.compile(rb"\xff.{8}\x7f", re.DOTALL)


class SocketEnd(NamedTuple):
    """The traced end of a connection. `own` and `other` tell the two ends from all others.

    Attributes:
        path: The `ipc://` address at which this end accepted the connection.
    """

    own: str
    other: str
    path: str | None = None


class _TracedFlow(Flow):
    """A flow in system calls. Where both ends are traced, only one end's calls count."""

    def __init__(self, source: str, target: str, is_seen_by_sender: bool) -> None:
        super().__init__(source, target, from_start=False)
        self.is_seen_by_sender = is_seen_by_sender


class SocketCalls:
    """Takes system calls in the order in which their bytes moved."""

    def __init__(self, coverage: Coverage, catalog: Catalog) -> None:
        self.flows = Flows[_TracedFlow](coverage, catalog)
        self._coverage = coverage
        self._paths: dict[str, str] = {}
        self._others: dict[str, str] = {}

    def knows(self, socket: SocketEnd) -> bool:
        own, other = self._ends_of(socket)
        return any(self._key(ends) in self.flows.by_key for ends in [(own, other), (other, own)])

    def flow_of(self, socket: SocketEnd, is_send: bool, data: bytes) -> Flow | None:
        """Return the flow to feed a call's bytes to, or None if the other end's calls feed it."""
        own, other = self._ends_of(socket)
        ends = (own, other) if is_send else (other, own)
        if _GREETING.match(data):
            self._begin_again(ends)
        flow = self._flow(ends, is_send)
        return flow if flow.is_seen_by_sender == is_send else None

    def hang_up(self, socket: SocketEnd, time: float | None) -> None:
        """The other end has closed the connection."""
        if self.knows(socket):
            own, other = self._ends_of(socket)
            self.flows.close(self._flow((other, own), False), time)
            self.forget(socket)

    def forget(self, socket: SocketEnd) -> None:
        own, other = self._ends_of(socket)
        self.flows.retire(self._key((other, own)))
        self.flows.retire(self._key((own, other)))

    def lose_call(self, flow: Flow, time: float | None, which: str) -> None:
        self.flows.lose(flow, time)
        if flow.zmtp.may_be_zmtp:
            self._coverage.has_gaps = True
            text = f"{flow} lacks a call {which}, and any message in it"
            self._coverage.findings.remark("gap", text)

    def lose_all(self, time: float | None) -> None:
        """Calls on any of the sockets may be missing here."""
        self._coverage.has_gaps = True
        for flow in self.flows.by_key.values():
            flow.zmtp.lose()
        self.flows.changes.append(ConnectionChange("gap", time))

    def _ends_of(self, socket: SocketEnd) -> tuple[str, str]:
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
        """A flow's key is its source, which a socket knows even before it has been accepted."""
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
