"""Lines on a stream: coloured on a terminal, and plain anywhere else or under NO_COLOR."""

import io
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TextIO, TypeAlias

from ts_wire.capture import Entry, Finding, Health
from ts_wire.capture.frontends.entry import line_parts
from ts_wire.cli import status
from ts_wire.wording import printable

if TYPE_CHECKING:
    from rich.console import Console

# Pieces of text, each with a rich style. The text is never parsed as markup.
Line: TypeAlias = Sequence[tuple[str, str]]
FAULT, REMARK, NAME, FAINT, STRONG = "bold red", "yellow", "cyan", "dim", "bold"


class Terminal:
    """Prints entries, findings and other lines."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._console: Console | None = None
        self.has_printed = False
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
        if is_fancy(stream):
            import rich.console

            self._console = rich.console.Console(
                file=stream, force_terminal=True, no_color=False, soft_wrap=True
            )

    def line(self, parts: Line = ()) -> None:
        self.has_printed = True
        if self._console is None:
            self._stream.write(printable("".join([text for text, _ in parts])).rstrip() + "\n")
            return
        from rich.text import Text

        self._console.print(Text.assemble(*[(printable(text), style) for text, style in parts]))

    def lines(self, lines: Iterable[Line]) -> None:
        for parts in lines:
            self.line(parts)

    def entry(self, entry: Entry) -> None:
        place, tag, summary, pairing = line_parts(entry)
        is_bad = entry.error is not None or entry.is_refusal
        is_request = entry.message.sender == "frontend"
        styles = FAINT, STRONG if is_request else NAME, FAULT if is_bad else "", FAINT
        self.line(list(zip((place, tag, summary, pairing), styles, strict=True)))

    def findings(self, findings: Sequence[Finding]) -> int:
        """Print them below a blank line, and return the exit status that they call for."""
        if findings and self.has_printed:
            self.line()
        for finding in findings:
            kind, _, text = str(finding).partition(" ")
            text, _, rule = text.rpartition(" ")
            style = FAULT if finding.is_fault else REMARK
            self.line([(kind, style), (f" {text} ", ""), (rule, FAINT)])
        return status.FAULTS if any(finding.is_fault for finding in findings) else status.FINE

    def conclusion(self, findings: Sequence[Finding], health: Health) -> int:
        """Print the findings, and a last line on how the traffic ends. Return the exit status."""
        result = self.findings(findings)
        is_well = health.is_well and result == status.FINE
        style = FAULT if health.state in ("stalled", "gone") and result else REMARK
        text = f"{'no faults found; ' if is_well else ''}at the end, {health.text}"
        self.lines([[]] * self.has_printed + [[(text, FAINT if health.is_well else style)]])
        return result


def is_fancy(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
