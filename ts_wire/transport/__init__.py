"""Both links over pyzmq: clients for frontends, and an endpoint for engines."""

from ts_wire.client.clients import AsyncClient, Client
from ts_wire.client.handles import ExecutionHandle
from ts_wire.client.session.jobs import InferenceJob, InferenceJobBuilder, ReadyJobBuilder
from ts_wire.client.session.results import CallResult
from ts_wire.client.session.roster import EngineChange
from ts_wire.client.streams import StepStream, TokenStream
from ts_wire.client.swap_report import EngineStatus, SwapError
from ts_wire.client.weight_group.group import AsyncWeightGroup, WeightGroup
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
from ts_wire.server.endpoint import EngineEndpoint
from ts_wire.server.engine_server import EngineServer
from ts_wire.server.generation import Generation
from ts_wire.server.responder import FrontendLost, Operation
from ts_wire.sockets.addresses import Addresses, gateway_handshake_address

__all__ = [
    "AddressError",
    "Addresses",
    "AsyncClient",
    "AsyncWeightGroup",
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
    "StepStream",
    "SurplusEngineError",
    "SwapError",
    "TokenStream",
    "UnexpectedMessageError",
    "UnsupportedError",
    "WeightGroup",
    "gateway_handshake_address",
]
