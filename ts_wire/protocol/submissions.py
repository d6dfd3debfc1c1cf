"""Turns what a caller submits into something pending. It is encoded here, so it cannot change."""

import numbers
from collections.abc import Iterable
from typing import Any, TypeAlias

from ts_wire.messages.calls import ControlCall
from ts_wire.messages.control_families import ControlRequest, MemoryBound
from ts_wire.protocol.errors import MisuseError
from ts_wire.protocol.gateway import GatewaySession
from ts_wire.protocol.handshake import MOST_ENGINES
from ts_wire.protocol.internal import InternalSession
from ts_wire.protocol.jobs import InferenceJob, prepared
from ts_wire.protocol.methods import METHODS
from ts_wire.protocol.pending import NamedCall, Stream, TaggedCall
from ts_wire.text import quoted

AnySession: TypeAlias = InternalSession | GatewaySession

CALL_SECONDS = 60.0
MEMORY_BOUND_SECONDS = 1800.0
# Requests are held during a pause, which lasts as long as a weight load.
STREAM_SECONDS = MEMORY_BOUND_SECONDS
STARTUP_SECONDS = 600.0


def tagged_call(
    session: AnySession, request: ControlRequest[Any], timeout: float | None
) -> TaggedCall:
    default = MEMORY_BOUND_SECONDS if isinstance(request, MemoryBound) else CALL_SECONDS
    frames = session.frames_of(request)
    reply_type = request.reply_type()
    return TaggedCall(request.tag(), seconds(timeout, default), frames, reply_type=reply_type)


def named_call(
    session: AnySession,
    method: str,
    args: list[Any],
    timeout: float | None,
    engines: Iterable[int] | None,
) -> NamedCall:
    call: Any = ControlCall(call_id=0, method=method, args=args)
    frames = session.frames_of(call)
    is_slow = issubclass(METHODS.get(method, object), MemoryBound)
    wanted = None
    if engines is not None:
        given = list(engines) if isinstance(engines, Iterable) else []
        wanted = sorted({integer("an engine's index", each, 0, MOST_ENGINES - 1) for each in given})
        if not wanted:
            raise MisuseError("engines takes a list of at least one index, or None for all")
    limit = seconds(timeout, MEMORY_BOUND_SECONDS if is_slow else CALL_SECONDS)
    return NamedCall(f"call {quoted(method)}", limit, frames, wanted)


def stream(session: AnySession, job: InferenceJob, timeout: float | None) -> Stream:
    request = prepared(job.request)
    wanted = job.devices
    if wanted is None and request.data_parallel_rank is not None:
        wanted = (request.data_parallel_rank,)
    if wanted and isinstance(session, InternalSession):
        wanted = (session.place(wanted),)
        request.data_parallel_rank = wanted[0]
    return Stream(
        f"request {quoted(request.rid)}",
        seconds(timeout, STREAM_SECONDS),
        session.frames_of(request),
        wanted,
        rid=str(request.rid),
        prompt_tokens=len(request.input_ids or ()),
        has_stop_strings=bool(request.sampling_params.stop_strs),
    )


def seconds(given: object, default: float, name: str = "timeout") -> float:
    if given is None:
        return default
    if isinstance(given, (float, int, numbers.Real)) and not isinstance(given, bool):
        value = float(given)
        if value >= 0:
            return value
    raise MisuseError(f"{name} must be 0 or more seconds, not {quoted(given)}")


def integer(name: str, given: object, lowest: int, highest: int) -> int:
    if isinstance(given, (int, numbers.Integral)) and not isinstance(given, bool):
        value = int(given)
        if lowest <= value <= highest:
            return value
    reason = f"must be an integer from {lowest:,} to {highest:,}, not {quoted(given)}"
    raise MisuseError(f"{name} {reason}")
