"""Reads recordings of every version, and reads on after damage.

A record gives its size twice: outright, and as the sum of its parts. So a damaged size shows before
anything is read on its word, and the reader can look for the next record that adds up.
"""

import contextlib
import math
import re
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ts_wire.capture.formats import limits
from ts_wire.capture.formats.binary import CHUNK, Window
from ts_wire.capture.formats.format import Fit, InputFormat, Sample, Source
from ts_wire.capture.formats.recording import layout, notes
from ts_wire.capture.formats.recording.layout import CONTEXT, HEADER, MAGIC, PREFIX, VERSION
from ts_wire.capture.message import CapturedMessage, CaptureError, ConnectionChange
from ts_wire.text import counted

_FIXED = PREFIX.size + CONTEXT.size
_LONGEST_START = _FIXED + 3 * (1 + layout.LONGEST_TEXT) + 4
# A socket's number and a sender's.
_ROLE = rb"[\x00-\x04\xff][\x00-\x02]"
_HAS_CONTEXT = re.compile(rb"(?!\0{8}).{20}%b" % _ROLE, re.DOTALL)
_MAY_START = re.compile(rb"(?!\0{4})(?=.{4}\0{4}.{12}%b)" % _ROLE, re.DOTALL)
# Each place that may start a record costs a sum over its frames, so a search takes only these.
_MOST_FRAMES_IN_SEARCH = 256
_TOO_LARGE = f"is past the limit of {limits.in_mebibytes(limits.MESSAGE_BYTES)} for a message"


class _Start(NamedTuple):
    """What stands in a record before its frames. That is `length` bytes, of `size` in all."""

    size: int
    length: int
    checksum: int
    texts: list[bytes]
    frame_sizes: Sequence[int]


class _RecordingReader:
    def __init__(self, source: Source) -> None:
        self._window, self._coverage = Window(source.stream), source.coverage
        header = self._window.take(len(HEADER))
        if len(header) < len(HEADER) or not header.startswith(MAGIC):
            raise CaptureError("this is no ts_wire recording: it lacks the header")
        version = int.from_bytes(header[len(MAGIC) :], "little")
        if not 1 <= version <= VERSION:
            raise CaptureError(
                f"this recording has version {version}, and this ts_wire reads up to version "
                f"{VERSION}: upgrade ts_wire"
            )
        # Version 1 has a peer, but no address or type name.
        self._text_count = 1 if version == 1 else 3
        self._changes: list[ConnectionChange] = []
        self._schemas = notes.Schemas()

    def __iter__(self) -> Iterator[CapturedMessage]:
        window = self._window
        while window.peek(1):
            place = window.position
            try:
                start = self._start(limits.MESSAGE_FRAMES)
                message = None if start is None else self._take(start)
            except EOFError:
                window.skip(1 << 64)
                self._breaks_off(place)
                break
            if start is None:
                self._skip_damage()
            elif message is not None:
                if self._changes:
                    message.changes, self._changes = self._changes, []
                yield message
        self._coverage.last_changes = self._changes

    def _start(self, most_frames: int) -> _Start | None:
        """Return None unless the two sizes agree. Raise EOFError if the file ends before them."""
        peek, texts, at = self._window.peek, [], _FIXED
        wanted, head = PREFIX.size, peek(PREFIX.size)
        try:
            size, checksum = PREFIX.unpack(head)
            size += PREFIX.size
            head = peek(wanted := min(size, _LONGEST_START))
            for _ in range(self._text_count):
                texts.append(head[at + 1 : at + 1 + head[at]])
                at += 1 + head[at]
            (count,) = struct.unpack_from("<I", head, at)
            length = at + 4 + 8 * count
            if count > most_frames or length > size:
                return None
            if length > wanted:
                head = peek(wanted := length)
            sizes = struct.unpack_from(f"<{count}Q", head, at + 4)
        except (struct.error, IndexError):
            if len(head) < wanted:
                raise EOFError from None
            return None
        return _Start(size, length, checksum, texts, sizes) if length + sum(sizes) == size else None

    def _take(self, start: _Start) -> CapturedMessage | None:
        window, place = self._window, self._window.position
        if start.size - start.length > limits.MESSAGE_BYTES:
            self._lose("limit", f"the record at byte {place:,} {_TOO_LARGE}")
            window.skip(start.size)
            return None
        head, frames = window.take(start.length), list(map(window.take, start.frame_sizes))
        if window.position < place + start.size:
            raise EOFError
        checksum = zlib.crc32(head[PREFIX.size :])
        for frame in frames:
            checksum = zlib.crc32(frame, checksum)
        if checksum == start.checksum:
            try:
                return self._message_of(head, start.texts, frames)
            except (IndexError, ValueError):
                pass
        self._lose("unreadable", f"the record at byte {place:,} is damaged")
        return None

    def _message_of(
        self, head: bytes, texts: list[bytes], frames: list[bytes]
    ) -> CapturedMessage | None:
        time, socket, sender, engine = CONTEXT.unpack_from(head, PREFIX.size)
        if socket == layout.NOTE:
            self._changes += notes.read(frames[0], self._coverage, self._schemas)
            return None
        peer, address, type_name, *_ = [text.decode() or None for text in (*texts, b"", b"")]
        return CapturedMessage(
            frames,
            time if math.isfinite(time) else None,
            layout.SOCKETS[socket],
            layout.SENDERS[sender],
            None if engine < 0 else engine,
            peer,
            type_name,
            address,
            schema=self._schemas.by_address.get(address),
        )

    def _skip_damage(self) -> None:
        window = self._window
        place, head = window.position, window.peek(_FIXED)
        window.skip(1)
        # After a power cut, a file can end in zeros or in whatever the disk held.
        if not self._find_record() and not _HAS_CONTEXT.match(head):
            self._breaks_off(place)
            return
        text = f"the record at byte {place:,} is damaged"
        if int.from_bytes(head[:8], "little") > limits.MESSAGE_BYTES:
            text += f": its size {_TOO_LARGE}"
        self._lose("unreadable", f"{text}; {counted(window.position - place, 'byte')} skipped")

    def _find_record(self) -> bool:
        window, size = self._window, _LONGEST_START
        while len(chunk := window.peek(size)) > _FIXED:
            first = window.position
            for match in _MAY_START.finditer(chunk) if chunk.count(0) < len(chunk) else ():
                window.skip(first + match.start() - window.position)
                with contextlib.suppress(EOFError):
                    if self._start(_MOST_FRAMES_IN_SEARCH) is not None:
                        return True
            window.skip(first + len(chunk) - _FIXED - window.position)
            size = min(2 * size, CHUNK)
        window.skip(len(chunk))
        return False

    def _breaks_off(self, place: int) -> None:
        text = f"the recording breaks off at byte {place:,}, after its last whole message"
        unread = counted(self._window.position - place, "byte")
        self._coverage.findings.remark("cut-off", f"{text}; {unread} left unread")

    def _lose(self, rule: str, text: str) -> None:
        self._coverage.has_gaps = True
        self._coverage.findings.fault(rule, text)
        if not self._changes or self._changes[-1].kind != "gap":
            self._changes.append(ConnectionChange("gap"))


def _fit(sample: Sample) -> Fit:
    return Fit.CERTAIN if sample.head.startswith(MAGIC) else Fit.NONE


RECORDING = InputFormat(
    "recording", _fit, lambda source: iter(_RecordingReader(source)), is_binary=True
)
