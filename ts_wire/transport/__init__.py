"""Both links over pyzmq: clients for frontends, and an endpoint for engines."""

from ts_wire.protocol.errors import (
    AddressError,
    BrokenReplyError,
    CallCancelledError,
    CallError,
    CallTimeoutError,
    ClosedError,
    EngineDeadError,
    FieldWarning,
    InvalidJobError,
    LayoutWarning,
    LostTokensError,
    MisuseError,
    QueueFullError,
    SurplusEngineError,
    UnexpectedMessageError,
    UnsupportedError,
)
from ts_wire.protocol.generation import Generation
from ts_wire.protocol.jobs import InferenceJob, InferenceJobBuilder, ReadyJobBuilder
from ts_wire.protocol.results import CallResult
from ts_wire.protocol.roster import EngineChange
from ts_wire.protocol.serving import FrontendLost, Operation
from ts_wire.transport.client import AsyncClient, Client
from ts_wire.transport.endpoint import EngineEndpoint
from ts_wire.transport.handles import ExecutionHandle, TokenStream
from ts_wire.transport.links import Addresses
from ts_wire.transport.server import EngineServer
from ts_wire.transport.sockets import gateway_handshake_address
from ts_wire.transport.swap_report import EngineStatus, SwapError

__all__ = [
    "AddressError",
    "Addresses",
    "AsyncClient",
    "BrokenReplyError",
    "CallCancelledError",
    "CallError",
    "CallResult",
    "CallTimeoutError",
    "Client",
    "ClosedError",
    "EngineChange",
    "EngineDeadError",
    "EngineEndpoint",
    "EngineServer",
    "EngineStatus",
    "ExecutionHandle",
    "FieldWarning",
    "FrontendLost",
    "Generation",
    "InferenceJob",
    "InferenceJobBuilder",
    "InvalidJobError",
    "LayoutWarning",
    "LostTokensError",
    "MisuseError",
    "Operation",
    "QueueFullError",
    "ReadyJobBuilder",
    "SurplusEngineError",
    "SwapError",
    "TokenStream",
    "UnexpectedMessageError",
    "UnsupportedError",
    "gateway_handshake_address",
]
