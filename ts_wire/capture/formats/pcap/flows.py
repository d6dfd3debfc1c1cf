"""Which TCP flows of a capture carry TokenSpeed messages, on which socket, for which engine."""

from itertools import count

from ts_wire.capture.dialects import recognition
from ts_wire.capture.findings import Coverage
from ts_wire.capture.formats.pcap.segments import end_text, ends_of, reverse_of
from ts_wire.capture.formats.pcap.tcp import Reassembler, distance
from ts_wire.capture.formats.zmtp import State, ZmtpReader
from ts_wire.capture.message import CapturedMessage, Sender, Socket
from ts_wire.errors import DecodeError
from ts_wire.messages.bases import GatewayOutput
from ts_wire.text import counted

_MOST_FLOWS = 20_000
_LARGEST_WINDOW = 1 << 24
_MOST_DOUBTFUL = 16
_MOST_DOUBTFUL_BYTES = 1 << 22


class Flow:
    """One direction of one connection.

    Attributes:
        socket: Set, with `sender` and `peer`, once the flow is known to be ours.
        is_settled: Nothing is left to learn about it.
        doubtful: Its first messages, while it may still be another protocol's.
        last_seq: That of its last empty segment, as is `last_ack`. They show losses at the end.
    """

    def __init__(self, key: bytes, first_seq: int, from_start: bool) -> None:
        self.key, self.first_seq = key, first_seq
        self.tcp, self.zmtp = Reassembler(first_seq), ZmtpReader(from_start)
        self.socket: Socket | None = None
        self.sender: Sender | None = None
        self.peer: str | None = None
        self.engine: int | None = None
        self.seat: int | None = None
        self.is_settled = self.is_closed = False
        self.doubtful: list[CapturedMessage] = []
        self.last_seq: int | None = None
        self.last_ack: int | None = None
        self.gaps = self.lost = self.cut_packets = 0

    def __str__(self) -> str:
        return " -> ".join(map(end_text, ends_of(self.key)))


class Flows:
    """Works out roles from the messages, and reports on each flow when it is done."""

    def __init__(self, coverage: Coverage) -> None:
        self.by_key: dict[bytes, Flow] = {}
        self._coverage = coverage
        self._sockets: dict[bytes, Socket] = {}
        # For each PULL socket, the numbers of its open connections, and the most that it had.
        self._seats: dict[bytes, set[int]] = {}
        self._most_seats: dict[bytes, int] = {}
        self._is_gateway_link = False
        self._doubtful_bytes = self._cut_packets = 0
        self._encrypted: dict[str, int] = {}

    def open(self, key: bytes, first_seq: int, from_start: bool) -> Flow:
        if key in self.by_key:
            self._retire(self.by_key[key])
        elif len(self.by_key) >= _MOST_FLOWS:
            by_worth = sorted(self.by_key.values(), key=_worth)
            for flow in by_worth[: _MOST_FLOWS // 2]:
                self._retire(flow)
        flow = self.by_key[key] = Flow(key, first_seq, from_start)
        return flow

    def close(self, flow: Flow) -> None:
        reverse = self.by_key.get(reverse_of(flow.key))
        if flow.socket == "output" and not flow.is_closed:
            who = "an engine" if flow.engine is None else f"engine {flow.engine}"
            self._coverage.findings.remark("disconnected", f"{who} at {flow.peer} hung up")
        for each in filter(None, (flow, reverse)):
            if not each.is_closed and each.seat is not None:
                self._seats.get(ends_of(each.key)[1], set()).discard(each.seat)
            each.is_closed = True

    def label(
        self, flow: Flow, time: float | None, messages: list[list[bytes]]
    ) -> list[CapturedMessage]:
        """Return those messages of a flow that are known to be ours, with their roles."""
        if flow.seat is None and flow.zmtp.properties.get(b"socket-type") == b"PUSH":
            self._seat(flow)
        labelled = []
        for frames in messages:
            if flow.socket is None and not self._recognise(flow, frames):
                self._doubt(flow, CapturedMessage(frames, time))
                continue
            if not flow.is_settled:
                self._find_engine(flow, frames)
            for message in (*self._release(flow), CapturedMessage(frames, time)):
                message.socket, message.sender = flow.socket, flow.sender
                message.engine, message.peer = flow.engine, flow.peer
                labelled.append(message)
        return labelled

    def conclude(self, found_any: bool) -> None:
        for flow in self.by_key.values():
            self._report(flow)
        findings = self._coverage.findings
        outputs = [end for end, socket in self._sockets.items() if socket == "output"]
        silent = [end for end in self._most_seats if end not in self._sockets]
        if not outputs and len(silent) == 1:
            outputs = silent
        self._coverage.engines = max((self._most_seats.get(end, 0) for end in outputs), default=0)
        if self._cut_packets:
            findings.remark(
                "snap-length",
                f"a snap length cut {counted(self._cut_packets, 'packet')} short, and their "
                "messages are missing: capture with tcpdump -s 0",
            )
        for mechanism, flows in self._encrypted.items():
            # TLS is somebody else's traffic, unless there is nothing else.
            if mechanism != "TLS" or not found_any:
                connections = counted((flows + 1) // 2, "connection")
                findings.remark(
                    "encrypted", f"cannot read {connections} encrypted with {mechanism}"
                )

    def _recognise(self, flow: Flow, frames: list[bytes]) -> bool:
        source, destination = ends_of(flow.key)
        role = recognition.role_of(frames) or self._role_by_address(source, destination)
        if role is None:
            return False
        flow.socket, flow.sender = role
        near, far = (source, destination) if flow.sender == "engine" else (destination, source)
        flow.peer = end_text(near)
        if len(self._sockets) < _MOST_FLOWS:
            self._sockets[far] = flow.socket
        if role not in (("output", "engine"), ("input", "frontend")) or len(frames[0]) == 1:
            self._is_gateway_link = True
        return True

    def _role_by_address(self, source: bytes, destination: bytes) -> tuple[Socket, Sender] | None:
        if destination in self._sockets:
            return self._sockets[destination], "engine"
        return (self._sockets[source], "frontend") if source in self._sockets else None

    def _find_engine(self, flow: Flow, frames: list[bytes]) -> None:
        """An input names its engine by identity, and an output by a field or not at all."""
        flow.is_settled = True
        if flow.socket != "output":
            dealer = flow if flow.sender == "engine" else self.by_key.get(reverse_of(flow.key))
            identity = dealer.zmtp.properties.get(b"identity", b"") if dealer else b""
            flow.engine = int.from_bytes(identity, "little") if len(identity) == 2 else None
            return
        if flow.seat is None:
            self._seat(flow)
        try:
            flow.engine = getattr(GatewayOutput.decode_frames(frames), "engine_index", None)
        except DecodeError:
            flow.engine = None
        if flow.engine is None and self._is_gateway_link:
            flow.is_settled = False
        elif flow.engine is None:
            flow.engine = flow.seat

    def _seat(self, flow: Flow) -> None:
        """Number a PUSH connection. An engine that reconnects gets its number back."""
        end = ends_of(flow.key)[1]
        if len(self._seats) >= _MOST_FLOWS and end not in self._seats:
            return
        taken = self._seats.setdefault(end, set())
        flow.seat = next(number for number in count() if number not in taken)
        taken.add(flow.seat)
        self._most_seats[end] = max(self._most_seats.get(end, 0), len(taken))

    def _doubt(self, flow: Flow, message: CapturedMessage) -> None:
        size = sum(map(len, message.frames))
        if (
            len(flow.doubtful) < _MOST_DOUBTFUL
            and self._doubtful_bytes + size < _MOST_DOUBTFUL_BYTES
        ):
            flow.doubtful.append(message)
            self._doubtful_bytes += size

    def _release(self, flow: Flow) -> list[CapturedMessage]:
        released, flow.doubtful = flow.doubtful, []
        self._doubtful_bytes -= sum(len(frame) for each in released for frame in each.frames)
        return released

    def _retire(self, flow: Flow) -> None:
        self._report(flow)
        self._release(flow)
        if flow.seat is not None and not flow.is_closed:
            self._seats.get(ends_of(flow.key)[1], set()).discard(flow.seat)
        del self.by_key[flow.key]

    def _report(self, flow: Flow) -> None:
        coverage, zmtp = self._coverage, flow.zmtp
        if zmtp.mechanism and (zmtp.mechanism in self._encrypted or len(self._encrypted) < 8):
            self._encrypted[zmtp.mechanism] = self._encrypted.get(zmtp.mechanism, 0) + 1
        if zmtp.state in (State.UNRELATED, State.ENCRYPTED):
            return
        is_ours = flow.socket is not None or not self._sockets.keys().isdisjoint(ends_of(flow.key))
        if is_ours or zmtp.is_greeted or not self._sockets:
            self._cut_packets += flow.cut_packets
            coverage.has_gaps |= flow.cut_packets > 0
        if not is_ours:
            return
        if flow.socket is not None and not zmtp.is_greeted and not zmtp.from_start:
            coverage.joined_late = True
            coverage.findings.remark("joined-late", f"{flow} was running before the capture began")
        tail = self._lost_at_end(flow)
        if flow.gaps or tail:
            coverage.has_gaps = True
            gaps, lost = counted(flow.gaps + bool(tail), "gap"), counted(flow.lost + tail, "byte")
            coverage.findings.remark(
                "gap", f"{flow} has {gaps}: the capture lacks {lost}, and any message in them"
            )
        if zmtp.broken_frames:
            coverage.has_gaps = True
            times = counted(zmtp.broken_frames, "time")
            coverage.findings.fault("unreadable", f"{flow} breaks ZMTP's framing, {times}")
        if zmtp.unfinished and not tail:
            text = f"{flow} ends {counted(zmtp.unfinished, 'byte')} into a message"
            coverage.findings.remark("cut-off", text)

    def _lost_at_end(self, flow: Flow) -> int:
        reverse = self.by_key.get(reverse_of(flow.key))
        reached = [flow.last_seq, reverse.last_ack if reverse else None]
        ahead = max((distance(s, flow.tcp.next_seq) for s in reached if s is not None), default=0)
        # A FIN takes one sequence number, and one that is far ahead is an old one that wrapped.
        return ahead - flow.is_closed if 1 < ahead < _LARGEST_WINDOW else 0


def _worth(flow: Flow) -> int:
    if flow.tcp.held:
        return 2
    return not flow.is_closed and (flow.socket is not None or flow.zmtp.is_greeted)
