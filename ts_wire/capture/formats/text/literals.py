"""Bytes as programs print them: Python's b'...', and Rust's and C's lists. Nothing is evaluated."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ts_wire.capture.dialects import recognition

_QUOTED = r"""(?:'[^'\\\n]*(?:\\.[^'\\\n]*)*'|"[^"\\\n]*(?:\\.[^"\\\n]*)*")"""
_TOKEN = re.compile(
    rf"""(?P<literal>(?<![\w'])[bB]{_QUOTED})
    |(?P<numbers>[\[{{(][-0-9a-fA-FxXuU,\s]*[\]}})])
    |(?P<open>[\[{{(])|(?P<close>[\]}})])|(?P<comma>,)
    |(?P<ignored>bytearray|memoryview|Bytes|vec!|&)
    |(?P<other>\w+|\S)""",
    re.X,
)
_ESCAPE = re.compile(rb"\\(x[0-9a-fA-F]{2}|[0-3][0-7]{2}|.)", re.S)
_RUST_ESCAPE = re.compile(rb"\\(x[0-9a-fA-F]{2}|.)", re.S)
_NAMED = {bytes([name]): code for name, code in zip(b"0abtnvfr", (0, *range(7, 14)), strict=True)}
# A line that leaves a list open, and a line that can be part of one.
_OPENS = re.compile(r"""[\[{(,]\s*$|^\s*[\[(]+b['"].*['"]\s*$""")
_CONTINUES = re.compile(r"""\s*(?:[\[{(]*\s*[bB]['"].*|[-0-9a-fA-FxXuU,\s\[\]{}();]*)""")
_LITERAL_START = re.compile(r"""(?<![\w'])[bB]['"]""")


class Found(NamedTuple):
    """One literal, or the literals of one list. `is_alone` if no other text stands beside it."""

    frames: list[bytes]
    is_alone: bool


def statements(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Join the lines of a list that was printed over several. Yield each with its first line."""
    parts: list[str] = []
    first = depth = 0
    for number, line in enumerate(lines, 1):
        if parts and not _CONTINUES.fullmatch(line):
            yield first, "\n".join(parts)
            parts = []
        if not parts:
            if not _OPENS.search(line):
                yield number, line
                continue
            first, depth = number, 0
        parts.append(line)
        bare = re.sub(rf"[bB]{_QUOTED}", "", line)
        depth += sum(map(bare.count, "[{(")) - sum(map(bare.count, "]})"))
        if depth <= 0:
            yield first, "\n".join(parts)
            parts = []
    if parts:
        yield first, "\n".join(parts)


def find_literals(text: str, python: bool = True, numbers: bool = True) -> list[Found]:
    if python and _LITERAL_START.search(text):
        text = _unquoted(text)
    groups: list[list[bytes]] = []
    pieces: list[bytes] = []
    depth, previous, is_alone, is_open = 0, "", True, False
    for token in _TOKEN.finditer(text):
        kind, data = token.lastgroup, None
        if kind == "literal" and python:
            pieces.append(_unescaped(token[0]))
        elif kind == "numbers" and numbers:
            data = _numbers(token[0][1:-1])
        if pieces and kind != "literal":
            is_open = _add(groups, b"".join(pieces), is_open, depth)
            pieces = []
        if data:
            is_open = _add(groups, data, is_open, depth)
        elif kind == "open":
            depth += previous != "ignored" or token[0] != "("
        elif kind == "close" and (token[0] != ")" or "bytearray(" not in text[:4096]):
            depth, is_open = max(0, depth - 1), False
        elif kind == "other":
            is_alone = is_open = False
        previous = kind or ""
    if pieces:
        _add(groups, b"".join(pieces), is_open, depth)
    return [Found(frames, is_alone) for frames in groups]


def _add(groups: list[list[bytes]], data: bytes, is_open: bool, depth: int) -> bool:
    if is_open:
        groups[-1].append(data)
    else:
        groups.append([data])
    return depth > 0


def _unquoted(text: str) -> str:
    """Undo a second layer of quoting, as in a JSON log, and close a literal that was cut off."""
    if re.search(r"""[bB]\\?['"]\\\\x""", text):
        text = re.sub(r"""\\(["\\])""", r"\1", text)
    last = text.rpartition("\n")[2]
    opening = _LITERAL_START.search(re.sub(rf"(?<![\w'])[bB]{_QUOTED}", "", last))
    if opening is None:
        return text
    return re.sub(r"(?:\\x?[0-9a-f]?)?(?:\.\.\.)?\s*$", "", text[-8:], count=1).join(
        [text[:-8], opening[0][-1]]
    )


def _unescaped(literal: str) -> bytes:
    def byte_of(match: re.Match[bytes]) -> bytes:
        escape = match[1]
        if len(escape) == 3:
            return bytes([int(escape[1:], 16) if escape[0] == ord("x") else int(escape, 8)])
        return bytes([_NAMED[escape]]) if escape in _NAMED else escape

    # Rust prints b"..." and writes a zero as \0, whatever digits follow.
    escapes = _RUST_ESCAPE if literal[1] == '"' else _ESCAPE
    return escapes.sub(byte_of, literal[2:-1].encode(errors="replace"))


def _numbers(text: str) -> bytes | None:
    """Rust's {:x?} prints hex with no prefix, so try that if decimal gives no message."""
    cells = [re.sub("[uU]8?$", "", cell) for cell in text.replace(",", " ").split()]
    readings = []
    for radix in 10, 16:
        try:
            values = [int(cell, 16 if "x" in cell.lower() else radix) for cell in cells]
            readings.append(bytes(value + 256 * (-128 <= value < 0) for value in values))
        except ValueError:
            continue
    return next(filter(recognition.starts_like_message, readings), next(iter(readings), None))
