"""vLLM's link between its frontend and its engine cores. Nothing on it has a tag.

An input is `[type byte, payload, tensor frames...]`, and every output is an `EngineCoreOutputs`,
which holds tokens, statistics, or the answer to a utility call. The classes come from a schema,
which may be of any version, so fields are read by name and any of them may be missing.
"""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ts_wire.capture.dialects import shapes
from ts_wire.capture.dialects.dialect import (
    FROM_ENGINE,
    HANDSHAKE_ROLES,
    TO_ENGINE,
    Dialect,
    Role,
    Translator,
    handshake_step,
)
from ts_wire.capture.dialects.fields import list_in
from ts_wire.capture.dialects.shapes import ARRAY, STR, UINT
from ts_wire.capture.message import CapturedMessage
from ts_wire.codec.formats import Format
from ts_wire.codec.plan import Node
from ts_wire.messages import control
from ts_wire.messages.control_families import ControlRequest
from ts_wire.messages.generate import SamplingParams, TokenizedGenerateReqInput
from ts_wire.messages.handshake import HandshakeInitMessage, ReadyMessage
from ts_wire.observer import meanings
from ts_wire.observer.meanings import Meaning
from ts_wire.tensor.handle import TensorHandle
from ts_wire.text import counted
from ts_wire.wire import Wire
from ts_wire.wording import call_text, value_text


@dataclass(slots=True, kw_only=True)
class UtilityCall(Wire):
    """A call of an engine core's method. vLLM sends it as a bare tuple."""

    client_index: int
    call_id: int
    method: str
    args: list[Any]


@dataclass(slots=True, kw_only=True)
class StartDPWave(Wire):
    """Wakes the data-parallel ranks, but for the one that has the request. A bare tuple too."""

    wave: int
    exclude_engine_index: int | None


_MAP = rb"(?:[\x80-\x8f]|\xde..)"
# A request's id, then its prompt: a tensor, or in older versions a list.
_REQUEST = rb"(?:\xdc\0.|[\x99-\x9f])%b[ -~]{1,255}(?:\x93[\xa3\xa5][<i]|\xc0\xc0%b)" % (STR, _MAP)
_CALL = rb"\x94%b%b%b[a-z_]{3}" % (UINT, UINT, STR)
# The engine's index, then rows that start with an id, or none and then statistics or a time.
_OUTPUTS = rb"[\x95-\x9f]%b(?:%b%b%b[ -~]|\x90(?:\xc0\xcb|%b\xb0num_running))" % (
    *(UINT, ARRAY, ARRAY, STR, _MAP),
)
_EVENTS = rb"[\x92\x93]\xcb.{8}%b%b\xa4type" % (ARRAY, _MAP)
_IS_CALL, _IS_OUTPUTS, _IS_EVENTS = (
    re.compile(each, re.DOTALL).match for each in (_CALL, _OUTPUTS, _EVENTS)
)
_IS_WAVE = re.compile(rb"\x92%b(?:%b|\xc0)" % (UINT, UINT), re.DOTALL).fullmatch
_INPUTS = {b"\x00": "EngineCoreRequest", b"\x02": "StartDPWave", b"\x03": "UtilityCall"}
_ROLES: dict[str, Role] = {
    **dict.fromkeys(_INPUTS.values(), TO_ENGINE),
    "EngineCoreOutputs": FROM_ENGINE,
    "EngineCoreReadyResponse": HANDSHAKE_ROLES["EngineCoreReadyResponse"],
    "KVEventBatch": ("events", "engine"),
}
_OWN_CLASSES = (UtilityCall, StartDPWave, ReadyMessage, HandshakeInitMessage)
_INTEGERS = {"<i4": "i", "int32": "i", "<i8": "q", "int64": "q"}
_FLOATS = {"<f4": "f", "float32": "f"}
_LOADS = ("update_weights", "reload_weights")


class Vllm(Dialect):
    name = "vllm"
    STARTS = b"|".join([_REQUEST, _CALL, _OUTPUTS, _EVENTS])
    TYPE_BYTES = {b"\0": "add", b"\1": "abort", b"\2": "start a wave", b"\3": "utility"}  # noqa: RUF012
    TELLING_CLASS = "EngineCoreOutputs"

    @staticmethod
    def role_of(frames: Sequence[bytes]) -> Role | None:
        return _ROLES.get(_name_by_shape(frames) or "")

    @cached_property
    def classes(self) -> Mapping[str, type[Wire]]:
        classes = self.given_classes
        if classes is None:
            from ts_wire.schema import revision
            from ts_wire.schema.file.shipped import VLLM

            classes = revision(VLLM).classes()
        return {**{cls.tag(): cls for cls in _OWN_CLASSES}, **classes}

    def choose(self, message: CapturedMessage) -> tuple[str, Node] | None:
        name = _name_by_shape(message.frames)
        if name is None and message.socket == "output":
            name = "EngineCoreOutputs"
        elif name is None and shapes.is_event_batch(shapes.payload_of(message.frames)):
            name = "KVEventBatch"
        name = name or _INPUTS.get(shapes.type_byte_of(message.frames) or b"")
        cls = self.find(name or handshake_step(message) or "")
        return None if cls is None else (cls.tag(), cls.__wire__.node)

    def translator(self, tag: str, cls: type) -> Translator | None:
        own = {"EngineCoreRequest": _job, "UtilityCall": _question, "EngineCoreOutputs": _outputs}
        return own.get(tag) or super().translator(tag, cls)

    def summary(self, tag: str, value: Any) -> str | None:
        if tag == "UtilityCall":
            return call_text(value)
        if tag != "EngineCoreOutputs" or list_in(value, "outputs"):
            return None
        if (output := getattr(value, "utility_output", None)) is not None:
            failure = getattr(output, "failure_message", None)
            said = value_text(_result(output) if failure is None else failure, 44)
            outcome = "returned" if failure is None else "FAILED"
            return f"id={value_text(getattr(output, 'call_id', None))} {outcome} {said}"
        stats = getattr(value, "scheduler_stats", None)
        running, waiting = (getattr(stats, f"num_{n}_reqs", None) for n in ("running", "waiting"))
        if isinstance(running, int):
            return (
                f"statistics: {counted(running, 'request')} running, {value_text(waiting)} waiting"
            )
        return None


def _name_by_shape(frames: Sequence[bytes]) -> str | None:
    type_byte, payload = shapes.type_byte_of(frames), shapes.payload_of(frames)
    if type_byte is None:
        if _IS_OUTPUTS(payload):
            return "EngineCoreOutputs"
        if _IS_EVENTS(payload):
            return "KVEventBatch"
        if _is_registration(payload):
            return "EngineCoreReadyResponse"
    if type_byte in (None, b"\x03") and _IS_CALL(payload):
        return "UtilityCall"
    if type_byte == b"\x02" and _IS_WAVE(payload):
        return "StartDPWave"
    return "EngineCoreRequest" if type_byte in (None, b"\x00") and _is_request(payload) else None


def _is_request(payload: bytes) -> bool:
    """Its id stands where a tag would, so go by what follows: prompt, parameters, arrival time."""
    formats = shapes.first_formats(payload, 7)
    return (
        formats[:1] == [Format.STR]
        and Format.FLOAT in formats[5:]
        and formats[1] in (Format.ARRAY, Format.NIL)
        and (formats[3] is Format.MAP or formats[3:5] == [Format.NIL, Format.ARRAY])
        and not shapes.is_class_name(shapes.peek_tag(payload) or "")
    )


def _is_registration(payload: bytes) -> bool:
    keys = shapes.map_keys(payload) if b"block_size" in payload else set()
    is_vllms = {"max_model_len", "block_size"} <= keys and "prefix_granularity" not in keys
    return is_vllms and b"tokenspeed" not in payload


def _job(request: Any) -> Meaning:
    rid, prompt = (
        str(getattr(request, "request_id", "")),
        getattr(request, "prompt_token_ids", None),
    )
    if getattr(request, "resumable", False):
        # A session's id comes again with each piece of input, so it is not one request.
        return meanings.Cancellation([rid])
    most = getattr(getattr(request, "sampling_params", None), "max_tokens", None)
    params = SamplingParams(max_new_tokens=most if isinstance(most, int) else None)
    job = TokenizedGenerateReqInput(
        rid=rid, input_ids=_token_ids(prompt), sampling_params=params, stream=True
    )
    return meanings.Jobs([job], is_translated=True)


def _question(call: UtilityCall) -> Meaning:
    name = f"UtilityCall {value_text(call.method)[1:-1]}"
    content, operation = (call.method, call.args), _operation(call.method, call.args)
    question = meanings.CallSent(name, call.call_id, True, content, operation, is_translated=True)
    if isinstance(operation, control.FlushCacheReqInput):
        question.read_reply = _false_refuses
    return question


def _false_refuses(answer: meanings.CallAnswered) -> None:
    if answer.state is False:
        answer.success, answer.state = False, None


def _operation(method: str, args: list[Any]) -> ControlRequest[Any] | None:
    """Return the rulebook's operation that changes an engine's state as this call does."""
    match method, args:
        case ("pause_scheduler" | "pause_generation", [("abort" | "wait" | "keep") as mode, *_]):
            return control.PauseSchedulerReqInput(mode=mode)
        case "sleep", [0, ("abort" | "wait" | "keep") as mode, *_]:
            return control.PauseSchedulerReqInput(mode=mode)
        case "sleep", _:
            return control.ReleaseMemoryOccupationReqInput()
        case "release_kv_cache_memory", _:
            return control.ReleaseMemoryOccupationReqInput(tags=["kv_cache"])
        case ("resume_scheduler", _) | ("wake_up", [["scheduling"]]):
            return control.ResumeSchedulerReqInput()
        case "wake_up", [list(tags)]:
            regions = [str(tag) for tag in tags if tag != "scheduling"]
            return control.ResumeMemoryOccupationReqInput(tags=regions)
        case "wake_up", _:
            return control.ResumeMemoryOccupationReqInput()
        case "reset_prefix_cache", _:
            return control.FlushCacheReqInput()
        case "collective_rpc", [str(name), *_] if name in _LOADS:
            return control.UpdateWeightFromDiskReqInput(model_path=name, flush_cache=False)
    return None


def _outputs(outputs: Any) -> Meaning | None:
    answer, rows = getattr(outputs, "utility_output", None), list_in(outputs, "outputs")
    if answer is not None:
        return _answer(answer)
    if not rows:
        return None
    tokens = [_token_ids(getattr(row, "new_token_ids", None)) or [] for row in rows]
    logprobs = [_sampled_logprobs(row) for row in rows]
    batch = meanings.plain_batch(
        [str(getattr(row, "request_id", "")) for row in rows],
        tokens,
        [_reason(getattr(row, "finish_reason", None)) for row in rows],
        output_token_logprobs_val=logprobs,
        output_token_logprobs_idx=[ids[: len(v)] for ids, v in zip(tokens, logprobs, strict=True)],
        finish_reason_details=[
            {"message": getattr(getattr(row, "error", None), "message", None)} for row in rows
        ],
    )
    version = getattr(outputs, "weight_version", None)
    return meanings.Rows(batch, True, version if isinstance(version, str) else None)


def _answer(output: Any) -> Meaning | None:
    call_id, failure = getattr(output, "call_id", None), getattr(output, "failure_message", None)
    # An engine uses negative ids for notices that nobody asked for.
    if not isinstance(call_id, int) or call_id < 0:
        return None
    success, message = failure is None, "" if failure is None else str(failure)
    state = result if isinstance(result := _result(output), bool) else None
    word = "refused" if success else "failed"
    return meanings.CallAnswered(call_id, True, success, message, state, word, is_translated=True)


def _result(output: Any) -> Any:
    """A result travels behind a note of its type."""
    result = getattr(output, "result", None)
    return result[1] if isinstance(result, list) and len(result) == 2 else result


def _reason(reason: Any) -> str:
    return "" if reason is None else str(getattr(reason, "name", reason)).lower()


def _token_ids(given: object) -> list[int] | None:
    if isinstance(given, list):
        return given if all(type(token) is int for token in given) else None
    return _numbers(given, _INTEGERS) or None


def _sampled_logprobs(row: Any) -> list[float]:
    """Each token has a row of log probabilities, of which the first is its own."""
    tensor = getattr(getattr(row, "new_logprobs", None), "logprobs", None)
    values = _numbers(tensor, _FLOATS)
    return values[:: tensor.shape[-1]] if values and tensor and tensor.shape else []


def _numbers(tensor: object, codes: Mapping[str, str]) -> list[Any]:
    if not isinstance(tensor, TensorHandle) or tensor.dtype not in codes:
        return []
    code = codes[tensor.dtype]
    return list(struct.unpack(f"<{tensor.nbytes // struct.calcsize(code)}{code}", tensor.data))
