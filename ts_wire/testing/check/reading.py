"""Between frames and messages, on either link."""

from collections.abc import Sequence

import msgpack

from ts_wire.codec.formats import TENSOR_EXT_CODE
from ts_wire.errors import DecodeError
from ts_wire.frames import Abort, decode_output, decode_request, encode_request
from ts_wire.messages.calls import ControlCall
from ts_wire.messages.control_families import ControlRequest
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.internal import AbortReq
from ts_wire.wire import Message

SchedulerInput = TokenizedGenerateReqInput | Abort | ControlRequest | ControlCall  # type: ignore[type-arg]
_LARGEST_CALL_ID = (1 << 63) - 1


def frames_of(request: SchedulerInput, is_gateway: bool) -> list[bytes]:
    """Encode a request. On the internal link an `Abort` has exactly one id."""
    if is_gateway:
        return list(map(bytes, encode_request(request)))
    message = AbortReq(rid=request.rids[0]) if isinstance(request, Abort) else request
    return list(map(bytes, message.encode_frames()))


def request_in(frames: Sequence[bytes], is_gateway: bool) -> SchedulerInput | None:
    """Return what the frames ask of a scheduler, or None if they are no such request."""
    try:
        request = decode_request(frames) if is_gateway else Message.decode_frames(frames)
    except DecodeError:
        return None
    if isinstance(request, AbortReq):
        return Abort([request.rid]) if isinstance(request.rid, str) else None
    return request if isinstance(request, SchedulerInput) else None


def output_in(frames: Sequence[bytes], is_gateway: bool) -> object:
    return decode_output(frames) if is_gateway else Message.decode_frames(frames)


def is_unmistakable(request: SchedulerInput, frames: Sequence[bytes]) -> bool:
    """Return whether every engine must read a request that ts_wire reads, and so owes an answer."""
    if isinstance(request, TokenizedGenerateReqInput) and not isinstance(request.rid, str):
        return False
    if isinstance(request, ControlCall) and not 0 <= request.call_id <= _LARGEST_CALL_ID:
        return False
    payload = frames[1] if len(frames[0]) == 1 else frames[0]
    try:
        # Engines differ on map keys that are not strings, and on ext types.
        msgpack.unpackb(payload, ext_hook=_only_tensors)
    except ValueError:
        return False
    return True


def _only_tensors(code: int, data: bytes) -> None:
    if code != TENSOR_EXT_CODE:
        raise ValueError(code)
