"""What a check found, for a program, a terminal or a failing test."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias, final

from ts_wire.capture import CapturedMessage, Timeline
from ts_wire.observer.breaches import Breach
from ts_wire.text import counted

Status: TypeAlias = Literal["kept", "broken", "skipped"]
JSON_VERSION = 1
_MOST_MESSAGES_OF_A_BREACH = 8


@final
@dataclass(frozen=True, slots=True)
class Verdict:
    """The outcome of one scenario, fuzz run or replay. `str` gives its lines.

    Attributes:
        text: What was tested, or why it was skipped.
        breaches: The first of each rule.
        messages: Those that show the breaches, by the numbers that the breaches use.
        recording: Where the fuzzer saved the sequence.
    """

    name: str
    status: Status
    text: str
    breaches: Sequence[Breach] = ()
    messages: Mapping[int, CapturedMessage] = field(default_factory=dict, repr=False)
    recording: Path | None = None

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield f"{self.status:<8} {self.name:<20} {self.text}"
        for breach in self.breaches:
            yield f"    {breach}"
            for index in self._shown(breach):
                yield f"    {_line(index, self.messages[index])}"
        if self.recording is not None:
            yield f"    saved as {self.recording}"

    def _shown(self, breach: Breach) -> list[int]:
        return sorted({breach.index, *breach.evidence} & self.messages.keys())

    def _as_json(self) -> dict[str, Any]:
        breaches = [
            {
                "rule": breach.rule,
                "text": breach.text,
                "rid": breach.rid,
                "index": breach.index,
                "messages": [_json_of(at, self.messages[at]) for at in self._shown(breach)],
            }
            for breach in self.breaches
        ]
        recording = None if self.recording is None else str(self.recording)
        described = {"name": self.name, "status": self.status, "text": self.text}
        return described | {"breaches": breaches, "recording": recording}


@final
@dataclass(frozen=True, slots=True)
class CheckReport:
    """All verdicts of a run. It is true if none is broken, and `str` shows them.

    Attributes:
        revision: What the engine was held to, or None for only what all revisions share.
    """

    link: Literal["internal", "gateway"]
    ranks: int
    revision: str | None
    verdicts: Sequence[Verdict]

    @property
    def breaches(self) -> list[Breach]:
        return [breach for verdict in self.verdicts for breach in verdict.breaches]

    def __bool__(self) -> bool:
        return all(verdict.status != "broken" for verdict in self.verdicts)

    def __str__(self) -> str:
        return "\n".join([*map(str, self.verdicts), "", summary_of(self)])

    def __repr__(self) -> str:
        # pytest shows this for `assert report`, cut to one short line.
        rules = ", ".join(dict.fromkeys(breach.rule for breach in self.breaches))
        return f"<CheckReport: {rules and rules + '; '}{summary_of(self)}>"

    def as_json(self) -> dict[str, Any]:
        """Return what `ts-wire check --json` prints."""
        return {
            "version": JSON_VERSION,
            "kept": bool(self),
            "link": self.link,
            "ranks": self.ranks,
            "revision": self.revision,
            "scenarios": [verdict._as_json() for verdict in self.verdicts],
        }


def summary_of(report: CheckReport) -> str:
    statuses = [verdict.status for verdict in report.verdicts]
    counts = ", ".join(f"{statuses.count(each)} {each}" for each in ("kept", "broken", "skipped"))
    revision = report.revision or "either revision"
    return f"{counts} ({report.link} link, {counted(report.ranks, 'rank')}, {revision})"


def verdict_of(
    name: str, text: str, breaches: Sequence[Breach], transcript: Mapping[int, CapturedMessage]
) -> Verdict:
    firsts: dict[str, Breach] = {}
    for breach in breaches:
        firsts.setdefault(breach.rule, breach)
    shown = {
        index: transcript[index]
        for breach in firsts.values()
        for index in (breach.index, *breach.evidence[:_MOST_MESSAGES_OF_A_BREACH])
        if index in transcript
    }
    return Verdict(name, "broken" if firsts else "kept", text, [*firsts.values()], shown)


def _line(index: int, message: CapturedMessage) -> str:
    """Return the message as the inspector shows it."""
    entry = Timeline().feed(message)
    entry.index, entry.elapsed = index, None
    return str(entry)


def _json_of(index: int, message: CapturedMessage) -> dict[str, Any]:
    return {
        "index": index,
        "socket": message.socket,
        "sender": message.sender,
        "engine": message.engine,
        "line": " ".join(_line(index, message).split(maxsplit=1)[1:]),
        "frames": [frame.hex() for frame in message.frames],
    }
