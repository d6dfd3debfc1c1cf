"""How a caller waits, and how it is interrupted.

Callers are coroutines, so that one text serves both clients. With `Blocking` waits such a
coroutine never suspends, and a thread runs it like a plain function.
"""

import asyncio
import random
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ts_wire import transport as t

_Result = TypeVar("_Result")


class Interrupter:
    """Raises `KeyboardInterrupt` from a real signal, some microseconds into a call."""

    def __init__(self, is_on: Callable[[], bool], chance: random.Random) -> None:
        self._is_on, self._chance = is_on, chance
        self._is_armed = False
        signal.signal(signal.SIGALRM, self._on_alarm)

    def is_due(self) -> bool:
        return self._is_on() and self._chance.random() < 0.5

    def run(self, action: Callable[[], _Result]) -> _Result:
        if threading.current_thread() is not threading.main_thread() or not self.is_due():
            return action()
        try:
            self._is_armed = True
            signal.setitimer(signal.ITIMER_REAL, 10 ** self._chance.uniform(-5.5, -3))
            return action()
        finally:
            self._is_armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _on_alarm(self, *_: object) -> None:
        if self._is_armed:
            self._is_armed = False
            raise KeyboardInterrupt


@dataclass
class Blocking:
    """How a thread waits."""

    interrupter: Interrupter

    async def result(self, handle: t.ExecutionHandle[Any] | t.TokenStream) -> Any:
        return self.interrupter.run(handle.wait)

    def iterator(self, stream: t.TokenStream) -> Any:
        return iter(stream)

    async def next(self, iterator: Any) -> Any:
        return self.interrupter.run(lambda: next(iterator, None))

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


@dataclass
class Awaiting:
    """How a task waits. What interrupts it there is its cancellation."""

    interrupter: Interrupter

    async def result(self, handle: t.ExecutionHandle[Any] | t.TokenStream) -> Any:
        return await self._cancellable(handle)

    def iterator(self, stream: t.TokenStream) -> Any:
        return aiter(stream)

    async def next(self, iterator: Any) -> Any:
        return await self._cancellable(anext(iterator, None))

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _cancellable(self, waiting: Awaitable[_Result]) -> _Result:
        if not self.interrupter.is_due() or (task := asyncio.current_task()) is None:
            return await waiting
        timer = task.get_loop().call_later(0.01, task.cancel)
        try:
            return await waiting
        finally:
            timer.cancel()
