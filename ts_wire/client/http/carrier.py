"""Carries a client's calls over HTTP, on a thread and an event loop of its own.

As on the other links, a caller only checks a call and hands it over. So the call proceeds while
the caller blocks in a broadcast, and an interrupt in the caller's thread tears nothing.
"""

import asyncio
import contextlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, final

from ts_wire.client.http import actions
from ts_wire.client.http.exchange import Exchanger, base_url
from ts_wire.client.http.http_call import HttpCall
from ts_wire.client.http.secret import Secret
from ts_wire.client.http.workers import Action, HttpFleet
from ts_wire.client.session.fleet import SHARED_OFFSET
from ts_wire.client.session.pending import Pending
from ts_wire.client.session.roster import EngineChange
from ts_wire.errors import WireError
from ts_wire.messages.calls import ControlCall
from ts_wire.messages.control import InitWeightsUpdateGroupReqInput
from ts_wire.messages.control_families import (
    LONG_TIMEOUT,
    SHORT_TIMEOUT,
    ControlOutput,
    ControlRequest,
)
from ts_wire.messages.handshake import EngineCoreReadyResponse
from ts_wire.protocol import methods
from ts_wire.protocol.arguments import seconds
from ts_wire.protocol.errors import (
    AddressError,
    CallCancelledError,
    CallError,
    CallTimeoutError,
    ClosedError,
    InvalidJobError,
    MisuseError,
    QueueFullError,
    UnsupportedError,
)
from ts_wire.text import counted, quoted

_Work: TypeAlias = Callable[[], Coroutine[Any, Any, None]]
_JOIN_GROUP = (
    InitWeightsUpdateGroupReqInput.tag(),
    InitWeightsUpdateGroupReqInput.__methods__[0].name,
)


@final
class HttpCarrier:
    """`home` is the loop of an `AsyncClient`, which must not be blocked."""

    def __init__(
        self,
        urls: Sequence[str],
        token: str | None,
        selector: str | None,
        max_pending: int,
        home: asyncio.AbstractEventLoop | None,
    ) -> None:
        secret = Secret(token)
        bases = list(dict.fromkeys(map(base_url, urls)))
        if not bases:
            raise AddressError("give the URL of at least one engine or gateway")
        if selector is not None and not (isinstance(selector, str) and selector.strip()):
            raise MisuseError(f"a selector looks like 'role=policy', not {quoted(selector)}")
        needs_tls = any(url.lower().startswith("https") for url in bases)
        self._exchanger = Exchanger(secret, needs_tls=needs_tls)
        self._fleet, self._actions = HttpFleet(bases, selector, self._exchanger), actions.Actions()
        self._switchboard = self._actions.switchboard
        self._max_pending, self._process = max_pending, os.getpid()
        self._home_thread = None if home is None else threading.get_ident()
        self._tasks: dict[HttpCall, asyncio.Task[None] | None] = {}
        # The tasks of calls that have ended, which stay to hear their late answers.
        self._listening: dict[asyncio.Task[None], asyncio.TimerHandle] = {}
        self._why_closed = ""
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._serve, name="ts-wire-http", daemon=True)
        self._thread.start()

    def start_request(
        self,
        request: ControlRequest[Any] | ControlCall,
        timeout: float | None,
        engines: Iterable[Any] | None,
    ) -> Pending:
        if isinstance(request, ControlCall):
            return self.start_call(request.method, request.args, timeout, engines)
        action, limit = self._actions.operation(request), request.default_timeout()
        name = methods.method_of(request).name
        call = HttpCall(name, seconds(timeout, limit), [], reply_type=request.reply_type())
        return self._ask(call, action, engines)

    def start_call(
        self, method: str, args: list[Any], timeout: float | None, engines: Iterable[Any] | None
    ) -> Pending:
        action, limit = self._actions.named(method, args)
        return self._ask(HttpCall(method, seconds(timeout, limit), []), action, engines)

    def start_abort(self, rids: Sequence[str] | None) -> Pending:
        action = self._switchboard.abort_all if rids is None else actions.aborting(rids)
        return self._ask(HttpCall("abort", SHORT_TIMEOUT, []), action, None)

    def start_flush_if_idle(self, timeout: float) -> Pending:
        return self._ask(HttpCall("flush_cache", timeout, []), actions.flush_if_idle, None)

    def start_waiting(self, timeout: float) -> Pending:
        call = HttpCall("waiting for workers", timeout, [])
        return self._start(call, lambda: self._fleet.wait_ready(call.progress))

    def cancel(self, item: Pending) -> bool:
        """The call ends a moment later, on the link's thread, with the replies that have come."""
        if item.is_done or not isinstance(item, HttpCall) or self._process != os.getpid():
            return False
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._end, item, CallCancelledError, " was cancelled")
        return True

    def close(self, reason: str = "the client is closed") -> None:
        if self._process == os.getpid():
            self._why_closed = self._why_closed or reason
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._shut)
            self._thread.join()

    def check_alive(self) -> None:
        if self._process != os.getpid():
            raise ClosedError("a client does not survive a fork: make a new one in this process")

    def check_may_block(self) -> None:
        self.check_alive()
        if threading.get_ident() == self._home_thread and not self._why_closed:
            raise MisuseError("blocking here would stop the client's own event loop: use await")

    @property
    def incarnations(self) -> Mapping[Any, object]:
        """A gateway gives a worker that registers anew another id. Nothing else shows a restart."""
        return {name: worker.id for name, worker in self._fleet.known.copy().items()}

    def twins_among(self, names: Iterable[Any]) -> list[str]:
        """Return the URLs that a gateway lists for more than one of these workers."""
        listings = Counter(self._fleet.known[name].twin_of for name in names)
        return [url for url, count in listings.items() if url is not None and count > 1]

    def unanswered(self) -> list[tuple[str, type]]:
        """Return each worker that may yet carry out a load or a switch, with the operation."""
        return self._switchboard.unanswered()

    def reset(self, reply_type: type[ControlOutput] | None) -> int:
        return self._switchboard.forget(reply_type)

    # What only the ZMQ links have.

    @property
    def addresses(self) -> NoReturn:
        raise UnsupportedError("an HTTP client binds no addresses")

    @property
    def problems(self) -> list[WireError]:
        return []

    @property
    def registrations(self) -> dict[int, EngineCoreReadyResponse]:
        return {}

    @property
    def changes(self) -> list[EngineChange]:
        return []

    @property
    def newcomers(self) -> dict[int, str]:
        return {}

    def start_job(self, job: object, timeout: float | None, engines: object) -> NoReturn:
        raise UnsupportedError("the HTTP link carries control calls, and no jobs")

    def start_steps(self, keeps_open: bool) -> NoReturn:
        raise UnsupportedError("the HTTP link carries no jobs, so it has no steps")

    def admit(self, engine: int) -> None:
        raise UnsupportedError("the HTTP link carries no jobs, so it holds no engine back")

    def warn(self) -> None:
        pass

    def _ask(self, call: HttpCall, action: Action, engines: Iterable[Any] | None) -> Pending:
        names = None if engines is None else _names(engines)

        async def work() -> None:
            if call.name in _JOIN_GROUP and len(workers := names or await self._fleet.census()) > 1:
                raise InvalidJobError(f"{workers[0]} and {workers[1]} {SHARED_OFFSET}")
            await self._fleet.ask(action, names, call.progress)

        return self._start(call, work)

    def _start(self, call: HttpCall, work: _Work) -> Pending:
        self.check_alive()
        if len(self._tasks) >= self._max_pending:
            others = counted(len(self._tasks), "call")
            raise QueueFullError(f"{call.name}: {others} pending already (max_pending)")
        try:
            self._tasks[call] = None
            self._loop.call_soon_threadsafe(self._begin, call, work)
        except RuntimeError:
            pass
        # Looked at last: if the client was still open then, closing will find the call.
        if self._why_closed:
            self._tasks.pop(call, None)
            raise ClosedError(self._why_closed)
        return call

    # The rest runs on the link's thread.

    def _serve(self) -> None:
        with contextlib.closing(self._loop), contextlib.closing(self._exchanger):
            self._loop.run_forever()

    def _begin(self, call: HttpCall, work: _Work) -> None:
        if not self._why_closed:
            self._tasks[call] = self._loop.create_task(self._carry(call, work))

    async def _carry(self, call: HttpCall, work: _Work) -> None:
        reason = f" timed out after {call.timeout:g} s"
        timer = self._loop.call_later(call.timeout, self._end, call, CallTimeoutError, reason)
        try:
            await work()
        except CallError as error:
            self._end(call, type(error), f": {error}")
        except Exception as error:
            # Nothing is expected here, but a call must end whatever happens.
            self._end(call, CallError, f" failed with {self._exchanger.secret.hide(repr(error))}")
        else:
            self._end(call)
        finally:
            timer.cancel()

    def _end(self, call: HttpCall, kind: type[CallError] | None = None, reason: str = "") -> None:
        task = self._tasks.pop(call, None)
        if not call.is_done:
            call.end(kind, reason)
        if task is None or kind is None:
            return
        if not self._switchboard.listens_to(call.visits()):
            task.cancel()
            return
        # Only the answer can show that a load will not land later, so the connection stays open.
        self._listening[task] = self._loop.call_later(LONG_TIMEOUT, task.cancel)
        task.add_done_callback(lambda done: self._listening.pop(done).cancel())

    def _shut(self) -> None:
        for call in list(self._tasks):
            self._end(call, ClosedError, f" ended because {self._why_closed}")
        for task in self._listening:
            task.cancel()
        # The cancelled tasks still have their connections to close.
        ended = asyncio.gather(*asyncio.all_tasks(self._loop), return_exceptions=True)
        ended.add_done_callback(lambda _: self._loop.stop())


def _names(engines: Iterable[Any]) -> list[str]:
    names = list(engines) if isinstance(engines, Iterable) and not isinstance(engines, str) else []
    if not names or not all(isinstance(name, str) for name in names):
        raise MisuseError("engines takes a list of workers' names, as in a result's `engines`")
    return list(dict.fromkeys(names))
