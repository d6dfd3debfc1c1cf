"""Puts the segments of one direction of a TCP connection in order."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from ts_wire.capture.formats.flow import Flow
from ts_wire.capture.formats.pcap.segments import end_text, ends_of

SEQ_MASK = (1 << 32) - 1
_HALF = 1 << 31
_LARGEST_WINDOW = 1 << 24


class Piece(NamedTuple):
    """The next bytes of the stream: `lost` absent ones, then `data`, then `cut` absent ones."""

    time: float | None
    lost: int
    data: bytes
    cut: int


def distance(seq: int, base: int) -> int:
    """Return how far `seq` is ahead of `base`. Sequence numbers wrap around."""
    return ((seq - base + _HALF) & SEQ_MASK) - _HALF


class Reassembler:
    """Holds early segments back until the ones before them come, and drops repeated bytes.

    While nothing is `held`, a caller may take the segment at `next_seq` itself and advance that.
    """

    __slots__ = ("_arrivals", "_position", "held", "next_seq")

    def __init__(self, first_seq: int) -> None:
        self.next_seq = first_seq
        self.held: list[tuple[int, int, float | None, bytes, int]] = []
        # Where next_seq lies on a scale that does not wrap. It matters while something is held.
        self._position = 0
        self._arrivals = 0

    def add(self, seq: int, time: float | None, data: bytes, cut: int) -> Iterator[Piece]:
        """Yield what this segment makes readable, all at the segment's time or later."""
        self._arrivals += 1
        position = self._position + distance(seq, self.next_seq)
        heapq.heappush(self.held, (position, self._arrivals, time, data, cut))
        return self._drain(time)

    def start_at(self, seq: int | None) -> Iterator[Piece]:
        """Move the start of a stream that has given nothing yet: by default, to what came first."""
        step = self.held[0][0] - self._position if seq is None else distance(seq, self.next_seq)
        self._position += step
        self.next_seq = (self.next_seq + step) & SEQ_MASK
        return self._drain(None)

    def _drain(self, time: float | None) -> Iterator[Piece]:
        while self.held and self.held[0][0] <= self._position:
            piece = self._take(time)
            if piece is not None:
                time = piece.time
                yield piece

    def give_up(self) -> Iterator[Piece]:
        """Yield everything that is held, with the gaps before it."""
        while self.held:
            piece = self._take(None)
            if piece is not None:
                yield piece

    def _take(self, not_before: float | None) -> Piece | None:
        position, _, time, data, cut = heapq.heappop(self.held)
        advance = position + len(data) + cut - self._position
        if advance <= 0:
            return None
        lost, repeated = max(0, position - self._position), max(0, self._position - position)
        self._position += advance
        self.next_seq = (self.next_seq + advance) & SEQ_MASK
        if time is not None and not_before is not None:
            time = max(time, not_before)
        return Piece(time, lost, data[repeated:], min(cut, advance))


class TcpFlow(Flow):
    """A flow in packets.

    Attributes:
        last_seq: That of its last empty segment, as is `last_ack`. They show losses at the end.
    """

    def __init__(self, key: bytes, first_seq: int, from_start: bool) -> None:
        source, target = map(end_text, ends_of(key))
        super().__init__(source, target, from_start)
        self.first_seq, self.tcp = first_seq, Reassembler(first_seq)
        self.last_seq: int | None = None
        self.last_ack: int | None = None

    def lost_at_end(self) -> int:
        reverse = self.reverse
        reached = [self.last_seq, reverse.last_ack if isinstance(reverse, TcpFlow) else None]
        ahead = max((distance(s, self.tcp.next_seq) for s in reached if s is not None), default=0)
        # A FIN takes one sequence number, and one that is far ahead is an old one that wrapped.
        if not 1 < ahead < _LARGEST_WINDOW:
            return 0
        return ahead - 1 if self.is_closed else ahead

    def worth(self) -> int:
        return 2 if self.tcp.held else super().worth()
