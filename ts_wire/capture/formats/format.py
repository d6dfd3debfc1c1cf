"""What every format provides: how well it fits an input, and how to read one.

An input's format is the one that fits its first bytes best. Formats that have a signature are
asked first, about a few bytes, so that a capture on a pipe is read as it comes.
"""

import functools
import re
from collections.abc import Callable, Iterator
from enum import IntEnum, auto
from typing import BinaryIO, NamedTuple

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.formats.binary import text_lines
from ts_wire.capture.formats.limits import Budget
from ts_wire.capture.message import CapturedMessage
from ts_wire.text import encoding_of

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Python prints bytes in ASCII alone, so such a character in its literal was not there at first.
_CURLY_LITERAL = re.compile(r"\bb[\u2018\u2019\u201c\u201d]")
_STRAIGHT = str.maketrans("\u2018\u2019\u201c\u201d\u2013", "''\"\"-")


class Fit(IntEnum):
    """How well a format fits, from worst to best."""

    NONE = auto()
    # Anything can be read as this.
    FALLBACK = auto()
    # The input is made of the right stuff, such as printable text.
    POSSIBLE = auto()
    # It is written in this format's own alphabet, or holds a trace of a message.
    PLAUSIBLE = auto()
    # It has this format's layout, or a message in it.
    LIKELY = auto()
    # Read in this format, it starts with a message.
    STARTS_AS_MESSAGE = auto()
    # It has words that only this format has.
    DISTINCTIVE = auto()
    # Its first bytes prove it, before any text is looked at.
    CERTAIN = auto()


class Sample:
    """The first bytes of an input. `is_whole` if there are no others."""

    def __init__(self, head: bytes, is_whole: bool) -> None:
        self.head, self.is_whole = head, is_whole

    @functools.cached_property
    def text(self) -> str:
        text = self.head.decode(encoding_of(self.head), errors="replace")
        return plain(text).replace("\r\n", "\n").replace("\r", "\n")


class Source(NamedTuple):
    """An input that is being read.

    Attributes:
        read_bytes: Reads bytes that the input spells out, such as in hex. They may be a whole file.
    """

    stream: BinaryIO
    coverage: Coverage
    catalog: Catalog
    budget: Budget
    read_bytes: Callable[[bytes], Iterator[CapturedMessage]]

    def lines(self) -> Iterator[str]:
        return text_lines(self.stream)


class InputFormat(NamedTuple):
    """A form of input. One that `is_binary` needs only the first 16 bytes to be `CERTAIN`."""

    name: str
    fit: Callable[[Sample], Fit]
    read: Callable[[Source], Iterator[CapturedMessage]]
    is_binary: bool = False


def plain(text: str) -> str:
    """Undo what a terminal, a chat, a web page or a word processor does to pasted text."""
    if not text.isascii() and _CURLY_LITERAL.search(text):
        text = text.translate(_STRAIGHT)
    return _COLOUR.sub("", text).replace("\xa0", " ").replace("\u200b", "")
