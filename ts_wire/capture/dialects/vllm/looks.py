"""Tells vLLM's messages apart by their first bytes, since none has a tag."""

import re
from collections.abc import Sequence

import msgpack

from ts_wire.capture.dialects import shapes
from ts_wire.capture.dialects.shapes import ARRAY, STR, UINT
from ts_wire.codec.formats import Format

_MAP = rb"(?:[\x80-\x8f]|\xde..)"
# A request's id, then its prompt: a tensor, or nil beside embeddings.
_REQUEST = rb"(?:\xdc\0.|[\x99-\x9f])%b[ -~]{1,255}(?:\x93[\xa3\xa5][<i]|\xc0\xc0%b)" % (STR, _MAP)
_CALL = rb"\x94%b%b%b[a-z_]{3}" % (UINT, UINT, STR)
# The engine's index, then rows that start with an id, or none and then statistics or a time.
_OUTPUTS = rb"[\x95-\x9f]%b(?:%b%b%b[ -~]|\x90(?:\xc0\xcb|%b\xb0num_running))" % (
    *(UINT, ARRAY, ARRAY, STR, _MAP),
)
_EVENTS = rb"[\x92\x93]\xcb.{8}%b%b\xa4type" % (ARRAY, _MAP)
STARTS = b"|".join([_REQUEST, _CALL, _OUTPUTS, _EVENTS])

_IS_CALL, IS_OUTPUTS, _IS_EVENTS = (
    re.compile(each, re.DOTALL).match for each in (_CALL, _OUTPUTS, _EVENTS)
)
_IS_WAVE = re.compile(rb"\x92%b(?:%b|\xc0)" % (UINT, UINT), re.DOTALL).fullmatch
# Two counts for each engine, and perhaps a fraction; then the wave, and whether it runs.
_IS_REPORT = re.compile(
    rb"\x93(?:\xc0|%b(?:\x92%b{2}|\x93%b{2}(?:\xcb.{8}|\0))+)%b[\xc2\xc3]" % (ARRAY, *[UINT] * 3),
    re.DOTALL,
).fullmatch
# A registration had only some of these keys until it gained `block_size`.
_EARLY_KEYS = {"max_model_len", "num_gpu_blocks", "dp_stats_address", "dtype", "vllm_version"}


def name_of(frames: Sequence[bytes]) -> str | None:
    type_byte, payload = shapes.type_byte_of(frames), shapes.payload_of(frames)
    if type_byte is None:
        if IS_OUTPUTS(payload):
            return "EngineCoreOutputs"
        if _IS_EVENTS(payload) or _has_tagged_events(payload):
            return "KVEventBatch"
        if _IS_REPORT(payload):
            return "CoordinatorReport"
        if _is_registration(payload):
            return "EngineCoreReadyResponse"
    if type_byte in (None, b"\x03") and _IS_CALL(payload):
        return "UtilityCall"
    if type_byte == b"\x02" and _IS_WAVE(payload):
        return "StartDPWave"
    return "EngineCoreRequest" if type_byte in (None, b"\x00") and _is_request(payload) else None


def _is_request(payload: bytes) -> bool:
    """Its id stands where a tag would, so go by what follows: prompt, parameters, arrival time."""
    formats = shapes.first_formats(payload, 9)
    return (
        formats[:1] == [Format.STR]
        and Format.FLOAT in formats[5:]
        and formats[1] in (Format.ARRAY, Format.NIL)
        and (Format.MAP in formats[3:6:2] or formats[3:5] == [Format.NIL, Format.ARRAY])
        and not shapes.is_class_name(shapes.peek_tag(payload) or "")
    )


def _is_registration(payload: bytes) -> bool:
    keys = shapes.map_keys(payload) if b"max_model_len" in payload else set()
    return "block_size" in keys or ("dp_stats_address" in keys and keys <= _EARLY_KEYS)


def _has_tagged_events(payload: bytes) -> bool:
    """Older releases send events as tagged arrays, with hashes as bytes or with a `medium`."""
    if not shapes.is_event_batch(payload):
        return False
    try:
        events = msgpack.unpackb(payload, strict_map_key=False)[1]
    except (ValueError, TypeError, msgpack.UnpackException):
        return False
    for event in events:
        match event:
            case ["BlockStored" | "BlockRemoved", [bytes(), *_], *_]:
                return True
            case ["BlockStored", _, _, _, _, int() | None, str() | None, *_]:
                return True
            case ["BlockRemoved", _, str(), *_]:
                return True
    return False
