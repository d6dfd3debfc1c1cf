"""Opens whatever a user has in hand, and finds its form."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO, final

from ts_wire.capture.dialects import recognition
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.findings import Coverage, Finding
from ts_wire.capture.formats import binary, recording
from ts_wire.capture.formats.json_lines import read_json_lines
from ts_wire.capture.formats.raw import read_raw
from ts_wire.capture.formats.text import dumps, pasted
from ts_wire.capture.message import CapturedMessage, CaptureError
from ts_wire.frames import ENGINE_CORE_DEAD
from ts_wire.text import quoted
from ts_wire.wire import Wire

FORMATS = ("raw", "hex", "dump", "base64", "list", "python", "log", "jsonl", "recording", "pcap")
_BINARY_FORMATS = ("raw", "recording", "pcap")
_PCAP_MAGICS = tuple(
    map(bytes.fromhex, ["d4c3b2a1", "a1b2c3d4", "4d3cb2a1", "a1b23c4d", "34cdb2a1", "a1b2cd34"])
)
_PCAPNG = re.compile(rb"\n\r\r\n....(?:\x4d\x3c\x2b\x1a|\x1a\x2b\x3c\x4d)", re.DOTALL)
_GZIP_MAGIC = b"\x1f\x8b\x08"
_JSON = re.compile(
    r'(?:^|[{,])[ \t]*"(?:frames|_tag|_raw)"\s*:|\A\s*\[\s*"[0-9a-f]*"\s*[,\]]', re.M
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_SHORTEST_HEAD, _LONGEST_HEAD = 16, 1 << 16


@final
class Capture:
    """The messages of a path, of bytes or of a binary file, read as they are iterated.

    Args:
        format: One of `Capture.FORMATS`. By default the content tells.
        classes: Message classes by name, for JSON lines that give fields instead of frames.

    Iterating raises `CaptureError` if the input is in none of the formats, or has a newer version,
    and `OSError` if it cannot be read. Damage further in goes to `findings`.
    """

    FORMATS = FORMATS

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes | BinaryIO,
        *,
        format: str | None = None,
        classes: Mapping[str, type[Wire]] | None = None,
    ) -> None:
        if format is not None and format not in FORMATS:
            raise CaptureError(f"a format is one of {', '.join(FORMATS)}, not {quoted(format)}")
        self._source, self._format, self._classes = source, format, classes
        self._coverage = Coverage()

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the capture itself. The list is whole once the capture is read."""
        return self._coverage.findings.listed()

    def __iter__(self) -> Iterator[CapturedMessage]:
        self._coverage, source = Coverage(), self._source
        if isinstance(source, (str, os.PathLike)):
            return self._read_file(source)
        if isinstance(source, (bytes, bytearray, memoryview)):
            return self._read(io.BytesIO(source))
        return self._read(source)

    def _read_file(self, path: str | os.PathLike[str]) -> Iterator[CapturedMessage]:
        with open(path, "rb") as stream:
            yield from self._read(stream)

    def _read(self, stream: BinaryIO) -> Iterator[CapturedMessage]:
        head = binary.read_up_to(stream, _SHORTEST_HEAD)
        if head.startswith(_GZIP_MAGIC) and self._format != "raw":
            stream = _Unzipped(binary.rewound(head, stream), self._coverage)  # type: ignore[assignment]
            head = binary.read_up_to(stream, _SHORTEST_HEAD)
        format, encoding = self._format or _binary_format(head), None
        if format not in _BINARY_FORMATS:
            head += b"" if format else binary.read_up_to(stream, _LONGEST_HEAD)
            encoding = binary.text_encoding(head) or (format and "utf-8")
        stream = binary.rewound(head, stream)
        if not encoding:
            return self._read_binary(stream, format or "raw")
        text = _plain(head.decode(encoding, errors="replace")).replace("\r\n", "\n")
        if format is None and text.lstrip("\n").startswith(" ") and len(head) < _LONGEST_HEAD:
            bare = None if _starts_as_message(pasted.HEX, text) else dumps.read_bare_dump(text)
            if bare is not None:
                return self._read_runs([bare])
        lines = binary.text_lines(stream, encoding)
        return self._read_text(lines, format or _text_format(text))

    def _read_binary(self, stream: BinaryIO, format: str) -> Iterator[CapturedMessage]:
        if format == "recording":
            return recording.read_recording(stream, self._coverage)
        if format == "pcap":
            from ts_wire.capture.formats.pcap.reader import read_pcap

            return read_pcap(stream, self._coverage)
        return read_raw(iter(lambda: binary.read_some(stream), b""))

    def _read_text(self, lines: Iterable[str], format: str) -> Iterator[CapturedMessage]:
        if format == "jsonl":
            return read_json_lines(lines, self._coverage, Catalog(self._classes))
        lines = map(_plain, lines)
        if format == "dump":
            return self._read_runs(dumps.read_dumps(lines))
        if format in ("hex", "base64"):
            digits = pasted.HEX if format == "hex" else pasted.BASE64
            return self._read_runs(pasted.read_digits(digits, lines, self._coverage))
        return pasted.read_literals(lines, python=format != "list", numbers=format != "python")

    def _read_runs(self, runs: Iterable[bytes]) -> Iterator[CapturedMessage]:
        """Text may spell a whole capture file, too."""
        for run in runs:
            format = _binary_format(run)
            if format is None or format == "raw":
                yield from read_raw([run])
            else:
                yield from self._read_binary(io.BytesIO(run), format)


class _Unzipped:
    """A gzip stream that ends early, instead of raising, where it is damaged."""

    def __init__(self, stream: BinaryIO, coverage: Coverage) -> None:
        self._file: gzip.GzipFile | None = gzip.GzipFile(fileobj=stream)
        self._coverage = coverage

    def read(self, size: int) -> bytes:
        try:
            return self._file.read1(size) if self._file else b""
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            self._coverage.findings.fault("unreadable", f"the gzip data is damaged: {error}")
            self._file = None
            return b""


def _plain(text: str) -> str:
    """Drop what a terminal, a chat or a web page adds to pasted text."""
    return _COLOUR.sub("", text).replace("\xa0", " ").replace("\u200b", "")


def _binary_format(head: bytes) -> str | None:
    if head.startswith(recording.MAGIC):
        return "recording"
    if head.startswith(_PCAP_MAGICS) or _PCAPNG.match(head):
        return "pcap"
    return "raw" if head.startswith(ENGINE_CORE_DEAD) else None


def _starts_as_message(digits: pasted.Digits, text: str) -> bool:
    cleaned = "".join(map(digits.clean, text[:1024].splitlines()))[:64]
    if not digits.alphabet.fullmatch(cleaned):
        return False
    data = digits.decode(cleaned)
    return recognition.starts_like_message(data) or _binary_format(data) is not None


def _text_format(head: str) -> str:
    if _JSON.search(head):
        return "jsonl"
    if dumps.looks_like_dump(head) and not _starts_as_message(pasted.HEX, head):
        return "dump"
    lines = [line for line in head.splitlines() if line.strip()]
    for digits in pasted.HEX, pasted.BASE64:
        if _starts_as_message(digits, head) and pasted.is_written_in(digits, lines[:1]):
            return digits.name
    if pasted.is_written_in(pasted.HEX, lines):
        return "hex"
    # Any word is base64, so ask for bytes that start an array or a map.
    is_base64 = all(pasted.BASE64.alphabet.fullmatch(line.strip()) for line in lines)
    first = pasted.BASE64.decode(lines[0].strip()[:4]) if is_base64 else b""
    return "base64" if b"\x80" <= first[:1] <= b"\x9f" or first[:1] in (b"\xdc", b"\xde") else "log"
