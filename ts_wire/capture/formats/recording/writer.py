"""Writes recordings."""

import contextlib
import math
import os
import stat
import struct
import zlib
from typing import BinaryIO, final

from ts_wire.capture.coverage import Coverage
from ts_wire.capture.formats.recording import layout, notes
from ts_wire.capture.formats.recording.layout import CONTEXT, HEADER, PREFIX, SENDERS, SOCKETS
from ts_wire.capture.message import CapturedMessage, CaptureError


@final
class RecordingWriter:
    """Writes messages to a path or a binary file, flushing each so that a crash loses none.

    A file that is given as a path is made readable by its owner alone, and closed by `close`.
    """

    def __init__(self, target: str | os.PathLike[str] | BinaryIO) -> None:
        self._owns_file = isinstance(target, (str, os.PathLike))
        self._file = open_private(target) if isinstance(target, (str, os.PathLike)) else target
        self._schemas = notes.Schemas()
        self._file.write(HEADER)
        self._file.flush()

    def write(self, message: CapturedMessage) -> None:
        """Append one message.

        Raises:
            CaptureError: An attribute is not of its declared type. Nothing was written.
        """
        pieces = records_of(message)
        self._append(note_records(*self._schemas.notes_before(message)) + pieces)

    def _append(self, pieces: list[bytes]) -> None:
        for piece in pieces:
            self._file.write(piece)
        self._file.flush()

    def close(self) -> None:
        """Finish the recording."""
        if self._owns_file:
            self._file.close()

    def __enter__(self) -> "RecordingWriter":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def write_coverage(writer: RecordingWriter, coverage: Coverage) -> None:
    """End a recording with what was learned beside its messages. Its reader learns the same."""
    writer._append(note_records(notes.of_coverage(coverage)))


def open_private(path: str | os.PathLike[str], is_new: bool = False) -> BinaryIO:
    """Open a file for writing that only its owner can read: it will hold prompts and weights."""

    def opener(name: str | os.PathLike[str], flags: int) -> int:
        return os.open(name, flags, 0o600)

    file = open(path, "xb" if is_new else "wb", opener=opener)  # noqa: SIM115
    # Some file systems have no permissions, and Windows has no such call.
    with contextlib.suppress(OSError, AttributeError):
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            os.fchmod(file.fileno(), 0o600)
    return file


def records_of(message: CapturedMessage) -> list[bytes]:
    """Return the pieces to write for a message, and for the changes before it."""
    try:
        if message.socket not in SOCKETS or message.sender not in SENDERS:
            raise ValueError(f"a socket is one of {SOCKETS}, and a sender one of {SENDERS}")
        if message.engine is not None and message.engine < 0:
            raise ValueError("an engine's index is not negative")
        before = note_records(notes.of_changes(message.changes)) if message.changes else []
        return before + _record(message, SOCKETS.index(message.socket))
    except (struct.error, ValueError, TypeError, OverflowError, AttributeError) as error:
        raise CaptureError(f"this message cannot be recorded: {error}") from None


def note_records(*texts: bytes) -> list[bytes]:
    return [piece for text in texts for piece in _record(CapturedMessage([text]), layout.NOTE)]


def _record(message: CapturedMessage, socket: int) -> list[bytes]:
    time = math.nan if message.time is None else message.time
    engine = layout.NO_ENGINE if message.engine is None else message.engine
    sizes = [memoryview(frame).nbytes for frame in message.frames]
    start = CONTEXT.pack(time, socket, SENDERS.index(message.sender), engine)
    # No struct has a longer name, so such a one would be ignored anyway.
    type_name = (message.type_name or "").encode(errors="replace")
    type_name = type_name if len(type_name) <= layout.LONGEST_TEXT else b""
    for text in (message.peer or "").encode(), (message.address or "").encode(), type_name:
        start += struct.pack("B", len(text)) + text
    start += struct.pack(f"<I{len(sizes)}Q", len(sizes), *sizes)
    data = b"".join(message.frames)
    return [PREFIX.pack(len(start) + len(data), zlib.crc32(data, zlib.crc32(start))) + start, data]
