"""Reading from pipes, and from files whose own length fields cannot be trusted."""

import codecs
import io
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

CHUNK = 1 << 20
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_TEXT_BYTES = bytes(range(0x20, 0x7F)) + b"\t\n\r\f\x1b"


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


class _Rewound(io.RawIOBase):
    def __init__(self, head: bytes, stream: BinaryIO) -> None:
        self._head, self._stream = io.BytesIO(head), stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or read_some(self._stream, len(buffer))
        buffer[: len(data)] = data
        return len(data)


def rewound(head: bytes, stream: BinaryIO) -> BinaryIO:
    """Return a stream of `head` and then the rest of `stream`. Closing it leaves that one open."""
    return cast(BinaryIO, io.BufferedReader(_Rewound(head, stream)))


def text_encoding(head: bytes) -> str | None:
    """Return the encoding of the text that starts with `head`, or None if it is binary."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    sample = head[:512]
    for encoding, low, high in ("utf-16-le", 0, 1), ("utf-16-be", 1, 0):
        letters = sample[low:16:2]
        if (
            len(sample) > 3
            and not any(sample[high:16:2])
            and not letters.strip(_TEXT_BYTES + b"\xa0")
        ):
            return encoding
    # No message starts with a character, in UTF-8 or in a code page's ASCII half.
    has_controls = any(byte < 0x20 for byte in sample.translate(None, _TEXT_BYTES))
    starts_with_character = not sample[:4].decode(errors="replace").startswith("\ufffd")
    return "utf-8" if starts_with_character and not has_controls else None


def text_lines(stream: BinaryIO, encoding: str) -> Iterator[str]:
    """Yield lines without their ends, and without the marks that joined files leave inside."""
    with io.TextIOWrapper(stream, encoding, errors="replace") as text:
        for line in text:
            yield line.rstrip("\n").lstrip("\ufeff")
