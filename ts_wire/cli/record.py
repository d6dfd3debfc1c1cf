"""Attach to a running frontend or gateway, show its traffic live, and write a recording.

It needs no restart and no change of address, and it sees ipc:// too. It needs Linux, and the
right to trace. Ctrl-C detaches and prints the findings. The process goes on whatever
happens to the recorder.
"""

import argparse
import contextlib
import os
import re

from ts_wire.capture import Capture, CaptureError, Timeline
from ts_wire.capture.formats.recording.flight import SMALLEST_LIMIT
from ts_wire.capture.message import ConnectionChange
from ts_wire.capture.tracing.attachment import Tick, Tracing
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
    add(
        "--pid",
        required=True,
        type=_pids,
        action="extend",
        help="a frontend or gateway, or a process that has started some; may be repeated",
    )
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
    classes = inputs.classes_of(arguments)
    timeline = Timeline(engines=live.engines_of(arguments), classes=classes)
    capture = Capture(b"")
    coverage = capture._coverage
    with contextlib.ExitStack() as stack:
        watcher = stack.enter_context(live.Watcher(timeline, arguments.quiet, "still attached"))
        watcher.record_to(arguments.file, arguments.max_size)
        try:
            attachment = Tracing(arguments.pid, arguments.seconds, coverage, classes)
        except CaptureError as error:
            os.unlink(arguments.file)
            raise status.UsageError(str(error)) from None
        stack.callback(attachment.close)
        stack.enter_context(live.stopped_by_signal(attachment.stop))
        link_options.note(f"attached to {attachment.name}; Ctrl-C detaches")
        changes: list[ConnectionChange] = []
        for event in attachment:
            if isinstance(event, Tick):
                changes += event.changes
            else:
                event.changes, changes = [*changes, *event.changes], []
                watcher.observe(event)
        coverage.last_changes[:0] = changes
        watcher.finish(coverage)
        link_options.note(f"detached after {counted(watcher.count, 'message')}")
        result = watcher.terminal.findings(timeline.findings(capture))
        if watcher.count and result == status.FINE:
            watcher.terminal.lines([[], [("no faults found", FAINT)]])
        return result


def _pids(text: str) -> list[int]:
    """Take several at once, as pgrep prints them."""
    words = text.replace(",", " ").split()
    if not words or not all(word.isascii() and word.isdecimal() for word in words):
        raise argparse.ArgumentTypeError(f"expected the number of a process, got {text!r}")
    return list(map(int, words))


def _size(text: str) -> int:
    match = _SIZE.fullmatch(text)
    size = int(float(match[1]) * _UNITS[match[2].lower()]) if match else 0
    if size < SMALLEST_LIMIT:
        raise argparse.ArgumentTypeError(
            f"expected a size of at least {SMALLEST_LIMIT >> 10}K, such as 500M or 2G, got {text!r}"
        )
    return size
