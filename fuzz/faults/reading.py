"""The three ways in which a caller reads streams: row by row, as whole results, and in steps."""

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import ts_wire as w
from fuzz.faults.history import Attempt
from fuzz.faults.waits import Awaiting, Blocking
from ts_wire import transport as t

_Result = TypeVar("_Result")


async def by_rows(
    waits: Blocking | Awaiting,
    attempt: Attempt,
    stream: t.TokenStream,
    gives_up: Callable[[], bool],
) -> str:
    # A loop's own iterator is in native code, and `next(stream)` is not.
    rows, outcome = waits.iterator(stream) if attempt.serial % 4 else stream, "done"
    while not gives_up():
        row = await timed([attempt], waits.next(rows))
        if row is None:
            return outcome
        outcome = _note(attempt, row)
    return "abandoned"


async def whole(waits: Blocking | Awaiting, attempt: Attempt, stream: t.TokenStream) -> str:
    try:
        return _note(attempt, await timed([attempt], waits.result(stream)))
    except t.CallError as error:
        if error.output is not None:
            _note(attempt, error.output)
        raise
    finally:
        # The timeout is for each token.
        attempt.longest_wait /= 1 + len(attempt.tokens)


async def in_steps(
    waits: Blocking | Awaiting,
    client: t.Client | t.AsyncClient,
    streams: list[tuple[Attempt, t.TokenStream]],
    outcomes: dict[int, str],
) -> None:
    """Note in `outcomes`, by serial, how each stream's last row ended it."""
    unfinished = {stream.rid: attempt for attempt, stream in streams}
    with waits.interrupter.run(lambda: client.steps(stream for _, stream in streams)) as steps:
        while (step := await timed([*unfinished.values()][:1], waits.next(steps))) is not None:
            for row in step:
                outcome = _note(unfinished[row.rid], row)
                if row.finished_reason:
                    outcomes[unfinished.pop(row.rid).serial] = outcome
    assert not unfinished, "the steps ended before their streams"


async def timed(attempts: list[Attempt], waiting: Awaitable[_Result]) -> _Result:
    start = time.monotonic()
    try:
        return await waiting
    finally:
        for attempt in attempts:
            attempt.longest_wait = max(attempt.longest_wait, time.monotonic() - start)


def _note(attempt: Attempt, row: w.OutputRow) -> str:
    attempt.tokens += row.output_ids
    return {"abort": "aborted", "error": "error"}.get(row.finished_reason, "done")
