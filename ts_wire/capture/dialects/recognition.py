"""Tells from a payload's first bytes what it is, and which way it travels."""

import re

import msgpack

from ts_wire.capture.message import Sender, Socket
from ts_wire.codec.formats import FIRST_BYTES, Format, is_pickle, read_first_item, read_head
from ts_wire.frames import ABORT, ADD, CONTROL, ENCODE, ENGINE_CORE_DEAD

TYPE_BYTES = frozenset({ADD, ABORT, CONTROL, ENCODE})

# Patterns for the first bytes of each kind of payload. Compile them with re.DOTALL.
_ARRAY = rb"(?:[\x91-\x9f]|\xdc..|\xdd\0...)"
_STR = rb"(?:[\xa1-\xbf]|\xd9.)"
_UINT = rb"(?:[\x00-\x7f]|\xcc.|\xcd..|\xce.{4}|\xcf.{8})"
TAGGED = _ARRAY + _STR + rb"[A-Z][A-Za-z0-9]{4}"
CALL = rb"\x93" + _UINT + _STR + rb"[a-z_]{3}"
RIDS = _ARRAY + _STR + rb"[ -~]"
HANDSHAKE = rb"(?:[\x81-\x8f]|\xde\0.)(?:\xa6status|\xa9addresses|\xadmax_model_len)"
PAYLOAD = b"(?:%b)" % b"|".join([TAGGED, CALL, HANDSHAKE, ENGINE_CORE_DEAD])
ZMTP_FRAME = rb"(?:[\x00\x01].|[\x02\x03]\x00{4}....)"
PICKLE = rb"\x80[\x04\x05]\x95"
_MESSAGE = re.compile(rb"[\x00-\x03]?%b|\x01%b|%b" % (PAYLOAD, RIDS, PICKLE), re.DOTALL)

_CLASS_NAME = re.compile(r"[A-Z]+[a-z]+[0-9]*[A-Z][A-Za-z0-9]*")
_OUTPUT_NAME = re.compile(r"[A-Z]\w*(?:Output|Out|OutSlim|ReplySlim)|LoadSnapshot")
_INPUT_NAME = re.compile(r"[A-Z]\w*(?:Req|Input|Request)")
_LONGEST_TAG = 200
_ROLES: dict[str, tuple[Socket, Sender]] = {
    "ReadyMessage": ("handshake", "engine"),
    "HandshakeInitMessage": ("handshake", "frontend"),
    "EngineCoreReadyResponse": ("input", "engine"),
}
_TELLING_KEYS = {
    "HandshakeInitMessage": {"addresses"},
    "ReadyMessage": {"status", "headless", "parallel_config_hash"},
    "EngineCoreReadyResponse": {"max_model_len", "num_gpu_blocks", "vllm_version", "instance_id"},
}


def starts_like_message(data: bytes) -> bool:
    return _MESSAGE.match(data) is not None


def may_be_message(data: bytes) -> bool:
    """Also true of a pickle, and of any whole array or map with something in it."""
    if starts_like_message(data) or is_pickle(data):
        return True
    return len(data) > 2 and is_container(data) and is_one_value(data)


def is_container(data: bytes, at: int = 0) -> bool:
    return at < len(data) and FIRST_BYTES[data[at]][0] in (Format.ARRAY, Format.MAP)


def is_class_name(text: str) -> bool:
    return len(text) <= _LONGEST_TAG and _CLASS_NAME.fullmatch(text) is not None


def peek_tag(payload: bytes) -> str | None:
    """Return the string that an array starts with, however broken the rest is."""
    first = read_first_item(payload)
    if first is None or first.format is not Format.STR or first.body + first.length > len(payload):
        return None
    text = payload[first.body : first.body + min(first.length, _LONGEST_TAG)]
    return text.decode(errors="backslashreplace")


def is_call(payload: bytes) -> bool:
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


def handshake_name(payload: bytes) -> str | None:
    keys = map_keys(payload)
    return next((name for name, telling in _TELLING_KEYS.items() if keys & telling), None)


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


def role_of(frames: list[bytes]) -> tuple[Socket, Sender] | None:
    """Return the socket and sender of a message, or None if it may be another protocol's."""
    payload = frames[0]
    if payload in TYPE_BYTES and len(frames) > 1:
        return ("input", "frontend") if starts_like_message(payload + frames[1][:64]) else None
    if payload == ENGINE_CORE_DEAD:
        return "output", "engine"
    if is_pickle(payload):
        # The module and the class are named in the clear, near the start.
        if b"io_struct" not in payload[:256] and b"tokenspeed" not in payload[:256]:
            return None
        return ("output", "engine") if b"Out" in payload[:256] else ("input", "frontend")
    tag = peek_tag(payload)
    if tag is None:
        name = handshake_name(payload)
        if name == "ReadyMessage" and b"HELLO" not in payload and b"READY" not in payload:
            return None
        return _ROLES.get(name or "")
    if _OUTPUT_NAME.fullmatch(tag):
        return "output", "engine"
    return ("input", "frontend") if _INPUT_NAME.fullmatch(tag) else None
