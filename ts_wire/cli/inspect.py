"""Show messages or a capture, and find its faults.

It reads raw bytes, hex, the dumps of xxd, hexdump and od, base64, Rust, C and Python literals,
logs that hold any of those, JSON lines, recordings, pcap and pcapng.
"""

import argparse
import json
import sys
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

from ts_wire.capture import Capture, Entry, Finding, Timeline
from ts_wire.capture.conversation.stats import Stats
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.display.notation import entry_to_json
from ts_wire.cli import inputs, status
from ts_wire.cli.stats_table import stats_lines
from ts_wire.cli.terminal import FAINT, STRONG, Terminal
from ts_wire.cli.tree import message_lines
from ts_wire.wire import Wire

EXAMPLES = """\
examples:
  ts-wire inspect stuck.pcap                    a timeline, then its faults
  ts-wire inspect stuck.pcap --tag 'Flush*' --tree
  ts-wire inspect stuck.pcap --stats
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
    add("--full", action="store_true", help="show every field, with nothing summarised")
    view = parser.add_mutually_exclusive_group().add_argument
    view("--tree", action="store_true", help="show the fields of a capture's messages too")
    view("--hex", action="store_true", help="show the bytes beside their fields")
    view("--json", action="store_true", help="one message a line; findings go to standard error")
    view("--stats", action="store_true", help="counts, bytes and latencies by type")
    description = "Each may be repeated. The findings always cover the whole input."
    only = parser.add_argument_group("filters", description).add_argument
    only("--tag", action="append", help="this type or call method; * matches any text")
    only("--engine", action="append", type=int, metavar="N", help="to or from this engine")
    only("--rid", action="append", metavar="ID", help="about this request; * matches any text")


def run(arguments: argparse.Namespace) -> int:
    classes, sources = inputs.classes_of(arguments), inputs.inputs_of(arguments.input)
    out = Terminal(sys.stdout)
    result = status.FINE
    for source in sources:
        if len(sources) > 1 and not arguments.json:
            out.lines([[]] * out.has_printed + [[(f"==> {source.name} <==", STRONG)]])
        try:
            with inputs.naming(source):
                result = max(result, _inspect(source, arguments, classes, out))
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
) -> int:
    timeline, stats = Timeline(engines=arguments.engines, classes=classes), Stats()
    show = stats.add if arguments.stats else _Printer(arguments, Catalog(classes), out).show
    is_wanted, type_name, entry = _filter(arguments), arguments.type, None
    # On one terminal, the lines themselves show the progress.
    with source.open(with_progress=arguments.stats or not sys.stdout.isatty()) as stream:
        capture = Capture(stream, format=arguments.format, classes=classes)
        for message in capture:
            if type_name is not None:
                message.type_name = type_name
            entry = timeline.feed(message)
            if is_wanted is None or is_wanted(entry):
                show(entry)
    findings = timeline.findings(capture)
    if entry is None:
        if source.text is not None and not findings:
            raise status.UsageError(inputs.nothing_found(source))
        findings.insert(0, Finding("no-messages", inputs.nothing_found(source), True))
    elif arguments.stats:
        out.lines(stats_lines(stats))
    if arguments.json:
        sys.stdout.flush()
        return Terminal(sys.stderr).findings(findings)
    result = out.findings(findings)
    if not findings and entry is not None and entry.message.socket is not None:
        out.lines([[], [("no faults found", FAINT)]])
    return result


class _Printer:
    """Shows a conversation as a timeline, and any other message as a tree."""

    def __init__(self, arguments: argparse.Namespace, catalog: Catalog, out: Terminal) -> None:
        self._arguments, self._catalog, self._out = arguments, catalog, out
        self._with_fields = arguments.tree or arguments.hex or arguments.full
        self._is_first = True

    def show(self, entry: Entry) -> None:
        arguments, out = self._arguments, self._out
        if arguments.json:
            sys.stdout.write(json.dumps(entry_to_json(entry)) + "\n")
            return
        in_timeline = entry.message.socket is not None
        if self._is_first and in_timeline:
            out.line([(Timeline.HEADER, FAINT)])
        elif not self._is_first and (self._with_fields or not in_timeline):
            out.line()
        self._is_first = False
        if in_timeline:
            out.entry(entry)
        if self._with_fields or not in_timeline:
            out.lines(message_lines(entry, self._catalog, arguments.full, arguments.hex))


def _filter(arguments: argparse.Namespace) -> Callable[[Entry], bool] | None:
    tags, engines, rids = arguments.tag, arguments.engine, arguments.rid

    def is_wanted(entry: Entry) -> bool:
        # A request that names no engine is for all of them.
        is_for_all = entry.engine is None and entry.message.sender == "frontend"
        return (
            (not engines or entry.engine in engines or is_for_all)
            and (not tags or _matches([entry.tag, getattr(entry.value, "method", None)], tags))
            and (not rids or _matches(list(entry.rids), rids))
        )

    return is_wanted if tags or engines or rids else None


def _matches(names: list[object], patterns: list[str]) -> bool:
    return any(
        name == pattern or ("*" in pattern and fnmatchcase(name, pattern))
        for name in names
        if isinstance(name, str)
        for pattern in patterns
    )


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1 << 16:
        raise argparse.ArgumentTypeError(f"expected a number from 1 to 65536, got {text!r}")
    return int(text)
