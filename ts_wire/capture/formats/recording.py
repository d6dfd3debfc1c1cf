"""The recording format: a header, then one checksummed record for each message."""

import functools
import math
import os
import struct
import zlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, BinaryIO, final

from ts_wire.capture.findings import Coverage
from ts_wire.capture.formats.binary import read_up_to
from ts_wire.capture.message import CapturedMessage, CaptureError, Sender, Socket
from ts_wire.text import counted

MAGIC = b"\x89TSWIRE\n"
VERSION = 1
_SOCKETS: tuple[Socket | None, ...] = (None, "handshake", "input", "output", "events")
_SENDERS: tuple[Sender | None, ...] = (None, "frontend", "engine")
_NO_ENGINE = -1


@functools.cache
def _layouts() -> SimpleNamespace:
    import construct as c

    header = c.Struct("magic" / c.Const(MAGIC), "version" / c.Int16ul)
    prefix = c.Struct("size" / c.Int64ul, "checksum" / c.Int32ul)
    body = c.Struct(
        "time" / c.Float64l,
        "socket" / c.Int8ul,
        "sender" / c.Int8ul,
        "engine" / c.Int32sl,
        "peer_size" / c.Int8ul,
        "peer" / c.Bytes(c.this.peer_size),
        "frame_count" / c.Int32ul,
        "frame_sizes" / c.Array(c.this.frame_count, c.Int64ul),
        "data" / c.GreedyBytes,
    )
    return SimpleNamespace(
        header=header,
        prefix=prefix.compile(),
        prefix_size=prefix.sizeof(),
        body=body.compile(),
        errors=(c.ConstructError, struct.error, ValueError, TypeError, IndexError, OverflowError),
    )


@final
class RecordingWriter:
    """Writes messages to a path or a binary file, flushing each so that a crash loses none.

    Closing it closes the file only if it was given as a path.
    """

    def __init__(self, target: str | os.PathLike[str] | BinaryIO) -> None:
        self._owns_file = isinstance(target, (str, os.PathLike))
        self._file = open(target, "wb") if isinstance(target, (str, os.PathLike)) else target  # noqa: SIM115
        self._file.write(_layouts().header.build({"version": VERSION}))
        self._file.flush()

    def write(self, message: CapturedMessage) -> None:
        """Append one message.

        Raises:
            CaptureError: An attribute is not of its declared type. Nothing was written.
        """
        layouts = _layouts()
        try:
            body = layouts.body.build(_fields_of(message))
        except (*layouts.errors, AttributeError) as error:
            raise CaptureError(f"this message cannot be recorded: {error}") from None
        self._file.write(layouts.prefix.build({"size": len(body), "checksum": zlib.crc32(body)}))
        self._file.write(body)
        self._file.flush()

    def close(self) -> None:
        """Finish the recording."""
        if self._owns_file:
            self._file.close()

    def __enter__(self) -> "RecordingWriter":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


def _fields_of(message: CapturedMessage) -> dict[str, Any]:
    if message.socket not in _SOCKETS or message.sender not in _SENDERS:
        raise ValueError(f"a socket is one of {_SOCKETS}, and a sender one of {_SENDERS}")
    if message.engine is not None and message.engine < 0:
        raise ValueError("an engine's index is not negative")
    peer = (message.peer or "").encode()
    return {
        "time": math.nan if message.time is None else message.time,
        "socket": _SOCKETS.index(message.socket),
        "sender": _SENDERS.index(message.sender),
        "engine": _NO_ENGINE if message.engine is None else message.engine,
        "peer_size": len(peer),
        "peer": peer,
        "frame_count": len(message.frames),
        "frame_sizes": [memoryview(frame).nbytes for frame in message.frames],
        "data": b"".join(message.frames),
    }


def read_recording(stream: BinaryIO, coverage: Coverage) -> Iterator[CapturedMessage]:
    """Yield every whole, undamaged message.

    Raises:
        CaptureError: It is no recording, or one of a newer version.
    """
    layouts = _layouts()
    end = _read_header(stream)
    while prefix_bytes := read_up_to(stream, layouts.prefix_size):
        start, body = end, b""
        if len(prefix_bytes) == layouts.prefix_size:
            prefix = layouts.prefix.parse(prefix_bytes)
            body = read_up_to(stream, prefix.size)
        end += len(prefix_bytes) + len(body)
        # After a power cut, a file can end in zeros.
        if not body or len(body) < prefix.size:
            unread = end - start + sum(map(len, iter(lambda: stream.read(1 << 20), b"")))
            text = f"the recording breaks off at byte {start:,}, after its last whole message"
            coverage.findings.remark("cut-off", f"{text}; {counted(unread, 'byte')} left unread")
            return
        message = _message_of(body) if zlib.crc32(body) == prefix.checksum else None
        if message is None:
            coverage.has_gaps = True
            coverage.findings.fault("unreadable", f"the record at byte {start:,} is damaged")
        else:
            yield message


def _read_header(stream: BinaryIO) -> int:
    layouts = _layouts()
    data = read_up_to(stream, layouts.header.sizeof())
    try:
        version = layouts.header.parse(data).version
    except layouts.errors:
        raise CaptureError("this is no ts_wire recording: it lacks the header") from None
    if version != VERSION:
        raise CaptureError(
            f"this recording has version {version}, and this ts_wire reads version {VERSION}: "
            "upgrade ts_wire"
        )
    return len(data)


def _message_of(body: bytes) -> CapturedMessage | None:
    layouts = _layouts()
    try:
        fields = layouts.body.parse(body)
        socket, sender = _SOCKETS[fields.socket], _SENDERS[fields.sender]
        peer = fields.peer.decode() or None
    except layouts.errors:
        return None
    frames, start, data = [], 0, fields.data
    for size in fields.frame_sizes:
        frames.append(data[start : start + size])
        start += size
    if start != len(data):
        return None
    time = fields.time if math.isfinite(fields.time) else None
    engine = None if fields.engine < 0 else fields.engine
    return CapturedMessage(frames, time, socket, sender, engine, peer)
