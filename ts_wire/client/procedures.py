"""Lets a procedure of several calls be written once, as a coroutine, for both clients.

It waits only through a `Waiting`. `Blocking` never suspends, so `run_blocking` takes the coroutine
to its end in one step, in the caller's thread and with no event loop.
"""

import asyncio
import inspect
import time
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar, final

from ts_wire.client.handles import ExecutionHandle
from ts_wire.client.session.results import CallResult
from ts_wire.protocol.errors import MisuseError

_Result = TypeVar("_Result")


class Waiting(Protocol):
    async def result(self, handle: ExecutionHandle[Any]) -> CallResult[Any]: ...

    async def sleep(self, seconds: float) -> None: ...

    async def run(self, function: Callable[[Any], object], argument: object) -> None: ...


@final
class Blocking:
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
    async def result(self, handle: ExecutionHandle[Any]) -> CallResult[Any]:
        return await handle

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def run(self, function: Callable[[Any], object], argument: object) -> None:
        """A plain function may block, so it gets a thread. What it returns may be awaitable."""
        if inspect.iscoroutinefunction(function):
            returned: object = function(argument)
        else:
            returned = await asyncio.to_thread(function, argument)
        if inspect.isawaitable(returned):
            await returned


def run_blocking(procedure: Coroutine[Any, Any, _Result]) -> _Result:
    try:
        procedure.send(None)
    except StopIteration as end:
        result: _Result = end.value
        return result
    raise AssertionError("a blocking procedure was suspended")
