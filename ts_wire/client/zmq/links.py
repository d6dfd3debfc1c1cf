"""The frontend's sockets, feeding a session: what both links share, and the internal link."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import zmq

from ts_wire.client.native import socket_calls
from ts_wire.client.session.internal import InternalSession
from ts_wire.client.session.submissions import AnySession
from ts_wire.client.zmq.outbox import MESSAGES_IN_ZMQ, Outbox
from ts_wire.codec.limits import Limits
from ts_wire.protocol.errors import AddressError
from ts_wire.protocol.multipart import Frames
from ts_wire.sockets import descriptors
from ts_wire.sockets.addresses import Addresses, is_wildcard
from ts_wire.sockets.context import LINGER_SECONDS, POLLIN, Socket, Sockets
from ts_wire.sockets.monitor import Monitor
from ts_wire.sockets.problems import Problems

# A flood of outputs must leave room for timers and for the callers' requests.
_OUTPUTS_AT_ONCE = 256
# But a dying engine's last words must be read before it counts as dead.
_LAST_WORDS = 1 << 16
_OUTPUTS_IN_ZMQ = 128
# What a client's own sockets take, and then each engine's connections.
_OWN_DESCRIPTORS, _DESCRIPTORS_PER_ENGINE = 24, 3
_INSPECTION_SECONDS = 2.0
_FLUSH_SECONDS = 0.005


class Link(Problems, ABC):
    """A session's port. Once it is bound, only the I/O thread touches it.

    Attributes:
        readers: For each socket's descriptor, in the order to read them, what takes its news.
        unread: The descriptors of sockets that may hold news, whether they say so or not.
        warnings: Texts that wait for a caller's thread.
    """

    session: AnySession
    addresses: Addresses

    def __init__(self, input_kind: int, engines: int, max_pending: int) -> None:
        super().__init__()
        self._connections_needed = _DESCRIPTORS_PER_ENGINE * engines
        self._shortage = descriptors.make_room(_OWN_DESCRIPTORS + self._connections_needed)
        if self._shortage is not None:
            raise AddressError(self._shortage)
        calls = socket_calls()
        self._events, self._receive = calls.events, calls.receive_with_source
        self.sockets = sockets = Sockets()
        self._input = sockets.open(input_kind, queue=MESSAGES_IN_ZMQ)
        self._output = sockets.open(zmq.PULL)
        self._output.set(zmq.RCVHWM, _OUTPUTS_IN_ZMQ)
        self._input_descriptor = self._input.fileno()
        # Room for every call, stream and abort, and for as many that have ended unread.
        self._outbox = Outbox(self._input, 6 * max_pending)
        self.has_room = self._outbox.has_room
        self._inputs, self._outputs = Monitor(sockets, self._input), Monitor(sockets, self._output)
        self._bound: dict[Monitor, str] = {}
        self._wildcards: set[str] = set()
        self._inspect_at = 0.0
        self.readers: dict[int, Callable[[float], object]] = {}
        self.unread: set[int] = set()
        self.warnings: list[str] = []

    @property
    def where(self) -> str:
        return str(self.addresses)

    @abstractmethod
    def bind(self, wanted: Addresses) -> None: ...

    @abstractmethod
    def send(self, engine: int, frames: Frames) -> None: ...

    @abstractmethod
    def _on_output_change(self, departed: int | None, now: float) -> None: ...

    def obstacles(self) -> list[str]:
        found = [] if self._shortage is None else [self._shortage]
        if self._wildcards and not any(monitor.peers for monitor in self._bound):
            found.append("the addresses give this host's name, which the engines must resolve")
        return found

    def follow_up(self, now: float) -> float:
        """Do what is due after a turn's work, and return when to come back at the latest."""
        if now >= self._inspect_at:
            self._inspect_at = now + _INSPECTION_SECONDS
            self._inspect()
        if self._outbox.queues:
            self._outbox.flush()
            self.unread.add(self._input_descriptor)
        if self._input_descriptor in self.unread and not self._events(self._input) & POLLIN:
            self.unread.remove(self._input_descriptor)
        # Sending to one engine can swallow the signal that another has room again.
        return now + _FLUSH_SECONDS if self._outbox.queues else self._inspect_at

    def close(self) -> None:
        deadline = time.monotonic() + LINGER_SECONDS
        while self._outbox.queues and time.monotonic() < deadline:
            zmq.zmq_poll([(self._input_descriptor, POLLIN)], 1)
            self._outbox.flush()
        self.sockets.close()

    def let_go(self) -> None:
        """In a forked child: leave the ports and connections to the parent alone."""
        for monitor, address in self._bound.items():
            for descriptor in monitor.listeners | monitor.descriptors:
                descriptors.let_go(descriptor, address)

    def _bind(self, socket: Socket, monitor: Monitor, address: str) -> str:
        bound = self._bound[monitor] = self.sockets.bind(socket, address)
        monitor.note_listener()
        if is_wildcard(address):
            self._wildcards.add(bound)
        return bound

    def _inspect(self) -> None:
        for descriptor in self._inputs.descriptors:
            descriptors.hang_up_if_vanished(descriptor, self.addresses.input)
        missing = self.session.engines - self._outputs.peers
        shortage = descriptors.make_room(_DESCRIPTORS_PER_ENGINE * missing) if missing > 0 else None
        if shortage is not None and self._shortage is None:
            self.report(AddressError(shortage))
        self._shortage = shortage

    def _read_outputs(self, now: float, most: int = _OUTPUTS_AT_ONCE) -> None:
        for _ in range(_LAST_WORDS if self.session.settle_at < math.inf else most):
            message = self._receive(self._output)
            if message is None:
                return
            self._outputs.confirm(message[0])
            self.session.on_output(message[1], now, message[0])
        self.unread.add(self._output.fileno())

    def _read_output_changes(self, now: float) -> None:
        for departed in self._outputs.changes():
            if departed is not None:
                self._read_outputs(now, _LAST_WORDS)
            self._on_output_change(departed, now)


class InternalLink(Link):
    session: InternalSession

    def __init__(self, engines: int, max_pending: int, limits: Limits, max_model_len: int) -> None:
        super().__init__(zmq.PUSH, engines, max_pending)
        self.session = InternalSession(self, engines, max_pending, limits, max_model_len)
        self.readers = {
            self._inputs.socket.fileno(): self._read_input_changes,
            self._outputs.socket.fileno(): self._read_output_changes,
            self._output.fileno(): self._read_outputs,
            self._input.fileno(): self._take_signal,
        }

    def bind(self, wanted: Addresses) -> None:
        output = self._bind(self._output, self._outputs, wanted.output)
        self.addresses = Addresses(self._bind(self._input, self._inputs, wanted.input), output)

    def send(self, engine: int, frames: Frames) -> None:
        self._outbox.put(engine, frames)

    def _take_signal(self, now: float) -> None:
        """This socket receives nothing. It signals when there is room for the outbox again."""
        self._events(self._input)

    def _read_input_changes(self, now: float) -> None:
        for departed in self._inputs.changes():
            if departed is None:
                self.session.on_connect("input")
            else:
                self._outbox.discard(0)
                self.session.on_disconnect("input", now)

    def _on_output_change(self, departed: int | None, now: float) -> None:
        if departed is None:
            self.session.on_connect("output")
        else:
            self.session.on_disconnect("output", now, departed)
