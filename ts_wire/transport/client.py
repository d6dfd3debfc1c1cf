"""The frontend's side of both links, for threads and for asyncio."""

import asyncio
import atexit
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, final, overload

from ts_wire.errors import WireError
from ts_wire.messages.calls import ControlCall, ControlReplySlim
from ts_wire.messages.control_families import ControlRequest, Reply_co
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.protocol import submissions
from ts_wire.protocol.errors import MisuseError, UnsupportedError
from ts_wire.protocol.gateway import GatewaySession
from ts_wire.protocol.handshake import MOST_ENGINES
from ts_wire.protocol.jobs import InferenceJob
from ts_wire.protocol.pending import Pending, Readiness
from ts_wire.protocol.submissions import STARTUP_SECONDS, integer, seconds
from ts_wire.transport import handles
from ts_wire.transport.driver import Driver
from ts_wire.transport.handles import ExecutionHandle, TokenStream
from ts_wire.transport.links import Addresses, GatewayLink, InternalLink, Link
from ts_wire.transport.sockets import LOOPBACK, beside

if TYPE_CHECKING:
    from typing_extensions import Self

_MAX_PENDING = 10_000


class _BaseClient(ABC):
    def __init__(self, link: Link, wanted: Addresses) -> None:
        try:
            link.bind(wanted)
            self._driver = self._drive(link)
        except BaseException:
            link.sockets.close()
            raise
        self._is_open = True
        atexit.register(self._close)

    @abstractmethod
    def _drive(self, link: Link) -> Driver: ...

    @abstractmethod
    def _leave_loop(self) -> None: ...

    @classmethod
    def internal(
        cls,
        *,
        input: str = LOOPBACK,
        output: str = LOOPBACK,
        engines: int = 1,
        max_model_len: int | None = None,
        max_pending: int = _MAX_PENDING,
    ) -> "Self":
        """Bind the internal link. Calls are held until an engine connects.

        Args:
            engines: How many ranks answer each control request.
            max_model_len: Refuse prompts that fill it. This link has no registration to say so.
            max_pending: The most calls, and the most streams, that may be under way.
        """
        length = integer("max_model_len", max_model_len or 0, 0, 1 << 62)
        return cls(InternalLink(*_sizes(engines, max_pending), length), Addresses(input, output))

    @classmethod
    def gateway(
        cls,
        *,
        handshake: str = LOOPBACK,
        input: str | None = None,
        output: str | None = None,
        engines: int = 1,
        max_pending: int = _MAX_PENDING,
    ) -> "Self":
        """Bind the gateway link. Calls are held until `engines` engines have registered.

        `input` and `output` default to free ports on the handshake's host, or private ipc paths.
        """
        wanted = Addresses(input or beside(handshake), output or beside(handshake), handshake)
        return cls(GatewayLink(*_sizes(engines, max_pending)), wanted)

    @property
    def addresses(self) -> Addresses:
        """Where engines connect, with wildcards filled in."""
        return self._driver.link.addresses

    @property
    def registrations(self) -> dict[int, EngineCoreReadyResponse]:
        """The connected engines of the gateway link, by index. Empty on the internal link."""
        session = self._driver.session
        with self._driver.lock:
            return dict(session.present) if isinstance(session, GatewaySession) else {}

    @property
    def problems(self) -> list[WireError]:
        """The latest 100 late, surplus, unsolicited or undecodable messages. All are logged."""
        with self._driver.lock:
            return list(self._driver.link.latest)

    @overload
    def submit(
        self, request: ControlRequest[Reply_co], *, timeout: float | None = None
    ) -> ExecutionHandle[Reply_co]: ...
    @overload
    def submit(
        self, request: ControlCall, *, timeout: float | None = None
    ) -> ExecutionHandle[ControlReplySlim]: ...
    @overload
    def submit(
        self, request: InferenceJob | TokenizedGenerateReqInput, *, timeout: float | None = None
    ) -> TokenStream: ...
    def submit(
        self, request: object, *, timeout: float | None = None
    ) -> ExecutionHandle[Any] | TokenStream:
        """Send a control request to every engine, or a job to one. This never blocks.

        The request is copied, tensors included. A `ControlCall` gets ids of the client's choosing.

        Args:
            timeout: For a call, seconds from now: 60 by default, and 1,800 if it is `MemoryBound`.
                For a job, the longest wait for its next output: 1,800 by default.

        Raises:
            EncodeError: A field is invalid.
            CallError: It is certain to fail, so nothing was sent.
        """
        session = self._driver.session
        if isinstance(request, ControlRequest):
            call = submissions.tagged_call(session, request, timeout)
            return ExecutionHandle(self._start(call), call)
        if isinstance(request, ControlCall):
            named = submissions.named_call(session, request.method, request.args, timeout, None)
            return ExecutionHandle(self._start(named), named)
        if isinstance(request, TokenizedGenerateReqInput):
            request = InferenceJob(request)
        if isinstance(request, InferenceJob):
            stream = submissions.stream(session, request, timeout)
            return TokenStream(self._start(stream), stream)
        got = f"the class {request.__name__}" if isinstance(request, type) else None
        raise UnsupportedError(
            "submit takes a ControlRequest, a ControlCall or a job that is built, "
            f"not {got or type(request).__name__}"
        )

    def call(
        self,
        method: str,
        fields: Mapping[str, Any] | None = None,
        *,
        engines: Iterable[int] | None = None,
        timeout: float | None = None,
    ) -> ExecutionHandle[ControlReplySlim]:
        """Call a method by name on the gateway link, on all engines or on those given.

        Each reply says whose it is, and any number of these calls can be in flight.
        """
        body = dict(fields) if isinstance(fields, Mapping) else fields
        args = [] if body is None or body == {} else [body]
        named = submissions.named_call(self._driver.session, method, args, timeout, engines)
        return ExecutionHandle(self._start(named), named)

    def reset(self, operation: type[ControlRequest[Any]] | None = None) -> int:
        """Stop waiting for replies to calls that have ended, and return how many were owed.

        Do this only if they will never come: one that does is taken for the next call's.
        """
        cls = operation if isinstance(operation, type) else type(operation)
        if operation is not None and not issubclass(cls, ControlRequest):
            raise MisuseError(f"reset takes a control request's class, not {cls.__name__}")
        reply_type = None if operation is None else operation.reply_type()
        return self._driver.run(lambda now: self._driver.session.reset(reply_type))

    def _start(self, item: Pending) -> Driver:
        driver = self._driver
        driver.warn()
        driver.run(partial(driver.session.submit, item))
        return driver

    def _expect_engines(self, timeout: float) -> Readiness:
        readiness = Readiness("waiting for engines", seconds(timeout, STARTUP_SECONDS), [])
        self._start(readiness)
        return readiness

    def _close(self) -> None:
        # A forked child must leave its parent's sockets and files alone.
        if self._driver.process != os.getpid():
            return
        with self._driver.lock:
            was_open, self._is_open = self._is_open, False
            self._driver.stop("the client is closed")
        if was_open:
            atexit.unregister(self._close)
            self._leave_loop()
            self._driver.link.sockets.close()


def _sizes(engines: int, max_pending: int) -> tuple[int, int]:
    return (
        integer("engines", engines, 1, MOST_ENGINES),
        integer("max_pending", max_pending, 1, 1 << 24),
    )


@final
class Client(_BaseClient):
    """A client with an I/O thread of its own. Any thread or task may use it."""

    def wait_ready(self, timeout: float = STARTUP_SECONDS) -> None:
        """Block until the engines have connected, or raise `CallTimeoutError`."""
        readiness = self._expect_engines(timeout)
        handles.block(self._driver, readiness)
        handles.conclude(self._driver, readiness)

    def close(self) -> None:
        """Fail pending calls, abort streams, and release the thread, sockets and ipc files."""
        self._close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _drive(self, link: Link) -> Driver:
        def work() -> None:
            try:
                loop.run_forever()
            finally:
                driver.stop("the client's I/O worker has stopped")

        loop = asyncio.SelectorEventLoop()
        driver = Driver(link, loop, threading.Thread(target=work, name="ts-wire", daemon=True))
        driver.thread.start()
        return driver

    def _leave_loop(self) -> None:
        driver = self._driver
        driver.loop.call_soon_threadsafe(driver.loop.stop)
        driver.thread.join()
        driver.detach()
        driver.loop.close()


@final
class AsyncClient(_BaseClient):
    """A client on the running event loop, with no thread in between. Close it on that loop."""

    async def wait_ready(self, timeout: float = STARTUP_SECONDS) -> None:
        """Wait until the engines have connected, or raise `CallTimeoutError`."""
        readiness = self._expect_engines(timeout)
        await handles.suspend(self._driver, readiness)
        handles.conclude(self._driver, readiness)

    async def close(self) -> None:
        """Fail pending calls, abort streams, and release the sockets and ipc files."""
        self._close()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def _drive(self, link: Link) -> Driver:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            raise MisuseError("AsyncClient needs a running event loop; Client does not") from None
        return Driver(link, loop, threading.current_thread())

    def _leave_loop(self) -> None:
        self._driver.detach()
