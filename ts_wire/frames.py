"""The multipart messages of the gateway link: type bytes, aborts and the exit sentinel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, final

from ts_wire.buffers import Buffer
from ts_wire.codec import backends, faults, payloads
from ts_wire.codec.annotations import UNORDERED, node_of
from ts_wire.codec.formats import FIRST_BYTES, Format, read_first_item
from ts_wire.codec.limits import DEFAULT_LIMITS, Limits
from ts_wire.codec.plan import Node
from ts_wire.errors import DecodeError, EncodeError
from ts_wire.messages.bases import GatewayOutput, TaggedControlRequest
from ts_wire.messages.calls import ControlCall, ControlReplySlim
from ts_wire.messages.control import AnyControlOutput, AnyControlRequest
from ts_wire.messages.control_families import ControlOutput, ControlRequest
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.multimodal import EncodeRequest
from ts_wire.messages.outputs import BatchTokenIDOutSlim
from ts_wire.text import counted, quoted

ADD, ABORT, CONTROL, ENCODE = b"\x00", b"\x01", b"\x02", b"\x03"
ENGINE_CORE_DEAD = b"ENGINE_CORE_DEAD"


@final
@dataclass(slots=True)
class Abort:
    """Cancels requests on the gateway link. They get no reply and no final output."""

    rids: list[str]


@final
@dataclass(slots=True)
class EngineDead:
    """An engine on the gateway link has exited. The wire does not say which."""


Request: TypeAlias = (
    TokenizedGenerateReqInput | Abort | AnyControlRequest | ControlCall | EncodeRequest
)
Output: TypeAlias = BatchTokenIDOutSlim | ControlReplySlim | AnyControlOutput | EngineDead

_rids = node_of(Annotated[list[str], UNORDERED])
ABORT_RIDS = Node(_rids.kind, "Abort.rids", _rids.items, unordered=True).accepting(Format.ARRAY)


def encode_request(
    request: Request | ControlRequest[Any], *, limits: Limits = DEFAULT_LIMITS
) -> list[bytes | memoryview]:
    """Return `[type byte, payload, tensor frames...]` for an engine's input socket.

    Raises:
        EncodeError: A field is invalid, or the gateway link has no such request.
    """
    if isinstance(request, TokenizedGenerateReqInput):
        type_byte = ADD
    elif isinstance(request, (ControlRequest, ControlCall)):
        type_byte = CONTROL
    elif isinstance(request, Abort):
        return [ABORT, backends.active.encode(ABORT_RIDS, request.rids, None, limits)]
    elif isinstance(request, EncodeRequest):
        type_byte = ENCODE
    else:
        takes = "TokenizedGenerateReqInput, Abort, a ControlRequest, ControlCall or EncodeRequest"
        raise _not_on_this_link(request, "request", takes)
    frames = request.encode_frames(limits=limits)
    frames.insert(0, type_byte)
    return frames


def decode_request(
    frames: Sequence[Buffer], *, limits: Limits = DEFAULT_LIMITS, token_arrays: bool = False
) -> Request:
    """Read `[type byte, payload, tensor frames...]`, as an engine receives it.

    With `token_arrays`, a prompt is an `array.array("i")`, unless an id needs more bits.

    Raises:
        DecodeError: The frames are not one request.
    """
    if type(frames) is not list or not frames:
        payloads.check_frames("request", frames)
        frames = list(frames)
    type_byte, rest = frames[0], frames[1:]
    if type(type_byte) is not bytes:
        type_byte = bytes(payloads.input_view("request", type_byte)[:64])
    if not rest:
        reason = f"expected a type byte and a payload, got {counted(len(frames), 'frame')}"
        raise faults.placed(DecodeError, ["request"], reason)
    request: Any
    if type_byte == ADD:
        request = TokenizedGenerateReqInput.decode_frames(
            rest, limits=limits, token_arrays=token_arrays
        )
    elif type_byte == CONTROL:
        cls = ControlCall if _is_call(rest[0]) else TaggedControlRequest
        request = cls.decode_frames(rest, limits=limits)
    elif type_byte == ABORT:
        request = Abort(payloads.decode_frames(backends.active, ABORT_RIDS, rest, limits))
    elif type_byte == ENCODE:
        request = EncodeRequest.decode_frames(rest, limits=limits)
    else:
        reason = f"expected a type byte from 00 to 03 as the first frame, got {quoted(type_byte)}"
        raise faults.placed(DecodeError, ["request"], reason)
    return request  # type: ignore[no-any-return]


def encode_output(
    output: Output | ControlOutput, *, limits: Limits = DEFAULT_LIMITS
) -> list[bytes | memoryview]:
    """Return the frames for an engine's output socket.

    Raises:
        EncodeError: A field is invalid, or the gateway link has no such output.
    """
    if isinstance(output, GatewayOutput):
        return output.encode_frames(limits=limits)
    if isinstance(output, EngineDead):
        return [ENGINE_CORE_DEAD]
    takes = "BatchTokenIDOutSlim, ControlReplySlim, a ControlOutput or EngineDead"
    raise _not_on_this_link(output, "output", takes)


def decode_output(frames: Sequence[Buffer], *, limits: Limits = DEFAULT_LIMITS) -> Output:
    """Read what an engine sent on its output socket.

    Raises:
        DecodeError: The frames are not one output.
    """
    try:
        return GatewayOutput.decode_frames(frames, limits=limits)  # type: ignore[return-value]
    except DecodeError as error:
        # The sentinel comes once and is no msgpack array, so the hot path need not look for it.
        if error.offset == 0 and len(frames) == 1 and memoryview(frames[0]) == ENGINE_CORE_DEAD:
            return EngineDead()
        raise


def _is_call(payload: Buffer) -> bool:
    """A call starts with its id, a control request with its tag."""
    data = payload if type(payload) is bytes else payloads.input_view("request", payload)
    if len(data) > 1 and 0x90 < data[0] < 0xA0:
        return FIRST_BYTES[data[1]][0] is Format.INT
    first = read_first_item(data)
    return first is not None and first.format is Format.INT


def _not_on_this_link(value: object, role: str, takes: str) -> EncodeError:
    reason = f"not one of the gateway link's {role}s: {takes}"
    return faults.placed(EncodeError, [type(value).__name__], reason)
