"""Opens whatever a user has in hand, and finds its form."""

import io
import os
from collections.abc import Iterator
from typing import BinaryIO, final

from ts_wire.capture.findings import Coverage, Finding
from ts_wire.capture.message import CapturedMessage
from ts_wire.capture.recording import read_recording


@final
class Capture:
    """The messages of a file, of bytes or of a binary stream, read as they are iterated."""

    def __init__(self, source: str | os.PathLike[str] | bytes | BinaryIO) -> None:
        self._source = source
        self._coverage = Coverage()

    @property
    def findings(self) -> list[Finding]:
        """What is wrong with the capture itself, as far as it has been read."""
        return self._coverage.findings.listed()

    def __iter__(self) -> Iterator[CapturedMessage]:
        self._coverage, source = Coverage(), self._source
        if isinstance(source, (str, os.PathLike)):
            with open(source, "rb") as stream:
                yield from read_recording(stream, self._coverage)
        else:
            given = io.BytesIO(source) if isinstance(source, bytes) else source
            yield from read_recording(given, self._coverage)
