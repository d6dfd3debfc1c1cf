"""Attach to a running frontend or gateway, show its traffic live, and write a recording.

It needs no restart and no change of address, and it sees ipc:// too. It runs strace, so it needs
Linux and the right to trace. Ctrl-C detaches and prints the findings. The process goes on whatever
happens to the recorder.
"""

import argparse
import contextlib
import os
import re
import sys

from ts_wire.capture import Capture, CaptureError, Finding, Timeline
from ts_wire.capture.formats.recording.flight import SMALLEST_LIMIT
from ts_wire.capture.formats.strace.tracing import Tracing
from ts_wire.cli import inputs, link_options, live, status
from ts_wire.cli.terminal import FAINT
from ts_wire.text import counted

EXAMPLES = """\
examples:
  ts-wire record --pid 4242 --seconds 10 run.tswire
  ts-wire record --pid "$(pgrep -of 'vllm serve')" run.tswire
  ts-wire record --pid 4242 --max-size 500M --quiet hang.tswire     keep only the latest traffic
  ts-wire inspect hang.tswire                                       also while it is being written

Exit status: 0 fine, 1 the traffic has faults, 2 wrong usage, or it cannot attach."""

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?([kmgt]?)(?:i?b)?", re.IGNORECASE)
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="the recording, which must not exist yet")
    add("--pid", required=True, type=int, help="the frontend's or the gateway's process")
    add("--seconds", type=link_options.seconds, metavar="N", help="detach after this long")
    add(
        "--max-size",
        type=_size,
        metavar="SIZE",
        help="the file's size limit, such as 500M: older traffic makes room for the latest",
    )
    live.add_arguments(parser)
    inputs.add_schema_option(parser)


def run(arguments: argparse.Namespace) -> int:
    timeline = Timeline(engines=live.engines_of(arguments), classes=inputs.classes_of(arguments))
    with contextlib.ExitStack() as stack:
        watcher = stack.enter_context(live.Watcher(timeline, arguments.quiet, "still attached"))
        watcher.record_to(arguments.file, arguments.max_size)
        try:
            tracing = Tracing(arguments.pid, arguments.seconds)
        except CaptureError as error:
            os.unlink(arguments.file)
            raise status.UsageError(str(error)) from None
        stack.callback(tracing.close)
        stack.enter_context(live.stopped_by_signal(tracing.stop))
        process = f"process {arguments.pid} ({tracing.name})"
        link_options.note(f"attached to {process}; Ctrl-C detaches")
        capture = Capture(tracing.output, format="strace")
        for message in capture:
            watcher.observe(message)
        if failure := tracing.failure():
            capture._coverage.findings.fault("unreadable", f"the trace broke off: {failure}")
        watcher.finish(capture._coverage)
        link_options.note(f"detached after {counted(watcher.count, 'message')}")
        return _conclude(watcher, timeline.findings(capture), process)


def _conclude(watcher: live.Watcher, findings: list[Finding], process: str) -> int:
    if not watcher.count:
        text = f"{process} sent and received no message: it is idle, or it is not the frontend"
        findings.append(Finding("no-messages", text, is_fault=False))
    result = watcher.terminal.findings(findings)
    if watcher.count and result == status.FINE:
        watcher.terminal.lines([[], [("no faults found", FAINT)]])
    sys.stdout.flush()
    return result


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    size = int(float(match[1]) * _UNITS[match[2].lower()]) if match else 0
    if size < SMALLEST_LIMIT:
        raise argparse.ArgumentTypeError(
            f"expected a size of at least {SMALLEST_LIMIT >> 10}K, such as 500M or 2G, got {text!r}"
        )
    return size
