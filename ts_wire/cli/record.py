"""Attach to a running frontend or gateway, judge its engines live, and write a recording.

It needs no restart and no change of address, and it sees ipc:// too. It needs Linux, and the right
to trace. Findings are printed as they arise and clear. The process goes on whatever happens to the
recorder.
"""

import argparse
import contextlib
import os
import re
import threading

from ts_wire.capture import CaptureError
from ts_wire.capture.formats.recording.flight import SMALLEST_LIMIT
from ts_wire.capture.tracing.attachment import Tick, Tracing
from ts_wire.cli import inputs, link_options, status
from ts_wire.cli.live import watcher as live
from ts_wire.cli.live.stopping import stopped_by_signal
from ts_wire.text import counted

EXAMPLES = """\
examples:
  ts-wire record --pid 4242 --seconds 30 run.tswire
  ts-wire record --pid "$(pgrep -of 'vllm serve')" run.tswire
  ts-wire record --pid 4242 --serve 127.0.0.1:9400 --json           /health, /metrics, and no file
  ts-wire record --pid 4242 --max-size 500M --quiet hang.tswire     keep only the latest traffic
  ts-wire inspect hang.tswire                                       also while it is being written

Exit status: 0 fine, 1 the traffic has faults, 2 wrong usage, or it cannot attach."""

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?([kmgt]?)(?:i?b)?", re.IGNORECASE)
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="the recording, which must not exist yet")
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
    if arguments.file is None and (arguments.serve is None or arguments.max_size):
        raise status.UsageError("give a FILE to record to; only --serve can do without one")
    classes, is_stopped = inputs.classes_of(arguments), threading.Event()
    with contextlib.ExitStack() as stack:
        watcher = stack.enter_context(live.Watcher(arguments, "still attached", classes))
        if arguments.file is not None:
            watcher.record_to(arguments.file, arguments.max_size)
        try:
            tracing = Tracing(arguments.pid, arguments.seconds, watcher.coverage, classes)
        except CaptureError as error:
            if arguments.file is not None:
                os.unlink(arguments.file)
            raise status.UsageError(str(error)) from None
        stack.callback(tracing.close)
        stack.enter_context(stopped_by_signal(tracing.stop, is_stopped.set))
        watcher.announce(f"attached to {tracing.name}; Ctrl-C detaches")
        for event in tracing:
            if isinstance(event, Tick):
                watcher.advance(*event)
            else:
                watcher.observe(event)
        result = watcher.finish(f"{tracing.name} has ended" if tracing.have_ended else "")
        link_options.note(f"detached after {counted(watcher.count, 'message')}")
        if tracing.have_ended and arguments.serve is not None:
            # A probe or a scrape should still get to hear why.
            is_stopped.wait(min(arguments.patience, threading.TIMEOUT_MAX))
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
