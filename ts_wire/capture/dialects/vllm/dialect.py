"""vLLM's link between its frontend and its engine cores.

An input is `[type byte, payload, tensor frames...]`, and every output is an `EngineCoreOutputs`,
which holds tokens, statistics, or the reply to a utility call. The classes come from a schema. A
message that they do not fit is read by an outline, unless the schema is known to be the right one.
"""

import contextlib
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from ts_wire.capture.dialects import shapes
from ts_wire.capture.dialects.dialect import (
    FROM_ENGINE,
    HANDSHAKE_ROLES,
    PUBLISHED,
    TO_ENGINE,
    Dialect,
    Flaw,
    SocketRole,
    Translator,
    cache_events,
    handshake_step,
    registration,
)
from ts_wire.capture.dialects.fields import have_same_fields, list_in
from ts_wire.capture.dialects.privacy import Treatment
from ts_wire.capture.dialects.signals import Signal
from ts_wire.capture.dialects.vllm import calls, looks
from ts_wire.capture.dialects.vllm.classes import (
    CoordinatorReady,
    CoordinatorReport,
    EngineReady,
    StartDPWave,
    UtilityCall,
    outlines,
)
from ts_wire.capture.dialects.vllm.generation import RequestReader, rows_of
from ts_wire.capture.message import CapturedMessage
from ts_wire.codec.plan import Node
from ts_wire.errors import DecodeError
from ts_wire.messages.handshake import HandshakeInitMessage, ReadyMessage
from ts_wire.observer import meanings
from ts_wire.observer.meanings import Meaning
from ts_wire.text import counted
from ts_wire.wire import Wire
from ts_wire.wording import call_text, value_text

_SHIPPED_VERSION = "0.35.0"
_INPUTS = {b"\x00": "EngineCoreRequest", b"\x02": "StartDPWave", b"\x03": "UtilityCall"}
_ROLES: dict[str, SocketRole] = {
    **dict.fromkeys(_INPUTS.values(), TO_ENGINE),
    "EngineCoreOutputs": FROM_ENGINE,
    "EngineCoreReadyResponse": HANDSHAKE_ROLES["EngineCoreReadyResponse"],
    "KVEventBatch": PUBLISHED,
    "CoordinatorReport": PUBLISHED,
}
# Other protocols send such frames too, so they count only from these types of socket.
_SIGNAL_ROLES = {
    (b"READY", "XPUB"): TO_ENGINE,
    (b"", "DEALER"): HANDSHAKE_ROLES["EngineCoreReadyResponse"],
}
_OWN_CLASSES = (UtilityCall, StartDPWave, CoordinatorReport, ReadyMessage, HandshakeInitMessage)
_PUBLIC_FIELDS = {
    Treatment.NUMBER: """
        prompt_logprobs stream_interval timestamp step_counter wave current_wave start_wave
        wave_complete kv_cache_usage requests queries hits finish_reason loads
        """,
    Treatment.NAME: "request_id external_req_id finished_requests medium",
    Treatment.PROMPT_TOKEN: "prompt_token_ids",
    Treatment.STOP_TOKEN: "_all_stop_token_ids _stop_token_ids_set _eos_token_id",
    Treatment.OUTPUT_TOKEN: "new_token_ids stop_reason",
    Treatment.VERSION: "result",
}


class Vllm(Dialect):
    name = "vllm"
    STARTS = looks.STARTS
    TYPE_BYTES = {b"\0": "add", b"\1": "abort", b"\2": "start a wave", b"\3": "utility"}  # noqa: RUF012
    TELLING_CLASS = "EngineCoreOutputs"
    PUBLIC_FIELDS = _PUBLIC_FIELDS
    PUBLIC_WORDS = f"scheduling cuda_graph CPU GPU default {calls.PUBLIC_NAMES}"

    def __init__(self, classes: Mapping[str, type[Wire]] | None, is_exact: bool = False) -> None:
        super().__init__(classes, is_exact)
        self._requests = RequestReader()
        self._versions: set[str] = set()

    @staticmethod
    def role_of(frames: Sequence[bytes], socket_type: str = "") -> SocketRole | None:
        if socket_type and len(frames) == 1 and (frames[0], socket_type) in _SIGNAL_ROLES:
            return _SIGNAL_ROLES[frames[0], socket_type]
        return _ROLES.get(looks.name_of(frames) or "")

    @cached_property
    def classes(self) -> Mapping[str, type[Wire]]:
        classes = _shipped_classes() if self.given_classes is None else self.given_classes
        return {**{cls.tag(): cls for cls in _OWN_CLASSES}, **classes}

    def decode_quickly(self, frames: Sequence[bytes]) -> Any:
        if frames and looks.IS_OUTPUTS(frames[0]):
            with contextlib.suppress(DecodeError):
                return self.classes["EngineCoreOutputs"].decode_frames(frames)
        return None

    def signal_in(self, message: CapturedMessage) -> Signal | None:
        if len(message.frames) == 1 and message.frames[0] == b"READY":
            return CoordinatorReady()
        is_from_engine = (message.socket, message.sender) == _ROLES["EngineCoreReadyResponse"]
        if is_from_engine and len(message.frames) == 1 and not message.frames[0]:
            return EngineReady()
        return None

    def choose(self, message: CapturedMessage) -> tuple[str, Node] | None:
        name = looks.name_of(message.frames)
        if name is None and message.socket == "output":
            name = "EngineCoreOutputs"
        elif name is None and shapes.is_event_batch(shapes.payload_of(message.frames)):
            name = "KVEventBatch"
        name = name or _INPUTS.get(shapes.type_byte_of(message.frames) or b"")
        name = name or handshake_step(message) or ""
        # The source of an older release has no class for the registration.
        cls = self.find(name) or next(iter(outlines().get(name, ())), None)
        return None if cls is None else (cls.tag(), cls.__wire__.node)

    def outlines(self, tag: str) -> Sequence[type[Wire]]:
        return () if self._has_right_classes() else outlines().get(tag, ())

    def is_known_by_tag(self, value: Wire) -> bool:
        cls: type = type(value)
        if self.is_exact or cls in _OWN_CLASSES:
            return True
        shipped: type = _shipped_classes().get(value.tag(), Wire)
        return have_same_fields(cls, shipped)

    def expects_unknown_fields(self, value: Wire) -> bool:
        # An outline stands in for a class that the given schema does not have.
        return self._has_right_classes() and type(value) in outlines().get(value.tag(), ())

    def remark_on_unknown_fields(self, value: Wire) -> Flaw | None:
        if self._has_right_classes():
            return None
        text = (
            "this version of vLLM has other fields than ts-wire knows. Ids, tokens and endings are "
            "read; for the other fields' names, pass its source folder or wheel as --schema"
        )
        is_outline = type(value) in outlines().get(value.tag(), ())
        return Flaw("other-version" if is_outline else "newer-peer", text, is_fault=False)

    def translator(self, tag: str, cls: type) -> Translator | None:
        own: dict[str, Translator] = {
            "EngineCoreRequest": self._requests.jobs,
            "UtilityCall": calls.call_sent,
            "EngineCoreOutputs": _outputs,
            "EngineCoreReadyResponse": self._registration,
            "EngineReady": registration,
            "CoordinatorReport": _fleet_report,
            "KVEventBatch": lambda batch: cache_events(batch, "data_parallel_rank"),
        }
        return own.get(tag) or super().translator(tag, cls)

    def summary(self, tag: str, value: Any) -> str | None:
        if tag == "UtilityCall":
            return call_text(value)
        if tag != "EngineCoreOutputs" or list_in(value, "outputs"):
            return None
        if (output := getattr(value, "utility_output", None)) is not None:
            failure = getattr(output, "failure_message", None)
            said = value_text(calls.result_of(output) if failure is None else failure, 44)
            outcome = "returned" if failure is None else "FAILED"
            return f"id={value_text(getattr(output, 'call_id', None))} {outcome} {said}"
        if (load := _load_report(value)) is not None:
            return f"statistics: {counted(load.running, 'request')} running, {load.waiting} waiting"
        return None

    def _has_right_classes(self) -> bool:
        is_shipped = self.given_classes is None and self._versions == {_SHIPPED_VERSION}
        return self.is_exact or is_shipped

    def _registration(self, value: Any) -> Meaning:
        version = getattr(value, "vllm_version", None)
        self._versions.add(_SHIPPED_VERSION if version == _SHIPPED_VERSION else "another")
        return registration(value)


@cache
def _shipped_classes() -> Mapping[str, type[Wire]]:
    from ts_wire.schema import revision

    return revision(f"vllm-{_SHIPPED_VERSION}").classes()


def _outputs(outputs: Any) -> Meaning | None:
    if (reply := getattr(outputs, "utility_output", None)) is not None:
        return calls.call_answered(reply)
    if rows := list_in(outputs, "outputs"):
        return rows_of(rows, getattr(outputs, "weight_version", None))
    return _load_report(outputs)


def _fleet_report(report: CoordinatorReport) -> Meaning | None:
    reports = [
        meanings.LoadReport(rank, load[1], load[0], pages=load[2:])
        for rank, load in enumerate(report.loads or ())
        if len(load) >= 2 and isinstance(load[0], int) and isinstance(load[1], int)
    ]
    return meanings.FleetReport(reports)


def _load_report(outputs: Any) -> meanings.LoadReport | None:
    stats, rank = getattr(outputs, "scheduler_stats", None), getattr(outputs, "engine_index", None)
    running, waiting = (getattr(stats, f"num_{n}_reqs", None) for n in ("running", "waiting"))
    if not isinstance(running, int):
        return None
    return meanings.LoadReport(rank, running, waiting if isinstance(waiting, int) else 0)
