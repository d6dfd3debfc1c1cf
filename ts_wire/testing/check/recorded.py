"""Turns a recording or capture into steps that can be played again."""

import contextlib
from collections.abc import Sequence

from ts_wire.capture import Capture, CapturedMessage
from ts_wire.errors import DecodeError
from ts_wire.frames import ABORT, ADD, CONTROL, ENCODE
from ts_wire.messages.calls import ControlCall, ControlReplySlim
from ts_wire.messages.control_families import ControlRequest
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.messages.internal import BatchTokenIDOut, LoadSnapshot
from ts_wire.messages.outputs import BatchTokenIDOutSlim
from ts_wire.protocol.errors import MisuseError
from ts_wire.protocol.registrations import foreign_engine
from ts_wire.protocol.salvage import first_two
from ts_wire.testing.check import reading
from ts_wire.testing.check.playback import Milestone, Step


def recorded_steps(capture: Capture, is_gateway: bool) -> list[Step]:
    """Return a capture's requests, each to be sent once the engine has got as far as it had then.

    Raises:
        MisuseError: It is damaged, has no requests, or is of another link or protocol.
    """
    requests: list[tuple[CapturedMessage, list[Milestone]]] = []
    progress = _Progress(is_gateway)
    for number, message in enumerate(capture, 1):
        if message.socket is None:
            raise MisuseError(f"message {number} of the recording names no socket")
        if message.socket == "output":
            with contextlib.suppress(DecodeError):
                progress.receive(reading.output_in(message.frames, is_gateway))
        elif message.socket != "input" or not message.frames:
            continue
        elif message.sender == "engine":
            with contextlib.suppress(DecodeError):
                if name := foreign_engine(EngineCoreReadyResponse.decode_frames(message.frames)):
                    raise MisuseError(f"the recording is of {name}, which speaks another protocol")
        # A capture may also hold a controller's copies to its ranks, or another frontend.
        elif not requests or message.address == requests[0][0].address:
            requests.append((message, progress.send(len(requests), message.frames)))
    # A replay of what is left might seem to confirm a fix.
    for finding in capture.findings:
        if finding.is_fault:
            raise MisuseError(f"the recording cannot be replayed whole: {finding.text}")
    if not requests:
        raise MisuseError("the recording holds no requests to an engine")
    was_gateway = any(_is_of_gateway(message) for message, _ in requests)
    if was_gateway != is_gateway:
        link = "gateway" if was_gateway else "internal"
        raise MisuseError(f"the recording is of the {link} link, so replay it on that one")
    return [
        Step(number, message.frames, message.engine, after, runs_to_end=number in progress.ended)
        for number, (message, after) in enumerate(requests)
        # The frontend passes these on to its controller. They are stale, and ask for nothing.
        if is_gateway or first_two(message.frames)[0] != LoadSnapshot.tag()
    ]


def _is_of_gateway(message: CapturedMessage) -> bool:
    has_type_byte = len(message.frames) > 1 and message.frames[0] in (ADD, ABORT, CONTROL, ENCODE)
    return has_type_byte or message.engine is not None


class _Progress:
    """Notes which recorded requests had been answered before each later one."""

    def __init__(self, is_gateway: bool) -> None:
        self.ended: set[int] = set()
        self._is_gateway = is_gateway
        self._reached: list[Milestone] = []
        self._jobs: dict[str, int] = {}
        self._begun: set[int] = set()
        self._calls: dict[type | int, list[int]] = {}

    def send(self, number: int, frames: Sequence[bytes]) -> list[Milestone]:
        request = reading.request_in(frames, self._is_gateway)
        if isinstance(request, TokenizedGenerateReqInput):
            self._jobs[str(request.rid)] = number
        elif isinstance(request, ControlCall | ControlRequest):
            key = request.call_id if isinstance(request, ControlCall) else request.reply_type()
            self._calls.setdefault(key, []).append(number)
        reached, self._reached = self._reached, []
        return reached

    def receive(self, output: object) -> None:
        if isinstance(output, BatchTokenIDOutSlim | BatchTokenIDOut):
            for rid, reason in zip(output.rids or (), output.finished_reasons, strict=False):
                if (number := self._jobs.get(rid)) is None:
                    continue
                if reason:
                    self.ended.add(self._jobs.pop(rid))
                if reason or number not in self._begun:
                    self._begun.add(number)
                    self._reached.append(Milestone(number, "ended" if reason else "begun"))
            return
        key = output.call_id if isinstance(output, ControlReplySlim) else type(output)
        if waiting := self._calls.get(key):
            self._reached.append(Milestone(waiting.pop(0), "begun"))
