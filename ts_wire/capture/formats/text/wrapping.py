"""Joins the lines of a message that a terminal, a chat or a log viewer has wrapped.

Wrapping may put a margin on each line, and may eat the space at which it breaks. Which it did is
not written anywhere, but msgpack gives every length. So each way of joining is tried, and one
counts only if it makes a whole message. If none does, the paste is at fault, not the sender.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects import shapes
from ts_wire.capture.formats.text import literals
from ts_wire.capture.formats.text.prefixes import without_prefix

Finder = Callable[[str], list[list[bytes]]]
_MOST_LINES = 20_000
# Spaces, the marks of a quotation, and the characters that draw boxes and bars.
_MARGIN = " \t>|\u2502\u2503\u2551" + "".join(map(chr, range(0x2588, 0x2591)))
_BOX = _MARGIN.replace(">", "")
_NUMBERS = r"[-0-9a-fA-FxXuU, ]"
_DIGITS = re.compile(r"[\w+/=-]+|[0-9a-fA-F :]+")


class _Kind(NamedTuple):
    """What may stand in a line that a value runs through, and in the line where it ends."""

    inside: re.Pattern[str]
    last: re.Pattern[str]


_LIST = _Kind(re.compile(f"{_NUMBERS}+"), re.compile(rf"{_NUMBERS}*[\]}}].*"))
_RUN = _Kind(_DIGITS, re.compile(r"[\w+/=-]+(?:[\s\"',].*)?"))
_LITERALS = {
    quote: _Kind(
        re.compile(rf"(?:[^{quote}\\]|\\.)*\\?"),
        re.compile(rf"(?:[^{quote}\\]|\\.)*{quote}(?!\w).*"),
    )
    for quote in "'\""
}


def unwrapped(lines: Iterable[str], find: Finder, coverage: Coverage) -> Iterator[tuple[int, str]]:
    """Yield each line with its number. `find` returns the frames of the messages in a text."""
    numbered, ahead = enumerate(lines, 1), deque[tuple[int, str]]()

    def following() -> tuple[int, str] | None:
        return ahead.popleft() if ahead else next(numbered, None)

    while (first := following()) is not None:
        number, line = first
        kind = _left_open(line, find)
        if kind is None:
            yield first
            continue
        rest: list[tuple[int, str]] = []
        has_last = False
        while len(rest) < _MOST_LINES and (other := following()) is not None:
            text = other[1].strip(_MARGIN)
            is_inside = not text or kind.inside.fullmatch(text)
            if not (is_inside or kind.last.fullmatch(text)) or _starts_anew(text, kind, find):
                ahead.appendleft(other)
                break
            rest.append(other)
            if not is_inside:
                has_last = True
                break
        texts = [line, *(text for _, text in rest if text.strip())]
        # The last line may be the next of the log, and only look like the end of a run.
        endings = [texts, texts[:-1]] if kind is _RUN and has_last else [texts]
        tries = ((len(each), text) for each in endings if len(each) > 1 for text in _joinings(each))
        count, joined = next((each for each in tries if _is_whole(find(each[1]))), (0, ""))
        if joined:
            yield number, joined
            ahead.extendleft(rest[-1:] if count < len(texts) else [])
        elif _is_plainly_wrapped(kind, texts, has_last):
            coverage.findings.fault(
                "lossy-paste",
                f"lines {number} to {rest[-1][0]}: this paste was wrapped, and its lines do not "
                "join into a whole message; copy it from the log file itself",
            )
        else:
            if kind is not _RUN and kind is not _LIST:
                text = f"line {number}: the log or the paste cut this literal off before its end"
                coverage.findings.remark("cut-off", text)
            yield first
            ahead.extendleft(reversed(rest))


def _left_open(line: str, find: Finder) -> _Kind | None:
    """Return the kind of message that the line ends in the middle of."""
    line = line.rstrip(_BOX)
    if quote := literals.open_quote(line):
        return _LITERALS[quote] if find(line) else None
    bracket = max(line.rfind("["), line.rfind("{"))
    if bracket >= 0 and _LIST.inside.fullmatch(line, bracket + 1):
        return _LIST if find(line[bracket:].rpartition(" ")[0] + "]") else None
    if len(line) > 12 and _DIGITS.fullmatch(line[-12:]):
        found = find(line)
        return _RUN if found and not _is_whole(found) else None
    return None


def _starts_anew(text: str, kind: _Kind, find: Finder) -> bool:
    is_literal = kind is not _RUN and kind is not _LIST
    return bool(re.search(r"""\b[bB]['"]\\""", text) if is_literal else find(text))


def _joinings(texts: list[str]) -> Iterator[str]:
    yield "".join(texts)
    bare = [texts[0].rstrip(_BOX), *(text.lstrip(_MARGIN).rstrip(_BOX) for text in texts[1:])]
    yield "".join(bare)
    yield " ".join(bare)
    # A line that is full was broken inside a word, and a shorter one at a space.
    width = max(len(text.rstrip(_BOX)) for text in texts)
    spaces = ["" if len(text.rstrip(_BOX)) == width else " " for text in texts[:-1]]
    yield bare[0] + "".join(space + text for space, text in zip(spaces, bare[1:], strict=True))
    # A margin of one width, and after it the spaces are the message's own.
    margin = min(len(text) - len(text.lstrip(_MARGIN)) for text in texts[1:])
    yield texts[0] + "".join(text[margin:] for text in texts[1:])
    yield texts[0] + "".join(without_prefix(text, texts[0]) for text in texts[1:])


def _is_whole(messages: list[list[bytes]]) -> bool:
    """Return whether the last message's payload is one value. Short frames may come before it."""
    frames = messages[-1][:3] if messages else []
    return any(shapes.is_container(each) and shapes.is_one_value(each) for each in frames)


def _is_plainly_wrapped(kind: _Kind, texts: list[str], has_last: bool) -> bool:
    if kind is _RUN:
        return len(texts) > (2 if has_last else 1) and len(texts[1].strip(_MARGIN)) > 20
    if kind is _LIST or not has_last or texts[0].rstrip(_BOX).endswith("..."):
        return False
    return any("\\x" in text for text in texts[1:]) or len(texts) == 2
