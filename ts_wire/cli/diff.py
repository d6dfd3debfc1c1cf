"""Compare two messages field by field. Each may be in any form that `inspect` reads."""

import argparse
import operator
import sys
from collections.abc import Mapping
from dataclasses import MISSING
from itertools import islice, takewhile
from typing import Any, NamedTuple

from ts_wire.capture import Capture
from ts_wire.capture.dialects.decoding import Catalog, raw_value
from ts_wire.capture.dialects.shapes import payload_frames
from ts_wire.cli import inputs, status
from ts_wire.cli.differences import Difference, differences
from ts_wire.cli.terminal import FAINT, NAME, Line, Terminal
from ts_wire.codec.faults import spell_path
from ts_wire.errors import DecodeError, WireError
from ts_wire.text import counted
from ts_wire.wire import Wire
from ts_wire.wording import printable, value_text

EXAMPLES = """\
examples:
  ts-wire diff works.bin hangs.bin
  ts-wire diff 94b3466c75736843616368655265714f7574707574c0c0c3 reply.hex
  ts-wire diff sent.bin '{"_tag": "PauseSchedulerReqInput", "mode": "wait"}'

Exit status: 0 the same values, 1 different or unreadable ones, 2 wrong usage."""

_MOST_LINES = 50


class _Side(NamedTuple):
    tag: str
    frames: list[bytes]
    value: Any
    error: DecodeError | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in "A", "B":
        parser.add_argument(name.lower(), metavar=name, help="a file, the text itself, or -")
    inputs.add_format_option(parser)
    inputs.add_type_options(parser)
    parser.add_argument("--full", action="store_true", help="list every difference, in full")


def run(arguments: argparse.Namespace) -> int:
    classes, out = inputs.classes_of(arguments), Terminal(sys.stdout)
    first, second = (_read(word, arguments, classes) for word in (arguments.a, arguments.b))
    values, root = [first.value, second.value], first.tag if first.tag == second.tag else "message"
    if first.error or second.error:
        for name, side in ("A", first), ("B", second):
            if side.error:
                out.line([(f"{name} does not decode: {side.error}", "")])
        values, root = [_structure(first), _structure(second)], "raw"
    found = differences(values[0], values[1], ())
    shown = list(islice(found, None if arguments.full else _MOST_LINES))
    out.lines(_line(root, difference, arguments.full) for difference in shown)
    if more := sum(1 for _ in found):
        out.line([(f"... and {counted(more, 'more difference')}; --full lists them", FAINT)])
    if not shown:
        is_identical = first.frames == second.frames
        out.line([("identical" if is_identical else "the same values, in different bytes", "")])
    return status.FAULTS if shown or first.error or second.error else status.FINE


def _read(
    word: str, arguments: argparse.Namespace, classes: Mapping[str, type[Wire]] | None
) -> _Side:
    (source,) = inputs.inputs_of([word])
    with inputs.naming(source), source.open() as stream:
        capture = Capture(stream, format=arguments.format, classes=classes)
        messages = list(islice(capture, 2))
    for finding in capture.findings:
        if finding.is_fault:
            raise WireError(f"{source.name}: {printable(finding.text)}")
    if not messages:
        raise status.UsageError(inputs.nothing_found(source))
    if len(messages) > 1:
        raise status.UsageError(
            f"{source.name} holds several messages; pick one line of 'ts-wire inspect --json'"
        )
    message = messages[0]
    message.type_name = arguments.type or message.type_name
    tag, value, error = Catalog(classes).decode(message)
    return _Side(tag, list(payload_frames(message.frames)), value, error)


def _structure(side: _Side) -> Any:
    """Positions instead of names, or the bytes if they are not even msgpack."""
    try:
        value = raw_value(side.frames[0])
    except (DecodeError, IndexError):
        return b"".join(side.frames)
    return value if len(side.frames) == 1 else {"payload": value, "frames": side.frames[1:]}


def _line(root: str, difference: Difference, full: bool) -> Line:
    path, first, second = difference
    width, note = None if full else 72, ""
    texts = ["(none)" if side is MISSING else value_text(side, width) for side in (first, second)]
    is_text = type(first) is type(second) and isinstance(first, (str, bytes))
    if is_text and max(len(first), len(second)) > 24:
        unit = "character" if isinstance(first, str) else "byte"
        same = sum(takewhile(bool, map(operator.eq, first, second)))
        note = f"  (from {unit} {same:,} on)"
    place = f"{spell_path([root, *path])}: "
    return [(place, NAME), (texts[0], "red"), (" -> ", ""), (texts[1], "green"), (note, FAINT)]
