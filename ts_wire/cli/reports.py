"""The files that `inspect` can write: the page and the trace."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol, TextIO

from ts_wire.capture import Entry, Finding, Health
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.cli.inputs import Input
from ts_wire.cli.output_file import replacing
from ts_wire.cli.status import UsageError
from ts_wire.observer.records import Record, RecordTaker
from ts_wire.wire import Wire
from ts_wire.wording import printable


class _Report(Protocol):
    def entry(self, entry: Entry) -> None: ...

    def record(self, record: Record) -> None: ...

    def finish(self, findings: Sequence[Finding], health: Health) -> None: ...


class Reports:
    """Lets the files' writers see all that a timeline gives."""

    def __init__(self, writers: Sequence[_Report]) -> None:
        self._writers = writers

    def passing(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            for writer in self._writers:
                writer.entry(entry)
            yield entry

    def observing(self, other: RecordTaker | None) -> RecordTaker:
        def observe(record: Record) -> None:
            for writer in self._writers:
                writer.record(record)
            if other is not None:
                other(record)

        return observe

    def finish(self, findings: Sequence[Finding], health: Health) -> None:
        for writer in self._writers:
            writer.finish(findings, health)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    description = "They cover the whole input, whatever the filters, and hold its prompts."
    add = parser.add_argument_group("files to write", description).add_argument
    add("--html", metavar="FILE", help="a page with the findings, a timeline, plots and requests")
    add("--trace", metavar="FILE", help="everything as Chrome trace events, for Perfetto")


def are_wanted(arguments: argparse.Namespace) -> bool:
    return arguments.html is not None or arguments.trace is not None


@contextlib.contextmanager
def opened(
    arguments: argparse.Namespace, source: Input, classes: Mapping[str, type[Wire]] | None
) -> Iterator[Reports | None]:
    """Yield the reports, if any were asked for. An exception leaves their files untouched."""
    if arguments.html is not None and arguments.html == arguments.trace:
        raise UsageError("--html and --trace need a file each")
    writers: list[_Report] = []
    with contextlib.ExitStack() as stack:

        def text_file(path: str) -> TextIO:
            file = stack.enter_context(replacing(path, source))
            return stack.enter_context(io.TextIOWrapper(file, "utf-8", newline="\n"))

        if arguments.html is not None:
            from ts_wire.capture.display.page.spool import Spool
            from ts_wire.capture.display.page.writer import PageWriter

            file = text_file(arguments.html)
            # Beside the page, since the usual folder for temporary files may be in memory.
            folder = Path(file.name).parent if os.path.isfile(file.name) else None
            spool = stack.enter_context(Spool(folder, Catalog(classes)))
            # The page may be passed on, so it does not name the capture's folder.
            title = printable(os.path.basename(source.path)) if source.path else "a capture"
            writers.append(PageWriter(file, title, spool))
        if arguments.trace is not None:
            from ts_wire.capture.display.trace import TraceWriter

            writers.append(TraceWriter(text_file(arguments.trace)))
        yield Reports(writers) if writers else None
    for path in filter(None, [arguments.html, arguments.trace]):
        sys.stdout.flush()
        print(f"wrote {printable(path)}", file=sys.stderr)
