"""The frontend of the gateway link, where engines register and calls can have ids."""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, final

import msgpack

from ts_wire.client.session import outputs
from ts_wire.client.session.base import Session
from ts_wire.client.session.delivery import Dispatcher
from ts_wire.client.session.fleet import Fleet, named
from ts_wire.client.session.pending import NamedCall, Pending, Readiness, Stream, TaggedCall
from ts_wire.client.session.port import Port
from ts_wire.client.session.results import as_named_reply, as_tagged_reply
from ts_wire.codec.limits import DEFAULT_LIMITS, Limits
from ts_wire.errors import DecodeError
from ts_wire.frames import Abort, EngineDead, decode_output, encode_request
from ts_wire.messages.calls import ControlReplySlim
from ts_wire.messages.control_families import ControlOutput
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.messages.outputs import BatchTokenIDOutSlim, columns_of_slim
from ts_wire.protocol.errors import CallError, UnexpectedMessageError
from ts_wire.protocol.multipart import Frames, snapshot
from ts_wire.protocol.rows import slim_batch
from ts_wire.protocol.salvage import first_two
from ts_wire.text import quoted

# The two connections of an engine whose host has vanished can end this far apart.
_DEPARTURE_SECONDS = 30.0


@final
class GatewaySession(Session):
    """Serves the first `engines` indexes that register, and whoever replaces one of them."""

    def __init__(
        self, port: Port, engines: int, max_pending: int, limits: Limits = DEFAULT_LIMITS
    ) -> None:
        super().__init__(port, engines, max_pending, limits)
        self.fleet = Fleet(engines)
        self._dispatcher = Dispatcher(self, slim_batch([]), columns_of_slim, may_be_ragged=False)
        self._leaving: set[int] = set()
        self._calls: dict[int, NamedCall] = {}
        self._call_ids = itertools.count(1)
        # For each output connection, its engines. They show from whose calls and jobs it answers.
        self._heard_on: dict[int, set[int]] = {}
        self._outputs_open = 0
        # Open connections that were last heard from an engine which has left.
        self._outlived: set[int] = set()
        self._left_at = -math.inf
        # A connection of an unknown engine has broken, and these items are suspects. If an engine
        # leaves next, the connection was its own, and they are cleared.
        self._maybe_spared: list[Pending] = []

    def frames_of(self, request: Any) -> Frames:
        return snapshot(encode_request(request))

    def check(self, stream: Stream) -> None:
        self.fleet.check(stream)

    def on_registration(
        self, index: int, registration: EngineCoreReadyResponse, now: float
    ) -> None:
        self._has_news = True
        self.fleet.vet(index, registration)
        if index in self.fleet.present:
            reason = "it has restarted, or two engines share that index"
            self.port.report(UnexpectedMessageError(f"engine {index} registered again: {reason}"))
            self.on_disconnect(index, now)
        self.fleet.arriving[index] = registration
        if self.settle_at == math.inf:
            self._welcome()

    def on_disconnect(self, index: int, now: float) -> None:
        if self.fleet.remove(index):
            self._leaving.add(index)
            self._left_at = now
            self._start_settling(now)
            self.roster.leave(index)
            while self._maybe_spared:
                self._agenda.acquit(self._maybe_spared.pop())

    def on_output_opened(self) -> None:
        self._outputs_open += 1

    def on_output_lost(self, connection: int, now: float) -> None:
        """An output connection has closed, and all that came on it has been read."""
        self._outputs_open -= 1
        self._outlived.discard(connection)
        engines = self._heard_on.pop(connection, None)
        self._write_off()
        if engines:
            self._suspect(self._awaiting(engines), now)
        elif now > self._left_at + _DEPARTURE_SECONDS and (
            engines is not None or self._outputs_open < len(self.fleet.present)
        ):
            unheard = set(self.fleet.present).difference(*self._heard_on.values())
            self._maybe_spared = self._awaiting(unheard)
            self._suspect(self._maybe_spared, now)

    def on_output(self, frames: Frames, now: float, connection: int = -1) -> None:
        try:
            output = self._dispatcher.scan(frames) or decode_output(frames, limits=self.limits)
            if isinstance(output, ControlOutput):
                if outputs.deliver_reply(self, output, frames):
                    self._heard_on.setdefault(connection, set())
            elif isinstance(output, ControlReplySlim):
                self._on_answer(output, connection)
            elif isinstance(output, EngineDead):
                self._on_exit(now)
            elif (stream := self._dispatcher.deliver(self, output, now)) is not None:
                self._heard_on.setdefault(connection, set()).update(stream.sent_to)
        except DecodeError as error:
            outputs.deliver_broken(self, frames, error, BatchTokenIDOutSlim.tag())
            tag, call_id = first_two(frames)
            if tag == ControlReplySlim.tag() and type(call_id) is int and call_id in self._calls:
                outputs.fail_broken(self, self._calls[call_id], error)

    def _welcome(self) -> None:
        for index in self.fleet.welcome():
            self.roster.join(index)
        self._write_off()

    def _write_off(self) -> None:
        """Stop waiting for the replies of engines that have left, unless those can still come."""
        if not self._has_surplus_output():
            for lane in self.lanes.values():
                lane.write_off()
            self._has_news = True

    def _has_surplus_output(self) -> bool:
        if self._outputs_open > len(self.fleet.present) + len(self.fleet.arriving):
            return True
        return not all(self._heard_on[connection] for connection in self._outlived)

    def _on_exit(self, now: float) -> None:
        """`EngineDead` does not say who is exiting. The connection that closes next does."""
        if self.settle_at < math.inf or not self.fleet.present:
            return
        if self.engines == 1:
            self.on_disconnect(next(iter(self.fleet.present)), now)
        else:
            self._start_settling(now)

    def _on_answer(self, reply: ControlReplySlim, connection: int) -> None:
        call = self._calls.pop(reply.call_id, None)
        if call is None:
            said = f"success={reply.success}, {quoted(reply.message or '')}"
            what = f"a late, surplus or unsolicited answer to call {reply.call_id} ({said})"
            outputs.report_unexpected(self, what)
            return
        # The id says who answered; an engine may leave the field at its default.
        reply.engine_index = call.unanswered.pop(reply.call_id)
        self._heard_on.setdefault(connection, set()).add(reply.engine_index)
        call.replies.append(reply)
        if not call.unanswered:
            self.finish(call)

    def _gather_replies(self, call: Pending) -> Sequence[int | None]:
        if type(call) is NamedCall:
            for call_id in call.unanswered:
                del self._calls[call_id]
            call.replies.sort(key=lambda reply: reply.engine_index)
            senders = [reply.engine_index for reply in call.replies]
            if (cls := call.reply_type) is not None:
                call.replies[:] = [as_tagged_reply(each.outcome(), cls) for each in call.replies]
            return senders
        if type(call) is TaggedCall and call.says_who:
            call.replies[:] = map(as_named_reply, call.replies, call.sent_to)
            return call.sent_to[: len(call.replies)]
        return super()._gather_replies(call)

    def _route(self, item: Pending) -> Sequence[int] | None:
        if type(item) is not Stream:
            return self.fleet.for_call(item)
        willing = self.fleet.for_job(item, self.roster.newcomers)
        if len(willing) > 1:
            return (self._least_busy(willing),)
        return willing or None

    def _everyone(self) -> Sequence[int]:
        return self.fleet.indexes

    def _transmit(self, item: Pending, engines: Sequence[int]) -> bool:
        port, frames = self.port, item.frames
        for index in engines:
            if not port.has_room(index, frames):
                return False
        for index in engines:
            port.send(index, self._with_id(item, index) if type(item) is NamedCall else frames)
        return True

    def _with_id(self, call: NamedCall, index: int) -> Frames:
        call_id = next(self._call_ids)
        self._calls[call_id], call.unanswered[call_id] = call, index
        type_byte, payload, *tensors = call.frames
        # The payload was written with the id 0, which is its second byte.
        return [type_byte, payload[:1] + msgpack.packb(call_id) + payload[2:], *tensors]

    def _renamed(self, frames: Frames, rid: str) -> Frames:
        request = TokenizedGenerateReqInput.decode_frames(frames[1:])
        request.rid = rid
        return self.frames_of(request)

    def _send_abort(self, wire_id: str, engines: Sequence[int]) -> bool:
        frames = self.frames_of(Abort([wire_id]))
        present = [index for index in engines if index in self.fleet.present]
        reachable = [index for index in present if self.port.has_room(index, frames)]
        for index in reachable:
            self.port.send(index, frames)
        return reachable == present

    def _awaiting(self, engines: set[int]) -> list[Pending]:
        return [
            item for item in self._agenda.routed() if not engines.isdisjoint(self._awaited(item))
        ]

    def _awaited(self, item: Pending) -> Collection[int]:
        if type(item) is TaggedCall:
            return item.wanted or [*self.fleet.present, *self._leaving]
        return item.unanswered.values() if type(item) is NamedCall else item.sent_to

    def _settle(self) -> None:
        leaving = self._leaving
        for item in self._awaiting(leaving) if leaving else self._agenda.routed():
            self.fail(item, self._death(item, named(leaving) if leaving else "an engine"))
        for lane in self.lanes.values():
            lane.departed |= leaving
        for connection, engines in self._heard_on.items():
            if engines & leaving:
                engines -= leaving
                self._outlived.add(connection)
        leaving.clear()
        self.roster.review()
        self._welcome()

    def _hindrance(self, item: Pending) -> CallError | None:
        dead = set() if type(item) is Readiness else self.fleet.dead_needed_by(item)
        return self._death(item, named(dead)) if dead else None

    def _attendance(self) -> str:
        newcomers = self.roster.newcomers.items()
        waiting = [
            f"engine {index} missed {missed} and is not admitted" for index, missed in newcomers
        ]
        is_short = len(self.fleet.present) < self.engines
        obstacles = self.port.obstacles() if is_short else []
        return "; ".join([*self.fleet.attendance(), *waiting[:8], *obstacles])

    def _silent_engines(self, item: Pending) -> str:
        return f", none from {named(self._awaited(item))}" if type(item) is NamedCall else ""
