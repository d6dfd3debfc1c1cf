"""One line of a timeline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, final

from ts_wire.capture.dialects import summaries
from ts_wire.capture.dialects.dialect import Dialect
from ts_wire.capture.message import CapturedMessage
from ts_wire.errors import DecodeError
from ts_wire.observer import meanings
from ts_wire.wording import clipped, duration_text, printable, value_text

_ARROWS = {"frontend": "->", "engine": "<-", None: "  "}
_TEXTS_SHOWN = 4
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
        frontend: The number of its conversation, from 1. If a capture does not show at once whose
            message it is, this is filled in later.
        texts: With a tokenizer, the text of its prompt or its new tokens, by request id.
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
    frontend: int | None = field(default=None, compare=False)
    texts: Mapping[str, str] | None = field(default=None, repr=False, compare=False)
    _dialect: Dialect | None = field(default=None, repr=False, compare=False)
    _meaning: meanings.Meaning | None = field(default=None, repr=False, compare=False)

    @property
    def rids(self) -> list[str]:
        """The ids of the requests that the message is about."""
        found: list[Any] = []
        for name in "rid", "rids", "request_id":
            given = getattr(self.value, name, None)
            found += given if isinstance(given, list) else [given]
        return meanings.rids_of(self._meaning) or [rid for rid in found if isinstance(rid, str)]

    @property
    def dialect(self) -> str:
        """Which engine's message it is: `tokenspeed` or `vllm`."""
        return "tokenspeed" if self._dialect is None else self._dialect.name

    @property
    def tokens(self) -> int:
        """How many output tokens it holds."""
        is_output = isinstance(self._meaning, meanings.Rows)
        return sum(len(ids) for _, ids in meanings.tokens_of(self._meaning)) if is_output else 0

    @property
    def is_refusal(self) -> bool:
        return isinstance(self._meaning, meanings.CallAnswered) and not self._meaning.success

    def __str__(self) -> str:
        return "".join(line_parts(self))


def tag_text(tag: str) -> str:
    return printable(clipped(tag, 80))


def line_parts(entry: Entry) -> tuple[str, str, str, str]:
    """Return the place, the tag, the summary and the pairing, each with its leading spaces."""
    time = "" if entry.elapsed is None else f"{entry.elapsed:.3f}"
    engine = "" if entry.engine is None else entry.engine
    place = f"{entry.index:>4} {time:>8}  {_ARROWS[entry.message.sender]} {engine:<3}  "
    if entry.error is not None:
        summary = summaries.failure(entry.error, entry.message.frames)
    else:
        own = entry._dialect and entry._dialect.summary(entry.tag, entry.value)
        summary = own or summaries.summary(entry.value, entry._meaning, entry.message.frames)
    if entry.texts:
        texts = [value_text(text, 120) for text in list(entry.texts.values())[:_TEXTS_SHOWN]]
        summary += f": {', '.join(texts)}{', ...' if len(entry.texts) > _TEXTS_SHOWN else ''}"
    pairing = ""
    if entry.reply_to is not None:
        latency = "" if entry.latency is None else f", {duration_text(entry.latency)}"
        pairing = f"  (#{entry.reply_to}{latency})"
    if entry.frontend is not None and entry.frontend > 1:
        pairing += f"  [frontend {entry.frontend}]"
    return place, tag_text(entry.tag), f"  {summary}" if summary else "", pairing
