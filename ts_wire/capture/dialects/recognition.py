"""Tells from a message's first bytes whether it is a known engine's, and which way it travels."""

import re
from collections.abc import Sequence

from ts_wire.capture.dialects import shapes
from ts_wire.capture.dialects.dialect import (
    FROM_ENGINE,
    HANDSHAKE,
    HANDSHAKE_ROLES,
    TO_ENGINE,
    Dialect,
    Role,
    handshake_name,
)
from ts_wire.capture.dialects.shapes import is_call, is_container, is_one_value
from ts_wire.capture.dialects.tokenspeed import TAGGED, TokenSpeed
from ts_wire.capture.dialects.vllm import Vllm
from ts_wire.codec.formats import is_pickle
from ts_wire.frames import ABORT, ENGINE_CORE_DEAD

__all__ = ["HANDSHAKE", "TAGGED", "is_call", "is_container", "is_one_value"]

# TokenSpeed is the last to be asked, since another engine's first string may look like a tag.
DIALECTS: tuple[type[Dialect], ...] = (Vllm, TokenSpeed)
TYPE_BYTES = frozenset(byte for dialect in DIALECTS for byte in dialect.TYPE_BYTES)

# Patterns for the first bytes of each kind of payload. Compile them with re.DOTALL.
RIDS = shapes.ARRAY + shapes.STR + rb"[ -~]"
PAYLOAD = b"(?:%b)" % b"|".join([*(each.STARTS for each in DIALECTS), HANDSHAKE, ENGINE_CORE_DEAD])
ZMTP_FRAME = rb"(?:[\x00\x01].|[\x02\x03]\x00{4}....)"
PICKLE = rb"\x80[\x04\x05]\x95"
_MESSAGE = re.compile(rb"[\x00-\x03]?%b|\x01%b|%b" % (PAYLOAD, RIDS, PICKLE), re.DOTALL)


def starts_like_message(data: bytes) -> bool:
    return _MESSAGE.match(data) is not None


def may_be_message(data: bytes) -> bool:
    """Also true of a pickle, and of any whole array or map with something in it."""
    if starts_like_message(data) or is_pickle(data):
        return True
    return len(data) > 2 and is_container(data) and is_one_value(data)


def role_of(frames: Sequence[bytes]) -> Role | None:
    """Return the socket and sender of a message, or None if it does not show them."""
    if shapes.has_topic(frames):
        return "events", "engine"
    payload = shapes.payload_of(frames)
    if shapes.type_byte_of(frames) == ABORT:
        return TO_ENGINE if starts_like_message(ABORT + payload[:64]) else None
    if payload == ENGINE_CORE_DEAD:
        return FROM_ENGINE
    name = handshake_name(payload)
    if name == "ReadyMessage" and b"HELLO" not in payload and b"READY" not in payload:
        return None
    roles = (dialect.role_of(frames) for dialect in DIALECTS)
    return HANDSHAKE_ROLES.get(name or "") or next(filter(None, roles), None)
