"""The frontend's sockets on each link, feeding a session."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import final

import zmq

from ts_wire.errors import WireError
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.protocol import handshake
from ts_wire.protocol.gateway import GatewaySession
from ts_wire.protocol.internal import InternalSession, Side
from ts_wire.protocol.pending import Frames
from ts_wire.protocol.submissions import AnySession
from ts_wire.transport.monitor import Monitor
from ts_wire.transport.problems import Problems
from ts_wire.transport.sockets import NOBLOCK, POLLIN, Socket, Sockets, events, receive, send

# A flood of outputs must leave room for timers and for other threads.
_OUTPUTS_AT_ONCE = 256
# But a dying engine's last words must be read before it counts as dead.
_OUTPUTS_WHILE_SETTLING = 1 << 16
_FINDINGS_SHOWN = 5


@final
@dataclass(frozen=True, slots=True)
class Addresses:
    """Where engines connect. The internal link has no `handshake`."""

    input: str
    output: str
    handshake: str | None = None

    def __str__(self) -> str:
        first = "" if self.handshake is None else f"handshake {self.handshake}, "
        return f"{first}input {self.input}, output {self.output}"


class Link(Problems, ABC):
    """A session's port.

    Attributes:
        readers: For each socket, in the order to read them, what takes its messages.
        unread: Sockets that may hold messages although their descriptor does not say so.
        warnings: Texts that wait for a caller's thread.
    """

    session: AnySession
    addresses: Addresses

    def __init__(self, input_kind: int, max_pending: int) -> None:
        super().__init__()
        self.sockets = sockets = Sockets()
        # Room for every call, stream and abort; ZMQ learns late how much a peer has read.
        self._input = sockets.open(input_kind, queue=6 * max_pending)
        self._output = sockets.open(zmq.PULL)
        self._monitors = [Monitor(sockets, self._input)]
        self.readers: dict[Socket, Callable[[float], None]] = {}
        self.unread: set[Socket] = set()
        self.warnings: list[str] = []

    @property
    def where(self) -> str:
        return str(self.addresses)

    @abstractmethod
    def bind(self, wanted: Addresses) -> None: ...

    @abstractmethod
    def send(self, engine: int, frames: Frames) -> bool: ...

    def recheck_input(self) -> None:
        if self._input in self.unread and not events(self._input) & POLLIN:
            self.unread.remove(self._input)

    def _read_outputs(self, now: float) -> None:
        is_settling = self.session.settle_at < math.inf
        for _ in range(_OUTPUTS_WHILE_SETTLING if is_settling else _OUTPUTS_AT_ONCE):
            frames = receive(self._output)
            if frames is None:
                return
            self.session.on_output(frames, now)
        self.unread.add(self._output)


class InternalLink(Link):
    session: InternalSession

    def __init__(self, engines: int, max_pending: int, max_model_len: int) -> None:
        super().__init__(zmq.PUSH, max_pending)
        self.session = InternalSession(self, engines, max_pending, max_model_len)
        self._monitors.append(Monitor(self.sockets, self._output))
        sides: list[Side] = ["input", "output"]
        for side, monitor in zip(sides, self._monitors, strict=True):
            self.readers[monitor.socket] = partial(self._read_changes, side, monitor)
        self.readers[self._output] = self._read_outputs

    def bind(self, wanted: Addresses) -> None:
        output = self.sockets.bind(self._output, wanted.output)
        self.addresses = Addresses(self.sockets.bind(self._input, wanted.input), output)

    def send(self, engine: int, frames: Frames) -> bool:
        if send(self._input, frames):
            return True
        # With no peer left this counts as sent: the monitor is about to say why.
        news = self._monitors[0].socket
        self.unread.add(news)
        return bool(events(news) & POLLIN)

    def _read_changes(self, side: Side, monitor: Monitor, now: float) -> None:
        for departed in monitor.changes():
            if departed is None:
                self.session.on_connect(side)
            else:
                self.session.on_disconnect(side, now)


class GatewayLink(Link):
    session: GatewaySession

    def __init__(self, engines: int, max_pending: int) -> None:
        super().__init__(zmq.ROUTER, max_pending)
        self.session = GatewaySession(self, engines, max_pending)
        self._handshake = self.sockets.open(zmq.ROUTER)
        self._engine_on: dict[int, int] = {}
        self.readers = {
            self._monitors[0].socket: self._read_changes,
            self._output: self._read_outputs,
            self._handshake: self._read_greetings,
            self._input: self._read_registrations,
        }

    def bind(self, wanted: Addresses) -> None:
        input = self.sockets.bind(self._input, wanted.input)
        output = self.sockets.bind(self._output, wanted.output)
        meeting = self.sockets.bind(self._handshake, wanted.handshake or "")
        self.addresses = Addresses(input, output, meeting)

    def send(self, engine: int, frames: Frames) -> bool:
        # Sending can swallow the signal that a registration has come.
        self.unread.add(self._input)
        return send(self._input, [handshake.identity_of(engine), *frames])

    def _read_changes(self, now: float) -> None:
        for departed in self._monitors[0].changes():
            if departed in self._engine_on:
                self.session.on_disconnect(self._engine_on.pop(departed), now)

    def _read_greetings(self, now: float) -> None:
        while (frames := receive(self._handshake)) is not None:
            try:
                index = handshake.index_of(frames[0])
                if handshake.is_hello(frames[1:]):
                    self.session.check_room_for(index)
                    answer = handshake.invitation(self.addresses.input, self.addresses.output)
                    send(self._handshake, [frames[0], answer])
            except WireError as error:
                self.report(error)

    def _read_registrations(self, now: float) -> None:
        while events(self._input) & POLLIN:
            identity, *frames = self._input.recv_multipart(NOBLOCK, copy=False)
            # Descriptors are reused, so the end of the last connection on this one comes first.
            self._read_changes(now)
            try:
                index = handshake.index_of(identity.bytes)
                registration = EngineCoreReadyResponse.decode_frames([f.bytes for f in frames])
                self.session.on_registration(index, registration, now)
            except WireError as error:
                self.report(error)
                continue
            self._compare(index, registration)
            self._track(index, int(frames[0].get(zmq.SRCFD)), now)

    def _track(self, index: int, descriptor: int, now: float) -> None:
        self._engine_on = {fd: each for fd, each in self._engine_on.items() if each != index}
        if descriptor in self._engine_on:
            self.session.on_disconnect(self._engine_on.pop(descriptor), now)
        if descriptor in self._monitors[0].descriptors:
            self._engine_on[descriptor] = index
        else:
            self.session.on_disconnect(index, now)

    def _compare(self, index: int, registration: EngineCoreReadyResponse) -> None:
        from ts_wire.schema import compare_registration

        findings = compare_registration(registration)
        if findings and len(self.warnings) < self.session.engines:
            shown = "; ".join(map(str, findings[:_FINDINGS_SHOWN]))
            rest = len(findings) - _FINDINGS_SHOWN
            more = f"; and {rest:,} more" if rest > 0 else ""
            self.warnings.append(f"engine {index} differs from this library: {shown}{more}")
