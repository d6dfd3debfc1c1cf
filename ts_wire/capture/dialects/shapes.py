"""Looks at a payload's outline without decoding it, however broken the rest may be."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import msgpack

from ts_wire.codec.formats import FIRST_BYTES, Format, read_first_item, read_head

# Patterns for the first bytes of a value. Compile them with re.DOTALL.
ARRAY = rb"(?:[\x91-\x9f]|\xdc..|\xdd\0...)"
STR = rb"(?:[\xa1-\xbf]|\xd9.)"
UINT = rb"(?:[\x00-\x7f]|\xcc.|\xcd..|\xce.{4}|\xcf.{8})"

_CLASS_NAME = re.compile(r"[A-Z]+[a-z]+[0-9]*[A-Z][A-Za-z0-9]*")
_LONGEST_TAG = 200
_EVENT_BATCH = re.compile(rb"[\x92-\x9f]\xcb.{8}(?:\x90|%b)" % ARRAY, re.DOTALL)
_TOPIC = re.compile(rb"[ -~]{2,255}")
SEQUENCE_BYTES = 8


class ZmqEnvelope(NamedTuple):
    """The frames that stand before a payload. Each kind may be absent.

    Attributes:
        size: How many they are.
        has_delimiter: The first is the empty one that a REQ or DEALER socket puts there.
        sequence: The number of a batch of KV events, which follows its topic.
    """

    size: int = 0
    has_delimiter: bool = False
    type_byte: bytes | None = None
    topic: bytes | None = None
    sequence: int | None = None

    def frames(self) -> list[bytes]:
        number = None if self.sequence is None else self.sequence.to_bytes(SEQUENCE_BYTES, "big")
        parts = b"" if self.has_delimiter else None, self.type_byte, self.topic, number
        return [part for part in parts if part is not None]


_NO_ENVELOPE = ZmqEnvelope()


def envelope_of(frames: Sequence[bytes]) -> ZmqEnvelope:
    """A payload that has frames after it is never empty, one byte long, or plain text."""
    if len(frames) < 2 or (len(frames[0]) > 1 and is_container(frames[0])):
        return _NO_ENVELOPE
    is_numbered = len(frames) == 3 or (len(frames) == 4 and not frames[0])
    if is_numbered and len(frames[-2]) == SEQUENCE_BYTES and is_event_batch(frames[-1]):
        sequence = int.from_bytes(frames[-2], "big")
        return ZmqEnvelope(len(frames) - 1, len(frames) == 4, None, frames[-3], sequence)
    has_delimiter = not frames[0]
    first, *others = frames[has_delimiter : has_delimiter + 2]
    if others and len(first) == 1:
        return ZmqEnvelope(has_delimiter + 1, has_delimiter, type_byte=first)
    if others and (not first or (_TOPIC.fullmatch(first) and is_container(others[0]))):
        return ZmqEnvelope(has_delimiter + 1, has_delimiter, topic=first)
    return ZmqEnvelope(int(has_delimiter), has_delimiter)


def sequence_of(frames: Sequence[bytes]) -> int | None:
    return envelope_of(frames).sequence


def type_byte_of(frames: Sequence[bytes]) -> bytes | None:
    return envelope_of(frames).type_byte


def is_event_batch(payload: bytes) -> bool:
    """A batch of KV events starts with its time and a list."""
    return _EVENT_BATCH.match(payload) is not None


def payload_frames(frames: Sequence[bytes]) -> Sequence[bytes]:
    """Return the payload and its tensors' frames."""
    return frames[envelope_of(frames).size :]


def payload_of(frames: Sequence[bytes]) -> bytes:
    return frames[envelope_of(frames).size] if frames else b""


def is_container(data: bytes, at: int = 0) -> bool:
    return at < len(data) and FIRST_BYTES[data[at]][0] in (Format.ARRAY, Format.MAP)


def is_class_name(text: str) -> bool:
    return len(text) <= _LONGEST_TAG and _CLASS_NAME.fullmatch(text) is not None


def peek_tag(payload: bytes) -> str | None:
    """Return the string that an array starts with."""
    first = read_first_item(payload)
    if first is None or first.format is not Format.STR or first.body + first.length > len(payload):
        return None
    text = payload[first.body : first.body + min(first.length, _LONGEST_TAG)]
    return text.decode(errors="backslashreplace")


def first_formats(payload: bytes, most: int) -> list[Format]:
    """Return the formats of an array's first items, as far as they can be read."""
    unpacker, formats = _unpacker(payload), []
    try:
        for _ in range(min(most, unpacker.read_array_header())):
            formats.append(FIRST_BYTES[payload[unpacker.tell()]][0])
            unpacker.skip()
    except (ValueError, IndexError, msgpack.UnpackException):
        pass
    return formats


def is_call(payload: bytes) -> bool:
    """A `ControlCall` starts with its id and its method."""
    first = read_first_item(payload, fewest_items=3)
    if first is None or first.format is not Format.INT:
        return False
    second = read_head(payload, first.body + first.length)
    return second is not None and second.format is Format.STR


def map_keys(payload: bytes) -> set[str]:
    """Return the string keys of a map, as far as it can be read."""
    keys: set[str] = set()
    if not payload or FIRST_BYTES[payload[0]][0] is not Format.MAP:
        return keys
    unpacker = _unpacker(payload)
    try:
        for _ in range(unpacker.read_map_header()):
            start = unpacker.tell()
            unpacker.skip()
            head = read_head(payload, start)
            if head is not None and head.format is Format.STR:
                keys.add(payload[head.body : unpacker.tell()].decode(errors="replace"))
            unpacker.skip()
    except (ValueError, msgpack.UnpackException):
        pass
    return keys


def is_one_value(data: bytes) -> bool:
    """Return whether `data` is exactly one whole msgpack value."""
    unpacker = _unpacker(data)
    try:
        unpacker.skip()
    except (ValueError, msgpack.UnpackException):
        return False
    return bool(unpacker.tell() == len(data))


def _unpacker(data: bytes) -> msgpack.Unpacker:
    unpacker = msgpack.Unpacker(max_buffer_size=max(len(data), 1))
    unpacker.feed(data)
    return unpacker
