"""Who sends a message, and what answers it. Engines say so only in their classes' names."""

from ts_wire.schema.model import Direction

# The pairs that are not `XReqInput` or `XReq`, with `XReqOutput` of the control families.
REPLIES = {
    "ControlCall": "ControlReplySlim",
    "GetWeightsByNameReqInput": "GetWeightsByNameReqOutput",
    "OpenSessionReqInput": "OpenSessionReqOutput",
    "RpcReqInput": "RpcReqOutput",
}
_ENDINGS: dict[Direction, tuple[str, ...]] = {
    "to_engine": ("ReqInput", "Req", "ControlCall", "EncodeRequest", "HandshakeInitMessage"),
    "from_engine": (
        *("Output", "Out", "OutSlim", "ControlReplySlim", "LoadSnapshot"),
        *("ReadyMessage", "EngineCoreReadyResponse"),
    ),
}


def direction_of(name: str) -> Direction | None:
    return next((way for way, endings in _ENDINGS.items() if name.endswith(endings)), None)


def reply_name(request: str) -> str | None:
    """Return what the reply to `request` would be called."""
    if request.endswith(("ReqInput", "Req")):
        return request.removesuffix("Input") + "Output"
    return REPLIES.get(request)
