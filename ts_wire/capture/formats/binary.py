"""Reading from pipes, and from files whose own length fields cannot be trusted."""

import io
from collections.abc import Iterator
from typing import BinaryIO, cast

from ts_wire.capture.formats import limits
from ts_wire.text import encoding_of

CHUNK = 1 << 20


def read_up_to(stream: BinaryIO, size: int) -> bytes:
    """Read `size` bytes, or all that is left, allocating only for what is really there."""
    chunks = []
    while size > 0 and (chunk := stream.read(min(size, CHUNK))):
        chunks.append(chunk)
        size -= len(chunk)
    return b"".join(chunks)


def read_some(stream: BinaryIO, size: int = CHUNK) -> bytes:
    """Read a chunk, without waiting for a pipe to fill it."""
    chunk: bytes = getattr(stream, "read1", stream.read)(size)
    return chunk


class _Rewound(io.BufferedIOBase):
    def __init__(self, head: bytes, stream: BinaryIO) -> None:
        self._head, self._stream = io.BytesIO(head), stream

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1) -> bytes:
        size = CHUNK if size < 0 else size
        return self._head.read(size) or read_some(self._stream, size)

    def read(self, size: int | None = -1) -> bytes:
        return self.read1(CHUNK if size is None else size)


def rewound(head: bytes, stream: BinaryIO) -> BinaryIO:
    """Return a stream of `head` and then the rest of `stream`. Closing it leaves that one open.

    As on a pipe, a read may return less than was asked for.
    """
    return cast(BinaryIO, _Rewound(head, stream))


class Window:
    """Looks ahead in a stream, and waits only for the bytes that are asked for.

    Attributes:
        position: How many bytes have been taken or skipped.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self.position = 0
        self._stream, self._data, self._at = stream, b"", 0

    def peek(self, size: int) -> bytes:
        if self._at + size > len(self._data):
            self._data, self._at = refilled(self._stream, self._data[self._at :], size), 0
        return self._data[self._at : self._at + size]

    def take(self, size: int) -> bytes:
        data = self.peek(size)
        self._at, self.position = self._at + len(data), self.position + len(data)
        return data

    def skip(self, size: int) -> None:
        while size > 0 and (data := self.take(min(size, CHUNK))):
            size -= len(data)


def refilled(stream: BinaryIO, rest: bytes, needed: int) -> bytes:
    """Return `rest` and more of the stream: at least `needed` bytes, unless it ends first."""
    chunks, size = [rest], len(rest)
    while size < needed and (chunk := read_some(stream)):
        chunks.append(chunk)
        size += len(chunk)
    return b"".join(chunks)


def text_lines(stream: BinaryIO) -> Iterator[str]:
    """Yield lines without their ends, and without the marks that joined files leave inside.

    Raises:
        PastLimitError: A line is too long.
    """
    head, longest = read_up_to(stream, 4), limits.UNFRAMED_BYTES
    with io.TextIOWrapper(rewound(head, stream), encoding_of(head), errors="replace") as text:
        for number, line in enumerate(iter(lambda: text.readline(longest + 2), ""), 1):
            line = line.removesuffix("\n")
            if len(line) > longest:
                limit = limits.in_mebibytes(longest)
                raise limits.PastLimitError(f"line {number:,} is longer than the limit of {limit}")
            yield line.lstrip("\ufeff")
