"""ZMTP 3.0 and 3.1: turns one direction of a connection into multipart messages."""

import re
import struct
from enum import Enum, auto

import construct as c

from ts_wire.capture.dialects import recognition

GREETING = c.Struct(
    "signature" / c.Const(b"\xff"),
    "padding" / c.Bytes(8),
    "signature_end" / c.Int8ub,
    "major" / c.Int8ub,
    "minor" / c.Int8ub,
    "mechanism" / c.Bytes(20),
    "as_server" / c.Int8ub,
    "filler" / c.Bytes(31),
).compile()
MORE, LONG, COMMAND = 1, 2, 4
FRAME_HEADER = c.Struct(
    "flags" / c.Int8ub,
    "size" / c.IfThenElse(c.this.flags // LONG % 2 == 1, c.Int64ub, c.Int8ub),
    "body" / c.Tell,
).compile()
_COMMAND = c.Struct("name" / c.Prefixed(c.Int8ub, c.GreedyBytes), "data" / c.GreedyBytes).compile()
_PROPERTIES = c.GreedyRange(
    c.Struct(
        "name" / c.Prefixed(c.Int8ub, c.GreedyBytes), "value" / c.Prefixed(c.Int32ub, c.GreedyBytes)
    )
).compile()

_GREETING_SIZE = 64
_SIGNATURE_SIZE = 11
_LARGEST_FRAME = 1 << 34
_LARGEST_COMMAND = 1 << 14
_CLEAR_MECHANISMS = (b"NULL", b"PLAIN")

# Where a message may start in a stream that we did not see from its beginning.
_STARTS = [
    rb"\x01\x01[\x00\x02\x03]" + recognition.ZMTP_FRAME + recognition.PAYLOAD,
    rb"\x01\x01\x01" + recognition.ZMTP_FRAME + recognition.RIDS,
    recognition.ZMTP_FRAME + rb"(?:%b|%b)" % (recognition.PAYLOAD, recognition.PICKLE),
    rb"\x04.\x05READY",
    rb"(?:[\x00\x01\x04].|[\x02\x03\x06]\x00{4}....)\x07MESSAGE",
]
_MESSAGE_START = re.compile(rb"(?=[\x00-\x06])(?:%b)" % b"|".join(_STARTS), re.DOTALL)
_LONGEST_MATCH = 48
_LARGEST_VERIFIED = 4096


class State(Enum):
    GREETING = auto()
    FRAMES = auto()
    SEARCHING = auto()
    UNRELATED = auto()
    ENCRYPTED = auto()


class ZmtpReader:
    """Takes a stream's bytes in any pieces. It raises nothing, whatever they hold.

    Attributes:
        from_start: The first bytes that it gets are the first of the connection.
        is_greeted: The stream was seen from its greeting on.
        mechanism: The name of the encryption, once the state is ENCRYPTED.
        properties: What the sender's READY command said, by lower-case name.
        broken_frames: How often the framing made no sense, so that it had to be found again.
    """

    def __init__(self, from_start: bool) -> None:
        self.state = State.GREETING
        self.is_greeted = False
        self.mechanism = ""
        self.properties: dict[bytes, bytes] = {}
        self.broken_frames = 0
        self.from_start = from_start
        self._frames: list[bytes] = []
        self._pending = bytearray()
        self._needed = 0

    @property
    def unfinished(self) -> int:
        """The bytes of a message that has begun and not ended."""
        in_frames = self.state is State.FRAMES
        return len(self._pending) + sum(map(len, self._frames)) if in_frames else 0

    def partial_frames(self) -> list[bytes]:
        """Return what has come of the message under way."""
        header_size = 9 if self._pending and self._pending[0] & LONG else 2
        return [*self._frames, bytes(self._pending[header_size:])]

    def lose(self) -> None:
        """Bytes are missing here: drop the message under way, and look for the next."""
        if self.state not in (State.UNRELATED, State.ENCRYPTED):
            self.state = State.SEARCHING
        self._frames, self._pending, self._needed = [], bytearray(), 0

    def feed(self, data: bytes) -> list[list[bytes]]:
        """Return the messages that these bytes complete."""
        if self._pending:
            self._pending += data
            if len(self._pending) < self._needed:
                return []
            data, self._pending = bytes(self._pending), bytearray()
        messages: list[list[bytes]] = []
        at, size = 0, len(data)
        while at < size:
            if self.state is not _FRAMES:
                at = self._find_frames(data, at)
                continue
            # FRAME_HEADER by hand: even compiled, construct takes several times this whole loop.
            flags = data[at]
            if flags > 7:
                at = self._broken(at)
                continue
            if flags & LONG:
                body = at + 9
                end = body + int.from_bytes(data[at + 1 : body], "big") * (body <= size)
                if end - body > _LARGEST_FRAME:
                    at = self._broken(at)
                    continue
            else:
                body = at + 2
                end = body + data[at + 1] if body <= size else body
            if end > size:
                self._wait(data, at, end - at)
                break
            if flags & COMMAND:
                self._command(data[body:end])
            elif flags & MORE:
                self._frames.append(data[body:end])
            elif self._frames:
                messages.append([*self._frames, data[body:end]])
                self._frames = []
            else:
                messages.append([data[body:end]])
            at = end
        return messages

    def _wait(self, data: bytes, at: int, needed: int) -> int:
        self._pending, self._needed = bytearray(data[at:]), needed
        return len(data)

    def _broken(self, at: int) -> int:
        self.broken_frames += 1
        self.lose()
        return at + 1

    def _find_frames(self, data: bytes, at: int) -> int:
        if self.state is State.GREETING:
            return self._greet(data)
        if self.state is not State.SEARCHING:
            return len(data)
        while match := _MESSAGE_START.search(data, at):
            if match[0].endswith(b"\x07MESSAGE"):
                self.state, self.mechanism = State.ENCRYPTED, "CURVE"
                return len(data)
            if _is_plausible(data, match.start()):
                self.state = State.FRAMES
                return match.start()
            at = match.start() + 1
        return self._wait(data, max(at, len(data) - _LONGEST_MATCH), 0)

    def _greet(self, data: bytes) -> int:
        if data[0] == 0xFF and len(data) < _SIGNATURE_SIZE:
            return self._wait(data, 0, _SIGNATURE_SIZE)
        if data[0] != 0xFF or data[9] != 0x7F or data[10] != 3:
            is_tls = self.from_start and data.startswith(b"\x16\x03")
            self.mechanism = "TLS" * is_tls
            self.state = State.UNRELATED if self.from_start else State.SEARCHING
            return 0
        if len(data) < _GREETING_SIZE:
            return self._wait(data, 0, _GREETING_SIZE)
        mechanism = GREETING.parse(data[:_GREETING_SIZE]).mechanism.rstrip(b"\0")
        if mechanism in _CLEAR_MECHANISMS:
            self.state, self.is_greeted = State.FRAMES, True
        elif mechanism.isalnum():
            self.state, self.mechanism = State.ENCRYPTED, mechanism.decode()
        else:
            self.state = State.SEARCHING
        return _GREETING_SIZE

    def _command(self, body: bytes) -> None:
        try:
            command = _COMMAND.parse(body[:_LARGEST_COMMAND])
        except (c.ConstructError, struct.error):
            return
        if command.name in (b"READY", b"INITIATE"):
            self.properties = {p.name.lower(): p.value for p in _PROPERTIES.parse(command.data)}


_FRAMES = State.FRAMES


def _is_plausible(data: bytes, at: int) -> bool:
    """A small frame that is all here must hold exactly one value."""
    if data[at : at + 2] == b"\x01\x01":
        at += 3
    header = FRAME_HEADER.parse(data[at : at + 9])
    start = at + header.body
    if header.flags & COMMAND or header.size > min(len(data) - start, _LARGEST_VERIFIED):
        return True
    payload = data[start : start + header.size]
    is_msgpack = not payload.startswith((b"\x80", b"ENGINE"))
    return not is_msgpack or recognition.is_one_value(payload)
