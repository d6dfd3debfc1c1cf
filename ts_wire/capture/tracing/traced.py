"""One traced process: whether it is a frontend, its messages, and who is at their other ends."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.formats.flow import UNNAMED
from ts_wire.capture.formats.socket_calls import SocketCalls, SocketEnd
from ts_wire.capture.message import GATEWAY_OUTPUT, CapturedMessage, ConnectionChange, Socket
from ts_wire.capture.tracing import processes, sockets, tracer
from ts_wire.capture.tracing.sockets import StreamSocket


class Peer(NamedTuple):
    """The other end of a connection.

    Attributes:
        name: Its address, and its process where that is known.
        rank: The data-parallel rank in that process's title.
    """

    name: str
    process: int | None = None
    rank: int | None = None
    is_engine: bool = False


class _Connection:
    """A socket of the process.

    Attributes:
        peer: Looked up only when needed, since a gateway has many connections of HTTP clients.
        role: Which of the frontend's sockets it is, once a change has told of it.
    """

    def __init__(self, inode: int, socket: StreamSocket) -> None:
        self.inode, self.socket = inode, socket
        is_path = socket.own.startswith("ipc://")
        own = f"{UNNAMED}{inode}-own" if is_path else socket.own
        self.end = SocketEnd(own, socket.other, socket.own if is_path else None)
        self.peer: Peer | None = None
        self.role: Socket | None = None


class TracedProcess:
    """Turns the tracer's events about one process into messages.

    Attributes:
        is_named: The user gave its PID.
        family: The processes that were named, and their descendants.
        is_heard: One of its messages has been shown.
        is_engine: Its first message was at an engine's end, so it need not be traced. A named
            process is shown all the same, unless its frontend is in the family.
    """

    def __init__(self, pid: int, is_named: bool, coverage: Coverage, catalog: Catalog) -> None:
        self.pid, self.is_named = pid, is_named
        self.is_heard = self.is_engine = self.has_libzmq = self._serves_at_path = False
        self.name = f"process {pid}"
        self.family: Sequence[int] = ()
        self.calls = SocketCalls(coverage, catalog)
        self._by_fd: dict[int, _Connection] = {}
        self._by_other_end: dict[str, _Connection] = {}
        self._roles: dict[str, Socket] = {}
        # The engines that it was connected to before any output showed which socket is which.
        self._unheard_engines: dict[int, Peer] = {}

    def look_at_sockets(self) -> list[StreamSocket]:
        found = (self._connection(*each) for each in processes.sockets_of(self.pid))
        return [each.socket for each in found if each is not None]

    def may_speak_without_libzmq(self, is_likely: bool) -> bool:
        """Tracing every thread is costly, above all while Python imports, so ask for evidence.

        Args:
            is_likely: It was named, and no other process has proved to be the frontend.
        """
        if self.has_libzmq or self.is_heard or self._serves_at_path:
            return not self.has_libzmq
        found = self.look_at_sockets()
        # Listening is not enough: vLLM's API servers inherit such sockets long before they start.
        connections = [each for each in found if not each.is_listening]
        self._serves_at_path = any(re.match("ipc://[^@]", each.own) for each in connections)
        if self._serves_at_path or not (is_likely and found):
            return self._serves_at_path
        is_connected = any(not each.other.startswith(UNNAMED) for each in connections)
        return is_connected or "libzmq" not in processes.read(self.pid, "maps")

    def look_at_peers(self) -> None:
        """Find who is connected already, so that an engine counts even if it never speaks."""
        self.look_at_sockets()
        connections = [each for each in self._by_fd.values() if not each.socket.is_listening]
        self._find_peers(connections)
        for each in connections:
            peer = self._peer_of(each)
            is_engine = peer.is_engine or each.socket.own.endswith(GATEWAY_OUTPUT)
            if is_engine and peer.process is not None:
                self._unheard_engines[peer.process] = peer

    def peer_processes(self) -> set[int]:
        """Return the processes at the engines' ends or, until those are known, at any end."""
        known = (each for each in self._by_fd.values() if each.role or not self.is_heard)
        return {each.peer.process for each in known if each.peer and each.peer.process}

    def take(
        self, kind: int, time: float, fd: int, inode: int, data: bytes
    ) -> list[CapturedMessage]:
        """Return the messages that an event of the tracer completes."""
        connection, is_send = self._connection(fd, inode), kind == tracer.SENT
        if connection is None:
            return []
        if connection.socket.peer_process == self.pid and connection.end.path is None:
            return []  # It talks to itself, and the end that accepted shows the same.
        if kind == tracer.HUNG_UP:
            self._hang_up(connection, time)
            return []
        flow = self.calls.flow_of(connection.end, is_send, data)
        if flow is None:
            return []
        if kind == tracer.LOST:
            self.calls.lose_call(flow, time, "whose bytes could not be read")
        messages = self.calls.flows.feed(flow, time, data)
        if messages and not self.is_heard and (messages[0].sender != "frontend") == is_send:
            frontend = self._peer_of(connection).process
            is_all_we_see = self.is_named and frontend not in self.family
            self.is_engine |= frontend != self.pid and not is_all_we_see
        if self.is_engine:
            return []
        for message in messages:
            self._complete(message)
            flow.engine = message.engine
        return messages

    def take_changes(self) -> list[ConnectionChange]:
        """Return what has happened to its connections since its last message."""
        flows = self.calls.flows
        changes, flows.changes = flows.changes, []
        return [] if self.is_engine else list(map(self._completed, changes))

    def ended_engines(self, time: float) -> list[ConnectionChange]:
        """Tell of engines that have ended on a link that was idle ever since attaching."""
        if "output" in self._roles.values():
            return []
        ended = [pid for pid in self._unheard_engines if not processes.is_alive(pid)]
        return [
            ConnectionChange("closed", time, "output", None, peer.name, peer.rank, self.pid)
            for peer in map(self._unheard_engines.pop, ended)
        ]

    def _connection(self, fd: int, inode: int) -> _Connection | None:
        connection = self._by_fd.get(fd)
        if connection is not None and connection.inode == inode:
            return connection
        if connection is not None:  # The descriptor was closed, and is in use again.
            self.calls.forget(connection.end)
            self._by_other_end.pop(self._by_fd.pop(fd).socket.other, None)
        socket = sockets.describe(self.pid, fd, inode)
        if socket is None:
            return None
        connection = self._by_fd[fd] = self._by_other_end[socket.other] = _Connection(inode, socket)
        return connection

    def _hang_up(self, connection: _Connection, time: float) -> None:
        changes = self.calls.flows.changes
        before = len(changes)
        self.calls.hang_up(connection.end, time)
        is_told = any(change.kind == "closed" for change in changes[before:])
        if connection.role is not None and not is_told:
            # It has been silent since attaching, so no flow knows it.
            own, other = connection.socket.own, connection.socket.other
            if own in self._roles:
                changes.append(ConnectionChange("closed", time, connection.role, own, other))
        connection.role = None

    def _complete(self, message: CapturedMessage) -> None:
        if not self.is_heard:
            self.is_heard, self.name = True, processes.name_of(self.pid)
        address, role = message.address, message.socket
        if address is not None and role in ("input", "output") and address not in self._roles:
            self._roles[address] = role
            message.changes = [*message.changes, *self._silent_connections(address, message)]
        if message.changes:
            message.changes = list(map(self._completed, message.changes))
        if connection := self._by_other_end.get(message.peer or ""):
            peer = self._peer_of(connection)
            message.peer = peer.name
            if peer.rank is not None:
                message.engine = peer.rank

    def _silent_connections(self, address: str, message: CapturedMessage) -> list[ConnectionChange]:
        """Tell of the other connections to a socket whose role a message has just shown."""
        told = {change.peer for change in message.changes if change.address == address}
        return [
            ConnectionChange("joined", message.time, message.socket, address, each.socket.other)
            for each in self._by_fd.values()
            if each.socket.own == address and each.peer and each.socket.other not in told
            if each.peer.process is None or processes.is_alive(each.peer.process)
        ]

    def _completed(self, change: ConnectionChange) -> ConnectionChange:
        change = change._replace(process=self.pid)
        connection = self._by_other_end.get(change.peer or "")
        if connection is None:
            return change
        if change.kind in ("opened", "joined"):
            connection.role = change.socket
        peer = self._peer_of(connection)
        engine = change.engine if peer.rank is None else peer.rank
        return change._replace(peer=peer.name, engine=engine)

    def _peer_of(self, connection: _Connection) -> Peer:
        if connection.peer is None:
            self._find_peers([connection])
        return connection.peer or Peer(connection.socket.other)

    def _find_peers(self, connections: list[_Connection]) -> None:
        found = sockets.peer_processes(self.pid, (each.socket for each in connections))
        for each in connections:
            pid, other = found.get(each.socket), each.socket.other
            each.peer = (
                Peer(other)
                if pid is None
                else Peer(
                    f"{other} of {processes.name_of(pid)}",
                    pid,
                    processes.rank_of(pid),
                    processes.is_engine(pid),
                )
            )
