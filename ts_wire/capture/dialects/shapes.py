"""Looks at a payload's outline without decoding it, however broken the rest may be."""

import re
from collections.abc import Sequence

import msgpack

from ts_wire.codec.formats import FIRST_BYTES, Format, read_first_item, read_head

# Patterns for the first bytes of a value. Compile them with re.DOTALL.
ARRAY = rb"(?:[\x91-\x9f]|\xdc..|\xdd\0...)"
STR = rb"(?:[\xa1-\xbf]|\xd9.)"
UINT = rb"(?:[\x00-\x7f]|\xcc.|\xcd..|\xce.{4}|\xcf.{8})"

_CLASS_NAME = re.compile(r"[A-Z]+[a-z]+[0-9]*[A-Z][A-Za-z0-9]*")
_LONGEST_TAG = 200
_EVENT_BATCH = re.compile(rb"[\x92-\x9f]\xcb.{8}(?:\x90|%b)" % ARRAY, re.DOTALL)
_SEQUENCE_BYTES = 8


def has_topic(frames: Sequence[bytes]) -> bool:
    """Return whether the frames are `[topic, sequence number, batch]`, as KV events are."""
    return len(frames) == 3 and len(frames[1]) == _SEQUENCE_BYTES and is_event_batch(frames[2])


def sequence_of(frames: Sequence[bytes]) -> int | None:
    return int.from_bytes(frames[1], "big") if has_topic(frames) else None


def is_event_batch(payload: bytes) -> bool:
    """A batch of KV events starts with its time and a list."""
    return _EVENT_BATCH.match(payload) is not None


def type_byte_of(frames: Sequence[bytes]) -> bytes | None:
    """No payload is one byte long and has frames."""
    is_typed = len(frames) > 1 and len(frames[0]) == 1 and not has_topic(frames)
    return frames[0] if is_typed else None


def payload_frames(frames: Sequence[bytes]) -> Sequence[bytes]:
    """Return the frames without a type byte, or without a topic and a sequence number."""
    if has_topic(frames):
        return frames[2:]
    return frames if type_byte_of(frames) is None else frames[1:]


def payload_of(frames: Sequence[bytes]) -> bytes:
    return payload_frames(frames)[0] if frames else b""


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
    unpacker = _unpacker(payload)
    keys = set()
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
