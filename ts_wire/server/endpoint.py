"""The engine's side of both links."""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any, final

import zmq

from ts_wire.codec.limits import DEFAULT_LIMITS, Limits
from ts_wire.errors import WireError
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.messages.outputs import BatchTokenIDOutSlim, OutputRow
from ts_wire.protocol.arguments import STARTUP_SECONDS, integer, seconds
from ts_wire.protocol.errors import CallTimeoutError, ClosedError, UnsupportedError
from ts_wire.protocol.handshake import MOST_ENGINES, declared
from ts_wire.protocol.multipart import Frames, snapshot
from ts_wire.protocol.rows import encode_rows
from ts_wire.server.attachment import Attachment, GatewayAttachment, InternalAttachment
from ts_wire.server.connection import RETRY_SECONDS
from ts_wire.server.responder import FrontendLost, Incoming, Intake, Operation, Responder
from ts_wire.sockets.context import POLLIN, Sockets
from ts_wire.sockets.problems import Problems
from ts_wire.wire import Message

# How soon a wait notices that another thread has closed the endpoint.
_SLICE_SECONDS = 0.25


@final
class EngineEndpoint:
    """Connects a server to a frontend. One thread or task receives; any may send and reply.

    Connecting goes on inside `receive`, `dispatch` and `wait_ready`; there is no thread.
    """

    def __init__(self, attach: Callable[[Sockets, Problems], Attachment]) -> None:
        self._attach = attach
        self._sockets, self._problems = Sockets(), Problems()
        self._lock = threading.RLock()
        self._is_closed = False
        # After a frontend has left: whether `FrontendLost` is still to be handed over, and whether
        # outputs are dropped, because they may be for its requests.
        self._is_loss_untold = self._is_muted = False
        try:
            self._attachment = attach(self._sockets, self._problems)
        except BaseException:
            self._sockets.close()
            raise

    @classmethod
    def gateway(
        cls,
        handshake: str,
        registration: EngineCoreReadyResponse,
        *,
        index: int = 0,
        limits: Limits = DEFAULT_LIMITS,
        token_arrays: bool = False,
    ) -> "EngineEndpoint":
        """Join the gateway link as engine `index`.

        Capabilities and layouts are added to the registration, unless it has its own. A request
        past `limits` is refused. With `token_arrays`, prompts come as `array.array("i")`.
        """
        intake = Intake(integer("index", index, 0, MOST_ENGINES - 1), 1, limits, token_arrays)
        return cls._registering(handshake, declared(registration), intake)

    @classmethod
    def internal(
        cls,
        *,
        input: str,
        output: str,
        ranks: int = 1,
        limits: Limits = DEFAULT_LIMITS,
        token_arrays: bool = False,
    ) -> "EngineEndpoint":
        """Join the internal link. Each operation takes one reply for each of `ranks`."""
        intake = Intake(None, integer("ranks", ranks, 1, MOST_ENGINES), limits, token_arrays)
        return cls(partial(InternalAttachment, input=input, output=output, intake=intake))

    @classmethod
    def _registering(
        cls, address: str, registration: EngineCoreReadyResponse, intake: Intake
    ) -> "EngineEndpoint":
        payload = registration.encode()
        return cls(partial(GatewayAttachment, address=address, intake=intake, registration=payload))

    @property
    def problems(self) -> list[WireError]:
        """The latest 100 malformed requests and failed handlers. All are logged."""
        return list(self._problems.latest)

    def wait_ready(self, timeout: float = STARTUP_SECONDS) -> None:
        """Block until a frontend is connected, or raise `CallTimeoutError`."""
        deadline = monotonic() + seconds(timeout, STARTUP_SECONDS)
        while True:
            with self._lock:
                attachment = self._current()
                attachment.advance()
                if attachment.is_connected:
                    return
                if attachment.is_lost:
                    self._reattach()
            if not self._block(deadline):
                where = attachment.address
                raise CallTimeoutError(f"no frontend answered at {where} within {timeout:g} s")

    def receive(self, timeout: float | None) -> Incoming | None:
        """Return the next request, or None after `timeout` seconds (None: no limit)."""
        deadline = monotonic() + seconds(timeout, math.inf)
        while (incoming := self._take()) is None and self._block(deadline):
            pass
        return incoming

    async def receive_async(self) -> Incoming:
        """Wait in a task for the next request. Cancel that task before closing the endpoint."""
        loop = asyncio.get_running_loop()
        while (incoming := self._take()) is None:
            news = asyncio.Event()
            descriptors = self._attachment.descriptors
            for descriptor in descriptors:
                loop.add_reader(descriptor, news.set)
            timer = loop.call_later(self._slice, news.set)
            try:
                await news.wait()
            finally:
                timer.cancel()
                for descriptor in descriptors:
                    loop.remove_reader(descriptor)
        return incoming

    def dispatch(
        self, handlers: Mapping[type, Callable[[Any], Any]], timeout: float | None
    ) -> bool:
        """Give the next request to the handler for its class; False if none came in time.

        A control handler returns the reply. If it raises or is missing, the frontend gets a
        failure, or an `abort` output for a generate request.
        """
        incoming = self.receive(timeout)
        if incoming is None:
            return False
        request = incoming.request if isinstance(incoming, Operation) else incoming
        name, handler = type(request).__name__, handlers.get(type(request))
        if handler is None:
            if not isinstance(incoming, FrontendLost):
                self._refuse(incoming, UnsupportedError(f"this engine does not handle {name}"))
            return True
        try:
            reply = handler(request)
            if isinstance(incoming, Operation):
                incoming.reply(reply)
        except Exception as error:
            problem = WireError(f"the handler of {name} raised {error!r}")
            problem.__cause__ = error
            self._refuse(incoming, problem)
        return True

    def send_rows(
        self,
        rows: Sequence[OutputRow],
        *,
        num_running: int = 0,
        num_waiting: int = 0,
        kv_active_pages: int = 0,
        kv_total_pages: int = 0,
    ) -> None:
        """Send one step's tokens, as the batch that this link takes.

        The numbers are the engine's load, which only the gateway link carries.
        """
        if rows:
            attachment = self._current()
            frames = encode_rows(
                rows,
                attachment.responder.index,
                num_running=num_running,
                num_waiting=num_waiting,
                kv_active_pages=kv_active_pages,
                kv_total_pages=kv_total_pages,
            )
            self._send(attachment, frames)

    def send(self, output: Message) -> None:
        """Send any output as it is. It is dropped if there is no frontend.

        Raises:
            EncodeError: A field is invalid, or the link has no such output.
            DecodeError: A batch has a ragged column, so the gateway would drop it.
            QueueFullError: The frontend has stopped reading.
        """
        attachment = self._current()
        if isinstance(output, BatchTokenIDOutSlim):
            output.rows()
        self._send(attachment, snapshot(attachment.encode(output)))

    def close(self, *, announce: bool = True) -> None:
        """Disconnect. On the gateway link, first say that the engine exits."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._attachment.close(announce=announce, flush=True)
                self._sockets.close()

    def __enter__(self) -> "EngineEndpoint":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def _responder(self) -> Responder:
        return self._attachment.responder

    @property
    def _slice(self) -> float:
        return _SLICE_SECONDS if self._attachment.is_connected else RETRY_SECONDS

    def _send(self, attachment: Attachment, frames: Frames) -> None:
        if not self._is_muted:
            attachment.send(frames)

    def _current(self) -> Attachment:
        if self._is_closed:
            raise ClosedError("the endpoint is closed")
        return self._attachment

    def _take(self) -> Incoming | None:
        with self._lock:
            attachment = self._current()
            if self._is_loss_untold:
                self._is_loss_untold = False
                return FrontendLost()
            self._is_muted = False
            incoming = attachment.take()
            if incoming is None and attachment.is_lost:
                self._reattach()
                return self._take()
            return incoming

    def _reattach(self) -> None:
        """Start afresh, so that no answer to the old frontend can reach the next one."""
        lost = self._attachment
        lost.close(announce=False, flush=False)
        if lost.has_served:
            self._is_loss_untold = self._is_muted = True
        self._attachment = self._attach(self._sockets, self._problems)
        self._attachment.is_patient = lost.is_patient

    def _block(self, deadline: float) -> bool:
        remaining = deadline - monotonic()
        if remaining <= 0:
            return False
        with self._lock:
            watched = [(descriptor, POLLIN) for descriptor in self._current().descriptors]
        with contextlib.suppress(zmq.ZMQError):
            zmq.zmq_poll(watched, math.ceil(min(remaining, self._slice) * 1000))
        return True

    def _refuse(self, incoming: Incoming, problem: WireError) -> None:
        self._problems.report(problem)
        if isinstance(incoming, Operation):
            incoming.refuse(str(problem))
        elif isinstance(incoming, TokenizedGenerateReqInput):
            self._responder.abort(str(incoming.rid), str(problem))
