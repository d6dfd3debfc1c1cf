"""Relays either link frame for frame, and shows each message to an observer."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import zmq

from ts_wire.capture import CapturedMessage
from ts_wire.capture.message import ConnectionChange
from ts_wire.errors import WireError
from ts_wire.messages.handshake import HandshakeInitMessage
from ts_wire.protocol import handshake
from ts_wire.protocol.multipart import Frames
from ts_wire.sockets.addresses import Addresses, beside, check_address
from ts_wire.sockets.context import Socket, Sockets, receive, send
from ts_wire.sockets.monitor import Monitor
from ts_wire.sockets.problems import Problems
from ts_wire.transport.tap_poller import TapPoller

Observer: TypeAlias = Callable[[CapturedMessage], None]
_MESSAGES_AT_ONCE = 256
# A ROUTER always claims to have room, so a blocked route is simply tried again this soon.
_RETRY_SECONDS = 0.005
# Outputs travel on another connection than the news that an engine has left.
_LAST_WORDS_SECONDS = 0.05
_MOST_LAST_WORDS = 1 << 16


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


class Tap:
    """The frontend sees one engine-side connection for each real one, so it sees deaths too."""

    def __init__(self, observe: Observer) -> None:
        self._observe = observe
        self._sockets, self._problems = Sockets(most_engines=1024), Problems()
        self._poller = TapPoller()
        self._blocked: dict[_Route, None] = {}
        self._changes: list[ConnectionChange] = []

    def relay(self, timeout: float) -> None:
        """Wait for traffic for at most `timeout` seconds, and forward it."""
        self._poller.poll(min(timeout, _RETRY_SECONDS) if self._blocked else timeout)
        for route in list(self._blocked):
            self._forward(route)

    def take_changes(self) -> list[ConnectionChange]:
        """Return what has happened to connections since the last message."""
        changes, self._changes = self._changes, []
        return changes

    def close(self) -> None:
        self._poller.close()
        self._sockets.close()

    def _add_route(self, route: _Route) -> None:
        self._poller.watch(route.source, partial(self._forward, route))

    def _remove_route(self, route: _Route) -> None:
        self._poller.forget(route.source)
        self._blocked.pop(route, None)

    def _send(self, socket: Socket, frames: Frames) -> bool:
        is_sent = send(socket, frames)
        self._poller.touch(socket)
        return is_sent

    def _forward(self, route: _Route, most: int = _MESSAGES_AT_ONCE) -> None:
        if route in self._blocked:
            del self._blocked[route]
            self._add_route(route)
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
            if not self._send(route.target, [*envelope, *frames]):
                route.blocked, self._blocked[route] = frames, None
                self._poller.forget(route.source)
                return
        self._poller.touch(route.source)

    def _show(
        self,
        frames: Frames,
        socket: Literal["handshake", "input", "output"],
        sender: Literal["frontend", "engine"],
        engine: int | None,
    ) -> None:
        changes = self.take_changes()
        self._observe(CapturedMessage(frames, time.time(), socket, sender, engine, changes=changes))

    def _note_departure(self, engine: int | None) -> None:
        self._changes.append(ConnectionChange("closed", time.time(), "output", engine=engine))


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
        self._routes: list[_Route] = []
        for monitor in self._monitors:
            self._poller.watch(monitor.socket, self._attend)
        try:
            check_address(frontend.input)
            check_address(frontend.output)
            output = sockets.bind(self._output, listen.output)
            self.addresses = Addresses(sockets.bind(self._input, listen.input), output)
        except WireError:
            self.close()
            raise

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
                    self._reroute()
                else:
                    for route in self._routes:
                        if route.sender == "engine":
                            self._forward(route, _MOST_LAST_WORDS)
                    if twins is self._outputs:
                        self._note_departure(None)
                    twin = twins.pop()
                    self._reroute()
                    self._sockets.discard(twin)

    def _reroute(self) -> None:
        """Every output takes the first connection, which keeps them in order."""
        routes = [_Route(twin, self._input, "input", "frontend") for twin in self._inputs]
        routes += [_Route(self._output, twin, "output", "engine") for twin in self._outputs[:1]]
        kept = {(route.source, route.target): route for route in self._routes}
        routes = [kept.get((route.source, route.target), route) for route in routes]
        for route in set(self._routes) - set(routes):
            self._remove_route(route)
        for route in set(routes) - set(self._routes):
            self._add_route(route)
        self._routes = routes


@dataclass(slots=True)
class _Guest:
    """One engine. It has sockets of its own, so even its outputs can be told from the others'."""

    index: int | None
    greeter: Socket
    sockets: list[Socket]
    monitors: list[Monitor]
    routes: list[_Route]
    has_lost_frontend: bool = False


class GatewayTap(Tap):
    """Engines shake hands at `address`. Only the two addresses in the answer to `HELLO` change."""

    def __init__(self, frontend: str, listen: str, observe: Observer) -> None:
        super().__init__(observe)
        self._frontend, self._listen = frontend, listen
        self._door = self._sockets.open(zmq.ROUTER)
        self._guests: dict[bytes, _Guest] = {}
        # When each engine that has hung up is to be dismissed.
        self._leaving: dict[bytes, float] = {}
        self._poller.watch(self._door, self._answer_door)
        try:
            check_address(frontend)
            self.address = self._sockets.bind(self._door, listen)
        except WireError:
            self.close()
            raise

    def relay(self, timeout: float) -> None:
        super().relay(min(timeout, _LAST_WORDS_SECONDS) if self._leaving else timeout)
        for identity, deadline in list(self._leaving.items()):
            if time.monotonic() >= deadline:
                self._dismiss(identity)

    def _pass_invitation(self, identity: bytes) -> None:
        guest = self._guests[identity]
        while (frames := receive(guest.greeter)) is not None:
            self._show(frames, "handshake", "frontend", guest.index)
            self._send(self._door, [identity, *self._redirected(identity, guest, frames)])

    def _check_departure(self, identity: bytes, monitor: Monitor, is_frontend: bool) -> None:
        if monitor.saw_departure() and identity not in self._leaving:
            self._guests[identity].has_lost_frontend = is_frontend
            self._leaving[identity] = time.monotonic() + _LAST_WORDS_SECONDS

    def _answer_door(self) -> None:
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
            self._poller.watch(greeter, partial(self._pass_invitation, identity))
        self._show(frames, "handshake", "engine", index)
        self._send(self._guests[identity].greeter, frames)

    def _redirected(self, identity: bytes, guest: _Guest, frames: Frames) -> Frames:
        sockets = self._sockets
        try:
            real_input, real_output = handshake.invited_to(frames)
            invitation = HandshakeInitMessage.decode(frames[-1])
            input, output = sockets.open(zmq.ROUTER), sockets.open(zmq.PULL)
            twin_input = sockets.open(zmq.DEALER, identity=identity)
            twin_output = sockets.open(zmq.PUSH)
            guest.sockets += [input, output, twin_output, twin_input]
            for watched in input, twin_input:
                guest.monitors.append(monitor := Monitor(sockets, watched))
                check = partial(self._check_departure, identity, monitor, watched is twin_input)
                self._poller.watch(monitor.socket, check)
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
        for route in routes:
            self._add_route(route)
        return [*frames[:-1], invitation.encode()]

    def _dismiss(self, identity: bytes) -> None:
        guest = self._guests.pop(identity)
        self._leaving.pop(identity, None)
        for route in guest.routes:
            self._forward(route, _MOST_LAST_WORDS)
            self._remove_route(route)
        if guest.has_lost_frontend:
            # The engine is not to blame, and whatever it still says is lost.
            self._changes.append(ConnectionChange("gap", time.time(), engine=guest.index))
        else:
            self._note_departure(guest.index)
        for monitor in guest.monitors:
            self._poller.forget(monitor.socket)
            monitor.close()
        self._poller.forget(guest.greeter)
        self._sockets.discard(guest.greeter, flush=False)
        for socket in guest.sockets:
            self._sockets.discard(socket)
