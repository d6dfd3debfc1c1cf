"""Opens whatever a user has in hand, and reads it in the format that fits best."""

import io
import os
from collections.abc import Iterator, Mapping
from typing import BinaryIO, final

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.dialects.decoding import Catalog
from ts_wire.capture.formats import binary
from ts_wire.capture.formats.compression import expanded
from ts_wire.capture.formats.format import Fit, InputFormat, Sample, Source
from ts_wire.capture.formats.json_lines import JSON_LINES
from ts_wire.capture.formats.limits import Budget, PastLimitError
from ts_wire.capture.formats.pcap import PCAP
from ts_wire.capture.formats.raw import RAW, read_raw
from ts_wire.capture.formats.recording import RECORDING
from ts_wire.capture.formats.strace import STRACE
from ts_wire.capture.formats.text.digits import BASE64, HEX
from ts_wire.capture.formats.text.dumps import DUMP
from ts_wire.capture.formats.text.logs import LIST, LOG, PYTHON
from ts_wire.capture.message import CapturedMessage, CaptureError
from ts_wire.observer.findings import Finding
from ts_wire.text import quoted
from ts_wire.wire import Wire

# Of two formats that fit equally well, the earlier is taken.
_FORMATS = {
    each.name: each
    for each in (RAW, HEX, DUMP, BASE64, LIST, PYTHON, LOG, JSON_LINES, RECORDING, PCAP, STRACE)
}
_SIGNATURE_BYTES, _SAMPLE_BYTES = 16, 1 << 16


@final
class Capture:
    """The messages of a path, of bytes or of a binary file, read as they are iterated.

    Args:
        format: One of `Capture.FORMATS`. By default the content tells.
        classes: Message classes by name, for JSON lines that give fields instead of frames.

    Iterating raises `CaptureError` if the input is in none of the formats, or has a newer version,
    and `OSError` if it cannot be read. Damage further in goes to `findings`, as does a limit that
    the input exceeds.
    """

    FORMATS = tuple(_FORMATS)

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes | BinaryIO,
        *,
        format: str | None = None,
        classes: Mapping[str, type[Wire]] | None = None,
    ) -> None:
        if format is not None and format not in self.FORMATS:
            raise CaptureError(f"a format is one of {', '.join(_FORMATS)}, not {quoted(format)}")
        self._source, self._format, self._classes = source, format, classes
        self._coverage, self._budget = Coverage(), Budget()

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the capture itself. The list is whole once the capture is read."""
        return self._coverage.findings.listed()

    def __iter__(self) -> Iterator[CapturedMessage]:
        self._coverage, self._budget = Coverage(), Budget()
        return self._messages()

    def _messages(self) -> Iterator[CapturedMessage]:
        source = self._source
        try:
            if isinstance(source, (str, os.PathLike)):
                with open(source, "rb") as stream:
                    yield from self._read(stream)
            elif isinstance(source, (bytes, bytearray, memoryview)):
                yield from self._read(io.BytesIO(source))
            else:
                yield from self._read(source)
        except PastLimitError as error:
            self._coverage.has_gaps = True
            self._coverage.findings.fault("limit", f"{error}, so the rest was not read")

    def _read(self, stream: BinaryIO) -> Iterator[CapturedMessage]:
        if self._format != RAW.name:
            stream = expanded(stream, self._coverage, self._budget)
        if self._format is not None:
            return self._read_as(_FORMATS[self._format], stream)
        head = binary.read_up_to(stream, _SIGNATURE_BYTES)
        format = _proven_format(head)
        if format is None:
            head += binary.read_up_to(stream, _SAMPLE_BYTES - len(head))
            sample = Sample(head, is_whole=len(head) < _SAMPLE_BYTES)
            format = max(_FORMATS.values(), key=lambda each: each.fit(sample))
        return self._read_as(format, binary.rewound(head, stream))

    def _read_as(self, format: InputFormat, stream: BinaryIO) -> Iterator[CapturedMessage]:
        catalog = Catalog(self._classes)
        return format.read(Source(stream, self._coverage, catalog, self._budget, self._read_bytes))

    def _read_bytes(self, data: bytes) -> Iterator[CapturedMessage]:
        format = _proven_format(data[:_SIGNATURE_BYTES])
        if format is None or format is RAW:
            return read_raw([data], self._coverage)
        return self._read_as(format, io.BytesIO(data))


def _proven_format(head: bytes) -> InputFormat | None:
    sample = Sample(head, is_whole=False)
    binary_formats = (each for each in _FORMATS.values() if each.is_binary)
    return next((each for each in binary_formats if each.fit(sample) is Fit.CERTAIN), None)
