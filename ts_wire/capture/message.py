"""One ZMQ message as it was captured, and the error of an input that cannot be read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, final

from ts_wire.errors import WireError

if TYPE_CHECKING:
    from ts_wire.schema import Schema

Socket: TypeAlias = Literal["handshake", "input", "output", "events"]
Sender: TypeAlias = Literal["frontend", "engine"]

# The gateway names a worker's two sockets by adding these to one path.
GATEWAY_INPUT, GATEWAY_OUTPUT = "-in.sock", "-out.sock"


class CaptureError(WireError):
    """An input is in no form that ts_wire reads, or a message cannot be recorded."""


class ConnectionChange(NamedTuple):
    """What happened to one connection. The other attributes are as in `CapturedMessage`.

    Attributes:
        kind: `opened` if it was seen from its start, `joined` if it is older than the capture,
            `closed` if the engine's end hung up first, or `gap` where bytes were lost. A gap
            without an address may be anywhere.
        process: The PID of the frontend, where `ts-wire record` knew it. If that process has
            ended, a change is `closed` and names no socket.
    """

    kind: Literal["opened", "joined", "closed", "gap"]
    time: float | None = None
    socket: Socket | None = None
    address: str | None = None
    peer: str | None = None
    engine: int | None = None
    process: int | None = None


@final
@dataclass(slots=True)
class CapturedMessage:
    """One ZMQ message, not yet decoded. Whatever its source does not tell is None.

    Attributes:
        frames: As the engine sees them: with the type byte, without a routing identity.
        time: Unix time in seconds.
        socket: The frontend's socket, or `events` for an engine's publisher of KV events. Only
            messages that have one form a conversation.
        engine: The index of the engine that sent it, or that it was addressed to.
        peer: The address of the engine's end of the connection.
        type_name: The struct to decode the payload as, where the source names one.
        address: The frontend's end of the connection, or for events the publisher's.
        changes: What happened to the capture's connections since the message before.
        schema: That of the sender's installed source, where a recording has it.
    """

    frames: Sequence[bytes]
    time: float | None = None
    socket: Socket | None = None
    sender: Sender | None = None
    engine: int | None = None
    peer: str | None = None
    type_name: str | None = None
    address: str | None = field(default=None, repr=False, compare=False)
    changes: Sequence[ConnectionChange] = field(default=(), repr=False, compare=False)
    schema: "Schema | None" = field(default=None, repr=False, compare=False)
