"""The caller's side of every link, for threads and for asyncio."""

import asyncio
import contextlib
import inspect
import threading
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast, final, overload

from ts_wire.client import waiting
from ts_wire.client.flushing import flush_when_idle
from ts_wire.client.handles import ExecutionHandle
from ts_wire.client.procedures import Blocking, Suspending, Waiting, run_blocking
from ts_wire.client.session.jobs import InferenceJob
from ts_wire.client.session.results import CallResult
from ts_wire.client.session.roster import EngineChange
from ts_wire.client.streams import StepStream, TokenStream
from ts_wire.client.swap import Send, Swap
from ts_wire.client.swap_loads import LinkName, Loads, PauseMode
from ts_wire.client.zmq.carrier import Carrier, ZmqCarrier
from ts_wire.client.zmq.gateway_link import GatewayLink
from ts_wire.client.zmq.links import InternalLink
from ts_wire.codec.limits import DEFAULT_LIMITS, Limits
from ts_wire.errors import WireError
from ts_wire.messages.calls import ControlCall, ControlReplySlim
from ts_wire.messages.control import FlushCacheReqInput
from ts_wire.messages.control_families import SHORT_TIMEOUT, ControlRequest, Reply_co
from ts_wire.messages.generate import TokenizedGenerateReqInput
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.protocol import methods
from ts_wire.protocol.arguments import STARTUP_SECONDS, integer, seconds
from ts_wire.protocol.errors import FieldWarning, MisuseError, UnsupportedError
from ts_wire.protocol.handshake import MOST_ENGINES
from ts_wire.rules.states import WeightLoad
from ts_wire.sockets.addresses import LOOPBACK, Addresses, beside
from ts_wire.text import quoted

if TYPE_CHECKING:
    from typing_extensions import Self

    from ts_wire.client.http.carrier import HttpCarrier

_Load = TypeVar("_Load", bound=WeightLoad)
_MAX_PENDING = 10_000
_ONE_SWAP_AT_A_TIME = (
    "another swap is under way, or the broadcast of a cancelled one still runs in its thread"
)
_LOOP_HAS_ENDED = "the client's I/O worker is gone: its event loop has ended"
_YEAR_SECONDS = 365 * 86_400


class _BaseClient(ABC):
    def __init__(self, carrier: Carrier, link: LinkName, engines: int = 0) -> None:
        self._carrier, self._link, self._size = carrier, link, engines
        self._swap_lock = threading.Lock()
        self._last_swap: Swap | None = None

    @staticmethod
    @abstractmethod
    def _home_loop() -> asyncio.AbstractEventLoop | None:
        """Return the event loop that a new client belongs to, if any."""

    @classmethod
    def internal(
        cls,
        *,
        input: str = LOOPBACK,
        output: str = LOOPBACK,
        engines: int = 1,
        max_model_len: int | None = None,
        max_pending: int = _MAX_PENDING,
        limits: Limits = DEFAULT_LIMITS,
    ) -> "Self":
        """Bind the internal link. Calls are held until an engine connects.

        Args:
            engines: How many ranks answer each control request.
            max_model_len: Refuse prompts that fill it. This link has no registration to say so.
            max_pending: The most calls, and the most streams, that may be under way.
            limits: What one message from an engine may hold.
        """
        length = integer("max_model_len", max_model_len or 0, 0, 1 << 62)
        loop = cls._home_loop()
        link = InternalLink(*_bounds(engines, max_pending, limits), length)
        return cls(ZmqCarrier(link, Addresses(input, output), loop), "internal", engines)

    @classmethod
    def gateway(
        cls,
        *,
        handshake: str = LOOPBACK,
        input: str | None = None,
        output: str | None = None,
        engines: int = 1,
        max_pending: int = _MAX_PENDING,
        limits: Limits = DEFAULT_LIMITS,
    ) -> "Self":
        """Bind the gateway link. Calls are held until `engines` engines have registered.

        `input` and `output` default to free ports on the handshake's host, or private ipc paths.
        """
        wanted = Addresses(input or beside(handshake), output or beside(handshake), handshake)
        loop = cls._home_loop()
        link = GatewayLink(*_bounds(engines, max_pending, limits))
        return cls(ZmqCarrier(link, wanted, loop), "gateway", engines)

    @classmethod
    def http(
        cls,
        *urls: str,
        token: str | None = None,
        selector: str | None = None,
        max_pending: int = _MAX_PENDING,
    ) -> "Self":
        """Control a fleet that is running. Each URL is an engine's control port, or a gateway.

        Args:
            token: The bearer token. It defaults to the variable `TS_WIRE_TOKEN`.
            selector: Call only the gateways' workers that match, as in `"role=policy"`.
        """
        # Only this link pays for loading httpx.
        from ts_wire.client.http.carrier import HttpCarrier

        bound = integer("max_pending", max_pending, 1, 1 << 24)
        return cls(HttpCarrier(urls, token, selector, bound, cls._home_loop()), "http")

    @property
    def addresses(self) -> Addresses:
        """Where engines connect, with wildcards filled in."""
        return self._carrier.addresses

    @property
    def registrations(self) -> dict[int, EngineCoreReadyResponse]:
        """The connected engines of the gateway link, by index. Empty on the internal link."""
        return self._carrier.registrations

    @property
    def problems(self) -> list[WireError]:
        """The latest 100 faults that concern no caller, such as a late reply. All are logged."""
        return self._carrier.problems

    @property
    def changes(self) -> list[EngineChange]:
        """The latest 1,000 times that an engine joined, left or was admitted."""
        return self._carrier.changes

    @property
    def newcomers(self) -> dict[int, str]:
        """The engines that get no jobs because they joined late, and what each has missed."""
        return self._carrier.newcomers

    @overload
    def submit(
        self,
        request: ControlRequest[Reply_co],
        *,
        timeout: float | None = None,
        engines: Iterable[int | str] | None = None,
    ) -> ExecutionHandle[Reply_co]: ...
    @overload
    def submit(
        self,
        request: ControlCall,
        *,
        timeout: float | None = None,
        engines: Iterable[int | str] | None = None,
    ) -> ExecutionHandle[ControlReplySlim]: ...
    @overload
    def submit(
        self,
        request: InferenceJob | TokenizedGenerateReqInput,
        *,
        timeout: float | None = None,
        engines: Iterable[int | str] | None = None,
    ) -> TokenStream: ...
    def submit(
        self,
        request: object,
        *,
        timeout: float | None = None,
        engines: Iterable[int | str] | None = None,
    ) -> ExecutionHandle[Any] | TokenStream:
        """Send a control request to every engine, or a job to one. This never waits for one.

        The request is copied, tensors included. A `ControlCall` gets ids of the client's choosing.

        Args:
            timeout: For a call, seconds from now: its `default_timeout()` unless given.
                For a job, the longest wait for its next output: 1,800 by default.
            engines: Send a call to these only (not on the internal link), or a job to one of these.

        Raises:
            EncodeError: A field is invalid.
            CallError: It is certain to fail, so nothing was sent.
        """
        carrier = self._carrier
        if isinstance(request, InferenceJob):
            return carrier.start_job(request, timeout, engines)
        if isinstance(request, TokenizedGenerateReqInput):
            return carrier.start_job(InferenceJob(request), timeout, engines)
        if isinstance(request, (ControlRequest, ControlCall)):
            return ExecutionHandle(carrier, carrier.start_request(request, timeout, engines))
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
        engines: Iterable[int | str] | None = None,
        timeout: float | None = None,
    ) -> ExecutionHandle[ControlReplySlim]:
        """Call a method by name, on all engines or on those given.

        Each reply says whose it is, and any number of these calls can be in flight. A key that
        names no field of the operation gives a `FieldWarning`. The internal link takes only
        `get_weight_version`.
        """
        body = _checked_body(method, fields) if isinstance(fields, Mapping) else fields
        args = [] if body is None or body == {} else [body]
        call = self._carrier.start_call(method, args, timeout, engines)
        return ExecutionHandle(self._carrier, call)

    def steps(self, streams: Iterable[TokenStream] = (), *, keep_open: bool = False) -> StepStream:
        """Read many streams in one loop, which gets each engine step's rows as one list.

        More can be added at any time. The loop ends when every stream has, or with `keep_open`
        only when it is cancelled or the client closes.
        """
        if isinstance(streams, TokenStream):
            raise MisuseError("steps takes a list of streams, not one stream")
        steps = self._carrier.start_steps(keep_open)
        for stream in streams:
            steps.add(stream)
        return steps

    def abort(self, *rids: str) -> ExecutionHandle[ControlReplySlim]:
        """Abort the requests with these ids. Their streams end in `CallCancelledError`."""
        for rid in rids:
            if not isinstance(rid, str) or not rid:
                raise MisuseError(f"abort takes request ids, each a string, not {quoted(rid)}")
        return ExecutionHandle(self._carrier, self._carrier.start_abort(rids))

    def abort_all(self) -> ExecutionHandle[ControlReplySlim]:
        """Abort every request. Unlike a pause that aborts, this leaves the engines open to jobs."""
        return ExecutionHandle(self._carrier, self._carrier.start_abort(None))

    def admit(self, engine: int) -> None:
        """Let one of the `newcomers` have jobs, whatever it has missed."""
        self._carrier.admit(integer("engine", engine, 0, MOST_ENGINES - 1))

    def reset(self, operation: type[ControlRequest[Any]] | None = None) -> int:
        """Stop waiting for replies to calls that have ended, and return how many were owed.

        Do this only if they will never come: one that does is taken for the next call's. Over
        HTTP it declares that no unanswered load can still land, so that swaps are verified again.
        """
        cls = operation if isinstance(operation, type) else type(operation)
        if operation is not None and not issubclass(cls, ControlRequest):
            raise MisuseError(f"reset takes a control request's class, not {cls.__name__}")
        reply_type = None if operation is None else operation.reply_type()
        return self._carrier.reset(reply_type)

    async def _swap(
        self,
        loads: object,
        send: Send | None,
        pause: PauseMode,
        timeout: float | None,
        waits: Waiting,
    ) -> CallResult[Any]:
        source = Loads(loads, pause, self._link)
        swap = Swap(self._carrier, self._link, self._size, waits, pause, timeout)
        try:
            with self._swap_lock:
                if (last := self._last_swap) is not None:
                    if last.is_under_way:
                        raise MisuseError(_ONE_SWAP_AT_A_TIME)
                    swap.evidence.version = last.evidence.version
                self._last_swap = swap
            return await swap.run(source, send)
        finally:
            swap.is_over = True

    async def _flush_when_idle(self, timeout: float, waits: Waiting) -> CallResult[Any]:
        def attempt(limit: float) -> ExecutionHandle[Any]:
            if self._link != "http":
                return self.submit(FlushCacheReqInput(), timeout=limit)
            carrier = cast("HttpCarrier", self._carrier)
            return ExecutionHandle(carrier, carrier.start_flush_if_idle(limit))

        return await flush_when_idle(attempt, seconds(timeout, SHORT_TIMEOUT), waits)


def _bounds(engines: int, max_pending: int, limits: Limits) -> tuple[int, int, Limits]:
    if not isinstance(limits, Limits):
        raise MisuseError(f"limits must be a ts_wire.Limits, not {quoted(limits)}")
    return (
        integer("engines", engines, 1, MOST_ENGINES),
        integer("max_pending", max_pending, 1, 1 << 24),
        limits,
    )


def _sender(broadcast: Callable[[Any], object] | None, waits: Waiting) -> Send | None:
    if broadcast is None:
        return None
    if not callable(broadcast):
        raise MisuseError(f"broadcast must be a function, not {quoted(broadcast)}")
    return lambda load, _: waits.run(broadcast, load)


def _checked_body(method: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Spell the keys as the route does, and warn of those that an engine would ignore."""
    body, strays = dict(fields), []
    # A method that we do not know may be a newer engine's.
    with contextlib.suppress(UnsupportedError):
        if isinstance(method, str):
            body = methods.respelled(method, body)
            strays = methods.stray_keys(method, body)
    for stray in strays:
        warnings.warn(stray, FieldWarning, stacklevel=3)
    return body


@final
class Client(_BaseClient):
    """A client for threads, though any thread or task may use it."""

    def wait_ready(self, timeout: float = STARTUP_SECONDS) -> None:
        """Block until the engines have connected, or raise `CallTimeoutError`."""
        readiness = self._carrier.start_waiting(seconds(timeout, STARTUP_SECONDS))
        waiting.block(self._carrier, readiness)
        waiting.conclude(self._carrier, readiness)

    def swap_weights(
        self,
        loads: _Load | Iterable[_Load],
        broadcast: Callable[[_Load], object] | None = None,
        *,
        pause: PauseMode = "wait",
        timeout: float | None = None,
    ) -> CallResult[Any]:
        """Pause, load, verify the version where the link can tell it, and resume.

        Args:
            loads: One weight load, or several to carry out in turn. A generator is asked for each
                only when the one before is done.
            broadcast: Called in this thread with each load, while that is pending.
            pause: What becomes of running requests, as in `PauseSchedulerReqInput`.
            timeout: For each step. It defaults to that of the step's operation.

        Returns:
            The last load's result. Its `unverified` is "" if every engine is known to hold the
            new weights, and else says why that is not known.

        Raises:
            SwapError: A step failed on some engine. The fleet stays paused.
        """
        self._carrier.check_may_block()
        if inspect.iscoroutinefunction(broadcast):
            raise MisuseError("a broadcast that is a coroutine function needs AsyncClient")
        if isinstance(loads, AsyncIterable):
            raise MisuseError("loads from an asynchronous generator need AsyncClient")
        waits = Blocking()
        return run_blocking(self._swap(loads, _sender(broadcast, waits), pause, timeout, waits))

    def flush_when_idle(self, timeout: float = SHORT_TIMEOUT) -> CallResult[Any]:
        """Flush the cache as soon as no engine is too busy for it, or raise `CallTimeoutError`."""
        self._carrier.check_may_block()
        return run_blocking(self._flush_when_idle(timeout, Blocking()))

    def close(self) -> None:
        """Fail pending calls, abort streams, and release the thread, sockets and ipc files."""
        self._carrier.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @staticmethod
    def _home_loop() -> None:
        return None


@final
class AsyncClient(_BaseClient):
    """A client for the running event loop. It ends with that loop at the latest."""

    def __init__(self, carrier: Carrier, link: LinkName, engines: int = 0) -> None:
        super().__init__(carrier, link, engines)
        # A loop tells nobody that it closes, but it drops its timers then. Nothing else holds this.
        timer = self._home_loop().call_later(100 * _YEAR_SECONDS, int)
        self._with_the_loop = weakref.finalize(timer, carrier.close, _LOOP_HAS_ENDED)

    async def wait_ready(self, timeout: float = STARTUP_SECONDS) -> None:
        """Wait until the engines have connected, or raise `CallTimeoutError`."""
        readiness = self._carrier.start_waiting(seconds(timeout, STARTUP_SECONDS))
        await waiting.suspend(self._carrier, readiness)
        waiting.conclude(self._carrier, readiness)

    async def swap_weights(
        self,
        loads: _Load | Iterable[_Load] | AsyncIterable[_Load],
        broadcast: Callable[[_Load], object] | None = None,
        *,
        pause: PauseMode = "wait",
        timeout: float | None = None,
    ) -> CallResult[Any]:
        """As `Client.swap_weights`. A `broadcast` that is no coroutine function gets a thread."""
        waits = Suspending()
        return await self._swap(loads, _sender(broadcast, waits), pause, timeout, waits)

    async def flush_when_idle(self, timeout: float = SHORT_TIMEOUT) -> CallResult[Any]:
        """Flush the cache as soon as no engine is too busy for it, or raise `CallTimeoutError`."""
        return await self._flush_when_idle(timeout, Suspending())

    async def close(self) -> None:
        """Fail pending calls, abort streams, and release the thread, sockets and ipc files."""
        self._carrier.close()
        if (waiting_for_loop := self._with_the_loop.detach()) is not None:
            waiting_for_loop[0].cancel()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    @staticmethod
    def _home_loop() -> asyncio.AbstractEventLoop:
        try:
            return asyncio.get_running_loop()
        except RuntimeError:
            raise MisuseError("AsyncClient needs a running event loop; Client does not") from None
