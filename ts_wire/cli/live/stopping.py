"""Ending on Ctrl-C or SIGTERM, also while an output is blocked."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator

_CHECK_SECONDS = 1.0
_STANDARD_OUTPUTS = (1, 2)


@contextlib.contextmanager
def stopped_by_signal(*stops: Callable[[], None]) -> Iterator[None]:
    """Call `stops` on Ctrl-C or SIGTERM, and see that no blocked output outlasts it for long.

    Python resumes a write that a signal interrupts. So from then on a timer looks at the outputs
    each second, and points one that is still full at the null device, where the write succeeds.
    """

    def on_stop(*_: object) -> None:
        for stop in stops:
            stop()
        _set_timer(_CHECK_SECONDS)

    def on_timer(*_: object) -> None:
        for output in _STANDARD_OUTPUTS:
            with contextlib.suppress(OSError):
                if not select.select([], [output], [], _CHECK_SECONDS / 2)[1]:
                    os.dup2(os.open(os.devnull, os.O_WRONLY), output)

    handlers = {signal.SIGINT: on_stop, signal.SIGTERM: on_stop}
    if sys.platform != "win32":
        handlers[signal.SIGALRM] = on_timer
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
        sys.stdout.flush()
    finally:
        _set_timer(0)
        for number, handler in before.items():
            signal.signal(number, handler)


def _set_timer(interval: float) -> None:
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_REAL, interval, interval)
