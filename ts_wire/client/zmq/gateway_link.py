"""The frontend's sockets on the gateway link, where engines shake hands and register."""

import zmq

from ts_wire.client.session.gateway import GatewaySession
from ts_wire.client.zmq.links import Link
from ts_wire.codec.limits import Limits
from ts_wire.errors import WireError
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.protocol import handshake
from ts_wire.protocol.errors import UnsupportedError
from ts_wire.protocol.multipart import Frames
from ts_wire.sockets.addresses import Addresses
from ts_wire.sockets.greeting import greet
from ts_wire.sockets.monitor import Monitor

_FINDINGS_SHOWN = 5


class GatewayLink(Link):
    session: GatewaySession

    def __init__(self, engines: int, max_pending: int, limits: Limits) -> None:
        super().__init__(zmq.ROUTER, engines, max_pending)
        self.session = GatewaySession(self, engines, max_pending, limits)
        self._handshake = self.sockets.open(zmq.ROUTER)
        self._greeters = Monitor(self.sockets, self._handshake)
        self._engine_on: dict[int, int] = {}
        self.readers = {
            self._inputs.socket.fileno(): self._read_input_changes,
            self._outputs.socket.fileno(): self._read_output_changes,
            self._output.fileno(): self._read_outputs,
            self._greeters.socket.fileno(): self._read_greeter_changes,
            self._handshake.fileno(): self._read_greetings,
            self._input.fileno(): self._read_registrations,
        }

    def bind(self, wanted: Addresses) -> None:
        input = self._bind(self._input, self._inputs, wanted.input)
        output = self._bind(self._output, self._outputs, wanted.output)
        meeting = self._bind(self._handshake, self._greeters, wanted.handshake or "")
        self._wanted, self.addresses = wanted, Addresses(input, output, meeting)

    def send(self, engine: int, frames: Frames) -> None:
        # Sending can swallow the signal that a registration has come.
        self.unread.add(self._input_descriptor)
        self._outbox.put(engine, [handshake.identity_of(engine), *frames])

    def obstacles(self) -> list[str]:
        found = super().obstacles()
        if self._greeters.peers > self.session.fleet.known_indexes():
            found.append("more engines than indexes have come: two ranks may share an index")
        return found

    def _read_input_changes(self, now: float) -> None:
        for departed in self._inputs.changes():
            if departed in self._engine_on:
                self._lose(self._engine_on.pop(departed), now)

    def _read_greeter_changes(self, now: float) -> None:
        self._greeters.saw_departure()

    def _on_output_change(self, departed: int | None, now: float) -> None:
        if departed is None:
            self.session.on_output_opened()
        else:
            self.session.on_output_lost(departed, now)

    def _lose(self, index: int, now: float) -> None:
        self._outbox.discard(index)
        self.session.on_disconnect(index, now)

    def _read_greetings(self, now: float) -> None:
        on_hello = self.session.fleet.on_hello
        greet(self._handshake, self._wanted, self.addresses, on_hello, self.report)

    def _read_registrations(self, now: float) -> None:
        while (message := self._receive(self._input)) is not None:
            source, (identity, *frames) = message
            # Descriptors are reused, so the end of the last connection on this one comes first.
            self._read_input_changes(now)
            self._inputs.confirm(source)
            try:
                self._register(handshake.index_of(identity), frames, source, now)
            except WireError as error:
                self.report(error)

    def _register(self, index: int, frames: Frames, source: int, now: float) -> None:
        registration = EngineCoreReadyResponse.decode_frames(frames, limits=self.session.limits)
        try:
            self.session.on_registration(index, registration, now)
        except UnsupportedError:
            self._track(index, source, now)
            raise
        self._outbox.discard(index)
        self._compare(index, registration)
        self._track(index, source, now)

    def _track(self, index: int, descriptor: int, now: float) -> None:
        self._engine_on = {fd: each for fd, each in self._engine_on.items() if each != index}
        if descriptor in self._engine_on:
            self._lose(self._engine_on.pop(descriptor), now)
        if descriptor in self._inputs.descriptors:
            self._engine_on[descriptor] = index
        else:
            self._lose(index, now)

    def _compare(self, index: int, registration: EngineCoreReadyResponse) -> None:
        from ts_wire.schema import compare_registration

        findings = compare_registration(registration)
        if findings and len(self.warnings) < self.session.engines:
            shown = "; ".join(map(str, findings[:_FINDINGS_SHOWN]))
            rest = len(findings) - _FINDINGS_SHOWN
            more = f"; and {rest:,} more" if rest > 0 else ""
            self.warnings.append(f"engine {index} differs from this library: {shown}{more}")
