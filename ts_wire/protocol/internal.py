"""The frontend of the internal link, where only connections tell who is there."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

from ts_wire.errors import DecodeError
from ts_wire.messages.control_families import ControlOutput
from ts_wire.messages.internal import AbortReq, BatchTokenIDOut
from ts_wire.protocol import outputs
from ts_wire.protocol.errors import InvalidJobError, UnsupportedError
from ts_wire.protocol.pending import Frames, NamedCall, Pending, Stream, snapshot
from ts_wire.protocol.rows import rows_of
from ts_wire.protocol.session import Port, Session
from ts_wire.rules.requests import objection_to_length
from ts_wire.wire import Message

Side: TypeAlias = Literal["input", "output"]


class InternalSession(Session):
    """One connection takes every request, and up to `engines` connections answer."""

    def __init__(self, port: Port, engines: int, max_pending: int, max_model_len: int = 0) -> None:
        super().__init__(port, engines, max_pending)
        self._ranks = range(engines)
        self._max_model_len = max_model_len
        self._open: dict[Side, int] = {"input": 0, "output": 0}
        self._emptied: set[Side] = set()
        self._outputs_needed = 0
        self._has_lost = False

    def frames_of(self, request: Message) -> Frames:
        return snapshot(request.encode_frames())

    def place(self, devices: Sequence[int]) -> int:
        """Pick one of `devices` now: on this link the choice travels in the message."""
        for rank in devices:
            if rank not in self._ranks:
                last = self.engines - 1
                raise InvalidJobError(f"unknown engine {rank}: the ranks are 0 to {last}")
        return self._least_busy(devices)

    def on_connect(self, side: Side) -> None:
        self._open[side] += 1
        self._has_news = True

    def on_disconnect(self, side: Side, now: float) -> None:
        self._open[side] -= 1
        if side == "output":
            if self._open[side] >= self.engines:
                return
            self._outputs_needed = max(self._outputs_needed, self._open[side] + 1)
        self._emptied.update(each for each, count in self._open.items() if not count)
        self._has_lost = True
        self._start_settling(now)

    def on_output(self, frames: Frames, now: float) -> None:
        try:
            output = Message.decode_frames(frames)
            if isinstance(output, ControlOutput):
                outputs.deliver_reply(self, output, frames)
            elif isinstance(output, BatchTokenIDOut):
                outputs.deliver_rows(self, rows_of(output), now)
            else:
                outputs.report_unexpected(self, f"an unsolicited {output.tag()}")
        except DecodeError as error:
            outputs.deliver_broken(self, frames, error, BatchTokenIDOut.tag())

    def reset(self, reply_type: type[ControlOutput] | None) -> int:
        if reply_type is None and self.settle_at == math.inf:
            # What left may have been no rank at all, but some other program.
            self._outputs_needed = 0
        return super().reset(reply_type)

    def _is_complete(self) -> bool:
        return self._open["input"] > 0 and self._open["output"] >= self._outputs_needed

    def _route(self, item: Pending) -> Sequence[int] | None:
        if isinstance(item, NamedCall):
            raise UnsupportedError(
                f"{item.name}: the internal link has no calls by name; submit a ControlRequest"
            )
        engines: Sequence[int] = self._ranks
        if isinstance(item, Stream):
            objection = objection_to_length(item.prompt_tokens, self._max_model_len)
            if objection is not None:
                raise InvalidJobError(objection)
            # The controller picks the rank of a request that is not pinned.
            engines = item.wanted or (-1,)
        return engines if self._is_complete() else None

    def _everyone(self) -> Sequence[int]:
        return self._ranks

    def _transmit(self, item: Pending, engines: Sequence[int]) -> Sequence[int]:
        return engines if self.port.send(0, item.frames) else ()

    def _send_abort(self, stream: Stream) -> bool:
        return not self._open["input"] or self.port.send(0, [AbortReq(rid=stream.rid).encode()])

    def _settle(self) -> None:
        for item in self._routed():
            self._fail_dead(item, "an engine")
        if len(self._emptied) == len(self._open):
            self._write_off(self._ranks)
            self._outputs_needed = 0
        self._emptied.clear()

    def _dead_needed_by(self, item: Pending) -> str | None:
        return "an engine" if self._has_lost and not self._is_complete() else None

    def _attendance(self) -> str:
        if not self._open["input"]:
            return "no engine is connected"
        return f"{self._open['output']} of {self.engines} engines connected"
