"""Bytes as programs print them: Python's b'...', Go's quoted strings, Rust's and C's lists.

Nothing is evaluated.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ts_wire.capture.dialects import recognition
from ts_wire.capture.formats.limits import Extent
from ts_wire.capture.formats.text.prefixes import without_prefix

_QUOTED = r"""(?:'[^'\\\n]*(?:\\.[^'\\\n]*)*'|"[^"\\\n]*(?:\\.[^"\\\n]*)*")"""
_LITERAL = re.compile(rf"(?<![\w'])[bB]{_QUOTED}")
_TOKEN = re.compile(
    rf"""(?P<literal>(?<![\w'])[bB]{_QUOTED})
    |(?P<numbers>[\[{{(][-0-9a-fA-FxXuU,\s]*[\]}})])
    |(?P<open>[\[{{(])|(?P<close>[\]}})])|(?P<comma>,)
    |(?P<ignored>bytearray|memoryview|Bytes|vec!|&)
    |(?P<other>\w+|\S)""",
    re.X,
)
_CHARACTER = rb"x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}"
_ESCAPE = re.compile(rb"\\(%b|[0-3][0-7]{2}|[0-7]{1,2}|.)" % _CHARACTER, re.S)
_ESCAPE_WITHOUT_OCTAL = re.compile(rb"\\(%b|.)" % _CHARACTER, re.S)
# Go, C and gdb write bytes as a plain string. A frame starts with an escape, or with U+FFFD.
_PLAIN_STRING = re.compile(r'(?<![\w\\])(" )?"(?=\\(?:x[089de]|[0-3][0-7]{2}|ufffd))')
_NAMED = {bytes([name]): code for name, code in zip(b"abtnvfr", range(7, 14), strict=True)}
# A line that leaves a list open, and a line that can be part of one.
_OPENS = re.compile(r"[\[{(,]\s*$")
_OPENS_WITH_LITERAL = re.compile(r"""[\[(]b['"]""")
_CONTINUES = re.compile(r"""\s*(?:[\[{(]*\s*[bB]['"].*|[-0-9a-fA-FxXuU,\s\[\]{}();]*)""")
LITERAL_START = re.compile(r"""(?<![\w'])[bB]['"]""")


class Found(NamedTuple):
    """One literal, or the literals of one list.

    Attributes:
        is_alone: No other text stands beside it.
        is_list: It stands in square brackets, so each literal is exactly one frame.
    """

    frames: list[bytes]
    is_alone: bool
    is_list: bool


def unsigned(value: int) -> int:
    """Return the byte that Java or `od -td1` prints as this number."""
    return value + 256 if -128 <= value < 0 else value


def with_byte_literals(line: str) -> str:
    """Undo a second layer of quoting, as in a JSON log, and mark plain strings of bytes with b."""
    if "\\" not in line:
        return line
    if re.search(r"""(?:[bB]\\?['"]|\\")\\\\[x0-3]""", line):
        line = re.sub(r"""\\(["\\])""", r"\1", line)
    if LITERAL_START.search(line):
        return line
    return _PLAIN_STRING.sub(lambda match: '", b"' if match[1] else 'b"', line)


def open_quote(line: str) -> str | None:
    """Return the quote of a literal that is still open at the end of the line."""
    opening = LITERAL_START.search(line) and LITERAL_START.search(_LITERAL.sub("", line))
    return opening[0][-1] if opening else None


def statements(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Join the lines of a list that was printed over several. Yield each with its first line."""
    parts: list[str] = []
    first = depth = 0
    extent = Extent(0)
    for number, line in lines:
        if parts and _CONTINUES.fullmatch(rest := without_prefix(line, parts[0])):
            line = rest
        elif parts:
            yield first, "\n".join(parts)
            parts = []
        if not parts:
            if not _OPENS.search(line[-200:]) and not _opens_with_literal(line):
                yield number, line
                continue
            first, depth, extent = number, 0, Extent(number)
        extent.add(line)
        parts.append(line)
        bare = _LITERAL.sub("", line)
        depth += sum(map(bare.count, "[{(")) - sum(map(bare.count, "]})"))
        if depth <= 0:
            yield first, "\n".join(parts)
            parts = []
    if parts:
        yield first, "\n".join(parts)


def _opens_with_literal(line: str) -> bool:
    return line.rstrip().endswith(("'", '"')) and _OPENS_WITH_LITERAL.search(line) is not None


def find_literals(text: str, python: bool = True, numbers: bool = True) -> list[Found]:
    groups: list[tuple[list[bytes], bool]] = []
    # Literals that follow each other are one, as in Python's source.
    pieces: list[bytes] = []
    brackets: list[str] = []
    previous, is_alone, is_open = "", True, False

    def add(data: bytes) -> None:
        nonlocal is_open
        if is_open:
            groups[-1][0].append(data)
        else:
            groups.append(([data], "".join(brackets[-4:]).endswith("[")))
        is_open = any(brackets[-4:])

    for token in _TOKEN.finditer(_closed(text) if python else text):
        kind = token.lastgroup
        if kind == "literal" and python:
            pieces.append(_unescaped(token[0]))
        elif pieces:
            add(b"".join(pieces))
            pieces = []
        if kind == "numbers" and numbers and (data := _numbers(token[0][1:-1])):
            add(data)
        elif kind == "open":
            # The parentheses of bytearray(...) and the like make no list.
            brackets.append("" if previous == "ignored" and token[0] == "(" else token[0])
        elif kind == "close":
            is_open = is_open and bool(brackets) and not brackets[-1]
            del brackets[-1:]
        elif kind == "other":
            is_alone = is_open = False
        previous = kind or ""
    if pieces:
        add(b"".join(pieces))
    return [Found(frames, is_alone, is_list) for frames, is_list in groups]


def _closed(text: str) -> str:
    """Close a literal that was cut off, without the half escape or the dots at its end."""
    quote = open_quote(text.rpartition("\n")[2])
    if quote is None:
        return text
    return text[:-8] + re.sub(r"(?:\\x?[0-9a-f]?)?(?:\.\.\.)?\s*$", "", text[-8:], count=1) + quote


def _unescaped(literal: str) -> bytes:
    def bytes_of(match: re.Match[bytes]) -> bytes:
        escape = match[1]
        if escape.isdigit() and escape < b"8":
            return bytes([int(escape, 8)])
        if len(escape) == 3:
            return bytes([int(escape[1:], 16)])
        if len(escape) > 3:
            return chr(int(escape[1:], 16)).encode(errors="replace")
        return bytes([_NAMED[escape]]) if escape in _NAMED else escape

    # Rust prints b"..." and writes a zero as \0, whatever digits follow.
    is_rust = literal[1] == '"' and "\\x" in literal
    escapes = _ESCAPE_WITHOUT_OCTAL if is_rust else _ESCAPE
    return escapes.sub(bytes_of, literal[2:-1].encode(errors="replace"))


def _numbers(text: str) -> bytes | None:
    """Rust's {:x?} prints hex with no prefix, so try that if decimal gives no message."""
    cells = re.sub(r"[uU]8?\b", "", text).replace(",", " ").split()
    readings = []
    for radix in 10, 16:
        try:
            values = (int(cell, 16 if "x" in cell.lower() else radix) for cell in cells)
            readings.append(bytes(map(unsigned, values)))
        except ValueError:
            continue
    return next(filter(recognition.starts_like_message, readings), next(iter(readings), None))
