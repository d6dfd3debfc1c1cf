"""The frontend of the internal link, where only connections tell who is there."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias, final

from ts_wire.client.session import outputs
from ts_wire.client.session.base import Session
from ts_wire.client.session.delivery import Dispatcher
from ts_wire.client.session.pending import Pending, Readiness, Stream
from ts_wire.client.session.port import Port
from ts_wire.codec.limits import DEFAULT_LIMITS, Limits
from ts_wire.errors import DecodeError
from ts_wire.messages.control_families import ControlOutput
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.internal import AbortReq, BatchTokenIDOut
from ts_wire.protocol.errors import CallError, InvalidJobError, SurplusEngineError
from ts_wire.protocol.multipart import Frames, snapshot
from ts_wire.protocol.rows import columns_of_full, full_batch
from ts_wire.rules.requests import objection_to_length
from ts_wire.wire import Message

Side: TypeAlias = Literal["input", "output"]

# Stands for the rank of a request that is not pinned, which the controller picks.
ANY_RANK = -1


@final
class InternalSession(Session):
    """One connection takes every request, and up to `engines` connections answer.

    ZMQ would deal the requests out in turn among several connections, so nothing new is sent while
    there is more than one.
    """

    def __init__(
        self,
        port: Port,
        engines: int,
        max_pending: int,
        limits: Limits = DEFAULT_LIMITS,
        max_model_len: int = 0,
    ) -> None:
        super().__init__(port, engines, max_pending, limits)
        self._dispatcher = Dispatcher(self, full_batch([]), columns_of_full, may_be_ragged=True)
        self._ranks = range(engines)
        self._max_model_len = max_model_len
        self._open: dict[Side, int] = {"input": 0, "output": 0}
        # The sides on which no connection was left during the latest loss.
        self._emptied: set[Side] = set()
        # After a rank has left: how many output connections show that it is back.
        self._outputs_needed = 0
        self._has_lost = False
        # The connections that have brought replies or tokens, and so belong to ranks.
        self._heard: set[int] = set()
        # Those of them that have answered no call since the last loss, and may be a dead engine's.
        self._outlived: set[int] = set()
        # Requests that were aborted while the engine may have been out of reach.
        self._orphans: set[str] = set()

    def frames_of(self, request: Message) -> Frames:
        return snapshot(request.encode_frames())

    def place(self, devices: Sequence[int]) -> int:
        """Pick one of `devices` now: on this link the choice travels in the message."""
        for rank in devices:
            if rank not in self._ranks:
                last = self.engines - 1
                raise InvalidJobError(f"unknown engine {rank}: the ranks are 0 to {last}")
        return devices[0] if len(devices) == 1 else self._least_busy(devices)

    def check(self, stream: Stream) -> None:
        objection = objection_to_length(stream.prompt_tokens, self._max_model_len)
        if objection is not None:
            raise InvalidJobError(objection)

    def on_connect(self, side: Side) -> None:
        self._open[side] += 1
        self._has_news = True
        if side == "input" and self._open[side] > 1:
            self.port.report(self._surplus("an engine connected"))
            for item in self._agenda.routed():
                if type(item) is not Stream:
                    self.fail(item, self._surplus(item.name))
        elif side == "output" and self._open[side] == self.engines + 1:
            expected = f"the client expects {self.engines} (engines), and counts so many replies"
            self.port.report(SurplusEngineError(f"one rank too many has connected: {expected}"))
        if self.settle_at == math.inf:
            self._note_arrival()

    def on_disconnect(self, side: Side, now: float, connection: int = -1) -> None:
        self._open[side] -= 1
        self._has_news = True
        if side == "output":
            was_heard, has_outlived = connection in self._heard, connection in self._outlived
            self._heard.discard(connection)
            self._outlived.discard(connection)
            if self._open[side] >= self.engines:
                # Either it was no rank, or the rank has connected anew already.
                if was_heard:
                    self._suspect(self._agenda.routed(), now)
                return
            if not has_outlived:
                self._outputs_needed = max(self._outputs_needed, self._open[side] + 1)
        self._emptied.update(each for each, count in self._open.items() if not count)
        self._has_lost = True
        self._start_settling(now)
        if None in self.roster:
            self.roster.leave(None)

    def on_output(self, frames: Frames, now: float, connection: int = -1) -> None:
        changes = len(self.changed)
        try:
            scanned = self._dispatcher.scan(frames)
            output = scanned or Message.decode_frames(frames, limits=self.limits)
            if scanned or isinstance(output, BatchTokenIDOut):
                if self._dispatcher.deliver(self, output, now):
                    self._heard.add(connection)
            elif isinstance(output, ControlOutput):
                if (lane := self.lanes.get(output.tag())) is not None and lane.call is not None:
                    self._outlived.discard(connection)
                if outputs.deliver_reply(self, output, frames):
                    self._heard.add(connection)
            else:
                outputs.report_unexpected(self, f"an unsolicited {output.tag()}")
        except DecodeError as error:
            outputs.deliver_broken(self, frames, error, BatchTokenIDOut.tag())
        if len(self.changed) > changes:
            self._heard.add(connection)

    def on_rows_of_aborted(self, wire_ids: list[str]) -> None:
        for wire_id in self._orphans.intersection(wire_ids) if self._open["input"] else ():
            self._orphans.remove(wire_id)
            self._send_abort(wire_id, ())

    def reset(self, reply_type: type[ControlOutput] | None) -> int:
        if reply_type is None and self.settle_at == math.inf:
            # What left may have been no rank at all, but some other program.
            self._outputs_needed = 0
            self._note_arrival()
        return super().reset(reply_type)

    def _is_complete(self) -> bool:
        return self._open["input"] == 1 and self._open["output"] >= self._outputs_needed

    def _note_arrival(self) -> None:
        if None not in self.roster and self._is_complete():
            self.roster.join(None)

    def _route(self, item: Pending) -> Sequence[int] | None:
        engines: Sequence[int] = self._ranks
        if type(item) is Stream:
            self.check(item)
            engines = item.wanted or (ANY_RANK,)
        return engines if self._is_complete() else None

    def _everyone(self) -> Sequence[int]:
        return self._ranks

    def _transmit(self, item: Pending, engines: Sequence[int]) -> bool:
        if not self.port.has_room(0, item.frames):
            return False
        self.port.send(0, item.frames)
        return True

    def _renamed(self, frames: Frames, rid: str) -> Frames:
        request = TokenizedGenerateReqInput.decode_frames(frames)
        request.rid = rid
        return self.frames_of(request)

    def _send_abort(self, wire_id: str, engines: Sequence[int]) -> bool:
        frames = [AbortReq(rid=wire_id).encode()]
        if not self.port.has_room(0, frames):
            return False
        # ZMQ deals messages out in turn, so this reaches each connected engine once.
        for _ in range(self._open["input"]):
            self.port.send(0, frames)
        return True

    def _settle(self) -> None:
        self._orphans &= self.ids.aborted.keys()
        self._orphans.update(self.ids.running, self.ids.renamed)
        for item in self._agenda.routed():
            self.fail(item, self._death(item, "an engine"))
        self._doubt_lanes()
        self._outlived = set(self._heard)
        if len(self._emptied) == len(self._open):
            self._outputs_needed = 0
        self._emptied.clear()
        self._note_arrival()

    def _has_surplus_output(self) -> bool:
        # Counting is not enough, since an engine may answer for all its ranks on one connection.
        return self._open["output"] > self.engines or bool(self._outlived)

    def _hindrance(self, item: Pending) -> CallError | None:
        if type(item) is Readiness or self._is_complete():
            return None
        if self._open["input"] > 1:
            return self._surplus(item.name)
        return self._death(item, "an engine") if self._has_lost else None

    def _surplus(self, what: str) -> SurplusEngineError:
        return SurplusEngineError(f"{what}: {self._attendance()} ({self.port.where})")

    def _attendance(self) -> str:
        inputs = self._open["input"]
        if inputs > 1:
            return (
                f"{inputs} engines are connected to the input, and each would get only some of "
                "the requests: stop all but one, or give each a client of its own"
            )
        count = f"{self._open['output']} of {self.engines} engines connected"
        return "; ".join([count if inputs else "no engine is connected", *self.port.obstacles()])
