"""A flush that waits for the engines to go idle. A flush does no harm twice, so it is repeated."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from ts_wire.client.handles import ExecutionHandle
from ts_wire.client.procedures import Waiting
from ts_wire.client.session.results import CallResult
from ts_wire.protocol.errors import CallTimeoutError

_SHORTEST_REST, _LONGEST_REST = 0.01, 0.5


async def flush_when_idle(
    attempt: Callable[[float], ExecutionHandle[Any]], timeout: float, waiting: Waiting
) -> CallResult[Any]:
    """`attempt` starts one flush, given its timeout. Only a refusal is tried again."""
    deadline, rest = monotonic() + timeout, _SHORTEST_REST
    result = await waiting.result(attempt(timeout))
    while not result.success:
        if monotonic() + rest >= deadline:
            said = repr(result.message[:300]) if result.message else "the flush was refused"
            error = CallTimeoutError(f"the engines did not go idle within {timeout:g} s: {said}")
            error.replies, error.engines, error.was_sent = result.replies, result.engines, True
            raise error
        await waiting.sleep(rest)
        rest = min(2 * rest, _LONGEST_REST)
        # The last attempt gets time to be answered, so that the error can say who was busy.
        result = await waiting.result(attempt(max(deadline - monotonic(), 1.0)))
    return result
