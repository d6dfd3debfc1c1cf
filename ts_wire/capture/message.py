"""One ZMQ message as it was captured, and the error of an input that cannot be read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, final

from ts_wire.errors import WireError

Socket: TypeAlias = Literal["handshake", "input", "output"]
Sender: TypeAlias = Literal["frontend", "engine"]


class CaptureError(WireError):
    """An input is in no form that ts_wire reads, or a message cannot be recorded."""


@final
@dataclass(slots=True)
class CapturedMessage:
    """One ZMQ message, not yet decoded. Whatever its source does not tell is None.

    Attributes:
        frames: As the engine sees them: with the type byte, without a routing identity.
        time: Unix time in seconds.
        socket: The frontend's socket. Only messages that have one form a conversation.
        engine: The index of the engine that sent it, or that it was addressed to.
        peer: The address of the engine's end of the connection.
        type_name: The struct to decode the payload as, where the source names one.
    """

    frames: Sequence[bytes]
    time: float | None = None
    socket: Socket | None = None
    sender: Sender | None = None
    engine: int | None = None
    peer: str | None = None
    type_name: str | None = None
