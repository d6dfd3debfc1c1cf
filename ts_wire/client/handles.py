"""What `submit` returns for a call. A thread or a task can wait for it."""

import threading
from collections.abc import Generator
from typing import Any, Generic, final

from ts_wire.client.session.pending import Pending
from ts_wire.client.session.results import AnyReply_co, CallResult
from ts_wire.client.waiting import Owner, block, conclude, suspend
from ts_wire.protocol.errors import MisuseError


@final
class ExecutionHandle(Generic[AnyReply_co]):
    """A call that is under way. Get its result once, with `wait()` or `await`."""

    __slots__ = ("_call", "_owner", "_unused")

    def __init__(self, owner: Owner, call: Pending) -> None:
        self._owner, self._call = owner, call
        self._unused = threading.Lock()

    @property
    def timeout(self) -> float:
        """The seconds that the call has, counted from `submit`."""
        return self._call.timeout

    def done(self) -> bool:
        """Return whether waiting would return, or raise, at once."""
        return self._call.is_done

    def cancel(self) -> bool:
        """Give the call up; False if it had ended. Engines that have it still carry it out."""
        return self._owner.cancel(self._call)

    def wait(self) -> CallResult[AnyReply_co]:
        """Block until every engine has answered.

        Raises:
            CallError: There is no result, and the subclass says why.
            MisuseError: The handle was used before.
        """
        self._owner.check_may_block()
        self._use()
        block(self._owner, self._call)
        return self._result()

    def __await__(self) -> Generator[Any, None, CallResult[AnyReply_co]]:
        self._use()
        yield from suspend(self._owner, self._call).__await__()
        return self._result()

    def __repr__(self) -> str:
        return f"<ExecutionHandle of {self._call.name}, {'done' if self.done() else 'pending'}>"

    def _use(self) -> None:
        if not self._unused.acquire(False):
            raise MisuseError(f"the handle of {self._call.name} was waited for already")

    def _result(self) -> CallResult[AnyReply_co]:
        conclude(self._owner, self._call)
        assert self._call.result is not None
        return self._call.result
