"""The frontend of the gateway link, where engines register and calls can have ids."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any

import msgpack

from ts_wire.errors import DecodeError
from ts_wire.frames import Abort, EngineDead, decode_output, encode_request
from ts_wire.messages.calls import ControlReplySlim
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.messages.outputs import BatchTokenIDOutSlim
from ts_wire.protocol import outputs
from ts_wire.protocol.errors import (
    CallError,
    InvalidJobError,
    UnexpectedMessageError,
    UnsupportedError,
)
from ts_wire.protocol.handshake import takes_control
from ts_wire.protocol.pending import (
    Frames,
    NamedCall,
    Pending,
    Readiness,
    Stream,
    TaggedCall,
    snapshot,
)
from ts_wire.protocol.salvage import first_two
from ts_wire.protocol.session import Port, Session
from ts_wire.rules.requests import STOP_STRINGS_REFUSED, objection_to_length
from ts_wire.text import quoted


class GatewaySession(Session):
    """Serves the first `engines` indexes that register, and whoever replaces one of them.

    Attributes:
        present: The registrations of the engines that are connected, by index.
    """

    def __init__(self, port: Port, engines: int, max_pending: int) -> None:
        super().__init__(port, engines, max_pending)
        self.present: dict[int, EngineCoreReadyResponse] = {}
        self._dead: set[int] = set()
        self._leaving: set[int] = set()
        self._arriving: dict[int, EngineCoreReadyResponse] = {}
        self._calls: dict[int, NamedCall] = {}
        self._call_ids = itertools.count(1)

    def frames_of(self, request: Any) -> Frames:
        return snapshot(encode_request(request))

    def check_room_for(self, index: int) -> None:
        others = (self.present.keys() | self._arriving.keys()) - {index}
        if len(others) >= self.engines:
            raise UnexpectedMessageError(
                f"ignored engine {index}: the client expects {self.engines} and has them all"
            )

    def on_registration(
        self, index: int, registration: EngineCoreReadyResponse, now: float
    ) -> None:
        self.check_room_for(index)
        if index in self.present:
            reason = "it has restarted, or two engines share that index"
            self.port.report(UnexpectedMessageError(f"engine {index} registered again: {reason}"))
            self.on_disconnect(index, now)
        if self.settle_at < math.inf:
            self._arriving[index] = registration
        else:
            self._admit(index, registration)

    def on_disconnect(self, index: int, now: float) -> None:
        self._arriving.pop(index, None)
        if self.present.pop(index, None) is not None:
            self._dead.add(index)
            self._leaving.add(index)
            self._start_settling(now)

    def on_output(self, frames: Frames, now: float) -> None:
        try:
            output = decode_output(frames)
            if isinstance(output, BatchTokenIDOutSlim):
                outputs.deliver_rows(self, output.rows(), now)
            elif isinstance(output, ControlReplySlim):
                self._on_answer(output)
            elif isinstance(output, EngineDead):
                self._on_exit(now)
            else:
                outputs.deliver_reply(self, output, frames)
        except DecodeError as error:
            outputs.deliver_broken(self, frames, error, BatchTokenIDOutSlim.tag())
            tag, call_id = first_two(frames)
            if tag == ControlReplySlim.tag() and type(call_id) is int and call_id in self._calls:
                outputs.fail_broken(self, self._calls[call_id], error)

    def finish(self, item: Pending) -> None:
        if isinstance(item, NamedCall):
            for call_id in item.unanswered:
                del self._calls[call_id]
            item.replies.sort(key=lambda reply: reply.engine_index)
        super().finish(item)

    def _admit(self, index: int, registration: EngineCoreReadyResponse) -> None:
        self.present = dict(sorted({**self.present, index: registration}.items()))
        self._dead.discard(index)
        if len(self.present) + len(self._dead) > self.engines:
            self._dead.remove(min(self._dead))
        self._has_news = True

    def _on_exit(self, now: float) -> None:
        """The sentinel names no engine; the disconnection that goes with it does."""
        if self.settle_at < math.inf or not self.present:
            return
        if self.engines == 1:
            self.on_disconnect(next(iter(self.present)), now)
        else:
            self._start_settling(now)

    def _on_answer(self, reply: ControlReplySlim) -> None:
        call = self._calls.pop(reply.call_id, None)
        if call is None:
            said = f"success={reply.success}, {quoted(reply.message or '')}"
            what = f"a late, surplus or unsolicited answer to call {reply.call_id} ({said})"
            outputs.report_unexpected(self, what)
            return
        # The id says who answered; an engine may leave the field at its default.
        reply.engine_index = call.unanswered.pop(reply.call_id)
        call.replies.append(reply)
        if not call.unanswered:
            self.finish(call)

    def _route(self, item: Pending) -> Sequence[int] | None:
        is_assembled = len(self.present) + len(self._dead) == self.engines
        if is_assembled:
            self._check_known(item)
        candidates = [index for index in item.wanted or self.present if index in self.present]
        if isinstance(item, Stream):
            return self._route_stream(item, candidates) if is_assembled and candidates else None
        if not isinstance(item, Readiness):
            for index in candidates:
                if not takes_control(self.present[index], by_name=isinstance(item, NamedCall)):
                    raise UnsupportedError(
                        f"{item.name}: engine {index} did not declare the request type 'control', "
                        "so it would drop this without a reply"
                    )
        return candidates if len(candidates) == len(item.wanted or range(self.engines)) else None

    def _check_known(self, item: Pending) -> None:
        for index in item.wanted or ():
            if index not in self.present and index not in self._dead:
                error: type[CallError] = (
                    InvalidJobError if isinstance(item, Stream) else UnsupportedError
                )
                raise error(f"unknown engine {index}: {self._attendance()}")

    def _route_stream(self, stream: Stream, candidates: Sequence[int]) -> Sequence[int]:
        objections = {index: _objection(stream, self.present[index]) for index in candidates}
        willing = [index for index in candidates if objections[index] is None]
        if not willing:
            raise InvalidJobError(f"engine {candidates[0]}: {objections[candidates[0]]}")
        return (self._least_busy(willing),)

    def _everyone(self) -> Sequence[int]:
        return list(self.present)

    def _transmit(self, item: Pending, engines: Sequence[int]) -> Sequence[int]:
        if not isinstance(item, NamedCall):
            return [index for index in engines if self.port.send(index, item.frames)]
        type_byte, payload, *tensors = item.frames
        for index in engines:
            call_id = next(self._call_ids)
            # The payload was written with the id 0, which is its second byte.
            own_payload = payload[:1] + msgpack.packb(call_id) + payload[2:]
            if self.port.send(index, [type_byte, own_payload, *tensors]):
                self._calls[call_id], item.unanswered[call_id] = item, index
        return list(item.unanswered.values())

    def _send_abort(self, stream: Stream) -> bool:
        index = stream.sent_to[0]
        frames = self.frames_of(Abort([stream.rid]))
        return index not in self.present or self.port.send(index, frames)

    def _settle(self) -> None:
        for item in self._routed():
            if not self._leaving:
                self._fail_dead(item, "an engine")
            elif isinstance(item, TaggedCall) or self._leaving.intersection(_awaited(item)):
                self._fail_dead(item, _named(self._leaving))
        self._write_off(self._leaving)
        self._leaving.clear()
        while self._arriving:
            self._admit(*self._arriving.popitem())

    def _dead_needed_by(self, item: Pending) -> str | None:
        dead = self._dead.intersection(item.wanted or self._dead) - self._arriving.keys()
        if isinstance(item, Stream) and self.present.keys() & (item.wanted or self.present):
            return None
        return _named(dead) if dead else None

    def _attendance(self) -> str:
        count = f"{len(self.present)} of {self.engines} engines registered"
        return f"{count}: {_named(self.present)}" if self.present else count

    def _silent_engines(self, item: Pending) -> str:
        return f", none from {_named(_awaited(item))}" if isinstance(item, NamedCall) else ""


def _awaited(item: Pending) -> Collection[int]:
    return item.unanswered.values() if isinstance(item, NamedCall) else item.sent_to


def _objection(stream: Stream, registration: EngineCoreReadyResponse) -> str | None:
    capabilities = registration.capabilities
    if capabilities is not None and "add" not in capabilities.request_types:
        return "it did not declare the request type 'add'"
    if capabilities is not None and capabilities.wire_revision >= 1 and stream.has_stop_strings:
        return STOP_STRINGS_REFUSED
    return objection_to_length(stream.prompt_tokens, registration.max_model_len)


def _named(engines: Collection[int]) -> str:
    shown = ", ".join(map(str, sorted(engines)[:8])) + (", ..." if len(engines) > 8 else "")
    return f"engine {shown}"
