"""What a frontend reads from an engine's registration on the gateway link."""

from ts_wire.messages.calls import ControlReplySlim
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.text import quoted


def request_types(registration: EngineCoreReadyResponse) -> list[str] | None:
    """Return what a revision 1 engine takes, from either place where it may say so."""
    if registration.capabilities is not None:
        return registration.capabilities.request_types
    unknown = registration.unknown_fields
    declared = None if unknown is None else unknown.named.get("request_types")
    return declared if isinstance(declared, list) else None


def takes_control(registration: EngineCoreReadyResponse, *, by_name: bool) -> bool:
    declared = request_types(registration)
    if declared is not None:
        return "control" in declared
    # This is all that the gateway asks for before it sends calls.
    return by_name and ControlReplySlim.tag() in registration.positional_layouts


def foreign_engine(registration: EngineCoreReadyResponse) -> str | None:
    """Name a vLLM engine. It shakes hands as ours do, and then dies of their first request.

    vLLM gives a bare version number, and calls the size of a cache page `block_size`.
    """
    unknown = registration.unknown_fields
    is_vllm = (
        request_types(registration) is None
        and not registration.vllm_version.startswith("tokenspeed")
        and unknown is not None
        and "block_size" in unknown.named
    )
    return f"vLLM {quoted(registration.vllm_version)}" if is_vllm else None
