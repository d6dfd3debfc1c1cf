"""What a message says, in a few words."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ts_wire.capture.dialects import fields, shapes
from ts_wire.capture.dialects.fields import list_in
from ts_wire.capture.dialects.signals import Signal
from ts_wire.errors import DecodeError, UnknownTagError
from ts_wire.frames import Abort
from ts_wire.observer import meanings
from ts_wire.text import counted
from ts_wire.wording import RID_WIDTH, printable, size_text, value_text

_WIDTH = 44
_REASONS_NAMED = 3
_HEADLINE_FIELDS = {
    "ReadyMessage": ("status",),
    "InitWeightsUpdateGroupReqInput": ("master_port", "world_size"),
    "EngineCoreReadyResponse": ("vllm_version", "dtype"),
}


def summary(value: Any, meaning: meanings.Meaning | None, frames: Sequence[bytes]) -> str:
    match meaning:
        case meanings.Jobs([request]):
            return _request(request)
        case meanings.Jobs(requests):
            return counted(len(requests), "request")
        case meanings.Rows(batch):
            return _batch(batch)
        case meanings.CallAnswered():
            return _reply(value, meaning)
        case meanings.Invitation(inputs):
            return value_text(inputs, _WIDTH)
        case meanings.LoadReport(rank, running, waiting):
            whose = "" if rank is None else f"rank {rank}: "
            return f"{whose}{counted(running, 'request')} running, {waiting:,} waiting"
        case meanings.CacheEvents(names):
            return _cache_events(names, shapes.sequence_of(frames))
    if isinstance(value, Signal):
        return value.SAYS
    if isinstance(value, Abort):
        return value_text(value.rids, _WIDTH)
    return _set_fields(value)


def failure(error: DecodeError, frames: Sequence[bytes]) -> str:
    if isinstance(error, UnknownTagError):
        return f"unknown tag, {size_text(sum(map(len, frames)))}"
    return f"BROKEN: {printable(str(error))}"


def _reply(value: Any, reply: meanings.CallAnswered) -> str:
    if reply.success and not hasattr(value, "success"):
        return _set_fields(value) or "ok"
    call_id = f"id={value_text(reply.key)} " if reply.has_id else ""
    said = f" {value_text(reply.message, _WIDTH)}" if reply.message else ""
    return f"{call_id}{'ok' if reply.success else 'REFUSED'}{said}"


def _request(request: Any) -> str:
    parts = [value_text(request.rid, RID_WIDTH)]
    if request.input_ids is not None:
        parts.append(counted(len(request.input_ids), "token"))
    if request.sampling_params.max_new_tokens is not None:
        parts.append(f"up to {request.sampling_params.max_new_tokens} more")
    if items := list_in(request.multimodal_inputs, "mm_items"):
        parts.append(counted(len(items), "media item"))
    return ", ".join(parts)


def _batch(batch: Any) -> str:
    rids = list_in(batch, "rids")
    tokens = sum(len(ids) for ids in list_in(batch, "output_ids") if isinstance(ids, list))
    about = value_text(rids[0], RID_WIDTH) if len(rids) == 1 else counted(len(rids), "request")
    reasons = [meanings.reason_name(each) for each in list_in(batch, "finished_reasons") if each]
    text = f"{about}, +{counted(tokens, 'token')}"
    if reasons:
        distinct = [value_text(each, RID_WIDTH) for each in dict.fromkeys(reasons)]
        count = "" if len(rids) == 1 else f"{len(reasons):,} "
        text += f", {count}finished: {', '.join(distinct[:_REASONS_NAMED])}"
    return text


def _cache_events(names: list[str], sequence: int | None) -> str:
    commonest = Counter(names).most_common(_REASONS_NAMED)
    kinds = [f"{count:,} {value_text(name)[1:-1]}" for name, count in commonest]
    number = "" if sequence is None else f"sequence {sequence}: "
    return number + (", ".join(kinds) or "no events")


def _set_fields(value: object) -> str:
    parts, room, only = [], _WIDTH, None
    for name, headline in _HEADLINE_FIELDS.items():
        if type(value).__name__ in (name, f"Wire{name}"):
            only = headline
    for field in fields.fields_of(type(value)):
        given = getattr(value, field.attribute)
        if given is None or (only is not None and field.name not in only):
            continue
        if room <= 0:
            parts.append("...")
            break
        parts.append(f"{field.name}={value_text(given, room)}")
        room -= len(parts[-1])
    return " ".join(parts)
