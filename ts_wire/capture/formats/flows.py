"""Works out which flows of a capture carry an engine's messages, on which socket, for which engine.

A capture does not say which end is the frontend. The first message of a flow that can only travel
one way does, and so gives the frontend's address a role. Any other flow to or from that address
has the same role, whatever it holds. Until its role is known, a flow's first messages are kept
back. If it never is, they are counted and reported.
"""

from collections import defaultdict
from collections.abc import Hashable
from itertools import count
from typing import Generic, Literal, TypeVar

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects import recognition, shapes
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.dialects.dialect import PUBLISHED, TO_ENGINE, SocketRole
from ts_wire.capture.formats.flow import UNNAMED, Flow
from ts_wire.capture.formats.flow_reports import FlowReports
from ts_wire.capture.message import GATEWAY_OUTPUT, CapturedMessage, ConnectionChange, Socket

MOST_FLOWS = 20_000
_MOST_DOUBTFUL = 16
_MOST_DOUBTFUL_BYTES = 1 << 22
# Tagged replies do not name their engine. After so many, stop decoding each to look for a name.
_MOST_NAMELESS = 256
_MOST_CHANGES = 4 * MOST_FLOWS
_FlowT = TypeVar("_FlowT", bound=Flow)


class Flows(Generic[_FlowT]):
    """The flows of one capture.

    Attributes:
        changes: What has happened to connections since the last message. The next one takes them.
        reports: What is said about flows that are done.
    """

    def __init__(self, coverage: Coverage, catalog: Catalog | None = None) -> None:
        self.by_key: dict[Hashable, _FlowT] = {}
        self.changes: list[ConnectionChange] = []
        self._coverage, self._catalog = coverage, catalog
        self._sockets: dict[str, Socket] = {}
        self.reports = FlowReports(coverage, self._sockets)
        # For each PULL socket, the numbers of its open connections, and the most that it had.
        self._numbers: dict[str | None, set[int]] = {}
        self._most_connections: dict[str | None, int] = {}
        # Greeted flows by their target, until that address has a role.
        self._silent: defaultdict[str, dict[Flow, None]] = defaultdict(dict)
        # Where no message names an engine, engines are known by the numbers of their connections.
        self._names_engines = False
        self._numbered_outputs: set[str] = set()
        # The addresses of a user's own protocol, whose peers are no engines and may come and go.
        self._own_protocol: set[str] = set()
        self._doubtful_bytes = 0

    def add(self, key: Hashable, flow: _FlowT, reverse_key: Hashable) -> None:
        """Follow a new flow, in the place of any that had its key."""
        self.retire(key)
        if len(self.by_key) >= MOST_FLOWS:
            by_worth = sorted(self.by_key, key=lambda each: self.by_key[each].worth())
            for each in by_worth[: MOST_FLOWS // 2]:
                self.retire(each)
        reverse = self.by_key.get(reverse_key)
        if reverse is not None and reverse.reverse is None:
            flow.reverse, reverse.reverse = reverse, flow
            flow.is_announced = reverse.is_announced
        self.by_key[key] = flow

    def retire(self, key: Hashable) -> None:
        """Report on a flow, and forget it."""
        flow = self.by_key.pop(key, None)
        if flow is None:
            return
        self._report(flow)
        self._release_number(flow)
        self._silent[flow.target].pop(flow, None)
        if not self._silent[flow.target]:
            del self._silent[flow.target]
        if flow.reverse is not None:
            flow.reverse.reverse = None

    def close(self, flow: Flow, time: float | None) -> None:
        """The flow's source has hung up."""
        role = self._role(flow)
        is_engine = role is not None and role.sender == "engine"
        if is_engine and not flow.is_closed and flow.target not in self._own_protocol:
            if flow.is_announced:
                self._tell("closed", flow, time)
            if flow.socket == "output":
                # A gateway's workers all call themselves engine 0, and are numbered apart later.
                is_named = flow.engine is not None and not flow.target.endswith(GATEWAY_OUTPUT)
                who = f"engine {flow.engine}" if is_named else "an engine"
                self._coverage.findings.remark("disconnected", f"{who} at {flow.peer} hung up")
        for each in filter(None, (flow, flow.reverse)):
            self._release_number(each)
            each.is_closed = True

    def lose(self, flow: Flow, time: float | None) -> None:
        """Bytes of the flow are missing here."""
        flow.zmtp.lose()
        self._tell("gap", flow, time)

    def feed(self, flow: Flow, time: float | None, data: bytes) -> list[CapturedMessage]:
        """Return the messages that these bytes complete, if they are known to be an engine's."""
        losses = flow.zmtp.losses
        messages = flow.zmtp.feed(data)
        if flow.zmtp.properties and not flow.is_ready:
            self._greeted(flow, time)
        if flow.zmtp.losses != losses:
            self._tell("gap", flow, time)
        labelled = [each for frames in messages for each in self._label(flow, frames, time)]
        if labelled and self.changes:
            labelled[0].changes, self.changes = self.changes, []
        return labelled

    def conclude(self, found_any: bool) -> None:
        for flow in self.by_key.values():
            self._report(flow)
        self.reports.conclude(found_any)
        outputs = [end for end, socket in self._sockets.items() if socket == "output"]
        counts = [self._most_connections.get(_named(end), 0) for end in outputs]
        silent = [most for end, most in self._most_connections.items() if end not in self._sockets]
        if not outputs and len(silent) == 1:
            counts = silent
        self._coverage.engines = max(counts, default=0)
        self._coverage.last_changes = self.changes

    def _label(self, flow: Flow, frames: list[bytes], time: float | None) -> list[CapturedMessage]:
        if flow.socket_type in ("SUB", "XSUB") and frames[0][:1] in (b"\0", b"\1"):
            return []  # A subscription.
        if flow.socket is None and not self._recognise(flow, frames):
            return self._doubt(flow, CapturedMessage(frames, time))
        if (flow.socket, flow.sender) == ("events", "frontend"):
            return []  # What a subscriber asks for.
        if not flow.is_settled:
            self._find_engine(flow, frames)
        if not flow.is_announced:
            self._announce(flow, time)
        messages = [*self._release(flow), CapturedMessage(frames, time)]
        for message in messages:
            message.socket, message.sender, message.engine = flow.socket, flow.sender, flow.engine
            message.peer, message.address = flow.peer, flow.address
        return messages

    def _greeted(self, flow: Flow, time: float | None) -> None:
        flow.is_ready = True
        self.reports.check_socket_types(flow)
        if flow.socket_type == "PUSH":
            self._give_number(flow)
        if flow.target not in self._sockets:
            self._silent[flow.target][flow] = None
        elif not flow.is_announced:
            self._announce(flow, time)

    def _recognise(self, flow: Flow, frames: list[bytes]) -> bool:
        is_own = self._catalog is not None and self._catalog.is_own_protocol(frames)
        told = None if is_own else recognition.role_of(frames, flow.socket_type)
        role = told or self._role(flow)
        if role is None and flow.is_from_listener and recognition.is_relayed(frames):
            role = TO_ENGINE
        if role is None and is_own:
            role = _role_by_sockets(flow)
        if role is None:
            return False
        flow.socket, flow.sender = role
        address, flow.peer = _ends(flow, role)
        flow.address = _named(address)
        if role.socket == "handshake" or role == ("input", "engine") or len(frames[0]) == 1:
            self._names_engines |= role.socket != "events"
        if len(self._sockets) < MOST_FLOWS:
            self._sockets[address] = role.socket
            self._own_protocol.update([address] if is_own else [])
        for other in self._silent.pop(address, ()):
            if flow not in (other, other.reverse) and not (other.is_announced or other.is_closed):
                self._announce(other, None)
        return True

    def _role(self, flow: Flow) -> SocketRole | None:
        """Return the role that the flow has, or that one of its addresses gives it."""
        if flow.socket is not None and flow.sender is not None:
            return SocketRole(flow.socket, flow.sender)
        if (socket := self._sockets.get(flow.target)) is not None:
            return SocketRole(socket, "frontend" if socket == "events" else "engine")
        if (socket := self._sockets.get(flow.source)) is not None:
            return SocketRole(socket, "engine" if socket == "events" else "frontend")
        return None

    def _find_engine(self, flow: Flow, frames: list[bytes]) -> None:
        """An input names its engine by identity, and an output by a field or not at all."""
        flow.is_settled = True
        if flow.socket != "output":
            flow.engine = _index_in_identity(flow if flow.sender == "engine" else flow.reverse)
            return
        self._give_number(flow)
        origin = recognition.origin_of(frames)
        if origin == "connection" and flow.target in self._sockets:
            self._numbered_outputs.add(flow.target)
        if shapes.peek_tag(frames[0]) is None and shapes.is_container(frames[0]):
            return  # An untagged output is not known by its connection: it holds the index.
        flow.engine = origin if isinstance(origin, int) else None
        if flow.engine is None and not self._is_numbered(flow):
            flow.nameless += 1
            flow.is_settled = flow.nameless >= _MOST_NAMELESS
        elif flow.engine is None:
            flow.engine = flow.number

    def _is_numbered(self, output: Flow) -> bool:
        return not self._names_engines or output.target in self._numbered_outputs

    def _give_number(self, flow: Flow) -> None:
        """Take the lowest free number, so that an engine that reconnects gets its own back."""
        end = _named(flow.target)
        is_full = len(self._numbers) >= MOST_FLOWS and end not in self._numbers
        if flow.number is None and not is_full:
            taken = self._numbers.setdefault(end, set())
            is_dense = len(taken) == self._most_connections.get(end, 0)
            flow.number = len(taken) if is_dense else next(n for n in count() if n not in taken)
            taken.add(flow.number)
            self._most_connections[end] = max(self._most_connections.get(end, 0), len(taken))

    def _release_number(self, flow: Flow) -> None:
        if flow.number is not None and not flow.is_closed:
            self._numbers[_named(flow.target)].discard(flow.number)

    def _announce(self, flow: Flow, time: float | None) -> None:
        for each in filter(None, (flow, flow.reverse)):
            each.is_announced = True
        is_new = flow.zmtp.is_greeted or flow.zmtp.from_start
        self._tell("opened" if is_new else "joined", flow, time)
        if flow.gaps or flow.cuts:
            self._tell("gap", flow, time)

    def _tell(
        self, kind: Literal["opened", "joined", "closed", "gap"], flow: Flow, time: float | None
    ) -> None:
        role = self._role(flow)
        if role is None or len(self.changes) >= _MOST_CHANGES:
            return
        engine, (address, peer) = flow.engine, _ends(flow, role)
        if address in self._own_protocol:
            return
        if flow.socket is None and role.socket == "output":
            engine = flow.number if self._is_numbered(flow) else None
        elif flow.socket is None:
            engine = _index_in_identity(flow if role.sender == "engine" else flow.reverse)
        self.changes.append(
            ConnectionChange(kind, time, role.socket, _named(address), peer, engine)
        )

    def _doubt(self, flow: Flow, message: CapturedMessage) -> list[CapturedMessage]:
        if recognition.is_relayed(message.frames):
            message.socket = "output"
            message.sender = None if flow.is_from_listener is None else "engine"
            return [message]
        size = self._doubtful_bytes + sum(map(len, message.frames))
        if len(flow.doubtful) < _MOST_DOUBTFUL and size < _MOST_DOUBTFUL_BYTES:
            flow.doubtful.append(message)
            self._doubtful_bytes = size
        else:
            flow.pass_over(message.frames)
        return []

    def _release(self, flow: Flow) -> list[CapturedMessage]:
        released, flow.doubtful = flow.doubtful, []
        self._doubtful_bytes -= sum(len(frame) for each in released for frame in each.frames)
        return released

    def _report(self, flow: Flow) -> None:
        for message in self._release(flow):
            if self._role(flow) != ("events", "frontend"):
                flow.pass_over(message.frames)
        if flow.lost_at_end():
            self._tell("gap", flow, None)
        self.reports.report(flow)


def _ends(flow: Flow, role: SocketRole) -> tuple[str, str]:
    """Return the end that binds, then the other. The frontend binds, but an engine its events."""
    binder = "engine" if role.socket == "events" else "frontend"
    return (flow.source, flow.target) if role.sender == binder else (flow.target, flow.source)


def _named(end: str) -> str | None:
    return None if end.startswith(UNNAMED) else end


def _index_in_identity(dealer: Flow | None) -> int | None:
    identity = b"" if dealer is None else dealer.zmtp.properties.get(b"identity", b"")
    return int.from_bytes(identity, "little") if len(identity) == 2 else None


def _role_by_sockets(flow: Flow) -> SocketRole:
    """Where the messages do not tell, the end that binds counts as the frontend."""
    if flow.socket_type in ("PUB", "XPUB"):
        return PUBLISHED
    if flow.is_from_listener:
        return TO_ENGINE
    return SocketRole("output" if flow.socket_type == "PUSH" else "input", "engine")
