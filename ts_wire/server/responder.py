"""Turns a frontend's messages into typed requests, and sends the replies to its calls.

A message that cannot be read gets a failed reply or an `abort` row, if enough of it is readable to
tell who waits for it. Otherwise that caller would wait until its timeout.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeAlias, final

import msgpack

from ts_wire.codec.json_form import to_json
from ts_wire.codec.limits import Limits
from ts_wire.errors import DecodeError, WireError
from ts_wire.frames import ABORT, ADD, CONTROL, Abort, decode_request
from ts_wire.messages import conventions
from ts_wire.messages.bases import TaggedControlRequest
from ts_wire.messages.calls import ControlCall, ControlReplySlim
from ts_wire.messages.catalog import STRUCTS
from ts_wire.messages.control_families import ControlOutput, ControlRequest, Reply_co
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.internal import AbortReq
from ts_wire.messages.multimodal import EncodeRequest
from ts_wire.messages.outputs import OutputRow
from ts_wire.protocol.errors import MisuseError, UnsupportedError
from ts_wire.protocol.methods import request_of, timeout_in
from ts_wire.protocol.multipart import Frames, snapshot
from ts_wire.protocol.rows import encode_rows
from ts_wire.protocol.salvage import first_two
from ts_wire.rules.requests import seed_of, wants_logprobs
from ts_wire.server.generation import encodable
from ts_wire.wire import Message


@final
class Operation(Generic[Reply_co]):
    """A call that waits for its reply, whether it came by name or as a tagged request.

    Attributes:
        method: The name that it was called by, or None if it came as a tagged request.
    """

    request: ControlRequest[Reply_co]
    method: str | None

    def __init__(
        self,
        responder: "Responder",
        request: ControlRequest[Reply_co],
        call: ControlCall | None = None,
    ) -> None:
        self.request = request
        self.method = None if call is None else call.method
        self._call_id = None if call is None else call.call_id
        self._timeout = 0.0 if call is None else timeout_in(call)
        self._responder = responder
        self._owed = responder.ranks
        self._postpone: Callable[[Callable[[], None]], None] | None = None

    def reply(self, reply: ControlOutput) -> None:
        """Send the reply. A call by name gets it as a `ControlReplySlim`."""
        expected = self.request.reply_type()
        if not isinstance(reply, expected):
            got = type(reply).__name__
            raise MisuseError(f"{self.request.tag()} is answered by {expected.tag()}, not {got}")
        frames = snapshot(reply.encode_frames())
        if self._call_id is not None:
            success, message = reply.outcome()
            frames = self._responder.encode_reply(
                self._call_id, success, message or _contents(reply)
            )
        self._send(frames)

    def refuse(self, message: str) -> None:
        """Answer with a failure.

        A tagged query's reply cannot fail. It stays unanswered, and `problems` says so.
        """
        if self._call_id is not None:
            self._send(self._responder.encode_reply(self._call_id, False, message))
            return
        reply_type = self.request.reply_type()
        refusal = reply_type.refusal(encodable(message))
        self._send(None if refusal is None else [refusal.encode()])
        if refusal is None:
            reason = f"{reply_type.tag()} has no way to say no, so nothing was sent: {message}"
            self._responder.report(UnsupportedError(reason))

    def _delayed(self, postpone: Callable[[Callable[[], None]], None]) -> "Operation[Reply_co]":
        """Return a twin that sends no reply, but gives `postpone` a function that would."""
        twin = copy.copy(self)
        twin._postpone = postpone
        return twin

    def _send(self, frames: Frames | None) -> None:
        if not self._owed:
            raise MisuseError(f"this {self.request.tag()} has been answered already")
        self._owed -= 1
        if frames is not None and self._postpone is not None:
            self._postpone(partial(self._responder.send, frames))
        elif frames is not None:
            self._responder.send(frames)


@final
@dataclass(slots=True)
class FrontendLost:
    """The frontend has gone: drop its requests. The endpoint waits for the next frontend."""


Incoming: TypeAlias = (
    TokenizedGenerateReqInput | Abort | EncodeRequest | Operation[Any] | FrontendLost
)


@dataclass(frozen=True, slots=True)
class Intake:
    """How an endpoint reads requests.

    Attributes:
        index: The engine's index on the gateway link. None on the internal link.
        ranks: How many replies each control request gets.
        is_deaf: Control and malformed requests get no answer, as from 0.1.1 on the gateway link.
    """

    index: int | None
    ranks: int
    limits: Limits
    token_arrays: bool = False
    is_deaf: bool = False


class Responder:
    """Reads and answers one frontend's requests."""

    def __init__(
        self, intake: Intake, send: Callable[[Frames], None], report: Callable[[WireError], None]
    ) -> None:
        if not isinstance(intake.limits, Limits):
            raise MisuseError(f"limits must be a Limits, not {type(intake.limits).__name__}")
        self.index, self.ranks = intake.index, intake.ranks
        self.send, self.report = send, report
        self._intake = intake

    def read(self, frames: Frames) -> Incoming | None:
        """Return the request. If it is malformed, tell its sender if possible, and return None."""
        intake = self._intake
        decode = Message.decode_frames if self.index is None else decode_request
        try:
            if intake.is_deaf and frames[:1] not in ([ADD], [ABORT]):
                raise UnsupportedError("dropped a request: this engine takes only jobs and aborts")
            return self._typed(
                decode(frames, limits=intake.limits, token_arrays=intake.token_arrays)
            )
        except WireError as error:
            self.report(error)
            if self.index is None:
                return self._salvage(frames, error)
            if frames[:1] in ([ADD], [CONTROL]) and not intake.is_deaf:
                return self._salvage(frames[1:], error)
            return None

    def encode_reply(self, call_id: int, success: bool, message: str) -> Frames:
        reply = ControlReplySlim(
            call_id=call_id,
            success=success,
            message=encodable(message) or None,
            engine_index=self.index or 0,
        )
        return [reply.encode()]

    def abort(self, rid: str, reason: str) -> None:
        self.send(encode_rows([aborted_row(rid, reason)], self.index))

    def _typed(self, request: object) -> Incoming:
        match request:
            case ControlRequest():
                return Operation(self, request)
            case ControlCall():
                return Operation(self, request_of(request), request)
            case AbortReq(rid=rid):
                return Abort([rid] if isinstance(rid, str) else rid or [])
            case Abort() | EncodeRequest():
                return request
            case TokenizedGenerateReqInput(rid=str(rid), sampling_params=params):
                # The gateway leaves these two to the engine.
                params.seed = seed_of(rid) if params.seed is None else params.seed
                request.return_logprob = wants_logprobs(request)
                return request
            case TokenizedGenerateReqInput():
                raise DecodeError("TokenizedGenerateReqInput.rid: expected one request id")
        raise UnsupportedError(f"{type(request).__name__} is not a request that a scheduler takes")

    def _salvage(self, frames: Frames, error: WireError) -> Incoming | None:
        first, second = first_two(frames)
        if type(first) is int and self.index is not None:
            self.send(self.encode_reply(first, False, str(error)))
        elif first == TokenizedGenerateReqInput.tag():
            if isinstance(second, str):
                self.abort(second, str(error))
        elif isinstance(first, str):
            return self._refuse_tag(first, str(error))
        return None

    def _refuse_tag(self, tag: str, reason: str) -> Incoming | None:
        reason, reply_tag = encodable(reason), conventions.reply_name(tag)
        refusal = None
        if TaggedControlRequest.knows(tag):
            cls: Any = TaggedControlRequest.__wire__.variants[tag].cls
            refusal = cls.reply_type().refusal(reason)
            if refusal is None and tag in STRUCTS:
                # A query has no arguments to get wrong, and its reply has no way to fail.
                return Operation(self, cls())
        elif reply_tag in STRUCTS and tag != ControlCall.tag():
            refusal = conventions.refusal_of(STRUCTS[reply_tag], reason)
        payload = None if refusal is None else refusal.encode()
        if reply_tag is not None and tag not in STRUCTS and not TaggedControlRequest.knows(tag):
            # An operation that we do not know. Nearly every reply has this layout, so guess it.
            payload = payload or msgpack.packb([reply_tag, None, None, False, reason])
        if payload is not None:
            for _ in range(self.ranks):
                self.send([payload])
        return None


def aborted_row(rid: str, message: str) -> OutputRow:
    detail = {"type": "abort", "message": encodable(message)}
    return OutputRow(rid, [], "abort", 0, 0, 0, [], [], detail)


def _contents(reply: ControlOutput) -> str:
    """A `ControlReplySlim` has only its message in which to carry a query's answer."""
    if hasattr(reply, "success"):
        return ""
    data = to_json(reply.decode(reply.encode()))
    hidden = ("_tag", "rid", "http_worker_ipc")
    return json.dumps({name: value for name, value in data.items() if name not in hidden})
