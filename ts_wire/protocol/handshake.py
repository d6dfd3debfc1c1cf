"""Both sides of the gateway link's handshake."""

from collections.abc import Sequence
from dataclasses import replace

from ts_wire.codec.annotations import struct_of
from ts_wire.messages.calls import GATEWAY_REPLY_LAYOUT, ControlReplySlim
from ts_wire.messages.handshake import (
    EngineCoreReadyResponse,
    HandshakeAddresses,
    HandshakeInitMessage,
    ReadyMessage,
    WireCapabilities,
)
from ts_wire.messages.outputs import BatchTokenIDOutSlim
from ts_wire.protocol.errors import MisuseError, UnexpectedMessageError
from ts_wire.text import quoted
from ts_wire.wire import Wire

MOST_ENGINES = 1 << 16
_GATEWAY_DTYPES = ("bfloat16", "float16", "float32")
_FINISH_DETAIL_KEYS = ("type", "matched", "length", "message", "err_type", "status_code")


def identity_of(index: int) -> bytes:
    return index.to_bytes(2, "little")


def index_of(identity: bytes) -> int:
    if len(identity) != 2:
        raise UnexpectedMessageError(
            f"a peer has the identity {quoted(identity)}; an engine's is its index, as two bytes"
        )
    return int.from_bytes(identity, "little")


def step(status: str) -> bytes:
    """Return an engine's `HELLO` or `READY`."""
    return ReadyMessage(status=status, local=True, headless=True).encode()


def is_hello(frames: Sequence[bytes]) -> bool:
    """Tell `HELLO` from `READY`. Anything else raises a `WireError`."""
    status = ReadyMessage.decode_frames(frames).status
    if status not in ("HELLO", "READY"):
        raise UnexpectedMessageError(f"expected HELLO or READY, got the status {quoted(status)}")
    return status == "HELLO"


def invitation(input: str, output: str) -> bytes:
    addresses = HandshakeAddresses(inputs=[input], outputs=[output])
    return HandshakeInitMessage(addresses=addresses).encode()


def invited_to(frames: Sequence[bytes]) -> tuple[str, str]:
    """Return the input and output address in a frontend's answer to `HELLO`."""
    addresses = HandshakeInitMessage.decode_frames(frames[-1:]).addresses
    if not addresses.inputs or not addresses.outputs:
        raise UnexpectedMessageError("the frontend's answer to HELLO lacks an input or an output")
    return addresses.inputs[0], addresses.outputs[0]


def declared(given: EngineCoreReadyResponse) -> EngineCoreReadyResponse:
    """Add this library's capabilities and layouts to a registration, where it has none."""
    registration = EngineCoreReadyResponse.decode(given.encode())
    # The gateway refuses these, and tells the engine nothing.
    if registration.dtype not in _GATEWAY_DTYPES:
        choices = ", ".join(_GATEWAY_DTYPES)
        raise MisuseError(f"the gateway takes the dtypes {choices}, not {quoted(given.dtype)}")
    capabilities = registration.capabilities or WireCapabilities(
        wire_revision=1,
        request_types=["add", "abort", "control"],
        output_columns=_field_names(BatchTokenIDOutSlim),
        finish_detail_keys=list(_FINISH_DETAIL_KEYS),
    )
    layouts = registration.positional_layouts
    if "control" in capabilities.request_types:
        layouts = {ControlReplySlim.tag(): list(GATEWAY_REPLY_LAYOUT)} | layouts
    return replace(
        registration,
        kv_events_config=registration.kv_events_config or None,
        capabilities=capabilities,
        positional_layouts=layouts,
    )


def _field_names(cls: type[Wire]) -> list[str]:
    return [field.name for field in struct_of(cls.__wire__).fields]
