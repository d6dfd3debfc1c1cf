"""Judges messages as they come, and passes the result to the screen, the probe and the file."""

import argparse
import contextlib
import math
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from ts_wire.capture import Capture, CapturedMessage, Finding, Timeline
from ts_wire.capture.formats.recording.flight import FlightRecorder
from ts_wire.capture.message import ConnectionChange
from ts_wire.cli import status
from ts_wire.cli.inspect import add_patience_option
from ts_wire.cli.link_options import note
from ts_wire.cli.live.overview import Kind, Overview, TokenRates
from ts_wire.cli.live.screen import Mode, Screen
from ts_wire.wire import Wire

if TYPE_CHECKING:
    from ts_wire.cli.live.probe import Probe

_OVERVIEW_SECONDS = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_patience_option(parser)
    add("--serve", type=_host_and_port, metavar="HOST:PORT", help="answer /health and /metrics")
    add("--engines", type=int, metavar="N", help="how many ranks answer each control request")
    add = parser.add_argument_group(
        "output (by default a table on a terminal, else messages)"
    ).add_argument
    add("--messages", action="store_true", help="print a line for each message")
    add("--quiet", action="store_true", help="print only the findings")
    add("--json", action="store_true", help="print only the findings, as JSON lines")


class Watcher:
    """A full disk stops only the recording, and a closed pager only the screen.

    Attributes:
        count: The messages so far.
        coverage: For what the source of the messages learns beside them.
    """

    def __init__(
        self,
        arguments: argparse.Namespace,
        reassurance: str,
        classes: Mapping[str, type[Wire]] | None = None,
    ) -> None:
        if arguments.engines is not None and arguments.engines < 1:
            raise status.UsageError("--engines must be at least 1")
        self._timeline = Timeline(
            engines=arguments.engines,
            classes=classes,
            patience=arguments.patience,
            alert=self._alert,
        )
        # The timeline takes a coverage only as part of a capture.
        self._capture = Capture(b"")
        self.coverage, self.count = self._capture._coverage, 0
        self.coverage.findings.on_add = self._alert
        self._screen: Screen | None = Screen(_mode_of(arguments))
        self._recorder: FlightRecorder | None = None
        self._reassurance, self._rates = reassurance, TokenRates()
        self._raised, self._cleared = Counter[Kind](), Counter[Kind]()
        self._news: list[tuple[Finding, bool]] = []
        self._now = self._overview_time = time.time()
        self._probe: Probe | None = None
        if arguments.serve is not None:
            from ts_wire.cli.live import probe

            self._probe = probe.Probe(arguments.serve[0], arguments.serve[1], self._overview())

    def __enter__(self) -> "Watcher":
        return self

    def __exit__(self, *details: object) -> None:
        self._show(Screen.leave_table)
        self._close_recording()
        if self._probe is not None:
            self._probe.close()

    def record_to(self, path: str, limit: int | None = None) -> None:
        self._recorder = FlightRecorder(path, limit)

    def announce(self, text: str) -> None:
        """Say that it has begun."""
        url = self._probe and self._probe.url
        note(f"{text}; serving {url}/health and /metrics" if url else text)

    def observe(self, message: CapturedMessage) -> None:
        self.count += 1
        self._record(lambda recorder: recorder.write(message))
        entry = self._timeline.feed(message)
        self._show(lambda screen: screen.entry(entry))

    def advance(
        self,
        now: float,
        changes: Sequence[ConnectionChange] = (),
        missing: str = "",
        lag: float = 0,
    ) -> None:
        """Take the time, up to which all messages have been observed. Call it often.

        Args:
            missing: Which frontend has ended, if that is trouble.
            lag: How many seconds ago that time was.
        """
        self._now = self.coverage.end_time = now
        self._timeline.advance(now, changes)
        news, self._news = self._news, []
        if news or changes:
            self._record(lambda recorder: recorder.write_moment(now, changes))
        # Whoever reads of a stall may ask /health at once, so the probe learns of it first.
        if news or changes or abs(now - self._overview_time) >= _OVERVIEW_SECONDS:
            self._overview_time, overview = now, self._overview(missing, lag)
            if self._probe is not None:
                self._probe.overview = overview
            self._show(lambda screen: screen.overview(overview, now))
        self._show(lambda screen: screen.findings(news, now))

    def finish(self, missing: str = "") -> int:
        """Print all findings and how the engines were left. Return the exit status."""
        self._record(lambda recorder: recorder.finish(self.coverage))
        self._close_recording()
        if self._probe is not None:
            self._probe.overview = self._overview(missing, -math.inf)
        findings = list(filter(_is_news, self._timeline.findings(self._capture)))
        health = self._timeline.status(self._capture)
        self._show(lambda screen: screen.conclude(findings, health, self._now))
        return status.FAULTS if any(each.is_fault for each in findings) else status.FINE

    def _overview(self, missing: str = "", lag: float = 0) -> Overview:
        health = self._timeline.status()
        rows = self._rates.rows_of(health, self._now)
        counts = dict(self._raised), dict(self._cleared)
        return Overview(time.monotonic() - lag, health, rows, self.count, *counts, missing)

    def _alert(self, finding: Finding, is_cleared: bool = False) -> None:
        if _is_news(finding):
            (self._cleared if is_cleared else self._raised)[finding.rule, finding.is_fault] += 1
            self._news.append((finding, is_cleared))

    def _show(self, show: Callable[[Screen], None]) -> None:
        try:
            if self._screen is not None:
                show(self._screen)
        except OSError as error:
            self._screen = None
            # Python would try to flush it again on exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            self._give_up("showing", error)

    def _record(self, write: Callable[[FlightRecorder], None]) -> None:
        try:
            if self._recorder is not None:
                write(self._recorder)
        except OSError as error:
            self._close_recording()
            self._give_up("recording", error)

    def _close_recording(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
            self._recorder = None

    def _give_up(self, what: str, error: OSError) -> None:
        with contextlib.suppress(OSError):
            note(f"stopped {what}, {self._reassurance}: {error}")


def _is_news(finding: Finding) -> bool:
    """Joining connections that are running is what `record` is for. Only its file says so."""
    return finding.rule != "joined-late"


def _mode_of(arguments: argparse.Namespace) -> Mode:
    if arguments.messages and (arguments.json or arguments.quiet):
        raise status.UsageError("--messages goes with neither --json nor --quiet")
    if arguments.json or arguments.quiet:
        return "json" if arguments.json else "quiet"
    can_redraw = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    return "table" if can_redraw and not arguments.messages else "messages"


def _host_and_port(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    is_port = port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) < 1 << 16
    if not (colon and is_port) or "/" in host:
        raise argparse.ArgumentTypeError(
            f"expected HOST:PORT, such as 127.0.0.1:9400, or :9400 for all; got {text!r}"
        )
    return host.removeprefix("[").removesuffix("]"), int(port)
