"""Show messages or a capture, and find its faults.

It reads raw bytes, hex, the dumps of xxd, hexdump and od, base64, Rust, C and Python literals,
logs that hold any of those, JSON lines, recordings, pcap and pcapng.
"""

import argparse
import contextlib
import gc
import math
import sys
from collections.abc import Iterable, Iterator, Mapping

from ts_wire.capture import Capture, CapturedMessage, CaptureError, Entry, Finding, Timeline
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.cli import inputs, reports, status, views
from ts_wire.cli.terminal import STRONG, Terminal
from ts_wire.observer.events import PATIENCE
from ts_wire.observer.records import RecordTaker
from ts_wire.wire import Wire
from ts_wire.wording import printable

EXAMPLES = """\
examples:
  ts-wire inspect stuck.pcap                    a timeline, then its faults
  ts-wire inspect stuck.pcap --tag 'Flush*' --tree
  ts-wire inspect stuck.pcap --stats
  ts-wire inspect stuck.pcap --html stuck.html  one page to look at and pass on
  ts-wire inspect slow.tswire --requests        a line for each request, then percentiles
  ts-wire inspect slow.tswire --rid '32efe267...b6092f2e' --tokenizer Qwen/Qwen3-8B
  ts-wire inspect --hex 94b3466c75736843616368655265714f7574707574c0c0c3
  grep 'cannot decode' engine.log | ts-wire inspect
  ts-wire inspect --json session.tswire | jq 'select(.success == false)'

Exit status: 0 fine, 1 the input has faults, 2 wrong usage or an unreadable file."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", nargs="*", metavar="INPUT", help="a file, or the text itself (default: stdin)")
    inputs.add_format_option(parser)
    inputs.add_type_options(parser)
    add("--engines", type=_count, metavar="N", help="how many engines answer each broadcast")
    add_patience_option(parser)
    add("--full", action="store_true", help="show every field, with nothing summarised")
    add("--requests", action="store_true", help="a line for each request, then percentiles")
    add("--tokenizer", metavar="NAME_OR_PATH", help="show prompts and outputs as text")
    view = parser.add_mutually_exclusive_group().add_argument
    view("--tree", action="store_true", help="show the fields of a capture's messages too")
    view("--hex", action="store_true", help="show the bytes beside their fields")
    view("--json", action="store_true", help="one message a line; findings go to standard error")
    view("--stats", action="store_true", help="counts, bytes and latencies by type")
    description = (
        "Each may be repeated, and * matches any text. The findings always cover the whole input."
    )
    only = parser.add_argument_group("filters", description).add_argument
    only("--tag", action="append", help="this type or call method")
    only("--engine", action="append", type=int, metavar="N", help="to or from this engine")
    only("--rid", action="append", metavar="ID", help="about this request, or overlapping it")
    only("--frontend", action="append", type=_count, metavar="N", help="of this conversation")
    reports.add_arguments(parser)


def add_patience_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--patience",
        type=_seconds,
        default=PATIENCE,
        metavar="SECONDS",
        help="an engine that owes something and is silent this long is stalled (default: 10)",
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.requests and (arguments.tree or arguments.hex or arguments.stats or arguments.tag):
        raise status.UsageError("--requests does not go with --tree, --hex, --stats or --tag")
    classes, sources = inputs.classes_of(arguments), inputs.inputs_of(arguments.input)
    if len(sources) > 1 and reports.are_wanted(arguments):
        raise status.UsageError(
            "--html and --trace take one capture, or the parts of a rotated one"
        )
    out = Terminal(sys.stdout)
    result = status.FINE
    for source in sources:
        if len(sources) > 1 and not arguments.json:
            out.lines([[]] * out.has_printed + [[(f"==> {source.name} <==", STRONG)]])
        try:
            with (
                _collecting_seldom(),
                inputs.naming(source),
                reports.opened(arguments, source, classes) as files,
            ):
                result = max(result, _inspect(source, arguments, classes, out, files))
        except (status.UsageError, IsADirectoryError, PermissionError) as error:
            sys.stdout.flush()
            print(f"ts-wire: {error}", file=sys.stderr)
            result = status.WRONG_USAGE
    return result


def _inspect(
    source: inputs.Input,
    arguments: argparse.Namespace,
    classes: Mapping[str, type[Wire]] | None,
    out: Terminal,
    files: reports.Reports | None,
) -> int:
    view = views.view_for(arguments, Catalog(classes), out)
    observe: RecordTaker | None = view.record if view.wants_records else None
    if files is not None:
        observe = files.observing(observe)
    try:
        timeline = Timeline(
            engines=arguments.engines,
            classes=classes,
            observe=observe,
            tokenizer=arguments.tokenizer,
            patience=arguments.patience,
        )
    except CaptureError as error:
        raise status.UsageError(printable(str(error))) from None
    # On one terminal, the lines themselves show the progress.
    with source.open(with_progress=arguments.stats or not sys.stdout.isatty()) as stream:
        capture = Capture(stream, format=arguments.format, classes=classes)
        messages = capture if arguments.type is None else _typed(capture, arguments.type)
        entries: Iterable[Entry] = map(timeline.feed, messages)
        show = view.entry
        for entry in view.select(entries if files is None else files.passing(entries), timeline):
            show(entry)
    if observe is not None:
        for record in timeline.unfinished(capture):
            observe(record)
    findings = timeline.findings(capture)
    if timeline._count:
        view.finish()
    elif (source.text is not None or files is not None) and not findings:
        raise status.UsageError(inputs.nothing_found(source))
    elif not any(finding.is_fault for finding in findings):
        findings.insert(0, Finding("no-messages", inputs.nothing_found(source), True))
    if files is not None:
        files.finish(findings, timeline.status(capture))
    if arguments.json:
        sys.stdout.flush()
        return Terminal(sys.stderr).findings(findings)
    if timeline._has_conversation:
        return out.conclusion(findings, timeline.status(capture))
    return out.findings(findings)


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """By default each large batch starts a garbage collection, which takes a third of the time."""
    before = gc.get_threshold()
    gc.set_threshold(20_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


def _typed(messages: Iterable[CapturedMessage], name: str) -> Iterator[CapturedMessage]:
    for message in messages:
        message.type_name = name
        yield message


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1 << 16:
        raise argparse.ArgumentTypeError(f"expected a number from 1 to 65536, got {text!r}")
    return int(text)
