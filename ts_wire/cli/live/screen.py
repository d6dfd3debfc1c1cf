"""What a watcher prints: findings as they arise and clear, and the table or each message's line."""

import json
import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias

from ts_wire.capture import Entry, Finding, Health, Timeline
from ts_wire.cli.live.overview import TROUBLES, Overview
from ts_wire.cli.terminal import FAINT, FAULT, REMARK, STRONG, Terminal
from ts_wire.text import counted
from ts_wire.wording import duration_text, printable

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.live import Live

Mode: TypeAlias = Literal["table", "messages", "quiet", "json"]
_COLUMNS = "FRONTEND", "ENGINE", "STATE", "RUNNING", "TOKENS/S", "LAST OUTPUT", "CALLS"
_REDRAW_SECONDS = 0.5


class Screen:
    """Standard output. The table stays at the bottom, and findings scroll up above it."""

    def __init__(self, mode: Mode) -> None:
        self._mode, self._terminal = mode, Terminal(sys.stdout)
        self._has_header = False
        self._table: Live | None = None
        self._drawn = -_REDRAW_SECONDS

    def entry(self, entry: Entry) -> None:
        if self._mode != "messages":
            return
        if not self._has_header:
            self._has_header = True
            self._terminal.line([(Timeline.HEADER, FAINT)])
        self._terminal.entry(entry)

    def findings(self, news: Sequence[tuple[Finding, bool]], at: float) -> None:
        """Print findings that have arisen or, with True, cleared."""
        for finding, is_cleared in news:
            if self._mode == "json":
                _print_json("cleared" if is_cleared else "raised", at, **_fields_of(finding))
                continue
            kind, _, text = str(finding).partition(" ")
            style = "green" if is_cleared else FAULT if finding.is_fault else REMARK
            clock = time.strftime("%Y-%m-%d %H:%M:%S ", time.localtime(at))
            word = "cleared:" if is_cleared else kind
            self._terminal.line([(clock, FAINT), (word, style), (f" {text}", "")])
        sys.stdout.flush()

    def overview(self, overview: Overview, at: float) -> None:
        if self._mode == "table" and abs(at - self._drawn) >= _REDRAW_SECONDS:
            self._drawn = at
            self._table = self._table or self._start_table()
            self._table.update(table_of(overview), refresh=True)

    def leave_table(self) -> None:
        """Leave the last table on the screen, and print below it from now on."""
        if self._table is not None:
            table, self._table, self._mode = self._table, None, "quiet"
            self._terminal.has_printed = True
            table.stop()

    def conclude(self, findings: Sequence[Finding], health: Health, at: float) -> None:
        self.leave_table()
        if self._mode == "json":
            for finding in findings:
                _print_json("final", at, **_fields_of(finding))
            _print_json("end", at, state=health.state, text=health.text)
        else:
            self._terminal.conclusion(findings, health)
        sys.stdout.flush()

    def _start_table(self) -> "Live":
        from rich.console import Console
        from rich.live import Live

        # Only what goes through the table's own console appears above it.
        console = self._terminal._console or Console(file=sys.stdout, soft_wrap=True)
        self._terminal._console = console
        table = Live(console=console, auto_refresh=False, redirect_stdout=False)
        table.start()
        return table


def table_of(overview: Overview) -> "RenderableType":
    from rich.table import Table
    from rich.text import Text

    engines = Table(box=None, header_style=STRONG, pad_edge=False)
    for name in _COLUMNS:
        engines.add_column(name, justify="left" if name in _COLUMNS[1:3] else "right", no_wrap=True)
    for row, label, tokens_a_second in overview.rows:
        style = FAULT if row.state in TROUBLES else "" if row.state == "working" else FAINT
        engines.add_row(
            str(row.frontend),
            label if row.engine is not None else Text(printable(row.name)),
            Text(row.state, REMARK if row.state in ("paused", "asleep") else style),
            f"{row.running:,}",
            f"{tokens_a_second:,.1f}",
            "-" if row.silent_for is None else f"{duration_text(row.silent_for)} ago",
            f"{row.calls:,}",
        )
    standing = Counter(overview.raised) - Counter(overview.cleared)
    faults = sum(count for (_, is_fault), count in standing.items() if is_fault)
    totals = f"{counted(overview.messages, 'message')}, {counted(faults, 'fault')}"
    # In a grid the heading is cut to the terminal's width, so that a redraw erases all of it.
    whole = Table.grid()
    whole.add_column(no_wrap=True)
    whole.add_row(
        Text(
            f"{totals}; {printable(overview.health.text)}", FAULT if overview.troubles() else FAINT
        )
    )
    whole.add_row(engines)
    return whole


def _fields_of(finding: Finding) -> dict[str, object]:
    names = "rule", "is_fault", "text", "frontend", "engine", "index", "rid"
    return {name: getattr(finding, name) for name in names}


def _print_json(event: str, at: float, **fields: object) -> None:
    sys.stdout.write(json.dumps({"event": event, "time": round(at, 3), **fields}) + "\n")
