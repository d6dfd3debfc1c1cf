"""ZMTP 3.0 and 3.1: turns one direction of a connection into multipart messages.

A connection starts with a greeting of 64 bytes. Frames follow, each a byte of flags, a size and a
body. Nothing marks where a frame starts, so a reader that joins late, or has lost bytes, searches:
for a write that consists of whole messages, or for the first bytes of a message that it knows.
"""

import re
import struct
from enum import Enum, auto

import construct as c

from ts_wire.capture.dialects import recognition, shapes
from ts_wire.capture.formats import limits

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

_LONG_SIZE = struct.Struct("!xQ").unpack_from
_MORE_OR_COMMAND = MORE | COMMAND
_GREETING_SIZE = 64
_SIGNATURE_SIZE = 11
_LARGEST_FRAME = 1 << 34
_LARGEST_COMMAND = 1 << 14
# Zeros read as empty messages. So many in a row are damage, such as a hole in a file.
_BLANKED = bytes(32)
_CLEAR_MECHANISMS = (b"NULL", b"PLAIN")

# KV events come after a topic and a sequence number, and their batch starts with its time.
_BEFORE_EVENTS = re.compile(rb"\x01[\x00-\x40]([ -~]{0,64})\x01\x08\x00\x00.{6}", re.DOTALL)
# Where a message may start in a stream that we did not see from its beginning.
_STARTS = [
    rb"\x01\x01[\x00\x02\x03]" + recognition.ZMTP_FRAME + recognition.PAYLOAD,
    rb"\x01\x01\x01" + recognition.ZMTP_FRAME + recognition.RIDS,
    _BEFORE_EVENTS.pattern + recognition.ZMTP_FRAME + rb"[\x92-\x9f]\xcb",
    recognition.ZMTP_FRAME + rb"(?:%b|%b)" % (recognition.PAYLOAD, recognition.PICKLE),
    rb"\x04.\x05READY",
    rb"(?:[\x00\x01\x04].|[\x02\x03\x06]\x00{4}....)\x07MESSAGE",
]
# A pattern that starts with a set of bytes lets `re` skip all others quickly.
_MESSAGE_START = re.compile(rb"[\x00-\x06](?!\0{9})(?<=(?=(%b)).)" % b"|".join(_STARTS), re.DOTALL)
_LONGEST_MATCH = 128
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
        may_be_zmtp: It was greeted, or the start of a message has been found.
        is_outdated: It greeted with a version before 3.
        oversized: How many messages were skipped for their size.
        broken_frames: How often the framing made no sense, so that it had to be found again.
    """

    def __init__(self, from_start: bool) -> None:
        self.state = State.GREETING
        self.is_greeted = self.may_be_zmtp = self.is_outdated = False
        self.mechanism = ""
        self.properties: dict[bytes, bytes] = {}
        self.broken_frames = self.oversized = 0
        self.from_start = from_start
        self._frames: list[bytes] = []
        self._pending = bytearray()
        self._needed = self._frame_bytes = 0

    @property
    def is_between_messages(self) -> bool:
        """The next byte starts a message. A caller may then take whole messages itself."""
        return self.state is _FRAMES and not self._pending and not self._frames

    @property
    def losses(self) -> int:
        """How often messages were dropped although their bytes were there."""
        return self.broken_frames + self.oversized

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
        self._frames, self._pending = [], bytearray()
        self._needed = self._frame_bytes = 0

    def feed(self, data: bytes) -> list[list[bytes]]:
        """Return the messages that these bytes complete."""
        if self._pending:
            if self.state is State.SEARCHING and _is_whole_messages(data):
                self._pending.clear()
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
                end = body + _LONG_SIZE(data, at)[0] if body <= size else body
                if end - body + self._frame_bytes > limits.MESSAGE_BYTES:
                    at = self._broken(at) if end - body > _LARGEST_FRAME else self._refuse(at)
                    continue
            else:
                body = at + 2
                end = body + data[at + 1] if body <= size else body
            if end > size:
                self._wait(data, at, end - at)
                break
            if not flags & _MORE_OR_COMMAND:
                if self._frames:
                    self._frames.append(data[body:end])
                    messages.append(self._frames)
                    self._frames, self._frame_bytes = [], 0
                elif end > body or not data.startswith(_BLANKED, at):
                    messages.append([data[body:end]])
                else:
                    end = self._broken(at)
            elif flags & COMMAND:
                self._command(data[body:end])
            elif len(self._frames) < limits.MESSAGE_FRAMES:
                self._frames.append(data[body:end])
                self._frame_bytes += end - body
            else:
                self._refuse(at)
            at = end
        return messages

    def _wait(self, data: bytes, at: int, needed: int) -> int:
        self._pending, self._needed = bytearray(data[at:]), needed
        return len(data)

    def _broken(self, at: int) -> int:
        self.broken_frames += 1
        self.lose()
        return at + 1

    def _refuse(self, at: int) -> int:
        self.oversized += 1
        self.lose()
        return at + 1

    def _find_frames(self, data: bytes, at: int) -> int:
        if self.state is State.GREETING:
            return self._greet(data)
        if self.state is not State.SEARCHING:
            return len(data)
        if at == 0 and _is_whole_messages(data):
            self.state, self.may_be_zmtp = State.FRAMES, True
            return 0
        while match := _MESSAGE_START.search(data, at):
            if match[1].endswith(b"\x07MESSAGE"):
                self.state, self.mechanism = State.ENCRYPTED, "CURVE"
                return len(data)
            if _is_plausible(data, match.start()):
                self.state, self.may_be_zmtp = State.FRAMES, True
                return match.start()
            at = match.start() + 1
        return self._wait(data, max(at, len(data) - _LONGEST_MATCH), 0)

    def _greet(self, data: bytes) -> int:
        if data[0] == 0xFF and len(data) < _SIGNATURE_SIZE:
            return self._wait(data, 0, _SIGNATURE_SIZE)
        if data[0] != 0xFF or data[9] != 0x7F or data[10] != 3:
            if self.from_start and data.startswith(b"\x16\x03"):
                self.mechanism = "TLS"
            self.is_outdated = self.from_start and data[0] == 0xFF and data[9:11] == b"\x7f\x01"
            self.state = State.UNRELATED if self.from_start else State.SEARCHING
            return 0
        if len(data) < _GREETING_SIZE:
            return self._wait(data, 0, _GREETING_SIZE)
        mechanism = GREETING.parse(data[:_GREETING_SIZE]).mechanism.rstrip(b"\0")
        if mechanism in _CLEAR_MECHANISMS:
            self.state, self.is_greeted, self.may_be_zmtp = State.FRAMES, True, True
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


def _is_whole_messages(data: bytes) -> bool:
    """Return whether these are frames up to the last byte, and one holds an array or a map."""
    at, flags, has_payload = 0, MORE, False
    while at + 2 <= len(data) and (flags := data[at]) <= MORE | LONG:
        body = at + 9 if flags & LONG else at + 2
        end = body + int.from_bytes(data[at + 1 : body], "big")
        if end > len(data) or (end == body and not flags & MORE):
            return False
        if not has_payload and end - body > 2 and shapes.is_container(data, body):
            has_payload = shapes.is_one_value(data[body:end])
        at = end
    return has_payload and at == len(data) and not flags & MORE


def _is_plausible(data: bytes, at: int) -> bool:
    """A small payload that is all here must hold exactly one value."""
    if events := _BEFORE_EVENTS.match(data, at):
        return len(events[1]) == data[at + 1]
    if data[at : at + 2] == b"\x01\x01":
        at += 3
    header = FRAME_HEADER.parse(data[at : at + 9])
    start = at + header.body
    if header.flags & COMMAND or header.size > min(len(data) - start, _LARGEST_VERIFIED):
        return True
    payload = data[start : start + header.size]
    is_msgpack = not payload.startswith((b"\x80", b"ENGINE"))
    return not is_msgpack or shapes.is_one_value(payload)
