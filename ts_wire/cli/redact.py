"""Write a recording that is safe to attach to a bug report.

It gives the same findings and timings as the input, and holds no prompt, output token, tensor
content, free text, path or outside address. Whatever ts-wire does not understand is blanked.
"""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

from ts_wire.capture import Capture, Finding, RecordingWriter, Timeline
from ts_wire.capture.formats.recording import write_coverage
from ts_wire.capture.redaction.redactor import Redactor
from ts_wire.cli import inputs, status
from ts_wire.cli.output_file import replacing
from ts_wire.text import counted
from ts_wire.wire import Wire
from ts_wire.wording import printable

EXAMPLES = """\
examples:
  ts-wire redact stuck.pcap safe.tswire
  ts-wire inspect --tree safe.tswire            see what is left
  ts-wire inspect --html safe.html safe.tswire  a page that is safe to pass on

Exit status: 0 written, 2 wrong usage or an unreadable input."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about_input = "a capture in any form, the parts of a rotated one, or - for stdin"
    parser.add_argument("input", nargs="+", metavar="INPUT", help=about_input)
    parser.add_argument("file", metavar="FILE", help="the recording to write")
    inputs.add_format_option(parser)
    inputs.add_type_options(parser)


def run(arguments: argparse.Namespace) -> int:
    classes, (source, *others) = inputs.classes_of(arguments), inputs.inputs_of(arguments.input)
    if others:
        raise status.UsageError("redact takes one capture, or the parts of a rotated one")
    redactor, timeline, count = Redactor(classes), Timeline(classes=classes), 0
    with (
        inputs.naming(source),
        source.open(with_progress=True) as stream,
        replacing(arguments.file, source) as file,
    ):
        capture = Capture(stream, format=arguments.format, classes=classes)
        writer = RecordingWriter(file)
        for message in capture:
            message.type_name = arguments.type or message.type_name
            count = timeline.feed(message).index
            writer.write(redactor.message(message))
        if not count and not capture.findings:
            raise status.UsageError(inputs.nothing_found(source))
        write_coverage(writer, redactor.coverage(capture._coverage))
    summary = f"wrote {printable(arguments.file)}: {counted(count, 'message')}"
    if os.path.isfile(arguments.file):
        summary += _comparison(timeline.findings(capture), _findings_of(arguments.file, classes))
    print(summary, file=sys.stderr)
    return status.FINE


def _findings_of(path: str, classes: Mapping[str, type[Wire]] | None) -> list[Finding]:
    capture, timeline = Capture(path), Timeline(classes=classes)
    for message in capture:
        timeline.feed(message)
    return timeline.findings(capture)


def _comparison(original: Sequence[Finding], redacted: Sequence[Finding]) -> str:
    """A finding about the very bytes that were blanked may change, and the user should know."""
    before, after = (
        Counter((each.rule, each.is_fault, each.index) for each in findings)
        for findings in (original, redacted)
    )
    if before == after:
        return f", with the same {counted(len(original), 'finding')}"
    changes = [
        f"\nwarning: it {verb} the finding {rule}" + ("" if index is None else f" at #{index}")
        for verb, kinds in (("lacks", before - after), ("adds", after - before))
        for rule, _, index in kinds
    ]
    return "".join(changes)
