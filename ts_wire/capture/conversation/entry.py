"""One line of a timeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

from ts_wire.capture.display import summaries
from ts_wire.capture.display.wording import clipped, duration_text, printable
from ts_wire.capture.message import CapturedMessage
from ts_wire.errors import DecodeError

_ARROWS = {"frontend": "->", "engine": "<-", None: "  "}
HEADER = "   #     time  engine  message"


@final
@dataclass(slots=True)
class Entry:
    """A message, decoded and placed in its conversation. `str` gives its line.

    Attributes:
        index: Its number in the capture, from 1.
        tag: The name of its type, or `(pickle)` or `(unreadable)`.
        value: The decoded message, or None if there is an `error`.
        engine: The engine that the capture or the message itself names.
        elapsed: Seconds since the first message.
        reply_to: The index of the call that it answers, or of the first request that it finishes.
        latency: Seconds since that call or request.
        timings: The name and latency of each call or request that it answers or finishes.
    """

    index: int
    message: CapturedMessage
    tag: str
    value: Any
    error: DecodeError | None
    engine: int | None
    elapsed: float | None
    reply_to: int | None = None
    latency: float | None = None
    timings: Sequence[tuple[str, float]] = ()

    @property
    def rids(self) -> list[str]:
        """The ids of the requests that the message is about."""
        found: list[Any] = []
        for name in "rid", "rids", "request_id":
            given = getattr(self.value, name, None)
            found += given if isinstance(given, list) else [given]
        return [rid for rid in found if isinstance(rid, str)]

    def __str__(self) -> str:
        return "".join(line_parts(self))


def tag_text(tag: str) -> str:
    return printable(clipped(tag, 80))


def line_parts(entry: Entry) -> tuple[str, str, str, str]:
    """Return the place, the tag, the summary and the pairing, each with its leading spaces."""
    time = "" if entry.elapsed is None else f"{entry.elapsed:.3f}"
    engine = "" if entry.engine is None else entry.engine
    place = f"{entry.index:>4} {time:>8}  {_ARROWS[entry.message.sender]} {engine:<3}  "
    if entry.error is None:
        summary = summaries.summary(entry.tag, entry.value)
    else:
        summary = summaries.failure(entry.error, entry.message.frames)
    pairing = ""
    if entry.reply_to is not None:
        latency = "" if entry.latency is None else f", {duration_text(entry.latency)}"
        pairing = f"  (#{entry.reply_to}{latency})"
    return place, tag_text(entry.tag), f"  {summary}" if summary else "", pairing
