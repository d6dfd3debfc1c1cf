"""Lets a procedure of several calls be written once, as a coroutine, for both clients.

It waits only through a `Waiting`. `Blocking` never suspends, so `run_blocking` takes the coroutine
to its end in one step, in the caller's thread and with no event loop.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar, final

from ts_wire.client.handles import ExecutionHandle
from ts_wire.client.session.results import CallResult
from ts_wire.protocol.errors import MisuseError

_Result = TypeVar("_Result")


class Waiting(Protocol):
    @property
    def is_busy(self) -> bool:
        """Whether a function that `run` started still runs, as it can after a cancellation."""

    async def result(self, handle: ExecutionHandle[Any]) -> CallResult[Any]: ...

    async def sleep(self, seconds: float) -> None: ...

    async def run(self, function: Callable[[Any], object], argument: object) -> None: ...


@final
class Blocking:
    is_busy = False

    async def result(self, handle: ExecutionHandle[Any]) -> CallResult[Any]:
        return handle.wait()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def run(self, function: Callable[[Any], object], argument: object) -> None:
        if inspect.iscoroutine(returned := function(argument)):
            returned.close()
            raise MisuseError("a coroutine function needs AsyncClient")


@final
class Suspending:
    def __init__(self) -> None:
        self._running = threading.Lock()
        self._is_cancelled = False

    @property
    def is_busy(self) -> bool:
        return self._running.locked()

    async def result(self, handle: ExecutionHandle[Any]) -> CallResult[Any]:
        return await handle

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def run(self, function: Callable[[Any], object], argument: object) -> None:
        """A plain function may block, so it gets a thread. What it returns may be awaitable."""
        if inspect.iscoroutinefunction(function):
            returned: object = function(argument)
        else:
            try:
                returned = await asyncio.to_thread(self._run_in_thread, function, argument)
            except asyncio.CancelledError:
                self._is_cancelled = True
                raise
        if inspect.isawaitable(returned):
            await returned

    def _run_in_thread(self, function: Callable[[Any], object], argument: object) -> object:
        with self._running:
            return None if self._is_cancelled else function(argument)


def run_blocking(procedure: Coroutine[Any, Any, _Result]) -> _Result:
    try:
        procedure.send(None)
    except StopIteration as end:
        result: _Result = end.value
        return result
    raise AssertionError("a blocking procedure was suspended")
