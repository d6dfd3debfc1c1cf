"""TokenSpeed's two links, whose messages have tags. SGLang's are alike, and so are read here too.

ts_wire's own classes declare what they mean. A schema's classes are matched with them by name, and
where that fails the naming conventions say as much as they can.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from enum import Enum
from functools import partial
from typing import Any

from ts_wire.capture.dialects import shapes
from ts_wire.capture.dialects.dialect import (
    FROM_ENGINE,
    HANDSHAKE_ROLES,
    PUBLISHED,
    TO_ENGINE,
    Check,
    Dialect,
    Origin,
    SocketRole,
    Translator,
    cache_events,
    handshake_step,
)
from ts_wire.capture.dialects.fields import fields_of, list_in
from ts_wire.capture.dialects.privacy import Treatment
from ts_wire.capture.dialects.shapes import ARRAY, STR, UINT
from ts_wire.capture.dialects.tokenspeed import checks
from ts_wire.capture.dialects.tokenspeed.weights import weights_text
from ts_wire.capture.message import CapturedMessage
from ts_wire.codec.formats import Format, is_pickle
from ts_wire.codec.plan import Kind, Node
from ts_wire.errors import DecodeError, UnknownTagError, WireError
from ts_wire.frames import ADD, CONTROL, ENCODE, decode_request
from ts_wire.messages import conventions, kv_events
from ts_wire.messages.bases import GatewayOutput
from ts_wire.messages.calls import ControlCall
from ts_wire.messages.catalog import STRUCTS
from ts_wire.messages.control_families import ControlRequest
from ts_wire.messages.generate import SamplingParams, TokenizedGenerateReqInput
from ts_wire.messages.internal import BatchTokenIDOut, LoadSnapshot
from ts_wire.messages.outputs import BatchTokenIDOutSlim
from ts_wire.observer import meanings
from ts_wire.observer.meanings import Meaning
from ts_wire.protocol.methods import request_of
from ts_wire.wire import Message, Wire
from ts_wire.wording import RID_WIDTH, array_in, call_text, value_text

_TAGGED = ARRAY + STR + rb"[A-Z][A-Za-z0-9]{4}"
_CALL = rb"\x93" + UINT + STR + rb"[a-z_]{3}"
_EVENTS = rb"[\x92\x93]\xcb.{8}" + ARRAY + _TAGGED
_IS_REQUEST = re.compile(_TAGGED + b"|" + _CALL, re.DOTALL).match
_IS_EVENTS = re.compile(_EVENTS, re.DOTALL).match
_UNTAGGED = (ControlCall.tag(), *HANDSHAKE_ROLES)
_OURS: dict[str, type[Wire]] = {**STRUCTS, "KVEventBatch": kv_events.KVEventBatch}
_ROLES = {"to_engine": TO_ENGINE, "from_engine": FROM_ENGINE}
_PICKLED_CLASS = re.compile(rb"(?:io_struct|tokenspeed).*?([A-Z][A-Za-z]+)", re.DOTALL)
_OWN_VERSION = re.compile(rb"\xacvllm_version.{1,2}tokenspeed", re.DOTALL).search
_TAG_OF_TYPE_BYTE = {ADD: "TokenizedGenerateReqInput", ENCODE: "EncodeRequest"}
_PUBLIC_FIELDS = {
    Treatment.NUMBER: """
        top_logprobs_num stream_interval thinking_budget prompt_tokens completion_tokens
        cached_tokens spec_verify_ct accept_draft_tokens length rank_offset prefix_granularity
        wire_revision sequence valid_for_ms status_code start_step
        """,
    Treatment.NAME: """
        rid rids epoch group_name load_format activities multimodal_encoder_dtype request_types
        output_columns finish_detail_keys err_type
        """,
    Treatment.ADDRESS: "bootstrap_host",
    Treatment.PROMPT_TOKEN: "input_ids",
    Treatment.OUTPUT_TOKEN: "output_ids output_token_logprobs_idx matched",
    Treatment.FIELDS: "finished_reasons finish_reason_details",
    Treatment.LAYOUTS: "positional_layouts",
}
_METHODS = (
    method.name
    for variant in ControlRequest.__wire__.variants.values()
    for method in getattr(variant.cls, "__methods__", ())
)


class TokenSpeed(Dialect):
    name = "tokenspeed"
    STARTS = b"|".join([_TAGGED, _CALL, _EVENTS])
    TYPE_BYTES = {ADD: "add", b"\1": "abort", CONTROL: "control", ENCODE: "encode"}  # noqa: RUF012
    TELLING_CLASS = TokenizedGenerateReqInput.tag()
    SURE_STARTS = _TAGGED + rb"[A-Za-z]{0,60}(?:Req|Out|Reply|Snapshot)"
    IS_NAMED_IN_JSON = False
    PUBLIC_FIELDS = _PUBLIC_FIELDS
    PUBLIC_WORDS = f"gloo add control encode CPU GPU MEM weight_update_group {' '.join(_METHODS)}"

    def __init__(self, classes: Mapping[str, type[Wire]] | None, is_exact: bool = False) -> None:
        super().__init__(classes, is_exact)
        self._classes, self.tagged = _OURS, Message.__wire__.node
        self._has_own_protocol = classes is not None and self.TELLING_CLASS not in classes
        if classes is not None:
            # Classes that are no engine's may be a few more operations, beside the usual ones.
            classes = {**_OURS, **classes} if self._has_own_protocol else classes
            # An engine's source gives the handshake's structs a prefix, or lacks them.
            shared = (*_UNTAGGED, "KVEventBatch")
            self._classes = {name: classes.get(f"Wire{name}", _OURS[name]) for name in shared}
            self._classes |= classes
            declarations = dict.fromkeys(cls.__wire__ for cls in classes.values())
            tagged = tuple(each for each in declarations if each.layout == "tagged")
            self.tagged = Node(Kind.TAGGED, "Message", declarations=tagged).accepting(Format.ARRAY)

    @staticmethod
    def role_of(frames: Sequence[bytes], socket_type: str = "") -> SocketRole | None:
        type_byte, payload = shapes.type_byte_of(frames), shapes.payload_of(frames)
        if type_byte is not None:
            return (
                TO_ENGINE if type_byte in (ADD, CONTROL, ENCODE) and _IS_REQUEST(payload) else None
            )
        if _IS_EVENTS(payload):
            return PUBLISHED
        tag = shapes.peek_tag(payload)
        if is_pickle(payload):
            # The module and the class are named in the clear, near the start.
            named = _PICKLED_CLASS.search(payload[:256])
            tag = named[1].decode() if named else None
        # With several ranks the frontend relays snapshots, so they travel both ways.
        if tag is None or tag == LoadSnapshot.tag() or not shapes.is_class_name(tag):
            return None
        return _ROLES.get(conventions.direction_of(tag) or "")

    @staticmethod
    def origin_of(output: Sequence[bytes]) -> Origin:
        """The gateway link's outputs name their engine, but for tagged replies."""
        if shapes.peek_tag(output[0]) == BatchTokenIDOut.tag():
            return "connection"
        try:
            return getattr(GatewayOutput.decode_frames(output), "engine_index", None)
        except DecodeError:
            return None

    @staticmethod
    def is_relayed(frames: Sequence[bytes]) -> bool:
        return shapes.peek_tag(frames[0]) == LoadSnapshot.tag()

    @staticmethod
    def is_broken(payload: bytes) -> bool:
        try:
            Message.decode(payload)
        except DecodeError as error:
            return not isinstance(error, UnknownTagError) and not shapes.is_call(payload)
        return False

    def claims(self, message: CapturedMessage) -> bool:
        """Its KV events have the tags of another engine's, so their address must tell."""
        return self.role_of(message.frames) not in (None, PUBLISHED)

    def is_sure_of(self, payload: bytes) -> bool:
        """Go by its own fields: another engine's settings may name TokenSpeed's kernels."""
        return "prefix_granularity" in shapes.map_keys(payload) or bool(_OWN_VERSION(payload))

    def decode_quickly(self, frames: Sequence[bytes]) -> Any:
        try:
            if len(frames) == 1:
                return Message.decode(frames[0])
            if frames[0] == ADD:
                return TokenizedGenerateReqInput.decode_frames(frames[1:])
            if frames[0] == CONTROL:
                return decode_request(frames)
        except DecodeError:
            pass
        return None

    @property
    def classes(self) -> Mapping[str, type[Wire]]:
        return self._classes

    def find(self, tag: str) -> type[Wire] | None:
        variant = self.tagged.find_variant(tag)
        return self._classes.get(tag) if variant is None else variant.cls

    def tag_of(self, cls: type) -> str:
        tag = super().tag_of(cls)
        return tag.removeprefix("Wire") if tag.removeprefix("Wire") in _UNTAGGED else tag

    def choose(self, message: CapturedMessage) -> tuple[str, Node] | None:
        payload = shapes.payload_of(message.frames)
        if (tag := shapes.peek_tag(payload)) is not None:
            return tag, self.tagged
        name = handshake_step(message)
        if shapes.is_call(payload):
            name = ControlCall.tag()
        elif shapes.is_event_batch(payload):
            name = "KVEventBatch"
        return None if name is None else (name, self._classes[name].__wire__.node)

    def objection_to_type_byte(self, type_byte: bytes, tag: str) -> str | None:
        announced = _TAG_OF_TYPE_BYTE.get(type_byte, tag)
        if announced == tag or (self._has_own_protocol and tag not in _OURS):
            return None
        return f"type byte {type_byte.hex()} announces {announced}"

    def advise(self, error: DecodeError, payload: bytes) -> None:
        if is_pickle(payload) and b"sglang" in payload[:256]:
            advice = "start SGLang with SGLANG_USE_PICKLE_IPC=0"
            error.args = (f"{str(error).partition(';')[0]}; {advice}",)

    def translator(self, tag: str, cls: type) -> Translator | None:
        if cls is TokenizedGenerateReqInput:
            return lambda request: meanings.Jobs((request,))
        if cls in (BatchTokenIDOutSlim, BatchTokenIDOut):
            return meanings.Rows
        if checks.is_batch(cls):
            return _rows
        if tag in _BY_TAG:
            return _BY_TAG[tag]
        if conventions.is_reply(tag) or hasattr(cls, "outcome"):
            return partial(_tagged_reply, tag)
        reply_tag = self._reply_tag(tag, cls)
        if reply_tag is None:
            return super().translator(tag, cls)
        if issubclass(cls, ControlRequest):
            return lambda request: meanings.CallSent(tag, reply_tag, False, request, request)
        return partial(_tagged_call, tag, reply_tag)

    def check(self, tag: str, cls: type) -> Check | None:
        return checks.check_for(tag, cls)

    def meaning_of_broken(self, tag: str, payload: bytes) -> Meaning | None:
        if not shapes.is_class_name(tag):
            return None
        if conventions.is_reply(tag):
            return meanings.CallAnswered(tag, False, True, "")
        cls = self.find(tag)
        reply_tag = None if tag in _UNTAGGED else self._reply_tag(tag, cls)
        if reply_tag is None:
            return None
        return meanings.CallSent(tag, reply_tag, False, payload, None, is_known=cls is not None)

    def summary(self, tag: str, value: Any) -> str | None:
        weights = weights_text(tag, value)
        if tag == ControlCall.tag():
            return call_text(value, weights)
        version = getattr(value, "weight_version", None)
        if weights and version is not None:
            return f"{weights}, version {value_text(version, RID_WIDTH)}"
        return weights or None

    def heading(self, tag: str, value: Any) -> str:
        return weights_text(tag, value, is_exact=True)

    def _reply_tag(self, tag: str, cls: Any) -> str | None:
        try:
            return str(cls.reply_type().tag())
        except (AttributeError, TypeError, WireError):
            name = conventions.reply_name(tag)
            return name if name is not None and (cls is None or self.find(name)) else None


def _as_ours(value: Any) -> Any:
    """Return the same message as ts_wire's class of that name, or None if it does not fit that."""
    if type(value) is _OURS.get(value.tag()):
        return value
    try:
        ours = _by_names(value)
        return ours.decode_frames(ours.encode_frames()) if ours is not None else None
    except (TypeError, WireError):
        return None


def _by_names(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, list) and value and isinstance(value[0], Wire):
        return list(map(_by_names, value))
    if not isinstance(value, Wire):
        return value
    cls = _OURS.get(value.tag())
    if cls is None:
        return None
    theirs = {each.name: each.attribute for each in fields_of(type(value))}
    shared = (each for each in fields_of(cls) if each.name in theirs)
    return cls(**{each.attribute: _by_names(getattr(value, theirs[each.name])) for each in shared})


def _jobs(*requests: Any) -> Meaning:
    ours: list[Any] = [_as_ours(each) if isinstance(each, Wire) else None for each in requests]
    if all(isinstance(each, TokenizedGenerateReqInput) for each in ours):
        return meanings.Jobs(ours)
    plain = [
        TokenizedGenerateReqInput(
            rid=str(getattr(each, "rid", None)),
            input_ids=_token_ids(getattr(each, "input_ids", None)) or None,
            sampling_params=SamplingParams(),
        )
        for each in requests
    ]
    return meanings.Jobs(plain, is_translated=True)


def _rows(batch: Any) -> Meaning:
    ours = _as_ours(batch)
    if isinstance(ours, (BatchTokenIDOutSlim, BatchTokenIDOut)):
        return meanings.Rows(ours)
    rids = list(map(str, list_in(batch, "rids")))
    tokens, reasons = (
        [*list_in(batch, name), *[None] * len(rids)][: len(rids)]
        for name in ("output_ids", "finished_reasons")
    )
    names = [meanings.reason_name(reason) if reason else "" for reason in reasons]
    plain = meanings.plain_batch(rids, list(map(_token_ids, tokens)), names)
    return meanings.Rows(plain, is_translated=True, is_echo=hasattr(batch, "output_strs"))


def _token_ids(given: object) -> list[int]:
    listed = given if isinstance(given, list) else array_in(given)
    return [token for token in listed or () if type(token) is int]


def _abort(request: Any) -> Meaning:
    if getattr(request, "abort_all", False) is True:
        return meanings.Cancellation(None)
    rid = getattr(request, "rid", None)
    rids = rid if isinstance(rid, list) else [rid]
    return meanings.Cancellation([each for each in rids if isinstance(each, str)])


def _call(call: Any) -> Meaning:
    method, operation = str(getattr(call, "method", "")), None
    with contextlib.suppress(WireError):
        operation = request_of(ControlCall(call_id=0, method=method, args=list_in(call, "args")))
    name, content = f"ControlCall {value_text(method)[1:-1]}", (method, list_in(call, "args"))
    return meanings.CallSent(name, _call_id(call), True, content, operation)


def _call_reply(reply: Any) -> Meaning:
    success, message = conventions.outcome_of(reply)
    return meanings.CallAnswered(_call_id(reply), True, success, message)


def _call_id(value: Any) -> int | str | None:
    call_id = getattr(value, "call_id", None)
    return call_id if isinstance(call_id, (int, str)) else None


def _tagged_call(tag: str, reply_tag: str, request: Any) -> Meaning:
    operation = _as_ours(request)
    is_operation = isinstance(operation, ControlRequest)
    return meanings.CallSent(tag, reply_tag, False, request, operation if is_operation else None)


def _tagged_reply(tag: str, reply: Any) -> Meaning:
    success, message = conventions.outcome_of(reply)
    state = getattr(reply, "is_paused", getattr(reply, "is_sleeping", None))
    return meanings.CallAnswered(tag, False, success, message, state)


def _load_report(snapshot: Any) -> Meaning | None:
    match [getattr(snapshot, n, None) for n in ("dp_rank", "num_running_reqs", "num_waiting_reqs")]:
        case [int() | None as rank, int(running), int(waiting)]:
            pages = getattr(snapshot, "num_active_pages", None)
            return meanings.LoadReport(rank, running, waiting, is_periodic=True, pages=pages)
    return None


_BY_TAG: dict[str, Translator] = {
    "TokenizedGenerateReqInput": _jobs,
    "TokenizedEmbeddingReqInput": _jobs,
    "BatchTokenizedGenerateReqInput": lambda batch: _jobs(*list_in(batch, "batch")),
    "AbortReq": _abort,
    "LoadSnapshot": _load_report,
    "KVEventBatch": lambda batch: cache_events(batch, "attn_dp_rank"),
    "ControlCall": _call,
    "ControlReplySlim": _call_reply,
}
