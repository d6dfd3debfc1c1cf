"""What `inspect` prints of the entries and records that pass its filters."""

import argparse
import json
import sys
from collections import deque
from collections.abc import Iterable, Iterator

from ts_wire.capture import Entry, RequestRecord, RequestStats, Timeline
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.display.notation import entry_to_json
from ts_wire.capture.frontends.selection import RequestFilter, matches, matches_rid
from ts_wire.capture.frontends.stats import Stats
from ts_wire.cli import reports, requests_table
from ts_wire.cli.stats_table import stats_lines
from ts_wire.cli.terminal import FAINT, Terminal
from ts_wire.cli.tree import message_lines
from ts_wire.observer.records import Record

_MOST_HELD_BACK = 1024
_REQUESTS_SUMMED_UP = 20


def view_for(arguments: argparse.Namespace, catalog: Catalog, out: Terminal) -> "View":
    if arguments.requests:
        return _RequestsView(arguments, catalog, out)
    has_view = (
        arguments.tree or arguments.hex or arguments.full or arguments.json or arguments.stats
    )
    if reports.are_wanted(arguments) and not has_view:
        return View(arguments, catalog, out)
    return (_StatsView if arguments.stats else _MessagesView)(arguments, catalog, out)


class View:
    """The filters. Subclasses print."""

    wants_records = False

    def __init__(self, arguments: argparse.Namespace, catalog: Catalog, out: Terminal) -> None:
        self._arguments, self._catalog, self._out = arguments, catalog, out

    def select(self, entries: Iterable[Entry], timeline: Timeline) -> Iterable[Entry]:
        arguments = self._arguments
        if arguments.rid:
            selection = RequestFilter(arguments.rid, timeline._held_since)
            entries = (each for entry in entries for each in selection.pick(entry))
        if arguments.frontend or not arguments.stats:
            entries = _with_frontends(entries)
        has_filter = arguments.tag or arguments.engine or arguments.frontend
        return filter(self._is_wanted, entries) if has_filter else entries

    def entry(self, entry: Entry) -> None:
        pass

    def record(self, record: Record) -> None:
        pass

    def finish(self) -> None:
        pass

    def _is_wanted(self, entry: Entry) -> bool:
        tags, engines = self._arguments.tag, self._arguments.engine
        names = [each for each in (entry.tag, getattr(entry.value, "method", None)) if each]
        # A request that names no engine is for all of them.
        is_for_all = entry.engine is None and entry.message.sender == "frontend"
        return (
            (not engines or entry.engine in engines or is_for_all)
            and (not tags or any(matches(str(name), tag) for name in names for tag in tags))
            and entry.frontend in (self._arguments.frontend or [entry.frontend])
        )

    def _is_wanted_request(self, record: RequestRecord) -> bool:
        arguments = self._arguments
        return (
            record.engine in (arguments.engine or [record.engine])
            and record.frontend in (arguments.frontend or [record.frontend])
            and any(matches_rid(record.rid, each) for each in arguments.rid or ["*"])
        )


class _MessagesView(View):
    """Shows a conversation as a timeline, and any other message as a tree."""

    def __init__(self, arguments: argparse.Namespace, catalog: Catalog, out: Terminal) -> None:
        super().__init__(arguments, catalog, out)
        self.wants_records = bool(arguments.rid) and not arguments.json
        self._with_fields = arguments.tree or arguments.hex or arguments.full
        self._is_first = True
        self._requests: list[RequestRecord] = []

    def entry(self, entry: Entry) -> None:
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

    def record(self, record: Record) -> None:
        has_room = len(self._requests) < _REQUESTS_SUMMED_UP
        if has_room and isinstance(record, RequestRecord) and self._is_wanted_request(record):
            self._requests.append(record)

    def finish(self) -> None:
        if self._requests:
            self._out.lines([[], requests_table.heading()])
        for record in self._requests:
            self._out.lines(requests_table.request_lines(record, self._arguments.full))


class _StatsView(View):
    def __init__(self, arguments: argparse.Namespace, catalog: Catalog, out: Terminal) -> None:
        super().__init__(arguments, catalog, out)
        self._stats = Stats()
        self.entry = self._stats.add  # type: ignore[method-assign]

    def finish(self) -> None:
        self._out.lines(stats_lines(self._stats))


class _RequestsView(View):
    """Shows each request as it ends, and at last those that did not."""

    wants_records = True

    def __init__(self, arguments: argparse.Namespace, catalog: Catalog, out: Terminal) -> None:
        super().__init__(arguments, catalog, out)
        self._stats, self._is_first = RequestStats(), True

    def select(self, entries: Iterable[Entry], timeline: Timeline) -> Iterable[Entry]:
        return entries

    def record(self, record: Record) -> None:
        if not isinstance(record, RequestRecord) or not self._is_wanted_request(record):
            return
        self._stats.add(record)
        if self._arguments.json:
            sys.stdout.write(json.dumps(requests_table.request_to_json(record)) + "\n")
            return
        if self._is_first:
            self._out.line(requests_table.heading())
        self._is_first = False
        self._out.lines(requests_table.request_lines(record, self._arguments.full))

    def finish(self) -> None:
        if self._arguments.json:
            # Standard output stays one request a line.
            sys.stdout.flush()
            print(json.dumps({"percentiles": self._stats.percentiles()}), file=sys.stderr)
        elif self._is_first:
            self._out.line([("no requests", FAINT)])
        else:
            self._out.lines(requests_table.percentile_lines(self._stats))


def _with_frontends(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Hold entries back for a while, until an answer has shown whose the first of them is."""
    held: deque[Entry] = deque()
    for entry in entries:
        held.append(entry)
        while held and (len(held) > _MOST_HELD_BACK or not _awaits_frontend(held[0])):
            yield held.popleft()
    yield from held


def _awaits_frontend(entry: Entry) -> bool:
    is_input = entry.message.socket in ("input", "handshake")
    return is_input and entry.frontend is None and entry._meaning is not None
