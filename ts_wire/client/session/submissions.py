"""Turns what a caller submits into something pending. It is encoded here, so it cannot change.

All of this runs in the caller's thread, and changes nothing in the session.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from ts_wire.client.session.gateway import GatewaySession
from ts_wire.client.session.internal import InternalSession
from ts_wire.client.session.jobs import InferenceJob, checked_request
from ts_wire.client.session.pending import NamedCall, Pending, Stream, TaggedCall
from ts_wire.client.session.results import VERSION_METHOD
from ts_wire.client.session.roster import Lasting
from ts_wire.errors import EncodeError
from ts_wire.messages import control
from ts_wire.messages.calls import ControlCall
from ts_wire.messages.control_families import (
    LONG_TIMEOUT,
    SHORT_TIMEOUT,
    ControlRequest,
    MemoryBound,
)
from ts_wire.protocol import methods
from ts_wire.protocol.arguments import integer, seconds
from ts_wire.protocol.errors import InvalidJobError, MisuseError, UnsupportedError
from ts_wire.protocol.handshake import MOST_ENGINES
from ts_wire.rules.requests import (
    objection_of_sampler,
    objection_to_operation,
    objection_to_unpadded,
)
from ts_wire.text import quoted

AnySession: TypeAlias = InternalSession | GatewaySession

# Requests are held during a pause, which lasts as long as a weight load.
STREAM_SECONDS = LONG_TIMEOUT


# An engine answers these only once all members of its weight group take part.
_COLLECTIVE = (
    control.InitWeightsUpdateGroupReqInput,
    control.UpdateWeightsFromDistributedReqInput,
    control.DestroyWeightsUpdateGroupReqInput,
)


def typed_call(
    session: AnySession,
    request: ControlRequest[Any],
    timeout: float | None,
    engines: Iterable[Any] | None = None,
) -> Pending:
    """Send a request tagged, unless waiting for its turn among those of its type could deadlock."""
    if engines is None or type(session) is InternalSession or type(request) not in _COLLECTIVE:
        return tagged_call(session, request, timeout, engines)
    method, body = methods.method_of(request).name, methods.body_of(request)
    call = raw_call(session, method, [body], timeout, engines)
    call.name, call.reply_type = request.tag(), request.reply_type()
    return call


def tagged_call(
    session: AnySession,
    request: ControlRequest[Any],
    timeout: float | None,
    engines: Iterable[Any] | None = None,
) -> TaggedCall:
    if engines is not None and type(session) is InternalSession:
        raise UnsupportedError(f"{request.tag()}: on the internal link every rank gets every call")
    frames, wanted = session.frames_of(request), _indexes(engines)
    limit = seconds(timeout, request.default_timeout())
    lasting = vetted(request)
    return TaggedCall(
        request.tag(), limit, frames, wanted, lasting, reply_type=request.reply_type()
    )


def raw_call(
    session: AnySession,
    method: str,
    args: list[Any],
    timeout: float | None,
    engines: Iterable[Any] | None = None,
) -> NamedCall:
    """Send this method and these arguments as they are."""
    name = f"call {quoted(method)}"
    if type(session) is InternalSession:
        raise UnsupportedError(
            f"{name}: the internal link has no calls by name; submit a ControlRequest"
        )
    call = ControlCall(call_id=0, method=method, args=args)
    frames, wanted = session.frames_of(call), _indexes(engines)
    try:
        request = methods.request_of(ControlCall.decode_frames(frames[1:]))
    except (UnsupportedError, EncodeError):
        # The engine says no to this itself, unless it is newer than we are.
        is_slow = issubclass(methods.METHODS.get(method, object), MemoryBound)
        limit = seconds(timeout, LONG_TIMEOUT if is_slow else SHORT_TIMEOUT)
        return NamedCall(name, limit, frames, wanted)
    limit = seconds(timeout, request.default_timeout())
    return NamedCall(name, limit, frames, wanted, vetted(request))


def named_call(
    session: AnySession,
    method: str,
    args: list[Any],
    timeout: float | None,
    engines: Iterable[Any] | None = None,
) -> Pending:
    """Send the operation with this name or tag, in the form in which engines serve it."""
    if method == VERSION_METHOD:
        query = tagged_call(session, control.GetInternalStateReq(), timeout, engines)
        query.name, query.wants_version = f"call {quoted(method)}", True
        query.says_who = type(session) is GatewaySession
        return query
    if type(session) is InternalSession or not _is_unserved(method):
        return raw_call(session, method, args, timeout, engines)
    request = methods.request_of(ControlCall(call_id=0, method=method, args=args))
    served = methods.method_of(request)
    if served.is_served:
        body = methods.body_of(request)
        return raw_call(session, served.name, [body] if body else [], timeout, engines)
    call = tagged_call(session, request, timeout, engines)
    call.name, call.says_who = f"call {quoted(method)}", True
    return call


def stream(
    session: AnySession,
    job: InferenceJob,
    timeout: float | None,
    engines: Iterable[Any] | None = None,
    place: Callable[[InternalSession, Sequence[int]], int] = InternalSession.place,
) -> Stream:
    """`place` picks a rank on the internal link. It reads how busy each one is."""
    request = checked_request(job)
    if (objection := objection_to_unpadded(request)) is not None:
        raise InvalidJobError(objection)
    wanted = job.devices if engines is None else _indexes(engines)
    if wanted is None and request.data_parallel_rank is not None:
        wanted = (request.data_parallel_rank,)
    if type(session) is InternalSession:
        # On this link nobody else verifies a job.
        if (objection := objection_of_sampler(request.sampling_params)) is not None:
            raise InvalidJobError(objection)
        wanted = wanted and (place(session, wanted),)
        if wanted and request.data_parallel_rank != wanted[0]:
            request = replace(request, data_parallel_rank=wanted[0])
    rid, params = str(request.rid), request.sampling_params
    limit, frames = seconds(timeout, STREAM_SECONDS), session.frames_of(request)
    # With keywords it would take twice as long to make.
    made = Stream(f"request {quoted(rid)}", limit, frames, wanted)
    made.rid, made.prompt_tokens = rid, len(request.input_ids or ())
    made.has_stop_strings = bool(params.stop_strs)
    made.holds_tokens_back = not request.stream or (params.stream_interval or 1) > 1
    return made


def _indexes(engines: Iterable[Any] | None) -> Sequence[int] | None:
    if engines is None:
        return None
    given = list(engines) if isinstance(engines, Iterable) else []
    wanted = sorted({integer("an engine's index", each, 0, MOST_ENGINES - 1) for each in given})
    if not wanted:
        raise MisuseError("engines takes a list of at least one index, or None for all")
    return wanted


def _is_unserved(method: str) -> bool:
    try:
        return isinstance(method, str) and not methods.method_named(method).is_served
    except UnsupportedError:
        return False


def vetted(request: ControlRequest[Any]) -> object:
    """Refuse a request that would hang someone. Return a copy if a later engine would miss it."""
    if not isinstance(request, Lasting):
        return None
    if isinstance(request, control.UpdateWeightsFromTensorReqInput):
        request = replace(request, serialized_named_tensors=[])
    copy = request.decode(request.encode())
    if (objection := objection_to_operation(copy)) is not None:
        raise InvalidJobError(f"{request.tag()}: {objection}")
    if isinstance(copy, control.InitWeightsUpdateGroupReqInput) and not (
        0 <= copy.rank_offset < copy.world_size
    ):
        reason = f"rank_offset {copy.rank_offset} is no rank of a world_size of {copy.world_size}"
        raise InvalidJobError(f"{request.tag()}: {reason}")
    return copy
