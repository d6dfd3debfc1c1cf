"""Tells from a message's first bytes whether it is a known engine's, and which way it travels."""

import re
from collections.abc import Sequence

from ts_wire.capture.dialects import shapes
from ts_wire.capture.dialects.dialect import (
    FROM_ENGINE,
    HANDSHAKE,
    HANDSHAKE_ROLES,
    PUBLISHED,
    TO_ENGINE,
    Dialect,
    Origin,
    SocketRole,
    handshake_name,
)
from ts_wire.capture.dialects.shapes import is_container, is_one_value
from ts_wire.capture.dialects.signals import ReplayEnd, replay_signal
from ts_wire.capture.dialects.tokenspeed.dialect import TokenSpeed
from ts_wire.capture.dialects.vllm.dialect import Vllm
from ts_wire.codec.formats import is_pickle
from ts_wire.frames import ABORT, ENGINE_CORE_DEAD

# In the order in which they are asked. The last also takes each message that nobody claims.
DIALECTS: tuple[type[Dialect], ...] = (Vllm, TokenSpeed)
TYPE_BYTES = frozenset(byte for dialect in DIALECTS for byte in dialect.TYPE_BYTES)

# Patterns for the first bytes of each kind of payload. Compile them with re.DOTALL.
RIDS = shapes.ARRAY + shapes.STR + rb"[ -~]"
PAYLOAD = b"(?:%b)" % b"|".join([*(each.STARTS for each in DIALECTS), HANDSHAKE, ENGINE_CORE_DEAD])
SURE_START = b"|".join([*(each.SURE_STARTS for each in DIALECTS), HANDSHAKE, ENGINE_CORE_DEAD])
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


def role_of(frames: Sequence[bytes], socket_type: str = "") -> SocketRole | None:
    """Return the socket and sender of a message, or None if it does not show them."""
    if shapes.sequence_of(frames) is not None or isinstance(replay_signal(frames), ReplayEnd):
        return PUBLISHED
    payload = shapes.payload_of(frames)
    if shapes.type_byte_of(frames) == ABORT:
        return TO_ENGINE if starts_like_message(ABORT + payload[:64]) else None
    if payload == ENGINE_CORE_DEAD:
        return FROM_ENGINE
    name = handshake_name(payload)
    if name == "ReadyMessage" and b"HELLO" not in payload and b"READY" not in payload:
        return None
    roles = (dialect.role_of(frames, socket_type) for dialect in DIALECTS)
    return HANDSHAKE_ROLES.get(name or "") or next(filter(None, roles), None)


def origin_of(output: Sequence[bytes]) -> Origin:
    origins = (dialect.origin_of(output) for dialect in DIALECTS)
    return next((origin for origin in origins if origin is not None), None)


def is_relayed(frames: Sequence[bytes]) -> bool:
    return any(dialect.is_relayed(frames) for dialect in DIALECTS)


def is_broken(payload: bytes) -> bool:
    return any(dialect.is_broken(payload) for dialect in DIALECTS)
