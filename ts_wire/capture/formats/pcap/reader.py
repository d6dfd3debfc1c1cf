"""The messages in a packet capture: packets to TCP streams to ZMTP."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.formats.flows import Flows
from ts_wire.capture.formats.pcap.nat import Translations
from ts_wire.capture.formats.pcap.packet_files import SKIMMED, read_packets
from ts_wire.capture.formats.pcap.segments import (
    ACK,
    FIN,
    RST,
    SYN,
    Segment,
    SegmentReader,
    reverse_of,
    segment_reader,
)
from ts_wire.capture.formats.pcap.skimming import skimmer_for
from ts_wire.capture.formats.pcap.tcp import SEQ_MASK, Piece, TcpFlow, distance
from ts_wire.capture.formats.zmtp import State
from ts_wire.capture.message import CapturedMessage
from ts_wire.text import counted

# A missing segment counts as lost once this much has come after it.
_PATIENCE_SECONDS = 30
_PATIENCE_BYTES = 1 << 24
_COST_OF_AN_ITEM = 300
# Without a SYN, the first segment to come need not be the first of its stream.
_SEGMENTS_BEFORE_START = 64
# The link, IP and TCP headers of an ordinary packet fit in this.
_HEADERS = 74
_MARGIN = 1 << 24
_STATE_FLAGS = SYN | FIN | RST | ACK


def read_pcap(
    stream: BinaryIO, coverage: Coverage, catalog: Catalog | None = None
) -> Iterator[CapturedMessage]:
    """Yield the engines' messages in a pcap or pcapng file in order of time.

    Raises:
        CaptureError: The file has no header of either format.
    """
    flows = Flows[TcpFlow](coverage, catalog)
    sorter, find_flow = _Sorter(flows), flows.by_key.get
    readers: dict[int, SegmentReader | None] = {}
    current_link, read_segment = -1, None
    skimmer = skimmer_for(flows.by_key, sorter)
    for packet in read_packets(stream, coverage, skimmer):
        if skimmer and packet is SKIMMED:
            yield from skimmer.messages
            skimmer.messages.clear()
            continue
        time, link, data, start, end, length = packet
        if link != current_link:
            if link not in readers:
                readers[link] = segment_reader(link)
            current_link, read_segment = link, readers[link]
        segment = read_segment(data, start, end, length) if read_segment else None
        if segment is None:
            sorter.lacks_headers |= end - start < min(length, _HEADERS)
            continue
        key, seq, ack, flags, payload, cut = segment
        flow = find_flow(key)
        if flow is None or cut or flags & _STATE_FLAGS != ACK:
            yield from sorter.add(segment, time)
        elif not payload:
            flow.last_seq, flow.last_ack = None if seq == flow.tcp.next_seq else seq, ack
        elif flow.is_settled and seq == flow.tcp.next_seq and sorter.is_idle:
            # Nearly every packet with data is like this. plain_packets.pyx does the same.
            flow.tcp.next_seq = (seq + len(payload)) & SEQ_MASK
            for frames in flow.zmtp.feed(payload):
                yield CapturedMessage(
                    frames,
                    time,
                    flow.socket,
                    flow.sender,
                    flow.engine,
                    flow.peer,
                    None,
                    flow.address,
                )
        else:
            yield from sorter.add(segment, time)
    yield from sorter.give_up()
    flows.conclude(sorter.found_any)
    if flows.reports.cuts:
        coverage.findings.remark(
            "snap-length",
            f"a snap length cut {counted(flows.reports.cuts, 'packet')} short, and their "
            "messages are missing: capture with tcpdump -s 0",
        )
    if sorter.lacks_headers and not sorter.found_any:
        coverage.findings.remark("snap-length", "a snap length cut even the packets' headers short")
    for link in (link for link, reader in readers.items() if reader is None):
        coverage.findings.remark(
            "link-type", f"skipped the packets of the unknown link type {link}"
        )


class _Sorter:
    """While any flow waits for a segment, holds back every flow's messages to keep their order.

    Attributes:
        is_idle: No flow waits, and no change of a connection is waiting for a message to tell it.
    """

    def __init__(self, flows: Flows[TcpFlow]) -> None:
        self.is_idle = True
        self.found_any = self.lacks_headers = False
        self._waiting: dict[TcpFlow, None] = {}
        self._translations = Translations()
        self._flows = flows
        self._delayed: list[CapturedMessage] = []
        self._since: float | None = None
        self._size = self._count = 0
        self._unstarted: dict[TcpFlow, int] = {}

    def add(self, segment: Segment, time: float | None) -> list[CapturedMessage]:
        key, seq, ack, flags, payload, cut = segment
        key = self._translations.first_key(segment, time, key in self._flows.by_key)
        flow = self._flows.by_key.get(key)
        self._count += 1
        if flags & SYN:
            seq = (seq + 1) & SEQ_MASK
            if flow in self._unstarted and 0 <= distance(seq, flow.first_seq) <= _MARGIN:
                flow.first_seq, flow.zmtp.from_start = seq, True
                self._start(flow, seq)
            elif flow is None or flow.first_seq != seq:
                flow = self._open(key, seq, from_start=True)
            flow.is_from_listener = bool(flags & ACK)
        elif flow is None:
            if not payload and not cut:
                return []
            flow = self._open(key, (seq - _MARGIN) & SEQ_MASK, from_start=False)
            self._unstarted[flow] = self._count + _SEGMENTS_BEFORE_START
        if (payload or cut) and flow.zmtp.state not in (State.UNRELATED, State.ENCRYPTED):
            self._read(flow, flow.tcp.add(seq, time, payload, cut))
            self._size += len(payload) + _COST_OF_AN_ITEM
            if flow.tcp.held and flow not in self._waiting:
                self._since = self._since if self._waiting else time
                self._waiting[flow] = None
        if self._unstarted:
            oldest, deadline = next(iter(self._unstarted.items()))
            if deadline <= self._count:
                self._start(oldest, None)
        if flags & (FIN | RST):
            if not flags & RST:
                flow.last_seq, flow.last_ack = (seq + len(payload) + cut) & SEQ_MASK, ack
            self._flows.close(flow, time)
        waited = 0 if time is None or self._since is None else time - self._since
        if self._waiting and waited < _PATIENCE_SECONDS and self._size < _PATIENCE_BYTES:
            self.is_idle = False
            return []
        return self.give_up()

    def give_up(self) -> list[CapturedMessage]:
        """Take whatever is still missing as lost, and return the messages that were held back."""
        for flow in list(self._unstarted):
            self._start(flow, None)
        for flow in list(self._waiting):
            self._read(flow, flow.tcp.give_up())
        self._waiting.clear()
        messages, self._delayed, self._size = self._delayed, [], 0
        self.found_any |= bool(messages)
        self.is_idle = not self._flows.changes
        return sorted(messages, key=lambda message: message.time or 0)

    def _open(self, key: bytes, first_seq: int, from_start: bool) -> TcpFlow:
        old = self._flows.by_key.get(key)
        if old is not None and old.reverse is not None:
            # The ports are in use again, so the old connection's other direction is over too.
            self._flows.retire(reverse_of(key))
        flow = TcpFlow(key, first_seq, from_start)
        self._flows.add(key, flow, reverse_of(key))
        return flow

    def _start(self, flow: TcpFlow, seq: int | None) -> None:
        del self._unstarted[flow]
        if flow.tcp.held:
            self._read(flow, flow.tcp.start_at(seq))

    def _read(self, flow: TcpFlow, pieces: Iterable[Piece]) -> None:
        for time, lost, data, cut in pieces:
            if lost:
                flow.gaps, flow.lost = flow.gaps + 1, flow.lost + lost
                self._flows.lose(flow, time)
            messages = self._flows.feed(flow, time, data)
            self._delayed += messages
            self._size += len(messages) * _COST_OF_AN_ITEM
            if cut:
                flow.cuts += 1
                self._flows.lose(flow, time)
        if not flow.tcp.held:
            self._waiting.pop(flow, None)
