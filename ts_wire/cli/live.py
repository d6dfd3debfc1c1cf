"""What `tap` and `record` share: showing and recording messages as they come, and stopping."""

import argparse
import contextlib
import os
import select
import signal
import sys
from collections.abc import Callable, Iterator

from ts_wire.capture import CapturedMessage, Timeline
from ts_wire.capture.coverage import Coverage
from ts_wire.capture.formats.recording.flight import FlightRecorder
from ts_wire.cli import status
from ts_wire.cli.link_options import note
from ts_wire.cli.terminal import FAINT, Terminal

_PATIENCE_SECONDS = 1.0
_STANDARD_OUTPUTS = (1, 2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--engines", type=int, metavar="N", help="how many ranks answer each control request")
    add("--quiet", action="store_true", help="print only the findings")


def engines_of(arguments: argparse.Namespace) -> int | None:
    engines: int | None = arguments.engines
    if engines is not None and engines < 1:
        raise status.UsageError("--engines must be at least 1")
    return engines


class Watcher:
    """Shows and records messages. A full disk or a closed pager stops only that one of the two.

    Attributes:
        count: The messages so far.
    """

    def __init__(self, timeline: Timeline, is_quiet: bool, reassurance: str) -> None:
        self.terminal, self.count = Terminal(sys.stdout), 0
        self._timeline, self._is_showing, self._reassurance = timeline, not is_quiet, reassurance
        self._recorder: FlightRecorder | None = None

    def record_to(self, path: str, limit: int | None = None) -> None:
        self._recorder = FlightRecorder(path, limit)

    def observe(self, message: CapturedMessage) -> None:
        self.count += 1
        self._record(lambda recorder: recorder.write(message))
        entry = self._timeline.feed(message)
        if not self._is_showing:
            return
        try:
            if self.count == 1:
                self.terminal.line([(Timeline.HEADER, FAINT)])
            self.terminal.entry(entry)
            sys.stdout.flush()
        except OSError as error:
            self._is_showing = False
            self._give_up("showing", error)

    def finish(self, coverage: Coverage) -> None:
        self._record(lambda recorder: recorder.finish(coverage))

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(self, *details: object) -> None:
        if self._recorder is not None:
            self._recorder.close()
            self._recorder = None

    def _record(self, write: Callable[[FlightRecorder], None]) -> None:
        try:
            if self._recorder is not None:
                write(self._recorder)
        except OSError as error:
            self.__exit__()
            self._give_up("recording", error)

    def _give_up(self, what: str, error: OSError) -> None:
        with contextlib.suppress(OSError):
            note(f"stopped {what}, {self._reassurance}: {error}")


@contextlib.contextmanager
def stopped_by_signal(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on Ctrl-C or SIGTERM, and see that no blocked output outlasts it for long.

    Python resumes a write that a signal interrupts. So from then on a timer looks at the outputs
    each second, and points one that is still full at the null device, where the write succeeds.
    """

    def on_stop(*_: object) -> None:
        stop()
        _set_timer(_PATIENCE_SECONDS)

    def on_timer(*_: object) -> None:
        for output in _STANDARD_OUTPUTS:
            with contextlib.suppress(OSError):
                if not select.select([], [output], [], _PATIENCE_SECONDS / 2)[1]:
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
