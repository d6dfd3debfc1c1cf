"""One direction of one connection, whether packets or system calls showed it."""

from collections.abc import Sequence

from ts_wire.capture.formats.zmtp import ZmtpReader
from ts_wire.capture.message import CapturedMessage, Sender, Socket

# An end that has no address is known by this word and a number, such as its socket's inode.
UNNAMED = "socket:"


class Flow:
    """The bytes that go from `source` to `target`, and what is known of them so far.

    Attributes:
        reverse: The other direction, once it has been seen.
        is_from_listener: The source accepted the connection. None if that is not known.
        socket: Set, with `sender`, `peer` and `address`, once the flow is known to be an engine's.
        number: Its place among the open connections to one PULL socket, counted from 0.
        is_ready: Its READY command has been dealt with.
        is_settled: Nothing is left to learn, so its messages need not go through `Flows.feed`.
        nameless: How many of its first outputs did not name their engine.
        is_announced: A change has told of its connection.
        doubtful: Its first messages, while it may still be another protocol's.
        unread: How many messages were passed over, of `unread_bytes` in all.
        gaps: How often the capture lacks some of its bytes, `lost` in all.
        cuts: How often the capturing tool kept only the start of a packet or a string.
    """

    def __init__(self, source: str, target: str, from_start: bool) -> None:
        self.source, self.target, self.zmtp = source, target, ZmtpReader(from_start)
        self.reverse: Flow | None = None
        self.is_from_listener: bool | None = None
        self.socket: Socket | None = None
        self.sender: Sender | None = None
        self.peer: str | None = None
        self.address: str | None = None
        self.engine: int | None = None
        self.number: int | None = None
        self.is_ready = self.is_settled = self.is_announced = self.is_closed = False
        self.doubtful: list[CapturedMessage] = []
        self.nameless = 0
        self.unread = self.unread_bytes = self.gaps = self.lost = self.cuts = 0

    def __str__(self) -> str:
        return f"{self.source} -> {self.target}"

    @property
    def socket_type(self) -> str:
        """What the source's socket calls itself, such as PUSH. Empty if that was not seen."""
        name = self.zmtp.properties.get(b"socket-type", b"")
        return name.decode() if name.isalpha() and len(name) < 16 else ""

    def pass_over(self, frames: Sequence[bytes]) -> None:
        self.unread += 1
        self.unread_bytes += sum(map(len, frames))

    def lost_at_end(self) -> int:
        """Return how many bytes were sent after the last that the capture has."""
        return 0

    def worth(self) -> int:
        """Rank it for when there are too many flows to follow: the lowest are given up."""
        is_zmtp = self.socket is not None or self.zmtp.is_greeted
        return 1 if is_zmtp and not self.is_closed else 0
