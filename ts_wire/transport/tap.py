"""Relays either link frame for frame, and shows each message to an observer."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import zmq

from ts_wire.capture import CapturedMessage
from ts_wire.errors import WireError
from ts_wire.messages.handshake import HandshakeInitMessage
from ts_wire.protocol import handshake
from ts_wire.protocol.pending import Frames
from ts_wire.transport.links import Addresses
from ts_wire.transport.monitor import Monitor
from ts_wire.transport.problems import Problems
from ts_wire.transport.sockets import POLLIN, Socket, Sockets, beside, check_address, receive, send

Observer: TypeAlias = Callable[[CapturedMessage], None]
_MESSAGES_AT_ONCE = 256
# Outputs travel on another connection than the news that an engine has left.
_LAST_WORDS_SECONDS = 0.05


@dataclass(slots=True, eq=False)
class _Route:
    """One direction of one connection. It reads on only when its last message has found room."""

    source: Socket
    target: Socket
    name: Literal["input", "output"]
    sender: Literal["frontend", "engine"]
    engine: int | None = None
    identity: bytes | None = None
    blocked: Frames | None = None


class Tap(ABC):
    """The frontend sees one engine-side connection for each real one, so it sees deaths too."""

    def __init__(self, observe: Observer) -> None:
        self._observe = observe
        self._sockets, self._problems = Sockets(most_engines=1024), Problems()
        self._routes: list[_Route] = []

    @abstractmethod
    def _watched(self) -> list[Socket]:
        """Return the sockets, other than those of routes, that `_attend` reads."""

    @abstractmethod
    def _attend(self) -> None: ...

    def relay(self, timeout: float) -> None:
        """Wait for traffic for at most `timeout` seconds, and forward it."""
        wanted = dict.fromkeys(self._watched(), POLLIN)
        is_blocked = False
        for route in self._routes:
            if route.blocked is None:
                wanted[route.source] = POLLIN
            is_blocked |= route.blocked is not None
        # A ROUTER always claims to have room, so a blocked route is simply tried again soon.
        zmq.zmq_poll(list(wanted.items()), 5 if is_blocked else int(timeout * 1000))
        self._attend()
        for route in self._routes:
            self._forward(route, _MESSAGES_AT_ONCE)

    def close(self) -> None:
        self._sockets.close()

    def _forward(self, route: _Route, most: int = 1 << 16) -> None:
        for _ in range(most):
            frames, route.blocked = route.blocked, None
            is_new = frames is None
            frames = frames or receive(route.source)
            if frames is None:
                return
            if is_new:
                if route.identity is not None and route.sender == "engine":
                    frames = frames[1:]
                self._show(frames, route.name, route.sender, route.engine)
            envelope = [route.identity] if route.identity and route.sender == "frontend" else []
            if not send(route.target, [*envelope, *frames]):
                route.blocked = frames
                return

    def _show(
        self,
        frames: Frames,
        socket: Literal["handshake", "input", "output"],
        sender: Literal["frontend", "engine"],
        engine: int | None,
    ) -> None:
        self._observe(
            CapturedMessage(frames, time=time.time(), socket=socket, sender=sender, engine=engine)
        )


class InternalTap(Tap):
    """Engines connect to `addresses`, and the tap connects to the frontend while they are there."""

    def __init__(self, frontend: Addresses, listen: Addresses, observe: Observer) -> None:
        super().__init__(observe)
        self._frontend = frontend
        sockets = self._sockets
        self._input, self._output = sockets.open(zmq.PUSH), sockets.open(zmq.PULL)
        self._monitors = Monitor(sockets, self._input), Monitor(sockets, self._output)
        self._inputs: list[Socket] = []
        self._outputs: list[Socket] = []
        try:
            check_address(frontend.input)
            check_address(frontend.output)
            output = sockets.bind(self._output, listen.output)
            self.addresses = Addresses(sockets.bind(self._input, listen.input), output)
        except WireError:
            self.close()
            raise

    def _watched(self) -> list[Socket]:
        return [monitor.socket for monitor in self._monitors]

    def _attend(self) -> None:
        sides = (
            (self._monitors[1], self._outputs, zmq.PUSH, self._frontend.output),
            (self._monitors[0], self._inputs, zmq.PULL, self._frontend.input),
        )
        for monitor, twins, kind, address in sides:
            for departed in monitor.changes():
                if departed is None:
                    twins.append(self._sockets.open(kind))
                    self._sockets.connect(twins[-1], address)
                else:
                    for route in self._routes:
                        if route.sender == "engine":
                            self._forward(route)
                    self._sockets.discard(twins.pop())
                self._reroute()

    def _reroute(self) -> None:
        """Every output takes the first connection, which keeps them in order."""
        routes = [_Route(twin, self._input, "input", "frontend") for twin in self._inputs]
        routes += [_Route(self._output, twin, "output", "engine") for twin in self._outputs[:1]]
        kept = {(route.source, route.target): route for route in self._routes}
        self._routes = [kept.get((route.source, route.target), route) for route in routes]


@dataclass(slots=True)
class _Guest:
    """One engine. It has sockets of its own, so even its outputs can be told from the others'."""

    index: int | None
    greeter: Socket
    sockets: list[Socket]
    monitors: list[Monitor]
    routes: list[_Route]
    left_at: float | None = None


class GatewayTap(Tap):
    """Engines shake hands at `address`. Only the two addresses in the answer to `HELLO` change."""

    def __init__(self, frontend: str, listen: str, observe: Observer) -> None:
        super().__init__(observe)
        self._frontend, self._listen = frontend, listen
        self._door = self._sockets.open(zmq.ROUTER)
        self._guests: dict[bytes, _Guest] = {}
        try:
            check_address(frontend)
            self.address = self._sockets.bind(self._door, listen)
        except WireError:
            self.close()
            raise

    def relay(self, timeout: float) -> None:
        is_anyone_leaving = any(guest.left_at for guest in self._guests.values())
        super().relay(min(timeout, _LAST_WORDS_SECONDS) if is_anyone_leaving else timeout)

    def _watched(self) -> list[Socket]:
        sockets = [self._door]
        for guest in self._guests.values():
            sockets += [guest.greeter, *(monitor.socket for monitor in guest.monitors)]
        return sockets

    def _attend(self) -> None:
        for identity, guest in list(self._guests.items()):
            while (frames := receive(guest.greeter)) is not None:
                self._show(frames, "handshake", "frontend", guest.index)
                send(self._door, [identity, *self._redirected(identity, guest, frames)])
            if any([monitor.saw_departure() for monitor in guest.monitors]):  # noqa: C419
                guest.left_at = guest.left_at or time.monotonic()
            if guest.left_at and time.monotonic() >= guest.left_at + _LAST_WORDS_SECONDS:
                self._dismiss(identity)
        while (frames := receive(self._door)) is not None:
            self._greet(frames[0], frames[1:])

    def _greet(self, identity: bytes, frames: Frames) -> None:
        index, is_hello = None, False
        with contextlib.suppress(WireError):
            index = handshake.index_of(identity)
            is_hello = handshake.is_hello(frames)
        if is_hello and identity in self._guests:
            self._dismiss(identity)
        if identity not in self._guests:
            greeter = self._sockets.open(zmq.DEALER, identity=identity)
            self._sockets.connect(greeter, self._frontend)
            self._guests[identity] = _Guest(index, greeter, [], [], [])
        self._show(frames, "handshake", "engine", index)
        send(self._guests[identity].greeter, frames)

    def _redirected(self, identity: bytes, guest: _Guest, frames: Frames) -> Frames:
        sockets = self._sockets
        try:
            real_input, real_output = handshake.invited_to(frames)
            invitation = HandshakeInitMessage.decode(frames[-1])
            input, output = sockets.open(zmq.ROUTER), sockets.open(zmq.PULL)
            twin_input = sockets.open(zmq.DEALER, identity=identity)
            twin_output = sockets.open(zmq.PUSH)
            guest.sockets += [input, output, twin_output, twin_input]
            guest.monitors += [Monitor(sockets, input), Monitor(sockets, twin_input)]
            invitation.addresses.inputs[0] = sockets.bind(input, beside(self._listen))
            invitation.addresses.outputs[0] = sockets.bind(output, beside(self._listen))
            sockets.connect(twin_input, real_input)
            sockets.connect(twin_output, real_output)
        except WireError as error:
            self._problems.report(WireError(f"cannot follow this handshake: {error}"))
            return frames
        routes = [
            _Route(input, twin_input, "input", "engine", guest.index, identity),
            _Route(twin_input, input, "input", "frontend", guest.index, identity),
            _Route(output, twin_output, "output", "engine", guest.index),
        ]
        guest.routes += routes
        self._routes += routes
        return [*frames[:-1], invitation.encode()]

    def _dismiss(self, identity: bytes) -> None:
        guest = self._guests.pop(identity)
        for route in guest.routes:
            self._forward(route)
            self._routes.remove(route)
        for monitor in guest.monitors:
            monitor.close()
        self._sockets.discard(guest.greeter, flush=False)
        for socket in guest.sockets:
            self._sockets.discard(socket)
