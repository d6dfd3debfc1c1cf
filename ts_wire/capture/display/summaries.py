"""What a message says, in a few words."""

from collections.abc import Sequence
from typing import Any

from ts_wire.capture.dialects import fields
from ts_wire.capture.dialects.fields import list_in
from ts_wire.capture.display.wording import printable, size_text, value_text
from ts_wire.errors import DecodeError, UnknownTagError
from ts_wire.text import counted

_WIDTH = 44
_RID_WIDTH = 28
_ROWS_NAMED = 3
_HEADLINE_FIELDS = {
    "ReadyMessage": ("status",),
    "InitWeightsUpdateGroupReqInput": ("master_port", "world_size"),
    "EngineCoreReadyResponse": ("vllm_version", "dtype"),
}


def summary(tag: str, value: Any) -> str:
    if tag == "ControlCall":
        return _call(value)
    if weights := weights_text(tag, value):
        version = getattr(value, "weight_version", None)
        return weights + ("" if version is None else f", version {value_text(version, _RID_WIDTH)}")
    if fields.is_reply(tag):
        return _reply(value)
    if hasattr(value, "finished_reasons"):
        return _batch(value)
    if hasattr(value, "sampling_params"):
        return _request(value)
    if tag == "Abort":
        return value_text(list_in(value, "rids"), _WIDTH)
    if tag == "HandshakeInitMessage":
        return value_text(list_in(getattr(value, "addresses", None), "inputs"), _WIDTH)
    return _set_fields(value, _HEADLINE_FIELDS.get(tag))


def failure(error: DecodeError, frames: Sequence[bytes]) -> str:
    if isinstance(error, UnknownTagError):
        return f"unknown tag, {size_text(sum(map(len, frames)))}"
    return f"BROKEN: {printable(str(error))}"


def weights_text(tag: str, value: Any, is_exact: bool = False) -> str:
    """Return the tensor count and total bytes of a weight update, or "" for anything else."""
    if tag == "UpdateWeightsFromTensorReqInput":
        blobs = list_in(value, "serialized_named_tensors")
        total = sum(len(blob) for blob in blobs if isinstance(blob, (bytes, str)))
        return f"{counted(len(blobs), 'serialised tensor set')}, {size_text(total)}"
    update = fields.weight_update_in(tag, value)
    if update is None:
        return ""
    size = update.total_bytes()
    text = "size unknown" if size is None else size_text(size)
    if is_exact and size is not None and size >= 1000:
        text += f" ({size:,} bytes)"
    return f"{counted(len(update.names), 'tensor')}, {text}"


def _call(call: Any) -> str:
    arguments = list_in(call, "args")
    shown = weights_text("ControlCall", call) or value_text(arguments, _WIDTH)[1:-1]
    call_id = value_text(getattr(call, "call_id", None))
    return f"id={call_id} {_method(call)}({shown})"


def call_name(call: object) -> str:
    return f"ControlCall {_method(call)}"


def _method(call: object) -> str:
    return value_text(str(getattr(call, "method", "")))[1:-1]


def _reply(reply: Any) -> str:
    refusal = fields.refusal_in(reply)
    if refusal is None and not hasattr(reply, "success"):
        return _set_fields(reply, None) or "ok"
    call_id = f"id={value_text(reply.call_id)} " if hasattr(reply, "call_id") else ""
    said = getattr(reply, "message", None)
    return f"{call_id}{'ok' if refusal is None else 'REFUSED'}" + (
        f" {value_text(said, _WIDTH)}" if said else ""
    )


def _request(request: Any) -> str:
    parts = [value_text(getattr(request, "rid", None), _RID_WIDTH)]
    if isinstance(getattr(request, "input_ids", None), list):
        parts.append(counted(len(request.input_ids), "token"))
    most = getattr(request.sampling_params, "max_new_tokens", None)
    if most is not None:
        parts.append(f"up to {value_text(most)} more")
    if items := list_in(getattr(request, "multimodal_inputs", None), "mm_items"):
        parts.append(counted(len(items), "media item"))
    return ", ".join(parts)


def _batch(batch: Any) -> str:
    rids = list_in(batch, "rids")
    tokens = sum(len(ids) for ids in list_in(batch, "output_ids") if isinstance(ids, list))
    about = value_text(rids[0], _RID_WIDTH) if len(rids) == 1 else counted(len(rids), "request")
    reasons = [
        reason.get("type") if isinstance(reason, dict) else reason
        for reason in list_in(batch, "finished_reasons")
        if reason
    ]
    text = f"{about}, +{counted(tokens, 'token')}"
    if reasons:
        distinct = list(dict.fromkeys(value_text(reason, _RID_WIDTH) for reason in reasons))
        count = "" if len(rids) == 1 else f"{len(reasons):,} "
        text += f", {count}finished: {', '.join(distinct[:_ROWS_NAMED])}"
    return text


def _set_fields(value: object, only: Sequence[str] | None) -> str:
    parts, room = [], _WIDTH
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
